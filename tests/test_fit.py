"""Epochs, schedules, and the inputs that ``fit`` rejects."""

from contextlib import nullcontext
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest

import bnnrg
from bnnrg.classifier.defaults import build_defaults
from bnnrg.classifier.objective import ClassifierObjective
from bnnrg.inference import Objective
from bnnrg.inference.conditioning import condition_model
from bnnrg.posterior.latents import Sites, constrain_values
from bnnrg.storage import acquire_lock
from examples import (
    fit_tiny_model,
    make_regression_data,
    make_spots,
    make_tiny_model,
    make_tiny_splits,
    regression_model,
)

IMAGES, LABELS = make_spots(8).images, make_spots(8).labels


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((np.where(IMAGES > 140, np.nan, IMAGES), LABELS), {}, "NaN"),
        ((IMAGES[:, :5], LABELS), {}, r"shape \(source, 6, 6\)"),
        ((IMAGES / 255, LABELS), {}, "0 .sky. to 255"),
        ((IMAGES, LABELS + 1), {}, "labels must be 0 to 1"),
        ((IMAGES, LABELS - 1), {}, "from 0"),
        ((IMAGES, LABELS + 0.5), {}, "from 0"),
        ((IMAGES, LABELS[:3]), {}, "as many labels"),
        ((IMAGES, 0 * LABELS), {}, "two classes"),
        ((IMAGES[:0], LABELS[:0]), {}, "no labelled images"),
        (IMAGES, {}, "data must be"),
        ((IMAGES, LABELS), {"method": "adam"}, "choose from ivon, svi"),
        ((IMAGES, LABELS), {"epoch": 3}, "unknown setting 'epoch'.*epochs"),
        ((IMAGES, LABELS), {"epochs": 0}, "epochs must be"),
        ((IMAGES, LABELS), {"epochs": 2.5}, "epochs must be"),
        ((IMAGES, LABELS), {"learning_rate": float("nan")}, "positive number"),
        ((IMAGES, LABELS), {"ess": 10, "temperature": 1}, "not both"),
        ((IMAGES, LABELS), {"keep": "best_loss"}, "need validation"),
        ((IMAGES, LABELS), {"seed": -1}, "seed"),
    ],
)
def test_fit_rejects_invalid_input_before_writing(data, options, message, tmp_path):
    with pytest.raises(bnnrg.InputError, match=message):
        bnnrg.fit(make_tiny_model(), data, out=tmp_path / "p.h5", **options)
    assert not list(tmp_path.iterdir())


def per_row_model(x, y=None):
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal(0, 1)), 1), obs=y)


def subsampled_model(x, y=None):
    centre = numpyro.sample("centre", dist.Normal(0, 1))
    with numpyro.plate("rows", len(x), subsample_size=10) as rows:
        numpyro.sample("y", dist.Normal(centre, 1), obs=jnp.asarray(y)[rows])


def broadcast_model(x, y=None):
    numpyro.sample("y", dist.Normal(x[:, :1] * numpyro.sample("w", dist.Normal(0, 1)), 1), obs=y)


def positive_model(x, y=None):
    numpyro.sample("y", dist.LogNormal(numpyro.sample("w", dist.Normal(0, 1)), 1), obs=jnp.asarray(y))


def discrete_model(x, y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Bernoulli(0.5)), 1), obs=y)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (per_row_model, {"batch_size": 10}, "full batch"),
        (discrete_model, {}, "discrete"),
        (subsampled_model, {"method": "nuts"}, "subsampled plate"),
        (broadcast_model, {}, "broadcasts"),
        (positive_model, {}, "support"),
        (bnnrg.LeNet(), {}, "Classifier"),
    ],
)
def test_fit_rejects_unsupported_models(model, options, message):
    with pytest.raises(bnnrg.InputError, match=message):
        bnnrg.fit(model, make_regression_data(), **options)


def test_per_row_latents_fit_with_full_batch():
    y = np.array([1.0, -2.0, 4.0])
    gaussian = bnnrg.fit(per_row_model, (y, y)).approximation
    np.testing.assert_allclose(gaussian.mean, y / 2, atol=0.02)
    np.testing.assert_allclose(gaussian.scale, 0.5**0.5, rtol=0.05)


def test_epoch_counts_each_image_once():
    # With weights that can't move, an epoch's mean loss is the potential on all 23 images.
    model, data = make_tiny_model(), make_spots(23)
    posterior = bnnrg.fit(
        model, data, "map", epochs=1, batch_size=10, learning_rate=1e-12, augment=False, temperature=0.5
    )
    objective = ClassifierObjective(model, data)
    expected = objective.compute_potential(
        posterior.sites.unflatten_position(posterior.approximation.values[0, 0]), objective.train, 2.0
    )
    assert posterior.history["loss"][0] == pytest.approx(float(expected), abs=1e-3)


