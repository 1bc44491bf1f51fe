"""The division of a run into regions of images, each of which is processed without the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product

import numpy as np

from bnnrg.errors import InputError
from bnnrg.galaxies.results import CONTEXT_RADIUS
from bnnrg.images.cutouts import FileBatch, SetBatch
from bnnrg.images.fits import FitsImage, ImageOptions
from bnnrg.images.input_files import InputFile
from bnnrg.images.sphere import Cap
from bnnrg.survey.galaxy_shards import MAX_IMAGE_SIDE
from bnnrg.survey.hosts import HostCandidates, Hosts

TILE_BEAMS, MAX_TILE_PIXELS = 700, 8192
"""The side of a tile. It determines a worker's memory, and does not affect the result."""
MAX_ENLARGED_TILE_PIXELS = 7000
"""The tiles of a large image are up to twice as wide, so that their margins are less of the work."""
ASSUMED_BEAM_PIXELS, MAX_MEASURED_BEAM_PIXELS = 4, 12
"""For planning, before a beam that the header lacks has been measured."""
BATCH_PIXELS, BATCH_REGIONS = 2**22, 128
"""A shard collects regions until it reaches either."""
REGION_OVERHEAD_PIXELS = 2**19
"""Starting a region takes as long as processing this many pixels."""


@dataclass(frozen=True, eq=False)
class Region:
    """A part of one image: a tile, whose galaxies are all reported, or the surroundings of positions."""

    file: InputFile
    image_index: int
    box: np.ndarray | None = None
    """(2, 2): the start and the stop, in pixels. None means the source at the centre of a cutout."""
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The catalogue's rows, if this is not a tile."""
    positions: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))
    """(row, 2): their pixel coordinates."""
    hosts: HostCandidates | None = None
    pixel_count: int = 0
    """An estimate of the number of pixels to be read."""


@dataclass(frozen=True, eq=False)
class RegionBatch:
    """The regions of one shard."""

    regions: list[Region]

    @property
    def rows(self) -> np.ndarray:
        """The catalogue's rows, of all regions."""
        return np.concatenate([np.zeros(0, int), *(region.rows for region in self.regions)])


@dataclass(frozen=True, eq=False)
class StampBatch:
    """The PNG cutouts, or the images of a set, of one shard. Each is one galaxy."""

    stamps: FileBatch | SetBatch
    image_indices: np.ndarray
    """(row,): the index of each row's file among the run's."""

    @property
    def rows(self) -> np.ndarray:
        """The catalogue's rows."""
        return self.stamps.rows


def plan_tiles(image: FitsImage, file: InputFile, image_index: int, hosts: Hosts | None) -> Iterator[Region]:
    """Yield the tiles that partition ``image``, in raster order."""
    bounds = [pairwise(_divide_length(image, length).tolist()) for length in image.shape]
    for rows, columns in product(*bounds):
        yield _create_region(image, Region(file, image_index), np.transpose([rows, columns]), hosts)


def plan_positions(
    image: FitsImage, template: Region, coordinates: np.ndarray, hosts: Hosts | None
) -> Iterator[Region]:
    """Yield regions that cover the ICRS ``coordinates`` of ``template.rows``, with few pixels to spare."""
    assert image.projection is not None
    positions = image.projection.convert_to_pixels(*coordinates.T)
    tile_indices = [
        np.searchsorted(_divide_length(image, length)[1:-1], positions[:, axis])
        for axis, length in enumerate(image.shape)
    ]
    keys = tile_indices[0] * MAX_IMAGE_SIDE + tile_indices[1]
    order = np.argsort(keys, kind="stable")
    for tile in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        for group in _split_positions(image, positions, tile)[1]:
            region = replace(template, rows=template.rows[group], positions=positions[group])
            yield _create_region(image, region, compute_bounding_box(positions[group]), hosts)


