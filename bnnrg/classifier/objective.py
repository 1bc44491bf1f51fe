"""The objective of a classifier: images, their augmentation and the validation scores."""

import copy
import math
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.infer import init_to_value

from bnnrg import metrics, xla
from bnnrg.classifier.augmentation import apply_augmentation, augment_dataset
from bnnrg.classifier.defaults import build_defaults
from bnnrg.classifier.flax_network import PreparedImages
from bnnrg.classifier.model import Classifier
from bnnrg.classifier.posterior import ClassifierPosterior, ClassifierProvenance
from bnnrg.classifier.shift import ShiftDetector
from bnnrg.classifier.usage import Usage, UsedGalaxies
from bnnrg.datasets import Splits
from bnnrg.datasets.dataset import FR_CLASSES, IMAGES_KEY, Dataset, convert_to_dataset
from bnnrg.datasets.identity import GalaxyIdentities
from bnnrg.errors import InputError, InputWarning
from bnnrg.inference.full_batch import MONITORED_ROW_COUNT, FullBatch
from bnnrg.inference.objective import Embedding, Objective
from bnnrg.posterior.approximations import Approximation, Samples
from bnnrg.posterior.latents import Model, Rows, Sites, Values, constrain_values, get_initial_values
from bnnrg.posterior.posterior import History, Posterior

IMAGES_PER_CHUNK = 3000
"""XLA maps new working memory for each compiled call, which costs as much as 100 images do."""
VALIDATION_BATCH_SIZE = 50
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 52, 1024
"""For the full-batch gradient."""
MAX_RELATIVE_ERROR = 0.8
"""The fraction of the majority-class error that a fit must be below. On 150 images, chance seldom is."""
HYPERPARAMETER_PRECISION = 10.0
STATISTICS_BATCH_SIZE, STATISTICS_BATCH_COUNT = 50, 16
"""Batch statistics are averaged over this many batches, in all or among a sampler's draws."""
MIN_VARIANCE = 1e-12


