"""Convolution by the convolution theorem, for layers where most positions depend on emission.

The Fourier transforms are small dense matrix products, with real and imaginary parts as an axis of
length 2. With images laid out as (y, x, channel, image), no step needs a transpose. The result is
exact up to rounding, for about a third of the multiplications of the direct sum.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bnnrg.networks.pooling import CORNERS, compute_pooled_size, pool_corners
from bnnrg.xla import materialize_array, multiply_by_constant, take_rows

TAPS = 5
MAX_STRIP_WIDTH = 9
"""In pooled positions. A long transform costs more for each position, so wide images are split."""


class _Transforms(NamedTuple):
    forward_y: np.ndarray
    forward_x: np.ndarray
    inverse_x: np.ndarray
    inverse_y: np.ndarray
    kernel: np.ndarray
    """(frequency, part out, part in, tap)"""


def apply_spectral_layer(x: Array, kernel: Array, bias: Array) -> Array:
    """Return the 5x5 convolution with padding 1, ReLU and 2x2 max-pool of ``x`` (y, x, channel, image)."""
    height, width, channels, image_count = x.shape
    pooled_height, pooled_width = compute_pooled_size(height), compute_pooled_size(width)
    strips = -(-pooled_width // MAX_STRIP_WIDTH)
    pooled = -(-pooled_width // strips)
    period = 2 * pooled + TAPS - 1
    transforms = _build_transforms(height, period)
    lines = len(transforms.forward_y) // 2

    x = _split_into_strips(x, strips, 2 * pooled, period)
    x = multiply_by_constant(transforms.forward_y, x.reshape(height, -1))
    x = multiply_by_constant(transforms.forward_x, x.reshape(lines, 2 * period, -1))
    x = _mix_channels((height, period), kernel, x.reshape(lines * period, 2 * channels, -1))
    x = multiply_by_constant(transforms.inverse_x, x.reshape(lines, 2 * period, -1))
    x = multiply_by_constant(transforms.inverse_y, x.reshape(2 * lines, -1))
    x = _pool_strips(x.reshape(2, pooled_height, 2, pooled, len(bias), -1), bias).reshape(
        pooled_height, -1, strips, image_count
    )
    return materialize_array(lambda: x.swapaxes(1, 2)).reshape(pooled_height, -1, len(bias), image_count)[
        :, :pooled_width
    ]


def _split_into_strips(x: Array, count: int, stride: int, width: int) -> Array:
    """Return overlapping strips of the padded ``x``, as (y, x and channel, strip, image)."""
    height, full_width, channels, image_count = x.shape
    after = (count - 1) * stride + width - full_width - 1
    lines = materialize_array(
        lambda: lax.pad(
            x.reshape(height, -1, image_count),
            jnp.zeros((), x.dtype),
            [(0, 0, 0), (channels, after * channels, 0), (0, 0, 0)],
        )
    )
    rows = np.add.outer(np.arange(width * channels), np.arange(count) * stride * channels)
    rows = np.add.outer(np.arange(height) * lines.shape[1], rows)
    return materialize_array(
        lambda: take_rows(lines.reshape(-1, image_count), jnp.asarray(rows.ravel(), jnp.int32))
    )


@cache
def _build_transforms(height: int, strip_width: int) -> _Transforms:
    def build_axis_transforms(
        size: int, outputs: int, period: int, padding: int, shift: float
    ) -> list[np.ndarray]:
        def compute_waves(positions: np.ndarray) -> np.ndarray:
            return np.exp(-2j * np.pi * np.outer(np.arange(period) + shift, positions) / period)

        even_then_odd = np.arange(outputs).reshape(-1, 2).T.ravel()
        return [
            compute_waves(np.arange(size)),
            compute_waves(even_then_odd).conj().T / period,
            compute_waves(padding - np.arange(TAPS)),
        ]

    # Along y, the period is long enough that whatever wraps around is padding.
    outputs = 2 * compute_pooled_size(height)
    period = max(outputs + TAPS - 2, height + 1)
    # A real signal needs only half the y frequencies. Shifted by a half, all but at most one pair up.
    forward_y, inverse_y, taps_y = build_axis_transforms(height, outputs, period, padding=1, shift=0.5)
    forward_x, inverse_x, taps_x = build_axis_transforms(
        strip_width, strip_width - TAPS + 1, strip_width, padding=0, shift=0
    )
    half = np.arange((period + 1) // 2)
    inverse_y = inverse_y[:, half] * np.where(2 * half + 1 == period, 1, 2)
    taps = np.einsum("at,bs->abts", taps_y[half], taps_x).reshape(-1, TAPS**2)
    return _Transforms(
        forward_y=_convert_to_real(forward_y[half])[..., 0].transpose(0, 2, 1).reshape(-1, height),
        forward_x=_convert_to_real(forward_x).transpose(0, 2, 3, 1).reshape(-1, 2 * strip_width),
        inverse_x=_convert_to_real(inverse_x).transpose(2, 0, 1, 3).reshape(2 * len(inverse_x), -1),
        inverse_y=_convert_to_real(inverse_y)[:, :, 0].reshape(-1, 2 * len(half)),
        kernel=_convert_to_real(taps).transpose(0, 2, 3, 1),
    )


def _convert_to_real(z: np.ndarray) -> np.ndarray:
    """Return each complex number as the 2x2 matrix that multiplies by it."""
    return np.stack([np.stack([z.real, -z.imag], -1), np.stack([z.imag, z.real], -1)], -2)


def _compute_spectrum(transform: np.ndarray, kernel: Array) -> Array:
    """Return, for each frequency, the matrix from (part, channel in) to (part, channel out)."""
    *_, channels_in, channels_out = kernel.shape
    by_part = jnp.einsum(
        "pq,tco->ptoqc", np.eye(2, dtype=kernel.dtype), kernel.reshape(-1, channels_in, channels_out)
    )
    spectrum = multiply_by_constant(transform.reshape(-1, 2 * TAPS**2), by_part.reshape(2 * TAPS**2, -1))
    return spectrum.reshape(-1, 2 * channels_out, 2 * channels_in)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mix_channels(size: tuple[int, int], kernel: Array, x: Array) -> Array:
    return _compute_spectrum(_build_transforms(*size).kernel, kernel) @ x


def _mix_channels_forward(size: tuple[int, int], kernel: Array, x: Array) -> tuple[Array, Any]:
    return _mix_channels(size, kernel, x), (kernel, x)


def _mix_channels_backward(size: tuple[int, int], residuals: Any, grad: Array) -> tuple[Array, Array]:
    kernel, x = residuals
    transform = _build_transforms(*size).kernel
    (d_kernel,) = jax.vjp(partial(_compute_spectrum, transform), kernel)[1](grad @ x.mT)
    # Transforming the transposed kernel is cheaper than transposing the spectrum.
    return d_kernel, _compute_spectrum(transform.swapaxes(1, 2), kernel.mT) @ grad


_mix_channels.defvjp(_mix_channels_forward, _mix_channels_backward)


def _pool_forward(x: Array, bias: Array) -> tuple[Array, Array]:
    return pool_corners([x[0, :, 0], x[0, :, 1], x[1, :, 0], x[1, :, 1]], bias[:, None])


def _pool_backward(argmax: Array, grad: Array) -> tuple[Array, Array]:
    lines = 1, len(grad), 1, -1
    corners = CORNERS.reshape(2, 1, 2, 1)
    d_x = materialize_array(lambda: jnp.where(argmax.reshape(lines) == corners, grad.reshape(lines), 0))
    return d_x.reshape(2, len(grad), 2, *grad.shape[1:]), jnp.where(argmax < 4, grad, 0).sum((0, 1)).sum(1)


@jax.custom_vjp
def _pool_strips(x: Array, bias: Array) -> Array:
    return _pool_forward(x, bias)[0]


_pool_strips.defvjp(_pool_forward, _pool_backward)
