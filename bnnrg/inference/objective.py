"""A conditioned NumPyro model: all that an inference method knows of a problem.

The target is always ``likelihood ** (1 / temperature) * prior``.
"""

import copy
import hashlib
import json
from collections.abc import Callable, Collection, Iterable
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro import handlers
from numpyro.distributions import Distribution, Normal
from numpyro.infer import init_to_median, init_to_uniform
from numpyro.infer.util import potential_energy
from numpyro.primitives import Messenger

from bnnrg import xla
from bnnrg.errors import InputError
from bnnrg.inference.defaults import MODEL_DEFAULTS, Defaults
from bnnrg.inference.full_batch import FullBatch
from bnnrg.posterior.approximations import Approximation
from bnnrg.posterior.latents import (
    FixedSites,
    LogDensities,
    Model,
    Rows,
    Sites,
    Values,
    compute_log_densities,
    constrain_values,
    get_initial_values,
)
from bnnrg.posterior.posterior import History

UPDATES_PER_CHUNK = 200
"""An update of a small model takes microseconds, so each compiled call makes about this many."""


class Embedding(NamedTuple):
    """How the inferred latents lie among all those of the model."""

    sites: Sites
    indices: np.ndarray
    position: np.ndarray
    """All the unconstrained latents, with the values of the fixed ones."""


