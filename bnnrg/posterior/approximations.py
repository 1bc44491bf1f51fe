"""The forms that a posterior takes. Each describes a flat vector of unconstrained latents.

Draw ``i`` depends only on the seed and on ``i``, never on the number of draws.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bnnrg.xla import jit_optimized


@dataclass(frozen=True)
class Gaussian:
    """``mean + scale * noise``, with an optional correlated block."""

    mean: np.ndarray
    scale: np.ndarray
    block: np.ndarray | None = None
    """The indices of the correlated latents."""
    factor: np.ndarray | None = None
    """``factor @ factor.T`` is their covariance."""

    @property
    def size(self) -> int:
        return len(self.mean)

    @property
    def centre(self) -> np.ndarray:
        return self.mean

    def sample_mirrored_draws(self, indices: np.ndarray, seed: int) -> Array:
        """Return draws (draw, latent). Each odd one is its predecessor, reflected about the mean."""
        draws = np.asarray(self.sample_draws(indices // 2, seed))
        return jnp.asarray(np.where(indices[:, None] % 2, 2 * self.mean - draws, draws))

    def sample_draws(self, indices: np.ndarray, seed: int) -> Array:
        """Return the draws (draw, latent) of these ``indices``."""
        return _sample_gaussian(
            self.mean, self.scale, self.block, self.factor, indices, jax.random.PRNGKey(seed)
        )

    def transform_noise(self, noise: np.ndarray) -> np.ndarray:
        """Return the draws that standard normal ``noise`` (draw, latent) stands for."""
        offsets = self.scale * noise
        if self.block is not None and self.factor is not None:
            offsets[:, self.block] = noise[:, self.block] @ self.factor.T
        return self.mean + offsets

    def embed_latents(self, indices: np.ndarray, position: np.ndarray) -> Self:
        """Return the distribution of ``position`` when its ``indices`` follow this one."""
        mean, scale = (
            _insert_values(position, indices, self.mean),
            _insert_values(0 * position, indices, self.scale),
        )
        return replace(
            self, mean=mean, scale=scale, block=None if self.block is None else indices[self.block]
        )


class Eigenbasis(NamedTuple):
    """The orthogonal factors of a site as a matrix (other axes, last axis). None is the identity."""

    left: Any
    right: Any

    def rotate_array(self, array: Any) -> Any:
        """Return ``left @ array @ right.T``, in the shape of ``array``."""
        matrix = array.reshape(-1, array.shape[-1])
        matrix = matrix if self.right is None else matrix @ self.right.T
        return (matrix if self.left is None else self.left @ matrix).reshape(array.shape)

    def rotate_variances(self, variances: Any) -> Any:
        """Return the variances after :meth:`rotate_array`, of independent values that have these."""
        return jax.tree.map(lambda factor: factor**2, self).rotate_array(variances)


@dataclass(frozen=True, kw_only=True)
class KroneckerGaussian(Gaussian):
    """Independent in each site's :class:`Eigenbasis`. ``scale`` holds the marginal standard deviations."""

    eigenscale: np.ndarray
    """The standard deviations in the eigenbases."""
    layouts: np.ndarray
    """(site, 5): the offset, the numbers of rows and columns, and the sides of the two factors or 0."""
    eigenvectors: np.ndarray
    """All the factors, flattened in that order."""

    def __post_init__(self) -> None:
        offsets, rows, columns, left, right = self.layouts.T
        is_inside = (offsets >= 0) & (rows > 0) & (columns > 0) & (offsets + rows * columns <= self.size)
        has_sides = ((left == 0) | (left == rows)) & ((right == 0) | (right == columns))
        shapes = self.eigenvectors.shape, self.eigenscale.shape
        if not (is_inside & has_sides).all() or shapes != ((np.sum(left**2 + right**2),), self.mean.shape):
            raise ValueError("the layouts of the eigenbases do not match the latents")

    @classmethod
    def from_eigenbases(
        cls, mean: np.ndarray, eigenscale: np.ndarray, sites: list[tuple[int, tuple[int, ...], Eigenbasis]]
    ) -> KroneckerGaussian:
        """Return the distribution of ``sites``, each of which is an offset, a shape and an eigenbasis."""
        variances, layouts = eigenscale**2, []
        for offset, shape, eigenbasis in sites:
            site_variances = variances[offset : offset + np.prod(shape)].reshape(-1, shape[-1])
            site_variances[:] = eigenbasis.rotate_variances(site_variances)
            sides = [0 if factor is None else len(factor) for factor in eigenbasis]
            layouts.append([offset, *site_variances.shape, *sides])
        factors = [np.ravel(factor) for _, _, eigenbasis in sites for factor in jax.tree.leaves(eigenbasis)]
        return cls(
            mean,
            np.sqrt(variances),
            eigenscale=eigenscale,
            layouts=np.array(layouts, int).reshape(-1, 5),
            eigenvectors=np.concatenate([mean[:0], *factors]),
        )

    def sample_draws(self, indices: np.ndarray, seed: int) -> Array:
        key = jax.random.PRNGKey(seed)
        return self._rotate_offsets(
            _sample_gaussian(0 * self.mean, self.eigenscale, None, None, indices, key)
        )

    def transform_noise(self, noise: np.ndarray) -> np.ndarray:
        return np.asarray(self._rotate_offsets(self.eigenscale * noise))

    def embed_latents(self, indices: np.ndarray, position: np.ndarray) -> Self:
        return replace(
            self,
            mean=_insert_values(position, indices, self.mean),
            scale=_insert_values(0 * position, indices, self.scale),
            eigenscale=_insert_values(0 * position, indices, self.eigenscale),
            layouts=np.c_[indices[self.layouts[:, 0]], self.layouts[:, 1:]],
        )

    def _rotate_offsets(self, offsets: Any) -> Array:
        layouts = tuple(map(tuple, self.layouts.tolist()))
        return _rotate_offsets(layouts, self.mean, self.eigenvectors, offsets)


