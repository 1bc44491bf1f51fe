"""Markov chains: the base of HMC, NUTS, MCLMC and SGHMC."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bnnrg.errors import InputError
from bnnrg.inference.basis import Basis
from bnnrg.inference.convergence import check_chains
from bnnrg.inference.full_batch import MONITORED_ROW_COUNT
from bnnrg.inference.method import Method, Metrics, Plan, RunSubfit, declare_augment
from bnnrg.inference.methods.ivon import IVON
from bnnrg.inference.methods.training import find_largest_divisor
from bnnrg.inference.modes import sample_position_near_mode, search_modes
from bnnrg.inference.objective import Objective
from bnnrg.posterior.approximations import Approximation, Samples
from bnnrg.posterior.posterior import History
from bnnrg.settings import declare_count

INITIAL_DISPERSION = 2.0
"""Chains start this far apart, so that R-hat can detect several modes."""
MAX_CHUNK_SIZE = 100
ACCUMULATED_METRICS = "n_steps", "diverging"
"""Thinning must not hide the work or the divergences of the iterations that it drops."""

type LogDensity = Callable[[Array], Array]


def map_coordinates(basis: Basis | None, coordinates: Array) -> Array:
    """Return the flat latents at a kernel's ``coordinates``."""
    return coordinates if basis is None else basis.map_coordinates(coordinates)


class Kernel(NamedTuple):
    """The transitions of one chain."""

    init: Callable[[Array, Array], Any]
    """Maps a position and a key to a state."""
    step: Callable[[Any], tuple[Any, Metrics]]
    """Maps a state to the next, and to ``lp``, ``n_steps``, ``diverging`` and other metrics."""
    get_position: Callable[[Any], Array]
    tune: Callable[[Any], Any] | None = None
    """One round of warm-up, if ``step`` does not adapt by itself."""


class SamplerState(NamedTuple):
    chain: Any
    step_index: Array
    """Negative during warm-up."""
    totals: Metrics
    """``ACCUMULATED_METRICS`` since the last draw."""
    basis: Basis | None
    """The coordinates that the kernel works in; None if those are the latents themselves."""


