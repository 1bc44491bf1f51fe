"""Location of the selected galaxies in the images that were classified, and verification of those images."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from astropy.table import Table
from scipy.special import softmax

from bnnrg.catalogues.columns import find_column_name, get_column
from bnnrg.detection.sky_image import SkyImage
from bnnrg.errors import InputError
from bnnrg.galaxies.posterior import SurveyPosterior
from bnnrg.galaxies.results import CONTEXT_RADIUS
from bnnrg.images.beam import Beam
from bnnrg.images.cutouts import open_mosaic
from bnnrg.images.fits import FitsImage, ImageOptions
from bnnrg.images.input_files import InputFile, identify_files
from bnnrg.images.selection import list_image_paths
from bnnrg.images.stamp import OK, Stamp
from bnnrg.labelling.views import Placement, View, create_view, find_central_pixels
from bnnrg.survey.galaxy_rows import read_floats, read_galaxy_positions, read_texts
from bnnrg.survey.posterior_reference import PosteriorReference
from bnnrg.survey.prediction import compute_log_prior_ratio
from bnnrg.survey.row_matching import match_files
from bnnrg.survey.sources import ImagePaths, Sources, open_sources
from bnnrg.survey.tables import RunDescription

PROBABILITY_TOLERANCE = 1e-3
BOX_COLUMNS = "y_min", "x_min", "y_max", "x_max"
NEAR_CONTEXT_RADIUS = 20.0
"""In beams."""


@dataclass(frozen=True)
class Picture:
    """One galaxy's view, and where it was found."""

    view: View
    image_name: str
    position: tuple[float, float]
    """ICRS degrees, or NaN if the image has no WCS."""


def create_pictures(
    selection: Table, images: list[Path], run: RunDescription, reference: PosteriorReference
) -> tuple[list[Picture], list[Path]]:
    """Return the picture of each row of ``selection``, and the paths of the input files."""
    options = ImageOptions(**_get_image_options(run))
    files = identify_files(list_image_paths(images))
    boxes = np.stack([read_floats(selection, f"bnn_{name}") for name in BOX_COLUMNS], 1).reshape(-1, 2, 2)
    # The pretrained posterior, a PNG and a set give no association, and so no box.
    has_box, pictures = (boxes >= 0).all((1, 2)), dict[int, Picture]()
    if len(rows := np.flatnonzero(~has_box)):
        sources = _reopen_sources(selection[rows], images, run)
        pictures |= zip(rows, _create_stamp_pictures(selection[rows], sources, run, reference), strict=True)
    rows, positions = np.flatnonzero(has_box), read_galaxy_positions(selection)
    file_indices = match_files(read_texts(selection, "bnn_image")[rows].tolist(), files, allow_empty=False)
    for file_index in np.unique(file_indices):
        image, posterior = (
            SkyImage(open_mosaic(file := files[file_index], options)),
            reference.load_posterior(),
        )
        if not isinstance(posterior, SurveyPosterior):
            raise InputError("the table has associated galaxies, but the posterior classifies stamps")
        for row in rows[file_indices == file_index]:
            pixels = _find_galaxy_pixels(image, posterior, boxes[row].astype(int))
            position, beam = tuple(positions[row].tolist()), Beam(image.beam_arcsec, image.beam_arcsec)
            view = create_view(_place_position(image.image, position, pixels.mean(0), beam), pixels)
            pictures[row] = Picture(view, file.name, position)
    return [pictures[row] for row in range(len(selection))], [file.path for file in files]


def _find_galaxy_pixels(image: SkyImage, posterior: SurveyPosterior, box: np.ndarray) -> np.ndarray:
    """Return the pixels of the galaxy that has ``box``, its first and last row and column."""
    # Most galaxies do not depend on their whole context, which takes much longer to read.
    for margin in (NEAR_CONTEXT_RADIUS, CONTEXT_RADIUS) if (box < image.shape).all() else ():
        association = posterior.associate_islands(image.detect_islands(image.expand_box(box, margin)).islands)
        islands = association.islands
        owners = association.galaxy_indices[islands.island_indices]
        for owner in np.unique(owners[islands.pixels[:, 0] == box[0, 0]]):
            pixels = islands.pixels[owners == owner]
            if np.array_equal([pixels.min(0), pixels.max(0)], box):
                return pixels
    raise InputError(
        f"{image.image.path} has no galaxy in rows {box[0, 0]} to {box[1, 0]} and columns {box[0, 1]} to "
        f"{box[1, 1]}; the image or the posterior may have changed since the classification"
    )


