"""Scores of predictions against labels."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def error(probs: Array, labels: Array) -> Array:
    """Compute the classification error.

    Parameters
    ----------
    probs
        (source, class): predictive probabilities.
    labels
        (source,): true class indices.

    Returns
    -------
    Array
        Fraction of sources whose most probable class is not the label.
    """
    return jnp.mean(jnp.argmax(probs, -1) != labels)


def balanced_error(probs: Array, labels: Array) -> Array:
    """Compute the class-balanced classification error.

    Parameters
    ----------
    probs
        (source, class): predictive probabilities.
    labels
        (source,): true class indices.

    Returns
    -------
    Array
        Mean of the per-class errors, over the classes that occur in ``labels``.
    """
    class_mask = jnp.asarray(labels)[:, None] == jnp.arange(probs.shape[-1])
    is_incorrect = (jnp.argmax(probs, -1) != labels)[:, None]
    return jnp.nanmean((class_mask & is_incorrect).sum(0) / class_mask.sum(0))


def nll(probs: Array, labels: Array) -> Array:
    """Compute the negative log likelihood.

    A probability of 0 is clipped to the smallest normal float, which gives 87.3 nats in float32.

    Parameters
    ----------
    probs
        (source, class): predictive probabilities.
    labels
        (source,): true class indices.

    Returns
    -------
    Array
        Mean negative log probability of the true class, in nats.
    """
    label_probs = jnp.take_along_axis(jnp.asarray(probs, float), jnp.asarray(labels)[:, None], -1)
    return -jnp.mean(jnp.log(jnp.maximum(label_probs, jnp.finfo(label_probs.dtype).tiny)))


def brier(probs: Array, labels: Array) -> Array:
    """Compute the Brier score.

    Parameters
    ----------
    probs
        (source, class): predictive probabilities.
    labels
        (source,): true class indices.

    Returns
    -------
    Array
        Mean squared distance from the one-hot label, summed over classes, in [0, 2].
    """
    return jnp.mean(jnp.sum((probs - jax.nn.one_hot(labels, probs.shape[-1])) ** 2, -1))


def auroc(ordinary: Array | np.ndarray, shifted: Array | np.ndarray) -> Array:
    """Compute the area under the ROC curve of an out-of-distribution score.

    Parameters
    ----------
    ordinary
        (source,): scores of in-distribution sources.
    shifted
        (source,): scores of out-of-distribution sources.

    Returns
    -------
    Array
        Probability that a score in ``shifted`` exceeds one in ``ordinary``. A tie counts as 0.5.
    """
    sorted_scores = jnp.sort(ordinary)
    fraction_less, fraction_less_equal = (
        jnp.searchsorted(sorted_scores, shifted, side) / len(sorted_scores) for side in ("left", "right")
    )
    return jnp.mean(fraction_less + fraction_less_equal) / 2


def error_by_coverage(probs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the risk-coverage curve, retaining sources in order of decreasing confidence.

    Parameters
    ----------
    probs
        (source, class): predictive probabilities.
    labels
        (source,): true class indices.

    Returns
    -------
    tuple[np.ndarray, np.ndarray]
        Each retained fraction of the sources, and the error among those sources.
    """
    probs, retained_counts = np.asarray(probs), np.arange(len(labels)) + 1
    is_incorrect = (probs.argmax(-1) != np.asarray(labels))[np.argsort(-probs.max(-1), kind="stable")]
    return retained_counts / len(labels), is_incorrect.cumsum() / retained_counts
