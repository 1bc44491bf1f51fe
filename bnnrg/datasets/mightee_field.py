"""MIGHTEE Early Science (Heywood et al. 2022), with the expert labels of Slijepcevic et al. (2024)."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from bnnrg.datasets.dataset import FR_CLASSES, Dataset
from bnnrg.datasets.shifted import resize_to_stamps
from bnnrg.errors import InputError, InputWarning, get_option
from bnnrg.images.preprocessing import CLIP_SIGMAS, FIRST, STAMP_SIZE, Resolution, estimate_noise
from bnnrg.storage import PathLike

LABELS_FILE_NAME = "zooniverse_mightee_classifications.parquet"
MIN_VOTE_FRACTION = 0.65
RECIPES = {"paper": (114, Resolution(pixel_arcsec=1.1, beam_arcsec=1.0))}
"""The stamp size and resolution. The paper uses MIGHTEE's pixels; a beam this narrow disables smoothing."""
PAPER_STANDARDISATION = 1.6e-5, 0.0038


def mightee(folder: PathLike, recipe: str | None = None) -> Dataset:
    """Extract the confidently labelled FRI and FRII galaxies of MIGHTEE.

    Parameters
    ----------
    folder
        Directory with the Parquet file of labels, and one FITS image and one Level-1 catalogue per field.
    recipe
        By default, the stamps have MiraBest's pixel scale and preprocessing. ``"paper"`` selects the
        authors': enlarged 2.15 times, and standardised so that a network's inputs are 9 times larger.

    Returns
    -------
    Dataset
        The galaxies whose majority class has more than 65% of the votes.
    """
    from bnnrg.catalogues.readers import is_fits_table
    from bnnrg.images.cutouts import CutoutExtractor, open_mosaic
    from bnnrg.images.input_files import identify_files
    from bnnrg.images.selection import select_sky_images
    from bnnrg.images.tiles import assign_mosaics, sort_mosaics

    size, resolution = (STAMP_SIZE, FIRST) if recipe is None else get_option("recipe", recipe, RECIPES)
    labels = _read_confident_labels(Path(folder) / LABELS_FILE_NAME)
    paths = sorted(path for path in Path(folder).iterdir() if path.suffix.lower() == ".fits")
    catalogue_paths = list(filter(is_fits_table, paths))
    positions = _read_source_positions(catalogue_paths, set(labels))
    if not positions:
        raise InputError(f"{folder} has no Level-1 FITS catalogue with a labelled source")
    if missing_count := len(labels) - len(positions):
        message = f"{missing_count} labelled sources are in no catalogue in {folder}"
        warnings.warn(message, InputWarning, stacklevel=2)

    extractor = CutoutExtractor(size, resolution, keep_raw_pixels=True)
    files = identify_files([path for path in paths if path not in catalogue_paths])
    mosaics = sort_mosaics(select_sky_images(files, extractor.options, are_mosaics=True))
    names, coordinates = list(positions), np.array(list(positions.values()))
    assignment = assign_mosaics(mosaics, coordinates[:, 0], coordinates[:, 1], extractor.options)
    try:
        stamps: Any = list(assignment.create_batch(np.arange(len(names))).extract_stamps(extractor))
    finally:
        open_mosaic.cache_clear()
    if failed_rows := [row for row, stamp in enumerate(stamps) if stamp.pixels is None]:
        raise InputError(
            f"{folder}: extraction failed for {len(failed_rows)} labelled sources; "
            f"{names[failed_rows[0]]} has the status {stamps[failed_rows[0]].status!r}"
        )
    images = np.array(
        [_preprocess_as_paper(stamp.raw_pixels) if recipe else stamp.pixels for stamp in stamps]
    )
    data = Dataset(
        resize_to_stamps(images) if recipe else images,
        [labels[name] for name in names],
        FR_CLASSES,
        names,
        "MIGHTEE" + (" (the paper's preprocessing)" if recipe else ""),
        coordinates,
    )
    data.standardisation = PAPER_STANDARDISATION if recipe else None
    return data


def _read_confident_labels(path: Path) -> dict[str, int]:
    from bnnrg.catalogues.columns import convert_to_strings, get_column
    from bnnrg.catalogues.readers import read_catalogue

    votes = read_catalogue(path)
    names, classes = (
        convert_to_strings(get_column(votes, key)) for key in ("filename", "majority_classification")
    )
    return {
        name: FR_CLASSES.index(class_name)
        for name, class_name, fraction in zip(names, classes, get_column(votes, "vote_fraction"), strict=True)
        if class_name in FR_CLASSES and fraction > MIN_VOTE_FRACTION
    }


def _read_source_positions(catalogue_paths: list[Path], names: set[str]) -> dict[str, list[float]]:
    from bnnrg.catalogues.columns import convert_to_strings, get_column
    from bnnrg.catalogues.coordinates import read_positions
    from bnnrg.catalogues.readers import read_catalogue

    return {
        name: position
        for table in map(read_catalogue, catalogue_paths)
        for name, *position in zip(
            convert_to_strings(get_column(table, "NAME")),
            *read_positions(table, "RA", "DEC")[:2],
            strict=True,
        )
        if name in names
    }


def _preprocess_as_paper(values: np.ndarray) -> np.ndarray:
    """Clip at the noise of ``values`` itself, and scale so that 255 is one threshold below the peak."""
    values = np.nan_to_num(values)
    threshold = CLIP_SIGMAS * estimate_noise(values)
    scaled = np.where(values > threshold, values, 0) * 255 / max(values.max() - threshold, 1e-7)
    return scaled.clip(0, 255).astype(np.uint8)
