"""The splits of a comparison's data, for each split seed and fold."""

import os
from functools import cache
from typing import Any

from bnnrg.datasets import Splits, open_splits
from bnnrg.datasets.dataset import convert_to_dataset
from bnnrg.datasets.splitting import split_folds, split_stratified
from bnnrg.errors import InputError


class SplitSource:
    """Splits ``data``: a name, a path, a data set or ``(images, labels)``. :class:`Splits` are kept."""

    def __init__(self, data: Any) -> None:
        self.is_fixed = isinstance(data, Splits)
        self._data = data if isinstance(data, str | os.PathLike | Splits) else convert_to_dataset(data, None)
        self.get_splits, self.get_folds = cache(self._build_splits), cache(self._build_folds)

    def _build_splits(self, seed: int) -> Splits:
        if isinstance(self._data, Splits):
            return _check_splits(self._data)
        if isinstance(self._data, str | os.PathLike):
            return _check_splits(open_splits(self._data, seed))
        return _check_splits(Splits(*split_stratified(self._data, seed), seed=seed))

    def _build_folds(self, seed: int, fold_count: int) -> list[Splits]:
        return list(map(_check_splits, split_folds(self.get_splits(0), fold_count, seed)))


def _check_splits(splits: Splits) -> Splits:
    if not len(splits.validation) or not len(splits.test):
        raise InputError(
            f"{splits.train.name} is too small: the validation and test splits must not be empty, "
            f"but have {len(splits.validation)} and {len(splits.test)} images"
        )
    return splits
