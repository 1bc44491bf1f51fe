"""Stamps as islands. A stamp is clipped at three times its noise, and its galaxy is the one at its centre."""

from collections.abc import Callable

import numpy as np

from bnnrg.detection.islands import ISLAND_THRESHOLD, PEAK_THRESHOLD, Islands, find_islands
from bnnrg.galaxies.pair_features import find_group_maxima
from bnnrg.galaxies.results import CONTEXT_RADIUS, Association
from bnnrg.images.preprocessing import Resolution

FIELDS_PER_ROW, IMAGES_PER_CHUNK = 32, 32
CENTRE_SCALE = 4.0
"""A galaxy this many beams from the centre must be e times as bright as one at it, to be selected."""


def convert_clipped_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return signal-to-noise ratios of images (..., y, x) whose faintest pixel is at the threshold."""
    values, axes = pixels.astype(np.float32), (-2, -1)
    # Rounding down to 8 bits removes half a level on average.
    values += 0.5 * (values > 0)
    peaks = values.max(axes, keepdims=True).clip(1)
    floors = np.minimum(
        np.where(values > 0, values, peaks).min(axes, keepdims=True), peaks / PEAK_THRESHOLD * 2.9
    )
    return values * (1.001 * ISLAND_THRESHOLD / floors)


def _find_stacked_islands(snr_images: np.ndarray, beam_pixels: float) -> Islands:
    """Return the islands of the images, stacked vertically with a blank row after each."""
    stacked = np.pad(snr_images, ((0, 0), (0, 1), (0, 0))).reshape(-1, snr_images.shape[2])
    return find_islands(stacked, np.eye(2) / beam_pixels)


class Montage:
    """The islands of many small images, in one plane and too far apart to influence each other.

    ``images`` are signal-to-noise ratios, unless ``find_chunk_islands`` converts them.
    """

    def __init__(
        self,
        images: np.ndarray,
        beam_pixels: float,
        find_chunk_islands: Callable[[np.ndarray, float], Islands] = _find_stacked_islands,
    ) -> None:
        count, height, width = self.shape = images.shape
        self.stride, parts = max(height, width) + int(CONTEXT_RADIUS * beam_pixels), []
        for start in range(0, max(count, 1), IMAGES_PER_CHUNK):
            islands = find_chunk_islands(images[start : start + IMAGES_PER_CHUNK], beam_pixels)
            image_indices, rows = np.divmod(islands.pixels[:, 0], height + 1)
            pixels = np.stack([rows, islands.pixels[:, 1]], 1) + self.get_origins(start + image_indices)
            parts.append((pixels, islands.snr, np.diff(islands.offsets)))
        pixels, snr, sizes = map(np.concatenate, zip(*parts, strict=True))
        self.islands = Islands(pixels, snr, np.r_[0, sizes.cumsum()], islands.beam_transform)

    def get_origins(self, image_indices: np.ndarray) -> np.ndarray:
        """Return the row and column, in the plane, of the first pixel of each of these images."""
        return self.stride * np.stack(np.divmod(image_indices, FIELDS_PER_ROW), -1)

    def locate_pixels(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the image that holds each of the plane's ``pixels``, and its row and column there."""
        cells, local_pixels = np.divmod(pixels, self.stride)
        return cells @ [FIELDS_PER_ROW, 1], local_pixels

    def select_central_galaxies(self, association: Association) -> np.ndarray:
        """Return the galaxy that each image is centred on, or -1 for an image with no emission."""
        islands = association.islands
        image_indices = self.locate_pixels(islands.pixels[islands.offsets[:-1]])[0]
        centres = self.get_origins(np.arange(self.shape[0])) + (np.array(self.shape[1:]) - 1) / 2
        return select_nearest_galaxies(association, image_indices, centres)


def select_nearest_galaxies(
    association: Association, owners: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    """Return the galaxy that each of ``positions`` most likely refers to, or -1 if it has no islands.

    ``owners`` (island,) is the position that each island may belong to, or -1.
    """
    islands = association.islands
    rows = np.flatnonzero(owners[islands.island_indices] >= 0)
    pixel_owners, galaxies = (
        array[islands.island_indices[rows]] for array in (owners, association.galaxy_indices)
    )
    keys, groups = np.unique(pixel_owners * association.galaxy_count + galaxies, return_inverse=True)
    offsets = (islands.pixels[rows] - positions[pixel_owners]) @ islands.beam_transform @ [1, 1j]
    nearest, weights = find_group_maxima(-np.abs(offsets), groups, len(keys)), np.sqrt(islands.snr[rows])
    moments = np.hypot(*(np.bincount(groups, weights * part) for part in (offsets.real, offsets.imag)))
    # A double with no core has no emission at its host, but its centroid is near it.
    distances = np.minimum(np.abs(offsets[nearest]), moments / np.bincount(groups, weights))
    scores = np.log(np.bincount(groups, islands.snr[rows])) - (distances / CENTRE_SCALE) ** 1.3
    return np.append(galaxies[nearest], -1)[find_group_maxima(scores, pixel_owners[nearest], len(positions))]


def build_stamp_montage(stamps: np.ndarray, resolution: Resolution) -> Montage:
    """Return the islands of 8-bit ``stamps``. One that has none gets a faint point source at its centre."""
    return Montage(stamps, resolution.beam_arcsec / resolution.pixel_arcsec, _find_stamp_islands)


def _find_stamp_islands(stamps: np.ndarray, beam_pixels: float) -> Islands:
    islands = _find_stacked_islands(snr := convert_clipped_pixels(stamps), beam_pixels)
    is_empty = np.bincount(islands.pixels[:, 0] // (snr.shape[1] + 1), minlength=len(stamps)) == 0
    if not is_empty.any():
        return islands
    offsets = np.indices(snr.shape[1:]) - np.array(snr.shape[1:])[:, None, None] // 2
    snr[is_empty] = 1.5 * PEAK_THRESHOLD * 0.5 ** (4 * (offsets**2).sum(0) / beam_pixels**2)
    return _find_stacked_islands(snr, beam_pixels)
