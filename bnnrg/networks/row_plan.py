"""Which positions of the LeNet's first two layers depend on any pixel that is not empty sky.

Each layer's output is a table with one row for each such position. Every other position points at
a row of one blank image, so biases and borders stay exact. Tables have room for every position and
only ``used_count`` varies, so no image can overflow one or cause a new compilation.

Layers work on square blocks. A block of 2x2 first-layer outputs needs 2x2 blocks of 4x4 pixels, and
a second-layer output needs 3x3 blocks of first-layer outputs.
"""

from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bnnrg.networks.pooling import compute_pooled_size

PIXEL_BLOCK = 4
CHUNK_SIZE = 2048
"""Rows multiplied at a time, so that their patches stay in the cache."""


class LayerRows(NamedTuple):
    """The rows that one layer computes."""

    sources: Array
    """(image, y, x): the row of the input table that holds each block."""
    corners: Array
    """For each output row, the flat index in ``sources`` of its window's first block."""
    used_count: Array


class RowPlan(NamedTuple):
    """A batch of images, prepared for the sparse layers. It does not depend on the weights."""

    pixels: Array
    """(block, 16): the input table of the first layer."""
    first: LayerRows
    interior: Array
    """(y, x, 4): which of a block's first-layer outputs are not the second layer's zero padding."""
    second: LayerRows
    outputs: Array
    """(y, x, image): the row of the second layer's table that holds each position."""


@jax.custom_jvp
@jax.jit
def plan_rows(images: Array) -> RowPlan:
    """Return the plan of ``images`` (image, y, x), whose minimum is taken as empty sky."""
    # Without the barrier, XLA plans constant images itself, slowly, while it compiles.
    images = lax.optimization_barrier(images)
    sky = images.min()
    images = jnp.pad(images, ((0, 1), (0, 0), (0, 0)), constant_values=sky)
    pixels = _split_into_blocks(images)
    emission = _split_into_blocks(images != sky).any(-1)

    sources = jnp.arange(emission.size, dtype=jnp.int32).reshape(emission.shape)
    active = _dilate_mask(emission, 2)
    first, first_outputs = _compact_rows(active, sources)
    second, second_outputs = _compact_rows(_dilate_mask(active, 3), first_outputs)

    def get_interior_mask(axis: int) -> np.ndarray:
        position = 2 * np.arange(emission.shape[axis])[:, None] + (-1, 0)
        return (position >= 0) & (position < compute_pooled_size(images.shape[axis]))

    interior = get_interior_mask(1)[:, None, :, None] & get_interior_mask(2)[None, :, None, :]
    return RowPlan(
        pixels.reshape(-1, PIXEL_BLOCK**2),
        first,
        jnp.asarray(interior.reshape(*interior.shape[:2], 4)),
        second,
        second_outputs[:-1].transpose(1, 2, 0),
    )


@plan_rows.defjvp
def _refuse_image_gradients(primals: Any, tangents: Any) -> Any:
    # Skipped pixels would silently get a gradient of zero.
    raise NotImplementedError("gradients with respect to images need LeNet(convolution='dense')")


def _split_into_blocks(images: Array) -> Array:
    """Return (image, y, x) as (image, block y, block x, pixel), with both layers' zero padding."""
    image_count, height, width = images.shape
    block_rows, block_columns = (
        compute_pooled_size(compute_pooled_size(size)) + 3 for size in (height, width)
    )
    padding = (0, 0), (3, PIXEL_BLOCK * block_rows - height - 3), (3, PIXEL_BLOCK * block_columns - width - 3)
    blocks = jnp.pad(images, padding).reshape(
        image_count, block_rows, PIXEL_BLOCK, block_columns, PIXEL_BLOCK
    )
    return blocks.transpose(0, 1, 3, 2, 4).reshape(image_count, block_rows, block_columns, -1)


def _dilate_mask(active: Array, window: int) -> Array:
    _, height, width = active.shape
    active = reduce(jnp.logical_or, [active[:, i : height - window + 1 + i] for i in range(window)])
    return reduce(jnp.logical_or, [active[:, :, i : width - window + 1 + i] for i in range(window)])


def _compact_rows(active: Array, sources: Array) -> tuple[LayerRows, Array]:
    """Number the active positions, and return the row that holds each position's output."""
    image_count, height, width = active.shape
    # The blank image, which is last, is uniform inside its border: nine positions describe it.
    representative_y, representative_x = (
        np.r_[0, np.ones(size - 2, int), size - 1] for size in (height, width)
    )
    computed = active.at[-1].set(
        np.outer(representative_y == np.arange(height), representative_x == np.arange(width))
    )

    # A product with a triangle of ones is a much faster cumulative sum along short lines.
    within_line = computed.reshape(-1, width).astype(jnp.float32) @ np.tri(width, dtype=np.float32).T
    within_line = within_line.astype(jnp.int32)
    line_ends = jnp.cumsum(within_line[:, -1], dtype=jnp.int32)
    row = (within_line + (line_ends - within_line[:, -1] - 1)[:, None]).reshape(active.shape)

    capacity = -(-active.size // CHUNK_SIZE) * CHUNK_SIZE
    corner = jnp.arange(sources.size, dtype=jnp.int32).reshape(sources.shape)[:image_count, :height, :width]
    slot = jnp.where(computed, row, capacity)
    corners = jnp.zeros(capacity, jnp.int32).at[slot.ravel()].set(corner.ravel(), mode="drop")
    return LayerRows(sources, corners, line_ends[-1]), jnp.where(
        computed, row, row[-1][representative_y][:, representative_x]
    )
