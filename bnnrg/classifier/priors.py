"""Priors on weights, and their descriptions in files."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from bnnrg.errors import InputError, get_option
from bnnrg.posterior.latents import match_site

BIAS_PRIOR_SCALE = 0.1
WILDCARD = "*"

type Prior = dist.Distribution | Callable[[str, tuple[int, ...]], dist.Distribution]
"""A distribution, or a function of a site's name and shape that may sample hyperpriors and returns one."""


class ScaleMixture(dist.MixtureSameFamily):
    """A mixture of two zero-mean Gaussians, as in Blundell et al. (2015).

    Parameters
    ----------
    wide, narrow
        The standard deviations of the two components.
    weight
        The probability of the wide component.
    validate_args
        Whether NumPyro checks these parameters.
    """

    arg_constraints: ClassVar = {
        "wide": constraints.positive,
        "narrow": constraints.positive,
        "weight": constraints.unit_interval,
    }

    def __init__(
        self,
        wide: float = 0.3,
        narrow: float = 0.03,
        weight: float = 0.5,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.wide, self.narrow, self.weight = wide, narrow, weight
        mixing, components = (
            dist.Categorical(jnp.array([weight, 1 - weight])),
            dist.Normal(0, jnp.array([wide, narrow])),
        )
        super().__init__(mixing, components, validate_args=validate_args)


FAMILIES: dict[str, type[dist.Distribution]] = {
    family.__name__: family
    for family in (dist.Normal, dist.Laplace, dist.StudentT, dist.Cauchy, dist.Uniform, ScaleMixture)
}
"""The priors that saved files can name."""


def describe_prior(prior: Any) -> dict[str, Any] | None:
    """Return the family and parameters of a built-in prior; None for any other."""
    if type(prior) not in FAMILIES.values() or prior.batch_shape:
        return None
    parameters = {name: float(np.asarray(getattr(prior, name))) for name in prior.arg_constraints}
    return {"family": type(prior).__name__, **parameters}


def build_prior(description: dict[str, Any]) -> dist.Distribution:
    """Return the prior that :func:`describe_prior` described."""
    parameters = dict(description)
    return get_option("prior", parameters.pop("family"), FAMILIES)(**parameters)


def format_prior(prior: Prior) -> str:
    """Return text such as ``Normal(0, 0.1)``, or the name of a function."""
    if not isinstance(prior, dist.Distribution):
        return getattr(prior, "__name__", type(prior).__name__)
    _, *parameters = (describe_prior(prior) or {"family": None}).values()
    return f"{type(prior).__name__}({', '.join(f'{value:.3g}' for value in parameters)})"


def assign_priors(prior: Any, shapes: dict[str, tuple[int, ...]]) -> dict[str, Prior]:
    """Return each site's prior, given one for all sites or a mapping from sites, layers and patterns."""
    priors = dict(prior) if isinstance(prior, Mapping) else {WILDCARD: prior}
    for pattern, value in priors.items():
        if isinstance(value, dist.Distribution | type) or not callable(value):
            _check_distribution(value)
        if not any(match_site(pattern, site) for site in shapes):
            raise InputError(
                f"the prior for {pattern!r} matches no weight; the weights are {', '.join(shapes)}"
            )
    by_specificity = sorted(priors, key=lambda pattern: (WILDCARD in pattern, -len(pattern)))
    return {
        site: next(
            (priors[pattern] for pattern in by_specificity if match_site(pattern, site)),
            _build_default_prior(shape),
        )
        for site, shape in shapes.items()
    }


def sample_from_priors(priors: Mapping[str, Prior], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """Sample each site of ``shapes`` from its prior, after any hyperpriors of that."""
    values, shared_hyperpriors = {}, _ShareSites()
    for name, shape in shapes.items():
        if not isinstance(prior := priors[name], dist.Distribution):
            with shared_hyperpriors:
                prior = _check_distribution(prior(name, shape))
        values[name] = numpyro.sample(name, prior.expand(shape[: len(shape) - prior.event_dim]).to_event())
    return values


class _ShareSites(Messenger):
    """A site that is sampled again keeps its first value, so that several weights can share a hyperprior."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Any] = {}

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "sample" and msg["name"] in self.values:
            msg.update(value=self.values[msg["name"]], stop=True)

    def postprocess_message(self, msg: Any) -> None:
        if msg["type"] == "sample":
            self.values[msg["name"]] = msg["value"]


def _check_distribution(prior: Any) -> dist.Distribution:
    if not isinstance(prior, dist.Distribution) or prior.is_discrete:
        raise InputError(
            f"a prior must be a continuous NumPyro distribution, or a function that gives one, not {prior!r}"
        )
    return prior


def _build_default_prior(shape: tuple[int, ...]) -> dist.Distribution:
    """Under this prior, a ReLU network's activations keep their variance from layer to layer."""
    return dist.Normal(0.0, (2 / math.prod(shape[:-1])) ** 0.5 if len(shape) > 1 else BIAS_PRIOR_SCALE)
