"""Adapt the pretrained posterior to LOFAR's labels, and score it by five-fold cross-validation.

    BNNRG_DATA=/path/to/data python scripts/adapt_to_lofar.py [NAME=VALUE]...

The labels of ``lotss_dr1.h5`` are the automatic LoMorph classes (Mingo et al. 2019).
"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy.special import softmax

import bnnrg
from bnnrg import metrics
from bnnrg.cli.assignments import parse_assignments
from bnnrg.datasets.identity import GalaxyIdentities
from bnnrg.datasets.splitting import group_neighbours

FOLD_COUNT = 5


def main() -> None:
    """Print a Markdown table of the cross-validated scores."""
    with TemporaryDirectory() as directory:
        input_path, output_path = (
            Path(os.environ["BNNRG_DATA"]) / "lotss_dr1.h5",
            Path(directory) / "lofar.h5",
        )
        print(bnnrg.cutouts(input_path, label="labels", class_names=["FRI", "FRII"], out=output_path))
        data = bnnrg.datasets.read_set(output_path)
    labels: Any = data.get_labels()
    groups = group_neighbours(data, GalaxyIdentities.from_dataset(data))
    # Groups are sorted by class and assigned round-robin, which stratifies the folds.
    group_order = np.argsort(np.bincount(groups, labels) > 0, kind="stable")
    fold_indices = (np.argsort(group_order) % FOLD_COUNT)[groups]

    pretrained = bnnrg.pretrained()
    adapted_logits = np.empty((200, len(data), 2))
    for fold in range(FOLD_COUNT):
        is_held_out = fold_indices == fold
        posterior = bnnrg.fit(
            pretrained.model,
            data[~is_held_out],
            start=pretrained,
            seed=fold,
            **parse_assignments(sys.argv[1:]),
        )
        adapted_logits[:, is_held_out] = posterior.predict(data[is_held_out]).logits

    class_fractions, pretrained_logits = np.bincount(labels) / len(labels), pretrained.predict(data).logits
    logits_by_name = {
        "Pretrained": pretrained_logits,
        "Pretrained, with the set's class prior": pretrained_logits
        + np.log(class_fractions / pretrained.provenance.class_counts),
        "Adapted": adapted_logits,
        "Adapted, with an even class prior": adapted_logits - np.log(class_fractions),
        "The class shares alone": np.log(class_fractions) + 0 * pretrained_logits,
    }
    print("| Posterior | Balanced error (%) | Error (%) | NLL |\n|---|---|---|---|")
    for name, logits in logits_by_name.items():
        probabilities = softmax(logits, -1).mean(0)
        errors = (
            f"{100 * score(probabilities, labels):.1f}" for score in (metrics.balanced_error, metrics.error)
        )
        print("|", " | ".join([name, *errors, f"{metrics.nll(probabilities, labels):.3f}"]), "|")


if __name__ == "__main__":
    main()
