"""Resampling of a source's field to the target pixel scale and beam, with north up and east to the left."""

from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from bnnrg.errors import InputError
from bnnrg.images.beam import Beam, compute_smoothing_kernel
from bnnrg.images.fits import FitsImage
from bnnrg.images.levels import Levels, correct_levels
from bnnrg.images.preprocessing import Resolution

GRID_TOLERANCE = 0.003
"""A grid within this relative scale and angle of the stamp's is copied. The error is below 0.25 pixels."""
MIN_KERNEL_SIGMA = 0.25
"""Standard deviation, in pixels, below which a smoothing kernel is ignored."""
MIN_OVERSAMPLING = 1.4
"""Fine pixels are binned before interpolation, to no fewer than this many bins per stamp pixel."""
MAX_WINDOW_PIXELS = 2**26


class Field(NamedTuple):
    """The resampled pixels of one source, before clipping and scaling."""

    values: np.ndarray
    """Flux densities above the background, with NaN where the image has no data."""
    noise: float
    beam_widths: tuple[float, float]
    """Major and minor FWHM in arcseconds."""
    is_clipped: bool = False
    """Whether the image was already clipped, so that ``noise`` only sets the threshold."""


def resample_field(
    image: FitsImage | np.ndarray,
    beam: Beam | None,
    centre: np.ndarray,
    jacobian: np.ndarray,
    size: int,
    target: Resolution,
) -> Field:
    """Return the field of ``size`` x ``size`` pixels around the pixel coordinates ``centre``.

    ``jacobian`` maps arcseconds (north, west) to pixels. The noise is estimated on a field twice as wide.
    An array holds grey values, whose zero and sign are arbitrary.
    """
    pixel_arcsec = abs(np.linalg.det(jacobian)) ** -0.5
    transform = jacobian * target.pixel_arcsec
    kernel, beam_widths = compute_smoothing_kernel(beam, target.beam_arcsec, pixel_arcsec)
    kernel = jacobian @ kernel @ jacobian.T
    permutation = np.rint(transform)
    is_aligned = np.abs(transform - permutation).max() < GRID_TOLERANCE and np.abs(permutation).sum() == 2
    if is_aligned and _is_negligible(kernel):
        return _copy_pixels(image, centre, permutation, size, beam_widths)

    # Binning already smooths. If no smoothing remains, antialias to the width of one stamp pixel.
    bin_shape = np.maximum(np.hypot(*transform.T) // MIN_OVERSAMPLING, 1).astype(int)
    kernel = kernel - np.diag(bin_shape**2 - 1) / 12
    if _is_negligible(kernel):
        kernel = (transform @ transform.T - np.diag(bin_shape**2)) / 12
    variances, eigenvectors = np.linalg.eigh(kernel / np.outer(bin_shape, bin_shape))
    kernel = eigenvectors * np.maximum(variances, 0) @ eigenvectors.T
    bin_counts = np.maximum(np.ceil(size * np.hypot(*transform.T) / bin_shape), 8)
    half_shape = bin_shape * [fft.next_fast_len(int(count), real=True) for count in bin_counts]
    if (pixel_count := 4 * np.prod(half_shape)) > MAX_WINDOW_PIXELS:
        raise InputError(
            f"pixels of {pixel_arcsec:.3g} arcsec are too fine for stamp pixels of {target.pixel_arcsec:g}: "
            f"a source needs {pixel_count:,} pixels, and the limit is {MAX_WINDOW_PIXELS:,}"
        )
    corner = np.floor(centre + 1e-3).astype(int) + 1 - half_shape
    levels = _read_window(image, corner, 2 * half_shape)
    window = _bin_pixels(levels.values, bin_shape)
    is_valid = np.isfinite(window)
    smoothed = _convolve_gaussian(np.where(is_valid, window, np.float32(0)), kernel)
    window_centre = (centre - corner - (bin_shape - 1) / 2) / bin_shape
    values = _interpolate_field(smoothed, is_valid, window_centre, transform / bin_shape[:, None], size)
    rows, columns = (_subsample_indices(length, size) for length in smoothed.shape)
    sample = smoothed[rows][:, columns][is_valid[rows][:, columns]]
    background, noise = levels.measure_sky(sample, is_resampled=True)
    return Field(values - background, noise, beam_widths, levels.is_clipped)


def _read_window(image: FitsImage | np.ndarray, corner: np.ndarray, shape: np.ndarray) -> Levels:
    """Return the corrected pixels of a window, which are NaN outside the image and in its padding."""
    (top, left), (bottom, right) = np.maximum(corner, 0), np.minimum(corner + shape, image.shape)
    if top >= bottom or left >= right:
        return Levels(np.full(shape, np.nan, np.float32))
    levels = correct_levels(image[top:bottom, left:right], is_greyscale=isinstance(image, np.ndarray))
    if levels.values.shape == tuple(shape):
        return levels
    window = np.full(shape, np.nan, np.float32)
    window[top - corner[0] : bottom - corner[0], left - corner[1] : right - corner[1]] = levels.values
    return levels._replace(values=window)


def _copy_pixels(
    image: FitsImage | np.ndarray,
    centre: np.ndarray,
    permutation: np.ndarray,
    size: int,
    beam_widths: tuple[float, float],
) -> Field:
    """Return the nearest pixels and their noise, as MiraBest does. Interpolation would correlate noise."""
    # Rounding ties are broken in one direction on the sky, independent of the storage orientation.
    corner = np.rint(centre - size + 0.5 - 1e-3 * permutation.sum(1)).astype(int)
    levels = _read_window(image, corner, np.full(2, 2 * size))
    window = levels.values if permutation[0, 0] else levels.values.T
    north_step, west_step = permutation.sum(0).astype(int)
    crop = slice(size // 2, size // 2 + size)
    background, noise = levels.measure_sky(window, is_resampled=False)
    values = window[::north_step, ::west_step][crop, crop]
    return Field(values - background, noise, beam_widths, levels.is_clipped)


def _subsample_indices(length: int, min_count: int) -> np.ndarray:
    """Return evenly spaced indices that are symmetric under reversal of the axis."""
    lower_half = np.arange(0, length // 2, max(length // min_count, 1))
    return np.concatenate([lower_half, length - 1 - lower_half[::-1]])


def _is_negligible(kernel: np.ndarray) -> bool:
    return np.linalg.eigvalsh(kernel)[-1] < MIN_KERNEL_SIGMA**2


def _bin_pixels(window: np.ndarray, bin_shape: np.ndarray) -> np.ndarray:
    height, width = bin_shape.tolist()
    if height == width == 1:
        return window
    row_sums = window.reshape(-1, height, window.shape[1]).sum(1)
    return np.mean([row_sums[:, offset::width] for offset in range(width)], 0) / height


def _convolve_gaussian(window: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    if _is_negligible(kernel):
        return window
    k_y = (2 * np.pi * fft.fftfreq(window.shape[0])).astype(np.float32)[:, None]
    k_x = (2 * np.pi * fft.rfftfreq(window.shape[1])).astype(np.float32)
    (variance_y, covariance), (_, variance_x) = kernel.tolist()
    transfer_function = np.exp(-variance_y / 2 * k_y**2 - covariance * k_y * k_x - variance_x / 2 * k_x**2)
    return fft.irfft2(fft.rfft2(window) * transfer_function, window.shape)


def _interpolate_field(
    window: np.ndarray, is_valid: np.ndarray, centre: np.ndarray, transform: np.ndarray, size: int
) -> np.ndarray:
    """Interpolate with cubic splines. Bilinear interpolation would widen a beam of three pixels."""
    radius = np.abs(transform).sum(1) * size / 2 + 6
    start, stop = np.maximum(centre - radius, 0).astype(int), np.ceil(centre + radius).astype(int) + 1
    crop = np.s_[start[0] : stop[0], start[1] : stop[1]]
    offset = centre - start - transform.sum(1) * (size - 1) / 2
    values = ndimage.affine_transform(window[crop], transform, offset, (size, size), mode="mirror")
    if not is_valid[crop].all():
        values[~ndimage.affine_transform(is_valid[crop], transform, offset, (size, size), order=0)] = np.nan
    return values
