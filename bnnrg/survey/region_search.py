"""Finds and measures the galaxies of one region of an image. Their classes are predicted later."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy.spatial import KDTree

from bnnrg.detection.islands import Islands
from bnnrg.detection.matching import NO_GALAXY, Matches, match_positions
from bnnrg.detection.measurement import Measurements, find_peak_indices, measure_groups
from bnnrg.detection.sky_image import Detection, SkyImage, compute_jacobians
from bnnrg.errors import InputError
from bnnrg.galaxies.posterior import SurveyPosterior
from bnnrg.galaxies.results import CONTEXT_RADIUS, Association, GalaxySelection
from bnnrg.images.cutouts import open_mosaic
from bnnrg.images.fits import ImageOptions
from bnnrg.images.stamp import BLANK, MIN_NEGATIVE_SIGMAS, NEGATIVE, OK, UNDETECTED, UNREADABLE
from bnnrg.images.wcs import Projection
from bnnrg.survey import grades
from bnnrg.survey.galaxy_shards import (
    ANCHOR_TYPE,
    GalaxyShard,
    compute_keys,
    encode_runs,
)
from bnnrg.survey.regions import Region, compute_bounding_box

MIN_PAIR_PROBABILITY = 0.05
"""A position between two galaxies belongs to one of them if they may be a pair with this probability."""
POSITION_SLACK = 25.0
"""In beams: how far from a position its galaxy's brightest pixel is first assumed to lie."""
SURROUNDING_BEAMS, SURROUNDING_SAMPLES = 5.0, 9


@dataclass(frozen=True, eq=False)
class Field:
    """The galaxies in and around a region. Only those whose whole context was read may be reported."""

    image: SkyImage
    detection: Detection
    association: Association
    galaxies: Measurements


@dataclass(frozen=True, eq=False)
class UnclassifiedGalaxies:
    """What completes a region's records. It holds no image, so that many regions are classified at once."""

    selection: GalaxySelection
    evidence: grades.Evidence
    host_rows: np.ndarray
    """The row of each of the selection's hosts in their table."""
    projection: Projection | None


@dataclass(frozen=True, eq=False)
class RegionResult:
    """A shard whose records lack the fields that depend on the prediction."""

    shard: GalaxyShard
    galaxies: UnclassifiedGalaxies | None = None


