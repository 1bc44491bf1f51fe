"""Post-hoc calibration on held-out labels: conformal prediction sets and temperature scaling."""

import numpy as np
from scipy.special import log_softmax, logsumexp

from bnnrg.errors import InputError

TEMPERATURE_BOUNDS = 0.05, 20.0


def compute_conformal_sets(
    probs: np.ndarray, held_probs: np.ndarray, held_labels: np.ndarray, coverage: float
) -> np.ndarray:
    """Compute class-conditional conformal prediction sets.

    The coverage holds for each class separately, for sources that are exchangeable with the
    calibration set. A class with too few calibration sources to guarantee it is in every set.
    A set also holds the most probable class, and every class more probable than ``1 - coverage``.

    Parameters
    ----------
    probs
        (source, class): predictive probabilities.
    held_probs
        (calibration source,): predictive probability of the true class.
    held_labels
        (calibration source,): true class indices.
    coverage
        Minimum probability that a set contains the true class, in (0, 1).

    Returns
    -------
    np.ndarray
        (source, class): True where the class is in the source's set.
    """
    if not 0 < coverage < 1:
        raise InputError(f"coverage must be between 0 and 1, such as 0.95, not {coverage!r}")
    probs_by_class = (
        np.concatenate([held_probs[held_labels == label], [0]]) for label in range(probs.shape[1])
    )
    thresholds = [np.sort(values)[int((1 - coverage) * len(values) + 1e-9)] for values in probs_by_class]
    return (probs >= thresholds) | (probs > 1 - coverage) | (probs == probs.max(1, keepdims=True))


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the MAP estimate of the temperature that divides ``logits`` (draw, source, class).

    The log temperature has a standard normal prior, so that a few correctly predicted ``labels`` do
    not drive the temperature to 0.
    """
    from scipy.optimize import minimize_scalar

    logits = np.asarray(logits, np.float64)

    def compute_loss(log_temperature: float) -> float:
        label_log_probs = log_softmax(logits / np.exp(log_temperature), -1)[:, np.arange(len(labels)), labels]
        return log_temperature**2 / 2 - logsumexp(label_log_probs, 0).sum()

    return float(np.exp(minimize_scalar(compute_loss, bounds=np.log(TEMPERATURE_BOUNDS)).x))
