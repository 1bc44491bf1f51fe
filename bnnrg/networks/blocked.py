"""The LeNet's convolutions in the form that suits a GPU's matrix units.

The LeNet has too few channels to fill those units. So each square block of pixels becomes one position with
many channels, and the four corners of each pooling window become output channels. Pooling is then a
maximum over channels, whose gradient needs no scatter.
"""

from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from bnnrg.networks.pooling import CORNERS, compute_pooled_size, expand_kernel, pool_corners

LAYOUT = "NHWC", "HWIO", "NHWC"


def apply_blocked_layer(x: Array, kernel: Array, bias: Array) -> Array:
    """Return the 5x5 convolution with padding 1, ReLU and 2x2 max-pool of ``x`` (image, y, x, channel)."""
    image_count, height, width, channel_count = x.shape
    block_size, window_size = (4, 2) if channel_count == 1 else (2, 3)
    outputs_per_block = block_size // 2
    pooled_height, pooled_width = map(compute_pooled_size, (height, width))
    rows, columns = (-(-size // outputs_per_block) for size in (pooled_height, pooled_width))

    block_rows, block_columns = rows + window_size - 1, columns + window_size - 1
    padding = (1, block_rows * block_size - height - 1), (1, block_columns * block_size - width - 1)
    blocks = jnp.pad(x, ((0, 0), *padding, (0, 0)))
    blocks = blocks.reshape(image_count, block_rows, block_size, block_columns, -1).swapaxes(2, 3)
    blocks = blocks.reshape(image_count, block_rows, block_columns, -1)

    matrix = expand_kernel(kernel, block_size, window_size)
    if jax.config.jax_default_matmul_precision == "highest":
        # Without TF32, cuBLAS is twice as fast as cuDNN.
        offsets = product(range(window_size), repeat=2)
        y = jnp.concatenate([blocks[:, i : i + rows, j : j + columns] for i, j in offsets], -1) @ matrix
    else:
        windows = matrix.reshape(window_size, window_size, blocks.shape[-1], -1)
        y = lax.conv_general_dilated(blocks, windows, (1, 1), "VALID", dimension_numbers=LAYOUT)

    y = _pool_channels(y, jnp.tile(bias, outputs_per_block**2))
    y = y.reshape(image_count, rows, columns, outputs_per_block, -1).swapaxes(2, 3)
    return y.reshape(image_count, rows * outputs_per_block, -1, len(bias))[:, :pooled_height, :pooled_width]


@jax.custom_vjp
def _pool_channels(y: Array, bias: Array) -> Array:
    return _pool_forward(y, bias)[0]


def _pool_forward(y: Array, bias: Array) -> tuple[Array, Array]:
    return pool_corners(jnp.split(y, 4, -1), bias)


def _pool_backward(argmax: Array, grad: Array) -> Any:
    d_y = jnp.concatenate([jnp.where(argmax == corner, grad, 0) for corner in CORNERS], -1)
    return d_y, jnp.where(argmax < 4, grad, 0).sum((0, 1, 2))


_pool_channels.defvjp(_pool_forward, _pool_backward)
