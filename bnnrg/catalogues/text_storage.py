"""Preparation of text columns for output, in memory and file space proportional to the text."""

import re
from datetime import date, time
from decimal import Decimal
from typing import Any

import numpy as np
from astropy.table import Column

TEXT_TYPES = str | bytes | date | time | Decimal | None
MAX_PADDING_BYTES, MAX_PADDING_RATIO = 2**20, 8
"""A column has a variable width if its padding to a fixed width exceeds both of these."""
MIN_VARIABLE_WIDTH = 65
"""A narrower column always has a fixed width, which every program reads."""
FORMULA_PATTERN = re.compile(r"'|\s*[-+=@]")
LITERAL_PATTERN = re.compile(
    r"\s*(?:[-+]+|[-+] ?(?:inf|infinity|nan|\.?\d[\d .,:dhms°'\"\u2032\u2033]*(?:e[-+]?\d+)?))\s*",
    re.IGNORECASE,
)
"""Matches a signed number, a sexagesimal angle, or signs alone, none of which is a formula."""


def read_texts(column: Any) -> list[str] | None:
    """Return the cells of a text column, unstripped and "" where masked; or None for any other column."""
    if not isinstance(column, Column) or column.ndim != 1 or column.dtype.kind not in "OSTU":
        return None
    cells = column.data.tolist()
    if column.dtype == object and not all(isinstance(cell, TEXT_TYPES) for cell in cells):
        return None
    try:
        return [
            "" if cell is None else cell.decode() if isinstance(cell, bytes) else str(cell) for cell in cells
        ]
    except UnicodeDecodeError:
        return None


def needs_variable_width(texts: list[str]) -> bool:
    """Return whether padding all ``texts`` to the longest would be out of proportion to their length."""
    return is_padding_excessive(max(map(len, texts), default=0), len(texts), sum(map(len, texts)))


def is_padding_excessive(width: int, text_count: int, total_length: int) -> bool:
    """As :func:`needs_variable_width`, from the length of the longest text and of all together."""
    padding = width * text_count - total_length
    return width >= MIN_VARIABLE_WIDTH and padding > max(MAX_PADDING_BYTES, MAX_PADDING_RATIO * total_length)


def replace_values(column: Column, values: np.ndarray) -> Column:
    """Return an unmasked column of ``values``, with the name, unit, description and meta of ``column``."""
    return Column(
        values, column.name, unit=column.unit, description=column.description, meta=column.meta, copy=False
    )


def escape_formula(text: str) -> str:
    """Return ``text``, prefixed with ``'`` if a spreadsheet would run it or it begins with ``'``."""
    return f"'{text}" if FORMULA_PATTERN.match(text) and not LITERAL_PATTERN.fullmatch(text) else text
