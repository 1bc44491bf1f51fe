"""Conversion between ICRS coordinates in degrees and the pixel coordinates of an image."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from astropy.coordinates import BarycentricMeanEcliptic, Galactic, SkyCoord, Supergalactic
from astropy.io import fits
from astropy.time import Time
from astropy.wcs import WCS, WcsError
from astropy.wcs.utils import proj_plane_pixel_area, wcs_to_celestial_frame

from bnnrg.errors import InputError
from bnnrg.images.sphere import compute_unit_vectors

FINITE_DIFFERENCE_ARCSEC = 10.0
CELESTIAL_TYPE_PATTERN = re.compile(r"(RA|DEC|.LON|.LAT|..LN|..LT)(-.*)?")
AXIS_KEYWORD_PATTERN = re.compile(r"(CTYPE|CRVAL|CRPIX|CDELT|CROTA|CUNIT|PV|PS)0?(\d)(_\d+)?")
MATRIX_KEYWORD_PATTERN = re.compile(r"(PC|CD)(?:0*(\d)_0*|00(\d)00)(\d)")
GLOBAL_KEYWORD_PATTERN = re.compile(r"PROJP\d|[AB]P?_(\d+_\d+|ORDER)|(LON|LAT)POLE|RADE(C)?SYS|EQUINOX|EPOCH")
DISTORTION_KEYWORD_PATTERN = re.compile(
    r"(C[PQ]DIS|C[PQ]ERR|D2IM(DIS|ERR)?|D[PQ]|CNPIX)[12](\..*)?|WAT[012]_\d+|PLT\w+|PPO\d|AMD[XY]\d+|[XY]PIXELSZ"
)
ZENITHAL_PROJECTIONS = "SIN", "NCP", "TAN", "TPV", "ARC", "ZEA", "STG", "ZPN", "AZP", "SZP", "AIR"
"""The projections of single pointings, in which the restoring beam is constant on the pixel grid."""


class Projection:
    """A celestial WCS. Pixel coordinates are (y, x), 0-based; they are NaN outside the WCS's domain."""

    def __init__(self, wcs: WCS) -> None:
        self._wcs, self._axis_order = wcs, (wcs.wcs.lng, wcs.wcs.lat)
        # FK5 J2000 is within 0.03 arcsec of ICRS, and the conversion is slower than extracting a stamp.
        system = wcs.wcs.lngtyp, wcs.wcs.radesys, wcs.wcs.equinox
        is_icrs = system[:2] == ("RA", "ICRS") or system == ("RA", "FK5", 2000)
        self._frame = None if is_icrs else _find_frame(wcs)

    @property
    def pixel_arcsec(self) -> float:
        """The square root of the pixel area, in arcseconds."""
        return 3600 * proj_plane_pixel_area(self._wcs) ** 0.5

    @property
    def reference_pixel(self) -> np.ndarray:
        """The pixel coordinates of the projection's reference point, which may lie off the image."""
        return self._wcs.wcs.crpix[::-1] - 1

    def create_header(self) -> fits.Header:
        """Return the keywords of the WCS, for an image of two axes on the same pixel grid."""
        return self._wcs.to_header(relax=True)

    def convert_to_pixels(self, ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
        """Return the pixel coordinates of each position, with shape (source, 2)."""
        world = (ra, dec) if self._frame is None else _transform_frame(ra, dec, "icrs", self._frame)
        return self._project_world(*world)

    def convert_to_icrs(self, y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the right ascension and declination of each pixel coordinate."""
        world = self._wcs.all_pix2world(x, y, 0)
        longitude, latitude = (world[axis] for axis in self._axis_order)
        if self._frame is None:
            return longitude, latitude
        return _transform_frame(longitude, latitude, self._frame, "icrs")

    def compute_local_transforms(self, ra: np.ndarray, dec: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each position's pixel coordinates, and the Jacobian from arcseconds (north, west) there."""
        return _compute_jacobians(self.convert_to_pixels, ra, dec)

    def convert_beam_angle(self, position_angle: float, centre: np.ndarray, jacobian: np.ndarray) -> float:
        """Return the ICRS position angle at the pixel ``centre`` of the header's beam; both are in degrees.

        An imager restores a pointing with one beam on its pixel grid, so in a zenithal projection
        ``position_angle`` refers to north at the reference point. Otherwise it refers to the local north.
        """
        if self._wcs.wcs.ctype[0][5:8] in ZENITHAL_PROJECTIONS:
            native_jacobian = self._reference_jacobian
        else:
            native_jacobian = self._compute_native_jacobian(self._wcs.all_pix2world([centre[::-1]], 0)[0])
        angle = np.radians(position_angle)
        north, west = np.linalg.solve(jacobian, native_jacobian @ [np.cos(angle), -np.sin(angle)])
        return float(np.degrees(np.arctan2(-west, north)))

    @cached_property
    def _reference_jacobian(self) -> np.ndarray:
        return self._compute_native_jacobian(self._wcs.wcs.crval)

    def _compute_native_jacobian(self, world: np.ndarray) -> np.ndarray:
        return _compute_jacobians(self._project_world, *world[list(self._axis_order), None])[1][0]

    def _project_world(self, longitude: np.ndarray, latitude: np.ndarray) -> np.ndarray:
        world = longitude, latitude
        x, y = self._wcs.all_world2pix(*(world[axis] for axis in self._axis_order), 0, quiet=True)
        return np.stack([y, x], -1)


def find_celestial_axes(header: fits.Header) -> tuple[int, int] | None:
    """Return the FITS numbers of the two celestial axes in ascending order, or None if there is no pair."""
    types = (str(header.get(f"CTYPE{axis}", "")).strip().upper() for axis in range(1, header["NAXIS"] + 1))
    axes = [axis for axis, name in enumerate(types, 1) if CELESTIAL_TYPE_PATTERN.fullmatch(name)]
    return (axes[0], axes[1]) if len(axes) == 2 else None


def read_projection(hdus: fits.HDUList, header: fits.Header, axes: tuple[int, int]) -> Projection:
    """Return the projection of the celestial ``axes`` of ``header``. ``hdus`` may hold distortion tables."""
    # Only the celestial axes are parsed, because wcslib rejects the spectral axes of many real files.
    celestial_header, new_numbers = fits.Header(), {str(axes[0]): "1", str(axes[1]): "2"}
    for card in header.cards:
        if (key := card.keyword) in ("COMMENT", "HISTORY"):
            continue
        if DISTORTION_KEYWORD_PATTERN.fullmatch(key):
            celestial_header.append(card)
            continue
        new_key = _renumber_keyword(key, new_numbers)
        if new_key and new_key not in celestial_header and card.value not in (None, "", fits.card.UNDEFINED):
            celestial_header.append((new_key, _parse_card_value(key, card.value)), end=True)
    _normalise_reference_system(celestial_header)
    try:
        wcs = WCS(celestial_header, hdus)
        wcs.wcs.set()
        if not wcs.has_celestial:
            raise ValueError(f"the axis types {', '.join(wcs.wcs.ctype)} are not a celestial pair")
        return Projection(wcs)
    except (WcsError, ValueError) as error:
        raise InputError(f"invalid WCS: {error}") from error


def _renumber_keyword(key: str, new_numbers: dict[str, str]) -> str | None:
    """Return the name of ``key`` in a header with only the axes in ``new_numbers``, or None to omit it."""
    if match := AXIS_KEYWORD_PATTERN.fullmatch(key):
        name, axis, suffix = match.groups("")
        return name + new_numbers[axis] + suffix if axis in new_numbers else None
    if match := MATRIX_KEYWORD_PATTERN.fullmatch(key):
        row, column = new_numbers.get(match[2] or match[3]), new_numbers.get(match[4])
        return f"{match[1]}{row}_{column}" if row and column else None
    return key.replace("RADECSYS", "RADESYS") if GLOBAL_KEYWORD_PATTERN.fullmatch(key) else None


def _parse_card_value(key: str, value: Any) -> Any:
    """Convert numeric strings to floats: wcslib reads ``2D+02`` as 2, and ignores a quoted number."""
    if not isinstance(value, str) or key.startswith(("CUNIT", "PS")):
        return value
    if key.startswith(("CTYPE", "RADE")):
        return value.strip().upper()
    try:
        return float(value.upper().lstrip("BJ" if key in ("EQUINOX", "EPOCH") else "").replace("D", "E"))
    except ValueError:
        raise InputError(f"header keyword {key} must be a number, not {value!r}") from None


def _normalise_reference_system(header: fits.Header) -> None:
    """Remove a placeholder equinox such as 0, and expand a ``RADESYS`` such as J2000, in place."""
    for key in "EQUINOX", "EPOCH":
        if header.get(key, 1) <= 0:
            del header[key]
    if match := re.fullmatch(r"([BJ])(\d{4}(\.\d*)?)", str(header.get("RADESYS"))):
        header.update(RADESYS="FK4" if match[1] == "B" else "FK5", EQUINOX=float(match[2]))


def _find_frame(wcs: WCS) -> Any:
    """Return the frame of ``wcs``. Astropy's lookup would mistake ecliptic axes for equatorial ones."""
    match wcs.wcs.lngtyp:
        case "RA" if wcs.wcs.radesys in ("FK4", "FK4-NO-E", "FK5"):
            return wcs_to_celestial_frame(wcs)
        case "GLON":
            return Galactic()
        case "SLON":
            return Supergalactic()
        case "ELON":
            return BarycentricMeanEcliptic(
                equinox=Time(np.nan_to_num(wcs.wcs.equinox, nan=2000), format="jyear")
            )
    raise ValueError(
        f"no conversion to ICRS from axis type {wcs.wcs.lngtyp} with RADESYS {wcs.wcs.radesys!r}"
    )


def _compute_jacobians(
    project: Callable[[np.ndarray, np.ndarray], np.ndarray], longitude: np.ndarray, latitude: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of ``project`` at each position, and its derivatives by arcseconds (north, west)."""
    origin, north, west = compute_unit_vectors(
        np.array([longitude, longitude, longitude - 90]), np.array([latitude, latitude + 90, 0 * latitude])
    )
    step = np.radians(FINITE_DIFFERENCE_ARCSEC / 3600)
    x, y, z = np.concatenate([origin + step * offset for offset in (0, north, -north, west, -west)]).T
    pixels = project(*np.degrees([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))]))
    centres, northern, southern, western, eastern = np.split(pixels, 5)
    differences = np.stack([northern - southern, western - eastern], -1)
    return centres, differences / (2 * FINITE_DIFFERENCE_ARCSEC)


def _transform_frame(longitude: Any, latitude: Any, source: Any, target: Any) -> tuple[Any, Any]:
    transformed = SkyCoord(longitude, latitude, unit="deg", frame=source).transform_to(target).spherical
    return transformed.lon.deg, transformed.lat.deg
