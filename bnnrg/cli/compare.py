"""The command line of ``scripts/compare_methods.py``."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import bnnrg
from bnnrg.cli.assignments import parse_assignments, parse_grid
from bnnrg.cli.commands import DATA_HELP, POSTERIOR_HELP, NetworkOption, SchedulerOption, SplitSeedOption

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.command()
def compare_methods(
    output_directory: Annotated[
        Path, Option("--out", help="Output directory. Runs that are complete there are skipped.")
    ] = Path("comparison"),
    methods: Annotated[
        str | None,
        Option(help="Comma-separated method names, or module:name. ivon-100n is iVON at ess = 100 N."),
    ] = None,
    seed_count: Annotated[int | None, Option("--seeds", help="Number of seeds of each method.")] = None,
    split_seed: SplitSeedOption = None,
    folds: Annotated[
        int | None, Option(help="Cross-validate in this many folds, instead of scoring the test split.")
    ] = None,
    recipe: Annotated[
        str | None, Option(help="paper: the published settings and, by default, all published methods.")
    ] = None,
    network: NetworkOption = None,
    data_source: Annotated[str, Option("--data", help=DATA_HELP)] = "mirabest",
    sweeps: Annotated[
        list[str] | None, Option("--sweep", help="Sweep iVON's ess, h0 or temperature.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="[METHOD.]NAME=VALUE", help="Override a setting. ess is a multiple of N."),
    ] = None,
    grid: Annotated[
        list[str] | None,
        Option(metavar="[METHOD.]NAME=VALUE,...", help="Run each value of a setting. May be repeated."),
    ] = None,
    start: Annotated[str | None, Option(help=f"Source of the initial weights. {POSTERIOR_HELP}")] = None,
    shifted_sources: Annotated[
        list[str] | None,
        Option(
            "--shifted",
            help="An HDF5 file of images, or galaxymnist. By default, the stand-ins in BNNRG_DATA.",
        ),
    ] = None,
    mightee_directory: Annotated[
        Path | None,
        Option(
            "--mightee", help="Directory of MIGHTEE files to use as a shifted set. --recipe applies to it."
        ),
    ] = None,
    workers: Annotated[int, Option(help="Number of local processes, each executing one run at a time.")] = 1,
    scheduler: SchedulerOption = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the estimated duration and exit.")] = False,
) -> None:
    """Compare inference methods. With no options: iVON, SVI and HMC on MiraBest, in under 10 minutes."""
    from bnnrg.compare.tables import format_failures
    from bnnrg.comparison import execute_with_reports, format_status
    from bnnrg.datasets import simulator
    from bnnrg.reports.comparison_report import protect_report_files, read_ordered_comparison

    runs = bnnrg.compare.plan_runs(
        None if methods is None else methods.replace(",", " ").split(),
        seed_count,
        recipe,
        network,
        sweeps or (),
        parse_assignments(assignments or []),
        grid=parse_grid(grid or []),
        split_seed=split_seed,
        folds=folds,
        start=start,
    )
    shifted_sets: list[str | bnnrg.Dataset] = list(shifted_sources or [])
    if mightee_directory is not None:
        shifted_sets.append(bnnrg.datasets.mightee(mightee_directory, recipe))
    study = bnnrg.compare.Study(output_directory, data_source, shifted_sets or None)
    with protect_report_files(study.output_directory):
        _print_duration_estimate(study, runs)
    if dry_run:
        return

    execute_with_reports(
        study, runs, lambda result: print(format_status(result), flush=True), workers, scheduler
    )
    _print_tables(read_ordered_comparison(study, runs), include_published=study.splits.source == "mirabest")
    failures = format_failures(list(study.read_run_results(runs).values()))
    report_line = f"Report: {study.output_directory / 'report.html'}"
    print(*simulator.get_notices(study.splits.test.name), *failures, report_line, sep="\n")
    if failures:
        raise typer.Exit(1)


def _print_duration_estimate(study: bnnrg.compare.Study, runs: list[bnnrg.compare.Run]) -> None:
    from bnnrg.compare.tables import format_duration

    pending_runs = study.find_pending_runs(runs)
    seconds_by_label = defaultdict(list)
    for run in pending_runs:
        seconds_by_label[run.label].append(study.estimate_seconds(run))
    print(
        f"{len(pending_runs)} of {len(runs)} runs pending. Estimated sequential duration on two CPU cores:",
        *(
            f"  {label}: {len(seconds)} x {format_duration(sum(seconds) / len(seconds))}"
            for label, seconds in seconds_by_label.items()
        ),
        f"  total: {format_duration(sum(map(sum, seconds_by_label.values())))}",
        sep="\n",
        flush=True,
    )


def _print_tables(comparison: bnnrg.compare.Comparison, include_published: bool) -> None:
    from bnnrg.compare import plan, tables

    rows = comparison.group_runs()
    for table in (
        tables.build_score_table(rows, include_published),
        tables.build_difference_table(rows),
        tables.build_shift_table(rows),
        *(tables.build_score_table(comparison.group_runs(name), False) for name in plan.SWEEP_VALUES),
    ):
        if table.size:
            print("\n" + tables.format_markdown(table))
