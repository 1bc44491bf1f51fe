"""Reading source catalogues, whose compression and format are detected from the file's contents."""

import csv
import io
import json
import lzma
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from astropy.coordinates import SkyCoord
from astropy.io import ascii, fits
from astropy.table import Column, Table
from astropy.utils.data import get_readable_fileobj

from bnnrg.catalogues import containers
from bnnrg.catalogues.columns import create_text_array, find_column_name
from bnnrg.catalogues.containers import METADATA_PREFIX, TableEntry
from bnnrg.catalogues.coordinates import find_position_columns, has_positions
from bnnrg.catalogues.frames import ALL_COLUMNS, declare_frame, find_table_frame
from bnnrg.catalogues.region_files import find_region_format, read_region_table
from bnnrg.catalogues.units import complete_units
from bnnrg.errors import InputError, InputWarning
from bnnrg.storage import PathLike

PREFIX_SIZE = 2**16
ESCAPED_KEY = "BNN_ESCAPED"
PARSER_ERRORS = (
    *(OSError, EOFError, LookupError, TypeError, ValueError),
    *(csv.Error, fits.VerifyError, lzma.LZMAError, zlib.error),
)


def read_catalogue(path: PathLike, columns: Sequence[str] = (), table: int | str | None = None) -> Table:
    """Return the catalogue in a table or region file, which may be compressed.

    ``columns`` are the names that identify the header line of a text file, and the table in a file of
    several; by default, position columns or a key column do. ``table`` selects a table by name or by
    index, which in a FITS file is the index of the HDU.
    """
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        with warnings.catch_warnings(record=True, action="ignore") as input_warnings:
            warnings.simplefilter("always", InputWarning)
            with path.open("rb") as raw_file, get_readable_fileobj(raw_file, encoding="binary") as file:
                catalogue = _select_table(_read_tables(path, file, columns), columns, table)
            _apply_sidecar(catalogue, get_metadata_path(path))
            complete_units(catalogue)
            declare_frame(catalogue, ALL_COLUMNS, find_table_frame(catalogue.meta))
    except (InputError, ascii.core.OptionalTableImportError) as error:
        raise InputError(f"{path}: {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; in a spreadsheet, save it as CSV UTF-8") from None
    except PARSER_ERRORS as error:
        raise InputError(f"{path}: corrupt or truncated catalogue: {error}") from error
    for warning in input_warnings:
        warnings.warn(f"{path}: {warning.message}", InputWarning, stacklevel=2)
    return catalogue


def convert_to_table(catalogue: Any, name: str) -> Table:
    """Return an astropy table, a ``SkyCoord``, a DataFrame or a table HDU as a table. Errors use ``name``."""
    if isinstance(catalogue, Table):
        return Table(catalogue, copy=False)
    if isinstance(catalogue, SkyCoord):
        coordinates = catalogue.icrs.reshape(-1)
        return Table({"ra": coordinates.ra.deg, "dec": coordinates.dec.deg}, units=["deg", "deg"])
    if isinstance(catalogue, fits.BinTableHDU | fits.TableHDU):
        return Table.read(catalogue)
    import pandas as pd

    if isinstance(catalogue, pd.DataFrame):
        return Table.from_pandas(catalogue.rename(columns=str), index=catalogue.index.name is not None)
    raise InputError(
        f"{name} must be a path, an astropy Table, a SkyCoord or a DataFrame, not {type(catalogue).__name__}"
    )


def has_key_column(column_names: Sequence[str]) -> bool:
    """Return whether a table can be joined to cutouts by ``file``, or to an HDF5 set by ``index``."""
    return any(find_column_name(column_names, key) for key in ("file", "index"))


def is_fits_table(path: Path) -> bool:
    """Return whether the FITS file ``path`` contains no image."""
    with warnings.catch_warnings(action="ignore"), fits.open(path) as hdus:
        return not any(hdu.is_image and len(hdu.shape) > 1 for hdu in hdus)


def get_metadata_path(path: Path) -> Path:
    """Return the path of the JSON sidecar file that stores the metadata of the CSV file ``path``."""
    return path.with_name(f"{path.name}.json")


