"""Reading of DS9 and CASA region files as catalogues, with one source at the centre of each region."""

import re
import warnings
from typing import Any

import numpy as np
from astropy.coordinates import FK5, SkyCoord, UnitSphericalRepresentation
from astropy.table import Column, MaskedColumn, Table
from astropy.utils.exceptions import AstropyUserWarning

from bnnrg.catalogues.columns import create_text_array
from bnnrg.errors import InputError, InputWarning

SIGNATURES = {
    "crtf": r"\A#CRTF",
    "ds9": r"(?im)\A# Region file format|^(fk[45]|icrs|[jb]\d{4}|galactic|ecliptic|image)\s*[;\n]\s*"
    r"(global .*\n)?(circle|ellipse|box|point|polygon|annulus|line|text)\b",
}
SIZE_PARAMETERS = "radius", "width", "height"


def find_region_format(prefix: str) -> str | None:
    """Return the name of the region format of the file that starts with ``prefix``, or None."""
    return next((name for name, pattern in SIGNATURES.items() if re.search(pattern, prefix)), None)


def read_region_table(text: str, region_format: str) -> Table:
    """Return the label, ICRS position and size of each region in ``text`` that marks a part of the sky."""
    import regions
    from regions.io.crtf.core import CRTFRegionParserError
    from regions.io.ds9.core import DS9ParserError

    # The DS9 parser converts the label 007 to 7, which a temporary prefix prevents.
    label_prefix = "_" if region_format == "ds9" else ""
    text = re.sub(r"(\btext\s*=\s*[{\"'])", rf"\1{label_prefix}", text)
    with warnings.catch_warnings(record=True, action="always") as parser_warnings:
        try:
            all_regions = regions.Regions.parse(text, format=region_format)
        except (CRTFRegionParserError, DS9ParserError) as error:
            raise InputError(f"invalid region file: {error}") from None
    messages = [str(item.message) for item in parser_warnings if item.category is AstropyUserWarning]
    sky_regions = [
        region
        for region in all_regions
        if isinstance(region, regions.SkyRegion) and region.meta.get("include", True)
    ]
    if skipped_count := len(all_regions) - len(sky_regions):
        messages.append(f"skipped {skipped_count} regions that are exclusions or have pixel coordinates")
    if not sky_regions:
        raise InputError("; ".join(["no region has sky coordinates", *messages[-1:]]))
    for message in dict.fromkeys(messages):
        warnings.warn(message, InputWarning, stacklevel=2)

    parameters = [dict(vars(region)) for region in sky_regions]
    labels = [
        str(values.get("text") or region.meta.get("text") or region.meta.get("label", "")).removeprefix(
            label_prefix
        )
        for region, values in zip(sky_regions, parameters, strict=True)
    ]
    table = Table({"name": create_text_array(labels)} if any(labels) else {})
    for name, angles in zip(("RA", "DEC"), np.transpose(list(map(_compute_centre, parameters))), strict=True):
        table[name] = Column(angles, unit="deg", meta={"ucd": f"pos.eq.{name.lower()};meta.main"})
    for name in SIZE_PARAMETERS:
        sizes = [values[name].to_value("arcsec") if name in values else np.nan for values in parameters]
        if not np.isnan(sizes).all():
            table[name] = MaskedColumn(sizes, mask=np.isnan(sizes), unit="arcsec")
    return table


def _compute_centre(parameters: dict[str, Any]) -> tuple[float, float]:
    """Return the ICRS degrees of a region's centre, or of the mean of its vertices."""
    if "center" in parameters:
        centre = parameters["center"]
    else:
        points = (
            parameters["vertices"]
            if "vertices" in parameters
            else SkyCoord([parameters["start"], parameters["end"]])
        )
        centre = SkyCoord(
            points.frame.realize_frame(points.cartesian.mean().represent_as(UnitSphericalRepresentation))
        )
    # As in tables, FK5 at J2000 is not converted.
    centre = centre if centre.frame.is_equivalent_frame(FK5()) else centre.icrs
    return centre.ra.deg, centre.dec.deg
