"""Galaxies as point clouds: their pixels in beams, padded so that many are processed at once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy import ndimage

from bnnrg.detection.islands import ISLAND_THRESHOLD, expand_ranges, find_first_maxima
from bnnrg.galaxies.results import Association

POINTS_PER_BATCH, MIN_POINTS = 16384, 16
MAX_POINT_AREA, MIN_THINNED_POINTS = 0.13, 64
"""Pixels are thinned to at most this many square beams each, a little over those of the training images."""
NOMINAL_MEMBERSHIP = 0.5
DYNAMIC_RANGE = 500
"""Emission this much fainter than the peak is ignored, since sidelobes are as bright."""
MIN_HALF_LENGTH, MIN_ASPECT = 1.75, 0.4
NOISE_SIDE, NOISE_CELLS_PER_BEAM = 512, 8


@dataclass(frozen=True, eq=False)
class Clouds:
    """Arrays of shape (galaxy, point). Point 0 is the galaxy's peak, and padding has an ``snr`` of 0."""

    positions: np.ndarray
    """Complex: the offset in beams from the peak, as ``y + 1j * x``."""
    snr: np.ndarray
    prominences: np.ndarray
    areas: np.ndarray
    """The sky that each point stands for, in square beams. It is 0 for a point that only marks a peak."""

    def add_noise(self, positions: np.ndarray, amplitude: float | np.ndarray) -> Clouds:
        """Return the clouds with beam-correlated noise, read at complex ``positions`` of a fixed field."""
        cells = positions * NOISE_CELLS_PER_BEAM
        rows, columns = (
            np.floor(part).astype(np.int32) & NOISE_SIDE - 1 for part in (cells.real, cells.imag)
        )
        snr = self.snr + amplitude * _build_noise_field().take(rows * NOISE_SIDE + columns) * (self.snr > 0)
        snr[:, 0] = np.maximum(snr[:, 0], ISLAND_THRESHOLD + 0.5)
        return replace(self, snr=snr.astype(np.float32))


@cache
def _build_noise_field() -> np.ndarray:
    # The noise of an interferometer's image has the beam as its autocorrelation.
    sigma = NOISE_CELLS_PER_BEAM / np.sqrt(16 * np.log(2))
    white = np.random.default_rng(0).standard_normal((NOISE_SIDE, NOISE_SIDE), np.float32)
    field = ndimage.gaussian_filter(white, sigma, mode="wrap")
    return (field / field.std()).ravel()


