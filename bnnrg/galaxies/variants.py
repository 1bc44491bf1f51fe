"""Variants of a galaxy: with noise added, and with the components of one plausible association."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bnnrg.galaxies.clouds import NOMINAL_MEMBERSHIP, Frames, iterate_clouds
from bnnrg.galaxies.results import Association
from bnnrg.galaxies.views import Views, build_views

MEMBERSHIP_THRESHOLDS = np.array([NOMINAL_MEMBERSHIP, 0.94, 0.06, 0.69, 0.31, 0.81, 0.19, 0.56], np.float32)
"""Each variant's components have at least this probability. Variant 0 is the galaxy as seen."""
NOISE_STRIDE = 17.7 + 5.3j


class Variants(NamedTuple):
    """A row for each of some variants."""

    origins: np.ndarray
    """(row, 2): the galaxy's peak pixel."""
    point_counts: np.ndarray
    views: Views
    frames: Frames

    def select_rows(self, rows: np.ndarray | slice) -> Variants:
        """Return the variants ``rows``."""
        views = Views(*(array[rows] for array in self.views))
        return Variants(self.origins[rows], self.point_counts[rows], views, self.frames.select_rows(rows))


def concatenate_variants(parts: Sequence[Variants]) -> Variants:
    """Return the rows of all ``parts``."""
    if len(parts) == 1:
        return parts[0]
    columns = ((part.origins, part.point_counts, *part.views, *vars(part.frames).values()) for part in parts)
    origins, point_counts, *arrays = map(np.concatenate, zip(*columns, strict=True))
    view_count = len(Views._fields)
    return Variants(origins, point_counts, Views(*arrays[:view_count]), Frames(*arrays[view_count:]))


def build_variants(
    association: Association,
    galaxy_indices: np.ndarray,
    hosts: np.ndarray | None = None,
    variant_indices: np.ndarray | None = None,
    nominal: Variants | None = None,
) -> Variants:
    """Return a variant of each of ``galaxy_indices``, which may repeat. Every argument has a row for each.

    ``hosts`` (row, 2) is the row and column of a known host, or NaN. ``variant_indices`` are 0 by default,
    and others need ``nominal``, the galaxies' variant 0.
    """
    count, to_complex = len(galaxy_indices), association.islands.beam_transform @ [[1], [1j]]
    hosts = np.full((count, 2), np.nan) if hosts is None else hosts
    variant_indices = np.zeros(count, int) if variant_indices is None else variant_indices
    thresholds, parts, part_rows = MEMBERSHIP_THRESHOLDS.take(variant_indices, mode="wrap"), [], []
    for rows, origins, clouds in iterate_clouds(association, galaxy_indices, thresholds):
        point_counts = np.count_nonzero(clouds.snr, axis=1)
        if nominal is not None:
            # The noise is fixed in the galaxy's frame, so a rotated image gives the same result. The point
            # count selects a part of it, so that galaxies have independent noise.
            variants = variant_indices[rows, None]
            offsets = ((variants + 1) // 2 + 1j * (nominal.point_counts[rows, None] % 64)) * NOISE_STRIDE
            positions = nominal.frames.select_rows(rows).map_to_frame(clouds.positions)
            amplitudes = ((-1) ** variants * (variants > 0)).astype(np.float32)
            clouds = clouds.add_noise(positions + offsets.astype(np.complex64), amplitudes)
        views, frames = build_views(clouds, (hosts[rows] - origins) @ to_complex)
        parts.append(Variants(origins, point_counts, views, frames))
        part_rows.append(rows)
    return concatenate_variants(parts).select_rows(np.argsort(np.concatenate(part_rows)))
