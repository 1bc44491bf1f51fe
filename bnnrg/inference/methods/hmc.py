"""Hamiltonian Monte Carlo from NumPyro, with a fixed number of steps or the no-U-turn rule."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo

from bnnrg.inference.method import Metrics
from bnnrg.inference.methods.sampling import Kernel, LogDensity, Sampler
from bnnrg.inference.objective import Objective
from bnnrg.settings import declare_boolean, declare_count, declare_fraction, declare_positive


@dataclass(frozen=True, kw_only=True)
class Hamiltonian(Sampler):
    """The settings and the kernel that HMC and NUTS share."""

    step_size: float = declare_positive()
    """Where adaptation starts, or the step size itself without it."""
    adapt_step_size: bool = declare_boolean(True)
    adapt_mass: bool = declare_boolean()
    target_acceptance: float = declare_fraction()

    def _build_numpyro_kernel(
        self, log_density: LogDensity, algorithm: str, jitter: float, **options: Any
    ) -> Kernel:
        init_kernel, sample_kernel = hmc(lambda position: -log_density(position), algo=algorithm)

        def init_chain(position: Array | ParamInfo, key: Array) -> Any:
            return init_kernel(
                position,
                self.warmup,
                step_size=self.step_size,
                adapt_step_size=self.adapt_step_size,
                adapt_mass_matrix=self.adapt_mass,
                target_accept_prob=self.target_acceptance,
                trajectory_length=None,
                rng_key=key,
                **options,
            )

        def step_chain(state: Any) -> tuple[Any, Metrics]:
            # NumPyro keeps the kernel's settings in a closure, which only init_kernel fills in.
            jax.eval_shape(
                init_chain, ParamInfo(state.z, state.potential_energy, state.z_grad), state.rng_key
            )
            if not self.adapt_mass:
                # Each new window restarts step size adaptation, and a short warm-up's last is too short.
                state = _replace_adaptation(state, window_idx=jnp.zeros_like(state.adapt_state.window_idx))
            tuned_size = state.adapt_state.step_size
            noise = jax.random.uniform(jax.random.fold_in(state.rng_key, 7), minval=-1)
            step_size = tuned_size * (1 + jitter * noise)
            new_state = sample_kernel(_replace_adaptation(state, step_size=step_size))
            if self.adapt_step_size:
                tuned_size = jnp.where(state.i < self.warmup, new_state.adapt_state.step_size, tuned_size)
            # A tree of depth d has from 2 ** (d - 1) to 2 ** d - 1 steps.
            tree_depth = jnp.frexp(jnp.asarray(new_state.num_steps, float))[1]
            return _replace_adaptation(new_state, step_size=tuned_size), {
                **({"tree_depth": tree_depth} if algorithm == "NUTS" else {}),
                "lp": -new_state.potential_energy,
                "energy": new_state.energy,
                "n_steps": jnp.asarray(new_state.num_steps, int),
                "diverging": new_state.diverging,
                "acceptance_rate": new_state.accept_prob,
                "step_size": step_size,
            }

        return Kernel(init_chain, step_chain, lambda state: state.z)


def _replace_adaptation(state: Any, **changes: Array) -> Any:
    return state._replace(adapt_state=state.adapt_state._replace(**changes))


@dataclass(frozen=True, kw_only=True)
class HMC(Hamiltonian):
    """Trajectories of a fixed number of leapfrog steps, as in the paper."""

    name: ClassVar[str] = "hmc"
    sections: ClassVar[tuple[str, ...]] = "hmc", "hamiltonian", "sampler"

    steps: int = declare_count()
    jitter: float = declare_fraction(0.3)
    """Each trajectory's step size varies by up to this fraction, which prevents periodic trajectories."""

    @property
    def gradients_per_iteration(self) -> int:
        return self.steps

    def build_kernel(self, objective: Objective, log_density: LogDensity) -> Kernel:
        return self._build_numpyro_kernel(log_density, "HMC", self.jitter, num_steps=self.steps)


@dataclass(frozen=True, kw_only=True)
class NUTS(Hamiltonian):
    """Trajectories that end at a U-turn, or at ``2 ** max_tree_depth - 1`` steps."""

    name: ClassVar[str] = "nuts"
    sections: ClassVar[tuple[str, ...]] = "nuts", "hamiltonian", "sampler"

    max_tree_depth: int = declare_count()

    @property
    def gradients_per_iteration(self) -> int:
        return 2**self.max_tree_depth - 1

    def build_kernel(self, objective: Objective, log_density: LogDensity) -> Kernel:
        return self._build_numpyro_kernel(log_density, "NUTS", 0.0, max_tree_depth=self.max_tree_depth)
