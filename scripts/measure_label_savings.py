"""Measure how many labels the selection of ``review`` saves over random selection, on real labels.

    python scripts/measure_label_savings.py [--repeats N]

Each repeat sets aside a third of a scheme's held-out galaxies for scoring, and reveals the catalogue's labels
of the others in rounds. After each round, a logistic regression on the trunk's features stands in for the new
head. The first round is random, and the later ones use the defaults of ``review``, with its random fifth.
"""

import numpy as np
import typer
from astropy.table import Table
from sklearn.isotonic import isotonic_regression
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

import bnnrg
from bnnrg import cli
from bnnrg.galaxies.schemes import ValidationSet
from bnnrg.labelling.selection import select_galaxies
from bnnrg.survey.galaxy_rows import GalaxyRows

ROUND_SIZE, ROUND_COUNT = 20, 20
RANDOM_LABEL_COUNTS = 100, 200, 400
PRIOR_PRECISION = 20
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def compute_learning_curve(validation: ValidationSet, random_fraction: float, seed: int) -> list[float]:
    """Return the error on the galaxies that were set aside, after each round."""
    features, labels = scale(validation.features.astype(float)), validation.labels
    test, pool = np.split(np.random.default_rng(seed).permutation(len(labels)), [len(labels) // 3])
    table, rows = (
        Table({"bnn_size": validation.sizes[pool], "bnn_snr": validation.peak_snr[pool]}),
        np.arange(len(pool)),
    )
    is_labelled, errors = rows < ROUND_SIZE, []
    for round_index in range(ROUND_COUNT):
        head = LogisticRegression(alpha=PRIOR_PRECISION).fit(
            features[pool[is_labelled]], labels[pool[is_labelled]]
        )
        errors.append(1 - head.score(features[test], labels[test]))
        galaxies = GalaxyRows(
            tuple(map(str, head.classes_)), rows, head.predict_proba(features[pool]), rows, {}
        )
        round_seed = seed * ROUND_COUNT + round_index
        is_labelled[
            list(
                select_galaxies(
                    table, galaxies, is_labelled, ROUND_SIZE, "margin", random_fraction, round_seed, False
                )
            )
        ] = True
    return errors


@app.command()
def measure_savings(repeats: int = 40, seed: int = 100) -> None:
    """Print the number of selected labels that reach the error of each number of random labels."""
    posterior, counts = bnnrg.pretrained("survey"), ROUND_SIZE * (1 + np.arange(ROUND_COUNT))
    print("| Scheme | Random labels | Their error (%) | Selected labels for that error | Ratio |")
    print("|---" * 5 + "|")
    for scheme in posterior.schemes:
        validation = posterior.select_scheme(scheme).validation
        random_errors, selected_errors = (
            isotonic_regression(
                np.mean([compute_learning_curve(validation, fraction, seed + i) for i in range(repeats)], 0),
                increasing=False,
            )
            for fraction in (1, 0.2)
        )
        for count in RANDOM_LABEL_COUNTS:
            error = np.interp(count, counts, random_errors)
            needed = np.interp(-error, -selected_errors, counts, right=np.nan)
            print(f"| `{scheme}` | {count} | {100 * error:.1f} | {needed:.0f} | {needed / count:.2f} |")


if __name__ == "__main__":
    cli.run_application(app)
