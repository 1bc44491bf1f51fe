"""Reading of the FITS, VOTable, HDF5, Parquet and JSON formats, with their column metadata."""

import io
import re
from pathlib import Path
from typing import IO, Any, NamedTuple

import h5py
import numpy as np
from astropy.io import fits, votable
from astropy.table import Column, MaskedColumn, Table

from bnnrg.catalogues.columns import create_text_array
from bnnrg.catalogues.frames import ALL_COLUMNS, FRAME_KEYWORDS, create_frame, declare_frame, find_table_frame

METADATA_PREFIX = "BNN_"
MAX_PADDED_CHARACTERS = 2**26
VOTABLE_PARQUET_KEY = b"IVOA.VOTable-Parquet.content"


class TableEntry(NamedTuple):
    """A table in a file, with the index and the name that select it."""

    table: Table
    number: int = 0
    name: str = ""

    def __str__(self) -> str:
        return f"{self.number} ({self.name})" if self.name else str(self.number)


def read_fits_tables(path: Path) -> list[TableEntry]:
    """Return the tables of a FITS file, numbered by HDU."""
    with fits.open(path, memmap=False, character_as_bytes=True) as hdus:
        return [
            TableEntry(_convert_hdu(hdu, hdus[0].header), index, hdu.name)
            for index, hdu in enumerate(hdus)
            if isinstance(hdu, fits.BinTableHDU | fits.TableHDU) and not hdu.is_image
        ]


def _convert_hdu(hdu: Any, primary_header: fits.Header) -> Table:
    table = Table.read(hdu, format="fits", unit_parse_strict="silent", mask_invalid=False)
    if not any(key in table.meta for key in FRAME_KEYWORDS):
        table.meta.update({key: primary_header[key] for key in FRAME_KEYWORDS if key in primary_header})
    declare_frame(table, ALL_COLUMNS, find_table_frame(table.meta))
    for number, name in enumerate(hdu.columns.names, 1):
        # Numbered keywords would describe another column once the table's columns change.
        ucd, description, system, equinox = (
            table.meta.pop(f"{key}{number}", None) for key in ("TUCD", "TCOMM", "RADE", "EQUI")
        )
        if name in table.colnames:
            is_utf8 = (table[name].info.meta or {}).pop("encoding", None) == "utf-8"
            if (is_text := re.match(r"1?[PQ]A", hdu.columns[name].format)) or is_utf8:
                _join_characters(table, name, "S1" if is_text else "u1")
            info = table[name].info
            info.description = info.description or description or None
            if ucd:
                info.meta = {**(info.meta or {}), "ucd": ucd}
            declare_frame(table, name, create_frame(system, equinox))
    return table


def _join_characters(table: Table, name: str, dtype: str) -> None:
    """Replace a variable-length text column, which astropy reads as arrays of characters, by strings."""
    column = table[name]
    texts = create_text_array(
        [np.asarray(cell, dtype).tobytes().replace(b"\0", b" ").decode() for cell in column]
    )
    table[name] = Column(texts, description=column.description, meta=column.meta)


def read_votables(file: IO[bytes]) -> list[TableEntry]:
    """Return the tables of a VOTable, numbered from 0."""
    document = votable.parse(file, verify="ignore")
    entries = []
    for index, element in enumerate(document.iter_tables()):
        table = element.to_table(use_names_over_ids=True)
        _copy_votable_metadata(document, element, table)
        entries.append(TableEntry(table, index, element.name or element.ID or ""))
    return entries


def _copy_votable_metadata(document: Any, element: Any, table: Table) -> None:
    """Store in ``table`` the frames and the metadata that ``document`` gives for the TABLE ``element``."""
    for item in *document.iter_info(), *element.infos, *document.params, *element.params:
        if (name := item.name or "").startswith(METADATA_PREFIX) or name.upper() in FRAME_KEYWORDS:
            table.meta[name] = item.value.item() if isinstance(item.value, np.generic) else item.value
    frames = {item.ID: create_frame(item.system, item.equinox) for item in document.iter_coosys()}
    references = {name: field.ref for name, field in zip(table.colnames, element.fields, strict=False)}
    # A COOSYS that no column refers to applies to the columns without a reference.
    own_ids = [
        item.ID
        for resource in document.resources
        if element in resource.tables
        for item in resource.coordinate_systems
    ]
    default_frames = {frames[key] for key in own_ids or frames if key not in references.values()}
    if len(default_frames) == 1:
        declare_frame(table, ALL_COLUMNS, default_frames.pop())
    for name, reference in references.items():
        if reference is not None and reference in frames:
            declare_frame(table, name, frames[reference])


