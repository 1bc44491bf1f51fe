"""Checks at the end of a fit. Their warnings stay with the posterior, wherever its results appear."""

import jax
import numpy as np
from scipy.special import chdtri

from bnnrg.inference.objective import Objective
from bnnrg.inference.potential import HostPotential
from bnnrg.posterior.approximations import Gaussian
from bnnrg.posterior.diagnostics import compute_chain_statistics
from bnnrg.posterior.latents import constrain_values
from bnnrg.posterior.posterior import History
from bnnrg.xla import jit_unoptimized

MAX_R_HAT = 1.05
MIN_ESS = 100
FALSE_ALARM_RATE = 0.01
IMPORTANCE_DRAW_COUNT = 4000
MAX_DRAWN_VALUES = 2**24
MIN_EFFICIENCY = 0.7
MAX_PARETO_K = 0.7
MAX_MEAN_ERROR, MAX_WIDTH_RATIO = 0.2, 1.17
"""Reweighting misses part of a long tail, so these are below the errors that should be reported, 25%."""


def check_chains(history: History) -> tuple[str, ...]:
    """Return warnings from the log density and the monitored predictions, which symmetries don't affect."""
    r_hats, sample_sizes = compute_chain_statistics(history)
    # The extremes of many noisy estimates must not count as evidence, so the limits allow for that noise.
    draw_count, half_chain_count = history["lp"].size, max(2 * history["lp"].shape[1], 4)
    chi_squared = chdtri(half_chain_count - 1, FALSE_ALARM_RATE / len(r_hats)) / (half_chain_count - 1)
    reliable_sizes = np.maximum(np.minimum(sample_sizes, draw_count / 2), MIN_ESS)
    r_hat_limits = np.maximum(np.sqrt(1 + chi_squared * half_chain_count / reliable_sizes), MAX_R_HAT)
    has_enough_draws = np.median(sample_sizes) >= MIN_ESS and sample_sizes.min() >= MIN_ESS / 2
    warnings = []
    if not ((r_hats <= r_hat_limits).all() and has_enough_draws):
        warnings.append(
            f"NOT CONVERGED: over the log density and predictions, R-hat is up to {r_hats.max():.2f} and "
            f"the effective sample size down to {sample_sizes.min():.0f}; add draws or warm-up."
        )
    if divergence_count := int(history["diverging"].sum()):
        warnings.append(f"{divergence_count} of {draw_count} draws followed a divergence, and may be biased.")
    return tuple(warnings)


def check_gaussian(
    name: str, objective: Objective, gaussian: Gaussian, temperature: float
) -> tuple[str, ...]:
    """Return a warning unless importance sampling confirms the means and widths of ``gaussian``."""
    if not objective.defaults.checks_approximation:
        return ()

    draw_count = min(IMPORTANCE_DRAW_COUNT, max(MAX_DRAWN_VALUES // gaussian.size, 100))
    noise = np.random.default_rng(0).standard_normal((draw_count, gaussian.size), np.float32)
    draws, potential = gaussian.transform_noise(noise), HostPotential(objective, temperature)
    potential.anchor_gradient(gaussian.mean)
    log_weights = np.sum(noise**2, 1, float) / 2 - potential.compute_values(draws)
    if objective.sites.is_constrained:
        sites = objective.sites
        draws = jit_unoptimized(
            jax.vmap(
                lambda draw: sites.flatten_values(
                    constrain_values(
                        objective.model, sites.unflatten_position(draw), *objective.example_rows
                    )[0]
                )
            )
        )(draws)
    draws = np.asarray(draws, float)
    pareto_k = 0.0 if np.isfinite(log_weights).all() and np.isfinite(draws).all() else np.inf
    weights = np.ones(len(draws)) if pareto_k else np.exp(log_weights - log_weights.max())
    # Among almost equal weights, a few slightly larger ones give a high Pareto k, yet change no estimate.
    if weights.mean() ** 2 / np.mean(weights**2) < MIN_EFFICIENCY:
        from arviz_stats.base import array_stats

        with np.errstate(all="ignore"):
            # A tiny ramp breaks the ties that float32 leaves. ArviZ takes the negative log weights.
            smoothed, pareto_k = array_stats.psislw(np.linspace(0, 1e-6, len(weights)) - log_weights)
        weights = np.exp(smoothed)
    cause = f"the Pareto k of its importance weights is {pareto_k:.2f}, above {MAX_PARETO_K}"
    if pareto_k <= MAX_PARETO_K:
        draws = draws[:, draws.std(0) > 0]
        mean = np.average(draws, 0, weights)
        width = np.sqrt(np.average((draws - mean) ** 2, 0, weights))
        mean_error = np.max(np.abs(draws.mean(0) - mean) / width, initial=0)
        width_ratio = np.exp(np.max(np.abs(np.log(draws.std(0) / width)), initial=0))
        if mean_error <= MAX_MEAN_ERROR and width_ratio <= MAX_WIDTH_RATIO:
            return ()
        cause = (
            f"importance sampling moves a mean by {mean_error:.2f} standard deviations, "
            f"and changes a width by a factor of {width_ratio:.2f}"
        )
    return (f'UNRELIABLE: the Gaussian from {name} is far from the posterior: {cause}; use method="nuts".',)
