"""Parsing of a free-text column of class labels."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from bnnrg.catalogues.columns import convert_to_strings
from bnnrg.errors import InputError

UNSURE_LABEL, WRONG_ASSOCIATION_LABEL = "unsure", "wrongly associated"
"""The review page's two answers that are not classes."""
MISSING_LABEL_ALTERNATIVES = (
    r"""[-\u2010-\u2015\u2212_.*/\\'"\s]*""",  # Empty, or punctuation only.
    r".*\?.*",  # Doubtful, such as FRI?.
    r"[<(\[#]?(n[./]?a|nan|nat|null|nil|none|missing|masked|undefined|tb[cd])[>)\]]?",
    r"unknown|unclassified|unlabell?ed|uncertain|unclear",
    r"#[a-z/0]+!|\\N",  # Spreadsheet errors, such as DIV/0!, and the null of database dumps.
    r"-99+(\.[09]*)?",
    UNSURE_LABEL,
    WRONG_ASSOCIATION_LABEL,
)
MISSING_LABEL_PATTERN = re.compile("|".join(MISSING_LABEL_ALTERNATIVES), re.IGNORECASE)
"""The review page also uses it, so it must be valid in JavaScript."""
NUMERIC_PLACEHOLDER_PATTERN = re.compile(r"-[\d.]+|99+(\.9+)?")
FANAROFF_RILEY_PATTERN = re.compile(r"fr[\s_.-]*(?:(i|1)|(ii|2)|0)", re.IGNORECASE)
NUMBER_PATTERN = re.compile(r"[-+]?\d+([.,]\d*)?")
MAX_CLASS_COUNT = 100


def read_labels(column: Any, class_names: Sequence[str] = ()) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each row's class index, which is -1 for an unlabelled row, and the sorted class names.

    ``class_names`` are the names of the numeric labels 0, 1, 2 and so on.
    """
    unique_texts, text_indices = np.unique(np.array(convert_to_strings(column), object), return_inverse=True)
    names = list(map(normalise_label, unique_texts))
    distinct_names = set(filter(None, names))
    is_numeric = all(map(NUMBER_PATTERN.fullmatch, distinct_names))
    # A negative number denotes a missing label, except in a binary encoding such as -1 and 1.
    if is_numeric and (class_names or sum(float(name) >= 0 for name in distinct_names) > 1):
        names = [None if name is None or float(name) < 0 else name for name in names]
    elif not is_numeric:
        names = [None if NUMERIC_PLACEHOLDER_PATTERN.fullmatch(name or "") else name for name in names]
    if class_names:
        names_by_number = {
            str(index): normalise_label(name) or name for index, name in enumerate(class_names)
        }
        if unknown_labels := set(names) - {None, *names_by_number}:
            raise InputError(
                f"--class-names covers labels 0 to {len(class_names) - 1}, but found {unknown_labels.pop()}"
            )
        names, is_numeric = [name and names_by_number[name] for name in names], False

    spellings = {name.casefold(): name for name in reversed(names) if name is not None}
    keys = sorted(spellings, key=float if is_numeric else str.casefold)
    if not keys:
        raise InputError(
            f"column {column.name} must have 1 to {MAX_CLASS_COUNT} classes, not 0; "
            "if the labels are in a review page, save its sheet and pass that file"
        )
    if len(keys) > MAX_CLASS_COUNT:
        raise InputError(f"column {column.name} must have 1 to {MAX_CLASS_COUNT} classes, not {len(keys)}")
    class_indices = np.array(
        [-1 if name is None else keys.index(name.casefold()) for name in names], np.int32
    )
    return class_indices[text_indices], tuple(spellings[key] for key in keys)


def normalise_label(text: str) -> str | None:
    """Return the standard spelling of the label ``text``, or None if it names no class."""
    # A leading apostrophe is the escape of a spreadsheet formula.
    text = unicodedata.normalize("NFKC", text).removeprefix("'")
    text = " ".join(text.split()).rstrip(".").replace("\u2212", "-")
    if MISSING_LABEL_PATTERN.fullmatch(text):
        return None
    if match := FANAROFF_RILEY_PATTERN.fullmatch(text):
        return "FRI" if match[1] else "FRII" if match[2] else "FR0"
    return f"{float(text.replace(',', '.')):.15g}" if NUMBER_PATTERN.fullmatch(text) else text
