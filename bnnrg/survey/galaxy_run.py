"""A run of the galaxy models over images, which ``find_galaxies`` and ``classify`` both report."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bnnrg.catalogues.columns import find_column_name
from bnnrg.detection.matching import NO_GALAXY
from bnnrg.detection.sky_image import compute_stated_covariance, parse_flux_unit
from bnnrg.images.cutouts import FileBatch, MosaicBatch, SetBatch
from bnnrg.images.fits import FitsImage
from bnnrg.images.input_files import InputFile, warn_about_inputs
from bnnrg.images.stamp import NO_POSITION, OK, OUT_OF_BOUNDS, UNDETECTED
from bnnrg.survey import regions
from bnnrg.survey.galaxy_shards import GalaxyShard
from bnnrg.survey.galaxy_task import GalaxyTask
from bnnrg.survey.hosts import Hosts
from bnnrg.survey.overlaps import GalaxyIndex, index_galaxies
from bnnrg.survey.regions import Region, RegionBatch, StampBatch
from bnnrg.survey.row_matching import read_keys
from bnnrg.survey.shards import ShardPlan, ShardStore, run_plan, split_rows
from bnnrg.survey.sources import Sources

MIN_WORKER_MEGAPIXELS, MIN_WORKER_CUTOUTS = 10, 50
"""Starting a worker takes as long as processing this much."""


class RowGalaxies(NamedTuple):
    """The result for each row of the catalogue."""

    statuses: np.ndarray
    keys: np.ndarray
    """The key of the row's galaxy, or ``NO_GALAXY``."""
    is_off_centre: np.ndarray
    image_indices: np.ndarray
    """The image on which the row was sought, or -1."""
    positions: np.ndarray
    """(row, 2): right ascension and declination in degrees."""


@dataclass(frozen=True, eq=False)
class GalaxyRun:
    """The shards of a finished run."""

    sources: Sources
    shards: ShardStore[GalaxyShard]
    index: GalaxyIndex
    positions: np.ndarray | None
    """(row, 2): the catalogue's ICRS positions, NaN for cutouts. None if there is no catalogue."""

    @cached_property
    def keys(self) -> np.ndarray:
        """The ascending keys of the reported galaxies. A galaxy's id is one more than its index here."""
        if self.positions is None:
            return np.unique(self.index.preferred_keys)
        return np.unique(self.rows.keys[self.rows.keys != NO_GALAXY])

    @cached_property
    def rows(self) -> RowGalaxies:
        """Each row's best result, of those on all the mosaics that contain it."""
        assert self.positions is not None
        parts = []
        for shard in self.shards:
            keys = np.r_[shard.galaxies["key"], NO_GALAXY][shard.matches]
            statuses = shard.statuses.astype("T")
            parts.append(
                (shard.rows, statuses, keys, shard.is_off_centre, shard.image_indices, shard.positions)
            )
        rows, statuses, keys, is_off_centre, images, positions = map(np.concatenate, zip(*parts, strict=True))
        own_keys, is_merged = keys.copy(), (statuses == OK) & ~self._find_pinned_rows()[rows]
        keys[is_merged] = self.index.get_preferred_keys(keys[is_merged])
        order = np.lexsort((images, keys != own_keys, statuses != UNDETECTED, statuses != OK, rows))
        best = order[np.flatnonzero(np.diff(rows[order], prepend=-1))]

        count, has_position = len(self.positions), np.isfinite(self.positions[:, 0])
        result = RowGalaxies(
            np.where(has_position, OUT_OF_BOUNDS, NO_POSITION).astype("T"),
            np.full(count, NO_GALAXY),
            np.zeros(count, bool),
            np.full(count, -1),
            self.positions.copy(),
        )
        for target, values in zip(result, (statuses, keys, is_off_centre, images, positions), strict=True):
            target[rows[best]] = values[best]
        result.positions[has_position] = self.positions[has_position]
        return result

    def iterate_galaxies(self) -> Iterator[np.ndarray]:
        """Yield the records of the reported galaxies in chunks, in the order of ``keys``."""
        pending, limits = None, [*self.index.first_keys[1:], np.iinfo(np.int64).max]
        for shard, limit in zip(self.shards, limits, strict=True):
            records = shard.galaxies[self.find_ids(shard.galaxies["key"]) > 0]
            pending = records if pending is None else np.concatenate([pending, records])
            pending = pending[np.unique(pending["key"], return_index=True)[1]]
            ready, pending = np.split(pending, [np.searchsorted(pending["key"], limit)])
            yield ready

    def find_ids(self, keys: np.ndarray) -> np.ndarray:
        """Return the id of each of ``keys``, or 0 if that galaxy is not reported."""
        indices = np.searchsorted(self.keys, keys)
        if not len(self.keys):
            return indices
        return np.where(self.keys.take(indices, mode="clip") == keys, indices + 1, 0)

    def _find_pinned_rows(self) -> np.ndarray:
        """Return a mask of the rows that select their image in the column ``file``."""
        table = self.sources.table
        if not find_column_name(table.colnames, "file"):
            return np.zeros(len(table), bool)
        return np.array(list(map(bool, read_keys(table, "file"))), bool)


