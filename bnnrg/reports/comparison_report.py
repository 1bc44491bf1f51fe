"""The output files of a comparison: a CSV file of its runs, a LaTeX table, figures and an HTML report."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import matplotlib

from bnnrg.compare import Comparison, CompletedRun, Run, Study, plan, tables, write_csv
from bnnrg.compare.csv_export import check_exported
from bnnrg.compare.results import read_results
from bnnrg.datasets import simulator
from bnnrg.reports.comparison_figures import FIXED_NAMES, create_figures, list_grid_settings
from bnnrg.reports.pages import check_generated, render_pdf, render_png, write_page
from bnnrg.reports.style import JOURNAL_STYLE
from bnnrg.storage import protect_output, write_atomically, write_text

FIGURE_NAMES = *FIXED_NAMES, *(f"sweep-{name}" for name in plan.SWEEP_VALUES)
DOTS_PER_INCH = 170


@contextmanager
def protect_report_files(
    output_directory: Path, figure_names: Iterable[str] = FIGURE_NAMES
) -> Iterator[None]:
    """Refuse to replace a file of the report in ``output_directory`` that a comparison did not write."""

    def check_figure(path: Path) -> None:
        # A figure that the page embeds is known to be its own, even without a signature.
        if not report_path.exists() or base64.b64encode(path.read_bytes()) not in report_path.read_bytes():
            check_generated(path)

    report_path = output_directory / "report.html"
    checks = {
        output_directory / "runs.csv": check_exported,
        output_directory / "table.tex": check_generated,
        report_path: check_generated,
    }
    for name in figure_names:
        checks |= {
            output_directory / "figures" / f"{name}.{suffix}": check_figure for suffix in ("png", "pdf")
        }
    with ExitStack() as stack:
        for path, check_content in checks.items():
            stack.enter_context(protect_output(path, True, check_content=check_content))
        yield


def read_ordered_comparison(study: Study, runs: Sequence[Run]) -> Comparison:
    """Return every result of ``study``: first those of ``runs``, in their order."""
    results = study.read_run_results(runs) | read_results(study.output_directory)
    return Comparison.from_results(results, study.output_directory)


def write_comparison_report(study: Study, runs: Sequence[Run] = ()) -> Path:
    """Write the output files from all results, with ``runs`` first, and return the HTML report's path."""
    comparison, directory = read_ordered_comparison(study, runs), study.output_directory
    with matplotlib.rc_context(JOURNAL_STYLE):
        figures = create_figures(comparison)
        pngs = {name: render_png(figure, DOTS_PER_INCH) for name, figure in figures.items()}
        files = {f"{name}.png": png for name, png in pngs.items()}
        files |= {f"{name}.pdf": render_pdf(figure) for name, figure in figures.items()}
    with protect_report_files(directory, figures):
        write_csv(directory / "runs.csv", comparison.get_results())
        if comparison.group_runs():
            write_text(directory / "table.tex", comparison.format_latex())
        for name, content in files.items():
            with write_atomically(directory / "figures" / name) as temporary_path:
                temporary_path.write_bytes(content)
        _write_html(study, comparison, pngs)
    return directory / "report.html"


def _write_html(study: Study, comparison: Comparison, pngs: dict[str, bytes]) -> None:
    results, rows, data_name = comparison.get_results(), comparison.group_runs(), study.splits.test.name
    completed_runs = [result for result in results if isinstance(result, CompletedRun)]
    write_page(
        study.output_directory / "report.html",
        "comparison.html",
        title=f"Inference methods on {data_name}",
        data_name=data_name,
        notices=[*simulator.get_notices(data_name), *tables.format_failures(results)],
        test_data=" and ".join(dict.fromkeys(row.describe_test_data() for row in rows)),
        devices=sorted({result.device for result in completed_runs}),
        score_table=tables.build_score_table(rows, include_published=study.splits.source == "mirabest"),
        difference_table=tables.build_difference_table(rows),
        shift_table=tables.build_shift_table(rows),
        sampler_table=tables.build_sampler_table([row for row in rows if row.best_result.trace]),
        agreement_table=tables.build_agreement_table(rows),
        layer_table=tables.build_layer_table(rows),
        grid_settings=list_grid_settings(rows),
        sweep_tables={
            name: tables.build_score_table(sweep_rows, include_published=False)
            for name in plan.SWEEP_VALUES
            if (sweep_rows := comparison.group_runs(name))
        },
        warnings=[
            f"{result.title}: {warning}"
            for result in completed_runs
            for warning in result.diagnostics.warnings
        ],
        pngs=pngs,
    )
