"""Plots of a comparison. Each draws on ``ax``, and uses pyplot only if that is None."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import AsinhLocator, NullFormatter
from scipy.stats import rankdata

from bnnrg.compare import Comparison, SummaryRow, summarize_results
from bnnrg.compare.differences import MAX_DIFFERENCES
from bnnrg.compare.plan import MAIN_GROUP
from bnnrg.compare.summary import SCORE_LABELS, find_row
from bnnrg.errors import InputError, get_option
from bnnrg.reports.plots import RELIABILITY_AXIS_LABELS, format_reliability_axes
from bnnrg.reports.style import GREY, add_legend, format_label, get_axes, list_styles

RANK_BIN_COUNT = 8
TICK_LABEL_WIDTH = 24
MAX_LINEAR_ENERGY_RANGE = 40
MAX_DEFAULT_NLL = 1.5
SWEEP_LABELS = {"ess": "ess / N", "h0": "Initial Hessian h0", "temperature": "Temperature, at a fixed prior"}


def plot_scores(comparison: Comparison, score: str = "nll", ax: Axes | None = None) -> Axes:
    """Plot each configuration's score: a dot for each run, and their mean and standard deviation.

    Parameters
    ----------
    comparison
        The result of :func:`bnnrg.compare_methods`, or some of its rows.
    score
        A score's column, such as ``"error"``, ``"uce"`` or ``"seconds"``.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    rows, x_label = _get_rows(comparison), get_option("score", score, SCORE_LABELS)
    ax = get_axes(ax)
    for index, (row, style) in enumerate(zip(rows, list_styles(len(rows)), strict=True)):
        values = row.get_scores(score)
        ax.errorbar(values.mean(), index, xerr=_compute_std(values), capsize=2, **style)
        ax.plot(
            values, np.full(len(values), index + 0.22), ".", color=style["color"], alpha=0.5, markersize=3
        )
    _label_rows(ax, rows, x_label)
    return ax