def iterate_clouds(
    association: Association, galaxy_indices: np.ndarray, min_memberships: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, Clouds]]:
    """Yield indices into ``galaxy_indices``, those galaxies' peak pixels, and their clouds.

    Each cloud has the islands whose probability of belonging to its galaxy exceeds its ``min_memberships``.
    The padding depends only on a cloud's own point count, so its result is independent of the others.
    """
    islands, prominences = association.islands, association.components.prominences
    pixel_indices, totals = _list_pixels(association, galaxy_indices, min_memberships)
    starts = totals.cumsum() - totals
    origins = islands.pixels[pixel_indices[starts]]
    offsets = islands.pixels.take(pixel_indices, 0) - np.repeat(origins, totals, 0)
    areas = _thin_pixels(offsets, totals, islands.pixel_area)
    points = np.flatnonzero((areas > 0) | (prominences[pixel_indices] > 0))
    starts = np.searchsorted(points, starts)
    totals = np.diff(starts, append=len(points))
    pixel_indices, areas = pixel_indices[points], areas[points]
    positions = offsets.take(points, 0).astype(float) @ islands.beam_transform
    positions = positions.astype(np.float32).view(np.complex64)[:, 0]

    lengths = np.ceil(2 ** (np.ceil(3 * np.log2(np.maximum(totals, MIN_POINTS))) / 3)).astype(int)
    for length in np.unique(lengths):
        same_length, batch_size = np.flatnonzero(lengths == length), max(POINTS_PER_BATCH // length, 1)
        for rows in np.split(same_length, range(batch_size, len(same_length), batch_size)):
            is_valid = np.arange(length) < totals[rows, None]
            entries = starts[rows, None] + np.arange(length) * is_valid
            indices = pixel_indices[entries]
            snr = (islands.snr[indices] * is_valid).astype(np.float32)
            clouds = Clouds(positions[entries], snr, prominences[indices] * is_valid, areas[entries])
            yield rows, origins[rows], clouds


def _list_pixels(
    association: Association, galaxy_indices: np.ndarray, min_memberships: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels of all clouds with each one's peak first, and their counts."""
    islands, (galaxies, members) = association.islands, association.pairs.T
    first_pairs = np.searchsorted(galaxies, galaxy_indices)
    pair_counts = np.searchsorted(galaxies, galaxy_indices, "right") - first_pairs
    pairs, rows = expand_ranges(first_pairs, pair_counts), np.repeat(np.arange(len(pair_counts)), pair_counts)
    memberships = association.pair_probabilities[pairs].astype(np.float32)
    is_member = memberships > min_memberships[rows]
    members, rows, is_certain = members[pairs[is_member]], rows[is_member], memberships[is_member] == 1

    pixel_indices, counts = islands.find_pixel_indices(members), np.diff(islands.offsets)[members]
    totals = np.bincount(rows, counts, len(galaxy_indices)).astype(int)
    offsets = np.r_[0, totals.cumsum()]
    peaks = find_first_maxima(islands.snr[pixel_indices] * np.repeat(is_certain, counts), offsets)
    pixel_indices[offsets[:-1]], pixel_indices[peaks] = pixel_indices[peaks], pixel_indices[offsets[:-1]]
    return pixel_indices, totals


def _thin_pixels(offsets: np.ndarray, totals: np.ndarray, pixel_area: float) -> np.ndarray:
    """Return the area of the pixels on each cloud's coarsest square or diagonal lattice, and 0 for others.

    The lattice passes through the offset 0, so a rotated or mirrored image has the same points.
    """
    max_pixel_counts = np.minimum(MAX_POINT_AREA / pixel_area, totals / MIN_THINNED_POINTS).clip(1)
    if max_pixel_counts.max() < 2:
        return np.full(len(offsets), pixel_area, np.float32)
    squares, diagonals = np.sqrt([max_pixel_counts, max_pixel_counts / 2]).astype(int)
    is_diagonal = 2 * diagonals**2 > squares**2
    strides = np.where(is_diagonal, diagonals, squares).astype(np.float32)
    strides, periods = np.repeat([strides, strides * (np.float32(1) + is_diagonal)], totals, 1)
    # Floating-point division is vectorised, and exact for a multiple.
    rows, columns = offsets.T.astype(np.float32)
    rows, sums = rows / strides, (rows + columns) / periods
    return ((rows == np.rint(rows)) & (sums == np.rint(sums))) * strides * periods * np.float32(pixel_area)


@dataclass(frozen=True, eq=False)
class Frames:
    """Each galaxy's own coordinates. The real axis is its major axis, with the brighter side positive.

    A rotated or mirrored galaxy has the same coordinates. The arrays have shape (galaxy, 1).
    """

    centres: np.ndarray
    directions: np.ndarray
    handedness: np.ndarray
    half_lengths: np.ndarray
    half_widths: np.ndarray
    lengths: np.ndarray
    """The extent of the pixels along the major axis. The half length and half width add a margin."""

    def select_rows(self, rows: np.ndarray | slice) -> Frames:
        """Return the frames of the galaxies ``rows``."""
        return Frames(*(array[rows] for array in vars(self).values()))

    def map_to_frame(self, positions: np.ndarray) -> np.ndarray:
        """Return ``positions`` (galaxy, point) in these coordinates."""
        return self._mirror_positions((positions - self.centres) * self.directions.conj())

    def map_from_frame(self, positions: np.ndarray) -> np.ndarray:
        """Return the inverse of :meth:`map_to_frame`."""
        return self._mirror_positions(positions) * self.directions + self.centres

    def _mirror_positions(self, positions: np.ndarray) -> np.ndarray:
        mirrored = positions.copy()
        mirrored.imag *= self.handedness
        return mirrored


def compute_signal(snr: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the excess over the threshold, relative to the peak's; and the peak's ``snr``, with a limit."""
    peaks = snr.max(1, keepdims=True)
    thresholds = np.maximum(peaks / DYNAMIC_RANGE, ISLAND_THRESHOLD)
    return np.maximum(snr - thresholds, 0) / (peaks - thresholds), ISLAND_THRESHOLD * peaks / thresholds


def compute_frames(positions: np.ndarray, signal: np.ndarray, areas: np.ndarray) -> Frames:
    """Return the frames of clouds with this ``signal`` from :func:`compute_signal`."""

    def sum_points(values: np.ndarray) -> np.ndarray:
        return values.sum(1, keepdims=True)

    weights = np.sqrt(signal) * areas
    means = sum_points(weights * positions) / sum_points(weights)
    offsets = (positions - means) * (signal > 0)
    directions = np.exp(0.5j * np.angle(sum_points(weights * offsets * offsets)))
    offsets = offsets * directions.conj()
    (low, high), (left, right) = (
        (part.min(1, keepdims=True), part.max(1, keepdims=True)) for part in (offsets.real, offsets.imag)
    )
    middles = (low + high) / 2 + 0.5j * (left + right)
    signs = np.where(sum_points(signal * areas * (offsets.real - middles.real)) < 0, -1, 1).astype(np.float32)
    bends = np.where(sum_points(weights * offsets.real**2 * offsets.imag) < 0, -1, 1).astype(np.float32)
    half_lengths = np.maximum(0.55 * (high - low) + 0.3, MIN_HALF_LENGTH)
    half_widths = np.maximum(0.55 * (right - left) + 0.3, np.maximum(MIN_ASPECT * half_lengths, 1.25))
    return Frames(
        means + middles * directions, directions * signs, signs * bends, half_lengths, half_widths, high - low
    )