def plan_cutout(template: Region, options: ImageOptions, hosts: Hosts | None) -> Region:
    """Return the region of the source at the centre of a cutout. Its header is read only for ``hosts``."""
    if hosts is None:
        return template
    image = FitsImage(template.file.path, options)
    return replace(
        template, hosts=hosts.select_candidates(compute_cap(image, np.array([[0, 0], image.shape])))
    )


def group_regions(regions: Sequence[Region]) -> list[RegionBatch]:
    """Return batches of consecutive ``regions``. There is always at least one."""
    batches, pixel_count = [RegionBatch([])], 0
    for region in regions:
        if pixel_count >= BATCH_PIXELS or len(batches[-1].regions) >= BATCH_REGIONS:
            batches.append(RegionBatch([]))
            pixel_count = 0
        batches[-1].regions.append(region)
        pixel_count += region.pixel_count
    return batches


def compute_bounding_box(pixels: np.ndarray) -> np.ndarray:
    """Return the start and the stop of the pixels that contain the coordinates ``pixels``."""
    return np.rint([pixels.min(0), pixels.max(0)]).astype(int) + np.array([[0], [1]])


def compute_cap(image: FitsImage, box: np.ndarray) -> Cap:
    """Return a spherical cap that contains the pixels in ``box``."""
    if image.projection is None:
        return Cap(np.zeros(3), -np.inf)
    y, x = np.meshgrid(*(np.linspace(start - 1, stop, 9) for start, stop in box.T))
    return Cap.from_positions(*image.projection.convert_to_icrs(y.ravel(), x.ravel()))


def _get_beam_pixels(image: FitsImage, default: float = ASSUMED_BEAM_PIXELS) -> float:
    return image.beam.major / image.pixel_arcsec if image.beam else default


def _divide_length(image: FitsImage, length: int) -> np.ndarray:
    if length > MAX_IMAGE_SIDE:
        raise InputError(f"{image.path} has a side of {length:,} pixels; the limit is {MAX_IMAGE_SIDE:,}")
    side = min(TILE_BEAMS * _get_beam_pixels(image), MAX_TILE_PIXELS)
    side = max(side, min(2 * side, MAX_ENLARGED_TILE_PIXELS, length / 2))
    return np.linspace(0, length, max(round(length / side), 1) + 1).astype(int)


def _add_context(image: FitsImage, box: np.ndarray, beam_pixels: float) -> np.ndarray:
    return np.clip(box + np.array([[-1], [1]]) * int(CONTEXT_RADIUS * beam_pixels), 0, image.shape)


def _count_pixels(image: FitsImage, box: np.ndarray) -> int:
    return int(np.diff(_add_context(image, box, _get_beam_pixels(image)), axis=0).prod())


def _create_region(image: FitsImage, template: Region, box: np.ndarray, hosts: Hosts | None) -> Region:
    # A position's galaxy may have its brightest pixel a whole context away.
    host_box = _add_context(image, box, 2 * _get_beam_pixels(image, MAX_MEASURED_BEAM_PIXELS))
    candidates = hosts.select_candidates(compute_cap(image, host_box)) if hosts else None
    return replace(template, box=box, hosts=candidates, pixel_count=_count_pixels(image, box))


def _split_positions(
    image: FitsImage, positions: np.ndarray, indices: np.ndarray
) -> tuple[int, list[np.ndarray]]:
    """Return the cost in pixels, and the groups, of the cheapest recursive bisection of ``indices``."""
    box = compute_bounding_box(points := positions[indices])
    cost, spans = _count_pixels(image, box) + REGION_OVERHEAD_PIXELS, box[1] - box[0]
    if spans.max() < max(2 * CONTEXT_RADIUS * _get_beam_pixels(image), 2):
        return cost, [indices]
    is_lower = points[:, spans.argmax()] < box[:, spans.argmax()].mean() - 0.5
    lower_cost, lower_groups = _split_positions(image, positions, indices[is_lower])
    upper_cost, upper_groups = _split_positions(image, positions, indices[~is_lower])
    if lower_cost + upper_cost < cost:
        return lower_cost + upper_cost, lower_groups + upper_groups
    return cost, [indices]
