"""Lossless writing of source catalogues, in the format that the extension of the path selects."""

import io
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.table import Column, Table
from astropy.time import Time

from bnnrg.catalogues.chunks import join_parts, merge_small_chunks, select_layout_rows, split_chunks
from bnnrg.catalogues.columns import TEXT_FORMAT_KEY
from bnnrg.catalogues.containers import METADATA_PREFIX
from bnnrg.catalogues.fits_writer import write_fits
from bnnrg.catalogues.readers import ESCAPED_KEY, get_metadata_path
from bnnrg.catalogues.text_storage import (
    escape_formula,
    needs_variable_width,
    read_texts,
    replace_values,
)
from bnnrg.catalogues.votable_writer import write_votable
from bnnrg.errors import InputError, get_option
from bnnrg.storage import check_output_rules, protect_output, write_atomically, write_text

FORMATS = {
    ".fits": "fits",
    ".fit": "fits",
    ".parquet": "parquet",
    ".vot": "votable",
    ".xml": "votable",
    ".ecsv": "ascii.ecsv",
    ".csv": "ascii.csv",
}
UNIX_EPOCH = np.datetime64(0, "s")


def get_output_format(path: Path) -> str:
    """Return the name of the astropy format for the extension of ``path``, or raise ``InputError``."""
    return get_option("table format", path.suffix.lower(), FORMATS)


@contextmanager
def protect_sidecar(path: Path | None, input_paths: Iterable[Path] = ()) -> Iterator[None]:
    """If ``path`` is a CSV file, refuse to replace any file but a sidecar with its sidecar."""
    is_csv = path is not None and FORMATS.get(path.suffix.lower()) == "ascii.csv"
    with protect_output(
        get_metadata_path(path) if path and is_csv else None, True, input_paths, _check_sidecar
    ):
        yield


def write_catalogue(path: Path, table: Table) -> None:
    """Write ``table`` in the format of the extension of ``path``. CSV metadata goes to a sidecar file."""
    write_catalogue_chunks(path, lambda: (table[rows] for rows in split_chunks(len(table))))


def write_catalogue_chunks(path: Path, iterate_chunks: Callable[[], Iterator[Table]]) -> None:
    """As :func:`write_catalogue`, for a table of which only a few chunks are in memory at a time.

    ``iterate_chunks`` is called up to twice. It yields at least one chunk, and all have the same metadata.
    """
    with protect_sidecar(path), write_atomically(path) as temporary_path:
        chunks, output_format = merge_small_chunks(iterate_chunks()), get_output_format(path)
        table = next(chunks)
        if (second_chunk := next(chunks, None)) is None:
            _write_table(temporary_path, table, path)
        else:
            table, variable_names = select_layout_rows(chain([table, second_chunk], chunks))
            del second_chunk
            write_part = partial(_write_table, output_path=path, variable_names=variable_names)
            join_parts(temporary_path, output_format, table, merge_small_chunks(iterate_chunks()), write_part)
        if get_output_format(path) == "ascii.csv":
            # If the table is about to be refused, the sidecar of the existing file must stay.
            check_output_rules(path)
            metadata = {key: value for key, value in table.meta.items() if key.startswith(METADATA_PREFIX)}
            write_text(get_metadata_path(path), json.dumps(metadata | {ESCAPED_KEY: True}, indent=1) + "\n")


def check_writable(path: Path, table: Table, new_columns: Mapping[str, np.ndarray]) -> None:
    """Raise the error, if any, that writing ``table`` and ``new_columns`` would raise. No file remains."""
    texts = read_texts(table.columns[0]) if get_output_format(path) == "ascii.ecsv" else None
    if any(text.lstrip().startswith("#") for text in texts or []):
        raise InputError(f"{path}: ECSV would parse rows that begin with # as comments; use .fits or .csv")
    sample_rows = [0]
    for column in table.itercols() if len(table) else []:
        if isinstance(column, Column) and column.dtype == object:
            sample_rows.append(next((row for row, value in enumerate(column.tolist()) if value is None), 0))
        elif isinstance(column, Column) and column.dtype.kind == "u" and column.ndim == 1:
            sample_rows.append(int(column.argmax()))
    for sample in table[sample_rows] if len(table) else table, Table(dict(new_columns)):
        if not sample.colnames:
            continue
        with write_atomically(path, dry_run=True) as temporary_path:
            _write_table(temporary_path, sample, path)


