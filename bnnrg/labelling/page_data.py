"""The JSON data that the review page's scripts read."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from astropy.table import Table
from matplotlib import colormaps
from scipy.spatial import KDTree

from bnnrg.catalogues.coordinates import Positions
from bnnrg.catalogues.labels import MISSING_LABEL_PATTERN, UNSURE_LABEL, WRONG_ASSOCIATION_LABEL
from bnnrg.images.flags import Flags
from bnnrg.images.sphere import compute_unit_vectors
from bnnrg.labelling.pictures import Picture
from bnnrg.labelling.views import BLANK_CODE, SOFTENING_SNR, View
from bnnrg.survey.galaxy_rows import read_class_names, read_floats, read_texts
from bnnrg.survey.tables import RANDOM_CRITERION, read_flag

MAX_HOST_COUNT = 200
ARCSEC_PER_RADIAN = np.degrees(3600)


@dataclass(frozen=True)
class PageGalaxy:
    """What the page knows of one galaxy."""

    id: str
    """A digest of its name, position and pixels, under which the browser stores its label."""
    name: str
    sheet_row: str
    view: View
    position: tuple[float, float] | None
    position_error: float | None
    hosts: list[list[float]]
    """In the view's coordinates."""
    predicted_class: str
    probabilities: list[tuple[str, float, float, float]]
    """Each class's name, probability and credible interval."""
    details: str


def create_page_galaxies(
    selection: Table,
    names: list[str],
    criteria: list[str],
    pictures: list[Picture],
    sheet_rows: list[str],
    host_positions: Positions | None,
) -> list[PageGalaxy]:
    """Return a galaxy for each row of ``selection``, to which the elements of the lists correspond."""
    class_names, errors = read_class_names(selection), read_floats(selection, "bnn_position_error")
    probabilities = np.array(
        [
            [read_floats(selection, f"bnn_p_{name}{suffix}") for suffix in ("", "_low", "_high")]
            for name in class_names
        ]
    ).transpose(2, 0, 1)
    hosts, details = _find_host_offsets(pictures, host_positions), _describe_galaxies(selection, criteria)
    return [
        PageGalaxy(
            id=_compute_digest([names[index], np.round(picture.position, 5).tolist(), picture.view.planes]),
            name=names[index],
            sheet_row=sheet_rows[index],
            view=picture.view,
            position=picture.position if np.isfinite(picture.position).all() else None,
            position_error=float(errors[index]) if np.isfinite(errors[index]) else None,
            hosts=hosts[index],
            predicted_class=class_names[probabilities[index, :, 0].argmax()],
            probabilities=list(zip(class_names, *probabilities[index].round(3).T.tolist(), strict=True)),
            details=details[index],
        )
        for index, picture in enumerate(pictures)
    ]


def build_page_data(
    galaxies: list[PageGalaxy],
    class_names: list[str],
    sheet_name: str,
    sheet_header: str,
    model_class_names: Sequence[str],
) -> dict[str, Any]:
    """Return the JSON object that the page embeds."""
    return {
        "galaxies": list(map(asdict, galaxies)),
        "class_names": class_names,
        "unsure_label": UNSURE_LABEL,
        "wrong_association_label": WRONG_ASSOCIATION_LABEL,
        "missing_label_pattern": MISSING_LABEL_PATTERN.pattern,
        "sheet_name": sheet_name,
        "sheet_header": sheet_header,
        # A page that is written again under its name, or moved, finds the labels of its galaxies.
        "storage_key": f"bnnrg-review-{_compute_digest([sheet_name, model_class_names])}",
        "blank_code": BLANK_CODE,
        "softening_snr": SOFTENING_SNR,
        "colours": colormaps["magma"](np.arange(256), bytes=True).tolist(),
    }


def _compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _find_host_offsets(pictures: list[Picture], hosts: Positions | None) -> list[list[list[float]]]:
    """Return the nearest candidates within each wide field, in arcseconds (west, south) of the position."""
    offsets: list[list[list[float]]] = [[] for _ in pictures]
    if hosts is None:
        return offsets
    is_valid = np.isfinite(hosts.ra)
    tree = KDTree(compute_unit_vectors(hosts.ra[is_valid], hosts.dec[is_valid]), balanced_tree=False)
    for index, picture in enumerate(pictures):
        if np.isfinite(picture.position).all():
            ra, dec = picture.position
            origin, *axes = compute_unit_vectors(np.array([ra, ra - 90, ra]), np.array([dec, 0, dec - 90]))
            radius = picture.view.field_widths[1] / ARCSEC_PER_RADIAN
            rows = tree.query(origin, MAX_HOST_COUNT, distance_upper_bound=radius)[1]
            offsets[index] = (
                (tree.data[rows[rows < tree.n]] @ np.transpose(axes) * ARCSEC_PER_RADIAN).round(2).tolist()
            )
    return offsets


def _describe_galaxies(selection: Table, criteria: list[str]) -> list[str]:
    """Return the sentences that the page shows with each of the model's answers."""
    flags = {
        name: read_flag(selection, name) for name in Flags._fields if f"bnn_{name}" in selection.colnames
    }
    grades, pvalues = read_texts(selection, "bnn_grade"), read_floats(selection, "bnn_shift_pvalue")
    descriptions = []
    for index, criterion in enumerate(criteria):
        sentences = ["Picked at random" if criterion == RANDOM_CRITERION else f"Picked by {criterion}"]
        sentences += [f"Shift p-value {pvalues[index]:.2g}"]
        sentences += [f"Grade: {grades[index]}"] if grades[index] else []
        flag_names = [name for name, values in flags.items() if values[index]]
        sentences += [f"Flags: {', '.join(flag_names)}"] if flag_names else []
        descriptions.append(". ".join(sentences).replace("_", " ") + ".")
    return descriptions
