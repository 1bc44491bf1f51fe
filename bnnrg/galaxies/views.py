"""The network's inputs: a view of each galaxy in its own frame, and its profile about each anchor.

An anchor is a position near which the host may lie: the galaxy's centre, a peak, or a known candidate. All
inputs are integrals over the sky in units of the beam, so they do not depend on the size or orientation of
the pixels.
"""

import math
from typing import NamedTuple

import numpy as np

from bnnrg.galaxies.clouds import Clouds, Frames, compute_frames, compute_signal

VIEW_SHAPE = 16, 8
MIN_KERNEL_SIGMA = 0.2
CENTRE_COUNT, BRIGHT_PEAK_COUNT, CENTRAL_PEAK_COUNT = 2, 3, 2
ANCHOR_COUNT = CENTRE_COUNT + BRIGHT_PEAK_COUNT + CENTRAL_PEAK_COUNT + 1
"""The last anchor is the known host, if there is one."""
MIN_ANCHOR_PROMINENCE = 0.5
RING_COUNT = 6
CORE_SIGMA, CORE_WINDOW_COUNT = 0.3, 3
"""The width of the first Gaussian window about an anchor. Each further one is twice as wide."""
MAX_EXPONENT = 20
"""This floor keeps products of Gaussians out of the subnormal range, where arithmetic is slow."""
MORPHOLOGY_FEATURES = (
    "length in beams",
    "width in beams",
    "peak signal-to-noise ratio",
    "flux relative to the peak",
    "area",
    "count of peaks",
    "width of the peak",
)
VIEW_SIZE, ANCHOR_SIZE = 151, 92


class Views(NamedTuple):
    """The inputs of a batch of galaxies."""

    images: np.ndarray
    """(galaxy, ``VIEW_SIZE``). The last columns are ``MORPHOLOGY_FEATURES``."""
    anchor_features: np.ndarray
    """(galaxy, anchor, ``ANCHOR_SIZE``)"""
    anchor_positions: np.ndarray
    """(galaxy, anchor, 2), in beams in the galaxy's frame."""
    anchor_scales: np.ndarray
    """(galaxy, anchor): the typical distance to the host, or 0 for an anchor that the galaxy lacks."""


def build_views(clouds: Clouds, hosts: np.ndarray) -> tuple[Views, Frames]:
    """Return the inputs for ``clouds`` and their complex ``hosts`` (galaxy, 1) or NaN, and their frames."""
    signal, peaks = compute_signal(clouds.snr)
    frames = compute_frames(clouds.positions, signal, clouds.areas)
    positions = frames.map_to_frame(clouds.positions)
    fluxes, roots = signal * clouds.areas, np.sqrt(signal) * clouds.areas
    y, x = np.ascontiguousarray(positions.real), np.ascontiguousarray(positions.imag)
    prominences = clouds.prominences * (signal > 0)
    prominences[:, 0] = clouds.snr[:, 0]

    anchors, anchor_prominences = _select_anchors(positions, signal, fluxes, prominences, frames)
    anchors = np.hstack([anchors, np.nan_to_num(frames.map_to_frame(hosts.astype(np.complex64)))])
    is_centre = np.arange(ANCHOR_COUNT) < CENTRE_COUNT
    is_valid = is_centre | (anchor_prominences > 0)
    is_valid[:, -1:] = np.isfinite(hosts)
    # Only the anchors that exist are measured; a point source has three.
    rows, columns = np.argwhere(is_valid).T
    profiles = _measure_profiles(
        y[rows] - anchors.real[rows, columns, None],
        x[rows] - anchors.imag[rows, columns, None],
        np.stack([signal * signal * fluxes, fluxes, roots]).take(rows, 1),
    )
    features = np.zeros((len(signal), ANCHOR_COUNT, ANCHOR_SIZE), np.float32)
    features[rows, columns, :-8] = profiles
    features[..., -8:-4] = 2 * np.eye(4)[[0, 1, *[2] * (ANCHOR_COUNT - 3), 3]]
    features[..., -4] = np.arcsinh(3 * anchors.real / frames.half_lengths)
    features[..., -3] = np.arcsinh(3 * anchors.imag / frames.half_widths)
    features[..., -2] = np.arcsinh(3 * np.abs(anchors) / frames.half_lengths)
    features[..., -1] = 0.5 * np.log1p(np.minimum(anchor_prominences, peaks))

    morphology = [
        1.5 * np.log(frames.half_lengths) - 2,
        2 * np.log(frames.half_widths) - 1.5,
        0.7 * np.log(peaks) - 2.3,
        np.log(fluxes.sum(1, keepdims=True)) - 1,
        np.log(roots.sum(1, keepdims=True)) - 1.5,
        np.log((prominences > 2).sum(1, keepdims=True).clip(1), dtype=np.float32),
        features[:, CENTRE_COUNT, -9, None],
    ]
    images = np.concatenate([*_render_images(y, x, fluxes, frames, clouds.areas[:, :1]), *morphology], 1)
    scales = np.where(is_centre, 0.1 * frames.half_lengths, np.float32(0.2)) * is_valid
    return Views(images, features, np.stack([anchors.real, anchors.imag], -1), scales), frames


