"""Random rotation, in pure JAX so that it runs inside a compiled training step."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bnnrg.datasets import Dataset
from bnnrg.errors import InputError
from bnnrg.networks.interpolation import interpolate_pixels
from bnnrg.xla import jit_reproducible, materialize_array

ROTATION_CHUNK_SIZE = 256


def rotate_images(images: Array, angles: Array) -> Array:
    """Return uint8 ``images`` (image, y, x), or with channels last, rotated by ``angles`` in radians."""
    if images.ndim == 4:
        return jnp.stack([rotate_images(channel, angles) for channel in jnp.moveaxis(images, -1, 0)], -1)
    image_count, height, width = images.shape
    rotation = materialize_array(lambda: jnp.stack([jnp.cos(angles), jnp.sin(angles)]).astype(jnp.float32))
    cos, sin = rotation[..., None, None]

    def compute_positions() -> tuple[Array, Array]:
        y = jnp.arange(height, dtype=jnp.float32)[:, None] - (height - 1) / 2
        x = jnp.arange(width, dtype=jnp.float32) - (width - 1) / 2
        return cos * y + sin * x + (height - 1) / 2, cos * x - sin * y + (width - 1) / 2

    indices = jnp.arange(image_count, dtype=jnp.int32)[:, None, None]
    return interpolate_pixels(images, indices, compute_positions)


def rotate_randomly(key: Array, images: Array, offset: Array | float = 0.0) -> Array:
    """Return each image rotated by its own uniformly drawn angle plus ``offset`` radians."""
    return rotate_images(images, jax.random.uniform(key, (len(images),), maxval=2 * jnp.pi) + offset)


def augment_dataset(dataset: Dataset, key: Array, copy_count: int, augment: Callable | None) -> Dataset:
    """Return ``copy_count`` copies of each image: from ``augment``, or else at evenly spaced angles."""

    @jit_reproducible
    def augment_chunk(key: Array, images: Array, index: Array, angle: Array) -> Array:
        if augment is None:
            return jnp.rint(rotate_randomly(key, images, angle)).astype(jnp.uint8)
        return jnp.rint(apply_augmentation(augment, jax.random.fold_in(key, index), images)).astype(jnp.uint8)

    copies, images = dataset[np.tile(np.arange(len(dataset)), copy_count)], dataset.get_channels()
    chunks = [
        augment_chunk(jax.random.fold_in(key, i), images[i : i + ROTATION_CHUNK_SIZE], index, angle)
        for index, angle in enumerate(np.linspace(0, 2 * np.pi, copy_count, endpoint=False, dtype=np.float32))
        for i in range(0, len(dataset), ROTATION_CHUNK_SIZE)
    ]
    copies.set_channels(np.concatenate(chunks))
    return copies


def apply_augmentation(augment: Callable, key: Array, images: Array) -> Array:
    """Return a user's ``augment(key, images)`` of floating-point images, clipped to the range 0-255."""
    if jnp.shape(augmented := augment(key, jnp.asarray(images, float))) != images.shape:
        raise InputError(f"augment must return images of shape {images.shape}, not {jnp.shape(augmented)}")
    return jnp.clip(augmented, 0, 255)
