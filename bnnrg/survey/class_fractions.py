"""``estimate_class_fractions``: from a classified table to each class's fraction, with its uncertainty."""

import warnings
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from astropy.table import Table

from bnnrg.catalogues.columns import get_column
from bnnrg.catalogues.labels import normalise_label
from bnnrg.catalogues.readers import read_catalogue
from bnnrg.classifier.shift import FLAG_LEVEL
from bnnrg.errors import ConvergenceWarning, InputError
from bnnrg.settings import check_seed
from bnnrg.storage import PathLike
from bnnrg.survey.class_fractions_bins import Bins, BinSpecification, assign_bins
from bnnrg.survey.class_fractions_draws import sample_fractions
from bnnrg.survey.class_fractions_errors import (
    ERRORS_KEY,
    STRATUM_COUNT,
    HeldOutErrors,
    assign_strata,
    compute_stated_logits,
)
from bnnrg.survey.class_fractions_model import CellCounts
from bnnrg.survey.class_fractions_table import ClassFractions
from bnnrg.survey.galaxy_rows import GALAXY_ID_COLUMN, GalaxyRows, read_floats, read_galaxy_rows, read_texts
from bnnrg.survey.grades import SIDELOBE, SMALL
from bnnrg.survey.label_sheets import LabelSheets, match_label_sheets
from bnnrg.survey.tables import read_flag

MAX_MODEL_SIZE = 1000
"""The limit on the number of bins times the square of the number of classes."""
MAX_USUAL_SHIFT_FRACTION = 0.15
"""A stratum of ordinary galaxies can have this fraction flagged by the shift detector."""
MIN_REPORTED_SHIFT_EXCESS = 0.1
MAX_R_HAT = 1.1


@dataclass(frozen=True, eq=False)
class LabelledSample:
    """The random sample in a user's label sheets."""

    class_names: list[str]
    """The table's classes, and then those that only the sheets name."""
    labels: np.ndarray
    """(galaxy,): the index of each galaxy's class, or -1."""
    notes: list[str]


def estimate_class_fractions(
    table: PathLike | Table,
    by: str | None = None,
    bins: BinSpecification = None,
    *,
    labels: LabelSheets = (),
    seed: int = 0,
) -> ClassFractions:
    """Infer the fraction of each class, allowing for the classifier's errors and for counting noise.

    Parameters
    ----------
    table
        The result of :func:`classify` or :func:`find_galaxies`, a subset of its rows, or the path of either.
    by
        The name of the column to bin. By default, all galaxies are one bin.
    bins
        The edges of the bins, or the number of bins with equal numbers of galaxies. The default is up to six
        such bins, or one for each value of a column of text or of a few integers.
    labels
        One or more label sheets from :func:`review`, as paths or tables. Their random samples tighten the
        estimate, and correct it where the classifier errs more than it did on its held-out galaxies.
    seed
        Random seed of the sampler.

    Returns
    -------
    ClassFractions
        An astropy table with a row for each bin, and the columns ``galaxy_count``, and ``NAME``, ``NAME_low``
        and ``NAME_high`` for each class. It also has ``notes``, ``plot()`` and ``to_arviz()``.
    """
    check_seed(seed)
    if by is None and bins is not None:
        raise InputError("bins needs by, the name of the column to bin")
    table = table if isinstance(table, Table) else read_catalogue(table, ["bnn_class"])
    galaxies = read_galaxy_rows(table)
    binning, notes = _bin_galaxies(table, galaxies, by, bins)
    is_used = binning.indices >= 0
    sample = _read_labelled_sample(table, galaxies, labels, is_used)
    class_count, prediction_count = len(sample.class_names), len(galaxies.class_names)
    if binning.count * class_count**2 > MAX_MODEL_SIZE:
        raise InputError(
            f"the number of bins times the square of the number of classes must be at most {MAX_MODEL_SIZE}, "
            f"but there are {binning.count} bins and {class_count} classes"
        )

    rows, probabilities = galaxies.rows[is_used], galaxies.probabilities[is_used]
    sizes = (read_floats(table, "bnn_size") / read_floats(table, "bnn_beam"))[rows]
    strata = assign_strata(sizes, snr := read_floats(table, "bnn_snr")[rows])
    cells = probabilities.argmax(1), binning.indices[is_used], strata
    # The last index of the first axis receives the unlabelled galaxies.
    counts = np.zeros((class_count + 1, prediction_count, binning.count, STRATUM_COUNT))
    np.add.at(counts, (sample.labels[is_used], *cells), 1)
    probability_sums = np.zeros_like(counts[:prediction_count])
    np.add.at(np.moveaxis(probability_sums, 1, -1), cells, probabilities)
    errors = HeldOutErrors.from_metadata(table) or HeldOutErrors.create_empty(galaxies.class_names)
    errors = errors.pool_levels(not np.isnan(sizes).all(), not np.isnan(snr).all())
    labelled, new_class_counts = np.split(counts[:-1], [prediction_count])
    # Small or faint galaxies are often flagged for that alone, which their strata already allow for.
    is_shifted = (read_floats(table, "bnn_shift_pvalue") <= FLAG_LEVEL) & (
        read_texts(table, "bnn_grade") != SMALL
    )
    cell_counts = CellCounts(
        predicted=counts.sum(0),
        labelled=labelled if labelled.any() else None,
        held_out=errors.counts,
        stated_logits=compute_stated_logits(probability_sums),
        held_out_stated_logits=compute_stated_logits(errors.probability_sums),
        shift_excess=_measure_shift_excess(is_shifted[rows], strata),
    )
    draws = sample_fractions(cell_counts, new_class_counts, int(seed))

    notes += sample.notes
    if not errors.counts.any():
        cause = (
            "The posterior has no held-out galaxies"
            if ERRORS_KEY in table.meta
            else f"The table lacks the metadata key {ERRORS_KEY}"
        )
        notes.append(f"{cause}, so the classifier's error rates are only inferred from its confidence.")
    if cell_counts.shift_excess[strata].mean() > MIN_REPORTED_SHIFT_EXCESS:
        notes.append(
            "Many galaxies are unlike the training data, which widens the intervals; label a random sample."
        )
    if cell_counts.labelled is not None:
        from numpyro.diagnostics import split_gelman_rubin

        if (r_hat := split_gelman_rubin(draws.fractions).max()) > MAX_R_HAT:
            notes.append(f"The chains disagree (R-hat {r_hat:.2f}), so the intervals are approximate.")
            warnings.warn(notes[-1], ConvergenceWarning, stacklevel=2)
    return ClassFractions._from_draws(draws, sample.class_names, binning, notes)


