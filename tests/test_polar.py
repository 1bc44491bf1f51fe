"""The recommended network, and the posterior that ships with it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import bnnrg
from bnnrg.classifier.augmentation import rotate_randomly
from bnnrg.classifier.objective import ClassifierObjective
from bnnrg.galaxies.pretrained import PRETRAINED_PATHS
from bnnrg.networks.polar import LAYERS, _RingConvolution
from bnnrg.networks.polar_view import build_polar_view

pytestmark = [pytest.mark.xdist_group("survey"), pytest.mark.optimised]


@pytest.mark.parametrize("is_cpu", [True, False])
@pytest.mark.parametrize(("taps", "stride"), LAYERS)
def test_ring_convolution_matches_lax_conv(taps, stride, is_cpu, monkeypatch):
    monkeypatch.setattr("bnnrg.networks.polar.is_cpu_backend", lambda: is_cpu)
    rng, channels = np.random.default_rng(0), 16
    x, kernel = rng.normal(size=(3, 8, 12, 2)), rng.normal(size=(taps, taps, 3, channels))
    weights = {"params": {"kernel": kernel, "bias": np.ones(channels)}}
    ends = 1, taps - stride - 1
    wrapped = np.pad(x, ((0, 0), (0, 0), ends, (0, 0)), "wrap")
    expected = lax.conv_general_dilated(
        wrapped, kernel, (stride,) * 2, [ends, (0, 0)], dimension_numbers=("CHWN", "HWIO", "CHWN")
    )
    np.testing.assert_allclose(
        jax.jit(_RingConvolution(channels, taps, stride).apply)(weights, x), expected + 1, atol=1e-4
    )


def test_logits_are_invariant_under_quarter_rotation_and_reflection():
    posterior, images = bnnrg.pretrained(), bnnrg.datasets.simulate(4).images
    model, weights = posterior.model, posterior.sites.unflatten_position(posterior.approximation.mean)

    @jax.jit
    def compute_view_logits(images):
        return lax.map(
            lambda i: model.compute_logits(weights, model.orient_images(model.prepare(images), i)),
            jnp.arange(8),
        )

    expected = np.asarray(compute_view_logits(images))
    np.testing.assert_allclose(compute_view_logits(np.rot90(images, axes=(1, 2))), expected, atol=1e-3)
    np.testing.assert_allclose(
        np.sort(compute_view_logits(images[:, ::-1]), 0), np.sort(expected, 0), atol=1e-3
    )
    assert len(np.unique(expected[:, 0, 0])) == 8


def test_view_is_unaffected_by_bright_neighbour():
    image = bnnrg.datasets.simulate(1).images[0] // 4
    crowded = image.copy()
    crowded[20:24, 20:24] = 255
    alone, beside = np.moveaxis(jax.jit(build_polar_view)(np.stack([image, crowded])).cells, -1, 0)
    np.testing.assert_allclose(beside[:, :24], alone[:, :24])


def test_pretrained_posterior_has_no_images_and_learned_variances():
    posterior = bnnrg.pretrained()
    assert PRETRAINED_PATHS["pretrained"].stat().st_size < 5e6
    assert posterior.training_data is None
    narrow, wide = np.quantile(posterior.approximation.scale, [0.001, 0.9])
    assert wide > 4 * narrow
    assert posterior.model.build_description() == bnnrg.Classifier().build_description()


@pytest.mark.real_data
def test_pretrained_posterior_has_published_scores():
    posterior, data = bnnrg.pretrained(), bnnrg.datasets.mirabest()
    assert posterior.provenance.digests == data.train.compute_digests()
    # The model card's command for rebuilding it has these settings.
    method = bnnrg.IVON(epochs=600, batch_size=50, learning_rate=0.025, b1=0.9)
    assert {"latent_sites": None} | posterior.settings == vars(
        method.resolve_settings(ClassifierObjective(posterior.model, data))
    )
    scores = bnnrg.evaluate(posterior, data.test)
    assert [scores["error"], scores["nll"], scores["uce"]] == pytest.approx([0.96, 0.033, 7.62], rel=0.02)
    assert np.mean(scores.prediction.shift_pvalue <= 0.05) < 0.05 + 3 * (0.05 * 0.95 / 104) ** 0.5
    rotated = posterior.predict(np.asarray(rotate_randomly(jax.random.PRNGKey(0), data.test.images[:, ::-1])))
    assert np.sum(rotated.labels != scores.prediction.labels) <= 1
