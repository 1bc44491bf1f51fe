"""A scheme: one convention of classes, with the head that predicts them and its held-out galaxies."""

from dataclasses import dataclass, field, fields
from functools import cached_property

import numpy as np
from scipy.special import softmax

from bnnrg.galaxies.ensembles import GaussianEnsemble

COMPACT_CLASS = "compact"


@dataclass(frozen=True, eq=False)
class ValidationSet:
    """Real galaxies, each predicted by weights that were fitted without it."""

    logits: np.ndarray
    """(draw, galaxy, class)"""
    labels: np.ndarray
    sizes: np.ndarray
    """The largest extent above three times the noise, in beams."""
    peak_snr: np.ndarray
    catalogue_names: np.ndarray
    features: np.ndarray
    """(galaxy, feature): the last layer of the trunk's first member, averaged over the likely hosts."""

    def select_galaxies(self, mask: np.ndarray) -> ValidationSet:
        """Return the set of the galaxies in ``mask``."""
        names = (item.name for item in fields(self))
        return ValidationSet(*(getattr(self, name).compress(mask, int(name == "logits")) for name in names))

    @cached_property
    def probs(self) -> np.ndarray:
        """(galaxy, class): the posterior predictive mean."""
        return softmax(self.logits.astype(np.float32), -1).mean(0)


@dataclass(frozen=True)
class SchemeProvenance:
    """Where a scheme's labels came from."""

    name: str = ""
    source: str | None = None
    """With ``seed``, what ``bnnrg evaluate`` opens by default."""
    seed: int = 0
    digests: list[str] = field(default_factory=list)
    """For a user's scheme, the checksum of each image of its validation set."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Scheme:
    """The classes of one convention."""

    class_names: tuple[str, ...]
    class_counts: tuple[int, ...]
    """The number of training rows of each class, which is the mix that the probabilities assume."""
    head: GaussianEnsemble
    """The layer ``head``. Its members match those of the trunk."""
    validation: ValidationSet
    trunk: GaussianEnsemble | None = None
    """A trunk tuned for this scheme, in place of the shared one."""
    provenance: SchemeProvenance = field(default_factory=SchemeProvenance)

    def __post_init__(self) -> None:
        counts = (
            self.head.means["head.bias"].shape[1],
            self.validation.logits.shape[2],
            len(self.class_counts),
        )
        if set(counts) != {len(self.class_names)}:
            raise ValueError(f"the scheme has {len(self.class_names)} class names for {counts[0]} classes")
