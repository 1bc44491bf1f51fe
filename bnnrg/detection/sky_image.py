"""A radio image with its beam and flux unit, and the detection of the islands in a window of it."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
from scipy.spatial import KDTree

from bnnrg.detection.beam_estimation import DEFAULT_WIDTH, estimate_beam_covariance
from bnnrg.detection.islands import (
    BEAM_AREA,
    ISLAND_THRESHOLD,
    Islands,
    connect_pixels,
    remove_faint_islands,
)
from bnnrg.detection.noise_map import (
    NoiseMap,
    PixelSource,
    compute_snr_image,
    create_uniform_noise_map,
    estimate_noise_map,
)
from bnnrg.errors import InputError
from bnnrg.images.fits import FitsImage
from bnnrg.images.levels import correct_levels

MAX_CACHED_PIXELS, STRIP_PIXELS, PROBE_SIZE = 2**21, 2**20, 512
MIN_BEAM_PIXELS = 1.0
MAX_EMISSION_PIXELS = 10_000_000
"""The limit on the pixels above the threshold in one window, which bounds a worker's memory."""
INITIAL_SLACK = 20
"""In beams: how far a window is first extended, so that it holds whole the islands on its border."""
HOLE_THRESHOLD = -4.0
JANSKY_PATTERN = re.compile(r"(?<![a-z])(|m|milli|u|µ|micro)j(?:y|ansky)")
PREFIX_FACTORS = {"": 1.0, "m": 1e-3, "milli": 1e-3, "u": 1e-6, "µ": 1e-6, "micro": 1e-6}


@dataclass(frozen=True, eq=False)
class Detection:
    """The islands that reach into a window of an image. All pixel coordinates are those of the image."""

    islands: Islands
    noise_map: NoiseMap
    hole_pixels: np.ndarray
    """(pixel, 2): the pixels below ``HOLE_THRESHOLD``, which indicate sidelobes."""
    hole_depths: np.ndarray
    """(pixel,): their negated signal-to-noise ratios."""

    def compute_edge_distances(self, pixels: np.ndarray, max_distance: float) -> np.ndarray:
        """Return the distance in beams from each pixel to a blank or the border, up to ``max_distance``."""
        transform, shape = self.islands.beam_transform, [axis.length for axis in self.noise_map.axes]
        margins = np.minimum(pixels + 1, shape - pixels) / compute_beam_spans(transform)
        distances = np.minimum(margins.min(1), max_distance)
        return np.minimum(distances, self._blank_tree.query(pixels @ transform, 1, 0, 2, max_distance)[0])

    @cached_property
    def _blank_tree(self) -> KDTree:
        return KDTree(self.noise_map.list_blank_borders() @ self.islands.beam_transform)


