"""Conversion between HDF5 sets and data sets, and lookup of the data that a command names."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from bnnrg.datasets.dataset import Dataset, Splits
from bnnrg.datasets.mirabest_archive import mirabest
from bnnrg.datasets.simulator import simulated
from bnnrg.datasets.splitting import SPLIT_HINT, split_stratified
from bnnrg.errors import InputError, get_option
from bnnrg.images.hdf5_set import SET_FORMAT_VERSION, SetReader
from bnnrg.images.preprocessing import FIRST
from bnnrg.settings import check_seed
from bnnrg.storage import PathLike, read_hdf5

BUILT_IN_DATASETS: dict[str, Callable[[int], Splits]] = {"mirabest": mirabest, "simulated": simulated}


def open_splits(source: PathLike, seed: int = 0) -> Splits:
    """Load a built-in data set or an HDF5 set, and split it.

    Parameters
    ----------
    source
        ``"mirabest"``, ``"simulated"``, or the path of an HDF5 set.
    seed
        Random seed of the validation split. The test split does not depend on it.

    Returns
    -------
    Splits
        The training, validation and test data sets.
    """
    check_seed(seed)
    if (name := str(source).lower()) in BUILT_IN_DATASETS:
        return replace(BUILT_IN_DATASETS[name](seed), source=name, seed=seed)
    if not Path(source).exists():
        raise InputError(f"{source}: no such file; the built-in data sets are {', '.join(BUILT_IN_DATASETS)}")
    return Splits(*split_stratified(read_set(source), seed), str(Path(source).resolve()), seed)


def open_evaluation_set(
    source: str | None, split: str | None, seed: int, training_digests: list[str] | None
) -> Dataset:
    """Return the data to score a posterior on, split with the ``seed`` of its fit.

    Without ``split``, return the test split if ``source`` contains the training images, and else all of it.
    """
    if source is None:
        raise InputError("the posterior records no data source; specify a set with --data")
    if split is None and source.lower() not in BUILT_IN_DATASETS:
        # Digests identify the training set even after its file is moved or renamed.
        data = read_set(source)
        if training_digests is None or not set(training_digests) <= set(data.compute_digests()):
            return data
    splits = open_splits(source, seed)
    splits_by_name = {"train": splits.train, "validation": splits.validation, "test": splits.test}
    if not len(data := get_option("split", split or "test", splits_by_name)):
        raise InputError(f"{data.name} is too small to have a {split or 'test'} split; {SPLIT_HINT}")
    return data


def read_set(path: PathLike) -> Dataset:
    """Read an HDF5 set into memory.

    Parameters
    ----------
    path
        An HDF5 file with the dataset ``images``, and optionally the others that ``docs/files.md`` lists.

    Returns
    -------
    Dataset
        The images in the file, except those with a negative label, which are unlabelled.
    """
    with read_hdf5(path, "data set") as file:
        return read_group(file, Path(path).name)


def read_group(group: h5py.Group, name: str) -> Dataset:
    """Return the set in ``group``, without its unlabelled images, as a data set called ``name``."""
    reader = SetReader(group)
    rows, images = reader.read_labelled_images()
    labels, ids, ra, dec, targeted = (
        None if (column := reader.read_column(key)) is None else column[rows]
        for key in ("labels", "ids", "ra", "dec", "targeted")
    )
    positions = None if ra is None or dec is None else np.stack([ra, dec], 1)
    attributes = {"pixel_arcsec": reader.pixel_arcsec, "beam_arcsec": reader.beam_arcsec}
    changes = {key: value for key, value in attributes.items() if value is not None}
    # Prediction compares with FIRST by identity, to detect that a set states no resolution.
    resolution = FIRST.replace(**changes) if changes else FIRST
    ids = rows if ids is None else ids
    return Dataset(images, labels, reader.class_names, ids, name, positions, resolution, targeted)


def write_group(group: h5py.Group, data: Dataset, write_pixels: bool = True) -> h5py.Dataset:
    """Write ``data`` to ``group``, and return the dataset ``images``: unfilled unless ``write_pixels``."""
    shape = data.images.shape
    images = group.create_dataset(
        "images", shape, np.uint8, chunks=(1, *shape[1:]), compression="gzip", compression_opts=1
    )
    if write_pixels:
        images[...] = data.images
    group["ids"] = data.ids.astype(h5py.string_dtype()) if data.ids.dtype.kind == "U" else data.ids
    if data.labels is not None:
        group["labels"] = data.labels
        group.attrs["class_names"] = list(data.class_names)
    if data.positions is not None and np.isfinite(data.positions).any():
        group["ra"], group["dec"] = data.positions.T
    if data.targeted.any():
        group["targeted"] = data.targeted
    group.attrs.update(
        set_format_version=SET_FORMAT_VERSION,
        pixel_scale_arcsec=data.resolution.pixel_arcsec,
        beam_arcsec=data.resolution.beam_arcsec,
    )
    return images
