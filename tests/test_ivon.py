import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro import handlers
from numpyro.infer import SVI, Predictive, TraceMeanField_ELBO, init_to_value
from scipy.optimize import minimize

import bnnrg
from bnnrg.inference.basis import Basis
from bnnrg.inference.modes import ModeSearch
from examples import (
    NOISE,
    PRIOR_SCALE,
    assert_mean_field_optimum,
    make_regression_data,
    make_tiny_model,
    make_tiny_splits,
    regression_model,
    solve_regression,
)

allow_unreliable = pytest.mark.filterwarnings("ignore:UNRELIABLE")


@allow_unreliable
@pytest.mark.parametrize(
    ("scales", "settings"),
    [((1, 30, 1), {"batch_size": 20, "temperature": 0.1}), ((1, 1 / 30, 1000), {"ess": 10.1})],
)
def test_diagonal_ivon_reaches_mean_field_optimum(scales, settings):
    data = make_regression_data(scales)
    # Away from the Hessian at the mode, so that the variances must be learned.
    posterior = bnnrg.fit(regression_model, data, covariance="diagonal", h0=100.0, **settings)
    temperature = 101 / settings["ess"] if "ess" in settings else settings["temperature"]
    assert_mean_field_optimum(posterior.approximation.mean, posterior.approximation.scale, data, temperature)


@pytest.mark.parametrize("method", ["ivon", "svi"])
def test_full_covariance_is_learned_from_wrong_basis(method, monkeypatch):
    data = make_regression_data()
    mean, precision = solve_regression(*data)
    search = ModeSearch(Basis(None, np.eye(3, dtype=np.float32), np.float32(0)), np.zeros((1, 3), np.float32))
    monkeypatch.setattr("bnnrg.inference.methods.training.search_modes", lambda *arguments: search)
    gaussian = bnnrg.fit(regression_model, data, method, batch_size=51).approximation
    whitening = np.linalg.cholesky(precision).T
    np.testing.assert_allclose(whitening @ (gaussian.mean - mean), 0, atol=0.1)
    np.testing.assert_allclose(np.linalg.svdvals(whitening @ gaussian.factor), 1, atol=0.05)


def test_ivon_runs_under_numpyro_svi_with_one_sample():
    data, steps = make_regression_data(), 60_000
    guide = bnnrg.IVONGuide(regression_model)
    svi = SVI(
        regression_model,
        guide,
        bnnrg.ivon(optax.cosine_decay_schedule(0.02, steps), b2=0.9997),
        TraceMeanField_ELBO(),
    )
    params = svi.run(jax.random.key(0), steps, *data, progress_bar=False).params
    assert_mean_field_optimum(guide.locs(params)["w"], guide.scales(params)["w"], data)
    predicted = Predictive(regression_model, guide=guide, params=params, num_samples=5)(
        jax.random.key(1), data[0][:7]
    )
    assert predicted["y"].shape == (5, 7)


def test_ivon_steps_equal_paper_equations():
    x, y = make_regression_data()
    ess, alpha, rho = 3 * len(y), 0.05, 0.2
    decay = PRIOR_SCALE**-2 / ess
    m, h = np.array([0.3, -0.2, 0.1]), np.full(3, 0.5)
    draws = []

    def model(x, y):
        w = numpyro.sample("w", dist.Normal(0, PRIOR_SCALE).expand([3]).to_event(1))
        draws.append(jax.lax.stop_gradient(w))
        with handlers.scale(scale=ess / len(y)), numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(x @ w, NOISE), obs=y)

    with jax.enable_x64():
        guide = bnnrg.IVONGuide(model, ess * (0.5 + decay), init_to_value(values={"w": m}))
        svi = SVI(model, guide, bnnrg.ivon(alpha, b1=0, b2=1 - rho), TraceMeanField_ELBO())
        state = svi.init(jax.random.key(0), x, y)
        for _ in range(6):
            state, _ = svi.update(state, x, y)
            theta, variance = np.asarray(draws[-1]), 1 / (ess * (h + decay))
            g = x.T @ (x @ theta - y) / NOISE**2 / len(y)
            estimate = g * (theta - m) / variance
            h = (1 - rho) * h + rho * estimate + rho**2 / 2 * (h - estimate) ** 2 / (h + decay)
            m = m - alpha * (g + decay * m) / (h + decay)
            params = svi.get_params(state)
            np.testing.assert_allclose(guide.locs(params)["w"], m, rtol=1e-11)
            np.testing.assert_allclose(guide.scales(params)["w"], (ess * (h + decay)) ** -0.5, rtol=1e-11)


def test_momentum_is_debiased_running_mean():
    optimiser, params = bnnrg.ivon(0.5, b1=0.9), {"a_loc": jnp.zeros(()), "a_precision": jnp.array(4.0)}
    state = optimiser.init(params)
    for gradient, mean in (1.0, 1.0), (3.0, (0.09 * 1 + 0.1 * 3) / 0.19):
        updates, state = optimiser.update({"a_loc": gradient, "a_precision": 0.0}, state, params)
        assert updates["a_loc"] == pytest.approx(-0.5 * mean / 4, rel=1e-5)


