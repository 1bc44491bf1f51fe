"""Execution of runs in an output directory, with resumption and isolation of failures."""

import math
import operator
import re
import traceback
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from bnnrg.api import fit, load
from bnnrg.classifier.objective import ClassifierObjective
from bnnrg.classifier.posterior import ClassifierPosterior
from bnnrg.classifier.recipes import get_network_name
from bnnrg.compare.fingerprint import compute_digest
from bnnrg.compare.measurement import measure_posterior
from bnnrg.compare.plan import Run
from bnnrg.compare.results import FailedRun, RunMetadata, RunResult, read_result, read_results, write_result
from bnnrg.compare.split_source import SplitSource
from bnnrg.datasets import Dataset, Splits
from bnnrg.datasets.shifted import open_shifted_sets
from bnnrg.errors import BnnrgError, ConvergenceWarning, InputError
from bnnrg.inference import Method
from bnnrg.inference.methods import SGHMC
from bnnrg.parallel import run_tasks
from bnnrg.storage import PathLike
from bnnrg.xla import get_gpu_count

OVERHEAD_SECONDS = 25
SECONDS_PER_IMAGE_GRADIENT = {"polar": 6e-5, "lenet": 6e-4}
MAX_FILE_LABEL_LENGTH = 60


@dataclass(frozen=True)
class _ResolvedRun:
    """What all the seeds and folds of a run share."""

    start: ClassifierPosterior | None
    method: Method
    """With every default filled in."""
    metadata: RunMetadata


