"""Calibration errors: binned differences between predicted uncertainty and observed error."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bnnrg.errors import get_option
from bnnrg.metrics.uncertainty import compute_entropy, compute_softmax, predictive_probs

ECE_BINS = 10
UCE_BINS = 8
UCE_TRIMMED_PERCENT = 18
"""Percentage of a source's draws that is removed from each tail, which leaves the central 64%."""


class ReliabilityBins(NamedTuple):
    """For each bin, its fraction of the sources and their mean predicted and observed values."""

    fraction: Array
    predicted: Array
    observed: Array

    @property
    def gap(self) -> Array:
        """The calibration error: the mean of ``|predicted - observed|``, weighted by ``fraction``."""
        return jnp.sum(self.fraction * jnp.abs(self.predicted - self.observed))


def compute_bin_mask(predicted: Array, bin_count: int) -> Array:
    """Return a mask (source, bin) of equal-width bins over [0, 1]. Each holds its upper edge."""
    bin_indices = jnp.clip(jnp.ceil(predicted * bin_count).astype(int) - 1, 0, bin_count - 1)
    return bin_indices[:, None] == jnp.arange(bin_count)


def bin_predictions(predicted: Array, observed: Array, bin_count: int) -> ReliabilityBins:
    """Return the means of ``predicted`` and ``observed`` in equal-width bins of ``predicted``."""
    bin_mask = compute_bin_mask(predicted, bin_count)
    source_counts = bin_mask.sum(0)
    means = (
        jnp.where(bin_mask, values[:, None], 0).sum(0) / jnp.maximum(source_counts, 1)
        for values in (predicted, observed)
    )
    return ReliabilityBins(source_counts / len(predicted), *means)


def compute_ece_terms(probs: Array, labels: Array | np.ndarray) -> tuple[Array, Array]:
    """Return each source's confidence, and 1 if its predicted class is correct or else 0."""
    return jnp.max(probs, -1), (jnp.argmax(probs, -1) == labels).astype(float)


def ece(probs: Array, labels: Array, bins: int = ECE_BINS) -> Array:
    """Compute the expected calibration error.

    Parameters
    ----------
    probs
        (source, class): predictive probabilities.
    labels
        (source,): true class indices.
    bins
        Number of equal-width bins over [0, 1].

    Returns
    -------
    Array
        Absolute difference between confidence and accuracy in each bin, weighted by the bin's size.
    """
    return bin_predictions(*compute_ece_terms(probs, labels), bins).gap


def compute_uce_terms(
    logits: Array | np.ndarray, labels: Array | np.ndarray, version: Literal["code", "equation"] = "code"
) -> tuple[Array, Array]:
    """Return each source's uncertainty and error, both scaled as ``version`` specifies in :func:`uce`."""
    is_code_version = get_option("UCE version", version, {"code": True, "equation": False})
    draw_count, _, class_count = logits.shape
    probs = compute_softmax(logits)
    predicted_classes = jnp.argmax(predictive_probs(logits), -1)
    draw_order = jnp.argsort(jnp.take_along_axis(probs, predicted_classes[None, :, None], -1), axis=0)
    trimmed_count = draw_count * UCE_TRIMMED_PERCENT // 100
    central_probs = jnp.take_along_axis(probs, draw_order[trimmed_count : draw_count - trimmed_count], 0)

    uncertainty = compute_entropy(central_probs.mean(0)) / jnp.log(class_count)
    error_rate = jnp.mean(jnp.argmax(central_probs, -1) != labels, 0)
    if is_code_version:
        return uncertainty, error_rate * class_count / (class_count - 1)
    uncertainty_range = jnp.ptp(uncertainty)
    return (uncertainty - uncertainty.min()) / jnp.where(
        uncertainty_range > 0, uncertainty_range, 1
    ), error_rate


def uce(
    logits: Array, labels: Array, bins: int = UCE_BINS, version: Literal["code", "equation"] = "code"
) -> Array:
    """Compute the uncertainty calibration error, from the central 64% of each source's draws.

    UCE favours overconfident predictions, so report it together with the NLL.

    Parameters
    ----------
    logits
        (draw, source, class): network outputs for each posterior draw.
    labels
        (source,): true class indices.
    bins
        Number of equal-width bins over [0, 1].
    version
        ``"code"`` is the computation behind the paper's Table 1: entropy divided by ``log C``,
        against ``C / (C - 1)`` times the error, for ``C`` classes. ``"equation"`` is the paper's
        equation 13: entropy min-max scaled over the sources, against the unscaled error.

    Returns
    -------
    Array
        Absolute difference between uncertainty and error in each bin, weighted by the bin's size.
    """
    return bin_predictions(*compute_uce_terms(logits, labels, version), bins).gap


@jax.jit
def compute_reliability_bins(logits: np.ndarray, labels: np.ndarray) -> dict[str, ReliabilityBins]:
    """Return the bins of :func:`ece` and :func:`uce`, by metric name."""
    return {
        "ece": bin_predictions(*compute_ece_terms(predictive_probs(logits), labels), ECE_BINS),
        "uce": bin_predictions(*compute_uce_terms(logits, labels), UCE_BINS),
    }
