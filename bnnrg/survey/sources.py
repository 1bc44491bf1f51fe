"""Validation of the input images and catalogue, and the mapping from each catalogue row to its pixels."""

import hashlib
import json
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from astropy.table import MaskedColumn, Table

from bnnrg.catalogues.columns import find_column_name
from bnnrg.catalogues.coordinates import DEGREES_PER_UNIT, Positions, has_positions, read_positions
from bnnrg.catalogues.path_matching import NO_MATCH
from bnnrg.catalogues.readers import convert_to_table, has_key_column, read_catalogue
from bnnrg.errors import InputError, InputWarning, get_option
from bnnrg.images.cutouts import Batch, FileBatch, SetBatch
from bnnrg.images.fits import FitsContents, FitsImage, ImageOptions
from bnnrg.images.hdf5_set import is_labelled, open_set
from bnnrg.images.input_files import InputFile, identify_files, warn_about_inputs
from bnnrg.images.png import MAX_IMAGE_SIZE
from bnnrg.images.selection import list_image_paths, select_sky_images
from bnnrg.images.tiles import MosaicAssignment, assign_mosaics, sort_mosaics
from bnnrg.settings import convert_to_scalar
from bnnrg.storage import PathLike
from bnnrg.survey.row_matching import check_shared_images, match_files, match_indices, read_keys
from bnnrg.survey.tables import CRITERION_COLUMN, SourceDescription

MAX_SET_ROWS = 100_000_000
MIN_MOSAIC_SIZE, MIN_MOSAIC_ARCSEC = 400, 720
"""An image whose side exceeds both may be a mosaic. A stamp needs a field of 540 arcsec."""
MAX_CUTOUT_SIZE = 1024
"""Above this side in pixels, such an image needs a catalogue."""
POSITION_OPTIONS = "ra", "dec", "ra_unit"
IMAGE_OPTIONS = "hdu", "plane", "pixel_arcsec", "beam_arcsec"

ImagePaths = PathLike | Sequence[PathLike]


@dataclass(frozen=True)
class Sources:
    """A table with one row for each source, and the means to extract each row's stamp."""

    table: Table
    create_batch: Callable[[np.ndarray], Batch]
    """Returns the batch for an array of row indices."""
    read_order: np.ndarray
    """The rows to process, in the order that minimises disk seeks."""
    options: ImageOptions
    fingerprint: str
    """A digest of the files' signatures, the options and each row's source."""
    description: SourceDescription
    input_paths: list[Path]
    """The image files, including skipped ones, and the catalogue if it is a file."""
    files: list[InputFile]
    """The images that are read."""
    catalogue_files: Sequence[InputFile] = ()

    def select_rows(self, rows: np.ndarray) -> Sources:
        """Return a copy with the same table, in which only ``rows`` are to be processed."""
        fingerprint = hashlib.sha256(self.fingerprint.encode() + rows.tobytes()).hexdigest()
        return replace(
            self, read_order=self.read_order[np.isin(self.read_order, rows)], fingerprint=fingerprint
        )

    def check_unchanged(self) -> None:
        """Raise ``InputError`` if any input has changed. A batch checks only the images that it reads."""
        for file in *self.files, *self.catalogue_files:
            file.check_unchanged()


class RowMapping(NamedTuple):
    """The mapping from the rows of a table to their pixels."""

    table: Table
    create_batch: Callable[[np.ndarray], Batch]
    read_order: np.ndarray
    row_sources: np.ndarray
    """The numbers that determine each row's pixels."""
    files: list[InputFile]
    key: str | None = None
    """The column that joins rows to images, or None if rows are located by position."""


