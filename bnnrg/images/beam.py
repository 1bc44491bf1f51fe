"""The restoring beam: reading it from a FITS file, and the kernel that smooths it to another."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from astropy.io import fits

from bnnrg.images.preprocessing import FWHM_PER_SIGMA

AIPS_BEAM_PATTERN = re.compile(
    r"(\w*) *BMAJ *= *([-+.\dE]+)[ ,]+BMIN *= *([-+.\dE]+)[ ,]+BPA *= *([-+.\dE]+)"
)
"""Matches a HISTORY card such as ``CLEAN BMAJ= 1.5E-03 BMIN= 1.5E-03 BPA= 0.0``."""
AIPS_ARCSEC_TASKS = "CONVL", "APCLN", "IMAGR", "MX", "SDCLN"
"""These tasks record a beam in arcseconds, in fixed-point notation. Other cards are in degrees."""


class Beam(NamedTuple):
    """An elliptical Gaussian: its major and minor FWHM in arcseconds, and its position angle in degrees."""

    major: float
    minor: float
    position_angle: float = 0.0


def read_beam(hdus: fits.HDUList, header: fits.Header, plane_indices: dict[int, int]) -> Beam | None:
    """Return the beam of one plane of the image with this ``header``, or None if the file states none.

    ``plane_indices`` maps the FITS number of each axis outside the plane to the plane's index on that axis.
    """
    for candidate in _iterate_beam_candidates(hdus, header, plane_indices):
        major, minor, angle = map(_parse_number, candidate)
        if major > 0:
            return Beam(3600 * major, 3600 * (minor if minor > 0 else major), angle)
    return None


def compute_smoothing_kernel(
    beam: Beam | None, target_arcsec: float, pixel_arcsec: float
) -> tuple[np.ndarray, tuple[float, float]]:
    """Return the Gaussian kernel that widens ``beam`` to ``target_arcsec``, and the resulting two FWHMs.

    The kernel is a covariance matrix in arcseconds (north, west). An unknown beam is not smoothed, and is
    assumed to be the target, or two pixels if that is wider.
    """
    if beam is None:
        return np.zeros((2, 2)), (max(target_arcsec, 2 * pixel_arcsec),) * 2
    widths, angle = np.array([beam.major, beam.minor]), np.radians(beam.position_angle)
    smoothed_widths = np.maximum(widths, target_arcsec)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    variances = (smoothed_widths**2 - widths**2) / FWHM_PER_SIGMA**2
    return rotation * variances @ rotation.T, (smoothed_widths.max(), smoothed_widths.min())


def _iterate_beam_candidates(
    hdus: fits.HDUList, header: fits.Header, plane_indices: dict[int, int]
) -> Iterator[Any]:
    """Yield (major, minor, position angle) in degrees for each convention, in order of priority."""
    for hdu in hdus:
        if hdu.name == "BEAMS" and not hdu.is_image:
            yield from _read_casa_table(hdu, header, plane_indices)
    for cards in [header] if header is hdus[0].header else [header, hdus[0].header]:
        yield map(cards.get, ("BMAJ", "BMIN", "BPA"))
        yield map(cards.get, ("CLEANBMJ", "CLEANBMN", "CLEANBPA"))
        history = "\n".join(map(str, cards.get("HISTORY", [])))
        yield from _parse_aips_history(history)
        if re.search("restoration.*arcsec", history):
            import radio_beam

            with suppress(ValueError, IndexError):
                yield _convert_to_degrees(radio_beam.Beam.from_fits_history(cards))


def _parse_aips_history(history: str) -> list[tuple[float, float, float]]:
    """Return the last beam that CONVL recorded and the last other beam, the wider one first."""
    beams = {}
    for task, *numbers in AIPS_BEAM_PATTERN.findall(history) if "BMAJ" in history else ():
        major, minor, angle = map(_parse_number, numbers)
        divisor = 3600 if task in AIPS_ARCSEC_TASKS and "E" not in numbers[0] else 1
        beams[task == "CONVL"] = major / divisor, minor / divisor, angle
    return sorted(beams.values(), reverse=True)


def _read_casa_table(
    table: fits.BinTableHDU, header: fits.Header, plane_indices: dict[int, int]
) -> Iterator[Any]:
    """Yield the beam in the row of ``table`` that has the plane's channel and polarisation, if any."""
    import radio_beam

    indices = {"CHAN": 0, "POL": 0}
    for axis, index in plane_indices.items():
        indices["POL" if str(header.get(f"CTYPE{axis}")).upper() == "STOKES" else "CHAN"] += index
    is_match = np.ones(len(table.data), bool)
    for name, index in indices.items():
        # A column with a single value applies to every plane.
        if name in table.columns.names and len(np.unique(table.data[name])) > 1:
            is_match &= table.data[name] == index
    rows = np.flatnonzero(is_match)
    if "CHAN" not in table.columns.names and len(rows) > 1:
        rows = rows[indices["CHAN"] :]
    if len(rows):
        # radio-beam requires units, and converts every row that it is given.
        selection = fits.BinTableHDU.from_columns(
            [
                fits.Column(name, "D", table.columns[name].unit or "arcsec", array=table.data[name][rows[:1]])
                for name in ("BMAJ", "BMIN", "BPA")
            ]
        )
        yield _convert_to_degrees(radio_beam.Beams.from_fits_bintable(selection)[0])


def _convert_to_degrees(beam: Any) -> list[float]:
    return [angle.to_value("deg") for angle in (beam.major, beam.minor, beam.pa)]


def _parse_number(value: Any) -> float:
    """Return ``value``, which may be quoted, as a float, or 0 if it is not a finite number."""
    try:
        return float(value) if np.isfinite(float(value)) else 0.0
    except TypeError, ValueError:
        return 0.0
