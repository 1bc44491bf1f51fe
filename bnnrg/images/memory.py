"""Images that are given as objects, which are written to temporary FITS files and read like any other."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.nddata import Cutout2D, NDData
from astropy.units import Quantity
from astropy.wcs import WCS

from bnnrg.errors import InputError

type Images = Any
"""Paths, HDUs, HDU lists, ``NDData``, ``Cutout2D`` or pairs of an array and a WCS; one, or a sequence."""
HDU_TYPES = fits.PrimaryHDU | fits.ImageHDU | fits.CompImageHDU


@contextmanager
def open_image_paths(images: Images, scheduler: str | None = None) -> Iterator[list[Path]]:
    """Yield a path for each of ``images``. An object's file, ``image_INDEX.fits``, lasts for the block."""
    is_single = isinstance(images, str | os.PathLike | fits.HDUList | np.ndarray) or _is_pair(images)
    items = [images] if is_single or not np.iterable(images) else list(images)
    if isinstance(images, np.ndarray) and images.dtype.kind in "OUT":
        items = images.tolist()
    if all(isinstance(item, str | os.PathLike) for item in items):
        yield list(map(Path, items))
        return
    if scheduler is not None:
        raise InputError("with scheduler, images must be files that the workers can read, not objects")
    with TemporaryDirectory(prefix="bnnrg-", ignore_cleanup_errors=True) as directory:
        paths = []
        for index, item in enumerate(items):
            if isinstance(item, str | os.PathLike):
                paths.append(Path(item))
                continue
            paths.append(Path(directory, f"image_{index:0{len(str(len(items) - 1))}}.fits"))
            with warnings.catch_warnings(action="ignore"):
                _convert_to_hdus(item).writeto(paths[-1], output_verify="ignore")
        yield paths


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], WCS | fits.Header)


def _convert_to_hdus(item: Any) -> fits.HDUList:
    if isinstance(item, fits.HDUList):
        return item
    if isinstance(item, HDU_TYPES):
        return _create_hdus(item.data, item.header)
    if isinstance(item, NDData | Cutout2D) and item.wcs is not None:
        header = fits.Header(
            item.meta if isinstance(item, NDData) and isinstance(item.meta, fits.Header) else []
        )
        beam_cards = {key: header[key] for key in ("BMAJ", "BMIN", "BPA", "BUNIT") if key in header}
        values = item.data
        if isinstance(item, NDData):
            values = np.where(item.mask, np.nan, values) if item.mask is not None else values
            values = values if item.unit is None else values << item.unit
        return _create_hdus(values, item.wcs.to_header(relax=True) + fits.Header(beam_cards))
    if _is_pair(item):
        return _create_hdus(item[0], item[1].to_header(relax=True) if isinstance(item[1], WCS) else item[1])
    raise InputError(
        f"an image must be a path, an HDU, an HDUList or a pair (array, WCS), not {type(item).__name__}"
    )


def _create_hdus(values: Any, header: fits.Header) -> fits.HDUList:
    header = header.copy()
    if isinstance(values, Quantity):
        header["BUNIT"], values = str(values.unit), values.value
    values = np.ma.asarray(values)
    if values.dtype.kind not in "iuf" or values.ndim < 2:
        raise InputError(
            f"an image must have two axes of numbers, not {values.dtype} of shape {values.shape}"
        )
    for key in "BSCALE", "BZERO", "BLANK":
        header.remove(key, ignore_missing=True)
    values = values.astype(np.result_type(values.dtype, np.float32), copy=False).filled(np.nan)
    return fits.HDUList(fits.PrimaryHDU(values, header))
