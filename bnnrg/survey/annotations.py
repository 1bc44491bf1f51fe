"""The unit, UCD and description of each column that ``classify`` and ``find_galaxies`` write."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from astropy.table import Column, MaskedColumn

from bnnrg.survey.tables import COLUMN_PREFIX

FLAG_UCD = "meta.code.qual"


class Annotation(NamedTuple):
    """A column's Unified Content Descriptor, description, and unit if it has a dimension."""

    ucd: str
    description: str
    unit: str | None = None


ANNOTATIONS = {
    "status": Annotation("meta.code.status", "ok, or the reason why the source has no class"),
    "class": Annotation("src.morph.type", "Most probable class"),
    "entropy": Annotation("stat.value", "Entropy of the class probabilities, in nats"),
    "mutual_information": Annotation("stat.value", "Part of the entropy that is due to the weights, in nats"),
    "energy": Annotation("stat.value", "Energy score; higher is less like the training data"),
    "shift_pvalue": Annotation("stat.probability", "P-value of the stamp under the training distribution"),
    "conformal_set": Annotation("src.morph.type", "Classes that cannot be ruled out, separated by |"),
    "snr": Annotation("stat.snr", "Peak of the stamp divided by its noise"),
    "valid_fraction": Annotation("arith.factor", "Fraction of the stamp that has data"),
    "unresolved": Annotation(FLAG_UCD, "The central emission is one beam"),
    "edge": Annotation(FLAG_UCD, "Part of the stamp is blank or off the image"),
    "too_large": Annotation(FLAG_UCD, "The source extends beyond the stamp"),
    "coarse_beam": Annotation(FLAG_UCD, "The beam is wider than the training beam"),
    "off_centre": Annotation(FLAG_UCD, "The flux is offset from the position"),
    "clean": Annotation(FLAG_UCD, "The source is classified, with no flag and no significant shift"),
    "image": Annotation("meta.id;meta.file", "Image from which the stamp was cut"),
    "ra": Annotation("pos.eq.ra", "Right ascension of the stamp's centre (ICRS)", "deg"),
    "dec": Annotation("pos.eq.dec", "Declination of the stamp's centre (ICRS)", "deg"),
}
GALAXY_ANNOTATIONS = ANNOTATIONS | {
    "galaxy_id": Annotation("meta.id", "Number of the galaxy, which is unique in this table"),
    "name": Annotation("meta.id", "Designation of the galaxy, from its likely host position"),
    "ra": Annotation("pos.eq.ra", "Right ascension of the likely host (ICRS)", "deg"),
    "dec": Annotation("pos.eq.dec", "Declination of the likely host (ICRS)", "deg"),
    "grade": Annotation(FLAG_UCD, "Whether the class is reliable, or else what limits it"),
    "grade_reason": Annotation("meta.note", "Reason for the grade"),
    "p_bent": Annotation("stat.probability", "Probability that the galaxy is bent, whatever its class"),
    "shift_pvalue": Annotation("stat.probability", "P-value of the shape under the training distribution"),
    "position_error": Annotation(
        "stat.error;pos", "Radius that holds the host with 68% probability", "arcsec"
    ),
    "flux": Annotation("phot.flux.density;em.radio", "Total flux density", "Jy"),
    "flux_error": Annotation("stat.error;phot.flux.density", "Error of the flux due to the noise", "Jy"),
    "peak": Annotation("phot.flux.density;stat.max", "Value of the most significant pixel", "Jy/beam"),
    "snr": Annotation("stat.snr", "Peak divided by the local noise"),
    "size": Annotation("phys.angSize", "Largest angular size, without the beam's contribution", "arcsec"),
    "position_angle": Annotation("pos.posAng", "Direction of the major axis, from north through east", "deg"),
    "beam": Annotation("pos.angResolution", "Geometric mean of the two FWHMs of the beam", "arcsec"),
    "island_count": Annotation("meta.number", "Number of islands in the galaxy"),
    "component_count": Annotation("meta.number", "Number of the catalogue's rows in the galaxy"),
    "p_association": Annotation("stat.probability", "Probability that exactly these islands are one galaxy"),
    "valid_fraction": Annotation("arith.factor", "Fraction of the galaxy's surroundings that has data"),
    "unresolved": Annotation(FLAG_UCD, "The galaxy has the shape of the beam"),
    "edge": Annotation(FLAG_UCD, "The galaxy touches blank pixels or the border of the image"),
    "too_large": Annotation(FLAG_UCD, "The galaxy is larger than the model's field of view"),
    "coarse_beam": Annotation(FLAG_UCD, "Always false, because the model works in units of the beam"),
    "off_centre": Annotation(FLAG_UCD, "The galaxy is near the position, but does not contain it"),
    "clean": Annotation(FLAG_UCD, "The galaxy is graded reliable, and has no flag"),
    "image": Annotation("meta.id;meta.file", "Image in which the galaxy was measured"),
    "x_min": Annotation("pos.cartesian.x;stat.min", "First column of the islands, from 0", "pix"),
    "x_max": Annotation("pos.cartesian.x;stat.max", "Last column of the islands, from 0", "pix"),
    "y_min": Annotation("pos.cartesian.y;stat.min", "First row of the islands, from 0", "pix"),
    "y_max": Annotation("pos.cartesian.y;stat.max", "Last row of the islands, from 0", "pix"),
    "host_index": Annotation("meta.record", "Row of the likely host in the table of hosts, from 0"),
    "p_host": Annotation("stat.probability", "Probability that this candidate is the host"),
    "redshift": Annotation("src.redshift", "Redshift of the host"),
    "physical_size": Annotation("phys.size", "Largest projected size (Planck 2018 cosmology)", "kpc"),
    "luminosity": Annotation("phys.luminosity;em.radio", "Luminosity, for a spectral index of -0.7", "W/Hz"),
}
COMPONENT_ANNOTATIONS = GALAXY_ANNOTATIONS | {
    "host_ra": GALAXY_ANNOTATIONS["ra"],
    "host_dec": GALAXY_ANNOTATIONS["dec"],
    "ra": Annotation("pos.eq.ra", "Right ascension of the row's position (ICRS)", "deg"),
    "dec": Annotation("pos.eq.dec", "Declination of the row's position (ICRS)", "deg"),
}
"""For ``classify``, whose rows have positions of their own."""
PROBABILITY_ANNOTATIONS = {
    "": Annotation("stat.probability", "Posterior predictive probability of"),
    "_low": Annotation("stat.probability;stat.min", "5th percentile of the probability of"),
    "_high": Annotation("stat.probability;stat.max", "95th percentile of the probability of"),
}
"""By the suffix of the column's name. The class name completes each description."""


def annotate_columns(
    arrays: Mapping[str, np.ndarray],
    class_names: Sequence[str],
    annotations: dict[str, Annotation] = ANNOTATIONS,
) -> dict[str, Column]:
    """Return each of the ``bnn_`` columns in ``arrays`` with its annotation."""
    annotations = annotations | {
        f"p_{class_name}{suffix}": Annotation(annotation.ucd, f"{annotation.description} {class_name}")
        for class_name in class_names
        for suffix, annotation in PROBABILITY_ANNOTATIONS.items()
    }
    columns = {}
    for name, values in arrays.items():
        ucd, description, unit = annotations[name.removeprefix(COLUMN_PREFIX)]
        columns[name] = (MaskedColumn if np.ma.isMaskedArray(values) else Column)(
            values, name, unit=unit, description=description, meta={"ucd": ucd}, copy=False
        )
    return columns
