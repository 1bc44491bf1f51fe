import jax
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.util import log_density
from scipy.special import log_softmax
from scipy.stats import laplace, norm

import bnnrg
from examples import SMALL_IMAGE_SIZE, make_small_galaxies, make_spots, make_tiny_model

KEY = jax.random.key(0)


def test_lenet_has_232444_latent_weights():
    model = bnnrg.Classifier(bnnrg.LeNet())
    assert model.sites.size == model.num_weights == 232_444
    assert model.last_layer == ["output.kernel", "output.bias"]


def test_log_density_is_prior_plus_likelihood():
    priors = {"*": dist.Normal(0, 2), "layers_1": dist.Laplace(0, 3), "layers_1.bias": dist.Normal(1, 4)}
    model, data = make_tiny_model(prior=priors), make_spots(5)
    w = {name: np.random.default_rng(0).normal(0, 0.3, shape) for name, shape in model.shapes.items()}
    x = (data.images.reshape(5, -1) / 255 - 0.0031) / 0.035 / 20
    logits = (
        np.tanh(x @ w["layers_0.kernel"] + w["layers_0.bias"]) @ w["layers_1.kernel"] + w["layers_1.bias"]
    )
    expected = (
        log_softmax(logits, 1)[np.arange(5), data.labels].sum()
        + norm.logpdf(w["layers_0.kernel"], 0, 2).sum()
        + norm.logpdf(w["layers_0.bias"], 0, 2).sum()
        + laplace.logpdf(w["layers_1.kernel"], 0, 3).sum()
        + norm.logpdf(w["layers_1.bias"], 1, 4).sum()
    )
    for images in data.images, model.prepare(data.images):
        assert log_density(model, (images, data.labels), {}, w)[0] == pytest.approx(expected, rel=1e-5)


def test_unknown_prior_name_lists_sites():
    with pytest.raises(bnnrg.InputError, match=r"'conv' matches no weight.*conv1.kernel"):
        bnnrg.Classifier(bnnrg.LeNet(), {"conv": dist.Normal()})


def test_bounded_prior_constrains_fit_and_predictions():
    model, data = make_tiny_model(prior=dist.Uniform(-0.3, 0.3)), make_spots(20)
    posterior = bnnrg.fit(model, data, epochs=50)
    draws = posterior.draws(3)
    assert max(np.abs(values).max() for values in draws.values()) < 0.3
    expected = Predictive(model, draws)(KEY, data.images)["logits"]
    np.testing.assert_allclose(posterior.predict(data, draws=3).logits, expected, atol=1e-5)


def test_scale_mixture_has_expected_density_and_variance():
    prior = bnnrg.ScaleMixture(2.0, 0.1, 0.3)
    x = np.array([0, 0.2, 5])
    np.testing.assert_allclose(
        prior.log_prob(x), np.log(0.3 * norm.pdf(x, 0, 2) + 0.7 * norm.pdf(x, 0, 0.1)), rtol=1e-5
    )
    assert prior.sample(KEY, (40_000,)).var() == pytest.approx(0.3 * 4 + 0.7 * 0.01, abs=4 * 3.6 / 200)


def test_numpyro_nuts_and_predictive_accept_lenet():
    model = bnnrg.Classifier(bnnrg.LeNet(), image_size=SMALL_IMAGE_SIZE)

    @jax.jit  # Otherwise NumPyro compiles each operation of its initialisation separately.
    def sample_and_predict(images, labels):
        kernel = NUTS(model, step_size=1e-3, max_tree_depth=2, init_strategy=model.init_strategy(KEY))
        mcmc = MCMC(kernel, num_warmup=0, num_samples=3, progress_bar=False)
        mcmc.run(KEY, images, labels)
        draws = mcmc.get_samples()
        return draws, Predictive(model, {name: draws[name] for name in model.shapes}, parallel=True)(
            KEY, images
        )

    draws, predicted = jax.device_get(sample_and_predict(*(array[:4] for array in make_small_galaxies())))
    assert np.ptp(draws["conv1.kernel"], axis=0).min() > 0
    np.testing.assert_allclose(predicted["logits"], draws["logits"], atol=1e-4)
    assert predicted["labels"].shape == (3, 4)


def test_numpyro_svi_and_handlers_accept_classifier():
    model, data = make_tiny_model(prior=dist.Normal(0, 1)), make_spots(200)

    @jax.jit
    def fit_and_predict(images, labels):
        guide = AutoNormal(model, init_loc_fn=model.init_strategy(KEY), init_scale=0.01)
        result = SVI(model, guide, optax.adam(0.02), Trace_ELBO()).run(
            KEY, 1000, images, labels, progress_bar=False
        )
        substituted = handlers.substitute(handlers.seed(model, 0), guide.median(result.params))
        return handlers.trace(substituted).get_trace(images)["logits"]["value"]

    np.testing.assert_array_equal(np.argmax(fit_and_predict(data.images, data.labels), 1), data.labels)
