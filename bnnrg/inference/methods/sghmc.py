"""Cyclical stochastic-gradient HMC (Chen et al. 2014; Zhang et al. 2020), on BlackJAX's integrator.

Each step uses a new minibatch with fresh augmentation. There is no accept step, and the noise of the
gradient heats the chain in proportion to the step size. So one iteration is a cycle in which the step size
falls along a cosine to 0: its start explores, and its end gives a draw with little bias.

A small model is sampled in coordinates that whiten its mode. For any other, each latent's mass is the slowly
running root mean square of its gradient (Springenberg et al. 2016), so that steps are as long as Adam's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from bnnrg.errors import InputError
from bnnrg.inference.basis import MAX_BASIS_SIZE, Basis
from bnnrg.inference.defaults import NETWORK_DEFAULTS
from bnnrg.inference.method import Metrics
from bnnrg.inference.methods.sampling import Kernel, Sampler, map_coordinates
from bnnrg.inference.objective import Objective
from bnnrg.posterior.approximations import Approximation
from bnnrg.posterior.posterior import History
from bnnrg.settings import declare_count, declare_fraction, declare_positive

MASS_DECAY = 0.999
MAX_KINETIC_TEMPERATURE = 1.25


class _State(NamedTuple):
    position: Array
    momentum: Array
    """In units of the square root of the mass, so that it is a standard normal."""
    squared_gradient: Array
    step_count: Array
    key: Array


@dataclass(frozen=True, kw_only=True)
class SGHMC(Sampler):
    """Each iteration is one cycle of minibatch steps."""

    name: ClassVar[str] = "sghmc"
    sections: ClassVar[tuple[str, ...]] = "sghmc", "sampler"

    batch_size: int = declare_count()
    steps: int = declare_count(minimum=2)
    """Minibatches in each cycle."""
    step_size: float = declare_positive()
    """At the start of a cycle."""
    momentum: float = declare_fraction()
    """The fraction of the momentum that friction leaves in a step of that size."""

    @property
    def gradients_per_iteration(self) -> int:
        return self.steps

    def uses_basis(self, objective: Objective) -> bool:
        return objective.defaults.uses_lbfgs and objective.sites.size <= MAX_BASIS_SIZE

    def fix_augmentation(self, objective: Objective, key: Array) -> Objective:
        return objective

    def resolve_settings(self, objective: Objective) -> Self:
        if self.rotations > 1:
            raise InputError(
                f"sghmc augments each minibatch anew, so rotations must be 1, not {self.rotations}"
            )
        method = self
        if objective.defaults.uses_lbfgs and not self.uses_basis(objective):
            method = self.fill_defaults(step_size=NETWORK_DEFAULTS.settings["sghmc"]["step_size"])
        method = Sampler.resolve_settings(method, objective)
        method = method.replace(batch_size=min(method.batch_size or objective.row_count, objective.row_count))
        if method.batch_size < objective.row_count:
            objective.check_batch_size(method.batch_size)
        return method

    def check_convergence(
        self, objective: Objective, approximation: Approximation, history: History
    ) -> tuple[str, ...]:
        warnings, temperatures = (
            super().check_convergence(objective, approximation, history),
            history["kinetic_temperature"],
        )
        standard_error = (2 / (temperatures.size * objective.sites.size)) ** 0.5
        if temperatures.mean() > MAX_KINETIC_TEMPERATURE + 3 * standard_error:
            warnings += (
                f"BIASED: the kinetic temperature of sghmc is {temperatures.mean():.2f} times the "
                "target's, so its draws are too wide; lower step_size, or raise batch_size or steps.",
            )
        return warnings

    def bind_kernel(self, objective: Objective, basis: Basis | None) -> Kernel:
        from blackjax.sgmcmc.diffusions import sghmc

        integrate: Callable = sghmc(alpha=(1 - self.momentum) / self.step_size)

        def sample_gradient(position: Array, key: Array) -> Array:
            row_key, augment_key = jax.random.split(key)
            indices = None
            if self.batch_size < objective.row_count:
                indices = jax.random.randint(row_key, (self.batch_size,), 0, objective.row_count)
            weight = objective.row_count / (self.batch_size * self.temperature)
            batch = objective.sample_batch(augment_key if self.augment else None, indices, weight)
            return jax.grad(lambda z: -objective.compute_flat_potential(map_coordinates(basis, z), *batch))(
                position
            )

        def compute_scale(squared_gradient: Array) -> Array | float:
            return 1.0 if basis is not None else lax.rsqrt(jnp.sqrt(squared_gradient + 1))

        def run_step(state: _State, fraction: Array) -> tuple[_State, None]:
            key, gradient_key, noise_key = jax.random.split(state.key, 3)
            step_size, step_count = (
                self.step_size * (1 + jnp.cos(jnp.pi * fraction)) / 2,
                state.step_count + 1,
            )
            # BlackJAX moves the position first, and is only symplectic with the gradient after that move.
            position = state.position + step_size * compute_scale(state.squared_gradient) * state.momentum
            gradient = sample_gradient(position, gradient_key)
            rate = jnp.maximum(1 - MASS_DECAY, 1 / step_count)
            squared_gradient = state.squared_gradient + rate * (gradient**2 - state.squared_gradient)
            _, momentum = integrate(
                noise_key, position, state.momentum, compute_scale(squared_gradient) * gradient, step_size
            )
            return _State(position, momentum, squared_gradient, step_count, key), None

        def run_cycle(state: _State) -> tuple[_State, Metrics]:
            state, _ = lax.scan(run_step, state, jnp.arange(self.steps) / self.steps)
            return state, {
                "lp": objective.compute_log_density(map_coordinates(basis, state.position), self.temperature),
                "n_steps": jnp.full((), self.steps, int),
                "diverging": jnp.zeros((), bool),
                "kinetic_temperature": jnp.mean(state.momentum**2),
            }

        def init_chain(position: Array, key: Array) -> _State:
            zeros = jnp.zeros_like(position)
            return _State(position, zeros, zeros, jnp.zeros((), jnp.int32), key)

        return Kernel(init_chain, run_cycle, lambda state: state.position)
