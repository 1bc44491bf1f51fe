"""A stamp on a polar grid, where rotating the sky is a shift along the angle.

The random distortions of training are part of the same lookup, so they cost almost nothing.
"""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bnnrg.networks.interpolation import interpolate_pixels
from bnnrg.xla import materialize_array, take_rows

RING_COUNT, ANGLE_COUNT = 32, 32
RAYS_PER_ANGLE = 3
"""Each cell averages this many lookups, so that a hot spot far from the centre is not missed."""
ANGULAR_STRIDE = 4
"""The product of the convolutions' strides: a shift by this many angles leaves the logits unchanged."""
PHASES = 0, 0.5, 0.25, 0.75
MAX_RADIUS = 70 / 150
"""The outermost radius, as a fraction of the stamp's side."""
NEIGHBOUR_RADIUS = 25 / 150
"""Emission this far out counts half towards the peak, so that a bright neighbour can't dim the galaxy."""
MIN_PEAK, MAX_BRIGHTNESS = 0.02, 2.0
GAIN = 3.0

ZOOM, ANISOTROPY, CONTRAST, ASYMMETRY = 0.35, 0.15, 0.3, 0.5
"""The largest distortions, as logarithms of factors."""
OFFSET_PIXELS, RARE_OFFSET_PIXELS = 2.0, 5.0
"""About one view in six is shifted by over 3 pixels, because catalogue positions often miss the host."""
THRESHOLD = 0.15
"""Half of the views lose what is fainter than up to this fraction of the peak, as a faint galaxy would."""


class PolarView(NamedTuple):
    cells: Array
    """(stretch, radius, angle, image). With images last, XLA's copies move whole vectors."""


def build_polar_view(stamps: Array, key: Array | None = None, phase: Array | int = 0) -> PolarView:
    """Resample stamps onto the polar grid.

    Parameters
    ----------
    stamps
        uint8 images (image, y, x).
    key
        If given, each view is distorted at random.
    phase
        Each value rotates the grid by another fraction of a cell.

    Returns
    -------
    PolarView
        The network's input.
    """
    image_count, size, _ = stamps.shape
    # Rings are half a pixel apart at the centre, where most of a small galaxy is, and 5 at the edge.
    steps = (np.arange(RING_COUNT, dtype=np.float32) + 0.5) / RING_COUNT
    radius = (MAX_RADIUS * size * (0.25 * steps + 0.75 * steps**3))[:, None, None]
    rays = (np.arange(RAYS_PER_ANGLE, dtype=np.float32) + 0.5) / RAYS_PER_ANGLE
    angle = ((np.arange(ANGLE_COUNT, dtype=np.float32) + rays[:, None]) * 2 * np.pi / ANGLE_COUNT)[
        :, None, :, None
    ]
    offset_y, offset_x = radius * np.sin(angle), radius * np.cos(angle)
    distortion = _Distortion(*materialize_array(lambda: _sample_distortion(key, image_count, phase)))

    def compute_positions() -> tuple[Array, Array]:
        centre = (size - 1) / 2
        y = distortion.yy * offset_y + distortion.yx * offset_x + (centre + distortion.y)
        return y, distortion.xy * offset_y + distortion.xx * offset_x + (centre + distortion.x)

    def compute_brightness() -> Array:
        values = interpolate_pixels(stamps, jnp.arange(image_count, dtype=jnp.int32), compute_positions) / 255
        values = reduce(jnp.add, list(jnp.where(values > distortion.threshold, values, 0))) / RAYS_PER_ANGLE
        return values * jnp.exp(distortion.asymmetry * (np.tanh(radius / 5) * np.cos(angle[0])))

    values = materialize_array(compute_brightness)
    peak = (values / (1 + (radius / (NEIGHBOUR_RADIUS * size)) ** 2)).max((0, 1))
    values = jnp.minimum(values / jnp.maximum(peak, MIN_PEAK), MAX_BRIGHTNESS)
    if key is not None:
        values = jnp.exp(distortion.contrast * jnp.log(values))
    return PolarView(materialize_array(lambda: GAIN * jnp.stack([jnp.sqrt(values), values]).astype(float)))


def orient_polar_view(view: PolarView, index: Array) -> PolarView:
    """Select one of the eight rotations and reflections that the network can distinguish.

    Parameters
    ----------
    view
        The view to orient.
    index
        The orientation, modulo 8.

    Returns
    -------
    PolarView
        The same cells in another order of angles.
    """
    angles = jnp.arange(ANGLE_COUNT)
    order = (jnp.where(index % 2, angles[::-1], angles) + index // 2 % ANGULAR_STRIDE) % ANGLE_COUNT
    rings = jnp.arange(len(view.cells) * RING_COUNT)[:, None]
    rows = materialize_array(lambda: rings * ANGLE_COUNT + order).ravel()
    cells = materialize_array(lambda: take_rows(view.cells.reshape(-1, view.cells.shape[-1]), rows))
    return PolarView(cells.reshape(view.cells.shape))


class _Distortion(NamedTuple):
    """One value of each for each image. The first four are a matrix."""

    yy: Array
    yx: Array
    xy: Array
    xx: Array
    y: Array
    x: Array
    threshold: Array
    contrast: Array
    asymmetry: Array


def _sample_distortion(key: Array | None, image_count: int, phase: Array | int) -> Array:
    shape = 9, image_count
    uniform = jnp.zeros(shape) if key is None else jax.random.uniform(key, shape, minval=-1)
    rotation, mirror, zoom, anisotropy, y, x, threshold, contrast, asymmetry = uniform
    angle = jnp.pi * (rotation + 2 / ANGLE_COUNT * jnp.array(PHASES)[phase % len(PHASES)])
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    scale_y = jnp.where(mirror < 0, -1, 1) * jnp.exp(ZOOM * zoom - ANISOTROPY * anisotropy)
    scale_x = jnp.exp(ZOOM * zoom + ANISOTROPY * anisotropy)
    y, x = (OFFSET_PIXELS * offset + RARE_OFFSET_PIXELS * offset**15 for offset in (y, x))
    distortion = _Distortion(
        *(cos * scale_y, -sin * scale_x, sin * scale_y, cos * scale_x),
        *(y, x),
        THRESHOLD * jnp.maximum(threshold, 0) ** 2,
        jnp.exp(CONTRAST * contrast),
        ASYMMETRY * asymmetry,
    )
    return jnp.stack(distortion).astype(jnp.float32)
