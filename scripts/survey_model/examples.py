"""Rows for the NumPyro models, from fields whose sources are known."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bnnrg.galaxies.association import PairScorer, associate_components
from bnnrg.galaxies.augmentation import Targets
from bnnrg.galaxies.pair_features import find_group_maxima
from bnnrg.galaxies.results import Association
from bnnrg.galaxies.stamps import select_nearest_galaxies
from survey_model.catalogues import COMPACT, EXTENDED, SCHEMES, Label
from survey_model.fields import UNLABELLED, Fields

EASY_DISTANCE_FEATURE, EASY_FRACTION = 0.3, 0.12
"""Of the pairs of compact sources over about 6 beams apart, this fraction is kept, with a higher weight."""
DIFFUSE_WEIGHT = 0.15
"""Of a chance pair with a simulated diffuse source. A higher weight splits more real galaxies' lobes."""
GENTLE_STRENGTH = 0.4
"""The distortion of a source whose class depends on its size: a compact one, or one of RadioGalaxyNET."""


class PairRows(NamedTuple):
    features: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


def collect_pair_rows(fields: Fields, score_pairs: PairScorer | None, rng: np.random.Generator) -> PairRows:
    """Return the labelled pairs that association meets with ``score_pairs``, or else in its first round."""
    is_first = fields.catalogue != "RadioGalaxyNET"
    catalogues = np.array([label.catalogue for label in fields.labels] + [""])[fields.owners]
    is_point, is_diffuse = catalogues == "simulated", catalogues == "diffuse"
    is_unlabelled, parents, parts = fields.owners == UNLABELLED, fields.components.parent_indices, []

    def record_pairs(features: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        first, second = pairs.T
        # Two unlabelled sources in FIRST may be one galaxy; RadioGalaxyNET labels every such galaxy.
        is_unknown = is_unlabelled[pairs].all(1) & (is_first | (parents[first] == parents[second]))
        labels = (fields.owners[first] == fields.owners[second]) & ~is_unlabelled[first]
        is_chance = (is_point | is_unlabelled)[pairs].all(1)
        fractions = np.where(is_chance & (features[:, 0] > EASY_DISTANCE_FEATURE), EASY_FRACTION, 1)
        weights = np.where(is_diffuse[pairs].any(1) & ~labels, DIFFUSE_WEIGHT, 1) / fractions
        rows = ~is_unknown & (rng.random(len(pairs)) < fractions)
        parts.append((features[rows].astype(np.float16), labels[rows], weights[rows].astype(np.float32)))
        return score_pairs(features, pairs) if score_pairs else np.zeros(len(pairs))

    associate_components(fields.components, record_pairs)
    return PairRows(*map(np.concatenate, zip(*parts, strict=True)))


def find_source_galaxies(fields: Fields, association: Association) -> np.ndarray:
    """Return the galaxy at each source's host, or -1 if it has no component."""
    islands, hosts = association.islands, np.array([label.host for label in fields.labels])
    # Without a host, the source's brightest pixel stands for it.
    peaks = find_group_maxima(islands.snr, fields.owners[islands.island_indices] + 1, len(hosts) + 1)[1:]
    return select_nearest_galaxies(
        association, fields.owners, np.where(np.isnan(hosts), islands.pixels[peaks], hosts)
    )


def select_examples(
    fields: Fields, association: Association, rng: np.random.Generator
) -> tuple[np.ndarray, list[Label]]:
    """Return the galaxies of the catalogues' sources and of some compact ones, and their labels."""
    galaxies, islands = find_source_galaxies(fields, association), association.islands
    catalogues = np.array([label.catalogue for label in fields.labels])
    sources = np.flatnonzero((galaxies >= 0) & ~np.isin(catalogues, ["simulated", "neighbour"]))
    is_free = np.ones(association.galaxy_count, bool)
    is_free[association.galaxy_indices[np.append(catalogues != "simulated", False)[fields.owners]]] = False

    # Most compact sources are easy, so the large ones are drawn more often.
    areas = np.bincount(association.galaxy_indices, np.diff(islands.offsets))
    brightest = find_group_maxima(
        np.maximum.reduceat(islands.snr, islands.offsets[:-1]), association.galaxy_indices, len(areas)
    )
    owners = fields.owners[brightest]
    weights = is_free * ((owners != UNLABELLED) | (fields.catalogue == "RadioGalaxyNET")) * areas
    count, unlabelled = len(sources) // 3, Label("RadioGalaxyNET", COMPACT, -1)
    if fields.is_unchanged:
        # The scheme's own compact class is whatever its authors left out, which may be large or double.
        weights = weights * areas**0.5 * np.bincount(association.galaxy_indices) ** 2
        count, unlabelled = len(sources), Label("RadioGalaxyNET", {"radiogalaxynet": ("compact",)})
    count = min(count, int(np.count_nonzero(weights)))
    compact = rng.choice(len(areas), count, False, weights / weights.sum()) if count else np.zeros(0, int)
    labels = [fields.labels[i] for i in sources]
    if not fields.is_unchanged:
        # RadioGalaxyNET's classes depend on the resolution, so they hold only at its own.
        labels = [
            replace(label, classes={**label.classes} | {"radiogalaxynet": EXTENDED["radiogalaxynet"]})
            if label.catalogue == "RadioGalaxyNET"
            else label
            for label in labels
        ]
    labels += [unlabelled if owners[i] == UNLABELLED else fields.labels[owners[i]] for i in compact]
    return np.concatenate([galaxies[sources], compact]), labels


def build_targets(galaxies: np.ndarray, labels: list[Label]) -> Targets:
    """Return what the ``labels`` of ``galaxies`` say, as arrays."""
    masks = [
        np.array([[name in label.classes.get(scheme, names) for name in names] for label in labels])
        for scheme, names in SCHEMES.items()
    ]
    hosts, bent = np.array([label.host for label in labels]), np.array([label.bent for label in labels])
    strengths = np.where(masks[1].sum(1) == 1, GENTLE_STRENGTH, 1)
    return Targets(galaxies, hosts, bent, masks, strengths)