@dataclass(frozen=True)
class RegionSearch:
    """Searches regions. ``create_records`` returns a number of blank galaxy records."""

    posterior: SurveyPosterior
    options: ImageOptions
    create_records: Callable[[int], np.ndarray]

    def search_region(self, region: Region) -> RegionResult:
        """Return the galaxies of ``region``. An unreadable cutout gives its rows that status."""
        with region.file.require_unchanged():
            try:
                image = _open_sky_image(open_mosaic(region.file, self.options))
                return (
                    self._search_positions(image, region)
                    if len(region.rows)
                    else self._search_tile(image, region)
                )
            except InputError as error:
                if region.box is not None:
                    raise
                status = f"{UNREADABLE}: {str(error).removeprefix(f'{region.file.path}: ')}"
        shard = GalaxyShard.from_galaxies(
            self.create_records(0),
            rows=region.rows,
            statuses=np.full(len(region.rows), status),
            image_indices=np.full(len(region.rows), region.image_index),
        )
        return RegionResult(shard)

    def _find_field(self, image: SkyImage, box: np.ndarray) -> Field:
        detection = image.detect_islands(box)
        association = self.posterior.associate_islands(detection.islands)
        galaxies = measure_groups(association.islands, association.galaxy_indices, detection.noise_map)
        return Field(image, detection, association, galaxies)

    def _search_tile(self, image: SkyImage, region: Region) -> RegionResult:
        assert region.box is not None
        field = self._find_field(image, image.expand_box(region.box, CONTEXT_RADIUS))
        peaks = field.galaxies.peak_pixels
        is_owned = ((peaks >= region.box[0]) & (peaks < region.box[1])).all(1)
        return self._describe_galaxies(field, np.flatnonzero(is_owned), region)

    def _search_positions(self, image: SkyImage, region: Region) -> RegionResult:
        is_cutout = region.box is None
        positions = np.tile((image.shape - 1) / 2, (len(region.rows), 1)) if is_cutout else region.positions
        box = image.expand_box(compute_bounding_box(positions), CONTEXT_RADIUS + POSITION_SLACK)
        while True:
            field = self._find_field(image, box)
            matches = _match_positions(field, positions, is_cutout)
            indices = np.unique(matches.galaxy_indices[matches.galaxy_indices != NO_GALAXY])
            if not len(indices):
                break
            context = image.expand_box(
                compute_bounding_box(field.galaxies.peak_pixels[indices]), CONTEXT_RADIUS
            )
            if (context[0] >= box[0]).all() and (context[1] <= box[1]).all():
                break
            box = np.array([np.minimum(box[0], context[0]), np.maximum(box[1], context[1])])

        is_matched, detection = matches.galaxy_indices != NO_GALAXY, field.detection
        holes = KDTree(
            detection.hole_pixels[detection.hole_depths > MIN_NEGATIVE_SIGMAS] @ image.beam_transform
        )
        is_negative = holes.query(positions @ image.beam_transform)[0] < POSITION_SLACK
        is_blank = ~detection.noise_map.find_valid_pixels(positions)
        result = self._describe_galaxies(field, indices, region)
        shard = replace(
            result.shard,
            rows=region.rows,
            statuses=np.select([is_matched, is_blank, is_negative], [OK, BLANK, NEGATIVE], UNDETECTED),
            matches=np.where(is_matched, np.searchsorted(indices, matches.galaxy_indices), NO_GALAXY),
            is_off_centre=matches.is_off_centre,
            positions=np.stack(convert_to_icrs(image.image.projection, positions), 1),
            image_indices=np.full(len(region.rows), region.image_index),
        )
        return replace(result, shard=shard)

    def _describe_galaxies(self, field: Field, indices: np.ndarray, region: Region) -> RegionResult:
        """Return the result for the galaxies ``indices``, which are ascending, without any rows."""
        if not len(indices):
            return RegionResult(GalaxyShard.from_galaxies(self.create_records(0)))
        image, association, projection = field.image, field.association, field.image.image.projection
        host_rows, host_pixels = np.zeros(0, int), None
        if region.hosts is not None and projection is not None:
            host_pixels = projection.convert_to_pixels(region.hosts.ra, region.hosts.dec).reshape(-1, 2)
            is_projected = np.isfinite(host_pixels).all(1)
            host_rows, host_pixels = region.hosts.rows[is_projected], host_pixels[is_projected]
        records = self.create_records(len(indices))
        galaxies = Measurements(**{name: values[indices] for name, values in vars(field.galaxies).items()})
        records["key"], records["image"] = (
            compute_keys(region.image_index, galaxies.peak_pixels),
            region.image_index,
        )
        records["p_association"] = association.probabilities[indices]
        size_beams = _record_measurements(records, galaxies, image)

        members = np.flatnonzero(np.isin(association.galaxy_indices, indices))
        islands = association.islands.select_islands(members)
        owners = np.searchsorted(indices, association.galaxy_indices[members])
        edge_pixels = _record_edges(records, galaxies, islands, owners, field.detection)
        evidence = grades.Evidence(
            is_sidelobe=grades.find_sidelobes(field.detection, field.galaxies)[indices],
            is_touching=grades.find_touching_galaxies(association)[indices],
            is_small=galaxies.is_unresolved | (size_beams < grades.MIN_SIZE_BEAMS),
            is_faint=(galaxies.peak_snr < grades.MIN_PEAK_SNR)
            & (galaxies.fluxes < grades.MIN_FLUX_SNR * galaxies.flux_errors),
            is_ambiguous=grades.find_ambiguous_galaxies(association)[indices],
            is_at_edge=records["edge"],
        )

        anchor_indices = np.r_[find_peak_indices(islands), edge_pixels]
        pixel_owners = owners[islands.island_indices]
        anchors = (
            pixel_owners[anchor_indices],
            *convert_to_icrs(image.image.projection, islands.pixels[anchor_indices]),
        )
        shard = GalaxyShard.from_galaxies(
            records,
            runs=encode_runs(islands.pixels, pixel_owners),
            anchors=np.asarray(np.rec.fromarrays(anchors, dtype=ANCHOR_TYPE)),
        )
        selection = GalaxySelection(association, indices, host_pixels)
        return RegionResult(shard, UnclassifiedGalaxies(selection, evidence, host_rows, projection))


