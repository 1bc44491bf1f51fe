"""What the galaxy models say about a set of islands."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from bnnrg.detection.islands import Islands
from bnnrg.galaxies.deblending import Components

CONTEXT_RADIUS = 150.0
"""In beams. A galaxy's result depends only on the islands within this distance of its brightest pixel."""


@dataclass(frozen=True, eq=False)
class Association:
    """A partition of islands into galaxies, with the alternatives to it."""

    components: Components
    galaxy_indices: np.ndarray
    """(island,): the galaxy of each island, from 0 to ``galaxy_count - 1``."""
    probabilities: np.ndarray
    """(galaxy,): the probability that exactly these islands are one galaxy."""
    pairs: np.ndarray
    """(pair, 2): a galaxy, in ascending order, and an island that may belong to it."""
    pair_probabilities: np.ndarray
    """(pair,): the probability that it does."""

    @property
    def islands(self) -> Islands:
        """The islands after deblending. They hold the same pixels as before it."""
        return self.components.islands

    @property
    def parent_indices(self) -> np.ndarray:
        """(island,): the island from which each one was deblended."""
        return self.components.parent_indices

    @property
    def galaxy_count(self) -> int:
        """The number of galaxies."""
        return len(self.probabilities)


@dataclass(frozen=True, eq=False)
class GalaxySelection:
    """The galaxies of one image that are to be classified."""

    association: Association
    galaxy_indices: np.ndarray
    hosts: np.ndarray | None = None
    """(candidate, 2): the rows and columns of all candidate hosts around them."""


@dataclass(frozen=True, eq=False)
class GalaxyPrediction:
    """The class and the host of some galaxies."""

    logits: np.ndarray
    """(draw, galaxy, class): log probabilities. A draw has the same weights for every galaxy."""
    bent_probabilities: np.ndarray
    """(galaxy,)"""
    positions: np.ndarray
    """(galaxy, 2): the likely host's row and column in the image."""
    position_errors: np.ndarray
    """(galaxy,): the radius, in beams, that holds the host with a probability of 68%."""
    host_indices: np.ndarray
    """(galaxy,): the index of the likely host among the candidates, or -1 if it is likely none of them."""
    host_probabilities: np.ndarray
    """(galaxy,): the probability of that candidate, or that the host is none of them."""
    morphology: np.ndarray
    """(galaxy, feature): the measurements from which the shift p-value is computed."""


def concatenate_galaxies[T](parts: Sequence[T]) -> T:
    """Return ``parts`` as one. Their fields have the galaxies first, but for ``logits`` after the draws."""
    cls: Any = type(parts[0])
    arrays = {field.name: [getattr(part, field.name) for part in parts] for field in fields(cls)}
    return cls(**{name: np.concatenate(values, int(name == "logits")) for name, values in arrays.items()})
