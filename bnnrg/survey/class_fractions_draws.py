"""The class fractions that draws of the classifier's error rates imply."""

from dataclasses import dataclass

import numpy as np

from bnnrg.survey.class_fractions_model import CellCounts
from bnnrg.survey.class_fractions_unlabelled import sample_unlabelled_errors

POOLING_COUNT = 3.0
"""A cell's mix of classes is drawn towards its bin's, with the weight of this many galaxies."""
EM_ITERATIONS = 100
JEFFREYS_CONCENTRATION = 0.5


@dataclass(frozen=True, eq=False)
class FractionDraws:
    """Posterior draws. Each array has the leading axes (chain, draw)."""

    fractions: np.ndarray
    """(bin, true class)"""
    confusion_counts: np.ndarray
    """(true class, predicted class): the expected number of galaxies in all bins."""
    is_divergent: np.ndarray


def sample_fractions(counts: CellCounts, new_class_counts: np.ndarray, seed: int) -> FractionDraws:
    """Return draws of the class fractions of the population from which each bin's galaxies come.

    Each draw of the error rates is paired with a Bayesian bootstrap of the counts, so that without errors the
    intervals are Jeffreys'. ``new_class_counts`` (class, predicted class, bin, stratum) are the labels of any
    classes that the classifier lacks. Their fractions follow those of its own classes.
    """
    generator = np.random.default_rng(seed)
    if counts.labelled is None:
        confusion = sample_unlabelled_errors(counts, generator)
        is_divergent = np.zeros(confusion.shape[:2], bool)
    else:
        from bnnrg.survey.class_fractions_nuts import sample_errors_by_nuts

        confusion, is_divergent = sample_errors_by_nuts(counts, seed)
    # With the draws on the last axis, every operation is vectorised over them.
    confusion = np.ascontiguousarray(np.moveaxis(confusion.reshape(-1, *confusion.shape[2:]), 0, -1))

    def sample_weights(values: np.ndarray) -> np.ndarray:
        shapes = values[..., None].astype(np.float32)
        return generator.standard_gamma(shapes, (*values.shape, is_divergent.size), np.float32)

    def sample_shares(class_counts: np.ndarray) -> np.ndarray:
        """Return draws of the shares (class, ...) of the counts, pooled towards their overall shares."""
        totals = class_counts.sum(tuple(range(1, class_counts.ndim)), keepdims=True) + JEFFREYS_CONCENTRATION
        return _normalise(sample_weights(class_counts + POOLING_COUNT * _normalise(totals)) + 1e-30)

    labelled = np.zeros(confusion.shape[:-1]) if counts.labelled is None else counts.labelled
    # The first row has all the classifier's own classes.
    grouped = np.concatenate([labelled.sum(0, keepdims=True), new_class_counts])
    unlabelled = (
        sample_weights(counts.predicted - grouped.sum(0)) * sample_shares(grouped.sum(3))[0, :, :, None]
    )
    joint = _attribute_predictions(unlabelled, confusion)
    label_counts = labelled.sum((1, 3))
    prior_counts = np.full_like(label_counts, JEFFREYS_CONCENTRATION)
    fractions = _normalise(joint.sum(1) + sample_weights(prior_counts))
    # The error rates use only the predictions given the labels, so the labels' mix is independent evidence.
    label_fractions = _normalise(sample_weights(label_counts + prior_counts))
    variances, label_variances = fractions.var(-1), label_fractions.var(-1)
    weights = label_counts.any(0) * variances / (variances + label_variances)
    fractions = _normalise(fractions + weights[..., None] * (label_fractions - fractions))
    shares = sample_shares(grouped.sum((1, 3)))
    fractions = np.concatenate([fractions * shares[0], shares[1:]])
    confusion_counts = np.moveaxis(joint.sum(2), -1, 0) + labelled.sum((2, 3))
    return FractionDraws(
        fractions.T.reshape(*is_divergent.shape, *fractions.shape[1::-1]).astype(float),
        confusion_counts.reshape(*is_divergent.shape, *confusion_counts.shape[1:]),
        is_divergent,
    )


def _attribute_predictions(predicted: np.ndarray, confusion: np.ndarray) -> np.ndarray:
    """Return the counts (true class, predicted class, bin, draw) at the most probable mix of each cell.

    The mixes are found by expectation-maximisation. ``predicted`` is (predicted class, bin, stratum, draw).
    """
    mixes = np.ones_like(confusion[:, 0])
    for _ in range(EM_ITERATIONS):
        ratios = predicted / np.einsum("k...,kj...->j...", mixes, confusion)
        class_counts = mixes * np.einsum("kj...,j...->k...", confusion, ratios)
        bin_mixes = _normalise(class_counts.sum(2, keepdims=True) + JEFFREYS_CONCENTRATION)
        previous_mixes, mixes = mixes, _normalise(class_counts + POOLING_COUNT * bin_mixes)
    return np.einsum("kbsd,kjbsd,jbsd->kjbd", previous_mixes, confusion, ratios)


def _normalise(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(0)