@dataclass(frozen=True, kw_only=True)
class Sampler(Method):
    """A method that runs Markov chains on the full batch. A subclass provides a :class:`Kernel`."""

    sections: ClassVar[tuple[str, ...]] = ("sampler",)

    chains: int = declare_count()
    warmup: int = declare_count(minimum=0)
    """Iterations that tune the sampler, and are then dropped."""
    draws: int = declare_count(minimum=4)
    """How many draws each chain keeps."""
    thinning: int = declare_count()
    """Iterations for each kept draw."""
    start_epochs: int = declare_count(minimum=0)
    """Each chain starts from a draw of its own iVON fit of this many epochs; with 0 there is no such fit."""
    augment: bool | Callable = declare_augment()
    """Whether the objective augments each row once, before sampling; or the function that does."""
    rotations: int = declare_count(1)
    """Each row's log likelihood is the mean over this many augmented copies."""

    def build_kernel(self, objective: Objective, log_density: LogDensity) -> Kernel:
        """Return the transitions that leave ``log_density`` invariant."""
        raise NotImplementedError

    @property
    def gradients_per_iteration(self) -> int:
        raise NotImplementedError

    @property
    def warmup_step_count(self) -> int:
        """The number of calls of the kernel's ``tune``, or without it of ``step``, in warm-up."""
        return self.warmup

    def uses_basis(self, objective: Objective) -> bool:
        """Return whether the chains run in coordinates that whiten the best mode, and start around it."""
        return objective.defaults.whitens_chains

    def fix_augmentation(self, objective: Objective, key: Array) -> Objective:
        """Return the objective that the chains sample."""
        return objective.fix_augmentation(key, self.rotations) if self.augment else objective

    def resolve_settings(self, objective: Objective) -> Self:
        objective.check_deterministic(self.name)
        if self.rotations > 1 and not (self.augment and objective.has_augmentation):
            raise InputError(f"rotations={self.rotations} needs a Classifier and augment=True")
        return super().resolve_settings(objective)

    def count_gradient_evaluations(self) -> int:
        iteration_count = self.warmup + self.draws * self.thinning
        return self.chains * (
            self.start_epochs + iteration_count * self.rotations * self.gradients_per_iteration
        )

    def build_plan(self, objective: Objective, key: Array, run_subfit: RunSubfit) -> Plan:
        position_key, augment_key, chain_key = jax.random.split(key, 3)
        basis = None
        if self.uses_basis(objective):
            basis = search_modes(objective, self.temperature, position_key, is_diagonal=False).basis
            noise = jax.random.normal(position_key, (self.chains, objective.sites.size))
            positions = list(INITIAL_DISPERSION * np.asarray(noise))
        else:
            positions = self._sample_positions(objective, position_key, run_subfit)
        objective = self.fix_augmentation(objective, augment_key)
        keys = list(jax.random.split(chain_key, self.chains))
        iterations_per_step = self._count_iterations_per_step(objective)
        steps_per_draw, first_step = self.thinning // iterations_per_step, self.warmup_step_count
        return Plan(
            objective.prepare_full_batch(),
            [(position, key, basis) for position, key in zip(positions, keys, strict=True)],
            keys,
            range(first_step + steps_per_draw - 1, first_step + self.draws * steps_per_draw, steps_per_draw),
            min(max(self._count_iterations_per_chunk(objective) // iterations_per_step, 1), MAX_CHUNK_SIZE),
            optimizes_init=True,
        )

    def init(self, objective: Objective, *arguments: Any) -> SamplerState:
        totals = {"n_steps": jnp.zeros((), int), "diverging": jnp.zeros((), bool)}
        position, key, basis = arguments
        chain = self.bind_kernel(objective, basis).init(position, key)
        return SamplerState(chain, jnp.full((), -self.warmup_step_count, int), totals, basis)

    def step(self, objective: Objective, state: SamplerState, key: Array) -> tuple[SamplerState, Metrics]:
        """One step of warm-up, or one draw. A long thinning interval is split into several steps."""
        kernel, iteration_count = (
            self.bind_kernel(objective, state.basis),
            self._count_iterations_per_step(objective),
        )
        transition, is_warmup = jax.jit(kernel.step), state.step_index < 0
        metrics = jax.tree.map(jnp.zeros_like, jax.eval_shape(transition, state.chain)[1])
        continues_draw = state.step_index % (self.thinning // iteration_count) > 0
        metrics |= {name: total * continues_draw for name, total in state.totals.items()}

        def run_iteration(_: Array, carry: tuple[Any, Metrics]) -> tuple[Any, Metrics]:
            chain, latest = transition(carry[0])
            return chain, latest | {name: carry[1][name] + latest[name] for name in ACCUMULATED_METRICS}

        chain = (
            state.chain
            if kernel.tune is None
            else lax.cond(is_warmup, kernel.tune, lambda chain: chain, state.chain)
        )
        count = jnp.where(is_warmup, int(kernel.tune is None), iteration_count)
        chain, metrics = lax.fori_loop(0, count, run_iteration, (chain, metrics))

        assert objective.full_batch is not None
        position = map_coordinates(state.basis, kernel.get_position(chain))
        monitored = objective.compute_log_likelihoods(
            objective.sites.unflatten_position(position), objective.full_batch.monitored_rows
        )
        state = SamplerState(
            chain, state.step_index + 1, {name: metrics[name] for name in ACCUMULATED_METRICS}, state.basis
        )
        return state, metrics | {"position": position, "monitored": monitored[:MONITORED_ROW_COUNT]}

    def build_approximation(self, objective: Objective, states: list[Any], history: History) -> Approximation:
        return Samples(history["position"])

    def build_history(self, plan: Plan, history: History) -> History:
        starts = np.stack([map_coordinates(basis, position) for position, _, basis in plan.init_arguments])
        embedded = plan.objective.embed_approximation(Samples(starts[None]))
        assert isinstance(embedded, Samples)
        return {name: rows for name, rows in history.items() if name not in ("position", "step_seconds")} | {
            "seconds": history["seconds"][:, 0],
            "draw_seconds": history["step_seconds"][:, 0],
            "start": embedded.take_draws(np.arange(self.chains)),
        }

    def check_convergence(
        self, objective: Objective, approximation: Approximation, history: History
    ) -> tuple[str, ...]:
        return check_chains(history)

    def bind_kernel(self, objective: Objective, basis: Basis | None) -> Kernel:
        """Return the transitions in the coordinates of ``basis``. A minibatch sampler overrides this."""
        return self.build_kernel(
            objective, lambda z: objective.compute_log_density(map_coordinates(basis, z), self.temperature)
        )

    def _count_iterations_per_chunk(self, objective: Objective) -> int:
        return objective.defaults.gradients_per_chunk // (self.rotations * self.gradients_per_iteration)

    def _count_iterations_per_step(self, objective: Objective) -> int:
        return find_largest_divisor(
            self.thinning, min(self._count_iterations_per_chunk(objective), self.thinning)
        )

    def _sample_positions(self, objective: Objective, key: Array, run_subfit: RunSubfit) -> list[Any]:
        keys = jax.random.split(key, self.chains)
        if not self.start_epochs:
            return [sample_position_near_mode(objective, key, INITIAL_DISPERSION) for key in keys]
        method = IVON(epochs=self.start_epochs, augment=self.augment).resolve_settings(objective)
        fits = [run_subfit(method, key, f"start of chain {i + 1}") for i, key in enumerate(keys)]
        # A draw is nearer than the mean to the typical set.
        return [fit.sample_draws(np.array([i]), 0)[0] for i, fit in enumerate(fits)]
