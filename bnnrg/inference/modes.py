"""The search for a small model's best mode from many starts, and for the basis that whitens it."""

from dataclasses import dataclass

import jax
import numpy as np
from jax import Array, lax
from numpyro.infer import init_to_sample

from bnnrg.inference.basis import Basis
from bnnrg.inference.objective import Objective
from bnnrg.inference.potential import NEIGHBOURHOOD_SCALE, HostPotential
from bnnrg.posterior.latents import get_initial_values
from bnnrg.xla import jit_unoptimized

START_COUNT, PRIOR_DRAW_COUNT = 32, 2048
ROUND_COUNT = 3
"""Each round continues every search in the basis that whitens the best point of the round before."""
MAX_GRADIENT_NORM = 0.1
"""At a mode, in whitened coordinates."""
MIN_MODE_SEPARATION = 3.0
"""In standard deviations."""
MAX_RIVAL_NATS = 7.0
"""Another mode matters if its log density is within this of the best one's."""


@dataclass(frozen=True)
class ModeSearch:
    basis: Basis
    """Centred on the best mode."""
    positions: np.ndarray
    """Where the searches ended, the best first and then in the order of their starts."""
    warnings: tuple[str, ...] = ()


def search_modes(objective: Objective, temperature: float, key: Array, is_diagonal: bool) -> ModeSearch:
    """Return the best mode of the unconstrained latents, in a basis that is diagonal if ``is_diagonal``."""
    potential = HostPotential(objective, temperature)
    positions = starts = _sample_starts(objective, potential, key)

    def update_whitening(position: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        hessian = potential.compute_hessian(position, matrix)
        return matrix @ _compute_whitening(np.nan_to_num(hessian, posinf=0, neginf=0))

    def refine_mode(position: np.ndarray, matrix: np.ndarray) -> tuple[np.ndarray, bool]:
        """Return where the search ends in its own whitened coordinates, and whether that is a mode."""
        for _ in range(ROUND_COUNT):
            matrix = update_whitening(position, matrix)
            value, gradient = potential(position)
            if np.linalg.norm(gradient @ matrix) < MAX_GRADIENT_NORM:
                return position, bool(np.isfinite(value))
            position = potential.find_minimum(position, matrix)
        return position, False

    def find_near_rows(centre: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        return np.linalg.norm(np.linalg.solve(matrix, (positions - centre).T), axis=0) < MIN_MODE_SEPARATION

    matrix = np.eye(objective.sites.size)
    for _ in range(ROUND_COUNT):
        positions = np.array([potential.find_minimum(position, matrix) for position in positions])
        best = int(potential.compute_values(positions).argmin())
        matrix = update_whitening(positions[best], matrix)

    # A search that stalled on a broad slope looks converged in the best mode's narrow coordinates.
    is_mode = np.zeros(START_COUNT, bool)
    for index in best, *np.flatnonzero(~find_near_rows(positions[best], matrix)):
        positions[index], is_mode[index] = refine_mode(positions[index], matrix)
    potentials = potential.compute_values(positions)
    if potentials.min() < potentials[best] - 1:
        best = int(potentials.argmin())
    matrix = update_whitening(positions[best], matrix)
    if not is_mode[best] and not potential.is_neighbourhood_better(positions[best], starts[0]):
        # The density has no useful mode, as in a hierarchical model's funnel.
        return ModeSearch(_build_basis(starts[0], NEIGHBOURHOOD_SCALE * np.eye(len(matrix))), starts)

    is_rival, warnings = is_mode & ~find_near_rows(positions[best], matrix), []
    if is_rival.sum() >= START_COUNT / 4 or (potentials[is_rival] < potentials[best] + MAX_RIVAL_NATS).any():
        warnings.append(
            f"SEVERAL MODES: {is_rival.sum()} of {START_COUNT} starts reached other modes than the best one "
            "found, and this fit does not weight modes by their probability; check it with nuts from "
            "many chains."
        )
    for _ in range(ROUND_COUNT if objective.subsample_size else 0):
        potential.anchor_gradient(positions[best])
        positions[best] = potential.find_minimum(positions[best], matrix)
    if is_diagonal:
        matrix = np.diag(1 / np.linalg.norm(np.linalg.inv(matrix), axis=0))
    return ModeSearch(
        _build_basis(positions[best], matrix),
        np.vstack([positions[best], np.delete(positions, best, 0)]),
        tuple(warnings),
    )


def sample_position_near_mode(objective: Objective, key: Array, dispersion: float = 0.0) -> np.ndarray:
    """Return a flat position near a mode, unless that lies in a funnel or L-BFGS is too expensive.

    The search starts within ``dispersion`` of the objective's own initial position. An earlier fit that
    gives every latent needs no search.
    """
    start = np.asarray(objective.sample_flat_position(key))
    if not objective.defaults.uses_lbfgs or objective.initial_values.keys() >= objective.sites.shapes.keys():
        return start
    potential, rng = HostPotential(objective), np.random.default_rng(np.asarray(key))
    dispersed = start + rng.uniform(-dispersion, dispersion, start.shape)
    start = dispersed if np.isfinite(potential(dispersed)[0]) else start
    mode = potential.find_minimum(start)
    is_better = potential.is_neighbourhood_better(mode, start)
    return (rng.normal(mode, NEIGHBOURHOOD_SCALE) if is_better else start).astype(potential.dtype)


def _sample_starts(objective: Objective, potential: HostPotential, key: Array) -> np.ndarray:
    """Return the objective's own start, and prior draws: half of them random, half the most probable."""

    def sample_prior(key: Array) -> Array:
        keys = jax.random.split(key, PRIOR_DRAW_COUNT)
        return lax.map(
            lambda key: objective.sites.flatten_values(
                get_initial_values(objective.model, init_to_sample, key, *objective.example_rows)
            ),
            keys,
        )

    start, draws = objective.sample_flat_position(key), np.asarray(jit_unoptimized(sample_prior)(key))
    potentials = potential.compute_values(draws)
    draws = np.where(np.isfinite(potentials)[:, None], draws, np.asarray(start))
    return np.vstack(
        [start, draws[: START_COUNT // 2 - 1], draws[np.argsort(potentials)[: START_COUNT // 2]]]
    )


def _build_basis(centre: np.ndarray, matrix: np.ndarray) -> Basis:
    return Basis(centre, matrix.astype(centre.dtype), np.linalg.slogdet(matrix)[1].astype(centre.dtype))


def _compute_whitening(hessian: np.ndarray) -> np.ndarray:
    """Return ``W`` such that ``W.T @ hessian @ W`` is the identity, with any negative curvature reflected."""
    # Scaled to a unit diagonal first, the eigenvalues are accurate whatever the units of the latents.
    scale = np.where(np.diag(hessian) == 0, 1, np.abs(np.diag(hessian))) ** -0.5
    eigenvalues, axes = np.linalg.eigh((hessian + hessian.T) / 2 * np.outer(scale, scale))
    eigenvalues = np.where(eigenvalues == 0, 1, np.abs(eigenvalues)).clip(1e-6)
    return scale[:, None] * axes / np.sqrt(eigenvalues) @ axes.T
