"""A posterior's scores on labelled galaxies, each with an interval."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bnnrg.classifier.posterior import ClassifierPosterior
from bnnrg.classifier.prediction import Prediction
from bnnrg.classifier.usage import Usage
from bnnrg.datasets import Dataset
from bnnrg.datasets.dataset import convert_to_dataset
from bnnrg.datasets.identity import GalaxyIdentities
from bnnrg.display import render_fragment, render_gallery, render_table
from bnnrg.errors import InputError
from bnnrg.metrics.intervals import compute_error_interval
from bnnrg.metrics.report import Score, compute_scores
from bnnrg.posterior.posterior import DEFAULT_DRAWS, Posterior

LABELS: dict[str, str] = {
    "error": "Error (%)",
    "balanced_error": "Balanced error (%)",
    "nll": "NLL",
    "brier": "Brier",
    "ece": "ECE (%)",
    "uce": "UCE (%)",
}
PERCENT_SCORES = "error", "balanced_error", "ece", "uce"


@dataclass(frozen=True, repr=False)
class Evaluation(Mapping[str, float]):
    """Scores by name: ``error``, ``balanced_error``, ``ece`` and ``uce`` in per cent, ``nll`` and ``brier``.

    ``intervals`` are 95% intervals for the sampling of the galaxies. They leave out the
    variation between training seeds.
    """

    scores: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    dataset: Dataset
    """The galaxies that were scored, in the order of ``prediction``."""
    notes: tuple[str, ...]
    """What a reader must know before quoting the scores."""
    prediction: Prediction

    def __getitem__(self, name: str) -> float:
        return self.scores[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.scores)

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def data_name(self) -> str:
        return self.dataset.name

    @property
    def sources(self) -> int:
        return len(self.dataset)

    @property
    def labels(self) -> np.ndarray:
        """Each scored galaxy's index in ``prediction.class_names``."""
        return self.dataset.map_labels(self.prediction.class_names)

    @property
    def confusion_matrix(self) -> np.ndarray:
        """(true class, predicted class): galaxy counts, in the order of ``prediction.class_names``."""
        matrix = np.zeros((len(self.prediction.class_names),) * 2, int)
        np.add.at(matrix, (self.labels, self.prediction.labels), 1)
        return matrix

    @property
    def precision(self) -> dict[str, Score]:
        """For each class, the percentage of the galaxies predicted as that class that are labelled so."""
        return self._compute_class_scores(self.confusion_matrix.sum(0))

    @property
    def recall(self) -> dict[str, Score]:
        """For each class, the percentage of its galaxies that are predicted as that class."""
        return self._compute_class_scores(self.confusion_matrix.sum(1))

    @property
    def error_rows(self) -> np.ndarray:
        """The rows of ``dataset`` that are misclassified, the most confident first."""
        rows = np.flatnonzero(self.prediction.labels != self.labels)
        return rows[np.argsort(-self.prediction.probs[rows].max(1), kind="stable")]

    def format_error_caption(self, row: int) -> str:
        """Return the label and the predicted class of ``row``, with that class's probability."""
        names, prediction = self.prediction.class_names, self.prediction
        probability = prediction.probs[row].max()
        return f"{names[self.labels[row]]} as {names[prediction.labels[row]]}, p = {probability:.2f}"

    def format_class_rows(self) -> list[list[str]]:
        """Return a header, and each class's row of the confusion matrix, precision and recall, as text."""

        def format_score(score: Score) -> str:
            low, high = score.interval
            return "undefined" if math.isnan(score.value) else f"{score.value:.1f} ({low:.1f} to {high:.1f})"

        names, precision, recall = self.prediction.class_names, self.precision, self.recall
        return [["Label", *(f"As {name}" for name in names), "Precision (%)", "Recall (%)"]] + [
            [name, *map(str, counts), format_score(precision[name]), format_score(recall[name])]
            for name, counts in zip(names, self.confusion_matrix, strict=True)
        ]

    def format_rows(self) -> list[tuple[str, str, str]]:
        """Return each score's label, value and interval, as text."""
        rows = []
        for name, label in LABELS.items():
            digits = 2 if name in PERCENT_SCORES else 3
            value, low, high = (f"{x:.{digits}f}" for x in (self[name], *self.intervals[name]))
            rows.append(
                (label, "undefined", "") if math.isnan(self[name]) else (label, value, f"{low} to {high}")
            )
        return rows

    def to_dict(self) -> dict[str, Any]:
        """Convert to types that JSON can encode.

        Returns
        -------
        dict
            The scores, ``intervals``, ``data``, ``sources``, ``draws`` and ``notes``; ``class_names``,
            ``confusion_matrix``, ``precision`` and ``recall``; and the ids of the ``misclassified``
            galaxies. An undefined score and its interval are None.
        """
        undefined = dict.fromkeys(name for name, value in self.items() if math.isnan(value))
        context = {"data": self.data_name, "sources": self.sources, "draws": len(self.prediction.logits)}
        return {
            **self.scores,
            **undefined,
            "intervals": {**self.intervals, **undefined},
            **context,
            "notes": self.notes,
            "class_names": self.prediction.class_names,
            "confusion_matrix": self.confusion_matrix.tolist(),
            **{
                key: {
                    name: None if math.isnan(score.value) else score.value for name, score in scores.items()
                }
                for key, scores in (("precision", self.precision), ("recall", self.recall))
            },
            "misclassified": self.dataset.ids[self.error_rows].astype(str).tolist(),
        }

    def __repr__(self) -> str:
        rows = [("", "Value", "95% interval"), *self.format_rows()]
        class_rows = self.format_class_rows()
        widths = [max(map(len, column)) for column in zip(*class_rows, strict=True)]
        return "\n".join(
            [
                self._format_title(),
                *(f"{label:<18}{value:>9}   {interval}" for label, value, interval in rows),
                "",
                *("   ".join(map(str.ljust, cells, widths, strict=True)).rstrip() for cells in class_rows),
                *self.notes,
            ]
        )

    def _repr_html_(self) -> str:
        header, *class_rows = self.format_class_rows()
        return render_fragment(
            self._format_title(),
            render_table(("Score", "Value", "95% interval"), self.format_rows()),
            render_table(
                header, class_rows, "The confusion matrix, and each class's scores with 95% intervals:"
            ),
            self.render_error_gallery(),
            notes=self.notes,
        )

    def render_error_gallery(self, max_count: int = 12) -> str:
        """Return HTML with the images and ids of up to ``max_count`` of the most confident errors."""
        rows = self.error_rows[:max_count]
        return render_gallery(
            self.dataset.images[rows],
            [f"{self.format_error_caption(row)}\n{self.dataset.ids[row]}" for row in rows],
            f"{len(rows)} of the {len(self.error_rows)} errors, the most confident first:",
        )

    def _format_title(self) -> str:
        return f"{self.sources} images of {self.data_name}, {len(self.prediction.logits)} draws"

    def _compute_class_scores(self, totals: np.ndarray) -> dict[str, Score]:
        """Return the diagonal of the confusion matrix in per cent of ``totals``; NaN where a total is 0."""
        scores = dict.fromkeys(self.prediction.class_names, Score(math.nan, (math.nan, math.nan)))
        for name, count, total in zip(scores, self.confusion_matrix.diagonal(), totals, strict=True):
            if total:
                low, high = compute_error_interval(count, total)
                scores[name] = Score(float(100 * count / total), (100 * low, 100 * high))
        return scores


