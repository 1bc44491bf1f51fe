"""Out-of-distribution images, for evaluating the detection of distribution shift."""

import copy
import gzip
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile

import h5py
import numpy as np

from bnnrg.datasets.dataset import Dataset, convert_images
from bnnrg.datasets.download import PublicFile, find_local_file
from bnnrg.errors import InputError
from bnnrg.images.hdf5_set import open_set
from bnnrg.images.preprocessing import FIRST, PIXEL_ARCSEC, STAMP_SIZE, Resolution
from bnnrg.storage import PathLike

GALAXY_MNIST = PublicFile(
    "test_dataset.hdf5.gz",
    "https://dl.dropboxusercontent.com/s/lczri4sb4bbcgyh/test_dataset.hdf5.gz",
    "md5:fb272c4e94000b4d99a09d638977b0b9",
)
SUBSTITUTE_SET_NAMES = {
    "decals_optical.h5": "DECaLS (stand-in for GalaxyMNIST)",
    "lotss_dr1.h5": "LoTSS DR1 (stand-in for MIGHTEE)",
}
"""The display name of each file that substitutes for one of the paper's two shifted sets."""
LUMA_WEIGHTS_PER_MILLE = np.array([299, 587, 114], np.int32)
"""Integers, because the rounding of a floating-point dot product depends on the CPU."""


def galaxy_mnist(count: int = 104, image_size: int = STAMP_SIZE) -> Dataset:
    """Load optical galaxies from the test set of GalaxyMNIST (Walmsley et al. 2022).

    Parameters
    ----------
    count
        Number of galaxies, from the start of the test set.
    image_size
        Side of the stamps, in pixels.

    Returns
    -------
    Dataset
        Unlabelled greyscale stamps.
    """
    with gzip.open(GALAXY_MNIST.fetch_path()) as compressed_file, TemporaryFile() as temporary_file:
        shutil.copyfileobj(compressed_file, temporary_file)
        with h5py.File(temporary_file, "r") as file:
            return Dataset(
                resize_to_stamps(file["images"][:count], image_size=image_size), name="GalaxyMNIST"
            )


def read_shifted(
    path: PathLike, name: str | None = None, image_size: int = STAMP_SIZE, resolution: Resolution = FIRST
) -> Dataset:
    """Read the greyscale or RGB images of an HDF5 set as stamps.

    Parameters
    ----------
    path
        An HDF5 file whose dataset ``images`` has values from 0 to 255. With the attribute
        ``pixel_scale_arcsec`` they are resampled to ``resolution``, and otherwise resized to the stamp.
    name
        Name of the data set in reports. The default is derived from the file name.
    image_size, resolution
        Side of the stamps in pixels, and their pixel scale. The defaults are MiraBest's.

    Returns
    -------
    Dataset
        Greyscale stamps without labels. Rows with a negative entry in ``labels`` are excluded.
    """
    with open_set(path) as reader:
        stamps = resize_to_stamps(
            reader.read_labelled_images()[1], reader.pixel_arcsec, image_size, resolution.pixel_arcsec
        )
    return Dataset(
        stamps, name=name or SUBSTITUTE_SET_NAMES.get(Path(path).name, Path(path).name), resolution=resolution
    )


def load_stand_ins() -> list[Dataset]:
    """Return the sets of ``SUBSTITUTE_SET_NAMES`` whose files are in ``BNNRG_DATA``."""
    return list(map(read_shifted, _find_stand_ins()))


def _find_stand_ins() -> list[Path]:
    return [path for path in map(find_local_file, SUBSTITUTE_SET_NAMES) if path]


def open_shifted_sets(sources: Sequence[PathLike | Dataset] | None, template: Dataset) -> list[Dataset]:
    """Return data sets, HDF5 files or ``"galaxymnist"`` at the image size and pixel scale of ``template``.

    If ``sources`` is None, they are the files of ``SUBSTITUTE_SET_NAMES`` that are in ``BNNRG_DATA``,
    unless ``template`` has several channels or other inputs.
    """
    size, resolution = template.images.shape[1], template.resolution

    def open_source(source: PathLike | Dataset) -> Dataset:
        if not isinstance(source, Dataset):
            is_name = str(source).lower() == "galaxymnist"
            data = galaxy_mnist(image_size=size) if is_name else read_shifted(source, None, size, resolution)
        else:
            data, pixel_arcsec = copy.copy(source), source.resolution.pixel_arcsec
            if data.images.shape[1:] != (size, size) or pixel_arcsec != resolution.pixel_arcsec:
                if data.other_channels is not None:
                    raise InputError(
                        f"{data.name} has several channels, so it needs the data's image size and pixel scale"
                    )
                data.images = resize_to_stamps(data.images, pixel_arcsec, size, resolution.pixel_arcsec)
        data.resolution = resolution
        return data

    if sources is None:
        sources = [] if template.inputs or template.other_channels is not None else _find_stand_ins()
    return list(map(open_source, [sources] if isinstance(sources, str | os.PathLike | Dataset) else sources))


def resize_to_stamps(
    images: np.ndarray,
    pixel_arcsec: float | None = None,
    image_size: int = STAMP_SIZE,
    stamp_pixel_arcsec: float = PIXEL_ARCSEC,
) -> np.ndarray:
    """Return ``images`` in greyscale, resampled with antialiasing, and centre-cropped or padded."""
    from PIL import Image

    if images.ndim == 4 and images.shape[-1] == 3:
        images = np.einsum("...c,c", images, LUMA_WEIGHTS_PER_MILLE) / 1000
    images = convert_images(images)
    if not images.size:
        raise InputError(f"images must not be empty, but have shape {images.shape}")
    if pixel_arcsec is not None and not 0 < pixel_arcsec < 100:
        raise InputError(f"pixel_scale_arcsec must be between 0 and 100, not {pixel_arcsec}")
    _, height, width = images.shape
    crop_size = max(height, width) if pixel_arcsec is None else image_size * stamp_pixel_arcsec / pixel_arcsec
    padding = max(int(np.ceil((crop_size - min(height, width)) / 2)), 0)
    left, top = (padding + (size - crop_size) / 2 for size in (width, height))
    box = left, top, left + crop_size, top + crop_size
    padded_images = (Image.fromarray(np.pad(image, padding)) for image in images)
    return np.array(
        [image.resize((image_size, image_size), Image.Resampling.BILINEAR, box) for image in padded_images]
    )
