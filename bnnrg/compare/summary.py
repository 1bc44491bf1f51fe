"""Aggregation of a comparison's results over seeds and folds."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from bnnrg.classifier.evaluation import LABELS
from bnnrg.compare.plan import MAIN_GROUP
from bnnrg.compare.results import CompletedRun, RunResult
from bnnrg.errors import get_option

SCORE_LABELS = LABELS | {
    "validation_error": "Validation error (%)",
    "validation_nll": "Validation NLL",
    "seconds": "Time (s)",
}


@dataclass(frozen=True)
class SummaryRow:
    """Completed runs that differ only in their seed and fold.

    Parameters
    ----------
    title
        The label, whatever distinguishes the row from others with that label, the inferred sites unless
        they are all, and a suffix if a run has not converged.
    results
        The runs, sorted by seed and fold.
    """

    title: str
    results: list[CompletedRun]

    @property
    def best_result(self) -> CompletedRun:
        """The run with the lowest validation error, which is the one that the paper plots."""
        return min(self.results, key=lambda result: (result.validation_error, result.validation_nll))

    @property
    def data_name(self) -> str:
        return next(iter(self.results[0].data))

    def get_scores(self, name: str) -> np.ndarray:
        """Return each run's value of the score ``name``."""
        get_option("score", name, SCORE_LABELS)
        return np.array([vars(result)[name] for result in self.results], float)

    def describe_test_data(self) -> str:
        """Return a phrase that names the galaxies of the scores."""
        if fold_count := self.results[0].run.fold_count:
            return f"{fold_count} cross-validation folds of {self.data_name}"
        return f"{len(self.results[0].probs)} test images of {self.data_name}"


def summarize_results(results: Sequence[RunResult], group: str = MAIN_GROUP) -> list[SummaryRow]:
    """Group the completed runs by configuration.

    Parameters
    ----------
    results
        Results from :meth:`Study.read_results`. Failed runs are ignored.
    group
        ``"methods"``, or the name of a swept setting. Runs of other groups are ignored.

    Returns
    -------
    list[SummaryRow]
        A row for each configuration, in the order of ``results``.
    """
    results_by_configuration = defaultdict(list)
    for result in results:
        if isinstance(result, CompletedRun) and result.run.group == group:
            run_fields = asdict(result.run) | {"seed": None, "fold": None}
            key = json.dumps([run_fields, result.configuration or result.settings], sort_keys=True)
            results_by_configuration[key].append(result)
    configurations = [
        sorted(runs, key=lambda result: (result.run.seed, result.run.fold or 0))
        for runs in results_by_configuration.values()
    ]
    titles = [_format_title(runs[0], [other[0] for other in configurations]) for runs in configurations]
    title_counts = Counter(titles)
    rows = []
    for title, runs in zip(titles, configurations, strict=True):
        qualifiers = [
            *([f"version {runs[0].configuration or 'unknown'}"] if title_counts[title] > 1 else []),
            *([f"{runs[0].inferred_sites} only"] if runs[0].inferred_sites != "all" else []),
            *(["not converged"] if any(result.diagnostics.warnings for result in runs) else []),
        ]
        rows.append(SummaryRow(title + (f" ({'; '.join(qualifiers)})" if qualifiers else ""), runs))
    return rows


def find_row(rows: Sequence[SummaryRow], name: str | None) -> SummaryRow:
    """Return the row with the title ``name``, or the first with that label; for None, the first of all."""
    rows_by_name = {row.results[0].run.label: row for row in reversed(rows)} | {
        row.title: row for row in rows
    }
    return rows[0] if name is None else get_option("label", name, rows_by_name)


def _format_title(result: CompletedRun, first_results: Sequence[CompletedRun]) -> str:
    siblings = [_get_overrides(other) for other in first_results if other.run.label == result.run.label]
    differences = [
        str(value) if name == "network" else f"{name}={value}"
        for name, value in _get_overrides(result).items()
        if value is not None and any(overrides.get(name) != value for overrides in siblings)
    ]
    return ", ".join([result.run.label, *differences])


def _get_overrides(result: CompletedRun) -> dict[str, object]:
    run = result.run
    options = {
        "recipe": run.recipe,
        "split_seed": run.split_seed,
        "folds": run.fold_count,
        "start": run.start,
    }
    return {"network": result.network, **options, **run.settings}