def open_sources(
    images: ImagePaths,
    catalogue: Any = None,
    *,
    catalogue_table: int | str | None = None,
    measures_beam: bool | None = False,
    **options: Any,
) -> Sources:
    """Return the validated sources. ``options`` are ``POSITION_OPTIONS`` and ``IMAGE_OPTIONS``.

    ``catalogue_table`` is the name or index of a table in the file ``catalogue``.
    """
    arguments, options, image_options = _parse_arguments(images, options, measures_beam)
    ra, dec, ra_unit = map(options.get, POSITION_OPTIONS)
    table, catalogue_name, catalogue_paths = None, "the catalogue", []
    if isinstance(catalogue, str | os.PathLike):
        table = read_catalogue(catalogue, [name for name in (ra, dec) if name], catalogue_table)
        catalogue_name, catalogue_paths = str(catalogue), [Path(catalogue).resolve()]
    elif catalogue is not None:
        table = convert_to_table(catalogue, "catalogue")
    if catalogue_table is not None and not catalogue_paths:
        warn_about_inputs("ignored {}: there is no catalogue file", [f"--catalogue-table {catalogue_table}"])
    listed_paths = list_image_paths(arguments, catalogue_paths)
    files = identify_files(listed_paths)

    with _name_catalogue(catalogue_name):
        is_keyed = table is None or files[0].is_set or not _uses_positions(table, files, bool(ra or dec))
    if is_keyed:
        # A set of stamps records the catalogue's positions, in the unit ra_unit.
        uses_unit = table is not None and has_positions(table)
        warn_about_inputs(
            "ignored {}: each source is the centre of an image, and is not located by a catalogue position",
            [
                f"--{name.replace('_', '-')} {options[name]}"
                for name in POSITION_OPTIONS
                if name in options and not (uses_unit and name == "ra_unit")
            ],
        )
    if files[0].is_set:
        mapping = _map_set_rows(files[0], table, catalogue_name, image_options)
    elif table is None:
        mapping = _map_all_cutouts(files, listed_paths, image_options)
    elif is_keyed:
        mapping = _map_named_cutouts(files, table, catalogue_name, image_options)
    else:
        with _name_catalogue(catalogue_name):
            positions = read_positions(table, ra, dec, ra_unit)
        mapping = _map_positions(files, table, catalogue_name, positions, image_options)

    image_names = [] if mapping.key == "file" and catalogue is None else list(map(str, arguments))
    return Sources(
        mapping.table,
        mapping.create_batch,
        mapping.read_order,
        image_options,
        _compute_fingerprint(mapping.files, options, mapping.row_sources),
        SourceDescription(str(Path.cwd()), image_names, options, mapping.key),
        [file.path for file in files] + catalogue_paths,
        mapping.files,
        identify_files(catalogue_paths),
    )


def open_mosaics(images: ImagePaths, **options: Any) -> Sources:
    """Return the FITS sky images among ``images`` as the ``files`` of sources that have no rows."""
    unused_names = [
        name for name in ("catalogue_table", *POSITION_OPTIONS) if options.pop(name, None) is not None
    ]
    warn_about_inputs(
        "ignored {}: there is no catalogue", [f"--{name.replace('_', '-')}" for name in unused_names]
    )
    arguments, options, image_options = _parse_arguments(images, options, measures_beam=True)
    files = identify_files(list_image_paths(arguments))
    if not any(file.is_fits for file in files):
        raise InputError(f"{files[0].path} is not a FITS image; use classify for PNG cutouts and HDF5 sets")
    warn_about_inputs(
        "skipped {}: a PNG has no flux scale or WCS", [file.name for file in files if file.is_png]
    )
    selected = select_sky_images(
        sort_mosaics(file for file in files if file.is_fits), image_options, are_mosaics=True
    )
    located_files, no_rows = (
        [file for file, item in selected.items() if item and item.has_wcs],
        np.zeros(0, int),
    )
    assignment = assign_mosaics(located_files, np.zeros(0), np.zeros(0), image_options)
    mosaics = [file for file in selected if file not in assignment.auxiliary_files]
    return Sources(
        Table(),
        assignment.create_batch,
        no_rows,
        image_options,
        _compute_fingerprint(mosaics, options, no_rows),
        SourceDescription(str(Path.cwd()), list(map(str, arguments)), options, None),
        [file.path for file in files],
        mosaics,
    )


def _parse_arguments(
    images: ImagePaths, options: dict[str, Any], measures_beam: bool | None
) -> tuple[list[Path], dict[str, Any], ImageOptions]:
    """Return the paths in ``images``, the ``options`` that are set, and those that apply to images."""
    arguments = [Path(images)] if isinstance(images, str | os.PathLike) else list(map(Path, images))
    options = {name: convert_to_scalar(value) for name, value in options.items() if value is not None}
    for name in options:
        get_option("option", name, dict.fromkeys(IMAGE_OPTIONS + POSITION_OPTIONS))
    image_options = {name: options[name] for name in options if name in IMAGE_OPTIONS}
    return arguments, options, ImageOptions(**image_options, measures_beam=measures_beam)