def test_ivon_rejects_parameters_of_another_guide():
    with pytest.raises(bnnrg.InputError, match="IVONGuide"):
        bnnrg.ivon(0.1).init({"w_auto_loc": 0.0, "w_auto_scale": 1.0})


@allow_unreliable
def test_ivon_fits_positive_latent_at_temperature():
    def poisson_model(x, y=None):
        rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
        numpyro.sample("y", dist.Poisson(rate * x), obs=y)

    # For a Gamma(a, b) posterior, the best Gaussian in log space has variance 1 / a and this mean.
    a, b = 2 + 4 / 2, 1 + 3 / 2
    posterior = bnnrg.fit(poisson_model, (np.ones(3), np.array([1, 0, 3])), temperature=2)
    assert posterior.approximation.mean[0] == pytest.approx(np.log(a / b) - 1 / (2 * a), abs=0.1 * a**-0.5)
    assert posterior.approximation.scale[0] == pytest.approx(a**-0.5, rel=0.1)
    assert posterior.draws(50)["rate"].min() > 0


@allow_unreliable
def test_ivon_fits_simplex_and_dependent_support():
    def model(x, y=None):
        top = numpyro.sample("top", dist.LogNormal(1.0, 0.5))
        numpyro.sample("below", dist.Uniform(0, top))
        numpyro.sample("y", dist.Categorical(numpyro.sample("p", dist.Dirichlet(np.ones(3)))), obs=y)

    y = np.repeat([0, 1, 2], [59, 29, 9])
    draws = bnnrg.fit(model, (y, y)).draws(4000)
    assert (draws["below"] < draws["top"]).all()
    assert np.log(draws["top"]).mean() == pytest.approx(1.0, abs=0.05)
    np.testing.assert_allclose(draws["p"].mean(0), [0.6, 0.3, 0.1], atol=0.01)


def test_variational_methods_reach_distant_optimum():
    def model(x, y=None):
        centre = numpyro.sample("centre", dist.Normal(0, 1e4))
        numpyro.sample("y", dist.Normal(centre, numpyro.sample("sd", dist.HalfCauchy(5.0))), obs=y)

    y = np.random.default_rng(0).normal(1000, 0.5, 200)
    for method in "ivon", "svi":
        centre = bnnrg.fit(model, (y, y), method).draws(4000)["centre"].astype(float)
        error = y.std() / 200**0.5
        assert centre.mean() == pytest.approx(y.mean(), abs=0.1 * error)
        assert centre.std() == pytest.approx(error, rel=0.1)


@allow_unreliable
def test_ivon_matches_direct_optimisation_for_laplace_prior():
    def model(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("w", dist.Laplace(0, 0.5)), 1.0), obs=y)

    nodes = np.linspace(-6, 6, 4001)
    weights = np.exp(-(nodes**2) / 2) / np.exp(-(nodes**2) / 2).sum()

    def compute_negative_elbo(p):
        w = p[0] + np.exp(p[1]) * nodes
        return weights @ (2 * np.abs(w) + (w - 1.5) ** 2 / 2) - p[1]

    mean, log_scale = minimize(compute_negative_elbo, [0, 0], method="Nelder-Mead").x
    gaussian = bnnrg.fit(model, (np.zeros(1), np.array([1.5]))).approximation
    assert gaussian.mean[0] == pytest.approx(mean, abs=0.1 * np.exp(log_scale))
    assert gaussian.scale[0] == pytest.approx(np.exp(log_scale), rel=0.1)


def test_early_stopping_keeps_variances_of_best_epoch(monkeypatch):
    monkeypatch.setattr("bnnrg.classifier.objective.IMAGES_PER_CHUNK", 1)
    settings = {"schedule": "constant", "warmup": 0.0, "b2": 0.95, "temperature": 1.0}
    model, data = make_tiny_model(), make_tiny_splits()
    stopped = bnnrg.fit(model, data, epochs=40, keep="best_loss", **settings)
    best_epoch = int(stopped.history["validation_loss"].argmin()) + 1
    assert 1 < best_epoch < 40
    truncated = bnnrg.fit(model, data, epochs=best_epoch, **settings)
    np.testing.assert_allclose(stopped.approximation.mean, truncated.approximation.mean, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(stopped.approximation.scale, truncated.approximation.scale, rtol=1e-4)


def test_paper_recipe_has_published_ivon_settings():
    model, method = bnnrg.recipe("paper", "ivon")
    assert (method.ess, method.h0, method.b1, method.b2, method.epochs) == (5840, 0.5, 0.9, 1 - 1e-6, 1000)
    assert method.learning_rate == pytest.approx(0.2 * 0.5001)
    assert [prior.scale for prior in model.priors.values()] == [pytest.approx(1.3086, abs=1e-4)] * 14
    assert bnnrg.recipe("paper", ess=58_400)[0].priors["conv1.bias"].scale == pytest.approx(0.4138, abs=1e-4)
    assert bnnrg.recipe("paper", temperature=1.0)[0].priors["conv1.bias"].scale == pytest.approx(
        1.3086, abs=1e-4
    )