def _render_images(
    y: np.ndarray,
    x: np.ndarray,
    fluxes: np.ndarray,
    frames: Frames,
    point_areas: np.ndarray,
) -> list[np.ndarray]:
    """Return the flat image with a square-root stretch, and its profile along the major axis."""
    kernels = []
    min_sigmas = np.maximum(MIN_KERNEL_SIGMA, 0.5 * np.sqrt(point_areas))
    for values, extents, count in zip(
        (y, x), (frames.half_lengths, frames.half_widths), VIEW_SHAPE, strict=True
    ):
        scales = 2**0.5 * np.maximum(extents / count, min_sigmas)
        cells = np.linspace(-1, 1, count, dtype=np.float32)[:, None, None] * (extents / scales)
        offsets = values / scales - cells
        kernels.append(_compute_gaussian(np.square(offsets, out=offsets), -1))
    kernels[1] *= fluxes
    image = kernels[0].swapaxes(0, 1) @ kernels[1].transpose(1, 2, 0)
    image /= image.max((1, 2), keepdims=True)
    profile = image.sum(2)
    return [
        2 * np.sqrt(image).reshape(len(image), -1) - 0.5,
        2 * profile / profile.max(1, keepdims=True) - 0.7,
    ]


def _compute_gaussian(squares: np.ndarray, factor: float) -> np.ndarray:
    """Return ``exp(factor * squares)`` for a negative ``factor``, in the memory of ``squares``."""
    squares *= factor
    return np.exp(squares.clip(-MAX_EXPONENT, 0, out=squares), out=squares)


def _select_anchors(
    positions: np.ndarray, signal: np.ndarray, fluxes: np.ndarray, prominences: np.ndarray, frames: Frames
) -> tuple[np.ndarray, np.ndarray]:
    """Return the anchors (galaxy, anchor), and the prominence of those that are peaks."""
    rows = np.arange(len(signal))[:, None]
    is_available, selected, selected_prominences = prominences > MIN_ANCHOR_PROMINENCE, [], []
    centrality = 1 / (1 + np.abs(positions) / frames.half_lengths)
    for scores in [signal] * BRIGHT_PEAK_COUNT + [centrality] * CENTRAL_PEAK_COUNT:
        selected.append(columns := (scores * is_available).argmax(1, keepdims=True))
        selected_prominences.append(prominences[rows, columns] * is_available[rows, columns])
        is_available[rows, columns] = False
    peaks, peak_prominences = positions[rows, np.hstack(selected)], np.hstack(selected_prominences)

    # One step of mean shift gives a peak's position to a fraction of a pixel.
    galaxies, columns = np.nonzero(peak_prominences)
    centres = peaks[galaxies, columns, None]
    y, x = positions.real[galaxies] - centres.real, positions.imag[galaxies] - centres.imag
    weights = _compute_gaussian(y * y + x * x, -0.5 / 0.45**2) * (signal * fluxes)[galaxies]
    shifts = np.vecdot(weights, y) + 1j * np.vecdot(weights, x)
    peaks[galaxies, columns] += shifts / (weights.sum(1) + 1e-20)
    centroids = (fluxes * positions).sum(1, keepdims=True) / fluxes.sum(1, keepdims=True)
    anchors = np.hstack([np.zeros_like(centroids), centroids, peaks])
    return anchors, np.pad(peak_prominences, ((0, 0), (CENTRE_COUNT, 1)))


