"""Groups of arrays in a self-contained HDF5 file. This module does not import JAX."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from bnnrg.errors import InputError
from bnnrg.storage import MEMORY_MAP_THRESHOLD_BYTES

MAX_DATA_COMPRESSION_RATIO, MAX_COMPRESSION_RATIO = 1100, 20


def check_file_format(file: h5py.File, name: str, max_version: int) -> None:
    """Raise ``InputError`` unless ``file`` is self-contained, in a known version of format ``name``."""
    if file.attrs.get("format") != name:
        raise InputError(f"not a {name}")
    if (version := file.attrs["format_version"]) > max_version:
        raise InputError(
            f"format version {version} is newer than this bnnrg reads ({max_version}); upgrade bnnrg"
        )
    _check_self_contained(file)


def write_arrays(file: h5py.File, name: str, arrays: Any) -> None:
    """Write a mapping or a dataclass of ``arrays`` as the group ``name``, without those that are None."""
    if not isinstance(arrays, Mapping):
        arrays = {field.name: getattr(arrays, field.name) for field in dataclasses.fields(arrays)}
    file.create_group(name).update({key: array for key, array in arrays.items() if array is not None})


def read_arrays(group: h5py.Group) -> dict[str, Any]:
    """Return the numeric arrays of ``group``. A large one is mapped from the file."""

    def read_array(dataset: h5py.Dataset) -> np.ndarray:
        if dataset.dtype.kind not in "biuf":
            raise InputError(f"{dataset.name} must be numeric, not {dataset.dtype}")
        if dataset.nbytes > MEMORY_MAP_THRESHOLD_BYTES and (offset := dataset.id.get_offset()) is not None:
            return np.memmap(group.file.filename, dataset.dtype, "r", offset, dataset.shape)
        return dataset[()]

    return {name: read_array(dataset) for name, dataset in group.items()}


def _check_self_contained(file: h5py.File) -> None:
    """Raise ``InputError`` if ``file`` refers to other files, or has an implausible compression ratio."""
    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    min_file_size = 0.0
    for name, link in links.items():
        item = file[name] if isinstance(link, h5py.HardLink) else None
        if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
            raise InputError(f"{name} must be stored in the file, but is a link")
        if isinstance(item, h5py.Dataset):
            max_ratio = MAX_DATA_COMPRESSION_RATIO if name == "data/images" else MAX_COMPRESSION_RATIO
            min_file_size += item.nbytes / max_ratio
        if min_file_size > (file_size := file.id.get_filesize()):
            raise InputError(f"the datasets up to {name} are too large for a file of {file_size:,} bytes")
