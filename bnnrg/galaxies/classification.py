"""Monte Carlo prediction of galaxies' classes and hosts.

Each draw has its own weights, and sees one variant of a galaxy: with noise added, and with the components
that one plausible association gives it. The spread of the draws therefore holds all three uncertainties.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit

from bnnrg.galaxies.hosts import HostMixture, locate_hosts, match_hosts
from bnnrg.galaxies.networks import TrunkOutput, Weights, apply_dense, apply_trunk
from bnnrg.galaxies.results import GalaxyPrediction, GalaxySelection
from bnnrg.galaxies.variants import Variants, build_variants, concatenate_variants
from bnnrg.galaxies.views import MORPHOLOGY_FEATURES, Views

GALAXIES_PER_BLOCK, GALAXIES_PER_CHUNK = 64, 1024
"""The activations of a block fit in the cache, and a chunk bounds the memory of the variants."""
CERTAIN_PROBABILITY, CERTAIN_ASSOCIATION = 0.95, 0.9
"""One variant is enough for a galaxy that is this certainly compact in every member, and associated."""
VARIANTS_PER_BLOCK = 8


class Draws(NamedTuple):
    """Arrays (galaxy, draw, ...): the fields of ``HostMixture``, and the probabilities at each anchor."""

    weights: np.ndarray
    means: np.ndarray
    widths: np.ndarray
    directions: np.ndarray
    class_probabilities: np.ndarray
    bent_probabilities: np.ndarray


def classify_galaxies(
    selections: Sequence[GalaxySelection],
    weights: list[Weights],
    member_count: int,
    compact_index: int | None,
) -> GalaxyPrediction:
    """Return the prediction for the galaxies of all ``selections``, with a draw for each of ``weights``.

    The members alternate in ``weights``. ``compact_index`` is the class of point sources, if there is one.
    """
    owners = np.repeat(np.arange(len(selections)), [len(part.galaxy_indices) for part in selections])
    galaxy_indices, count = np.concatenate([part.galaxy_indices for part in selections]), len(owners)
    confidences = np.concatenate([part.association.probabilities[part.galaxy_indices] for part in selections])
    transforms = [part.association.islands.beam_transform for part in selections]
    trees = [
        None if part.hosts is None else KDTree(np.reshape(part.hosts, (-1, 2)) @ transform)
        for part, transform in zip(selections, transforms, strict=True)
    ]
    result = GalaxyPrediction(
        np.empty((len(weights), count, len(weights[0]["head.bias"])), np.float32),
        np.empty(count, np.float32),
        np.empty((count, 2)),
        np.empty(count, np.float32),
        np.empty(count, int),
        np.empty(count, np.float32),
        np.empty((count, len(MORPHOLOGY_FEATURES)), np.float32),
    )

    def split_by_owner(rows: np.ndarray) -> Iterator[tuple[int, slice]]:
        """Yield each selection that has some of the ascending ``rows``, and its slice of them."""
        indices, starts = np.unique(owners[rows], return_index=True)
        return zip(indices, map(slice, starts, [*starts[1:], None], strict=True), strict=True)

    def store_draws(rows: np.ndarray, origins: np.ndarray, draws: Draws, known_indices: np.ndarray) -> None:
        for owner, part in split_by_owner(rows):
            mixture, transform = HostMixture(*(array[part] for array in draws[:4])), transforms[owner]
            if (tree := trees[owner]) is None:
                estimate = locate_hosts(mixture)
            else:
                mixture, estimate = match_hosts(mixture, origins[part] @ transform, tree, known_indices[part])
            probabilities = (
                (mixture.weights[..., None] * draws.class_probabilities[part]).sum(2).swapaxes(0, 1)
            )
            targets, repeated = rows[part], np.arange(len(weights)) % len(probabilities)
            result.logits[:, targets] = np.log(probabilities.clip(1e-12))[repeated]
            result.bent_probabilities[targets] = (
                (mixture.weights * draws.bent_probabilities[part]).sum(2).mean(1)
            )
            offsets = np.stack([estimate.positions.real, estimate.positions.imag], 1)
            result.positions[targets] = origins[part] + offsets @ np.linalg.inv(transform)
            result.position_errors[targets], result.host_indices[targets] = estimate.errors, estimate.indices
            result.host_probabilities[targets] = estimate.probabilities

    def build_rows(rows: np.ndarray, variant_indices: np.ndarray, nominal: Variants | None) -> Variants:
        """Return a variant of each of the ascending ``rows``. All but the nominal have any known host."""
        known_hosts = np.full((len(rows), 2), np.nan)
        if nominal is not None:
            known_hosts = np.where(result.host_indices[rows, None] >= 0, result.positions[rows], np.nan)
        parts = [
            build_variants(
                selections[owner].association,
                galaxy_indices[rows[part]],
                known_hosts[part],
                variant_indices[part],
                nominal and nominal.select_rows(part),
            )
            for owner, part in split_by_owner(rows)
        ]
        return concatenate_variants(parts)

    has_candidates = any(tree is not None for tree in trees)
    weights_by_variant = list(batched(weights, member_count, strict=False))
    for start in range(0, count, GALAXIES_PER_CHUNK):
        rows = np.arange(start, min(start + GALAXIES_PER_CHUNK, count))
        nominal = build_rows(rows, np.zeros(len(rows), int), None)
        result.morphology[rows] = nominal.views.images[:, -len(MORPHOLOGY_FEATURES) :]
        first = _sample_draws(weights_by_variant[0], nominal)
        store_draws(rows, nominal.origins, first, np.full(len(rows), -1))
        is_certain = confidences[rows] > CERTAIN_ASSOCIATION
        is_certain &= compact_index is not None and (
            np.exp(result.logits[:, rows, compact_index].min(0)) > CERTAIN_PROBABILITY
        )
        if is_certain.all():
            continue
        rows, nominal = rows[~is_certain], nominal.select_rows(~is_certain)
        # A known host is one more anchor, so variant 0 must then be built again.
        parts = [] if has_candidates else [Draws(*(array[~is_certain] for array in first))]
        remaining = np.arange(len(parts), len(weights_by_variant))
        for block in batched(remaining, VARIANTS_PER_BLOCK, strict=False):
            repeated = np.repeat(np.arange(len(rows)), len(block))
            variants = build_rows(rows[repeated], np.tile(block, len(rows)), nominal.select_rows(repeated))
            parts += [
                _sample_draws(
                    weights_by_variant[index], variants.select_rows(slice(offset, None, len(block)))
                )
                for offset, index in enumerate(block)
            ]
        draws = Draws(*(np.concatenate(arrays, 1) for arrays in zip(*parts, strict=True)))
        store_draws(rows, nominal.origins, draws, result.host_indices[rows])
    return result


def map_blocks(function: Callable, arrays: tuple[np.ndarray, ...], block_size: int) -> list[np.ndarray]:
    """Return the arrays that ``function`` returns, for ``arrays`` in blocks of ``block_size`` rows."""
    starts = range(0, len(arrays[0]), block_size)
    results = [function(*(array[start : start + block_size] for array in arrays)) for start in starts]
    return list(map(np.concatenate, zip(*results, strict=True)))


def evaluate_trunk(weights: Weights, views: Views) -> TrunkOutput:
    """Return :func:`apply_trunk` for any number of galaxies."""
    return TrunkOutput(
        *map_blocks(lambda *block: apply_trunk(weights, Views(*block)), views, GALAXIES_PER_BLOCK)
    )


def compute_softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    """Return the softmax along ``axis``, with no subnormal values."""
    values = np.exp(np.maximum(logits - logits.max(axis, keepdims=True), -30))
    return values / values.sum(axis, keepdims=True)


def _sample_draws(weights: Sequence[Weights], variants: Variants) -> Draws:
    views, frames = variants.views, variants.frames

    def apply_networks(*block: np.ndarray) -> list[np.ndarray]:
        outputs = []
        for draw in weights:
            trunk = apply_trunk(draw, Views(*block))
            outputs.append(trunk._replace(features=apply_dense(draw, "head", trunk.features)))
        return [np.stack(arrays, 1) for arrays in zip(*outputs, strict=True)]

    logits, anchor_logits, means, widths, bent_logits = map_blocks(apply_networks, views, GALAXIES_PER_BLOCK)
    positions = frames.map_from_frame((means[..., 0] + 1j * means[..., 1]).reshape(len(means), -1))
    return Draws(
        compute_softmax(anchor_logits, 2),
        positions.reshape(anchor_logits.shape),
        widths,
        np.repeat(frames.directions[:, None], len(weights), 1),
        compute_softmax(logits, 3),
        expit(bent_logits),
    )
