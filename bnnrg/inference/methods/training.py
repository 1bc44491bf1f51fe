"""Epochs of NumPyro's SVI: the base of iVON, Bayes by Backprop and MAP. One step is one epoch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from numpyro import handlers
from numpyro.infer import ELBO, SVI
from numpyro.infer.svi import SVIState

from bnnrg.errors import DivergenceError, InputError
from bnnrg.inference.basis import MAX_BASIS_SIZE, Basis
from bnnrg.inference.guides import LOC_SUFFIX, Guide
from bnnrg.inference.kronecker import find_eigenbases
from bnnrg.inference.method import Method, Metrics, Plan, RunSubfit, declare_augment
from bnnrg.inference.modes import sample_position_near_mode, search_modes
from bnnrg.inference.objective import Objective
from bnnrg.inference.potential import HostPotential
from bnnrg.posterior.approximations import Approximation, Gaussian, KroneckerGaussian
from bnnrg.posterior.latents import Values
from bnnrg.posterior.posterior import History
from bnnrg.settings import declare_choice, declare_count, declare_field, declare_fraction, is_positive
from bnnrg.xla import jit_unoptimized, scan_in_python

MIN_CURVE_POINTS = 40
"""A fit of this many chunks is validated once in each, unless it tunes on the validation rows."""
MAX_LOSS_GROWTH = 1e4
"""A fit stops once its loss has grown by this many times its initial magnitude."""
PLATEAU = optax.contrib.reduce_on_plateau(factor=0.9, patience=3, rtol=0.0, atol=1e-30)
EIGENBASES_NAME = "_eigenbases"
DIVERGENCE_HINT = "try a lower learning_rate"


def find_largest_divisor(total: int, maximum: int) -> int:
    """Return the largest divisor of ``total`` that is at most ``maximum``, or 1."""
    return max((divisor for divisor in range(1, maximum + 1) if total % divisor == 0), default=1)


class Anchor(NamedTuple):
    """The control variate that removes most of the noise of small minibatches of many rows."""

    position: Array
    gradient: Array
    """Of the potential on all the rows."""


class TrainingState(NamedTuple):
    svi: SVIState
    best_params: Values
    """All the guide's parameters at the best epoch, so that the scales stay with their means."""
    plateau: Any
    """The state of ``PLATEAU``, which also holds the best validation score."""
    initial_loss: Array
    basis: Basis | None
    """The coordinates of the guide's parameters; None if those are the latents themselves."""
    anchor: Anchor | None


