"""Writing of FITS tables, with the keywords ``TUCDn`` and ``TCOMMn``, and with variable-length text."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.table import Column, MaskedColumn, Table

from bnnrg.catalogues.text_storage import replace_values

BLOCK_BYTES = 2880
STALE_KEY_PATTERN = re.compile(r"CHECKSUM|DATASUM|T(UCD|COMM)\d+")


def write_fits(path: Path, table: Table) -> None:
    """Write ``table`` as a binary table. Its ``StringDType`` columns have variable length."""
    columns = {name: _convert_column(column) for name, column in table.columns.items()}
    meta = {key: value for key, value in table.meta.items() if not STALE_KEY_PATTERN.fullmatch(key)}
    variable_cells = {}
    for name, column in columns.items():
        if isinstance(column, Column) and column.dtype.kind == "T":
            variable_cells[name] = [text.encode() for text in column.tolist()]
            # Two int32 values have the layout of a descriptor of a variable-length array.
            columns[name] = replace_values(column, np.zeros((len(table), 2), np.int32))
            columns[name].meta["encoding"] = "utf-8"
    Table(columns, meta=meta, copy=False).write(buffer := io.BytesIO(), format="fits")

    buffer.seek(0)
    primary_header, header = fits.Header.fromfile(buffer), fits.Header.fromfile(buffer)
    data = bytearray(buffer.read(header["NAXIS1"] * header["NAXIS2"] + header["PCOUNT"]))
    row_type = create_row_type(header)
    for number in range(1, header["TFIELDS"] + 1):
        if (name := header[f"TTYPE{number}"]) in variable_cells:
            _append_to_heap(header, data, number, row_type.fields[str(number)][1], variable_cells[name])
        if name in columns:
            info = columns[name].info
            for keyword, text in ("TUCD", (info.meta or {}).get("ucd")), ("TCOMM", info.description):
                if text:
                    header[f"{keyword}{number}"] = re.sub(r"[^ -~]", "?", " ".join(text.split()))
    with path.open("wb") as file:
        file.write((primary_header.tostring() + header.tostring()).encode())
        file.writelines([data, bytes(-len(data) % BLOCK_BYTES)])


def create_row_type(header: fits.Header) -> Any:
    """Return the NumPy type of a binary table's rows, whose fields are named by their column numbers."""
    columns = [fits.Column(str(n), header[f"TFORM{n}"]) for n in range(1, header["TFIELDS"] + 1)]
    return fits.ColDefs(columns).dtype.newbyteorder(">")


def _append_to_heap(
    header: fits.Header, data: bytearray, column_number: int, byte_offset: int, cells: list[bytes]
) -> None:
    """Store ``cells`` in the heap, and their descriptors at ``byte_offset`` of each row.

    Astropy's own writer would need an array for each cell. Its reader refuses non-ASCII characters in the
    heap, so such a column is declared as bytes.
    """
    lengths, heap = np.array(list(map(len, cells))), b"".join(cells)
    descriptors = np.stack([lengths, header["PCOUNT"] + lengths.cumsum() - lengths], 1)
    np.ndarray(descriptors.shape, ">i4", data, byte_offset, (header["NAXIS1"], 4))[:] = descriptors
    data += heap
    header["PCOUNT"] += len(heap)
    header[f"TFORM{column_number}"] = f"1P{'A' if heap.isascii() else 'B'}({lengths.max()})"
    header.remove(f"TDIM{column_number}", ignore_missing=True)


def _convert_column(column: Any) -> Any:
    if not isinstance(column, Column):
        return column
    if column.dtype.kind == "U":
        return replace_values(column, np.strings.encode(np.ma.filled(column.data, ""), "utf-8"))
    is_masked = np.ma.is_masked(column)
    # Astropy writes int8 as booleans, and a masked boolean as true.
    if column.dtype == np.int8 or (column.dtype == bool and is_masked):
        column = column.astype(np.int16)
    if isinstance(column, MaskedColumn) and column.dtype.kind in "iu":
        if not is_masked:
            return column.filled()
        # The null sentinel must differ from every unmasked value.
        column = column.astype(np.int16) if column.dtype == np.uint8 else column.copy()
        used_values, limits = set(np.asarray(column.compressed()).tolist()), np.iinfo(column.dtype)
        column.fill_value = next(value for value in range(limits.min, limits.max) if value not in used_values)
    return column
