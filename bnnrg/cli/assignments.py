"""Parsing of ``NAME=VALUE`` arguments."""

import ast
from collections.abc import Iterable
from typing import Any

from bnnrg.errors import InputError

KEYWORD_VALUES = {"true": True, "false": False, "none": None}


def parse_assignments(assignments: Iterable[str], as_identifiers: bool = True) -> dict[str, Any]:
    """Return the values by name, each parsed as a Python literal, true, false, none or else a string.

    If ``as_identifiers``, hyphens in names become underscores.
    """
    settings = {}
    for assignment in assignments:
        name, separator, value_text = (token.strip() for token in assignment.partition("="))
        if not separator:
            raise InputError(f"an assignment must have the form NAME=VALUE, not {assignment!r}")
        settings[name.replace("-", "_") if as_identifiers else name] = _parse_value(value_text)
    return settings


def parse_grid(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """Return the values of each ``NAME=VALUE,VALUE`` by name, parsed as :func:`parse_assignments` does."""
    grid: dict[str, list[Any]] = {}
    for assignment in assignments:
        (name,) = parse_assignments([assignment])
        values = assignment.partition("=")[2].split(",")
        grid.setdefault(name, []).extend(_parse_value(value.strip()) for value in values)
    return grid


def _parse_value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError:
        return KEYWORD_VALUES.get(text.lower(), text)
