"""A FITS image whose pixels are read from disk on demand, one block at a time."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import RawIOBase
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from astropy.io import fits

from bnnrg.errors import InputError
from bnnrg.images.beam import Beam, read_beam
from bnnrg.images.wcs import find_celestial_axes, read_projection
from bnnrg.settings import Settings, declare_boolean, declare_count, declare_positive

DECOMPRESSION_CHUNK_BYTES = 2**24
MAX_SKIPPED_BYTES = 2**13
"""Reading up to this many unused bytes in each row is faster than one seek for each row."""
MAX_BEAM_PIXELS = 100
"""A wider beam indicates a header value in arcseconds or arcminutes instead of degrees."""
SPECTRAL_AXIS_TYPES = "FREQ", "STOKES", "VELO", "VRAD", "VOPT", "FELO", "WAVE"


@dataclass(frozen=True, kw_only=True)
class ImageOptions(Settings):
    """Options that select an image in a file, or supply metadata that the file lacks."""

    hdu: int | None = declare_count(minimum=0)
    """Index of the HDU. The default is the first HDU that contains an image."""
    plane: int | None = declare_count(minimum=0)
    """Index of a cube's plane, in storage order."""
    pixel_arcsec: float | None = declare_positive()
    """Pixel scale of images without a WCS."""
    beam_arcsec: float | None = declare_positive()
    """FWHM of the beam, which overrides the header's."""
    measures_beam: bool | None = declare_boolean()
    """Whether a beam that is not stated is measured. The posterior determines this, and not the user."""


@dataclass(frozen=True)
class FitsContents:
    """A summary of the headers of a FITS file. All fields but the first describe the selected image."""

    image_hdus: list[int]
    """The indices of all HDUs that contain an image. Empty if the file contains only tables."""
    max_side: int = 0
    """The longer side of a plane, in pixels."""
    is_cube: bool = False
    has_wcs: bool = False
    has_pixel_scale: bool = False
    """Whether the header has a CDELT, CD or PC keyword for each celestial axis."""
    has_beam: bool = False


def read_contents(path: Path, options: ImageOptions) -> FitsContents:
    """Return a summary of the file ``path``. This is faster than opening it, because no WCS is parsed."""
    with _open_hdus(path) as hdus:
        image_hdus = [index for index, hdu in enumerate(hdus) if _is_image(hdu)]
        if not image_hdus and any(isinstance(hdu, fits.BinTableHDU | fits.TableHDU) for hdu in hdus):
            return FitsContents([])
        hdu = hdus[_select_hdu(hdus, options.hdu)]
        header, celestial_axes = hdu.header, find_celestial_axes(hdu.header)
        axes = celestial_axes or (1, 2)
        height, width = (hdu.shape[-axis] for axis in axes)
        scale_keys = "CDELT{0}", "CD{0}_{1}", "CD{0}_{2}", "PC{0}_{0}", "CD00{0}00{0}"
        return FitsContents(
            image_hdus,
            max_side=max(height, width),
            is_cube=np.prod(hdu.shape) > height * width,
            has_wcs=celestial_axes is not None,
            has_pixel_scale=all(
                any(key.format(axis, *axes) in header for key in scale_keys) for axis in axes
            ),
            has_beam=bool(
                options.beam_arcsec or read_beam(hdus, header, _select_plane(hdu, axes, options.plane))
            ),
        )


