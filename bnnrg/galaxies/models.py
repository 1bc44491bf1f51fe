"""The NumPyro models of association, host and class, and their objective."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.nn import log_sigmoid, log_softmax, logsumexp, sigmoid, softmax

from bnnrg.galaxies.networks import (
    FEATURE_COUNT,
    PAIR_LAYERS,
    TRUNK_LAYERS,
    LayerShapes,
    apply_dense,
    apply_trunk,
    compute_host_log_densities,
    compute_pair_logits,
)
from bnnrg.galaxies.views import Views
from bnnrg.inference.defaults import MODEL_DEFAULTS
from bnnrg.inference.objective import Objective
from bnnrg.posterior.arguments import Arguments
from bnnrg.posterior.latents import Rows, Sites, Values
from bnnrg.xla import materialize_array

HOST_WEIGHT = 0.3
"""The weight of the host's log density beside that of the class, which it would otherwise swamp."""
BIAS_PRIOR_SCALE = 0.3
DENSE_DEFAULTS = replace(
    MODEL_DEFAULTS,
    settings={
        **MODEL_DEFAULTS.settings,
        "training": {"temperature": 1.0, "batch_size": 256, "warmup": 0.05, "learning_rate": 1e-3},
        "ivon": {"learning_rate": 0.02, "h0": 0.1, "samples": 1, "max_step": 0.1, "forgetting": 8.0},
        "svi": {"samples": 1, "init_scale": 0.01},
    },
    update_counts={"training": 4000},
    adam_b2=0.999,
    gradients_per_chunk=20,
    uses_lbfgs=False,
    checks_approximation=False,
    estimates_posterior_scale=False,
    allows_tf32=True,
)


@dataclass(frozen=True, eq=False, kw_only=True)
class DenseModel:
    """A NumPyro model whose latents are the weights of dense layers, with Gaussian priors."""

    prior_gain: float = 1.0
    """A kernel's prior variance is this squared, times 2 over its number of inputs."""
    prior_means: Mapping[str, Any] | None = None
    """By site, the weights of an earlier fit. This fit starts from them, and its prior is centred on them."""

    @property
    def layers(self) -> LayerShapes:
        """The shape of each layer."""
        raise NotImplementedError

    def __call__(self, *arrays: Array) -> None:
        raise NotImplementedError

    def build_priors(self) -> dict[str, dist.Normal]:
        """Return the prior of each site."""
        priors, means = {}, self.prior_means or {}
        for name, shape in self.layers.items():
            for site, site_shape, scale in (
                (f"{name}.kernel", shape, (2 / shape[0]) ** 0.5),
                (f"{name}.bias", shape[1:], BIAS_PRIOR_SCALE),
            ):
                priors[site] = dist.Normal(means.get(site, jnp.zeros(site_shape)), self.prior_gain * scale)
        return priors

    def sample_weights(self) -> Values:
        """Return the weights, as NumPyro sample sites."""
        return {site: numpyro.sample(site, prior.to_event()) for site, prior in self.build_priors().items()}


class PairModel(DenseModel):
    """Whether two groups of components belong to one galaxy."""

    @property
    def layers(self) -> LayerShapes:
        return PAIR_LAYERS

    def __call__(self, *arrays: Array) -> None:
        features, labels, row_weights = arrays
        logits = compute_pair_logits(self.sample_weights(), features.astype(float))
        numpyro.factor("labels", row_weights * log_sigmoid(jnp.where(labels, logits, -logits)))


