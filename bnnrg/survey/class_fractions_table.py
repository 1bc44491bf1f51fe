"""The result of ``estimate_class_fractions``: a table that can also be plotted, or exported to ArviZ."""

import json
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from astropy.table import Column, Table

from bnnrg import __version__
from bnnrg.errors import InputError
from bnnrg.survey.class_fractions_bins import Bins
from bnnrg.survey.class_fractions_draws import FractionDraws

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NOTES_KEY = "BNN_NOTE"
QUANTILES = 0.05, 0.5, 0.95
MIN_LOG_AXIS_RATIO = 10
CLASS_SPACING_INCHES = 0.07
"""The classes of a bin are drawn this far apart, so that their intervals do not overlap."""


class ClassFractions(Table):
    """An astropy table with a row for each bin, and each class's fraction with its 90% credible interval."""

    _draws: FractionDraws | None = None

    @classmethod
    def _from_draws(cls, draws: FractionDraws, class_names: list[str], bins: Bins, notes: list[str]) -> Self:
        counts = np.bincount(bins.indices[bins.indices >= 0], minlength=bins.count)
        columns = [*bins.columns, Column(counts, "galaxy_count", description="Number of galaxies in the bin")]
        lows, medians, highs = np.quantile(draws.fractions, QUANTILES, (0, 1)).swapaxes(1, 2)
        # The mean of a class with a long tail can lie outside its interval.
        estimates = (medians / medians.sum(0)).clip(lows, highs)
        for name, estimate, low, high in zip(class_names, estimates, lows, highs, strict=True):
            for suffix, statistic, description in (
                ("", estimate, "Normalised median"),
                ("_low", low, "5th percentile"),
                ("_high", high, "95th percentile"),
            ):
                description += f" of the fraction of {name}"
                columns.append(
                    Column(
                        np.where(counts, statistic, np.nan),
                        name + suffix,
                        description=description,
                        format=".4f",
                    )
                )
        names = [column.name for column in columns]
        if repeated_names := {name for name in names if names.count(name) > 1}:
            raise InputError(
                f"the result would have two columns {repeated_names.pop()}; rename the column or class"
            )
        table = cls(columns, meta={"BNN_VERS": __version__, NOTES_KEY: json.dumps(notes)})
        table._draws = draws
        return table

    @property
    def class_names(self) -> list[str]:
        """The classes that have a fraction and an interval."""
        return [name for name in self.colnames if {f"{name}_low", f"{name}_high"} <= set(self.colnames)]

    @property
    def notes(self) -> list[str]:
        """Sentences on what the estimate left out, and on what it assumes."""
        return json.loads(self.meta.get(NOTES_KEY, "[]"))

    def plot(self, classes: list[str] | None = None) -> Figure:
        """Plot the fractions and their intervals against the bins.

        Parameters
        ----------
        classes
            The names of the classes to show. The default is all.

        Returns
        -------
        matplotlib.figure.Figure
            A figure that does not depend on pyplot. Save it with ``savefig``.
        """
        from matplotlib.figure import Figure
        from matplotlib.transforms import offset_copy

        classes = self.class_names if classes is None else classes
        if unknown_names := set(classes) - set(self.class_names):
            raise InputError(
                f"unknown class {unknown_names.pop()!r}; choose from {', '.join(self.class_names)}"
            )
        figure = Figure(figsize=(6.4, 4.2), layout="constrained")
        axis, bin_column = figure.subplots(), self.columns[0]
        is_binned, is_continuous = bin_column.name != "galaxy_count", "bin_low" in self.colnames
        centres = np.asarray(bin_column, float) if is_continuous else np.arange(len(self))
        lines: list[Any] = []
        for index, name in enumerate(classes):
            mean, low, high = (np.asarray(self[name + suffix]) for suffix in ("", "_low", "_high"))
            errors, style = np.abs([mean - low, high - mean]), "os^Dv"[index % 5] + "-" * is_continuous
            lines.append(axis.errorbar(centres, mean, errors, fmt=style, capsize=2, linewidth=1.2))
            shift = offset_copy(
                axis.transData, figure, CLASS_SPACING_INCHES * (index - (len(classes) - 1) / 2)
            )
            for artist in lines[-1].get_children():
                artist.set_transform(shift)
        if not is_continuous:
            labels = list(map(str, bin_column)) if is_binned else [f"{bin_column[0]:,} galaxies"]
            axis.set_xticks(centres, labels, parse_math=False)
            axis.set_xlim(-0.5, len(self) - 0.5)
        elif 0 < MIN_LOG_AXIS_RATIO * np.nanmin(centres) < np.nanmax(centres):
            axis.set_xscale("log")
        if is_binned:
            axis.set_xlabel(
                bin_column.name + f" ({bin_column.unit})" * bool(bin_column.unit), parse_math=False
            )
        axis.set(ylabel="Fraction of galaxies, with 90% interval", ylim=(0, 1))
        axis.spines[["top", "right"]].set_visible(False)
        for text in figure.legend(lines, classes, loc="outside upper center", ncols=5, frameon=False).texts:
            text.set_parse_math(False)
        return figure

    def to_arviz(self) -> Any:
        """Export the posterior draws.

        Returns
        -------
        xarray.DataTree
            The group ``posterior`` has ``fraction`` (bin, class), and ``confusion`` (true_class,
            predicted_class), the expected number of galaxies with each outcome.
        """
        import arviz

        if (draws := self._draws) is None or draws.fractions.shape[2] != len(self):
            raise InputError("a copy or subset has no draws; call to_arviz on the estimate's own table")
        fractions = np.where(np.asarray(self["galaxy_count"])[:, None], draws.fractions, np.nan)
        class_names = self.class_names
        own_names = class_names[: draws.confusion_counts.shape[-1]]
        return arviz.from_dict(
            {
                "posterior": {"fraction": fractions, "confusion": draws.confusion_counts},
                "sample_stats": {"diverging": draws.is_divergent},
            },
            dims={"fraction": ["bin", "class"], "confusion": ["true_class", "predicted_class"]},
            coords={"class": class_names, "true_class": own_names, "predicted_class": own_names},
        )
