"""Whether stamps are like those that a posterior was fitted to.

The score is a stamp's mean distance to its nearest training galaxies, in whitened measurements of
shape and texture. It uses no weights, so it is the same for every network and method.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from bnnrg.classifier.morphology import FEATURES, brighten_stamp, measure_morphology

NEIGHBOUR_COUNT = 8
MAX_GALAXIES = 2000
BRIGHTNESS_FACTORS = 3, 6, 12, 25
"""Each galaxy also has a brightened copy in the reference, so that brightness alone is not a shift."""
SHRINKAGE = 0.1
MIN_STD = 0.01
FLAG_LEVEL = 0.05
BATCH_LEVEL = 0.01


@dataclass(frozen=True)
class BatchShift:
    """Whether a batch of sources as a whole differs from the training galaxies."""

    pvalue: float
    """Of the detector's ``test_batch``."""
    difference: str
    """The measurement that differs most, and in which direction."""
    flagged: float
    """The fraction of sources whose own p-value is at most 0.05."""

    @property
    def differs(self) -> bool:
        return self.pvalue <= BATCH_LEVEL

    def __str__(self) -> str:
        flagged = f"{self.flagged:.0%} have a shift p-value of at most {FLAG_LEVEL}"
        if not self.differs:
            return f"No sign that these sources differ from the training data; {flagged}."
        size = "p < 0.001" if self.pvalue < 1e-3 else f"p = {self.pvalue:.3f}"
        return (
            f"These sources DIFFER from the training data ({size}; most of all by {self.difference}), and "
            f"{flagged}. Error rates and conformal coverage may not carry over."
        )


@dataclass(frozen=True)
class ShiftDetector:
    """Measurements (galaxy, feature) of the galaxies of a fit, and of their brightened copies."""

    galaxies: np.ndarray
    twins: np.ndarray
    feature_names: tuple[str, ...] = FEATURES

    @classmethod
    def from_stamps(cls, *parts: np.ndarray) -> ShiftDetector:
        """Return the detector of these arrays of stamps."""
        stride = -(-sum(map(len, parts)) // MAX_GALAXIES)
        stamps = np.concatenate([part[::stride] for part in parts if len(part)])
        copies = [
            brighten_stamp(stamp, BRIGHTNESS_FACTORS[i % len(BRIGHTNESS_FACTORS)])
            for i, stamp in enumerate(stamps)
        ]
        return cls(measure_morphology(stamps), measure_morphology(np.array(copies)))

    def compute_pvalues(self, morphology: np.ndarray) -> np.ndarray:
        """Return the fraction of reference galaxies that score at least as high as each row of features."""
        reference_scores = self._held_out_scores
        distances, _ = self._tree.query(morphology @ self._whitening, np.arange(self._neighbour_count) + 1)
        return (len(reference_scores) + 1 - np.searchsorted(reference_scores, distances.mean(1))) / (
            len(reference_scores) + 1
        )

    def test_batch(self, morphology: np.ndarray) -> BatchShift:
        """Return the Kolmogorov-Smirnov test of the feature that differs most, times their number."""
        from scipy.stats import ks_2samp

        tests = ks_2samp(morphology, self.galaxies, method="asymp")
        feature_index = int(tests.statistic.argmax())
        direction = "lower" if tests.statistic_sign[feature_index] > 0 else "higher"
        return BatchShift(
            min(float(tests.pvalue[feature_index]) * len(self.feature_names), 1.0),
            f"{direction} {self.feature_names[feature_index]}",
            float(np.mean(self.compute_pvalues(morphology) <= FLAG_LEVEL)),
        )

    @property
    def _neighbour_count(self) -> int:
        return min(NEIGHBOUR_COUNT, 2 * len(self.galaxies) - 2)

    @cached_property
    def _reference(self) -> np.ndarray:
        return np.concatenate([self.galaxies, self.twins]).astype(np.float64)

    @cached_property
    def _whitening(self) -> np.ndarray:
        std = np.maximum(self._reference.std(0), MIN_STD)
        variances, axes = np.linalg.eigh(np.cov((self._reference / std).T))
        return axes / np.sqrt(variances + SHRINKAGE) / std[:, None]

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self._reference @ self._whitening)

    @cached_property
    def _held_out_scores(self) -> np.ndarray:
        """Each galaxy's score with itself and its copy left out, as a new galaxy's would be; sorted."""
        count = len(self.galaxies)
        distances, rows = self._tree.query(self._tree.data[:count], self._neighbour_count + 2)
        distances[rows % count == np.arange(count)[:, None]] = np.inf
        return np.sort(np.sort(distances)[:, : self._neighbour_count].mean(1))
