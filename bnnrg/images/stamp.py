"""A stamp: the network's input for one source, with its status and quality measurements."""

from dataclasses import dataclass

import numpy as np

from bnnrg.images.preprocessing import normalise_pixels

# The values of the column ``bnn_status``.
OK, NO_POSITION, OUT_OF_BOUNDS = "ok", "no position", "off the images"
BLANK, UNDETECTED, UNREADABLE = "blank", "nothing above the noise", "unreadable"
NEGATIVE = "negative source"

MIN_NEGATIVE_SIGMAS, MIN_NEGATIVE_RATIO = 10, 3
"""A source is negative if the stamp's minimum exceeds these multiples of the noise and of the maximum."""


@dataclass(frozen=True)
class Stamp:
    """The result of extracting one source."""

    status: str
    pixels: np.ndarray | None = None
    """The uint8 network input, or None unless the status is ``OK``."""
    raw_pixels: np.ndarray | None = None
    """The flux densities before clipping and scaling."""
    snr: float = np.nan
    valid_fraction: float = np.nan
    beam_widths: tuple[float, float] = np.nan, np.nan
    """Major and minor FWHM in arcseconds."""
    image_name: str = ""
    """The shortest trailing part of the image's path that is unique among the inputs."""
    position: tuple[float, float] = np.nan, np.nan
    """ICRS right ascension and declination in degrees."""


def create_stamp(
    values: np.ndarray, noise: float, beam_widths: tuple[float, float], is_clipped: bool = False
) -> Stamp:
    """Return the stamp of the resampled flux densities ``values``, which are NaN where there is no data."""
    is_valid = np.isfinite(values)
    centre = slice((len(values) - 1) // 2, len(values) // 2 + 1)
    if not is_valid[centre, centre].any():
        return Stamp(BLANK, valid_fraction=float(is_valid.mean()))
    pixels = normalise_pixels(values, noise)
    peak = float(values.max(where=is_valid, initial=-np.inf))
    minimum = float(values.min(where=is_valid, initial=np.inf))
    # A constant image has zero noise, so its pixels pass the threshold although it contains no source.
    status = OK if pixels.any() and peak > minimum else UNDETECTED
    if -minimum > max(MIN_NEGATIVE_SIGMAS * noise, MIN_NEGATIVE_RATIO * peak):
        status = NEGATIVE
    snr = peak / noise if noise and not is_clipped else np.nan
    return Stamp(status, pixels if status == OK else None, values, snr, is_valid.mean(), beam_widths)
