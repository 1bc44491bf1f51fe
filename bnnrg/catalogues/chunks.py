"""Writing of a table in chunks of rows, so that memory does not grow with its length.

Each chunk is written as a complete small file, a part, whose rows are then copied to the output. A few layout
rows precede every chunk. They have each column's longest text and a masked value, so all parts are alike.
"""

import base64
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import numpy as np
from astropy.io import fits
from astropy.table import Column, Table, vstack

from bnnrg.catalogues.fits_writer import BLOCK_BYTES, create_row_type
from bnnrg.catalogues.text_storage import is_padding_excessive, read_texts
from bnnrg.errors import InputError

CHUNK_ROW_COUNT = 50_000
SENTINEL_RANGE = 256
"""A FITS null is the least unused integer, so the layout has each used value this near the minimum."""
MAX_HEAP_BYTES = 2**31


def split_chunks(row_count: int) -> list[slice]:
    """Return the rows of each chunk of a table. There is always at least one."""
    return [slice(start, start + CHUNK_ROW_COUNT) for start in range(0, max(row_count, 1), CHUNK_ROW_COUNT)]


def stack_chunks(chunks: Iterable[Table]) -> Table:
    """Return ``chunks`` as one table, with the metadata of the first."""
    first, *others = chunks
    if not others:
        return first
    table = vstack([Table(chunk, meta={}, copy=False) for chunk in (first, *others)], "exact", "silent")
    table.meta = first.meta
    for name in table.colnames:
        table[name].info.meta = first[name].info.meta
    return table


def merge_small_chunks(chunks: Iterable[Table]) -> Iterator[Table]:
    """Yield ``chunks``, joined so that all but the last have at least ``CHUNK_ROW_COUNT`` rows."""
    pending: list[Table] = []
    for chunk in chunks:
        if sum(len(table) for table in pending) >= CHUNK_ROW_COUNT:
            yield stack_chunks(pending)
            pending = []
        pending.append(chunk)
    yield stack_chunks(pending)


def select_layout_rows(chunks: Iterable[Table]) -> tuple[Table, set[str]]:
    """Return the layout rows of ``chunks``, and the names of the text columns that need a variable width."""
    samples, row_count, widths, total_lengths = list[Table](), 0, dict[str, int](), Counter[str]()
    for chunk in chunks:
        rows, row_count = {0}, row_count + len(chunk)
        for name, column in chunk.columns.items() if len(chunk) else ():
            if (texts := read_texts(column)) is not None:
                lengths = np.fromiter(map(len, texts), int)
                sizes = np.fromiter(map(len, map(str.encode, texts)), int)
                rows |= {int(values.argmax()) for values in (lengths, sizes, sizes - lengths)}
                widths[name] = max(widths.get(name, 0), int(lengths.max()))
                total_lengths[name] += int(lengths.sum())
            rows.update(_find_null_rows(column))
        samples += [chunk[sorted(rows)]] if len(chunk) else []
    names = {name for name in widths if is_padding_excessive(widths[name], row_count, total_lengths[name])}
    return stack_chunks(samples), names


def join_parts(
    path: Path,
    output_format: str,
    layout: Table,
    chunks: Iterable[Table],
    write_part: Callable[[Path, Table], None],
) -> None:
    """Write ``chunks`` to ``path``. ``write_part`` writes a table as a whole file in ``output_format``."""
    with TemporaryDirectory(prefix="bnnrg-") as directory:

        def create_part(name: str, table: Table) -> Path:
            write_part(part_path := Path(directory, name), table)
            return part_path

        parts = (create_part("part", stack_chunks([layout, chunk])) for chunk in chunks)
        match output_format:
            case "fits":
                _join_fits(path, parts, len(layout))
            case "parquet":
                _join_parquet(path, parts, len(layout))
            case "votable":
                _join_votables(path, parts, create_part("layout", layout).read_bytes())
            case _:
                once, twice = (create_part("layout", stack_chunks([layout] * n)).read_bytes() for n in (1, 2))
                with path.open("wb") as file:
                    file.write(once[: 2 * len(once) - len(twice)])
                    file.writelines(part.read_bytes()[len(once) :] for part in parts)


def _find_null_rows(column: Column) -> list[int]:
    """Return the rows that determine whether ``column`` has a null, and which value stands for it."""
    mask = np.reshape(getattr(column, "mask", False) | np.zeros(column.shape, bool), (len(column), -1))
    rows = [int(mask.any(1).argmax()), int(mask.all(1).argmin())]
    if isinstance(column, Column) and column.dtype.kind in "iu":
        values = np.asarray(column).ravel()
        indices = np.flatnonzero(
            ~mask.ravel() & (values.astype(float) <= np.iinfo(column.dtype).min + SENTINEL_RANGE)
        )
        rows += (indices[np.unique(values[indices], return_index=True)[1]] // mask.shape[1]).tolist()
    return rows


def _join_fits(path: Path, parts: Iterable[Path], skipped_count: int) -> None:
    row_count = 0
    with path.open("wb") as file, TemporaryFile() as heap:
        for part_path in parts:
            with part_path.open("rb") as part:
                headers = fits.Header.fromfile(part), fits.Header.fromfile(part)
                header, row_type = headers[1], create_row_type(headers[1])
                data = bytearray(part.read(header["NAXIS1"] * header["NAXIS2"]))
                rows = np.frombuffer(data, row_type)[skipped_count:]
                for name in row_type.names or ():
                    if "P" in header[f"TFORM{name}"]:
                        rows[name][:, 1] += heap.tell()
                heap.write(part.read(header["PCOUNT"]))
            if heap.tell() >= MAX_HEAP_BYTES:
                raise InputError("FITS cannot store over 2 GB of variable-length text; use .parquet")
            file.seek(file.tell() or sum(len(item.tostring()) for item in headers))
            file.write(rows.tobytes())
            row_count += len(rows)
        header.update(NAXIS2=row_count, PCOUNT=heap.tell())
        heap.seek(0)
        shutil.copyfileobj(heap, file)
        file.write(bytes(-file.tell() % BLOCK_BYTES))
        file.seek(0)
        file.writelines(item.tostring().encode() for item in headers)


def _join_parquet(path: Path, parts: Iterable[Path], skipped_count: int) -> None:
    from pyarrow import parquet

    with ExitStack() as stack:
        writer = None
        for table in map(parquet.read_table, parts):
            writer = writer or stack.enter_context(parquet.ParquetWriter(path, table.schema))
            writer.write_table(table.slice(skipped_count))


def _join_votables(path: Path, parts: Iterable[Path], layout_document: bytes) -> None:
    def split_document(document: bytes) -> tuple[bytes, bytes, bytes]:
        start = document.index(b">", document.rindex(b"<STREAM")) + 1
        stop = document.rindex(b"</STREAM>")
        return document[:start], base64.b64decode(document[start:stop]), document[stop:]

    head, layout_rows, tail = split_document(layout_document)
    remainder = b""
    with path.open("wb") as file:
        file.write(head + b"\n")
        for part in parts:
            rows = remainder + split_document(part.read_bytes())[1][len(layout_rows) :]
            # Base64 encodes three bytes at a time, and may be padded only at its end.
            length = len(rows) // 3 * 3
            file.write(base64.encodebytes(rows[:length]))
            remainder = rows[length:]
        file.write(base64.encodebytes(remainder) + tail)
