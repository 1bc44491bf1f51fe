"""Splits islands at their saddle points. Association then decides which of the parts belong together."""

from dataclasses import dataclass

import numpy as np

from bnnrg.datasets.identity import label_components
from bnnrg.detection.islands import Islands

MIN_PROMINENCE, MIN_RELATIVE_PROMINENCE = 2.5, 0.3
"""A peak is split off if it exceeds its saddle by this multiple of the noise and fraction of itself."""
COORDINATE_BITS = 21


@dataclass(frozen=True, eq=False)
class Components:
    """Deblended islands."""

    islands: Islands
    parent_indices: np.ndarray
    """(component,): the island that each was part of."""
    prominences: np.ndarray
    """(pixel,): the height of a local maximum above the saddle to a higher one; 0 for any other pixel."""
    contacts: np.ndarray
    """(contact, 2): pairs of components that touch."""
    saddles: np.ndarray
    """(contact,): the signal-to-noise ratio at which they do."""


def deblend_islands(islands: Islands) -> Components:
    """Return the watershed regions of the significant peaks of ``islands``."""
    snr = islands.snr
    first, second = _find_adjacent_pixels(islands)
    targets = _find_uphill_peaks(snr, first, second)
    is_peak = targets == np.arange(len(snr))
    peaks, basins = np.flatnonzero(is_peak), (is_peak.cumsum() - 1)[targets]

    boundary = np.flatnonzero(basins[first] != basins[second])
    first, second = first[boundary], second[boundary]
    saddles = np.minimum(snr[first], snr[second])
    edges = np.sort(np.stack([basins[first], basins[second]], 1))
    order = np.argsort(-saddles, kind="stable")
    highest = order[np.sort(np.unique(edges[order] @ [len(peaks), 1], return_index=True)[1])]
    edges, saddles = edges[highest], saddles[highest]

    peak_prominences, is_merged = _compute_prominences(snr[peaks], edges, saddles)
    basin_components = label_components(edges[is_merged].T, len(peaks))
    pixel_components, contacts = basin_components[basins], basin_components[edges]
    order, is_contact = np.argsort(pixel_components, kind="stable"), contacts[:, 0] != contacts[:, 1]
    offsets = np.concatenate([[0], np.bincount(pixel_components).cumsum()])
    prominences = np.zeros(len(snr), np.float32)
    prominences[peaks] = peak_prominences
    return Components(
        Islands(islands.pixels.take(order, 0), snr[order], offsets, islands.beam_transform),
        islands.island_indices[order[offsets[:-1]]],
        prominences[order],
        contacts[is_contact],
        saddles[is_contact],
    )


def _find_adjacent_pixels(islands: Islands) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of both pixels of each 8-connected pair."""
    starts = np.repeat(islands.pixels[islands.offsets[:-1]], np.diff(islands.offsets), 0)
    rows, columns = (islands.pixels - starts).astype(np.int64).T
    row_stride = 1 << COORDINATE_BITS
    keys = (islands.island_indices.astype(np.int64) << 2 * COORDINATE_BITS) + rows * row_stride + columns
    # The padding equals no neighbour's key.
    padded_keys = np.r_[keys, -2 * row_stride]
    firsts = [np.flatnonzero(np.diff(keys) == 1)]
    seconds, found = [firsts[0] + 1], np.searchsorted(keys, keys + row_stride - 1)
    for step in row_stride - 1, row_stride, row_stride + 1:
        is_adjacent = padded_keys[found] == keys + step
        firsts.append(np.flatnonzero(is_adjacent))
        seconds.append(found[firsts[-1]])
        found += is_adjacent
    return np.concatenate(firsts), np.concatenate(seconds)


def _find_uphill_peaks(snr: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the local maximum that steepest ascent reaches from each pixel."""
    # The bits of a positive float sort as it does, and the index breaks ties.
    heights = snr.astype(np.float32).view(np.int32).astype(np.int64) << 32 | np.arange(len(snr))
    highest = heights.copy()
    np.maximum.at(highest, first, heights[second])
    np.maximum.at(highest, second, heights[first])
    targets = highest & 0xFFFFFFFF
    while not np.array_equal(next_targets := targets[targets], targets):
        targets = next_targets
    return targets


def _compute_prominences(
    heights: np.ndarray, edges: np.ndarray, saddles: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each peak's prominence, and whether each edge, by descending saddle, joins a minor peak."""
    prominences, is_merged = heights.copy(), np.zeros(len(edges), bool)
    parents: dict[int, int] = {}

    def find_root(node: int) -> int:
        while node in parents:
            parents[node] = parents.get(parents[node], parents[node])
            node = parents[node]
        return node

    for index, (edge, saddle) in enumerate(zip(edges.tolist(), saddles.tolist(), strict=True)):
        lower, higher = sorted(map(find_root, edge), key=heights.__getitem__)
        if lower != higher:
            parents[lower], prominences[lower] = higher, heights[lower] - saddle
            threshold = max(MIN_PROMINENCE, MIN_RELATIVE_PROMINENCE * heights[lower])
            is_merged[index] = prominences[lower] < threshold
    return prominences, is_merged
