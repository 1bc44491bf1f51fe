"""``classify``: from images and a catalogue to a classified catalogue."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from astropy.table import Column, Table

from bnnrg.catalogues.chunks import split_chunks, stack_chunks
from bnnrg.catalogues.columns import convert_to_floats, get_column
from bnnrg.catalogues.coordinates import find_position_columns
from bnnrg.catalogues.writers import check_writable, protect_sidecar, write_catalogue_chunks
from bnnrg.classifier.prediction import DEFAULT_COVERAGE
from bnnrg.errors import InputError
from bnnrg.galaxies.posterior import SurveyPosterior
from bnnrg.galaxies.pretrained import SURVEY_NAME
from bnnrg.images.cutouts import Batch
from bnnrg.images.memory import Images, open_image_paths
from bnnrg.images.stamp import OK
from bnnrg.storage import PathLike
from bnnrg.survey.annotations import annotate_columns
from bnnrg.survey.extraction import ExtractionTask
from bnnrg.survey.galaxy_columns import ComponentColumns
from bnnrg.survey.galaxy_run import run_galaxy_task
from bnnrg.survey.galaxy_task import GalaxyTask
from bnnrg.survey.hosts import Hosts, read_hosts
from bnnrg.survey.outputs import protect_survey_output
from bnnrg.survey.posterior_reference import AnyPosterior
from bnnrg.survey.prediction import PredictionRecords, PredictionShard, PredictionTask
from bnnrg.survey.run_settings import check_output, create_metadata, create_prediction_task
from bnnrg.survey.shards import merge_shards, report_unreadable_files, run_shards
from bnnrg.survey.sources import Sources, open_sources
from bnnrg.survey.summary import summarise_galaxies, summarise_run
from bnnrg.survey.tables import RunSummary, append_columns


class Execution(NamedTuple):
    """Where a run keeps its shards, and where it computes them. The fields are parameters of ``classify``."""

    out: Path | None
    workers: int | None
    scheduler: str | None
    progress: bool


class Classification(NamedTuple):
    """The result of a run."""

    build_columns: Callable[[slice], dict[str, Column]]
    """Returns the added columns of some rows."""
    summary: RunSummary


@dataclass(frozen=True)
class ClassificationTask:
    """Runs both stages of classification on one batch, in the calling process."""

    extract_stamps: ExtractionTask
    predict_classes: PredictionTask

    def __call__(self, batch: Batch) -> PredictionShard:
        return self.predict_classes(self.extract_stamps(batch))


def classify(
    images: Images,
    catalogue: Any = None,
    posterior: PathLike | AnyPosterior = SURVEY_NAME,
    *,
    hosts: Any = None,
    scheme: str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    draws: int | None = None,
    seed: int = 0,
    coverage: float = DEFAULT_COVERAGE,
    class_prior: Mapping[str, float] | None = None,
    size: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    **options: Any,
) -> Table:
    """Give every row of a catalogue, or every cutout, the id and the class of its galaxy.

    Parameters
    ----------
    images
        Paths of FITS mosaics, of FITS or PNG cutouts, of directories of them, or of one HDF5 set; or HDUs,
        HDU lists, or pairs of an array and its WCS.
    catalogue
        The positions: a path, an astropy table, a ``SkyCoord`` or a DataFrame. By default, each image is one
        source at its centre.
    posterior
        A posterior, its path, ``"survey"`` or ``"pretrained"``. A classifier of stamps, such as the last,
        classifies a stamp around each position, and does not find its galaxy.
    hosts
        Optical or infrared positions that may be the galaxies' hosts, in any of the catalogue's forms.
    scheme
        The convention of the classes, such as ``"radiogalaxynet"``. The default is the posterior's own.
    out
        Path of a .fits, .parquet, .vot, .xml, .ecsv or .csv file to write. Repeating the call resumes an
        interrupted run.
    overwrite
        Whether ``out`` may replace an existing file. It never replaces an input.
    draws
        Number of posterior draws. The default limits the Monte Carlo error of a probability to 0.02.
    seed
        Random seed of the posterior draws.
    coverage
        Target coverage of the conformal prediction sets, in (0, 1).
    class_prior
        Expected relative frequencies of two or more classes, by name. The default is the training data's.
    size
        Name of a column of angular sizes, in arcseconds unless it has a unit, for the flag ``too_large``.
    workers
        Number of local processes. The default is at most one for each CPU core.
    scheduler
        Address of a Dask scheduler to use instead of local processes.
    progress
        Whether to show a progress bar.
    **options
        ``catalogue_table``, ``ra``, ``dec`` and ``ra_unit`` for the catalogue; ``hdu``, ``plane``,
        ``pixel_arcsec`` and ``beam_arcsec`` for the images; ``host_ra``, ``host_dec`` and ``redshift`` for
        the hosts.

    Returns
    -------
    astropy.table.Table
        The input rows and columns, in order, with the ``bnn_`` columns and ``BNN_`` metadata added.
    """
    arguments = dict(locals())
    del arguments["options"]
    return run_classification(stack_chunks, **arguments, **options)


def run_classification[Result](
    consume: Callable[[Iterator[Table]], Result],
    *,
    images: Images,
    catalogue: Any,
    posterior: PathLike | AnyPosterior,
    hosts: Any,
    scheme: str | None,
    out: PathLike | None,
    overwrite: bool,
    draws: int | None,
    seed: int,
    coverage: float,
    class_prior: Mapping[str, float] | None,
    size: str | None,
    workers: int | None,
    scheduler: str | None,
    progress: bool = True,
    **options: Any,
) -> Result:
    """As :func:`classify`, but return what ``consume`` makes of the table's chunks."""
    out = check_output(out, overwrite)
    hosts = read_hosts(hosts, *(options.pop(name, None) for name in ("host_ra", "host_dec", "redshift")))
    task = create_prediction_task(posterior, scheme, draws, seed, coverage, class_prior, scheduler)
    finds_galaxies = isinstance(task.posterior.load_posterior(), SurveyPosterior)
    if hosts is not None and not finds_galaxies:
        raise InputError("hosts needs a posterior such as survey; this one classifies stamps")
    with open_image_paths(images, scheduler) as paths:
        sources = open_sources(paths, catalogue, measures_beam=finds_galaxies, **options)
        sizes, execution = _read_sizes(sources.table, size), Execution(out, workers, scheduler, progress)
        input_paths = [*sources.input_paths, *task.posterior.list_paths(), *(hosts.paths if hosts else [])]
        with (
            protect_survey_output(out, overwrite, input_paths),
            protect_sidecar(out, input_paths),
            _classify_galaxies(task, sources, sizes, hosts, execution)
            if finds_galaxies
            else _classify_stamps(task, sources, sizes, execution) as classification,
        ):
            metadata = create_metadata(task, sources, class_prior, size, classification.summary, out, hosts)

            def iterate_chunks() -> Iterator[Table]:
                for rows in split_chunks(len(sources.table)):
                    table = append_columns(sources.table[rows], classification.build_columns(rows))
                    table.meta = table.meta | metadata
                    yield table

            if out is not None:
                write_catalogue_chunks(out, iterate_chunks)
            return consume(iterate_chunks())


