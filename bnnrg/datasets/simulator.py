"""Simulated FRI and FRII galaxies, for tests and for a demo without MiraBest.

They are sums of Gaussians, and are easier to classify than real galaxies. Scores measured on them do not
apply to real data.
"""

import numpy as np
from scipy.ndimage import gaussian_filter

from bnnrg.datasets.dataset import Dataset, Splits, split_off_validation
from bnnrg.images.preprocessing import (
    BEAM_ARCSEC,
    CUTOUT_SIZE,
    FWHM_PER_SIGMA,
    PIXEL_ARCSEC,
    STAMP_SIZE,
    preprocess,
)

DATASET_NAME = "simulated galaxies"
BEAM_SIGMA_PIXELS = BEAM_ARCSEC / PIXEL_ARCSEC / FWHM_PER_SIGMA


def simulate(count: int, seed: int = 0) -> Dataset:
    """Simulate galaxies, and apply MiraBest's preprocessing.

    Parameters
    ----------
    count
        Number of galaxies.
    seed
        Random seed of the galaxies and their noise.

    Returns
    -------
    Dataset
        Labelled stamps, alternately FRI and FRII.
    """
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 2
    images = np.zeros((count, STAMP_SIZE, STAMP_SIZE), np.uint8)
    for row, label in enumerate(labels):
        images[row] = preprocess(_render_cutout(_sample_components(rng, is_edge_brightened=label == 1), rng))
    return Dataset(images, labels, ids=[f"simulated-{seed}-{row}" for row in range(count)], name=DATASET_NAME)


def simulated(seed: int = 0, train: int = 729, test: int = 104) -> Splits:
    """Create splits of simulated galaxies, by default with MiraBest's sizes.

    Parameters
    ----------
    seed
        Random seed of the validation split. The galaxies do not depend on it.
    train
        Number of galaxies in the training and validation splits together.
    test
        Number of galaxies in the test split.

    Returns
    -------
    Splits
        The training, validation and test galaxies.
    """
    galaxies = simulate(train + test)
    source = "simulated" if (train, test) == (729, 104) else None
    return Splits(*split_off_validation(galaxies[:train], seed), galaxies[train:], source, seed)


def get_notices(data_name: str) -> list[str]:
    """Return the warnings to show with results on the data set named ``data_name``."""
    warning = "These are SIMULATED galaxies, not MiraBest. The scores say nothing about real galaxies."
    return [warning] if data_name == DATASET_NAME else []


def _sample_components(rng: np.random.Generator, is_edge_brightened: bool) -> np.ndarray:
    """Return a row (y, x, sigma, peak brightness) for each circular Gaussian, in pixels from the core."""
    mean_length = np.exp(rng.uniform(np.log(7), np.log(50)))
    direction, curvature = rng.uniform(0, 2 * np.pi), rng.normal(0, 0.12 if is_edge_brightened else 0.5)
    rows = [(0.0, 0.0, 0.0, rng.lognormal(-1.5 if is_edge_brightened else 0.0, 0.8))]
    for sign in (-1, 1):
        length, brightness = mean_length * rng.uniform(0.7, 1.2), rng.lognormal(0, 0.4)
        # Positions along the arm, as fractions of its length.
        jet, lobe = np.linspace(0.08, 1, 14), rng.uniform(0.5, 0.95, 4)
        if is_edge_brightened:
            hot_spot = np.ones(1), 0.8, rng.lognormal(-0.3, 0.7)
            structures: list[tuple] = [(jet, 0.3, 0.01), (lobe, 0.12 * length, 0.1 * lobe), hot_spot]
        else:
            decay = np.exp(-jet / rng.uniform(0.25, 1.0))
            structures = [(jet, 0.3 + 0.12 * length * jet, 0.3 * decay), (lobe, 0.2 * length, 0.015)]
        for fractions, sigmas, peaks in (np.broadcast_arrays(*structure) for structure in structures):
            angles, radii = direction + sign * curvature * fractions, sign * length * fractions
            rows += zip(
                radii * np.sin(angles), radii * np.cos(angles), sigmas, brightness * peaks, strict=True
            )
    return np.array(rows)


def _render_cutout(components: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the components convolved with FIRST's beam, plus beam-correlated noise of unit variance."""
    y, x, sigmas, peaks = components.T
    offsets = np.arange(CUTOUT_SIZE)[:, None] - (CUTOUT_SIZE - 1) / 2
    y_profiles, x_profiles = (
        np.exp(-((offsets - centres) ** 2) / (2 * (sigmas**2 + BEAM_SIGMA_PIXELS**2))) for centres in (y, x)
    )
    signal = (y_profiles * peaks) @ x_profiles.T
    noise = gaussian_filter(rng.standard_normal(signal.shape, np.float32), BEAM_SIGMA_PIXELS / np.sqrt(2))
    signal_to_noise = np.exp(rng.uniform(np.log(10), np.log(300)))
    return signal / signal.max() * signal_to_noise + noise / noise.std()
