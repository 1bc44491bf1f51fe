"""The background and the noise of an image, measured in square cells and interpolated between their centres.

The cells depend only on the image's shape and beam, so a pixel has the same values in every window.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bnnrg.images.padding import erode_mask

CELL_BEAMS, CELL_SAMPLES = 20, 28
"""The side of a cell in beams, and the maximum number of pixels that are sampled along it."""
BACKGROUND_RADIUS, NOISE_RADIUS = 2, 1
"""In cells: the radii of the median filters. A galaxy must fill half of a filter to affect it."""
MARGIN_CELLS = BACKGROUND_RADIUS + NOISE_RADIUS + 4
"""A pixel's values depend on the cells within this distance of its own."""
CLIP_SIGMAS, CLIP_ITERATIONS, WINSOR_SIGMAS = 3, 4, 4
MIN_VALID_FRACTION, MIN_NEGATIVE_FRACTION = 0.1, 0.04
"""Of a cell's samples: how many must have data, and lie below the background, for a measurement."""
LOCAL_NOISE_RATIOS = 1.15, 1.35
"""Between these ratios to its neighbours' noise, a cell changes from theirs to its own, as in sidelobes."""
DITHER_SIGMAS, PADDING_SIZE = 0.2, 3
LIMIT_MARGIN = 0.98

type Window = tuple[slice, slice]


class PixelSource(Protocol):
    """An array, or an image whose pixels are read on demand."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, block: Window, /) -> np.ndarray: ...


@dataclass(frozen=True)
class CellAxis:
    """The division of one axis of an image into equal cells, and the range of them that is measured."""

    length: int
    cell_count: int
    start: int
    stop: int

    @property
    def sample_count(self) -> int:
        """The number of samples along one cell."""
        return min(CELL_SAMPLES, self.length // self.cell_count)

    def list_sample_pixels(self) -> np.ndarray:
        """Return the pixel index of each sample in the measured cells."""
        indices = np.arange(self.start * self.sample_count, self.stop * self.sample_count)
        return (2 * indices + 1) * self.length // (2 * self.cell_count * self.sample_count)

    def compute_weights(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the measured cells whose centres enclose each pixel, and the weight of the second."""
        positions = np.clip((pixels + 0.5) * self.cell_count / self.length - 0.5, self.start, self.stop - 1)
        lower = positions.astype(int)
        upper = np.minimum(lower + 1, self.stop - 1)
        return lower - self.start, upper - self.start, (positions - lower).astype(np.float32)


