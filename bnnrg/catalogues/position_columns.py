"""Detection of the columns that hold a catalogue's positions, by name and by UCD."""

import re
from collections.abc import Sequence
from itertools import permutations
from typing import Any

from bnnrg.catalogues.angles import MINUTE_NAMES, SECOND_NAMES
from bnnrg.catalogues.columns import normalise_column_name

type ColumnPair = tuple[str, str]

_STEMS = ("ra", "dec"), ("ra", "de"), ("rightascension", "declination"), ("alpha", "delta"), ("ra", "decl")
_SUFFIXES = "", "deg", "j2000", "2000", "icrs", "degcont", "degrees", "j2000deg", "d", "rad", "radians"
NON_EQUATORIAL_STEMS = {
    "galactic": [
        ("glon", "glat"),
        ("gallon", "gallat"),
        ("galacticlon", "galacticlat"),
        ("galacticlongitude", "galacticlatitude"),
        ("lii", "bii"),
    ],
    "supergalactic": [("sglon", "sglat"), ("sgl", "sgb")],
    "ecliptic": [
        ("elon", "elat"),
        ("ecllon", "ecllat"),
        ("eclipticlon", "eclipticlat"),
        ("eclipticlongitude", "eclipticlatitude"),
    ],
}
STANDARD_PAIRS = [
    *((ra + suffix, dec + suffix) for suffix in _SUFFIXES for ra, dec in _STEMS),
    ("rastr", "decstr"),
    ("rahms", "decdms"),
    ("rahmscont", "decdmscont"),
    *((ra + epoch, dec + epoch) for epoch in ("b1950", "1950") for ra, dec in _STEMS),
    ("glon", "glat"),
    ("glondeg", "glatdeg"),
]
"""Pairs of normalised column names, in order of priority."""
FALLBACK_PAIRS = [
    *((f"ra{first}", f"dec{second}") for first, second in permutations(("", "deg", "j2000"), 2)),
    *[("xworld", "yworld"), ("lon", "lat"), ("longitude", "latitude"), ("l", "b"), ("gl", "gb")],
]
GALAXY_COLUMNS = "bnn_name", "bnn_ra", "bnn_dec"
HOUR_PATTERN = re.compile(r"hours?|hrs?|hh?")
EXCLUDED_AFFIX_PATTERN = re.compile(
    r"err|sig|unc|pm|off|diff|delta|rms|std|pix|pointing|field|beam|^bnn|^[eds]\||\|e$"
)
"""Matches ``prefix|suffix`` of uncertainties, proper motions, offsets and pointing centres."""
UCD_PAIRS = {
    "equatorial": ("pos.eq.ra", "pos.eq.dec"),
    "galactic": ("pos.galactic.lon", "pos.galactic.lat"),
    "supergalactic": ("pos.supergalactic.lon", "pos.supergalactic.lat"),
    "ecliptic": ("pos.ecliptic.lon", "pos.ecliptic.lat"),
}


def find_pairs_by_name(column_names: Sequence[str]) -> list[ColumnPair]:
    """Return the most likely pairs of longitude and latitude columns. Several are equally likely."""
    if _is_galaxy_table(column_names):
        return [GALAXY_COLUMNS[1:]]
    names = _index_names(column_names)
    if pairs := _find_listed_pair(names, STANDARD_PAIRS):
        return pairs
    for stems in _STEMS, *NON_EQUATORIAL_STEMS.values():
        if pairs := _find_affixed_pairs(names, stems):
            return pairs
    return _find_listed_pair(names, FALLBACK_PAIRS)


def find_pairs(table: Any) -> list[ColumnPair]:
    """Return the most likely pairs of position columns of ``table``, from its UCDs and column names."""
    if _is_galaxy_table(table.colnames):
        return [GALAXY_COLUMNS[1:]]
    ucds = {name: get_ucd_words(column) for name, column in table.columns.items()}
    main_ucds = {name: words for name, words in ucds.items() if "meta.main" in words}
    return (
        _find_ucd_pairs(main_ucds)
        or _find_listed_pair(_index_names(table.colnames), STANDARD_PAIRS)
        or _find_ucd_pairs(ucds)
        or find_pairs_by_name(table.colnames)
    )


