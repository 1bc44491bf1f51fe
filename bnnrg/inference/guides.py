"""NumPyro guides that hold an independent Gaussian, or a point, for each unconstrained latent."""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions.kl import kl_divergence
from numpyro.infer import TraceMeanField_ELBO, init_to_median

from bnnrg.inference.basis import Basis
from bnnrg.posterior.approximations import Eigenbasis
from bnnrg.posterior.latents import (
    Model,
    Sites,
    Values,
    constrain_values,
    get_initial_values,
    get_prior_scales,
)
from bnnrg.xla import materialize_array

LOC_SUFFIX = "_loc"


class Guide:
    """The parameter ``<site>_loc`` is the centre of each latent site, in unconstrained space."""

    def __init__(self, model: Model, init_loc_fn: Callable = init_to_median) -> None:
        self.model, self.init_loc_fn = model, init_loc_fn
        self.sites: Sites | None = None
        self.basis: Basis | None = None
        """If set, the parameters describe coordinates in this basis, and not the latents themselves."""
        self.eigenbases: Mapping[str, Eigenbasis] = {}
        """A Gaussian's parameters for these sites describe coordinates in these eigenbases."""
        self.gradient_correction: Array | None = None
        """If set with a basis, this is added to the gradient of the loss with respect to the latents."""

    def locs(self, params: Mapping[str, Array]) -> Values:
        """Get the centre of each site.

        Parameters
        ----------
        params
            The result of ``svi.get_params``.

        Returns
        -------
        dict
            The centres in unconstrained space, by site name.
        """
        return {
            name.removesuffix(LOC_SUFFIX): value
            for name, value in params.items()
            if name.endswith(LOC_SUFFIX)
        }

    def scales(self, params: Mapping[str, Array]) -> Values:
        """Get the standard deviation of each site.

        Parameters
        ----------
        params
            The result of ``svi.get_params``.

        Returns
        -------
        dict
            The standard deviations in unconstrained space, by site name.
        """
        return {name: jnp.zeros_like(loc) for name, loc in self.locs(params).items()}

    def correlate_columns(self, matrix: Array, params: Mapping[str, Array]) -> Array:
        """Multiply a matrix by the factor that correlates the guide's independent deviations.

        Parameters
        ----------
        matrix
            It has a column for each latent.
        params
            The result of ``svi.get_params``.

        Returns
        -------
        Array
            The product, which for a mean-field guide is ``matrix`` itself.
        """
        return matrix

    def _declare_locs(self, args: Any, kwargs: Any) -> tuple[Sites, Values]:
        if self.sites is None:
            self.sites = Sites.from_model(self.model, *args, **kwargs)
        get_start = cache(
            lambda: get_initial_values(self.model, self.init_loc_fn, numpyro.prng_key(), *args, **kwargs)
        )
        locs = {
            name: numpyro.param(name + LOC_SUFFIX, lambda _, name=name: get_start()[name])
            for name in self.sites.shapes
        }
        return self.sites, locs

    def _sample_deltas(self, unconstrained_values: Values, args: Any, kwargs: Any, jacobian: bool) -> None:
        """Sample each of the model's sites from a point mass at its constrained value."""
        assert self.sites is not None
        if self.basis is not None:
            position = self.basis.map_coordinates(self.sites.flatten_values(unconstrained_values))
            unconstrained_values = self.sites.unflatten_position(position)
            if self.gradient_correction is not None:
                offset = position - jax.lax.stop_gradient(position)
                numpyro.factor("_control_variate", self.gradient_correction @ offset)
        values, log_det = constrain_values(self.model, unconstrained_values, *args, **kwargs)
        # NumPyro's exact KL takes a prior's scale from the guide's site.
        scales = get_prior_scales(self.model, values, *args, **kwargs) if self.sites.has_scaled_prior else {}
        for name in self.sites.shapes:
            with handlers.scale(scale=scales[name]) if name in scales else nullcontext():
                numpyro.sample(name, dist.Delta(values[name], event_dim=self.sites.event_dims[name]))
        if jacobian:
            numpyro.factor("_log_det", -log_det)


class PointGuide(Guide):
    """Its optimum is the mode: of the latents' own density, or with ``jacobian`` the unconstrained one."""

    def __init__(self, model: Model, jacobian: bool) -> None:
        super().__init__(model)
        self.jacobian = jacobian

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._sample_deltas(self._declare_locs(args, kwargs)[1], args, kwargs, self.jacobian)


