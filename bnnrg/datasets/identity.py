"""Recognising a galaxy again, however it was rotated, mirrored, shifted or cut.

Two stamps show the same galaxy if their sky positions agree, or if their signatures do. A signature holds
the amplitudes of a stamp's angular harmonics in rings about its centroid, and their alignment between rings.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from bnnrg.datasets.dataset import Dataset
from bnnrg.images.sphere import compute_unit_vectors

RING_COUNT, HARMONIC_COUNT = 14, 7
SIGNATURE_SIZE = RING_COUNT * HARMONIC_COUNT + (RING_COUNT - 2) * (HARMONIC_COUNT - 1)
SIMILAR_DISTANCE, IDENTICAL_DISTANCE = 0.16, 0.005
"""Signatures match within the first. If the sky positions differ, they only match within the second."""
COPY_RADIUS_ARCSEC = 15.0
DIFFERENT_POSITION_ARCSEC = 270.0
MAX_NEIGHBOURS = 16


@dataclass(frozen=True)
class GalaxyIdentities:
    """What identifies each of some galaxies."""

    signatures: np.ndarray
    """(galaxy, SIGNATURE_SIZE)"""
    positions: np.ndarray
    """(galaxy, 2): right ascension and declination in degrees, or NaN."""

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> GalaxyIdentities:
        """Return the identities of the images of ``dataset``."""
        signatures = np.array([_compute_signature(image) for image in dataset.images], np.float32)
        positions = np.full((len(dataset), 2), np.nan) if dataset.positions is None else dataset.positions
        return cls(signatures.reshape(-1, SIGNATURE_SIZE), positions)

    def __add__(self, other: GalaxyIdentities) -> GalaxyIdentities:
        return GalaxyIdentities(
            np.vstack([self.signatures, other.signatures]), np.vstack([self.positions, other.positions])
        )

    def __getitem__(self, rows: Any) -> GalaxyIdentities:
        return GalaxyIdentities(self.signatures[rows], self.positions[rows])

    def __len__(self) -> int:
        return len(self.positions)

    def match_signatures(self, other: GalaxyIdentities) -> np.ndarray:
        """Return the pairs (2, pair) of a row here and a row of ``other`` whose images agree."""
        pairs, distances = _find_neighbours(self.signatures, other.signatures, SIMILAR_DISTANCE)
        offsets = self[pairs[0]]._compute_directions() - other[pairs[1]]._compute_directions()
        is_elsewhere = np.linalg.norm(offsets, axis=1) > np.radians(DIFFERENT_POSITION_ARCSEC / 3600)
        return pairs[:, (distances < IDENTICAL_DISTANCE) | ~is_elsewhere]

    def match_positions(self, other: GalaxyIdentities, radius_arcsec: float) -> np.ndarray:
        """Return the pairs (2, pair) of a row here and a row of ``other`` within ``radius_arcsec``."""
        return _find_neighbours(
            self._compute_directions(), other._compute_directions(), np.radians(radius_arcsec / 3600)
        )[0]

    def match_galaxies(
        self, other: GalaxyIdentities, radius_arcsec: float = COPY_RADIUS_ARCSEC
    ) -> np.ndarray:
        """Return the pairs (2, pair) of a row here and a row of ``other`` that show the same galaxy."""
        return np.hstack([self.match_signatures(other), self.match_positions(other, radius_arcsec)])

    def find_first_copies(self) -> np.ndarray:
        """Return a mask that selects the first row of each galaxy."""
        groups = label_components(self.match_galaxies(self), len(self))
        return np.isin(np.arange(len(self)), np.unique(groups, return_index=True)[1])

    def _compute_directions(self) -> np.ndarray:
        return compute_unit_vectors(*self.positions.T)


def label_components(pairs: np.ndarray, node_count: int) -> np.ndarray:
    """Return the index of each node's connected component, in the graph whose edges are ``pairs``."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (node_count,) * 2)
    return connected_components(graph)[1].astype(int)


def _find_neighbours(points: np.ndarray, others: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs of each finite point and its nearest ``others`` within ``radius``, and their distances."""
    rows, other_rows = (np.flatnonzero(np.isfinite(array).all(1)) for array in (points, others))
    # Equal points are searched as one, so that many copies can't hide another neighbour.
    distinct, indices = np.unique(others[other_rows], axis=0, return_index=True)
    distances, neighbours = KDTree(distinct).query(points[rows], MAX_NEIGHBOURS, distance_upper_bound=radius)
    is_found = np.isfinite(distances)
    return np.stack([rows[np.nonzero(is_found)[0]], other_rows[indices[neighbours[is_found]]]]), distances[
        is_found
    ]


def _compute_signature(image: np.ndarray) -> np.ndarray:
    background = np.median(image) if 2 * np.count_nonzero(image) >= image.size else 0.0
    y, x = np.nonzero(image > background)
    offsets = (x - (image.shape[1] - 1) / 2 + 1j * (y - (image.shape[0] - 1) / 2)) / (min(image.shape) / 2)
    # A rotation crops the corners, so the weights taper to 0 at the inscribed circle.
    weights = (image[y, x] - background) * np.clip(10 * (1 - np.abs(offsets)), 0, 1)
    if not weights.any():
        return np.full(SIGNATURE_SIZE, np.nan)
    offsets -= offsets @ weights**2 / (weights @ weights)
    radii = np.abs(offsets)
    rings = np.maximum(1 - np.abs(RING_COUNT * radii**0.7 - np.arange(1, RING_COUNT + 1)[:, None]), 0)
    harmonics = np.vander(offsets / np.maximum(radii, 1e-9), HARMONIC_COUNT, increasing=True)
    coefficients = (rings * weights) @ harmonics / weights.sum()
    # Faint rings are amplified, because their noise peaks distinguish galaxies of the same shape.
    coefficients /= (np.abs(coefficients[:, :1]) + 1e-3) ** 0.9
    amplitudes, inner, outer = np.abs(coefficients), coefficients[:-2, 1:], coefficients[2:, 1:]
    alignments = (outer * inner.conj()).real / np.sqrt(np.abs(outer) ** 2 + np.abs(inner) ** 2 + 1e-6)
    # Distances are relative to the structure outside the core, so compact sources must agree more closely.
    return np.r_[amplitudes.ravel(), alignments.ravel()] / (np.linalg.norm(outer) + 1e-3)
