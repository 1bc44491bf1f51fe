"""The record of which galaxies a posterior has used, and for what."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from bnnrg.datasets import Dataset
from bnnrg.datasets.identity import SIGNATURE_SIZE, GalaxyIdentities

MATCH_RADIUS_ARCSEC = 30.0
"""A stamp this close to a used one shows the same emission near its centre."""


class Usage(IntEnum):
    """In order of influence on the posterior."""

    NONE = 0
    CONFORMAL = 1
    TEMPERATURE = 2
    TRAINING = 3


@dataclass(frozen=True)
class UsedGalaxies:
    """The identity and the :class:`Usage` of each galaxy."""

    signatures: np.ndarray = field(default_factory=lambda: np.empty((0, SIGNATURE_SIZE), np.float32))
    positions: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))
    usages: np.ndarray = field(default_factory=lambda: np.empty(0, np.int8))

    def __post_init__(self) -> None:
        count = len(self.usages)
        if (self.signatures.shape, self.positions.shape) != ((count, SIGNATURE_SIZE), (count, 2)):
            raise ValueError(f"{count} used galaxies need as many signatures and positions")

    @property
    def identities(self) -> GalaxyIdentities:
        return GalaxyIdentities(self.signatures, self.positions)

    def add_galaxies(self, dataset: Dataset, usage: Usage) -> UsedGalaxies:
        """Return a record that also holds the galaxies of ``dataset``."""
        identities = self.identities + GalaxyIdentities.from_dataset(dataset)
        return UsedGalaxies(
            identities.signatures,
            identities.positions,
            np.r_[self.usages, np.full(len(dataset), usage, np.int8)],
        )

    def select_usages(self, *usages: Usage) -> UsedGalaxies:
        """Return the record of the galaxies with one of these ``usages``."""
        rows = np.isin(self.usages, usages)
        return UsedGalaxies(self.signatures[rows], self.positions[rows], self.usages[rows])

    def match_usages(self, identities: GalaxyIdentities) -> np.ndarray:
        """Return the most influential usage of each of these galaxies."""
        usages = np.zeros(len(identities), np.int8)
        for usage in np.unique(self.usages):
            usages[
                identities.match_galaxies(self.identities[self.usages == usage], MATCH_RADIUS_ARCSEC)[0]
            ] = usage
        return usages
