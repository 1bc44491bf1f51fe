"""Whether a field's galaxies lie outside the survey model's training data."""

import numpy as np
from scipy.special import bdtrc

from bnnrg.classifier.shift import FLAG_LEVEL, BatchShift, ShiftDetector

TOLERATED_RATE = 2 * FLAG_LEVEL


class OutlierDetector(ShiftDetector):
    """``galaxies`` are real ones as they were observed, and ``twins`` are distorted training examples.

    Every survey has its own distribution of sizes and brightnesses, and the model is trained for that. So a
    batch differs only if too many of its galaxies are outliers.
    """

    def test_batch(self, morphology: np.ndarray) -> BatchShift:
        """Return the binomial test of whether over ``TOLERATED_RATE`` of the galaxies are flagged."""
        is_flagged = self.compute_pvalues(morphology) <= FLAG_LEVEL
        outliers = morphology[is_flagged] if is_flagged.any() else morphology
        offsets = (np.median(outliers, 0) - np.median(self.galaxies, 0)) / self.galaxies.std(0)
        index = int(np.abs(offsets).argmax())
        return BatchShift(
            float(bdtrc(is_flagged.sum() - 1, len(morphology), TOLERATED_RATE)),
            f"{'lower' if offsets[index] < 0 else 'higher'} {self.feature_names[index]}",
            float(is_flagged.mean()),
        )
