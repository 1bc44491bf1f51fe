"""Filled label sheets, and the matching of their rows to those of a classified table."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from astropy.table import Table
from scipy.spatial import KDTree

from bnnrg.catalogues.columns import convert_to_strings, find_column_name, get_column
from bnnrg.catalogues.coordinates import has_positions, read_positions
from bnnrg.catalogues.labels import normalise_label
from bnnrg.catalogues.readers import read_catalogue
from bnnrg.errors import InputError
from bnnrg.images.sphere import compute_unit_vectors
from bnnrg.storage import PathLike
from bnnrg.survey.galaxy_rows import GALAXY_ID_COLUMN, read_floats, read_galaxy_positions
from bnnrg.survey.row_matching import read_keys
from bnnrg.survey.tables import CRITERION_COLUMN, RANDOM_CRITERION

LABEL_COLUMN = "label"
MATCH_RADIUS_ARCSEC = 2.0
KEY_COLUMNS = "index", "file", GALAXY_ID_COLUMN
"""In order of priority, the columns that join a sheet without positions to a table."""

type LabelSheets = PathLike | Table | Sequence[PathLike | Table]


class UnrelatedSheetError(InputError):
    """A sheet has no column by which to join it to the table."""


@dataclass(frozen=True, eq=False)
class MatchedLabels:
    """The rows of one sheet whose label is not empty."""

    path: PathLike | None
    """None for a sheet that was passed as a table."""
    labels: list[str]
    """As written, so they include answers such as "unsure"."""
    rows: np.ndarray
    """The row of the table that each label belongs to, or -1."""
    is_random: np.ndarray
    """Whether each was sampled at random. Every row of a sheet that does not state its criteria was."""


def match_label_sheets(
    table: Table, sheets: LabelSheets, radii_arcsec: np.ndarray | float = MATCH_RADIUS_ARCSEC
) -> list[MatchedLabels]:
    """Return the labels of each sheet. A position matches the nearest row, if within that row's radius."""
    results = []
    for source in [sheets] if isinstance(sheets, str | os.PathLike | Table) else sheets:
        path = None if isinstance(source, Table) else source
        sheet = source if isinstance(source, Table) else read_catalogue(source, [LABEL_COLUMN])
        try:
            labels = convert_to_strings(get_column(sheet, LABEL_COLUMN))
            sheet = sheet[np.array([bool(label) for label in labels], bool)]
            rows = _match_rows(table, sheet, radii_arcsec) if len(sheet) else np.zeros(0, int)
        except InputError as error:
            raise type(error)(f"{path or 'the label sheet'}: {error}") from None
        results.append(MatchedLabels(path, list(filter(None, labels)), rows, find_random_rows(sheet)))
    return results


def find_random_rows(sheet: Table) -> np.ndarray:
    """Return a mask of the rows that were sampled at random: all, if ``sheet`` states no criteria."""
    if (name := find_column_name(sheet.colnames, CRITERION_COLUMN)) is None:
        return np.ones(len(sheet), bool)
    criteria = (normalise_label(text) or "" for text in convert_to_strings(sheet[name]))
    return np.array([criterion.lower() == RANDOM_CRITERION for criterion in criteria], bool)


def _match_rows(table: Table, sheet: Table, radii_arcsec: np.ndarray | float) -> np.ndarray:
    if has_positions(sheet) and ({"bnn_ra", "bnn_host_ra"} & {*table.colnames} or has_positions(table)):
        return _match_positions(table, sheet, np.broadcast_to(radii_arcsec, len(table)))
    for key in KEY_COLUMNS:
        if find_column_name(sheet.colnames, key) and find_column_name(table.colnames, key):
            rows = {value: row for row, value in enumerate(read_keys(table, key))}
            values = read_keys(sheet, key)
            # A sheet escapes some values with a leading apostrophe.
            return np.array([rows.get(value, rows.get(value.removeprefix("'"), -1)) for value in values])
    raise UnrelatedSheetError(
        f"it shares neither positions nor any of the columns {', '.join(KEY_COLUMNS)} with the table"
    )


def _select_input_columns(table: Table) -> Table:
    return Table(
        [column for name, column in table.columns.items() if not name.startswith(("bnn_", "host_"))],
        copy=False,
    )


def _match_positions(table: Table, sheet: Table, radii_arcsec: np.ndarray) -> np.ndarray:
    """Match each position of the sheet to the nearest of the rows' own positions and their hosts'."""
    positions = [
        read_galaxy_positions(table).T,
        [read_floats(table, f"bnn_{name}") for name in ("ra", "dec")],
    ]
    if "bnn_ra" not in table.colnames and has_positions(inputs := _select_input_columns(table)):
        positions[1] = read_positions(inputs)[:2]
    vectors = compute_unit_vectors(*np.hstack(positions))
    sheet_vectors = compute_unit_vectors(*read_positions(sheet)[:2])
    # Invalid positions are moved off the sphere, in opposite directions, so that they match nothing.
    distances, rows = KDTree(np.nan_to_num(vectors, nan=2)).query(np.nan_to_num(sheet_vectors, nan=-2))
    rows %= len(table)
    return np.where(np.degrees(distances) * 3600 <= radii_arcsec[rows], rows, -1)