def _get_image_options(run: RunDescription) -> dict[str, Any]:
    return {field.name: run.options.get(field.name) for field in fields(ImageOptions)}


def _reopen_sources(selection: Table, images: ImagePaths, run: RunDescription) -> Sources:
    """Return the sources of ``selection``, located by key, by ICRS position, or as ``classify`` did."""
    image_options = _get_image_options(run)
    if run.key:
        return open_sources(images, Table([get_column(selection, run.key)]), **image_options)
    if "bnn_ra" not in selection.colnames:
        return open_sources(images, selection, **run.options)
    catalogue = Table({name: read_floats(selection, f"bnn_{name}") for name in ("ra", "dec")})
    if file_column_name := find_column_name(selection.colnames, "file"):
        catalogue["file"] = selection[file_column_name]
    return open_sources(images, catalogue, ra_unit="deg", **image_options)


def _create_stamp_pictures(
    selection: Table, sources: Sources, run: RunDescription, reference: PosteriorReference
) -> list[Picture]:
    extractor = reference.create_extractor(sources.options, keep_raw_pixels=True)
    stamps = list(sources.create_batch(np.arange(len(sources.table))).extract_stamps(extractor))
    if failures := [stamp.status for stamp in stamps if stamp.status != OK]:
        raise InputError(
            f"extraction failed for {len(failures)} classified sources; the first is {failures[0]!r}"
        )
    if run.scheme is None:
        _verify_probabilities(selection, stamps, run, reference)
    files, pixel_arcsec = {file.name: file for file in sources.files}, extractor.resolution.pixel_arcsec
    pictures = {}
    for index, stamp in sorted(enumerate(stamps), key=lambda item: item[1].image_name):
        placement = _place_stamp(stamp, files[stamp.image_name], sources.options, pixel_arcsec)
        width = extractor.size * pixel_arcsec
        view = create_view(placement, find_central_pixels(placement, width), width)
        pictures[index] = Picture(view, stamp.image_name, stamp.position)
    return [pictures[index] for index in range(len(stamps))]


def _verify_probabilities(
    selection: Table, stamps: list[Stamp], run: RunDescription, reference: PosteriorReference
) -> None:
    posterior, pixels = reference.load_posterior(), np.array([stamp.pixels for stamp in stamps])
    logits = posterior.predict(pixels, run.draws, int(selection.meta["BNN_SEED"])).logits
    actual = softmax(logits + compute_log_prior_ratio(posterior, run.class_prior), -1).mean(0)
    expected = np.stack([read_floats(selection, f"bnn_p_{name}") for name in posterior.class_names], 1)
    if not (difference := np.abs(actual - expected).max()) <= PROBABILITY_TOLERANCE:
        raise InputError(
            f"the images give probabilities that differ by {difference:.2g} from those in the table; "
            "they or the posterior may have changed since the classification"
        )


def _place_stamp(stamp: Stamp, file: InputFile, options: ImageOptions, pixel_arcsec: float) -> Placement:
    """Return the stamp's centre in its FITS image. A PNG or a set has no other pixels than the stamp's."""
    if file.is_fits:
        image = open_mosaic(file, options)
        return _place_position(
            image, stamp.position, (np.array(image.shape) - 1) / 2, Beam(*stamp.beam_widths)
        )
    pixels = np.asarray(stamp.raw_pixels)
    return Placement(
        pixels, (np.array(pixels.shape) - 1) / 2, np.eye(2) / pixel_arcsec, Beam(*stamp.beam_widths)
    )


def _place_position(
    image: FitsImage, position: tuple[float, float], default_centre: np.ndarray, default_beam: Beam
) -> Placement:
    """Return the ICRS ``position`` in ``image``. The defaults are for a header without a WCS, or a beam."""
    centre, jacobian = default_centre, np.eye(2) / image.pixel_arcsec
    if image.projection is not None:
        (centre,), (jacobian,) = image.projection.compute_local_transforms(*np.array(position)[:, None])
    return Placement(image, centre, jacobian, image.compute_icrs_beam(centre, jacobian) or default_beam)
