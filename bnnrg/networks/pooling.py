"""What the fast convolutions share: a convolution and its 2x2 max-pool as one matrix product."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

type Layer = tuple[Array, Array]
"""A convolution's kernel and bias."""

CORNERS = np.arange(4, dtype=np.int8)


def compute_pooled_size(size: int) -> int:
    """Return the side of an image of side ``size`` after a 5x5 convolution with padding 1 and a 2x2 pool."""
    return (size - 2) // 2


def pool_corners(corners: Sequence[Array], bias: Array) -> tuple[Array, Array]:
    """Return ``relu(max(corners) + bias)``, and the first largest corner's index, or 4 if ReLU is off."""
    a, b, c, d = corners
    maximum = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
    activation = jnp.maximum(maximum + bias, 0)
    argmax = jnp.where(a == maximum, 0, jnp.where(b == maximum, 1, jnp.where(c == maximum, 2, 3)))
    return activation, jnp.where(activation > 0, argmax, 4).astype(jnp.int8)


def expand_kernel(kernel: Array, block_size: int, window_size: int) -> Array:
    """Return ``kernel`` repeated at each position that it takes in a square window of square blocks.

    The matrix maps (block, position in the block, channel) to (pool corner, pooled output, channel).
    """
    position, output, corner, tap = np.ogrid[: window_size * block_size, : block_size // 2, :2, : len(kernel)]
    selector = (position == 2 * output + corner + tap).astype(kernel.dtype)
    selector = selector.reshape(window_size, block_size, *selector.shape[1:])
    matrix = jnp.einsum("aiopt,bjqrs,tscd->abijcproqd", selector, selector, kernel)
    return matrix.reshape((window_size * block_size) ** 2 * kernel.shape[2], -1)
