"""The LeNet's first two layers, computed only at the rows of a :class:`RowPlan`.

Convolution and pooling become one matrix product: a window of blocks times the kernel, repeated
once for each position that it takes in the window, and then a maximum over each four results.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bnnrg.networks.pooling import CORNERS, Layer, expand_kernel, pool_corners
from bnnrg.networks.row_plan import CHUNK_SIZE, PIXEL_BLOCK, LayerRows, RowPlan
from bnnrg.xla import materialize_array, take_rows


def apply_sparse_layers(plan: RowPlan, first: Layer, second: Layer) -> Array:
    """Return two rounds of convolution, ReLU and pooling, as (y, x, channel, image)."""
    kernel, bias = first
    matrix = expand_kernel(kernel, PIXEL_BLOCK, window_size=2)
    interior = jnp.repeat(plan.interior.reshape(-1, 4), len(bias), axis=1)
    table = _apply_layer(2, False, plan.pixels, matrix, jnp.tile(bias, 4), plan.first, interior)

    kernel, bias = second
    matrix = expand_kernel(kernel, block_size=2, window_size=3)
    table = _apply_layer(3, True, table, matrix, bias, plan.second, None)
    x = materialize_array(lambda: take_rows(table, plan.outputs.ravel())).reshape(*plan.outputs.shape, -1)
    return materialize_array(lambda: x.mT)


def _slice_chunk(array: Array, index: Array) -> Array:
    return lax.dynamic_slice_in_dim(array, index * CHUNK_SIZE, CHUNK_SIZE)


def _gather_patches(window: int, table: Array, rows: LayerRows, index: Array) -> tuple[Array, Array]:
    """Return one chunk's windows, and the rows of ``table`` that they came from."""
    offsets = np.add.outer(np.arange(window) * rows.sources.shape[2], np.arange(window)).ravel()
    sources = take_rows(rows.sources.ravel(), (_slice_chunk(rows.corners, index)[:, None] + offsets).ravel())
    return materialize_array(lambda: take_rows(table, sources)).reshape(CHUNK_SIZE, -1), sources


def _compute_table(
    window: int, table: Array, matrix: Array, bias: Array, rows: LayerRows, interior: Array | None
) -> tuple[Array, Array]:
    def compute_chunk(index: Array, tables: tuple[Array, Array]) -> tuple[Array, Array]:
        patches, _ = _gather_patches(window, table, rows, index)
        offset = bias
        if interior is not None:
            # ReLU turns minus infinity into the padding's zero.
            position = _slice_chunk(rows.corners, index) % len(interior)
            offset = take_rows(jnp.where(interior, bias, -jnp.inf), position)
        results = pool_corners(jnp.split(patches @ matrix, 4, axis=1), offset)
        return jax.tree.map(
            partial(lax.dynamic_update_slice_in_dim, start_index=index * CHUNK_SIZE, axis=0), tables, results
        )

    shape = len(rows.corners), len(bias)
    empty = jnp.zeros(shape, matrix.dtype), jnp.zeros(shape, jnp.int8)
    return lax.fori_loop(0, -(-rows.used_count // CHUNK_SIZE), compute_chunk, empty)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _apply_layer(
    window: int,
    needs_input_gradient: bool,
    table: Array,
    matrix: Array,
    bias: Array,
    rows: LayerRows,
    interior: Array | None,
) -> Array:
    return _compute_table(window, table, matrix, bias, rows, interior)[0]


def _apply_layer_forward(
    window: int,
    needs_input_gradient: bool,
    table: Array,
    matrix: Array,
    bias: Array,
    rows: LayerRows,
    interior: Array | None,
) -> tuple[Array, Any]:
    output, argmax_table = _compute_table(window, table, matrix, bias, rows, interior)
    return output, (table, matrix, rows, argmax_table)


def _apply_layer_backward(window: int, needs_input_gradient: bool, residuals: Any, grad: Array) -> Any:
    table, matrix, rows, argmax_table = residuals

    def accumulate_chunk(index: Array, totals: Any) -> Any:
        d_table, d_matrix, d_bias = totals
        patches, sources = _gather_patches(window, table, rows, index)
        argmax, d_output = _slice_chunk(argmax_table, index)[:, None], _slice_chunk(grad, index)[:, None]
        d_product = materialize_array(lambda: jnp.where(argmax == CORNERS[:, None], d_output, 0))
        d_product = d_product.reshape(CHUNK_SIZE, -1)
        if needs_input_gradient:
            d_patches = (d_product @ matrix.T).reshape(len(sources), -1)
            d_table = d_table.at[sources].add(
                d_patches, mode="promise_in_bounds", wrap_negative_indices=False
            )
        return d_table, d_matrix + d_product.T @ patches, d_bias + d_product.sum(0)

    zeros = (
        jnp.zeros_like(table) if needs_input_gradient else None,
        jnp.zeros_like(matrix.T),
        jnp.zeros_like(matrix[0]),
    )
    d_table, d_matrix, d_bias = lax.fori_loop(0, -(-rows.used_count // CHUNK_SIZE), accumulate_chunk, zeros)
    return d_table, d_matrix.T, d_bias.reshape(4, -1).sum(0), None, None


_apply_layer.defvjp(_apply_layer_forward, _apply_layer_backward)
