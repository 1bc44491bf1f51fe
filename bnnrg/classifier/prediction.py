"""The summaries of a posterior's logits. This module does not import JAX, which is slow to start."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import entr, logsumexp, softmax

from bnnrg.classifier.shift import BatchShift, ShiftDetector
from bnnrg.display import render_fragment, render_table
from bnnrg.errors import InputError
from bnnrg.metrics.conformal import compute_conformal_sets

SOURCES_PER_SUMMARY = 256
DISPLAY_ROW_COUNT = 10
DEFAULT_COVERAGE = 0.95


@dataclass(frozen=True)
class CalibrationSet:
    """Held-out galaxies' labels, and the probability that the posterior gave to each."""

    probs: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True, repr=False, eq=False)
class Prediction:
    """What a posterior says about each source."""

    logits: np.ndarray
    """(draw, source, class)"""
    class_names: tuple[str, ...]
    morphology: np.ndarray
    """(source, feature): the morphology from which the shift score is computed."""
    detector: ShiftDetector
    conformal: CalibrationSet | None = None

    @cached_property
    def probs(self) -> np.ndarray:
        """(source, class): the posterior predictive mean."""
        return self._summarise_logits(lambda logits: softmax(logits, -1).mean(0))

    @cached_property
    def entropy(self) -> np.ndarray:
        """The total uncertainty, in nats."""
        return self._summarise_logits(lambda logits: entr(softmax(logits, -1).mean(0)).sum(-1))

    @cached_property
    def mutual_information(self) -> np.ndarray:
        """The part of the entropy that more training data could remove, in nats."""
        draw_entropy = self._summarise_logits(lambda logits: entr(softmax(logits, -1)).sum(-1).mean(0))
        return np.maximum(self.entropy - draw_entropy, 0)

    @cached_property
    def energy(self) -> np.ndarray:
        """The paper's shift score; higher suggests a source unlike the training data."""
        return self._summarise_logits(lambda logits: -logsumexp(logits, -1).mean(0))

    @cached_property
    def shift_pvalue(self) -> np.ndarray:
        """The fraction of in-distribution galaxies with a shift score at least as high as each source's."""
        return self.detector.compute_pvalues(self.morphology)

    def batch_shift(self) -> BatchShift:
        """Test whether these sources as a whole differ from the training galaxies.

        Returns
        -------
        BatchShift
            The p-value, and the feature that differs most.
        """
        return self.detector.test_batch(self.morphology)

    def sets(self, coverage: float = DEFAULT_COVERAGE) -> np.ndarray:
        """Compute conformal prediction sets.

        Parameters
        ----------
        coverage
            The probability, in (0, 1), that a set holds the true class. It applies to each class separately.

        Returns
        -------
        numpy.ndarray
            (source, class): whether each class is in each source's set.
        """
        if self.conformal is None:
            raise InputError("conformal sets need held-out labels; call posterior.conformalize(data) first")
        return compute_conformal_sets(self.probs, self.conformal.probs, self.conformal.labels, coverage)

    def interval(self, mass: float = 0.9) -> np.ndarray:
        """Compute the central credible interval of each probability.

        Parameters
        ----------
        mass
            The posterior probability of the interval, in (0, 1).

        Returns
        -------
        numpy.ndarray
            (2, source, class): the lower and upper bounds.
        """
        if not 0 < mass < 1:
            raise InputError(f"mass must be between 0 and 1, not {mass!r}")
        return np.quantile(softmax(self.logits, -1), [(1 - mass) / 2, (1 + mass) / 2], 0).astype(np.float32)

    @property
    def labels(self) -> np.ndarray:
        """The index of each source's most probable class."""
        return self.probs.argmax(-1)

    def __repr__(self) -> str:
        draws, sources, _ = self.logits.shape
        return f"<Prediction: {sources} sources, {draws} draws, classes {', '.join(self.class_names)}>"

    def _repr_html_(self) -> str:
        head = replace(
            self, logits=self.logits[:, :DISPLAY_ROW_COUNT], morphology=self.morphology[:DISPLAY_ROW_COUNT]
        )
        low, high = head.interval()
        rows = [
            (
                row,
                self.class_names[label],
                f"{head.probs[row, label]:.3f}",
                f"{low[row, label]:.3f} to {high[row, label]:.3f}",
                *(
                    f"{values[row]:.3f}"
                    for values in (head.entropy, head.mutual_information, head.shift_pvalue)
                ),
            )
            for row, label in enumerate(head.labels)
        ]
        header = (
            "Source",
            "Class",
            "Probability",
            "90% interval",
            "Entropy",
            "Mutual information",
            "Shift p-value",
        )
        counts = np.bincount(self.labels, minlength=len(self.class_names))
        return render_fragment(
            repr(self).strip("<>"),
            render_table(("Class", *self.class_names), [("Sources", *counts)]),
            render_table(header, rows, f"The first {len(rows)} sources:"),
        )

    def _summarise_logits(self, summarise: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Apply ``summarise`` in double precision, to blocks of sources so that the copy stays small."""
        starts = range(0, max(self.logits.shape[1], 1), SOURCES_PER_SUMMARY)
        blocks = (self.logits[:, start : start + SOURCES_PER_SUMMARY] for start in starts)
        results = [summarise(np.nan_to_num(block, nan=np.nan).astype(float)) for block in blocks]
        return np.concatenate(results).astype(np.result_type(self.logits.dtype, np.float32))
