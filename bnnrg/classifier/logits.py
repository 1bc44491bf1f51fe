"""A classifier's logits for each posterior draw, in memory that does not grow with the network's work."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bnnrg.classifier.model import Classifier
from bnnrg.errors import get_option
from bnnrg.posterior.latents import constrain_values
from bnnrg.posterior.posterior import derive_prediction_key
from bnnrg.xla import get_thread_count, is_cpu_backend, jit_optimized, materialize_array

DRAWS_PER_TASK, DRAWS_PER_PHASE = 25, 16
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 32, 256
"""A fixed multiple of the vector width, so that a source's result is bitwise independent of the others."""
IMAGES_PER_TASK = 1024
"""A task draws its weights once for this many images."""


def predict_logits(
    model: Classifier,
    get_draws: Callable[[np.ndarray], Any],
    inputs: Any,
    draws: int,
    seed: int,
    orient: bool = False,
    head: str | None = None,
) -> np.ndarray:
    """Return logits (draw, source, class) from the flat weights ``get_draws(indices)``.

    With ``orient``, each pair of draws gets the next of the network's orientations.
    """
    head, source_count = head or model.heads[0], len(jax.tree.leaves(inputs)[0])
    class_count = get_option("head", head, model.flax_network.class_counts)
    logits = np.empty((draws, source_count, class_count), jnp.result_type(float))
    if not source_count:
        return logits
    batch = CPU_BATCH_SIZE if is_cpu_backend() else GPU_BATCH_SIZE
    draws_per_task = DRAWS_PER_PHASE if model.has_orientations else DRAWS_PER_TASK
    images_per_task = IMAGES_PER_TASK // batch * batch
    key = derive_prediction_key(seed)

    def get_batch(row: int) -> Any:
        def pad_rows(array: np.ndarray) -> np.ndarray:
            part = array[row : row + batch]
            return np.pad(part, [(0, batch - len(part))] + [(0, 0)] * (part.ndim - 1))

        return jax.tree.map(pad_rows, inputs)

    def run_task(task: tuple[int, int]) -> None:
        first, start = task
        count = min(draws_per_task, draws - first)
        weights = jnp.asarray(get_draws(first + np.arange(draws_per_task)), logits.dtype)
        for row in range(start, min(start + images_per_task, source_count), batch):
            result = compiled(weights, get_batch(row), key, first, count)
            logits[first : first + count, row : row + batch] = np.asarray(result)[
                :count, : source_count - row
            ]

    # NumPyro's handlers share one global stack, so the model is traced before any thread starts.
    weights = jax.ShapeDtypeStruct((draws_per_task, model.sites.size), logits.dtype)
    compiled = _compute_draw_logits.lower(model, orient, head, weights, get_batch(0), key, 0, 0).compile()
    # A thread for each core scales better than XLA's splitting of each operation.
    with ThreadPoolExecutor(get_thread_count()) as pool:
        list(
            pool.map(
                run_task, product(range(0, draws, draws_per_task), range(0, source_count, images_per_task))
            )
        )
    return logits


@partial(jit_optimized, static_argnums=(0, 1, 2))
def _compute_draw_logits(
    model: Classifier,
    orient: bool,
    head: str,
    weights: Array,
    inputs: Any,
    key: Array,
    first: Array,
    count: Array,
) -> Array:
    prepared = model.prepare(inputs, phase=first // DRAWS_PER_PHASE if orient else 0)

    def add_draw(i: Array, logits: Array) -> Array:
        values, _ = constrain_values(
            model, model.sites.unflatten_position(materialize_array(lambda: weights[i])), prepared
        )
        dropout_key = jax.random.fold_in(key, first + i) if model.has_dropout else None
        oriented = model.orient_images(prepared, (first + i) // 2) if orient else prepared
        return logits.at[i].set(model.compute_logits(values, oriented, dropout_key, True, head))

    shape = len(weights), len(jax.tree.leaves(inputs)[0]), model.flax_network.class_counts[head]
    return lax.fori_loop(0, count, add_draw, jnp.zeros(shape))
