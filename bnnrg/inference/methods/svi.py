"""Variational inference by Adam: Bayes by Backprop (Blundell et al. 2015).

It minimises the same negative ELBO as iVON, over each latent's mean and log standard deviation.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpyro
import optax
from jax import Array

from bnnrg.errors import InputError
from bnnrg.inference.guides import GaussianGuide
from bnnrg.inference.method import Metrics
from bnnrg.inference.methods.training import TrainingState
from bnnrg.inference.methods.variational import Variational
from bnnrg.inference.objective import Objective
from bnnrg.posterior.latents import Model, Values
from bnnrg.settings import declare_field, declare_positive

CORRELATION_NAME = "_correlation"


class LogScaleGuide(GaussianGuide):
    suffix = "_log_scale"

    def __init__(self, model: Model, init_scale: float) -> None:
        super().__init__(model)
        self.init_scale = init_scale

    def _convert_to_scale(self, parameter: Array) -> Array:
        return jnp.exp(parameter)

    def _init_parameter(self, key: Array, name: str, shape: tuple[int, ...]) -> Array:
        return jnp.log(self.init_scale) + jax.random.uniform(key, shape, minval=-0.5, maxval=0.5)


class CholeskyGuide(LogScaleGuide):
    """Its deviations are multiplied by a learned unit lower triangular matrix."""

    def correlate_columns(self, matrix: Array, params: Mapping[str, Array]) -> Array:
        return matrix @ _build_unit_triangle(params[CORRELATION_NAME])

    def _correlate_values(self, values: Values, locs: Values) -> Values:
        assert self.sites is not None
        mean, size = self.sites.flatten_values(locs), self.sites.size
        factor = _build_unit_triangle(numpyro.param(CORRELATION_NAME, jnp.zeros((size, size))))
        return self.sites.unflatten_position(mean + factor @ (self.sites.flatten_values(values) - mean))


def _build_unit_triangle(parameter: Array) -> Array:
    # Adam moves each element at the same rate, so a row's total noise must not grow with its length.
    return jnp.eye(len(parameter)) + jnp.tril(parameter, -1) / len(parameter) ** 0.5


@dataclass(frozen=True, kw_only=True)
class SVI(Variational):
    """Variational inference with ordinary gradients."""

    name: ClassVar[str] = "svi"
    sections: ClassVar[tuple[str, ...]] = "svi", "training"

    init_scale: float = declare_positive()
    """Each log standard deviation starts within 0.5 of this one's logarithm."""
    init_radius: float | None = declare_positive()
    """If given, the means start uniformly within this distance of 0."""
    optimiser: Any = declare_field(
        None,
        lambda value: isinstance(value, optax.GradientTransformation) or callable(value),
        "an Optax optimiser, such as optax.sgd(0.01) or optax.sgd",
    )
    """Replaces Adam. A function such as ``optax.sgd`` is called with the schedule of the learning rate."""
    guide: Any = declare_field(None, callable, "a NumPyro autoguide, such as AutoLowRankMultivariateNormal")
    """An autoguide, or a function from a model to one, which replaces the Gaussian."""

    def resolve_settings(self, objective: Objective) -> Self:
        if self.covariance == "full" and self.init_radius is not None:
            raise InputError("init_radius needs covariance='diagonal', because a full one starts at the mode")
        if self.has_own_rate and (self.learning_rate is not None or self.warmup is not None):
            raise InputError("this optimiser has its own learning rate; remove learning_rate and warmup")
        method = super().resolve_settings(objective)
        return method.replace(learning_rate=None, warmup=None) if self.has_own_rate else method

    @property
    def has_own_rate(self) -> bool:
        return isinstance(self.optimiser, optax.GradientTransformation)

    def compute_epoch_metrics(self, objective: Objective, state: TrainingState) -> Metrics:
        if not self.has_own_rate:
            return super().compute_epoch_metrics(objective, state)
        return {} if self.uses_basis(objective) else self.compute_scale_metrics(objective, state)

    def build_guide(self, objective: Objective) -> LogScaleGuide:
        return (CholeskyGuide if self.covariance == "full" else LogScaleGuide)(
            objective.model, self.init_scale
        )

    def starts_near_mode(self, objective: Objective) -> bool:
        return self.init_radius is None and super().starts_near_mode(objective)

    def build_optimiser(self, objective: Objective) -> optax.GradientTransformation:
        if self.has_own_rate:
            return self.optimiser
        if self.optimiser is not None:
            return self.optimiser(self.build_learning_rate_schedule(objective))
        return optax.adam(self.build_learning_rate_schedule(objective), b2=objective.defaults.adam_b2)

    def sample_initial_position(self, objective: Objective, key: Array) -> Values:
        if self.init_radius is None:
            return super().sample_initial_position(objective, key)
        return objective.sites.unflatten_position(
            self.init_radius * jax.random.uniform(key, (objective.sites.size,), minval=-1)
        )
