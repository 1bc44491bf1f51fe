"""The likelihood of one head's labels: class indices, vote fractions or sets of possible classes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array


def observe_labels(name: str, logits: Array, labels: Any, allows_missing: bool) -> None:
    """Sample the site ``name``, observed as ``labels``. If ``allows_missing``, -1 is a missing label."""
    if labels is not None and jnp.ndim(labels) == 2:
        numpyro.sample(name, _SoftCategorical(logits), obs=labels)
    elif labels is not None and allows_missing:
        numpyro.sample(name, dist.Categorical(logits=logits).mask(labels >= 0), obs=jnp.maximum(labels, 0))
    else:
        numpyro.sample(name, dist.Categorical(logits=logits), obs=labels)


class _SoftCategorical(dist.Distribution):
    """Booleans give the probability that the class is among them, and fractions the mean log probability."""

    support = dist.constraints.real_vector
    pytree_data_fields = ("logits",)

    def __init__(self, logits: Array) -> None:
        self.logits = logits
        super().__init__(logits.shape[:-1], logits.shape[-1:], validate_args=False)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        log_probs = jax.nn.log_softmax(self.logits)
        if value.dtype == bool:
            return jax.nn.logsumexp(log_probs, -1, where=value)
        return jnp.sum(value * log_probs, -1)