class Study:
    """Runs on one dataset, with a JSON file for each in the subdirectory ``results``.

    Parameters
    ----------
    folder
        Output directory. With a Dask cluster, it must have the same path on every worker.
    data
        The labelled images, in any form that :func:`bnnrg.compare_methods` takes.
    shifted
        Out-of-distribution datasets, paths of HDF5 files or ``"galaxymnist"``; None for any stand-ins in
        ``BNNRG_DATA``. They are resampled to the size and the pixel scale of ``data``.
    """

    def __init__(self, folder: PathLike, data: Any = "mirabest", shifted: Sequence[Any] | None = ()) -> None:
        self.output_directory, self._split_source = Path(folder).resolve(), SplitSource(data)
        self.splits = splits = self._split_source.get_splits(0)
        self.shifted_sets = open_shifted_sets(shifted, splits.train)
        names = [dataset.name for dataset in (splits.test, *self.shifted_sets)]
        if len(set(names)) < len(names):
            raise InputError(f"the test set and the shifted sets must have distinct names, not {names}")
        self._data_digests = {
            splits.test.name: _digest_datasets(splits.train, splits.validation, splits.test)
        } | {dataset.name: _digest_datasets(dataset) for dataset in self.shifted_sets}
        self._resolved_runs: list[tuple[Any, _ResolvedRun]] = []
        for result in self.read_results():
            if result.data != self._data_digests:
                raise InputError(
                    f"{folder} contains runs on different data ({', '.join(result.data)}); "
                    "choose another output directory"
                )

    def compute_run_name(self, run: Run) -> str:
        """Compute the stem of a run's file names.

        Parameters
        ----------
        run
            The run to name.

        Returns
        -------
        str
            The label, the seed, and a digest of the data, the model's and the method's code, and all
            settings including defaults, so that results of different configurations never share a file.
        """
        configuration = self._resolve_run(run).metadata.configuration
        digest = compute_digest(
            [asdict(run.describe_run()), configuration, self._data_digests[self.splits.test.name]]
        )
        label = re.sub(r"[^A-Za-z0-9.-]+", "_", run.label)[:MAX_FILE_LABEL_LENGTH].lstrip(".")
        return f"{label}-seed{run.seed}{'' if run.fold is None else f'-fold{run.fold}'}-{digest}"

    def estimate_seconds(self, run: Run) -> float:
        """Estimate the duration of a run.

        Parameters
        ----------
        run
            The run to estimate.

        Returns
        -------
        float
            Approximate wall time on two CPU cores, in seconds; NaN if the method doesn't count its work.
        """
        resolved = self._resolve_run(run)
        seconds_per_gradient = SECONDS_PER_IMAGE_GRADIENT.get(
            resolved.metadata.network, max(SECONDS_PER_IMAGE_GRADIENT.values())
        )
        try:
            gradient_count = resolved.method.count_gradient_evaluations()
        except NotImplementedError:
            return math.nan
        image_count = (
            resolved.method.batch_size if isinstance(resolved.method, SGHMC) else len(self.splits.train)
        )
        return OVERHEAD_SECONDS + gradient_count * image_count * seconds_per_gradient

    def read_results(self) -> list[RunResult]:
        """Read every result file in the output directory.

        Returns
        -------
        list[CompletedRun | FailedRun]
            The results, sorted by network and method.
        """
        return list(read_results(self.output_directory).values())

    def read_run_results(self, runs: Sequence[Run]) -> dict[str, RunResult]:
        """Read the results of some runs.

        Parameters
        ----------
        runs
            The runs, of which those without a result are ignored.

        Returns
        -------
        dict
            Each result by the name of its run, in the order of ``runs``.
        """
        return {path.stem: read_result(path) for path in map(self._get_result_path, runs) if path.exists()}

    def find_pending_runs(self, runs: Sequence[Run]) -> list[Run]:
        """Select the runs that still have to be executed.

        Parameters
        ----------
        runs
            Candidate runs.

        Returns
        -------
        list[Run]
            The runs that have no result file, or that failed.
        """
        runs_by_path = {self._get_result_path(run): run for run in runs}
        return [
            run
            for path, run in runs_by_path.items()
            if not path.exists() or isinstance(read_result(path), FailedRun)
        ]

    def execute(
        self, runs: Sequence[Run], workers: int = 1, scheduler: str | None = None, progress: bool = True
    ) -> Iterator[RunResult]:
        """Execute the pending runs, resuming from checkpoints. A failure does not stop other runs.

        Parameters
        ----------
        runs
            Runs from :func:`plan_runs`. Completed runs are skipped.
        workers
            Number of local processes. With 1, the runs execute in this process.
        scheduler
            Address of a Dask scheduler to use instead of local processes.
        progress
            Whether runs in this process show their progress.

        Yields
        ------
        CompletedRun | FailedRun
            Each result as stored in its file, in order of completion.
        """
        runs = self.find_pending_runs(runs)
        tasks = [
            partial(
                _execute_run,
                run,
                replace(self._resolve_run(run).metadata, run=run.describe_run()),
                self._get_run_splits(run),
                self.shifted_sets,
                self.output_directory / "posteriors" / f"{self.compute_run_name(run)}.h5",
                show_progress=progress and scheduler is None and workers == 1,
            )
            for run in runs
        ]
        for index, result in run_tasks(operator.call, tasks, workers, scheduler, get_gpu_count()):
            write_result(path := self._get_result_path(runs[index]), result)
            yield read_result(path)

    def _get_run_splits(self, run: Run) -> Splits:
        if run.fold is not None and run.fold_count is not None:
            splits = self._split_source.get_folds(run.get_split_seed(), run.fold_count)[run.fold]
        elif run.split_seed is not None and self._split_source.is_fixed:
            raise InputError(
                "split_seed can't change Splits; pass a Dataset, or the name or path of the data"
            )
        else:
            splits = self._split_source.get_splits(run.get_split_seed())
        start = self._resolve_run(run).start
        if start is not None and (count := start.was_trained_on(splits.test).sum()):
            raise InputError(f"the start of {run.label} was trained on {count} of the galaxies to be scored")
        return splits

    def _resolve_run(self, run: Run) -> _ResolvedRun:
        """Return the configuration of ``run`` and its digests. An invalid run raises here."""
        key = vars(run) | {"seed": None, "fold": None}
        if resolved := next((resolved for other, resolved in self._resolved_runs if other == key), None):
            return resolved
        model, method, start = run.build_configuration(self.splits)
        method = method.resolve_settings(ClassifierObjective(model, self.splits, start))
        for dataset in self.splits.test, *self.shifted_sets:
            model.check_inputs(dataset.get_inputs())
        start_values = start and start.approximation.centre
        patterns = method.latent_sites
        model_digest = compute_digest(
            [model.network, model.priors, model.preprocessing, patterns and [patterns, start_values]]
        )
        metadata = RunMetadata(
            run.describe_run(),
            get_network_name(model),
            self._data_digests,
            configuration=compute_digest([model_digest, method, start_values]),
            model_digest=model_digest,
        )
        self._resolved_runs.append((key, resolved := _ResolvedRun(start, method, metadata)))
        return resolved

    def _get_result_path(self, run: Run) -> Path:
        return self.output_directory / "results" / f"{self.compute_run_name(run)}.json"


def _execute_run(
    run: Run,
    metadata: RunMetadata,
    splits: Splits,
    shifted_sets: list[Dataset],
    posterior_path: Path,
    show_progress: bool,
) -> RunResult:
    """Fit or load the posterior of one run and measure it. An exception is returned as a ``FailedRun``."""
    try:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model, method, start = run.build_configuration(splits)
            posterior = (
                load(posterior_path, model)
                if posterior_path.exists()
                else fit(
                    model,
                    splits,
                    method,
                    seed=run.seed,
                    start=start,
                    out=posterior_path,
                    progress=show_progress,
                )
            )
            return measure_posterior(metadata, posterior, splits, shifted_sets)
    except BnnrgError as error:
        return FailedRun(**vars(metadata), failure=str(error))
    except Exception as error:
        traceback.print_exc()
        return FailedRun(**vars(metadata), failure=f"{type(error).__name__}: {error}")


def _digest_datasets(*datasets: Dataset) -> str:
    return compute_digest(
        [(dataset.compute_digests(), dataset.labels, dataset.get_extra_arrays()) for dataset in datasets]
    )