@contextmanager
def run_galaxy_task(
    task: GalaxyTask,
    sources: Sources,
    hosts: Hosts | None,
    out: Path | None,
    workers: int | None,
    scheduler: str | None,
    progress: bool,
) -> Iterator[GalaxyRun]:
    """Yield the finished run. Sources without a table's columns stand for every galaxy in their files."""
    positions, batches = None, list[RegionBatch | StampBatch]()
    if sources.table.colnames:
        positions, batches = _plan_rows(sources, hosts)
    else:
        images = enumerate(zip(_open_images(sources, sources.files), sources.files, strict=True))
        tiles = [tile for i, (image, file) in images for tile in regions.plan_tiles(image, file, i, hosts)]
        batches += regions.group_regions(tiles)
    prediction, is_keyed = task.prediction, sources.description.key is not None
    tiling = regions.TILE_BEAMS, regions.MAX_TILE_PIXELS, regions.MAX_ENLARGED_TILE_PIXELS
    layout = *tiling, regions.BATCH_PIXELS, regions.BATCH_REGIONS
    inputs = sources.fingerprint, prediction.list_settings(), task.posterior.scheme, hosts and hosts.digest
    plan = ShardPlan(
        fingerprint=[inputs, layout, positions is None, str(task.create_empty_shard().galaxies.dtype)],
        rows=[batch.rows for batch in batches],
        create_batch=batches.__getitem__,
        sizes=[len(batch.rows) if is_keyed else _count_megapixels(batch) for batch in batches],
        unit="sources" if is_keyed else "megapixels",
        min_worker_size=MIN_WORKER_CUTOUTS if is_keyed else MIN_WORKER_MEGAPIXELS,
    )
    # Only this process has a posterior that was passed as an object.
    workers = workers if prediction.posterior.instance is None else 1
    with run_plan(plan, task, GalaxyShard, out, workers, scheduler, progress) as shards:
        index = index_galaxies(shards, sources.files, sources.options, not is_keyed)
        sources.check_unchanged()
        yield GalaxyRun(sources, shards, index, positions)


def _count_megapixels(batch: RegionBatch | StampBatch) -> int:
    assert isinstance(batch, RegionBatch)
    return -(-sum(region.pixel_count for region in batch.regions) // 10**6)


def _open_images(sources: Sources, files: list[InputFile]) -> Iterator[FitsImage]:
    """Yield the image of each of ``files`` after checking its beam, and then warn about unknown units."""
    notes = []
    for file in files:
        compute_stated_covariance(image := FitsImage(file.path, sources.options))
        notes += [f"{image.unit!r} in {file.name}"] if np.isnan(parse_flux_unit(image.unit)) else []
        yield image
    warn_about_inputs("BUNIT is {}, which is not a flux density, so the fluxes are NaN", notes)


def _plan_rows(sources: Sources, hosts: Hosts | None) -> tuple[np.ndarray, list[RegionBatch | StampBatch]]:
    """Return the position of each row of ``sources``, and the batches that find their galaxies."""
    positions, image_indices = (
        np.full((len(sources.table), 2), np.nan),
        {f: i for i, f in enumerate(sources.files)},
    )
    rows_by_file, stamp_batches = defaultdict(list), list[RegionBatch | StampBatch]()
    for rows in split_rows(np.arange(len(sources.table))):
        match sources.create_batch(rows):
            case MosaicBatch(_, ra, dec, candidate_files):
                positions[rows] = np.stack([ra, dec], 1)
                for row, files in zip(rows.tolist(), candidate_files, strict=True):
                    for file in files:
                        rows_by_file[file].append(row)
            case FileBatch(_, files):
                for row, file in zip(rows.tolist(), files, strict=True):
                    rows_by_file[file].append(row)
            case SetBatch() as stamps:
                stamp_batches.append(StampBatch(stamps, np.zeros(len(rows), int)))

    png_rows = np.array([row for file, rows in rows_by_file.items() if file.is_png for row in rows], int)
    for rows in split_rows(png_rows) if len(png_rows) else ():
        batch = sources.create_batch(rows)
        assert isinstance(batch, FileBatch)
        stamp_batches.append(StampBatch(batch, np.array([image_indices[file] for file in batch.files])))
    if hosts is not None and stamp_batches:
        warn_about_inputs("{} is ignored for PNG cutouts and HDF5 sets, which have no WCS", ["--hosts"])

    files = [file for file in sources.files if file.is_fits and file in rows_by_file]
    templates = [Region(file, image_indices[file], rows=np.array(rows_by_file[file])) for file in files]
    if sources.description.key is not None:
        planned = [regions.plan_cutout(template, sources.options, hosts) for template in templates]
    else:
        planned = [
            region
            for image, template in zip(_open_images(sources, files), templates, strict=True)
            for region in regions.plan_positions(image, template, positions[template.rows], hosts)
        ]
    return positions, [*regions.group_regions(planned), *stamp_batches]
