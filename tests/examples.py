"""Small problems with known answers."""

import warnings
from functools import cache

import flax.linen as nn
import h5py
import numpy as np
import numpyro
import numpyro.distributions as dist

import bnnrg
from bnnrg.inference.methods.sampling import Sampler

LOOPBACK_CLUSTER = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
}
"""Options of Dask's LocalCluster. Even without a dashboard, its scheduler opens an HTTP port."""
PRIOR_SCALE, NOISE = 2.0, 0.7
SMALL_IMAGE_SIZE = 48
"""About the smallest image that the LeNet takes."""


def regression_model(x, y=None):
    w = numpyro.sample("w", dist.Normal(0, PRIOR_SCALE).expand([x.shape[1]]).to_event(1))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(x @ w, NOISE), obs=y)


def make_regression_data(scales=(1, 1, 1), row_count=101):
    """The first two features have a correlation of about 0.9."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 3))
    x[:, 1] = 0.9 * x[:, 0] + 0.4 * x[:, 1]
    y = x @ [1.0, -2.0, 0.5] + NOISE * rng.normal(size=row_count)
    return x * scales, y


def solve_regression(x, y, temperature=1.0):
    """The posterior's mean and precision."""
    precision = x.T @ x / (NOISE**2 * temperature) + np.eye(x.shape[1]) / PRIOR_SCALE**2
    return np.linalg.solve(precision, x.T @ y / (NOISE**2 * temperature)), precision


def assert_mean_field_optimum(mean, scale, data, temperature=1.0):
    expected_mean, precision = solve_regression(*data, temperature)
    expected_scale = np.diag(precision) ** -0.5
    np.testing.assert_array_less(np.abs(mean - expected_mean), 0.1 * expected_scale)
    np.testing.assert_allclose(scale, expected_scale, rtol=0.1)


class TinyNetwork(nn.Module):
    """A user's own network, with its layers in a list."""

    num_classes: int = 2
    dropout: float = 0.0

    def setup(self):
        self.layers = [nn.Dense(4), nn.Dense(self.num_classes)]
        self.drop = nn.Dropout(self.dropout, deterministic=False)

    def __call__(self, images):
        return self.layers[1](self.drop(nn.tanh(self.layers[0](images.reshape(len(images), -1) / 20))))


def make_tiny_model(method="ivon", **options):
    return bnnrg.Classifier(TinyNetwork(dropout=0.2 * (method == "dropout")), image_size=6, **options)


def make_spots(count, seed=0, size=6, classes=2):
    """Images whose class is how bright they are."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    images = rng.integers(0, 50, (count, size, size)) + labels[:, None, None] * (200 // classes)
    return bnnrg.Dataset(images, labels, name="spots")


def make_tiny_splits():
    return bnnrg.Splits(make_spots(23), make_spots(10, seed=1), make_spots(51, seed=2))


def build_quick_method(name):
    """The method with settings for a fit of the tiny model that takes several checkpoints in each phase."""
    method = bnnrg.inference.METHODS[name]()
    settings = {"epochs": 400, "batch_size": 10, "members": 2}
    if isinstance(method, Sampler):
        settings = {
            "temperature": 0.02,
            "warmup": 100,
            "draws": 12,
            "thinning": 2,
            "start_epochs": 0,
            "tuning_round": 10,
        } | ({"steps": 25, "batch_size": 10} if name == "sghmc" else {})
    return method.replace(**{name: value for name, value in settings.items() if name in vars(method)})


@cache
def fit_tiny_model(method):
    with warnings.catch_warnings(action="ignore", category=bnnrg.ConvergenceWarning):
        return bnnrg.fit(make_tiny_model(method), make_tiny_splits(), build_quick_method(method))


@cache
def make_small_galaxies():
    """The centres of simulated galaxies."""
    galaxies = bnnrg.datasets.simulate(60)
    edge = (150 - SMALL_IMAGE_SIZE) // 2
    return galaxies.images[:, edge:-edge, edge:-edge], galaxies.labels


def write_set(path, images, labels=None, **attributes):
    with h5py.File(path, "w") as file:
        file["images"] = images
        if labels is not None:
            file["labels"] = labels
        file.attrs.update(attributes)
    return path
