"""The prediction stage of ``classify``: from a shard of stamps to the values of the output columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from scipy.special import softmax

from bnnrg.classifier.prediction import Prediction
from bnnrg.classifier.shift import FLAG_LEVEL
from bnnrg.errors import InputError, get_option
from bnnrg.galaxies.posterior import SurveyPosterior
from bnnrg.images.flags import Flags
from bnnrg.survey.extraction import StampShard
from bnnrg.survey.posterior_reference import AnyPosterior, PosteriorReference
from bnnrg.survey.shards import SourceRecords
from bnnrg.survey.tables import COLUMN_PREFIX


@dataclass(frozen=True)
class PredictionRecords(SourceRecords):
    """The prediction for each source. Values are NaN or "" for a source that has no stamp."""

    flags: np.ndarray
    predicted_classes: np.ndarray
    probabilities: np.ndarray
    """Shape (source, class, 3): the mean, and the lower and upper bounds of the credible interval."""
    entropy: np.ndarray
    mutual_information: np.ndarray
    energy: np.ndarray
    shift_pvalues: np.ndarray
    conformal_sets: np.ndarray
    shape_features: np.ndarray
    """The shift detector's measurements, of shape (source, feature)."""

    def build_columns(self, class_names: tuple[str, ...], is_too_large: np.ndarray) -> dict[str, np.ndarray]:
        """Return the ``bnn_`` columns by name. ``is_too_large`` sets that flag for additional sources."""
        flags = dict(zip(Flags._fields, self.flags.T, strict=True))
        flags["too_large"] = flags["too_large"] | is_too_large
        columns = {
            "status": self.statuses,
            "class": self.predicted_classes,
            **build_probability_columns(self.probabilities, class_names),
            "entropy": self.entropy,
            "mutual_information": self.mutual_information,
            "energy": self.energy,
            "shift_pvalue": self.shift_pvalues,
            "conformal_set": self.conformal_sets,
            "snr": self.quality[:, 0].astype(np.float32),
            "valid_fraction": self.quality[:, 1].astype(np.float32),
            **flags,
            "clean": self.is_ok & ~self.flags.any(1) & ~is_too_large & (self.shift_pvalues > FLAG_LEVEL),
            "image": self.image_names,
        }
        return {COLUMN_PREFIX + name: np.ascontiguousarray(values) for name, values in columns.items()}


@dataclass(frozen=True)
class PredictionShard(PredictionRecords):
    """The predictions for one batch."""

    count_moments: np.ndarray
    """Shape (2, draw, class): the mean and variance of each class's count, given each posterior draw."""


@dataclass(frozen=True)
class PredictionTask:
    """Predicts the classes of a shard of stamps, on the JAX device of the calling process."""

    posterior: PosteriorReference
    draw_count: int
    seed: int
    coverage: float
    log_prior_ratio: np.ndarray

    def __call__(self, stamps: StampShard) -> PredictionShard:
        def expand_rows(values: np.ndarray) -> np.ndarray:
            fill_value, dtype = ("", values.dtype) if values.dtype.kind == "U" else (np.nan, np.dtype("f4"))
            expanded = np.full((len(stamps.rows), *values.shape[1:]), fill_value, dtype)
            expanded[stamps.is_ok] = values
            return expanded

        prediction = self.posterior.load_posterior().predict(stamps.pixels, self.draw_count, self.seed)
        classes = self.summarise_prediction(prediction)
        class_names, draws = np.array(prediction.class_names), classes["draws"].swapaxes(0, 1)
        return PredictionShard(
            **{field.name: vars(stamps)[field.name] for field in fields(SourceRecords)},
            flags=stamps.flags,
            predicted_classes=expand_rows(class_names[classes["probabilities"][..., 0].argmax(1)]),
            probabilities=expand_rows(classes["probabilities"]),
            entropy=expand_rows(classes["entropy"]),
            mutual_information=expand_rows(classes["mutual_information"]),
            energy=expand_rows(classes["energy"]),
            shift_pvalues=expand_rows(classes["shift_pvalue"]),
            conformal_sets=expand_rows(format_conformal_sets(classes["conformal_set"], class_names)),
            shape_features=expand_rows(classes["features"]),
            count_moments=compute_count_moments(draws),
        )

    def list_settings(self) -> list[Any]:
        """Return the JSON-serialisable values that determine the result."""
        return [
            self.posterior.digest,
            self.draw_count,
            self.seed,
            self.coverage,
            self.log_prior_ratio.tolist(),
        ]

    def summarise_prediction(self, prediction: Prediction) -> dict[str, np.ndarray]:
        """Return arrays with an element for each source, under the names of the fields of a galaxy record."""
        reweighted = replace(prediction, logits=prediction.logits + self.log_prior_ratio)
        # Class-conditional coverage holds for any class frequencies, so the sets ignore the class prior.
        is_calibrated = prediction.conformal is not None
        masks = prediction.sets(self.coverage) if is_calibrated else np.ones(prediction.probs.shape, bool)
        return {
            "probabilities": np.stack([reweighted.probs, *reweighted.interval()], -1),
            "entropy": reweighted.entropy,
            "mutual_information": reweighted.mutual_information,
            "energy": prediction.energy,
            "shift_pvalue": prediction.shift_pvalue,
            "conformal_set": masks,
            "features": prediction.morphology,
            "draws": softmax(reweighted.logits.astype(np.float64), -1).swapaxes(0, 1),
        }


def compute_count_moments(draws: np.ndarray) -> np.ndarray:
    """Return the mean and the variance of each class's count, given probabilities (draw, source, class)."""
    return np.stack([draws.sum(1), (draws * (1 - draws)).sum(1)])


def format_conformal_sets(masks: np.ndarray, class_names: Sequence[str] | np.ndarray) -> np.ndarray:
    """Return the names of the classes in each row of ``masks``, separated by ``|``."""
    distinct_masks, indices = np.unique(masks, axis=0, return_inverse=True)
    return np.array(["|".join(np.array(class_names)[mask]) for mask in distinct_masks], str)[indices]


def build_probability_columns(probabilities: np.ndarray, class_names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return each class's mean probability and the bounds of its interval, by name without the prefix."""
    return {
        f"p_{name}{suffix}": probabilities[:, class_index, index]
        for class_index, name in enumerate(class_names)
        for index, suffix in enumerate(["", "_low", "_high"])
    }


def compute_log_prior_ratio(posterior: AnyPosterior, class_prior: Mapping[str, float] | None) -> np.ndarray:
    """Return the logit offsets that replace the training class frequencies with ``class_prior``.

    The classes that it names divide their total frequency in its proportions, and the others keep theirs.
    """
    names = posterior.class_names
    if class_prior is None:
        return np.zeros(len(names), np.float32)
    indices = [get_option("class", name, {name: i for i, name in enumerate(names)}) for name in class_prior]
    weights = list(class_prior.values())
    if len(weights) < 2 or not all(
        isinstance(weight, int | float | np.number) and 0 < weight < np.inf for weight in weights
    ):
        raise InputError(
            f"class_prior needs a positive number for each of {', '.join(names)}, or for at least two of "
            f"them, not {class_prior}"
        )
    counts = (
        posterior.class_counts
        if isinstance(posterior, SurveyPosterior)
        else posterior.provenance.class_counts
    )
    counts, prior, offsets = (
        np.maximum(counts, 1)[indices],
        np.array(weights, float),
        np.zeros(len(names), np.float32),
    )
    offsets[indices] = np.log(prior / prior.sum() / (counts / counts.sum()))
    return offsets
