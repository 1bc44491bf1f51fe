import dataclasses
import json

import h5py
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive
from scipy.stats import binomtest, norm

import bnnrg
from bnnrg.datasets import simulate
from bnnrg.posterior.approximations import Gaussian, Samples
from examples import (
    NOISE,
    SMALL_IMAGE_SIZE,
    TinyNetwork,
    fit_tiny_model,
    make_regression_data,
    make_small_galaxies,
    make_tiny_model,
    make_tiny_splits,
    regression_model,
)

pytestmark = pytest.mark.xdist_group("tiny")


@pytest.fixture(scope="module")
def lenet():
    """A Gaussian around an untrained LeNet."""
    priors = {"*": dist.Laplace(0, 0.3), "output": bnnrg.ScaleMixture(1.0, 0.1, 0.25)}
    model = bnnrg.Classifier(bnnrg.LeNet(), priors, image_size=SMALL_IMAGE_SIZE, pixel_std=0.05)
    mean = np.asarray(model.sites.flatten_values(jax.jit(model.sample_initial_weights)(jax.random.key(0))))
    gaussian, data = (
        Gaussian(mean, np.full_like(mean, 0.01)),
        bnnrg.Dataset(*make_small_galaxies(), ids=[f"é{i}" for i in range(60)]),
    )
    return dataclasses.replace(
        fit_tiny_model("ivon"), model=model, sites=model.sites, approximation=gaussian, training_data=data
    )


@pytest.fixture
def saved_path(lenet, tmp_path):
    lenet.save(tmp_path / "p.h5")
    return tmp_path / "p.h5"


@pytest.mark.optimised
def test_file_restores_network_priors_and_preprocessing(lenet, saved_path):
    loaded, images = bnnrg.load(saved_path), lenet.training_data.images
    assert loaded.model.build_description() == lenet.model.build_description()
    np.testing.assert_array_equal(loaded.training_data.ids, lenet.training_data.ids)
    expected = lenet.predict(images, 30).logits
    np.testing.assert_array_equal(loaded.predict(images, 30).logits, expected)
    np.testing.assert_array_equal(loaded.predict(images[41], 30).logits[:, 0], expected[:, 41])
    np.testing.assert_array_equal(loaded.predict(images[::-1], 30).logits, expected[:, ::-1])


def test_predictions_equal_model_at_posterior_draws():
    posterior, images = (
        fit_tiny_model("ivon"),
        np.tile(make_tiny_splits().test.images, (21, 1, 1)),
    )  # More than one task.
    expected = Predictive(posterior.model, posterior.draws(27, seed=4))(jax.random.key(0), images)["logits"]
    np.testing.assert_allclose(posterior.predict(images, 27, seed=4).logits, expected, atol=1e-5)
    assert posterior.predict(images[:0]).probs.shape == (0, 2)


def test_saved_file_is_unchanged_by_use(tmp_path):
    posterior = bnnrg.pretrained()
    posterior.save(tmp_path / "before.h5")
    posterior.shift.compute_pvalues(posterior.shift.twins)
    posterior.save(tmp_path / "after.h5")
    assert (tmp_path / "after.h5").read_bytes() == (tmp_path / "before.h5").read_bytes()


@pytest.mark.optimised
def test_logits_are_bitwise_independent_of_batch_index(lenet):
    for posterior, image in (lenet, make_small_galaxies()[0][0]), (bnnrg.pretrained(), simulate(1).images[0]):
        logits = posterior.predict(np.tile(image, (33, 1, 1)), draws=4).logits
        assert (logits == logits[:, :1]).all()


def test_samples_repeat_only_after_all_are_used():
    draws = np.ravel(Samples(np.arange(6.0).reshape(3, 2, 1)).sample_draws(np.arange(12), seed=0))
    assert sorted(draws[:6]) == sorted(draws[6:]) == list(range(6))


def test_long_chains_are_memory_mapped(lenet, tmp_path, monkeypatch):
    monkeypatch.setattr("bnnrg.posterior.arrays.MEMORY_MAP_THRESHOLD_BYTES", 1000)
    values = np.random.default_rng(0).normal(size=(3, 2, lenet.sites.size)).astype(np.float32)
    dataclasses.replace(lenet, approximation=Samples(values)).save(tmp_path / "p.h5")
    loaded = bnnrg.load(tmp_path / "p.h5")
    assert isinstance(loaded.approximation.values, np.memmap)
    loaded.save(tmp_path / "p.h5")
    np.testing.assert_array_equal(bnnrg.load(tmp_path / "p.h5").approximation.values, values)


def test_save_can_exclude_training_images(lenet, tmp_path):
    lenet.save(tmp_path / "p.h5", include_data=False)
    with h5py.File(tmp_path / "p.h5") as file:
        assert "data" not in file
    with pytest.raises(bnnrg.InputError, match=r"to_arviz\(data\)"):
        bnnrg.load(tmp_path / "p.h5").to_arviz()


def test_load_requires_custom_network(lenet, tmp_path):
    fit_tiny_model("ivon").save(tmp_path / "p.h5")
    with pytest.raises(bnnrg.InputError, match="model="):
        bnnrg.load(tmp_path / "p.h5")
    with pytest.raises(bnnrg.InputError, match="not the saved"):
        bnnrg.load(tmp_path / "p.h5", model=lenet.model)


