"""The noise map, islands, beam and measurements, on simulated images with known answers."""

import os
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table
from scipy import ndimage
from scipy.spatial import KDTree

from bnnrg.detection.beam_estimation import estimate_beam_covariance
from bnnrg.detection.islands import connect_pixels, find_islands, threshold_pixels
from bnnrg.detection.matching import NO_GALAXY, match_positions
from bnnrg.detection.measurement import measure_groups
from bnnrg.detection.noise_map import compute_snr_image, create_uniform_noise_map, estimate_noise_map
from bnnrg.detection.sky_image import SkyImage, parse_flux_unit
from bnnrg.errors import InputError
from bnnrg.images.fits import FitsImage, ImageOptions
from bnnrg.survey.simulated_field import add_gaussian, simulate_noise
from sky_examples import DEC, POINT, RA, make_header, render_image, write_image

BEAM_PIXELS, TRANSFORM = 3, np.eye(2) / 3
NOISE = simulate_noise((1000, 1100), BEAM_PIXELS, np.random.default_rng(0))
ROWS, COLUMNS = np.indices(NOISE.shape)


def draw_gaussians(*sources, shape=(120, 160)):
    values = np.zeros(shape, np.float32)
    for row, column, fwhm, peak in sources:
        add_gaussian(values, np.array([row, column]), fwhm, peak)
    return values


def open_image(path):
    return SkyImage(FitsImage(path, ImageOptions()))


def detect_all_islands(image):
    try:
        return image.detect_islands(np.array([[0, 0], image.shape]))
    finally:
        image.image.close()


def measure_noise_ratios(values, expected, is_sky=True):
    is_sampled = is_sky & (ROWS % 7 == 0) & (COLUMNS % 7 == 0)
    noise = estimate_noise_map(values, TRANSFORM).compute_noise(np.argwhere(is_sampled))
    return noise / np.broadcast_to(expected, NOISE.shape)[is_sampled]


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_noise_map_follows_noise_and_background(scale):
    expected = scale * (1 + 2 * COLUMNS / 1100)
    ratios = measure_noise_ratios(NOISE * expected + scale * (50 + ROWS / 500), expected)
    assert ratios.mean() == pytest.approx(1, abs=0.02)
    assert ratios.std() < 0.04


def test_noise_map_ignores_emission_and_rises_among_sidelobes():
    galaxy = draw_gaussians((300, 300, 60, 30), (300, 400, 3, 1e5), shape=NOISE.shape)
    radii = np.hypot(ROWS - 700, COLUMNS - 760)
    values = galaxy + NOISE * np.where(radii < 45, 4, 1)
    np.testing.assert_allclose(measure_noise_ratios(values, 1, galaxy > 1), 1, atol=0.12)
    assert measure_noise_ratios(values, 1, radii < 20).min() > 2.5


@pytest.mark.parametrize("padding", [np.nan, 0, -3, np.random.default_rng(0).uniform(-0.1, 0.1, NOISE.shape)])
def test_padding_does_not_lower_noise(padding):
    is_sky = np.hypot(ROWS - 500, COLUMNS - 500) < 400
    ratios = measure_noise_ratios(np.where(is_sky, NOISE, padding), 1, is_sky)
    assert 0.9 < np.quantile(ratios, 0.001) < np.quantile(ratios, 0.999) < 1.12


def test_noise_of_small_cutout_survives_source_that_fills_it():
    values = NOISE[:40, :40] + draw_gaussians((20, 20, 10, 100), shape=(40, 40))
    assert compute_snr_image(values, TRANSFORM).max() == pytest.approx(100, rel=0.25)


def test_snr_is_identical_in_every_window():
    values, rng = np.where(ROWS + COLUMNS < 500, 0, NOISE), np.random.default_rng(0)
    expected = compute_snr_image(values, TRANSFORM)
    for top, left in rng.integers(950, size=(8, 2)):
        window = np.s_[top : top + 50, left : left + 50]
        actual = estimate_noise_map(values, TRANSFORM, window).compute_snr(values[window], (top, left))
        np.testing.assert_array_equal(actual, expected[window])