class SkyImage:
    """A FITS image and its beam, which is constant on the pixel grid and is measured if it is not stated."""

    def __init__(self, image: FitsImage) -> None:
        self.image, self.shape = image, np.array(image.shape)
        covariance = compute_stated_covariance(image)
        is_small = self.shape.prod() <= MAX_CACHED_PIXELS
        self.pixels: PixelSource = image[0 : image.shape[0], 0 : image.shape[1]] if is_small else image
        probe = self._read_probe()
        self._uniform_noise_map = _fit_floored_noise(probe, image.shape)
        if covariance is None:
            covariance = self._measure_beam(probe)
        variances, axes = np.linalg.eigh(covariance)
        self.beam_transform: np.ndarray = axes / np.sqrt(variances) @ axes.T
        self.beam_arcsec = float(variances.prod() ** 0.25 * image.pixel_arcsec)
        pixels_per_beam = BEAM_AREA * np.sqrt(variances.prod())
        self.flux_scale = parse_flux_unit(image.unit, pixels_per_beam)
        """The factor that converts a pixel value to Jy/beam; NaN if the unit is not a flux density."""

    def expand_box(self, box: np.ndarray, distance: float) -> np.ndarray:
        """Return ``box``, the start and stop of shape (2, 2), widened by ``distance`` beams on the image."""
        margins = np.ceil(distance * compute_beam_spans(self.beam_transform)).astype(int)
        return np.clip([box[0] - margins, box[1] + margins], 0, self.shape)

    def detect_islands(self, box: np.ndarray) -> Detection:
        """Return every island that has a pixel in ``box``, whole. It is the same whatever the box."""
        slack = INITIAL_SLACK
        while True:
            window = self.expand_box(box, slack)
            detection = self._threshold_window(window)
            islands = detection.islands
            rows, columns = islands.pixels.T
            (top, left), (bottom, right) = box
            is_inside = (rows >= top) & (rows < bottom) & (columns >= left) & (columns < right)
            islands = islands.select_islands(np.flatnonzero(np.bincount(islands.island_indices[is_inside])))
            is_cut = any(
                (start > 0 and start in indices) or (stop < length and stop - 1 in indices)
                for indices, (start, stop), length in zip(islands.pixels.T, window.T, self.shape, strict=True)
            )
            if not is_cut:
                return replace(detection, islands=remove_faint_islands(islands))
            slack *= 3

    def _threshold_window(self, window: np.ndarray) -> Detection:
        (top, left), (bottom, right) = window.tolist()
        noise_map = self._uniform_noise_map or estimate_noise_map(
            self.pixels, self.beam_transform, np.s_[top:bottom, left:right]
        )
        strips, pixel_count, height = [], 0, max(STRIP_PIXELS // (right - left), 1)
        for row in range(top, bottom, height):
            block = self.pixels[row : min(row + height, bottom), left:right]
            strips.append(noise_map.find_outliers(block, (row, left), HOLE_THRESHOLD, ISLAND_THRESHOLD))
            if (pixel_count := pixel_count + len(strips[-1][0])) > MAX_EMISSION_PIXELS:
                raise InputError(
                    f"{self.image.path}: over {MAX_EMISSION_PIXELS:,} pixels in rows {top} to {row} exceed "
                    f"{ISLAND_THRESHOLD:g} sigma; expected separate sources on a noisy background"
                )
        pixels, snr = map(np.concatenate, zip(*strips, strict=True))
        emission, holes = np.flatnonzero((snr > 0) & np.isfinite(snr)), np.flatnonzero(snr < 0)
        islands = connect_pixels(pixels.take(emission, 0), snr[emission], self.beam_transform)
        return Detection(islands, noise_map, pixels[holes], -snr[holes])

    def _read_probe(self) -> np.ndarray:
        """Return a block that represents the image: the central one, or another if that is mostly blank."""
        best_block, best_count, size = np.empty((0, 0)), -1, np.minimum(self.shape, PROBE_SIZE)
        for fractions in product([0.5, 0.25, 0.75, 0, 1] if (size < self.shape).any() else [0], repeat=2):
            top, left = ((self.shape - size) * fractions).astype(int).tolist()
            block = self.pixels[top : top + size[0], left : left + size[1]]
            if (count := int(np.count_nonzero(np.isfinite(block) & (block != 0)))) > best_count:
                best_block, best_count = block, count
            if count > block.size / 2:
                break
        return best_block

    def _measure_beam(self, probe: np.ndarray) -> np.ndarray:
        if self._uniform_noise_map is not None:
            return estimate_beam_covariance(
                self._uniform_noise_map.compute_snr(probe) * (probe > probe.min())
            )
        covariance = estimate_beam_covariance(compute_snr_image(probe, np.eye(2) / DEFAULT_WIDTH))
        width = np.linalg.det(covariance) ** 0.25
        # The first noise map has cells that are too small for a beam of many pixels.
        if width > 2 * DEFAULT_WIDTH:
            return estimate_beam_covariance(compute_snr_image(probe, np.eye(2) / width))
        return covariance


def compute_beam_spans(beam_transform: np.ndarray) -> np.ndarray:
    """Return the most rows, and the most columns, that a distance of one beam spans."""
    return np.linalg.norm(np.linalg.inv(beam_transform), axis=0)


def compute_jacobians(image: FitsImage, pixels: np.ndarray) -> np.ndarray:
    """Return the (2, 2) derivative of the pixel coordinates by arcseconds (north, west) at each pixel."""
    if image.projection is None or not len(pixels):
        return np.tile(np.eye(2) / image.pixel_arcsec, (len(pixels), 1, 1))
    return image.projection.compute_local_transforms(*image.projection.convert_to_icrs(*pixels.T))[1]


def compute_stated_covariance(image: FitsImage) -> np.ndarray | None:
    """Return the header's beam as a matrix in square pixels whose eigenvalues are its squared FWHMs."""
    if image.beam is None:
        return None
    if image.beam.minor < MIN_BEAM_PIXELS * image.pixel_arcsec * (1 - 1e-6):
        raise InputError(
            f"{image.path}: the beam of {image.beam.minor:.3g} arcsec is narrower than a pixel of "
            f"{image.pixel_arcsec:.3g} arcsec; specify the beam with --beam-arcsec"
        )
    centre = (np.array(image.shape) - 1) / 2
    if not np.isfinite(jacobian := compute_jacobians(image, centre[None])[0]).all() and image.projection:
        jacobian = compute_jacobians(image, (centre := image.projection.reference_pixel)[None])[0]
    major, minor, angle = image.compute_icrs_beam(centre, jacobian) or image.beam
    cos, sin = np.cos(np.radians(angle)), np.sin(np.radians(angle))
    axes = jacobian @ np.array([[major * cos, minor * sin], [-major * sin, minor * cos]])
    return axes @ axes.T


def parse_flux_unit(unit: str, pixels_per_beam: float = 1.0) -> float:
    """Return the factor from the ``BUNIT`` value ``unit`` to Jy/beam, or NaN. No unit means Jy/beam."""
    match = JANSKY_PATTERN.search(unit := unit.lower())
    divisor = re.sub(r"[^a-z]", "", JANSKY_PATTERN.sub("", unit))
    factor = {"": 1, "beam": 1, "bm": 1, "pixel": pixels_per_beam, "pix": pixels_per_beam}.get(
        divisor, np.nan
    )
    return PREFIX_FACTORS[match[1] if match else ""] * factor


def _fit_floored_noise(probe: np.ndarray, shape: tuple[int, int]) -> NoiseMap | None:
    """Return a uniform noise map if the pixels below a floor were replaced, which hides the local noise."""
    levels = correct_levels(probe, is_greyscale=False)
    if levels.floor_noise is None or not np.isfinite(levels.floor_noise):
        return None
    peak_index = np.nanargmax(levels.values)
    background = float(probe.flat[peak_index]) - float(levels.values.flat[peak_index])
    # The faintest pixel of a clipped image is just above the threshold.
    return create_uniform_noise_map(
        shape, background, levels.floor_noise * (1.99 if levels.is_clipped else 1)
    )
