"""What every registered method must do."""

from itertools import product

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.diagnostics import effective_sample_size
from scipy.optimize import minimize
from scipy.special import log_softmax
from scipy.stats import norm

import bnnrg
from bnnrg.inference import METHODS
from bnnrg.inference.methods.sampling import Sampler
from bnnrg.posterior.approximations import Gaussian
from examples import (
    NOISE,
    assert_mean_field_optimum,
    build_quick_method,
    fit_tiny_model,
    make_regression_data,
    make_spots,
    make_tiny_model,
    make_tiny_splits,
    regression_model,
    solve_regression,
)
from interrupted_fits import interrupt_fits

allow_unconverged = pytest.mark.filterwarnings("ignore::bnnrg.ConvergenceWarning")
uses_tiny_fits = pytest.mark.xdist_group("tiny")
each_method = pytest.mark.parametrize("method", METHODS)
STOCHASTIC_METHODS = ["dropout"]
"""These need a stochastic likelihood, and so can't fit the regression."""
SAMPLERS = [name for name, method_type in METHODS.items() if issubclass(method_type, Sampler)]
INTERRUPTIONS = [(name, "warm-up") for name in SAMPLERS] + [(name, "main") for name in METHODS]


def predict_logits(posterior):
    return posterior.predict(make_tiny_splits().test, draws=30).logits


def compute_exact_loo(x, y):
    total = 0
    for i in range(len(y)):
        mean, precision = solve_regression(np.delete(x, i, 0), np.delete(y, i))
        total += norm.logpdf(y[i], x[i] @ mean, np.sqrt(NOISE**2 + x[i] @ np.linalg.solve(precision, x[i])))
    return total


def assert_standard_normal(draws):
    """The draws (chain, draw, latent) have mean 0 and covariance 1, within 4 Monte Carlo standard errors."""
    for values in draws, draws[..., None] * draws[..., None, :] - np.eye(draws.shape[-1]):
        sample_size = np.minimum(effective_sample_size(values), values.shape[0] * values.shape[1])
        standard_error = values.std((0, 1)) / np.sqrt(sample_size)
        assert standard_error.max() < 0.07
        np.testing.assert_array_less(np.abs(values.mean((0, 1))), 4 * standard_error)


@pytest.mark.parametrize(
    ("method", "temperature"),
    [
        (name, 0.25 if name in ("nuts", "svi", "ensemble") else 1.0)
        for name in METHODS
        if name not in STOCHASTIC_METHODS
    ],
)
def test_method_matches_exact_posterior_or_mode(method, temperature):
    data = make_regression_data(scales=(1, 30, 0.2) if method == "svi" else (1, 5, 0.2))
    mean, precision = solve_regression(*data, temperature)
    posterior = bnnrg.fit(regression_model, data, method, temperature=temperature)
    approximation, whitening = posterior.approximation, np.linalg.cholesky(precision)
    assert not posterior.warnings
    if method in SAMPLERS:
        assert_standard_normal((approximation.values.swapaxes(0, 1) - mean) @ whitening)
        diagnostics = bnnrg.diagnose(posterior)
        assert diagnostics.chains["prediction_r_hat_max"] < 1.02
        assert diagnostics.chains["divergences"] == 0
        expected_elpd = pytest.approx(compute_exact_loo(*data), abs=0.3) if temperature == 1 else None
        assert diagnostics.loo.get("elpd") == expected_elpd
    elif not isinstance(approximation, Gaussian):
        np.testing.assert_allclose((approximation.values - mean) @ whitening, 0, atol=0.02)
    elif approximation.factor is None:
        assert_mean_field_optimum(approximation.mean, approximation.scale, data, temperature)
    else:
        assert_standard_normal((posterior.draws(10_000)["w"][None] - mean) @ whitening)


@pytest.mark.parametrize("method", STOCHASTIC_METHODS)
def test_stochastic_method_finds_exact_mode_of_expected_loss(method):
    class DropoutRegression(nn.Module):
        @nn.compact
        def __call__(self, images):
            return nn.Dense(2, use_bias=False)(
                nn.Dropout(0.25, deterministic=False)(images[:, 0, :2, 0] - 0.3)
            )

    data = make_spots(40)
    features = data.images[:, 0, :2] / 255 - 0.3

    def compute_expected_loss(weights):
        loss = weights @ weights / 2  # The default prior has variance 2 / fan in = 1.
        for mask in map(np.array, product([0, 1], repeat=2)):
            log_probs = log_softmax(features * mask / 0.75 @ weights.reshape(2, 2), 1)
            loss -= np.where(mask, 0.75, 0.25).prod() * log_probs[np.arange(40), data.labels].sum()
        return loss

    model = bnnrg.Classifier(DropoutRegression(), image_size=6, pixel_mean=0, pixel_std=1)
    posterior = bnnrg.fit(model, data, method, temperature=1, augment=False, learning_rate=0.02)
    expected = minimize(compute_expected_loss, np.zeros(4)).x
    assert np.abs(expected).min() > 0.5
    np.testing.assert_allclose(jnp.ravel(posterior.approximation.values), expected, atol=0.05)


