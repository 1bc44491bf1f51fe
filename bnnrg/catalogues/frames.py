"""The celestial frame of a catalogue's positions, from its names, UCDs, keywords and comments."""

import json
import re
import warnings
from typing import Any, NamedTuple

import numpy as np
from astropy.coordinates import SkyCoord

from bnnrg.catalogues.columns import normalise_column_name
from bnnrg.catalogues.position_columns import NON_EQUATORIAL_STEMS, UCD_PAIRS, get_ucd_words
from bnnrg.catalogues.units import is_aegean_catalogue
from bnnrg.errors import InputError, InputWarning

FRAMES_KEY = "BNN_FRAM"
"""The key in ``table.meta`` of a JSON object of declared frames by column name. Every writer stores it."""
ALL_COLUMNS = "*"
SYSTEM_KEYWORDS = "RADESYS", "RADECSYS", "COORDSYS", "COOSYS", "FRAME"
FRAME_KEYWORDS = *SYSTEM_KEYWORDS, "EQUINOX", "EPOCH"
SYSTEM_PATTERNS = {
    "supergalactic": r"super.?galactic",
    "galactic": r"galactic|^gal$",
    "ecliptic": r"ecliptic|^ecl(_|$)",
    "icrs": r"icrs",
    "fk4noeterms": r"fk4.?no.?e",
    "fk4": r"fk4",
    "fk5": r"fk5",
}
EQUATORIAL_SYSTEMS = "icrs", "fk5", "fk4", "fk4noeterms"
EQUINOX_PATTERN = re.compile(
    r"(?<![a-z])(?:ra|alpha|equinox[\s:=]*)?(?:([bj])|(?<!\d)(?=1950|2000|1900)|(?<=equinox ))"
    r"((?:18|19|20)\d\d(?:\.\d+)?)(?![-+]?\d)"
)
"""Matches ``B1950``, ``RAJ1975`` and ``RA2000``, but not a source name such as ``B1934-638``."""
OBSERVATION_EPOCH_PATTERN = re.compile(r"\bep(och)?[\s:=]*(?![bj]?1950)[bj]?[\d.]+")
DECLARATION_PATTERN = re.compile(
    r"(?im)\b(equinox|epoch|radec?sys|coo(?:rd)?sys|frame|coordinates?(?: system)?|system)"
    r"(?:\s*[:=,;\t]\s*|(?<=equinox) )['\"]?([^\n'\"/]+)"
)
FIRST_JULIAN_YEAR = 1984


class Frame(NamedTuple):
    """A key of ``SYSTEM_PATTERNS`` and an equinox such as ``B1950``. Either is empty if it is not stated."""

    system: str = ""
    equinox: str = ""


def parse_frame(text: str) -> Frame:
    """Return the system and equinox that ``text`` mentions."""
    text = OBSERVATION_EPOCH_PATTERN.sub("", text.lower().strip())
    system = next((name for name, pattern in SYSTEM_PATTERNS.items() if re.search(pattern, text)), "")
    match = EQUINOX_PATTERN.search(text)
    return Frame(system, _format_equinox(match[1], match[2], system) if match else "")


def create_frame(system: Any, equinox: Any) -> Frame:
    """Return the frame for the values of two keywords, such as ``FK4`` and ``1950.0``. Either may be None."""
    frame = parse_frame(str(system or ""))
    if match := re.match(r"\s*([bj])?((?:1[6-9]|2[01])\d\d(?:\.\d+)?)", str(equinox).lower()):
        return Frame(frame.system, _format_equinox(match[1], match[2], frame.system))
    return frame if any(frame) else parse_frame(str(equinox))


def declare_frame(table: Any, column_name: str, frame: Frame) -> None:
    """Record ``frame`` in the metadata of ``table``, for one column or for ``ALL_COLUMNS``."""
    is_default = frame.system in ("", "icrs", "fk5") and frame.equinox in ("", "J2000")
    frames = _get_declared_frames(table)
    if any(frame) and (not is_default or ALL_COLUMNS in frames):
        table.meta[FRAMES_KEY] = json.dumps({column_name: frame} | frames)


def find_table_frame(meta: dict[str, Any]) -> Frame:
    """Return the frame that the keywords in ``meta`` state, or else the frame in its comments."""
    keywords = {str(key).upper(): value for key, value in meta.items()}
    if any(frame := _parse_keywords(keywords)):
        return frame
    comments = keywords.get("COMMENTS", [])
    return parse_comments("\n".join(map(str, comments)) if isinstance(comments, list) else str(comments))


