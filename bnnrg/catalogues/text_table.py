"""Parsing of the delimited text tables that source finders and spreadsheets write."""

import csv
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import batched, chain, islice, pairwise, takewhile
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
from astropy.table import Table

from bnnrg.catalogues.text_columns import TextColumn, build_table, is_unit_cell
from bnnrg.catalogues.units import parse_unit
from bnnrg.errors import InputError, InputWarning

DELIMITERS = ",", ";", "\t", "|", " "
MAX_HEADER_LINES = 1000
ROW_CHUNK_SIZE = 20_000
SEPARATOR_LINE_PATTERN = re.compile(r"[-=+|\s,;:`]*")
TOTAL_ROW_PATTERN = re.compile(r"(?i)\s*(grand |sub)?(totals?|sum|average|mean):?\s*")
COMMENT_MARKER_PATTERN = re.compile(r"^\s*[#!]+(?![,;\t|#])")


class Header(NamedTuple):
    """The line that names the columns of a text table."""

    line_count: int
    """The number of lines up to and including the header."""
    delimiter: str
    names: list[str]
    line: str = ""
    """The text of the line, with spaces instead of a comment marker."""
    is_commented: bool = False


def read_text_table(file: TextIO, is_header: Callable[[list[str]], bool]) -> Table:
    """Return the table below the line whose cells satisfy ``is_header``, without titles and empty rows."""
    lines = list(islice(file, MAX_HEADER_LINES))
    header = _find_header(lines, is_header)
    comments, data_lines = lines[: max(header.line_count - 1, 0)], lines[header.line_count :]
    if data_lines and _is_commented_unit_row(data_lines[0], header):
        data_lines[0] = _remove_comment_marker(data_lines[0])
    comments += [line for line in takewhile(COMMENT_MARKER_PATTERN.match, data_lines) if header.is_commented]
    chunks = [
        [pa.array(values, pa.string()) for values in zip(*rows, strict=True)]
        for rows in batched(_parse_rows(chain(data_lines, file), header), ROW_CHUNK_SIZE, strict=False)
    ]
    columns = [
        TextColumn(name, pa.chunked_array([chunk[index] for chunk in chunks], pa.string()))
        for index, name in enumerate(header.names)
    ]
    return build_table(columns, "".join(comments), allow_decimal_commas=header.delimiter != ",")


def _create_csv_reader(lines: Iterable[str], delimiter: str) -> Any:
    if delimiter == " ":
        lines = (line.strip().expandtabs(1) for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter in ", ")


def _split_line(line: str, delimiter: str) -> list[str]:
    return [" ".join(cell.split()) for cell in next(_create_csv_reader([line], delimiter), [])]


def _remove_comment_marker(line: str) -> str:
    return COMMENT_MARKER_PATTERN.sub(lambda match: " " * len(match[0]), line)


def _find_header(lines: list[str], is_header: Callable[[list[str]], bool]) -> Header:
    """Return the first header line, or else the last commented one, or else astropy's default names."""
    for delimiter in DELIMITERS:
        header = None
        for index, line in enumerate(lines):
            uncommented_line = _remove_comment_marker(line)
            names = _split_line(uncommented_line, delimiter)
            if (len(names) > 1 or delimiter == DELIMITERS[-1]) and is_header(names):
                if delimiter == " " and len(names) > len(tokens := _join_units(names)) and is_header(tokens):
                    names = tokens
                header = Header(index + 1, delimiter, names, uncommented_line, uncommented_line != line)
                if not header.is_commented:
                    break
        if header:
            return header
    if (first_line := next(filter(None, map(str.strip, lines)), None)) is None:
        raise InputError("the file is empty")
    first_row = next((line for line in lines if line.strip() and not line.startswith("#")), "")
    for delimiter in DELIMITERS:
        if is_header(names := [f"col{index + 1}" for index in range(len(_split_line(first_row, delimiter)))]):
            return Header(0, delimiter, names, is_commented=True)
    raise InputError(
        f"no header line has position columns such as RA and Dec; the first line is {first_line[:200]!r}. "
        "Specify them with --ra and --dec"
    )


def _join_units(names: list[str]) -> list[str]:
    """Return the words of a space-delimited header, with each bracketed unit joined to the preceding name."""
    joined_names = names[:1]
    for name in names[1:]:
        if re.fullmatch(r"[(\[].*[)\]]", name):
            joined_names[-1] += f" {name}"
        else:
            joined_names.append(name)
    return joined_names