@uses_tiny_fits
@each_method
def test_classifier_learns_and_has_documented_shapes(method):
    posterior, test = fit_tiny_model(method), make_tiny_splits().test
    expected_shapes = {name: (31, *shape) for name, shape in posterior.model.shapes.items()}
    assert {name: values.shape for name, values in posterior.draws(31).items()} == expected_shapes
    prediction = posterior.predict(test, draws=30)
    assert prediction.logits.shape == (30, 51, 2)
    assert prediction.entropy.shape == prediction.energy.shape == prediction.mutual_information.shape == (51,)
    np.testing.assert_allclose(prediction.probs.sum(1), 1, rtol=1e-5)
    assert np.mean(prediction.labels == test.labels) > 0.8
    assert (prediction.mutual_information.max() > 1e-6) == (method != "map")


@uses_tiny_fits
@each_method
def test_prediction_is_independent_of_other_sources(method):
    posterior, test = fit_tiny_model(method), make_tiny_splits().test
    expected = predict_logits(posterior)
    np.testing.assert_array_equal(posterior.predict(test.images[37], draws=30).logits[:, 0], expected[:, 37])
    np.testing.assert_array_equal(posterior.predict(test[::-1], draws=7).logits, expected[:7, ::-1])


@uses_tiny_fits
@allow_unconverged
@each_method
def test_seed_changes_result(method):
    other = bnnrg.fit(fit_tiny_model(method).model, make_tiny_splits(), build_quick_method(method), seed=1)
    assert not np.allclose(predict_logits(other), predict_logits(fit_tiny_model(method)))


@uses_tiny_fits
@each_method
def test_posterior_survives_save_and_load(method, tmp_path):
    posterior = fit_tiny_model(method)
    posterior.save(tmp_path / "p.h5")
    loaded = bnnrg.load(tmp_path / "p.h5", model=posterior.model)
    np.testing.assert_array_equal(predict_logits(loaded), predict_logits(posterior))
    np.testing.assert_equal(loaded.history, posterior.history)
    for name in "method", "settings", "seed", "seconds", "warnings", "class_names", "provenance":
        assert getattr(loaded, name) == getattr(posterior, name)


@uses_tiny_fits
@each_method
def test_arviz_groups_match_posterior(method):
    posterior = fit_tiny_model(method)
    tree = posterior.to_arviz(draws=20)
    shape = (2, 12) if method in SAMPLERS else {"map": (1, 1), "ensemble": (1, 2)}.get(method, (1, 20))
    assert tree.log_likelihood["labels"].dims == ("chain", "draw", "source")
    assert tree.log_likelihood["labels"].shape == (*shape, 23)
    kernel = tree.last_layer["layers_1.kernel"].values
    assert kernel.shape == (*shape, 4, 2)
    np.testing.assert_allclose(
        tree.posterior["layers_1.kernel.rms"], np.sqrt(np.mean(kernel**2, (2, 3))), rtol=1e-5
    )
    labels = make_tiny_splits().train.labels
    np.testing.assert_array_equal(tree.observed_data["labels"], labels)
    true_class_probs = tree.predictions["probs"].values[:, :, np.arange(23), labels]
    np.testing.assert_allclose(np.exp(tree.log_likelihood["labels"]), true_class_probs, atol=1e-5)
    if method in SAMPLERS:
        np.testing.assert_allclose(tree.sample_stats["lp"], posterior.history["lp"].T, atol=2e-3)


def get_stop_step(method, phase):
    if method not in SAMPLERS:
        return 300
    warmup_step_count = build_quick_method(method).warmup_step_count
    return warmup_step_count // 2 + 1 if phase == "warm-up" else warmup_step_count + 7


@pytest.fixture(scope="module")
def interrupted_paths(tmp_path_factory):
    paths = {case: tmp_path_factory.mktemp("fit") / "p.h5" for case in INTERRUPTIONS}
    splits = make_tiny_splits()
    interrupt_fits(
        [
            (make_tiny_model(name), splits, build_quick_method(name), path, get_stop_step(name, phase))
            for (name, phase), path in paths.items()
        ]
    )
    return paths


@uses_tiny_fits
@allow_unconverged
@pytest.mark.parametrize(("method", "phase"), INTERRUPTIONS)
def test_interrupted_fit_resumes_to_same_result(method, phase, interrupted_paths, capsys):
    expected, out = fit_tiny_model(method), interrupted_paths[method, phase]
    assert not out.exists()
    resumed = bnnrg.fit(expected.model, make_tiny_splits(), build_quick_method(method), out=out)
    assert "Resuming" in capsys.readouterr().err
    np.testing.assert_equal(vars(resumed.approximation), vars(expected.approximation))
    for name in expected.history.keys() - {"seconds", "step_seconds", "draw_seconds"}:
        np.testing.assert_array_equal(resumed.history[name], expected.history[name])
    assert list(out.parent.iterdir()) == [out]
