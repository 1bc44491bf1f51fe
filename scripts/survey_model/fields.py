"""Training fields: a labelled cutout as another survey might see it, among simulated unrelated sources."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy import ndimage

from bnnrg.galaxies.deblending import Components, deblend_islands
from bnnrg.galaxies.pair_features import find_group_maxima
from bnnrg.galaxies.stamps import Montage
from bnnrg.images.preprocessing import FWHM_PER_SIGMA
from survey_model.catalogues import BEAM_PIXELS, COMPACT, Cutout, Label

SIDE, POINT_RADIUS = 225, 7
BEAM_SIGMA = BEAM_PIXELS / FWHM_PER_SIGMA
MAX_SMOOTHING, MIN_SMOOTHED_SIZE = 2.8, 3.0
"""A beam is widened by at most this factor, and leaves the galaxy at least this many beams long."""
MIN_PEAK = 9.0
MAX_POINT_COUNT = 130
"""In a field, about the density of MIGHTEE."""
MAX_DIFFUSE_COUNT, DIFFUSE_SIZES, DIFFUSE_PEAKS = 6, (1.5, 9.0), (4.0, 50.0)
"""Resolved sources without structure, as deep surveys have: their FWHM in beams, and their peak S/N."""
UNLABELLED = -1


@cache
def build_noise_field() -> np.ndarray:
    """Return simulated noise of unit variance, with the beam as its autocorrelation."""
    white = np.random.default_rng(1).standard_normal((2048, 2048), np.float32)
    noise = ndimage.gaussian_filter(white, BEAM_SIGMA / np.sqrt(2))
    return noise / noise.std()


def sample_noise(rng: np.random.Generator, side: int = SIDE) -> np.ndarray:
    """Return a random square of :func:`build_noise_field`."""
    row, column = rng.integers(len(build_noise_field()) - side, size=2)
    return build_noise_field()[row : row + side, column : column + side]


def simulate_points(rng: np.random.Generator, count: int, side: int = SIDE) -> tuple[np.ndarray, ...]:
    """Return an image of ``count`` compact sources, each pixel's brightest one, and their positions."""
    positions = rng.uniform(POINT_RADIUS, side - POINT_RADIUS - 1, (count, 2))
    peaks = (4 * (1 + rng.pareto(0.7, count))).clip(max=rng.uniform(300, 2000, count))
    window = np.indices((2 * POINT_RADIUS + 1,) * 2).reshape(2, -1).T - POINT_RADIUS
    pixels = positions.round().astype(int)[:, None] + window
    offsets = (
        (pixels - positions[:, None]) @ [1, 1j] * np.exp(2j * np.pi * rng.random((count, 1))) / BEAM_SIGMA
    )
    # A third are slightly resolved, by up to 0.7 beams.
    sizes = 0.7 * rng.random((count, 1)) * (rng.random((count, 1)) < 1 / 3)
    squares = offsets.real**2 / (1 + sizes**2) + offsets.imag**2 / (1 + sizes**2 * rng.random((count, 1)))
    values, indices = (peaks[:, None] * np.exp(-squares / 2)).ravel(), (pixels @ [side, 1]).ravel()
    image = np.bincount(indices, values, side**2).astype(np.float32).reshape(side, side)
    return image, find_group_maxima(values, indices, side**2).reshape(side, side) // len(window), positions


def simulate_diffuse_sources(rng: np.random.Generator, count: int) -> np.ndarray:
    """Return an image for each of ``count`` resolved elliptical Gaussians."""
    shape = count, 1, 1
    sizes, peaks = (np.exp(rng.uniform(*np.log(limits), shape)) for limits in (DIFFUSE_SIZES, DIFFUSE_PEAKS))
    aspects = np.minimum(rng.uniform(0.5, 1.2, shape), 1)
    pixels = np.arange(SIDE)[:, None] + 1j * np.arange(SIDE)
    centres = rng.uniform(0.1 * SIDE, 0.9 * SIDE, (*shape, 2)) @ [1, 1j]
    offsets = (pixels - centres) * np.exp(2j * np.pi * rng.random(shape)) / (BEAM_SIGMA * sizes)
    squares = offsets.real**2 + (offsets.imag / aspects) ** 2
    return (peaks * np.exp(-np.minimum(squares, 60) / 2)).astype(np.float32)


