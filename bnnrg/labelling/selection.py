"""Selection of the galaxies whose labels would be most informative, and that are unlike each other."""

from collections.abc import Callable

import numpy as np
from astropy.table import Table
from scipy.spatial import KDTree

from bnnrg.errors import InputError, get_option
from bnnrg.settings import check_count, check_seed
from bnnrg.survey.galaxy_rows import GalaxyRows, read_floats, read_texts
from bnnrg.survey.grades import RELIABLE, SIDELOBE, SMALL
from bnnrg.survey.tables import RANDOM_CRITERION, read_flag

RANKINGS: dict[str, Callable[[Table, GalaxyRows], np.ndarray]] = {
    "margin": lambda _, galaxies: -np.diff(np.sort(galaxies.probabilities))[:, -1],
    "entropy": lambda table, galaxies: read_floats(table, "bnn_entropy")[galaxies.rows],
    "mutual_information": lambda table, galaxies: read_floats(table, "bnn_mutual_information")[galaxies.rows],
    "shift": lambda table, galaxies: -read_floats(table, "bnn_shift_pvalue")[galaxies.rows],
}
"""For each criterion, the function that scores the galaxies. A high score is informative."""
MAX_GALAXY_COUNT = 2000
CANDIDATE_RATIO = 3
"""The galaxies are chosen from this many times their number of the highest-ranking ones."""
DESCRIPTOR_COLUMNS = "snr", "size", "island_count", "p_bent", "shift_pvalue", "mutual_information"
UNINFORMATIVE_GRADES = SMALL, SIDELOBE
"""A person cannot tell these galaxies' classes either, so they rank last."""


def select_galaxies(
    table: Table,
    galaxies: GalaxyRows,
    is_labelled: np.ndarray,
    count: int,
    criterion: str,
    random_fraction: float,
    seed: int,
    only_clean: bool,
) -> dict[int, str]:
    """Return the criterion that selected each galaxy, by its index, in the order in which to show them.

    The random sample is drawn first, to be unbiased, and is spread over the order at random.
    """
    check_count("count", count, maximum=MAX_GALAXY_COUNT)
    check_seed(seed)
    compute_scores = get_option("ranking", criterion := criterion.lower().replace("-", "_"), RANKINGS)
    if not 0 <= random_fraction <= 1:
        raise InputError(f"random_share must be from 0 to 1, not {random_fraction}")
    grades, is_available = read_texts(table, "bnn_grade")[galaxies.rows], ~is_labelled
    if only_clean:
        is_available &= (
            read_flag(table, "clean")[galaxies.rows] if "bnn_clean" in table.colnames else grades == RELIABLE
        )
    if not is_available.any():
        qualifier = " that is not labelled yet" if is_labelled.any() else ""
        raise InputError(f"the table has no {'clean' if only_clean else 'classified'} source{qualifier}")
    generator, count = np.random.default_rng(seed), min(count, int(is_available.sum()))
    random_indices = generator.choice(
        np.flatnonzero(is_available), round(random_fraction * count), replace=False
    )
    is_available[random_indices] = False

    is_uninformative = np.isin(grades.tolist(), UNINFORMATIVE_GRADES)
    ranking = np.lexsort((-compute_scores(table, galaxies), is_uninformative))
    ranking, ranked_count = ranking[is_available[ranking]], count - len(random_indices)
    candidate_count = max(
        min(CANDIDATE_RATIO * ranked_count, np.sum(~is_uninformative[ranking])), ranked_count
    )
    candidates, descriptors = ranking[:candidate_count], _compute_descriptors(table, galaxies)
    chosen = choose_diverse_points(descriptors[candidates], descriptors[is_labelled], ranked_count)

    is_random, indices = generator.permutation(count) < len(random_indices), np.empty(count, int)
    indices[is_random], indices[~is_random] = random_indices, candidates[chosen]
    return dict(zip(indices.tolist(), np.where(is_random, RANDOM_CRITERION, criterion).tolist(), strict=True))


def choose_diverse_points(points: np.ndarray, known_points: np.ndarray, count: int) -> list[int]:
    """Return the indices of ``count`` of ``points``, which are sorted from the most informative.

    Each in turn maximises its distance from the nearest chosen or known point, times a weight that falls
    linearly with its rank.
    """
    weights = 1 - np.arange(len(points)) / max(len(points), 1)
    distances = np.full(len(points), np.finfo(float).max)
    if len(known_points):
        distances = KDTree(known_points).query(points)[0]
    chosen: list[int] = []
    for _ in range(count):
        chosen.append(index := int(np.argmax(weights * distances)))
        distances = np.minimum(distances, np.linalg.norm(points - points[index], axis=1))
        distances[index] = -np.inf
    return chosen


def _compute_descriptors(table: Table, galaxies: GalaxyRows) -> np.ndarray:
    """Return the standardised logarithms (galaxy, descriptor) of what the table says of each shape."""
    columns = [read_floats(table, f"bnn_{name}")[galaxies.rows] for name in DESCRIPTOR_COLUMNS]
    values = np.ma.log(np.ma.masked_invalid(np.column_stack([galaxies.probabilities, *columns])) + 0.01)
    return np.ma.filled((values - values.mean(0)) / values.std(0), 0)
