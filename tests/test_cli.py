import json
import re
import subprocess
import sys
from functools import cache

import numpy as np
import pytest

import bnnrg
from examples import SMALL_IMAGE_SIZE, write_set

pytestmark = pytest.mark.filterwarnings("ignore::bnnrg.ConvergenceWarning")
IMAGES, LABELS = bnnrg.datasets.simulate(20).images, np.arange(20) % 2


def test_help_does_not_import_jax():
    code = "import sys, bnnrg.cli; bnnrg.cli.app(['fit', '--help'], standalone_mode=False)"
    code += "; assert 'jax' not in sys.modules"
    process = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)
    assert "--recipe" in process.stdout
    assert process.stderr == ""


def test_help_lists_every_method_and_network(run_command):
    words = set(re.findall(r"\w+", run_command("fit", "--help")[1]))
    assert {*bnnrg.inference.METHODS, *bnnrg.networks.NETWORKS} <= words


@pytest.mark.optimised
def test_demo_uses_and_reports_simulated_data_without_mirabest(run_command, tmp_path, monkeypatch):
    monkeypatch.setattr("bnnrg.datasets.download.RETRY_COUNT", 0)
    monkeypatch.setattr("bnnrg.datasets.simulator.simulate", cache(bnnrg.datasets.simulate))
    exit_status, stdout, stderr = run_command("demo", "--out", tmp_path, "--epochs", 15)
    assert exit_status == 0
    assert "SIMULATED" in stdout
    assert "\r" not in stderr
    assert "\x1b" not in stderr
    assert (tmp_path / "demo-field.png").read_bytes().startswith(b"\x89PNG")
    assert 18 <= int(re.search(r"Found (\d+) galaxies", stdout)[1]) < 70
    html = (tmp_path / "demo-report.html").read_text()
    assert "SIMULATED" in html

    report_path = tmp_path / "evaluation.html"
    scores = json.loads(
        run_command("evaluate", tmp_path / "demo-posterior.h5", "--json", "--report", report_path)[1]
    )
    for page in html, report_path.read_text():
        image_count = 3 + len(scores["misclassified"])
        assert re.findall(r'(?:src|href)="(.{15})', page) == ["data:image/png;"] * image_count
    assert (scores["data"], scores["sources"]) == ("simulated galaxies", 104)
    assert scores["error"] < 25
    assert f">{scores['nll']:.3f}<" in html
    assert f">{scores['uce']:.2f}<" in html


@pytest.mark.real_data
@pytest.mark.optimised
def test_lenet_fit_learns_mirabest_and_non_uniform_scales():
    posterior = bnnrg.fit(bnnrg.Classifier(bnnrg.LeNet()), method="ivon", epochs=25)
    assert bnnrg.evaluate(posterior, bnnrg.datasets.mirabest().validation, draws=25)["error"] < 20
    low_scale, high_scale = np.quantile(posterior.approximation.scale, [0.001, 0.9])
    assert high_scale > 4 * low_scale


def test_fit_and_evaluate_accept_three_class_dataset(run_command, tmp_path):
    labels, class_names = np.arange(60) % 3, ("a", "b", "c")
    noise = np.random.default_rng(0).integers(1, 30, (60, SMALL_IMAGE_SIZE, SMALL_IMAGE_SIZE))
    images = noise + 100 * labels[:, None, None]
    data_path = write_set(tmp_path / "set.h5", images, labels, class_names=class_names)
    posterior_path = tmp_path / "posterior.h5"
    fit_arguments = "fit", "--data", data_path, "--out", posterior_path, "--method", "dropout"
    assert "150 pixels" in run_command(*fit_arguments, "--recipe", "paper")[2]
    assert run_command(*fit_arguments, "--epochs", 2, "--set", "augment=false")[0] == 0
    posterior = bnnrg.load(posterior_path)
    assert (posterior.class_names, posterior.settings["augment"]) == (class_names, False)

    evaluate_arguments = "evaluate", posterior_path, "--draws", 4
    assert run_command(*evaluate_arguments)[1].startswith("9 images of set.h5, 4 draws")
    moved_path = data_path.rename(tmp_path / "moved.h5")
    assert run_command(*evaluate_arguments, "--data", moved_path)[1].startswith("9 images of moved.h5")
    write_set(data_path, np.roll(images[:12], 17, 2), labels[:12], class_names=class_names)
    assert run_command(*evaluate_arguments, "--data", data_path)[1].startswith("12 images of set.h5")


@pytest.mark.parametrize(
    ("images", "labels", "options", "expected_message"),
    [
        (np.full(IMAGES.shape, np.nan), LABELS, [], "NaN"),
        (IMAGES[:, :100], LABELS, [], "shape"),
        (IMAGES, LABELS + 0.5, [], "from 0"),
        (IMAGES, 7 * LABELS, [], "no image has label 1"),
        (IMAGES, 0 * LABELS, [], "two classes"),
        (IMAGES, None, [], "no labelled images"),
        (IMAGES, LABELS, ["--method", "sgd"], "unknown method"),
        (IMAGES, LABELS, ["--network", "vgg"], "unknown network"),
        (IMAGES, LABELS, ["--recipe", "custom"], "unknown recipe"),
        (IMAGES, LABELS, ["--set", "speed=3"], "unknown setting"),
        (IMAGES, LABELS, ["--set", "h0"], "NAME=VALUE"),
        (IMAGES, LABELS, ["--recipe", "paper", "--set", "h0=none"], "h0"),
        (IMAGES, LABELS, ["--epochs", "many"], "--epochs"),
        (IMAGES, LABELS, ["--epochs", "-3"], "epochs must be"),
        (IMAGES, LABELS, ["--start", "missing.h5"], "no such file"),
        (IMAGES, LABELS, ["--colour"], "--colour"),
    ],
)
def test_fit_prints_one_error_line_and_preserves_output_on_invalid_input(
    run_command, tmp_path, images, labels, options, expected_message
):
    (output_path := tmp_path / "posterior.h5").write_text("existing content")
    data_path = write_set(tmp_path / "set.h5", images, labels)
    exit_status, _, stderr = run_command(
        "fit", "--data", data_path, "--out", output_path, "--overwrite", *options
    )
    assert exit_status != 0
    assert re.fullmatch(f"error: .*{expected_message}.*\n", stderr)
    assert output_path.read_text() == "existing content"


def test_commands_reject_dataset_as_posterior_path(run_command, tmp_path):
    data_path = write_set(tmp_path / "set.h5", IMAGES, LABELS)
    assert "--overwrite" in run_command("fit", "--data", "simulated", "--out", data_path)[2]
    assert (
        "is one of the inputs"
        in run_command("fit", "--data", data_path, "--out", data_path, "--overwrite")[2]
    )
    assert "not a bnnrg posterior" in run_command("evaluate", data_path)[2]
