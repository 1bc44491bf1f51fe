"""Training rows: random distortions of labelled galaxies, as the arguments of ``GalaxyModel``."""

from dataclasses import dataclass, replace

import numpy as np

from bnnrg.galaxies.clouds import NOMINAL_MEMBERSHIP, Clouds, iterate_clouds
from bnnrg.galaxies.results import Association
from bnnrg.galaxies.views import build_views


@dataclass(frozen=True, eq=False)
class Targets:
    """What is known of some galaxies."""

    galaxy_indices: np.ndarray
    hosts: np.ndarray
    """(galaxy, 2): the row and column, or NaN."""
    bent: np.ndarray
    """1 for bent, -1 for straight, 0 for not known."""
    class_masks: list[np.ndarray]
    """For each scheme, (galaxy, class): whether the label allows that class."""
    strengths: np.ndarray
    """How much each may be distorted. A point source tolerates less than 1 without changing its class."""


def build_training_rows(
    association: Association, targets: Targets, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the arguments of ``GalaxyModel``, with a row for each of ``targets`` in the same order."""
    parts, all_rows, count = [], [], len(targets.galaxy_indices)
    min_memberships = np.where(rng.random(count) < 0.5, NOMINAL_MEMBERSHIP, rng.random(count))
    for rows, origins, clouds in iterate_clouds(association, targets.galaxy_indices, min_memberships):
        offsets = (targets.hosts[rows] - origins) @ association.islands.beam_transform @ [1, 1j]
        clouds, offsets = distort_clouds(clouds, offsets[:, None], targets.strengths[rows, None], rng)
        parts.append([array.astype(np.float16) for array in build_views(clouds, offsets)[0]])
        all_rows.append(rows)
    order = np.argsort(np.concatenate(all_rows))
    arrays = [np.concatenate(columns)[order] for columns in zip(*parts, strict=True)]
    return [*arrays, targets.bent.astype(np.float32), *targets.class_masks]


def distort_clouds(
    clouds: Clouds, hosts: np.ndarray, strengths: np.ndarray, rng: np.random.Generator
) -> tuple[Clouds, np.ndarray]:
    """Return ``clouds`` and ``hosts`` with a random stretch, gradient, contrast and noise."""
    shape = len(hosts), 1

    def sample_uniform(limit: float) -> np.ndarray:
        return (limit * strengths * rng.uniform(-1, 1, shape)).astype(np.float32)

    def sample_direction() -> np.ndarray:
        return np.exp(2j * np.pi * rng.random(shape)).astype(np.complex64)

    zoom, shear = np.exp(sample_uniform(0.12)), sample_uniform(0.12) * sample_direction()
    positions, hosts = (zoom * (points + shear * points.conj()) for points in (clouds.positions, hosts))
    radii = (np.abs(positions) * (clouds.snr > 0)).max(1, keepdims=True) + 1
    gradients = sample_uniform(0.9) * (positions * sample_direction()).real / radii
    snr = 3 * (clouds.snr / 3) ** np.exp(sample_uniform(0.15)) * np.exp(gradients.clip(-1, 1))
    clouds = replace(clouds, positions=positions, snr=snr, areas=clouds.areas * zoom**2)
    amplitudes = rng.uniform(-0.5, 1.3, shape).clip(0, 1).astype(np.float32)
    return clouds.add_noise(positions + 64 * rng.random(shape) * sample_direction(), amplitudes), hosts
