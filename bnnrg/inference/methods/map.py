"""The posterior's mode, and two baselines made of modes: a deep ensemble and Monte Carlo dropout."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax import Array
from numpyro.infer import ELBO, TraceMeanField_ELBO

from bnnrg.errors import InputError
from bnnrg.inference.guides import PointGuide
from bnnrg.inference.methods.training import Training
from bnnrg.inference.objective import Objective
from bnnrg.inference.potential import HostPotential
from bnnrg.posterior.approximations import Approximation, Samples
from bnnrg.posterior.posterior import History
from bnnrg.settings import declare_count


@dataclass(frozen=True, kw_only=True)
class MAP(Training):
    """One value of the latents, found by Adam. It has no uncertainty about them."""

    name: ClassVar[str] = "map"
    includes_jacobian: ClassVar[bool] = False
    """Whether the mode is that of the unconstrained latents' density, and not of the latents' own."""

    def build_guide(self, objective: Objective) -> PointGuide:
        return PointGuide(objective.model, self.includes_jacobian)

    def build_loss(self) -> ELBO:
        # Trace_ELBO sums the sites in an order that changes from process to process.
        return TraceMeanField_ELBO()

    def list_chain_keys(self, key: Array) -> list[Array]:
        return [jax.random.fold_in(key, 0)]

    def build_approximation(self, objective: Objective, states: list[Any], history: History) -> Approximation:
        return Samples(self.find_modes(objective, states)[:, None])

    def find_modes(self, objective: Objective, states: list[Any]) -> np.ndarray:
        """Return the mode (chain, latent) that each of the final ``states`` leads to."""
        modes = np.stack([self.build_gaussian(objective, state).mean for state in states])
        # Without a whitened basis Adam may stop short. The potential for L-BFGS includes the Jacobian.
        has_same_mode = self.includes_jacobian or not objective.sites.is_constrained
        has_same_rows = objective.subsample_size is None and objective.augment_rows is None
        if (
            self.starts_near_mode(objective)
            and not self.uses_basis(objective)
            and has_same_mode
            and has_same_rows
        ):
            return np.stack([HostPotential(objective, self.temperature).find_minimum(mode) for mode in modes])
        return modes


@dataclass(frozen=True, kw_only=True)
class Ensemble(MAP):
    """Equally weighted modes from independent starts. The first, whose history is kept, is that of MAP."""

    name: ClassVar[str] = "ensemble"

    members: int = declare_count(5, minimum=2)

    def count_gradient_evaluations(self) -> int:
        return self.members * self.epochs

    def list_chain_keys(self, key: Array) -> list[Array]:
        return [jax.random.fold_in(key, member) for member in range(self.members)]


@dataclass(frozen=True, kw_only=True)
class Dropout(MAP):
    """A mode trained with dropout, which stays active for each draw of a prediction."""

    name: ClassVar[str] = "dropout"

    def resolve_settings(self, objective: Objective) -> Self:
        if not objective.is_stochastic:
            raise InputError("dropout needs a model with active dropout layers, such as LeNet(dropout=0.5)")
        return super().resolve_settings(objective)
