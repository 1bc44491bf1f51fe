"""A galaxy counts once, and each interval covers its true value."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from scipy.special import softmax

import bnnrg
from bnnrg import metrics
from bnnrg.datasets.identity import GalaxyIdentities
from bnnrg.datasets.splitting import split_stratified
from bnnrg.metrics.report import compute_scores
from examples import fit_tiny_model, make_spots, make_tiny_splits, write_set

uses_tiny_fits = pytest.mark.xdist_group("tiny")
allow_few_labels = pytest.mark.filterwarnings("ignore:conformal sets of coverage")


def repeat_in_eight_orientations(data):
    images = [np.rot90(stack, k, (1, 2)) for stack in (data.images, data.images[:, ::-1]) for k in range(4)]
    return bnnrg.Dataset(np.concatenate(images), np.tile(data.labels, 8), ids=np.tile(data.ids, 8))


@pytest.mark.parametrize(
    ("source_count", "margin", "overconfidence", "rare_fraction"),
    [(100, 2.0, 1.0, 0.5), (47, 3.0, 1.0, 0.05), (30, 4.0, 1.0, 0.5), (100, 3.5, 3.0, 0.3)],
    ids=["ordinary", "rare-class", "zero-errors", "overconfident"],
)
def test_intervals_cover_population_scores(source_count, margin, overconfidence, rare_fraction):
    rng, trial_count = np.random.default_rng(0), 150
    labels = (rng.random(source_count * trial_count) < rare_fraction).astype(int)
    log_odds = margin * rng.normal(margin * (labels - 0.5)) + np.log(rare_fraction / (1 - rare_fraction))
    logits = (overconfidence * log_odds + rng.normal(0, 0.3, (4, len(labels))))[..., None] * [0, 1]
    logits, probs = logits.astype(np.float32), softmax(logits, -1).mean(0)
    expected = {
        name: getattr(metrics, name)(probs, labels)
        for name in ("error", "balanced_error", "nll", "brier", "ece")
    }
    expected["uce"] = metrics.uce(logits, labels)
    trials = [compute_scores(logits[:, i::trial_count], labels[i::trial_count]) for i in range(trial_count)]
    for name, value in expected.items():
        low, high = np.array(
            [scores[name].interval for scores in trials if np.isfinite(scores[name].value)]
        ).T
        coverage = np.mean((low <= float(value)) & (float(value) <= high))
        assert coverage > 0.95 - 2 * np.sqrt(0.95 * 0.05 / len(low)), name
        assert low.min() >= 0
        assert name not in ("error", "balanced_error") or high.max() <= 1


def test_intervals_approach_normal_theory_in_large_sample():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 5000)
    logits = (rng.normal(labels - 0.5)[None, :, None] * [0, 1]).astype(np.float32)
    losses = -np.log(softmax(logits[0], 1)[np.arange(5000), labels])
    scores = compute_scores(logits, labels)
    assert np.ptp(scores["nll"].interval) == pytest.approx(2 * 1.96 * losses.std() / 5000**0.5, rel=0.1)
    assert np.ptp(scores["balanced_error"].interval) == pytest.approx(
        np.ptp(scores["error"].interval), rel=0.1
    )
    assert scores["ece"].interval[1] < 0.05


def test_split_keeps_orientations_of_galaxy_together():
    splits = split_stratified(repeat_in_eight_orientations(make_spots(80, size=20)), seed=0)
    assert [(len(set(split.ids)), len(split)) for split in splits] == [(56, 448), (12, 96), (12, 96)]


def test_identities_match_rotated_and_shifted_copies_only():
    galaxies, rng = bnnrg.datasets.simulate(40), np.random.default_rng(0)
    images = [
        ndimage.rotate(image[::-1], rng.uniform(0, 360), reshape=False, order=1) for image in galaxies.images
    ]
    copies = GalaxyIdentities.from_dataset(bnnrg.Dataset(np.roll(images, 1, 2)))
    rows, other_rows = copies.match_galaxies(GalaxyIdentities.from_dataset(galaxies))
    np.testing.assert_array_equal(rows, other_rows)
    assert len(rows) >= 36


@uses_tiny_fits
@allow_few_labels
def test_copies_add_no_evidence_to_intervals_or_conformal_sets():
    posterior, data = fit_tiny_model("ivon"), make_spots(30, seed=5)
    copies = repeat_in_eight_orientations(data)
    expected, evaluation = bnnrg.evaluate(posterior, data), bnnrg.evaluate(posterior, copies)
    assert (evaluation.sources, evaluation.intervals) == (30, expected.intervals)
    assert "210 images repeat a galaxy" in str(evaluation)
    np.testing.assert_equal(
        vars(posterior.conformalize(copies).conformal), vars(posterior.conformalize(data).conformal)
    )


@uses_tiny_fits
@allow_few_labels
def test_evaluation_leaves_out_trained_and_calibrated_galaxies(tmp_path):
    splits, calibration_set, new_set = make_tiny_splits(), make_spots(12, seed=6), make_spots(7, seed=7)
    posterior = fit_tiny_model("ivon").recalibrate(calibration_set[:6]).conformalize(calibration_set[6:])
    posterior.save(tmp_path / "p.h5", include_data=False)
    parts = splits.train, calibration_set, new_set
    data = (
        np.rot90(np.concatenate([part.images for part in parts]), 1, (1, 2)),
        np.concatenate([part.labels for part in parts]),
    )
    evaluation = bnnrg.evaluate(bnnrg.load(tmp_path / "p.h5", posterior.model), data)
    np.testing.assert_array_equal(evaluation.dataset.images, data[0][-7:])
    assert "23 images were trained on" in str(evaluation)
    assert "12 images were calibrated on" in str(evaluation)


@pytest.mark.real_data
def test_pretrained_posterior_knows_its_galaxies_by_position():
    posterior, splits = bnnrg.pretrained(), bnnrg.datasets.mirabest()
    for split, expected in (splits.train, True), (splits.test, False):
        recut = bnnrg.Dataset(0 * split.images, positions=split.positions + 0.002)
        assert (posterior.was_trained_on(recut) == expected).all()
    assert not posterior.match_usages(splits.test).any()


@uses_tiny_fits
def test_balanced_error_is_undefined_without_a_class():
    evaluation = bnnrg.evaluate(fit_tiny_model("ivon"), make_tiny_splits().test[::2])
    assert json.loads(json.dumps(evaluation.to_dict(), allow_nan=False))["balanced_error"] is None
    assert "No galaxy of FRII was scored" in str(evaluation)


def test_conformal_sets_hold_every_probable_class():
    probs = np.array([[0.487, 0.513], [0.511, 0.489], [0.98, 0.02]])
    sets = metrics.compute_conformal_sets(probs, np.full(200, 0.99), np.arange(200) % 2, 0.95)
    assert sets.tolist() == [[True, True], [True, True], [True, False]]
    sets = metrics.compute_conformal_sets(probs, np.full(200, 0.99), np.arange(200) % 2, 0.1)
    assert sets.sum(1).tolist() == [1, 1, 1]


@uses_tiny_fits
def test_conformalize_warns_of_too_few_labels():
    with pytest.warns(bnnrg.InputWarning, match="need 19 galaxies of each class, but there are 18 of FRII"):
        fit_tiny_model("ivon").conformalize(make_spots(37, seed=8))


def test_tiny_set_names_cause_of_empty_splits(run_command, tmp_path):
    data = make_spots(6)
    path = write_set(tmp_path / "set.h5", data.images, data.labels)
    posterior = bnnrg.pretrained()
    replace(posterior, provenance=replace(posterior.provenance, source=str(path), digests=[])).save(
        tmp_path / "p.h5"
    )
    with pytest.warns(bnnrg.InputWarning, match="too few galaxies of FRI, FRII"):
        stderr = run_command("evaluate", tmp_path / "p.h5", "--split", "test")[2]
    assert "too small to have a test split" in stderr


def test_set_with_too_many_classes_is_rejected(tmp_path):
    path = write_set(tmp_path / "set.h5", make_spots(300).images, np.arange(300) % 150)
    with pytest.raises(bnnrg.InputError, match="150 classes, but the limit is 100"):
        bnnrg.datasets.open_splits(path)
