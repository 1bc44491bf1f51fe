"""The fast path against ``lax.conv``, and rotation against SciPy."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import rotate as scipy_rotate

import bnnrg
from bnnrg.classifier.augmentation import rotate_images, rotate_randomly

KINDS = "blank", "dense", "border", "specks", "galaxy"
SKY = -0.0886


def make_image(kind, shape, rng):
    pixels = rng.uniform(0.1, 5, shape)
    mask = np.full(shape, kind == "dense")
    if kind == "border":
        mask[[0, -1]] = mask[:, [0, -1]] = True
        mask &= rng.random(shape) < 0.1
    elif kind == "specks":
        mask = rng.random(shape) < 0.003
    elif kind == "galaxy":
        y, x = (rng.integers(size) for size in shape)
        mask[max(y - 9, 0) : y + 9, max(x - 5, 0) : x + 5] = True
    return np.where(mask, pixels, SKY)


@cache
def compile_gradient(convolution):
    network = bnnrg.LeNet(convolution=convolution)

    def compute_loss(params, images):
        logits = network.apply(params, images)
        return jnp.sum(jnp.sin(logits + jnp.arange(logits.size).reshape(logits.shape))), logits

    return jax.jit(jax.grad(compute_loss, has_aux=True))


def sample_weights(images, rng):
    shapes = jax.eval_shape(bnnrg.LeNet(convolution="dense").init, jax.random.key(0), images)
    return jax.tree.map(
        lambda w: rng.normal(0, np.prod(w.shape[:-1]) ** -0.5 if w.ndim > 1 else 0.2, w.shape), shapes
    )


def assert_paths_agree(kinds, shape, seed, dtype, tolerance, path="sparse"):
    rng = np.random.default_rng(seed)
    images = np.stack([make_image(kind, shape, rng) for kind in kinds])[..., None].astype(dtype)
    params = jax.tree.map(lambda w: w.astype(dtype), sample_weights(images, rng))
    actual_leaves, expected_leaves = (
        jax.tree.leaves(compile_gradient(name)(params, images)) for name in (path, "dense")
    )
    for value, expected in zip(actual_leaves, expected_leaves, strict=True):
        assert value.dtype == dtype
        np.testing.assert_allclose(value, expected, atol=tolerance * np.abs(expected).max(), rtol=0)


@pytest.mark.parametrize(("count", "shape"), [(1, (150, 150)), (7, (46, 93)), (53, (47, 48))])
@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(data=st.data(), seed=st.integers(0, 2**31))
def test_sparse_path_matches_lax_conv_in_float64(count, shape, data, seed):
    kinds = data.draw(st.lists(st.sampled_from(KINDS), min_size=count, max_size=count))
    with jax.enable_x64():
        assert_paths_agree(kinds, shape, seed, np.float64, 1e-10)


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_gpu_path_matches_lax_conv_in_float64(precision):
    with jax.enable_x64(), jax.default_matmul_precision(precision):
        assert_paths_agree(KINDS, (47, 93), 0, np.float64, 1e-10, "blocked")


@pytest.mark.optimised
def test_sparse_path_matches_in_float32_without_recompiling():
    sizes = []
    for seed, kinds in enumerate([KINDS, ["blank"] * 5, ["dense"] * 5, ["border"] * 5]):
        # Rounding can tip a near tie in a pool, which moves a gradient by more than rounding does.
        assert_paths_agree(kinds, (150, 150), seed, np.float32, 5e-3)
        sizes.append(compile_gradient("sparse")._cache_size())
    assert len(set(sizes)) == 1


def test_sparse_path_rejects_image_gradients():
    images = np.ones((1, 48, 48, 1), np.float32)
    params = sample_weights(images, np.random.default_rng(0))
    with pytest.raises(NotImplementedError, match="dense"):
        jax.eval_shape(jax.grad(lambda x: bnnrg.LeNet(convolution="sparse").apply(params, x).sum()), images)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(degrees=st.floats(-360, 360), seed=st.integers(0, 2**31))
def test_rotation_is_bilinear(degrees, seed):
    images = np.random.default_rng(seed).integers(0, 256, (3, 20, 31), np.uint8)
    expected = scipy_rotate(
        images.astype(float), degrees, (1, 2), reshape=False, order=1, mode="grid-constant"
    )
    np.testing.assert_allclose(
        jax.jit(rotate_images)(images, np.full(3, np.radians(degrees))), expected, atol=0.01
    )


def test_random_rotation_angles_are_uniform():
    images = np.zeros((800, 21, 21), np.uint8)
    images[:, 10, 18] = 255
    rotated = np.asarray(jax.jit(rotate_randomly)(jax.random.key(0), images))
    y, x = np.unravel_index(rotated.reshape(800, -1).argmax(1), (21, 21))
    quadrants = np.histogram(np.arctan2(y - 10, x - 10) % (2 * np.pi), 4, (-1e-3, 2 * np.pi - 1e-3))[0]
    np.testing.assert_allclose(quadrants, 200, atol=4 * 150**0.5)
