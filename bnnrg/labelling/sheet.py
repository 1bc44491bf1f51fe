"""The label sheet: its CSV text, and the test of whether a person has edited it."""

import csv
import hashlib
import io
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from astropy.table import Table

from bnnrg.errors import InputError
from bnnrg.storage import escape_spreadsheet_text
from bnnrg.survey.label_sheets import LABEL_COLUMN, MatchedLabels, UnrelatedSheetError, match_label_sheets
from bnnrg.survey.outputs import is_label_sheet


def format_sheet_lines(columns: dict[str, Any]) -> list[str]:
    """Return the header, and the numbered rows, each of which ends where its label begins."""

    def format_line(*cells: Any) -> str:
        csv.writer(buffer := io.StringIO()).writerow(cells)
        return buffer.getvalue().removesuffix("\r\n")

    rows = enumerate(zip(*columns.values(), strict=True), 1)
    lines = [format_line(number, *map(escape_spreadsheet_text, row), "") for number, row in rows]
    # A byte-order mark declares UTF-8 to spreadsheets.
    return ["\ufeff" + format_line("number", *columns, LABEL_COLUMN), *lines]


def match_earlier_sheets(table: Table, sheet_path: Path, radii_arcsec: np.ndarray) -> list[MatchedLabels]:
    """Return the labels in the other sheets beside ``sheet_path``, also in copies that a browser numbered."""
    matches = []
    for path in sorted(sheet_path.parent.glob("*-labels*.csv")):
        if path != sheet_path and path.is_file() and is_label_sheet(path):
            # The sheet of other images may have no column in common with this table.
            with suppress(UnrelatedSheetError):
                matches += match_label_sheets(table, path, radii_arcsec)
    return matches


def compute_sheet_digest(content: bytes) -> str:
    """Return the SHA-256 of a sheet, which its page records."""
    return hashlib.sha256(content).hexdigest()


def check_sheet_unedited(sheet_path: Path, page_path: Path, new_text: str) -> None:
    """Raise ``InputError`` unless the sheet equals ``new_text``, or has the digest that its page records."""
    content = sheet_path.read_bytes()
    page = page_path.read_bytes() if page_path.is_file() else b""
    if content != new_text.encode() and compute_sheet_digest(content).encode() not in page:
        raise InputError(
            f"{sheet_path} contains labels or other edits, or is not the sheet of {page_path}; "
            "choose another name for the page"
        )
