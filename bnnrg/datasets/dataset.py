"""The data set types, which validate their contents on construction."""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bnnrg.errors import InputError
from bnnrg.images.preprocessing import FIRST, Resolution
from bnnrg.settings import check_unmasked

FR_CLASSES = ("FRI", "FRII")
MAX_CLASSES = 100
VALIDATION_FRACTION = 0.2
IMAGES_KEY = "images"
"""The name of the images among a network's several inputs."""


class Dataset:
    """Images, and optionally their class labels. Indexing selects rows, as for an array.

    Parameters
    ----------
    images
        Pixels of shape (source, y, x), from 0 for empty sky to 255 at each image's peak. Stored as uint8.
        Several channels go in a last axis. The attribute ``images`` then holds the first channel.
    labels
        Class index of each image. Alternatively an array (source, class): of votes or vote fractions, or of
        booleans that mark the possible classes. For several heads, a dictionary of any of these, in which
        the index -1 is a missing label. The attribute ``labels`` holds the first head's likeliest class.
    class_names
        Name of each class. The default is FRI and FRII, or the class indices if a label exceeds 1.
    ids
        Identifier of each source. The default is its row index.
    name
        Name of the data set in reports and messages.
    positions
        Right ascension and declination in degrees, of shape (source, 2). Neighbours share a split.
    resolution
        Pixel scale and beam of the images. A posterior stores it, and extracts new sources to match.
    targeted
        Whether each source was selected for its difficulty. Such sources are used only for training.
        So are those whose label names no single class.
    inputs
        The network's other inputs by name, each with a row for each source.
    """

    standardisation: tuple[float, float] | None = None
    """Pixel mean and standard deviation that override the model's, as in the paper's MIGHTEE set."""

    def __init__(
        self,
        images: ArrayLike,
        labels: ArrayLike | Mapping[str, ArrayLike] | None = None,
        class_names: tuple[str, ...] | None = None,
        ids: ArrayLike | None = None,
        name: str = "user's images",
        positions: ArrayLike | None = None,
        resolution: Resolution = FIRST,
        targeted: ArrayLike | None = None,
        inputs: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self.name, self.resolution = name, resolution
        self.set_channels(images)
        count = len(self.images)
        self.inputs = {key: _convert_input(array, key, count) for key, array in (inputs or {}).items()}
        self.targets: Any = None
        """The labels in full, unless they are plain class indices."""
        if isinstance(labels, Mapping):
            self.targets = {str(head): _convert_targets(array, count) for head, array in labels.items()}
        elif labels is not None and np.ndim(labels) == 2 and np.shape(labels)[1] > 1:
            self.targets = _convert_targets(labels, count)
        if self.targets is None:
            self.labels = None if labels is None else _convert_labels(labels)
        else:
            first = self._get_first_targets()
            self.labels = _convert_labels(first.argmax(1) if first.ndim == 2 else first.clip(0))
        self.ids = np.arange(count) if ids is None else np.asarray(ids)
        self.positions = None if positions is None else np.asarray(positions, float)
        self.targeted = np.zeros(count, bool) if targeted is None else np.asarray(targeted, bool)
        for parameter, array, expected_shape in (
            ("labels", self.labels, (count,)),
            ("ids", self.ids, (count,)),
            ("positions", self.positions, (count, 2)),
            ("targeted values", self.targeted, (count,)),
        ):
            if array is not None and array.shape != expected_shape:
                raise InputError(
                    f"{count} images need as many {parameter}, of shape {expected_shape}, not {array.shape}"
                )
        self.targeted = self.targeted | ~self.has_single_class
        if class_names is None and self.targets is not None and first.ndim == 2:
            class_names = FR_CLASSES if first.shape[1] == 2 else tuple(map(str, range(first.shape[1])))
        if class_names is None:
            max_label = 0 if self.labels is None else int(self.labels.max(initial=0))
            if max_label >= max(count, 2):
                raise InputError(f"labels must be consecutive integers from 0, but one is {max_label}")
            class_names = FR_CLASSES if max_label < 2 else tuple(map(str, range(max_label + 1)))
        self.class_names = tuple(map(str, class_names))
        if len(self.class_names) > MAX_CLASSES:
            raise InputError(f"{name} has {len(self.class_names)} classes, but the limit is {MAX_CLASSES}")
        check_label_range(self.labels, len(self.class_names))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: Any) -> Dataset:
        rows, subset = np.atleast_1d(np.arange(len(self))[rows]), copy.copy(self)
        subset.images, subset.ids, subset.targeted = self.images[rows], self.ids[rows], self.targeted[rows]
        subset.labels = None if self.labels is None else self.labels[rows]
        subset.positions = None if self.positions is None else self.positions[rows]
        subset.set_extra_arrays({key: array[rows] for key, array in self.get_extra_arrays().items()})
        return subset

    @property
    def has_single_class(self) -> np.ndarray:
        """Whether each source's label is not missing, partial or a tied vote."""
        if self.targets is None:
            return np.ones(len(self), bool)
        first = self._get_first_targets()
        return first >= 0 if first.ndim == 1 else (first == first.max(1, keepdims=True)).sum(1) == 1

    def get_channels(self) -> np.ndarray:
        """Return the images, with a last axis if they have several channels."""
        if self.other_channels is None:
            return self.images
        return np.concatenate([self.images[..., None], self.other_channels], -1)

    def set_channels(self, images: Any) -> None:
        """Replace the pixels with ``images``, which may have a last axis of channels."""
        self.other_channels = None
        if np.ndim(images) == 4 and (shape := np.shape(images))[-1] > 1:
            check_unmasked(images, "images")
            images = convert_images(np.reshape(images, (*shape[:2], shape[2] * shape[3]))).reshape(shape)
            images, self.other_channels = np.ascontiguousarray(images[..., 0]), images[..., 1:]
        self.images = convert_images(images)

    def get_inputs(self) -> Any:
        """Return what a classifier takes: the images, or a dictionary of them and the other inputs."""
        return {IMAGES_KEY: self.get_channels(), **self.inputs} if self.inputs else self.get_channels()

    def get_extra_arrays(self) -> dict[str, np.ndarray]:
        """Return the other channels, the other inputs and the full labels, under names that sort by head."""
        arrays = {"channels": self.other_channels} | {
            f"input.{key}": array for key, array in self.inputs.items()
        }
        if isinstance(self.targets, dict):
            arrays |= {
                f"head.{index:04}.{head}": self.targets[head] for index, head in enumerate(self.targets)
            }
        else:
            arrays["targets"] = self.targets
        return {key: array for key, array in arrays.items() if array is not None}

    def set_extra_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Replace what :meth:`get_extra_arrays` returns."""
        self.other_channels = arrays.get("channels")
        self.inputs = {key.split(".", 1)[1]: arrays[key] for key in arrays if key.startswith("input.")}
        heads = {key.split(".", 2)[2]: arrays[key] for key in sorted(arrays) if key.startswith("head.")}
        self.targets = heads or arrays.get("targets")

    def _get_first_targets(self) -> np.ndarray:
        return next(iter(self.targets.values())) if isinstance(self.targets, dict) else self.targets

    def __repr__(self) -> str:
        return f"<Dataset: {len(self)} images of {self.name}>"

    def select_untargeted(self) -> Dataset:
        """Select the sources that are valid for scoring and calibration.

        Returns
        -------
        Dataset
            The rows for which ``targeted`` is false.
        """
        if len(self) and self.targeted.all():
            raise InputError(f"every source of {self.name} is targeted; label some randomly selected sources")
        return self[~self.targeted] if self.targeted.any() else self

    def compute_digests(self) -> list[str]:
        """Compute checksums that identify the images in another data set.

        Returns
        -------
        list of str
            Twelve hexadecimal digits for each image.
        """
        return [hashlib.blake2b(image.tobytes(), digest_size=6).hexdigest() for image in self.images]

    def get_labels(self) -> np.ndarray:
        """Get the labels, or raise ``InputError`` if the data set is unlabelled or empty.

        Returns
        -------
        numpy.ndarray
            The class index of each image.
        """
        if self.labels is None or not len(self):
            raise InputError(f"no labelled images in {self.name}")
        return self.labels

    def map_labels(self, class_names: tuple[str, ...]) -> np.ndarray:
        """Convert the labels to another ordering of the classes, matched by name.

        Parameters
        ----------
        class_names
            The target classes, which must include the class of every image.

        Returns
        -------
        numpy.ndarray
            The index in ``class_names`` of each image's class.
        """
        labels = self.get_labels()
        mapping = np.array(
            [class_names.index(name) if name in class_names else -1 for name in self.class_names]
        )
        if (unknown_labels := labels[mapping[labels] < 0]).size:
            raise InputError(
                f"{self.name} has the class {self.class_names[unknown_labels[0]]!r}, "
                f"but the model's classes are {', '.join(class_names)}"
            )
        return mapping[labels].astype(np.int32)


@dataclass(frozen=True)
class Splits:
    """Disjoint training, validation and test data sets.

    Parameters
    ----------
    train
        Data to fit the weights to.
    validation
        Data for model selection and calibration.
    test
        Data for the reported scores.
    source, seed
        The arguments with which :func:`open_splits` reproduces these splits.
    """

    train: Dataset
    validation: Dataset
    test: Dataset
    source: str | None = None
    seed: int = 0

    def format_class_table(self) -> str:
        """Format the number of images in each class and split.

        Returns
        -------
        str
            A text table with a row for each class and a column for each split.
        """
        splits = {"Train": self.train, "Validation": self.validation, "Test": self.test}
        rows = [("Class", *splits)] + [
            (name, *(str(np.sum(split.labels == label)) for split in splits.values()))
            for label, name in enumerate(self.train.class_names)
        ]
        width = max(len(row[0]) for row in rows)
        return "\n".join(
            name.ljust(width) + "".join(f"{cell:>12}" for cell in cells) for name, *cells in rows
        )


def convert_to_dataset(data: Any, class_names: tuple[str, ...] | None) -> Dataset:
    """Return ``data`` if it is a :class:`Dataset`, or a new one if it is ``(images, labels)``."""
    if isinstance(data, Dataset):
        return data
    if isinstance(data, Splits):
        raise InputError("data must be one split, such as data.test, not Splits")
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise InputError(f"data must be a Dataset or (images, labels), not {type(data).__name__}")
    return Dataset(data[0], data[1], class_names)


def split_off_validation(data: Dataset, seed: int) -> tuple[Dataset, Dataset]:
    """Return the training split and a random ``VALIDATION_FRACTION`` of ``data``, as in the paper."""
    permutation = np.random.RandomState(seed).permutation(len(data))  # Stable across NumPy versions.
    validation_count = int(VALIDATION_FRACTION * len(data))
    return data[permutation[validation_count:]], data[permutation[:validation_count]]


def convert_images(images: ArrayLike) -> np.ndarray:
    """Return ``images`` as uint8 of shape (source, y, x), or raise ``InputError`` if they are invalid."""
    check_unmasked(images, "images")
    images = np.asarray(images)
    if images.ndim == 4 and images.shape[-1] == 1:
        images = images[..., 0]
    if images.ndim != 3:
        raise InputError(f"images must have shape (source, y, x), not {images.shape}")
    if images.dtype == np.uint8 or not images.size:
        return images.astype(np.uint8, copy=False)
    if images.dtype.kind not in "iuf":
        raise InputError(f"images must have a numeric dtype, not {images.dtype}")
    minima, maxima = images.min((1, 2)), images.max((1, 2))
    if len(rows := np.flatnonzero(~(np.isfinite(minima) & np.isfinite(maxima)))):
        raise InputError(f"{len(rows)} image(s) have NaN or infinite pixels; the first is row {rows[0]}")
    if minima.min() <= -0.5 or maxima.max() >= 255.5 or 0 < maxima.max() <= 1:
        raise InputError(
            f"pixels must range from 0 (sky) to 255 (peak), not from {minima.min():.3g} to {maxima.max():.3g}"
        )
    return np.rint(images).astype(np.uint8)


def check_label_range(labels: np.ndarray | None, class_count: int) -> None:
    """Raise ``InputError`` if a label is at least ``class_count``."""
    if labels is not None and labels.max(initial=0) >= class_count:
        raise InputError(
            f"labels must be 0 to {class_count - 1} for {class_count} classes, but one is {labels.max()}"
        )


def _convert_input(values: ArrayLike, name: str, count: int) -> np.ndarray:
    check_unmasked(values, f"the input {name!r}")
    array = np.asarray(values)
    if name == IMAGES_KEY or not name.isidentifier():
        raise InputError(
            f"the name of an input must be an identifier other than {IMAGES_KEY!r}, not {name!r}"
        )
    if array.shape[:1] != (count,) or array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InputError(
            f"the input {name!r} must have {count} rows of finite numbers; it has shape {array.shape}"
        )
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int32)


def _convert_targets(labels: ArrayLike, count: int) -> np.ndarray:
    """Return indices from -1, sets that are never empty, or fractions whose sum is 1, or 0 if missing."""
    check_unmasked(labels, "labels")
    labels = np.asarray(labels)
    if labels.ndim not in (1, 2) or len(labels) != count or labels.dtype.kind not in "biuf":
        raise InputError(f"{count} images need as many labels, not {labels.dtype} of shape {labels.shape}")
    if labels.ndim == 1:
        is_missing = np.isnan(labels) | (labels == -1)
        return np.where(is_missing, -1, _convert_labels(np.where(is_missing, 0, labels)))
    if labels.dtype == bool:
        return labels | ~labels.any(1, keepdims=True)
    votes = np.where(np.isnan(labels).all(1, keepdims=True), 0, labels)
    if (is_invalid := ~((votes >= 0) & (votes < np.inf)).all(1)).any():
        raise InputError(
            f"votes must be finite and at least 0, but row {is_invalid.argmax()} has {votes[is_invalid][0]}"
        )
    totals = votes.sum(1, keepdims=True)
    return (votes / np.where(totals, totals, 1)).astype(np.float32)


def _convert_labels(labels: Any) -> np.ndarray:
    check_unmasked(labels, "labels")
    labels = np.asarray(labels)
    if labels.dtype.kind not in "biuf":
        raise InputError(f"labels must be class indices, not {labels.dtype}")
    if (invalid := ~((labels >= 0) & (labels < 2**31) & (labels == np.floor(labels)))).any():
        raise InputError(
            f"labels must be integers from 0, but row {invalid.argmax()} has {labels[invalid][0]}"
        )
    return labels.astype(np.int32)
