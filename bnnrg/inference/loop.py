"""The loop that runs every method. It owns chunks, progress, checkpoints, the history and divergence."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from jax import Array

from bnnrg.errors import DivergenceError
from bnnrg.inference.checkpoint import Checkpoint
from bnnrg.inference.chunks import ChunkRunner
from bnnrg.inference.method import Callback, Method, Plan
from bnnrg.inference.objective import Objective
from bnnrg.posterior.approximations import Approximation
from bnnrg.posterior.posterior import History
from bnnrg.progress import open_progress_bar, print_status

CHECKPOINT_SECONDS = 3.0


@dataclass(frozen=True)
class FitResult:
    """What a method made of an objective."""

    approximation: Approximation
    history: History
    warnings: tuple[str, ...]
    objective: Objective
    """The objective that was fitted, with any augmentation that the method fixed."""


class InferenceLoop:
    """Runs methods with their files in ``directory``. If ``resumable``, it saves checkpoints there."""

    def __init__(self, directory: Path, resumable: bool = False, progress: bool = False) -> None:
        self.directory, self.resumable, self.progress = directory, resumable, progress
        self._start_time = time.perf_counter()
        self._runners: dict[tuple[Method, Objective], ChunkRunner] = {}

    @property
    def seconds(self) -> float:
        """Wall time so far, including that of earlier processes up to their last checkpoint."""
        return time.perf_counter() - self._start_time

    def run_method(
        self,
        method: Method,
        objective: Objective,
        key: Array,
        name: str | None = None,
        callback: Callback | None = None,
    ) -> FitResult:
        """Return the fit of ``objective`` by a resolved ``method``, resuming any checkpoint of ``name``."""

        def run_subfit(submethod: Method, key: Array, name: str) -> Approximation:
            return self.run_method(submethod, objective, key, name).approximation

        plan = method.build_plan(objective, key, run_subfit)
        states, history = self._run_chains(method, plan, name or method.name, callback)
        approximation = method.build_approximation(plan.objective, states, history)
        warnings = plan.warnings + method.check_convergence(plan.objective, approximation, history)
        return FitResult(approximation, method.build_history(plan, history), warnings, plan.objective)

    def _run_chains(
        self, method: Method, plan: Plan, name: str, callback: Callback | None
    ) -> tuple[list[Any], History]:
        if (method, plan.objective) not in self._runners:
            self._runners[method, plan.objective] = ChunkRunner(method, plan)
        runner, step_count = self._runners[method, plan.objective], plan.recorded_steps.stop
        checkpoint = Checkpoint(self.directory / name.replace(" ", "-"))
        states, completed_count, seconds = checkpoint.restore_state(runner.init_states(plan))
        self._start_time = min(self._start_time, time.perf_counter() - seconds)
        if 0 < completed_count < step_count and self.progress:
            print_status(f"Resuming {name} at step {completed_count} of {step_count}.")

        save_time = time.perf_counter()
        with open_progress_bar(name, step_count, completed_count, self.progress) as update_progress:
            for steps in _iterate_chunks(plan, completed_count):
                previous_states = states
                states, metrics, chunk_seconds = runner.run_chunk(plan, states, steps)
                if steps.start >= plan.recorded_steps.start:
                    _check_divergence(method, plan, name, states, metrics, steps)
                stop_step = None
                if indices := [i for i, step in enumerate(steps) if step in plan.recorded_steps]:
                    shape, row_seconds = (
                        (len(indices), len(states)),
                        plan.recorded_steps.step * chunk_seconds / len(steps),
                    )
                    rows = {metric: values[indices] for metric, values in metrics.items()} | {
                        "seconds": np.full(shape, self.seconds),
                        "step_seconds": np.full(shape, row_seconds),
                    }
                    first_index = plan.recorded_steps.index(steps[indices[0]])
                    if callback and (row_count := _run_callback(callback, first_index, rows)):
                        rows = {metric: values[:row_count] for metric, values in rows.items()}
                        stop_step = steps[indices[row_count - 1]] + 1
                    checkpoint.append_history(rows)
                if stop_step is not None:
                    # The same keys repeat the chunk's first steps, so the fit ends where the callback asked.
                    states, *_ = runner.run_chunk(plan, previous_states, range(steps.start, stop_step))
                    break
                update_progress(steps.stop)
                is_due = steps.stop == step_count or time.perf_counter() > save_time + CHECKPOINT_SECONDS
                if self.resumable and is_due:
                    checkpoint.save_state(states, steps.stop, self.seconds)
                    save_time = time.perf_counter()
        return states, checkpoint.read_history()


def _run_callback(callback: Callback, first_index: int, rows: History) -> int | None:
    """Call ``callback`` on the first chain's scalars in each row. If it stops, return the row count."""
    columns = {name: values[:, 0].tolist() for name, values in rows.items() if values.ndim == 2}
    for index, values in enumerate(zip(*columns.values(), strict=True)):
        result = callback(first_index + index, dict(zip(columns, values, strict=True)))
        # A logger's own return value, such as a count of characters, must not stop the fit.
        if isinstance(result, bool | np.bool | Array) and result:
            return index + 1
    return None


def _iterate_chunks(plan: Plan, first_step: int) -> Iterator[range]:
    """Yield the steps of each chunk from ``first_step``. No chunk spans the end of warm-up."""
    for start, stop in pairwise((0, plan.recorded_steps.start, plan.recorded_steps.stop)):
        for step in range(max(start, first_step), stop, plan.chunk_size):
            yield range(step, min(step + plan.chunk_size, stop))


def _check_divergence(
    method: Method, plan: Plan, name: str, states: list[Any], metrics: History, steps: range
) -> None:
    for chain, state in enumerate(states):
        chain_metrics = {metric: rows[:, chain] for metric, rows in metrics.items()}
        cause = method.detect_divergence(
            plan.objective, state, chain_metrics, steps.stop == plan.recorded_steps.stop
        )
        if cause is None and not all(
            np.isfinite(chain_metrics.get(metric, 0)).all() for metric in ("loss", "lp")
        ):
            cause = "the objective is not finite"
        if cause is not None:
            raise DivergenceError(f"{name} diverged by step {steps.stop}: {cause}")
