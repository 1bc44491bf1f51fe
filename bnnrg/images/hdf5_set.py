"""The reader of HDF5 image sets, whose format is specified in ``docs/files.md``."""

from collections.abc import Iterator
from contextlib import contextmanager

import h5py
import numpy as np

from bnnrg.errors import InputError
from bnnrg.storage import PathLike, read_hdf5

SET_FORMAT_VERSION = 1
MAX_IMAGE_BYTES = 16e9


class SetReader:
    """Validated access to the set in an open HDF5 group. The constructor reads only metadata."""

    def __init__(self, group: h5py.Group) -> None:
        if (version := group.attrs.get("set_format_version", 1)) > SET_FORMAT_VERSION:
            raise InputError(f"set_format_version {version} exceeds {SET_FORMAT_VERSION}; upgrade bnnrg")
        if not isinstance(images := group.get("images"), h5py.Dataset):
            raise InputError(f"missing dataset 'images'; the file contains {', '.join(group) or 'nothing'}")
        if images.ndim not in (3, 4) or images.dtype.kind not in "iuf":
            raise InputError(
                f"'images' must be numbers of shape (source, y, x), not {images.dtype} of {images.shape}"
            )
        self._group, self.images, self.quality = group, images, group.get("quality")
        self.pixel_arcsec, self.beam_arcsec = map(group.attrs.get, ("pixel_scale_arcsec", "beam_arcsec"))
        names = group.attrs.get("class_names")
        self.class_names = None if names is None else tuple(np.asarray(names).astype(str).tolist())

    @property
    def column_names(self) -> list[str]:
        """The names of the datasets that have one value for each image."""
        datasets = [(name, item) for name, item in self._group.items() if isinstance(item, h5py.Dataset)]
        return [name for name, dataset in datasets if dataset.shape == self.images.shape[:1]]

    def read_column(self, name: str) -> np.ndarray | None:
        """Return the dataset ``name``, which must have one value for each image, or None if it is absent."""
        if (dataset := self._group.get(name)) is None:
            return None
        if dataset.shape != self.images.shape[:1]:
            raise InputError(f"{name!r} must have shape {self.images.shape[:1]}, not {dataset.shape}")
        is_text = h5py.check_string_dtype(dataset.dtype)
        return dataset.asstr("utf-8")[()].astype(str) if is_text else dataset[()]

    def read_labelled_images(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the row indices and pixels of the labelled images: all images if there is no ``labels``."""
        if (size := self.images.nbytes) > MAX_IMAGE_BYTES:
            raise InputError(f"'images' needs {size / 1e9:,.0f} GB; the limit is {MAX_IMAGE_BYTES / 1e9:g}")
        images, labels = self.images[()], self.read_column("labels")
        rows = np.arange(len(images)) if labels is None else np.flatnonzero(is_labelled(labels))
        return rows, images if len(rows) == len(images) else images[rows]


def is_labelled(labels: np.ndarray) -> np.ndarray:
    """Return a mask of a set's ``labels``. A negative or NaN label means unlabelled, for every use."""
    return labels >= 0 if labels.dtype.kind in "if" else np.ones(len(labels), bool)


@contextmanager
def open_set(path: PathLike) -> Iterator[SetReader]:
    """Yield a reader of the set in ``path``. Errors in the block become an ``InputError`` with the path."""
    with read_hdf5(path, "data set") as file:
        yield SetReader(file)