def read_hdf5_tables(file: IO[bytes]) -> list[TableEntry]:
    """Return the compound datasets of an HDF5 file, numbered from 0 and named by path."""
    with h5py.File(file, "r") as root:
        names: list[str] = []
        root.visit(names.append)
        names = [name for name in names if isinstance(root[name], h5py.Dataset) and root[name].dtype.names]
        return [
            TableEntry(Table.read(root, format="hdf5", path=name), index, name)
            for index, name in enumerate(names)
        ]


def read_json_table(file: IO[bytes]) -> Table:
    """Return the table in a JSON array of rows or object of columns."""
    import pandas as pd

    frame = pd.read_json(file, dtype=False, convert_dates=False, precise_float=True, encoding="utf-8-sig")
    return _convert_data_frame(frame)


def read_parquet_table(file: IO[bytes]) -> Table:
    """Return the table in a Parquet file, with the metadata of astropy or of an embedded VOTable."""
    import pandas as pd
    from pyarrow import parquet

    # Astropy's reader converts an integer column with nulls to floats, which corrupts long identifiers.
    def read_nullable_columns(names: list[str] | None) -> Table:
        return _convert_data_frame(pd.read_parquet(file, columns=names, dtype_backend="numpy_nullable"))

    schema = parquet.read_schema(file)
    metadata = schema.metadata or {}
    if b"table_meta_yaml" in metadata:
        # Astropy's reader pads each string to the longest.
        row_count = parquet.read_metadata(file).num_rows
        long_text_names = [
            name
            for name in schema.names
            if int(metadata.get(f"table::len::{name}".encode(), 0)) * row_count > MAX_PADDED_CHARACTERS
            and f"{name}.mask" not in schema.names
        ]
        table = Table.read(file, format="parquet", exclude_names=long_text_names or None)
        for name in long_text_names:
            index = len(set(schema.names[: schema.names.index(name)]) & set(table.colnames))
            table.add_column(read_nullable_columns([name])[name], index)
        for field in schema:
            if f"{field.name}.mask" in schema.names and re.fullmatch(r"u?int\d+|bool", str(field.type)):
                column, exact_values = table[field.name], read_nullable_columns([field.name])[field.name]
                table[field.name] = column.copy(data=np.ma.array(exact_values, mask=column.mask))
    else:
        table = read_nullable_columns(None)
    if VOTABLE_PARQUET_KEY in metadata:
        document = votable.parse(io.BytesIO(metadata[VOTABLE_PARQUET_KEY]), verify="ignore")
        element = document.get_first_table()
        for field in element.fields:
            column = table.columns.get(field.name)
            if isinstance(column, Column):
                column.unit = field.unit if column.unit is None else column.unit
                column.description = column.description or field.description
                column.meta.update({"ucd": field.ucd} if field.ucd else {})
        _copy_votable_metadata(document, element, table)
    return table


def _convert_data_frame(frame: Any) -> Table:
    """Return a pandas ``frame`` as a table. Astropy's conversion would pad each string to the longest."""
    import pandas as pd

    frame = (frame.reset_index() if any(frame.index.names) else frame).rename(columns=str)
    text_names = [name for name in frame if isinstance(frame[name].dtype, pd.StringDtype)]
    table = Table.from_pandas(frame.assign(**dict.fromkeys(text_names, 0)))
    for name in text_names:
        texts, mask = create_text_array(frame[name].fillna("").tolist()), frame[name].isna().to_numpy()
        table[name] = MaskedColumn(texts, mask=mask) if mask.any() else texts
    return table
