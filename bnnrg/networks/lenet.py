"""The LeNet of Mohan & Scaife (2024, 2025)."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from bnnrg.errors import InputError
from bnnrg.networks.blocked import LAYOUT, apply_blocked_layer
from bnnrg.networks.pooling import Layer
from bnnrg.networks.row_plan import RowPlan, plan_rows
from bnnrg.networks.sparse import apply_sparse_layers
from bnnrg.networks.spectral import TAPS, apply_spectral_layer
from bnnrg.settings import convert_widths
from bnnrg.xla import is_cpu_backend, materialize_transpose

SCALED_INITIALIZER = nn.initializers.variance_scaling(2.0, "fan_in", "uniform")
MIN_IMAGE_SIZE = 46
"""Four rounds of convolution and pooling leave one position of this many pixels."""


class LeNet(nn.Module):
    """Four rounds of 5x5 convolution, ReLU and max-pool, then three dense layers.

    It has 232,444 weights for 150x150 images and two classes.

    Parameters
    ----------
    num_classes
        The number of logits.
    dropout
        The fraction of units dropped after each hidden dense layer.
    convolution
        ``"dense"`` is ``lax.conv``. ``"sparse"`` gives the same result much faster on a CPU, and
        ``"blocked"`` on a GPU. Neither has forward-mode derivatives, and ``"sparse"`` has none with
        respect to the images. ``"auto"`` is sparse on a CPU and blocked elsewhere.
    start
        ``"scaled"`` initialises each kernel with variance ``2 / fan in``. ``"paper"`` is the authors'
        much smaller initialisation, from which nothing is learned for the first 40 epochs or so.
    channels, hidden_units
        The widths of the four convolutions, and of the two hidden dense layers.
    """

    num_classes: int = 2
    dropout: float = 0.0
    convolution: Literal["auto", "sparse", "blocked", "dense"] = "auto"
    start: Literal["scaled", "paper"] = "scaled"
    channels: tuple[int, ...] = (6, 16, 26, 32)
    hidden_units: tuple[int, ...] = (120, 84)

    def __post_init__(self) -> None:
        if self.convolution not in ("auto", "sparse", "blocked", "dense"):
            raise InputError(f"convolution must be auto, sparse, blocked or dense, not {self.convolution!r}")
        if self.start not in ("scaled", "paper"):
            raise InputError(f"start must be scaled or paper, not {self.start!r}")
        if not 0 <= self.dropout < 1:
            raise InputError(f"dropout must be at least 0 and below 1, not {self.dropout}")
        self.channels = convert_widths("channels", self.channels, 4)
        self.hidden_units = convert_widths("hidden_units", self.hidden_units, 2)
        super().__post_init__()

    @nn.nowrap
    def prepare_input(self, images: Array) -> Array | RowPlan:
        """Do the part of the work that needs no weights.

        Parameters
        ----------
        images
            Standardised images (image, y, x, 1).

        Returns
        -------
        Array or RowPlan
            What the network accepts in place of ``images``.
        """
        if min(images.shape[1:3]) < MIN_IMAGE_SIZE:
            raise InputError(
                f"LeNet needs image_size of at least {MIN_IMAGE_SIZE}, not {min(images.shape[1:3])}"
            )
        sparse = self.convolution == "sparse" or (self.convolution == "auto" and is_cpu_backend())
        return plan_rows(images[..., 0]) if sparse else images

    @nn.compact
    def __call__(self, images: Array | RowPlan) -> Array:
        x = images if isinstance(images, RowPlan) else self.prepare_input(images)
        layers = [
            _ConvolutionWeights((1, *self.channels)[i], self.channels[i], self.start, name=f"conv{i + 1}")()
            for i in range(4)
        ]
        if isinstance(x, RowPlan):
            x = _apply_cpu_layers(x, layers)
        else:
            apply_layer = _apply_dense_layer if self.convolution == "dense" else apply_blocked_layer
            for layer in layers:
                x = apply_layer(x, *layer)
            x = x.reshape(len(x), -1)

        init = nn.initializers.normal(0.01) if self.start == "paper" else SCALED_INITIALIZER
        for i, units in enumerate(self.hidden_units):
            x = nn.relu(nn.Dense(units, kernel_init=init, name=f"dense{i + 1}")(x))
            x = nn.Dropout(self.dropout, deterministic=False)(x)
        return nn.Dense(self.num_classes, kernel_init=init, name="output")(x)


class _ConvolutionWeights(nn.Module):
    """A convolution's kernel and bias."""

    channels_in: int
    channels_out: int
    start: str

    @nn.compact
    def __call__(self) -> tuple[Array, Array]:
        bound = (TAPS**2 * self.channels_in) ** -0.5

        def initialize_uniformly(key: Array, shape: tuple[int, ...]) -> Array:
            return jax.random.uniform(key, shape, jnp.float32, -bound, bound)

        kernel_init, bias_init = (
            (initialize_uniformly, initialize_uniformly)
            if self.start == "paper"
            else (SCALED_INITIALIZER, nn.initializers.zeros)
        )
        kernel = self.param("kernel", kernel_init, (TAPS, TAPS, self.channels_in, self.channels_out))
        return kernel, self.param("bias", bias_init, (self.channels_out,))


@jax.jit
def _apply_cpu_layers(plan: RowPlan, layers: list[Layer]) -> Array:
    # Called outside a Classifier and uncompiled, these many small steps would take 30 times as long.
    x = apply_sparse_layers(plan, *layers[:2])
    for layer in layers[2:]:
        x = apply_spectral_layer(x, *layer)
    return materialize_transpose(x.reshape(-1, x.shape[-1]))


def _apply_dense_layer(x: Array, kernel: Array, bias: Array) -> Array:
    x = lax.conv_general_dilated(x, kernel, (1, 1), [(1, 1)] * 2, dimension_numbers=LAYOUT)
    return nn.relu(nn.max_pool(x, (2, 2), (2, 2)) + bias)
