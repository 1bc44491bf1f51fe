"""The recommended network: convolutions on a polar grid, pooled over the angle."""

from itertools import product
from types import ModuleType
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from bnnrg.errors import InputError
from bnnrg.networks.polar_view import PolarView, build_polar_view, orient_polar_view
from bnnrg.settings import check_count, convert_widths
from bnnrg.xla import is_cpu_backend, materialize_array, materialize_transpose, take_rows

LAYERS = (4, 2), (3, 2), (3, 1)
"""Taps and stride."""


class PolarNet(nn.Module):
    """A small network for galaxies that are centred in their stamps, of any size.

    An FR class is a matter of how brightness is spread with distance from the host, so the network
    keeps the radius and pools over the angle. Rotating the sky by a multiple of 45 degrees changes
    nothing, and predictions average over the angles between and over the mirror image. It has 47,378
    weights for two classes.

    Parameters
    ----------
    num_classes
        The number of logits.
    dropout
        The fraction of units dropped after the hidden dense layer.
    channels
        The widths of the three convolutions.
    hidden_units
        The width of the hidden dense layer.
    """

    num_classes: int = 2
    dropout: float = 0.0
    channels: tuple[int, ...] = (16, 32, 32)
    hidden_units: int = 64

    def __post_init__(self) -> None:
        if not 0 <= self.dropout < 1:
            raise InputError(f"dropout must be at least 0 and below 1, not {self.dropout}")
        self.channels = convert_widths("channels", self.channels, len(LAYERS))
        check_count("hidden_units", self.hidden_units)
        super().__post_init__()

    build_view = staticmethod(build_polar_view)
    orient_view = staticmethod(orient_polar_view)

    @nn.compact
    def __call__(self, view: PolarView) -> Array:
        x = view.cells
        for i, layer in enumerate(LAYERS):
            x = nn.silu(_RingConvolution(self.channels[i], *layer, name=f"conv{i + 1}")(x))
        x = materialize_transpose(jnp.concatenate([x.max(2), x.mean(2)]).reshape(-1, x.shape[-1]))
        x = nn.silu(nn.Dense(self.hidden_units, kernel_init=nn.initializers.he_uniform(), name="dense")(x))
        x = nn.Dropout(self.dropout, deterministic=False)(x)
        return nn.Dense(self.num_classes, kernel_init=nn.initializers.he_uniform(), name="output")(x)


class _RingConvolution(nn.Module):
    """A convolution of (channel, radius, angle, image) that wraps around in angle.

    It is one matrix product, because ``lax.conv`` is slow inside compiled loops on a CPU.
    """

    channels: int
    taps: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        taps, stride, (channel_count, ring_count, angle_count, image_count) = self.taps, self.stride, x.shape
        kernel = self.param(
            "kernel", nn.initializers.he_uniform(), (taps, taps, channel_count, self.channels)
        )
        bias = self.param("bias", nn.initializers.zeros, (self.channels,))
        if is_cpu_backend():
            rows = jnp.concatenate([x.reshape(-1, image_count), jnp.zeros((1, image_count), x.dtype)])
            # Row numbers count from 1 here, so that the padding's 0 becomes -1: the last row, of zeros.
            numbers = np.arange(1, len(rows), dtype=np.int32).reshape(x.shape[:3])
            indices = (_extract_patches(np, numbers, taps, stride).ravel() - 1) % len(rows)
            patches = materialize_array(lambda: take_rows(rows, jnp.asarray(indices)))
        else:
            # The gradient of a gather is a scatter, which a GPU can't make both fast and deterministic.
            patches = _extract_patches(jnp, x, taps, stride)
        patches = patches.reshape(taps * taps * channel_count, -1)
        y = materialize_transpose(kernel.reshape(-1, self.channels)) @ patches + bias[:, None]
        return y.reshape(self.channels, ring_count // stride, angle_count // stride, image_count)


def _extract_patches(xp: ModuleType, x: Any, taps: int, stride: int) -> Any:
    """Return (tap, channel, ring, angle, ...) of ``x``, with zeros beyond the rings. ``xp`` is np or jnp."""
    _, ring_count, angle_count, *others = x.shape
    x = xp.concatenate([x[:, :, -1:], x, x[:, :, : taps - 2]], 2)
    x = xp.pad(x, [(0, 0), (1, taps - 2), (0, 0), *[(0, 0)] * len(others)])
    offsets = product(range(taps), repeat=2)
    return xp.stack([x[:, i : i + ring_count : stride, j : j + angle_count : stride] for i, j in offsets])
