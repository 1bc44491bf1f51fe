"""Measurements of a stamp's shape and texture that are invariant under rotation."""

import numpy as np
from scipy import ndimage

from bnnrg.images.preprocessing import BEAM_ARCSEC, FWHM_PER_SIGMA, PIXEL_ARCSEC

FEATURES = (
    "area",
    "sharpness",
    "departure from a point source",
    "flux away from the peak",
    "flux near the centre",
    "emission in the outskirts",
    "count of noise specks",
)
POINT_SIGMA = 1.06 * BEAM_ARCSEC / PIXEL_ARCSEC / FWHM_PER_SIGMA
"""In pixels. A little over the beam's, as real point sources are."""
PEAK_RADIUS = 5
CENTRE_RADIUS, OUTER_RADIUS = 20 / 150, 45 / 150
"""Radii, as fractions of the stamp's side."""
MAX_NOISE_ISLAND_PIXELS = 11
EPSILON = 1e-4


def measure_morphology(stamps: np.ndarray) -> np.ndarray:
    """Return the logarithms of ``FEATURES`` (source, feature)."""
    return np.array([_measure_stamp(stamp) for stamp in stamps], np.float32).reshape(
        len(stamps), len(FEATURES)
    )


def _measure_stamp(stamp: np.ndarray) -> np.ndarray:
    width = stamp.shape[1] + 2
    padded = np.zeros((len(stamp) + 2, width), np.uint8)
    padded[1:-1, 1:-1] = stamp
    pixels = padded.ravel()
    nonzero = np.flatnonzero(pixels > 0)
    if not len(nonzero):
        return np.zeros(len(FEATURES))
    floor, peak = int(pixels[nonzero].min()), int(pixels[nonzero].max())

    # Above the faintest level, the step that clipping leaves neighbours a faint galaxy is gone.
    def compute_heights(indices: np.ndarray) -> np.ndarray:
        return np.maximum(pixels[indices].astype(np.float32) - floor, 0) / max(peak - floor, 1)

    values, neighbours = compute_heights(nonzero), nonzero + np.array([[1], [-1], [width], [-width]])
    has_neighbour = pixels[neighbours] > 0
    # A step between two non-zero pixels is counted from both sides.
    steps = np.sum((compute_heights(neighbours) - values) ** 2 / (1 + has_neighbour))
    flux, power = values.sum() + EPSILON, np.sum(values**2) + EPSILON

    y, x = np.divmod(nonzero, width)
    from_centre = np.hypot(y - (len(stamp) + 1) / 2, x - (width - 1) / 2) / len(stamp)
    brightest = values.argmax()
    from_peak = np.hypot(y - y[brightest], x - x[brightest])
    core = values**2 * (from_peak < 3) + EPSILON * (from_peak == 0)
    offsets = (y - core @ y / core.sum()) ** 2 + (x - core @ x / core.sum()) ** 2
    point = np.maximum(np.exp(-offsets / (2 * POINT_SIGMA**2)) - floor / peak, 0)
    # Each added constant is about the smallest value that is measurable in noise.
    return np.log(
        [
            power,
            steps / power + EPSILON,
            1.01 - (values @ point) ** 2 / (power * (point @ point) + EPSILON),
            values[from_peak > PEAK_RADIUS].sum() / flux + 0.03,
            values[from_centre < CENTRE_RADIUS].sum() / flux + 0.02,
            np.sum(from_centre > OUTER_RADIUS) + 1,
            np.sum(has_neighbour.sum(0) <= 1) + 1,
        ]
    )


def brighten_stamp(stamp: np.ndarray, factor: float) -> np.ndarray:
    """Return an approximation of ``stamp`` at ``factor`` times its signal-to-noise ratio."""
    if not stamp.any():
        return stamp
    values, floor = stamp.astype(np.float32), float(stamp[stamp > 0].min())
    islands, _ = ndimage.label(stamp)
    galaxy = (np.bincount(islands.ravel()) > MAX_NOISE_ISLAND_PIXELS)[islands] & (stamp > 0)
    wings = np.minimum(ndimage.gaussian_filter(np.minimum(values * galaxy, 2 * floor), 1), floor)
    values = np.where(galaxy, values, np.maximum(wings, values / factor))
    return (255 * values * (values >= np.float32(floor / factor)) / values.max()).astype(np.uint8)
