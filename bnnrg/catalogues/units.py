"""Units that a catalogue states in a column name or a row of units, or that its source finder implies."""

import re
from collections.abc import Collection
from typing import Any

from astropy import units
from astropy.table import Column

from bnnrg.catalogues.columns import ASCII_TRANSLATION

ANGLE_UNIT_ALIASES = {
    "deg": {"deg", "degs", "degree", "degrees", "d", "dms", "ddmmss", "°"},
    "rad": {"rad", "radian", "radians"},
    "hour": {"h", "hr", "hrs", "hour", "hours", "hourangle", "hms", "hhmmss"},
}
UNIT_SPELLINGS = {
    r"deg(s|rees?)?|°|.*\\circ.*": "deg",
    r"arc[- ]?sec(ond)?s?|asec|\"|''|\u2033|.*\\prime\\prime.*": "arcsec",
    r"arc[- ]?min(ute)?s?|amin|'|\u2032|.*\\prime.*": "arcmin",
    r"rad(ians?)?": "rad",
    r"h(ou)?rs?": "h",
    r"jy": "Jy",
    r"jy/(beam|bm)": "Jy/beam",
}
"""Case-insensitive patterns of the spellings that astropy does not parse."""
NO_UNIT_PATTERN = re.compile(r"[-\s\[\]()]*")
NAME_UNIT_PATTERN = re.compile(
    r"[(\[]\s*([^\d\s)\]][^)\]]+|['\"°\u2032\u2033])[)\]]"
    r"|[_ /]((?i:arcsec\w*|arcmin\w*|asec|amin|deg|degrees|mas|[mu]?Jy))$"
)
"""Matches a bracketed or trailing unit, but not a band such as ``(g)`` or ``(1.4 GHz)``."""
PYBDSF_UNITS = {
    r"(E_)?((RA|DEC)(_max)?|(DC_)?(Maj|Min|PA)(_img_plane)?|Linear_Pol_Ang)": "deg",
    r"(E_)?((Isl_)?Total_flux|Total_[QUV])": "Jy",
    r"(E_)?Peak_flux|(Resid_|Wave_)?Isl_(rms|mean)": "Jy/beam",
}
AEGEAN_UNITS = {
    r"(err_)?(ra|dec|lon|lat|pa)|psf_pa": "deg",
    r"(err_|psf_)?[ab]": "arcsec",
    r"(err_)?int_flux": "Jy",
    r"(err_)?peak_flux|background|local_rms": "Jy/beam",
}


def parse_angle_unit(text: str) -> str | None:
    """Return the key of ``ANGLE_UNIT_ALIASES`` that a word in ``text`` denotes, or None."""
    words = set(re.findall(r"[a-z°]+", text.lower().replace(":", "")))
    return next((unit for unit, aliases in ANGLE_UNIT_ALIASES.items() if words & aliases), None)


def parse_unit(text: str) -> Any:
    """Return the astropy unit that ``text`` denotes, with or without brackets, or None."""
    text = re.sub(r"^[(\[](.*)[)\]]$", r"\1", text.strip()).strip()
    spellings = (name for pattern, name in UNIT_SPELLINGS.items() if re.fullmatch(pattern, text, re.I))
    text = next(spellings, re.sub(r"\\mathrm|[${}]", "", text).replace("\\,", " "))
    if re.search(r"[A-Za-z]\d\d", text):  # Astropy would parse J2000 as a power of joules.
        return None
    unit = units.Unit(text, parse_strict="silent")
    return None if isinstance(unit, units.UnrecognizedUnit) or not unit.bases else unit


def is_aegean_catalogue(column_names: Collection[str]) -> bool:
    """Return whether ``column_names`` are those of Aegean's component catalogues."""
    return {"island", "source"} <= set(column_names)


def find_implied_unit(name: str, column_names: Collection[str], comments: str) -> Any:
    """Return the unit that the column ``name`` states, or that its source finder always uses, or None."""
    for match in reversed(list(NAME_UNIT_PATTERN.finditer(name.translate(ASCII_TRANSLATION)))):
        if (unit := parse_unit(match[1] or match[2])) is not None:
            return unit
    is_pybdsf = "by PyBDS" in comments or {"Source_id", "Isl_id"} <= set(column_names)
    known_units = PYBDSF_UNITS if is_pybdsf else AEGEAN_UNITS if is_aegean_catalogue(column_names) else {}
    return next((units.Unit(unit) for key, unit in known_units.items() if re.fullmatch(key, name)), None)


def complete_units(table: Any) -> None:
    """Replace the misspelt units of ``table``, and give its numeric columns their implied units."""
    for name, column in table.columns.items():
        if not isinstance(column, Column):
            continue
        if isinstance(column.unit, units.UnrecognizedUnit):
            text = column.unit.name
            column.unit = None if NO_UNIT_PATTERN.fullmatch(text) else parse_unit(text) or column.unit
        if column.unit in (None, units.dimensionless_unscaled) and column.dtype.kind in "iuf":
            column.unit = find_implied_unit(name, table.colnames, "") or column.unit
