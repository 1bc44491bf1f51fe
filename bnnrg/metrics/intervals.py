"""95% confidence intervals of the scores, for the sampling of the galaxies.

They come from the Bayesian bootstrap with one extra, fictitious source in each class: a confident mistake
for an upper bound, and a perfect prediction for a lower one. For an error rate that is the Clopper-Pearson
interval. Unlike the ordinary bootstrap, it keeps its coverage when a sample holds few mistakes or none.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import betaincinv, stdtrit

TAIL = 0.025
RESAMPLE_COUNT = 2000
WEIGHTS_PER_BLOCK = 2**22

type Interval = tuple[float, float]


def compute_error_interval(error_count: int, source_count: int) -> Interval:
    """Return the Clopper-Pearson interval of an error rate."""
    correct_count = source_count - error_count
    return (
        float(betaincinv(error_count, correct_count + 1, TAIL)) if error_count else 0.0,
        float(betaincinv(error_count + 1, correct_count, 1 - TAIL)) if correct_count else 1.0,
    )


def compute_balanced_error_interval(error_counts: np.ndarray, source_counts: np.ndarray) -> Interval:
    """Return the interval of the mean error rate of the classes with these counts."""
    rng, shape = np.random.default_rng(0), (2 * RESAMPLE_COUNT, len(error_counts))
    wrong, correct, extra = (
        rng.gamma(counts, size=shape) for counts in (error_counts, source_counts - error_counts, 1)
    )
    total = wrong + correct + extra
    return _get_bounds((wrong / total).mean(1), ((wrong + extra) / total).mean(1))


def compute_mean_interval(losses: np.ndarray, max_loss: float) -> Interval:
    """Return the interval of the mean of ``losses``, where a confident mistake is ``max_loss``."""
    means, extra_weights = _resample_means(losses[:, None])
    return _get_bounds(means[:, 0], means[:, 0] + extra_weights * max(max_loss, losses.max()))


def compute_paired_interval(differences: np.ndarray, max_difference: float) -> tuple[float, Interval]:
    """Return the mean of two methods' ``differences`` (seed, source), and its interval. NaN is missing.

    With several seeds, the interval includes the error of the mean over seeds, from Student's t.
    """
    source_means, seed_means = np.nanmean(differences, 0), np.nanmean(differences, 1)
    means, extra_weights = _resample_means(source_means[:, None])
    draws, margins = means[:, 0], extra_weights * max(max_difference, np.abs(source_means).max())
    if (seed_count := len(seed_means)) > 1:
        quantiles = stdtrit(seed_count - 1, (np.arange(RESAMPLE_COUNT) + 0.5) / RESAMPLE_COUNT)
        draws = draws + quantiles * seed_means.std(ddof=1) / seed_count**0.5
    return float(source_means.mean()), _get_bounds(draws - margins, draws + margins)


def compute_calibration_interval(differences: np.ndarray, max_difference: float) -> Interval:
    """Return the interval of a binned calibration error.

    ``differences`` (source, bin) is predicted minus observed in each source's own bin, and 0 in the others.
    """
    means, extra_weights = _resample_means(differences)
    # Noise inflates a sum of absolute values, by at most the sum of the bins' absolute deviations.
    deviations = np.abs(means - differences.mean(0)).sum(1) + extra_weights * max_difference
    lower = np.abs(differences.mean(0)).sum() - deviations
    return _get_bounds(lower.clip(0), np.abs(means).sum(1) + extra_weights * max_difference)


def _resample_means(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return Dirichlet-weighted sums (resample, column) of the rows, and the weight left for one more row."""

    def iterate_blocks() -> Iterator[np.ndarray]:
        rng, block_size = np.random.default_rng(0), max(WEIGHTS_PER_BLOCK // len(values), 1)
        for start in range(0, RESAMPLE_COUNT, block_size):
            weights = rng.standard_exponential((min(block_size, RESAMPLE_COUNT - start), len(values) + 1))
            yield np.c_[weights[:, 1:] @ values, weights[:, 0]] / weights.sum(1, keepdims=True)

    resamples = np.concatenate(list(iterate_blocks()))
    return resamples[:, :-1], resamples[:, -1]


def _get_bounds(lower_draws: np.ndarray, upper_draws: np.ndarray) -> Interval:
    return float(np.quantile(lower_draws, TAIL)), float(np.quantile(upper_draws, 1 - TAIL))