def test_learning_rate_has_linear_warmup_and_cosine_decay():
    objective = condition_model(regression_model, make_regression_data())
    method = bnnrg.IVON(epochs=110, warmup=1 / 11, learning_rate=2.0).resolve_settings(objective)
    schedule = method.build_learning_rate_schedule(objective)
    np.testing.assert_allclose(
        [schedule(step) for step in (0, 4, 9, 10, 60, 110)], [0.2, 1, 2, 2, 1, 0], atol=1e-6
    )


def test_plateau_schedule_reduces_rate_after_three_epochs():
    objective = ClassifierObjective(make_tiny_model(), make_tiny_splits())
    method = bnnrg.IVON(schedule="plateau").resolve_settings(objective)
    state, factors = jax.jit(partial(method.init, objective))(jax.random.PRNGKey(0), None, None), []
    for loss in 3.0, 2.0, 2.0, 2.0, 2.0, 1.0, 2.0:
        state = method.apply_validation_score(objective, state, jnp.array(loss))
        factors.append(float(optax.tree.get(state.svi.optim_state, "step_size")))
    np.testing.assert_allclose(factors, [1, 1, 1, 1, 0.9, 0.9, 0.9])


@pytest.mark.parametrize(("method", "rate"), [("ivon", 1e4), ("map", 1e3)])
def test_divergence_raises_and_keeps_existing_output(method, rate, tmp_path):
    out = tmp_path / "p.h5"
    out.write_text("an earlier result")
    with pytest.raises(bnnrg.DivergenceError, match=r"diverged.*learning_rate"):
        bnnrg.fit(
            make_tiny_model(),
            make_tiny_splits(),
            method,
            epochs=20,
            learning_rate=rate,
            schedule="constant",
            out=out,
            overwrite=True,
        )
    assert out.read_text() == "an earlier result"
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("count", [50, 5000])
def test_defaults_learn_from_few_and_many_labels(count):
    posterior = bnnrg.fit(make_tiny_model(), make_spots(count))
    assert bnnrg.evaluate(posterior, make_spots(51, seed=2))["error"] == 0


@pytest.mark.parametrize(
    ("image_count", "is_warm_start", "expected"),
    [(50, False, 5320), (584, False, 5320), (960, False, 8400), (20_000, False, 11_250), (584, True, 1330)],
)
def test_default_update_count_grows_with_set_within_limits(image_count, is_warm_start, expected):
    assert build_defaults(bnnrg.PolarNet(), image_count, is_warm_start).update_counts["ivon"] == expected
    assert build_defaults(bnnrg.LeNet(), image_count, False).update_counts["ivon"] == 2400


def test_fit_warns_if_network_learns_nothing():
    data = make_tiny_splits()
    blank = bnnrg.Dataset(0 * data.validation.images, data.validation.labels)
    with pytest.warns(bnnrg.ConvergenceWarning, match="guessing"):
        bnnrg.fit(make_tiny_model(), bnnrg.Splits(data.train, blank, data.test), "map", epochs=2)


@pytest.mark.parametrize(
    ("counts", "error", "warns"),
    [((69, 76), 0.41, True), ((69, 76), 0.3, False), ((90, 10), 0.1, True), ((20, 0), 0.0, False)],
)
def test_validation_warning_compares_with_majority_class(counts, error, warns):
    history = {"validation_error": np.r_[np.full(90, 0.5), np.full(10, error)][:, None]}
    validation = bnnrg.Dataset(make_spots(sum(counts)).images, np.repeat([0, 1], counts))
    objective = ClassifierObjective(make_tiny_model(), bnnrg.Splits(make_spots(4), validation, validation))
    assert bool(objective.check_validation_scores("ivon", history)) == warns