def observe_cutout(
    cutout: Cutout, rng: np.random.Generator | None
) -> tuple[np.ndarray, np.ndarray, list[Label]]:
    """Return ``cutout`` at a random resolution and depth, its galaxy at each pixel, and their labels."""
    assert cutout.owners is not None
    snr, start = cutout.snr.astype(np.float32), (len(cutout.snr) - SIDE) // 2
    max_factor = np.clip(cutout.labels[0].size / MIN_SMOOTHED_SIZE, 1, MAX_SMOOTHING)
    factor = max_factor ** rng.random() if rng and rng.random() < 0.45 else 1.0
    if factor < 1.15:
        window, factor, offset = (slice(start, start + SIDE),) * 2, 1.0, float(start)
        snr, owners, has_data = snr[window], cutout.owners[window], np.ones((SIDE, SIDE), bool)
    else:
        # In units of the new beam, a point source keeps its flux, and the noise grows by the factor.
        snr = factor * ndimage.gaussian_filter(snr, BEAM_SIGMA * np.sqrt(factor**2 - 1.1), truncate=3)
        offset = (len(snr) - 1 - factor * (SIDE - 1)) / 2
        coordinates = offset + factor * np.arange(SIDE)
        weights = np.maximum(1 - np.abs(coordinates[:, None] - np.arange(len(snr))), 0).astype(np.float32)
        nearest, is_inside = weights.argmax(1), weights.sum(1) > 0.99
        snr, has_data = weights @ snr @ weights.T, is_inside[:, None] & is_inside
        owners = ndimage.maximum_filter(cutout.owners[nearest][:, nearest] * has_data, 3)
    labels = [replace(label, host=tuple((np.array(label.host) - offset) / factor)) for label in cutout.labels]
    if rng is None:
        return snr, owners.astype(np.int16) - 1, labels

    peak, choice, gain = max(snr[owners == 1].max(initial=0), 1.0), rng.random(), 1.0
    has_noise = has_data & (snr > 0.5 if cutout.is_clipped else True)
    if choice < 0.35:
        gain = min(max(MIN_PEAK / peak, 0.12), 1) ** rng.random()
    elif choice < 0.5:
        gain, has_noise = 6 ** rng.random(), np.zeros_like(has_noise)
        snr = np.maximum(snr - 2.5, 0) * (owners > 0) + np.maximum(snr - 2.5, 0) * (owners == 0) / gain
    snr = gain * snr + sample_noise(rng) * np.where(has_noise, np.float32(np.sqrt(max(1 - gain**2, 0))), 1)
    return snr, owners.astype(np.int16) - 1, labels


@dataclass(frozen=True, eq=False)
class Fields:
    """The components of some fields, and which source each belongs to."""

    components: Components
    owners: np.ndarray
    """(component,): an index into ``labels``, or ``UNLABELLED``."""
    labels: list[Label]
    """Their hosts are positions in the plane of ``components``."""
    catalogue: str
    fold: int
    is_unchanged: bool = False
    """Whether the fields are the cutouts themselves, at their own resolution and depth."""


def build_fields(
    cutouts: Sequence[Cutout],
    rng: np.random.Generator | None,
    neighbours: Sequence[Cutout] = (),
    has_diffuse_sources: bool = False,
) -> Fields:
    """Return a field for each of ``cutouts``, unchanged without ``rng``. Some gain one of ``neighbours``."""
    images = np.empty((len(cutouts), SIDE, SIDE), np.float32)
    owners = np.empty(images.shape, np.int32)
    labels: list[Label] = []
    label_fields: list[int] = []
    for index, cutout in enumerate(cutouts):
        image, local_owners, local_labels = observe_cutout(cutout, rng)
        layers = _sample_layers(rng, neighbours, has_diffuse_sources) if rng else []
        for layer, layer_owners, layer_labels in layers:
            local_owners = np.where(
                layer > np.maximum(image, 1), layer_owners + len(local_labels), local_owners
            )
            image, local_labels = image + layer, local_labels + layer_labels
        images[index] = image
        owners[index] = np.where(
            local_owners == UNLABELLED, UNLABELLED, local_owners.astype(np.int32) + len(labels)
        )
        labels += local_labels
        label_fields += [index] * len(local_labels)
    montage = Montage(images, BEAM_PIXELS)
    components = deblend_islands(montage.islands)
    islands = components.islands
    peaks = islands.pixels[find_group_maxima(islands.snr, islands.island_indices, len(islands))]
    field_indices, local_pixels = montage.locate_pixels(peaks)
    hosts = np.array([label.host for label in labels]) + montage.get_origins(np.array(label_fields))
    labels = [replace(label, host=tuple(host)) for label, host in zip(labels, hosts, strict=True)]
    return Fields(
        components,
        owners[field_indices, *local_pixels.T],
        labels,
        cutouts[0].catalogue,
        cutouts[0].fold,
        rng is None,
    )


def _sample_layers(
    rng: np.random.Generator, neighbours: Sequence[Cutout], has_diffuse_sources: bool
) -> list[tuple[np.ndarray, np.ndarray, list[Label]]]:
    """Return images of unrelated sources to add to a field, each with its owners and labels."""
    layers = []
    if neighbours and rng.random() < 0.15:
        neighbour = neighbours[int(rng.integers(len(neighbours)))]
        shift, is_galaxy = rng.integers(-80, 81, 2).tolist(), neighbour.owners == 1
        image = np.roll(np.maximum(neighbour.snr.astype(np.float32) - 1.5, 0) * is_galaxy, shift, (0, 1))
        layers.append((image, np.zeros(image.shape, int), [Label("neighbour", {})]))
    if has_diffuse_sources:
        images = simulate_diffuse_sources(rng, int(rng.integers(2, MAX_DIFFUSE_COUNT + 1)))
        layers.append((images.sum(0), images.argmax(0), [Label("diffuse", {})] * len(images)))
    if rng.random() < 0.65:
        image, owners, positions = simulate_points(rng, int(MAX_POINT_COUNT ** rng.uniform(0.15, 1)))
        # An optical position differs from a radio one by about a tenth of a beam.
        hosts = positions + rng.normal(0, 0.08 * BEAM_PIXELS, positions.shape)
        layers.append((image, owners, [Label("simulated", COMPACT, -1, tuple(host)) for host in hosts]))
    return layers
