"""The base of iVON and Bayes by Backprop, which fit a Gaussian."""

from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
from numpyro.infer import ELBO

from bnnrg.errors import InputError
from bnnrg.inference.basis import MAX_BASIS_SIZE
from bnnrg.inference.convergence import check_gaussian
from bnnrg.inference.guides import build_elbo
from bnnrg.inference.method import Metrics
from bnnrg.inference.methods.training import Training, TrainingState
from bnnrg.inference.objective import Objective
from bnnrg.posterior.posterior import History
from bnnrg.settings import declare_choice, declare_count


@dataclass(frozen=True, kw_only=True)
class Variational(Training):
    """A method that fits a Gaussian by maximising the ELBO."""

    samples: int = declare_count()
    """Monte Carlo draws for each update. An even number is drawn in mirrored pairs."""
    covariance: str = declare_choice(None, "diagonal", "full")
    """By default full, except for a network or for more than 1,000 latents."""

    @property
    def has_diagonal_basis(self) -> bool:
        return self.covariance != "full"

    def resolve_settings(self, objective: Objective) -> Self:
        uses_basis = self.uses_basis(objective)
        if self.covariance == "full" and not uses_basis:
            raise InputError(
                f"covariance='full' needs at most {MAX_BASIS_SIZE:,} latents; of a Classifier, it needs "
                "latent_sites to select only the last layers"
            )
        return (
            super().resolve_settings(objective).fill_defaults(covariance="full" if uses_basis else "diagonal")
        )

    def count_gradient_evaluations(self) -> int:
        return self.samples * self.epochs

    def compute_scale_metrics(self, objective: Objective, state: TrainingState) -> Metrics:
        sites, guide, params = objective.sites, self.build_guide(objective), self.get_params(state.svi)
        # The mean variance of a site is the same in its eigenbasis.
        scales = guide.scales(params)
        if self.uses_basis(objective):
            factor = self.compute_factor(objective, state.basis, params)
            scales = sites.unflatten_position(jnp.linalg.norm(factor, axis=1))
        return {
            f"scale.{name.replace('/', '.')}": jnp.sqrt(jnp.mean(scale**2))
            for name, scale in scales.items()
            if scale.size
        }

    def build_loss(self) -> ELBO:
        return build_elbo(self.samples)

    def check_convergence(
        self, objective: Objective, approximation: Any, history: History
    ) -> tuple[str, ...]:
        warnings = super().check_convergence(objective, approximation, history)
        return warnings + check_gaussian(self.name, objective, approximation, self.temperature)
