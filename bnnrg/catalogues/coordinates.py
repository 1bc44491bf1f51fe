"""Reading of a catalogue's positions as ICRS degrees."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from astropy.coordinates import SkyCoord

from bnnrg.catalogues.angles import DEGREES_PER_UNIT, read_angles
from bnnrg.catalogues.columns import get_column
from bnnrg.catalogues.frames import EQUATORIAL_SYSTEMS, convert_to_icrs, find_column_frame
from bnnrg.catalogues.position_columns import ColumnPair, find_pairs, find_pairs_by_name
from bnnrg.errors import InputError, get_option


class Positions(NamedTuple):
    """ICRS coordinates in degrees, which are NaN for a row without a valid position."""

    ra: np.ndarray
    dec: np.ndarray
    is_unit_assumed: bool = False
    """Whether the values had no unit, and were interpreted as degrees by default."""


def find_position_columns(column_names: Sequence[str]) -> ColumnPair | None:
    """Return the names of the longitude and latitude columns of highest priority, or None."""
    return next(iter(find_pairs_by_name(column_names)), None)


def has_positions(table: Any) -> bool:
    """Return whether ``table`` has position columns, by name or by UCD, or a ``SkyCoord`` column."""
    return bool(find_pairs(table)) or any(isinstance(column, SkyCoord) for column in table.itercols())


def read_positions(
    table: Any, ra: str | None = None, dec: str | None = None, ra_unit: str | None = None
) -> Positions:
    """Return the positions in the columns ``ra`` and ``dec``, which are detected if they are None.

    ``ra_unit`` is deg, hour or rad. With rad, declinations are also in radians.
    """
    coordinates = next((column for column in table.itercols() if isinstance(column, SkyCoord)), None)
    if not (ra or dec) and coordinates is not None and not find_pairs(table):
        return Positions(coordinates.icrs.ra.deg, coordinates.icrs.dec.deg)
    ra, dec = _select_columns(table, ra, dec)
    if ra_unit is not None:
        get_option("unit", ra_unit, DEGREES_PER_UNIT)
    frame = find_column_frame(table, ra)
    longitude, is_unit_assumed = read_angles(table, ra, ra_unit, frame.system in EQUATORIAL_SYSTEMS)
    latitude, _ = read_angles(table, dec, "rad" if ra_unit == "rad" else None, False)
    is_valid = (np.abs(longitude) <= 360) & (np.abs(latitude) <= 90)
    if len(table) and not is_valid.any():
        raise InputError(
            f"no row has a valid position in {ra} and {dec}; the first is {table[ra][0]}, {table[dec][0]}"
        )
    longitude, latitude = np.where(is_valid, [longitude, latitude], np.nan)
    icrs_ra, icrs_dec = convert_to_icrs(longitude, latitude, frame)
    return Positions(icrs_ra, icrs_dec, is_unit_assumed and icrs_ra is longitude)


def _select_columns(table: Any, ra: str | None, dec: str | None) -> ColumnPair:
    """Return the actual names of the columns ``ra`` and ``dec``, or of the only detected pair with them."""
    ra, dec = (name and get_column(table, name).info.name for name in (ra, dec))
    if ra and dec:
        return ra, dec
    pairs = [pair for pair in find_pairs(table) if ra in (None, "", pair[0]) and dec in (None, "", pair[1])]
    if len(pairs) == 1:
        return pairs[0]
    if ra or dec:
        raise InputError(f"the position column {ra or dec} also requires {'--dec' if ra else '--ra'}")
    if pairs:
        choices = " or ".join(map(", ".join, pairs))
        raise InputError(f"the position columns may be {choices}; select a pair with --ra and --dec")
    raise InputError(
        f"no position columns among {', '.join(table.colnames)}; specify them with --ra and --dec"
    )
