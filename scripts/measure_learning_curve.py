"""Print how a new scheme's scores depend on its number of labels, as docs/schemes.md reports them.

    python scripts/measure_learning_curve.py

The task is one that the trunk was not trained for: whether a MiraBest galaxy's redshift is above the median.
"""

import numpy as np

import bnnrg
from bnnrg.datasets.splitting import concatenate_datasets

LABEL_COUNTS = 20, 50, 100, 200, 500


def read_redshifts(data: bnnrg.Dataset) -> np.ndarray:
    """Return the redshifts, which are part of MiraBest's file names."""
    return np.array([float(name.split("_")[-2]) for name in data.ids])


def main() -> None:
    """Fit nested random subsets of the training galaxies, and score each on galaxies outside all of them."""
    splits = bnnrg.datasets.mirabest()
    pool = concatenate_datasets(splits.train, splits.validation)
    pool = pool[np.random.default_rng(0).permutation(len(pool))]
    median = np.median(read_redshifts(pool))
    train, test = (
        bnnrg.Dataset(part.images, (read_redshifts(part) > median).astype(int), ("near", "far"))
        for part in (pool, concatenate_datasets(pool[max(LABEL_COUNTS) :], splits.test))
    )
    print(f"Redshift above {median:.3f}; {len(test)} held-out galaxies")
    print("Labels  Trunk   Error  NLL    Cross-validated NLL")
    for count in LABEL_COUNTS:
        posterior = bnnrg.fit_scheme(train[:count])
        probs = posterior.predict(test).probs[np.arange(len(test)), test.get_labels()]
        trunk = "tuned" if posterior.scheme_definitions[posterior.scheme].trunk else "shared"
        print(
            f"{count:<8}{trunk:<8}{np.mean(probs < 0.5):<7.1%}{-np.log(probs).mean():<7.3f}"
            f"{-np.log(posterior.conformal.probs).mean():.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
