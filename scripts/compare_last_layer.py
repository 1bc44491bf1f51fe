"""Compare variational fits of the pretrained network's last layer with a converged run of NUTS.

    python scripts/compare_last_layer.py [--temperature T]

Every method has the same target: the same temperature and prior, and the same augmented views of MiraBest's
training galaxies. It prints the diagnostics of NUTS, and a Markdown table for the validation galaxies.
"""

import argparse
import time
from typing import Any

import jax
import numpy as np
from numpyro.diagnostics import summary
from scipy.special import softmax

import bnnrg

DRAW_COUNT = 2000
METHODS = [
    *(("ivon", covariance) for covariance in ("diagonal", "kronecker", "full")),
    *(("svi", covariance) for covariance in ("diagonal", "full")),
]


def main() -> None:
    """Fit the reference and each method, and print how they differ."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--temperature", type=float, default=0.03)
    temperature, start, data = parser.parse_args().temperature, bnnrg.pretrained(), bnnrg.datasets.mirabest()
    model, weights = start.model, start.sites.unflatten_position(start.approximation.centre)
    features = np.asarray(
        jax.jit(
            lambda images: model.flax_network.compute_layer_inputs(weights, model.prepare(images), "output")
        )(data.validation.images)
    )

    def fit_last_layer(method: str, **settings: Any) -> tuple[Any, float]:
        start_time = time.process_time()
        posterior = bnnrg.fit(
            model,
            data.train,
            method,
            start=start,
            latent_sites="output.*",
            temperature=temperature,
            **settings,
        )
        return posterior, time.process_time() - start_time

    def compute_logits(posterior: Any) -> np.ndarray:
        positions = np.concatenate(
            [
                posterior.approximation.sample_draws(indices, 0)[:, start.sites.get_indices(model.last_layer)]
                for indices in np.split(np.arange(DRAW_COUNT), 10)
            ]
        )
        return features @ positions[:, :-2].reshape(DRAW_COUNT, -1, 2) + positions[:, None, -2:]

    reference, cpu_seconds = fit_last_layer("nuts")
    statistics = summary({"weights": reference.approximation.values.swapaxes(0, 1)})["weights"]
    print(f"NUTS took {cpu_seconds:.0f} CPU seconds.\n{bnnrg.diagnose(reference)}")
    r_hat, sample_size = statistics["r_hat"].max(), statistics["n_eff"].min()
    print(f"Weights: R-hat at most {r_hat:.3f}, ESS at least {sample_size:.0f}\n")
    expected = compute_logits(reference)

    print("| Method | Covariance | Gap: mean, largest | Width: median, range | CPU (s) |")
    print("|---|---|---|---|---|")
    for method, covariance in METHODS:
        posterior, cpu_seconds = fit_last_layer(method, covariance=covariance)
        logits = compute_logits(posterior)
        gaps = np.abs(softmax(logits, -1).mean(0) - softmax(expected, -1).mean(0))[:, 0]
        ratios = np.diff(logits).std(0) / np.diff(expected).std(0)
        print(
            f"| `{method}` | {covariance} | {gaps.mean():.4f}, {gaps.max():.4f} | "
            f"{np.median(ratios):.2f}, {ratios.min():.2f} to {ratios.max():.2f} | {cpu_seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
