"""The division of a table's galaxies into bins of one column."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from astropy.table import Column
from astropy.units import Quantity, UnitsError

from bnnrg.catalogues.columns import convert_to_floats, convert_to_strings
from bnnrg.errors import InputError
from bnnrg.settings import check_count

MAX_BIN_COUNT = 200
MAX_DEFAULT_BIN_COUNT, MIN_DEFAULT_BIN_SIZE = 6, 30

type BinSpecification = int | Sequence[float] | np.ndarray | None


@dataclass(frozen=True, eq=False)
class Bins:
    """The bin of each galaxy, and the columns that describe the bins."""

    indices: np.ndarray
    """(galaxy,): -1 for a galaxy in no bin."""
    count: int
    columns: list[Column]
    excluded_counts: dict[str, int]
    """The number of galaxies in no bin, by reason."""
    conflict_count: int = 0
    """The number of galaxies whose rows have different values, of which the largest was used."""


def assign_bins(column: Any, galaxy_indices: np.ndarray, bins: BinSpecification) -> Bins:
    """Return the bins of ``column``. ``galaxy_indices`` has each row's galaxy, or -1 to ignore the row."""
    name, is_used = column.info.name, galaxy_indices >= 0
    if not isinstance(column, Column | Quantity) or column.ndim != 1:
        raise InputError(f"by must name a column with one number or text in each row, not {name}")
    unit, column, galaxy_indices = column.unit, column[is_used], galaxy_indices[is_used]
    values, categories = convert_to_floats(column), None
    if column.dtype.kind not in "iuf":
        texts = np.array(convert_to_strings(column), "T")
        if np.isfinite(values).sum() <= np.sum(texts != "") / 2:
            categories, codes = np.unique(texts, return_inverse=True)
            values = np.where(texts == "", np.nan, codes)
    values = np.where(np.isfinite(values), values, np.nan)
    largest, smallest = np.full((2, galaxy_indices.max() + 1), np.nan)
    np.fmax.at(largest, galaxy_indices, values)
    np.fmin.at(smallest, galaxy_indices, values)
    has_value = ~np.isnan(largest)
    if not len(distinct_values := np.unique(largest[has_value])):
        raise InputError(f"column {name} has no value for any galaxy")

    is_discrete = (
        column.dtype.kind in "iu" and len(distinct_values) <= MAX_DEFAULT_BIN_COUNT
    ) and bins is None
    if categories is not None or is_discrete:
        if bins is not None:
            raise InputError(f"bins needs a numeric column, but {name} holds text")
        check_count(f"the number of values of {name}", count := len(distinct_values), maximum=MAX_BIN_COUNT)
        indices, keys = np.searchsorted(distinct_values, largest), distinct_values.astype(int)
        columns = [Column(keys if categories is None else categories[keys].tolist(), name, unit=unit)]
    else:
        edges = _compute_edges(largest[has_value], bins, unit)
        indices, count = np.digitize(largest, edges) - 1 - (largest == edges[-1]), len(edges) - 1
        medians = [np.median(part) if len(part := largest[indices == i]) else np.nan for i in range(count)]
        columns = [
            Column(medians, name, unit=unit, description=f"Median of {name} in the bin"),
            Column(edges[:-1], "bin_low", unit=unit, description="Lower edge of the bin, inclusive"),
            Column(
                edges[1:], "bin_high", unit=unit, description="Upper edge, inclusive only for the last bin"
            ),
        ]
        for bin_column in columns:
            bin_column.format = ".6g"
    indices = np.where(has_value & (indices < count), indices, -1)
    excluded_counts = {
        f"with no value of {name}": int(np.sum(~has_value)),
        "outside the bins": int(np.sum(has_value & (indices < 0))),
    }
    return Bins(indices, count, columns, excluded_counts, int(np.sum(smallest < largest)))


def _compute_edges(values: np.ndarray, bins: BinSpecification, unit: Any) -> np.ndarray:
    """Return the edges that ``bins`` lists, or those of that many bins with equal numbers of ``values``."""
    if bins is None:
        bins = int(np.clip(len(values) // MIN_DEFAULT_BIN_SIZE, 1, MAX_DEFAULT_BIN_COUNT))
    if isinstance(bins, Integral):
        check_count("bins", bins, maximum=MAX_BIN_COUNT)
        edges = np.unique(np.quantile(values, np.linspace(0, 1, int(bins) + 1)))
        return edges if len(edges) > 1 else edges.repeat(2)
    try:
        edges = np.array(bins.to_value(unit) if isinstance(bins, Quantity) and unit else bins, float)
    except UnitsError:
        raise InputError(f"bins must have a unit that converts to {unit}, not {bins}") from None
    except TypeError, ValueError:
        edges = np.zeros(0)
    if isinstance(bins, Quantity) and not unit:
        raise InputError(f"bins has the unit {bins.unit}, but the column has none; pass plain numbers")
    if edges.ndim != 1 or not 2 <= len(edges) <= MAX_BIN_COUNT + 1 or not (edges[1:] > edges[:-1]).all():
        raise InputError(f"bins must be a count, or 2 to {MAX_BIN_COUNT + 1} increasing edges, not {bins!r}")
    return edges