def _check_sidecar(path: Path) -> None:
    with suppress(ValueError, RecursionError):
        metadata = json.loads(path.read_bytes())
        if (
            isinstance(metadata, dict)
            and metadata
            and all(key.startswith(METADATA_PREFIX) for key in metadata)
        ):
            return
    raise InputError(f"{path} exists and is not a sidecar that bnnrg wrote; move it, or choose another name")


def _write_table(
    temporary_path: Path, table: Table, output_path: Path, variable_names: set[str] | None = None
) -> None:
    writers: dict[str, Callable[[Path, Table], None]] = {
        "fits": write_fits,
        "parquet": _write_parquet,
        "votable": write_votable,
        "ascii.ecsv": _write_ecsv,
        "ascii.csv": _write_csv,
    }
    output_format = get_output_format(output_path)
    with warnings.catch_warnings(action="ignore"):
        try:
            columns = {
                name: _convert_column(column, None if variable_names is None else name in variable_names)
                for name, column in table.columns.items()
            }
            meta = {key: value for key, value in table.meta.items() if key != ESCAPED_KEY}
            writers[output_format](temporary_path, Table(columns, meta=meta, copy=False))
        except (AttributeError, TypeError, ValueError, NotImplementedError, fits.VerifyError) as error:
            raise InputError(
                f"{output_path}: format {output_format} cannot store the table ({error}); use another format"
            ) from error


def _convert_column(column: Any, is_variable: bool | None) -> Any:
    """Return dates as ``Time``, and text as ``StringDType`` if ``is_variable``, or by default if shorter."""
    if isinstance(column, Column) and column.dtype.kind == "M":
        times = Time(np.ma.masked_where(np.isnat(column), np.where(np.isnat(column), UNIX_EPOCH, column)))
        times.info.description, times.info.meta = column.description, column.meta
        return times
    if (texts := read_texts(column)) is None:
        return column
    if needs_variable_width(texts) if is_variable is None else is_variable:
        return replace_values(column, np.array(texts, "T"))
    if np.ma.is_masked(column) and column.dtype.kind in "SU":
        return column.copy(data=np.ma.array(np.array(texts, str), mask=column.mask))
    return replace_values(column, np.array(texts, str))


def _write_parquet(path: Path, table: Table) -> None:
    from bnnrg.catalogues.parquet_writer import write_parquet

    write_parquet(path, table)


def _write_ecsv(path: Path, table: Table) -> None:
    table.write(buffer := io.StringIO(newline=""), format="ascii.ecsv")
    # Astropy declares NumPy's name of the type, which ECSV does not allow.
    variable_count = sum(
        column.dtype.kind == "T" for column in table.itercols() if isinstance(column, Column)
    )
    text = buffer.getvalue()
    if variable_count:
        text = re.sub(r"(?<=datatype: )StringDType\d+", "string", text, count=variable_count)
    path.write_text(text, encoding="utf-8", newline="")


def _write_csv(path: Path, table: Table) -> None:
    columns = {}
    for name, column in table.columns.items():
        if (texts := read_texts(column)) is not None:
            column = Column(np.array(list(map(escape_formula, texts)), "T"))
        elif isinstance(column, Column):
            # A display format would round the values. That of a text input reproduces them.
            column = column.copy(copy_data=False)
            column.format = column.meta.get(TEXT_FORMAT_KEY)
        columns[escape_formula(name)] = column
    with path.open("w", encoding="utf-8", newline="") as file:
        Table(columns, copy=False).write(file, format="ascii.csv", fast_writer=False)