def test_convolutional_network_trains_outside_compiled_loops():
    class Convolutional(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(nn.tanh(nn.Conv(4, (3, 3))(x / 20)).mean((1, 2)))

    model, data = bnnrg.Classifier(Convolutional(), image_size=6), make_spots(30, classes=3)
    assert ClassifierObjective(model, data).is_slow_in_loops == (jax.default_backend() == "cpu")
    posterior = bnnrg.fit(
        model, bnnrg.Splits(data, data, data), "map", epochs=60, batch_size=8, learning_rate=0.1
    )
    assert bnnrg.evaluate(posterior, make_spots(30, seed=1, classes=3))["error"] < 10


def test_fingerprint_distinguishes_fits():
    def wider_prior_model(x, y=None):
        numpyro.sample(
            "y", dist.Normal(x @ numpyro.sample("w", dist.Normal(0, 9).expand([3]).to_event(1)), 0.7), obs=y
        )

    x, y = make_regression_data()
    cases = (
        (regression_model, y, 0),
        (regression_model, y, 0),
        (regression_model, y, 1),
        (regression_model, y[::-1], 0),
        (wider_prior_model, y, 0),
    )
    first, again, *others = (
        condition_model(model, (x, y)).compute_fingerprint(seed) for model, y, seed in cases
    )
    assert first == again
    assert len({first, *others}) == 4


def test_numpy_scalars_can_be_saved(tmp_path):
    model = make_tiny_model(pixel_std=np.float32(0.05))
    data = bnnrg.Dataset(IMAGES, LABELS, tuple(np.unique(["a", "b"])))
    bnnrg.fit(model, data, "map", epochs=np.int64(1), seed=np.int64(1), out=tmp_path / "p.h5")
    assert bnnrg.load(tmp_path / "p.h5", model=model).class_names == ("a", "b")


def test_fit_rejects_locked_output(tmp_path):
    with (
        acquire_lock(tmp_path / "p.h5.checkpoint" / "lock", ""),
        pytest.raises(bnnrg.InputError, match="another run"),
    ):
        bnnrg.fit(regression_model, make_regression_data(), out=tmp_path / "p.h5")


def test_work_directory_removes_own_partial_files(tmp_path):
    own_file, other_file = tmp_path / ".p[1].h5.0123abcd.partial", tmp_path / ".p[1].h5.old.0123abcd.partial"
    own_file.touch()
    other_file.touch()
    with bnnrg.storage.open_work_directory(tmp_path / "p[1].h5", "checkpoint", "same"):
        assert (own_file.exists(), other_file.exists()) == (False, True)


def build_line_model(prior=1.0, weight=None):
    def model(x, y=None):
        with numpyro.handlers.scale(scale=weight) if weight else nullcontext():
            slope = numpyro.sample("slope", dist.Normal(0, prior))
        numpyro.sample("y", dist.Normal(slope * x, 0.3), obs=y)

    return model


def test_fingerprint_depends_on_prior_with_negligible_effect():
    x = np.linspace(0, 100, 1000)
    priors = 1.0, 100.0, np.ones(300)[:, None], np.r_[np.ones(299), 2][:, None]
    assert (
        len(
            {
                condition_model(build_line_model(prior), (x, 20 * x)).compute_fingerprint(0)
                for prior in priors[:2]
            }
        )
        == 2
    )
    wide = [
        Objective(build_line_model(prior), Sites.from_model(build_line_model(prior), x, x), (x, x))
        for prior in priors[2:]
    ]
    assert wide[0].compute_fingerprint(0) != wide[1].compute_fingerprint(0)


@pytest.mark.parametrize("x", [2460000 + np.linspace(0, 0.2, 9), 2**40 + np.arange(9), np.full(9, 1e60)])
def test_fit_rejects_data_that_float32_changes(x):
    with pytest.raises(bnnrg.InputError, match="JAX_ENABLE_X64"):
        bnnrg.fit(build_line_model(), (x, np.zeros(9)))


def test_scaled_prior_keeps_its_weight():
    x = np.linspace(-1, 1, 51)
    precision = 100 + x @ x / 0.3**2
    gaussian = bnnrg.fit(build_line_model(weight=100), (x, 2 * x), epochs=2000).approximation
    assert gaussian.mean[0] == pytest.approx(2 * x @ x / 0.3**2 / precision, abs=0.1 * precision**-0.5)
    assert gaussian.scale[0] == pytest.approx(precision**-0.5, rel=0.1)


def test_loo_handles_row_without_latents():
    x = np.arange(-10, 11) / 10
    y = 2 * x + np.random.default_rng(0).normal(0, 0.3, len(x))
    precision = 1 + (x @ x - x**2) / 0.3**2
    mean = (x @ y - x * y) / 0.3**2 / precision
    expected = dist.Normal(mean * x, np.sqrt(0.3**2 + x**2 / precision)).log_prob(y).sum()
    loo = bnnrg.diagnose(bnnrg.fit(build_line_model(), (x, y), "nuts", chains=2, warmup=200)).loo
    assert loo["elpd"] == pytest.approx(float(expected), abs=0.15)
    assert loo["highest_k"] < 0.7


@pytest.mark.xdist_group("tiny")
def test_start_keeps_weights_under_another_prior():
    start, model = fit_tiny_model("ivon"), make_tiny_model(prior=dist.Uniform(-50, 50))
    initial = ClassifierObjective(model, make_tiny_splits(), start).initial_values
    weights, _ = constrain_values(model, initial, IMAGES)
    np.testing.assert_allclose(model.sites.flatten_values(weights), start.approximation.mean, atol=1e-4)
    with pytest.raises(bnnrg.InputError, match="outside the support"):
        ClassifierObjective(make_tiny_model(prior=dist.HalfNormal(1)), make_tiny_splits(), start)
