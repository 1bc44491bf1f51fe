"""Quality flags: the conditions under which the class of a stamp is unreliable."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from bnnrg.images.preprocessing import CLIP_SIGMAS, FWHM_PER_SIGMA, Resolution
from bnnrg.images.stamp import Stamp

MAX_BEAM_RATIO = 1.1
"""Of a stamp's beam to the training beam. FIRST's southern beam is 9% wider than its northern beam."""
MAX_BORDER_FLUX_FRACTION = 0.2
POINT_WIDTH_RATIO, POINT_TOLERANCE_SIGMAS, MAX_POINT_EXCESS_FRACTION = 1.15, 4, 0.1
"""A point source fits a beam of this relative width, within this noise, except for this fraction of flux."""
ASSOCIATION_RADIUS_PIXELS = 30
"""Emission further from the centre is attributed to another source."""


class Flags(NamedTuple):
    """The flags of one stamp. Each is written to the column ``bnn_<field name>``."""

    unresolved: bool = False
    edge: bool = False
    too_large: bool = False
    coarse_beam: bool = False
    off_centre: bool = False


def compute_flags(stamp: Stamp, target: Resolution) -> Flags:
    """Return the flags of a stamp at the resolution ``target``. A stamp without pixels has none set."""
    if (pixels := stamp.pixels) is None:
        return Flags()
    noise = 255 / stamp.snr if stamp.snr > 0 else pixels[pixels > 0].min() / CLIP_SIGMAS
    major, minor = stamp.beam_widths
    is_unresolved = _is_unresolved(pixels, major / target.pixel_arcsec, noise)
    return Flags(
        unresolved=is_unresolved,
        edge=stamp.valid_fraction < 1,
        too_large=not is_unresolved and _is_truncated(pixels),
        coarse_beam=bool(np.sqrt(major * minor) > MAX_BEAM_RATIO * target.beam_arcsec),
        off_centre=_is_off_centre(pixels, major / target.pixel_arcsec),
    )


def _is_unresolved(pixels: np.ndarray, beam_pixels: float, noise: float) -> bool:
    """Return whether the central emission is consistent with one beam of FWHM ``beam_pixels``."""
    indices = np.flatnonzero(pixels.ravel() > 0)
    radii = _compute_radii(len(pixels))[indices]
    is_associated = radii < max(ASSOCIATION_RADIUS_PIXELS, 2 * beam_pixels)
    values = pixels.ravel()[indices[is_associated]].astype(float)
    y, x = np.divmod(indices[is_associated], len(pixels))
    central_values = values * (radii[is_associated] < beam_pixels)
    if not central_values.any():
        return False
    peak_index = central_values.argmax()
    core = values * (np.hypot(y - y[peak_index], x - x[peak_index]) < beam_pixels)
    squared_offsets = (y - core @ y / core.sum()) ** 2 + (x - core @ x / core.sum()) ** 2
    sigma, peak = beam_pixels / FWHM_PER_SIGMA, values[peak_index]
    profile = POINT_WIDTH_RATIO * peak * np.exp(-squared_offsets / (2 * (POINT_WIDTH_RATIO * sigma) ** 2))
    residuals = values - profile
    excess_flux = residuals[residuals > max(POINT_TOLERANCE_SIGMAS * noise, 0.02 * peak)].sum()
    return excess_flux < MAX_POINT_EXCESS_FRACTION * (2 * np.pi * sigma**2 * peak)


def _is_off_centre(pixels: np.ndarray, beam_pixels: float) -> bool:
    """Return whether the flux centroid's offset exceeds both the flux's RMS radius and two beams."""
    indices = np.flatnonzero(pixels.ravel() > 0)
    # Subtracting the minimum gives noise peaks just above the threshold a negligible weight.
    weights = pixels.ravel()[indices] - pixels.ravel()[indices].min() + 1e-3
    offsets = np.stack(np.divmod(indices, len(pixels))) - (len(pixels) - 1) / 2
    centroid = offsets @ weights / weights.sum()
    variance = np.sum((offsets - centroid[:, None]) ** 2 @ weights) / weights.sum()
    return centroid @ centroid > max(variance, (2 * beam_pixels) ** 2)


def _is_truncated(pixels: np.ndarray) -> bool:
    """Return whether islands that touch the border contain over ``MAX_BORDER_FLUX_FRACTION`` of the flux."""
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]) > 0
    if not (border[1:] & border[:-1]).any():
        return False
    islands, island_count = ndimage.label(pixels)
    touches_border = np.zeros(island_count + 1, bool)
    touches_border[np.concatenate([islands[0], islands[-1], islands[:, 0], islands[:, -1]])] = True
    return pixels[touches_border[islands]].sum() > MAX_BORDER_FLUX_FRACTION * pixels.sum()


@cache
def _compute_radii(size: int) -> np.ndarray:
    offsets = np.arange(size) - (size - 1) / 2
    return np.hypot(offsets[:, None], offsets).ravel()
