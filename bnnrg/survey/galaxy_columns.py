"""The columns that describe galaxies, in the tables of both ``find_galaxies`` and ``classify``."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from astropy.table import Column
from numpy.lib.recfunctions import repack_fields

from bnnrg.galaxies.results import CONTEXT_RADIUS
from bnnrg.images.flags import Flags
from bnnrg.survey.annotations import COMPONENT_ANNOTATIONS, Annotation, annotate_columns
from bnnrg.survey.galaxy_run import GalaxyRun, RowGalaxies
from bnnrg.survey.galaxy_shards import create_galaxy_records
from bnnrg.survey.grades import Reason, describe_reasons
from bnnrg.survey.hosts import Hosts
from bnnrg.survey.prediction import build_probability_columns, format_conformal_sets
from bnnrg.survey.tables import COLUMN_PREFIX

FLOAT_COLUMNS = "position_error", "flux", "flux_error", "peak", "snr", "size", "position_angle", "beam"
UNCERTAINTY_COLUMNS = "entropy", "mutual_information", "energy", "shift_pvalue"


def build_galaxy_values(
    records: np.ndarray, run: GalaxyRun, class_names: Sequence[str], hosts: Hosts | None
) -> dict[str, np.ndarray]:
    """Return the values of the galaxies ``records`` by column name, without the prefix."""
    grades, reasons = describe_reasons(records["reason"])
    (top, left), (bottom, right) = records["box"].transpose(1, 2, 0)
    values = {
        "galaxy_id": run.find_ids(records["key"]),
        "name": format_names(records["ra"], records["dec"]),
        "ra": records["ra"],
        "dec": records["dec"],
        "class": np.array(class_names)[records["probabilities"][..., 0].argmax(1)],
        "grade": grades,
        "grade_reason": reasons,
        **build_probability_columns(records["probabilities"], class_names),
        # A scheme's own class of this name takes precedence.
        **({} if "bent" in class_names else {"p_bent": records["p_bent"]}),
        **{name: records[name] for name in UNCERTAINTY_COLUMNS},
        "conformal_set": format_conformal_sets(records["conformal_set"], class_names),
        **{name: records[name] for name in (*FLOAT_COLUMNS, "island_count", "p_association")},
        **{name: records[name] for name in ("unresolved", "edge")},
        "image": np.array([*(file.name for file in run.sources.files), ""])[records["image"]],
        **{"x_min": left, "x_max": right, "y_min": top, "y_max": bottom},
        "host_index": records["host_index"],
    }
    if hosts is not None:
        values["p_host"] = np.where(
            records["host_index"] >= 0, records["host_probability"], np.float32("nan")
        )
        values |= hosts.compute_rest_frame_columns(records["host_index"], records["size"], records["flux"])
    return values


def create_columns(
    values: dict[str, np.ndarray],
    class_names: Sequence[str],
    hosts: Hosts | None,
    annotations: dict[str, Annotation],
) -> dict[str, Column]:
    """Return ``values`` as annotated columns, with negative integers masked, and then the hosts' columns."""
    arrays = {
        COLUMN_PREFIX + name: (
            np.ma.array(array, mask=array < 0, fill_value=-1, copy=True)
            if array.dtype.kind == "i" and (name == "host_index" or (array < 0).any())
            else np.ascontiguousarray(array)
        )
        for name, array in values.items()
    }
    return annotate_columns(arrays, class_names, annotations) | (
        hosts.select_columns(values["host_index"]) if hosts else {}
    )


@dataclass(frozen=True, eq=False)
class ComponentColumns:
    """The columns that ``classify`` adds: for each row of the catalogue, those of its galaxy."""

    run: GalaxyRun
    class_names: tuple[str, ...]
    hosts: Hosts | None
    sizes: np.ndarray
    """(row,): the catalogue's own angular sizes in arcseconds, or NaN."""
    has_positions: bool
    """Whether to add the rows' own positions."""

    def build_columns(self, selection: slice) -> dict[str, Column]:
        """Return the columns of some rows. Those of a row without a galaxy are empty."""
        rows = RowGalaxies(*(values[selection] for values in self.run.rows))
        ids = self.run.find_ids(rows.keys)
        records, is_ok = self._records[ids], ids > 0
        records["image"] = np.where(is_ok, records["image"], rows.image_indices)
        values = {"status": convert_to_fixed_width(rows.statuses)}
        for name, array in build_galaxy_values(records, self.run, self.class_names, self.hosts).items():
            is_text = array.dtype.kind == "U" and name != "image"
            values[f"host_{name}" if name in ("ra", "dec") else name] = (
                np.where(is_ok, array, "") if is_text else array
            )
        flags = Flags(
            unresolved=records["unresolved"],
            edge=records["edge"],
            too_large=records["too_large"] | (self.sizes[selection] > CONTEXT_RADIUS * records["beam"]),
            coarse_beam=np.zeros(len(ids), bool),  # type: ignore[arg-type]
            off_centre=rows.is_off_centre,  # type: ignore[arg-type]
        )
        values |= {"galaxy_id": np.where(is_ok, ids, -1), "valid_fraction": records["valid_fraction"]}
        values |= flags._asdict() | {"clean": (records["reason"] == Reason.NONE) & ~np.any(flags, 0)}
        if self.has_positions:
            values["ra"], values["dec"] = rows.positions.T
        return create_columns(values, self.class_names, self.hosts, COMPONENT_ANNOTATIONS)

    @cached_property
    def _records(self) -> np.ndarray:
        """The record of each galaxy id, without its draws. That of id 0 is blank."""
        blank = create_galaxy_records(1, len(self.class_names), 0, 0)
        names = [name for name in blank.dtype.names or () if name not in ("draws", "features")]
        return np.concatenate(
            [repack_fields(part[names]) for part in chain([blank], self.run.iterate_galaxies())]
        )


def convert_to_fixed_width(texts: np.ndarray) -> np.ndarray:
    """Return an array of variable-width text with the width of its longest element."""
    return texts.astype(f"U{np.strings.str_len(texts).max(initial=1)}")


def format_names(ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
    """Return designations such as ``J120000.0+450000``, truncated as the IAU prescribes, or "" for NaN."""
    has_position = np.isfinite(ra)
    tenths = (np.nan_to_num(ra) % 360 * 2400).astype(int).tolist()
    arcseconds = (np.abs(np.nan_to_num(dec)) * 3600).astype(int).tolist()
    names = [
        f"J{t // 36000:02}{t // 600 % 60:02}{t % 600 / 10:04.1f}"
        f"{sign}{s // 3600:02}{s // 60 % 60:02}{s % 60:02}"
        for t, sign, s in zip(tenths, np.where(dec < 0, "-", "+"), arcseconds, strict=True)
    ]
    return np.where(has_position, np.array(names, "U16"), "")
