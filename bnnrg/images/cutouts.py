"""Stamp extraction, and picklable batches of sources in mosaics, in cutout files or in an HDF5 set."""

import atexit
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from bnnrg.errors import InputError
from bnnrg.images.beam import Beam
from bnnrg.images.fits import FitsImage, ImageOptions
from bnnrg.images.hdf5_set import open_set
from bnnrg.images.input_files import InputFile
from bnnrg.images.levels import MIN_TAIL_FRACTION
from bnnrg.images.png import read_png
from bnnrg.images.preprocessing import FIRST, STAMP_SIZE, Resolution
from bnnrg.images.resampling import resample_field
from bnnrg.images.stamp import NO_POSITION, OK, OUT_OF_BOUNDS, UNREADABLE, Stamp, create_stamp

MAX_OPEN_MOSAICS = 8


@dataclass(frozen=True)
class CutoutExtractor:
    """Extracts stamps of one size and resolution."""

    size: int = STAMP_SIZE
    resolution: Resolution = FIRST
    options: ImageOptions = field(default_factory=ImageOptions)
    keep_raw_pixels: bool = False

    def extract_from_fits(self, image: FitsImage, centre: np.ndarray, jacobian: np.ndarray) -> Stamp:
        """Return the stamp at the pixel ``centre``. ``jacobian`` maps arcseconds (north, west) to pixels."""
        if not np.isfinite(jacobian).all():
            return Stamp(OUT_OF_BOUNDS)
        beam = image.compute_icrs_beam(centre, jacobian)
        stamp = create_stamp(*resample_field(image, beam, centre, jacobian, self.size, self.resolution))
        return self._drop_unused_pixels(stamp)

    def extract_from_array(
        self,
        image: np.ndarray,
        pixel_arcsec: float | None = None,
        beam_arcsec: float | None = None,
        is_preprocessed: bool = False,
    ) -> Stamp:
        """Return the stamp at the centre of an image that has neither a WCS nor physical units.

        Without a pixel scale, an image of the stamp's shape is assumed to have the stamp's pixel scale.
        A stamp at the target resolution is returned unchanged; ``is_preprocessed`` declares that it is one.
        """
        pixel_arcsec = pixel_arcsec or self.options.pixel_arcsec
        beam_arcsec = self.options.beam_arcsec or beam_arcsec
        if image.ndim == 3:
            if (image[..., :3] != image[..., :1]).any():
                raise InputError("the image has colour; expected greyscale values proportional to flux")
            image = image[..., 0]
        target, shape = self.resolution, (self.size, self.size)
        if pixel_arcsec is None and image.shape != shape:
            raise InputError(
                f"the image has shape {image.shape}, not {shape}; specify its pixel scale with --pixel-arcsec"
            )
        pixel_arcsec = pixel_arcsec or target.pixel_arcsec
        is_on_grid = image.shape == shape and pixel_arcsec == target.pixel_arcsec
        is_normalised = image.dtype == np.uint8 and image.max() == 255
        may_be_stamp = is_on_grid and is_normalised and (beam_arcsec or np.inf) >= target.beam_arcsec
        positive_fraction = np.count_nonzero(image) / image.size
        if not (may_be_stamp and (is_preprocessed or positive_fraction < MIN_TAIL_FRACTION)):
            centre, jacobian = (np.array(image.shape) - 1) / 2, np.eye(2) / pixel_arcsec
            beam = Beam(beam_arcsec, beam_arcsec) if beam_arcsec else None
            resampled = resample_field(image, beam, centre, jacobian, self.size, target)
            if not (may_be_stamp and resampled.is_clipped and positive_fraction < 0.5):
                return self._drop_unused_pixels(create_stamp(*resampled))
        widths = (beam_arcsec or target.beam_arcsec,) * 2
        return self._drop_unused_pixels(Stamp(OK, image, image, np.nan, 1.0, widths))

    def _drop_unused_pixels(self, stamp: Stamp) -> Stamp:
        return stamp if self.keep_raw_pixels else replace(stamp, raw_pixels=None)