@contextmanager
def _classify_galaxies(
    task: PredictionTask, sources: Sources, sizes: np.ndarray, hosts: Hosts | None, execution: Execution
) -> Iterator[Classification]:
    galaxy_task = GalaxyTask(task, sources.options)
    if execution.out is not None:
        check_writable(execution.out, sources.table, hosts.select_columns(np.array([0, -1])) if hosts else {})
    with run_galaxy_task(galaxy_task, sources, hosts, *execution) as run:
        names = np.array([*(file.name for file in sources.files), ""], "T")
        report_unreadable_files(run.rows.statuses, names[run.rows.image_indices])
        has_positions = _needs_position_columns(sources, run.rows.positions, run.rows.statuses == OK)
        columns = ComponentColumns(run, galaxy_task.posterior.class_names, hosts, sizes, has_positions)
        yield Classification(
            columns.build_columns, summarise_galaxies(galaxy_task.posterior, run.iterate_galaxies())
        )


@contextmanager
def _classify_stamps(
    prediction: PredictionTask, sources: Sources, sizes: np.ndarray, execution: Execution
) -> Iterator[Classification]:
    from bnnrg.xla import is_cpu_backend

    reference = prediction.posterior
    posterior, extractor = reference.load_posterior(), reference.create_extractor(sources.options)
    assert not isinstance(posterior, SurveyPosterior)
    task = ClassificationTask(ExtractionTask(extractor, include_flags=True), prediction)
    is_too_large = sizes > extractor.size * extractor.resolution.pixel_arcsec
    # An empty batch validates the settings and the output format before the long computation.
    empty_shard = task(sources.create_batch(np.arange(0)))
    if execution.out is not None:
        check_writable(
            execution.out, sources.table, empty_shard.build_columns(posterior.class_names, is_too_large[:0])
        )
    # Only this process can use its GPU or a posterior object, so local workers then only cut the stamps.
    predicts_here = not execution.scheduler and (not is_cpu_backend() or reference.instance is not None)
    stages: Any = (task.extract_stamps, task.predict_classes) if predicts_here else (task, None)
    with run_shards(
        sources, stages[0], PredictionShard, prediction.list_settings(), *execution, stages[1]
    ) as shards:
        records = merge_shards(shards, PredictionRecords)
        records.report_unreadable_files()
        arrays = records.build_columns(posterior.class_names, is_too_large)
        if _needs_position_columns(sources, records.positions, records.is_ok):
            arrays["bnn_ra"], arrays["bnn_dec"] = records.positions.T
        columns = annotate_columns(arrays, posterior.class_names)
        yield Classification(
            lambda rows: {name: column[rows] for name, column in columns.items()},
            summarise_run(posterior, records, shards),
        )


def _needs_position_columns(sources: Sources, positions: np.ndarray, is_ok: np.ndarray) -> bool:
    """Return whether the sources have positions that the table does not state plainly, as ICRS degrees.

    A frame, unit or UCD does not survive every output format, and ``review`` must find the sources again.
    """
    if not np.isfinite(positions).any():
        return False
    options, column_names = sources.description.options, sources.table.colnames
    if sources.description.key or {"ra", "dec"} & options.keys():
        return True
    if (names := find_position_columns(column_names)) is None:
        return True
    return not all(
        (column := sources.table[name]).dtype.kind in "iuf"
        and np.allclose(np.asarray(column)[is_ok], values[is_ok], rtol=0, atol=1e-7)
        for name, values in zip(names, positions.T, strict=True)
    )


def _read_sizes(table: Table, column_name: str | None) -> np.ndarray:
    """Return the angular sizes in ``column_name`` in arcseconds, or NaN."""
    if column_name is None:
        return np.full(len(table), np.nan)
    column = get_column(table, column_name)
    sizes = convert_to_floats(column)
    is_text = len(sizes) and column.dtype.kind not in "iuf" and np.isnan(sizes).all()
    if is_text or (column.unit is not None and not column.unit.is_equivalent("arcsec")):
        raise InputError(
            f"size column {column.name} must contain angles, not {column.dtype} with unit {column.unit}"
        )
    return sizes * (column.unit.to("arcsec") if column.unit else 1)
