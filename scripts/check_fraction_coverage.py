"""Measure how often the 90% intervals of class fractions hold the truth, on real held-out galaxies.

    python scripts/check_fraction_coverage.py [--repeats N]

Each trial divides the survey posterior's held-out galaxies in two. One part gives the error rates. The other
is resampled to a known fraction of FRII, with FRI and compact galaxies in the ratio 2:1 for the remainder.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np
import typer
from astropy.table import Table

import bnnrg
from bnnrg import cli
from bnnrg.galaxies.schemes import ValidationSet
from bnnrg.survey.class_fractions_errors import ERRORS_KEY, HeldOutErrors, remove_beam

FRII_FRACTIONS = np.linspace(0.05, 0.95, 10)
GALAXY_COUNTS = 100, 1000, 100_000
WITHOUT_SIZES = "Random halves, without size or S/N"
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def iterate_splits(
    validation: ValidationSet, generator: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name of each kind of split, and a mask of the galaxies that give the error rates."""
    yield "Random halves", generator.random(len(validation.labels)) < 0.5
    yield WITHOUT_SIZES, generator.random(len(validation.labels)) < 0.5
    is_mirabest = validation.catalogue_names == "MiraBest"
    # MiraBest has no compact galaxies, so those are still halved.
    is_compact, is_in_half = validation.labels == 2, generator.random(len(is_mirabest)) < 0.5
    yield "Other catalogue", np.where(is_compact, is_in_half, is_mirabest == (generator.random() < 0.5))


def resample_table(
    galaxies: ValidationSet,
    class_names: tuple[str, ...],
    fractions: np.ndarray,
    count: int,
    generator: np.random.Generator,
) -> Table:
    """Return a classified table of ``count`` galaxies, drawn from a population with these ``fractions``."""
    weights = (fractions / np.bincount(galaxies.labels))[galaxies.labels]
    rows = generator.choice(len(weights), count, p=weights / weights.sum())
    columns = {f"bnn_p_{name}": galaxies.probs[rows, index] for index, name in enumerate(class_names)}
    sizes = remove_beam(galaxies.sizes, galaxies.peak_snr)[rows]
    return Table(
        columns | {"bnn_size": sizes, "bnn_beam": np.ones(count), "bnn_snr": galaxies.peak_snr[rows]}
    )


@app.command()
def check_coverage(repeats: int = 3, seed: int = 0) -> None:
    """Print the coverage, width and error of the estimates, and the error of counting the predictions."""
    posterior, generator = bnnrg.pretrained("survey"), np.random.default_rng(seed)
    validation, names = posterior.validation, posterior.class_names
    results: dict[tuple[str, int], list[list[float]]] = {}
    for _, count, frii_fraction in product(range(repeats), GALAXY_COUNTS, FRII_FRACTIONS):
        expected = np.array([2 * (1 - frii_fraction) / 3, frii_fraction, (1 - frii_fraction) / 3])
        for split_name, is_calibrating in iterate_splits(validation, generator):
            calibration, population = map(validation.select_galaxies, (is_calibrating, ~is_calibrating))
            table = resample_table(population, names, expected, count, generator)
            table.meta[ERRORS_KEY] = HeldOutErrors.from_validation_set(names, calibration).encode_json()
            table.remove_columns(["bnn_size", "bnn_snr"] if split_name == WITHOUT_SIZES else [])
            row = bnnrg.estimate_class_fractions(table)[0]
            mean, low, high = (
                np.array([row[name + suffix] for name in names]) for suffix in ("", "_low", "_high")
            )
            counted = np.mean(np.argmax([table[f"bnn_p_{name}"] for name in names], 0) == 1)
            is_covered, errors = (
                (low <= expected) & (expected <= high),
                np.abs(np.array([mean[1], counted]) - frii_fraction),
            )
            results.setdefault((split_name, count), []).append(
                [is_covered[1], is_covered.mean(), high[1] - low[1], *errors]
            )
    print(f"{len(validation.labels):,} galaxies; {repeats * len(FRII_FRACTIONS)} trials a row; values in %")
    print("| Split | Galaxies | FRII covered | All classes covered | Width | Error | Error of the count |")
    print("|---" * 7 + "|")
    for (split_name, count), values in sorted(results.items()):
        cells = (f"{100 * value:.{int(index > 1)}f}" for index, value in enumerate(np.mean(values, 0)))
        print(f"| {split_name} | {count:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    cli.run_application(app)
