"""Small NumPyro models as astronomers write them, in natural units, each with data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.stats import norm
from numpy.random import Generator
from numpyro import factor, plate, sample
from scipy.special import expit


class Problem(NamedTuple):
    model: Callable
    data: dict[str, Any]
    reference_start: dict[str, float] | None = None
    """The true values, where NUTS could not find the dominant mode by itself."""


def build_magnitude_line(rng: Generator) -> Problem:
    """Return a straight line in uncentred magnitudes."""

    def run_model(x: Any, y: Any) -> None:
        mean = sample("a", dist.Normal(0, 100)) + sample("b", dist.Normal(0, 10)) * x
        sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(5))), obs=y)

    x = rng.normal(25, 0.7, 100)
    return Problem(run_model, {"x": x, "y": rng.normal(3 + 0.6 * x, 0.4)})


def build_power_law(rng: Generator) -> Problem:
    """Return a radio spectrum, normalised far from its frequencies in MHz."""

    def run_model(frequency: Any, flux: Any, error: Any) -> None:
        log_flux = sample("log_amplitude", dist.Normal(0, 10)) + sample(
            "index", dist.Normal(0, 2)
        ) * np.log10(frequency)
        sample("flux", dist.Normal(10**log_flux, error), obs=flux)

    frequency = np.geomspace(150, 5000, 12)
    flux = 200 * frequency**-0.7
    return Problem(
        run_model,
        {"frequency": frequency, "flux": rng.normal(flux, 0.05 * flux), "error": 0.05 * flux},
        {"log_amplitude": 2.3, "index": -0.7},
    )


def build_errors_in_both_axes(rng: Generator) -> Problem:
    """Return a scaling relation with intrinsic scatter, and a latent true x for each galaxy."""

    def run_model(x: Any, y: Any) -> None:
        intercept, slope = sample("intercept", dist.Normal(0, 50)), sample("slope", dist.Normal(0, 5))
        scatter = sample("scatter", dist.HalfNormal(1))
        with plate("galaxies", len(x)):
            true_x = sample("true_x", dist.Normal(10.5, 1))
            sample("x", dist.Normal(true_x, 0.1), obs=x)
            sample("y", dist.Normal(intercept + slope * true_x, jnp.hypot(scatter, 0.1)), obs=y)

    true_x = rng.normal(10.5, 0.6, 60)
    return Problem(run_model, {"x": rng.normal(true_x, 0.1), "y": rng.normal(1.2 * true_x - 4, 0.4)})


def build_upper_limits(rng: Generator) -> Problem:
    """Return a distribution of log luminosities, of which a third are only upper limits."""

    def run_model(detections: Any, limits: Any) -> None:
        mean, width = sample("mean", dist.Uniform(18, 28)), sample("width", dist.HalfNormal(2))
        sample("detections", dist.Normal(mean, width), obs=detections)
        factor("limits", norm.logcdf(limits, mean, width))

    values, limits = rng.normal(23, 0.8, 120), rng.normal(22.6, 0.3, 120)
    return Problem(run_model, {"detections": values[values > limits], "limits": limits[values <= limits]})


def build_counts(rng: Generator) -> Problem:
    """Return Poisson counts of a source above a background."""

    def run_model(on_counts: Any, off_counts: Any, hours: Any) -> None:
        source, background = (
            sample("source", dist.HalfNormal(100)),
            sample("background", dist.HalfNormal(100)),
        )
        sample("on", dist.Poisson((source + background) * hours), obs=on_counts)
        sample("off", dist.Poisson(background * hours), obs=off_counts)

    hours = rng.uniform(1, 4, 8)
    return Problem(
        run_model,
        {"on_counts": rng.poisson(20 * hours), "off_counts": rng.poisson(12 * hours), "hours": hours},
    )


def build_detection_probability(rng: Generator) -> Problem:
    """Return a logistic regression with one feature of scale 1e5."""

    def run_model(x: Any, y: Any) -> None:
        sample(
            "y",
            dist.Bernoulli(logits=x @ sample("weights", dist.Normal(0, 10).expand([2]).to_event())),
            obs=y,
        )

    x = rng.normal(size=(200, 2)) * [1e5, 1]
    return Problem(run_model, {"x": x, "y": (rng.random(200) < expit(x @ [2.5e-5, 1])).astype(int)})


def build_emission_line(rng: Generator) -> Problem:
    """Return a Gaussian line on a continuum, with wavelengths in angstroms."""

    def run_model(wavelength: Any, flux: Any) -> None:
        offset = (wavelength - sample("centre", dist.Uniform(6500, 6700))) / sample(
            "width", dist.LogNormal(1.5, 1)
        )
        line = sample("amplitude", dist.HalfNormal(20)) * jnp.exp(-(offset**2) / 2)
        sample("flux", dist.Normal(sample("continuum", dist.Normal(0, 10)) + line, 0.5), obs=flux)

    wavelength = np.linspace(6500, 6700, 200)
    flux = rng.normal(2 + 5 * np.exp(-(((wavelength - 6563) / 4) ** 2) / 2), 0.5)
    return Problem(
        run_model,
        {"wavelength": wavelength, "flux": flux},
        {"centre": 6563.0, "width": 4.0, "amplitude": 5.0, "continuum": 2.0},
    )


def build_cluster_hierarchy(rng: Generator) -> Problem:
    """Return the metallicities of stars in 15 clusters, each of which is well measured."""

    def run_model(cluster: Any, metallicity: Any, cluster_count: int) -> None:
        population = dist.Normal(sample("mean", dist.Normal(0, 2)), sample("spread", dist.HalfNormal(1)))
        means = sample("cluster_means", population.expand([cluster_count]).to_event())
        sample(
            "metallicity", dist.Normal(means[cluster], sample("noise", dist.HalfNormal(1))), obs=metallicity
        )

    cluster = np.repeat(np.arange(15), 12)
    return Problem(
        run_model,
        {
            "cluster": cluster,
            "metallicity": rng.normal(rng.normal(-1, 0.5, 15)[cluster], 0.15),
            "cluster_count": 15,
        },
    )


def build_eight_schools(rng: Generator) -> Problem:
    """Return the eight schools, a hierarchy of poorly measured groups, in the non-centred form."""

    def run_model(effects: Any, errors: Any) -> None:
        mean, tau = sample("mean", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
        offsets = sample("offsets", dist.Normal().expand([8]).to_event())
        sample("effects", dist.Normal(mean + tau * offsets, errors), obs=effects)

    effects, errors = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]], float)
    return Problem(run_model, {"effects": effects, "errors": errors})


def build_outlier_mixture(rng: Generator) -> Problem:
    """Return a cluster's velocities in km/s, with interlopers from a broad distribution."""

    def run_model(velocities: Any) -> None:
        fraction = sample("fraction", dist.Beta(5, 2))
        members = dist.Normal(
            sample("mean", dist.Uniform(5000, 9000)), sample("dispersion", dist.LogNormal(6, 1))
        )
        mixing = dist.Categorical(jnp.stack([fraction, 1 - fraction]))
        sample(
            "velocities", dist.MixtureGeneral(mixing, [members, dist.Normal(7000.0, 3000.0)]), obs=velocities
        )

    return Problem(run_model, {"velocities": np.r_[rng.normal(6900, 400, 160), rng.normal(7000, 3000, 40)]})


