"""Measurements of pairs of groups of components, from which the association model scores them.

Lengths are in beams, and fluxes in units of the noise, so that the features are the same on any survey.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from bnnrg.detection.islands import BEAM_AREA, expand_ranges
from bnnrg.galaxies.deblending import Components

SEARCH_TIERS = (0.0, 15.0, 6), (10.0, 30.0, 4), (35.0, 55.0, 3), (150.0, 100.0, 2)
"""Among the components of at least this flux, each is paired with, within this distance, this many others."""
DENSITY_RADIUS, BRIGHT_FLUX = 25.0, 20.0
PAIR_FEATURE_COUNT = 50


@dataclass(frozen=True, eq=False)
class Groups:
    """Moments of sets of pixels."""

    moments: np.ndarray
    """(group, 2, 6): the sums of 1, y, x, y^2, yx and x^2, weighted by flux and by area."""
    peaks: np.ndarray
    peak_positions: np.ndarray
    component_counts: np.ndarray
    densities: np.ndarray
    """(group, 2): the numbers of all and of bright components near the peak."""

    @classmethod
    def from_components(cls, components: Components) -> Groups:
        """Return a group for each component."""
        islands = components.islands
        positions, starts = islands.pixels @ islands.beam_transform, islands.offsets[:-1]
        y, x = positions.T
        terms = np.stack([np.ones_like(y), y, x, y * y, y * x, x * x]) * islands.pixel_area / BEAM_AREA
        moments = np.stack([np.add.reduceat(terms * weights, starts, 1).T for weights in (islands.snr, 1)], 1)
        brightest = find_group_maxima(islands.snr, islands.island_indices, len(islands))
        peak_positions = positions[brightest]
        densities = [
            KDTree(selected).query_ball_point(peak_positions, DENSITY_RADIUS, return_length=True)
            for selected in (peak_positions, peak_positions[moments[:, 0, 0] > BRIGHT_FLUX])
        ]
        return cls(
            moments, islands.snr[brightest], peak_positions, np.ones(len(starts)), np.stack(densities, 1)
        )

    def merge_groups(self, labels: np.ndarray) -> Groups:
        """Return the union of the groups with each of ``labels``, which count from 0."""
        moments = np.zeros((labels.max() + 1, 2, 6))
        np.add.at(moments, labels, self.moments)
        brightest = find_group_maxima(self.peaks, labels, len(moments))
        return Groups(
            moments,
            self.peaks[brightest],
            self.peak_positions[brightest],
            np.bincount(labels, self.component_counts),
            self.densities[brightest],
        )

    @property
    def fluxes(self) -> np.ndarray:
        return self.moments[:, 0, 0]

    @cached_property
    def centroids(self) -> np.ndarray:
        """(group, weighting, 2)"""
        return self.moments[..., 1:3] / self.moments[..., :1]

    @cached_property
    def _covariances(self) -> np.ndarray:
        y, x = np.moveaxis(self.centroids, -1, 0)
        return self.moments[..., 3:] / self.moments[..., :1] - np.stack([y * y, y * x, x * x], -1)

    def compute_widths(self, indices: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return the standard deviations (index, weighting) of groups along unit ``directions``."""
        y, x = directions.T
        variances = np.einsum("gwt,tg->gw", self._covariances[indices], [y * y, 2 * y * x, x * x])
        return np.sqrt(variances.clip(0) + 0.01)


def find_group_maxima(values: np.ndarray, labels: np.ndarray, group_count: int) -> np.ndarray:
    """Return the index of the last largest of ``values`` for each label, or -1 if it has none."""
    maxima, indices = np.full(group_count, -np.inf), np.full(group_count, -1)
    np.maximum.at(maxima, labels, values.astype(float))
    is_largest = np.flatnonzero(values == maxima[labels])
    np.maximum.at(indices, labels[is_largest], is_largest)
    return indices


@dataclass(frozen=True, eq=False)
class Links:
    """Pairs of groups that may belong to one galaxy. The brighter one is first."""

    pairs: np.ndarray
    gaps: np.ndarray
    """The approximate distance between their edges."""
    saddles: np.ndarray
    """The signal-to-noise ratio at which they touch, or 0."""

    @classmethod
    def from_components(cls, components: Components, groups: Groups) -> Links:
        """Return the pairs of components that touch, or are neighbours in one of ``SEARCH_TIERS``."""
        centroids, parts = groups.centroids[:, 0], [components.contacts]
        for min_flux, radius, count in SEARCH_TIERS:
            selected = np.flatnonzero(groups.fluxes >= min_flux)
            _, nearest = KDTree(centroids[selected]).query(
                centroids[selected], np.arange(count + 1) + 1, distance_upper_bound=radius
            )
            rows, columns = np.nonzero(nearest < len(selected))
            parts.append(selected[np.stack([rows, nearest[rows, columns]], 1)])
        pairs = np.concatenate(parts)
        distances, directions = _compute_directions(np.diff(groups.centroids[pairs, 1], axis=1)[:, 0])
        gaps = distances - 2 * sum(groups.compute_widths(side, directions)[:, 1] for side in pairs.T)
        links = cls(pairs, gaps, np.pad(components.saddles, (0, len(pairs) - len(components.saddles))))
        return links.merge_groups(np.arange(len(centroids)), groups)[0]

    def merge_groups(self, labels: np.ndarray, merged: Groups) -> tuple[Links, np.ndarray]:
        """Return the links between the ``merged`` groups, and for each the index of one that it replaces."""
        pairs = np.sort(labels[self.pairs])
        kept = np.flatnonzero(pairs[:, 0] != pairs[:, 1])
        _, first, inverse = np.unique(pairs[kept] @ [len(labels), 1], return_index=True, return_inverse=True)
        pairs, gaps, saddles = pairs[kept[first]], np.full(len(first), np.inf), np.zeros(len(first))
        np.minimum.at(gaps, inverse, self.gaps[kept])
        np.maximum.at(saddles, inverse, self.saddles[kept].astype(float))
        is_ordered = merged.fluxes[pairs[:, :1]] >= merged.fluxes[pairs[:, 1:]]
        return Links(np.where(is_ordered, pairs, pairs[:, ::-1]), gaps, saddles), kept[first]


