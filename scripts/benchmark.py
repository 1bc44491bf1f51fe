"""Time bnnrg beside its peers on the paper's LeNet, on a GPU if there is one.

    pip install -e ".[benchmark]"
    python scripts/benchmark.py

Each contender has a process of its own. They alternate in each round, so that changes in the
machine's load affect all of them. Compilation is left out of every figure, by an untimed first round.
"""

import argparse
import multiprocessing
import os
import pkgutil
import platform
import resource
import statistics
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from operator import methodcaller
from typing import Any, NamedTuple
from unittest import mock

from bnnrg.datasets import Splits, open_splits
from bnnrg.xla import describe_device, is_cpu_backend

RETAIN_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
"""Keeps freed memory in the process, which saves PyTorch from page faults on every step."""


class Entry(NamedTuple):
    """A contender: the class that implements the tasks, and how to run it."""

    class_path: str
    arguments: tuple[Any, ...]
    environment: Mapping[str, str] = {}
    is_slow: bool = False
    """Whether it is timed in the first round only."""


class Task(NamedTuple):
    """A method of each contender, and its argument."""

    method_name: str
    count_on_cpu: int
    count_on_gpu: int
    title: str
    is_per_item: bool = True
    """Whether the time is divided by the argument."""


BNNRG, PYTORCH = "benchmarks.bnnrg_contender:Contender", "benchmarks.pytorch_peer:Peer"
CPU_CONTENDERS = {
    "bnnrg": Entry(BNNRG, ("auto",)),
    "PyTorch, tuned": Entry(PYTORCH, (True, ""), RETAIN_MEMORY),
    "PyTorch, tuned, forward compiled": Entry(PYTORCH, (True, "forward"), RETAIN_MEMORY),
    "PyTorch, tuned, all compiled": Entry(PYTORCH, (True, "all"), RETAIN_MEMORY),
    "PyTorch, plain": Entry(PYTORCH, (False, ""), is_slow=True),
    "NumPyro + lax.conv": Entry(BNNRG, ("dense",), is_slow=True),
}
GPU_CONTENDERS = {
    "bnnrg": Entry(BNNRG, ("auto",)),
    "PyTorch, CUDA graphs": Entry(PYTORCH, (True, "")),
    "PyTorch, CUDA graphs, compiled": Entry(PYTORCH, (True, "all")),
    "PyTorch, CUDA graphs, no TF32": Entry(PYTORCH, (True, "", False)),
}
TASKS = {
    "epochs": Task("train_epochs", 5, 100, "One epoch"),
    "predict": Task("predict_test_set", 200, 200, "Test set x 200 draws", is_per_item=False),
    "gradients": Task("compute_gradients", 5, 50, "One full-batch gradient in HMC"),
}
SKIPPED = {("gradients", "NumPyro + lax.conv")}
"""Inside HMC's loop on a CPU, the gradient of lax.conv takes most of a minute."""

contender: Any = None
"""In a worker process, the one contender that it holds."""


@contextmanager
def record_failure(name: str, failures: list[str]) -> Iterator[None]:
    """Print any exception of the block and append ``name`` to ``failures``, so that later blocks run."""
    try:
        yield
    except Exception:
        print(f"FAILED: {name}\n{traceback.format_exc()}", flush=True)
        failures.append(name)


def build_contender(entry: Entry, data: Any) -> None:
    """Construct this worker's contender."""
    global contender
    contender = pkgutil.resolve_name(entry.class_path)(data, *entry.arguments)


def time_task(method_name: str, count: int) -> float:
    """Return the seconds that this worker's contender takes for a task."""
    start_time = time.perf_counter()
    methodcaller(method_name, count)(contender)
    return time.perf_counter() - start_time


def get_peak_gigabytes() -> float:
    """Return this process's peak resident memory."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if platform.system() == "Darwin" else 1e6
    )


def run_benchmark(
    splits: Splits,
    entries: Mapping[str, Entry],
    tasks: Mapping[str, Task],
    round_count: int,
    failures: list[str],
) -> dict[tuple[str, str], float]:
    """Print each task's times as they are measured, and return the median seconds by (task, contender).

    A contender that raises an exception is appended to ``failures`` and left out of that task.
    """
    data = {
        name: (part.images, part.labels)
        for name, part in (("train", splits.train), ("validation", splits.validation), ("test", splits.test))
    }
    if not all(map(find_spec, ("torch", "ivon"))):
        print('PyTorch is left out; install it with pip install -e ".[benchmark]"')
        entries = {name: entry for name, entry in entries.items() if entry.class_path != PYTORCH}
    versions = (f"{name} {version(name)}" for name in ("jax", "numpyro", "torch") if find_spec(name))
    print(f"{splits.train.name}; {describe_device()};", ", ".join(versions), flush=True)

    medians: dict[tuple[str, str], float] = {}
    with ExitStack() as stack:
        workers = {}
        for name, entry in entries.items():
            with mock.patch.dict(os.environ, entry.environment), record_failure(name, failures):
                worker = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
                worker.submit(build_contender, entry, data).result()
                workers[name] = worker
        # Tasks never alternate: capturing a CUDA graph invalidates the PyTorch peer's earlier graphs.
        for task_name, task in tasks.items():
            count = task.count_on_cpu if is_cpu_backend() else task.count_on_gpu
            times: dict[str, list[float]] = {}
            for name, worker in workers.items():
                if (task_name, name) not in SKIPPED:
                    with record_failure(f"{name}, {task_name}", failures):
                        worker.submit(time_task, task.method_name, count).result()
                        times[name] = []
            for round_index, name in product(range(round_count), times):
                if round_index == 0 or not entries[name].is_slow:
                    seconds = workers[name].submit(time_task, task.method_name, count).result()
                    times[name].append(seconds / count if task.is_per_item else seconds)
            if times:
                print_times(task.title, times)
            medians |= {(task_name, name): statistics.median(seconds) for name, seconds in times.items()}
        print("\nPeak host memory")
        for name, worker in workers.items():
            with record_failure(f"{name}, memory", failures):
                print(f"  {name:36}{worker.submit(get_peak_gigabytes).result():8.2f} GB")
    return medians


def print_times(title: str, times: dict[str, list[float]]) -> None:
    """Print each contender's median time, and its ratio to the first contender's in the same round."""
    reference_name, reference_times = next(iter(times.items()))
    print(f"\n{title}: median ms, and ratio to {reference_name} (median, lowest to highest round)")
    for name, seconds in times.items():
        ratios = [own / reference for own, reference in zip(seconds, reference_times, strict=False)]
        print(
            f"  {name:36}{1000 * statistics.median(seconds):9.2f}"
            f"{statistics.median(ratios):7.2f}x  ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def main() -> None:
    """Run the benchmark that the command line selects."""
    entries = CPU_CONTENDERS if is_cpu_backend() else GPU_CONTENDERS
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", default="mirabest", help="mirabest, simulated or an HDF5 set")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=entries,
        default=list(entries),
        metavar="NAME",
        help=f"any of {list(entries)}",
    )
    options = parser.parse_args()
    selected = {name: entries[name] for name in options.contenders}
    tasks = {name: TASKS[name] for name in options.tasks}
    failures: list[str] = []
    run_benchmark(open_splits(options.data), selected, tasks, options.rounds, failures)
    if failures:
        sys.exit(f"FAILED: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
