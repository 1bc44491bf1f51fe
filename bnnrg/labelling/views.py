"""The picture of one galaxy on the review page: the image's own pixels, an outline, and their geometry."""

import base64
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bnnrg.detection.islands import find_islands
from bnnrg.detection.noise_map import PixelSource
from bnnrg.images.beam import Beam
from bnnrg.images.levels import correct_levels

MAX_SIDE = 256
"""A window of more pixels is averaged down to at most this many along each side."""
MIN_FIELD_BEAMS, FIELD_RATIO, WIDE_FIELD_RATIO = 12, 1.3, 2.0
"""The first field is this multiple of the galaxy's extent, and the wide field this multiple of the first."""
MIN_SNR, SOFTENING_SNR, MIN_SNR_RANGE = -4.0, 3.0, 1000.0
"""A pixel's code is linear in asinh(S/N / SOFTENING_SNR), from MIN_SNR to the peak or MIN_SNR_RANGE."""
BLANK_CODE = 255
CENTRAL_FLUX_FRACTION, CENTRAL_SCALE = 0.03, 0.25
"""Without an association, the outline has the islands with this fraction of the largest flux, after a
Gaussian taper whose scale is this fraction of the stamp's width."""


class Placement(NamedTuple):
    """A position in an image."""

    pixels: PixelSource
    centre: np.ndarray
    """The row and column of the position."""
    jacobian: np.ndarray
    """The derivative of the row and column by arcseconds (north, west)."""
    beam: Beam
    """Its position angle is from north."""


@dataclass(frozen=True)
class View:
    """Coordinates are arcseconds (west, south) from the position, as x and y on a screen with north up."""

    planes: str
    """The pixels' codes and then the outline's mask, as bytes, compressed with zlib and encoded in base64."""
    shape: list[int]
    code_range: list[float]
    """The values of asinh(S/N / SOFTENING_SNR) at the codes 0 and BLANK_CODE - 1."""
    peak_snr: float
    """The brightest pixel inside the outline."""
    matrix: list[float]
    """The canvas transform from (column, row), measured from the first pixel's corner."""
    field_centre: list[float]
    field_widths: list[float]
    """The first field, and the wide one."""
    beam: list[float]


def find_central_pixels(placement: Placement, width_arcsec: float) -> np.ndarray:
    """Return the rows and columns of the bright islands near the position, within a stamp of this width."""
    snr, corner = _read_snr(placement, placement.centre, width_arcsec)
    to_sky = np.linalg.inv(placement.jacobian).T
    islands = find_islands(snr, to_sky / placement.beam.minor)
    distances = np.linalg.norm((islands.pixels + corner - placement.centre) @ to_sky, axis=1)
    fluxes = np.bincount(
        islands.island_indices, islands.snr * np.exp(-((distances / (CENTRAL_SCALE * width_arcsec)) ** 2))
    )
    return (
        islands.select_islands(np.flatnonzero(fluxes >= CENTRAL_FLUX_FRACTION * fluxes.max(initial=0))).pixels
        + corner
    )


def create_view(placement: Placement, galaxy_pixels: np.ndarray, min_wide_arcsec: float = 0) -> View:
    """Return the view around the position and ``galaxy_pixels``, the rows and columns inside the outline."""
    to_sky = np.linalg.inv(placement.jacobian)
    offsets = (np.vstack([galaxy_pixels, placement.centre]) - placement.centre) @ to_sky.T
    middle, beam = (offsets.min(0) + offsets.max(0)) / 2, placement.beam
    width = max(FIELD_RATIO * np.ptp(offsets, axis=0).max() + 2 * beam.major, MIN_FIELD_BEAMS * beam.major)
    wide_width = max(WIDE_FIELD_RATIO * width, min_wide_arcsec)
    snr, corner = _read_snr(placement, placement.centre + placement.jacobian @ middle, wide_width)

    factor = -(-max(snr.shape) // MAX_SIDE)
    snr = np.pad(snr, [(0, -length % factor) for length in snr.shape], mode="edge")
    snr = snr.reshape(len(snr) // factor, factor, -1, factor).mean((1, 3))
    mask = np.zeros(snr.shape, np.uint8)
    mask[*((galaxy_pixels - corner) // factor).T] = 1
    peak_snr = np.fmax.reduce(snr[mask > 0] if mask.any() else snr.ravel(), initial=SOFTENING_SNR)
    low, high = np.arcsinh(np.array([MIN_SNR, max(peak_snr, MIN_SNR_RANGE)]) / SOFTENING_SNR)
    codes = np.interp(np.arcsinh(snr / SOFTENING_SNR), [low, high], [0, BLANK_CODE - 1])
    planes = np.nan_to_num(codes.round(), nan=BLANK_CODE).astype(np.uint8).tobytes() + mask.tobytes()
    to_screen = np.array([[0, 1], [-1, 0]])
    row_step, column_step = (to_screen @ to_sky).T * factor
    origin = to_screen @ to_sky @ (corner - 0.5 - placement.centre)
    return View(
        planes=base64.b64encode(zlib.compress(planes, 1)).decode(),
        shape=list(snr.shape),
        code_range=[float(low), float(high)],
        peak_snr=round(float(peak_snr), 1),
        matrix=np.concatenate([column_step, row_step, origin]).round(5).tolist(),
        field_centre=(to_screen @ middle).round(3).tolist(),
        field_widths=np.round([width, wide_width], 3).tolist(),
        beam=np.round(beam, 3).tolist(),
    )


def _read_snr(placement: Placement, centre: np.ndarray, width_arcsec: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the S/N of the image's pixels in a square on the sky, and the row and column of the first."""
    radii = np.abs(placement.jacobian).sum(1) * width_arcsec / 2
    corners = np.array([np.floor(centre - radii), np.ceil(centre + radii) + 1], int)
    (top, left), (bottom, right) = corners = corners.clip(0, placement.pixels.shape)
    levels = correct_levels(placement.pixels[top:bottom, left:right], is_greyscale=False)
    background, noise = levels.measure_sky(levels.values, is_resampled=False)
    values = levels.values - background
    if not noise > 0:  # A noise-free image, or a blank one.
        noise = np.fmax.reduce(np.abs(values), None, initial=1e-30) / 1000
    return values / noise, corners[0]