def _sum_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the sums (anchor, i, j) of ``first[i] * second[j]``. BLAS is slower for matrices this thin."""
    return np.vecdot(first.swapaxes(0, 1)[:, :, None], second.swapaxes(0, 1)[:, None])


def _measure_profiles(y: np.ndarray, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return measurements about the origin. ``weights`` (3, anchor, point) are powers 3, 1 and 1/2."""
    # These arrays are most of a prediction's work, so they are updated in place.
    squares = y * y + x * x
    radii, softened_radii = np.sqrt(squares), np.sqrt(squares + 0.1)
    ones, cos, sin, cos_2, sin_2 = harmonics = np.empty((5, *y.shape), np.float32)
    ones[:] = 1
    np.divide(y, softened_radii, out=cos)
    np.divide(x, softened_radii, out=sin)
    np.multiply(cos + sin, cos - sin, out=cos_2)
    np.multiply(cos + cos, sin, out=sin_2)

    windows = np.empty((CORE_WINDOW_COUNT, *y.shape), np.float32)
    gaussian = _compute_gaussian(squares, -0.5 / (CORE_SIGMA * 2 ** (CORE_WINDOW_COUNT - 1)) ** 2)
    for index in reversed(range(CORE_WINDOW_COUNT)):
        np.multiply(gaussian, weights[1], out=windows[index])
        if index:
            # The fourth power of a Gaussian is half as wide.
            gaussian.clip(math.exp(-MAX_EXPONENT / 4), 1, out=gaussian)
            np.square(np.square(gaussian, out=gaussian), out=gaussian)
    core, totals = _sum_products(windows, harmonics), _sum_products(weights[1:], harmonics[:3])
    fluxes = core[..., 0] + 1e-3
    dipoles, quadrupoles = np.hypot(core[..., 1], core[..., 2]), np.hypot(core[..., 3], core[..., 4])
    columns = [
        *_measure_sides(y, radii, sin, weights),
        3 * totals[..., 1:] / totals[..., :1],
        4 * dipoles / fluxes,
        6 * quadrupoles / fluxes,
        0.7 * np.log(fluxes[:, :1]) + 2,
        4 * fluxes[:, :1],
        2 * np.log(fluxes[:, 2:] / fluxes[:, 1:2]) - 1,
        3 * np.sqrt(core[:, 1:, 0] / totals[:, :1, 0]) - 1.3,
        np.minimum(4 * np.log(fluxes[:, 1:2] / fluxes[:, :1]) - 3, 5),
    ]
    return np.hstack([column.reshape(len(y), -1) for column in columns])


def _measure_sides(
    y: np.ndarray, radii: np.ndarray, sin: np.ndarray, weights: np.ndarray
) -> list[np.ndarray]:
    """Return the radial profiles of the two sides, each to its own extent, as the FR classes are defined."""
    is_ahead, visible_radii = (y > 0).astype(np.float32), radii * (weights[1] > 0)
    ahead_radii = visible_radii * is_ahead
    extents = np.stack([ahead_radii.max(1), (visible_radii - ahead_radii).max(1)], 1).clip(0.7)
    spacings = extents / (RING_COUNT - 1)
    ring_numbers = radii / (spacings[:, 1:] + is_ahead * (spacings[:, :1] - spacings[:, 1:]))
    # The difference of two successive ramps interpolates linearly between rings.
    rings = np.arange(1, RING_COUNT + 1, dtype=np.float32)[:, None, None] - ring_numbers
    rings.clip(0, 1, out=rings)
    for index in range(RING_COUNT - 1, 0, -1):
        rings[index] -= rings[index - 1]
    ahead, behind = terms = np.empty((2, 5, *y.shape), np.float32)
    shares = (2 * y + 0.5).clip(0, 1)
    np.subtract(weights, np.multiply(weights, shares, out=ahead[:3]), out=behind[:3])
    np.multiply(np.multiply(terms[:, 2], sin, out=terms[:, 3]), sin, out=terms[:, 4])
    moments = _sum_products(rings, terms.reshape(-1, *y.shape)).reshape(len(y), RING_COUNT, 2, -1)
    cubes, fluxes, areas, offsets, widths = np.moveaxis(moments, -1, 0)
    brightness = np.sqrt(cubes / (fluxes + 1e-4))
    peaks = brightness.max(1, keepdims=True) + 1e-4
    total_fluxes, total_areas = (values.sum(1, keepdims=True) + 1e-4 for values in (fluxes, areas))
    return [
        3 * brightness / peaks - 1.5,
        4 * np.sqrt(fluxes / total_fluxes) - 1.5,
        6 * areas / total_areas - 1,
        np.arcsinh(15 * offsets / total_areas),
        4 * np.sqrt(widths / total_areas) - 0.6,
        1.5 * np.log(extents) - 2,
        3 * np.sqrt(peaks) - 2,
        0.7 * np.log(total_fluxes + 0.01),
        0.7 * np.log(total_areas + 0.03) - 0.5,
    ]