def _is_commented_unit_row(line: str, header: Header) -> bool:
    if not COMMENT_MARKER_PATTERN.match(line):
        return False
    cells = _split_line(line := _remove_comment_marker(line), header.delimiter)
    is_complete = len(cells) == len(header.names) or bool(_split_aligned_line(line, header))
    return is_complete and all(map(is_unit_cell, cells)) and any(map(parse_unit, cells))


def _split_aligned_line(line: str, header: Header) -> list[str] | None:
    """Return the cells of a line whose values are aligned with the names in ``header``, or None.

    Unlike splitting at spaces, this preserves blank cells and cells of several words.
    """
    spans = [match.span() for match in re.finditer(r"\S+", header.line)]
    if header.delimiter != " " or len(spans) != len(header.names) or '"' in line:
        return None
    starts, ends = zip(*spans, strict=True)
    line = line.rstrip().ljust(ends[-1])
    for boundaries, edge in (ends[:-1], -1), (starts[1:], 0):
        cells = [line[start:end] for start, end in pairwise([0, *boundaries, None])]
        splits_word = any(" " not in line[boundary - 1 : boundary + 1] for boundary in boundaries)
        if not splits_word and all(cell.isspace() or cell[edge] != " " for cell in cells):
            return [cell.strip() for cell in cells]
    # A unit is often centred under its name.
    cells = [""] * len(spans)
    for word in re.finditer(r"\S+", line):
        indices = [
            index for index, (start, end) in enumerate(spans) if start < word.end() and word.start() < end
        ]
        if len(indices) != 1 or cells[indices[0]] or not is_unit_cell(word[0]):
            return None
        cells[indices[0]] = word[0]
    return cells


def _parse_rows(lines: Iterable[str], header: Header) -> Iterator[list[str]]:
    """Yield the cells of each data row in ``lines``, which follow ``header``."""
    row_lines: list[str] = []
    delimiter, names = header.delimiter, header.names

    def record_line(line: str) -> str:
        row_lines.append(line)
        return line

    reader = _create_csv_reader(map(record_line, lines), delimiter)
    for cells in reader:
        line_number = header.line_count + reader.line_num
        if len(row_lines) > 1 and _has_unbalanced_quote(row_lines, delimiter, len(names)):
            raise InputError(
                f'line {line_number - len(row_lines) + 1} opens a quote (") that spans the following rows; '
                "close or remove it"
            )
        line = row_lines[-1]
        row_lines.clear()
        if SEPARATOR_LINE_PATTERN.fullmatch("".join(cells)) or (
            cells[0].startswith("#") and (header.is_commented or len(cells) != len(names))
        ):
            continue
        if delimiter == " " and (len(cells) != len(names) or len(line) == len(header.line)):
            cells = _split_aligned_line(line, header) or cells
            # Selavy leaves its last column blank, and a value that overflows its width breaks the alignment.
            if len(cells) == len(names) - 1 and names[-1] == "comment":
                cells.append("")
        elif delimiter == "|":
            cells = [cell.strip() for cell in cells]
        if len(cells) != len(names):
            message = f"line {line_number} has {len(cells)} values for {len(names)} columns"
            if len(cells) < len(names) and not line.endswith(("\n", "\r")):
                raise InputError(f"truncated file: {message}")
            if any(cells[len(names) :]) or delimiter == " ":
                raise InputError(f"{message}; a value is missing or contains the delimiter {delimiter!r}")
            cells = (cells + [""] * len(names))[: len(names)]
        if TOTAL_ROW_PATTERN.fullmatch(cells[0]):
            message = f"skipped line {line_number}, which is the summary row {cells[0]!r}"
            warnings.warn(message, InputWarning, stacklevel=2)
        elif cells != names:
            yield cells


def _has_unbalanced_quote(lines: list[str], delimiter: str, column_count: int) -> bool:
    """Return whether ``lines``, which parse as one row, would be several rows without their quotes."""
    first_row, *other_rows = _create_csv_reader((line.replace('"', "") for line in lines), delimiter)
    return len(first_row) >= column_count and any(
        len(cells) == column_count and re.search(r"\d", "".join(cells)) for cells in other_rows
    )