def compute_pair_features(groups: Groups, links: Links, indices: np.ndarray) -> np.ndarray:
    """Return the features (index, ``PAIR_FEATURE_COUNT``) of the links ``indices``, each of order 1."""
    (first, second), saddles = links.pairs[indices].T, links.saddles[indices]
    distances, directions = _compute_directions(groups.centroids[second, 0] - groups.centroids[first, 0])
    columns = [
        1.5 * np.log(distances + 0.3) - 2.5,
        np.arcsinh(links.gaps[indices]) - 1.5,
        2.0 * (saddles > 0),
        4 * saddles / np.minimum(groups.peaks[first], groups.peaks[second]),
        0.7 * np.log(groups.fluxes[first] / groups.fluxes[second]) - 1,
        0.7 * np.log(groups.peaks[first] / groups.peaks[second]) - 1,
        *(np.log1p((groups.densities[first] + groups.densities[second]) / 2).T - [[2], [1]]),
        *_measure_group(groups, first, directions),
        *_measure_group(groups, second, -directions),
        *_measure_neighbours(groups, links, first, second, distances, directions),
        *_measure_neighbours(groups, links, second, first, distances, -directions),
    ]
    return np.stack(columns, 1, dtype=np.float32)


def _compute_directions(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distances = np.maximum(np.hypot(*offsets.T), 1e-3)
    return distances, offsets / distances[:, None]


def _measure_group(groups: Groups, indices: np.ndarray, directions: np.ndarray) -> list[np.ndarray]:
    """The brightness and shape of groups, along and across the ``directions`` to their partners."""
    normals = directions[:, ::-1] * [1, -1]
    along, across = (np.log(groups.compute_widths(indices, axis)) for axis in (directions, normals))
    fluxes, peaks, areas = groups.fluxes[indices], groups.peaks[indices], groups.moments[indices, 1, 0]
    peak_offsets = groups.peak_positions[indices] - groups.centroids[indices, 1]
    flux_offsets = groups.centroids[indices, 0] - groups.centroids[indices, 1]
    # A point source's area above the threshold follows from its peak.
    point_areas = np.log(np.maximum(peaks / 3, 1.2))
    return [
        0.6 * np.log(fluxes) - 2,
        0.8 * np.log(peaks) - 2.3,
        1.5 * np.log(areas / point_areas) - 0.7,
        1.5 * np.log(fluxes / np.maximum(peaks - 3, 1)) - 0.7,
        np.log(groups.component_counts[indices]) * 1.5,
        *(2 * along.T + 1),
        *(2 * across.T + 1),
        4 * (along - across)[:, 0],
        np.arcsinh(3 * np.vecdot(peak_offsets, directions)),
        np.arcsinh(10 * np.vecdot(flux_offsets, directions)),
        np.arcsinh(10 * np.abs(np.vecdot(flux_offsets, normals))),
    ]


def _measure_neighbours(
    groups: Groups,
    links: Links,
    indices: np.ndarray,
    partners: np.ndarray,
    distances: np.ndarray,
    directions: np.ndarray,
) -> list[np.ndarray]:
    """What else the groups ``indices`` are linked to: competitors of the partner, and collinear emission."""
    directed = np.concatenate([links.pairs, links.pairs[:, ::-1]])
    directed = directed[np.argsort(directed[:, 0], kind="stable")]
    starts = np.searchsorted(directed[:, 0], indices)
    counts = np.searchsorted(directed[:, 0], indices, "right") - starts
    rows = np.repeat(np.arange(len(indices)), counts)
    others = directed[expand_ranges(starts, counts), 1]
    rows, others = rows[others != partners[rows]], others[others != partners[rows]]

    centroids, fluxes = groups.centroids[:, 0], groups.fluxes
    y, x = (centroids[others] - centroids[indices][rows]).T
    unit_y, unit_x = (directions / distances[:, None])[rows].T
    along, across = y * unit_y + x * unit_x, np.abs(x * unit_y - y * unit_x)
    squared_distances, ratios = along**2 + across**2, fluxes[others] / fluxes[partners][rows]
    own_ratios = fluxes[others] / fluxes[indices][rows]
    is_between = (along > 0.1) & (along < 0.9)
    is_behind = (along < 0) & (across < -0.6 * along)
    terms = [
        squared_distances < 1,
        2.0 * ((squared_distances < 1) & (ratios > 0.3)),
        np.minimum(ratios, 3) / (squared_distances + 0.1),
        np.minimum(own_ratios, 3) / (squared_distances + 0.1),
        0.2 * fluxes[others] * is_between * np.exp(-((across / 0.15) ** 2)),
        5 * np.minimum(ratios, 3) * is_between * (across < 0.35),
        5 * np.minimum(ratios, 1 / ratios) * is_behind * np.exp(-((along + 1) ** 2) * 2),
        5 * np.minimum(own_ratios, 3) * (along > 1) * (across < 0.3 * along) * np.exp(-((along - 2) ** 2)),
    ]
    return [np.log1p(np.bincount(rows, term, len(indices))) for term in terms]