_open_sky_image = lru_cache(1)(SkyImage)


def convert_to_icrs(projection: Projection | None, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the right ascension and declination of ``pixels``, or NaN without a ``projection``."""
    if projection is None:
        return np.full(len(pixels), np.nan), np.full(len(pixels), np.nan)
    return projection.convert_to_icrs(*pixels.T)


def _match_positions(field: Field, positions: np.ndarray, accepts_nearby: bool) -> Matches:
    association = field.association
    owners, islands = association.pairs[association.pair_probabilities > MIN_PAIR_PROBABILITY].T
    is_outside = association.galaxy_indices[islands] != owners
    pairs = np.stack([owners[is_outside], association.galaxy_indices[islands[is_outside]]], 1)
    return match_positions(
        positions, association.islands, association.galaxy_indices, field.galaxies, pairs, accepts_nearby
    )


def _record_measurements(records: np.ndarray, galaxies: Measurements, image: SkyImage) -> np.ndarray:
    """Store ``galaxies`` in ``records`` in sky units, and return their sizes in beams."""
    inverses = np.linalg.inv(compute_jacobians(image.image, galaxies.peak_pixels))
    north, west = np.matvec(inverses, galaxies.major_axes).T
    records["position_angle"] = np.degrees(np.arctan2(-west, north)) % 180
    records["size"] = np.linalg.norm(np.matvec(inverses, galaxies.size_vectors), axis=1)
    records["flux"], records["flux_error"] = image.flux_scale * np.array(
        [galaxies.fluxes, galaxies.flux_errors]
    )
    records["peak"], records["snr"] = image.flux_scale * galaxies.peak_snr * galaxies.noise, galaxies.peak_snr
    records["noise"] = np.nan_to_num(image.flux_scale, nan=1) * galaxies.noise
    records["beam"], records["extent"] = image.beam_arcsec, galaxies.extents * image.beam_arcsec
    records["box"], records["island_count"] = galaxies.boxes, galaxies.island_counts
    records["unresolved"], records["too_large"] = galaxies.is_unresolved, galaxies.extents > CONTEXT_RADIUS
    return np.linalg.norm(galaxies.size_vectors @ image.beam_transform, axis=1)


def _record_edges(
    records: np.ndarray, galaxies: Measurements, islands: Islands, owners: np.ndarray, detection: Detection
) -> np.ndarray:
    """Store how near the galaxies are to missing data, and return the indices of the pixels that touch it."""
    distances = detection.compute_edge_distances(galaxies.peak_pixels, CONTEXT_RADIUS)
    records["edge_distance"] = distances * records["beam"]
    is_near = distances <= 1.1 * galaxies.extents + grades.EDGE_BEAMS
    indices = islands.find_pixel_indices(np.flatnonzero(is_near[owners]))
    indices = indices[
        detection.compute_edge_distances(islands.pixels[indices], CONTEXT_RADIUS) <= grades.EDGE_BEAMS
    ]
    records["edge"][owners[islands.island_indices[indices]]] = True

    margins = SURROUNDING_BEAMS / np.sqrt(islands.pixel_area)
    fractions = np.indices((SURROUNDING_SAMPLES,) * 2).reshape(2, -1).T / (SURROUNDING_SAMPLES - 1)
    first, last = galaxies.boxes[:, :1] - margins, galaxies.boxes[:, 1:] + margins
    records["valid_fraction"] = detection.noise_map.find_valid_pixels(
        first + fractions * (last - first)
    ).mean(1)
    return indices
