"""What all figures share: axes, colours, legends and the style of a journal."""

from itertools import cycle
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#888888"
COLOURS = BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", GREY, "#8c564b", "#7b3294"
MARKERS, LINE_STYLES = "os^Dv<>", ("-", "--", "-.")
COLUMN_INCHES, PAGE_INCHES = 3.32, 6.97
"""The widths of one column and of two: 84 mm and 177 mm."""
MAX_LABEL_WIDTH, MAX_INNER_LEGEND_ENTRIES = 44, 4
JOURNAL_STYLE: dict[Any, Any] = {
    "figure.figsize": (COLUMN_INCHES, 2.5),
    "figure.constrained_layout.use": True,
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.fontsize": 7,
    "lines.linewidth": 1.1,
    "lines.markersize": 4,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
}
"""Matplotlib settings for a figure of one column, with embedded TrueType fonts."""


def get_axes(ax: Axes | None) -> Axes:
    """Return ``ax``, or if it is None the axes of a new pyplot figure, which a notebook shows."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def create_panels(
    row_count: int, column_count: int, width: float, height: float, **subplot_options: Any
) -> tuple[Figure, np.ndarray]:
    """Return a figure outside pyplot, and its 2-D array of axes of ``width`` by ``height`` inches."""
    figure = Figure(figsize=(column_count * width, row_count * height), layout="constrained")
    axes = figure.subplots(row_count, column_count, squeeze=False, **subplot_options)
    for axis in axes.flat:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def format_label(text: str, width: int = MAX_LABEL_WIDTH) -> str:
    """Return ``text`` wrapped, and with its dollar signs escaped so that Matplotlib renders it verbatim."""
    return fill(text, width).replace("$", r"\$")


def list_styles(count: int) -> list[dict[str, Any]]:
    """Return ``count`` distinct line styles. Their markers also tell them apart in greyscale."""
    return [
        {
            "color": colour,
            "marker": marker,
            "linestyle": LINE_STYLES[index // len(COLOURS) % len(LINE_STYLES)],
        }
        for index, colour, marker in zip(range(count), cycle(COLOURS), cycle(MARKERS))
    ]


def add_legend(ax: Axes, entries: list[tuple[Any, str]], is_above: bool = False) -> None:
    """Add a legend of ``entries`` (artist, text): above the axes if ``is_above`` or if there are many."""
    if not entries:
        return
    options: dict[str, Any] = {"loc": "best"}
    if is_above or len(entries) > MAX_INNER_LEGEND_ENTRIES:
        options = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0.2}
    ax.legend(
        [artist for artist, _ in entries],
        [format_label(text) for _, text in entries],
        frameon=False,
        **options,
    )
