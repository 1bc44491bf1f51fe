"""Matching of catalogue rows to image files by name, or to the images of an HDF5 set by index."""

import re
from collections.abc import Sequence

import numpy as np
from astropy.table import Table

from bnnrg.catalogues.columns import convert_to_strings, find_column_name
from bnnrg.catalogues.path_matching import NO_MATCH, match_paths
from bnnrg.errors import InputError
from bnnrg.images.input_files import InputFile

COORDINATE_PATTERN = re.compile(r"[-+]?\d+[.,:hd ] ?\d")
"""Matches the start of a decimal or sexagesimal number."""


def read_keys(table: Table, key: str) -> list[str]:
    """Return the column ``key``, which holds file names or whole numbers, as text."""
    if (name := find_column_name(table.colnames, key)) is None:
        raise InputError(f"a column {key!r} is needed to match its rows to these images")
    keys = convert_to_strings(table[name])
    # pandas writes whole numbers as 12.0 if their column has an empty cell.
    return keys if key == "file" else [re.sub(r"^(\d+)[.,]0*$", r"\1", text) for text in keys]


def match_indices(table: Table, image_count: int) -> np.ndarray:
    """Return the image of an HDF5 set that each row's ``index`` refers to."""
    keys = read_keys(table, "index")
    try:
        return match_paths(keys, list(map(str, range(image_count))))
    except InputError as error:
        raise InputError(f"the index {error}") from None


def match_files(names: Sequence[str], files: Sequence[InputFile], *, allow_empty: bool) -> np.ndarray:
    """Return the index in ``files`` of each name. An empty name gives ``NO_MATCH`` if ``allow_empty``."""
    # A file's unique name is matched first: a.fits is also a.fits.gz without its last suffix.
    indices_by_name = {file.name: index for index, file in enumerate(files)}
    distinct_files = list(dict.fromkeys(files))
    pending_names = [name for name in dict.fromkeys(names) if name and name not in indices_by_name]
    for resolves_links in False, True:
        if pending_names:
            paths = [str(file.path.resolve() if resolves_links else file.path) for file in distinct_files]
            for name, index in zip(
                pending_names, match_paths(pending_names, paths, required=False), strict=True
            ):
                if index != NO_MATCH:
                    indices_by_name[name] = indices_by_name[distinct_files[index].name]
            pending_names = [name for name in pending_names if name not in indices_by_name]
    if pending_names or (not allow_empty and "" in names):
        raise InputError(
            f"the file {(pending_names or [''])[0]!r} has no unique match among the images; "
            "correct the value in the column 'file', or pass that image"
        )
    return np.array([indices_by_name.get(name, NO_MATCH) for name in names], int)


def check_shared_images(table: Table, file_indices: np.ndarray, files: Sequence[InputFile]) -> None:
    """Raise ``InputError`` if rows that would be cut at the centre of one FITS image differ in position.

    The names of the position columns are unknown, so any two columns of decimal or sexagesimal numbers count.
    """
    _, first_rows, groups = np.unique(file_indices, return_index=True, return_inverse=True)
    rows = np.flatnonzero(first_rows[groups] != np.arange(len(table)))
    rows = rows[np.array([files[index].is_fits for index in file_indices[rows]], bool)]
    varying_rows = {}
    for name in table.colnames if len(rows) else ():
        values, first_values = (
            convert_to_strings(table[name][key]) for key in (rows, first_rows[groups[rows]])
        )
        for row, value, first_value in zip(rows, values, first_values, strict=True):
            if value != first_value and COORDINATE_PATTERN.match(value):
                varying_rows[name] = row
                break
    if len(varying_rows) > 1:
        file = files[file_indices[min(varying_rows.values())]]
        raise InputError(
            f"several rows share the image {file.name} and differ in {', '.join(varying_rows)}, "
            "but no position columns were found; specify them with --ra and --dec"
        )
