"""Shift p-values, conformal sets and recalibration."""

from functools import cache

import numpy as np
import pytest
from scipy import ndimage
from scipy.special import softmax

import bnnrg
from bnnrg import metrics
from bnnrg.classifier.morphology import measure_morphology
from bnnrg.classifier.shift import ShiftDetector
from bnnrg.metrics.conformal import fit_temperature
from examples import (
    fit_tiny_model,
    make_spots,
    make_tiny_model,
    make_tiny_splits,
    write_set,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:conformal sets of coverage"),
    pytest.mark.filterwarnings("ignore::bnnrg.ConvergenceWarning"),
    pytest.mark.xdist_group("tiny"),
]


@cache
def build_detector_and_test_images():
    return ShiftDetector.from_stamps(bnnrg.datasets.simulate(300).images), bnnrg.datasets.simulate(
        200, seed=1
    ).images


def test_shift_pvalues_are_uniform_in_distribution():
    detector, test_images = build_detector_and_test_images()
    pvalues = detector.compute_pvalues(measure_morphology(test_images))
    for level in 0.05, 0.5:
        assert abs(np.mean(pvalues <= level) - level) < 3 * np.sqrt(level * (1 - level) * (1 / 300 + 1 / 200))
    assert not detector.test_batch(measure_morphology(test_images)).differs


def test_shift_pvalues_are_small_for_shifted_images():
    detector, test_images = build_detector_and_test_images()
    noise = np.random.default_rng(0).normal(size=(5, 300, 300))
    point = np.exp(-np.add.outer(*[(np.arange(300) - 149.3) ** 2] * 2) / (2 * 1.27**2))
    stamps = [bnnrg.sky.preprocess(field) for field in (*noise, *(noise + 50 * point))]
    assert (
        bnnrg.pretrained()
        .shift.compute_pvalues(
            measure_morphology(np.array([*stamps, 0 * test_images[0], 0 * test_images[0] + 9]))
        )
        .max()
        < 0.05
    )
    blurred = ndimage.gaussian_filter(test_images[:100], (0, 1.4, 1.4))
    assert "DIFFER" in str(detector.test_batch(measure_morphology(blurred)))


def test_morphology_is_invariant_under_rotation_and_reflection():
    images = bnnrg.datasets.simulate(6).images
    for transformed in np.rot90(images, axes=(1, 2)), images[:, ::-1]:
        np.testing.assert_allclose(measure_morphology(transformed), measure_morphology(images), atol=0.02)


def sample_calibrated_logits(rng, count, classes=3):
    logits = rng.normal([1.5, 0, -1][:classes], 2, (count, classes))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.parametrize("coverage", [0.8, 0.95])
def test_conformal_sets_cover_each_class_despite_miscalibration(coverage):
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        logits, labels = sample_calibrated_logits(rng, 800)
        probs = softmax(3 * logits + [2, 0, 0], 1)
        sets = metrics.compute_conformal_sets(
            probs[400:], probs[np.arange(400), labels[:400]], labels[:400], coverage
        )
        covered.append([sets[labels[400:] == label, label].mean() for label in range(3)])
    mean, error = np.mean(covered, 0), np.std(covered, 0) / 300**0.5
    assert (mean > coverage - 3 * error).all()
    assert mean.min() < coverage + 1 / 30 + 3 * error.max()


def test_conformal_sets_always_hold_class_with_too_few_labels():
    sets = metrics.compute_conformal_sets(
        np.array([[0.0, 0.04, 0.96]]), np.full(37, 0.9), np.arange(37) >= 18, 0.95
    )
    assert sets.tolist() == [[True, False, True]]


def test_temperature_corrects_overconfidence():
    logits, labels = sample_calibrated_logits(np.random.default_rng(0), 5000)
    assert fit_temperature(2.5 * logits[None], labels) == pytest.approx(2.5, rel=0.08)
    assert fit_temperature(np.array([[[3.0, 0.0]] * 5]), np.zeros(5, int)) > 0.5


