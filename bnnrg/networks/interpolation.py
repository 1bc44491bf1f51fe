"""Bilinear interpolation, in pure JAX so that it runs inside a compiled training step."""

from collections.abc import Callable
from functools import reduce

import jax.numpy as jnp
from jax import Array

from bnnrg.xla import materialize_array, take_rows


def interpolate_pixels(
    images: Array, image_indices: Array, compute_positions: Callable[[], tuple[Array, Array]]
) -> Array:
    """Return the uint8 ``images`` (image, y, x) at pixel coordinates ``(y, x) = compute_positions()``.

    ``image_indices`` holds the index of each position's image, and broadcasts against them. Interpolation is
    bilinear, with empty sky beyond the edge. The result is float32, in 0-255.
    """
    _, height, width = images.shape
    # Each word holds a square of four pixels, so that one lookup replaces four.
    line = materialize_array(lambda: jnp.asarray(images)).ravel()
    count = images.size - width - 1
    shifts = {0: 0, 1: 8, width: 16, width + 1: 24}
    words = materialize_array(
        lambda: reduce(
            jnp.add, [line[i : i + count].astype(jnp.uint32) << shift for i, shift in shifts.items()]
        )
    )

    # Computing these twice is faster than storing them.
    def compute_corners() -> tuple[Array, Array, Array, Array]:
        y, x = compute_positions()
        return y, x, jnp.clip(jnp.floor(y), 0, height - 2), jnp.clip(jnp.floor(x), 0, width - 2)

    def compute_indices() -> Array:
        _, _, top, left = compute_corners()
        return image_indices * (height * width) + (top * width + left).astype(jnp.int32)

    index = materialize_array(compute_indices)
    word = materialize_array(lambda: take_rows(words, index.ravel())).reshape(index.shape)
    y, x, top, left = compute_corners()

    def compute_weight(position: Array, pixel: Array) -> Array:
        return jnp.maximum(1 - jnp.abs(position - pixel), 0)

    a, b, c, d = ((word >> shift & 255).astype(jnp.int32).astype(jnp.float32) for shift in (0, 8, 16, 24))
    on_left, on_right = compute_weight(x, left), compute_weight(x, left + 1)
    upper, lower = a * on_left + b * on_right, c * on_left + d * on_right
    return upper * compute_weight(y, top) + lower * compute_weight(y, top + 1)
