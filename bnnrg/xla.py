"""Compilation settings, and operations written so that XLA generates fast code for them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import subjaxprs

from bnnrg.parallel import get_cpu_count

MAX_THREADS = 8
GPU_OPTIONS = {
    # Without atomic additions and autotuning, a resumed fit equals an uninterrupted one.
    "xla_gpu_deterministic_ops": True,
    # Otherwise a deterministic scatter may become a loop over its indices.
    "xla_gpu_enable_scatter_determinism_expander": True,
    # Unlike Triton's kernels, cuBLAS is fast without autotuning.
    "xla_gpu_enable_triton_gemm": False,
}


def is_cpu_backend() -> bool:
    """Return whether JAX computes on a CPU, also inside ``jax.default_device``."""
    device = jax.config.jax_default_device or jax.default_backend()
    return (device if isinstance(device, str) else device.platform) == "cpu"


def use_full_precision() -> AbstractContextManager:
    """Return a context in which a GPU multiplies matrices in float32, as a CPU does, and not in TF32."""
    return nullcontext() if is_cpu_backend() else jax.default_matmul_precision("highest")


def jit_reproducible(
    function: Callable,
    *,
    allow_tf32: bool = False,
    compiler_options: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Return ``jax.jit(function, **options)``, deterministic on a GPU. It can't be called inside another jit.

    Matrix products have full float32 precision unless ``allow_tf32``, which leaves JAX's setting in force.
    """

    @wraps(function)
    def call_with_precision(*args: Any) -> Any:
        with nullcontext() if allow_tf32 else use_full_precision():
            return function(*args)

    return jax.jit(call_with_precision, compiler_options=GPU_OPTIONS | (compiler_options or {}), **options)


jit_optimized = partial(jit_reproducible, compiler_options={"xla_cpu_prefer_vector_width": 512})
"""For hot loops: it uses the widest vectors that the CPU has."""


def jit_unoptimized(function: Callable, **options: Any) -> Any:
    """Return :func:`jit_reproducible` of a function that takes a CPU less time to run than to optimise."""
    compiler_options = {"xla_backend_optimization_level": 0} if is_cpu_backend() else {}
    return jit_reproducible(function, compiler_options=compiler_options, **options)


def take_rows(table: Array, rows: Array) -> Array:
    """Return ``table[rows]`` without the bounds checks, which prevent vectorisation."""
    return table.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def materialize_array(compute: Callable[[], Array]) -> Array:
    """Return ``compute()``, which a CPU stores in its own shape before anything reshapes it.

    XLA's CPU compiler fuses a reshape into the preceding gather or broadcast, and then needs an integer
    division for every element, which is 3-5 times slower. It fuses across ``optimization_barrier``, but not
    across a branch. On a GPU that branch would synchronise with the host, so there is none.
    """
    if not is_cpu_backend():
        return compute()
    result = jax.eval_shape(compute)
    return lax.cond(lax.optimization_barrier(jnp.array(True)), compute, partial(jnp.zeros_like, result))


def materialize_transpose(matrix: Array) -> Array:
    """Return ``matrix.T`` as a stored array.

    On a CPU, a product that transposes its left operand falls back to a slower library, whose last rows
    also round differently from the others.
    """
    return materialize_array(lambda: matrix.T)


def multiply_by_constant(matrix: np.ndarray, x: Array) -> Array:
    """Return ``matrix @ x``. Its gradient uses a stored transpose; see :func:`materialize_transpose`."""

    def multiply_batched(left: np.ndarray, right: Array) -> Array:
        return jnp.broadcast_to(jnp.asarray(left, right.dtype), (*right.shape[:-2], *left.shape)) @ right

    apply = jax.custom_vjp(lambda x: multiply_batched(matrix, x))
    apply.defvjp(
        lambda x: (multiply_batched(matrix, x), None), lambda _, grad: (multiply_batched(matrix.T, grad),)
    )
    return apply(x)


def get_thread_count() -> int:
    """Return how many compiled calls to run concurrently: one for each core of this job, or one on a GPU."""
    return min(get_cpu_count(), MAX_THREADS) if is_cpu_backend() else 1


def get_gpu_count() -> int:
    """Return the number of GPUs that this process can use."""
    return 0 if is_cpu_backend() else jax.local_device_count()


def is_slow_in_loops(function: Callable, *args: Any) -> bool:
    """Return whether ``function(*args)`` uses ``lax.conv`` on a CPU, whose gradient is slow in a loop."""

    def has_convolution(jaxpr: Any) -> bool:
        names = (equation.primitive.name for equation in jaxpr.eqns)
        return "conv_general_dilated" in names or any(map(has_convolution, subjaxprs(jaxpr)))

    return is_cpu_backend() and has_convolution(jax.make_jaxpr(function)(*args).jaxpr)


def scan_in_python(step: Callable, state: Any, inputs: Any) -> tuple[Any, Any]:
    """Return the result of ``lax.scan(step, state, inputs)``, with the loop outside the compiled code."""
    outputs = []
    for item in inputs:
        state, output = step(state, item)
        outputs.append(output)
    return state, jax.tree.map(lambda *rows: jnp.stack(rows), *outputs)


def describe_device() -> str:
    """Return the GPU's model, or the number of CPU cores."""
    if not is_cpu_backend():
        return str(jax.devices()[0].device_kind)
    return f"{get_cpu_count()} CPU core{'s' if get_cpu_count() > 1 else ''}"