class Objective:
    """A model ``model(*train)`` and its data. A subclass adds what is particular to one kind of model."""

    defaults: Defaults = MODEL_DEFAULTS
    is_stochastic = False
    """Whether the likelihood is random for fixed latents, as it is with dropout."""
    has_augmentation = False
    copy_count = 1
    """How many augmented copies of each datum ``train`` holds. Together they count as one."""
    full_batch: FullBatch | None = None
    subsample_size: int | None = None
    """If set, searches and checks work on this many rows, so that their cost does not grow with the data."""
    augment_rows: Callable | None = None
    """The user's own augmentation."""
    embedding: Embedding | None = None
    """Set if some of the model's sites are fixed. ``sites`` then holds only the others."""

    def __init__(
        self, model: Model, sites: Sites, train: Rows, validation: Rows | None = None, row_count: int = 1
    ) -> None:
        self.model, self.sites, self.train, self.validation = model, sites, train, validation
        self.row_count = row_count
        self.initial_values: Values = {}
        """The unconstrained latents that come from an earlier fit."""
        self._compiled_functions: dict[Any, Callable] = {}

    @property
    def example_rows(self) -> Rows:
        """The fewest rows on which the model has all its latents."""
        return self.slice_rows(slice(self.subsample_size))

    @property
    def model_sites(self) -> Sites:
        """The sites of the posterior: the inferred ones, and any that are fixed."""
        return self.sites if self.embedding is None else self.embedding.sites

    @property
    def curvature_sites(self) -> list[str]:
        """The sites for which a dense Hessian is computed."""
        return list(self.sites.shapes)

    def get_prior(self, site: str) -> Distribution | None:
        """Return the prior of each element of ``site``, or None if only running the model gives it."""
        return None

    def get_initial_precision(self, site: str, data_precision: float) -> Any:
        """Return the precision that iVON starts ``site`` with, given the likelihood's part of it."""
        # A Gaussian prior's precision is the paper's ess * weight decay.
        prior = self.get_prior(site)
        return data_precision + (prior.scale**-2 if isinstance(prior, Normal) else 0.0)

    def sample_initial_position(self, key: Array) -> Values:
        """Return unconstrained latents to start from."""
        return {
            name: jnp.asarray(self.initial_values.get(name, value), float)
            for name, value in self._sample_default_position(key).items()
        }

    def _sample_default_position(self, key: Array) -> Values:
        # The prior's median suits a narrow prior far from 0, and 0 suits a vague one.
        strategies, rows = (init_to_median(num_samples=101), init_to_uniform(radius=0.1)), self.example_rows
        positions = [get_initial_values(self.model, strategy, key, *rows) for strategy in strategies]
        at_median, at_origin = (
            jnp.nan_to_num(self.compute_potential(position, rows), nan=jnp.inf) for position in positions
        )
        return lax.cond(at_median < at_origin, lambda: positions[0], lambda: positions[1])

    def fix_sites(self, patterns: str | Iterable[str]) -> None:
        """Fix the sites that match none of ``patterns`` at their ``initial_values``, before any fit."""
        names = self.sites.match_names(patterns)
        fixed_names = [name for name in self.sites.shapes if name not in names]
        if missing_names := [name for name in fixed_names if name not in self.initial_values]:
            raise InputError(
                f"latent_sites leaves out {missing_names[0]!r}, so start must be a fit that has it"
            )
        if not fixed_names:
            return
        sites, indices = self.sites, self.sites.get_indices(names)
        position = np.zeros(sites.size, jnp.result_type(float))
        for name in fixed_names:
            position[sites.slices[name]] = np.ravel(self.initial_values[name])
        values: Any = sites.unflatten_position(position)
        if sites.is_constrained:
            constrain_position = xla.jit_unoptimized(
                lambda flat: constrain_values(self.model, sites.unflatten_position(flat), *self.example_rows)[
                    0
                ]
            )
            values, moved_values = (
                jax.device_get(constrain_position(position + step * np.isin(range(sites.size), indices)))
                for step in position.dtype.type([0, 1])
            )
            for name in fixed_names:
                if not np.array_equal(values[name], moved_values[name]):
                    raise InputError(f"the support of {name!r} depends on latent_sites, so it can't be fixed")
        fixed_values = {name: values[name] for name in fixed_names}
        self.model = FixedSites(self.model, fixed_values, self._list_dependent_sites())
        self.sites = Sites.from_model(self.model, *self.example_rows)
        self.embedding = Embedding(sites, indices, position)
        self._compiled_functions.clear()

    def _list_dependent_sites(self) -> Collection[str]:
        """Return the sites whose prior may depend on another latent."""
        return list(self.sites.shapes)

    def embed_approximation(self, approximation: Approximation) -> Approximation:
        """Return the distribution of all the model's latents, given that of the inferred ones."""
        return approximation if self.embedding is None else approximation.embed_latents(*self.embedding[1:])

    def sample_flat_position(self, key: Array) -> Array:
        """Return the flat result of :meth:`sample_initial_position`."""
        return self.compile_function(_sample_flat_position, xla.jit_unoptimized)(key)

    def compile_function(self, function: Callable, jit: Callable = xla.jit_reproducible) -> Callable:
        """Return ``partial(function, self)``, which is compiled once for this objective."""
        if (function, self) not in self._compiled_functions:
            self._compiled_functions[function, self] = jit(partial(function, self))
        return self._compiled_functions[function, self]

    def scale_likelihood(self, weight: Any) -> Messenger:
        """Return a context in which the model's log likelihood is multiplied by ``weight``."""
        return _ScaleSites(self.sites.observed, weight)

    def compute_potential(self, unconstrained_values: Values, rows: Rows, weight: Any = 1.0) -> Array:
        """Return the negative log density on ``rows``, with the log likelihood times ``weight``."""
        with self.scale_likelihood(weight):
            return potential_energy(handlers.seed(self.model, 0), rows, {}, unconstrained_values)

    def compute_log_density(self, position: Array, temperature: float) -> Array:
        """Return the target's log density at a flat ``position``. Call :meth:`prepare_full_batch` first."""
        assert self.full_batch is not None

        weight = 1 / (temperature * self.copy_count)
        return -self.full_batch.compute_differentiable_mean(self.compute_flat_potential, position, weight)

    def compute_log_likelihoods(self, unconstrained_values: Values, rows: Rows) -> Array:
        """Return every pointwise log likelihood on ``rows``, as one vector."""
        values, _ = constrain_values(self.model, unconstrained_values, *rows)
        terms = compute_log_densities(self.model, values, *rows).log_likelihoods
        return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, terms.values())])

    def compute_densities(self, position: Array, rows: Rows) -> tuple[LogDensities, Array]:
        """Return the terms of the log density at a flat ``position``, and the log determinant of its map."""
        values, log_det = constrain_values(self.model, self.sites.unflatten_position(position), *rows)
        return compute_log_densities(self.model, values, *rows), log_det

    def trace_densities(self, rows: Rows) -> LogDensities:
        """Return the shapes of the terms of the log density on ``rows``."""
        return jax.eval_shape(self.compute_densities, np.zeros(self.sites.size), rows)[0]

    def check_deterministic(self, method_name: str) -> None:
        """Raise ``InputError`` if the likelihood is stochastic."""
        if self.is_stochastic:
            raise InputError(f"{method_name} needs a deterministic likelihood, but the model uses dropout")

    def check_batch_size(self, batch_size: int) -> None:
        """Raise ``InputError`` if the model can't be fitted in minibatches of ``batch_size`` rows."""
        if not self.train:
            raise InputError(
                "minibatches need arrays in data that the model uses only through JAX, and not for a shape; "
                "remove batch_size"
            )
        rows = self.slice_rows(slice(batch_size))
        batch_sites = Sites.from_model(self.model, *rows)
        for name, shape in self.sites.shapes.items():
            if batch_sites.shapes.get(name) != shape:
                raise InputError(f"the latent {name!r} has a value for each row, which needs the full batch")
        for name, terms in self.trace_densities(rows).log_likelihoods.items():
            # A factor may be a prior, which must not be scaled as the rows of a minibatch are.
            if terms.shape[:1] != (batch_size,):
                raise InputError(
                    f"{name!r} has no term for each row of a minibatch, so it needs the full batch"
                )

    def sample_row_order(self, key: Array, batch_size: int) -> Array:
        """Return the row indices of one epoch, in random order."""
        return jax.random.permutation(key, self.row_count)

    def sample_batch(self, key: Array | None, indices: Array | None, weight: float) -> tuple[Rows, Any]:
        """Return the training rows ``indices`` (None for all), and ``weight`` as it applies to each row.

        With a ``key``, the rows are augmented.
        """
        rows = self.train if indices is None else self._map_rows(lambda array: array[indices])
        return (rows if key is None or self.augment_rows is None else self.augment_rows(key, rows)), weight

    def sample_search_rows(self, key: Array) -> tuple[Rows, float]:
        """Return the rows that stand for all the data in searches and checks, and the weight of each."""
        if self.subsample_size is None:
            return self.train, 1 / self.copy_count
        indices = jax.random.randint(key, (self.subsample_size,), 0, self.row_count)
        return self._map_rows(lambda array: array[indices]), self.row_count / self.subsample_size

    def slice_rows(self, rows: slice) -> Rows:
        """Return these ``rows`` of the training data."""
        return self._map_rows(lambda array: array[rows])

    def _map_rows(self, function: Callable) -> Rows:
        """Return ``train`` with ``function`` applied to each array that has a value for each row."""
        return jax.tree.map(
            lambda array: function(array) if array.shape[:1] == (self.row_count,) else array, self.train
        )

    def get_max_epochs_per_chunk(self, batch_count: int) -> int:
        """Return how many epochs of ``batch_count`` updates may run between two checkpoints."""
        return UPDATES_PER_CHUNK // batch_count

    def compute_validation_scores(self, model: Model, key: Array | None) -> dict[str, Array]:
        """Return ``validation_loss`` and ``validation_error`` of ``model``, whose latents are fixed."""
        raise NotImplementedError

    def check_validation_scores(self, name: str, history: History) -> tuple[str, ...]:
        """Return warnings about the validation scores in the ``history`` of the fit ``name``."""
        return ()

    def fix_augmentation(self, key: Array, copy_count: int) -> Self:
        """Return an objective with ``copy_count`` fixed, augmented copies of each row."""
        if self.augment_rows is not None:
            raise InputError("an augment function needs a Classifier, or a method that works in minibatches")
        return self

    def prepare_full_batch(self) -> Self:
        """Return a copy that holds all its training rows as :meth:`compute_log_density` needs them."""
        prepared = copy.copy(self)
        prepared.full_batch = self._build_full_batch()
        return prepared

    def _build_full_batch(self) -> FullBatch:
        return FullBatch(tuple(array[None] for array in self.train), None, self.train)

    @property
    def arrays(self) -> Any:
        """The data. Compiled functions take them as an argument, which keeps them out of the program."""
        return self.train, self.validation, self.full_batch

    def bind_arrays(self, arrays: Any) -> Self:
        """Return a copy whose :attr:`arrays` are these, which are usually tracers."""
        bound = copy.copy(self)
        bound.train, bound.validation, bound.full_batch = arrays
        return bound

    @cached_property
    def is_slow_in_loops(self) -> bool:
        """Whether the gradient is much faster outside compiled loops, so that loops should run in Python."""
        position = jax.ShapeDtypeStruct((self.sites.size,), jnp.result_type(float))
        return xla.is_slow_in_loops(self.compute_flat_potential, position, self.example_rows)

    def bind_function(self, function: Callable) -> Callable:
        """Return ``partial(function, self)``, compiled once if :attr:`is_slow_in_loops`."""
        if not self.is_slow_in_loops:
            return partial(function, self)
        if function not in self._compiled_functions:
            compiled = jax.jit(lambda arrays, *args: function(self.bind_arrays(arrays), *args))
            self._compiled_functions[function] = compiled
        return partial(self._compiled_functions[function], self.arrays)

    def compute_fingerprint(self, settings: Any) -> str:
        """Return a digest that changes whenever the model, the data or ``settings`` do."""
        description, constants = self._identify_model()
        digest = hashlib.sha256(json.dumps([description, settings, str(jnp.result_type(float))]).encode())
        for array in jax.tree.leaves([self.train, self.validation, constants, self.initial_values]):
            is_key = jax.dtypes.issubdtype(jnp.result_type(array), jax.dtypes.prng_key)
            array = np.ascontiguousarray(jax.random.key_data(array) if is_key else array)
            digest.update(f"{array.shape}{array.dtype}".encode())
            digest.update(array.data)
        return digest.hexdigest()[:16]

    def _identify_model(self) -> tuple[Any, list[Any]]:
        """Return a JSON value and arrays that determine the model: its density's program and constants."""
        traced = jax.jit(self.compute_flat_potential).trace(np.zeros(self.sites.size), self.example_rows)
        return [self.sites.shapes, traced.lower().as_text()], list(traced.jaxpr.consts)

    def compute_flat_potential(self, position: Array, rows: Rows, weight: Any = 1.0) -> Array:
        """Return :meth:`compute_potential` at a flat ``position``."""
        return self.compute_potential(self.sites.unflatten_position(position), rows, weight)


def _sample_flat_position(objective: Objective, key: Array) -> Array:
    return objective.sites.flatten_values(objective.sample_initial_position(key))


class _ScaleSites(Messenger):
    """``handlers.scale`` for the named sites only, which leaves priors and Jacobians unchanged."""

    def __init__(self, names: tuple[str, ...], scale: Any) -> None:
        super().__init__()
        self.names, self.scale = names, scale

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "sample" and msg["name"] in self.names:
            msg["scale"] = self.scale if msg["scale"] is None else self.scale * msg["scale"]
