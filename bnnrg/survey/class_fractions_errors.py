"""The classifier's errors on held-out galaxies, which a classified table carries in its metadata."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from astropy.table import Table
from scipy.special import softmax

from bnnrg.detection.islands import ISLAND_THRESHOLD
from bnnrg.galaxies.schemes import ValidationSet

ERRORS_KEY = "BNN_ERRS"
SIZE_EDGES, SNR_EDGES = (2.0, 8.0), (20.0, 100.0)
"""The edges between three levels of each quantity; sizes are in beams. Saved tables depend on them."""
STRATUM_SHAPE = 3, 3
"""A stratum is one level of the size and one of the peak signal-to-noise ratio."""
STRATUM_COUNT = int(np.prod(STRATUM_SHAPE))
DEFAULT_ERROR_RATE, SMOOTHING_COUNT, MIN_STATED_RATE = 0.05, 5, 0.002


def assign_strata(sizes: np.ndarray | float, snr: np.ndarray | float) -> np.ndarray:
    """Return the stratum of each galaxy. A size or S/N of NaN has the middle level."""
    levels = [
        np.where(np.isnan(values), 1, np.digitize(values, edges))
        for values, edges in ((sizes, SIZE_EDGES), (snr, SNR_EDGES))
    ]
    return np.ravel_multi_index(tuple(levels), STRATUM_SHAPE)


def compute_stated_logits(probability_sums: np.ndarray) -> np.ndarray:
    """Return the log odds of each error that the classifier's own probabilities state.

    ``probability_sums`` (predicted class, class, ...) sums the probabilities of the galaxies with each
    prediction. A sum of a few galaxies is smoothed towards the sum over all further axes.
    """
    identity, axes = np.eye(len(probability_sums)), tuple(range(2, probability_sums.ndim))
    default_rates = np.where(identity, 1 - DEFAULT_ERROR_RATE, DEFAULT_ERROR_RATE / (len(identity) - 1))
    totals = probability_sums.sum(axes) + SMOOTHING_COUNT * default_rates
    sums = probability_sums + SMOOTHING_COUNT * np.expand_dims(totals / totals.sum(1, keepdims=True), axes)
    own_sums = np.einsum("ii...->i...", sums)[:, None]
    return np.log(np.maximum(sums / own_sums, MIN_STATED_RATE))


def remove_beam(extents: np.ndarray, snr: np.ndarray) -> np.ndarray:
    """Return extents at the island threshold, less that of a point source, as ``bnn_size`` is; in beams."""
    return np.maximum(extents - np.sqrt(np.log2(np.maximum(snr / ISLAND_THRESHOLD, 1))), 0)


@dataclass(frozen=True, eq=False)
class HeldOutErrors:
    """A confusion matrix for each stratum."""

    class_names: tuple[str, ...]
    counts: np.ndarray
    """(true class, predicted class, stratum)"""
    probability_sums: np.ndarray
    """(predicted class, class, stratum): the summed probabilities of the galaxies with each prediction."""

    @classmethod
    def create_empty(cls, class_names: Sequence[str]) -> Self:
        """Return the errors of a posterior that has no held-out galaxies."""
        return cls(tuple(class_names), *np.zeros((2, len(class_names), len(class_names), STRATUM_COUNT)))

    @classmethod
    def from_logits(
        cls,
        class_names: Sequence[str],
        logits: np.ndarray,
        labels: np.ndarray,
        sizes: np.ndarray | float = np.nan,
        snr: np.ndarray | float = np.nan,
    ) -> Self:
        """Count the predictions of ``logits`` (draw, galaxy, class) for galaxies of the true ``labels``."""
        errors, probabilities = cls.create_empty(class_names), softmax(np.asarray(logits, float), -1).mean(0)
        predictions, strata = probabilities.argmax(1), assign_strata(sizes, snr)
        np.add.at(errors.counts, (labels, predictions, strata), 1)
        np.add.at(errors.probability_sums.transpose(0, 2, 1), (predictions, strata), probabilities)
        return errors

    @classmethod
    def from_validation_set(
        cls, class_names: Sequence[str], validation: ValidationSet, log_prior_ratio: np.ndarray | float = 0
    ) -> Self:
        """Count the predictions for the held-out galaxies of a survey posterior."""
        logits, snr = validation.logits + log_prior_ratio, validation.peak_snr
        return cls.from_logits(
            class_names, logits, validation.labels, remove_beam(validation.sizes, snr), snr
        )

    @classmethod
    def from_label_probabilities(
        cls,
        class_names: Sequence[str],
        label_probabilities: np.ndarray,
        labels: np.ndarray,
        log_prior_ratio: np.ndarray,
    ) -> Self:
        """Count the predictions of a conformal calibration set, which has only the probability of each label.

        The rest of a galaxy's probability goes to each other class in turn, which is exact for two classes.
        """
        errors, class_count = cls.create_empty(class_names), len(class_names)
        identity, weights = np.eye(class_count), np.asarray(label_probabilities, float)[:, None]
        for offset in range(1, class_count):
            probabilities = (
                weights * identity[labels] + (1 - weights) * identity[(labels + offset) % class_count]
            )
            logits = np.log(probabilities.clip(1e-30)) + log_prior_ratio
            part = cls.from_logits(class_names, logits[None], labels)
            errors.counts[:] += part.counts / (class_count - 1)
            errors.probability_sums[:] += part.probability_sums / (class_count - 1)
        return errors

    @classmethod
    def from_metadata(cls, table: Table) -> Self | None:
        """Return the errors that ``table`` carries, if any."""
        if ERRORS_KEY not in table.meta:
            return None
        record = json.loads(table.meta[ERRORS_KEY])
        errors = cls.create_empty(record["classes"])
        errors.counts.flat[record["indices"]] = record["counts"]
        errors.probability_sums.flat[record["indices"]] = record["sums"]
        return errors

    def pool_levels(self, has_sizes: bool, has_snr: bool) -> Self:
        """Return the errors with all levels of each missing quantity added to its middle level."""
        arrays = np.reshape([self.counts, self.probability_sums], (2, *self.counts.shape[:2], *STRATUM_SHAPE))
        if not has_sizes:
            arrays = arrays.sum(-2, keepdims=True) * np.array([[0], [1], [0]])
        if not has_snr:
            arrays = arrays.sum(-1, keepdims=True) * np.array([0, 1, 0])
        return type(self)(self.class_names, *arrays.reshape(2, *self.counts.shape))

    def encode_json(self) -> str:
        """Return the value of the metadata key ``ERRORS_KEY``: the non-zero entries and their indices."""
        indices = np.flatnonzero(self.counts + self.probability_sums.round(3))
        counts, sums = (
            array.flat[indices].round(3).tolist() for array in (self.counts, self.probability_sums)
        )
        record = {"classes": self.class_names, "indices": indices.tolist(), "counts": counts, "sums": sums}
        return json.dumps(record, separators=(",", ":"))
