"""What a user can add to a fit: callbacks, optimisers, guides, augmentation, priors and fixed sites."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from scipy.special import log_softmax

import bnnrg
from bnnrg import progress
from bnnrg.classifier.frozen_layers import FeatureObjective, freeze_layers
from bnnrg.classifier.objective import ClassifierObjective
from bnnrg.inference.conditioning import condition_model
from examples import (
    NOISE,
    PRIOR_SCALE,
    fit_tiny_model,
    make_regression_data,
    make_spots,
    make_tiny_model,
    make_tiny_splits,
    regression_model,
    solve_regression,
)

allow_unconverged = pytest.mark.filterwarnings("ignore::bnnrg.ConvergenceWarning")
uses_tiny_fits = pytest.mark.xdist_group("tiny")


@allow_unconverged
def test_callback_gets_history_and_stops_at_its_step():
    calls, schedule = [], optax.linear_schedule(0.02, 0.01, 100)

    def record_metrics(step_index, metrics):
        calls.append(metrics)
        return step_index == 6

    model, data = make_tiny_model(), make_tiny_splits()
    posterior = bnnrg.fit(
        model, data, epochs=20, batch_size=10, learning_rate=schedule, callback=record_metrics
    )
    assert {name: [call[name] for call in calls] for name in calls[0]} == {
        name: rows.tolist() for name, rows in posterior.history.items()
    }
    np.testing.assert_allclose(posterior.history["learning_rate"], schedule(np.arange(2, 21, 3)), rtol=1e-6)
    scales = posterior.sites.unflatten_position(posterior.approximation.scale)
    for name, scale in scales.items():
        assert calls[-1][f"scale.{name}"] == pytest.approx(np.sqrt(np.mean(scale**2)), rel=1e-5)
    assert calls[-1].keys() > {"loss", "validation_loss"}


@allow_unconverged
def test_callback_stops_sampler():
    posterior = bnnrg.fit(
        regression_model, make_regression_data(), "sghmc", callback=lambda index, _: index == 9, chains=1
    )
    assert posterior.approximation.count == len(posterior.history["lp"]) == 10


def test_notebook_progress_needs_no_widgets(monkeypatch, capsys):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    with progress.open_progress_bar("ivon", 10) as update_progress:
        update_progress(5)
    assert capsys.readouterr().out.endswith(f"\rivon [{'#' * 15}{'.' * 15}] 5/10\n")


@pytest.mark.parametrize(("statement", "expects_warning"), [("pass", True), ("import bnnrg", False)])
def test_numpyros_tqdm_does_not_warn_in_notebook(statement, expects_warning):
    program = (
        "import sys; from types import SimpleNamespace as Fake; sys.modules['ipywidgets'] = None; "
        "sys.modules['IPython'] = sys.modules['ipykernel.zmqshell'] = Fake(get_ipython=object); "
        f"{statement}; import tqdm.auto"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert ("IProgress" in result.stderr) == expects_warning


@pytest.mark.parametrize(
    "settings",
    [
        {"guide": AutoMultivariateNormal, "optimiser": optax.adabelief},
        {"optimiser": optax.sgd(optax.cosine_decay_schedule(0.05, 3000), momentum=0.5)},
    ],
)
def test_svi_takes_guides_and_optimisers(settings, tmp_path):
    data = make_regression_data()
    mean, precision = solve_regression(*data)
    bnnrg.fit(regression_model, data, "svi", epochs=3000, out=tmp_path / "p.h5", **settings)
    draws = bnnrg.load(tmp_path / "p.h5", regression_model).draws(4000)["w"]
    whitened = (draws - mean) @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(whitened.mean(0), 0, atol=0.1)
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(3), atol=0.15)


def test_mean_field_autoguide_instance_warns():
    with pytest.warns(bnnrg.ConvergenceWarning, match="UNRELIABLE"):
        bnnrg.fit(
            regression_model, make_regression_data(), "svi", guide=AutoNormal(regression_model), epochs=500
        )


def test_checkpoint_fingerprint_depends_on_schedule():
    objective = condition_model(regression_model, make_regression_data())
    first, again, other = (
        bnnrg.MAP(learning_rate=optax.constant_schedule(rate))
        .resolve_settings(objective)
        .identify_functions(objective)
        for rate in (0.1, 0.1, 0.2)
    )
    assert first == again != other


def test_augment_function_changes_rows_of_any_model():
    x, y = make_regression_data()

    def double_targets(key, data):
        return data | {"y": 2 * data["y"]}

    mode = bnnrg.fit(regression_model, {"x": x, "y": y}, "map", augment=double_targets).draws(1)["w"][0]
    np.testing.assert_allclose(mode, solve_regression(x, 2 * y)[0], atol=0.01)


@allow_unconverged
def test_augment_function_replaces_rotation():
    def invert_images(key, images):
        return 255 - images

    data = make_spots(40)
    objective = ClassifierObjective(make_tiny_model(), data, augment=invert_images)
    (prepared, _), _ = objective.sample_batch(jax.random.key(0), None, 1.0)
    np.testing.assert_allclose(
        prepared.inputs, objective.classifier.prepare(255 - data.images).inputs, atol=1e-5
    )
    np.testing.assert_array_equal(
        objective.fix_augmentation(jax.random.key(0), 1).dataset.images, 255 - data.images
    )


def test_most_specific_prior_wins():
    priors = {"*": dist.Normal(0, 1), "*.kernel": dist.Normal(0, 2), "layers_1": dist.Normal(0, 3)}
    assert [prior.scale for prior in make_tiny_model(prior=priors).priors.values()] == [2, 1, 3, 3]


def test_ivon_learns_shared_scale_of_layer(tmp_path):
    def layer_prior(name, shape):
        return dist.Normal(0, numpyro.sample(f"{name.split('.')[0]}.scale", dist.HalfNormal(1)))

    model, data = make_tiny_model(prior={"layers_0": layer_prior}), make_tiny_splits()
    bnnrg.fit(model, data, out=tmp_path / "p.h5")
    posterior = bnnrg.load(tmp_path / "p.h5", model)
    draws = posterior.draws(500)
    # At the optimum the scale is the root mean square of its 148 weights.
    weights = np.c_[draws["layers_0.kernel"].reshape(500, -1), draws["layers_0.bias"]]
    assert draws["layers_0.scale"].mean() == pytest.approx(np.sqrt(np.mean(weights**2)), rel=0.1)
    assert bnnrg.evaluate(posterior, data.test)["error"] == 0


def hierarchical_model(x, y=None):
    centre = numpyro.sample("centre", dist.Normal(0, 1))
    w = numpyro.sample("w", dist.Normal(centre, PRIOR_SCALE).expand([3]).to_event())
    numpyro.sample("y", dist.Normal(x @ w, NOISE), obs=y)


def test_fixed_site_keeps_its_untempered_prior(tmp_path):
    data = make_regression_data()
    start = bnnrg.fit(regression_model, data, "map")
    settings = {"latent_sites": "centre", "temperature": 0.1}
    bnnrg.fit(hierarchical_model, data, "laplace", start=start, out=tmp_path / "p.h5", **settings)
    posterior, weights = bnnrg.load(tmp_path / "p.h5", hierarchical_model), start.draws(1)["w"][0]
    precision = 1 + 3 / PRIOR_SCALE**2
    np.testing.assert_allclose(
        posterior.approximation.mean, [weights.sum() / PRIOR_SCALE**2 / precision, *weights], atol=1e-3
    )
    np.testing.assert_allclose(posterior.approximation.scale, [precision**-0.5, 0, 0, 0], rtol=1e-3)
    assert "Inferred sites: centre." in repr(posterior)
    with pytest.raises(bnnrg.InputError, match="leaves out 'centre'"):
        bnnrg.fit(hierarchical_model, data, latent_sites="w", start=start)


@uses_tiny_fits
def test_last_layer_chains_sample_its_exact_density(tmp_path):
    start, data = fit_tiny_model("ivon"), make_tiny_splits()
    settings = {"latent_sites": "layers_1.*", "augment": False, "temperature": 0.5}
    bnnrg.fit(start.model, data, "nuts", start=start, out=tmp_path / "p.h5", **settings)
    posterior = bnnrg.load(tmp_path / "p.h5", start.model)
    assert not posterior.warnings
    assert posterior.approximation.values.shape == (500, 4, 10)
    weights = posterior.sites.unflatten_position(posterior.approximation.centre)
    np.testing.assert_array_equal(
        posterior.draws(3)["layers_0.bias"], [start.approximation.mean[144:148]] * 3
    )
    log_probs = log_softmax(start.model.compute_logits(weights, data.train.images), 1)
    expected = 2 * log_probs[np.arange(23), data.train.labels].sum() + sum(
        start.model.priors[name].log_prob(weights[name]).sum() for name in start.model.last_layer
    )
    assert posterior.history["lp"][-1, 0] == pytest.approx(float(expected), abs=1e-3)
    assert "sites: layers_1.kernel, layers_1.bias." in str(bnnrg.evaluate(posterior, data.test))


@uses_tiny_fits
@pytest.mark.parametrize("has_skip", [False, True])
def test_features_are_stored_unless_a_connection_skips_the_layer(has_skip):
    class Network(type(make_tiny_model().network)):
        def __call__(self, images):
            return super().__call__(images) + has_skip * jnp.ravel(images[:, 0, 0])[:, None] * jnp.arange(2)

    objective = ClassifierObjective(
        bnnrg.Classifier(Network(), image_size=6), make_spots(9), fit_tiny_model("ivon")
    )
    frozen = freeze_layers(objective, "layers_1", 3, seed=0)
    assert isinstance(frozen, FeatureObjective) != has_skip
    assert frozen.sites.size == 10
    assert has_skip or (frozen.train[0].shape == (9, 3, 4) and np.ptp(frozen.train[0], 1).max() > 0)
