"""MiraBest (Porter & Scaife 2023): VLA FIRST images with labels by Miraghaei & Best (2017)."""

import pickle
import re
import tarfile
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from bnnrg.datasets.dataset import FR_CLASSES, Dataset, Splits, split_off_validation
from bnnrg.datasets.download import PublicFile
from bnnrg.errors import InputError, get_option

ARCHIVE = PublicFile(
    "MiraBest_full_batches.tar.gz",
    "http://www.jb.man.ac.uk/research/MiraBest/full_dataset/MiraBest_full_batches.tar.gz",
    "sha256:71532907b8706d76e8449076de87a6f0475eb7f8dc2136b4c0cc2f09f6e10f6a",
)
POSITION_PATTERN = re.compile(r"_([\d.]+)([-+][\d.]+)_")
"""Right ascension and declination in a file name, in degrees."""
SUBSETS = {
    "confident": {0: 0, 1: 0, 2: 0, 5: 1, 6: 1},
    "uncertain": {3: 0, 4: 0, 7: 1},
    "hybrid": {8: 2, 9: 2},
}
"""For each subset, the class index of each of its morphology codes in the archive."""


def mirabest(seed: int = 0, subset: str = "confident") -> Splits:
    """Load MiraBest from ``BNNRG_DATA`` or the cache, downloading it if necessary.

    Parameters
    ----------
    seed
        Random seed of the validation split. The test split does not depend on it.
    subset
        ``"confident"`` is the paper's 584 / 145 / 104 galaxies. ``"uncertain"`` is the galaxies whose
        labels are marked as uncertain. ``"hybrid"`` is the galaxies of a third class, with label 2.

    Returns
    -------
    Splits
        The archive's test set, and its training set with a random fifth split off for validation.
    """
    labels_by_code = get_option("MiraBest subset", subset, SUBSETS)
    class_names = (*FR_CLASSES, "Hybrid") if subset == "hybrid" else FR_CLASSES

    def read_batches(archive: Any, *names: str) -> Dataset:
        batches = [
            _ArrayUnpickler(archive.extractfile(f"batches/{name}"), encoding="latin1").load()
            for name in names
        ]
        images, codes, paths = (
            np.concatenate([batch[key] for batch in batches]) for key in ("data", "labels", "filenames")
        )
        in_subset = np.isin(codes, list(labels_by_code))
        labels = [labels_by_code[code] for code in codes[in_subset]]
        ids = [PurePosixPath(path).stem for path in paths[in_subset]]
        positions = np.array([POSITION_PATTERN.findall(name)[0] for name in ids], float)
        return Dataset(images[in_subset], labels, class_names, ids, f"MiraBest {subset.title()}", positions)

    with tarfile.open(ARCHIVE.fetch_path()) as archive:
        train = read_batches(archive, *(f"data_batch_{number}" for number in range(1, 8)))
        test = read_batches(archive, "test_batch")
    return Splits(
        *split_off_validation(train, seed), test, "mirabest" if subset == "confident" else None, seed
    )


class _ArrayUnpickler(pickle.Unpickler):
    """An unpickler that constructs only NumPy arrays, so that an archive cannot execute code."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        allowed_names = {"numpy": ("ndarray", "dtype"), "numpy._core.multiarray": ("_reconstruct", "scalar")}
        if name not in allowed_names.get(module, ()):
            raise InputError(f"the MiraBest archive references {module}.{name}, which is not an array class")
        return super().find_class(module, name)
