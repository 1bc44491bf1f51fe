"""Deblending, association, hosts and classes of the survey posterior, on simulated images."""

import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
from scipy import ndimage, stats
from scipy.spatial import KDTree
from scipy.special import softmax

import bnnrg
from bnnrg.detection.islands import find_islands
from bnnrg.galaxies.association import associate_components
from bnnrg.galaxies.clouds import iterate_clouds
from bnnrg.galaxies.deblending import deblend_islands
from bnnrg.galaxies.ensembles import GaussianEnsemble
from bnnrg.galaxies.hosts import CATALOGUED_FRACTION, HostMixture, locate_hosts, match_hosts
from bnnrg.galaxies.networks import compute_host_log_densities
from bnnrg.galaxies.pretrained import get_posterior_path
from bnnrg.galaxies.results import GalaxySelection, concatenate_galaxies
from bnnrg.survey.simulated_field import add_gaussian, simulate_noise

SIDE_BEAMS = 60
CENTRE = 30.1 + 29.8j
DOUBLE = [(-4, 1.2, 60), (-3, 1.6, 18), (0, 1, 9), (3.2 + 0.3j, 1.6, 16), (4.2 + 0.3j, 1.2, 45)]
JETS = [
    (0, 1.1, 70),
    *((x + 0.04j * x * x, 1.2 + 0.2 * abs(x), 22 / (0.5 + abs(x))) for x in (-4.5, -3, -1.5, 1.2, 2.5, 4)),
]
POINT = [(0, 1, 40)]
"""Each Gaussian's offset as a complex number and its width, in beams, and its signal-to-noise ratio."""


@pytest.fixture(scope="module")
def survey():
    return bnnrg.pretrained("survey")


def render_snr(gaussians, beam_pixels=3.0, centre=CENTRE):
    image = np.zeros((int(SIDE_BEAMS * beam_pixels),) * 2, np.float32)
    for offset, width, peak in gaussians:
        position = (centre + offset) * beam_pixels
        add_gaussian(image, np.array([position.real, position.imag]), width * beam_pixels, peak)
    return image


def classify_image(posterior, image, beam_pixels=3.0, **options):
    association = posterior.associate_islands(find_islands(image, np.eye(2) / beam_pixels))
    prediction = posterior.classify_galaxies(association, np.arange(association.galaxy_count), **options)
    return association, prediction, softmax(prediction.logits, -1).mean(0)


