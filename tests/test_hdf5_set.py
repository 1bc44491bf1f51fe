"""The HDF5 set reader, through each function that uses it."""

import h5py
import numpy as np
import pytest

import bnnrg
from bnnrg import datasets
from bnnrg.survey.sources import open_sources
from examples import make_spots, write_set


def test_oversized_set_is_rejected_before_reading(run_command, tmp_path):
    with h5py.File(path := tmp_path / "set.h5", "w") as file:
        file.create_dataset("images", (10**9, 150, 150), "u1", chunks=(1, 150, 150))
    assert "the limit is 16" in run_command("fit", "--data", path, "--out", tmp_path / "p.h5")[2]
    assert "100,000,000 images" in run_command("classify", path, "--out", tmp_path / "t.csv")[2]


@pytest.mark.parametrize("missing_label", [-1, -99, np.nan])
def test_unlabelled_rows_are_excluded_by_every_reader(missing_label, tmp_path):
    images = datasets.simulate(4).images
    path = write_set(tmp_path / "set.h5", images, [1, missing_label, 1, missing_label])
    with h5py.File(path, "r+") as file:
        file.update(ra=[10, 11, 12, 13], dec=[0, 1, 2, 3], targeted=[False, False, True, True])
    data = datasets.read_set(path)
    assert (data.ids.tolist(), data.labels.tolist()) == ([0, 2], [1, 1])
    assert (data.positions.tolist(), data.targeted.tolist()) == ([[10, 0], [12, 2]], [False, True])
    assert open_sources(path).table["labels"].tolist() == [1, None, 1, None]
    counts = bnnrg.cutouts(path, label="labels", out=tmp_path / "labelled.h5")
    assert (counts.class_counts, counts.skipped_counts) == ({"1": 2}, {"unlabelled": 2})
    for actual in data, datasets.read_shifted(path), datasets.read_set(tmp_path / "labelled.h5"):
        np.testing.assert_array_equal(actual.images, images[[0, 2]])


def test_splits_exclude_unlabelled_rows(tmp_path):
    labels = np.arange(60) % 3 - 1
    splits = datasets.open_splits(write_set(tmp_path / "set.h5", make_spots(60).images, labels))
    ids = sorted([*splits.train.ids, *splits.validation.ids, *splits.test.ids])
    assert ids == np.flatnonzero(labels >= 0).tolist()


def test_set_without_labelled_rows_cannot_be_split(tmp_path):
    with pytest.raises(bnnrg.InputError, match=r"no labelled images in set\.h5"):
        datasets.open_splits(write_set(tmp_path / "set.h5", make_spots(3).images, [-1] * 3))


def test_labels_of_wrong_length_are_rejected(tmp_path):
    path = write_set(tmp_path / "set.h5", make_spots(3).images, [0, 1])
    for read_file in datasets.read_set, datasets.read_shifted:
        with pytest.raises(bnnrg.InputError, match=r"'labels' must have shape \(3,\), not \(2,\)"):
            read_file(path)


@pytest.mark.parametrize("read_file", [datasets.read_set, datasets.read_shifted, open_sources])
@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"pixels": np.zeros((2, 8, 8))}, "missing dataset 'images'; the file contains pixels"),
        ({"images": np.zeros((8, 8))}, "'images' must be numbers of shape"),
        ({"images": np.zeros((2, 8, 8), "S1")}, "'images' must be numbers of shape"),
    ],
)
def test_invalid_images_are_rejected_by_every_reader(read_file, contents, message, tmp_path):
    with h5py.File(path := tmp_path / "set.h5", "w") as file:
        file.update(contents)
    with pytest.raises(bnnrg.InputError, match=rf"set\.h5: {message}"):
        read_file(path)
