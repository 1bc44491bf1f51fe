"""Selection of one version of each galaxy that several overlapping mosaics contain."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.recfunctions import repack_fields
from scipy.spatial import KDTree

from bnnrg.images.fits import FitsImage, ImageOptions
from bnnrg.images.input_files import InputFile
from bnnrg.images.sphere import compute_unit_vectors
from bnnrg.survey.galaxy_shards import GalaxyShard, decode_runs
from bnnrg.survey.shards import ShardStore

INDEX_FIELDS = ["key", "image", "beam", "noise", "extent", "edge_distance"]
PREFERRED_EDGE_BEAMS = 20
"""A version that is further from an edge is preferred to one that is nearer, whatever their noise."""


@dataclass(frozen=True, eq=False)
class GalaxyIndex:
    """The keys of all the galaxies in a run's shards."""

    keys: np.ndarray
    """Distinct and ascending."""
    preferred_keys: np.ndarray
    """For each of ``keys``, that of the version of the galaxy that is reported."""
    first_keys: np.ndarray
    """(shard,): the least key in that shard or a later one."""

    def get_preferred_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return the reported version of each of ``keys``."""
        return self.preferred_keys[np.searchsorted(self.keys, keys)]


@dataclass(frozen=True, eq=False)
class Patch:
    """The anchors of one shard's galaxies on one image, and a sphere around their unit vectors."""

    shard_index: int
    image_index: int
    keys: np.ndarray
    anchors: np.ndarray
    centre: np.ndarray
    radius: float


def index_galaxies(
    shards: ShardStore[GalaxyShard], files: Sequence[InputFile], options: ImageOptions, merges_images: bool
) -> GalaxyIndex:
    """Return the index of ``shards``. With ``merges_images``, galaxies that share emission are one."""
    parts, patches = [], list[Patch]()
    for shard_index, shard in enumerate(shards):
        parts.append(repack_fields(shard.galaxies[INDEX_FIELDS]))
        patches += _list_patches(shard, shard_index) if merges_images else []
    first_keys = np.array([part["key"].min(initial=np.iinfo(np.int64).max) for part in parts])
    galaxies = np.concatenate(parts)
    keys, first_indices = np.unique(galaxies["key"], return_index=True)
    pairs = np.concatenate([np.zeros((0, 2), int), *_find_shared_emission(patches, shards, files, options)])
    preferred_indices = _select_versions(galaxies[first_indices], np.searchsorted(keys, pairs))
    return GalaxyIndex(keys, keys[preferred_indices], np.minimum.accumulate(first_keys[::-1])[::-1])


def _list_patches(shard: GalaxyShard, shard_index: int) -> Iterator[Patch]:
    anchors = shard.anchors[np.isfinite(shard.anchors["ra"])]
    keys, images, extents, beams = (
        shard.galaxies[name][anchors["galaxy"]] for name in ("key", "image", "extent", "beam")
    )
    for image_index in np.unique(images).tolist():
        is_selected = images == image_index
        vectors = compute_unit_vectors(anchors["ra"][is_selected], anchors["dec"][is_selected])
        margin = np.radians((extents + 2 * beams)[is_selected].max() / 3600)
        radius = np.linalg.norm(vectors - vectors.mean(0), axis=1).max() + 2 * margin
        yield Patch(
            shard_index, image_index, keys[is_selected], anchors[is_selected], vectors.mean(0), radius
        )


def _find_shared_emission(
    patches: list[Patch], shards: ShardStore[GalaxyShard], files: Sequence[InputFile], options: ImageOptions
) -> Iterator[np.ndarray]:
    """Yield pairs of keys on different images, where an anchor of one is within a beam of the other."""
    tree = KDTree(np.reshape([patch.centre for patch in patches], (-1, 3)))
    max_radius, shard, shard_index = max((patch.radius for patch in patches), default=0), None, -1
    for patch in patches:
        neighbours = [
            other
            for other in map(
                patches.__getitem__, tree.query_ball_point(patch.centre, patch.radius + max_radius)
            )
            if other.image_index != patch.image_index
            and np.linalg.norm(other.centre - patch.centre) <= other.radius + patch.radius
        ]
        if not neighbours:
            continue
        if shard is None or shard_index != patch.shard_index:
            shard, shard_index = shards.load_shard(patch.shard_index), patch.shard_index
        pixels, owners = decode_runs(
            shard.runs[shard.galaxies["image"][shard.runs["galaxy"]] == patch.image_index]
        )
        image = FitsImage(files[patch.image_index].path, options)
        assert image.projection is not None
        radius = shard.galaxies["beam"][owners[0]] / image.pixel_arcsec
        pixel_tree = KDTree(pixels, balanced_tree=False, compact_nodes=False)
        for other in neighbours:
            points = image.projection.convert_to_pixels(other.anchors["ra"], other.anchors["dec"])
            is_projected = np.isfinite(points).all(1)
            distances, nearest = pixel_tree.query(points[is_projected], distance_upper_bound=radius)
            matched_keys = shard.galaxies["key"][owners[nearest[np.isfinite(distances)]]]
            yield np.stack([other.keys[is_projected][np.isfinite(distances)], matched_keys], 1)


def _select_versions(galaxies: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return each galaxy's index, or that of the better version for which it is dropped.

    A galaxy is dropped only for a version that is kept, so no emission is left without a galaxy.
    """
    first, second = np.concatenate([pairs, pairs[:, ::-1]]).T
    extents, distances, beams = galaxies["extent"], galaxies["edge_distance"], galaxies["beam"]
    # A version may be partial if another is larger, and would reach past its edge.
    is_smaller = (extents[first] < extents[second]) & (distances[first] < extents[second] + 2 * beams[first])
    is_partial = np.bincount(first, is_smaller, len(galaxies)) > 0
    ranks = np.lexsort((galaxies["noise"], distances < PREFERRED_EDGE_BEAMS * beams, is_partial)).argsort()
    is_worse = ranks[first] > ranks[second]
    worse, better, preferred = first[is_worse], second[is_worse], np.arange(len(galaxies))
    for index in np.lexsort((ranks[better], ranks[worse])):
        if preferred[worse[index]] == worse[index] and preferred[better[index]] == better[index]:
            preferred[worse[index]] = better[index]
    return preferred
