"""The flux, size and orientation of groups of islands, in beams and in the image's own unit."""

from dataclasses import dataclass

import numpy as np

from bnnrg.detection.islands import BEAM_AREA, ISLAND_THRESHOLD, Islands, find_first_maxima
from bnnrg.detection.noise_map import NoiseMap

DIRECTION_COUNT = 12
"""The size is the largest of this many projections, which is within 1% of the largest distance."""
MIN_LOG_CONTRAST = 0.4
"""The least logarithm of an island's peak over the threshold, for a part that was deblended from another."""


@dataclass(frozen=True, eq=False)
class Measurements:
    """One element for each group of islands."""

    peak_pixels: np.ndarray
    """(group, 2): the first pixel, in raster order, that has the highest signal-to-noise ratio."""
    peak_snr: np.ndarray
    noise: np.ndarray
    """At the peak pixel."""
    fluxes: np.ndarray
    """In the image's unit times beams, with the estimated emission below the threshold."""
    flux_errors: np.ndarray
    extents: np.ndarray
    """The largest distance between two pixels, in beams."""
    size_vectors: np.ndarray
    """(group, 2): the largest size without the beam's contribution, as an offset in pixels."""
    major_axes: np.ndarray
    """(group, 2): the direction, in pixels, of the major axis of the second moments."""
    boxes: np.ndarray
    """(group, 2, 2): the first row and column, and the last row and column."""
    island_counts: np.ndarray
    is_unresolved: np.ndarray
    """Whether the group is one island with the shape of the beam, within the noise."""


def find_peak_indices(islands: Islands) -> np.ndarray:
    """Return the index of each island's brightest pixel, and of several the first."""
    return find_first_maxima(islands.snr, islands.offsets)


def measure_groups(islands: Islands, group_indices: np.ndarray, noise_map: NoiseMap) -> Measurements:
    """Measure the groups 0, 1, 2 and so on, where island ``i`` belongs to the group ``group_indices[i]``."""
    peaks = find_peak_indices(islands)
    # With the brightest island first in each group, no sum depends on the order in which they were found.
    order = np.lexsort((*islands.pixels[peaks].T[::-1], -islands.snr[peaks], group_indices))
    islands, group_indices = islands.select_islands(order), group_indices[order]
    peaks, island_starts = find_peak_indices(islands), islands.offsets[:-1]
    first_islands = np.flatnonzero(np.diff(group_indices, prepend=-1))
    starts, pixel_groups = island_starts[first_islands], group_indices[islands.island_indices]
    peak_pixels, peak_snr = islands.pixels[peaks[first_islands]], islands.snr[peaks[first_islands]]

    noise = noise_map.compute_noise(islands.pixels).astype(float)
    values, pixel_beams = islands.snr * noise, islands.pixel_area / BEAM_AREA
    # A Gaussian has the flux threshold * area / log(peak / threshold) outside its contour at the threshold.
    log_contrasts = np.maximum(np.log(islands.snr[peaks] / ISLAND_THRESHOLD, dtype=float), MIN_LOG_CONTRAST)
    missing_fluxes = ISLAND_THRESHOLD * np.add.reduceat(noise, island_starts) / log_contrasts
    detected_fluxes = np.add.reduceat(values, starts) * pixel_beams
    fluxes = detected_fluxes + np.add.reduceat(missing_fluxes, first_islands) * pixel_beams
    flux_errors = np.sqrt(np.add.reduceat(noise**2, starts) * pixel_beams) * fluxes / detected_fluxes

    offsets = (islands.pixels - peak_pixels[pixel_groups]) @ islands.beam_transform
    angles = np.pi * np.arange(DIRECTION_COUNT) / DIRECTION_COUNT
    directions = np.stack([np.cos(angles), np.sin(angles)], 1)
    # A point source's contour at the threshold has this radius.
    point_radii = np.sqrt(log_contrasts / np.log(2)) / 2
    extents, sizes = np.empty((2, DIRECTION_COUNT, len(starts)))
    for index, (cos, sin) in enumerate(directions):
        projections = cos * offsets[:, 0] + sin * offsets[:, 1]
        upper, lower = (ufunc.reduceat(projections, island_starts) for ufunc in (np.maximum, np.minimum))
        for result, radii in (extents, 0), (sizes, point_radii):
            result[index] = np.maximum.reduceat(upper - radii, first_islands)
            result[index] -= np.minimum.reduceat(lower + radii, first_islands)
    # For a source of a beam or two, the deconvolved FWHM of a Gaussian with the same contour is larger.
    gaussian_sizes = np.sqrt(np.maximum((extents / (2 * point_radii[first_islands])) ** 2 - 1, 0))
    sizes = np.maximum(sizes, np.minimum(gaussian_sizes, extents))

    y, x = offsets.T
    total, sum_y, sum_x, sum_yy, sum_xx, sum_xy = (
        np.add.reduceat(values * term, starts) for term in (1, y, x, y * y, x * x, x * y)
    )
    difference = sum_yy - sum_xx - (sum_y**2 - sum_x**2) / total
    major_angles = np.arctan2(2 * (sum_xy - sum_x * sum_y / total), difference) / 2
    inverse, island_counts = np.linalg.inv(islands.beam_transform), np.bincount(group_indices)
    flux_ratios = fluxes / values[peaks[first_islands]]
    return Measurements(
        peak_pixels=peak_pixels,
        peak_snr=peak_snr,
        noise=noise[peaks[first_islands]],
        fluxes=fluxes,
        flux_errors=flux_errors,
        extents=extents.max(0),
        size_vectors=sizes.max(0)[:, None] * directions[sizes.argmax(0)] @ inverse,
        major_axes=np.stack([np.cos(major_angles), np.sin(major_angles)], 1) @ inverse,
        boxes=np.stack([ufunc.reduceat(islands.pixels, starts) for ufunc in (np.minimum, np.maximum)], 1),
        island_counts=island_counts,
        is_unresolved=(island_counts == 1) & (flux_ratios < 1.25 + 4 / peak_snr),
    )
