"""The galaxies of a classified table, in which the components of one galaxy may have a row each."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from astropy.table import Table

from bnnrg.catalogues.columns import convert_to_floats, convert_to_strings
from bnnrg.errors import InputError
from bnnrg.images.stamp import OK
from bnnrg.survey.class_fractions_errors import HeldOutErrors

GALAXY_ID_COLUMN = "bnn_galaxy_id"


@dataclass(frozen=True, eq=False)
class GalaxyRows:
    """The classified galaxies of a table, and their rows."""

    class_names: tuple[str, ...]
    rows: np.ndarray
    """(galaxy,): the first row of each galaxy."""
    probabilities: np.ndarray
    """(galaxy, class)"""
    galaxy_indices: np.ndarray
    """(row,): the galaxy of each row, or -1 if the row has no class."""
    unclassified_counts: dict[str, int]
    """The number of rows without a class, by status."""


def read_galaxy_rows(table: Table) -> GalaxyRows:
    """Return the galaxies of ``table``. Without a column of galaxy ids, each classified row is one."""
    class_names = read_class_names(table)
    probabilities = np.stack([convert_to_floats(table[f"bnn_p_{name}"]) for name in class_names], 1)
    is_classified = np.isfinite(probabilities).all(1)
    statuses = read_texts(table, "bnn_status", OK)
    is_classified &= statuses == OK
    reasons = (status.partition(":")[0] for status in statuses[~is_classified].tolist())
    rows = np.flatnonzero(is_classified)
    keys = rows[:, None]
    if GALAXY_ID_COLUMN in table.colnames:
        # Stacked tables repeat ids, but only the rows of one galaxy also have equal probabilities.
        ids = np.unique(read_texts(table, GALAXY_ID_COLUMN)[rows], return_inverse=True)[1]
        keys = np.column_stack([ids, probabilities[rows]])
    _, first_indices, inverse = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    galaxy_indices = np.full(len(table), -1)
    galaxy_indices[rows] = first_indices.argsort().argsort()[inverse]
    first_rows = rows[np.sort(first_indices)]
    counts = Counter(sorted("no class" if reason == OK else reason for reason in reasons))
    return GalaxyRows(class_names, first_rows, probabilities[first_rows], galaxy_indices, dict(counts))


def read_class_names(table: Table) -> tuple[str, ...]:
    """Return the classes of ``table``, from its metadata or else from its columns of credible intervals."""
    if (errors := HeldOutErrors.from_metadata(table)) is not None:
        class_names = errors.class_names
    else:
        names = (name.removeprefix("bnn_p_") for name in table.colnames if name.startswith("bnn_p_"))
        class_names = tuple(name for name in names if f"bnn_p_{name}_low" in table.colnames)
    if missing_names := [f"bnn_p_{name}" for name in class_names if f"bnn_p_{name}" not in table.colnames]:
        raise InputError(f"the table lacks the column {missing_names[0]}; keep every bnn_ column in a subset")
    if len(class_names) < 2:
        raise InputError(
            "the table has no class probabilities; expected the output of classify or find-galaxies"
        )
    return class_names


def read_galaxy_positions(table: Table) -> np.ndarray:
    """Return the ICRS degrees (row, 2) of the likely host of each row's galaxy, or else of the row itself."""
    prefix = "bnn_host_" if "bnn_host_ra" in table.colnames else "bnn_"
    return np.stack([read_floats(table, prefix + name) for name in ("ra", "dec")], 1)


def read_texts(table: Table, name: str, default: str = "") -> np.ndarray:
    """Return the column ``name`` as text, or ``default`` for each row if there is no such column."""
    return np.array(
        convert_to_strings(table[name]) if name in table.colnames else [default] * len(table), "T"
    )


def read_floats(table: Table, name: str) -> np.ndarray:
    """Return the column ``name`` as floats, or NaN for each row if there is no such column."""
    return convert_to_floats(table[name]) if name in table.colnames else np.full(len(table), np.nan)
