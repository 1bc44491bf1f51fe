"""Stratified splits in which copies of a galaxy and neighbouring sources are never separated."""

import warnings

import numpy as np

from bnnrg.datasets.dataset import Dataset, Splits
from bnnrg.datasets.identity import MAX_NEIGHBOURS, GalaxyIdentities, label_components
from bnnrg.errors import InputError, InputWarning
from bnnrg.settings import check_count

HOLDOUT_FRACTION = 0.15
"""Fraction of each class in the validation split, and in the test split."""
SPLIT_HINT = "each class needs at least 4 separate galaxies that were selected at random"
MAX_GROUP_FRACTION, MAX_HALVINGS = 0.1, 3
"""The linking length is halved, up to this many times, while a group exceeds this fraction of the set."""


def split_stratified(data: Dataset, seed: int) -> tuple[Dataset, Dataset, Dataset]:
    """Return training, validation and test splits. The test split does not depend on ``seed``."""
    labels = data.get_labels()
    if len(np.unique(labels)) > 1 and len(missing := np.setdiff1d(np.arange(len(data.class_names)), labels)):
        raise InputError(
            f"labels must be consecutive integers from 0, but no image has label {missing[0]} in {data.name}"
        )
    train, validation, test = _split_groups(data, HOLDOUT_FRACTION, (seed, 0))
    is_scored = np.logical_and(*(_count_labels(split) > 0 for split in (validation, test)))
    if len(np.unique(labels)) > 1 and not is_scored.all():
        names = ", ".join(np.array(data.class_names)[~is_scored])
        message = f"{data.name} has too few galaxies of {names} to validate and test on; {SPLIT_HINT}"
        warnings.warn(message, InputWarning, stacklevel=3)
    return train, validation, test


def _count_labels(data: Dataset) -> np.ndarray:
    return np.bincount(np.asarray(data.labels), minlength=len(data.class_names))


def split_in_half(data: Dataset) -> tuple[Dataset, ...]:
    """Return two stratified splits of approximately equal size."""
    return _split_groups(data, 0.5, (0,))


def assign_folds(data: Dataset, fold_count: int, seed: int) -> np.ndarray:
    """Return each source's fold of a stratified cross-validation; -1 if it may only be trained on."""
    labels, groups = data.get_labels(), group_neighbours(data, GalaxyIdentities.from_dataset(data))
    class_counts = np.zeros((groups.max() + 1, labels.max() + 1), int)
    np.add.at(class_counts, (groups, labels), 1)
    order = np.random.RandomState(seed).permutation(np.flatnonzero(np.bincount(groups, data.targeted) == 0))
    check_count("folds", fold_count, minimum=2, maximum=len(order))
    folds, fold_counts = np.full(len(class_counts), -1), np.zeros((fold_count, class_counts.shape[1]), int)
    # The largest groups come first. Each joins the fold with the fewest sources of its classes.
    for group in order[np.argsort(-class_counts[order].sum(1), kind="stable")]:
        folds[group] = np.lexsort((fold_counts.sum(1), fold_counts @ class_counts[group]))[0]
        fold_counts[folds[group]] += class_counts[group]
    return folds[groups]


def split_folds(splits: Splits, fold_count: int, seed: int) -> list[Splits]:
    """Return the splits of a cross-validation of the training and validation data. ``splits.test`` is unused.

    Each fold is the test split once, and a validation split is held out from the other folds.
    """
    data = concatenate_datasets(splits.train, splits.validation)
    folds, fold_splits = assign_folds(data, fold_count, seed), []
    for fold in range(fold_count):
        train, validation = _split_groups(data[folds != fold], HOLDOUT_FRACTION, (seed,))
        fold_splits.append(Splits(train, validation, data[folds == fold], seed=seed))
    return fold_splits


def concatenate_datasets(first: Dataset, second: Dataset) -> Dataset:
    """Return the labelled sources of both data sets, with the name, classes and resolution of ``first``."""
    if not len(second):
        return first
    parts = first, second
    positions = [
        np.full((len(part), 2), np.nan) if part.positions is None else part.positions for part in parts
    ]
    data = Dataset(
        np.concatenate([part.images for part in parts]),
        np.concatenate([part.map_labels(first.class_names) for part in parts]),
        first.class_names,
        np.concatenate([part.ids for part in parts]),
        first.name,
        np.concatenate(positions),
        first.resolution,
        np.concatenate([part.targeted for part in parts]),
    )
    first_arrays, second_arrays = first.get_extra_arrays(), second.get_extra_arrays()
    if first_arrays.keys() != second_arrays.keys():
        raise InputError("the training and validation splits must have the same inputs and kinds of label")
    data.set_extra_arrays(
        {key: np.concatenate([first_arrays[key], second_arrays[key]]) for key in first_arrays}
    )
    return data


def group_neighbours(data: Dataset, identities: GalaxyIdentities) -> np.ndarray:
    """Return each source's group index, shared by copies of a galaxy and by sources whose stamps overlap."""
    _, first_rows, digest_indices = np.unique(data.compute_digests(), return_index=True, return_inverse=True)
    copies = np.hstack(
        [[np.arange(len(data)), first_rows[digest_indices]], identities.match_galaxies(identities)]
    )
    stamp_arcsec = data.images.shape[1] * data.resolution.pixel_arcsec
    for halving_count in range(MAX_HALVINGS + 1):
        neighbours = identities.match_positions(identities, stamp_arcsec / 2**halving_count)
        groups = label_components(np.hstack([copies, neighbours]), len(data))
        if np.bincount(groups).max() <= max(MAX_GROUP_FRACTION * len(data), MAX_NEIGHBOURS):
            break
    return groups


def _split_groups(data: Dataset, fraction: float, seeds: tuple[int, ...]) -> tuple[Dataset, ...]:
    """Return the remainder, then a split with ``fraction`` of each class per seed, sampled last to first."""
    labels, identities = data.get_labels(), GalaxyIdentities.from_dataset(data)
    groups = group_neighbours(data, identities)
    class_counts = np.zeros((groups.max() + 1, labels.max() + 1), int)
    np.add.at(class_counts, (groups, labels), identities.find_first_copies())
    split_indices, is_eligible = np.zeros(len(class_counts), int), np.bincount(groups, data.targeted) == 0
    for split_index, seed in reversed(list(enumerate(seeds, 1))):
        quota = np.rint(np.minimum(fraction * class_counts.sum(0), class_counts[is_eligible].sum(0) / 2))
        for group in np.random.RandomState(seed).permutation(
            np.flatnonzero((split_indices == 0) & is_eligible)
        ):
            if (class_counts[group] <= quota).all():
                split_indices[group], quota = split_index, quota - class_counts[group]
    return tuple(data[split_indices[groups] == split_index] for split_index in range(len(seeds) + 1))
