"""SVI with one of NumPyro's autoguides in place of the built-in Gaussian."""

import copy
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro import handlers, infer
from numpyro.infer.autoguide import AutoGuide
from numpyro.infer.svi import SVIState

from bnnrg.errors import DivergenceError, InputError
from bnnrg.inference.basis import MAX_BASIS_SIZE, Basis
from bnnrg.inference.convergence import check_gaussian
from bnnrg.inference.method import Metrics
from bnnrg.inference.methods.svi import SVI
from bnnrg.inference.methods.training import DIVERGENCE_HINT, PLATEAU, Training, TrainingState
from bnnrg.inference.objective import Objective
from bnnrg.posterior.approximations import Approximation, Gaussian, Samples
from bnnrg.posterior.latents import constrain_values, get_initial_values
from bnnrg.posterior.posterior import History
from bnnrg.xla import jit_reproducible

SMALL_MODEL_DRAW_COUNT, LARGE_MODEL_DRAW_COUNT = 4000, 200


@dataclass(frozen=True, kw_only=True)
class AutoguideSVI(SVI):
    """The fit keeps draws of the guide, because a file can't hold its code."""

    def resolve_settings(self, objective: Objective) -> Self:
        names = "covariance", "init_scale", "init_radius"
        if given := [name for name in names if getattr(self, name) is not None]:
            raise InputError(f"{given[0]} does not apply to an autoguide; set it on the guide")
        if self.keep != "last":
            raise InputError(f"an autoguide needs keep='last', not {self.keep!r}")
        self._create_guide(objective)
        return super().resolve_settings(objective).replace(**dict.fromkeys(names))

    def build_loss(self) -> infer.ELBO:
        return _OrderedELBO(self.samples, sum_sites=False)

    def init(self, objective: Objective, *arguments: Any) -> TrainingState:
        key, basis, _ = arguments
        position_key, svi_key = jax.random.split(key)
        position = (
            objective.sample_initial_position(position_key)
            if basis is None
            else objective.sites.unflatten_position(basis.centre)
        )
        guide, rows = self._create_guide(objective), objective.example_rows
        guide.init_loc_fn = infer.init_to_value(values=constrain_values(objective.model, position, *rows)[0])
        svi = infer.SVI(objective.model, guide, self._build_transformation(objective), self.build_loss())
        return TrainingState(
            svi.init(svi_key, *rows),
            {},
            PLATEAU.init(jnp.zeros(())),
            jnp.full((), jnp.nan, float),
            None,
            None,
        )

    def compute_scale_metrics(self, objective: Objective, state: TrainingState) -> Metrics:
        return {}

    def build_approximation(self, objective: Objective, states: list[Any], history: History) -> Approximation:
        def sample_draws(arrays: Any, state: SVIState) -> Array:
            bound = objective.bind_arrays(arrays)
            svi, rows = self._build_svi(bound, None), bound.example_rows
            guide = handlers.substitute(svi.guide, svi.get_params(state))

            def sample_draw(key: Array) -> Array:
                trace = handlers.trace(handlers.seed(guide, key)).get_trace(*rows)
                strategy = infer.init_to_value(
                    values={name: trace[name]["value"] for name in bound.sites.shapes}
                )
                return bound.sites.flatten_values(get_initial_values(bound.model, strategy, key, *rows))

            count = SMALL_MODEL_DRAW_COUNT if bound.sites.size <= MAX_BASIS_SIZE else LARGE_MODEL_DRAW_COUNT
            return lax.map(sample_draw, jax.random.split(state.rng_key, count))

        draws = np.asarray(jit_reproducible(sample_draws)(objective.arrays, states[0].svi))
        if not np.isfinite(draws).all():
            raise DivergenceError(f"{self.name} diverged: its draws are not finite; {DIVERGENCE_HINT}")
        return Samples(draws[:, None])

    def check_convergence(
        self, objective: Objective, approximation: Any, history: History
    ) -> tuple[str, ...]:
        warnings = Training.check_convergence(self, objective, approximation, history)
        if not objective.defaults.checks_approximation:
            return warnings
        # If the Gaussian of the draws' moments passes the check, then so do those moments.
        draws = approximation.values[:, 0]
        gaussian = Gaussian(draws.mean(0), draws.std(0))
        if self.uses_basis(objective):
            factor = np.linalg.qr((draws - draws.mean(0, float)) / len(draws) ** 0.5, "r").T
            gaussian = Gaussian(gaussian.mean, gaussian.scale, np.arange(len(factor)), factor)
        return warnings + check_gaussian(self.name, objective, gaussian, self.temperature)

    def _create_guide(self, objective: Objective) -> AutoGuide:
        guide = copy.copy(self.guide) if isinstance(self.guide, AutoGuide) else self.guide(objective.model)
        if not isinstance(guide, AutoGuide):
            raise InputError(f"guide must be a NumPyro autoguide, or make one of a model, not {guide!r}")
        guide.model, guide.prototype_trace = objective.model, None
        return guide

    def _build_anchor(self, objective: Objective, basis: Basis | None) -> None:
        return None

    def _build_svi(self, objective: Objective, basis: Basis | None, state: SVIState | None = None) -> Any:
        guide = self._create_guide(objective)
        svi = infer.SVI(objective.model, guide, self._build_transformation(objective), self.build_loss())
        # This sets up the guide and its constraints. The result is unused, so XLA computes none of it.
        svi.init(jax.random.PRNGKey(0), *objective.example_rows)
        return svi


class _OrderedELBO(infer.Trace_ELBO):
    """``Trace_ELBO`` sums the sites in an order that changes from process to process; this one does not."""

    def loss(self, *args: Any, **kwargs: Any) -> Any:
        return sum(jax.tree.leaves(super().loss(*args, **kwargs)))
