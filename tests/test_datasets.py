"""The built-in data sets, class mapping and splitting."""

import io
import os
import pickle

import numpy as np
import pytest

import bnnrg
from bnnrg import datasets
from bnnrg.datasets import mirabest_archive, shifted
from bnnrg.datasets.identity import GalaxyIdentities
from bnnrg.datasets.splitting import group_neighbours, split_stratified
from examples import make_spots, write_set


def test_unpickler_accepts_only_arrays():
    def round_trip_pickle(value):
        return mirabest_archive._ArrayUnpickler(io.BytesIO(pickle.dumps(value, protocol=3))).load()

    np.testing.assert_array_equal(round_trip_pickle(np.arange(3)), [0, 1, 2])
    with pytest.raises(bnnrg.InputError, match="not an array class"):
        round_trip_pickle(os.getcwd)


@pytest.mark.real_data
def test_mirabest_splits_match_paper():
    data, reseeded = datasets.mirabest(), datasets.mirabest(seed=1)
    assert (len(data.train), len(data.validation), len(data.test)) == (584, 145, 104)
    assert np.bincount(np.r_[data.train.labels, data.validation.labels]).tolist() == [348, 381]
    assert np.bincount(data.test.labels).tolist() == [49, 55]
    assert len({*data.train.ids, *data.validation.ids, *data.test.ids}) == 833
    assert (data.train.images.dtype, data.train.images.shape[1:]) == (np.uint8, (150, 150))
    assert (data.train.images / 255).mean() == pytest.approx(0.0031, abs=2e-4)
    assert (data.train.images / 255).std() == pytest.approx(0.035, abs=1e-3)
    assert set(reseeded.validation.ids) != set(data.validation.ids)
    np.testing.assert_array_equal(reseeded.test.ids, data.test.ids)


@pytest.mark.real_data
def test_mirabest_subsets_partition_archive():
    total_count = 0
    for subset, codes in (
        ("confident", {"10": 0, "20": 1}),
        ("uncertain", {"11": 0, "21": 1}),
        ("hybrid", {"30": 2, "31": 2}),
    ):
        data = datasets.mirabest(subset=subset)
        for split in data.train, data.validation, data.test:
            assert [codes[name[:2]] for name in split.ids] == split.labels.tolist()
            total_count += len(split)
    assert total_count == 1256


def test_simulated_galaxies_follow_fanaroff_riley_definition():
    data = datasets.simulate(60, seed=3)
    np.testing.assert_array_equal(data.images[:5], datasets.simulate(5, seed=3).images)
    assert "simulated" in data.name
    assert (data.images.max((1, 2)) == 255).all()
    assert 0.9 < (data.images == 0).mean() < 0.995
    y, x = np.unravel_index(data.images.reshape(60, -1).argmax(1), (150, 150))
    peak_is_off_centre = np.hypot(y - 74.5, x - 74.5) > 4.5
    assert np.mean(peak_is_off_centre == data.labels) > 0.8


def test_labels_are_mapped_by_class_name():
    data = bnnrg.Dataset(make_spots(3).images, [0, 1, 1], ("FRII", "FRI"))
    assert data.map_labels(("FRI", "FRII")).tolist() == [1, 0, 0]
    with pytest.raises(bnnrg.InputError, match="'FRII'"):
        data.map_labels(("FRI", "Hybrid"))


def test_set_split_is_stratified_with_fixed_test_set(tmp_path):
    data = make_spots(60, classes=3)
    path = write_set(tmp_path / "set.h5", data.images, data.labels, class_names=["a", "b", "ç"])
    first, second = datasets.open_splits(path, 0), datasets.open_splits(path, 1)
    assert first.train.class_names == ("a", "b", "ç")
    assert [np.bincount(split.labels).tolist() for split in (first.train, first.validation)] == [
        [14] * 3,
        [3] * 3,
    ]
    assert sorted([*first.train.ids, *first.validation.ids, *first.test.ids]) == list(range(60))
    np.testing.assert_array_equal(first.test.ids, second.test.ids)
    assert set(first.validation.ids) != set(second.validation.ids)


def test_split_groups_neighbours_and_duplicates():
    rng = np.random.default_rng(0)
    centres = np.stack([rng.uniform(0, 360, 100), rng.uniform(-80, 80, 100)], 1)
    centres[0] = 359.999, 0
    images = rng.integers(0, 255, (200, 150, 150), np.uint8)
    images[3] = images[2]
    data = bnnrg.Dataset(images, np.arange(200) % 4 == 0, positions=np.vstack([centres, centres + 0.02]))
    assert len(set(group_neighbours(data, GalaxyIdentities.from_dataset(data)))) == 99
    splits = split_stratified(data, seed=1)
    assert sum(len({*split.ids % 100}) for split in splits) == 100
    assert [np.bincount(split.labels).tolist() for split in splits[1:]] == [[22, 8]] * 2
    np.testing.assert_array_equal(split_stratified(data, seed=2)[2].ids, splits[2].ids)


def test_shifted_images_are_resampled_to_training_scale(tmp_path):
    # 90 pixels of 1.2 arcseconds are 60 of 1.8.
    path = write_set(
        tmp_path / "other.h5", np.full((3, 90, 90), 200, np.uint8), [0, -1, 1], pixel_scale_arcsec=1.2
    )
    images = datasets.read_shifted(path).images
    assert len(images) == 2
    np.testing.assert_array_equal(images[0] > 100, np.pad(np.ones((60, 60)), 45))


@pytest.mark.real_data
def test_substitute_sets_have_expected_names_and_sizes():
    assert {data.name: len(data) for data in shifted.load_stand_ins()} == {
        "DECaLS (stand-in for GalaxyMNIST)": 104,
        "LoTSS DR1 (stand-in for MIGHTEE)": 150,
    }


def test_greyscale_conversion_uses_exact_integer_weights():
    colours = np.random.default_rng(0).integers(0, 256, (8, 150, 150, 3), np.uint8)
    thousandths = (colours.astype(int) * [299, 587, 114]).sum(-1)
    assert (thousandths % 1000 == 500).sum() > 100
    np.testing.assert_array_equal(shifted.resize_to_stamps(colours), np.rint(thousandths / 1000))
