"""Detection of padding: regions without data that are filled with a constant instead of NaN."""

import numpy as np

SQUARE_SIZE, FLOORED_SQUARE_SIZE = 5, 15
"""Padding consists of squares of this side. Noise with a floor forms small constant squares by chance."""
MIN_PADDING_FRACTION = 0.02
MIN_SKY_FRACTION = 0.1
"""A smaller region that lies entirely on one side of the constant is a clipped source, not padded sky."""
DITHER_SIGMAS = 0.25
"""Lossy tile compression scatters a constant by up to this fraction of the noise."""


def find_padding(values: np.ndarray, sample: np.ndarray, noise: float) -> np.ndarray | None:
    """Return a mask of the padding in ``values``, or None if there is none. ``noise`` is a rough estimate.

    The constant is zero or the most frequent value on the border. It is padding only if the remaining pixels
    contain noise: the background of a clipped image is constant too, but is valid. ``sample`` is a
    coarse grid of ``values``, from which a clean image is recognised quickly.
    """
    border = np.sort(np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]]))
    run_length = max(len(border) // 10, 1)
    frequent_values = border[run_length:][border[run_length:] == border[:-run_length]]
    for constant in dict.fromkeys([0.0, *frequent_values.tolist()]):
        if not _may_contain_padding(sample - constant, noise):
            continue
        offsets = values - constant if constant else values
        is_near = np.abs(offsets) <= DITHER_SIGMAS * noise
        if (mask := _find_squares(is_near, SQUARE_SIZE)) is None:
            continue
        if (exact_mask := _find_squares(offsets == 0, SQUARE_SIZE)) is None or _is_dithered(offsets, mask):
            if _is_dithered(offsets, mask) and _contains_noise(offsets, mask, DITHER_SIGMAS * noise):
                return mask
        elif _contains_noise(offsets, exact_mask, 0):
            return exact_mask
        elif (mask := _find_squares(offsets == 0, FLOORED_SQUARE_SIZE)) is not None and _is_floored_sky(
            offsets, mask
        ):
            return mask
    return None


def _may_contain_padding(offsets: np.ndarray, noise: float) -> bool:
    """Return whether many sampled pixels are zero, or lie in runs of four that are within the dither."""
    is_near = np.abs(offsets) <= DITHER_SIGMAS * noise
    count = np.count_nonzero(offsets == 0)
    for lines in is_near, is_near.T:
        pairs = lines[1:] & lines[:-1]
        count += np.count_nonzero(pairs[2:] & pairs[:-2])
    return bool(count > MIN_PADDING_FRACTION / 2 * offsets.size)


def erode_mask(mask: np.ndarray, size: int) -> np.ndarray:
    """Return which squares of side ``size`` lie entirely in ``mask``. It is faster than ``scipy.ndimage``."""
    length = 1
    while length < size:
        shift = min(length, size - length)
        mask = mask[shift:] & mask[:-shift]
        mask = mask[:, shift:] & mask[:, :-shift]
        length += shift
    return mask


def _find_squares(mask: np.ndarray, size: int) -> np.ndarray | None:
    """Return the union of the squares of side ``size`` in ``mask``, or None if it is negligible."""
    if not (corners := erode_mask(mask, size)).any():
        return None
    squares = ~erode_mask(~np.pad(corners, size - 1), size)
    return squares if np.count_nonzero(squares) > MIN_PADDING_FRACTION * mask.size else None


def _is_dithered(offsets: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether the pixels in ``mask`` are white noise, which no sky that a beam has smoothed is."""
    is_pair = mask[:, 1:] & mask[:, :-1]
    left, right = offsets[:, :-1][is_pair], offsets[:, 1:][is_pair]
    is_scattered = np.count_nonzero(left) > MIN_PADDING_FRACTION * mask.size / 2
    return bool(is_scattered and np.abs(left - right).sum() > 1.1 * np.abs(left).sum())


def _contains_noise(offsets: np.ndarray, is_padding: np.ndarray, tolerance: float) -> bool:
    """Return whether the contiguous pixels outside ``is_padding`` are a noisy sky without a floor."""
    margin = SQUARE_SIZE // 2
    sky = offsets[margin:-margin, margin:-margin][erode_mask(~is_padding & ~np.isnan(offsets), SQUARE_SIZE)]
    if not len(sky):
        return False
    lower_fraction, upper_fraction = np.mean(sky < -tolerance), np.mean(sky > tolerance)
    if min(lower_fraction, upper_fraction) > 0.02:
        return bool(lower_fraction + upper_fraction > 0.5)
    if len(sky) < MIN_SKY_FRACTION * offsets.size:
        return False
    # Noise is symmetric about its median, whereas a source has more faint pixels than bright ones.
    lower, median, upper = np.quantile(sky * np.sign(upper_fraction - lower_fraction), [0.16, 0.5, 0.84])
    smaller_width, larger_width = sorted([upper - median, median - lower])
    quantisation_step = np.diff(np.unique(sky)).min(initial=upper - lower)
    return bool(larger_width <= 1.5 * smaller_width + quantisation_step and median > upper - lower > 0)


def _is_floored_sky(offsets: np.ndarray, is_padding: np.ndarray) -> bool:
    """Return whether about half of the pixels are zero throughout the region outside ``is_padding``."""
    size = FLOORED_SQUARE_SIZE
    is_sky = erode_mask(~is_padding & ~np.isnan(offsets), size)[::size, ::size]
    if np.count_nonzero(is_sky) < max(MIN_SKY_FRACTION * is_sky.size, 4):
        return False
    blocks = np.lib.stride_tricks.sliding_window_view(offsets, (size, size))[::size, ::size][is_sky]
    lower, upper = np.quantile(np.mean(blocks == 0, (1, 2)), [0.25, 0.75])
    return bool(lower > 0.25 and upper < 0.75)
