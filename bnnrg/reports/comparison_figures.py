"""The layout of a comparison's figures, at the width of a journal's column or page."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from matplotlib.figure import Figure

from bnnrg.compare import Comparison, SummaryRow, plan
from bnnrg.reports import comparison_plots as plots
from bnnrg.reports.style import (
    COLUMN_INCHES,
    MAX_INNER_LEGEND_ENTRIES,
    PAGE_INCHES,
    create_panels,
    format_label,
)

LINE_INCHES = 0.15
PANEL_SCORES = "error", "nll", "uce"
FIXED_NAMES: tuple[str, ...] = "scores", "differences", "ece", "uce", "learning", "shift", "energy", "traces"


def create_figures(comparison: Comparison) -> dict[str, Figure]:
    """Return each figure that applies, by the stem of its file. Call this in ``JOURNAL_STYLE``."""
    rows = comparison.group_runs()
    figures = {
        f"sweep-{name}": _create_grid_figure(comparison, name)
        for name in plan.SWEEP_VALUES
        if comparison.group_runs(name)
    }
    if not rows:
        return figures
    figures |= {f"grid-{name}": _create_grid_figure(comparison, name) for name in list_grid_settings(rows)}
    label_lines = max(format_label(row.title, plots.TICK_LABEL_WIDTH).count("\n") + 1 for row in rows)
    row_height = 0.6 + len(rows) * LINE_INCHES * (label_lines + 0.6)
    legend_height = LINE_INCHES * sum(format_label(row.title).count("\n") + 1 for row in rows)

    def create_figure(plot: Callable[..., Any], height: float) -> Figure:
        figure, ((ax,),) = create_panels(1, 1, COLUMN_INCHES, height)
        plot(comparison, ax=ax)
        return figure

    figures["scores"], (axes,) = create_panels(1, 3, PAGE_INCHES / 3, row_height, sharey=True)
    for score, ax in zip(PANEL_SCORES, axes, strict=True):
        plots.plot_scores(comparison, score, ax)
    if len(comparison.compute_differences()):
        figures["differences"] = create_figure(plots.plot_differences, row_height)
    for metric in "ece", "uce":
        figures[metric] = create_figure(partial(plots.plot_calibration, metric=metric), 2.4 + legend_height)
    figures["learning"] = create_figure(
        plots.plot_learning_curves, 2.4 + legend_height * (len(rows) > MAX_INNER_LEGEND_ENTRIES)
    )
    if shifted_count := len(rows[0].results[0].auroc):
        height = row_height + shifted_count * (0.12 * len(rows) + 2 * LINE_INCHES)
        figures["shift"] = create_figure(plots.plot_shift_detection, height)
    figures["energy"] = _create_energy_figure(comparison, rows)
    if sampler_rows := [row for row in rows if row.best_result.trace]:
        figures["traces"], axes = create_panels(len(sampler_rows), 2, PAGE_INCHES / 2, 1.7)
        for row, (trace_ax, rank_ax) in zip(sampler_rows, axes, strict=True):
            plots.plot_chain_trace(comparison, row.title, trace_ax)
            plots.plot_chain_ranks(comparison, row.title, rank_ax)
    return figures


def list_grid_settings(rows: Sequence[SummaryRow]) -> list[str]:
    """Return the settings that take several values under one label."""
    values: dict[tuple[str, str], set[str]] = {}
    for run in (row.results[0].run for row in rows):
        for name, value in run.settings.items():
            values.setdefault((name, run.label), set()).add(repr(value))
    # A name from a result file becomes part of a path.
    return sorted({name for (name, _), texts in values.items() if len(texts) > 1 and name.isidentifier()})


def _create_grid_figure(comparison: Comparison, setting: str) -> Figure:
    figure, (axes,) = create_panels(1, 3, PAGE_INCHES / 3, 2.3)
    for score, ax in zip(PANEL_SCORES, axes, strict=True):
        plots.plot_grid(comparison, setting, score, ax)
    _share_legend(figure)
    return figure


def _create_energy_figure(comparison: Comparison, rows: Sequence[SummaryRow]) -> Figure:
    """Return a panel for each row, because the offset of an energy differs between fits."""
    column_count = min(len(rows), 3)
    width = PAGE_INCHES / column_count if column_count > 1 else COLUMN_INCHES
    figure, axes = create_panels(math.ceil(len(rows) / column_count), column_count, width, 1.8, sharey=True)
    for ax in axes.flat[len(rows) :]:
        ax.remove()
    for row, ax in zip(rows, axes.flat, strict=False):
        plots.plot_energy_histogram(comparison, row.title, ax)
    for ax in axes[:, 1:].flat:
        ax.set_ylabel("")
    _share_legend(figure)
    return figure


def _share_legend(figure: Figure) -> None:
    """Replace the panels' equal legends with one above them all."""
    legends: list[Any] = [ax.get_legend() for ax in figure.axes]
    labels = [text.get_text() for text in legends[0].get_texts()]
    handles: Any = figure.axes[0].containers or legends[0].legend_handles
    column_count = min(len(labels), 3 if figure.get_figwidth() > COLUMN_INCHES else 1)
    figure.legend(handles, labels, loc="outside upper center", ncols=column_count, frameon=False)
    figure.set_figheight(figure.get_figheight() + LINE_INCHES * math.ceil(len(labels) / column_count))
    for legend in legends:
        legend.remove()
