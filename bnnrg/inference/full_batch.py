"""All the training rows in equal batches, so that working memory does not grow with their number."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bnnrg.posterior.latents import Rows
from bnnrg.xla import jit_reproducible

MONITORED_ROW_COUNT = 100


class FullBatch(NamedTuple):
    """Rows prepared once for many evaluations. The leading axis of ``rows`` and ``mask`` is the batch."""

    rows: Rows
    mask: Array | None
    """False for the rows that pad the last batch; None if there are none."""
    monitored_rows: Rows
    """The rows whose log likelihoods a sampler records for its diagnostics."""

    @classmethod
    def from_rows(cls, rows: Rows, batch_count: int, prepare: Callable, monitored_rows: Rows) -> FullBatch:
        """Return ``rows`` in ``batch_count`` batches, with ``prepare`` applied to each batch of ``x``."""
        row_count = len(jax.tree.leaves(rows)[0])
        indices = np.arange(row_count + -row_count % batch_count).reshape(batch_count, -1)
        x, y = jax.tree.map(lambda array: array[indices % row_count], rows)
        prepared, mask = (
            (jit_reproducible(partial(lax.map, prepare))(x), jax.device_put(y)),
            indices < row_count,
        )
        return cls(prepared, None if mask.all() else jnp.asarray(mask), monitored_rows)

    def compute_mean(self, function: Callable[[Rows, Any], Any], weight: Any) -> Any:
        """Return the mean of ``function(rows, row_weights)`` over batches, in which a row has ``weight``."""
        batches, batch_count = (self.rows, self.mask), len(jax.tree.leaves(self.rows)[-1]) if self.rows else 1

        def evaluate_batch(batch: Any) -> Any:
            rows, mask = batch
            return function(rows, weight * batch_count * (1 if mask is None else mask))

        def add_batch(total: Any, batch: Any) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, evaluate_batch(batch)), None

        first_batch = jax.tree.map(lambda array: array[0], batches)
        if batch_count == 1:
            return evaluate_batch(first_batch)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate_batch, first_batch))
        return jax.tree.map(lambda total: total / batch_count, lax.scan(add_batch, zeros, batches)[0])

    def compute_differentiable_mean(self, function: Callable, position: Array, weight: float) -> Array:
        """Return the mean of ``function(position, rows, row_weights)``, differentiated batch by batch."""

        @jax.custom_vjp
        def compute_value(position: Array, full_batch: FullBatch) -> Array:
            return full_batch.compute_mean(partial(function, position), weight)

        compute_value.defvjp(
            lambda position, full_batch: full_batch.compute_mean(
                partial(jax.value_and_grad(function), position), weight
            ),
            lambda gradient, scale: (scale * gradient, None),
        )
        return compute_value(position, self)
