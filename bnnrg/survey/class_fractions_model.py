"""The hierarchical model of the classifier's errors.

A cell is one stratum of one bin. Only the counts of each cell are used, so the cost does not depend on the
number of galaxies. The unlabelled counts do not feed back into the error rates: in a joint model, the prior
of each cell's mix biases those shared rates, and the intervals miss the truth far more often than stated.

The functions use the array API, so that they serve both NumPyro and NumPy. Latents may have leading axes.
"""

from typing import Any, NamedTuple

import numpy as np

from bnnrg.survey.class_fractions_errors import STRATUM_COUNT, STRATUM_SHAPE

ERROR_DESIGN = np.vstack(
    [
        np.ones(STRATUM_COUNT),
        0.5 * (np.indices(STRATUM_SHAPE).reshape(2, -1) - 1),
        0.4 * np.eye(STRATUM_COUNT),
    ]
)
"""(coefficient, stratum): the regressors of the log odds of an error, scaled by their prior deviations. They
are a constant, the levels of size and of S/N, and an indicator of each stratum."""
MIX_TOLERANCE = 0.7
"""Another mix of classes alone can change the stated log odds of an error by this much."""
MAX_UNSEEN_LOGIT = -0.4
"""Unless labels or held-out galaxies show otherwise, an error is less probable than the right prediction."""
COEFFICIENTS = "error_coefficients"
"""The only latent on which the held-out galaxies depend."""
STUDENT_DEGREES = {"survey_offsets": 4}
"""The heavy tail lets a labelled sample overrule the held-out galaxies. Other latents are standard normal."""
CHAIN_COUNT, DRAWS_PER_CHAIN = 2, 500


class CellCounts(NamedTuple):
    """The data of the model. The class axes come first, so that compiled code is vectorised over cells."""

    predicted: np.ndarray
    """(predicted class, bin, stratum): all galaxies."""
    labelled: np.ndarray | None
    """(true class, predicted class, bin, stratum): those of them that are in a labelled random sample."""
    held_out: np.ndarray
    """(true class, predicted class, stratum): the posterior's held-out galaxies."""
    stated_logits: np.ndarray
    """(true class, predicted class, bin, stratum): the log odds of errors by the classifier's confidence."""
    held_out_stated_logits: np.ndarray
    """(true class, predicted class, stratum)"""
    shift_excess: np.ndarray
    """(stratum,): the fraction of the galaxies that is unlike the training data, less the usual fraction."""


def list_latent_shapes(counts: CellCounts) -> dict[str, tuple[int, ...]]:
    """Return the shape (true class, predicted class, size) of each latent."""
    *shape, bin_count, _ = counts.stated_logits.shape
    sizes = {
        COEFFICIENTS: len(ERROR_DESIGN),
        "survey_offsets": 1,
        "shift_slopes": 1,
        "bin_offsets": bin_count,
    }
    return {name: (*shape, size) for name, size in sizes.items()}


def compute_held_out_logits(counts: CellCounts, coefficients: Any) -> Any:
    """Return the logits (true class, predicted class, stratum) of the predictions for held-out galaxies."""
    return counts.held_out_stated_logits + _get_error_mask(counts) * (coefficients @ ERROR_DESIGN)


def compute_survey_logits(counts: CellCounts, latents: dict[str, Any]) -> Any:
    """Return the logits (true class, predicted class, bin, stratum) of the predictions in the table."""
    xp, is_error = latents[COEFFICIENTS].__array_namespace__(), _get_error_mask(counts)
    held_out_logits = compute_held_out_logits(counts, latents[COEFFICIENTS])
    # A sample of clear cases can have almost no errors, which is far below the held-out log odds.
    offsets = 0.55 * (latents["survey_offsets"] + xp.minimum(latents["survey_offsets"], 0))
    offsets = offsets + (1.5 + 2 * latents["shift_slopes"]) * counts.shift_excess
    bin_offsets = 0.25 * is_error * latents["bin_offsets"]
    changes = counts.stated_logits - counts.held_out_stated_logits[:, :, None]
    logits = (held_out_logits + is_error * offsets)[..., None, :] + bin_offsets[..., None]
    logits += changes - changes.clip(-MIX_TOLERANCE, MIX_TOLERANCE)
    if counts.labelled is None:
        return xp.minimum(logits, xp.maximum(held_out_logits, MAX_UNSEEN_LOGIT)[..., None, :])
    return logits


def _get_error_mask(counts: CellCounts) -> np.ndarray:
    return 1 - np.eye(len(counts.held_out))[..., None]
