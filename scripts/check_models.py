"""Compare each method's default fit with a long run of NumPyro's NUTS, on models as astronomers write them.

    python scripts/check_models.py

It prints a Markdown table with CPU times, and exits with status 1 if a fit is inaccurate without a warning.
All the data are simulated, except those of the eight schools (Rubin 1981).
"""

import argparse
import sys
import time
import warnings
from typing import Any

import jax
import numpy as np
import numpyro
import optax
from numpyro.diagnostics import summary
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide, init_to_median, init_to_value

import bnnrg
from benchmarks.astronomy_models import PROBLEMS, Problem

METHOD_NAMES = "ivon", "svi", "laplace"
GUIDES = {"AutoNormal": autoguide.AutoNormal, "AutoMultivariateNormal": autoguide.AutoMultivariateNormal}
TOLERANCE, DRAW_COUNT, PEER_STEP_COUNT = 0.25, 20_000, 20_000


def sample_reference(problem: Problem) -> dict[str, np.ndarray]:
    """Return draws from NUTS, after checking their effective sample size."""
    strategy = init_to_value(values=problem.reference_start) if problem.reference_start else init_to_median
    kernel = NUTS(problem.model, dense_mass=True, target_accept_prob=0.95, init_strategy=strategy)
    mcmc = MCMC(kernel, num_warmup=2000, num_samples=DRAW_COUNT, progress_bar=False)
    mcmc.run(jax.random.key(0), **problem.data)
    draws = jax.device_get(mcmc.get_samples())
    if (ess := min(np.min(site["n_eff"]) for site in summary(draws, group_by_chain=False).values())) < 300:
        raise RuntimeError(f"the reference has an effective sample size of only {ess:.0f}")
    return draws


def fit_with_numpyro(problem: Problem, guide_type: Any) -> dict[str, np.ndarray]:
    """Return draws from one of NumPyro's autoguides, trained for as many steps as bnnrg's ``svi``."""
    guide, optimiser = (
        guide_type(problem.model),
        optax.adam(optax.cosine_decay_schedule(0.05, PEER_STEP_COUNT)),
    )
    svi = SVI(problem.model, guide, optimiser, Trace_ELBO())
    result = svi.run(
        jax.random.key(0), PEER_STEP_COUNT, progress_bar=False, stable_update=True, **problem.data
    )
    return jax.device_get(
        guide.sample_posterior(jax.random.key(1), result.params, sample_shape=(DRAW_COUNT,), **problem.data)
    )


def compute_errors(draws: dict[str, np.ndarray], reference: dict[str, np.ndarray]) -> tuple[float, float]:
    """Return the largest error of a mean, in standard deviations, and the largest of a width."""
    actual, expected = (
        np.column_stack([sites[name] for name in reference]).astype(float) for sites in (draws, reference)
    )
    return np.max(np.abs(actual.mean(0) - expected.mean(0)) / expected.std(0)), np.max(
        np.abs(actual.std(0) / expected.std(0) - 1)
    )


def main() -> None:
    """Print a row for each model that the command line selects."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=PROBLEMS, default=list(PROBLEMS), metavar="NAME")
    parser.add_argument("--methods", nargs="+", default=[*METHOD_NAMES, *GUIDES], metavar="NAME")
    options, failure_count = parser.parse_args(), 0
    warnings.simplefilter("ignore", bnnrg.ConvergenceWarning)
    numpyro.enable_validation(False)
    print("| Model |", " | ".join(options.methods), "|\n|---|" + "---|" * len(options.methods))
    for model_name in options.models:
        problem, cells = PROBLEMS[model_name](np.random.default_rng(0)), []
        reference = sample_reference(problem)
        for name in options.methods:
            start_time, has_warning = time.process_time(), False
            if name in GUIDES:
                draws = fit_with_numpyro(problem, GUIDES[name])
            else:
                posterior = bnnrg.fit(problem.model, problem.data, name, progress=False)
                draws, has_warning = posterior.draws(DRAW_COUNT), bool(posterior.warnings)
            seconds, errors = time.process_time() - start_time, compute_errors(draws, reference)
            is_silently_wrong = not has_warning and not max(errors) <= TOLERANCE
            failure_count += is_silently_wrong and name not in GUIDES
            verdict = ", warns" if has_warning else ", **wrong**" if is_silently_wrong else ""
            cells.append(f"{errors[0]:.2f}, {errors[1]:.0%}{verdict} ({seconds:.0f} s)")
        print(f"| {model_name} |", " | ".join(cells), "|", flush=True)
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main()
