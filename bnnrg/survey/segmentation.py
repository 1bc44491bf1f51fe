"""The outputs that show where the galaxies are: a segmentation image, and DS9 regions."""

import gzip
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import Table

from bnnrg.catalogues.fits_writer import BLOCK_BYTES
from bnnrg.images.fits import FitsImage
from bnnrg.storage import write_atomically
from bnnrg.survey.galaxy_run import GalaxyRun
from bnnrg.survey.galaxy_shards import RUN_TYPE, decode_runs
from bnnrg.survey.grades import RELIABLE

STRIP_PIXELS = 2**22
OUTLINE_SIDE_COUNT = 16


def write_segmentation(path: Path, run: GalaxyRun) -> None:
    """Write one HDU for each image, in which a pixel holds its galaxy's id or 0. ``.gz`` is compressed."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with write_atomically(path) as temporary_path, opener(temporary_path, "wb") as file:
        for index, (name, image, runs) in enumerate(_iterate_images(run)):
            height, width = image.shape
            header = (fits.ImageHDU if index else fits.PrimaryHDU)(np.zeros((1, 1), np.int32)).header
            header.update(NAXIS1=width, NAXIS2=height, EXTNAME=ascii(name)[1:-1][-60:])
            header.update(image.projection.create_header() if image.projection else {})
            file.write(header.tostring().encode())
            runs, strip_height = runs[np.argsort(runs["row"])], max(STRIP_PIXELS // width, 1)
            for top in range(0, height, strip_height):
                strip = np.zeros((min(strip_height, height - top), width), ">i4")
                pixels, ids = decode_runs(
                    runs[slice(*np.searchsorted(runs["row"], [top, top + strip_height]))]
                )
                strip[pixels[:, 0] - top, pixels[:, 1]] = ids
                file.write(strip.tobytes())
            file.write(bytes(-4 * height * width % BLOCK_BYTES))


def write_regions(path: Path, run: GalaxyRun, tables: Iterable[Table]) -> None:
    """Write a labelled outline and a cross for each galaxy. ``tables`` are their rows, in order of id."""
    rows = (
        row
        for table in tables
        for row in zip(
            *(table[f"bnn_{name}"].tolist() for name in ("ra", "dec", "class", "grade")), strict=True
        )
    )
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.write("# Region file format: DS9 version 4.1\n")
        for _, image, runs in _iterate_images(run):
            ids, vertices = compute_outlines(runs)
            points = vertices.reshape(-1, 2).T
            points = image.projection.convert_to_icrs(*points) if image.projection else points[::-1] + 1
            file.write("icrs\n" if image.projection else "image\n")
            outlines = np.stack(points, 1).reshape(len(ids), 2 * OUTLINE_SIDE_COUNT)
            for galaxy_id, outline, (ra, dec, class_name, grade) in zip(ids, outlines, rows, strict=False):
                colour, label = "green" if grade == RELIABLE else "yellow", f"{galaxy_id} {class_name}"
                coordinates = ",".join(f"{value:.6f}" for value in outline.tolist())
                file.write(f"polygon({coordinates}) # color={colour} text={{{label.replace('}', ')')}}}\n")
                if image.projection:
                    file.write(f"point({ra:.6f},{dec:.6f}) # point=x color={colour}\n")


def compute_outlines(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the galaxies in ``runs``, ascending, and a convex polygon (galaxy, vertex, 2) around each."""
    runs = runs[np.argsort(runs["galaxy"])]
    galaxies, starts = np.unique(runs["galaxy"], return_index=True)
    angles = 2 * np.pi * np.arange(OUTLINE_SIDE_COUNT) / OUTLINE_SIDE_COUNT
    normals, distances = np.stack([np.cos(angles), np.sin(angles)], 1), np.empty((len(galaxies), len(angles)))
    for index, (cos, sin) in enumerate(normals):
        projections = cos * runs["row"] + sin * (runs["column"] + (sin > 0) * (runs["length"] - 1))
        distances[:, index] = np.maximum.reduceat(projections, starts) + 1
    # Each vertex is the intersection of two adjacent sides.
    inverses = np.linalg.inv(np.stack([normals, np.roll(normals, -1, 0)], 1))
    return galaxies, np.matvec(inverses, np.stack([distances, np.roll(distances, -1, 1)], -1))


def _iterate_images(run: GalaxyRun) -> Iterator[tuple[str, FitsImage, np.ndarray]]:
    """Yield each image's name, the image, and the runs of its reported galaxies, labelled with their ids."""
    shard_indices = defaultdict(list)
    for shard_index, shard in enumerate(run.shards):
        for image_index in np.unique(shard.galaxies["image"]).tolist():
            shard_indices[image_index].append(shard_index)
    for image_index, file in enumerate(run.sources.files):
        parts = [np.zeros(0, RUN_TYPE)]
        for shard in map(run.shards.load_shard, shard_indices[image_index]):
            ids = run.find_ids(shard.galaxies["key"]) * (shard.galaxies["image"] == image_index)
            runs = shard.runs.copy()
            runs["galaxy"] = ids[runs["galaxy"]]
            parts.append(runs[runs["galaxy"] > 0])
        yield file.name, FitsImage(file.path, run.sources.options), np.concatenate(parts)