def get_ucd_words(column: Any) -> list[str]:
    """Return the words of the UCD of ``column``, at least one. UCD1 positions are translated to UCD1+."""
    ucd = str((column.info.meta or {}).get("ucd", "")).lower().replace(" ", "")
    if ucd.startswith("pos_"):
        ucd = ucd.replace("_main", ";meta.main").replace("_gal_", "_galactic_").replace("_ec_", "_ecliptic_")
    return ucd.replace("_", ".").split(";")


def _is_galaxy_table(column_names: Sequence[str]) -> bool:
    """Return whether the columns are those of ``find_galaxies``, whose hosts may have positions too."""
    own_names = (name for name in column_names if not name.startswith(("bnn_", "host_")))
    return set(GALAXY_COLUMNS) <= set(column_names) and not find_pairs_by_name(list(own_names))


def _index_names(column_names: Sequence[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for name in column_names:
        names.setdefault(normalise_column_name(name), name)
    return names


def _find_listed_pair(names: dict[str, str], pairs: Sequence[ColumnPair]) -> list[ColumnPair]:
    return [(names[first], names[second]) for first, second in pairs if {first, second} <= names.keys()][:1]


def _find_affixed_pairs(names: dict[str, str], stems: Sequence[ColumnPair]) -> list[ColumnPair]:
    """Return the pairs with the same prefix and suffix around ``stems``: ``RA_host`` and ``DEC_host``."""
    pairs: dict[tuple[str, str], ColumnPair] = {}
    part_affixes = set()
    for key, name in names.items():
        for longitude_stem, latitude_stem in stems:
            for match in re.finditer(longitude_stem, key):
                prefix, suffix = key[: match.start()], key[match.end() :]
                if EXCLUDED_AFFIX_PATTERN.search(f"{prefix}|{suffix}"):
                    continue
                for latitude_suffix in _list_latitude_suffixes(suffix):
                    if latitude_name := names.get(prefix + latitude_stem + latitude_suffix):
                        pairs.setdefault((prefix, suffix), (name, latitude_name))
                        part_affixes |= {(prefix, part) for part in _list_part_suffixes(suffix)}
    return [pair for affixes, pair in pairs.items() if affixes not in part_affixes]


def _list_latitude_suffixes(suffix: str) -> list[str]:
    """Return ``suffix``, and its variants with degrees instead of hours: ``RAh`` pairs with ``DEd``."""
    degree_names = "d", "dd", "deg", "degree", "degrees", ""
    variants = (
        suffix[: match.start()] + name + suffix[match.end() :]
        for match in HOUR_PATTERN.finditer(suffix)
        for name in degree_names
    )
    return [suffix, suffix.replace("hms", "dms"), *variants]


def _list_part_suffixes(suffix: str) -> list[str]:
    """Return the suffixes of the minutes and seconds that would accompany the hours in ``suffix``."""
    return [
        suffix[: match.start()] + name + suffix[match.end() :]
        for match in HOUR_PATTERN.finditer(suffix)
        for name in MINUTE_NAMES + SECOND_NAMES
    ]


def _find_ucd_pairs(ucds: dict[str, list[str]]) -> list[ColumnPair]:
    for pair in UCD_PAIRS.values():
        longitudes, latitudes = (
            [name for name, words in ucds.items() if words[0] == ucd and not name.startswith("bnn_")]
            for ucd in pair
        )
        if longitudes and latitudes:
            pairs = list(zip(longitudes, latitudes, strict=False))
            return (len(pairs) > 1 and find_pairs_by_name(longitudes + latitudes)) or pairs
    return []
