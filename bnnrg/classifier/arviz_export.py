"""What a classifier adds to an ArviZ export: class probabilities, and summaries of its weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp, softmax

from bnnrg.classifier.logits import predict_logits
from bnnrg.classifier.model import Classifier
from bnnrg.datasets import Dataset
from bnnrg.errors import InputError
from bnnrg.posterior.arviz_export import ArvizExport, DrawSet
from bnnrg.posterior.latents import Values

PRIOR_DRAW_COUNT = 32
"""Each one runs the network on every image."""
DEFAULT_PROBABILITY_COUNT = 12
"""The number of galaxies in the ``posterior`` group times the number of classes, if none are named."""


def add_predictions(
    export: ArvizExport, model: Classifier, dataset: Dataset, class_names: tuple[str, ...], galaxies: Any
) -> ArvizExport:
    """Return ``export`` on the labelled ``dataset``, with ``galaxies`` (ids, a data set or None) by name."""
    labels = dataset.map_labels(class_names)
    rows = _find_rows(dataset, galaxies)

    def predict_draws(draws: DrawSet, data: Dataset) -> np.ndarray:
        model.check_inputs(inputs := data.get_inputs())
        return predict_logits(model, draws.get_draws, inputs, draws.count, export.seed)

    logits = predict_draws(export.posterior, dataset)
    if galaxies is None:
        rows = _select_uncertain_rows(logits, dataset.ids)

    def add_logits(draws: DrawSet, logits: np.ndarray) -> DrawSet:
        named_logits = predict_draws(draws, galaxies) if isinstance(galaxies, Dataset) else logits[:, rows]
        groups = {
            "posterior": {"probability": softmax(named_logits.astype(float), -1)}
            if named_logits.size
            else {},
            "predictions": {"probs": softmax(logits, -1)},
            "log_likelihood": {"labels": compute_log_likelihoods(logits, labels)},
        }
        # Given the logits, the model states the likelihood without running the network on every image.
        return replace(draws, deterministic_values={"logits": logits}, extra_groups=groups)

    return replace(
        export,
        arguments=(dataset[:1].get_inputs(), labels),
        constraint_arguments=(dataset[:1].get_inputs(),),
        posterior=add_logits(export.posterior, logits),
        prior=export.prior and add_logits(export.prior, predict_draws(export.prior, dataset)),
        dims={
            "labels": ["source"],
            "probs": ["source", "class"],
            "logits": ["source", "class"],
            "probability": ["galaxy", "class"],
        },
        coords={
            "source": dataset.ids,
            "class": list(class_names),
            "galaxy": galaxies.ids if isinstance(galaxies, Dataset) else dataset.ids[rows],
        },
    )


def summarise_weights(last_layer: Sequence[str], latents: Values, deterministic: Values) -> dict[str, Values]:
    """Return the groups of one draw: kernels' norms, scalars and the last biases; and the ``last_layer``."""
    # ArviZ plots a panel for each number, and at most 40. A kernel's norm also ignores its symmetries.
    values = {
        name: value for name, value in (latents | deterministic).items() if name.partition(".")[0] != "logits"
    }
    norms = {f"{name}.rms": jnp.sqrt(jnp.mean(value**2)) for name, value in values.items() if value.ndim > 1}
    scalars = {name: value for name, value in values.items() if value.ndim == 0}
    layer = {name: values[name] for name in last_layer if name in values}
    biases = {name: value for name, value in layer.items() if value.ndim == 1}
    return {"posterior": norms | scalars | biases, "last_layer": layer}


def compute_log_likelihoods(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return log probabilities (draw, source) of ``labels``, which keep their relative precision near 0."""
    is_label = labels[:, None] == np.arange(logits.shape[-1])
    log_odds = logsumexp(np.where(is_label, -np.inf, logits.astype(float)), -1) - logits[:, is_label]
    return -np.logaddexp(0, log_odds)


def _find_rows(dataset: Dataset, galaxies: Any) -> np.ndarray:
    """Return the first row of ``dataset`` with each of the ids ``galaxies``."""
    if galaxies is None or isinstance(galaxies, Dataset):
        return np.zeros(0, int)
    rows = {str(source_id): row for row, source_id in reversed(list(enumerate(dataset.ids)))}
    names = dict.fromkeys(map(str, np.atleast_1d(galaxies)))
    if unknown_names := [name for name in names if name not in rows]:
        raise InputError(
            f"{dataset.name} has no galaxy with the id {unknown_names[0]!r} among the exported images; "
            "pass other galaxies as a Dataset"
        )
    return np.array([rows[name] for name in names], int)


def _select_uncertain_rows(logits: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return the rows of the distinct ``ids`` whose probabilities vary most, or else are least certain."""
    rows = np.unique(ids, return_index=True)[1]
    probs = softmax(logits[:, rows], -1)
    order = np.lexsort((probs.mean(0).max(-1), -probs.var(0).sum(-1)))
    return rows[order[: DEFAULT_PROBABILITY_COUNT // logits.shape[-1]]]
