"""Lookup of table columns by name, and conversion of their values to text."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from astropy.table import Column

from bnnrg.errors import InputError

BRACKETED_UNIT_PATTERN = re.compile(r"[(\[](?![^)\]]*\d{4}).*?[)\]]")
"""Matches ``[deg]``, but not an epoch such as ``(J2000)``."""
TEXT_FORMAT_KEY = "text_format"
"""The key in ``column.meta`` of the format specification that reproduces the numbers of a text file."""
MAX_PADDING_FACTOR = 8
ASCII_TRANSLATION = {0x2212: "-", 0x2013: "-"} | {code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)}
"""Translates minus signs and full-width characters to ASCII."""


def normalise_column_name(name: str) -> str:
    """Return ``name`` in lower case without punctuation or unit: ``RA [deg]`` becomes ``ra``."""
    name = name.translate(ASCII_TRANSLATION)
    return re.sub(r"[^a-z0-9]", "", BRACKETED_UNIT_PATTERN.sub("", name.lower()).removeprefix("col_"))


def find_column_name(column_names: Collection[str], name: str) -> str | None:
    """Return the one of ``column_names`` that is ``name``, or else differs only in case or separators."""

    def fold_name(text: str) -> str:
        return re.sub(r"(?<=\w)[\s-]+(?=\w)", "_", text.translate(ASCII_TRANSLATION).strip().lower())

    if name in column_names:
        return name
    folded_name = fold_name(name)
    return next((candidate for candidate in column_names if fold_name(candidate) == folded_name), None)


def get_column(table: Any, name: str) -> Any:
    """Return the column ``name`` of ``table``, ignoring case, or raise ``InputError``."""
    if (actual_name := find_column_name(table.colnames, name)) is None:
        raise InputError(f"missing column {name!r}; the columns are {', '.join(table.colnames)}")
    return table[actual_name]


def convert_to_strings(column: Any) -> list[str]:
    """Return each value of ``column`` as a stripped string, which is empty for a masked value."""
    cells = np.ma.asarray(column).tolist()
    if isinstance(column, Column) and (text_format := column.meta.get(TEXT_FORMAT_KEY)):
        return ["" if cell is None else format(cell, text_format) for cell in cells]
    values = (cell.decode("utf-8", "replace") if isinstance(cell, bytes) else cell for cell in cells)
    return ["" if value is None else str(value).strip() for value in values]


def convert_to_floats(column: Any) -> np.ndarray:
    """Return the values of a numeric or text ``column`` as floats, with NaN for masked and invalid cells."""
    if column.dtype.kind in "iuf":
        return np.asarray(np.ma.filled(np.ma.asarray(column).astype(float), np.nan))
    values = np.full(len(column), np.nan)
    for index, text in enumerate(convert_to_strings(column)):
        with suppress(ValueError):
            values[index] = float(text.translate(ASCII_TRANSLATION))
    return values


def create_text_array(texts: Sequence[str]) -> np.ndarray:
    """Return ``texts`` as fixed-width strings, or as objects if padding would dominate the memory use."""
    lengths = np.fromiter(map(len, texts), int, len(texts))
    is_compact = lengths.max(initial=0) * len(texts) <= MAX_PADDING_FACTOR * (lengths + 4).sum()
    return np.array(texts, str if is_compact else object)