class FitsImage:
    """One plane of a FITS image. The constructor reads only the header. Call ``close`` after reading."""

    def __init__(self, path: Path, options: ImageOptions) -> None:
        self.path = path
        self._file: RawIOBase | None = None
        with _open_hdus(path) as hdus:
            self._hdu_index = _select_hdu(hdus, options.hdu)
            hdu = hdus[self._hdu_index]
            header, file_info = hdu.header, hdu.fileinfo()
            is_archive, is_tiled = bool(file_info["file"].compression), isinstance(hdu, fits.CompImageHDU)
            self._dtype = np.dtype(fits.BITPIX2DTYPE[header["BITPIX"]]).newbyteorder(">")
            celestial_axes = find_celestial_axes(header)
            x_axis, self._y_axis = axes = celestial_axes or (1, 2)
            self.shape: tuple[int, int] = hdu.shape[-self._y_axis], hdu.shape[-x_axis]
            self._plane_indices = _select_plane(hdu, axes, options.plane)
            self._row_bytes = self.shape[1] * self._dtype.itemsize
            # A row's stride exceeds its size if a spectral axis varies faster than a celestial one.
            self._row_stride = int(np.prod(hdu.shape[1 - self._y_axis :])) * self._dtype.itemsize
            self._needs_copy = is_archive or is_tiled or self._row_stride != self._row_bytes
            first_pixel = [self._plane_indices.get(axis, 0) for axis in range(len(hdu.shape), 0, -1)]
            first_index = int(np.ravel_multi_index(first_pixel, hdu.shape))
            self._plane_offset = file_info["datLoc"] + first_index * self._dtype.itemsize
            expected_size = file_info["datLoc"] + (file_info["datSpan"] if is_tiled else hdu.size)
            if not is_archive and (size := path.stat().st_size) < expected_size:
                raise InputError(f"truncated FITS file: expected {expected_size:,} bytes, found {size:,}")
            self.projection = read_projection(hdus, header, axes) if celestial_axes else None
            pixel_arcsec = self.projection.pixel_arcsec if self.projection else options.pixel_arcsec
            if pixel_arcsec is None:
                raise InputError("the header has no WCS; specify the pixel scale with --pixel-arcsec")
            self.pixel_arcsec: float = pixel_arcsec
            width = options.beam_arcsec
            self.beam = Beam(width, width) if width else read_beam(hdus, header, self._plane_indices)
            if self.beam and not width and self.beam.major > MAX_BEAM_PIXELS * pixel_arcsec:
                raise InputError(
                    f"BMAJ must be in degrees, but {self.beam.major / 3600:g} degrees is "
                    f"{self.beam.major / pixel_arcsec:,.0f} pixels; specify the beam with --beam-arcsec"
                )
            self._scale, self._zero, self._blank = map(header.get, ("BSCALE", "BZERO", "BLANK"))
            self.unit = str(header.get("BUNIT") or hdus[0].header.get("BUNIT") or "").strip()

    def close(self) -> None:
        """Close the file, and delete its decompressed copy. A later read opens it again."""
        if self._file is not None:
            self._file.close()
            self._file = None

    def compute_icrs_beam(self, centre: np.ndarray, jacobian: np.ndarray) -> Beam | None:
        """Return the beam at the pixel ``centre``, with its position angle measured from ICRS north."""
        if self.beam is None or self.projection is None or self.beam.major == self.beam.minor:
            return self.beam
        angle = self.projection.convert_beam_angle(self.beam.position_angle, centre, jacobian)
        return self.beam._replace(position_angle=angle)

    def __getitem__(self, block: tuple[slice, slice]) -> np.ndarray:
        """Return a block of pixels in physical units, with NaN for BLANK. It must lie inside the image."""
        values = stored_values = self._read_block(*block)
        if self._scale not in (None, 1) or self._zero:
            values = stored_values * np.float64(self._scale or 1) + (self._zero or 0)
        if stored_values.dtype.kind != "f" and self._blank is not None:
            values = np.where(stored_values == self._blank, np.nan, values)
        return values

    def _read_block(self, rows: slice, columns: slice) -> np.ndarray:
        # No memory mapping: mapped pages count towards a job's memory limit.
        height, width, item_size = rows.stop - rows.start, columns.stop - columns.start, self._dtype.itemsize
        is_contiguous = self._row_bytes - width * item_size <= MAX_SKIPPED_BYTES
        values = np.empty((height, self.shape[1] if is_contiguous else width), self._dtype)
        offset = rows.start * self._row_bytes + (0 if is_contiguous else columns.start * item_size)
        offset += 0 if self._needs_copy else self._plane_offset
        if self._file is None:
            self._file = self._copy_plane() if self._needs_copy else self.path.open("rb", buffering=0)
        for index, buffer in enumerate(values.view(np.uint8).reshape(1 if is_contiguous else height, -1)):
            self._file.seek(offset + index * self._row_bytes)
            if (size := self._file.readinto(buffer.data)) != len(buffer):
                raise InputError(f"{self.path}: truncated FITS file: read {size} of {len(buffer)} bytes")
        return values[:, columns] if is_contiguous else values

    def _copy_plane(self) -> RawIOBase:
        """Return a temporary file that contains the plane, uncompressed and contiguous."""
        with ExitStack() as stack:
            file = stack.enter_context(TemporaryFile(buffering=0))
            for chunk in self._iterate_plane_chunks():
                while chunk:
                    chunk = chunk[file.write(chunk) :]
            stack.pop_all()
        return file

    def _iterate_plane_chunks(self) -> Iterator[bytes]:
        height, chunk_height = self.shape[0], max(DECOMPRESSION_CHUNK_BYTES // self._row_stride, 1)
        with _open_hdus(self.path) as hdus:
            hdu = hdus[self._hdu_index]
            if isinstance(hdu, fits.CompImageHDU) or self._row_stride != self._row_bytes:
                axes = range(len(hdu.shape), 0, -1)
                key: list[Any] = [self._plane_indices.get(axis, slice(None)) for axis in axes]
                outer_key, inner_key = key[: -self._y_axis], key[-self._y_axis :]
                for top in range(0, height, chunk_height):
                    rows = hdu.section[*outer_key, top : min(top + chunk_height, height)]
                    yield rows[*inner_key].astype(self._dtype).tobytes()
            else:
                stream = hdu.fileinfo()["file"]
                stream.seek(self._plane_offset)
                for top in range(0, height, chunk_height):
                    yield stream.read(min(chunk_height, height - top) * self._row_bytes)


@contextmanager
def _open_hdus(path: Path) -> Iterator[fits.HDUList]:
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as file,
            fits.open(file, memmap=False, do_not_scale_image_data=True) as hdus,
        ):
            yield hdus
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:
        # astropy raises a dozen exception types for corrupt files, some of them private.
        raise InputError(f"{path}: corrupt or truncated FITS file: {error}") from error