def _has_columns(column_names: Sequence[str], required_names: Sequence[str]) -> bool:
    if required_names:
        return all(find_column_name(column_names, name) for name in required_names)
    return bool(find_position_columns(column_names)) or has_key_column(column_names)


def _read_tables(path: Path, file: IO[bytes], columns: Sequence[str]) -> list[TableEntry]:
    """Return every table in ``file``, which is the decompressed content of ``path``."""
    prefix = file.read(PREFIX_SIZE).removeprefix(b"\xef\xbb\xbf")
    file.seek(0)
    if prefix.startswith(b"SIMPLE  ="):
        return containers.read_fits_tables(path)
    if prefix.lstrip().startswith(b"<") and b"VOTABLE" in prefix:
        return containers.read_votables(file)
    if prefix.startswith(b"\x89HDF"):
        return containers.read_hdf5_tables(file)
    if prefix.startswith(b"PAR1"):
        return [TableEntry(containers.read_parquet_table(file))]
    if b"".join(prefix.split(maxsplit=1)).startswith((b"[{", b'{"')):
        return [TableEntry(containers.read_json_table(file))]
    if prefix.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError("unsupported spreadsheet or archive format; save it as CSV UTF-8")
    text_prefix = "\n".join([*prefix.decode("utf-8", "replace").splitlines(), ""])
    with io.TextIOWrapper(file, encoding="utf-8-sig", newline="") as text_file:
        return [TableEntry(_read_text(path, text_file, text_prefix, columns))]


def _read_text(path: Path, file: io.TextIOWrapper, prefix: str, columns: Sequence[str]) -> Table:
    def read_content() -> str:
        file.reconfigure(newline=None)
        return file.read()

    if region_format := find_region_format(prefix):
        return read_region_table(read_content(), region_format)
    # These import PyArrow, which no other format needs.
    from bnnrg.catalogues import ascii_formats
    from bnnrg.catalogues.text_table import read_text_table

    if reader_class := ascii_formats.find_reader_class(prefix):
        return ascii_formats.read_ascii_table(read_content(), reader_class)
    if readme_path := ascii_formats.find_cds_readme(path):
        return ascii_formats.read_cds_table(read_content(), path, readme_path)
    return read_text_table(file, lambda names: _has_columns(names, columns))


def _select_table(entries: list[TableEntry], columns: Sequence[str], key: int | str | None) -> Table:
    """Return the table that ``key`` selects, or else the first that has ``columns`` or positions."""
    if not entries:
        raise InputError("the file contains no table")
    if key is not None:
        matches = [entry for entry in entries if entry.name.lower() == str(key).lower()]
        if not (matches := matches or [entry for entry in entries if str(entry.number) == str(key)]):
            raise InputError(f"--catalogue-table must be one of {', '.join(map(str, entries))}, not {key!r}")
        return matches[0].table

    def rank_entry(entry: TableEntry) -> tuple[bool, bool, bool]:
        has_columns = _has_columns(entry.table.colnames, columns)
        return has_columns if columns else has_positions(entry.table), has_columns, len(entry.table) > 0

    selected_entry = max(entries, key=rank_entry)
    if skipped_names := [str(entry) for entry in entries if entry is not selected_entry]:
        message = (
            f"read table {selected_entry} and skipped {', '.join(skipped_names)}; "
            "select another with --catalogue-table"
        )
        warnings.warn(message, InputWarning, stacklevel=2)
    return selected_entry.table


def _apply_sidecar(table: Table, sidecar_path: Path) -> None:
    """Add the metadata in ``sidecar_path`` to ``table``, unless the file is absent, invalid or unrelated."""
    try:
        metadata: Any = json.loads(sidecar_path.read_text(encoding="utf-8"))
    except OSError, ValueError, RecursionError:
        return
    if not isinstance(metadata, dict) or not all(key.startswith(METADATA_PREFIX) for key in metadata):
        return
    if metadata.pop(ESCAPED_KEY, False) is True:
        table.rename_columns(table.colnames, [name.removeprefix("'") for name in table.colnames])
        for column in table.itercols():
            if isinstance(column, Column) and column.dtype.kind in "UO":
                column[:] = create_text_array([text.removeprefix("'") for text in column.tolist()])
    table.meta.update(metadata)
