"""Draws of the classifier's error rates without a labelled sample, which need no compilation.

The regression coefficients then have a log-concave posterior for each true class, and the other latents keep
their priors. Every draw is the end of its own Metropolis chain, which starts from the Laplace approximation
and has preconditioned Crank-Nicolson proposals (Cotter et al. 2013) about it.
"""

from itertools import cycle, islice

import numpy as np
from scipy.special import log_softmax, softmax

from bnnrg.survey.class_fractions_model import (
    CHAIN_COUNT,
    COEFFICIENTS,
    DRAWS_PER_CHAIN,
    ERROR_DESIGN,
    STUDENT_DEGREES,
    CellCounts,
    compute_held_out_logits,
    compute_survey_logits,
    list_latent_shapes,
)

NEWTON_STEPS, MAX_NEWTON_STEP = 40, 0.5
METROPOLIS_STEPS, PROPOSAL_ANGLES = 24, (np.pi / 2, np.pi / 6)
"""A proposal rotates the state towards new noise by one of these angles, in turn."""


def sample_unlabelled_errors(counts: CellCounts, generator: np.random.Generator) -> np.ndarray:
    """Return independent draws (chain, draw, true class, predicted class, bin, stratum) of probabilities."""
    latents = {}
    for name, shape in list_latent_shapes(counts).items():
        size = CHAIN_COUNT, DRAWS_PER_CHAIN, *shape
        if name == COEFFICIENTS:
            latents[name] = _sample_coefficients(counts, generator).reshape(size)
        elif name in STUDENT_DEGREES:
            latents[name] = generator.standard_t(STUDENT_DEGREES[name], size)
        else:
            latents[name] = generator.standard_normal(size)
    return softmax(compute_survey_logits(counts, latents).astype(np.float32), -3)


def _sample_coefficients(counts: CellCounts, generator: np.random.Generator) -> np.ndarray:
    mode, hessians = _find_mode(counts)
    factors = np.linalg.inv(np.linalg.cholesky(hessians))
    shape = len(mode), CHAIN_COUNT * DRAWS_PER_CHAIN, mode[0].size

    def map_noise(noise: np.ndarray) -> np.ndarray:
        return mode + (noise @ factors).swapaxes(0, 1).reshape(-1, *mode.shape)

    def compute_log_ratios(noise: np.ndarray) -> np.ndarray:
        """Return the log (true class, draw) of the posterior's density over the approximation's."""
        coefficients = map_noise(noise)
        log_probabilities = log_softmax(compute_held_out_logits(counts, coefficients), -2)
        log_densities = (counts.held_out * log_probabilities).sum((2, 3)) - (coefficients**2).sum((2, 3)) / 2
        return log_densities.T + np.vecdot(noise, noise) / 2

    log_ratios = compute_log_ratios(noise := generator.standard_normal(shape))
    for angle in islice(cycle(PROPOSAL_ANGLES), METROPOLIS_STEPS):
        proposal = np.cos(angle) * noise + np.sin(angle) * generator.standard_normal(shape)
        new_ratios = compute_log_ratios(proposal)
        is_accepted = generator.exponential(size=log_ratios.shape) > log_ratios - new_ratios
        noise[is_accepted], log_ratios[is_accepted] = proposal[is_accepted], new_ratios[is_accepted]
    return map_noise(noise)


def _find_mode(counts: CellCounts) -> tuple[np.ndarray, np.ndarray]:
    """Return the most probable coefficients, and for each true class the Hessian of their potential."""
    mode, totals = np.zeros(list_latent_shapes(counts)[COEFFICIENTS]), counts.held_out.sum(1, keepdims=True)
    identity, size = np.eye(len(mode)), mode[0].size
    # (true class, predicted class, coefficient, stratum). The logit of a right prediction is constant.
    design = (1 - identity)[..., None, None] * ERROR_DESIGN
    for _ in range(NEWTON_STEPS):
        probabilities = softmax(compute_held_out_logits(counts, mode), 1)
        gradients = mode + np.matvec(design, totals * probabilities - counts.held_out)
        weighted = design * probabilities[:, :, None]
        blocks = np.einsum("jl,kjcd->kjcld", identity, weighted * totals[:, None] @ design.mT)
        weighted = weighted.reshape(len(mode), size, -1)
        hessians = np.eye(size) + blocks.reshape(-1, size, size) - weighted * totals @ weighted.mT
        steps = np.linalg.solve(hessians, gradients.reshape(-1, size, 1)).reshape(mode.shape)
        lengths = np.abs(steps).max((1, 2), keepdims=True)
        mode -= steps / np.maximum(lengths / MAX_NEWTON_STEP, 1)
        if lengths.max() < 1e-3:
            break
    return mode, hessians