def rotate_offsets(layouts: Any, mean: Array, vectors: Array, offsets: Array) -> Array:
    """Return the draws of a :class:`KroneckerGaussian` that have ``offsets`` in its eigenbases."""
    sides = [side for layout in layouts for side in layout[3:]]
    parts = jnp.split(vectors, np.cumsum(np.square(sides, dtype=int)))
    factors = [part.reshape(side, side) if side else None for part, side in zip(parts, sides, strict=False)]

    def rotate_draw(draw: Array) -> Array:
        for (offset, rows, columns, _, _), left, right in zip(
            layouts, factors[::2], factors[1::2], strict=True
        ):
            site = slice(offset, offset + rows * columns)
            rotated = Eigenbasis(left, right).rotate_array(draw[site].reshape(rows, columns))
            draw = draw.at[site].set(rotated.ravel())
        return mean + draw

    return jax.lax.map(rotate_draw, offsets)


_rotate_offsets = jit_optimized(rotate_offsets, static_argnums=0)


def _insert_values(position: np.ndarray, indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return a copy of ``position`` for each of ``values`` (..., latent), with those at ``indices``."""
    result = np.tile(position, (*values.shape[:-1], 1))
    result[..., indices] = values
    return result


@jit_optimized
def _sample_gaussian(
    mean: Array, scale: Array, block: Array | None, factor: Array | None, indices: Array, key: Array
) -> Array:
    def sample_draw(index: Array) -> Array:
        noise = jax.random.normal(jax.random.fold_in(key, index), mean.shape, mean.dtype)
        offset = scale * noise
        if block is not None and factor is not None:
            offset = offset.at[block].set(factor @ noise[block])
        return mean + offset

    return jax.lax.map(sample_draw, indices)


@dataclass(frozen=True)
class Samples:
    """A sampler's draws, an ensemble's members, or a single point."""

    values: np.ndarray
    """(draw, chain, latent). It may be mapped from a file, so read only the rows needed."""
    block: np.ndarray | None = None
    """If given, ``values`` holds only these latents."""
    fixed_position: np.ndarray | None = None
    """The values of the other latents, in a vector of all of them."""

    @property
    def size(self) -> int:
        return (self.values if self.fixed_position is None else self.fixed_position).shape[-1]

    @property
    def centre(self) -> np.ndarray:
        """One representative position: the last draw of the first chain."""
        return self._expand_values(self.values[-1, 0])

    @property
    def count(self) -> int:
        return self.values.shape[0] * self.values.shape[1]

    def sample_draws(self, indices: np.ndarray, seed: int) -> Array:
        """Return the draws (draw, latent). Chains alternate, and no sample repeats until all are used."""
        length, chains, _ = self.values.shape
        order = np.random.RandomState(seed).permutation(length)
        return jnp.asarray(self.take_draws(order[indices // chains % length] * chains + indices % chains))

    def take_draws(self, indices: np.ndarray) -> np.ndarray:
        """Return the samples (draw, latent) of these ``indices``, in stored order: chains alternate."""
        return self._expand_values(self.values[divmod(indices % self.count, self.values.shape[1])])

    def compute_mean(self) -> np.ndarray:
        """Return the mean of all the samples."""
        return self._expand_values(self.values.mean((0, 1), float).astype(self.values.dtype))

    def embed_latents(self, indices: np.ndarray, position: np.ndarray) -> Samples:
        """Return the distribution of ``position`` when its ``indices`` follow this one."""
        return Samples(self.values, indices, position)

    def _expand_values(self, values: np.ndarray) -> np.ndarray:
        if self.block is None or self.fixed_position is None:
            return np.array(values)
        return _insert_values(self.fixed_position, self.block, values)


type Approximation = Gaussian | Samples
