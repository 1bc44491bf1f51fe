"""Chart cross-validated NLL against temperature, on MiraBest's 729 training galaxies.

    python scripts/chart_temperature.py [--out DIR] [--folds N] [--steps N] [--temperatures T...]

It fits PolarNet by iVON with each covariance and by SGHMC, with and without augmentation, for the same
number of minibatch steps. Each fold's result is stored in DIR, so the same command resumes, and one with more
folds or temperatures adds to it. It prints a Markdown table, and draws DIR/temperature.png.
"""

import argparse
import json
import time
import warnings
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import bnnrg
from bnnrg.classifier.defaults import BATCH_SIZE
from bnnrg.storage import write_text

FOLD_COUNT, DRAW_COUNT, CYCLE_STEPS = 5, 64, 100
METHOD_LABELS = {"diagonal": "iVON, diagonal", "kronecker": "iVON, Kronecker", "sghmc": "SGHMC"}
AUGMENTATION_LABELS = {True: "With augmentation", False: "Without augmentation"}

type Scores = dict[tuple[str, bool, float], np.ndarray]
"""The held-out galaxies' negative log likelihoods, by method, augmentation and temperature."""


def build_method(name: str, step_count: int, row_count: int) -> Any:
    """Return the method ``name`` with a budget of ``step_count`` minibatches."""
    if name != "sghmc":
        epochs = step_count // -(-row_count // BATCH_SIZE)
        # These suit the batch size that iVON shares with the sampler.
        return bnnrg.IVON(covariance=name, epochs=epochs, batch_size=BATCH_SIZE, learning_rate=0.025, b1=0.9)
    cycle_count = step_count // CYCLE_STEPS
    return bnnrg.SGHMC(
        chains=1, steps=CYCLE_STEPS, warmup=cycle_count // 3, draws=cycle_count - cycle_count // 3
    )


def score_fold(path: Path, name: str, fold_index: int, step_count: int, **settings: Any) -> np.ndarray:
    """Return the negative log likelihoods of one fold's galaxies, from ``path`` or else from a new fit."""
    if not path.exists():
        splits = bnnrg.datasets.mirabest()
        images = np.concatenate([splits.train.images, splits.validation.images])
        labels = np.concatenate([splits.train.get_labels(), splits.validation.get_labels()])
        held_out = np.array_split(np.random.default_rng(0).permutation(len(labels)), FOLD_COUNT)[fold_index]
        # Every fold trains on as many rows, so that all can share their compiled code.
        rows = np.setdiff1d(np.arange(len(labels)), held_out)[: len(labels) * (FOLD_COUNT - 1) // FOLD_COUNT]
        start_time, method = time.process_time(), build_method(name, step_count, len(rows))
        posterior = bnnrg.fit(
            bnnrg.Classifier(), (images[rows], labels[rows]), method, seed=fold_index, **settings
        )
        cpu_seconds = time.process_time() - start_time
        probs = posterior.predict(images[held_out], DRAW_COUNT).probs[
            np.arange(len(held_out)), labels[held_out]
        ]
        write_text(path, json.dumps({"probs": probs.tolist(), "cpu_seconds": cpu_seconds}))
    return -np.log(np.clip(json.loads(path.read_text())["probs"], np.finfo(np.float32).tiny, 1))


def plot_scores(scores: Scores, path: Path) -> None:
    """Draw the mean NLL and its standard error over the galaxies."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    titles = {key: title for key, title in AUGMENTATION_LABELS.items() if any(key == k[1] for k in scores)}
    panels = figure.subplots(1, len(titles), sharey=True, squeeze=False)[0]
    for ax, (augment, title) in zip(panels, titles.items(), strict=True):
        for index, (name, label) in enumerate(METHOD_LABELS.items()):
            if temperatures := sorted(key[2] for key in scores if key[:2] == (name, augment)):
                terms = np.array([scores[name, augment, temperature] for temperature in temperatures])
                positions, errors = (
                    np.array(temperatures) * 1.08 ** (index - 1),
                    terms.std(1) / terms.shape[1] ** 0.5,
                )
                ax.errorbar(positions, terms.mean(1), errors, marker="os^"[index], capsize=2, label=label)
        ax.set(xscale="log", xlabel="Temperature", title=title)
    panels[0].set_ylabel("Held-out NLL")
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=120)


def main() -> None:
    """Fit what is missing, and then print and draw the scores."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("temperature-chart"))
    parser.add_argument("--folds", type=int, choices=range(1, FOLD_COUNT + 1), default=FOLD_COUNT)
    parser.add_argument("--steps", type=int, default=7200)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.002, 0.02, 0.2, 1.0])
    parser.add_argument("--methods", nargs="+", choices=METHOD_LABELS, default=list(METHOD_LABELS))
    parser.add_argument("--augment", nargs="+", choices=["yes", "no"], default=["yes", "no"])
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", bnnrg.ConvergenceWarning)

    scores: Scores = {}
    print("| Method | Augmentation |", " | ".join(f"T = {value:g}" for value in options.temperatures), "|")
    print("|---" * (2 + len(options.temperatures)) + "|")
    for augment, name in product([value == "yes" for value in options.augment], options.methods):
        cells = []
        for temperature in options.temperatures:
            stem, settings = (
                f"{name}_{augment}_{temperature:g}_{options.steps}",
                {"temperature": temperature, "augment": augment},
            )
            terms = scores[name, augment, temperature] = np.concatenate(
                [
                    score_fold(options.out / f"{stem}_{index}.json", name, index, options.steps, **settings)
                    for index in range(options.folds)
                ]
            )
            cells.append(f"{terms.mean():.3f} ({np.mean(terms > np.log(2)):.1%})")
        print(f"| {METHOD_LABELS[name]} | {'yes' if augment else 'no'} |", " | ".join(cells), "|", flush=True)
    plot_scores(scores, options.out / "temperature.png")


if __name__ == "__main__":
    main()
