"""Users' own models: any arguments, and no wrong answer without a warning."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from scipy.optimize import minimize
from scipy.special import expit, log_expit
from scipy.stats import norm

import bnnrg
from bnnrg.inference.conditioning import condition_model
from bnnrg.inference.convergence import check_gaussian
from bnnrg.posterior.approximations import Gaussian
from examples import make_regression_data, make_spots, regression_model, solve_regression


def exposure_model(counts, hours, prior_rate=1.0, options=None):
    rate = numpyro.sample("rate", dist.Gamma(options["shape"], prior_rate))
    # np.abs can't take a traced array.
    numpyro.sample("counts", dist.Poisson(rate * np.abs(hours)), obs=counts)


def centre_model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("centre", dist.Normal(0, 1)), 1), obs=y)


@pytest.mark.parametrize("method", ["ivon", "svi"])
def test_default_fit_recovers_slope_of_uncentred_line(method):
    def model(x, y=None):
        mean = numpyro.sample("a", dist.Normal(0, 100)) + numpyro.sample("b", dist.Normal(0, 10)) * x
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("sigma", dist.HalfNormal(5))), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(25, 0.7, 100)
    y = rng.normal(3 + 0.6 * x, 0.4)
    (slope, _), covariance = np.polyfit(x, y, 1, cov=True)
    draws = bnnrg.fit(model, (x, y), method).draws(4000)["b"]
    assert draws.mean() == pytest.approx(slope, abs=0.1 * covariance[0, 0] ** 0.5)
    assert draws.std() == pytest.approx(covariance[0, 0] ** 0.5, rel=0.07)


def test_map_finds_mode_despite_feature_of_large_scale():
    def model(x, y=None):
        weights = numpyro.sample("weights", dist.Normal(0, 10).expand([2]).to_event())
        numpyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)

    rng, scales = np.random.default_rng(0), np.array([1e5, 1])
    x = rng.normal(size=(200, 2))
    y = (rng.random(200) < expit(x @ [1, 2.7])).astype(int)
    expected = minimize(
        lambda w: np.sum((w / scales) ** 2) / 200 - log_expit((2 * y - 1) * (x @ w)).sum(), [0, 0]
    ).x
    mode = bnnrg.fit(model, (x * scales, y), "map").approximation.centre
    np.testing.assert_allclose(mode * scales, expected, atol=0.01)


def test_fit_takes_best_of_several_modes_and_warns():
    def model(days, y=None):
        frequency = numpyro.sample("frequency", dist.Uniform(0.05, 1))
        numpyro.sample("y", dist.Normal(2 * jnp.sin(2 * np.pi * frequency * days), 0.7), obs=y)

    rng = np.random.default_rng(0)
    days = rng.uniform(0, 60, 50)
    with pytest.warns(bnnrg.ConvergenceWarning, match="SEVERAL MODES.*nuts"):
        posterior = bnnrg.fit(model, (days, rng.normal(2 * np.sin(2 * np.pi * 0.37 * days), 0.7)), "map")
    assert posterior.draws(1)["frequency"] == pytest.approx(0.37, abs=2e-3)


@pytest.mark.parametrize(
    ("shift", "width", "message"),
    [
        (0, 1, None),
        (0.05, 0.95, None),
        (0.3, 1, "moves a mean by 0.[23]"),
        (0, 0.78, "a width"),
        (0, 0.3, "Pareto k"),
    ],
)
def test_importance_check_detects_errors_of_a_quarter(shift, width, message):
    data = make_regression_data()
    mean, precision = solve_regression(*data)
    factor = np.linalg.cholesky(np.linalg.inv(precision))
    scale = np.linalg.norm(factor, axis=1)
    gaussian = Gaussian(mean + shift * factor[:, 0], width * scale, np.arange(3), width * factor)
    warnings = check_gaussian("ivon", condition_model(regression_model, data), gaussian, 1.0)
    assert len(warnings) == bool(message)
    assert not message or re.search(message, warnings[0])


def test_keyword_arguments_fit_save_predict_and_export(tmp_path):
    data = {"counts": [30, 50], "hours": np.array([1.0, 2.0]), "prior_rate": 0.5, "options": {"shape": 2}}
    bnnrg.fit(exposure_model, data, "laplace", out=tmp_path / "p.h5")
    posterior = bnnrg.load(tmp_path / "p.h5", exposure_model)
    # The posterior is Gamma(82, 3.5).
    np.testing.assert_allclose(
        [*posterior.approximation.mean, *posterior.approximation.scale],
        [np.log(82 / 3.5), 82**-0.5],
        rtol=1e-3,
    )
    predicted = posterior.predict((None, 10.0, 0.5, {"shape": 2}), 1000)["counts"]
    assert predicted.mean() == pytest.approx(820 / 3.5, abs=5)
    np.testing.assert_array_equal(posterior.to_arviz(draws=2).observed_data["counts"], [30, 50])


def test_model_without_arguments_fits():
    posterior = bnnrg.fit(lambda: centre_model(np.array([1.0, 2.0, 5.0])), method="map")
    assert posterior.draws(1)["centre"] == pytest.approx(2, abs=1e-3)


def test_posterior_of_format_version_2_opens():
    posterior = bnnrg.load(Path(__file__).with_name("fixtures") / "posterior-v2.h5", centre_model)
    np.testing.assert_array_equal(posterior.training_data.arrays, [[1, 2, 5]])
    np.testing.assert_allclose(
        [posterior.approximation.mean, posterior.approximation.factor[0]], [[2], [0.5]], rtol=1e-2
    )


def test_masked_values_are_rejected():
    from astropy.table import MaskedColumn

    x, y = make_regression_data()
    with pytest.raises(bnnrg.InputError, match=r"data\[1\] has 10 masked values"):
        bnnrg.fit(regression_model, (x, MaskedColumn(y, mask=np.arange(101) < 10)))
    with pytest.raises(bnnrg.InputError, match=r"images has \d+ masked values"):
        bnnrg.Dataset(np.ma.masked_less(make_spots(4).images, 5))


def test_factor_without_rows_prevents_minibatches_and_loo():
    def model(y):
        centre = numpyro.sample("centre", dist.Normal(0, 1))
        numpyro.factor("likelihood", dist.Normal(centre, 1).log_prob(y).sum())

    y = norm.ppf(np.arange(1, 20) / 20, 1)
    with pytest.raises(bnnrg.InputError, match="'likelihood' has no term for each row"):
        bnnrg.fit(model, y, batch_size=10)
    posterior = bnnrg.fit(model, y, "map")
    assert posterior.draws(1)["centre"] == pytest.approx(19 / 20, abs=1e-3)
    with pytest.warns(bnnrg.InputWarning, match="LOO is withheld"):
        assert "log_likelihood" not in posterior.to_arviz()


def test_model_with_only_a_custom_gradient_fits():
    def model(x, y=None):
        w = numpyro.sample("w", dist.Normal(0, 2).expand([3]).to_event(1))
        # odeint has no forward-mode derivative. This solution is w itself.
        solution = odeint(lambda z, t, rate: rate, jnp.zeros(3), jnp.arange(2.0), w)[1]
        numpyro.sample("y", dist.Normal(x @ solution, 0.7), obs=y)

    data = make_regression_data(scales=(1, 1000, 1))
    mean, precision = solve_regression(*data)
    gaussian = bnnrg.fit(model, data, "laplace", epochs=200).approximation
    np.testing.assert_allclose((gaussian.mean - mean) / gaussian.scale, 0, atol=0.02)
    np.testing.assert_allclose(gaussian.scale, np.diag(np.linalg.inv(precision)) ** 0.5, rtol=0.01)


def test_arrays_may_give_shapes_and_keys_keep_their_type(tmp_path):
    def model(groups, y, scales):
        means = numpyro.sample("means", dist.Normal(jnp.zeros(groups.max() + 1), scales[2]).to_event())
        numpyro.sample("y", dist.Normal(means[groups], scales[None]), obs=y)

    bnnrg.fit(model, (np.array([0, 1, 1]), [2.0, 3.0, 6.0], {2: 1.0, None: 1}), "map", out=tmp_path / "p.h5")
    np.testing.assert_allclose(bnnrg.load(tmp_path / "p.h5", model).draws(1)["means"], [[1, 3]], atol=1e-3)


def line_model(x, y=None):
    a, b = numpyro.sample("line", dist.Normal(0, 1e4).expand([2]).to_event())
    numpyro.sample("y", dist.Normal(a + b * x, 1), obs=y)


def test_laplace_resolves_hessian_of_distant_offsets():
    x = 10_000 + np.arange(10.0)
    covariance = np.linalg.inv(np.c_[x**0, x].T @ np.c_[x**0, x] + np.eye(2) / 1e8)
    gaussian = bnnrg.fit(line_model, (x, np.sin(x)), "laplace").approximation
    np.testing.assert_allclose(gaussian.scale, np.diag(covariance) ** 0.5, rtol=0.01)


def test_minibatches_bound_rows_of_every_evaluation_and_stay_accurate(monkeypatch):
    monkeypatch.setattr("bnnrg.inference.conditioning.SUBSAMPLE_SIZE", 2000)
    rng, evaluated_sizes = np.random.default_rng(0), set()
    x = np.sort(rng.normal(25, 1, 200_500))
    y = rng.normal(3 + 0.6 * x)

    def model(x, y=None):
        if len(x) > 2000:
            jax.debug.callback(lambda: evaluated_sizes.add(len(x)))
        line_model(x, y)

    expected, covariance = np.polyfit(x, y, 1, cov=True)
    gaussian = bnnrg.fit(model, (x, y), batch_size=100, epochs=1).approximation
    assert not evaluated_sizes
    np.testing.assert_allclose((gaussian.mean - expected[::-1]) / gaussian.scale, 0, atol=0.2)
    np.testing.assert_allclose(gaussian.scale, np.diag(covariance)[::-1] ** 0.5, rtol=0.1)


def test_svi_names_conflict_of_init_radius_and_full_covariance():
    with pytest.raises(bnnrg.InputError, match="init_radius needs covariance='diagonal'"):
        bnnrg.fit(regression_model, make_regression_data(), "svi", covariance="full", init_radius=0.1)
