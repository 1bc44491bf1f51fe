"""Builds the held-out set of a scheme, from which its conformal sets and error rates follow."""

import numpy as np

from bnnrg.galaxies.classification import compute_softmax, evaluate_trunk
from bnnrg.galaxies.ensembles import GaussianEnsemble
from bnnrg.galaxies.results import Association
from bnnrg.galaxies.schemes import ValidationSet
from bnnrg.galaxies.variants import build_variants


def build_validation_set(
    trunk: GaussianEnsemble,
    association: Association,
    galaxy_indices: np.ndarray,
    logits: np.ndarray,
    labels: np.ndarray,
    catalogue_name: str,
) -> ValidationSet:
    """Return the set of these galaxies, with held-out ``logits`` (draw, galaxy, class)."""
    *_, views, frames = build_variants(association, galaxy_indices)
    output, islands = evaluate_trunk(trunk.get_mean_weights(0), views), association.islands
    peaks = np.zeros(association.galaxy_count, np.float32)
    np.maximum.at(peaks, association.galaxy_indices[islands.island_indices], islands.snr)
    return ValidationSet(
        logits,
        labels.astype(np.int16),
        frames.lengths[:, 0],
        peaks[galaxy_indices],
        np.full(len(labels), catalogue_name),
        (compute_softmax(output.anchor_logits, 1)[..., None] * output.features).sum(1),
    )