def set_network_to_module_name(file):
    description = json.loads(file.attrs["description"])
    description["model"]["network"] = "os.system"
    file.attrs["description"] = json.dumps(description)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda file: file.attrs.update(format_version=3), "upgrade bnnrg"),
        (lambda file: file.attrs.pop("format"), "not a bnnrg posterior"),
        (lambda file: file.pop("approximation/scale"), "not a valid posterior"),
        (set_network_to_module_name, "unknown network"),
    ],
)
def test_load_rejects_invalid_files(saved_path, corrupt_file, message):
    with h5py.File(saved_path, "r+") as file:
        corrupt_file(file)
    with pytest.raises(bnnrg.InputError, match=rf"p\.h5.*{message}"):
        bnnrg.load(saved_path)


def test_load_rejects_truncated_file(saved_path):
    saved_path.write_bytes(saved_path.read_bytes()[:5000])
    with pytest.raises(bnnrg.InputError, match="not a valid posterior"):
        bnnrg.load(saved_path)


def test_failed_save_keeps_existing_file(lenet, saved_path, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError("No space left on device")

    before = saved_path.read_bytes()
    monkeypatch.setattr("bnnrg.classifier.posterior.write_group", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        lenet.save(saved_path)
    assert saved_path.read_bytes() == before
    assert list(saved_path.parent.iterdir()) == [saved_path]


@pytest.mark.filterwarnings("ignore")
def test_arviz_accepts_lenet(lenet):
    import arviz

    data = lenet.to_arviz()
    summary = arviz.summary(data, round_to=6)
    assert float(summary.loc["output.bias[0]", "sd"]) == pytest.approx(0.01, rel=4 / 400**0.5)
    assert arviz.loo(data, pointwise=True).pareto_k.shape == (60,)
    lines = [line for axis in arviz.plot_trace(data).viz["figure"].item().axes for line in axis.lines]
    first_bias = data.posterior["output.bias"].values[0, :, 0]
    assert any(np.array_equal(line.get_ydata(), first_bias) for line in lines)


def test_regression_saves_predicts_and_exports(tmp_path):
    x, y = make_regression_data()
    bnnrg.fit(regression_model, (x, y), out=tmp_path / "p.h5")
    posterior = bnnrg.load(tmp_path / "p.h5", model=regression_model)
    with pytest.raises(KeyError, match="column"):
        bnnrg.load(tmp_path / "p.h5", model=lambda x, y: {}["column"])
    w = posterior.draws(1000)["w"]
    residuals = posterior.predict(x[:9], 1000)["y"] - w @ x[:9].T
    assert residuals.std() == pytest.approx(NOISE, rel=4 / 18_000**0.5)
    data = posterior.to_arviz(draws=1000)
    np.testing.assert_allclose(data.log_likelihood["y"][0], norm.logpdf(y, w @ x.T, NOISE), atol=1e-4)
    np.testing.assert_allclose(data.observed_data["y"], y, rtol=1e-6)


def test_evaluation_has_scores_and_intervals():
    posterior, test = fit_tiny_model("ivon"), make_tiny_splits().test
    labels = np.where(np.arange(51) < 5, 1 - test.labels, test.labels)
    evaluation = bnnrg.evaluate(posterior, (test.images, labels))
    assert evaluation["error"] == pytest.approx(100 * 5 / 51)
    np.testing.assert_allclose(
        evaluation.intervals["error"], 100 * np.array(binomtest(5, 51).proportion_ci())
    )
    assert evaluation["uce"] == pytest.approx(
        100 * float(bnnrg.metrics.uce(evaluation.prediction.logits, labels)), rel=1e-5
    )
    assert all(low <= evaluation[name] <= high for name, (low, high) in evaluation.intervals.items())
    assert "Error (%)              9.80" in str(evaluation)


def test_evaluation_reports_training_images():
    assert "23 of these images were trained on" in str(
        bnnrg.evaluate(fit_tiny_model("ivon"), make_tiny_splits().train)
    )


def test_load_rejects_model_with_other_prior_or_network(lenet, saved_path, tmp_path):
    class OtherNetwork(TinyNetwork):
        def __call__(self, images):
            return super().__call__(-images)

    fit_tiny_model("ivon").save(tmp_path / "tiny.h5")
    for path, model in (
        (tmp_path / "tiny.h5", bnnrg.Classifier(OtherNetwork(), image_size=6)),
        (tmp_path / "tiny.h5", make_tiny_model(prior={"layers_1.bias": dist.Normal(0, 0.2)})),
        (saved_path, bnnrg.Classifier(bnnrg.LeNet(), **lenet.model.preprocessing)),
    ):
        with pytest.raises(bnnrg.InputError, match="model is not the saved one"):
            bnnrg.load(path, model)


def test_exported_log_likelihood_keeps_precision_near_zero():
    posterior = fit_tiny_model("ivon")
    gaussian = posterior.approximation
    mean = gaussian.mean.copy()
    mean[posterior.sites.slices["layers_1.kernel"]] *= 10
    log_likelihood = (
        dataclasses.replace(posterior, approximation=Gaussian(mean, gaussian.scale))
        .to_arviz(draws=20)
        .log_likelihood["labels"]
    )
    assert -1e-9 < log_likelihood.max() < 0
