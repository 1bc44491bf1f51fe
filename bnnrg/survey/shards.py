"""Processing of sources in atomically saved shards, so that an interrupted run resumes."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, fields
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np

from bnnrg import __version__
from bnnrg.errors import InputError, InputWarning
from bnnrg.images.cutouts import Batch, open_mosaic
from bnnrg.images.stamp import OK, UNREADABLE
from bnnrg.parallel import get_cpu_count, run_tasks
from bnnrg.progress import open_progress_bar, print_status
from bnnrg.storage import open_work_directory, write_atomically
from bnnrg.survey.sources import Sources

SHARD_SIZE = 512
MIN_SOURCES_PER_WORKER = 700
"""Starting a worker takes as long as processing this many sources."""
MAX_WARNING_COUNT = 10


@dataclass(frozen=True)
class SourceRecords:
    """The result of stamp extraction, with one element for each source. The base class of all shards."""

    rows: np.ndarray
    """Row indices in the catalogue."""
    statuses: np.ndarray
    image_names: np.ndarray
    positions: np.ndarray
    """Right ascension and declination in degrees, of shape (source, 2)."""
    quality: np.ndarray
    """Signal-to-noise ratio, valid fraction, and major and minor beam FWHM, of shape (source, 4)."""

    @property
    def is_ok(self) -> np.ndarray:
        """A mask of the sources that have a stamp."""
        return self.statuses == OK

    def report_unreadable_files(self) -> None:
        """Warn about each unreadable file, or raise ``InputError`` if every file is unreadable."""
        report_unreadable_files(self.statuses, self.image_names)


def report_unreadable_files(statuses: np.ndarray, image_names: np.ndarray) -> None:
    """Warn about each source whose status is an unreadable file, or raise ``InputError`` if all are."""
    indices = np.flatnonzero(np.strings.startswith(statuses, UNREADABLE))
    for index in indices[:MAX_WARNING_COUNT]:
        message = image_names[index] + statuses[index].removeprefix(UNREADABLE)
        if len(indices) == len(statuses):
            raise InputError(message)
        warnings.warn(message, InputWarning, stacklevel=4)


@dataclass(frozen=True)
class ShardStore[Shard]:
    """The shards of a run, as files in ``directory``, or in memory if that is None."""

    shard_type: type[Shard]
    shard_count: int
    directory: Path | None
    unsaved_shards: dict[int, Shard] = field(default_factory=dict)

    def save_shard(self, index: int, shard: Shard) -> None:
        """Store ``shard`` atomically."""
        if self.directory is None:
            self.unsaved_shards[index] = shard
            return
        with write_atomically(self.directory / f"{index}.npz") as path, path.open("wb") as file:
            np.savez_compressed(file, **vars(shard))

    def load_shard(self, index: int) -> Shard:
        """Return the stored shard ``index``."""
        if self.directory is None:
            return self.unsaved_shards[index]
        with (self.directory / f"{index}.npz").open("rb") as file, np.load(file) as arrays:
            return self.shard_type(**arrays)

    def has_shard(self, index: int, rows: np.ndarray) -> bool:
        """Return whether the shard ``index`` is stored, passes its checksums, and is that of ``rows``."""
        try:
            return np.array_equal(vars(self.load_shard(index))["rows"], rows)
        except Exception:  # Corrupt bytes raise the errors of zipfile, zlib and NumPy's header parser.
            return False

    def __iter__(self) -> Iterator[Shard]:
        return map(self.load_shard, range(self.shard_count))


@dataclass(frozen=True)
class ShardPlan:
    """The batches of a run. Each has an array ``rows``, which its shard repeats."""

    fingerprint: Any
    """A JSON-serialisable value that determines the result. A run resumes only from shards with the same."""
    rows: Sequence[np.ndarray]
    create_batch: Callable[[int], Any]
    sizes: Sequence[int]
    """The amount of work in each batch, in ``unit``."""
    unit: str
    min_worker_size: int
    """Starting a worker takes as long as this amount of work."""


@contextmanager
def run_plan[Shard](
    plan: ShardPlan,
    process_batch: Callable[[Any], Any],
    shard_type: type[Shard],
    output_path: Path | None,
    workers: int | None,
    scheduler: str | None,
    progress: bool,
    finish_shard: Callable[[Any], Shard] | None = None,
) -> Iterator[ShardStore[Shard]]:
    """Compute the missing or corrupt shards, and yield all of them. They are deleted if the block succeeds.

    ``finish_shard`` converts each result of ``process_batch`` in this process.
    """
    if workers is not None and scheduler is not None:
        raise InputError(f"specify workers ({workers}) or scheduler ({scheduler}), not both")
    run_key = json.dumps([__version__, list(signature(shard_type).parameters), plan.fingerprint])
    fingerprint, total_size = hashlib.sha256(run_key.encode()).hexdigest()[:16], sum(plan.sizes)
    work_directory = open_work_directory(output_path, "shards", fingerprint) if output_path else nullcontext()
    with work_directory as directory:
        store = ShardStore(shard_type, len(plan.rows), directory)
        pending_indices = [index for index, rows in enumerate(plan.rows) if not store.has_shard(index, rows)]
        batches = list(map(plan.create_batch, pending_indices))
        completed_size = total_size - sum(plan.sizes[index] for index in pending_indices)
        if completed_size and progress:
            print_status(f"Resuming: {completed_size} of {total_size} {plan.unit} are done.")
        if workers is None:
            workers = max(min(get_cpu_count(), (total_size - completed_size) // plan.min_worker_size), 1)
        # Forked workers would share the offset of a file that is open here.
        open_mosaic.cache_clear()
        try:
            with open_progress_bar(plan.unit, total_size, completed_size, progress) as update_progress:
                for index, result in run_tasks(process_batch, batches, workers, scheduler):
                    store.save_shard(pending_indices[index], finish_shard(result) if finish_shard else result)
                    update_progress(completed_size := completed_size + plan.sizes[pending_indices[index]])
        finally:
            open_mosaic.cache_clear()
        yield store


@contextmanager
def run_shards[Shard: SourceRecords](
    sources: Sources,
    process_batch: Callable[[Batch], Any],
    shard_type: type[Shard],
    settings: Any,
    output_path: Path | None,
    workers: int | None,
    scheduler: str | None,
    progress: bool,
    finish_shard: Callable[[Any], Shard] | None = None,
) -> Iterator[ShardStore[Shard]]:
    """As :func:`run_plan`, for batches of the stamps of ``sources``. Without any, there is one empty shard.

    ``settings`` is a JSON-serialisable value that, with ``sources``, determines the result.
    """
    rows = split_rows(sources.read_order)
    plan = ShardPlan(
        fingerprint=[SHARD_SIZE, sources.fingerprint, settings],
        rows=rows,
        create_batch=lambda index: sources.create_batch(rows[index]),
        sizes=list(map(len, rows)),
        unit="sources",
        min_worker_size=MIN_SOURCES_PER_WORKER,
    )
    with run_plan(
        plan, process_batch, shard_type, output_path, workers, scheduler, progress, finish_shard
    ) as store:
        sources.check_unchanged()
        yield store


def split_rows(rows: np.ndarray) -> list[np.ndarray]:
    """Return the rows of each shard of stamps."""
    return np.split(rows, range(SHARD_SIZE, len(rows), SHARD_SIZE))


def merge_shards[Records: SourceRecords](shards: Iterable[Records], records_type: type[Records]) -> Records:
    """Return the fields of ``records_type``, concatenated over ``shards`` and sorted by catalogue row."""
    arrays = [[vars(shard)[field.name] for field in fields(records_type)] for shard in shards]
    rows, *columns = map(np.concatenate, zip(*arrays, strict=True))
    order = np.argsort(rows)
    return records_type(rows[order], *(column[order] for column in columns))
