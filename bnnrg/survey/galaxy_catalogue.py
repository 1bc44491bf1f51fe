"""``find_galaxies``: from images to a table with one row for each galaxy."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from astropy.table import Table

from bnnrg.catalogues.chunks import stack_chunks
from bnnrg.catalogues.writers import check_writable, protect_sidecar, write_catalogue_chunks
from bnnrg.classifier.prediction import DEFAULT_COVERAGE
from bnnrg.detection.matching import NO_GALAXY
from bnnrg.errors import InputError, InputWarning
from bnnrg.galaxies.posterior import SurveyPosterior
from bnnrg.galaxies.pretrained import SURVEY_NAME
from bnnrg.images.memory import Images, open_image_paths
from bnnrg.storage import PathLike
from bnnrg.survey.annotations import GALAXY_ANNOTATIONS
from bnnrg.survey.galaxy_columns import build_galaxy_values, create_columns
from bnnrg.survey.galaxy_run import GalaxyRun, run_galaxy_task
from bnnrg.survey.galaxy_task import GalaxyTask
from bnnrg.survey.hosts import Hosts, read_hosts
from bnnrg.survey.outputs import protect_survey_output
from bnnrg.survey.run_settings import check_output, create_metadata, create_prediction_task
from bnnrg.survey.segmentation import write_regions, write_segmentation
from bnnrg.survey.sources import open_mosaics, open_sources
from bnnrg.survey.summary import summarise_galaxies


@dataclass(frozen=True, eq=False)
class GalaxyCatalogue:
    """The table of a finished run, which is built in chunks so that it need not fit in memory."""

    run: GalaxyRun
    class_names: tuple[str, ...]
    hosts: Hosts | None
    metadata: dict[str, Any]

    def iterate_chunks(self) -> Iterator[Table]:
        """Yield consecutive rows, in order of id. There is always at least one chunk."""
        component_counts = None
        if self.run.positions is not None:
            component_counts = np.bincount(self.run.find_ids(self.run.rows.keys))
        for records in self.run.iterate_galaxies():
            values = build_galaxy_values(records, self.run, self.class_names, self.hosts)
            if component_counts is not None:
                values["component_count"] = component_counts[values["galaxy_id"]]
            columns = create_columns(values, self.class_names, self.hosts, GALAXY_ANNOTATIONS)
            yield Table(columns, meta=self.metadata, copy=False)


def find_galaxies(
    images: Images,
    catalogue: Any = None,
    hosts: Any = None,
    scheme: str | None = None,
    *,
    posterior: PathLike | SurveyPosterior = SURVEY_NAME,
    out: PathLike | None = None,
    segmentation: PathLike | None = None,
    regions: PathLike | None = None,
    overwrite: bool = False,
    draws: int | None = None,
    seed: int = 0,
    coverage: float = DEFAULT_COVERAGE,
    class_prior: Mapping[str, float] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    **options: Any,
) -> Table:
    """Find the radio galaxies in images, and measure and classify each.

    Parameters
    ----------
    images
        FITS images or directories of them, HDUs, HDU lists, or pairs of an array and its WCS; one or several.
    catalogue
        The components that a source finder gave: a path, an astropy table, a ``SkyCoord`` or a DataFrame.
        Only the galaxies that contain one are reported. By default, every galaxy is.
    hosts
        Optical or infrared positions that may be the galaxies' hosts, in any of the same forms.
    scheme
        The convention of the classes, such as ``"radiogalaxynet"``. The default is the posterior's own.
    posterior
        A posterior of galaxies, its path, or ``"survey"``.
    out
        Path of a .fits, .parquet, .vot, .xml, .ecsv or .csv file to write. Repeating the call resumes an
        interrupted run.
    segmentation
        Path of a FITS image to write, in which each pixel holds the id of its galaxy.
    regions
        Path of a DS9 region file to write, with the outline and the host position of each galaxy.
    overwrite
        Whether an output may replace an existing file. It never replaces an input.
    draws
        Number of posterior draws.
    seed
        Random seed of the posterior draws.
    coverage
        Target coverage of the conformal prediction sets, in (0, 1).
    class_prior
        Expected relative frequencies of two or more classes, by name. The default is the training data's.
    workers
        Number of local processes. The default is at most one for each CPU core.
    scheduler
        Address of a Dask scheduler to use instead of local processes.
    progress
        Whether to show a progress bar.
    **options
        ``hdu``, ``plane``, ``pixel_arcsec`` and ``beam_arcsec`` for the images; ``catalogue_table``, ``ra``,
        ``dec`` and ``ra_unit`` for the catalogue; ``host_ra``, ``host_dec`` and ``redshift`` for the hosts.

    Returns
    -------
    astropy.table.Table
        One row for each galaxy, with the ``bnn_`` columns and then those of its host.
    """
    arguments = dict(locals())
    del arguments["options"]
    return run_galaxy_search(stack_chunks, **arguments, **options)


def run_galaxy_search[Result](
    consume: Callable[[Iterator[Table]], Result],
    *,
    images: Images,
    catalogue: Any,
    hosts: Any,
    scheme: str | None,
    posterior: PathLike | SurveyPosterior,
    out: PathLike | None,
    segmentation: PathLike | None,
    regions: PathLike | None,
    overwrite: bool,
    draws: int | None,
    seed: int,
    coverage: float,
    class_prior: Mapping[str, float] | None,
    workers: int | None,
    scheduler: str | None,
    progress: bool = True,
    **options: Any,
) -> Result:
    """As :func:`find_galaxies`, but return what ``consume`` makes of the table's chunks."""
    out = check_output(out, overwrite)
    output_paths = [out, *(None if path is None else Path(path) for path in (segmentation, regions))]
    hosts = read_hosts(hosts, *(options.pop(name, None) for name in ("host_ra", "host_dec", "redshift")))
    prediction = create_prediction_task(posterior, scheme, draws, seed, coverage, class_prior, scheduler)
    if not isinstance(model := prediction.posterior.load_posterior(), SurveyPosterior):
        raise InputError("the posterior classifies stamps; finding galaxies needs one such as survey")
    with open_image_paths(images, scheduler) as paths:
        if catalogue is None:
            sources = open_mosaics(paths, **options)
        else:
            sources = open_sources(paths, catalogue, measures_beam=True, **options)
            if sources.description.key is not None:
                raise InputError("the catalogue must locate its components on FITS images by position")
        input_paths = [
            *sources.input_paths,
            *prediction.posterior.list_paths(),
            *(hosts.paths if hosts else []),
        ]
        with _protect_outputs(output_paths, overwrite, input_paths):
            if out is not None:
                check_writable(
                    out, Table({"id": [1]}), hosts.select_columns(np.array([0, -1])) if hosts else {}
                )
            task = GalaxyTask(prediction, sources.options)
            with run_galaxy_task(task, sources, hosts, out, workers, scheduler, progress) as run:
                _warn_about_components(run)
                run_summary = summarise_galaxies(model, run.iterate_galaxies())
                metadata = create_metadata(prediction, sources, class_prior, None, run_summary, out, hosts)
                result = GalaxyCatalogue(run, model.class_names, hosts, metadata)
                if segmentation is not None:
                    write_segmentation(Path(segmentation), run)
                if regions is not None:
                    write_regions(Path(regions), run, result.iterate_chunks())
                if out is not None:
                    write_catalogue_chunks(out, result.iterate_chunks)
                return consume(result.iterate_chunks())


@contextmanager
def _protect_outputs(paths: list[Path | None], overwrite: bool, input_paths: list[Path]) -> Iterator[None]:
    resolved_paths = [path.resolve() for path in paths if path is not None]
    if len(set(resolved_paths)) < len(resolved_paths):
        raise InputError("out, segmentation and regions must be different files")
    with ExitStack() as stack:
        stack.enter_context(protect_sidecar(paths[0], input_paths))
        for path in paths:
            stack.enter_context(protect_survey_output(path, overwrite, input_paths))
        yield


def _warn_about_components(run: GalaxyRun) -> None:
    if run.positions is not None and (is_missing := run.rows.keys == NO_GALAXY).any():
        statuses, counts = np.unique(run.rows.statuses[is_missing], return_counts=True)
        reasons = ", ".join(f"{count:,} {status}" for status, count in zip(statuses, counts, strict=True))
        message = f"{is_missing.sum():,} of {len(is_missing):,} components are in no galaxy: {reasons}"
        warnings.warn(message, InputWarning, stacklevel=4)
