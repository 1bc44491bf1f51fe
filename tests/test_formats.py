"""Files of every released format version open, and corrupt files are rejected."""

import errno
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import bnnrg
from bnnrg.storage import write_atomically

FIXTURES = Path(__file__).with_name("fixtures")
"""Made from simulated galaxies, except that the survey posterior has one member of the shipped weights.

Never regenerate them: they represent the files that users have."""


@pytest.mark.optimised
@pytest.mark.xdist_group("survey")
def test_version_1_files_load_completely():
    posterior, data = (
        bnnrg.load(FIXTURES / "posterior-v1.h5"),
        bnnrg.datasets.read_set(FIXTURES / "set-v1.h5"),
    )
    assert (data.compute_digests()[-1], data.ids[-1], data.class_names) == (
        "f6aeb8ed0569",
        "simulated-0-11",
        ("FRI", "FRII"),
    )
    assert (data.labels.tolist(), data.positions[-1].tolist()) == ([0, 1] * 6, [110, 11])
    np.testing.assert_array_equal(posterior.training_data.images, data.images[:8])
    assert (len(posterior.history["loss"]), len(posterior.conformal.labels)) == (100, 4)

    logits = posterior.model.compute_logits(
        posterior.sites.unflatten_position(posterior.approximation.mean), data.images[:2]
    )
    np.testing.assert_allclose(logits, [[1.3303, -0.8824], [-0.9715, 0.7168]], atol=1e-3)
    prediction = posterior.predict(data[:6])
    np.testing.assert_allclose(prediction.probs[:, 0], [0.792, 0.031, 0.846, 0.59, 0.831, 0.132], atol=0.05)
    np.testing.assert_allclose(13 * prediction.shift_pvalue, [13, 10, 12, 8, 13, 6])


def modify_description(modify):
    """Return a function that applies ``modify`` to a posterior file's JSON description."""

    def corrupt_file(file):
        description = json.loads(file.attrs["description"])
        modify(description)
        file.attrs["description"] = json.dumps(description)

    return corrupt_file


def set_mean_to_nan(file):
    """Set one element of a posterior file's mean to NaN."""
    file["approximation/mean"][0] = np.nan


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda file: file["history"].update(other=h5py.ExternalLink("other.h5", "/")), "a link"),
        (lambda file: file["data"].create_dataset("ra2", (9,), "u1", external="other.bin"), "a link"),
        (
            lambda file: file["history"].create_dataset("huge", (2**40,), "f4", chunks=(9,)),
            "too large for a file",
        ),
        (
            modify_description(
                lambda description: description["model"]["preprocessing"].update(image_size=10**6)
            ),
            "at most 1,024",
        ),
        (
            modify_description(lambda description: description["model"]["options"].update(num_classes=10**9)),
            "class names",
        ),
        (
            modify_description(
                lambda description: description["model"]["priors"]["dense.bias"].update(family="os.system")
            ),
            "unknown prior",
        ),
        (modify_description(lambda description: description.update(class_names=["one"])), "class names"),
        (lambda file: file.pop("shift"), "shift detector"),
        (set_mean_to_nan, "not finite"),
        (
            lambda file: [file["history"].create_dataset(str(i), (10**6,), "u1") for i in range(99)],
            "too large for a file",
        ),
        (lambda file: file.attrs.update(description="[" * 100_000), "not a valid posterior"),
    ],
)
def test_corrupt_posterior_is_rejected(corrupt_file, message, tmp_path):
    with h5py.File(path := shutil.copy(FIXTURES / "posterior-v1.h5", tmp_path / "p.h5"), "r+") as file:
        corrupt_file(file)
    with pytest.raises(bnnrg.InputError, match=rf"p\.h5.*{message}"):
        bnnrg.load(path)


def test_newer_set_version_is_rejected_by_every_reader(tmp_path):
    with h5py.File(path := shutil.copy(FIXTURES / "set-v1.h5", tmp_path / "set.h5"), "r+") as file:
        file.attrs["set_format_version"] = 2
    for read_file in bnnrg.datasets.read_set, bnnrg.datasets.read_shifted, bnnrg.classify:
        with pytest.raises(bnnrg.InputError, match="upgrade bnnrg"):
            read_file(path)


@pytest.mark.parametrize("error", [OSError("Not enough space"), OSError(errno.EROFS, "Read-only")])
def test_write_error_names_output_path(error, tmp_path, monkeypatch):
    def raise_read_only(path):
        raise OSError(errno.EROFS, "Read-only", str(path))

    monkeypatch.setattr(Path, "unlink", raise_read_only)
    with (
        pytest.raises(OSError, match=r"classes\.fits") as error_info,
        write_atomically(tmp_path / "classes.fits"),
    ):
        raise error
    assert "partial" not in str(error_info.value).replace(str(tmp_path), "")


def test_survey_version_1_file_loads_completely():
    posterior, data = bnnrg.load(FIXTURES / "survey-v1.h5"), bnnrg.datasets.read_set(FIXTURES / "set-v1.h5")
    assert posterior.schemes["radiogalaxynet"] == ("FRI", "FRII", "FRX", "R", "compact")
    assert posterior.validation.catalogue_names.tolist() == [data.name] * 12
    # The stored logits are the writer's predictions, so the features must keep their meaning too.
    logits = posterior.predict(data, len(posterior.validation.logits)).logits
    np.testing.assert_allclose(np.exp(logits), np.exp(posterior.validation.logits), atol=5e-3)