class GaussianGuide(Guide):
    """A subclass initialises the parameter ``<site><suffix>``, and converts it to a scale."""

    suffix: str
    _sign = 1

    def _convert_to_scale(self, parameter: Array) -> Array:
        raise NotImplementedError

    def _init_parameter(self, key: Array, name: str, shape: tuple[int, ...]) -> Array:
        raise NotImplementedError

    def scales(self, params: Mapping[str, Array]) -> Values:
        return {name: self._convert_to_scale(params[name + self.suffix]) for name in self.locs(params)}

    def _correlate_values(self, values: Values, locs: Values) -> Values:
        """Return independent draws after any transformation of determinant 1 about their centres."""
        return values

    def _build_mirror(self) -> Self:
        """Return a guide whose draw for any key is this one's, reflected about the centre."""
        mirror = copy.copy(self)
        mirror._sign = -self._sign
        return mirror

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        sites, locs = self._declare_locs(args, kwargs)
        key = numpyro.prng_key()
        # One call for all the sites compiles several times faster than one for each.
        noise = sites.unflatten_position(
            self._sign * materialize_array(lambda: jax.random.normal(key, (sites.size,)))
        )
        normals = {}
        for name, shape in sites.shapes.items():
            parameter = numpyro.param(
                name + self.suffix,
                lambda key, name=name, shape=shape: self._init_parameter(key, name, shape),
            )
            arguments = locs[name], self._convert_to_scale(parameter), noise[name]
            normals[name] = (
                _RotatedNormal(*arguments, self.eigenbases[name])
                if name in self.eigenbases
                else _NormalFromNoise(*arguments)
            )
        if sites.is_constrained or sites.has_scaled_prior or self.basis is not None:
            unconstrained_values = {
                name: numpyro.sample(
                    f"_{name}_unconstrained", normal.to_event(), infer={"is_auxiliary": True}
                )
                for name, normal in normals.items()
            }
            self._sample_deltas(
                self._correlate_values(unconstrained_values, locs), args, kwargs, jacobian=True
            )
            if self.basis is not None:
                numpyro.factor("_basis_log_det", -self.basis.log_determinant)
        else:
            # Sampled directly, the KL to a Gaussian prior is exact.
            for name, normal in normals.items():
                numpyro.sample(name, normal.to_event(sites.event_dims[name]))


class _NormalFromNoise(dist.Normal):
    pytree_data_fields = ("noise",)

    def __init__(self, loc: Array, scale: Array, noise: Array) -> None:
        super().__init__(loc, scale, validate_args=False)
        self.noise = noise

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return super().sample(key, sample_shape) if sample_shape else self.loc + self.scale * self.noise


class _RotatedNormal(_NormalFromNoise):
    """Independent in ``eigenbasis``. It describes one draw, and only the sum of its terms has a meaning."""

    pytree_data_fields = ("eigenbasis",)

    def __init__(self, loc: Array, scale: Array, noise: Array, eigenbasis: Eigenbasis) -> None:
        super().__init__(loc, scale, noise)
        self.eigenbasis = eigenbasis

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.eigenbasis.rotate_array(super().sample(key))

    def log_prob(self, value: Any) -> Array:
        return dist.Normal().log_prob(self.noise) - jnp.log(self.scale)


@kl_divergence.register(_RotatedNormal, dist.Normal)
def _compute_rotated_kl(rotated: _RotatedNormal, prior: dist.Normal) -> Array:
    """Return the exact KL to an isotropic prior. For any other, NumPyro then uses the draw."""
    if jnp.size(prior.scale) > 1:
        raise NotImplementedError
    shape, inverse = jnp.shape(rotated.loc), jax.tree.map(jnp.transpose, rotated.eigenbasis)
    is_centred = isinstance(prior.loc, int | float | np.ndarray) and not np.any(prior.loc)
    prior_loc = 0.0 if is_centred else inverse.rotate_array(jnp.broadcast_to(prior.loc, shape))
    return kl_divergence(
        dist.Normal(rotated.loc, rotated.scale, validate_args=False), dist.Normal(prior_loc, prior.scale)
    )


class PairedELBO(TraceMeanField_ELBO):
    """The ELBO from ``num_particles`` pairs of draws, each pair reflected about the guide's centre.

    Within a pair, the gradient at the centre cancels out of the estimate of the curvature. Far from
    the optimum, or with small batches, that gradient is nearly all of the estimate's noise.
    """

    def loss(self, rng_key: Array, param_map: Any, model: Any, guide: Any, *args: Any, **kwargs: Any) -> Any:
        compute_loss: Any = super().loss
        return (
            sum(
                compute_loss(rng_key, param_map, model, g, *args, **kwargs)
                for g in (guide, guide._build_mirror())
            )
            / 2
        )


def build_elbo(samples: int) -> TraceMeanField_ELBO:
    """Return the negative ELBO from ``samples`` draws, in mirrored pairs if that number is even."""
    return TraceMeanField_ELBO(samples) if samples % 2 else PairedELBO(samples // 2)
