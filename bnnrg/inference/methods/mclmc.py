"""Microcanonical Langevin Monte Carlo (Robnik et al. 2023), from BlackJAX.

It has no accept step, so its draws carry a bias. Warm-up picks the step size that keeps the variance
of the energy error, and with it the bias, at a set level. The density can sharpen later, as a network's
does while its weights spread into the prior, and a step that has become unstable would corrupt the chain
silently. So a step with a large energy error is reverted, and all later ones are shorter.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bnnrg.errors import InputError
from bnnrg.inference.method import Metrics
from bnnrg.inference.methods.sampling import Kernel, LogDensity, Sampler
from bnnrg.inference.objective import Objective
from bnnrg.settings import declare_count, declare_positive

GRADIENTS_PER_STEP = 2
STEP_CHANGE_LIMITS = 0.5, 1.5
LARGE_ERROR_NATS, LARGE_ERROR_DEVIATIONS = 1.0, 6.0
"""An energy error is large if it passes both, the second in the standard deviations that warm-up aims for."""
STEP_SIZE_DECAY = 0.8


class _State(NamedTuple):
    chain: Any
    tuning: Any
    key: Array


@dataclass(frozen=True, kw_only=True)
class MCLMC(Sampler):
    """Each iteration is one step of two gradients."""

    name: ClassVar[str] = "mclmc"
    sections: ClassVar[tuple[str, ...]] = "mclmc", "sampler"

    energy_variance: float = declare_positive()
    """The variance of each step's energy error, for each latent. Lower is slower and less biased."""
    step_size: float = declare_positive()
    """Where adaptation starts."""
    tuning_round: int = declare_count(minimum=10)
    """Warm-up is whole rounds of this many iterations."""

    @property
    def gradients_per_iteration(self) -> int:
        return GRADIENTS_PER_STEP

    @property
    def warmup_step_count(self) -> int:
        return -(-self.warmup // self.tuning_round)

    def resolve_settings(self, objective: Objective) -> Self:
        if objective.sites.size < 2:
            raise InputError(f"mclmc needs at least 2 latent values, not {objective.sites.size}; use nuts")
        return super().resolve_settings(objective)

    def build_kernel(self, objective: Objective, log_density: LogDensity) -> Kernel:
        import blackjax
        from blackjax.adaptation.mclmc_adaptation import MCLMCAdaptationState

        transition = blackjax.mcmc.mclmc.build_kernel()

        def init_chain(position: Array, key: Array) -> _State:
            momentum_key, key = jax.random.split(key)
            length, step_size = jnp.linalg.norm(position) + 1, jnp.full((), self.step_size, float)
            tuning = MCLMCAdaptationState(length, step_size, jnp.ones_like(position))
            return _State(blackjax.mcmc.mclmc.init(position, log_density, momentum_key), tuning, key)

        def compute_target_variance(state: _State) -> Array:
            return jnp.maximum(self.energy_variance, _estimate_rounding_variance(state.chain))

        def advance_chain(state: _State) -> tuple[_State, Any]:
            step_key, key = jax.random.split(state.key)
            tuning = state.tuning
            chain, info = transition(
                step_key, state.chain, log_density, tuning.inverse_mass_matrix, tuning.L, tuning.step_size
            )
            deviation = jnp.sqrt(compute_target_variance(state) * chain.position.size)
            max_error = jnp.maximum(LARGE_ERROR_NATS, LARGE_ERROR_DEVIATIONS * deviation)
            is_unstable = info.nonans & (jnp.abs(info.energy_change) > max_error)
            reverted = _State(state.chain, tuning._replace(step_size=STEP_SIZE_DECAY * tuning.step_size), key)
            return optax.tree.where(is_unstable, reverted, _State(chain, tuning, key)), info

        def tune_with_blackjax(state: _State) -> _State:
            tune_key, key = jax.random.split(state.key)
            # The tuner takes variances as E[x^2] - E[x]^2, which float32 only resolves near 0.
            centre = state.chain.position
            chain, tuning, _ = blackjax.mclmc_find_L_and_step_size(
                transition,
                self.tuning_round,
                state.chain._replace(position=jnp.zeros_like(centre)),
                tune_key,
                logdensity_fn=lambda offset: log_density(centre + offset),
                frac_tune1=0.2,
                frac_tune2=0.6,
                frac_tune3=0.0,
                desired_energy_var=compute_target_variance(state),
                params=state.tuning,
            )
            return _State(chain._replace(position=centre + chain.position), tuning, key)

        def tune_step_size(state: _State) -> _State:
            # After one small error, BlackJAX's tuner can try a step 20 times longer, and not recover.
            state, info = jax.lax.scan(lambda state, _: advance_chain(state), state, length=self.tuning_round)
            position = state.chain.position
            variance = jnp.mean(jnp.where(info.nonans, info.energy_change**2, jnp.inf)) / position.size
            factor = jnp.clip((compute_target_variance(state) / variance) ** (1 / 6), *STEP_CHANGE_LIMITS)
            # Most latents follow their prior, so the distance from 0 is about the posterior's radius.
            # Half of that damps oscillations across it.
            length = jnp.linalg.norm(position) / 2
            return state._replace(
                tuning=state.tuning._replace(L=length, step_size=factor * state.tuning.step_size)
            )

        def step_chain(state: _State) -> tuple[_State, Metrics]:
            state, info = advance_chain(state)
            return state, {
                "lp": state.chain.logdensity,
                "n_steps": jnp.full((), GRADIENTS_PER_STEP, int),
                "diverging": ~jnp.asarray(info.nonans),
                "step_size": state.tuning.step_size,
            }

        tune = tune_with_blackjax if objective.defaults.estimates_posterior_scale else tune_step_size
        return Kernel(init_chain, step_chain, lambda state: state.chain.position, tune)


def _estimate_rounding_variance(chain: Any) -> Array:
    """Return the lowest energy variance that exceeds rounding. A lower target drives the step to 0."""
    magnitude = jnp.abs(chain.logdensity) + jnp.linalg.norm(chain.position * chain.logdensity_grad)
    return (10 * jnp.finfo(magnitude.dtype).eps * magnitude) ** 2 / chain.position.size
