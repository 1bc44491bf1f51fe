"""Whether a fit can be trusted: ArviZ's statistics for chains, and what a variational fit learned."""

import warnings
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from bnnrg.posterior.approximations import Gaussian
from bnnrg.posterior.posterior import History, Posterior

CHAIN_LABELS = {
    "lp_r_hat": "R-hat of the log density",
    "lp_ess": "ESS of the log density",
    "prediction_r_hat": "R-hat of predictions, median",
    "prediction_r_hat_max": "R-hat of predictions, highest",
    "prediction_ess": "ESS of predictions, median",
    "prediction_ess_per_second": "ESS of predictions per second",
    "divergences": "Draws after a divergence",
    "gradients": "Gradients after warm-up",
}
LOO_LABELS = {
    "elpd": "PSIS-LOO elpd",
    "se": "Standard error of the elpd",
    "highest_k": "Highest Pareto k",
    "high_k": "Rows with Pareto k over 0.7",
}
HIGH_PARETO_K = 0.7


@dataclass(frozen=True, repr=False)
class Diagnostics:
    """Each part is empty where it does not apply."""

    warnings: tuple[str, ...]
    chains: dict[str, float] = field(default_factory=dict)
    """For a sampler. Predictions are the log likelihoods of up to 100 rows, held out if possible."""
    loo: dict[str, float] = field(default_factory=dict)
    """For converged chains at temperature 1 and one rotation, the only draws for which PSIS-LOO holds."""
    layers: dict[str, dict[str, float]] = field(default_factory=dict)
    """For a Gaussian fit: each site's scale (median, 5% and 95%), and its median ``|mean| / scale``."""
    notes: tuple[str, ...] = ()
    """Which sites were inferred, unless all were."""

    def to_dict(self) -> dict[str, Any]:
        """Convert to types that JSON can encode.

        Returns
        -------
        dict
            Each field, by name.
        """
        return asdict(self)

    def __repr__(self) -> str:
        labels = CHAIN_LABELS | LOO_LABELS
        lines = [f"{labels[name]:<34}{value:>10.4g}" for name, value in (self.chains | self.loo).items()]
        if self.layers:
            lines.append(f"{'Site':<18}{'Scale':>10}{'5%':>10}{'95%':>10}{'Signal/noise':>14}")
        for name, layer in self.layers.items():
            scale, low, high, ratio = layer.values()
            lines.append(f"{name:<18}{scale:>10.3g}{low:>10.3g}{high:>10.3g}{ratio:>14.3g}")
        return "\n".join([*lines, *self.warnings, *self.notes]) or "This method has no diagnostics."


def diagnose(posterior: Posterior) -> Diagnostics:
    """Compute the diagnostics that suit a posterior's method.

    Parameters
    ----------
    posterior
        The result of any method.

    Returns
    -------
    Diagnostics
        Chain statistics and PSIS-LOO for a sampler, or the scale of each site for a Gaussian fit.
    """
    diagnostics = Diagnostics(posterior.warnings, notes=posterior.notes[len(posterior.warnings) :])
    if isinstance(posterior.approximation, Gaussian):
        return replace(diagnostics, layers=_summarise_sites(posterior, posterior.approximation))
    if "lp" not in posterior.history:
        return diagnostics
    is_exact = (
        posterior.settings["temperature"] == 1
        and posterior.settings.get("rotations") == 1
        and not posterior.notes
        and posterior.training_data is not None
    )
    loo = _estimate_loo(posterior) if is_exact else {}
    return replace(diagnostics, chains=_summarise_chains(posterior.history), loo=loo)


def compute_chain_statistics(history: History) -> tuple[np.ndarray, np.ndarray]:
    """Return ArviZ's rank R-hat and bulk ESS of the log density, and then of each monitored prediction."""
    from arviz_stats.base import array_stats

    # A constant prediction says nothing about mixing, but a constant log density is a stuck chain.
    is_varying = np.ptp(history["monitored"], axis=(0, 1)) > 0
    monitored = history["monitored"][..., is_varying] if is_varying.any() else history["lp"][..., None]
    series = np.concatenate([history["lp"][..., None], monitored], -1).T
    if series.shape[1] == 1 and series.shape[2] >= 8:
        # R-hat needs two chains, so a single chain is compared by its halves.
        series = series[..., : series.shape[2] // 2 * 2].reshape(len(series), 2, -1)
    with np.errstate(all="ignore"):
        return array_stats.rhat(series), array_stats.ess(series)


def _summarise_chains(history: History) -> dict[str, float]:
    r_hat, ess = compute_chain_statistics(history)
    statistics = {
        "lp_r_hat": r_hat[0],
        "lp_ess": ess[0],
        "prediction_r_hat": np.median(r_hat[1:]),
        "prediction_r_hat_max": r_hat[1:].max(),
        "prediction_ess": np.median(ess[1:]),
        "prediction_ess_per_second": np.median(ess[1:]) / history["draw_seconds"].sum(),
        "divergences": history["diverging"].sum(),
        "gradients": history["n_steps"].sum(),
    }
    return {name: float(value) for name, value in statistics.items()}


def _estimate_loo(posterior: Posterior) -> dict[str, float]:
    import arviz
    import xarray as xr

    tree = posterior.to_arviz(prior_draws=0)
    if "log_likelihood" not in tree:
        return {}
    site, *other_sites = tree["log_likelihood"].data_vars.values()
    # A row that no latent affects has no tail to smooth, and leaving it out changes nothing.
    terms = site.to_numpy().reshape(*site.shape[:2], -1)
    is_varying, pointwise = np.ptp(terms, (0, 1)) > 0, terms[0, 0].astype(float)
    if other_sites or not is_varying.any():
        return {}
    tree["log_likelihood"] = xr.Dataset(
        {"y": (("chain", "draw", "row"), terms[..., is_varying])}, site.chain.coords
    )
    with warnings.catch_warnings(action="ignore"):
        loo = arviz.loo(tree, pointwise=True)
    pareto_k, pointwise[is_varying] = np.asarray(loo.pareto_k), loo.elpd_i
    return {
        "elpd": float(pointwise.sum()),
        "se": float(np.sqrt(len(pointwise) * pointwise.var())),
        "highest_k": float(pareto_k.max()),
        "high_k": int((pareto_k > HIGH_PARETO_K).sum()),
    }


def _summarise_sites(posterior: Posterior, gaussian: Gaussian) -> dict[str, dict[str, float]]:
    summaries = {}
    for name, site_slice in posterior.sites.slices.items():
        mean, scale = gaussian.mean[site_slice], gaussian.scale[site_slice]
        if scale.all():
            median, low, high = np.quantile(scale, [0.5, 0.05, 0.95]).tolist()
            signal_to_noise = float(np.median(np.abs(mean) / scale))
            summaries[name] = {
                "scale": median,
                "scale_5": low,
                "scale_95": high,
                "signal_to_noise": signal_to_noise,
            }
    return summaries
