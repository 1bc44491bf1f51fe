"""The potential of a small model for NumPy code, with its Hessian and L-BFGS.

Adam can move a latent no further than the sum of its learning rates, but L-BFGS can. It runs on the host,
because compiling the optimiser would take longer than all its iterations.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import minimize

from bnnrg.inference.objective import Objective
from bnnrg.posterior.latents import Rows

OPTIONS = {"maxiter": 200, "maxls": 40, "ftol": 1e-9, "gtol": 1e-3}
NEIGHBOURHOOD_SCALE = 0.1
DIFFERENCE_STEP, DIFFERENCE_ATTEMPT_COUNT = 0.3, 12
"""Finite differences look for a step of about this many standard deviations."""


class HostPotential:
    """The potential of flat unconstrained latents at a ``temperature``.

    If the objective has a ``subsample_size``, this is the potential on a subsample, plus the linear term
    that :meth:`anchor_gradient` sets.
    """

    def __init__(self, objective: Objective, temperature: float = 1.0) -> None:
        rows, weight = objective.sample_search_rows(jax.random.PRNGKey(0))
        self._objective, self._temperature = objective, temperature
        self._rows, self._weight = jax.device_put(rows), weight / temperature
        self._anchor = self._slope = np.zeros(objective.sites.size)
        self._has_second_derivatives = True
        self.dtype = jax.dtypes.canonicalize_dtype(float)

    def __call__(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the value and the gradient; infinity and zeros where either is not finite."""
        value, gradient = self._evaluate(position, self._rows, self._weight)
        if np.isfinite(value) and np.isfinite(gradient).all():
            return float(value + self._slope @ (position - self._anchor)), gradient + self._slope
        return np.inf, np.zeros_like(gradient)

    def compute_values(self, positions: np.ndarray) -> np.ndarray:
        """Return the value at each of ``positions``. Rows are summed in float64, as millions of them need."""
        compute_terms, values = self._objective.compile_function(_compute_terms), []
        for position in np.asarray(positions, self.dtype):
            log_prior, terms = compute_terms(position, self._rows)
            values.append(-float(log_prior) - self._weight * float(np.asarray(terms).sum(dtype=float)))
        return np.where(np.isfinite(values), values + (positions - self._anchor) @ self._slope, np.inf)

    def compute_exact_gradient(self, position: np.ndarray) -> np.ndarray:
        """Return the gradient on all the rows."""
        return self._average_over_rows(lambda rows, weight: self._evaluate(position, rows, weight)[1])

    def anchor_gradient(self, position: np.ndarray) -> None:
        """Make the gradient at ``position`` that of all the rows."""
        if self._objective.subsample_size is not None:
            gradient = self._evaluate(position, self._rows, self._weight)[1]
            self._anchor, self._slope = position.copy(), self.compute_exact_gradient(position) - gradient

    def compute_hessian(self, position: np.ndarray, matrix: np.ndarray, is_exact: bool = False) -> np.ndarray:
        """Return the Hessian in the coordinates ``position + matrix @ z``; if ``is_exact``, of all rows."""

        def multiply_columns(rows: Rows, weight: float) -> np.ndarray:
            return np.array([self._multiply_hessian(position, column, rows, weight) for column in matrix.T])

        products = (
            self._average_over_rows(multiply_columns)
            if is_exact
            else multiply_columns(self._rows, self._weight)
        )
        with np.errstate(invalid="ignore"):
            return products @ matrix

    def find_minimum(self, start: np.ndarray, matrix: np.ndarray | None = None) -> np.ndarray:
        """Return a point near a minimum, found in the coordinates ``start + matrix @ z``."""
        initial_value = self(start)[0]

        def evaluate_coordinates(z: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self(start + (z if matrix is None else matrix @ z))
            # The line search can't interpolate towards infinity.
            value = min(value - initial_value, 1e3 + abs(initial_value))
            return value, gradient if matrix is None else gradient @ matrix

        if not np.isfinite(initial_value):
            return start
        optimiser_options: Any = OPTIONS
        z = minimize(
            evaluate_coordinates, np.zeros(len(start)), jac=True, method="L-BFGS-B", options=optimiser_options
        ).x
        return (start + (z if matrix is None else matrix @ z)).astype(self.dtype)

    def is_neighbourhood_better(self, mode: np.ndarray, start: np.ndarray) -> bool:
        """Return whether the potential is lower around ``mode`` than around ``start``, unlike in a funnel."""
        noise = np.random.default_rng(0).normal(0, NEIGHBOURHOOD_SCALE, (8, len(mode)))
        return self.compute_values(mode + noise).mean() < self.compute_values(start + noise).mean()

    def _evaluate(self, position: np.ndarray, rows: Rows, weight: float) -> tuple[np.ndarray, np.ndarray]:
        evaluate = self._objective.compile_function(_compute_value_and_gradient)
        value, gradient = evaluate(np.asarray(position, self.dtype), rows, weight)
        return np.asarray(value, float), np.asarray(gradient, float)

    def _average_over_rows(self, function: Callable[[Rows, float], np.ndarray]) -> np.ndarray:
        """Return ``function(rows, weight)`` of all the rows, computed on parts of the subsample's size."""
        row_count, size = self._objective.row_count, self._objective.subsample_size
        if size is None:
            return function(self._rows, self._weight)
        total: Any = 0.0
        for start in range(0, row_count, size):
            fraction = min(size, row_count - start) / row_count
            rows = self._objective.slice_rows(slice(start, start + size))
            total = total + fraction * function(rows, 1 / (fraction * self._temperature))
        return total

    def _multiply_hessian(
        self, position: np.ndarray, direction: np.ndarray, rows: Rows, weight: float
    ) -> np.ndarray:
        if self._has_second_derivatives:
            try:
                multiply = self._objective.compile_function(_multiply_hessian)
                return np.asarray(
                    multiply(*np.asarray([position, direction], self.dtype), rows, weight), float
                )
            except TypeError, ValueError, NotImplementedError:
                # The model has a custom gradient, as an ODE solver does, which JAX can't differentiate.
                self._has_second_derivatives = False
        compute_gradient, step = partial(self._evaluate, rows=rows, weight=weight), DIFFERENCE_STEP
        with np.errstate(all="ignore"):
            for _ in range(DIFFERENCE_ATTEMPT_COUNT):
                after, before = (compute_gradient(position + sign * step * direction)[1] for sign in (1, -1))
                product = (after - before) / (2 * step)
                if step**2 * abs(product @ direction) < 4 * DIFFERENCE_STEP**2:
                    break
                step /= 4
        return product


def _compute_value_and_gradient(objective: Objective, position: Array, rows: Rows, weight: float) -> Any:
    return jax.value_and_grad(objective.compute_flat_potential)(position, rows, weight)


def _multiply_hessian(
    objective: Objective, position: Array, direction: Array, rows: Rows, weight: float
) -> Array:
    compute_gradient = partial(jax.grad(objective.compute_flat_potential), rows=rows, weight=weight)
    return jax.jvp(compute_gradient, (position,), (direction,))[1]


def _compute_terms(objective: Objective, position: Array, rows: Rows) -> tuple[Array, Array]:
    """Return the log prior of the unconstrained latents, and all the terms of the log likelihood."""
    (log_priors, log_likelihoods, _), log_det = objective.compute_densities(position, rows)
    terms = jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, log_likelihoods.values())])
    return sum(log_priors.values(), log_det), terms
