"""Each site's eigenbasis of gradient second moments (Minut et al. 2026, arXiv:2606.23357).

A site is seen as a matrix ``G`` of (all other axes, last axis). Its two factors are the eigenvectors of the
running sums of ``G @ G.T`` and ``G.T @ G``. The guide's parameters are coordinates in the eigenbasis, so an
optimiser needs no change, and the gradients and their moments are in those coordinates too.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bnnrg.inference.guides import LOC_SUFFIX
from bnnrg.posterior.approximations import Eigenbasis

MAX_FACTOR_SIZE = 1024
"""A longer side of a site is not rotated, because the time for its eigenvectors grows as its cube."""
MOMENT_DECAY = 0.85
"""The weight that earlier gradients keep at each rotation."""


class MomentState(NamedTuple):
    eigenbases: dict[str, Eigenbasis]
    moments: dict[str, Eigenbasis]
    """The two sums of each site, in the shapes of its factors."""


def track_gradient_moments() -> optax.GradientTransformation:
    """Return a transformation that leaves gradients unchanged, and sums the second moments of the means'."""

    def init_state(params: Any) -> MomentState:
        eigenbases = {}
        for name, value in params.items():
            if name.endswith(LOC_SUFFIX) and value.size > 1:
                sides = math.prod(value.shape[:-1]), value.shape[-1]
                factors = (jnp.eye(side) if 1 < side <= MAX_FACTOR_SIZE else None for side in sides)
                eigenbases[name.removesuffix(LOC_SUFFIX)] = Eigenbasis(*factors)
        return MomentState(eigenbases, optax.tree.zeros_like(eigenbases))

    def add_gradients(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        moments = {}
        for site, (left, right) in state.moments.items():
            gradient = grads[site + LOC_SUFFIX]
            gradient = gradient.reshape(-1, gradient.shape[-1])
            moments[site] = Eigenbasis(
                None if left is None else left + gradient @ gradient.T,
                None if right is None else right + gradient.T @ gradient,
            )
        return grads, state._replace(moments=moments)

    return optax.GradientTransformation(init_state, add_gradients)


def rotate_eigenbases(state: MomentState) -> tuple[MomentState, dict[str, Eigenbasis]]:
    """Return the state in the eigenbases of its moments, and the rotations from old coordinates to new."""

    def compute_axes(moment: Array) -> Array:
        return jnp.linalg.eigh(moment / (jnp.trace(moment) + jnp.finfo(moment.dtype).tiny))[1]

    axes = jax.tree.map(compute_axes, state.moments)
    moments = jax.tree.map(
        lambda moment, axes: jnp.diag(MOMENT_DECAY * jnp.sum(axes * (moment @ axes), 0)), state.moments, axes
    )
    eigenbases = jax.tree.map(jnp.matmul, state.eigenbases, axes)
    return MomentState(eigenbases, moments), jax.tree.map(jnp.transpose, axes)


def find_eigenbases(optimiser_state: Any) -> dict[str, Eigenbasis]:
    """Return the eigenbases in ``optimiser_state``; none if it tracks no moments."""
    nodes = jax.tree.leaves(optimiser_state, is_leaf=lambda node: isinstance(node, MomentState))
    return next((node.eigenbases for node in nodes if isinstance(node, MomentState)), {})