@dataclass(frozen=True)
class MosaicBatch:
    """Sources at ICRS positions in FITS mosaics. ``rows`` are their indices in the catalogue."""

    rows: np.ndarray
    ra: np.ndarray
    dec: np.ndarray
    candidate_files: list[list[InputFile]]
    """For each source, the mosaics that contain it, in order of preference."""

    def extract_stamps(self, extractor: CutoutExtractor) -> Iterator[Stamp]:
        """Yield each source's stamp from the mosaic that has the most valid pixels for it."""
        stamps = [Stamp(OUT_OF_BOUNDS if np.isfinite(ra) else NO_POSITION) for ra in self.ra]
        # Headers do not describe blank regions, so candidates are tried until a stamp is fully valid.
        for rank in range(max(map(len, self.candidate_files), default=0)):
            pending_indices = defaultdict(list)
            for index, files in enumerate(self.candidate_files):
                if rank < len(files) and stamps[index].valid_fraction != 1:
                    pending_indices[files[rank]].append(index)
            for file, indices in pending_indices.items():
                with file.require_unchanged():
                    image = open_mosaic(file, extractor.options)
                    assert image.projection is not None
                    transforms = image.projection.compute_local_transforms(
                        self.ra[indices], self.dec[indices]
                    )
                    for index, centre, jacobian in zip(indices, *transforms, strict=True):
                        stamp = replace(
                            extractor.extract_from_fits(image, centre, jacobian), image_name=file.name
                        )
                        stamps[index] = max(stamps[index], stamp, key=_rank_stamp)
        for stamp, ra, dec in zip(stamps, self.ra, self.dec, strict=True):
            yield replace(stamp, position=(ra, dec))


@dataclass(frozen=True)
class FileBatch:
    """Sources at the centres of FITS or PNG files. ``rows`` are their indices in the catalogue."""

    rows: np.ndarray
    files: list[InputFile]

    def extract_stamps(self, extractor: CutoutExtractor) -> Iterator[Stamp]:
        """Yield each file's stamp. The status of an unreadable file includes the error message."""
        for file in self.files:
            with file.require_unchanged():
                try:
                    stamp = _extract_central_stamp(file, extractor)
                except InputError as error:
                    stamp = Stamp(f"{UNREADABLE}: {str(error).removeprefix(f'{file.path}: ')}")
            yield replace(stamp, image_name=file.name)


@dataclass(frozen=True)
class SetBatch:
    """Sources at ``image_indices`` in an HDF5 set. ``rows`` are their indices in the catalogue."""

    rows: np.ndarray
    file: InputFile
    image_indices: np.ndarray

    def extract_stamps(self, extractor: CutoutExtractor) -> Iterator[Stamp]:
        """Yield each image's stamp, with the quality measurements that the set stores, if any."""
        with self.file.require_unchanged(), open_set(self.file.path) as reader:
            for index in self.image_indices:
                stamp = extractor.extract_from_array(
                    reader.images[index], reader.pixel_arcsec, reader.beam_arcsec, reader.quality is not None
                )
                if reader.quality is not None:
                    snr, valid_fraction, *widths = reader.quality[index].tolist()
                    major, minor = np.maximum(widths, extractor.resolution.beam_arcsec)
                    valid_fraction *= stamp.valid_fraction
                    stamp = replace(stamp, snr=snr, valid_fraction=valid_fraction, beam_widths=(major, minor))
                yield replace(stamp, image_name=self.file.name)


type Batch = MosaicBatch | FileBatch | SetBatch


class MosaicCache(threading.local):
    """The most recently used mosaics of each thread, which stay open so that each is decompressed once."""

    def __init__(self) -> None:
        self._images: dict[tuple[InputFile, ImageOptions], FitsImage] = {}

    def __call__(self, file: InputFile, options: ImageOptions) -> FitsImage:
        """Return the image in ``file``, and close the least recently used one if the cache is full."""
        image = self._images.pop((file, options), None) or FitsImage(file.path, options)
        self._images[file, options] = image
        if len(self._images) > MAX_OPEN_MOSAICS:
            self._images.pop(next(iter(self._images))).close()
        return image

    def cache_clear(self) -> None:
        """Close every mosaic."""
        while self._images:
            self._images.popitem()[1].close()


open_mosaic = MosaicCache()
atexit.register(open_mosaic.cache_clear)


def _rank_stamp(stamp: Stamp) -> tuple[bool, float]:
    return stamp.status == OK, np.nan_to_num(stamp.valid_fraction, nan=-1)


def _extract_central_stamp(file: InputFile, extractor: CutoutExtractor) -> Stamp:
    if file.is_png:
        return extractor.extract_from_array(read_png(file.path))
    with closing(FitsImage(file.path, extractor.options)) as image:
        centre = (np.array(image.shape) - 1) / 2
        if image.projection is None:
            return extractor.extract_from_fits(image, centre, np.eye(2) / image.pixel_arcsec)
        ra, dec = image.projection.convert_to_icrs(centre[:1], centre[1:])
        _, (jacobian,) = image.projection.compute_local_transforms(ra, dec)
        return replace(extractor.extract_from_fits(image, centre, jacobian), position=(ra[0], dec[0]))