@pytest.mark.parametrize("seed", range(4))
def test_outliers_are_those_of_whole_snr_image(seed):
    rng = np.random.default_rng(seed)
    values = NOISE * (1 + (ROWS / 200) ** 2) + COLUMNS * rng.normal(0, 0.02) + rng.normal(0, 100)
    values[ROWS + COLUMNS < 500], values[600, 600:602] = np.nan, [np.inf, -np.inf]
    noise_map, (top, left) = estimate_noise_map(values, TRANSFORM), rng.integers(400, size=2)
    expected = noise_map.compute_snr(values)[top:, left:]
    pixels, snr = noise_map.find_outliers(values[top:, left:], (top, left), -2, 3)
    is_outlier = (expected < -2) | (expected > 3)
    np.testing.assert_array_equal(pixels - (top, left), np.argwhere(is_outlier))
    np.testing.assert_array_equal(snr, expected[is_outlier])


@pytest.mark.parametrize("threshold", [0, 0.7, 2, 9])
def test_components_equal_those_of_scipy(threshold):
    snr = np.random.default_rng(1).normal(3 - threshold, size=(60, 70))
    islands, labels = connect_pixels(*threshold_pixels(snr), TRANSFORM), np.zeros(snr.shape, int)
    labels[*islands.pixels.T] = islands.island_indices + 1
    np.testing.assert_array_equal(labels, ndimage.label(snr > 3, np.ones((3, 3)))[0])


def test_island_needs_peak_and_area():
    snr = draw_gaussians((20, 20, 3, 4.6), (20, 60, 9, 4.4), (20, 100, 0.5, 50))
    assert find_islands(snr, TRANSFORM).pixels.mean(0).tolist() == [20, 20]


def test_island_on_border_of_box_is_whole(tmp_path):
    values = NOISE + 50 * (np.abs(ROWS - 500) < 3) * (np.abs(COLUMNS - 550) < 400)
    image = open_image(write_image(tmp_path / "a.fits", values, BMAJ=0.0015))
    pixels = image.detect_islands(np.array([[490, 140], [510, 160]])).islands.pixels
    image.image.close()
    assert np.ptp(pixels[:, 1]) >= 798


@pytest.mark.parametrize(("snr", "fwhm"), [(8, 3), (30, 3), (1000, 3), (10, 9)])
def test_flux_is_unbiased_and_error_matches_scatter(snr, fwhm):
    centres = np.argwhere((ROWS % 60 == 30) & (COLUMNS % 60 == 30))
    offsets = np.random.default_rng(0).random(centres.shape)
    values = NOISE + draw_gaussians(
        *[(*centre, fwhm, snr) for centre in centres + offsets], shape=NOISE.shape
    )
    noise_map = estimate_noise_map(values, TRANSFORM)
    islands = find_islands(noise_map.compute_snr(values), TRANSFORM)
    result = measure_groups(islands, np.arange(len(islands)), noise_map)
    matches = KDTree(result.peak_pixels).query(centres)[1]
    fluxes, sizes = result.fluxes[matches], np.linalg.norm(result.size_vectors[matches], axis=1)
    assert np.median(fluxes) == pytest.approx(snr * (fwhm / BEAM_PIXELS) ** 2, rel=0.07)
    assert np.median(result.flux_errors[matches]) == pytest.approx(fluxes.std(), rel=0.35)
    assert result.is_unresolved[matches].mean() == pytest.approx(int(fwhm == BEAM_PIXELS), abs=0.03)
    assert np.median(sizes) == pytest.approx(np.sqrt(fwhm**2 - BEAM_PIXELS**2), abs=2)


def test_double_has_size_of_its_separation():
    islands = find_islands(draw_gaussians((30, 40, 3, 500), (60, 80, 3, 20)), TRANSFORM)
    result = measure_groups(islands, np.array([0, 0]), create_uniform_noise_map((120, 160), 0, 1))
    assert np.linalg.norm(result.size_vectors) == pytest.approx(50, abs=BEAM_PIXELS / 2)
    assert result.major_axes[0, 1] / result.major_axes[0, 0] == pytest.approx(4 / 3, rel=0.01)
    assert result.boxes.tolist() == [[[26, 36], [62, 82]]]
    assert result.fluxes == pytest.approx(520, rel=0.01)


