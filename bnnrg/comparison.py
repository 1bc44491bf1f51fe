"""``compare_methods``, which runs a comparison and writes its report."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from tempfile import TemporaryDirectory
from typing import Any

from bnnrg.compare import Comparison, FailedRun, Run, Study
from bnnrg.compare.entries import plan_object_runs
from bnnrg.compare.results import RunResult
from bnnrg.compare.tables import format_failures
from bnnrg.errors import ConvergenceWarning
from bnnrg.progress import print_status
from bnnrg.reports.comparison_report import protect_report_files, write_comparison_report
from bnnrg.storage import PathLike

REPORT_INTERVAL_SECONDS = 120
"""Minimum time between the intermediate reports that are written as runs complete."""


def compare_methods(
    methods: Mapping[str, Any],
    data: Any = None,
    seeds: int | Sequence[int] = 3,
    out: PathLike | None = None,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    split_seed: int | None = None,
    folds: int | None = None,
    shifted: Sequence[Any] | None = None,
    workers: int = 1,
    scheduler: str | None = None,
    progress: bool = True,
) -> Comparison:
    """Fit and score classifiers, for each of several seeds. A run that fails stops no other.

    Parameters
    ----------
    methods
        For each label, ``(model, method)`` as :func:`fit` takes them, or ``(model, method, start)``.
        The model is a :class:`Classifier`, or a network to use with the default prior. A function that
        returns such a tuple is called with the names in ``grid`` that it has as parameters.
    data
        ``"mirabest"`` (the default), ``"simulated"``, the path of an HDF5 set, a :class:`Dataset` or
        ``(images, labels)``; or :class:`Splits`, which every run uses unchanged.
    seeds
        The number of seeds, or the seeds themselves.
    out
        The output directory, for each run's posterior and the report. The same call then resumes, and
        skips completed runs. With a Dask cluster, it must have the same path on every worker.
    grid
        Values of settings, of which every combination is run. The key ``name`` applies to each method that
        has that setting, and the key ``label.name`` to one.
    split_seed
        The seed of the validation split and of the folds. By default, each run's own seed.
    folds
        The number of folds of a cross-validation on the training and validation data. By default the test
        split is scored instead.
    shifted
        Out-of-distribution images: data sets, paths of HDF5 files or ``"galaxymnist"``. By default, any
        stand-ins in ``BNNRG_DATA``.
    workers
        The number of local processes, each of which executes one run at a time.
    scheduler
        The address of a Dask scheduler to use instead of local processes.
    progress
        Whether to show progress.

    Returns
    -------
    Comparison
        A ``pandas.DataFrame`` with a row for each run, and the columns ``label``, ``seed``, the scores of
        :func:`evaluate`, ``status`` and others.
    """

    def report_result(result: RunResult) -> None:
        if progress:
            print_status(format_status(result))

    with TemporaryDirectory(prefix="bnnrg-") if out is None else nullcontext(out) as directory:
        study = Study(directory, "mirabest" if data is None else data, shifted)
        image_size = study.splits.train.images.shape[1]
        runs = plan_object_runs(methods, image_size, seeds, grid or {}, split_seed, folds)
        if out is None:
            for result in study.execute(runs, workers, scheduler, progress):
                report_result(result)
        else:
            execute_with_reports(study, runs, report_result, workers, scheduler, progress)
        results = study.read_run_results(runs)
    for message in format_failures(list(results.values())):
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return Comparison.from_results(results, None if out is None else study.output_directory)


def execute_with_reports(
    study: Study,
    runs: Sequence[Run],
    report_result: Callable[[RunResult], None],
    workers: int = 1,
    scheduler: str | None = None,
    progress: bool = True,
) -> None:
    """Execute the pending ``runs``, pass each result to ``report_result``, and keep the report up to date."""
    with protect_report_files(study.output_directory):  # Any refusal comes before the first run.
        last_report_time = time.monotonic()
    for result in study.execute(runs, workers, scheduler, progress):
        report_result(result)
        if time.monotonic() > last_report_time + REPORT_INTERVAL_SECONDS:
            write_comparison_report(study, runs)
            last_report_time = time.monotonic()
    write_comparison_report(study, runs)


def format_status(result: RunResult) -> str:
    """Return the line that announces the end of a run."""
    return f"{result.title}: {'FAILED' if isinstance(result, FailedRun) else 'done'}"
