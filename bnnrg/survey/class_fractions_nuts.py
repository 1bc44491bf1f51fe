"""Draws of the classifier's error rates given a labelled sample, by NumPyro's NUTS."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.util import log_density

from bnnrg.survey.class_fractions_model import (
    CHAIN_COUNT,
    COEFFICIENTS,
    DRAWS_PER_CHAIN,
    STUDENT_DEGREES,
    CellCounts,
    compute_held_out_logits,
    compute_survey_logits,
    list_latent_shapes,
)
from bnnrg.xla import jit_reproducible

WARMUP_STEPS, MAX_TREE_DEPTH = 200, 6


def model_errors(counts: CellCounts) -> Array:
    """The NumPyro model. Returns the probabilities (true class, predicted class, bin, stratum)."""
    latents = {}
    for name, shape in list_latent_shapes(counts).items():
        prior = dist.StudentT(STUDENT_DEGREES[name]) if name in STUDENT_DEGREES else dist.Normal()
        latents[name] = jnp.asarray(numpyro.sample(name, prior.expand(shape).to_event()))
    held_out_logits = compute_held_out_logits(counts, latents[COEFFICIENTS])
    numpyro.factor("held_out", jnp.sum(counts.held_out * jax.nn.log_softmax(held_out_logits, 1)))
    logits = compute_survey_logits(counts, latents)
    if counts.labelled is not None:
        numpyro.factor("labelled", jnp.sum(counts.labelled * jax.nn.log_softmax(logits, 1)))
    return jax.nn.softmax(logits, 1)


def sample_errors_by_nuts(counts: CellCounts, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return draws (chain, draw, ...) of what :func:`model_errors` returns, and whether each diverged."""
    keys = np.random.SeedSequence(seed).generate_state(2 * CHAIN_COUNT).reshape(CHAIN_COUNT, 2)
    return jax.device_get(_run_chains(jax.tree.map(np.float32, counts), keys))


@partial(jit_reproducible, compiler_options={"xla_backend_optimization_level": 1})
def _run_chains(counts: CellCounts, keys: Array) -> tuple[Array, Array]:
    """Run NUTS. The counts are arguments, so that all tables of one shape share one compiled program."""
    model = partial(model_errors, counts)
    origin, unflatten = ravel_pytree(
        {name: np.zeros(shape, np.float32) for name, shape in list_latent_shapes(counts).items()}
    )
    # Every latent is unconstrained, so the potential needs no transform.
    compute_potential = jax.jit(lambda position: -log_density(model, (), {}, unflatten(position))[0])
    init_kernel, sample_kernel = hmc(compute_potential)

    def run_chain(key: Array) -> tuple[Array, Array]:
        def take_step(state: HMCState, _: None) -> tuple[HMCState, tuple[Array, Array]]:
            state = sample_kernel(state)
            return state, (state.z, state.diverging)

        state = init_kernel(origin, WARMUP_STEPS, step_size=0.05, max_tree_depth=MAX_TREE_DEPTH, rng_key=key)
        positions, is_divergent = lax.scan(take_step, state, length=WARMUP_STEPS + DRAWS_PER_CHAIN)[1]
        evaluate_model = jax.vmap(lambda position: handlers.substitute(model, unflatten(position))())
        return evaluate_model(positions[WARMUP_STEPS:]), is_divergent[WARMUP_STEPS:]

    return lax.map(run_chain, keys)