def test_error_by_coverage_and_balanced_error_match_known_values():
    probs, labels = np.array([[0.6, 0.4], [0.1, 0.9], [0.7, 0.3], [0.2, 0.8]]), np.array([1, 1, 0, 1])
    np.testing.assert_allclose(
        metrics.error_by_coverage(probs, labels), [[0.25, 0.5, 0.75, 1], [0, 0, 0, 0.25]]
    )
    assert metrics.balanced_error(probs, labels) == pytest.approx(1 / 6)


def test_calibration_rejects_training_samples(tmp_path):
    posterior, data = fit_tiny_model("ivon"), make_tiny_splits()
    expected = posterior.predict(data.validation).probs[np.arange(10), data.validation.labels]
    np.testing.assert_array_equal(posterior.conformal.probs, expected)
    for calibrate in posterior.recalibrate, posterior.conformalize:
        with pytest.raises(bnnrg.InputError, match="23 of these galaxies were trained on"):
            calibrate(data.train)
    tempered = posterior.recalibrate(data.validation)
    with pytest.raises(bnnrg.InputError, match="conformalize"):
        tempered.predict(data.test).sets()
    with pytest.raises(bnnrg.InputError, match="fitted the temperature"):
        tempered.conformalize(data.validation)

    (final := tempered.conformalize(data.test)).save(tmp_path / "p.h5")
    loaded, unscaled = (
        bnnrg.load(tmp_path / "p.h5", posterior.model).predict(make_spots(9, 5)),
        posterior.predict(make_spots(9, 5)),
    )
    np.testing.assert_allclose(loaded.logits * final.logit_temperature, unscaled.logits, rtol=1e-5)
    np.testing.assert_array_equal(loaded.sets(0.8), final.predict(make_spots(9, 5)).sets(0.8))
    np.testing.assert_array_equal(loaded.shift_pvalue, unscaled.shift_pvalue)


def test_early_stopping_excludes_validation_set_from_calibration():
    posterior = bnnrg.fit(
        make_tiny_model(),
        make_tiny_splits(),
        epochs=2,
        keep="best_loss",
    )
    assert posterior.conformal is None
    with pytest.raises(bnnrg.InputError, match="10 of these galaxies were trained on"):
        posterior.conformalize(make_tiny_splits().validation)


def test_fit_starts_from_posterior():
    start = fit_tiny_model("ivon")
    posterior = bnnrg.fit(
        make_tiny_model(), make_spots(20, seed=7), start=start, epochs=1, learning_rate=1e-12
    )
    np.testing.assert_allclose(posterior.approximation.mean, start.approximation.mean, atol=1e-6)
    assert posterior.was_trained_on(make_tiny_splits().train).all()
    with pytest.raises(bnnrg.InputError, match="another network"):
        bnnrg.fit(bnnrg.Classifier(image_size=6), make_spots(20), start=start)


@pytest.mark.optimised
def test_calibrate_command_splits_labels_in_half(run_command, tmp_path):
    galaxies = bnnrg.datasets.simulate(20)
    data = write_set(tmp_path / "set.h5", galaxies.images, galaxies.labels)
    assert run_command("calibrate", "pretrained", "--data", data, "--out", tmp_path / "p.h5")[0] == 0
    posterior = bnnrg.load(tmp_path / "p.h5")
    assert np.bincount(posterior.conformal.labels).tolist() == [5, 5]
    assert len(posterior.provenance.recalibrated_on) == 10


def test_calibration_leaves_out_a_few_used_galaxies():
    posterior, train, new = fit_tiny_model("ivon"), make_tiny_splits().train, make_spots(50, seed=8)
    mixed = np.r_[train.images[:1], new.images], np.r_[train.labels[:1], new.labels]
    with pytest.warns(bnnrg.InputWarning, match="1 of these galaxies were trained on.*other 50"):
        calibrated = posterior.conformalize(mixed)
    np.testing.assert_array_equal(calibrated.conformal.probs, posterior.conformalize(new).conformal.probs)
