"""Conversion of position columns to degrees: numbers, sexagesimal text and split sexagesimal columns."""

import re
from typing import Any

import numpy as np
from astropy.table import Column
from astropy.units import Quantity

from bnnrg.catalogues.columns import ASCII_TRANSLATION, convert_to_floats, convert_to_strings, get_column
from bnnrg.catalogues.units import parse_angle_unit
from bnnrg.errors import InputError

DEGREES_PER_UNIT = {"deg": 1.0, "rad": 180 / np.pi, "hour": 15.0}
SEXAGESIMAL_PATTERN = re.compile(
    r"([-+]?) ?(\d{1,3})([hd°: ]) ?(\d\d?(?:\.\d*)?)(?:[m':\u2032 ] ?(\d\d?(?:\.\d*)?)?[s\"\u2033]?)?"
)
CASA_ANGLE_PATTERN = re.compile(r"^([-+]?\d+)\.(\d\d)\.(?=\d)")
"""Matches degrees as CASA writes them: -30.15.00.0."""
FIRST_PART_PATTERN = re.compile(r"hours?|hrs?|hh?|degrees?|deg|dd?|(?<![hd])$")
MINUTE_NAMES = "m", "mm", "min", "mins", "minute", "minutes", "arcmin", "am"
SECOND_NAMES = "s", "ss", "sec", "secs", "second", "seconds", "arcsec", "as"
SIGN_NAMES = "-", "sign", "sgn", "sig"
NEGATIVE_SIGNS = "-", "\u2212", "\u2013", "-1", "-1.0", "S"


def read_angles(table: Any, name: str, unit: str | None, is_right_ascension: bool) -> tuple[np.ndarray, bool]:
    """Return the angles in degrees that start in the column ``name``, and whether that unit was assumed.

    ``unit`` is a key of ``DEGREES_PER_UNIT``, and overrides the column's unit.
    """
    column = get_column(table, name)
    if not isinstance(column, Column | Quantity):
        raise InputError(f"column {column.info.name} must be numbers or text, not {type(column).__name__}")
    column = Column(column, name=column.info.name) if isinstance(column, Quantity) else column
    if column.ndim != 1:
        raise InputError(f"column {column.name} must have one value per row, not shape {column.shape}")
    # RAd is in degrees, not radians.
    name_unit = "deg" if column.name.lower() == "rad" else parse_angle_unit(column.name)
    unit = unit or (parse_angle_unit(str(column.unit)) if str(column.unit or "").strip("-") else name_unit)
    if (minutes := _read_part(table, column.name, MINUTE_NAMES, 1)) is not None:
        values = convert_to_floats(column)
        if np.isfinite(values + minutes).any() and not np.any(values[np.isfinite(values)] % 1):
            unit = unit or ("hour" if is_right_ascension and _is_hour_range(values) else "deg")
            return _combine_parts(table, column.name, values, minutes) * DEGREES_PER_UNIT[unit], False
    return _convert_to_degrees(column, unit, is_right_ascension)


def _read_part(table: Any, first_name: str, part_names: tuple[str, ...], offset: int) -> np.ndarray | None:
    """Return the minutes or seconds of the angle in ``first_name``, or None. CDS has tenths as ``RAds``."""
    for names, scale in (part_names, 1), ((f"d{part_names[0]}",), 0.1), ((f"c{part_names[0]}",), 0.01):
        if name := _find_part(table, first_name, names, offset):
            return convert_to_floats(table[name]) * scale
    return None


def _find_part(table: Any, first_name: str, part_names: tuple[str, ...], offset: int) -> str | None:
    """Return the name of the column that holds another part of the angle in ``first_name``, or None.

    Its name is ``first_name`` with the unit replaced by one of ``part_names``: ``RAm`` for ``RAh``. A column
    that is ``offset`` columns away may also have only the part's name, or no name.
    """
    names = {re.sub(r"[^a-z0-9-]|-(?=[a-z])", "", name.lower()): name for name in table.colnames}
    first_key = re.sub(r"[^a-z0-9]", "", first_name.lower())
    for index in range(1, len(first_key) + 1):
        if match := FIRST_PART_PATTERN.match(first_key, index):
            prefix, suffix = first_key[:index], first_key[match.end() :]
            # RA_min beside RA_max is a bounding box.
            keys = (
                prefix + part + suffix
                for part in part_names
                if part != "min" or f"{prefix}max{suffix}" not in names
            )
            if key := next((key for key in keys if key in names), None):
                return names[key]
    index = table.colnames.index(first_name) + offset
    pattern = rf"({'|'.join(part_names)})(_\d+)?" + (r"|column\d+" if offset > 0 else "")
    if 0 <= index < len(table.colnames) and re.fullmatch(pattern, table.colnames[index].lower()):
        return table.colnames[index]
    return None