@dataclass(frozen=True, eq=False, kw_only=True)
class GalaxyModel(DenseModel):
    """A galaxy's host position, whether it is bent, and its class in each scheme.

    Its arguments are the fields of ``Views``, whose last anchor is the true host if that is known; 1 for
    bent, -1 for straight or 0; and for each scheme a mask of the classes that the label allows.
    """

    class_counts: Mapping[str, int]
    """The number of classes of each scheme."""

    @property
    def layers(self) -> LayerShapes:
        return TRUNK_LAYERS | {f"head.{name}": (FEATURE_COUNT, n) for name, n in self.class_counts.items()}

    def __call__(self, *arrays: Array) -> None:
        views, (bent, *masks) = Views(*(array.astype(float) for array in arrays[:4])), arrays[4:]
        hosts, has_host = views.anchor_positions[:, -1], views.anchor_scales[:, -1] > 0
        weights = self.sample_weights()
        trunk = apply_trunk(weights, views)
        log_priors = log_softmax(_move_galaxies_last(trunk.anchor_logits), 0)
        log_densities = compute_host_log_densities(
            hosts.T[:, None] - _move_galaxies_last(trunk.host_means), _move_galaxies_last(trunk.host_widths)
        )
        log_evidence = logsumexp(log_priors + log_densities, 0)
        priors, posteriors = jnp.exp(log_priors), jnp.exp(log_priors + log_densities - log_evidence)
        terms = HOST_WEIGHT * has_host * log_evidence
        # A label is scored as it is predicted: without a host, by the anchors near one, and at one.
        weightings = (priors, 1), (posteriors, 0.5 * has_host), (jnp.eye(len(priors))[:, -1:], has_host)
        likelihoods = [sigmoid(bent * _move_galaxies_last(trunk.bent_logits))]
        for name, mask in zip(self.class_counts, masks, strict=True):
            likelihoods.append(
                _sum_allowed_classes(apply_dense(weights, f"head.{name}", trunk.features), mask)
            )
        for (anchor_weights, row_weights), values in product(weightings, likelihoods):
            terms += row_weights * _sum_anchors(anchor_weights, values)
        numpyro.factor("labels", terms)


@dataclass(frozen=True, eq=False, kw_only=True)
class HeadModel(DenseModel):
    """One scheme's head on each member of a fixed trunk. The members are independent, but share a fit.

    Its arguments are the features (galaxy, member, anchor, feature), the anchors' probabilities, the weight
    of each row for each member, and the mask of the classes that the label allows.
    """

    class_count: int
    member_count: int

    @property
    def layers(self) -> LayerShapes:
        return {f"head{member}": (FEATURE_COUNT, self.class_count) for member in range(self.member_count)}

    def __call__(self, *arrays: Array) -> None:
        (features, priors, row_weights, mask), weights = arrays, self.sample_weights()
        kernels, biases = (
            jnp.stack([weights[f"{name}.{kind}"] for name in self.layers]) for kind in ("kernel", "bias")
        )
        logits = jnp.einsum("gmaf,mfc->gmac", features, kernels) + biases[:, None]
        likelihoods = jnp.einsum("gmac,gma,gc->gm", softmax(logits), priors, mask.astype(float))
        numpyro.factor("labels", (row_weights * jnp.log(likelihoods + 1e-12)).sum(1))


def _move_galaxies_last(array: Array) -> Array:
    """Reverse the axes. XLA vectorises along the last one, so it should be the longest."""
    return materialize_array(lambda: array.T)


def _sum_allowed_classes(logits: Array, mask: Array) -> Array:
    """Return the probability (anchor, galaxy) of the classes in ``mask`` (galaxy, class)."""
    return (softmax(_move_galaxies_last(logits), 0) * mask.T[:, None]).sum(0)


def _sum_anchors(weights: Array, likelihoods: Array) -> Array:
    """Return the log likelihood of each galaxy, from arrays (anchor, galaxy)."""
    return jnp.log((weights * likelihoods).sum(0) + 1e-12)


class DenseObjective(Objective):
    """A :class:`DenseModel` and its arguments, each of which has a row for each datum."""

    model: DenseModel
    defaults = DENSE_DEFAULTS

    def __init__(self, model: DenseModel, arguments: Arguments) -> None:
        rows = arguments.arrays
        super().__init__(model, Sites.from_model(model, *(a[:1] for a in rows)), rows, row_count=len(rows[0]))

    @property
    def example_rows(self) -> Rows:
        return tuple(array[:1] for array in self.train)

    def get_prior(self, site: str) -> dist.Normal:
        return self.model.build_priors()[site]

    def check_batch_size(self, batch_size: int) -> None:
        """A network has no latent for each row, so any batch size works."""

    def sample_row_order(self, key: Array, batch_size: int) -> Array:
        # A short last batch would be compiled separately, so the first rows complete it.
        return jnp.resize(
            super().sample_row_order(key, batch_size), (-(-self.row_count // batch_size) * batch_size,)
        )

    def sample_initial_position(self, key: Array) -> Values:
        # Half of He's variance for a hidden layer; a layer with few outputs gives logits, and starts near 0.
        flat = self.sites.unflatten_position(jax.random.normal(key, (self.sites.size,)))
        return {
            site: noise
            * (noise.ndim > 1)
            * len(noise) ** -0.5
            * (1 if noise.shape[-1] >= FEATURE_COUNT else 0.1)
            for site, noise in flat.items()
        } | dict(self.model.prior_means or {})