def evaluate(posterior: Any, data: Any, draws: int = DEFAULT_DRAWS, seed: int = 0) -> Evaluation:
    """Score a classifier on labelled galaxies.

    Each galaxy counts once. Those that the posterior was trained or calibrated on are left out, unless
    there are no others.

    Parameters
    ----------
    posterior
        A classifier's posterior, or a survey posterior.
    data
        A labelled :class:`Dataset`, or ``(images, labels)``.
    draws
        The number of draws of the weights.
    seed
        The same seed gives the same draws.

    Returns
    -------
    Evaluation
        The scores, their intervals, and notes on what was left out.
    """
    if isinstance(posterior, Posterior) and not isinstance(posterior, ClassifierPosterior):
        raise InputError("evaluate scores classifiers; for other models use predict or to_arviz")
    dataset = convert_to_dataset(data, posterior.class_names)
    if not isinstance(posterior, ClassifierPosterior) and (held_out := posterior.predict_held_out(dataset)):
        note = "These galaxies were trained on, so each is scored by cross-validation."
        return _score_prediction(held_out[0], held_out[1], [*posterior.notes, note])
    dataset, notes = _select_galaxies(posterior, dataset)
    if posterior.provenance.name != dataset.name:
        notes.insert(0, f"The posterior was fitted to {posterior.provenance.name}.")
    return _score_prediction(posterior.predict(dataset, draws, seed), dataset, [*posterior.notes, *notes])


def _score_prediction(prediction: Prediction, dataset: Dataset, notes: list[str]) -> Evaluation:
    labels = dataset.map_labels(prediction.class_names)
    if missing := [name for label, name in enumerate(prediction.class_names) if label not in labels]:
        notes.append(f"No galaxy of {', '.join(missing)} was scored, so the balanced error is undefined.")
    scores, intervals = {}, {}
    for name, (value, (low, high)) in compute_scores(prediction.logits, labels).items():
        unit = 100 if name in PERCENT_SCORES else 1
        scores[name], intervals[name] = unit * value, (unit * low, unit * high)
    return Evaluation(scores, intervals, dataset, tuple(notes), prediction)


def _select_galaxies(posterior: ClassifierPosterior, data: Dataset) -> tuple[Dataset, list[str]]:
    """Return the galaxies to score, and notes on the others."""
    dataset, notes = data.select_untargeted(), []
    dataset.get_labels()
    if targeted_count := len(data) - len(dataset):
        notes.append(
            f"{targeted_count} more were selected for their difficulty or lack a class, and are left out."
        )
    usages = posterior.match_usages(dataset)
    # Conformal calibration changes no probability, so those galaxies are the next best to new ones.
    max_usage = usages.min() if usages.min() <= Usage.CONFORMAL else Usage.TRAINING
    for verb, rows in (
        ("trained", usages == Usage.TRAINING),
        ("calibrated", np.isin(usages, [Usage.CONFORMAL, Usage.TEMPERATURE])),
    ):
        if excluded_count := np.sum(rows & (usages > max_usage)):
            notes.append(f"{excluded_count} images were {verb} on, and are left out.")
        if max_usage == Usage.TRAINING and rows.any():
            notes.append(f"{rows.sum()} of these images were {verb} on, so the scores are too good.")
    if max_usage == Usage.CONFORMAL:
        notes.append("The scored images calibrated the conformal sets, which changes no score.")
    dataset = dataset[usages <= max_usage]
    is_first_copy = GalaxyIdentities.from_dataset(dataset).find_first_copies()
    if copy_count := np.sum(~is_first_copy):
        notes.append(f"{copy_count} images repeat a galaxy, and are left out.")
    return dataset[is_first_copy], notes
