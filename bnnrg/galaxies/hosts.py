"""Where a galaxy's host is: from the radio emission alone, or among a catalogue's candidates."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from bnnrg.galaxies.networks import MIN_HOST_WIDTH, compute_host_log_densities
from bnnrg.galaxies.results import CONTEXT_RADIUS

CATALOGUED_FRACTION = 0.8
"""The prior probability that a galaxy's host is among the candidates."""
DENSITY_NEIGHBOURS, SEARCH_MARGIN = 12, 3.0
TARGET_RADIUS = 0.4
"""The likely position is the one that has the host within this many beams most often."""
ERROR_MASS, ERROR_RADIUS = 0.68, 1.85
"""The host's distribution about one anchor has this mass within this many of its widths."""
PAIRS_PER_BLOCK = 1024


@dataclass(frozen=True, eq=False)
class HostMixture:
    """Distributions of the host, with a component for each (galaxy, draw, anchor). Positions are complex."""

    weights: np.ndarray
    """They sum to 1 over the anchors."""
    means: np.ndarray
    widths: np.ndarray
    """With a last axis: along and across ``directions``."""
    directions: np.ndarray
    """(galaxy, draw, 1)"""


class HostEstimate(NamedTuple):
    """One value for each galaxy, as in ``GalaxyPrediction``, but with complex positions in beams."""

    positions: np.ndarray
    errors: np.ndarray
    indices: np.ndarray
    probabilities: np.ndarray


def locate_hosts(mixture: HostMixture) -> HostEstimate:
    """Return the likely positions with no candidates."""
    count, draw_count, _ = mixture.weights.shape
    weights, means = mixture.weights.reshape(count, -1) / draw_count, mixture.means.reshape(count, -1)
    variances = mixture.widths.prod(-1).reshape(count, -1)
    spreads = (TARGET_RADIUS**2 + 2 * variances)[:, None]
    squares = np.abs(means[:, None] - mixture.means[:, 0, :-1, None]) ** 2
    masses = weights[:, None] / spreads * np.exp(-np.minimum(squares / spreads, 40))
    masses = masses[np.arange(count), masses.sum(2).argmax(1)]
    positions = (masses * means).sum(1) / masses.sum(1)
    radii = np.sqrt(np.abs(means - positions[:, None]) ** 2 + ERROR_RADIUS**2 * variances)
    errors = np.quantile(radii, ERROR_MASS, 1, weights=weights, method="inverted_cdf")
    return HostEstimate(positions, errors, np.full(count, -1), np.ones(count, np.float32))


def match_hosts(
    mixture: HostMixture, origins: np.ndarray, candidates: KDTree, known_indices: np.ndarray
) -> tuple[HostMixture, HostEstimate]:
    """Return the anchors' weights given the ``candidates``, and the likely hosts.

    ``origins`` (galaxy, 2) is the origin of each galaxy's positions in the plane of ``candidates``. A
    candidate's odds are the host's density at it, divided by the local density of unrelated candidates.
    ``known_indices`` is the candidate that each galaxy's last anchor lies on, or -1.
    """
    count = len(origins)
    distances = np.abs(mixture.means) + 3 * mixture.widths.max(-1)
    radii = np.minimum((distances * (mixture.weights > 1e-3)).max((1, 2)) + SEARCH_MARGIN, CONTEXT_RADIUS)
    neighbours = candidates.query_ball_point(origins, radii, return_sorted=True)
    counts = np.array(list(map(len, neighbours)))
    galaxies, indices = np.repeat(np.arange(count), counts), np.concatenate([[], *neighbours]).astype(int)
    positions = ((candidates.data[indices] - origins[galaxies]) @ [1, 1j]).astype(np.complex64)
    odds = CATALOGUED_FRACTION / (1 - CATALOGUED_FRACTION) / _estimate_densities(origins, candidates)

    weights, candidate_odds = mixture.weights.copy(), np.zeros((len(indices), mixture.weights.shape[1]))
    for start in range(0, len(indices), PAIRS_PER_BLOCK):
        rows = galaxies[block := slice(start, start + PAIRS_PER_BLOCK)]
        offsets = (positions[block, None, None] - mixture.means[rows]) * mixture.directions[rows].conj()
        widths = np.moveaxis(mixture.widths[rows], -1, 0)
        log_densities = compute_host_log_densities(np.stack([offsets.real, offsets.imag]), widths)
        terms = (odds[rows, None, None] * mixture.weights[rows] * np.exp(log_densities)).astype(np.float32)
        candidate_odds[block], is_known = terms.sum(2), indices[block] == known_indices[rows]
        np.add.at(weights, rows[~is_known], terms[~is_known])
        weights[rows[is_known], :, -1] += candidate_odds[block][is_known]
    totals = weights.sum(2)
    probabilities, missing = (candidate_odds / totals[galaxies]).mean(1), (1 / totals).mean(1)

    estimate = locate_hosts(mixture)._replace(probabilities=missing)
    order = np.lexsort([probabilities, galaxies])
    best = order[counts.cumsum()[counts > 0] - 1]
    best = best[probabilities[best] > missing[galaxies[best]]]
    rows = galaxies[best]
    errors = estimate.errors[rows] + np.abs(estimate.positions[rows] - positions[best])
    estimate.errors[rows] = np.where(probabilities[best] > ERROR_MASS, MIN_HOST_WIDTH, errors)
    estimate.positions[rows], estimate.indices[rows] = positions[best], indices[best]
    estimate.probabilities[rows] = probabilities[best]
    return replace(mixture, weights=weights / totals[..., None]), estimate


def _estimate_densities(origins: np.ndarray, candidates: KDTree) -> np.ndarray:
    """Return the number of candidates in each square beam, from the nearest ones within the context."""
    distances = candidates.query(origins, DENSITY_NEIGHBOURS, distance_upper_bound=CONTEXT_RADIUS / 2)[0]
    counts = np.isfinite(distances).sum(1)
    radii = np.clip(distances[:, -1], 1, CONTEXT_RADIUS / 2)
    return np.maximum(counts - 1, 1) / (np.pi * radii**2)
