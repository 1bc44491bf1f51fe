"""Measure whether iVON's covariance, as the inverse mass matrix of HMC, raises its effective sample size.

    python scripts/compare_mass_matrices.py [--images N] [--draws N]

iVON and HMC have the same target: PolarNet on some of MiraBest's training galaxies, without augmentation.
Every chain starts from a draw of the iVON fit. It prints a Markdown table, for 100 validation galaxies.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jax import Array

import bnnrg
from bnnrg.inference.methods.sampling import Kernel
from bnnrg.posterior.approximations import KroneckerGaussian, rotate_offsets

IVON_SETTINGS: dict[str, Any] = {"epochs": 400, "batch_size": 50, "learning_rate": 0.025, "b1": 0.9}
TARGET: dict[str, Any] = {"temperature": 0.03, "augment": False}
CHAIN_COUNT, WARMUP = 2, 40


def build_sampler(starts: np.ndarray, map_noise: Callable[[Array], Array], **settings: Any) -> bnnrg.HMC:
    """Return HMC in the coordinates that ``map_noise`` maps to weights, from the coordinates ``starts``."""

    class PreconditionedHMC(bnnrg.HMC):
        def _sample_positions(self, *arguments: Any) -> list[Any]:  # type: ignore[override]
            return list(starts)

        def build_kernel(self, objective: Any, log_density: Callable) -> Kernel:
            kernel = super().build_kernel(objective, lambda noise: log_density(map_noise(noise)))
            return kernel._replace(get_position=lambda state: map_noise(kernel.get_position(state)))

    return PreconditionedHMC(chains=CHAIN_COUNT, warmup=WARMUP, **TARGET, **settings)


def map_gaussian_noise(gaussian: Any, noise: Array) -> Array:
    """Return the draw of ``gaussian`` that the standard normal ``noise`` stands for."""
    if isinstance(gaussian, KroneckerGaussian):
        layouts, offsets = gaussian.layouts.tolist(), gaussian.eigenscale * noise[None]
        return rotate_offsets(layouts, gaussian.mean, gaussian.eigenvectors, offsets)[0]
    return gaussian.mean + gaussian.scale * noise


def main() -> None:
    """Fit iVON with each covariance, run HMC with each mass matrix, and print the diagnostics."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--draws", type=int, default=100)
    options, splits = parser.parse_args(), bnnrg.datasets.mirabest()
    warnings.simplefilter("ignore", bnnrg.ConvergenceWarning)
    splits = replace(splits, train=splits.train[: options.images])
    model, samplers = bnnrg.Classifier(), dict[str, bnnrg.HMC]()
    noise = np.random.default_rng(0).standard_normal((CHAIN_COUNT, model.sites.size), np.float32)
    for covariance in "diagonal", "kronecker":
        posterior = bnnrg.fit(model, splits, covariance=covariance, progress=False, **IVON_SETTINGS, **TARGET)
        map_noise = partial(map_gaussian_noise, posterior.approximation)
        if not samplers:
            samplers["Identity"] = build_sampler(np.array(list(map(map_noise, noise))), lambda x: x)
        samplers[f"iVON, {covariance}"] = build_sampler(noise, map_noise, step_size=0.005)

    print("| Inverse mass matrix | Median R-hat | Median ESS | ESS per second | Divergences |")
    print("|---" * 5 + "|")
    for name, sampler in samplers.items():
        chains = bnnrg.diagnose(bnnrg.fit(model, splits, sampler, draws=options.draws, progress=False)).chains
        keys = "prediction_r_hat", "prediction_ess", "prediction_ess_per_second", "divergences"
        print(f"| {name} |", " | ".join(f"{chains[key]:.3g}" for key in keys), "|", flush=True)


if __name__ == "__main__":
    main()