def plot_differences(
    comparison: Comparison, score: str = "nll", reference: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot each configuration's paired difference from a reference, with its 95% interval.

    Parameters
    ----------
    comparison
        The result of :func:`bnnrg.compare_methods`, or some of its rows.
    score
        ``"error"``, ``"nll"`` or ``"brier"``.
    reference
        The label or title of the configuration to subtract; by default the first.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    get_option("score", score, MAX_DIFFERENCES)
    rows, differences = _get_rows(comparison), comparison.compute_differences(reference)
    items = {item.title: item for item in differences.itertuples() if item.score == score}
    ax, reference_row = get_axes(ax), find_row(rows, reference)
    for index, (row, style) in enumerate(zip(rows, list_styles(len(rows)), strict=True)):
        if item := items.get(row.title):
            ax.hlines(index, item.low, item.high, color=style["color"])
        if item or row is reference_row:
            ax.plot(item.difference if item else 0, index, **style)
    ax.axvline(0, color=GREY, linestyle="--", linewidth=0.8, zorder=0)
    _label_rows(ax, rows, f"Paired difference in {SCORE_LABELS[score].replace('Error', 'error')}")
    return ax


def plot_calibration(comparison: Comparison, metric: str = "ece", ax: Axes | None = None) -> Axes:
    """Overlay reliability diagrams, each pooled over its runs. A bar is the bin's 68% Wilson interval.

    Parameters
    ----------
    comparison
        The result of :func:`bnnrg.compare_methods`, or some of its rows.
    metric
        ``"ece"`` for accuracy against confidence, or ``"uce"`` for error against entropy.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    get_option("metric", metric, RELIABILITY_AXIS_LABELS)
    rows, entries, min_predicted, max_observed = _get_rows(comparison), [], 1.0, 0.0
    ax = get_axes(ax)
    for row, style in zip(rows, list_styles(len(rows)), strict=True):
        predicted, observed, low, high = _pool_bins(row, metric)
        ax.vlines(predicted, low, high, color=style["color"], alpha=0.5, linewidth=0.7)
        entries.append((ax.plot(predicted, observed, clip_on=False, **style)[0], row.title))
        min_predicted, max_observed = min(min_predicted, predicted.min()), max(max_observed, high.max())
    format_reliability_axes(ax, metric, min_predicted, max_observed)
    add_legend(ax, entries, is_above=True)
    return ax


def plot_learning_curves(comparison: Comparison, ax: Axes | None = None) -> Axes:
    """Overlay the validation NLL of single draws against time: the runs' mean and standard deviation.

    Parameters
    ----------
    comparison
        The result of :func:`bnnrg.compare_methods`, or some of its rows.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    rows, entries, final_values = _get_rows(comparison), [], [0.0]
    ax = get_axes(ax)
    for row, style in zip(rows, list_styles(len(rows)), strict=True):
        if not (curves := [result.curve for result in row.results if result.curve.nll]):
            continue
        # Runs are aligned by the fraction of their steps, because their times vary with the machine's load.
        progress = np.linspace(0, 1, max(len(curve.nll) for curve in curves))
        seconds, nll = (
            np.array([np.interp(progress, np.linspace(0, 1, len(values)), values) for values in series])
            for series in ([curve.seconds for curve in curves], [curve.nll for curve in curves])
        )
        x, y, std = seconds.mean(0), nll.mean(0), _compute_std(nll)
        ax.fill_between(x, y - std, y + std, color=style["color"], alpha=0.2, linewidth=0)
        entries.append((ax.plot(x, y, markevery=[-1], **style)[0], row.title))
        final_values.append(np.nanmax(y[len(y) // 2 :], initial=0))
    y_max = min(ax.get_ylim()[1], max(MAX_DEFAULT_NLL, 1.1 * max(final_values)))
    ax.set(xlabel="Wall time (s)", ylabel="Validation NLL of single draws", ylim=(0, y_max))
    _scale_x_axis(ax, ax.dataLim.intervalx, min_log_ratio=30)
    add_legend(ax, entries)
    return ax


def plot_shift_detection(comparison: Comparison, ax: Axes | None = None) -> Axes:
    """Plot the AUROC for each shifted set: of the energy score (filled) and of the shift p-value (open).

    Parameters
    ----------
    comparison
        The result of :func:`bnnrg.compare_methods`, or some of its rows.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    rows, entries = _get_rows(comparison), []
    if not (names := list(rows[0].results[0].auroc)):
        raise InputError("the comparison has no shifted set; pass shifted=[...] to compare_methods")
    ax, offsets = get_axes(ax), iter(np.linspace(-0.4, 0.4, 2 * len(names) + 2)[1:-1])
    for name, style in zip(names, list_styles(len(names)), strict=True):
        for field_name, score_name, face in ("auroc", "energy", None), ("pvalue_auroc", "p-value", "white"):
            values = [
                np.array([vars(run)[field_name].get(name, np.nan) for run in row.results]) for row in rows
            ]
            marker_style: dict[str, Any] = {**style, "linestyle": "", "markerfacecolor": face}
            artist = ax.errorbar(
                list(map(np.mean, values)),
                np.arange(len(rows)) + next(offsets),
                xerr=list(map(_compute_std, values)),
                **marker_style,
            )
            entries.append((artist, f"{name}: {score_name}"))
    ax.axvline(0.5, color=GREY, linestyle="--", linewidth=0.8, zorder=0)
    ax.set_xlim(-0.03, 1.03)
    _label_rows(ax, rows, "AUROC")
    add_legend(ax, entries, is_above=True)
    return ax


def plot_energy_histogram(comparison: Comparison, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot the paper's Figure 1: each data set's energy scores, for the run of lowest validation error.

    Parameters
    ----------
    comparison
        The result of :func:`bnnrg.compare_methods`, or some of its rows.
    label
        The label or title of one configuration; by default the first.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    row = find_row(_get_rows(comparison), label)
    ax, energies, entries = get_axes(ax), row.best_result.energy, []
    minimum, maximum = min(map(min, energies.values())), max(map(max, energies.values())) + 1e-3
    edges = np.linspace(minimum, maximum, 31)
    ax.locator_params("x", nbins=5)
    if maximum - minimum > MAX_LINEAR_ENERGY_RANGE:
        edges = np.sinh(np.linspace(np.arcsinh(minimum), np.arcsinh(maximum), 31))
        ax.set_xscale("asinh")
        # The default locator, with ticks at powers of ten, can give a single tick.
        ax.xaxis.set_major_locator(AsinhLocator(1, numticks=6, base=0))
        ax.xaxis.set_major_formatter("{x:g}")
    # A shifted set has the same colour as in plot_shift_detection.
    colours = ["#444444", *(style["color"] for style in list_styles(len(energies) - 1))]
    for (name, values), colour in zip(energies.items(), colours, strict=True):
        percentages = 100 / len(values) * np.histogram(np.clip(values, edges[0], edges[-1]), edges)[0]
        entries.append((ax.stairs(percentages, edges, fill=True, color=colour, alpha=0.55), name))
    ax.set(title=format_label(row.title, 32), xlabel="Energy", ylabel="Fraction of the set (%)")
    ax.legend(*zip(*((artist, format_label(name)) for artist, name in entries), strict=True), frameon=False)
    return ax


def plot_chain_trace(comparison: Comparison, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot the log density along each chain of a sampler's run of lowest validation error.

    Parameters
    ----------
    comparison
        The result of :func:`bnnrg.compare_methods`, or some of its rows.
    label
        The label or title of one sampler; by default the first.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    row, trace = _find_trace(comparison, label)
    ax, draw_numbers = get_axes(ax), np.linspace(1, row.best_result.settings["draws"], trace.shape[1])
    for chain, style in zip(trace, list_styles(len(trace)), strict=True):
        ax.plot(draw_numbers, chain, color=style["color"], linewidth=1)
    ax.set(title=format_label(row.title), xlabel="Draw", ylabel="Log density - mean")
    return ax


def plot_chain_ranks(comparison: Comparison, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot histograms of each chain's ranks of the log density. They are flat if the chains mix.

    Parameters
    ----------
    comparison
        The result of :func:`bnnrg.compare_methods`, or some of its rows.
    label
        The label or title of one sampler; by default the first.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    _, trace = _find_trace(comparison, label)
    ax, ranks = get_axes(ax), rankdata(trace).reshape(trace.shape) / trace.size
    for chain_ranks, style in zip(ranks, list_styles(len(trace)), strict=True):
        ax.stairs(*np.histogram(chain_ranks, RANK_BIN_COUNT, (0, 1)), color=style["color"], linewidth=1.3)
    ax.axhline(trace.shape[1] / RANK_BIN_COUNT, color=GREY, linestyle="--", linewidth=0.8)
    ax.set(xlabel="Rank among all chains", ylabel="Draws")
    return ax


def plot_grid(comparison: Comparison, setting: str, score: str = "nll", ax: Axes | None = None) -> Axes:
    """Overlay each method's score against a setting: the runs' mean and standard deviation.

    A cross marks a value at which a run has not converged.

    Parameters
    ----------
    comparison
        The result of :func:`bnnrg.compare_methods`, or some of its rows.
    setting
        A name in the comparison's grid, or one of the script's sweeps.
    score
        A score's column, such as ``"error"``, ``"uce"`` or ``"seconds"``.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    y_label = get_option("score", score, SCORE_LABELS)
    sweep_rows = comparison.group_runs(setting)
    rows = sweep_rows or [row for row in _get_rows(comparison) if setting in row.results[0].run.settings]
    if not rows:
        raise InputError(f"no completed run of the comparison varies the setting {setting!r}")
    values = [row.results[0].run.settings[setting] for row in rows]
    is_numeric = all(type(value) in (int, float) for value in values)
    points = list(zip(values if is_numeric else map(format_label, map(str, values)), rows, strict=True))
    lines, entries = _group_lines(points, setting, is_numeric), []
    ax = get_axes(ax)
    for (title, line), style in zip(lines.items(), list_styles(len(lines)), strict=True):
        x, scores = [value for value, _ in line], [row.get_scores(score) for _, row in line]
        means = list(map(np.mean, scores))
        entries.append((ax.errorbar(x, means, list(map(_compute_std, scores)), capsize=2, **style), title))
        for (value, row), mean in zip(line, means, strict=True):
            if any(result.diagnostics.warnings for result in row.results):
                ax.plot(value, mean, "x", color="black", markersize=7, zorder=3)
    ax.set(xlabel=SWEEP_LABELS[setting] if sweep_rows else format_label(setting), ylabel=y_label)
    if is_numeric:
        _scale_x_axis(ax, values, min_log_ratio=10)
    add_legend(ax, entries)
    return ax


def _group_lines(points: list[tuple[Any, SummaryRow]], setting: str, is_sorted: bool) -> dict[str, list[Any]]:
    """Return the ``points`` (value, row) by the title that their rows have without ``setting``."""
    results = []
    for _, row in points:
        first = row.results[0]
        run = replace(
            first.run,
            label=first.run.label if first.run.group == MAIN_GROUP else first.run.method,
            settings={name: value for name, value in first.run.settings.items() if name != setting},
            group=MAIN_GROUP,
        )
        results.append(
            replace(first, run=run, configuration="any", diagnostics=replace(first.diagnostics, warnings=()))
        )
    titles = {id(result): row.title for row in summarize_results(results) for result in row.results}
    lines = defaultdict(list)
    for result, point in zip(results, points, strict=True):
        lines[titles[id(result)]].append(point)
    return {
        title: sorted(line, key=lambda point: point[0] if is_sorted else 0) for title, line in lines.items()
    }


def _get_rows(comparison: Comparison) -> list[SummaryRow]:
    if not isinstance(comparison, Comparison):
        raise InputError(f"comparison must be a result of compare_methods, not {type(comparison).__name__}")
    if not (rows := comparison.group_runs()):
        raise InputError("the comparison has no completed run")
    return rows


def _find_trace(comparison: Comparison, label: str | None) -> tuple[SummaryRow, np.ndarray]:
    if not (rows := [row for row in _get_rows(comparison) if row.best_result.trace]):
        raise InputError("the comparison has no completed run of a sampler")
    row = find_row(rows, label)
    return row, np.array(row.best_result.trace)


def _pool_bins(row: SummaryRow, metric: str) -> tuple[np.ndarray, ...]:
    """Return the predicted and observed values of the bins that are not empty, and the latter's bounds."""
    fractions, predicted, observed = np.stack([result.calibration[metric] for result in row.results], 1)
    counts = fractions * [[len(result.probs)] for result in row.results]
    is_used = counts.sum(0) > 0
    predicted, observed = (
        np.average(values[:, is_used], 0, counts[:, is_used]) for values in (predicted, observed)
    )
    class_count = len(row.results[0].probs[0])
    scale = class_count / (class_count - 1) if metric == "uce" else 1
    # Seeds score the same galaxies, so they do not add to a bin's count.
    n = np.maximum(counts.sum(0)[is_used] / len({result.run.seed for result in row.results}), 1)
    rate = (observed / scale).clip(0, 1)
    centre, margin = (n * rate + 0.5) / (n + 1), np.sqrt(n * rate * (1 - rate) + 0.25) / (n + 1)
    return predicted, observed, scale * (centre - margin), scale * (centre + margin)


def _compute_std(values: np.ndarray) -> Any:
    """Return the standard deviation over the first axis; NaN, which draws no bar, for a single run."""
    return values.std(0, ddof=1) if len(values) > 1 else values[0] * np.nan


def _label_rows(ax: Axes, rows: Sequence[SummaryRow], x_label: str) -> None:
    ax.set_yticks(range(len(rows)), [format_label(row.title, TICK_LABEL_WIDTH) for row in rows])
    ax.set(xlabel=x_label, ylim=(len(rows) - 0.5, -0.5))


def _scale_x_axis(ax: Axes, values: Any, min_log_ratio: float) -> None:
    """Use a logarithmic axis if the positive ``values`` span at least the factor ``min_log_ratio``."""
    if 0 < min(values) * min_log_ratio <= max(values):
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_formatter(NullFormatter())