def parse_comments(comments: str) -> Frame:
    """Return the frame that ``comments`` declare (``Equinox : 1950.0``), or else mention (``B1950``)."""
    keywords: dict[str, str] = {}
    for key, value in DECLARATION_PATTERN.findall(comments):
        if any(create_frame(value, value)):
            keywords.setdefault(key.upper() if key.upper() in ("EQUINOX", "EPOCH") else "FRAME", value)
    if any(frame := _parse_keywords(keywords)):
        return frame
    if not re.search(r"(?i)\b(B1950(?![-+]\d)|FK4)\b", comments):
        return Frame()
    if re.search(r"(?i)\b(J2000|ICRS|FK5)\b", comments):
        message = "the comments mention both B1950 and J2000; position columns that state neither are J2000"
        warnings.warn(message, InputWarning, stacklevel=2)
        return Frame()
    return Frame("fk4", "B1950")


def find_column_frame(table: Any, name: str) -> Frame:
    """Return the frame of the longitude column ``name``. The column's statements override the table's."""
    column, key, declared_frames = table[name], normalise_column_name(name), _get_declared_frames(table)
    table_frame = declared_frames.get(ALL_COLUMNS) or find_table_frame(table.meta)
    name_frame, description_frame = parse_frame(name), parse_frame(column.info.description or "")
    ucd_system = next((system for system, pair in UCD_PAIRS.items() if pair[0] in get_ucd_words(column)), "")
    is_generic_longitude = bool(re.fullmatch(r"(lon(g|gitude)?|l|gl)(deg|str)?", key))
    system = ucd_system or _find_system_by_name(key)
    if not system and re.search(r"(?i)longitude", column.info.description or ""):
        system = description_frame.system
    frames = [
        frame
        for frame in (declared_frames.get(name, Frame()), name_frame, description_frame, table_frame)
        if any(frame)
    ]
    non_equatorial_frames = [frame for frame in frames if frame.system in NON_EQUATORIAL_STEMS]
    if not system and is_generic_longitude and not non_equatorial_frames:
        if is_aegean_catalogue(table.colnames) or key in ("l", "gl"):
            return Frame("galactic")
        if not any(frame.system for frame in frames):
            message = (
                f"column {name} states no frame and is read as Galactic; if it is equatorial, name it RA"
            )
            warnings.warn(message, InputWarning, stacklevel=2)
            return Frame("galactic")
    if system == "ecliptic":
        return Frame(system, next((frame.equinox for frame in frames), ""))
    if system in NON_EQUATORIAL_STEMS:
        return Frame(system)
    if system == "equatorial":
        frames = [
            frame
            for frame in frames
            if frame not in non_equatorial_frames or frame == declared_frames.get(name)
        ]
    elif is_generic_longitude and non_equatorial_frames:
        frames = non_equatorial_frames
    frame = frames[0] if frames else Frame()
    if not frame.equinox:
        frame = next((other for other in frames if other.system == frame.system and other.equinox), frame)
    return Frame(frame.system or ("fk4" if frame.equinox.startswith("B") else "fk5"), frame.equinox)


def convert_to_icrs(
    longitude: np.ndarray, latitude: np.ndarray, frame: Frame
) -> tuple[np.ndarray, np.ndarray]:
    """Return ICRS degrees. FK5 at J2000, which is within 0.032 arcsec of ICRS, is not converted."""
    if frame.system == "icrs" or (frame.system == "fk5" and frame.equinox in ("", "J2000")):
        return longitude, latitude
    attributes = {"equinox": frame.equinox} if frame.equinox and "galactic" not in frame.system else {}
    frame_name = "barycentricmeanecliptic" if frame.system == "ecliptic" else frame.system
    icrs = SkyCoord(longitude, latitude, unit="deg", frame=frame_name, **attributes).icrs
    return icrs.ra.deg, icrs.dec.deg


def _format_equinox(prefix: str | None, year: str, system: str) -> str:
    is_besselian = system.startswith("fk4") or (system != "fk5" and float(year) < FIRST_JULIAN_YEAR)
    return f"{(prefix or ('B' if is_besselian else 'J')).upper()}{float(year):.10g}"


def _parse_keywords(keywords: dict[str, Any]) -> Frame:
    system = next((keywords[key] for key in SYSTEM_KEYWORDS if key in keywords), None)
    # EPOCH is the former name of EQUINOX, but any value other than 1950 is usually a date of observation.
    epoch = keywords.get("EPOCH") if re.fullmatch(r"B?1950(\.0*)?\s*", str(keywords.get("EPOCH"))) else None
    return create_frame(system, keywords.get("EQUINOX", epoch))


def _get_declared_frames(table: Any) -> dict[str, Frame]:
    try:
        return {name: Frame(*frame) for name, frame in json.loads(table.meta.get(FRAMES_KEY, "{}")).items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"the metadata key {FRAMES_KEY} is invalid: {error}") from None


def _find_system_by_name(key: str) -> str:
    """Return the system that the normalised column name ``key`` implies, or an empty string."""
    if re.match(r"ra|alpha|rightasc", key):
        return "equatorial"
    for system in "supergalactic", "galactic", "ecliptic":
        if any(stem in key for stem, _ in NON_EQUATORIAL_STEMS[system] if len(stem) > 3 or stem == key):
            return system
    return "equatorial" if key.endswith("ra") else ""
