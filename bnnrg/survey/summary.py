"""Aggregate statistics of a classified catalogue."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from astropy.table import Table

from bnnrg.catalogues.chunks import stack_chunks
from bnnrg.catalogues.columns import convert_to_strings
from bnnrg.datasets import simulator
from bnnrg.galaxies.posterior import SurveyPosterior
from bnnrg.images.flags import Flags
from bnnrg.survey.class_fractions import MAX_MODEL_SIZE, estimate_class_fractions, find_excluded_galaxies
from bnnrg.survey.class_fractions_errors import HeldOutErrors
from bnnrg.survey.galaxy_rows import GALAXY_ID_COLUMN, read_galaxy_rows
from bnnrg.survey.grades import GRADES, Reason
from bnnrg.survey.posterior_reference import AnyPosterior
from bnnrg.survey.prediction import PredictionRecords, PredictionShard, compute_count_moments
from bnnrg.survey.tables import RunSummary, read_flag, read_json_metadata

if TYPE_CHECKING:
    from bnnrg.classifier.posterior import ClassifierPosterior

MIN_SHIFT_TEST_SOURCES, MAX_SHIFT_TEST_SOURCES = 10, 5000
HASH_MULTIPLIER = 0x2545F4914F6CDD1D
MIN_FRACTION_GALAXIES, MAX_FRACTION_GALAXIES = 20, 500_000
"""Fewer galaxies have no class fractions, which would say little. More are thinned."""
FRACTION_COLUMNS = "bnn_size", "bnn_beam", "bnn_snr", "bnn_shift_pvalue", "bnn_grade", "bnn_unresolved"
SUBSET_NOTE = "These rows are not the whole classified table. To test them for shift, classify them alone."


@dataclass(frozen=True, eq=False)
class TableCounts:
    """What the summary of a table needs. ``str`` estimates the class fractions and formats it."""

    head_lines: list[str]
    class_counts: dict[str, int]
    sample: Table
    """Some columns of the galaxies, or of an evenly spaced selection of them."""
    tail_lines: list[str]

    def __str__(self) -> str:
        class_lines = _format_class_lines(self.class_counts, self.sample) if len(self.sample) else []
        return "\n".join([*self.head_lines, *class_lines, *self.tail_lines])


def summarise_run(
    posterior: ClassifierPosterior, records: PredictionRecords, shards: Iterable[PredictionShard]
) -> RunSummary:
    """Return the expected class totals, whose errors are correlated between sources, and the shift test."""
    notes = [*posterior.notes, *simulator.get_notices(posterior.provenance.name)]
    if posterior.conformal is None:
        notes.append("The posterior has no calibration set, so each conformal set contains every class.")
    features = records.shape_features[records.is_ok]
    features = features[:: max(-(-len(features) // MAX_SHIFT_TEST_SOURCES), 1)]
    return _create_summary(posterior, np.sum([shard.count_moments for shard in shards], 0), features, notes)


def summarise_galaxies(posterior: SurveyPosterior, chunks: Iterable[np.ndarray]) -> RunSummary:
    """As :func:`summarise_run`, for records of galaxies. Only those with an FR class are tested for shift."""
    moments: Any = 0
    features, ranks = np.zeros((0, posterior.shift.galaxies.shape[1]), np.float32), np.zeros(0, int)
    for records in chunks:
        moments += compute_count_moments(records["draws"].astype(float).swapaxes(0, 1))
        records = records[records["reason"] >= Reason.AMBIGUOUS]
        # A hash of the key selects the same sample however the galaxies are divided into chunks.
        ranks = np.r_[ranks, records["key"] * HASH_MULTIPLIER]
        sample = np.argsort(ranks)[:MAX_SHIFT_TEST_SOURCES]
        features, ranks = np.concatenate([features, records["features"]])[sample], ranks[sample]
    return _create_summary(posterior, moments, features, list(posterior.notes))


def _create_summary(
    posterior: AnyPosterior, moments: np.ndarray, features: np.ndarray, notes: list[str]
) -> RunSummary:
    means, variances = moments
    statistics = np.stack([means.mean(0), np.sqrt(means.var(0) + variances.mean(0))], 1).round(2).tolist()
    totals = dict(zip(posterior.class_names, statistics, strict=True))
    if posterior.shift is None or len(features) < MIN_SHIFT_TEST_SOURCES:
        return RunSummary(totals, notes)
    shift = posterior.shift.test_batch(features)
    return RunSummary(totals, [str(shift), *notes], shift.differs, shift.pvalue)


def count_held_out_errors(posterior: AnyPosterior, log_prior_ratio: np.ndarray) -> HeldOutErrors:
    """Return the errors of ``posterior`` on held-out galaxies, after the table's change of class prior."""
    if isinstance(posterior, SurveyPosterior):
        return HeldOutErrors.from_validation_set(posterior.class_names, posterior.validation, log_prior_ratio)
    if (held_out := posterior.conformal) is None:
        return HeldOutErrors.create_empty(posterior.class_names)
    return HeldOutErrors.from_label_probabilities(
        posterior.class_names, held_out.probs, held_out.labels, log_prior_ratio
    )


