"""A GPU against the CPU and against exact answers. scripts/check_gpu.py runs these."""

from dataclasses import replace

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bnnrg
from bnnrg import metrics
from bnnrg.classifier.objective import ClassifierObjective
from bnnrg.classifier.recipes import configure_fit
from bnnrg.inference import METHODS
from bnnrg.inference.methods.sampling import Sampler
from bnnrg.networks import NETWORKS
from bnnrg.xla import jit_reproducible
from examples import (
    make_regression_data,
    regression_model,
    solve_regression,
    write_set,
)
from interrupted_fits import interrupt_fits

pytestmark = [pytest.mark.gpu, pytest.mark.optimised]
allow_unconverged = pytest.mark.filterwarnings("ignore::bnnrg.ConvergenceWarning")


def use_cpu():
    return jax.default_device(jax.devices("cpu")[0])


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def copy_model(model):
    """A model that shares no compiled code with the original."""
    return bnnrg.Classifier(model.network, model.priors)


@allow_unconverged
@pytest.mark.parametrize(
    ("method_name", "extra_settings"),
    [pytest.param(name, {}, id=name) for name in METHODS]
    + [pytest.param("ivon", {"covariance": "kronecker"}, id="kronecker")],
)
@pytest.mark.parametrize("network", NETWORKS)
def test_classifier_resumes_exactly_and_predicts_as_cpu(network, method_name, extra_settings, tmp_path):
    splits, out = bnnrg.datasets.simulated(0, 150, 8), tmp_path / "posterior.h5"
    is_sampler = issubclass(METHODS[method_name], Sampler)
    settings = {"start_epochs": 0, "warmup": 4, "draws": 8} if is_sampler else {"epochs": 75}
    model, method = configure_fit(method_name, splits, network=network, settings=settings | extra_settings)
    # Without the cache, the two processes must also compile to the same kernels.
    stop_step = 7 if is_sampler else 40
    interrupt_fits([(model, splits, method, out, stop_step)], JAX_ENABLE_COMPILATION_CACHE="false")
    uninterrupted, resumed = bnnrg.fit(model, splits, method), bnnrg.fit(model, splits, method, out=out)
    np.testing.assert_equal(vars(resumed.approximation), vars(uninterrupted.approximation))

    logits = resumed.predict(splits.test, 4).logits
    with use_cpu():
        on_cpu = replace(resumed, model=copy_model(model))
        assert_close(logits, on_cpu.predict(splits.test, 4).logits, 1e-4)
        if is_sampler:
            log_density = on_cpu.to_arviz().sample_stats["lp"].T
            np.testing.assert_allclose(resumed.history["lp"], log_density, rtol=5e-6)


@pytest.mark.parametrize(("allow_tf32", "tolerance"), [(False, 2e-3), (True, 1e-1)])
@pytest.mark.parametrize("network", NETWORKS)
def test_classifier_gradient_matches_cpu(network, allow_tf32, tolerance):
    model, data = bnnrg.Classifier(NETWORKS[network]()), bnnrg.datasets.simulate(20)
    weights = jax.device_get(jax.jit(model.sample_initial_weights)(jax.random.key(0)))

    def compute_gradient(model):
        objective = ClassifierObjective(model, data)
        compute = jit_reproducible(jax.grad(objective.compute_potential), allow_tf32=allow_tf32)
        return jax.device_get(compute(weights, objective.train, 100.0))

    with use_cpu():
        expected = compute_gradient(copy_model(model))
    for name, gradient in compute_gradient(model).items():
        assert np.linalg.norm(gradient - expected[name]) < tolerance * np.linalg.norm(expected[name]), name


def test_ivon_matches_exact_posterior():
    mean, precision = solve_regression(*make_regression_data())
    gaussian, whitening = (
        bnnrg.fit(regression_model, make_regression_data()).approximation,
        np.linalg.cholesky(precision).T,
    )
    np.testing.assert_allclose(whitening @ (gaussian.mean - mean), 0, atol=0.02)
    np.testing.assert_allclose(np.linalg.svdvals(whitening @ gaussian.factor), 1, atol=0.05)


@allow_unconverged
def test_mclmc_step_size_does_not_collapse():
    def model(x, y=None):
        weights = numpyro.sample("weights", dist.Normal(0, 2).expand([16, 16]).to_event())
        numpyro.sample("y", dist.Normal(x @ weights, 0.7), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(256, 16))
    y = x @ rng.normal(size=(16, 16)) + rng.normal(0, 0.7, (256, 16))
    settings = {"chains": 1, "warmup": 2000, "tuning_round": 500, "draws": 200, "thinning": 10}
    posterior = bnnrg.fit(model, (x, y), "mclmc", **settings)
    mean, precision = solve_regression(x, y)
    whitened = np.linalg.cholesky(precision).T @ (posterior.draws(200)["weights"] - mean)
    assert whitened.var(0).mean() == pytest.approx(1, abs=0.1)


@allow_unconverged
def test_fit_with_scatter_gradient_is_deterministic():
    def model(groups, y=None):
        means = numpyro.sample("means", dist.Normal(0, 1).expand([7]).to_event())
        numpyro.sample("y", dist.Normal(means[groups], 1), obs=y)

    rng = np.random.default_rng(0)
    data = rng.integers(0, 7, 2000), rng.normal(size=2000)
    first, second = (bnnrg.fit(model, data, epochs=50).approximation for _ in range(2))
    np.testing.assert_equal(vars(first), vars(second))


def test_classify_gives_same_table_with_workers(tmp_path):
    path = write_set(tmp_path / "set.h5", np.tile(bnnrg.datasets.simulate(11).images, (50, 1, 1)))
    in_process, with_workers = (
        bnnrg.classify(path, posterior="pretrained", draws=4, workers=count) for count in (1, 2)
    )
    np.testing.assert_array_equal(with_workers["bnn_p_FRI"], in_process["bnn_p_FRI"])


def test_metrics_match_cpu():
    logits, labels = np.random.default_rng(0).normal(0, 2, (200, 104, 3)), np.arange(104) % 3

    def compute_scores():
        probs = metrics.predictive_probs(logits)
        return np.r_[
            [metric(probs, labels) for metric in (metrics.error, metrics.nll, metrics.brier, metrics.ece)],
            metrics.uce(logits, labels),
            metrics.mutual_information(logits),
            metrics.auroc(metrics.energy(logits)[:50], metrics.energy(logits)[50:]),
        ]

    with use_cpu():
        expected = compute_scores()
    np.testing.assert_allclose(compute_scores(), expected, atol=1e-5)
