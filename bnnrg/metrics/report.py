"""Every score of a classifier's predictions, with its confidence interval."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from bnnrg.metrics import intervals
from bnnrg.metrics.calibration import (
    ECE_BINS,
    UCE_BINS,
    compute_bin_mask,
    compute_ece_terms,
    compute_uce_terms,
    ece,
    uce,
)
from bnnrg.metrics.scores import brier, nll
from bnnrg.metrics.uncertainty import predictive_probs


class Score(NamedTuple):
    value: float
    interval: intervals.Interval


def compute_scores(logits: np.ndarray, labels: np.ndarray) -> dict[str, Score]:
    """Return each score, as a fraction or in nats. If a class has no source, the balanced error is NaN."""
    probs, values, losses, differences = jax.device_get(_compute_terms(logits, labels))
    class_count, is_wrong = probs.shape[1], probs.argmax(1) != labels
    error_counts, source_counts = (
        np.bincount(rows, minlength=class_count) for rows in (labels[is_wrong], labels)
    )
    balanced_error = Score(math.nan, (math.nan, math.nan))
    if source_counts.all():
        interval = intervals.compute_balanced_error_interval(error_counts, source_counts)
        balanced_error = Score(float(np.mean(error_counts / source_counts)), interval)
    # The NLL has no upper limit, so its fictitious mistake is as confident as the median prediction.
    mistake_nll = -np.log(max(np.median(np.sort(probs)[:, -2]), np.finfo(probs.dtype).tiny))
    bounds = {
        "nll": intervals.compute_mean_interval(losses["nll"], mistake_nll),
        "brier": intervals.compute_mean_interval(losses["brier"], 2.0),
        "ece": intervals.compute_calibration_interval(differences["ece"], 1.0),
        "uce": intervals.compute_calibration_interval(differences["uce"], class_count / (class_count - 1)),
    }
    return {
        "error": Score(float(is_wrong.mean()), intervals.compute_error_interval(is_wrong.sum(), len(labels))),
        "balanced_error": balanced_error,
        **{name: Score(float(values[name]), interval) for name, interval in bounds.items()},
    }


@jax.jit
def _compute_terms(logits: Array, labels: Array) -> Any:
    probs = predictive_probs(logits)
    values = {
        "nll": nll(probs, labels),
        "brier": brier(probs, labels),
        "ece": ece(probs, labels),
        "uce": uce(logits, labels),
    }
    losses = {
        "nll": jax.vmap(nll)(probs[:, None], labels[:, None]),
        "brier": jax.vmap(brier)(probs[:, None], labels[:, None]),
    }
    terms = {
        "ece": (*compute_ece_terms(probs, labels), ECE_BINS),
        "uce": (*compute_uce_terms(logits, labels), UCE_BINS),
    }
    differences = {
        name: compute_bin_mask(predicted, bin_count) * (predicted - observed)[:, None]
        for name, (predicted, observed, bin_count) in terms.items()
    }
    return probs, values, losses, differences
