"""Users' own Flax networks and labels: batch statistics, several channels, inputs and heads."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpyro import handlers
from scipy.special import softmax

import bnnrg
from bnnrg.classifier.references import import_classifier
from bnnrg.posterior.latents import compute_log_densities
from examples import SMALL_IMAGE_SIZE, make_small_galaxies, make_spots, make_tiny_model


class NormalisedNetwork(nn.Module):
    dropout: float = 0.0

    @nn.compact
    def __call__(self, images, train: bool):
        x = nn.BatchNorm(use_running_average=not train)(images.reshape(len(images), -1))
        x = nn.Dropout(self.dropout, deterministic=not train)(nn.relu(nn.Dense(8)(x)))
        return nn.Dense(2)(x)


class TwoHeadNetwork(nn.Module):
    @nn.compact
    def __call__(self, images, redshift):
        x = jnp.c_[images.mean((1, 2)) / 10, redshift]
        return {"morphology": nn.Dense(2)(x), "distance": nn.Dense(3)(x)}


class NNXNetwork(nnx.Module):
    def __init__(self, num_classes=2, dropout=0.0, *, rngs):
        self.BatchNorm_0 = nnx.BatchNorm(36, rngs=rngs)
        self.trunk = nnx.Sequential(nnx.Linear(36, 8, rngs=rngs), nnx.relu, nnx.Dropout(dropout, rngs=rngs))
        self.classes = nnx.Linear(8, num_classes, rngs=rngs)

    def __call__(self, images, train: bool):
        x = self.BatchNorm_0(images.reshape(len(images), -1), use_running_average=not train)
        return self.classes(self.trunk(x))


def test_nnx_instance_keeps_its_weights_and_logits():
    network, images = NNXNetwork(3, rngs=nnx.Rngs(5)), make_spots(4).images
    network.BatchNorm_0.scale[...], network.BatchNorm_0.mean[...] = jnp.linspace(1, 2, 36), jnp.ones(36)
    model = bnnrg.Classifier(network, image_size=6, pixel_mean=0, pixel_std=1)
    assert (model.last_layer, model.has_dropout) == (["classes.kernel", "classes.bias"], False)
    weights = jax.jit(model.sample_initial_weights)(jax.random.key(0))
    weights |= {"batch_stats.BatchNorm_0.mean": jnp.ones(36), "batch_stats.BatchNorm_0.var": jnp.ones(36)}
    np.testing.assert_allclose(model.compute_logits(weights, images), network(images / 255, False), atol=1e-5)


def test_nnx_class_has_weights_and_dropout_masks_for_each_seed():
    model = import_classifier(f"{__name__}:NNXNetwork", class_count=3, image_size=6, dropout=0.5)
    assert (model.num_classes, model.has_dropout, model.last_layer[0]) == (3, True, "classes.kernel")
    first, second = (jax.jit(model.sample_initial_weights)(jax.random.key(seed)) for seed in (0, 1))
    assert not np.allclose(first["trunk.layers.0.kernel"], second["trunk.layers.0.kernel"])
    images = make_spots(1).images.repeat(2, 0)
    logits = [model.compute_logits(first, images, jax.random.key(seed), True) for seed in (1, 2)]
    np.testing.assert_allclose(logits[0][0], logits[0][1], atol=1e-6)
    assert not np.allclose(*logits)


def test_nnx_network_with_other_state_is_refused():
    network = NNXNetwork(rngs=nnx.Rngs(0))
    network.trunk.counter = nnx.Variable(jnp.zeros(()))
    with pytest.raises(bnnrg.InputError, match=r"has Variable at trunk\.counter"):
        bnnrg.Classifier(network, image_size=6)


@pytest.mark.parametrize(
    ("network", "method"),
    [(NormalisedNetwork(), "ivon"), (NormalisedNetwork(), "ensemble"), (NNXNetwork, "ivon")],
)
def test_batch_statistics_are_those_of_training_images(network, method, tmp_path):
    model, data = bnnrg.Classifier(network, image_size=6), make_spots(40)
    data = data[np.argsort(data.labels)]
    bnnrg.fit(model, data, method, epochs=300, augment=False, out=tmp_path / "p.h5")
    posterior = bnnrg.load(tmp_path / "p.h5", model)
    draws, pixels = posterior.draws(3), (data.images.reshape(40, -1) / 255 - 0.0031) / 0.035
    np.testing.assert_allclose(draws["batch_stats.BatchNorm_0.mean"], [pixels.mean(0)] * 3, rtol=1e-3)
    np.testing.assert_allclose(draws["batch_stats.BatchNorm_0.var"], [pixels.var(0)] * 3, rtol=1e-3)
    # These are all of one class, so the batch's own statistics would give the wrong answer.
    assert posterior.predict(make_spots(20, seed=1)[1::2]).labels.all()


def test_train_argument_turns_dropout_on():
    model = bnnrg.Classifier(NormalisedNetwork(dropout=0.5), image_size=6)
    assert model.has_dropout
    weights, images = jax.jit(model.sample_initial_weights)(jax.random.key(0)), make_spots(4).images
    first, second = (model.compute_logits(weights, images, jax.random.key(seed)) for seed in (1, 2))
    assert not np.allclose(first, second)


def test_channels_inputs_and_heads_fit_save_and_predict(tmp_path):
    spots, distances = make_spots(60), np.arange(60) // 20
    images = np.stack([make_spots(60).images[np.zeros(60, int)], spots.images], -1)
    labels = {
        "morphology": np.where(np.arange(60) < 4, -1, spots.labels),
        "distance": np.where(spots.labels, distances, -1),
    }
    data = bnnrg.Dataset(images, labels, inputs={"redshift": 3.0 * distances - 3})
    model = bnnrg.Classifier(TwoHeadNetwork(), image_size=6, channel_count=2, input_shapes={"redshift": ()})
    bnnrg.fit(model, data, epochs=500, learning_rate=0.1, out=tmp_path / "p.h5")
    posterior = bnnrg.load(tmp_path / "p.h5", model)
    np.testing.assert_equal(posterior.training_data.get_extra_arrays(), data.get_extra_arrays())
    np.testing.assert_array_equal(posterior.predict(data).labels, spots.labels)
    np.testing.assert_array_equal(posterior.predict(data[1::2], head="distance").labels, distances[1::2])
    with pytest.raises(bnnrg.InputError, match="input_shapes"):
        posterior.predict(images)


@pytest.mark.parametrize(
    ("labels", "has_single_class"),
    [
        ([[3, 1], [2, 2], [np.nan, np.nan]], [True, False, False]),
        ([[True, False], [True, True], [False, False]], [True, False, False]),
        ({"logits": [1, 0, -1]}, [True, True, False]),
    ],
)
def test_likelihood_of_fractional_partial_and_missing_labels(labels, has_single_class):
    model, data = make_tiny_model(), bnnrg.Dataset(make_spots(3).images, labels)
    weights = {name: np.random.default_rng(0).normal(0, 0.5, shape) for name, shape in model.shapes.items()}
    log_probs = np.log(softmax(model.compute_logits(weights, data.images), 1))
    if isinstance(labels, dict):
        expected = [log_probs[0, 1], log_probs[1, 0], 0]
    elif labels[0][0] is True:
        expected = [log_probs[0, 0], 0, 0]
    else:
        expected = [log_probs[0] @ [0.75, 0.25], log_probs[1].mean(), 0]
    terms = compute_log_densities(handlers.seed(model, 0), weights, data.images, data.targets).log_likelihoods
    np.testing.assert_allclose(terms["labels"], expected, atol=1e-6)
    np.testing.assert_array_equal(~data.targeted, has_single_class)


def test_built_in_network_keeps_its_widths():
    for network in (
        bnnrg.PolarNet(channels=[4, 5, 6], hidden_units=7),
        bnnrg.LeNet(channels=(3, 4, 5, 7), hidden_units=(8, 9)),
    ):
        model = bnnrg.Classifier(network, image_size=SMALL_IMAGE_SIZE)
        assert bnnrg.Classifier.from_description(model.build_description()).network == network
    assert model.shapes["conv4.kernel"] == (5, 5, 5, 7)
    weights, images = jax.jit(model.sample_initial_weights)(jax.random.key(0)), make_small_galaxies()[0][:2]
    dense = bnnrg.Classifier(network.clone(convolution="dense"), image_size=SMALL_IMAGE_SIZE)
    np.testing.assert_allclose(
        model.compute_logits(weights, images), dense.compute_logits(weights, images), atol=1e-3
    )
