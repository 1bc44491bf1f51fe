"""Matching of the file names, or row numbers, in a table to the available images."""

from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

from bnnrg.errors import InputError

NO_MATCH = AMBIGUOUS = -1


def match_paths(queries: Sequence[str], candidates: Sequence[str], required: bool = True) -> np.ndarray:
    """Return the index in ``candidates`` of each path in ``queries``.

    Either path may have extra leading directories, and a query may omit the file extension. A query
    without a unique match raises ``InputError`` if ``required`` is set, and otherwise gets ``NO_MATCH``.
    """
    indices_by_path = {_split_path(path): index for index, path in enumerate(candidates)}
    indices_by_suffix: dict[tuple[str, ...], int] = {}
    for parts, candidate_index in indices_by_path.items():
        for name in {parts[-1], PurePosixPath(parts[-1]).stem}:
            for start in range(len(parts)):
                suffix = (*parts[start:-1], name)
                indices_by_suffix[suffix] = AMBIGUOUS if suffix in indices_by_suffix else candidate_index

    indices_by_query: dict[str, int] = {}
    longer_queries: dict[int, tuple[str, ...]] = {}
    for query in dict.fromkeys(queries):
        # The label sheet escapes some names with a leading apostrophe.
        parts = _split_path(query if _split_path(query) in indices_by_suffix else query.removeprefix("'"))
        index = indices_by_path.get(parts, indices_by_suffix.get(parts))
        if index is None:
            suffixes = (parts[start:] for start in range(len(parts)))
            index = next((indices_by_path[key] for key in suffixes if key in indices_by_path), None)
            if index is not None and longer_queries.setdefault(index, parts) != parts:
                index = AMBIGUOUS
        if required and index in (None, AMBIGUOUS):
            raise InputError(f"{query!r} has no {'' if index is None else 'unique '}match among the images")
        indices_by_query[query] = NO_MATCH if index is None else index
    return np.array([indices_by_query[query] for query in queries], int)


def _split_path(path: str) -> tuple[str, ...]:
    return PurePosixPath(path.replace("\\", "/")).parts or ("",)