@pytest.mark.parametrize(("separation", "component_count"), [(1.0, 1), (2.0, 2)])
def test_deblending_splits_only_significant_peaks(separation, component_count):
    image = render_snr([(0, 1, 100), (separation, 1, 80)], 6.0, 30 + 30j)
    islands = find_islands(image, np.eye(2) / 6)
    components = deblend_islands(islands)
    assert (len(islands), len(components.islands)) == (1, component_count)
    np.testing.assert_array_equal(image[*components.islands.pixels.T], components.islands.snr)
    assert sorted(components.islands.snr) == sorted(islands.snr)
    if component_count == 2:
        saddle = image[180:193, 180].min()
        np.testing.assert_allclose(components.saddles, saddle)
        np.testing.assert_allclose(np.sort(components.prominences)[-2:], [80 - saddle, 100], rtol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_prominences_mark_exactly_the_local_maxima(seed):
    image = 4 * simulate_noise((80, 80), 3.0, np.random.default_rng(seed))
    components = deblend_islands(find_islands(image, np.eye(2) / 3))
    is_maximum = (image == ndimage.maximum_filter(image, 3))[*components.islands.pixels.T]
    np.testing.assert_array_equal(components.prominences > 0, is_maximum)


def test_association_probability_is_product_of_decisions():
    components = deblend_islands(
        find_islands(render_snr([(0, 1, 90), (4, 1, 60), (9, 1, 30)]), np.eye(2) / 3)
    )
    probabilities = {(0, 1): 0.8, (0, 2): 0.3, (1, 2): 0.1}
    association = associate_components(
        components, lambda _, pairs: np.array([probabilities[*sorted(pair)] for pair in pairs.tolist()])
    )
    assert association.galaxy_indices.tolist() == [0, 0, 1]
    np.testing.assert_allclose(association.probabilities, [0.8 * 0.7, 0.7])
    memberships = dict(
        zip(map(tuple, association.pairs.tolist()), association.pair_probabilities, strict=True)
    )
    assert memberships == {(0, 0): 1, (0, 1): 0.8, (0, 2): 0.3, (1, 2): 1, (1, 0): 0.3, (1, 1): 0.3}


def test_host_density_is_bivariate_student_t():
    offsets, widths = np.random.default_rng(0).normal(size=(2, 5)), np.array([[0.3], [1.2]])
    expected = stats.multivariate_t(shape=np.diag(widths[:, 0] ** 2), df=3).logpdf(offsets.T)
    np.testing.assert_allclose(compute_host_log_densities(offsets, widths), expected)


def test_host_error_and_match_follow_from_mixture():
    mixture = HostMixture(
        np.array([[[1.0, 0]]]), np.full((1, 1, 2), 1j), np.full((1, 1, 2, 2), 0.5), np.ones((1, 1, 1))
    )
    distribution, estimate = stats.multivariate_t(shape=0.25 * np.eye(2), df=3, seed=0), locate_hosts(mixture)
    assert estimate.positions[0] == pytest.approx(1j)
    assert np.mean(np.hypot(*distribution.rvs(10_000).T) < estimate.errors[0]) == pytest.approx(
        0.68, abs=0.015
    )

    # The twelfth nearest candidate, at 20 beams, sets the density of unrelated ones.
    candidates = KDTree([*[[0, 20]] * 11, [0, 2.5]])
    odds = (
        CATALOGUED_FRACTION / (1 - CATALOGUED_FRACTION) * distribution.pdf([0, 1.5]) / (11 / (np.pi * 20**2))
    )
    matched, estimate = match_hosts(mixture, np.zeros((1, 2)), candidates, np.array([11]))
    assert (estimate.indices[0], estimate.probabilities[0]) == (
        11,
        pytest.approx(odds / (1 + odds), rel=1e-5),
    )
    assert matched.weights[0, 0, -1] == pytest.approx(odds / (1 + odds), rel=1e-5)


def test_ensemble_draws_have_each_members_moments():
    ensemble = GaussianEnsemble({"w": np.array([[0.0], [10.0]])}, {"w": np.array([[1.0], [2.0]])})
    draws = np.array([ensemble.sample_weights(index, 0)["w"][0] for index in range(2000)]).reshape(-1, 2)
    np.testing.assert_allclose(draws.mean(0), [0, 10], atol=1e-5)
    np.testing.assert_allclose(draws.std(0), [1, 2], rtol=4 / np.sqrt(1000))


@pytest.mark.parametrize("beam_pixels", [2.5, 4.0, 7.0])
@pytest.mark.parametrize(("gaussians", "expected"), [(DOUBLE, "FRII"), (JETS, "FRI"), (POINT, "compact")])
def test_galaxy_has_same_class_and_host_at_any_pixel_size(survey, gaussians, expected, beam_pixels):
    association, prediction, probs = classify_image(survey, render_snr(gaussians, beam_pixels), beam_pixels)
    assert association.galaxy_count == 1
    assert probs[0, survey.class_names.index(expected)] > 0.85
    assert abs(prediction.positions[0] @ [1, 1j] / beam_pixels - CENTRE) < 0.3


@pytest.mark.parametrize("beam_pixels", [3.0, 4.0, 6.0, 8.0, 9.0])
def test_thinned_cloud_keeps_flux_and_peaks(survey, beam_pixels):
    association = classify_image(survey, render_snr(DOUBLE, beam_pixels), beam_pixels, draws=1)[0]
    islands, prominences = association.islands, association.components.prominences
    ((_, _, clouds),) = iterate_clouds(association, np.zeros(1, int), np.full(1, 0.5))
    expected_flux = (islands.snr - 3).sum() * islands.pixel_area
    assert ((clouds.snr - 3).clip(0) * clouds.areas).sum() == pytest.approx(expected_flux, rel=0.02)
    assert sorted(clouds.prominences[clouds.prominences > 0]) == sorted(prominences[prominences > 0])
    assert np.count_nonzero(clouds.snr) < 1.15 * len(islands.snr) * (3 / beam_pixels) ** 2


def test_field_differs_only_if_many_galaxies_are_outliers(survey):
    galaxies = survey.shift.galaxies
    faint_half = galaxies[galaxies[:, 2] < np.median(galaxies[:, 2])]
    assert not survey.shift.test_batch(faint_half).differs
    faint_half[::4, 1] += 8
    assert "DIFFER" in (message := str(survey.shift.test_batch(faint_half)))
    assert "higher width in beams" in message


def test_unrelated_diffuse_sources_are_separate_galaxies(survey):
    rng = np.random.default_rng(0)
    image = simulate_noise((396, 396), 3.0, rng)
    centres = 66 * (np.indices((6, 6)).reshape(2, -1).T + rng.uniform(0.35, 0.65, (36, 2)))
    for centre in centres:
        add_gaussian(image, centre, 3.0 * rng.choice([2, 4, 6]), rng.choice([8, 12, 30]))
    association = survey.associate_islands(find_islands(image, np.eye(2) / 3))
    islands = association.islands
    nearest = islands.island_indices[KDTree(islands.pixels).query(centres)[1]]
    assert len(set(association.galaxy_indices[nearest])) >= 34


@pytest.mark.parametrize("beam_pixels", [3.0, 4.0, 6.0])
def test_rotated_and_mirrored_image_gives_same_draws(survey, beam_pixels):
    image = render_snr(JETS, beam_pixels)
    image += simulate_noise(image.shape, beam_pixels, np.random.default_rng(0))
    _, expected, _ = classify_image(survey, image, beam_pixels)
    _, actual, _ = classify_image(survey, np.ascontiguousarray(image.T), beam_pixels)
    np.testing.assert_allclose(np.exp(actual.logits), np.exp(expected.logits), atol=2e-3)
    np.testing.assert_allclose(actual.positions[:, ::-1], expected.positions, atol=0.02)


def test_galaxy_is_independent_of_others_in_batch(survey):
    prediction = survey.classify_stamps(stamps := bnnrg.datasets.simulate(40).images, draws=10)
    subset = survey.classify_stamps(stamps[[33, 2]], draws=10)
    np.testing.assert_allclose(subset.logits, prediction.logits[:, [33, 2]], atol=1e-4)
    np.testing.assert_allclose(subset.positions, prediction.positions[[33, 2]], atol=1e-4)


@pytest.mark.parametrize("has_hosts", [False, True])
def test_images_classified_together_give_their_separate_results(survey, has_hosts):
    selections, parts = [], []
    for gaussians, beam_pixels in (DOUBLE, 3.0), (POINT, 4.0), ([*JETS, (25j, 1, 30)], 5.0):
        hosts = beam_pixels * np.array([[5, 5], [CENTRE.real, CENTRE.imag]]) if has_hosts else None
        association, part, _ = classify_image(
            survey, render_snr(gaussians, beam_pixels), beam_pixels, hosts=hosts
        )
        selections.append(GalaxySelection(association, np.arange(association.galaxy_count), hosts))
        parts.append(part)
    for name, actual in vars(survey.classify_selections(selections)).items():
        np.testing.assert_allclose(actual, vars(concatenate_galaxies(parts))[name], atol=1e-4, err_msg=name)


def test_fainter_galaxy_has_wider_interval(survey):
    bright, faint = (classify_image(survey, gain * render_snr(JETS))[1] for gain in (2, 0.25))
    assert np.ptp(np.exp(faint.logits[:, 0, 0])) > 2 * np.ptp(np.exp(bright.logits[:, 0, 0]))


def test_host_is_found_among_candidates_or_reported_missing(survey):
    host = 3 * np.array([[CENTRE.real, CENTRE.imag]])
    others = np.random.default_rng(1).uniform(0, 180, (80, 2))
    others = others[np.hypot(*(others - host).T) > 15]
    image = render_snr(DOUBLE)
    assert classify_image(survey, image, hosts=np.r_[others, host])[1].host_indices.tolist() == [len(others)]
    assert classify_image(survey, image, hosts=others)[1].host_indices.tolist() == [-1]
    assert classify_image(survey, image, hosts=others[:0])[1].host_indices.tolist() == [-1]


def test_crowded_point_sources_are_compact(survey):
    rng = np.random.default_rng(5)
    image = simulate_noise((600, 600), 3.0, rng)
    for position in rng.uniform(0, 600, (500, 2)):
        add_gaussian(image, position, 3.0, min(6 * (1 + rng.pareto(0.8)), 1000))
    association, _, probs = classify_image(survey, image)
    assert np.mean(probs.argmax(1)[association.galaxy_indices] == survey.class_names.index("compact")) > 0.97


def test_blank_input_gives_no_galaxy(survey):
    association, prediction, _ = classify_image(survey, np.zeros((30, 30), np.float32))
    assert (association.galaxy_count, prediction.logits.shape) == (0, (40, 0, 3))


@pytest.mark.real_data
def test_mirabest_test_galaxies_are_unseen_and_classified(survey):
    splits = bnnrg.datasets.mirabest()
    assert survey.was_trained_on(splits.train).all()
    evaluation = bnnrg.evaluate(survey, splits.test)
    assert evaluation.sources == 104
    # The cross-validated error, plus two of its standard errors on this many galaxies.
    assert evaluation["error"] < 12


def test_shipped_file_is_small_and_round_trips(survey, tmp_path):
    assert get_posterior_path("survey").stat().st_size < 5e6
    survey.select_scheme("radiogalaxynet").save(tmp_path / "copy.h5")
    loaded, stamps = bnnrg.load(tmp_path / "copy.h5"), bnnrg.datasets.simulate(3)
    assert loaded.class_names == ("FRI", "FRII", "FRX", "R", "compact")
    np.testing.assert_array_equal(
        loaded.select_scheme("default").predict(stamps).logits, survey.predict(stamps).logits
    )
    with pytest.raises(bnnrg.InputError, match="choose from default, radiogalaxynet"):
        survey.select_scheme("other")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda file: file.attrs.modify("format_version", 99), "upgrade bnnrg"),
        (lambda file: file["trunk/means/host.bias"].write_direct(np.full((5, 5), np.nan)), "must be finite"),
        (lambda file: file.move("schemes/1/head", "unused"), "copy.h5"),
    ],
)
def test_corrupt_file_is_refused(corrupt, message, tmp_path):
    with h5py.File(path := shutil.copy(get_posterior_path("survey"), tmp_path / "copy.h5"), "r+") as file:
        corrupt(file)
    with pytest.raises(bnnrg.InputError, match=message):
        bnnrg.load(path)


def test_conformalize_replaces_only_classes_that_data_has(survey):
    calibrated = survey.conformalize(data := bnnrg.datasets.simulate(12))
    expected = [*np.bincount(data.labels), np.sum(survey.validation.labels == 2)]
    assert np.bincount(calibrated.conformal.labels).tolist() == expected
    used = replace(survey, used_galaxies=survey.used_galaxies.add_galaxies(data, 3))
    with pytest.raises(bnnrg.InputError, match="trained on"):
        used.conformalize(data)
