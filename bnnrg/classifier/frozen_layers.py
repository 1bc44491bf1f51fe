"""A classifier's objective when only some sites are inferred. Earlier layers run once, before the fit."""

import copy
import math
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bnnrg import xla
from bnnrg.classifier.defaults import build_last_layer_defaults
from bnnrg.classifier.flax_network import PreparedImages
from bnnrg.classifier.objective import ClassifierObjective
from bnnrg.inference.basis import MAX_BASIS_SIZE
from bnnrg.inference.full_batch import MONITORED_ROW_COUNT, FullBatch
from bnnrg.posterior.latents import Rows, Values, constrain_values

VIEW_COUNT = 16
"""The number of augmented views of each image."""
BATCH_SIZE = 50
MAX_CACHED_VALUES = 2**27
EPOCHS_PER_CHUNK = 25


class FeatureObjective(ClassifierObjective):
    """``train`` holds the inputs (row, view, ...) of ``layer``. A row's likelihood is its views' mean."""

    is_slow_in_loops = False

    def __init__(
        self, objective: ClassifierObjective, layer: str, features: Any, monitored_rows: Rows
    ) -> None:
        vars(self).update(vars(objective))
        self.layer, self.train, self.copy_count = layer, (features, objective.train[1]), features.shape[1]
        self.monitored_rows, self.augment_rows = monitored_rows, None
        if self.sites.size <= MAX_BASIS_SIZE:
            self.defaults = build_last_layer_defaults(objective.defaults)

    @property
    def example_rows(self) -> Rows:
        return self._flatten_views(self.slice_rows(slice(1)))

    def sample_batch(self, key: Array | None, indices: Array | None, weight: float) -> tuple[Rows, Any]:
        if indices is None:
            return self._flatten_views(self.train), weight / self.copy_count
        rows = indices % self.row_count
        views = 0 if key is None else jax.random.randint(key, rows.shape, 0, self.copy_count)
        labels = jax.tree.map(lambda array: array[rows], self.train[1])
        features = PreparedImages(self.train[0][rows, views], layer=self.layer)
        return (features, labels), jnp.where(indices < self.row_count, weight, 0)

    def sample_search_rows(self, key: Array) -> tuple[Rows, float]:
        return self.sample_batch(None, None, 1.0)

    def get_max_epochs_per_chunk(self, batch_count: int) -> int:
        return max(EPOCHS_PER_CHUNK // batch_count, super().get_max_epochs_per_chunk(batch_count))

    def fix_augmentation(self, key: Array, copy_count: int) -> Self:
        return self

    def _build_full_batch(self) -> FullBatch:
        rows = jax.tree.map(lambda array: array[None], self._flatten_views(self.train))
        return FullBatch(rows, None, self.monitored_rows)

    def _flatten_views(self, rows: Rows) -> Rows:
        features, labels = rows
        return (
            PreparedImages(features.reshape(-1, *features.shape[2:]), layer=self.layer),
            jax.tree.map(lambda array: array.repeat(self.copy_count, 0), labels),
        )


def freeze_layers(
    objective: ClassifierObjective, patterns: str | Iterable[str], rotation_count: int, seed: int
) -> ClassifierObjective:
    """Return the objective of the sites in ``patterns``. A ``rotation_count`` over 1 sets the views."""
    model = objective.classifier
    names = [name for name in model.sites.match_names(patterns) if name in objective.sites.shapes]
    if len(names) == len(objective.sites.shapes):
        return objective
    # Batch normalisation uses the stored statistics of the start, like any other fixed site.
    frozen = copy.copy(objective)
    frozen.model, frozen.sites, frozen.embedding, frozen.estimates_statistics = (
        model,
        model.sites,
        None,
        False,
    )
    frozen.fix_sites(names)
    layer = next((name for name in model.shapes if name in names), "").rpartition(".")[0]
    view_count = rotation_count if rotation_count > 1 else VIEW_COUNT if objective.is_augmented else 1
    if not layer or model.has_dropout:
        return frozen

    values = xla.jit_unoptimized(partial(_sample_values, frozen))(jax.random.PRNGKey(0))

    def compute_features(values: Values, inputs: Any, key: Array | None) -> Any:
        return model.flax_network.compute_layer_inputs(values, frozen.prepare_inputs(inputs, key), layer)

    def select_rows(rows: Any, start: int) -> Any:
        return jax.tree.map(lambda array: array.take(range(start, start + BATCH_SIZE), 0, mode="wrap"), rows)

    inputs = select_rows(frozen.train[0], 0)
    shape = getattr(jax.eval_shape(compute_features, values, inputs, None), "shape", ())
    single_input = jax.tree.map(lambda array: array[:1], inputs)
    if not shape or jax.eval_shape(compute_features, values, single_input, None).shape != (1, *shape[1:]):
        return frozen
    if frozen.row_count * view_count * math.prod(shape[1:]) > MAX_CACHED_VALUES:
        return frozen
    compiled = xla.jit_optimized(compute_features)

    def compute_all_features(inputs: Any, key: Array | None) -> np.ndarray:
        row_count = len(jax.tree.leaves(inputs)[0])
        batches = [
            compiled(
                values, select_rows(inputs, start), None if key is None else jax.random.fold_in(key, start)
            )
            for start in range(0, row_count, BATCH_SIZE)
        ]
        return np.concatenate(batches)[:row_count]

    # A skip connection or a shared layer makes the logits depend on more than this layer's input.
    @xla.jit_unoptimized
    def compute_both_logits(inputs: Any, features: Array) -> list[Values]:
        other_values = _sample_values(frozen, jax.random.PRNGKey(1))
        return [
            model.flax_network.compute_logits(other_values, prepared, None, False)
            for prepared in (model.prepare(inputs), PreparedImages(features, layer=layer))
        ]

    probe = jax.tree.map(lambda array: array[:4], inputs)
    expected, actual = compute_both_logits(probe, compute_all_features(probe, None))
    if not all(np.allclose(actual[head], expected[head], rtol=1e-3, atol=1e-3) for head in expected):
        return frozen

    keys = jax.random.split(jax.random.fold_in(jax.random.PRNGKey(seed), view_count), view_count)
    views = [compute_all_features(frozen.train[0], key if objective.is_augmented else None) for key in keys]
    inputs, labels = jax.tree.map(
        lambda array: array[:MONITORED_ROW_COUNT], frozen.validation or frozen.train
    )
    monitored_rows = PreparedImages(compute_all_features(inputs, None), layer=layer), labels
    return FeatureObjective(frozen, layer, np.stack(views, 1), monitored_rows)


def _sample_values(objective: ClassifierObjective, key: Array) -> Values:
    """Return the network's variables: the fixed ones, and random values of the inferred ones."""
    assert objective.embedding is not None
    (sites, indices, position), model = objective.embedding, objective.classifier
    position = jnp.asarray(position).at[indices].set(0.1 * jax.random.normal(key, indices.shape))
    values, _ = constrain_values(model, sites.unflatten_position(position), *objective.example_rows)
    return model.select_variables(values)
