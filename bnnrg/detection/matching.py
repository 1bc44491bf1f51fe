"""The galaxy at a position, which may lie on its emission or in the gap between its lobes."""

from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from bnnrg.detection.islands import Islands
from bnnrg.detection.measurement import Measurements, find_peak_indices

NO_GALAXY = -1
CONTACT_RADIUS = 1.0
"""In beams. A position this close to an island belongs to its galaxy."""
MIN_TOLERANCE, TOLERANCE_FRACTION, MAX_TOLERANCE = 1.5, 0.3, 12.0
"""Otherwise, it may lie this far from a galaxy: beams, plus a fraction of its extent, up to a limit."""
SEARCH_RADIUS = 75.0
"""In beams: the greatest distance from a position to an island that is considered."""
FALLBACK_RADIUS, MAX_FLUX_RATIO, MAX_ASYMMETRY = 25.0, 10.0, 0.2
GRID_SIZE = 1024


class Matches(NamedTuple):
    """One element for each position."""

    galaxy_indices: np.ndarray
    """``NO_GALAXY`` if there is none."""
    is_off_centre: np.ndarray
    """Whether the galaxy is only nearby, and does not contain the position."""


def match_positions(
    positions: np.ndarray,
    islands: Islands,
    galaxy_indices: np.ndarray,
    galaxies: Measurements,
    candidate_pairs: np.ndarray,
    accepts_nearby: bool,
) -> Matches:
    """Return the galaxy at each of the pixel coordinates ``positions``.

    ``galaxy_indices`` has the galaxy of each island. ``candidate_pairs`` are galaxies that may be one double,
    so a position midway between them belongs to the brighter. With
    ``accepts_nearby``, a position without a galaxy gets one within ``FALLBACK_RADIUS`` beams.
    """
    matches = Matches(np.full(len(positions), NO_GALAXY), np.zeros(len(positions), bool))
    if not len(islands):
        return matches
    transform, pixel_galaxies = islands.beam_transform, galaxy_indices[islands.island_indices]
    points, pixel_points = positions @ transform, islands.pixels @ transform
    selected, tree = _index_nearby_points(pixel_points, points, CONTACT_RADIUS)
    distances, nearest = tree.query(points, distance_upper_bound=CONTACT_RADIUS)
    is_contact = np.isfinite(distances)
    matches.galaxy_indices[is_contact] = pixel_galaxies[selected[nearest[is_contact]]]
    radius = FALLBACK_RADIUS if accepts_nearby else MAX_TOLERANCE
    selected, tree = _index_nearby_points(pixel_points, points[~is_contact], radius)

    peaks, centres = pixel_points[find_peak_indices(islands)], galaxies.peak_pixels @ transform
    peak_tree, pair_tree = KDTree(peaks), KDTree(centres[candidate_pairs].mean(1))
    centre_tree = KDTree(centres)
    tolerances = np.minimum(MIN_TOLERANCE + TOLERANCE_FRACTION * galaxies.extents, MAX_TOLERANCE)
    for index in np.flatnonzero(~is_contact):
        point = points[index]
        nearby = selected[tree.query_ball_point(point, radius, return_sorted=True)]
        owners, distances = pixel_galaxies[nearby], np.linalg.norm(pixel_points[nearby] - point, axis=1)
        neighbours = np.array(peak_tree.query_ball_point(point, SEARCH_RADIUS), int)
        first, second = neighbours[
            np.argwhere(np.triu(np.equal.outer(*[galaxy_indices[neighbours]] * 2), 1)).T
        ]
        candidates = np.r_[owners, galaxy_indices[first]]
        scores = np.r_[distances, _measure_segment_distances(point, peaks[first], peaks[second])]
        scores /= tolerances[candidates]
        if scores.min(initial=np.inf) > 1:
            pairs = candidate_pairs[pair_tree.query_ball_point(point, MAX_TOLERANCE)]
            lengths = np.linalg.norm(np.diff(centres[pairs], axis=1)[:, 0], axis=1)
            scores = np.linalg.norm(centres[pairs].mean(1) - point, axis=1) / (TOLERANCE_FRACTION * lengths)
            first, second = pairs.T
            candidates = np.where(galaxies.fluxes[first] >= galaxies.fluxes[second], first, second)
        if scores.min(initial=np.inf) <= 1:
            matches.galaxy_indices[index] = candidates[scores.argmin()]
        elif (galaxy_index := _find_opposite_pair(point, centres, centre_tree, galaxies.fluxes)) != NO_GALAXY:
            matches.galaxy_indices[index], matches.is_off_centre[index] = galaxy_index, True
        elif accepts_nearby and len(nearby):
            matches.galaxy_indices[index] = owners[np.argmax(np.log(galaxies.fluxes[owners]) - distances / 3)]
            matches.is_off_centre[index] = True
    return matches


def _index_nearby_points(points: np.ndarray, centres: np.ndarray, radius: float) -> tuple[np.ndarray, KDTree]:
    """Return the indices and tree of a subset of ``points``, with all within ``radius`` of a centre.

    A tree of all the pixels of a tile takes ten times as long to build.
    """

    def compute_cell_keys(positions: np.ndarray) -> np.ndarray:
        rows, columns = np.floor(positions / (2 * radius)).astype(int).T
        return (rows % GRID_SIZE) * GRID_SIZE + columns % GRID_SIZE

    is_near = np.zeros(GRID_SIZE**2, bool)
    for corner in product((-radius, radius), repeat=2):
        is_near[compute_cell_keys(centres + corner)] = True
    indices = np.flatnonzero(is_near[compute_cell_keys(points)])
    return indices, KDTree(points[indices], balanced_tree=False, compact_nodes=False)


def _find_opposite_pair(point: np.ndarray, centres: np.ndarray, tree: KDTree, fluxes: np.ndarray) -> int:
    """Return the brighter of the two nearest galaxies, if they are alike and opposite about ``point``."""
    distances, pair = tree.query(point, 2, distance_upper_bound=FALLBACK_RADIUS)
    if np.isinf(distances).any() or fluxes[pair].max() > MAX_FLUX_RATIO * fluxes[pair].min():
        return NO_GALAXY
    is_opposite = np.linalg.norm(centres[pair].mean(0) - point) < MAX_ASYMMETRY * distances.sum()
    return int(pair[fluxes[pair].argmax()]) if is_opposite else NO_GALAXY


def _measure_segment_distances(point: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    steps = ends - starts
    fractions = np.clip(np.vecdot(point - starts, steps) / np.vecdot(steps, steps), 0, 1)
    return np.linalg.norm(starts + fractions[:, None] * steps - point, axis=1)
