"""Selection of the sky images among the input files. Every file, HDU or option that is left out is named."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from bnnrg.errors import InputError
from bnnrg.images.fits import FitsContents, ImageOptions, read_contents
from bnnrg.images.hdf5_set import open_set
from bnnrg.images.input_files import SET_SUFFIXES, InputFile, warn_about_inputs

IMAGE_SUFFIX_PATTERN = re.compile(r"\.(png|fz|(fits?|fts)(\.(gz|bz2|xz|zip|fz))?)$", re.IGNORECASE)
NON_IMAGE_SUFFIXES = ".csv", ".ecsv", ".parquet", ".vot", ".json", ".html", ".lock"
"""Tables, and the outputs of this package, which are not reported when they lie beside images."""
MAX_SEARCHED_ENTRIES = 10_000
AUXILIARY_WORD_PATTERN = re.compile(
    r"(rmsd?|noise|sigma|snr|mean|bkg|background|weights?|wt|sumwt|psf|beam|pb|resid(ual)?|model|mask|dirty"
    r"|alpha|sensitivity)(map)?"
)
"""Matches the words by which imagers and source finders name maps that are not the sky image."""


def list_image_paths(arguments: Sequence[Path], excluded_paths: Collection[Path] = ()) -> list[Path]:
    """Return ``arguments``, with each directory replaced by its images, sorted by name.

    ``excluded_paths`` are resolved paths of inputs that are not images.
    """
    paths, skipped_names, excluded_names = [], [], {path.name for path in excluded_paths}
    for argument in arguments:
        if not argument.exists():
            raise InputError(f"{argument}: no such file or directory")
        is_directory = argument.is_dir()
        entries = [
            path
            for path in (sorted(argument.iterdir()) if is_directory else [argument])
            if not (path.name in excluded_names and path.resolve() in excluded_paths)
        ]
        if is_directory:
            entries = [path for path in entries if not path.name.startswith(".")]
            images = {
                path: None for path in entries if IMAGE_SUFFIX_PATTERN.search(path.name) and path.is_file()
            }
            if not images:
                raise InputError(f"directory {argument} contains no FITS or PNG files")
            skipped_names += [
                str(path) for path in entries if path not in images and _may_contain_images(path)
            ]
            entries = list(images)
        paths += entries
    if not paths:
        raise InputError("images must include at least one image file")
    if len(paths) > 1 and (set_paths := [path for path in paths if path.suffix.lower() in SET_SUFFIXES]):
        raise InputError(f"{set_paths[0]}: an HDF5 set must be the only image file, not one of {len(paths)}")
    warn_about_inputs(
        "skipped {}: only the FITS and PNG files directly in a directory are read", skipped_names
    )
    return paths


def find_auxiliary_maps(files: Sequence[InputFile], *, are_mosaics: bool) -> set[InputFile]:
    """Return the files that are named as the noise map, PSF, model or similar of an image beside them.

    A name such as ``rms.fits``, which refers to no image, counts only if the files ``are_mosaics``.
    """
    words_by_directory: dict[Path, dict[InputFile, set[str]]] = defaultdict(dict)
    for file in files:
        # WSClean's image-pb is the sky image after the primary beam correction.
        stem = IMAGE_SUFFIX_PATTERN.sub("", file.path.name).lower().replace("image-pb", "image")
        words_by_directory[file.path.parent][file] = set(re.findall(r"[a-z]+|\d+", stem))
    auxiliary_files = set()
    for words_by_file in words_by_directory.values():
        all_words, common_words = (
            set.union(*words_by_file.values()),
            set.intersection(*words_by_file.values()),
        )
        markers = set(filter(AUXILIARY_WORD_PATTERN.fullmatch, all_words - common_words))
        sky_words = set().union(*(words for words in words_by_file.values() if not words & markers))
        auxiliary_files |= {
            file
            for file, words in words_by_file.items()
            if words & markers and sky_words and (are_mosaics or words & sky_words)
        }
    return auxiliary_files


def select_sky_images(
    files: Sequence[InputFile],
    options: ImageOptions,
    required_files: Collection[InputFile] = (),
    *,
    are_mosaics: bool = False,
) -> dict[InputFile, FitsContents | None]:
    """Return the ``files`` that are sky images or ``required_files``, and warn about what is left out.

    The value is None for a file that is not FITS, or is unreadable; extraction reports the latter.
    """
    auxiliary_files = find_auxiliary_maps(files, are_mosaics=are_mosaics).difference(required_files)
    warn_about_inputs(
        "skipped {}: named as a noise map, PSF, model or other auxiliary map; pass one alone to read it",
        [file.name for file in files if file in auxiliary_files],
    )
    images: dict[InputFile, FitsContents | None] = {
        file: None for file in files if file not in auxiliary_files
    }
    for file in images:
        with suppress(InputError):
            images[file] = read_contents(file.path, options) if file.is_fits else None
    tables = [
        file
        for file, contents in images.items()
        if contents and not contents.image_hdus and file not in required_files
    ]
    if len(tables) < len(images):
        warn_about_inputs("skipped {}: no HDU contains an image", [file.name for file in tables])
        for file in tables:
            del images[file]
    _warn_about_headers({file: item for file, item in images.items() if item and item.image_hdus}, options)
    _warn_about_unused_options(images, options)
    return images


def _may_contain_images(path: Path) -> bool:
    """Return whether ``path`` is a file of unknown type, a CASA image, or a directory that holds images."""
    if not path.is_dir():
        return path.suffix not in NON_IMAGE_SUFFIXES
    entries = islice(path.rglob("*"), MAX_SEARCHED_ENTRIES)
    return any(entry.name == "table.dat" or IMAGE_SUFFIX_PATTERN.search(entry.name) for entry in entries)


def _warn_about_headers(images: dict[InputFile, FitsContents], options: ImageOptions) -> None:
    remedy = "it is measured from the image" if options.measures_beam else "the training beam is assumed"
    warn_about_inputs(
        f"no beam is stated in {{}}, so {remedy}; specify it with --beam-arcsec",
        [file.name for file, contents in images.items() if not contents.has_beam],
    )
    warn_about_inputs(
        "the WCS of {} states no pixel scale for an axis, so the FITS default of 1 degree is used",
        [file.name for file, contents in images.items() if contents.has_wcs and not contents.has_pixel_scale],
    )
    if options.hdu is None:
        warn_about_inputs(
            "skipped {}: only the first image in a file is read; select another with --hdu",
            [f"HDU {index} of {file.name}" for file, item in images.items() for index in item.image_hdus[1:]],
        )


def _warn_about_unused_options(images: dict[InputFile, FitsContents | None], options: ImageOptions) -> None:
    if not images or any(file.is_fits and contents is None for file, contents in images.items()):
        return
    headers = list(filter(None, images.values()))
    if options.hdu is not None and not headers:
        warn_about_inputs("{} is ignored, because no image is a FITS file", [f"--hdu {options.hdu}"])
    if options.plane is not None and not any(contents.is_cube for contents in headers):
        warn_about_inputs("{} is ignored, because no image is a cube", [f"--plane {options.plane}"])
    if options.pixel_arcsec is not None and all(_has_pixel_scale(*item) for item in images.items()):
        message = "{} is ignored, because every image states its pixel scale"
        warn_about_inputs(message, [f"--pixel-arcsec {options.pixel_arcsec:g}"])


def _has_pixel_scale(file: InputFile, contents: FitsContents | None) -> bool:
    if not file.is_set:
        return contents is not None and contents.has_wcs
    with open_set(file.path) as reader:
        return reader.pixel_arcsec is not None
