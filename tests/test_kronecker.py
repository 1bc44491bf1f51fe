"""iVON in each site's Kronecker eigenbasis, and networks that are written as NumPyro models."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.linalg import toeplitz

import bnnrg
from bnnrg.posterior.approximations import Eigenbasis, KroneckerGaussian

INPUT_FACTOR, OUTPUT_PRECISION = np.linalg.cholesky(toeplitz(0.8 ** np.arange(4))), toeplitz([2, -1, 0.3])


def build_matrix_model(prior):
    def model(x, y=None):
        weights = numpyro.sample("weights", prior.expand([4, 3]).to_event())
        numpyro.sample("y", dist.MultivariateNormal(x @ weights, precision_matrix=OUTPUT_PRECISION), obs=y)

    return model


@pytest.mark.parametrize("is_small", [True, False])
def test_kronecker_covariance_is_exact_for_matrix_regression(is_small, monkeypatch, tmp_path):
    # Without a basis the fit has the form that a network's has, and the KL to the prior is exact.
    if not is_small:
        monkeypatch.setattr("bnnrg.inference.methods.training.Training.starts_near_mode", lambda *_: False)
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(40, 4)) @ INPUT_FACTOR.T, rng.normal(size=(40, 3))
    precision = np.kron(x.T @ x, OUTPUT_PRECISION) + np.eye(12) / 0.5**2
    mean = np.linalg.solve(precision, (x.T @ y @ OUTPUT_PRECISION).ravel() + 1 / 0.5**2)
    model = build_matrix_model(dist.Normal(1, 0.5))
    bnnrg.fit(model, (x, y), covariance="kronecker", out=tmp_path / "p.h5")
    posterior = bnnrg.load(tmp_path / "p.h5", model)
    assert isinstance(posterior.approximation, KroneckerGaussian) != is_small
    draws = posterior.draws(20_000)["weights"].reshape(-1, 12)
    whitened = (draws - mean) @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(whitened.mean(0), 0, atol=0.1)
    # A mean-field fit has eigenvalues from 0.04 to 5.
    np.testing.assert_allclose(np.linalg.eigvalsh(np.cov(whitened.T)), 1, atol=0.25)
    np.testing.assert_allclose(posterior.approximation.scale, draws.std(0), rtol=0.03)


def test_kronecker_gaussian_keeps_its_covariance_when_embedded():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(size, size)))[0].astype(np.float32) for size in (2, 3))
    mean, scale = np.zeros(7, np.float32), np.arange(1, 8, dtype=np.float32)
    gaussian = KroneckerGaussian.from_eigenbases(mean, scale, [(1, (2, 3), Eigenbasis(left, right))])
    embedded = gaussian.embed_latents(np.r_[0, 2:8], np.full(9, 5, np.float32))
    offsets = embedded.transform_noise(np.eye(9, dtype=np.float32)) - embedded.mean
    np.testing.assert_allclose(offsets[2:8, 2:8].T, np.kron(left, right) * scale[1:], atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(offsets, axis=0), embedded.scale, atol=1e-5)
    np.testing.assert_array_equal(embedded.mean[[1, 8]], 5)


def test_network_of_sample_sites_learns_with_minibatches():
    def model(x, y=None):
        for index, size in enumerate([40, 40, 1]):
            x = jax.nn.relu(x) if index else x
            kernel = numpyro.sample(f"kernel{index}", dist.Normal().expand([x.shape[1], size]).to_event())
            x = x @ kernel + numpyro.sample(f"bias{index}", dist.Normal().expand([size]).to_event())
        noise = numpyro.sample("noise", dist.HalfNormal(1))
        numpyro.sample("y", dist.Normal(numpyro.deterministic("mean", x[:, 0]), noise), obs=y)

    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (20_000, 2))
    expected = np.sin(2 * x[:, 0]) * x[:, 1]
    posterior = bnnrg.fit(model, (x, rng.normal(expected, 0.2)), batch_size=100, covariance="kronecker")
    assert posterior.settings["samples"] == 1
    assert jnp.std(posterior.predict(x[:500], 50)["mean"].mean(0) - expected[:500]) < 0.1
    assert posterior.draws(100)["noise"].mean() == pytest.approx(0.2, abs=0.05)
