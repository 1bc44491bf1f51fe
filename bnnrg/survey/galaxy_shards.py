"""The records that a batch of regions produces, and that a run saves. This module does not import JAX."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from bnnrg.detection.islands import expand_ranges
from bnnrg.detection.matching import NO_GALAXY
from bnnrg.images.stamp import OK

MAX_IMAGE_SIDE = 1_000_000
FLOAT_FIELDS = (
    *("position_error", "host_probability", "flux", "flux_error", "peak", "snr", "size", "position_angle"),
    *("beam", "noise", "extent", "edge_distance", "valid_fraction", "p_association", "p_bent"),
    *("entropy", "mutual_information", "energy", "shift_pvalue"),
)
"""Angles are in arcseconds, and the noise is in the image's unit if that is not a flux density."""
FLAG_FIELDS = "unresolved", "edge", "too_large"
RUN_TYPE = np.dtype([("galaxy", "i4"), ("row", "i4"), ("column", "i4"), ("length", "i4")])
"""A horizontal run of a galaxy's pixels."""
ANCHOR_TYPE = np.dtype([("galaxy", "i4"), ("ra", "f8"), ("dec", "f8")])
"""A point on a galaxy, by which it is recognised in another image."""


def compute_keys(image_index: int | np.ndarray, peak_pixels: np.ndarray) -> np.ndarray:
    """Return integers that identify galaxies, and sort them by image and then in raster order."""
    return (image_index * MAX_IMAGE_SIDE + peak_pixels[:, 0]) * MAX_IMAGE_SIDE + peak_pixels[:, 1]


def create_galaxy_records(count: int, class_count: int, draw_count: int, feature_count: int) -> np.ndarray:
    """Return a structured array of ``count`` galaxies, whose fields are NaN, false or -1."""
    layout: list[Any] = [
        ("key", "i8"),
        *((name, "i4") for name in ("image", "island_count", "host_index", "reason")),
        ("box", "i4", (2, 2)),
        *((name, "f8") for name in ("ra", "dec")),
        *((name, "f4") for name in FLOAT_FIELDS),
        *((name, "?") for name in FLAG_FIELDS),
        ("probabilities", "f4", (class_count, 3)),
        ("conformal_set", "?", (class_count,)),
        ("draws", "f4", (draw_count, class_count)),
        ("features", "f4", (feature_count,)),
    ]
    records = np.zeros(count, layout)
    for name, code, *_ in layout:
        records[name] = {"i": -1, "f": np.nan, "?": False}[code[0]]
    return records


@dataclass(frozen=True, eq=False)
class GalaxyShard:
    """The galaxies of one batch, and the galaxy of each of its catalogue rows."""

    galaxies: np.ndarray
    runs: np.ndarray
    anchors: np.ndarray
    rows: np.ndarray
    statuses: np.ndarray
    matches: np.ndarray
    """(row,): an index into ``galaxies``, or ``NO_GALAXY``."""
    is_off_centre: np.ndarray
    positions: np.ndarray
    """(row, 2): right ascension and declination in degrees."""
    image_indices: np.ndarray

    @staticmethod
    def from_galaxies(galaxies: np.ndarray, **arrays: np.ndarray) -> GalaxyShard:
        """Return a shard in which the fields that are not in ``arrays`` are empty, or have no match."""
        count = len(arrays.get("rows", ()))
        defaults = {
            "runs": np.zeros(0, RUN_TYPE),
            "anchors": np.zeros(0, ANCHOR_TYPE),
            "rows": np.zeros(0, int),
            "statuses": np.full(count, OK),
            "matches": np.full(count, NO_GALAXY),
            "is_off_centre": np.zeros(count, bool),
            "positions": np.full((count, 2), np.nan),
            "image_indices": np.full(count, -1),
        }
        return GalaxyShard(galaxies, **defaults | arrays)


def concatenate_shards(shards: Sequence[GalaxyShard]) -> GalaxyShard:
    """Return ``shards`` as one, with their references to galaxies renumbered."""
    arrays = {
        field.name: np.concatenate([vars(shard)[field.name] for shard in shards])
        for field in fields(GalaxyShard)
    }
    offsets = np.cumsum([0, *(len(shard.galaxies) for shard in shards[:-1])])
    for name in "runs", "anchors":
        arrays[name]["galaxy"] += np.repeat(offsets, [len(vars(shard)[name]) for shard in shards])
    arrays["matches"] += np.repeat(offsets, [len(shard.rows) for shard in shards]) * (arrays["matches"] >= 0)
    return GalaxyShard(**arrays)


def encode_runs(pixels: np.ndarray, galaxy_indices: np.ndarray) -> np.ndarray:
    """Return the horizontal runs of ``pixels``, each of which belongs to one of the galaxies."""
    steps = np.diff(np.column_stack([galaxy_indices, pixels]), axis=0, prepend=-2)
    starts = np.flatnonzero((steps != (0, 0, 1)).any(1))
    columns = galaxy_indices[starts], *pixels[starts].T, np.diff(starts, append=len(pixels))
    return np.asarray(np.rec.fromarrays(columns, dtype=RUN_TYPE))


def decode_runs(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels of ``runs``, and the galaxy of each."""
    lengths = runs["length"].astype(int)
    pixels = np.stack([runs["row"].repeat(lengths), expand_ranges(runs["column"], lengths)], 1)
    return pixels, runs["galaxy"].repeat(lengths)
