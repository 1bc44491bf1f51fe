"""A posterior of weights as an equal mixture of Gaussians, one from each of several iVON fits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from bnnrg.posterior.posterior import Posterior


@dataclass(frozen=True, eq=False)
class GaussianEnsemble:
    """By site, arrays whose first axis is the member."""

    means: dict[str, np.ndarray]
    scales: dict[str, np.ndarray]

    def __post_init__(self) -> None:
        for site, mean in self.means.items():
            if mean.shape != self.scales[site].shape or not np.isfinite(mean + self.scales[site]).all():
                raise ValueError(f"the mean and scale of {site} must be finite and have one shape")

    @classmethod
    def from_posterior(cls, posterior: Posterior) -> GaussianEnsemble:
        """Return one member: a mean-field ``posterior``, rounded to the half precision of its file."""
        gaussian: Any = posterior.approximation
        parts = gaussian.mean, gaussian.scale
        return cls(*(posterior.sites.unflatten_position(np.array([part], np.float16)) for part in parts))  # type: ignore[arg-type]

    @classmethod
    def from_members(cls, members: Sequence[GaussianEnsemble]) -> GaussianEnsemble:
        """Return the mixture of all ``members``."""
        parts = [member.means for member in members], [member.scales for member in members]
        return cls(*({site: np.concatenate([p[site] for p in part]) for site in part[0]} for part in parts))

    @property
    def member_count(self) -> int:
        return len(next(iter(self.means.values())))

    def select_member(self, index: int) -> GaussianEnsemble:
        """Return the ensemble that has only the member ``index``."""
        return GaussianEnsemble(
            *(
                {site: array[index : index + 1] for site, array in part.items()}
                for part in (self.means, self.scales)
            )
        )

    def select_layers(self, new_names: dict[str, str]) -> GaussianEnsemble:
        """Return the layers that are keys of ``new_names``, renamed to its values."""
        sites = {
            f"{old}.{kind}": f"{new}.{kind}" for old, new in new_names.items() for kind in ("kernel", "bias")
        }
        return GaussianEnsemble(
            *({new: part[old] for old, new in sites.items()} for part in (self.means, self.scales))
        )

    def scale_weights(self, factor: float) -> GaussianEnsemble:
        """Return the distribution of all weights times the positive ``factor``."""
        parts = self.means, self.scales
        return GaussianEnsemble(*({site: array * factor for site, array in part.items()} for part in parts))

    def get_mean_weights(self, member: int) -> dict[str, np.ndarray]:
        """Return the mean of one member."""
        return {site: mean[member].astype(np.float32) for site, mean in self.means.items()}

    def sample_weights(self, index: int, seed: int) -> dict[str, np.ndarray]:
        """Return the draw ``index``. Members alternate, and each one's draws come in mirrored pairs."""
        repetition, member = divmod(index, self.member_count)
        rng, sign = np.random.default_rng([seed, member, repetition // 2]), (-1) ** repetition
        return {
            site: mean + sign * self.scales[site][member] * rng.standard_normal(mean.shape, np.float32)
            for site, mean in sorted(self.get_mean_weights(member).items())
        }