def test_position_matches_its_galaxy_on_lobes_and_between_them():
    snr = draw_gaussians((20, 20, 5, 50), (20, 80, 5, 40), (26, 50, 3, 9), (90, 40, 5, 9), (90, 80, 5, 30))
    islands = find_islands(snr, TRANSFORM)
    galaxy_indices = np.array([0, 0, 1, 2, 3])
    galaxy_indices[3:] = galaxy_indices[3:][np.argsort(islands.pixels[islands.offsets[3:5], 1])]
    galaxies = measure_groups(islands, galaxy_indices, create_uniform_noise_map(snr.shape, 0, 1))
    expected = {(20, 20): 0, (21, 82): 0, (19, 50): 0, (26, 50): 1, (90, 61): 3, (90, 125): NO_GALAXY}
    arguments = np.array(list(expected), float), islands, galaxy_indices, galaxies, np.array([[2, 3]])
    assert match_positions(*arguments, False).galaxy_indices.tolist() == list(expected.values())
    nearby = match_positions(*arguments, True)
    assert (nearby.galaxy_indices[-1], nearby.is_off_centre.tolist()) == (3, [False] * 5 + [True])


@pytest.mark.parametrize("fwhm", [2.5, 6])
@pytest.mark.parametrize("noise_width", [0, 1, 2**0.5])
def test_beam_is_measured_whatever_the_noise_correlation(fwhm, noise_width):
    values = simulate_noise((400, 400), fwhm * noise_width, np.random.default_rng(0))
    values += draw_gaussians(*[(40.3 * i, 33.7 * i, fwhm, 200) for i in range(1, 9)], shape=values.shape)
    np.testing.assert_allclose(np.linalg.eigvalsh(estimate_beam_covariance(values)) ** 0.5, fwhm, rtol=0.08)


@pytest.mark.parametrize("rotation", [0, 40])
def test_elliptical_beam_is_circular_in_beam_units(rotation, tmp_path):
    header = make_header(CROTA2=rotation, BMAJ=12 / 3600, BMIN=6 / 3600, BPA=30)
    values = render_image(header, sources=[(RA, DEC, POINT)], beam=(12, 6, 30))
    islands = detect_all_islands(open_image(write_image(tmp_path / "a.fits", values, header))).islands
    covariance = np.cov((islands.pixels @ islands.beam_transform).T, aweights=islands.snr)
    np.testing.assert_allclose(covariance * 8 * np.log(2), np.eye(2), atol=0.1)


@pytest.mark.parametrize("threshold", [0, 3])
def test_clipped_image_has_islands_of_original(threshold, tmp_path):
    values = NOISE[:320, :360] + draw_gaussians((100, 100, 3, 40), (200, 250, 9, 20), shape=(320, 360))
    path = write_image(tmp_path / "a.fits", np.where(values > threshold, values, 0), BMAJ=0.0015)
    islands = detect_all_islands(open_image(path)).islands
    assert len(islands) == len(find_islands(values, TRANSFORM))
    assert islands.snr.max() == pytest.approx(values.max(), rel=0.1)


def test_flux_units_are_converted_to_jansky_per_beam():
    expected = {"": 1, "JY/BEAM": 1, "Jy beam-1": 1, "mJy / beam": 1e-3, "uJy/Beam": 1e-6, "Jy/pixel": 10}
    expected |= {"beam-1 Jy": 1, "beam-1 mJy": 1e-3, "K": np.nan, "MJy/sr": np.nan}
    np.testing.assert_equal({unit: parse_flux_unit(unit, 10) for unit in expected}, expected)


def test_undersampled_beam_is_refused(tmp_path):
    with pytest.raises(InputError, match="narrower than a pixel"):
        open_image(write_image(tmp_path / "a.fits", NOISE[:50, :50], BMAJ=0.0001))


@pytest.mark.real_data
def test_first_fluxes_and_beams_match_published_values():
    directory, ratios, beams = Path(os.environ["BNNRG_DATA"]), [], []
    components = Table.read(directory / "first_components.csv")
    for path in sorted((directory / "first_fits").iterdir())[::4]:
        detection = detect_all_islands(image := open_image(path))
        islands = detection.islands
        positions = image.image.projection.convert_to_pixels(components["RA"], components["DEC"])
        distances, nearest = KDTree(islands.pixels).query(np.nan_to_num(positions), distance_upper_bound=2)
        is_matched = np.isfinite(distances)
        expected = np.bincount(islands.island_indices[nearest[is_matched]], components["Fint"][is_matched])
        fluxes = measure_groups(islands, np.arange(len(islands)), detection.noise_map).fluxes
        ratios += [1000 * fluxes[expected.argmax()] / expected.max()]
        beams += [image.beam_arcsec]
    assert np.median(beams) == pytest.approx(5.4, rel=0.05)
    assert np.median(ratios) == pytest.approx(1, abs=0.1)