@dataclass(frozen=True, kw_only=True)
class Training(Method):
    """A method that trains in epochs. A subclass provides a guide, an optimiser and a loss."""

    sections: ClassVar[tuple[str, ...]] = ("training",)

    epochs: int = declare_count()
    batch_size: int = declare_count()
    learning_rate: Any = declare_field(
        None, lambda value: is_positive(value) or callable(value), "a positive number or an Optax schedule"
    )
    """The peak rate; or a function of the update's index, which replaces the warm-up and the decay."""
    schedule: str = declare_choice("cosine", "cosine", "constant", "plateau")
    """After warm-up the rate decays to 0, stays constant, or falls by 10% when validation stops improving."""
    warmup: float = declare_fraction()
    """The fraction of the updates over which the learning rate rises from 0."""
    augment: bool | Callable = declare_augment()
    """Whether the objective augments each row anew each time that it is used, or the function that does."""
    keep: str = declare_choice("last", "last", "best_loss", "best_error")
    """The final state, or early stopping: the state with the lowest validation loss or error."""

    def build_guide(self, objective: Objective) -> Guide:
        """Return the variational family."""
        raise NotImplementedError

    def build_optimiser(self, objective: Objective) -> optax.GradientTransformation:
        """Return the transformation that updates the guide's parameters."""
        return optax.adam(self.build_learning_rate_schedule(objective))

    def build_loss(self) -> ELBO:
        """Return the estimator of the negative ELBO."""
        raise NotImplementedError

    def sample_initial_position(self, objective: Objective, key: Array) -> Values:
        """Return the guide's initial means."""
        return objective.sample_initial_position(key)

    @property
    def tunes_on_validation(self) -> bool:
        return self.keep != "last" or self.schedule == "plateau"

    def resolve_settings(self, objective: Objective) -> Self:
        method = super().resolve_settings(objective)
        method = method.replace(batch_size=min(method.batch_size or objective.row_count, objective.row_count))
        if method.batch_size < objective.row_count:
            objective.check_batch_size(method.batch_size)
        if objective.validation is None and self.tunes_on_validation:
            raise InputError(
                f"keep={self.keep!r} and schedule={self.schedule!r} need validation data; pass bnnrg.Splits"
            )
        update_counts = objective.defaults.update_counts
        update_count = next(update_counts[section] for section in self.sections if section in update_counts)
        return method.fill_defaults(epochs=-(-update_count // method.count_batches(objective)))

    def identify_functions(self, objective: Objective) -> str:
        if self.describe_settings() == vars(self):
            return ""

        def run_update(arrays: Any, key: Array) -> Any:
            bound, size = objective.bind_arrays(arrays), objective.sites.size
            basis = Basis(jnp.zeros(size), jnp.eye(size), jnp.zeros(())) if self.uses_basis(bound) else None
            return self._run_epoch(bound, self.init(bound, key, basis, None), key)

        traced = jax.jit(run_update).trace(objective.arrays, jax.random.PRNGKey(0))
        return traced.lower().as_text()

    def count_gradient_evaluations(self) -> int:
        return self.epochs

    def count_batches(self, objective: Objective) -> int:
        """Return the number of updates in one epoch."""
        return -(-objective.row_count // self.batch_size)

    def build_learning_rate_schedule(self, objective: Objective) -> optax.Schedule:
        """Return the learning rate as a function of the update's index."""
        if callable(self.learning_rate):
            return self.learning_rate
        rate, update_count = self.learning_rate, self.epochs * self.count_batches(objective)
        warmup_count = min(round(self.warmup * update_count), update_count - 1)
        end_value = 0.0 if self.schedule == "cosine" else rate
        schedule = optax.warmup_cosine_decay_schedule(0.0, rate, warmup_count, update_count, end_value)
        # The first update already has a positive rate.
        return lambda index: schedule(index + (index < warmup_count))

    def starts_near_mode(self, objective: Objective) -> bool:
        """Return whether L-BFGS finds the initial position."""
        return objective.defaults.uses_lbfgs

    def uses_basis(self, objective: Objective) -> bool:
        """Return whether the fit starts at the best of several modes, in coordinates that whiten it."""
        return self.starts_near_mode(objective) and objective.sites.size <= MAX_BASIS_SIZE

    @property
    def has_diagonal_basis(self) -> bool:
        return False

    def list_chain_keys(self, key: Array) -> list[Array]:
        """Return a key for each independent run of this method."""
        return [key]

    def build_plan(self, objective: Objective, key: Array, run_subfit: RunSubfit) -> Plan:
        init_keys, step_keys = zip(*map(jax.random.split, self.list_chain_keys(key)), strict=True)
        bases: list[Basis | None] = [None] * len(init_keys)
        search = None
        if self.uses_basis(objective):
            search = search_modes(objective, self.temperature, init_keys[0], self.has_diagonal_basis)
            positions = search.positions.take(range(len(init_keys)), 0, mode="wrap")
            bases = [search.basis._replace(centre=position) for position in positions]
        elif self.starts_near_mode(objective):
            bases = [
                Basis(sample_position_near_mode(objective, init_key), None, 0.0) for init_key in init_keys
            ]
        return Plan(
            objective,
            [
                (key, basis, self._build_anchor(objective, basis))
                for key, basis in zip(init_keys, bases, strict=True)
            ],
            step_keys,
            range(self.epochs),
            self._get_chunk_size(objective),
            is_compiled=not objective.is_slow_in_loops,
            allows_tf32=objective.defaults.allows_tf32,
            warnings=search.warnings if search else (),
        )

    def init(self, objective: Objective, *arguments: Any) -> TrainingState:
        key, basis, anchor = arguments
        position_key, svi_key = jax.random.split(key)
        position = (
            self.sample_initial_position(objective, position_key)
            if basis is None
            else objective.sites.unflatten_position(jnp.zeros(objective.sites.size))
        )
        svi = self._build_svi(objective, basis)
        means = {name + LOC_SUFFIX: value for name, value in position.items()}
        state = svi.init(svi_key, *objective.example_rows, init_params=means)
        best_params = {} if self.keep == "last" else self.get_params(state)
        return TrainingState(
            state, best_params, PLATEAU.init(jnp.zeros(())), jnp.full((), jnp.nan, float), basis, anchor
        )

    def step(self, objective: Objective, state: TrainingState, key: Array) -> tuple[TrainingState, Metrics]:
        order_key, validation_key = jax.random.split(key)
        svi_state, losses = self._run_epoch(objective, state, order_key)
        initial_loss = jnp.where(jnp.isnan(state.initial_loss), losses[0], state.initial_loss)
        state, metrics = state._replace(svi=svi_state, initial_loss=initial_loss), {"loss": losses.mean()}
        metrics |= objective.bind_function(self.compute_epoch_metrics)(state)
        if objective.validation is not None and not self._validates_by_chunk(objective):
            metrics |= objective.bind_function(self._compute_validation_scores)(state, validation_key)
        if self.tunes_on_validation:
            score = metrics["validation_error" if self.keep == "best_error" else "validation_loss"]
            state = self.apply_validation_score(objective, state, score)
        return state, metrics

    def compute_epoch_metrics(self, objective: Objective, state: TrainingState) -> Metrics:
        """Return the rate of the latest update, and the sites' scales unless those need a matrix product."""
        rate = self.build_learning_rate_schedule(objective)(state.svi.optim_state[0] - 1)
        metrics = {
            "learning_rate": jnp.asarray(
                rate * (state.plateau.scale if self.schedule == "plateau" else 1), float
            )
        }
        return (
            metrics if self.uses_basis(objective) else metrics | self.compute_scale_metrics(objective, state)
        )

    def compute_scale_metrics(self, objective: Objective, state: TrainingState) -> Metrics:
        """Return ``scale.<site>``, the root mean square of each site's standard deviations."""
        return {}

    def compute_chunk_metrics(self, objective: Objective, state: TrainingState, key: Array) -> Metrics:
        metrics = self.compute_scale_metrics(objective, state) if self.uses_basis(objective) else {}
        if objective.validation is None or not self._validates_by_chunk(objective):
            return metrics
        return metrics | objective.bind_function(self._compute_validation_scores)(state, key)

    def get_params(self, state: SVIState) -> dict[str, Any]:
        """Return the guide's unconstrained parameters, with any eigenbases that they refer to."""
        return state.optim_state[1][0] | {EIGENBASES_NAME: find_eigenbases(state.optim_state)}

    def apply_validation_score(
        self, objective: Objective, state: TrainingState, score: Array
    ) -> TrainingState:
        """Return ``state`` after early stopping and the plateau schedule have seen an epoch's ``score``."""
        if self.keep != "last":
            params = self.get_params(state.svi)
            state = state._replace(
                best_params=optax.tree.where(score < state.plateau.best_value, params, state.best_params)
            )
        state = state._replace(plateau=PLATEAU.update({}, state.plateau, value=score)[1])
        if self.schedule == "plateau":
            optim_state = optax.tree.set(state.svi.optim_state, step_size=state.plateau.scale)
            state = state._replace(svi=state.svi._replace(optim_state=optim_state))
        return state

    def detect_divergence(
        self, objective: Objective, state: Any, metrics: History, is_last: bool
    ) -> str | None:
        if not np.isfinite(metrics["loss"]).all():
            return f"the loss is not finite; {DIVERGENCE_HINT}"
        initial_loss, loss = float(state.initial_loss), float(np.median(metrics["loss"]))
        magnitude = abs(initial_loss) + objective.row_count / self.temperature
        # A spike may be transient, but a fit must not end far above its initial loss.
        if loss - initial_loss > magnitude * (1 if is_last else MAX_LOSS_GROWTH):
            return f"the loss rose from {initial_loss:.3g} to {loss:.3g}; {DIVERGENCE_HINT}"
        return None

    def build_approximation(self, objective: Objective, states: list[Any], history: History) -> Approximation:
        return self.build_gaussian(objective, states[0])

    def build_gaussian(self, objective: Objective, state: TrainingState) -> Gaussian:
        """Return the guide's distribution at the epoch that ``keep`` selects."""
        guide, sites, basis = self.build_guide(objective), objective.sites, jax.device_get(state.basis)
        params = jax.device_get(self.get_params(state.svi) if self.keep == "last" else state.best_params)
        locs, eigenbases = guide.locs(params), params[EIGENBASES_NAME]
        locs |= {name: eigenbasis.rotate_array(locs[name]) for name, eigenbasis in eigenbases.items()}
        mean, scale = (np.asarray(sites.flatten_values(values)) for values in (locs, guide.scales(params)))
        gaussian = Gaussian(mean if basis is None else np.asarray(basis.map_coordinates(mean)), scale)
        if basis is not None and basis.matrix is not None:
            factor = np.asarray(jit_unoptimized(partial(self.compute_factor, objective))(basis, params))
            block = () if self.has_diagonal_basis and not eigenbases else (np.arange(len(mean)), factor)
            gaussian = Gaussian(gaussian.mean, np.linalg.norm(factor, axis=1), *block)
        elif eigenbases:
            layers = [(sites.slices[name].start, sites.shapes[name], eigenbases[name]) for name in eigenbases]
            gaussian = KroneckerGaussian.from_eigenbases(gaussian.mean, scale, layers)
        if not (np.isfinite(gaussian.mean).all() and np.isfinite(gaussian.scale).all()):
            raise DivergenceError(f"{self.name} diverged: its parameters are not finite; {DIVERGENCE_HINT}")
        return gaussian

    def compute_factor(self, objective: Objective, basis: Any, params: dict[str, Any]) -> Array:
        """Return the matrix that maps standard normal noise to the deviations of a small model's latents."""
        sites, matrix = objective.sites, basis.matrix
        for name, eigenbasis in params[EIGENBASES_NAME].items():
            inverse, columns = jax.tree.map(jnp.transpose, eigenbasis), sites.slices[name]
            rotated = jax.vmap(inverse.rotate_array)(matrix[:, columns].reshape(-1, *sites.shapes[name]))
            matrix = matrix.at[:, columns].set(rotated.reshape(len(matrix), -1))
        guide = self.build_guide(objective)
        return guide.correlate_columns(matrix, params) * sites.flatten_values(guide.scales(params))

    def check_convergence(
        self, objective: Objective, approximation: Approximation, history: History
    ) -> tuple[str, ...]:
        return objective.check_validation_scores(self.name, history)

    def _get_chunk_size(self, objective: Objective) -> int:
        return find_largest_divisor(
            self.epochs, objective.get_max_epochs_per_chunk(self.count_batches(objective))
        )

    def _validates_by_chunk(self, objective: Objective) -> bool:
        return not self.tunes_on_validation and self.epochs >= MIN_CURVE_POINTS * self._get_chunk_size(
            objective
        )

    def _build_anchor(self, objective: Objective, basis: Basis | None) -> Anchor | None:
        if basis is None or objective.subsample_size is None or objective.augment_rows is not None:
            return None
        potential = HostPotential(objective, self.temperature)
        return Anchor(basis.centre, potential.compute_exact_gradient(basis.centre).astype(potential.dtype))

    def _build_transformation(self, objective: Objective) -> optax.GradientTransformation:
        """Return the optimiser, with everything that is chained to it."""
        optimiser = self.build_optimiser(objective)
        if self.schedule == "plateau":
            return optax.chain(optimiser, optax.inject_hyperparams(optax.scale)(step_size=1.0))
        return optimiser

    def _build_svi(self, objective: Objective, basis: Basis | None, state: SVIState | None = None) -> Any:
        guide = self.build_guide(objective)
        guide.sites, guide.basis = objective.sites, basis
        guide.eigenbases = {} if state is None else find_eigenbases(state.optim_state)
        svi = SVI(objective.model, guide, self._build_transformation(objective), self.build_loss())
        # SVI.init would set this, but the guides' parameters are all unconstrained.
        svi.constrain_fn = dict
        return svi

    def _run_epoch(self, objective: Objective, state: TrainingState, key: Array) -> tuple[SVIState, Array]:
        update_state = partial(objective.bind_function(self._update_state), state.basis, state.anchor)
        if self.batch_size == objective.row_count:
            svi_state, loss = update_state(state.svi, None)
            return svi_state, loss[None]
        order = objective.sample_row_order(key, self.batch_size)
        stop = len(order) - len(order) % self.batch_size
        scan: Any = scan_in_python if objective.is_slow_in_loops else lax.scan
        svi_state, losses = scan(update_state, state.svi, order[:stop].reshape(-1, self.batch_size))
        if stop < len(order):
            svi_state, loss = update_state(svi_state, order[stop:])
            losses = jnp.concatenate([losses, loss[None]])
        return svi_state, losses

    def _update_state(
        self,
        objective: Objective,
        basis: Basis | None,
        anchor: Anchor | None,
        state: SVIState,
        indices: Array | None,
    ) -> tuple[SVIState, Array]:
        key, augment_key = jax.random.split(state.rng_key)
        # Rows have the same weight, also in a short last batch, and an epoch's losses average to the target.
        weight = self.count_batches(objective) / self.temperature
        rows, weights = objective.sample_batch(augment_key if self.augment else None, indices, weight)
        svi = self._build_svi(objective, basis, state)
        if anchor is not None:
            batch_gradient = jax.grad(objective.compute_flat_potential)(anchor.position, rows, weights)
            svi.guide.gradient_correction = anchor.gradient - batch_gradient
        with objective.scale_likelihood(weights):
            return svi.update(state._replace(rng_key=key), *rows)

    def _compute_validation_scores(self, objective: Objective, state: TrainingState, key: Array) -> Metrics:
        """As in the paper: one draw of the latents, on rows augmented as in training."""
        guide_key, model_key, augment_key = jax.random.split(key, 3)
        svi = self._build_svi(objective, state.basis, state.svi)
        guide = handlers.substitute(handlers.seed(svi.guide, guide_key), svi.get_params(state.svi))
        draw = handlers.trace(guide).get_trace(*objective.example_rows)
        model = handlers.replay(handlers.seed(objective.model, model_key), draw)
        return objective.compute_validation_scores(model, augment_key if self.augment else None)