def _compute_fingerprint(files: list[InputFile], options: dict[str, Any], row_sources: np.ndarray) -> str:
    signatures = [(str(file.path.resolve()), file.name, file.signature) for file in files]
    return hashlib.sha256(json.dumps([signatures, options]).encode() + row_sources.tobytes()).hexdigest()


@contextmanager
def _name_catalogue(catalogue_name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{catalogue_name}: {error}") from None


def _uses_positions(table: Table, files: list[InputFile], has_position_option: bool) -> bool:
    """Return whether the rows are located by position. A PNG has no WCS, so rows that name one are not."""
    if not any(file.is_fits for file in files):
        return False
    if any(file.is_png for file in files) and find_column_name(table.colnames, "file"):
        indices = match_files(read_keys(table, "file"), files, allow_empty=True)
        if any(files[index].is_png for index in indices[indices != NO_MATCH]):
            return False
    return has_position_option or not has_key_column(table.colnames) or has_positions(table)


def _map_positions(
    files: list[InputFile], table: Table, catalogue_name: str, positions: Positions, options: ImageOptions
) -> RowMapping:
    """Return the mapping of rows to mosaics by position. A value in the column ``file`` selects one."""
    warn_about_inputs(
        "skipped {}: a PNG has no WCS, which catalogue positions require",
        [file.name for file in files if file.is_png],
    )
    files = sort_mosaics(file for file in files if file.is_fits)
    indices = np.full(len(table), NO_MATCH)
    if find_column_name(table.colnames, "file"):
        with _name_catalogue(catalogue_name):
            indices = match_files(read_keys(table, "file"), files, allow_empty=True)
    required_files = {files[index] for index in np.unique(indices[indices != NO_MATCH])}
    images = select_sky_images(files, options, required_files, are_mosaics=True)
    is_selected = np.array([file in images for file in files])
    indices = np.where(indices == NO_MATCH, NO_MATCH, np.cumsum(is_selected)[indices] - 1)
    assignment = assign_mosaics(
        list(images), positions.ra, positions.dec, options, check_grids=bool((indices == NO_MATCH).any())
    )
    if positions.is_unit_assumed:
        _check_position_unit(assignment, options)
    if len(table) and not assignment.assigned_count:
        warnings.warn(f"no position in {catalogue_name} lies on the images", InputWarning, stacklevel=4)
    row_sources = np.concatenate([positions.ra, positions.dec, indices])
    create_batch = partial(assignment.create_batch, required_mosaics=indices)
    return RowMapping(table, create_batch, assignment.read_order, row_sources, list(images))


def _map_all_cutouts(files: list[InputFile], listed_paths: list[Path], options: ImageOptions) -> RowMapping:
    """Return one row for each sky image, whose ``file`` is its entry in ``listed_paths``."""
    images = select_sky_images(files, options)
    _check_cutout_sizes(
        images, options, "pass the positions of its sources with --catalogue", MAX_CUTOUT_SIZE
    )
    indices = np.flatnonzero([file in images for file in files])
    return _map_cutouts(files, Table({"file": [str(listed_paths[index]) for index in indices]}), indices)


def _map_named_cutouts(
    files: list[InputFile], table: Table, catalogue_name: str, options: ImageOptions
) -> RowMapping:
    """Return the mapping of each row to the centre of the image in its column ``file``."""
    with _name_catalogue(catalogue_name):
        indices = match_files(read_keys(table, "file"), files, allow_empty=False)
        check_shared_images(table, indices, files)
    named_files = dict.fromkeys(files[index] for index in indices)
    # A label sheet, or the key column alone, exists to select some of the images.
    if len(table.colnames) > 1 and not find_column_name(table.colnames, CRITERION_COLUMN):
        warn_about_inputs(
            f"skipped {{}}: not named in the column 'file' of {catalogue_name}",
            [file.name for file in files if file not in named_files],
        )
    images = select_sky_images(list(named_files), options, named_files)
    _check_cutout_sizes(images, options, "specify the position columns with --ra and --dec")
    return _map_cutouts(files, table, indices)


def _map_cutouts(files: list[InputFile], table: Table, indices: np.ndarray) -> RowMapping:
    def create_batch(rows: np.ndarray) -> Batch:
        return FileBatch(rows, [files[index] for index in indices[rows]])

    distinct_indices, row_sources = np.unique(indices, return_inverse=True)
    used_files = [files[index] for index in distinct_indices]
    return RowMapping(table, create_batch, np.arange(len(table)), row_sources, used_files, "file")


def _check_cutout_sizes(
    images: dict[InputFile, FitsContents | None], options: ImageOptions, advice: str, max_size: float = np.inf
) -> None:
    """Warn about images that may be mosaics, or raise if a side exceeds ``max_size`` pixels."""
    names = []
    for file, contents in images.items():
        if contents and contents.has_wcs and contents.max_side > MIN_MOSAIC_SIZE:
            with suppress(InputError):
                width_arcsec = contents.max_side * FitsImage(file.path, options).pixel_arcsec
                names += [file.name] if width_arcsec > MIN_MOSAIC_ARCSEC else []
            if names[-1:] == [file.name] and contents.max_side > max_size:
                raise InputError(
                    f"{file.path} is a mosaic of {width_arcsec / 60:,.0f} arcmin, not a cutout; {advice}"
                )
    warn_about_inputs(f"only the centre of {{}} is used; if that is a mosaic, {advice}", names)


def _map_set_rows(
    file: InputFile, table: Table | None, catalogue_name: str, options: ImageOptions
) -> RowMapping:
    """Return the mapping of each row to the image at its ``index``. The default table is the set's own."""
    image_table = _read_set_table(file.path)
    select_sky_images([file], options)
    with _name_catalogue(catalogue_name):
        indices = np.arange(len(image_table)) if table is None else match_indices(table, len(image_table))

    def create_batch(rows: np.ndarray) -> Batch:
        return SetBatch(rows, file, indices[rows])

    table = image_table if table is None else table
    return RowMapping(table, create_batch, np.arange(len(table)), indices, [file], "index")


def _read_set_table(path: Path) -> Table:
    """Return ``index`` and a set's columns. Class names replace labels, and unlabelled rows are empty."""
    with open_set(path) as reader:
        row_count, *image_shape = reader.images.shape
        if row_count > MAX_SET_ROWS or max(image_shape) > MAX_IMAGE_SIZE:
            raise InputError(
                f"'images' has shape {reader.images.shape}; "
                f"the limit is {MAX_SET_ROWS:,} images with sides of {MAX_IMAGE_SIZE} pixels"
            )
        columns: Any = {name: reader.read_column(name) for name in reader.column_names if name != "index"}
        if (labels := columns.get("labels")) is not None and reader.class_names is not None:
            class_indices = np.where(is_labelled(labels), labels, np.int8(-1)).astype(int)
            columns["labels"] = np.array([*reader.class_names, ""])[class_indices]
        elif labels is not None and not is_labelled(labels).all():
            columns["labels"] = MaskedColumn(labels, mask=~is_labelled(labels), fill_value=-1)
    return Table({"index": np.arange(row_count)} | columns, copy=False)


def _check_position_unit(assignment: MosaicAssignment, options: ImageOptions) -> None:
    """Raise ``InputError`` if more positions lie on the mosaics in hours or radians than in degrees."""
    if assignment.assigned_count == np.isfinite(assignment.ra).sum():
        return
    for unit, unit_name, dec_factor in ("hour", "hours", 1), ("rad", "radians", DEGREES_PER_UNIT["rad"]):
        ra, dec = assignment.ra * DEGREES_PER_UNIT[unit], assignment.dec * dec_factor
        if np.nanmax(np.abs(ra)) <= 360.01 and np.nanmax(np.abs(dec)) <= 90.01:
            alternative = assign_mosaics(assignment.files, ra, dec, options, check_grids=False)
            if alternative.assigned_count > assignment.assigned_count:
                raise InputError(
                    f"the positions have no unit, and more lie on the images as {unit_name} than as degrees; "
                    f"specify --ra-unit {unit} or --ra-unit deg"
                )