def _is_image(hdu: Any) -> bool:
    return hdu.is_image and len(hdu.shape) >= 2 and all(hdu.shape)


def _select_hdu(hdus: fits.HDUList, requested_index: int | None) -> int:
    for index, hdu in enumerate(hdus):
        if requested_index in (None, index) and _is_image(hdu):
            return index
    if requested_index is not None:
        raise InputError(f"HDU {requested_index} contains no image")
    raise InputError("no HDU contains an image, or the file is truncated; pass a table with --catalogue")


def _select_plane(hdu: fits.ImageHDU, axes: tuple[int, int], requested_index: int | None) -> dict[int, int]:
    """Return the plane's index on each axis other than ``axes``, by FITS axis number."""
    for key in (f"CTYPE{axis}" for axis in axes):
        if str(hdu.header.get(key, "")).upper().startswith(SPECTRAL_AXIS_TYPES):
            raise InputError(f"{key} must be a celestial axis, not {hdu.header[key]}")
    lengths = {axis: hdu.shape[-axis] for axis in range(len(hdu.shape), 0, -1) if axis not in axes}
    if (plane_count := int(np.prod(list(lengths.values())))) == 1:
        return dict.fromkeys(lengths, 0)
    if requested_index is None or requested_index >= plane_count:
        raise InputError(f"the cube has {plane_count} planes; select one with --plane 0 to {plane_count - 1}")
    return dict(
        zip(lengths, map(int, np.unravel_index(requested_index, list(lengths.values()))), strict=True)
    )
