"""Islands: connected regions of emission, stored as lists of their pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bnnrg.datasets.identity import label_components

ISLAND_THRESHOLD, PEAK_THRESHOLD = 3.0, 4.5
"""In units of the noise: every pixel of an island exceeds the first, and its peak exceeds the second."""
MIN_ISLAND_AREA = 0.4
"""In square beams."""
BEAM_AREA = np.pi / (4 * np.log(2))
"""The integral of a Gaussian beam of unit peak, in square beams."""


@dataclass(frozen=True, eq=False)
class Islands:
    """The pixels of some islands of one image. Each island's pixels are contiguous, in raster order."""

    pixels: np.ndarray
    """(pixel, 2): the integer row and column in the image."""
    snr: np.ndarray
    """(pixel,): the value above the background, divided by the noise."""
    offsets: np.ndarray
    """(island + 1,): island ``i`` has the pixels ``offsets[i]:offsets[i + 1]``."""
    beam_transform: np.ndarray
    """(2, 2): ``offset @ beam_transform`` is an offset in pixels as one in beams, so that the beam is a
    circle of unit full width at half maximum."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def island_indices(self) -> np.ndarray:
        """(pixel,): the island of each pixel."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @property
    def pixel_area(self) -> float:
        """The area of a pixel, in square beams."""
        return float(abs(np.linalg.det(self.beam_transform)))

    def find_pixel_indices(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the indices of the pixels of the islands ``indices``, in that order."""
        indices = np.asarray(indices, int)
        return expand_ranges(self.offsets[indices], self.offsets[indices + 1] - self.offsets[indices])

    def select_islands(self, indices: Sequence[int] | np.ndarray) -> Self:
        """Return the islands ``indices``, in that order."""
        selected, counts = self.find_pixel_indices(indices), np.diff(self.offsets)[np.asarray(indices, int)]
        offsets = np.concatenate([[0], counts.cumsum()])
        return type(self)(self.pixels.take(selected, 0), self.snr[selected], offsets, self.beam_transform)


def find_islands(snr_image: np.ndarray, beam_transform: np.ndarray) -> Islands:
    """Return the 8-connected islands of an image of signal-to-noise ratios, in raster order of first pixel.

    ``beam_transform`` is that of :class:`Islands`. NaN is allowed.
    """
    return remove_faint_islands(connect_pixels(*threshold_pixels(snr_image), beam_transform))


def threshold_pixels(snr_image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns, and the values, of the finite pixels above ``ISLAND_THRESHOLD``."""
    indices = np.flatnonzero(snr_image > ISLAND_THRESHOLD)
    snr = snr_image.ravel()[indices].astype(np.float32)
    return np.stack(np.divmod(indices[np.isfinite(snr)], snr_image.shape[1]), 1), snr[np.isfinite(snr)]


def connect_pixels(pixels: np.ndarray, snr: np.ndarray, beam_transform: np.ndarray) -> Islands:
    """Return the 8-connected components of ``pixels``, which are in raster order, whatever their peaks."""
    if not len(pixels):
        return Islands(pixels, snr, np.zeros(1, int), beam_transform)
    # The graph's nodes are horizontal runs. The unused columns keep runs from wrapping around a row's end.
    width = pixels[:, 1].max() + 3
    keys = pixels[:, 0] * width + pixels[:, 1]
    starts = np.flatnonzero(np.diff(keys, prepend=-2) > 1)
    lengths = np.diff(starts, append=len(keys))
    first_keys, last_keys = keys[starts], keys[starts + lengths - 1]
    lower = np.searchsorted(last_keys, first_keys + width - 1)
    counts = np.searchsorted(first_keys, last_keys + width + 1, "right") - lower
    edges = np.stack([np.repeat(np.arange(len(starts)), counts), expand_ranges(lower, counts)])
    labels = label_components(edges, len(starts))
    run_order = np.argsort(labels, kind="stable")
    order, counts = expand_ranges(starts[run_order], lengths[run_order]), np.bincount(labels, lengths)
    return Islands(pixels.take(order, 0), snr[order], np.r_[0, counts.astype(int).cumsum()], beam_transform)


def remove_faint_islands(islands: Islands) -> Islands:
    """Return the ``islands`` that reach ``PEAK_THRESHOLD`` and ``MIN_ISLAND_AREA``."""
    has_peak = np.maximum.reduceat(islands.snr, islands.offsets[:-1]) > PEAK_THRESHOLD
    has_area = np.diff(islands.offsets) * islands.pixel_area >= MIN_ISLAND_AREA
    return islands.select_islands(np.flatnonzero(has_peak & has_area))


def find_first_maxima(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the index of the first largest of each ``values[offsets[i] : offsets[i + 1]]``."""
    starts = offsets[:-1]
    maxima = np.flatnonzero(values == np.repeat(np.maximum.reduceat(values, starts), np.diff(offsets)))
    return maxima[np.searchsorted(maxima, starts)]


def expand_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of the integer ranges with these ``starts`` and ``counts``."""
    return np.arange(counts.sum()) + np.repeat(starts - counts.cumsum() + counts, counts)
