"""The latent sites of any NumPyro model, in the unconstrained space where every method works."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.distributions.transforms import IdentityTransform
from numpyro.infer import init_to_feasible
from numpyro.infer.util import compute_log_probs
from numpyro.primitives import Messenger

from bnnrg.errors import InputError

type Model = Callable[..., Any]
type Values = dict[str, Array]
type Rows = tuple[Any, ...]
"""The arrays that a model is called with."""


@dataclass(frozen=True)
class Sites:
    """What a model samples. A flat vector holds the latents in the order of ``shapes``."""

    shapes: dict[str, tuple[int, ...]]
    event_dims: dict[str, int]
    observed: tuple[str, ...]
    is_constrained: bool
    is_subsampled: bool
    has_scaled_prior: bool
    """Whether ``handlers.scale`` weights any prior."""

    @classmethod
    def from_model(cls, model: Model, *args: Any, **kwargs: Any) -> Sites:
        """Return the sites of ``model(*args, **kwargs)``, from an abstract run that computes nothing."""
        results = []

        def inspect_model() -> None:
            trace = _trace_model(model, init_to_feasible, jax.random.PRNGKey(0), args, kwargs)
            _check_supported(trace)
            latents = _select_latents(trace)
            transforms = {name: biject_to(site["fn"].support) for name, site in latents.items()}
            results.append(
                cls(
                    {
                        name: transforms[name].inverse_shape(jnp.shape(site["value"]))
                        for name, site in latents.items()
                    },
                    {name: site["fn"].event_dim for name, site in latents.items()},
                    tuple(_select_observed(trace)),
                    not all(map(_is_identity, transforms.values())),
                    bool(_list_subsampled_plates(trace)),
                    any(site["scale"] is not None for site in latents.values()),
                )
            )

        jax.eval_shape(inspect_model)
        return results[0]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def slices(self) -> dict[str, slice]:
        slices, start = {}, 0
        for name, shape in self.shapes.items():
            slices[name] = slice(start, start := start + math.prod(shape))
        return slices

    def match_names(self, patterns: str | Iterable[str]) -> list[str]:
        """Return the sites that match any of ``patterns``, or raise ``InputError`` if one matches none."""
        patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        for pattern in patterns:
            if not any(match_site(pattern, name) for name in self.shapes):
                raise InputError(f"{pattern!r} matches no site; the sites are {', '.join(self.shapes)}")
        return [name for name in self.shapes if any(match_site(pattern, name) for pattern in patterns)]

    def get_indices(self, names: Iterable[str]) -> np.ndarray:
        """Return the indices of the sites ``names`` in a flat vector."""
        slices = self.slices
        return np.r_[tuple(slices[name] for name in names)]

    def flatten_values(self, values: Mapping[str, Any]) -> Array:
        """Return the sites' ``values`` as one vector."""
        return jnp.concatenate([jnp.ravel(values[name]) for name in self.shapes])

    def unflatten_position(self, flat: Any) -> Values:
        """Return the sites' values in the last axis of ``flat``."""
        return {
            name: flat[..., site_slice].reshape(flat.shape[:-1] + self.shapes[name])
            for name, site_slice in self.slices.items()
        }


def match_site(pattern: str, site: str) -> bool:
    """Return whether ``pattern``, a name or a shell-style wildcard, matches ``site`` or its layer."""
    return pattern == site or fnmatchcase(site, pattern) or fnmatchcase(site, f"{pattern}.*")


class FixedSites(Messenger):
    """``model`` with some latents fixed at ``values``.

    The sites in ``dependent_names`` keep their prior density, which may depend on other latents, but are no
    part of the likelihood. All the others are hidden.
    """

    def __init__(self, model: Model, values: Mapping[str, Any], dependent_names: Collection[str]) -> None:
        super().__init__(lambda *args, **kwargs: model(*args, **kwargs))
        self.values, self.dependent_names = values, dependent_names

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "sample" and msg["name"] in self.values:
            msg.update(
                value=jnp.asarray(self.values[msg["name"]]), is_observed=True, infer={"is_fixed": True}
            )
            msg["stop"] = msg["name"] not in self.dependent_names


