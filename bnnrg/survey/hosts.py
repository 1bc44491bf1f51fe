"""Candidate host galaxies: their positions, their redshifts, and the columns that they add to a table."""

import hashlib
import os
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from astropy.table import Column, MaskedColumn, Table, represent_mixins_as_columns
from scipy.spatial import KDTree

from bnnrg.catalogues.columns import convert_to_floats, get_column, normalise_column_name
from bnnrg.catalogues.coordinates import read_positions
from bnnrg.catalogues.readers import convert_to_table, read_catalogue
from bnnrg.errors import InputError, InputWarning
from bnnrg.images.sphere import Cap, compute_unit_vectors

HOST_PREFIX = "host_"
MAX_HOST_COUNT, MAX_HOST_BYTES = 50_000_000, 8e9
MAX_REDSHIFT = 12
REDSHIFT_NAMES = "zbest", "bestz", "redshift", "z", "zspec", "specz", "zsp", "zphot", "photoz", "photz", "zph"
"""Normalised column names, in order of priority."""
SPECTRAL_INDEX = -0.7
"""Of the flux density against frequency, for the correction of a luminosity to the rest frame."""


class HostCandidates(NamedTuple):
    """Some rows of the table of hosts, with their ICRS positions in degrees."""

    rows: np.ndarray
    ra: np.ndarray
    dec: np.ndarray


@dataclass(frozen=True, eq=False)
class Hosts:
    """A table of optical or infrared sources."""

    table: Table
    candidates: HostCandidates
    """The rows that have a position."""
    redshifts: np.ndarray | None
    paths: list[Path]
    """The table's file, if it has one."""

    @property
    def digest(self) -> str:
        """The SHA-256 of the positions."""
        return hashlib.sha256(b"".join(array.tobytes() for array in self.candidates)).hexdigest()

    def select_candidates(self, cap: Cap) -> HostCandidates:
        """Return the candidates in ``cap``, in the order of the table."""
        indices = self._tree.query_ball_point(cap.centre, max(cap.radius, 0), return_sorted=True)
        return HostCandidates(*(array[indices] for array in self.candidates))

    def select_columns(self, rows: np.ndarray) -> dict[str, Column]:
        """Return each column at ``rows``, masked where the row is negative, with the prefix ``host_``."""
        columns = {}
        for name, column in self.table.columns.items():
            selected = columns[HOST_PREFIX + name] = MaskedColumn(column[np.maximum(rows, 0)])
            selected.mask = selected.mask | (rows < 0).reshape(-1, *[1] * (column.ndim - 1))
        return columns

    def compute_rest_frame_columns(
        self, rows: np.ndarray, sizes_arcsec: np.ndarray, fluxes_jy: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the redshift, size in kpc and luminosity in W/Hz of galaxies with the hosts ``rows``."""
        if self.redshifts is None:
            return {}
        from astropy import units
        from astropy.cosmology import Planck18

        redshifts, grid = (
            np.where(rows >= 0, self.redshifts[rows], np.nan),
            np.geomspace(1e-6, MAX_REDSHIFT, 400),
        )
        # Integrating for each galaxy is slow. The interpolation has a relative error below 1e-4.
        distances = units.Mpc * np.exp(
            np.interp(
                np.log(redshifts), np.log(grid), np.log(Planck18.comoving_distance(grid).to_value("Mpc"))
            )
        )
        luminosities = (
            4 * np.pi * distances**2 * fluxes_jy * units.Jy * (1 + redshifts) ** (1 - SPECTRAL_INDEX)
        )
        return {
            "redshift": redshifts,
            "physical_size": np.radians(sizes_arcsec / 3600) * distances.to_value("kpc") / (1 + redshifts),
            "luminosity": luminosities.to_value("W / Hz"),
        }

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(compute_unit_vectors(*self.candidates[1:]), balanced_tree=False)


def read_hosts(
    hosts: Any, ra: str | None = None, dec: str | None = None, redshift: str | None = None
) -> Hosts | None:
    """Return the candidates in the table or file ``hosts``. The other arguments name its columns."""
    if hosts is None:
        if ra or dec or redshift:
            raise InputError("--host-ra, --host-dec and --redshift name columns of --hosts, which is missing")
        return None
    paths = [Path(hosts).resolve()] if isinstance(hosts, str | os.PathLike) else []
    name = str(hosts) if paths else "hosts"
    if paths and paths[0].is_file() and (size := paths[0].stat().st_size) > MAX_HOST_BYTES:
        raise InputError(f"{name} has {size / 1e9:,.1f} GB; the limit is {MAX_HOST_BYTES / 1e9:g} GB")
    table = read_catalogue(hosts, list(filter(None, [ra, dec]))) if paths else convert_to_table(hosts, name)
    if not 0 < len(table) <= MAX_HOST_COUNT:
        raise InputError(f"{name} has {len(table):,} rows; expected 1 to {MAX_HOST_COUNT:,}")
    try:
        positions, redshifts = read_positions(table, ra, dec), _read_redshifts(table, redshift, name)
    except InputError as error:
        message = str(error).replace("--ra and", "--host-ra and").replace("--dec", "--host-dec")
        raise InputError(f"{name}: {message}") from None
    rows = np.flatnonzero(np.isfinite(positions.ra))
    if len(rows) < len(table):
        message = f"{name}: skipped {len(table) - len(rows):,} rows without a valid position"
        warnings.warn(message, InputWarning, stacklevel=3)
    candidates = HostCandidates(rows, positions.ra[rows], positions.dec[rows])
    return Hosts(represent_mixins_as_columns(Table(table, copy=False)), candidates, redshifts, paths)


def _read_redshifts(table: Table, column_name: str | None, table_name: str) -> np.ndarray | None:
    """Return the redshifts, with NaN for placeholders such as -99, or None if there is no such column."""
    names = {normalise_column_name(name): name for name in reversed(table.colnames)}
    for name in [column_name] if column_name else [names[key] for key in REDSHIFT_NAMES if key in names]:
        column = get_column(table, name)
        values = convert_to_floats(column) if column.ndim == 1 else np.full(len(table), np.nan)
        is_valid = (values > 0) & (values < MAX_REDSHIFT)
        # The column z may hold magnitudes. Placeholders are negative, or 99 and above.
        if is_valid.sum() > np.count_nonzero((values >= MAX_REDSHIFT) & (values < 90)):
            return np.where(is_valid, values, np.nan)
        message = f"column {name} does not hold redshifts between 0 and {MAX_REDSHIFT}"
        if column_name:
            raise InputError(message)
        warnings.warn(f"{table_name}: {message}; name another with --redshift", InputWarning, stacklevel=4)
    return None
