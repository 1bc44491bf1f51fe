"""``cutouts``: from images and a catalogue to an HDF5 set of stamps, optionally with labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from astropy.table import MaskedColumn, Table

from bnnrg.catalogues.columns import convert_to_strings, find_column_name, get_column, normalise_column_name
from bnnrg.catalogues.coordinates import has_positions, read_positions
from bnnrg.catalogues.labels import read_labels
from bnnrg.datasets import Dataset
from bnnrg.datasets.files import write_group
from bnnrg.errors import InputError
from bnnrg.images.cutouts import CutoutExtractor
from bnnrg.images.hdf5_set import is_labelled
from bnnrg.images.memory import Images, open_image_paths
from bnnrg.images.preprocessing import FIRST, MAX_STAMP_SIZE, STAMP_SIZE, Resolution
from bnnrg.settings import check_count
from bnnrg.storage import PathLike, check_replaceable, write_hdf5
from bnnrg.survey.extraction import ExtractionTask, StampShard
from bnnrg.survey.label_sheets import find_random_rows
from bnnrg.survey.outputs import protect_survey_output
from bnnrg.survey.shards import SourceRecords, merge_shards, run_shards
from bnnrg.survey.sources import POSITION_OPTIONS, open_sources
from bnnrg.survey.tables import CRITERION_COLUMN

ID_COLUMNS = (
    "name",
    "sourcename",
    "componentname",
    "ids",
    "id",
    "sourceid",
    "componentid",
    "objid",
    "bnnname",
    "file",
)
"""Normalised names of the columns that may identify sources, in order of priority."""


@dataclass(frozen=True)
class CutoutCounts:
    """The number of stamps in a set, in total and by class, and the number of skipped rows by reason."""

    stamp_count: int
    class_counts: dict[str, int]
    skipped_counts: dict[str, int]

    def __str__(self) -> str:
        class_lines = (f"  {name}: {count}" for name, count in self.class_counts.items())
        skipped_lines = (f"Left out: {count} {reason}" for reason, count in self.skipped_counts.items())
        return "\n".join([f"{self.stamp_count} stamps", *class_lines, *skipped_lines])


def cutouts(
    images: Images,
    catalogue: Any = None,
    *,
    out: PathLike,
    label: str | None = None,
    class_names: Sequence[str] = (),
    resolution: Resolution = FIRST,
    image_size: int = STAMP_SIZE,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    **options: Any,
) -> CutoutCounts:
    """Extract a stamp for each source, and write the stamps as an HDF5 set.

    Parameters
    ----------
    images
        Paths of FITS mosaics, of FITS or PNG cutouts, of directories of them, or of one HDF5 set; or HDUs,
        HDU lists, or pairs of an array and its WCS.
    catalogue
        The positions: a path, an astropy table, a ``SkyCoord`` or a DataFrame. By default, each image is one
        source at its centre.
    out
        Path of the HDF5 set. Repeating the call resumes an interrupted run.
    label
        Name of the catalogue's column of class labels. Rows without a label are skipped.
    class_names
        Names of the numeric labels 0, 1, 2 and so on.
    resolution
        Pixel scale and beam of the stamps.
    image_size
        Side of a stamp, in pixels.
    overwrite
        Whether ``out`` may replace an existing file.
    workers
        Number of local processes. The default is at most one for each CPU core.
    scheduler
        Address of a Dask scheduler to use instead of local processes.
    progress
        Whether to show a progress bar.
    **options
        ``ra``, ``dec`` and ``ra_unit`` for the catalogue; ``hdu``, ``plane``, ``pixel_arcsec`` and
        ``beam_arcsec`` for the images.

    Returns
    -------
    CutoutCounts
        The numbers of stamps written and of rows skipped. ``str`` formats them.
    """
    check_count("image_size", image_size, minimum=8, maximum=MAX_STAMP_SIZE)
    check_replaceable(out := Path(out), overwrite)
    with open_image_paths(images, scheduler) as paths:
        sources = open_sources(paths, catalogue, **options)
        table, labels, names = sources.table, None, None
        if label is not None:
            column = get_column(table, label)
            if catalogue is None and column.name == "labels":  # The column of an HDF5 set.
                column = MaskedColumn(column, mask=~is_labelled(column))
            labels, names = read_labels(column, class_names)
        requested_rows = np.arange(len(table)) if labels is None else np.flatnonzero(labels >= 0)
        if not len(requested_rows):
            raise InputError("the catalogue has no rows")

        task = ExtractionTask(CutoutExtractor(image_size, resolution, sources.options))
        sources, settings = sources.select_rows(requested_rows), [image_size, vars(resolution)]
        with (
            protect_survey_output(out, overwrite, sources.input_paths),
            run_shards(sources, task, StampShard, settings, out, workers, scheduler, progress) as shards,
        ):
            records = merge_shards(shards, SourceRecords)
            records.report_unreadable_files()
            failure_counts = Counter(
                sorted(status.partition(":")[0] for status in records.statuses[~records.is_ok])
            )
            rows, positions, quality = (
                array[records.is_ok] for array in (records.rows, records.positions, records.quality)
            )
            if not len(rows):
                raise InputError(
                    f"no stamp could be extracted; the statuses are: {', '.join(failure_counts)}"
                )
            if np.isnan(positions).all() and has_positions(table):
                positions = np.stack(read_positions(table, *map(options.get, POSITION_OPTIONS))[:2], 1)[rows]
            class_counts = {}
            if labels is not None and names is not None:
                present_labels, labels, counts = np.unique(
                    labels[rows], return_inverse=True, return_counts=True
                )
                names = tuple(names[index] for index in present_labels)
                class_counts = dict(zip(names, counts.tolist(), strict=True))
            placeholder = np.broadcast_to(np.uint8(0), (len(rows), image_size, image_size))
            resolution = resolution.replace(
                beam_arcsec=round(float(np.median(np.sqrt(quality[:, 2:].prod(1)))), 2)
            )
            ids, is_targeted = read_source_ids(table)[rows], ~find_random_rows(table)[rows]
            data = Dataset(placeholder, labels, names, ids, out.name, positions, resolution, is_targeted)
            with write_hdf5(out) as file:
                stored_images = write_group(file, data, write_pixels=False)
                file["rows"], file["quality"] = rows, quality
                for shard in shards:
                    for index, pixels in zip(
                        rows.searchsorted(shard.rows[shard.is_ok]), shard.pixels, strict=True
                    ):
                        stored_images[index] = pixels
        return CutoutCounts(
            len(rows), class_counts, Counter(unlabelled=len(table) - len(requested_rows)) + failure_counts
        )


def read_source_ids(table: Table) -> np.ndarray:
    """Return the first of the ``ID_COLUMNS`` that ``table`` has, or else the row indices, as text."""
    original_names = {normalise_column_name(name): name for name in reversed(table.colnames)}
    key = next((key for key in ID_COLUMNS if key in original_names), None)
    ids = convert_to_strings(table[original_names[key]] if key else np.arange(len(table)))
    if key == "file":
        ids = [Path(path).name for path in ids]
    elif find_column_name(table.colnames, CRITERION_COLUMN):
        # The label sheet escapes some names with a leading apostrophe.
        ids = [name.removeprefix("'") for name in ids]
    return np.array(ids, str)