def _combine_parts(table: Any, name: str, integer_parts: np.ndarray, minutes: np.ndarray) -> np.ndarray:
    """Return the signed sum of the ``integer_parts`` in the column ``name``, ``minutes`` and any seconds."""
    seconds = _read_part(table, name, SECOND_NAMES, 2)
    seconds = np.zeros(len(table)) if seconds is None else np.nan_to_num(seconds)
    # An integer column cannot store -0, so some catalogues put the sign on the first non-zero part.
    is_negative = np.signbit(integer_parts) | (minutes < 0) | (seconds < 0)
    if sign_name := _find_part(table, name, SIGN_NAMES, -1):
        is_negative |= np.array(
            [text in NEGATIVE_SIGNS for text in convert_to_strings(table[sign_name])], bool
        )
    magnitudes = np.abs(integer_parts) + np.abs(minutes) / 60 + np.abs(seconds) / 3600
    magnitudes[(np.abs(minutes) >= 60) | (np.abs(seconds) > 60)] = np.nan
    return np.where(is_negative, -magnitudes, magnitudes)


def _is_hour_range(values: np.ndarray) -> bool:
    # A minority of values above 24 are errors or placeholders, and must not change the column's unit.
    return bool(np.sum(values > 24) < len(values) / 2)


def _convert_to_degrees(column: Any, unit: str | None, is_right_ascension: bool) -> tuple[np.ndarray, bool]:
    """Return the values of ``column`` in degrees, and whether that unit was assumed."""
    column_unit = "" if column.unit is None else str(column.unit)
    if column.dtype.kind in "iuf":
        values = convert_to_floats(column)
        if unit is None and column_unit.strip("-"):
            if not column.unit.is_equivalent("deg"):
                raise InputError(
                    f"column {column.name} has the non-angular unit {column_unit}; use --ra-unit"
                )
            return values * column.unit.to("deg"), False
        return values * DEGREES_PER_UNIT[unit or "deg"], unit is None

    angles = list(map(_parse_angle, convert_to_strings(column)))
    values = np.array([value for value, _ in angles])
    separators = np.array([separator for _, separator in angles], str)
    is_ambiguous = np.isin(separators, [":", " "])
    may_be_hours = is_right_ascension and _is_hour_range(values[is_ambiguous])
    # Catalogue services label sexagesimal hours with the unit deg, to which they would convert them.
    is_in_hours = unit == "hour" or (may_be_hours and (unit is None or (unit == "deg" and bool(column_unit))))
    sexagesimal_factors = np.where((separators == "h") | (is_ambiguous & is_in_hours), 15, 1)
    factors = np.where(separators == "", DEGREES_PER_UNIT[unit or "deg"], sexagesimal_factors)
    return values * factors, unit is None and not (separators != "").any()


def _parse_angle(text: str) -> tuple[float, str]:
    """Return the value of ``text``, or NaN, and the first separator if ``text`` is sexagesimal."""
    text = text.translate(ASCII_TRANSLATION).replace(",", ".").lstrip("'")
    try:
        return float(re.sub(r" ?(°|deg|d)$", "", text)), ""
    except ValueError:
        match = SEXAGESIMAL_PATTERN.fullmatch(CASA_ANGLE_PATTERN.sub(r"\1d\2:", " ".join(text.split())))
    if match is None:
        return np.nan, ""
    sign, integer_part, separator, minutes, seconds = match.groups("0")
    if float(minutes) >= 60 or float(seconds) > 60:
        return np.nan, ""
    magnitude = int(integer_part) + float(minutes) / 60 + float(seconds) / 3600
    return -magnitude if sign == "-" else magnitude, separator
