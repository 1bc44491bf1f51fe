"""What is particular to each method. test_contract.py holds them all to an exact posterior."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.stats import norm

import bnnrg
from bnnrg.classifier.objective import ClassifierObjective
from bnnrg.inference.convergence import check_chains
from examples import (
    NOISE,
    assert_mean_field_optimum,
    fit_tiny_model,
    make_regression_data,
    make_spots,
    make_tiny_model,
    make_tiny_splits,
    regression_model,
    solve_regression,
)


@pytest.mark.filterwarnings("ignore::bnnrg.ConvergenceWarning")
def test_mclmc_recovers_from_unstable_step_size():
    data = make_regression_data()
    posterior = bnnrg.fit(regression_model, data, "mclmc", chains=2, warmup=0, thinning=10, step_size=5.0)
    mean, precision = solve_regression(*data)
    offsets = posterior.approximation.values[100:] - mean
    # Exact draws give a chi-squared of 3. The longest stable step is still somewhat biased.
    assert np.einsum("dci,ij,dcj->dc", offsets, precision, offsets).mean() == pytest.approx(3, rel=0.2)
    assert (np.diff(posterior.history["step_size"], axis=0) <= 0).all()


def test_mclmc_mixes_at_coarse_float32_resolution():
    def model(x, y=None):
        centre = numpyro.sample("centre", dist.Normal(0, 3000))
        numpyro.sample("y", dist.Normal(centre, numpyro.sample("sd", dist.HalfCauchy(5.0))), obs=y)

    y = np.random.default_rng(0).normal(1000, 0.1, 200)
    posterior = bnnrg.fit(model, (y, y), "mclmc")
    assert not posterior.warnings
    assert posterior.draws(4000)["centre"].astype(float).std() == pytest.approx(y.std() / 200**0.5, rel=0.1)


@pytest.mark.filterwarnings("ignore:UNRELIABLE")
def test_svi_reaches_mean_field_optimum_with_minibatches():
    data = make_regression_data(scales=(1, 30, 1))
    gaussian = bnnrg.fit(
        regression_model, data, "svi", covariance="diagonal", temperature=0.1, batch_size=30
    ).approximation
    assert_mean_field_optimum(gaussian.mean, gaussian.scale, data, 0.1)


@pytest.mark.parametrize("prior", [dist.Laplace(0, 0.1), bnnrg.ScaleMixture(0.3, 0.03, 0.5)])
def test_svi_fits_non_gaussian_priors(prior):
    # At this temperature the data hardly count, so the fit is the prior's best Gaussian.
    scales = np.geomspace(0.01, 1, 400)
    nodes = norm.ppf((np.arange(2000) + 0.5) / 2000)
    expected = scales[
        np.argmax(np.mean(np.asarray(prior.log_prob(scales[:, None] * nodes)), 1) + np.log(scales))
    ]
    settings = {"temperature": 1e6, "learning_rate": 0.03, "epochs": 1500, "init_scale": 0.15}
    gaussian = bnnrg.fit(
        make_tiny_model(prior=prior), make_tiny_splits().train, "svi", **settings
    ).approximation
    assert np.median(gaussian.scale) == pytest.approx(expected, rel=0.1)


def test_variational_fit_warns_if_unconverged():
    with pytest.warns(bnnrg.ConvergenceWarning, match="UNRELIABLE"):
        assert "nuts" in repr(bnnrg.fit(regression_model, make_regression_data(), epochs=3, h0=100.0))


@pytest.mark.filterwarnings("ignore:UNRELIABLE")
def test_laplace_empirical_bayes_maximises_evidence():
    x, y = np.eye(3), np.array([1.0, -0.5, 0.2])
    gaussian = bnnrg.fit(
        regression_model, (x, y), "laplace", covariance="diagonal", empirical_bayes=True
    ).approximation
    # Where the evidence peaks, precision * |mode|^2 is the number of well-determined latents.
    prior_precision = gaussian.scale[0] ** -2 - NOISE**-2
    assert prior_precision * gaussian.mean @ gaussian.mean == pytest.approx(
        3 * NOISE**-2 * gaussian.scale[0] ** 2, rel=1e-3
    )


def test_last_layer_laplace_has_softmax_regression_hessian():
    model, data = make_tiny_model(), make_spots(57)  # Two batches, with one row of padding.
    posterior = bnnrg.fit(model, data, "laplace", epochs=5, temperature=0.5)
    gaussian = posterior.approximation
    weights = posterior.sites.unflatten_position(gaussian.mean)
    inputs = (data.images.reshape(57, -1) / 255 - 0.0031) / 0.035 / 20
    hidden = np.c_[np.tanh(inputs @ weights["layers_0.kernel"] + weights["layers_0.bias"]), np.ones(57)]
    probs = np.asarray(jax.nn.softmax(model.compute_logits(weights, data.images)))
    hessian = sum(
        np.kron(np.outer(h, h), np.diag(p) - np.outer(p, p)) for h, p in zip(hidden, probs, strict=True)
    )
    precision = hessian / 0.5 + np.diag([4 / 2] * 8 + [0.1**-2] * 2)
    np.testing.assert_allclose(gaussian.factor @ gaussian.factor.T, np.linalg.inv(precision), atol=1e-4)
    assert np.count_nonzero(gaussian.scale) == 10


def test_map_finds_mode_of_constrained_latent():
    def poisson_model(x, y=None):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2.0, 1.0)) * x), obs=y)

    rate = bnnrg.fit(poisson_model, (np.ones(3), np.array([1, 0, 3])), "map").draws(2)["rate"]
    np.testing.assert_allclose(rate, (2 + 4 - 1) / (1 + 3), rtol=2e-3)


@pytest.mark.xdist_group("tiny")
def test_first_ensemble_member_equals_map_fit():
    members = fit_tiny_model("ensemble").approximation.values
    np.testing.assert_array_equal(members[:1], fit_tiny_model("map").approximation.values)
    assert not np.allclose(members[0], members[1])


def test_batched_log_density_equals_unbatched():
    objective = ClassifierObjective(make_tiny_model(), make_spots(107)).prepare_full_batch()
    position = np.random.default_rng(0).normal(0, 0.1, objective.sites.size).astype(np.float32)
    assert len(objective.full_batch.rows[1]) == 3

    def compute_unbatched(position, temperature):
        return -objective.compute_potential(
            objective.sites.unflatten_position(position), objective.train, 1 / temperature
        )

    actual, expected = (
        jax.jit(jax.value_and_grad(function), static_argnums=1)(position, 0.5)
        for function in (objective.compute_log_density, compute_unbatched)
    )
    np.testing.assert_allclose(np.hstack(actual), np.hstack(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("method", "network", "message"),
    [
        ("dropout", "ivon", "dropout layers"),
        ("nuts", "dropout", "uses dropout"),
        ("laplace", "dropout", "uses dropout"),
    ],
)
def test_method_rejects_unsuitable_network(method, network, message):
    with pytest.raises(bnnrg.InputError, match=message):
        bnnrg.fit(make_tiny_model(network), make_tiny_splits(), method)


@pytest.mark.xdist_group("tiny")
@pytest.mark.filterwarnings("ignore::bnnrg.ConvergenceWarning")
def test_convergence_warning_appears_in_every_output():
    posterior = fit_tiny_model("hmc")
    evaluation = bnnrg.evaluate(posterior, make_tiny_splits().test)
    for output in (
        posterior,
        evaluation,
        evaluation.to_dict(),
        bnnrg.diagnose(posterior),
        posterior.to_arviz().posterior.attrs,
    ):
        assert "NOT CONVERGED" in str(output)
    assert not bnnrg.diagnose(posterior).loo
    assert "23 of these images were trained on" in str(bnnrg.evaluate(posterior, make_tiny_splits().train))
    # Each draw is two iterations of 25 steps, made in separate calls.
    np.testing.assert_array_equal(posterior.history["n_steps"], np.full((12, 2), 50))


def test_laplace_rejects_prior_without_curvature():
    with pytest.raises(bnnrg.InputError, match="no curvature"):
        bnnrg.fit(make_tiny_model(prior=dist.Laplace(0, 0.1)), make_tiny_splits(), "laplace")


@pytest.mark.filterwarnings("ignore::bnnrg.ConvergenceWarning")
def test_chains_start_from_independent_ivon_fits():
    model, data = make_tiny_model(), make_tiny_splits()
    starts = bnnrg.fit(model, data, "hmc", start_epochs=200, warmup=0, draws=4, steps=1).history["start"]
    assert not np.allclose(*starts, atol=0.01)
    for start in starts:
        logits = model.compute_logits(model.sites.unflatten_position(start), data.test.images)
        # Each start is one noisy draw. An untrained network has an accuracy of 0.5.
        assert np.mean(logits.argmax(1) == data.test.labels) > 0.9


def test_paper_recipe_has_published_settings():
    for method, scale, temperature in ("svi", 0.1, 0.01), ("map", 41.38, 1), ("dropout", 4.138, 1):
        model, settings = bnnrg.recipe("paper", method)
        assert model.priors["output.bias"].scale == pytest.approx(scale, rel=1e-3)
        assert settings.temperature == temperature
        assert model.has_dropout == (method == "dropout")
    hmc = bnnrg.recipe("paper", "hmc")[1]
    assert (hmc.chains * hmc.draws, hmc.draws * hmc.thinning, hmc.steps, hmc.step_size) == (
        200,
        200_000,
        50,
        1e-4,
    )


@pytest.mark.filterwarnings("ignore::bnnrg.ConvergenceWarning")
def test_short_warmup_finds_acceptable_step_size():
    settings = {"chains": 24, "warmup": 20, "draws": 50, "steps": 10, "adapt_mass": False}
    history = bnnrg.fit(regression_model, make_regression_data(), "hmc", **settings).history
    assert history["acceptance_rate"].mean(0).min() > 0.6


@pytest.mark.filterwarnings("ignore::bnnrg.ConvergenceWarning")
def test_chain_averages_likelihood_over_rotations():
    model, data = make_tiny_model(), make_spots(9)
    settings = {"warmup": 0, "draws": 4, "steps": 2, "start_epochs": 0, "temperature": 0.5, "rotations": 4}
    posterior = bnnrg.fit(model, data, "hmc", **settings)
    first = posterior.training_data[:9]
    quarters = [np.rot90(first.images, rotation_count, (1, 2)).astype(int) for rotation_count in range(4)]
    assert np.abs(posterior.training_data.images - np.concatenate(quarters)).max() <= 1
    np.testing.assert_array_equal(posterior.training_data.labels, np.tile(data.labels, 4))

    weights = posterior.sites.unflatten_position(posterior.approximation.values[-1, 0])
    copies = [posterior.training_data[9 * i : 9 * i + 9] for i in range(4)]
    objective = ClassifierObjective(model, data)
    expected = -np.mean(
        [objective.compute_potential(weights, (copy.images, copy.labels), 2.0) for copy in copies]
    )
    assert posterior.history["lp"][-1, 0] == pytest.approx(expected, abs=2e-3)
    assert posterior.to_arviz().sample_stats["lp"][0, -1] == pytest.approx(expected, abs=2e-3)


def test_rotations_need_augmentation():
    with pytest.raises(bnnrg.InputError, match="rotations=2 needs"):
        bnnrg.fit(make_tiny_model(), make_spots(9), "hmc", rotations=2, augment=False)
    with pytest.raises(bnnrg.InputError, match="rotations=2 needs"):
        bnnrg.fit(regression_model, make_regression_data(), "nuts", rotations=2)


def test_chain_check_detects_narrow_chain_with_few_false_alarms():
    rng = np.random.default_rng(0)

    def has_warning(draw_count, scales):
        series = rng.normal(size=(draw_count, len(scales), 101)) * np.array(scales)[:, None]
        return bool(
            check_chains({"lp": series[..., 0], "monitored": series[..., 1:], "diverging": np.zeros(1)})
        )

    assert has_warning(1000, [1, 1, 1, 0.1])
    assert sum(has_warning(100, [1, 1]) for _ in range(20)) <= 1