def get_initial_values(model: Model, strategy: Callable, key: Array, *args: Any, **kwargs: Any) -> Values:
    """Return the unconstrained values that one of NumPyro's ``init_to_*`` strategies selects."""
    latents = _select_latents(_trace_model(model, strategy, key, args, kwargs))
    return {name: biject_to(site["fn"].support).inv(site["value"]) for name, site in latents.items()}


def constrain_values(
    model: Model, unconstrained_values: Values, *args: Any, **kwargs: Any
) -> tuple[Values, Array]:
    """Return the latents' values, and the log determinant of the map to them.

    The model is run, because one latent's support may depend on another's value.
    """

    def transform_site(site: dict[str, Any]) -> Array | None:
        return (
            biject_to(site["fn"].support)(unconstrained_values[site["name"]])
            if site["name"] in unconstrained_values
            else None
        )

    trace = _trace_model(model, transform_site, jax.random.PRNGKey(0), args, kwargs)
    values = {name: trace[name]["value"] for name in unconstrained_values}
    log_dets = [
        biject_to(trace[name]["fn"].support).log_abs_det_jacobian(unconstrained_values[name], values[name])
        for name in unconstrained_values
    ]
    return values, sum(map(jnp.sum, log_dets), jnp.zeros(()))


def get_prior_scales(model: Model, values: Values, *args: Any, **kwargs: Any) -> Values:
    """Return what ``handlers.scale`` multiplies the log prior by, for the latents that it covers."""
    trace = _trace_model(model, lambda site: values.get(site["name"]), jax.random.PRNGKey(0), args, kwargs)
    return {name: site["scale"] for name, site in _select_latents(trace).items() if site["scale"] is not None}


class LogDensities(NamedTuple):
    log_priors: Values
    """The total of each latent site."""
    log_likelihoods: Values
    """The pointwise terms of each observed site."""
    observed_values: Values


def compute_log_densities(model: Model, values: Values, *args: Any) -> LogDensities:
    """Return the terms of the model's log density at the constrained ``values``."""
    with handlers.block():
        log_probs, trace = compute_log_probs(handlers.seed(model, 0), args, {}, values, sum_log_prob=False)
    observed = _select_observed(trace)
    return LogDensities(
        {name: log_probs[name].sum() for name in log_probs if name not in observed},
        {name: log_probs[name] for name in observed},
        {name: site["value"] for name, site in observed.items() if jnp.size(site["value"])},
    )


def _select_observed(trace: dict[str, Any]) -> dict[str, Any]:
    return {
        name: site
        for name, site in trace.items()
        if site["type"] == "sample" and site["is_observed"] and not site["infer"].get("is_fixed")
    }


def _trace_model(model: Model, substitute: Callable, key: Array, args: Any, kwargs: Any) -> dict[str, Any]:
    with handlers.block():
        substituted = handlers.substitute(handlers.seed(model, key), substitute_fn=substitute)
        return handlers.trace(substituted).get_trace(*args, **kwargs)


def _select_latents(trace: dict[str, Any]) -> dict[str, Any]:
    return {
        name: site for name, site in trace.items() if site["type"] == "sample" and not site["is_observed"]
    }


def _list_subsampled_plates(trace: dict[str, Any]) -> list[str]:
    return [
        name
        for name, site in trace.items()
        if site["type"] == "plate" and len(site["value"]) != site["args"][0]
    ]


def _is_identity(transform: Any) -> bool:
    return isinstance(getattr(transform, "base_transform", transform), IdentityTransform)


def _check_supported(trace: dict[str, Any]) -> None:
    latents = _select_latents(trace)
    if not latents:
        raise InputError("the model has no latent sites")
    for name, site in trace.items():
        if site["type"] == "param":
            raise InputError(f"{name!r} is a numpyro.param; give it a prior with numpyro.sample")
    for name, site in latents.items():
        if site["fn"].support.is_discrete:
            raise InputError(f"the latent {name!r} is discrete; only continuous latents can be fitted")
        for plate in site["cond_indep_stack"]:
            if plate.name in _list_subsampled_plates(trace):
                raise InputError(
                    f"the latent {name!r} is in a subsampled plate; per-row latents need the full batch"
                )
