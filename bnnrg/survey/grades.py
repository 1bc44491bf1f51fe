"""One grade for each galaxy, and the reason for it."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from bnnrg.detection.measurement import Measurements
from bnnrg.detection.sky_image import Detection
from bnnrg.galaxies.results import Association

RELIABLE, SMALL, SIDELOBE = "reliable", "too small or faint", "likely sidelobe"
BLENDED, UNUSUAL = "blended", "unlike the training data"
GRADES = RELIABLE, SMALL, SIDELOBE, BLENDED, UNUSUAL

MIN_SIZE_BEAMS, MIN_PEAK_SNR, MIN_FLUX_SNR = 2.0, 8.0, 15.0
"""An FR class needs this size, and this signal-to-noise ratio in either the peak or the flux."""
MAX_DOUBTFUL_FRACTION = 0.25
"""The expected flux that is wrongly included or left out, as a fraction of the flux that may belong."""
MIN_SHIFT_PVALUE = 0.01
EDGE_BEAMS = 1.5
SIDELOBE_RADIUS, SIDELOBE_CONTRAST = 40.0, 30.0
"""A sidelobe lies within this many beams of a peak that is this many times as bright."""
HOLE_RADIUS, HOLE_DEPTH_FRACTION = 10.0, 0.7
"""It also lies within this many beams of a negative pixel with this fraction of its own amplitude."""
INNER_RADIUS, INNER_CONTRAST = 12.0, 200.0
"""Or it lies within this many beams of a peak that is this many times as bright."""


class Reason(IntEnum):
    """The conditions that determine a grade, in order of priority."""

    SIDELOBE = 0
    TOUCHING = 1
    SMALL = 2
    FAINT = 3
    AMBIGUOUS = 4
    EDGE = 5
    SHIFT = 6
    NONE = 7


DESCRIPTIONS = {
    Reason.SIDELOBE: (SIDELOBE, "among the artefacts of a much brighter source"),
    Reason.TOUCHING: (BLENDED, "its emission touches that of another galaxy"),
    Reason.SMALL: (SMALL, f"under {MIN_SIZE_BEAMS:g} beams across, too small for an FR class"),
    Reason.FAINT: (SMALL, f"peak under {MIN_PEAK_SNR:g} sigma, too faint for an FR class"),
    Reason.AMBIGUOUS: (BLENDED, "it is uncertain which islands belong to it"),
    Reason.EDGE: (UNUSUAL, "cut by the edge of the image or by blank pixels"),
    Reason.SHIFT: (UNUSUAL, f"its shape has a shift p-value under {MIN_SHIFT_PVALUE:g}"),
    Reason.NONE: (RELIABLE, "resolved, bright enough and like the training data"),
}
"""The grade and the text of each reason."""


class Evidence(NamedTuple):
    """What a grade depends on, for each galaxy, besides its shift p-value."""

    is_sidelobe: np.ndarray
    is_touching: np.ndarray
    is_small: np.ndarray
    is_faint: np.ndarray
    is_ambiguous: np.ndarray
    is_at_edge: np.ndarray

    def select_reasons(self, shift_pvalues: np.ndarray) -> np.ndarray:
        """Return the first :class:`Reason` that applies to each galaxy."""
        conditions = [
            self.is_sidelobe,
            self.is_touching,
            self.is_small,
            self.is_faint,
            self.is_ambiguous,
            self.is_at_edge,
            shift_pvalues < MIN_SHIFT_PVALUE,
        ]
        return np.select(conditions, range(Reason.NONE), Reason.NONE)


def describe_reasons(reasons: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the grade and the text of each of the integer ``reasons``."""
    grades, texts = zip(*(DESCRIPTIONS[reason] for reason in Reason), strict=True)
    return np.array(grades)[reasons], np.array(texts)[reasons]


def find_sidelobes(detection: Detection, galaxies: Measurements) -> np.ndarray:
    """Return a mask of the ``galaxies`` that are likely sidelobes of another."""
    transform, peaks = detection.islands.beam_transform, galaxies.peak_snr * galaxies.noise
    points, is_sidelobe = galaxies.peak_pixels @ transform, np.zeros(len(peaks), bool)
    tree, bright = KDTree(points), np.flatnonzero(galaxies.peak_snr > SIDELOBE_CONTRAST)
    pairs = tree.sparse_distance_matrix(KDTree(points[bright]), SIDELOBE_RADIUS, output_type="ndarray")
    contrasts = peaks[bright[pairs["j"]]] / peaks[pairs["i"]]
    is_sidelobe[pairs["i"][(contrasts > INNER_CONTRAST) & (pairs["v"] < INNER_RADIUS)]] = True
    suspects = np.unique(pairs["i"][contrasts > SIDELOBE_CONTRAST])
    hole_tree = KDTree(detection.hole_pixels @ transform)
    pairs = KDTree(points[suspects]).sparse_distance_matrix(hole_tree, HOLE_RADIUS, output_type="ndarray")
    suspects = suspects[pairs["i"]]
    is_deep = detection.hole_depths[pairs["j"]] > HOLE_DEPTH_FRACTION * galaxies.peak_snr[suspects]
    is_sidelobe[suspects[is_deep]] = True
    return is_sidelobe


def find_touching_galaxies(association: Association) -> np.ndarray:
    """Return a mask of the galaxies that were deblended from an island with a part in another galaxy."""
    parents, galaxies = np.unique([association.parent_indices, association.galaxy_indices], axis=1)
    return np.bincount(galaxies, np.bincount(parents)[parents] > 1, association.galaxy_count) > 0


def find_ambiguous_galaxies(association: Association) -> np.ndarray:
    """Return a mask of the galaxies of which much of the flux is in doubt.

    The probability of the exact grouping would not do, because it is low for any galaxy of many islands.
    """
    islands, (galaxies, members) = association.islands, association.pairs.T
    fluxes = np.add.reduceat(islands.snr, islands.offsets[:-1], dtype=float)[members]
    is_member, probabilities = association.galaxy_indices[members] == galaxies, association.pair_probabilities
    doubtful, total = (
        np.bincount(galaxies, fluxes * np.where(is_member, weights, probabilities), association.galaxy_count)
        for weights in (1 - probabilities, 1)
    )
    return doubtful > MAX_DOUBTFUL_FRACTION * total