def find_excluded_galaxies(table: Table, galaxies: GalaxyRows) -> dict[str, np.ndarray]:
    """Return masks, by reason, of the classified galaxies that belong to none of the classes."""
    masks = {"likely sidelobes": read_texts(table, "bnn_grade")[galaxies.rows] == SIDELOBE}
    if set(galaxies.class_names) == {"FRI", "FRII"} and "bnn_unresolved" in table.colnames:
        masks["unresolved, which have no FR class"] = read_flag(table, "unresolved")[galaxies.rows]
    return masks


def _bin_galaxies(
    table: Table, galaxies: GalaxyRows, by: str | None, bins: BinSpecification
) -> tuple[Bins, list[str]]:
    """Return the bin of every galaxy, and the notes on those that have none."""
    excluded_counts, is_included = Counter(galaxies.unclassified_counts), np.ones(len(galaxies.rows), bool)
    for reason, mask in find_excluded_galaxies(table, galaxies).items():
        excluded_counts[reason] = int(np.sum(mask & is_included))
        is_included &= ~mask
    indices, binning = np.where(is_included, 0, -1), Bins(np.zeros(0, int), 1, [], {})
    if by is not None and is_included.any():
        # The last element is for rows without a galaxy.
        included_indices = np.append(np.where(is_included, is_included.cumsum() - 1, -1), -1)
        binning = assign_bins(get_column(table, by), included_indices[galaxies.galaxy_indices], bins)
        indices[is_included] = binning.indices
    excluded_counts += Counter(binning.excluded_counts)
    notes = [f"Left out: {_format_counts(excluded_counts)}."] if excluded_counts else []
    if not np.any(indices >= 0):
        raise InputError(" ".join(["the table has no galaxy to count.", *notes]))
    if GALAXY_ID_COLUMN not in table.colnames:
        notes.append(f"The table has no {GALAXY_ID_COLUMN}, so each row counts as one galaxy.")
    elif (row_count := np.sum(galaxies.galaxy_indices >= 0)) > len(galaxies.rows):
        notes.append(f"{row_count:,} classified rows are the components of {len(galaxies.rows):,} galaxies.")
    if binning.conflict_count:
        notes.append(
            f"The rows of {binning.conflict_count:,} galaxies differ in {by}; the largest value is used."
        )
    return replace(binning, indices=indices), notes


def _read_labelled_sample(
    table: Table, galaxies: GalaxyRows, sheets: LabelSheets, is_used: np.ndarray
) -> LabelledSample:
    names = {(normalise_label(name) or name).casefold(): name for name in galaxies.class_names}
    labels, ignored_counts = np.full(len(galaxies.rows), -1), Counter[str]()
    matches = match_label_sheets(table, sheets)
    for sheet in matches:
        if not sheet.labels:
            raise InputError(
                f"{sheet.path or 'the label sheet'} has no labels; pass the sheet that the review page saved"
            )
        for text, row, is_random in zip(sheet.labels, sheet.rows, sheet.is_random, strict=True):
            if not is_random:
                ignored_counts["not sampled at random"] += 1
            elif row < 0 or (index := galaxies.galaxy_indices[row]) < 0 or not is_used[index]:
                ignored_counts["of galaxies that are not counted here"] += 1
            elif (name := normalise_label(text)) is None:
                ignored_counts[f'"{text.lower()}"'] += 1
            else:
                names.setdefault(name.casefold(), name)
                ignored_counts["replaced by a later label of the same galaxy"] += int(labels[index] >= 0)
                labels[index] = list(names).index(name.casefold())
    notes = [f"{np.sum(labels >= 0):,} labels of a random sample are used."] if matches else []
    if +ignored_counts:
        notes.append(f"Labels not used: {_format_counts(ignored_counts)}.")
    return LabelledSample(list(names.values()), labels, notes)


def _measure_shift_excess(is_shifted: np.ndarray, strata: np.ndarray) -> np.ndarray:
    flagged_counts = np.bincount(strata, is_shifted, STRATUM_COUNT)
    # The added counts keep a stratum of a few galaxies near the whole table's fraction.
    fractions = (flagged_counts + 10 * flagged_counts.sum() / (len(strata) + 5)) / (
        np.bincount(strata, minlength=STRATUM_COUNT) + 10
    )
    return np.maximum(fractions - MAX_USUAL_SHIFT_FRACTION, 0)


def _format_counts(counts: Counter[str]) -> str:
    return "; ".join(f"{count:,} {reason}" for reason, count in counts.items() if count)
