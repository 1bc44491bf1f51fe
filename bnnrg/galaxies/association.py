"""Groups components into galaxies, by merging the most probable pairs in rounds.

A merged group is scored again as one object, so a core with one lobe can attract the other lobe.
"""

from collections.abc import Callable

import numpy as np

from bnnrg.datasets.identity import label_components
from bnnrg.detection.islands import expand_ranges
from bnnrg.galaxies.deblending import Components
from bnnrg.galaxies.pair_features import Groups, Links, compute_pair_features, find_group_maxima
from bnnrg.galaxies.results import Association

MAX_ROUNDS = 10
MERGE_PROBABILITY, CONFIDENT_PROBABILITY = 0.5, 0.9
"""Two groups merge above the first if each is the other's best partner, and above the second if one is."""
MIN_MEMBERSHIP = 0.05

type PairScorer = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From the features of pairs of groups, and their brightest components (pair, 2), to probabilities."""


def associate_components(components: Components, score_pairs: PairScorer) -> Association:
    """Return the galaxies that ``components`` form, by the probabilities of ``score_pairs``."""
    labels = np.arange(len(components.islands))
    if not len(labels):
        return Association(components, labels, np.zeros(0), np.zeros((0, 2), int), np.zeros(0))
    groups = Groups.from_components(components)
    links, component_fluxes = Links.from_components(components, groups), groups.fluxes
    probabilities, outdated = np.zeros(len(links.pairs)), np.arange(len(links.pairs))
    brightest, memberships, confidences = labels, np.ones(len(labels)), np.ones(len(labels))

    for round_index in range(MAX_ROUNDS + 1):
        features = compute_pair_features(groups, links, outdated)
        probabilities[outdated] = score_pairs(features, brightest[links.pairs[outdated]])
        merged = _select_merges(links, probabilities, len(brightest))
        if not len(merged) or round_index == MAX_ROUNDS:
            break
        new_labels = label_components(links.pairs[merged].T, len(brightest))
        # The brightest component defines the galaxy; others are as certain as the least certain merge.
        new_brightest = find_group_maxima(component_fluxes, new_labels[labels], new_labels.max() + 1)
        joining = np.zeros(len(brightest))
        np.maximum.at(joining, links.pairs[merged], probabilities[merged, None])
        joining[labels[new_brightest]] = 1
        memberships = np.minimum(memberships, joining[labels])
        confidences = np.exp(np.bincount(new_labels, np.log(confidences * joining)))

        groups, labels, brightest = groups.merge_groups(new_labels), new_labels[labels], new_brightest
        links, replaced = links.merge_groups(new_labels, groups)
        probabilities = probabilities[replaced]
        outdated = np.flatnonzero((np.bincount(new_labels) > 1)[links.pairs].any(1))

    np.multiply.at(confidences, links.pairs, 1 - probabilities[:, None])
    pairs, pair_probabilities = _list_memberships(labels, memberships, links, probabilities)
    return Association(components, labels, confidences, pairs, pair_probabilities)


def _select_merges(links: Links, probabilities: np.ndarray, group_count: int) -> np.ndarray:
    best = np.zeros(group_count)
    np.maximum.at(best, links.pairs, probabilities[:, None])
    is_best = best[links.pairs] == probabilities[:, None]
    return np.flatnonzero(
        (is_best.all(1) & (probabilities > MERGE_PROBABILITY))
        | (is_best.any(1) & (probabilities > CONFIDENT_PROBABILITY))
    )


def _list_memberships(
    labels: np.ndarray, memberships: np.ndarray, links: Links, probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return (galaxy, component) pairs, sorted by galaxy, and the probability that each is a member."""
    is_possible = probabilities > MIN_MEMBERSHIP
    galaxies, others = np.concatenate([links.pairs[is_possible], links.pairs[is_possible, ::-1]]).T
    counts, order = np.bincount(labels), np.argsort(labels, kind="stable")
    rows = np.repeat(np.arange(len(others)), counts[others])
    members = order[expand_ranges((counts.cumsum() - counts)[others], counts[others])]
    pairs = np.concatenate(
        [np.stack([labels, np.arange(len(labels))], 1), np.stack([galaxies[rows], members], 1)]
    )
    outside = np.tile(probabilities[is_possible].clip(max=MERGE_PROBABILITY), 2)[rows]
    order = np.argsort(pairs[:, 0], kind="stable")
    return pairs[order], np.concatenate([memberships, outside])[order]
