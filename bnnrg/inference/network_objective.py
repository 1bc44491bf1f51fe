"""The objective of a network that is written as a NumPyro model, with a sample site for each weight array."""

import math

import jax.numpy as jnp
from jax import Array
from numpyro.infer import init_to_median, init_to_sample

from bnnrg.inference.basis import MAX_BASIS_SIZE
from bnnrg.inference.defaults import NETWORK_DEFAULTS
from bnnrg.inference.objective import Objective
from bnnrg.posterior.latents import Sites, Values, get_initial_values

PRECISION_PER_INPUT = 4.0
"""A kernel's first draws vary by at most a third of the scale of its initial weights."""


def is_network(sites: Sites) -> bool:
    """Return whether ``sites``, which can be fitted in minibatches, look like the weights of a network."""
    return sites.size > MAX_BASIS_SIZE and sum(len(shape) > 1 for shape in sites.shapes.values()) > 1


class NetworkObjective(Objective):
    """Each site with two or more axes is a kernel, whose last axis is that of the outputs."""

    defaults = NETWORK_DEFAULTS

    def get_initial_precision(self, site: str, data_precision: float) -> float:
        return data_precision + PRECISION_PER_INPUT * math.prod(self.sites.shapes[site][:-1])

    def _sample_default_position(self, key: Array) -> Values:
        """Return the prior's median; but for kernels a draw of it, scaled down to at most He's variance."""
        medians, draws = (
            get_initial_values(self.model, strategy, key, *self.example_rows)
            for strategy in (init_to_median(num_samples=15), init_to_sample)
        )
        for name, draw in draws.items():
            if draw.ndim > 1:
                ratio = 2 / math.prod(draw.shape[:-1]) / jnp.mean(draw**2)
                medians[name] = draw * jnp.sqrt(jnp.minimum(ratio, 1))
        return medians
