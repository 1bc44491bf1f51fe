"""Test and time bnnrg on a GPU, and print each result as it comes.

    pip install -e ".[cuda,test,benchmark]"
    python scripts/check_gpu.py

Without a GPU it runs a small version on the CPU, which only checks that this script and its tests work.
"""

import argparse
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax

import bnnrg
from benchmark import GPU_CONTENDERS, TASKS, record_failure, run_benchmark
from bnnrg.classifier.recipes import configure_fit
from bnnrg.inference import METHODS
from bnnrg.inference.methods.sampling import Sampler
from bnnrg.networks import NETWORKS
from bnnrg.parallel import get_cpu_count
from bnnrg.xla import describe_device, is_cpu_backend

TESTS = Path(__file__).parents[1] / "tests" / "test_gpu.py"
MAX_TEST_PROCESSES = 12
SMALL_TESTS = "polar-False or test_metrics"
SMALL_CASES = [("polar", "hmc")]
PARTS = "paper", "tests", "methods", "peers"


def run_tests(is_small: bool) -> None:
    """Run the GPU tests in several processes that share the GPU. Raise if any test fails."""
    options = ["--run-gpu-tests-on-cpu", "-k", SMALL_TESTS] if is_small else []
    process_count = min(get_cpu_count(), MAX_TEST_PROCESSES)
    subprocess.check_call(
        [sys.executable, "-m", "pytest", TESTS, "-v", f"--numprocesses={process_count}", *options]
    )


def time_paper_recipe(splits: bnnrg.Splits, is_small: bool) -> None:
    """Print the time and the scores of the paper's iVON fit, with compilation, checkpoints and saving."""
    model, method = bnnrg.recipe("paper", "ivon", splits, **({"epochs": 2, "ess": 5840} if is_small else {}))
    with TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        posterior = bnnrg.fit(model, splits, method, out=Path(directory, "posterior.h5"), progress=False)
        seconds = time.perf_counter() - start_time
    scores = bnnrg.evaluate(posterior, splits.test)
    print(
        f"\nThe paper's iVON, {posterior.settings['epochs']} epochs: {seconds:.1f} s in all, "
        f"{posterior.history['step_seconds'].sum():.1f} s in the epochs; "
        f"test error {scores['error']:.2f}%, NLL {scores['nll']:.3f}, UCE {scores['uce']:.2f}",
        flush=True,
    )


def time_methods(splits: bnnrg.Splits, is_small: bool, failures: list[str]) -> None:
    """Print, for each network and method, the time of a short fit and of one gradient on all the images."""
    print(f"\n{'Network':<9}{'Method':<10}{'Short fit (s)':>14}{'Epoch or gradient (ms)':>24}", flush=True)
    for network, name in SMALL_CASES if is_small else product(NETWORKS, METHODS):
        with record_failure(f"{network}, {name}", failures):
            fit_seconds, step_seconds = time_method(splits, network, name, epochs=2 if is_small else 20)
            print(f"{network:<9}{name:<10}{fit_seconds:>14.1f}{1000 * step_seconds:>24.2f}", flush=True)


def time_method(splits: bnnrg.Splits, network: str, name: str, epochs: int) -> tuple[float, float]:
    """Return the seconds of a short fit, and of its last epoch or of a sampler's last gradient."""
    is_sampler = issubclass(METHODS[name], Sampler)
    settings = {"chains": 1, "start_epochs": 0, "warmup": 0, "draws": 4} if is_sampler else {"epochs": epochs}
    model, method = configure_fit(name, splits, network=network, settings=settings)
    posterior = bnnrg.fit(model, splits.train, method, progress=False)
    history = posterior.history
    seconds = history["draw_seconds"] / history["n_steps"][:, 0] if is_sampler else history["step_seconds"]
    # The first chunk also loads the compiled kernels.
    return posterior.seconds, seconds[-1]


def time_peers(splits: bnnrg.Splits, is_small: bool, failures: list[str]) -> None:
    """Print the benchmark against PyTorch, and the cost of the paper's HMC at the measured gradient time."""
    entries, tasks = (
        ({"bnnrg": GPU_CONTENDERS["bnnrg"]}, {"gradients": TASKS["gradients"]})
        if is_small
        else (GPU_CONTENDERS, TASKS)
    )
    print()
    gradient_seconds = run_benchmark(splits, entries, tasks, 1 if is_small else 5, failures)[
        "gradients", "bnnrg"
    ]
    hmc: Any = bnnrg.recipe("paper", "hmc")[1]
    count = hmc.count_gradient_evaluations()
    print(f"\nThe paper's HMC: {count:,} gradients would take {count * gradient_seconds / 3600:.1f} hours")


def main() -> None:
    """Run the parts that the command line selects, and exit with status 1 if any of them failed."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", default="mirabest", help="mirabest, simulated or an HDF5 set")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options, is_small, start_time = parser.parse_args(), is_cpu_backend(), time.perf_counter()
    splits = bnnrg.datasets.simulated(0, 20, 4) if is_small else bnnrg.datasets.open_splits(options.data)
    print(f"{describe_device()}; {len(splits.train)} images of {splits.train.name}", flush=True)
    if is_small:
        print("JAX found NO GPU, so this is the small version, and its times mean nothing.", flush=True)
        # Compilation takes most of the small version's time. The variable is for the benchmark's processes.
        jax.config.update("jax_disable_most_optimizations", True)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"

    warnings.simplefilter("ignore", bnnrg.ConvergenceWarning)
    failures: list[str] = []
    parts: dict[str, Callable[[], None]] = {
        "paper": partial(time_paper_recipe, splits, is_small),
        "tests": partial(run_tests, is_small),
        "methods": partial(time_methods, splits, is_small, failures),
        "peers": partial(time_peers, splits, is_small, failures),
    }
    for name in options.parts:
        with record_failure(name, failures):
            parts[name]()
    print(f"\nFinished in {time.perf_counter() - start_time:.0f} s", flush=True)
    if failures:
        sys.exit(f"FAILED: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
