"""Per-source summaries of posterior draws, which need no labels."""

import jax.numpy as jnp
from jax import Array, nn
from jax.scipy.special import entr
from jax.typing import ArrayLike


def compute_softmax(logits: ArrayLike) -> Array:
    """Return probabilities along the last axis. Infinite ``logits`` give 0 or 1 instead of NaN."""
    return nn.softmax(jnp.nan_to_num(jnp.asarray(logits, float), nan=jnp.nan))


def compute_entropy(probs: Array) -> Array:
    """Return the entropy of ``probs`` along the last axis, in nats."""
    return entr(probs).sum(-1)


def predictive_probs(logits: ArrayLike) -> Array:
    """Compute the posterior predictive probabilities.

    Parameters
    ----------
    logits
        (draw, source, class): network outputs for each posterior draw.

    Returns
    -------
    Array
        (source, class): the softmax of ``logits``, averaged over draws.
    """
    return compute_softmax(logits).mean(0)


def predictive_entropy(logits: Array) -> Array:
    """Compute the total uncertainty (the paper's equation 12).

    Parameters
    ----------
    logits
        (draw, source, class): network outputs for each posterior draw.

    Returns
    -------
    Array
        (source,): entropy of the posterior predictive probabilities, in nats.
    """
    return compute_entropy(predictive_probs(logits))


def mutual_information(logits: Array) -> Array:
    """Compute the epistemic uncertainty: the mutual information of the class and the weights.

    Parameters
    ----------
    logits
        (draw, source, class): network outputs for each posterior draw.

    Returns
    -------
    Array
        (source,): predictive entropy minus the mean entropy of single draws, in nats.
    """
    return jnp.maximum(predictive_entropy(logits) - compute_entropy(compute_softmax(logits)).mean(0), 0)


def energy(logits: Array) -> Array:
    """Compute the energy score (the paper's equation 18).

    Parameters
    ----------
    logits
        (draw, source, class): network outputs for each posterior draw.

    Returns
    -------
    Array
        (source,): mean over draws of ``-logsumexp(logits)``. High values suggest distribution shift.
    """
    return -nn.logsumexp(jnp.asarray(logits, float), -1).mean(0)
