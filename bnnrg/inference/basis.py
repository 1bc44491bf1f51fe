"""The affine coordinates of a small model's fit, in which its posterior is nearly a standard normal."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

MAX_BASIS_SIZE = 1000
"""The largest number of latents that gets a dense basis."""
EIGENVALUE_LIMITS = -1.0, 3.0


class Basis(NamedTuple):
    """Maps coordinates ``z`` to the flat unconstrained latents ``centre + matrix @ z``."""

    centre: Any
    matrix: Any
    """None is the identity."""
    log_determinant: Any

    def map_coordinates(self, coordinates: Array) -> Array:
        """Return the latents at ``coordinates``."""
        return self.centre + (coordinates if self.matrix is None else self.matrix @ coordinates)

    def absorb_gaussian(self, mean: Array, scale: Array) -> Basis:
        """Return the basis in which the Gaussian of this ``mean`` and ``scale`` is a standard normal."""
        return Basis(
            self.map_coordinates(mean), self.matrix * scale, self.log_determinant + jnp.log(scale).sum()
        )

    def update_correlations(
        self, compute_potential: Callable[[Array], Array], key: Array, rate: Array
    ) -> Basis:
        """Return the basis after iVON's update of the standard normal's off-diagonal precision, at ``rate``.

        By Stein's identity, the expected Hessian is ``E[gradient * noise]``. Subtracting the standard
        normal's own gradient leaves an estimate that has no variance once the posterior equals it.
        """
        size = len(self.centre)
        noise = jax.random.normal(key, (max(256, 2 * size), size))
        noise = jnp.concatenate([noise, -noise])
        gradients = jax.lax.map(
            jax.grad(lambda z: compute_potential(self.map_coordinates(z))), noise, batch_size=16
        )
        residual = jnp.nan_to_num((gradients - noise).T @ noise / len(noise), posinf=0, neginf=0)
        eigenvalues, axes = jnp.linalg.eigh((residual + residual.T) / 2 * (1 - jnp.eye(size)))
        change = rate * jnp.clip(eigenvalues, *EIGENVALUE_LIMITS)
        scale = jax.lax.rsqrt(1 + change + change**2 / 2)
        return Basis(
            self.centre, self.matrix @ (axes * scale) @ axes.T, self.log_determinant + jnp.log(scale).sum()
        )
