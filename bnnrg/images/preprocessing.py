"""MiraBest's preprocessing (Porter & Scaife 2023)."""

from dataclasses import dataclass

import numpy as np

from bnnrg.settings import Settings, declare_positive

PIXEL_ARCSEC = 1.8
BEAM_ARCSEC = 5.4
CUTOUT_SIZE = 300
STAMP_SIZE = 150
MAX_STAMP_SIZE = 1024
CLIP_SIGMAS = 3
CLIP_ITERATIONS = 5
FWHM_PER_SIGMA = float(np.sqrt(8 * np.log(2)))


@dataclass(frozen=True, kw_only=True)
class Resolution(Settings):
    """The pixel scale and beam of a set of stamps. The defaults are those of the FIRST survey.

    Parameters
    ----------
    pixel_arcsec
        Side of one pixel, in arcseconds.
    beam_arcsec
        Full width at half maximum of the beam, in arcseconds.
    """

    pixel_arcsec: float = declare_positive(PIXEL_ARCSEC)
    beam_arcsec: float = declare_positive(BEAM_ARCSEC)


FIRST = Resolution()


def preprocess(cutout: np.ndarray) -> np.ndarray:
    """Convert a FIRST cutout to a stamp: zero the pixels below 3 sigma, crop, and scale the peak to 255.

    Parameters
    ----------
    cutout
        Flux densities in any unit, of shape (300, 300), on pixels of 1.8 arcseconds. NaN is allowed.

    Returns
    -------
    numpy.ndarray
        The central 150x150 pixels, as uint8.
    """
    cutout = np.asarray(cutout, np.float32)
    top, left = ((size - STAMP_SIZE) // 2 for size in cutout.shape)
    return normalise_pixels(cutout[top : top + STAMP_SIZE, left : left + STAMP_SIZE], estimate_noise(cutout))


def estimate_noise(cutout: np.ndarray) -> float:
    """Return the standard deviation of the finite pixels, after sigma clipping around their median."""
    return estimate_sky(cutout)[1]


def estimate_sky(cutout: np.ndarray) -> tuple[float, float]:
    """Return the median and the standard deviation of the finite pixels, after sigma clipping."""
    # After one sort, each clipping iteration is a slice. NaN sorts last.
    values, infinity = np.sort(cutout, axis=None), np.float32(np.inf)
    values = values[values.searchsorted(-infinity, "right") : values.searchsorted(infinity)]
    if not len(values):
        return float("nan"), float("nan")
    for _ in range(CLIP_ITERATIONS):
        median = (values[(len(values) - 1) // 2] + values[len(values) // 2]) / 2
        limit = CLIP_SIGMAS * values.std()
        values = values[values.searchsorted(median - limit) : values.searchsorted(median + limit, "right")]
    return float(median), float(values.std())


def normalise_pixels(values: np.ndarray, noise: float) -> np.ndarray:
    """Return ``values`` as uint8, with 0 up to ``CLIP_SIGMAS * noise`` and 255 at the peak."""
    values = np.where(np.isfinite(values) & (values > CLIP_SIGMAS * noise), values, 0)
    return (values / (values.max() or 1) * 255).astype(np.uint8)