def read_run_summary(table: Table) -> RunSummary:
    """Return the stored summary if ``table`` has the run's galaxies, else only its notes on the posterior."""
    stored = RunSummary(**read_json_metadata(table, "BNN_SUMM"))
    means = [mean for mean, _ in stored.totals.values()]
    if np.allclose(read_galaxy_rows(table).probabilities.sum(0), means, rtol=1e-6, atol=0.006):
        return stored
    return RunSummary({}, [SUBSET_NOTE, *(stored.notes if stored.differs is None else stored.notes[1:])])


def summary(table: Table) -> str:
    """Format the summary of a classified catalogue.

    Parameters
    ----------
    table
        The result of :func:`find_galaxies` or :func:`classify`, or a subset of its rows, with its metadata.

    Returns
    -------
    str
        The numbers of galaxies by class and grade, the result of :func:`estimate_class_fractions` if there
        are at least 20, and whether they differ from the training data. A subset is not tested for that.
    """
    return str(count_galaxies([table], read_run_summary(table)))


def count_galaxies(chunks: Iterable[Table], run_summary: RunSummary | None = None) -> TableCounts:
    """Return the counts of a table in one or more ``chunks``. The default notes are in their metadata."""
    statuses, classes, qualities = Counter[str](), Counter[str](), Counter[str]()
    counted_ids, samples, stride = np.zeros(0, int), list[Table](), 1
    for table in chunks:
        run_summary = run_summary or RunSummary(**read_json_metadata(table, "BNN_SUMM"))
        galaxies, has_ids = read_galaxy_rows(table), GALAXY_ID_COLUMN in table.colnames
        rows, class_names = galaxies.rows, galaxies.class_names
        if has_statuses := "bnn_status" in table.colnames:
            statuses.update(status.partition(":")[0] for status in convert_to_strings(table["bnn_status"]))
        if has_ids and has_statuses:
            ids = np.asarray(table[GALAXY_ID_COLUMN][rows], int)
            rows, counted_ids = rows[~np.isin(ids, counted_ids)], np.union1d(ids, counted_ids)
        classes.update(convert_to_strings(table["bnn_class"][rows]))
        if has_ids:
            grades = convert_to_strings(table["bnn_grade"][rows])
            qualities.update({grade: grades.count(grade) for grade in GRADES})
        else:
            qualities.update({name: int(read_flag(table, name).sum()) for name in (*Flags._fields, "clean")})
        names = [name for name in table.colnames if name in FRACTION_COLUMNS or name.startswith("bnn_p_")]
        samples.append(table[names + [GALAXY_ID_COLUMN] * has_ids][rows[::stride]])
        if sum(map(len, samples)) > MAX_FRACTION_GALAXIES:
            samples, stride = [stack_chunks(samples)[::2]], 2 * stride

    assert run_summary is not None
    status_list = ", ".join(f"{count} {status}" for status, count in sorted(statuses.items()))
    lines = [f"{statuses.total()} sources: {status_list}"] if has_statuses else []
    lines += [f"{classes.total()} {'galaxy' if classes.total() == 1 else 'galaxies'}"] if has_ids else []
    counts = ", ".join(f"{count} {name}" for name, count in qualities.items())
    quality_lines = [f"{'Grades' if has_ids else 'Flags'}: {counts}"] if classes else []
    class_counts = {name: classes[name] for name in class_names}
    return TableCounts(lines, class_counts, stack_chunks(samples), [*quality_lines, *run_summary.notes])


def _format_class_lines(counts: dict[str, int], table: Table) -> list[str]:
    """Return a line for each class, with its count and fraction in ``table``, and the estimate's notes."""
    width = max(map(len, ["Class", *counts]))
    lines = [f"{name:<{width}}  {count:>13}" for name, count in [("Class", "Most probable"), *counts.items()]]
    if len(table) < MIN_FRACTION_GALAXIES:
        return lines
    is_excluded = np.any(list(find_excluded_galaxies(table, read_galaxy_rows(table)).values()), 0)
    if np.sum(~is_excluded) < MIN_FRACTION_GALAXIES or len(counts) ** 2 > MAX_MODEL_SIZE:
        return lines
    fractions = estimate_class_fractions(table)
    row = fractions[0]
    cells = [f"Fraction of {row['galaxy_count']:,} galaxies (90% interval)"]
    cells += [f"{row[name]:.3f} ({row[f'{name}_low']:.3f} to {row[f'{name}_high']:.3f})" for name in counts]
    return [*map("  ".join, zip(lines, cells, strict=True)), *fractions.notes]
