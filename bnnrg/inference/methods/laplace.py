"""The Laplace approximation: a Gaussian at the mode, whose precision is the Hessian there.

It covers the objective's ``curvature_sites``. Any other site stays at the mode.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import jax
import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.linalg import LinAlgError, cholesky, solve_triangular
from scipy.optimize import minimize_scalar

from bnnrg.errors import InputError
from bnnrg.inference.convergence import check_gaussian
from bnnrg.inference.full_batch import FullBatch
from bnnrg.inference.methods.map import MAP
from bnnrg.inference.objective import Objective
from bnnrg.inference.potential import HostPotential
from bnnrg.posterior.approximations import Approximation, Gaussian
from bnnrg.posterior.latents import Rows, Values
from bnnrg.posterior.posterior import History
from bnnrg.settings import declare_boolean, declare_choice
from bnnrg.xla import jit_reproducible

MAX_LATENTS = 5000


@dataclass(frozen=True, kw_only=True)
class Laplace(MAP):
    """A MAP fit, and then the curvature around it."""

    name: ClassVar[str] = "laplace"
    includes_jacobian: ClassVar[bool] = True

    covariance: str = declare_choice("full", "full", "diagonal")
    empirical_bayes: bool = declare_boolean(False)
    """Whether to replace the prior's curvature with that of the best marginal likelihood."""

    def resolve_settings(self, objective: Objective) -> Self:
        objective.check_deterministic(self.name)
        for site in objective.curvature_sites:
            # In a direction that the likelihood ignores, only the prior can make the Hessian definite.
            if isinstance(objective.get_prior(site), dist.Laplace) and not self.empirical_bayes:
                raise InputError(
                    f"the Laplace prior of {site} has no curvature; change it, or set empirical_bayes"
                )
        if (size := len(_get_block(objective))) > MAX_LATENTS:
            raise InputError(f"laplace handles at most {MAX_LATENTS} latents, not {size}")
        return super().resolve_settings(objective)

    def build_approximation(self, objective: Objective, states: list[Any], history: History) -> Approximation:
        (mode,), block = self.find_modes(objective, states), _get_block(objective)
        compute_hessian = (
            partial(_compute_whitened_hessian, objective, mode, states[0].basis.matrix)
            if self.uses_basis(objective)
            else _build_block_hessian(objective, mode, block)
        )
        precision = self._compute_precision(compute_hessian, mode[block])
        try:
            upper = cholesky(precision)
        except LinAlgError, ValueError:
            raise InputError("laplace needs a positive definite Hessian, and this mode has none") from None
        # precision = upper.T @ upper, so upper's inverse times its transpose is the covariance.
        factor = solve_triangular(upper, np.eye(len(block))).astype(mode.dtype)
        scale = np.zeros_like(mode)
        scale[block] = np.linalg.norm(factor, axis=1)
        return Gaussian(mode, scale, block, factor)

    def check_convergence(
        self, objective: Objective, approximation: Any, history: History
    ) -> tuple[str, ...]:
        warnings = super().check_convergence(objective, approximation, history)
        return warnings + check_gaussian(self.name, objective, approximation, self.temperature)

    def _compute_precision(self, compute_hessian: Callable[[float], Any], mode: np.ndarray) -> np.ndarray:
        def compute_curvature(weight: float) -> np.ndarray:
            matrix = np.asarray(compute_hessian(weight), np.float64)
            return np.diag(np.diag(matrix)) if self.covariance == "diagonal" else (matrix + matrix.T) / 2

        precision = compute_curvature(1 / self.temperature)
        if not self.empirical_bayes:
            return precision
        likelihood_curvature = precision - compute_curvature(0.0)
        return likelihood_curvature + _fit_prior_precision(likelihood_curvature, mode) * np.eye(len(mode))


def _compute_whitened_hessian(
    objective: Objective, mode: np.ndarray, matrix: Any, weight: float
) -> np.ndarray:
    """Return the Hessian in float64. Float32 resolves its small eigenvalues only in whitened coordinates."""
    matrix = np.asarray(matrix, float)
    potential = HostPotential(objective, 1 / weight if weight else np.inf)
    inverse = np.linalg.inv(matrix)
    return inverse.T @ potential.compute_hessian(mode, matrix, is_exact=True) @ inverse


def _build_block_hessian(
    objective: Objective, mode: np.ndarray, block: np.ndarray
) -> Callable[[float], Array]:
    """Return the function from the likelihood's weight to the Hessian of the latents ``block``."""
    sites, full_batch = objective.sites, objective.prepare_full_batch().full_batch

    @jit_reproducible
    def compute_hessian(full_batch: FullBatch, values: Values, weight: float) -> Array:
        def compute_potential(block_values: Array, rows: Rows, row_weights: Any) -> Array:
            # Only the block's sites depend on block_values, so the others are not differentiated.
            updated = sites.unflatten_position(sites.flatten_values(values).at[block].set(block_values))
            return objective.compute_potential(
                values | {name: updated[name] for name in objective.curvature_sites}, rows, row_weights
            )

        return full_batch.compute_mean(
            partial(jax.jacrev(jax.grad(compute_potential)), sites.flatten_values(values)[block]),
            weight / objective.copy_count,
        )

    return partial(compute_hessian, full_batch, sites.unflatten_position(mode))


def _fit_prior_precision(curvature: np.ndarray, mode: np.ndarray) -> float:
    """Return the precision of the zero-mean Gaussian prior that maximises the Laplace evidence."""
    eigenvalues = np.linalg.eigvalsh(curvature).clip(0)

    def compute_negative_evidence(log_precision: float) -> float:
        precision = np.exp(log_precision)
        return float(precision * mode @ mode + np.log1p(eigenvalues / precision).sum())

    return float(np.exp(minimize_scalar(compute_negative_evidence, bounds=(-20, 20)).x))


def _get_block(objective: Objective) -> np.ndarray:
    return objective.sites.get_indices(objective.curvature_sites)