def build_bimodal_colours(rng: Generator) -> Problem:
    """Return a mixture of the blue cloud and the red sequence, whose labels can be exchanged."""

    def run_model(colours: Any) -> None:
        components = dist.Normal(
            sample("means", dist.Normal(0.6, 0.5).expand([2])),
            sample("widths", dist.HalfNormal(0.3).expand([2])),
        )
        sample(
            "colours",
            dist.MixtureSameFamily(
                dist.Categorical(sample("weights", dist.Dirichlet(np.ones(2)))), components
            ),
            obs=colours,
        )

    return Problem(run_model, {"colours": np.r_[rng.normal(0.45, 0.1, 180), rng.normal(0.85, 0.05, 120)]})


def build_period(rng: Generator) -> Problem:
    """Return a sine wave of unknown frequency, observed at irregular times."""

    def run_model(days: Any, velocities: Any) -> None:
        phase = 2 * np.pi * sample("frequency", dist.Uniform(0.05, 1)) * days
        signal = sample("sine", dist.Normal(0, 5)) * jnp.sin(phase) + sample(
            "cosine", dist.Normal(0, 5)
        ) * jnp.cos(phase)
        sample("velocities", dist.Normal(signal, 0.7), obs=velocities)

    days = rng.uniform(0, 60, 50)
    return Problem(
        run_model,
        {"days": days, "velocities": rng.normal(2 * np.sin(2 * np.pi * 0.37 * days), 0.7)},
        {"frequency": 0.37, "sine": 2.0, "cosine": 0.0},
    )


PROBLEMS: dict[str, Callable[[Generator], Problem]] = {
    "magnitudes": build_magnitude_line,
    "power-law": build_power_law,
    "errors-in-both-axes": build_errors_in_both_axes,
    "upper-limits": build_upper_limits,
    "counts": build_counts,
    "logistic": build_detection_probability,
    "emission-line": build_emission_line,
    "clusters": build_cluster_hierarchy,
    "eight-schools": build_eight_schools,
    "outliers": build_outlier_mixture,
    "colours": build_bimodal_colours,
    "period": build_period,
}