class ClassifierObjective(Objective):
    """A classifier and its ``data``: splits, a data set or ``(images, labels)``.

    With ``start``, the fit begins from that posterior's weights. ``augment`` is the method's setting.
    """

    has_augmentation = True

    def __init__(
        self, model: Classifier, data: Any, start: Any = None, augment: bool | Callable = True
    ) -> None:
        self.classifier, self.splits = model, _convert_to_splits(model, data)
        self.dataset, validation = self.splits.train, self.splits.validation
        _check_classes(model, self.splits)
        self.estimates_statistics = bool(model.flax_network.statistic_shapes)
        validation = self._mix_rows(validation[validation.has_single_class])
        validation_rows = (
            (validation.get_inputs(), validation.map_labels(self.dataset.class_names))
            if len(validation)
            else None
        )
        super().__init__(
            model, model.sites, self._build_rows(self.dataset), validation_rows, len(self.dataset)
        )
        if self.estimates_statistics:
            self.model = model.run_training_model
            self.sites = Sites.from_model(self.model, *self.example_rows)
            position = np.zeros(model.sites.size, jnp.result_type(float))
            self.embedding = Embedding(model.sites, np.arange(self.sites.size), position)
        self.start, self.is_augmented = start, bool(augment)
        self.augment_rows = augment if callable(augment) else None
        self.is_stochastic = model.has_dropout
        self.defaults = build_defaults(model.network, self.row_count, start is not None)
        if start is not None:
            self.initial_values = self._transfer_weights(start)

    @property
    def example_rows(self) -> Rows:
        return self.slice_rows(slice(1))

    @property
    def curvature_sites(self) -> list[str]:
        has_fixed_weights = not self.sites.shapes.keys() >= self.classifier.shapes.keys()
        return list(self.sites.shapes) if has_fixed_weights else self.classifier.last_layer

    def get_prior(self, site: str) -> Distribution | None:
        prior = self.classifier.priors.get(site)
        return prior if isinstance(prior, Distribution) else None

    def get_initial_precision(self, site: str, data_precision: float) -> Any:
        shapes, names = self.classifier.sites.shapes, list(self.classifier.sites.shapes)
        if site in self.classifier.shapes:
            return super().get_initial_precision(site, data_precision)
        # A hyperparameter is sampled just before its weights. Each of them adds about 2 for a log scale.
        weight_site = next(name for name in names[names.index(site) :] if name in self.classifier.shapes)
        return HYPERPARAMETER_PRECISION + 2 * math.prod(shapes[weight_site]) / math.prod(shapes[site])

    def _sample_default_position(self, key: Array) -> Values:
        return get_initial_values(self.model, self.classifier.init_strategy(key), key, *self.example_rows)

    def _list_dependent_sites(self) -> Collection[str]:
        has_hyperpriors = not all(
            isinstance(prior, Distribution) for prior in self.classifier.priors.values()
        )
        return super()._list_dependent_sites() if has_hyperpriors else ()

    def embed_approximation(self, approximation: Approximation) -> Approximation:
        """Return the distribution of all the sites. Batch statistics are measured for each sample."""
        if not self.estimates_statistics:
            return super().embed_approximation(approximation)
        assert self.embedding is not None
        measure = partial(self.compile_function(_measure_statistics), self.train)
        keys = jax.random.split(jax.random.PRNGKey(0), STATISTICS_BATCH_COUNT)
        if isinstance(approximation, Samples):
            keys = keys[: max(len(keys) // approximation.count, 4)]
            statistics = [
                self._average_statistics([measure(position, key) for key in keys])
                for position in approximation.values.reshape(approximation.count, -1)
            ]
            shape = *approximation.values.shape[:2], -1
            return Samples(np.concatenate([approximation.values, np.reshape(statistics, shape)], -1))
        draws = approximation.sample_draws(np.arange(len(keys)), 0)
        statistics = [self._average_statistics(list(map(measure, draws, keys, strict=True)))]
        return approximation.embed_latents(
            self.embedding.indices, np.hstack([approximation.mean, *statistics])
        )

    def _average_statistics(self, batches: list[Values]) -> np.ndarray:
        """Return the mean of the ``batches``' statistics, as flat unconstrained latents."""
        parts = []
        for name in self.classifier.flax_network.statistic_shapes:
            mean = np.mean([batch[name] for batch in batches], 0).ravel()
            parts.append(np.log(mean.clip(MIN_VARIANCE)) if name.endswith(".var") else mean)
        return np.concatenate(parts)

    def prepare_inputs(self, inputs: Any, key: Array | None) -> PreparedImages:
        """Return ``inputs`` as the network takes them. With a ``key``, they are augmented."""
        if key is None or self.augment_rows is None:
            return self.classifier.prepare(inputs, key)
        augment = partial(apply_augmentation, self.augment_rows, key)
        if isinstance(inputs, Mapping):
            return self.classifier.prepare({**inputs, IMAGES_KEY: augment(inputs[IMAGES_KEY])})
        return self.classifier.prepare(augment(inputs))

    def check_batch_size(self, batch_size: int) -> None:
        """A network has no latent for each row, so any batch size works."""

    def sample_row_order(self, key: Array, batch_size: int) -> Array:
        # A network is slow to compile, so a short last batch is padded with rows of weight 0.
        order = super().sample_row_order(key, batch_size)
        return jnp.concatenate([order, self.row_count + order[: -self.row_count % batch_size]])

    def sample_batch(self, key: Array | None, indices: Array | None, weight: float) -> tuple[Rows, Any]:
        (inputs, labels), _ = super().sample_batch(
            None, None if indices is None else indices % self.row_count, weight
        )
        weights = weight if indices is None else jnp.where(indices < self.row_count, weight, 0)
        return (self.prepare_inputs(inputs, key), labels), weights

    def get_max_epochs_per_chunk(self, batch_count: int) -> int:
        return IMAGES_PER_CHUNK // self.row_count

    def compute_validation_scores(self, model: Model, key: Array | None) -> dict[str, Array]:
        assert self.validation is not None
        inputs, labels = self.validation
        batch_count = -(-len(labels) // VALIDATION_BATCH_SIZE)
        indices = np.arange(len(labels) + -len(labels) % batch_count).reshape(batch_count, -1) % len(labels)
        keys = None if key is None else jax.random.split(key, batch_count)

        def compute_logits(batch: tuple[Array, Array | None]) -> Array:
            return handlers.trace(model).get_trace(self.prepare_inputs(*batch))["logits"]["value"]

        logits = lax.map(compute_logits, (jax.tree.map(lambda array: array[indices], inputs), keys))
        probs = jax.nn.softmax(jnp.concatenate(logits)[: len(labels)])
        return {
            "validation_loss": metrics.nll(probs, labels),
            "validation_error": metrics.error(probs, labels),
        }

    def check_validation_scores(self, name: str, history: History) -> tuple[str, ...]:
        if self.validation is None:
            return ()
        errors, labels = history["validation_error"], self.validation[1]
        # Of several chains, the worst counts.
        error = errors[-max(len(errors) // 10, 1) :].mean(0).max()
        majority_error = 1 - np.bincount(labels).max() / len(labels)
        if error < MAX_RELATIVE_ERROR * majority_error or not majority_error:
            return ()
        return (
            f"NOT CONVERGED: {name} ended at {error:.0%} validation error; "
            f"guessing gives {majority_error:.0%}.",
        )

    def fix_augmentation(self, key: Array, copy_count: int) -> Self:
        fixed = copy.copy(self)
        fixed.dataset, fixed.copy_count = (
            augment_dataset(self.dataset, key, copy_count, self.augment_rows),
            copy_count,
        )
        fixed.row_count = len(fixed.dataset)
        fixed.train = self._build_rows(fixed.dataset)
        return fixed

    def build_posterior(self, posterior: Posterior, tuned_on_validation: bool) -> ClassifierPosterior:
        """Return ``posterior`` with its shift detector, and conformal sets from unused validation images."""
        train, validation = self.splits.train, self.splits.validation
        also_used = (
            sorted({*self.start.provenance.digests, *self.start.provenance.also_used}) if self.start else []
        )
        used_galaxies = (
            self.start.used_galaxies.select_usages(Usage.TRAINING) if self.start else UsedGalaxies()
        )
        used_galaxies = used_galaxies.add_galaxies(train, Usage.TRAINING)
        if tuned_on_validation:
            used_galaxies = used_galaxies.add_galaxies(validation, Usage.TRAINING)
            also_used += validation.compute_digests()
        class_counts = np.bincount(
            train.get_labels()[train.has_single_class], minlength=self.classifier.num_classes
        ).tolist()
        provenance = ClassifierProvenance(
            train.name,
            self.splits.source,
            int(self.splits.seed),
            train.compute_digests(),
            also_used,
            class_counts,
        )
        fields: dict[str, Any] = vars(posterior) | {"training_data": self.dataset, "provenance": provenance}
        classifier = ClassifierPosterior(
            **fields,
            class_names=train.class_names,
            shift=ShiftDetector.from_stamps(
                *(
                    split.images[GalaxyIdentities.from_dataset(split).find_first_copies()]
                    for split in (train, validation)
                )
            ),
            used_galaxies=used_galaxies,
            resolution=train.resolution,
        )
        calibration_set = validation[~classifier.was_trained_on(validation) & ~validation.targeted]
        # Unlike a call by the user, this one does not ask for any coverage.
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            return classifier.conformalize(calibration_set) if len(calibration_set) else classifier

    def _build_full_batch(self) -> FullBatch:
        batch_size = CPU_BATCH_SIZE if xla.is_cpu_backend() else GPU_BATCH_SIZE
        batch_count = (
            1 if self.row_count <= batch_size or self.is_slow_in_loops else -(-self.row_count // batch_size)
        )
        inputs, labels = jax.tree.map(
            lambda array: array[:MONITORED_ROW_COUNT], self.validation or self.train
        )
        monitored_rows = xla.jit_reproducible(self.classifier.prepare)(inputs), labels
        return FullBatch.from_rows(self.train, batch_count, self.classifier.prepare, monitored_rows)

    def _mix_rows(self, dataset: Dataset) -> Dataset:
        """Return ``dataset``; shuffled if batch normalisation would suffer from batches of one class."""
        return (
            dataset[np.random.RandomState(0).permutation(len(dataset))]
            if self.estimates_statistics
            else dataset
        )

    def _build_rows(self, dataset: Dataset) -> Rows:
        dataset = self._mix_rows(dataset)
        return dataset.get_inputs(), dataset.labels if dataset.targets is None else dataset.targets

    def _transfer_weights(self, start: Any) -> Values:
        """Return the unconstrained latents of ``start``; if the classes differ, without the last layer."""
        if not isinstance(start, ClassifierPosterior):
            raise InputError(f"start must be a classifier's posterior, not {start!r}")
        model, weights = self.classifier, start.constrain_draws([start.approximation.centre])
        new_names = [] if start.class_names == self.dataset.class_names else model.last_layer
        names = [
            name
            for name, shape in model.sites.shapes.items()
            if name not in new_names and start.sites.shapes.get(name) == shape
        ]
        if model.shapes.keys() - {*names, *new_names}:
            raise InputError(f"start is a fit of another network: {start.model}, not {model}")
        values = {name: weights[name][0] for name in names}
        if model.sites.is_constrained:
            unconstrain_values = xla.jit_unoptimized(
                lambda values, key: get_initial_values(
                    model, init_to_value(values=values), key, *self.example_rows
                )
            )
            values = jax.device_get(unconstrain_values(values, jax.random.PRNGKey(0)))
        if invalid_names := [name for name in names if not np.isfinite(values[name]).all()]:
            raise InputError(f"{invalid_names[0]} of start is outside the support of this model's prior")
        return {name: values[name] for name in names}

    def _identify_model(self) -> tuple[Any, list[Any]]:
        description = self.classifier.build_description()
        return (asdict(description), []) if description else super()._identify_model()


def _measure_statistics(objective: ClassifierObjective, train: Rows, position: Array, key: Array) -> Values:
    """Return the batch statistics of one random training batch, at a flat ``position``."""
    objective, model = objective.bind_arrays((train, None, None)), objective.classifier
    row_key, augment_key, dropout_key = jax.random.split(key, 3)
    indices = jax.random.permutation(row_key, objective.row_count)[:STATISTICS_BATCH_SIZE]
    rows, _ = objective.sample_batch(augment_key if objective.is_augmented else None, indices, 1.0)
    values, _ = constrain_values(objective.model, objective.sites.unflatten_position(position), *rows)
    return model.flax_network.compute_statistics(model.select_variables(values), rows[0], dropout_key)


def _convert_to_splits(model: Classifier, data: Any) -> Splits:
    if isinstance(data, Splits):
        return data
    class_names = FR_CLASSES if model.num_classes == 2 else tuple(map(str, range(model.num_classes)))
    dataset = convert_to_dataset(data, class_names)
    return Splits(dataset, dataset[:0], dataset[:0])


def _check_classes(model: Classifier, splits: Splits) -> None:
    train = splits.train
    model.check_dataset(train)
    if len(labels := np.unique(train.get_labels())) < 2 and train.targets is None:
        raise InputError(
            f"every training label is {train.class_names[labels[0]]}; a classifier needs two classes"
        )
    if len(train.class_names) != model.num_classes:
        raise InputError(
            f"the data have {len(train.class_names)} classes, but the network has {model.num_classes}"
        )
    if len(splits.validation):
        model.check_dataset(splits.validation)
