"""Conversion of the cells of a text table to typed columns with units, without changing their text."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from astropy import units
from astropy.table import Column, MaskedColumn, Table

from bnnrg.catalogues.columns import TEXT_FORMAT_KEY, create_text_array, normalise_column_name
from bnnrg.catalogues.coordinates import find_position_columns
from bnnrg.catalogues.frames import ALL_COLUMNS, declare_frame, parse_comments, parse_frame
from bnnrg.catalogues.units import NO_UNIT_PATTERN, find_implied_unit, parse_angle_unit, parse_unit

INTEGER_PATTERN = r"^(0|-?[1-9]\d*)$"
FLOAT_PATTERN = r"(?i)^[-+]?(((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)(e[-+]\d+)?|\d\.\d+e\d+|nan|inf)$"
"""Excludes 007 and 12E3, which are identifiers."""
TRAILING_ZERO_PATTERN = r"\.\d+0$"
NUMBER_PREFIX_PATTERN = re.compile(r"\s*[-+\u2212]?\.?\d")


@dataclass
class TextColumn:
    """The cells of a column as an Arrow array of strings, and what the file's header states about it."""

    name: str
    cells: Any
    unit: Any = None
    description: str | None = None
    ucd: str | None = None
    is_numeric: bool | None = None
    """Whether the format declares numbers or text. It is None if the format declares no types."""


def build_table(columns: list[TextColumn], comments: str, allow_decimal_commas: bool = False) -> Table:
    """Return the table of ``columns``, with the units and frame that they or the ``comments`` state."""
    names = [column.name for column in columns]
    position_names = find_position_columns(names) or ()
    while _has_unit_row(columns, position_names):
        for column in columns:
            _apply_unit_cell(column, column.name in position_names)
    table = Table()
    for index, column in enumerate(columns):
        unit = find_implied_unit(column.name, names, comments) if column.unit is None else column.unit
        is_position = column.name in position_names
        result = _convert_cells(column, allow_decimal_commas, is_position or unit is not None)
        # Spreadsheets export unnamed empty columns, which are dropped.
        if column.name or np.any(np.ma.asarray(result).compressed() != ""):
            # Sexagesimal text is degrees if the column's name says so, but hours if only its unit does.
            result.unit = column.unit if is_position and result.dtype.kind in "UO" else unit
            result.description = column.description or None
            result.meta.update({"ucd": column.ucd} if column.ucd else {})
            table.add_column(
                result, name=column.name or f"column{index + 1}", rename_duplicate=True, copy=False
            )
    declare_frame(table, ALL_COLUMNS, parse_comments(comments))
    return table


def is_unit_cell(cell: str) -> bool:
    """Return whether ``cell`` is a unit, is in square brackets, or is a placeholder such as ``--``."""
    return bool(NO_UNIT_PATTERN.fullmatch(cell) or re.fullmatch(r"\[.*\]", cell) or parse_unit(cell))


def _has_unit_row(columns: list[TextColumn], position_names: tuple[str, ...]) -> bool:
    """Return whether the first row holds the units or the equinox of the columns, instead of a source."""
    if not columns or not len(columns[0].cells):
        return False
    cells = [column.cells[0].as_py().strip() for column in columns]
    position_cells = [
        cell for column, cell in zip(columns, cells, strict=True) if column.name in position_names
    ]
    if any(map(NUMBER_PREFIX_PATTERN.match, position_cells)):
        return False
    if position_cells and all(
        parse_angle_unit(cell) or parse_unit(cell) or any(parse_frame(cell)) for cell in position_cells
    ):
        return True
    return all(map(is_unit_cell, cells)) and any(
        parse_unit(cell) and any(map(NUMBER_PREFIX_PATTERN.match, column.cells[1:20].to_pylist()))
        for column, cell in zip(columns, cells, strict=True)
    )


def _apply_unit_cell(column: TextColumn, is_position: bool) -> None:
    """Remove the first cell of ``column``, and store the unit or the frame that it states."""
    cell, column.cells = column.cells[0].as_py(), column.cells[1:]
    if is_position and any(parse_frame(cell)):
        column.description = cell.strip()
    if is_position and (angle_unit := parse_angle_unit(cell)):
        column.unit = units.Unit("hourangle" if angle_unit == "hour" else angle_unit)
    else:
        column.unit = parse_unit(cell) or column.unit


def _convert_cells(column: TextColumn, allow_decimal_commas: bool, is_quantity: bool) -> Column:
    """Return a numeric column if the conversion of the cells is lossless, and otherwise a text column."""
    trimmed_cells = pc.utf8_trim_whitespace(column.cells)
    is_present = pc.not_equal(trimmed_cells, "")
    values, mask = pc.filter(trimmed_cells, is_present), ~np.asarray(is_present, bool)
    # In 1,234 the comma may be a thousands separator, so such a column remains text.
    if (
        allow_decimal_commas
        and not _match_all(values, r"^(0|-?[1-9]\d{0,2}(,\d{3})*)$")
        and _match_all(values, r"^[^.]*$")
    ):
        values = pc.replace_substring(values, ",", ".")
    is_identifier = normalise_column_name(column.name).endswith(("name", "id", "ids"))
    numeric_types, text_format = [], None
    if column.is_numeric is False or not len(values):
        pass
    elif _match_all(values, INTEGER_PATTERN):
        numeric_types = [pa.int64(), pa.uint64()]
    elif column.is_numeric or (_match_all(values, FLOAT_PATTERN) and not is_identifier):
        text_format = _find_text_format(values)
        # As floats, the labels 12.1 and 12.10 would be equal.
        has_trailing_zeros = pc.any(pc.match_substring_regex(values, TRAILING_ZERO_PATTERN)).as_py()
        if text_format or is_quantity or column.is_numeric or not has_trailing_zeros:
            numeric_types = [pa.float64()]
    for numeric_type in numeric_types:
        numbers = np.zeros(len(mask), numeric_type.to_pandas_dtype())
        try:
            numbers[~mask] = pc.cast(values, numeric_type)
        except pa.ArrowInvalid:
            continue
        meta = {TEXT_FORMAT_KEY: text_format} if text_format else {}
        return MaskedColumn(numbers, mask=mask, meta=meta) if mask.any() else Column(numbers, meta=meta)
    return Column(create_text_array(column.cells.to_pylist()))


def _find_text_format(values: Any) -> str | None:
    """Return the format specification that reproduces ``values``, or None if ``str`` does or none does."""
    if _match_all(values, r"(?i)^(-?\d+\.(0|\d*[1-9])|nan)$"):
        return None
    if _match_all(values, r"^(-?\d+(\.\d*[1-9])?|nan)$") and _match_all(values, r"^.{1,16}$"):
        return ".15g"
    if match := re.search(r"\.(\d{1,15})([eE]?)", values[0].as_py()):
        precision, exponent = len(match[1]), match[2]
        digits = rf"\d\.\d{{{precision}}}{exponent}[-+]\d\d" if exponent else rf"\d+\.\d{{{precision}}}"
        for sign, sign_pattern in ("", "-?"), ("+", "[-+]"):
            if _match_all(values, rf"^({sign_pattern}{digits}|nan)$"):
                return f"{sign}.{precision}{exponent or 'f'}"
    return None


def _match_all(values: Any, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(values, pattern)).as_py())
