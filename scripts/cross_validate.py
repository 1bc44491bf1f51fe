"""Cross-validate the default classifier on MiraBest's 729 training galaxies. The test set is not used.

    python scripts/cross_validate.py [--out DIR] [--set NAME=VALUE]...

The posterior of each completed fold is stored in DIR, and an interrupted fold resumes.
"""

from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

import bnnrg
from bnnrg import cli, metrics
from bnnrg.classifier.augmentation import rotate_randomly
from bnnrg.cli.assignments import parse_assignments
from bnnrg.survey.run_settings import PAIRED_DRAWS

FOLD_COUNT = 5
CONFORMAL_SPLIT_COUNT = 2000
UNCERTAIN_SOURCE_COUNT = 32
PREDICTION_SEED_COUNT = 30
ROTATION_COUNT = 4
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def run_cross_validation(
    output_directory: Annotated[Path, typer.Option("--out")] = Path("cross-validation"),
    seed: int = 0,
    assignments: Annotated[list[str] | None, typer.Option("--set", metavar="NAME=VALUE")] = None,
) -> None:
    """Fit each fold, and print the out-of-fold scores, rotation stability and conformal coverage."""
    splits, settings = bnnrg.datasets.mirabest(), parse_assignments(assignments or [])
    images = np.concatenate([splits.train.images, splits.validation.images])
    labels: Any = np.concatenate([splits.train.get_labels(), splits.validation.get_labels()])
    rng = np.random.default_rng(seed)
    flipped_images: Any = np.where(rng.random((len(images), 1, 1)) < 0.5, images[:, ::-1], images)
    keys = jax.random.split(jax.random.PRNGKey(seed), ROTATION_COUNT)
    rotated_copies = [np.asarray(rotate_randomly(key, flipped_images)) for key in keys]

    logits: Any = np.empty((200, len(labels), 2), np.float32)
    rotated_classes = np.empty((ROTATION_COUNT, len(labels)), int)
    model, monte_carlo_error = bnnrg.Classifier(), 0.0
    for fold_index, test_indices in enumerate(np.array_split(rng.permutation(len(labels)), FOLD_COUNT)):
        train_indices = np.setdiff1d(np.arange(len(labels)), test_indices)
        file_stem = "_".join([f"seed{seed}", f"fold{fold_index}", *sorted(assignments or [])])
        if not (posterior_path := output_directory / f"{file_stem}.h5").exists():
            training_data = images[train_indices], labels[train_indices]
            bnnrg.fit(
                model, training_data, seed=FOLD_COUNT * seed + fold_index, out=posterior_path, **settings
            )
        posterior = bnnrg.load(posterior_path, model)
        prediction = posterior.predict(images[test_indices])
        logits[:, test_indices] = prediction.logits
        # The sources with the highest mutual information have the largest Monte Carlo error.
        uncertain_indices = test_indices[np.argsort(-prediction.mutual_information)[:UNCERTAIN_SOURCE_COUNT]]
        probs_by_seed = [
            posterior.predict(images[uncertain_indices], PAIRED_DRAWS, prediction_seed).probs
            for prediction_seed in range(PREDICTION_SEED_COUNT)
        ]
        monte_carlo_error = max(monte_carlo_error, np.std(probs_by_seed, 0, ddof=1).max())
        rotated_classes[:, test_indices] = [
            posterior.predict(rotated_images[test_indices], PAIRED_DRAWS).labels
            for rotated_images in rotated_copies
        ]

    probs: Any = np.asarray(metrics.predictive_probs(logits))
    print(
        f"Error {metrics.error(probs, labels):.2%}, NLL {metrics.nll(probs, labels):.3f}, "
        f"ECE {metrics.ece(probs, labels):.2%}, UCE {metrics.uce(logits, labels):.2%}"
    )
    print(f"Classes changed by a random rotation and flip: {np.mean(rotated_classes != probs.argmax(1)):.2%}")
    print(f"Monte Carlo error of a probability from {PAIRED_DRAWS} draws: at most {monte_carlo_error:.3f}")
    fractions, errors = metrics.error_by_coverage(probs, labels)
    for fraction in 0.5, 0.8, 0.9:
        print(
            f"Error among the most confident {fraction:.0%}: {errors[fractions.searchsorted(fraction)]:.2%}"
        )
    for coverage in 0.9, 0.95, 0.98:
        fri_coverage, frii_coverage, singleton_fraction = np.mean(
            [_measure_coverage(probs, labels, coverage, rng) for _ in range(CONFORMAL_SPLIT_COUNT)], 0
        )
        print(
            f"Sets at {coverage}: FRI covered {fri_coverage:.1%}, FRII {frii_coverage:.1%}; "
            f"one class in {singleton_fraction:.1%}"
        )


def _measure_coverage(
    probs: np.ndarray, labels: np.ndarray, coverage: float, rng: np.random.Generator
) -> list[float]:
    """Calibrate on a random fold. Return the remainder's per-class coverage and singleton fraction."""
    calibration_indices, test_indices = np.split(rng.permutation(len(labels)), [len(labels) // FOLD_COUNT])
    calibration_labels = labels[calibration_indices]
    prediction_sets = metrics.compute_conformal_sets(
        probs[test_indices], probs[calibration_indices, calibration_labels], calibration_labels, coverage
    )
    return [
        *(prediction_sets[labels[test_indices] == label, label].mean() for label in (0, 1)),
        np.mean(prediction_sets.sum(1) == 1),
    ]


if __name__ == "__main__":
    cli.run_application(app)
