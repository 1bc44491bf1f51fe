"""Compiles a method's steps in chunks, and runs them for several chains."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bnnrg import xla
from bnnrg.inference.method import Method, Metrics, Plan
from bnnrg.posterior.posterior import History


class ChunkRunner:
    """A method's ``init`` and chunks of its ``step``, compiled once. Each chain runs on its own thread."""

    def __init__(self, method: Method, plan: Plan) -> None:
        self.method, self.objective, self.chunk_size = method, plan.objective, plan.chunk_size
        self.arrays = jax.device_put(plan.objective.arrays)
        self._init = (xla.jit_reproducible if plan.optimizes_init else xla.jit_unoptimized)(self._init_chain)
        self._advance = xla.jit_optimized(self._advance_chain, allow_tf32=plan.allows_tf32)
        self._executables: dict[Callable, Callable] = {}

    def init_states(self, plan: Plan) -> list[Any]:
        """Return the initial state of each chain."""
        return self._map_chains(self._init, plan.init_arguments)[0]

    def run_chunk(self, plan: Plan, states: list[Any], steps: range) -> tuple[list[Any], History, float]:
        """Return the states after ``steps``, the metrics (step, chain, ...), and the run time."""
        arguments = [
            (state, key, np.int32(steps.start), np.int32(len(steps)))
            for state, key in zip(states, plan.step_keys, strict=True)
        ]
        if plan.is_compiled:
            results, seconds = self._map_chains(self._advance, arguments)
        else:
            start_time = time.perf_counter()
            results = jax.block_until_ready(
                [self._advance_chain(self.arrays, *chain, False) for chain in arguments]
            )
            seconds = time.perf_counter() - start_time
        new_states, metrics = zip(*results, strict=True)
        return (
            list(new_states),
            jax.tree.map(lambda *chains: np.stack(chains, 1)[: len(steps)], *metrics),
            seconds,
        )

    def _map_chains(self, function: Any, arguments: Sequence[tuple[Any, ...]]) -> tuple[list[Any], float]:
        if function not in self._executables:
            # NumPyro's handlers share one global stack, so two threads must never trace at once.
            self._executables[function] = function.lower(self.arrays, *arguments[0]).compile()
        executable, start_time = self._executables[function], time.perf_counter()
        with ThreadPoolExecutor(xla.get_thread_count()) as pool:
            map_chains: Callable = pool.map if len(arguments) > 1 else map
            results = list(
                map_chains(lambda chain: jax.block_until_ready(executable(self.arrays, *chain)), arguments)
            )
        return results, time.perf_counter() - start_time

    def _init_chain(self, arrays: Any, *arguments: Any) -> Any:
        return self.method.init(self.objective.bind_arrays(arrays), *arguments)

    def _advance_chain(
        self, arrays: Any, state: Any, key: Array, first_step: Any, step_count: Any, is_traced: bool = True
    ) -> tuple[Any, Metrics]:
        objective, chunk_key = self.objective.bind_arrays(arrays), jax.random.fold_in(key, first_step)
        step, keys = partial(self.method.step, objective), jax.random.split(chunk_key, self.chunk_size)
        if is_traced:
            state, metrics = _scan_prefix(step, state, keys, step_count)
        else:
            state, metrics = xla.scan_in_python(step, state, keys[:step_count])
        chunk_metrics = self.method.compute_chunk_metrics(
            objective, state, jax.random.fold_in(chunk_key, self.chunk_size)
        )
        return state, metrics | {
            name: jnp.full(self.chunk_size, value) for name, value in chunk_metrics.items()
        }


def _scan_prefix(step: Callable, state: Any, keys: Array, step_count: Array) -> tuple[Any, Metrics]:
    """``lax.scan`` over the first ``step_count`` keys, so that a short chunk needs no other compilation."""
    step = jax.jit(step)  # Traced once for both uses.
    shapes = jax.eval_shape(step, state, keys[0])[1]

    def run_step(index: Array, carry: tuple[Any, Metrics]) -> tuple[Any, Metrics]:
        state, metrics = step(carry[0], keys[index])
        return state, {name: rows.at[index].set(metrics[name]) for name, rows in carry[1].items()}

    zeros = {name: jnp.zeros((len(keys), *shape.shape), shape.dtype) for name, shape in shapes.items()}
    return lax.fori_loop(0, step_count, run_step, (state, zeros))
