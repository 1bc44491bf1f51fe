"""The results of a comparison as a data frame."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from bnnrg.compare import tables
from bnnrg.compare.csv_export import build_record
from bnnrg.compare.differences import compute_differences
from bnnrg.compare.latex import DEFAULT_COLUMNS, format_latex_table
from bnnrg.compare.plan import MAIN_GROUP
from bnnrg.compare.results import RunResult, read_results
from bnnrg.compare.summary import SummaryRow, summarize_results
from bnnrg.datasets.simulator import get_notices
from bnnrg.display import render_fragment, render_table
from bnnrg.errors import InputError
from bnnrg.storage import PathLike


class Comparison(pd.DataFrame):
    """A ``DataFrame`` with a row for each run. Its methods and plots cover the rows that are selected.

    Attributes
    ----------
    results
        Each run's full result, by the name in the column ``run``.
    """

    _metadata = ["results"]  # noqa: RUF012
    results: Mapping[str, RunResult] | None = None

    @property
    def _constructor(self) -> type[Comparison]:
        return Comparison

    @classmethod
    def from_results(cls, results: Mapping[str, RunResult], directory: Path | None = None) -> Comparison:
        """Return the frame of ``results`` by run name, with their posteriors in ``directory``, if any."""
        records = []
        for name, result in results.items():
            run, record = result.run, build_record(result)
            path = directory and directory / "posteriors" / f"{name}.h5"
            overrides = {key: value for key, value in run.settings.items() if key not in record}
            records.append(
                {"label": run.label, **overrides, **record, "method": run.method}
                | {"run": name, "posterior_path": str(path) if path and path.exists() else None}
            )
        comparison = cls(records)
        comparison.results = dict(results)
        return comparison

    def get_results(self) -> list[RunResult]:
        """Get the full result of each row.

        Returns
        -------
        list[CompletedRun | FailedRun]
            The results, with their predictions, curves and diagnostics.
        """
        if self.results is None or "run" not in self.columns or not set(self["run"]) <= self.results.keys():
            raise InputError(
                "comparison must be rows of one result of compare_methods, with the column 'run'"
            )
        return [self.results[name] for name in dict.fromkeys(self["run"])]

    def group_runs(self, group: str = MAIN_GROUP) -> list[SummaryRow]:
        """Group the completed runs that differ only in their seed and fold.

        Parameters
        ----------
        group
            ``"methods"``, or the name of one of the script's sweeps.

        Returns
        -------
        list[SummaryRow]
            A title and the results for each configuration, in the order of the rows.
        """
        return summarize_results(self.get_results(), group)

    def compute_differences(self, reference: str | None = None) -> pd.DataFrame:
        """Compute paired differences of the test scores, on the same galaxies and seeds.

        Parameters
        ----------
        reference
            The label or title of the configuration to subtract. By default, the first.

        Returns
        -------
        pandas.DataFrame
            A row for each other configuration and each ``score`` (``error``, ``nll`` and ``brier``), with the
            ``difference`` and its 95% interval from ``low`` to ``high``. Negative is better.
        """
        return compute_differences(self.group_runs(), reference)

    def format_latex(
        self,
        columns: Sequence[str] = DEFAULT_COLUMNS,
        reference: str | None = None,
        caption: str | None = None,
        label: str = "tab:methods",
    ) -> str:
        """Format a LaTeX table for the package ``booktabs``, with a row for each configuration.

        Parameters
        ----------
        columns
            Scores, such as ``"error"``, ``"uce"`` or ``"seconds"``, and the paired differences
            ``"delta_error"``, ``"delta_nll"`` and ``"delta_brier"``.
        reference
            The label or title from which the differences are taken. By default, the first.
        caption
            LaTeX source of the caption. By default it describes the data and the intervals.
        label
            The table's key for cross-references.

        Returns
        -------
        str
            A ``table*`` environment.
        """
        return format_latex_table(self.group_runs(), columns, reference, caption, label)

    def _repr_html_(self) -> str | None:
        try:
            results = self.get_results()
        except InputError:
            results = []
        if not (rows := summarize_results(results)):
            return super()._repr_html_()
        captioned_tables = {
            "Mean ± standard deviation over runs:": tables.build_score_table(rows, include_published=False),
            "Paired differences, with 95% intervals:": tables.build_difference_table(rows),
            "Detection of shifted images:": tables.build_shift_table(rows),
        }
        return render_fragment(
            f"{len(results)} runs on {rows[0].data_name}",
            *(
                render_table(table.columns, table.to_numpy(), caption)
                for caption, table in captioned_tables.items()
                if table.size
            ),
            f"<details><summary>Every run</summary>{super()._repr_html_()}</details>",
            notes=[*get_notices(rows[0].data_name), *tables.format_failures(results)],
        )


def read_comparison(directory: PathLike) -> Comparison:
    """Read every run of a comparison. No model is loaded, and nothing is imported.

    Parameters
    ----------
    directory
        The output directory of :func:`bnnrg.compare_methods`, or of the script.

    Returns
    -------
    Comparison
        A row for each run.
    """
    if not (results := read_results(directory := Path(directory).resolve())):
        raise InputError(f"{directory} has no results of a comparison")
    return Comparison.from_results(results, directory)
