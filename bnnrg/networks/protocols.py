"""The two ways in which a network can take part in making its input.

A network that implements neither gets standardised images (image, y, x, 1), rotated at random in training.
"""

from typing import Any, Protocol, runtime_checkable

from jax import Array


@runtime_checkable
class PreparingNetwork(Protocol):
    """A network that does part of its work once for images that are used with many sets of weights."""

    def prepare_input(self, images: Array) -> Any:
        """Return what the network accepts in place of the standardised ``images`` (image, y, x, 1)."""


@runtime_checkable
class ViewNetwork(Protocol):
    """A network that makes and augments its own input, the view."""

    def build_view(self, stamps: Array, key: Array | None = None, phase: Array | int = 0) -> Any:
        """Return the view of uint8 ``stamps`` (image, y, x), randomly distorted if there is a ``key``.

        Each 16 draws of a prediction get the next ``phase``.
        """

    def orient_view(self, view: Any, index: Array) -> Any:
        """Return ``view`` in the orientation of the pair of draws ``index`` of a prediction."""
