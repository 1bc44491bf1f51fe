"""Measurement of the scores, curves and diagnostics that a comparison reports for one posterior."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from bnnrg import metrics
from bnnrg.classifier.evaluation import evaluate
from bnnrg.classifier.posterior import ClassifierPosterior
from bnnrg.classifier.priors import format_prior
from bnnrg.classifier.shift import FLAG_LEVEL
from bnnrg.compare.results import CompletedRun, LearningCurve, RunMetadata
from bnnrg.datasets import Dataset, Splits
from bnnrg.metrics.calibration import compute_reliability_bins
from bnnrg.posterior.approximations import Samples
from bnnrg.posterior.diagnostics import diagnose
from bnnrg.xla import describe_device

MAX_CURVE_POINTS = 50
MAX_TRACE_POINTS = 200
VALIDATION_DRAW_COUNT = 50


def measure_posterior(
    metadata: RunMetadata, posterior: ClassifierPosterior, splits: Splits, shifted_sets: list[Dataset]
) -> CompletedRun:
    """Return the result of the run ``metadata``, whose ``posterior`` was fitted to ``splits``."""
    test_scores = evaluate(posterior, splits.test)
    validation_scores = evaluate(posterior, splits.validation, VALIDATION_DRAW_COUNT)
    prediction = test_scores.prediction
    shifted_predictions = {dataset.name: posterior.predict(dataset) for dataset in shifted_sets}
    predictions = {splits.test.name: prediction, **shifted_predictions}
    patterns = posterior.settings.get("latent_sites") or "all"
    priors = {format_prior(prior) for prior in posterior.model.priors.values()}
    scores: dict[str, Any] = dict(test_scores)
    result = CompletedRun(
        **vars(metadata),
        **scores,
        validation_error=validation_scores["error"],
        validation_nll=validation_scores["nll"],
        seconds=posterior.seconds,
        settings=posterior.settings,
        prior=priors.pop() if len(priors) == 1 else "by layer",
        inferred_sites=patterns if isinstance(patterns, str) else ", ".join(patterns),
        labels=test_scores.labels.tolist(),
        galaxies=test_scores.dataset.compute_digests(),
        probs=prediction.probs.tolist(),
        energy={name: other.energy.tolist() for name, other in predictions.items()},
        auroc={
            name: float(metrics.auroc(prediction.energy, other.energy))
            for name, other in shifted_predictions.items()
        },
        pvalue_auroc={
            name: float(metrics.auroc(-prediction.shift_pvalue, -other.shift_pvalue))
            for name, other in shifted_predictions.items()
        },
        flagged={
            name: 100 * float(np.mean(other.shift_pvalue <= FLAG_LEVEL))
            for name, other in predictions.items()
        },
        calibration={
            name: np.asarray(bins).tolist()
            for name, bins in compute_reliability_bins(prediction.logits, test_scores.labels).items()
        },
        curve=_compute_learning_curve(posterior.history),
        diagnostics=diagnose(posterior),
        device=describe_device(),
    )
    return _add_chain_measurements(result, posterior, splits.test) if "lp" in posterior.history else result


def _compute_learning_curve(history: dict[str, np.ndarray]) -> LearningCurve:
    """Return the validation NLL of single draws, averaged over up to ``MAX_CURVE_POINTS`` segments."""
    if "monitored" in history:
        nll, durations = -history["monitored"].mean((1, 2)), history["draw_seconds"]
    elif "validation_loss" in history:
        nll, durations = history["validation_loss"], history["step_seconds"]
    else:
        return LearningCurve([], [])
    # The steps of one compiled call all have the timestamp of its end, and share its duration equally.
    remaining_counts = (
        np.searchsorted(history["seconds"], history["seconds"], "right") - 1 - np.arange(len(nll))
    )
    seconds = history["seconds"] - remaining_counts * durations
    segments = np.array_split(np.arange(len(nll)), min(len(nll), MAX_CURVE_POINTS))
    return LearningCurve(
        seconds=[float(seconds[indices[-1]]) for indices in segments],
        nll=[float(nll[indices].mean()) for indices in segments],
    )


def _add_chain_measurements(
    result: CompletedRun, posterior: ClassifierPosterior, test_set: Dataset
) -> CompletedRun:
    """Return ``result`` with the log density trace and the test scores of the chains' initial positions."""
    positions, log_density = posterior.history["start"], posterior.history["lp"]
    scores = evaluate(replace(posterior, approximation=Samples(positions[None])), test_set, len(positions))
    # The mean is subtracted so that rounding to significant digits preserves the variation.
    trace = _subsample_rows(log_density, MAX_TRACE_POINTS) - log_density.mean()
    return replace(result, start_error=scores["error"], start_nll=scores["nll"], trace=trace.T.tolist())


def _subsample_rows(array: np.ndarray, max_row_count: int) -> np.ndarray:
    return array[:: math.ceil(len(array) / max_row_count)]