@dataclass(frozen=True, eq=False)
class NoiseMap:
    """The background and the noise in a window of an image. Both are NaN far from any data."""

    axes: tuple[CellAxis, CellAxis]
    background: np.ndarray
    """(cell row, cell column)"""
    noise: np.ndarray
    """(cell row, cell column): the standard deviation."""
    is_valid: np.ndarray
    """(sample row, sample column): whether each sampled pixel has data."""

    def compute_snr(self, values: np.ndarray, origin: tuple[int, int] = (0, 0)) -> np.ndarray:
        """Return the float32 signal-to-noise ratio of ``values``, the block that starts at ``origin``."""
        rows, columns = (
            start + np.arange(length) for start, length in zip(origin, values.shape, strict=True)
        )
        with np.errstate(over="ignore", invalid="ignore"):
            snr = values.astype(np.float32)
            snr -= _interpolate_grid(self.background, self.axes, rows, columns)
            snr /= _interpolate_grid(self.noise, self.axes, rows, columns)
        return snr

    def find_outliers(
        self, values: np.ndarray, origin: tuple[int, int], low: float, high: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels whose :meth:`compute_snr` is below ``low`` or above ``high``, and that ratio.

        The pixels are in raster order. Only the few that pass a looser test have their ratio computed.
        """
        (top, left), (height, width) = origin, values.shape
        bands = _iterate_bands(
            np.stack([self.background, self.noise]),
            self.axes,
            top + np.arange(height),
            left + np.arange(width),
        )
        parts = []
        with np.errstate(over="ignore", invalid="ignore"):
            for rows, weights, upper, lower in bands:
                band = values[rows].astype(np.float32)
                backgrounds, noises = np.stack([upper, lower], 1)
                is_candidate = band < (backgrounds + LIMIT_MARGIN * low * noises).max(0)
                is_candidate |= band > (backgrounds + LIMIT_MARGIN * high * noises).min(0)
                y, x = np.divmod(indices := np.flatnonzero(is_candidate), width)
                background, noise = weights[y] * (lower - upper).take(x, 1) + upper.take(x, 1)
                snr = (band.take(indices) - background) / noise
                kept = np.flatnonzero((snr < low) | (snr > high))
                parts.append((np.stack([y[kept] + top + rows.start, x[kept] + left], 1), snr[kept]))
        pixels, snr = map(np.concatenate, zip(*parts, strict=True))
        return pixels, snr

    def compute_noise(self, pixels: np.ndarray) -> np.ndarray:
        """Return the noise at ``pixels``, an array of shape (pixel, 2) of rows and columns."""
        (top, bottom, row_weights), (left, right, column_weights) = (
            axis.compute_weights(indices) for axis, indices in zip(self.axes, pixels.T, strict=True)
        )
        starts = np.stack([top, bottom]) * self.noise.shape[1]
        left_values = self.noise.take(starts + left)
        upper, lower = left_values + column_weights * (self.noise.take(starts + right) - left_values)
        return upper + row_weights * (lower - upper)

    def find_valid_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return whether each of ``pixels``, of shape (..., 2), is on the image and its sample has data."""
        is_inside, indices = np.ones(pixels.shape[:-1], bool), []
        for dimension, axis in enumerate(self.axes):
            positions = (pixels[..., dimension] + 0.5) / axis.length
            is_inside &= (positions >= 0) & (positions < 1)
            samples = (positions * axis.cell_count - axis.start) * axis.sample_count
            indices.append(np.clip(samples, 0, self.is_valid.shape[dimension] - 1).astype(int))
        return is_inside & self.is_valid[*indices]

    def list_blank_borders(self) -> np.ndarray:
        """Return the sampled pixels without data that lie beside some with data, with shape (pixel, 2)."""
        is_border = ~self.is_valid & ~erode_mask(np.pad(~self.is_valid, 1, constant_values=True), 3)
        rows, columns = np.nonzero(is_border)
        return np.stack(
            [self.axes[0].list_sample_pixels()[rows], self.axes[1].list_sample_pixels()[columns]], 1
        )


def estimate_noise_map(
    image: PixelSource, beam_transform: np.ndarray, window: Window | None = None
) -> NoiseMap:
    """Return the background and the noise of ``image``, valid in ``window`` or by default everywhere.

    The noise is measured on the pixels below the background, which emission does not reach and sidelobes do.
    NaN and constant padding are ignored. ``beam_transform`` is that of :class:`Islands`.
    """
    cell_pixels = max(CELL_BEAMS / np.sqrt(abs(np.linalg.det(beam_transform))), CELL_SAMPLES)
    row_axis, column_axis = axes = (
        _divide_axis(image.shape[0], cell_pixels, window[0] if window else slice(None)),
        _divide_axis(image.shape[1], cell_pixels, window[1] if window else slice(None)),
    )
    rows, columns = row_axis.list_sample_pixels(), column_axis.list_sample_pixels()
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        span, offsets = slice(columns[0], columns[-1] + 1), columns - columns[0]
        samples = np.empty((len(rows), len(columns)), np.float32)
        for index, row in enumerate(rows.tolist()):
            samples[index] = image[row : row + 1, span][0].take(offsets)
        samples[np.isinf(samples)] = np.nan
        cells = np.sort(_split_cells(samples, axes))
        if (is_padding := _find_padding(samples, cells, axes)).any():
            samples[is_padding] = np.nan
            cells = np.sort(_split_cells(samples, axes))
        medians, spreads = _clip_cells(cells)
        background = _filter_median(medians, BACKGROUND_RADIUS)
        samples -= _interpolate_grid(background, axes, rows, columns)
        local_noise = _measure_negative_noise(_split_cells(samples, axes), spreads)
        noise = _filter_median(local_noise, NOISE_RADIUS)
        weights = np.interp(np.nan_to_num(local_noise / noise), LOCAL_NOISE_RATIOS, [0, 1]).astype(np.float32)
        noise = np.where(weights > 0, noise + weights * (local_noise - noise), noise)
        # Cells beside the data have values too, so that interpolation reaches the last pixel with data.
        noise = np.where(np.isnan(noise), _filter_median(noise, BACKGROUND_RADIUS), noise)
    return NoiseMap(axes, background, noise, ~np.isnan(samples))


def create_uniform_noise_map(shape: tuple[int, ...], background: float, noise: float) -> NoiseMap:
    """Return the map of an image that has data, and these values, everywhere."""
    axes = CellAxis(shape[0], 1, 0, 1), CellAxis(shape[1], 1, 0, 1)
    is_valid = np.ones([axis.sample_count for axis in axes], bool)
    return NoiseMap(
        axes, np.full((1, 1), background, np.float32), np.full((1, 1), noise, np.float32), is_valid
    )


def compute_snr_image(image: np.ndarray, beam_transform: np.ndarray) -> np.ndarray:
    """Return each pixel's value above the background, divided by the noise. It is NaN without data."""
    return estimate_noise_map(image, beam_transform).compute_snr(image)


def _divide_axis(length: int, cell_pixels: float, pixels: slice) -> CellAxis:
    cell_count = max(round(length / cell_pixels), 1)
    start, stop, _ = pixels.indices(length)
    first_cell, last_cell = start * cell_count // length, (stop - 1) * cell_count // length
    return CellAxis(
        length, cell_count, max(first_cell - MARGIN_CELLS, 0), min(last_cell + 1 + MARGIN_CELLS, cell_count)
    )


def _split_cells(samples: np.ndarray, axes: tuple[CellAxis, CellAxis]) -> np.ndarray:
    """Return ``samples`` with the shape (cell row, cell column, sample)."""
    height, width = (axis.sample_count for axis in axes)
    cells = samples.reshape(len(samples) // height, height, -1, width).swapaxes(1, 2)
    return cells.reshape(*cells.shape[:2], -1)


def _get_quantile(sorted_values: np.ndarray, counts: np.ndarray, fraction: float) -> np.ndarray:
    """Return a quantile of the first ``counts`` values along the last axis."""
    positions = fraction * np.maximum(counts - 1, 0)[..., None]
    lower = np.take_along_axis(sorted_values, np.floor(positions).astype(int), -1)
    upper = np.take_along_axis(sorted_values, np.ceil(positions).astype(int), -1)
    return (lower / 2 + upper / 2)[..., 0]


def _count_values(is_counted: np.ndarray) -> np.ndarray:
    return is_counted.sum(-1, np.int16).astype(int)


def _gather_neighbours(grid: np.ndarray, radius: int) -> np.ndarray:
    windows = sliding_window_view(np.pad(grid, radius, constant_values=np.nan), (2 * radius + 1,) * 2)
    return windows.reshape(*grid.shape, -1)


def _filter_median(grid: np.ndarray, radius: int) -> np.ndarray:
    """Return the median of the cells within ``radius`` that are not NaN."""
    neighbours = np.sort(_gather_neighbours(grid, radius))
    return _get_quantile(neighbours, _count_values(~np.isnan(neighbours)), 0.5)


def _find_padding(samples: np.ndarray, cells: np.ndarray, axes: tuple[CellAxis, CellAxis]) -> np.ndarray:
    """Return a mask of the squares of samples that are constant, or zero but for compression dither."""
    depths = -_get_quantile(cells, _count_values(~np.isnan(cells)), 0.16)
    tolerances = DITHER_SIGMAS * np.fmax.reduce(_gather_neighbours(depths, 1), -1)
    tolerances = tolerances.repeat(axes[0].sample_count, 0).repeat(axes[1].sample_count, 1)
    is_constant = np.zeros(samples.shape, bool)
    is_constant[1:, 1:] = (samples[1:, 1:] == samples[:-1, 1:]) & (samples[1:, 1:] == samples[1:, :-1])
    corners = erode_mask(is_constant, PADDING_SIZE) | erode_mask(np.abs(samples) <= tolerances, PADDING_SIZE)
    if not corners.any():
        return corners
    return ~erode_mask(~np.pad(corners, PADDING_SIZE), PADDING_SIZE + 2)


def _clip_cells(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the median of each sorted cell without its emission, and the spread below that median."""
    counts = _count_values(~np.isnan(cells))
    is_valid = counts >= MIN_VALID_FRACTION * cells.shape[-1]
    for _ in range(CLIP_ITERATIONS):
        medians = _get_quantile(cells, counts, 0.5)
        spreads = medians - _get_quantile(cells, counts, 0.1587)
        counts = _count_values(cells <= (medians + CLIP_SIGMAS * spreads)[..., None])
    return np.where(is_valid, medians, np.nan), np.where(is_valid & (spreads > 0), spreads, np.nan)


def _measure_negative_noise(residuals: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """Return the root mean square of each cell's negative residuals, with outliers winsorised."""
    counts = _count_values(residuals < 0) + _count_values(residuals == 0) / 2
    scores: Any = (residuals / spreads[..., None]).clip(min=-WINSOR_SIGMAS)
    squares: Any = np.fmin(scores, 0) ** 2
    noise = spreads * np.sqrt(squares.sum(-1) / counts.astype(np.float32))
    return np.where((counts >= MIN_NEGATIVE_FRACTION * residuals.shape[-1]) & (noise > 0), noise, np.nan)


def _interpolate_grid(
    grid: np.ndarray, axes: tuple[CellAxis, CellAxis], rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return the bilinear interpolation of the cells ``grid`` at the ascending ``rows`` and ``columns``."""
    result = np.empty((len(rows), len(columns)), np.float32)
    for band, weights, upper, lower in _iterate_bands(grid, axes, rows, columns):
        np.outer(weights, lower - upper, out=result[band])
        result[band] += upper
    return result


def _iterate_bands(
    grid: np.ndarray, axes: tuple[CellAxis, CellAxis], rows: np.ndarray, columns: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the ``rows`` between two rows of ``grid``, their weights, and those two at ``columns``."""
    top, bottom, row_weights = axes[0].compute_weights(rows)
    left, right, weights = axes[1].compute_weights(columns)
    for start, stop in pairwise([*np.flatnonzero(np.diff(top, prepend=-1)), len(rows)]):
        lines = np.stack([grid[..., top[start], :], grid[..., bottom[start], :]])
        left_values = lines.take(left, -1)
        upper, lower = left_values + weights * (lines.take(right, -1) - left_values)
        yield slice(start, stop), row_weights[start:stop], upper, lower
