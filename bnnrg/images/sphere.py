"""Spherical geometry without astropy, which ``bnnrg.fit`` must not import."""

from typing import NamedTuple

import numpy as np


def compute_unit_vectors(ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
    """Return the Cartesian unit vectors, along a new last axis, of ``ra`` and ``dec`` in degrees."""
    ra, dec = np.radians(ra), np.radians(dec)
    return np.stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)], -1)


class Cap(NamedTuple):
    """The unit vectors within the chord length ``radius`` of ``centre``."""

    centre: np.ndarray
    radius: float

    @staticmethod
    def from_positions(ra: np.ndarray, dec: np.ndarray) -> Cap:
        """Return a cap around a grid of positions. It is the whole sphere if any of them is NaN."""
        if not np.isfinite(vectors := compute_unit_vectors(ra, dec)).all():
            return Cap(np.zeros(3), 2.0)
        centre = vectors[len(vectors) // 2]
        return Cap(centre, 1.05 * float(np.linalg.norm(vectors - centre, axis=1).max()))
