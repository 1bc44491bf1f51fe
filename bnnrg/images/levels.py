"""Conversion of stored pixel values to emission above a sky level of zero.

The corrections are for the flux scale, padding, inverted grey scales, a floor and a background. Each is
applied only if it is detected, so that the pixels of a clean image are unchanged.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from bnnrg.images.padding import find_padding
from bnnrg.images.preprocessing import CLIP_ITERATIONS, CLIP_SIGMAS, estimate_sky

SAMPLE_SIZE = 50
"""Side of the grid of pixels on which the corrections are detected."""
MAX_EXPONENT = 30
"""Values beyond this power of two are rescaled, because their squares could exceed the range of float32."""
MIN_BACKGROUND_SIGMAS = 0.2
"""A smaller background is kept, as in MiraBest. That of 857 FIRST cutouts is at most 0.13 sigma."""
MIN_GRADIENT_SIGMAS = 0.5
"""A background gradient is kept if it changes by less than this across half of the pixels."""
MIN_FLOOR_FRACTION = 0.02
"""The minimum value is a floor if this fraction of the pixels have it."""
MIN_TAIL_FRACTION, MIN_THRESHOLDED_TAIL_FRACTION = 0.025, 0.1
"""Noise is measurable if this fraction of the sky exceeds a floor, or a threshold with a gap below it."""
BLOCKS_PER_SIDE = 6


class Levels(NamedTuple):
    """Corrected pixels, and the information that their noise estimate needs."""

    values: np.ndarray
    """Float32 emission, with NaN where there is no data."""
    is_offset: bool = False
    """Whether the stored zero is not the sky level."""
    floor_noise: float | None = None
    """The noise of an image with a floor, which sigma clipping would underestimate."""
    retained_noise_fraction: float = 1.0
    """The standard deviation of the sky in ``values``, relative to that before the floor was applied."""
    is_clipped: bool = False
    """Whether a threshold has removed the noise, so that every positive pixel is emission."""

    def measure_sky(self, values: np.ndarray, *, is_resampled: bool) -> tuple[float, float]:
        """Return the background to subtract from ``values``, a resampling of these pixels, and the noise."""
        if self.floor_noise is not None and (self.is_clipped or not is_resampled):
            return 0.0, self.floor_noise
        if (noise := self.floor_noise) is not None:
            # Clipping at a multiple of the censored deviation would discard the noise above a high floor.
            for _ in range(CLIP_ITERATIONS):
                sky = values[values < CLIP_SIGMAS * noise]
                noise = float(sky.std()) / self.retained_noise_fraction if len(sky) > 1 else noise
            return 0.0, noise
        background, noise = estimate_sky(values)
        # The median of a few pixels is too uncertain to reveal a small background.
        is_significant = (
            abs(background) > MIN_BACKGROUND_SIGMAS * noise and self.values.size >= SAMPLE_SIZE**2
        )
        return background if self.is_offset or is_significant else 0.0, noise


def correct_levels(pixels: np.ndarray, *, is_greyscale: bool) -> Levels:
    """Return the emission in ``pixels``. Grey values have an arbitrary zero, and may be inverted."""
    values = pixels.astype(np.result_type(pixels.dtype, np.float32))
    if not (is_valid := np.isfinite(values)).all():
        if not is_valid.any():
            return Levels(np.full(values.shape, np.nan, np.float32))
        values[~is_valid] = np.nan
    spread = _estimate_spread(values)
    if abs(exponent := np.frexp(spread or np.nanmax(np.abs(values)))[1]) > MAX_EXPONENT:
        values, spread = np.ldexp(values, -exponent), float(np.ldexp(spread, -exponent))
    if (is_padding := find_padding(values, _sample_pixels(values)[0], spread)) is not None:
        values[is_padding] = np.nan
        spread = _estimate_spread(values)
    if is_greyscale and _is_inverted(values, spread):
        values = np.nanmax(values) - values
    if (floor := _find_floor(values, spread)) is not None:
        return _correct_floor(values, floor, is_greyscale)
    is_offset = _subtract_background(values, spread)
    return Levels(values.astype(np.float32, copy=False), is_offset or is_greyscale)


def _sample_pixels(values: np.ndarray) -> tuple[np.ndarray, int]:
    step = max(min(values.shape) // SAMPLE_SIZE, 1)
    return values[::step, ::step], step


def _compute_quantile(values: np.ndarray, fraction: float) -> float:
    """Return a quantile of the values that are not NaN, or 0. It is far faster than ``np.nanquantile``."""
    values = np.sort(values[~np.isnan(values)])
    return float(values[int(fraction * len(values))]) if len(values) else 0.0


def _estimate_spread(values: np.ndarray) -> float:
    """Return a rough standard deviation of the noise, from differences, which no background affects."""
    sample, _ = _sample_pixels(values)
    return _compute_quantile(np.abs(sample[:, 1:] / 2 - sample[:, :-1] / 2), 0.9) / 1.163


def _is_inverted(values: np.ndarray, spread: float) -> bool:
    """Return whether the outliers below the sky level have more power than those above it."""
    deviations = values - _compute_quantile(_sample_pixels(values)[0], 0.5)
    outliers = deviations[np.abs(deviations) > 2.5 * spread]
    powers = (np.abs(outliers) - 2.5 * spread) ** 2
    return bool(powers[outliers < 0].sum() > 1.2 * powers[outliers > 0].sum())


def _find_floor(values: np.ndarray, spread: float) -> float | None:
    """Return the minimum if many pixels have it. A floor at zero that was dithered is restored in place."""
    sample, _ = _sample_pixels(values)
    minimum = np.fmin.reduce(sample, None)
    if not -spread / 3 < minimum < 0 and np.count_nonzero(sample == minimum) == 1:
        return None
    if -spread / 3 < (floor := np.fmin.reduce(values, None)) < 0:
        values[values <= -floor] = floor = 0
    min_count = max(SAMPLE_SIZE, MIN_FLOOR_FRACTION * np.count_nonzero(values >= floor))
    return floor if np.count_nonzero(values == floor) > min_count else None


def _subtract_background(values: np.ndarray, spread: float) -> bool:
    """Subtract a significant plane from ``values`` in place, and return whether there was one."""
    (sample, step), has_gradient = _sample_pixels(values), False
    for lines, sampled_lines in (values, sample), (values.T, sample.T):
        if (lag := len(sampled_lines) // 2) >= SAMPLE_SIZE // 2:
            change = _compute_quantile(sampled_lines[lag:] - sampled_lines[:-lag], 0.5)
            if abs(change) > MIN_GRADIENT_SIGMAS * spread:
                lines -= change / (lag * step) * np.arange(len(lines))[:, None]
                has_gradient = True
    background = _compute_quantile(sample, 0.5)
    # In a few pixels, the source itself can raise the median by more than the noise.
    threshold = spread if min(values.shape) >= SAMPLE_SIZE // 2 else CLIP_SIGMAS * spread
    if is_offset := has_gradient or abs(background) > threshold:
        values -= background
    return is_offset


def _correct_floor(values: np.ndarray, floor: float, is_greyscale: bool) -> Levels:
    """Return the levels of an image in which all values below some threshold were replaced by ``floor``."""
    values = (values - floor).astype(np.float32)
    if (fit := _fit_censored_noise(values)) is None:
        # The minimum positive value approximates the threshold. Interpolation keeps half of it.
        threshold = float(values.min(where=values > 0, initial=np.inf))
        return Levels(values, floor_noise=threshold / (2 * CLIP_SIGMAS), is_clipped=True)
    background, noise, floor_sigmas, floor_fraction = fit
    if not is_greyscale and abs(background + floor) < MIN_BACKGROUND_SIGMAS * noise:
        background = -float(floor)
    # Censored pixels get their expected value, so that smoothing leaves the mean of the sky at zero.
    density = float(np.exp(-(floor_sigmas**2) / 2) / np.sqrt(2 * np.pi))
    variance = 1 - floor_fraction + floor_sigmas * density + density**2 / floor_fraction
    values = np.where(values == 0, -noise * density / floor_fraction, values - background)
    return Levels(values, floor_noise=noise, retained_noise_fraction=variance**0.5)


def _fit_censored_noise(values: np.ndarray) -> tuple[float, float, float, float] | None:
    """Fit a Gaussian to two quantiles of the sky above a floor at zero, or return None if too little is left.

    The result is the mean, the standard deviation, and the threshold as a standard score and as a quantile.
    """
    positive_values, valid_count = np.sort(values[values > 0]), np.count_nonzero(values >= 0)
    if min(values.shape) < 2 * BLOCKS_PER_SIDE or len(positive_values) <= MIN_TAIL_FRACTION * valid_count:
        return None
    height, width = (length // BLOCKS_PER_SIDE for length in values.shape)
    blocks = values[: height * BLOCKS_PER_SIDE, : width * BLOCKS_PER_SIDE]
    blocks = blocks.reshape(BLOCKS_PER_SIDE, height, -1, width).swapaxes(1, 2).reshape(-1, height * width)
    valid_counts = np.count_nonzero(blocks >= 0, axis=1)
    is_used = valid_counts > valid_counts.max() / 2

    def measure_tail(level: float) -> float:
        """Return the fraction of the sky at or above ``level``. The median over blocks excludes sources."""
        return float(np.median(np.count_nonzero(blocks >= level, axis=1)[is_used] / valid_counts[is_used]))

    levels = np.unique(positive_values)
    if len(levels) < 2 or not is_used.any():
        return None
    lower_level, step = float(levels[0]), float(levels[1] - levels[0])
    if not MIN_TAIL_FRACTION < (lower_tail := measure_tail(lower_level)) < 1:
        return None
    sky_count = min(lower_tail * valid_count, len(positive_values))
    upper_level = max(float(positive_values[int(0.8 * sky_count)]), lower_level + step)
    # Noise that is finer than the quantisation step may reach only one level.
    if (upper_tail := measure_tail(upper_level) or 1e-3) >= lower_tail:
        return None
    lower_sigmas, upper_sigmas = (-ndtri([lower_tail, upper_tail])).tolist()
    noise = (upper_level - lower_level) / (upper_sigmas - lower_sigmas)
    if lower_level > max(1.5 * step, noise / 4) and lower_tail < MIN_THRESHOLDED_TAIL_FRACTION:
        return None
    # A quantised level collects the values from half a step below it.
    return lower_level - step / 2 - lower_sigmas * noise, noise, lower_sigmas, 1 - lower_tail
