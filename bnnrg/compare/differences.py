"""Paired differences between the configurations of a comparison."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bnnrg.compare.summary import SummaryRow, find_row
from bnnrg.metrics.intervals import compute_paired_interval

MAX_DIFFERENCES = {"error": 100.0, "nll": 0.0, "brier": 2.0}
"""The difference of a fictitious galaxy. That of the unbounded NLL is the largest observed one."""
RUN_KEYS = ["seed", "split_seed", "fold_count", "fold"]
COLUMNS = "title", "reference", "score", "difference", "low", "high", "seed_count", "galaxy_count"


def compute_differences(rows: Sequence[SummaryRow], reference: str | None = None) -> pd.DataFrame:
    """Return each of ``rows`` minus the row ``reference``, over the seeds and galaxies that both have."""
    if not rows:
        return pd.DataFrame(columns=COLUMNS)
    reference_row, records = find_row(rows, reference), []
    reference_losses = _compute_losses(reference_row)
    for row in rows:
        differences = (_compute_losses(row) - reference_losses).dropna()
        if row is reference_row or differences.empty:
            continue
        for score, max_difference in MAX_DIFFERENCES.items():
            matrix = differences[score].groupby(["seed", "galaxy"]).mean().unstack().to_numpy()
            value, (low, high) = compute_paired_interval(matrix, max_difference)
            records.append((row.title, reference_row.title, score, value, low, high, *matrix.shape))
    return pd.DataFrame(records, columns=COLUMNS)


def _compute_losses(row: SummaryRow) -> pd.DataFrame:
    """Return the scores of each test galaxy in each run."""
    records = []
    for result in row.results:
        run = result.run
        key = run.seed, run.get_split_seed(), run.fold_count or 0, run.fold or 0
        # A result file from an earlier version has no galaxies.
        for galaxy, label, probs in zip(result.galaxies, result.labels, np.array(result.probs), strict=False):
            nll = -np.log(max(probs[label], np.finfo(np.float32).tiny))
            brier = probs @ probs - 2 * probs[label] + 1
            records.append((*key, galaxy, 100.0 * (probs.argmax() != label), nll, brier))
    return pd.DataFrame(records, columns=[*RUN_KEYS, "galaxy", *MAX_DIFFERENCES]).set_index(
        [*RUN_KEYS, "galaxy"]
    )
