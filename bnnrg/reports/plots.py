"""Plots of one fit. Each draws on ``ax``, and uses pyplot only if that is None."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.ndimage import uniform_filter1d
from scipy.special import softmax

from bnnrg.classifier.evaluation import Evaluation
from bnnrg.classifier.prediction import Prediction
from bnnrg.errors import get_option
from bnnrg.metrics import error_by_coverage
from bnnrg.metrics.calibration import compute_reliability_bins
from bnnrg.posterior.posterior import Posterior
from bnnrg.reports.style import BLUE, GREY, ORANGE, format_label, get_axes
from bnnrg.settings import check_count

RELIABILITY_AXIS_LABELS = {"ece": ("Confidence", "Accuracy"), "uce": ("Scaled entropy", "Scaled error")}
HISTORY_AXIS_LABELS = {
    "loss": "Training objective",
    "validation_loss": "Validation NLL",
    "validation_error": "Validation error (%)",
    "lp": "Log density",
}
MAX_ANNOTATED_CLASSES = 12


def plot_history(posterior: Posterior, name: str = "loss", ax: Axes | None = None) -> Axes:
    """Plot one metric of a fit against the epoch, with its moving average; for a sampler, each chain's.

    Parameters
    ----------
    posterior
        The result of any method.
    name
        A key of ``posterior.history``, such as ``"validation_loss"`` or a sampler's ``"lp"``.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    series = {key: rows for key, rows in posterior.history.items() if rows.ndim <= 2 and key != "start"}
    values = get_option("metric", name, series).astype(float) * (100 if name == "validation_error" else 1)
    ax, steps = get_axes(ax), np.arange(len(values)) + 1
    if "lp" in series:
        ax.plot(steps, values, linewidth=1)
    else:
        ax.plot(steps, values, color=BLUE, alpha=0.25, linewidth=1, marker="." if len(values) < 20 else "")
        ax.plot(steps, uniform_filter1d(values, max(len(values) // 20, 1), 0, mode="nearest"), color=BLUE)
    ax.set(
        xlabel="Draw" if "lp" in series else "Epoch", ylabel=HISTORY_AXIS_LABELS.get(name, format_label(name))
    )
    ax.set_ylim(0 if name.startswith("validation") else None)
    ax.ticklabel_format(axis="y", scilimits=(-3, 4), useMathText=True)
    return ax


def plot_reliability(evaluation: Evaluation, metric: str = "ece", ax: Axes | None = None) -> Axes:
    """Plot the bins of a calibration error. The area of a point shows its fraction of the galaxies.

    Parameters
    ----------
    evaluation
        The result of :func:`bnnrg.evaluate`.
    metric
        ``"ece"`` for accuracy against confidence, or ``"uce"`` for error against entropy.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    bins = compute_reliability_bins(evaluation.prediction.logits, evaluation.labels)
    values = np.asarray(get_option("metric", metric, bins))
    ax, (fraction, predicted, observed) = get_axes(ax), values[:, values[0] > 0]
    ax.plot(predicted, observed, color=BLUE, linewidth=1)
    ax.scatter(predicted, observed, 8 + 300 * fraction, color=BLUE, clip_on=False, zorder=3)
    ax.set_title(f"{metric.upper()} {evaluation[metric]:.1f}%", pad=12)
    format_reliability_axes(ax, metric, predicted.min(), observed.max())
    return ax


def format_reliability_axes(ax: Axes, metric: str, min_predicted: float, max_observed: float) -> None:
    """Draw the diagonal, the labels and the limits of a reliability diagram of ``metric``."""
    ax.axline((1, 1), slope=1, color=GREY, linestyle="--", linewidth=0.8, zorder=0)
    x_label, y_label = RELIABILITY_AXIS_LABELS[metric]
    x_min = min(0.5, min_predicted) if metric == "ece" else 0
    ax.set(xlabel=x_label, ylabel=y_label, xlim=(x_min, 1), ylim=(0, max(1, max_observed)))


def plot_risk_coverage(evaluation: Evaluation, ax: Axes | None = None) -> Axes:
    """Plot the error among the most confident galaxies, against the fraction that is kept.

    Parameters
    ----------
    evaluation
        The result of :func:`bnnrg.evaluate`.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    ax, (fractions, errors) = get_axes(ax), error_by_coverage(evaluation.prediction.probs, evaluation.labels)
    ax.step(100 * fractions, 100 * errors, where="post", color=BLUE, clip_on=False)
    ax.set(xlabel="Most confident sources kept (%)", ylabel="Their error (%)", xlim=(0, 100), ylim=(0, None))
    return ax


def plot_confusion_matrix(evaluation: Evaluation, ax: Axes | None = None) -> Axes:
    """Plot the number of galaxies by label and predicted class. The colour is the fraction of the row.

    Parameters
    ----------
    evaluation
        The result of :func:`bnnrg.evaluate`.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    ax, counts = get_axes(ax), evaluation.confusion_matrix
    fractions = counts / counts.sum(1, keepdims=True).clip(1)
    ax.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    if len(counts) <= MAX_ANNOTATED_CLASSES:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if fractions[row, column] > 0.6 else "black"
            ax.text(column, row, str(count), ha="center", va="center", color=colour)
    names = [format_label(name) for name in evaluation.prediction.class_names]
    ax.set_xticks(range(len(names)), names, rotation=90 if len(names) > 3 else 0)
    ax.set_yticks(range(len(names)), names)
    ax.set(xlabel="Predicted class", ylabel="Label")
    return ax


def plot_probabilities(prediction: Prediction, class_name: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot each source's probability of one class and its 90% credible interval, in ascending order.

    Parameters
    ----------
    prediction
        The result of :meth:`ClassifierPosterior.predict`.
    class_name
        The class; by default the first.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    indices = {name: index for index, name in enumerate(prediction.class_names)}
    index = 0 if class_name is None else get_option("class", class_name, indices)
    ax, order = get_axes(ax), np.argsort(prediction.probs[:, index])
    low, high = prediction.interval()[:, order, index]
    ranks = np.arange(len(order)) + 1
    ax.vlines(ranks, low, high, color=BLUE, alpha=0.4, linewidth=1)
    ax.plot(ranks, prediction.probs[order, index], ".", color=BLUE, clip_on=False)
    ax.set(
        xlabel="Rank of the source", ylabel=format_label(f"p({prediction.class_names[index]})"), ylim=(0, 1)
    )
    return ax


def plot_errors(evaluation: Evaluation, count: int = 12, ax: Axes | None = None) -> Axes:
    """Plot the misclassified galaxies, the most confident first, on a square-root scale.

    Parameters
    ----------
    evaluation
        The result of :func:`bnnrg.evaluate`.
    count
        The maximum number of galaxies.
    ax
        The axes to fill; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes, which hold an inset for each galaxy.
    """
    check_count("count", count)
    ax, rows = get_axes(ax), evaluation.error_rows[:count]
    for row, cell in zip(rows, _divide_axes(ax, len(rows), 1.2), strict=True):
        title = evaluation.format_error_caption(row).replace(", p =", "\np =")
        _draw_image(ax, cell, evaluation.dataset.images[row], title, "black")
    if not len(rows):
        ax.text(0.5, 0.5, "No galaxy is misclassified.", ha="center", transform=ax.transAxes)
    return ax


def plot_gallery(evaluation: Evaluation, count: int = 12, ax: Axes | None = None) -> Axes:
    """Plot galaxies from the most certain to the least, each above a histogram of its draws' probabilities.

    Parameters
    ----------
    evaluation
        The result of :func:`bnnrg.evaluate`.
    count
        The number of galaxies.
    ax
        The axes to fill; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes, which hold two insets for each galaxy.
    """
    check_count("count", count)
    ax, prediction, labels = get_axes(ax), evaluation.prediction, evaluation.labels
    ranks = np.linspace(0, len(labels) - 1, min(count, len(labels))).round().astype(int)
    names = prediction.class_names
    for row, (x, y, width, height) in zip(
        np.argsort(prediction.entropy)[ranks], _divide_axes(ax, len(ranks), 1.7), strict=True
    ):
        colour = BLUE if prediction.labels[row] == labels[row] else ORANGE
        title = f"{names[labels[row]]} as {names[prediction.labels[row]]}"
        _draw_image(
            ax, (x, y + 0.38 * height, width, 0.62 * height), evaluation.dataset.images[row], title, colour
        )
        histogram = ax.inset_axes((x + 0.1 * width, y + 0.18 * height, 0.8 * width, 0.18 * height))
        histogram.hist(softmax(prediction.logits[:, row], -1)[:, 0], 20, range=(0, 1), color=colour)
        histogram.axvline(prediction.probs[row, 0], color="black", linewidth=1)
        histogram.set_xticks([0, 0.5, 1], ["0", format_label(f"p({names[0]})"), "1"], fontsize="small")
        histogram.set_yticks([])
        histogram.spines[["left", "top", "right"]].set_visible(False)
    return ax


def _divide_axes(ax: Axes, count: int, cell_aspect: float) -> list[tuple[float, ...]]:
    """Hide ``ax``, and return the bounds of ``count`` cells, with height / width near ``cell_aspect``."""
    ax.set_axis_off()
    column_count = min(
        max(round(math.sqrt(count * cell_aspect * ax.bbox.width / ax.bbox.height)), 1), count or 1
    )
    width, height = 1 / column_count, 1 / max(math.ceil(count / column_count), 1)
    return [
        (i % column_count * width, 1 - (i // column_count + 1) * height, width, height) for i in range(count)
    ]


def _draw_image(ax: Axes, cell: Any, image: np.ndarray, title: str, colour: str) -> None:
    x, y, width, height = cell
    inset = ax.inset_axes((x + 0.02 * width, y, 0.96 * width, 0.78 * height))
    inset.imshow(np.sqrt(image, dtype=float), cmap="magma", origin="lower")
    inset.set_title("\n".join(map(format_label, title.splitlines())), color=colour, fontsize="small", pad=2)
    inset.set_axis_off()
