"""The format of a classified table: its added columns and its metadata. This module does not import JAX."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from astropy.table import Column, Table

from bnnrg.errors import InputError

COLUMN_PREFIX = "bnn_"
CRITERION_COLUMN, RANDOM_CRITERION = "picked_by", "random"
"""The label sheet's column of selection criteria, and its value for a randomly sampled source."""


@dataclass(frozen=True)
class SourceDescription:
    """The arguments that reopen the images of a run. The field names are JSON keys in ``BNN_SETS``."""

    folder: str
    """The directory to which the image paths are relative. In a table, it is relative to the table."""
    images: list[str]
    """The image arguments. Empty if the table's ``file`` column lists them."""
    options: dict[str, Any]
    """The keyword arguments of ``open_sources``."""
    key: str | None
    """The column that joins rows to images: ``file`` or ``index``. None if rows are located by position."""


@dataclass(frozen=True)
class RunDescription(SourceDescription):
    """The inputs and settings of ``classify``, stored as JSON in the metadata key ``BNN_SETS``."""

    draws: int
    coverage: float
    class_prior: dict[str, float] | None
    posterior: str | None
    """The posterior's path or built-in name. None if it was passed as an object."""
    size: str | None
    location_id: str | None = None
    """The name of the record of the absolute paths, in the cache of the user who classified."""
    scheme: str | None = None
    """The scheme of the classes. None if the posterior is a classifier of stamps."""
    hosts: str | None = None
    """The path of the table of candidate hosts, if it was a file."""


@dataclass(frozen=True)
class RunSummary:
    """Statistics that the columns do not determine, stored as JSON in the metadata key ``BNN_SUMM``."""

    totals: dict[str, list[float]]
    """For each class, the mean and standard deviation of its number of sources."""
    notes: list[str]
    differs: bool | None = None
    """Whether the sources differ significantly from the training data. None if they were not tested."""
    shift_pvalue: float | None = None

    def encode_json(self) -> str:
        """Return the fields that are not None as a JSON object."""
        return json.dumps({name: value for name, value in vars(self).items() if value is not None})


def read_json_metadata(table: Table, key: str, table_name: str = "the table") -> dict[str, Any]:
    """Return the JSON object in the metadata ``key`` of a classified table, or raise ``InputError``."""
    if key not in table.meta:
        raise InputError(f"{table_name} lacks the metadata key {key}; a CSV's metadata is in NAME.csv.json")
    return json.loads(table.meta[key])


def read_flag(table: Any, name: str) -> np.ndarray:
    """Return the flag ``name`` of a table or row as booleans. CSV files store flags as text."""
    return np.strings.lower(np.asarray(table[COLUMN_PREFIX + name]).astype(str)) == "true"


def append_columns(table: Table, columns: dict[str, Column]) -> Table:
    """Return a copy of ``table`` with ``columns``. Existing ``bnn_`` columns get the prefix ``previous_``."""
    table = Table(table, copy=False)
    for name in table.colnames:
        if name.lower().startswith(COLUMN_PREFIX) or name in columns:
            new_name = name
            while new_name in table.colnames:
                new_name = f"previous_{new_name}"
            table.rename_column(name, new_name)
    table.add_columns(list(columns.values()), names=list(columns), copy=False)
    return table
