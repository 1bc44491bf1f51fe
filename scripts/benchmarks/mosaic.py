"""A simulated mosaic: MiraBest's training galaxies, added to beam-correlated noise."""

from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from scipy import ndimage

from bnnrg.datasets import open_splits
from bnnrg.images.preprocessing import PIXEL_ARCSEC
from bnnrg.survey.simulated_field import create_header, simulate_noise

STRIP_HEIGHT = 1024


def build_mosaic(
    output_directory: Path,
    size: int,
    source_count: int,
    pixel_arcsec: float,
    beam_arcsec: float,
    data_source: str,
) -> tuple[Path, Table]:
    """Write a mosaic of ``size`` x ``size`` pixels in strips, and return its path and its catalogue."""
    rng, path = np.random.default_rng(0), output_directory / "mosaic.fits"
    header = create_header((size, size), pixel_arcsec, beam_arcsec)
    stamps = open_splits(data_source).train.images.astype(np.float32)
    galaxies = [ndimage.zoom(stamp, PIXEL_ARCSEC / pixel_arcsec, order=1) for stamp in stamps]
    stamp_size = len(galaxies[0])
    noise = simulate_noise((STRIP_HEIGHT, size), beam_arcsec / pixel_arcsec, rng)

    strip_indices = rng.integers(size // STRIP_HEIGHT, size=source_count)
    top, left = (
        rng.integers(STRIP_HEIGHT - stamp_size, size=source_count),
        rng.integers(size - stamp_size, size=source_count),
    )
    with fits.StreamingHDU(path, header) as file:
        for strip_index in range(size // STRIP_HEIGHT):
            values = np.roll(noise, rng.integers(size), 1)
            for row in np.flatnonzero(strip_indices == strip_index):
                brightness = rng.uniform(20, 200) / 255
                values[top[row] :, left[row] :][:stamp_size, :stamp_size] += (
                    brightness * galaxies[row % len(galaxies)]
                )
            file.write(values)
    ra, dec = WCS(header).pixel_to_world_values(
        left + (stamp_size - 1) / 2, strip_indices * STRIP_HEIGHT + top + (stamp_size - 1) / 2
    )
    return path, Table(
        {"id": np.arange(source_count), "RA": ra, "DEC": dec}, units={"RA": "deg", "DEC": "deg"}
    )
