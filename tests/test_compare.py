import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score

import bnnrg
from bnnrg.classifier import defaults
from bnnrg.cli.assignments import parse_grid
from bnnrg.cli.compare import app
from bnnrg.compare import Comparison, CompletedRun, Run, Study, plan_runs, summarize_results, tables
from bnnrg.compare.entries import plan_object_runs
from bnnrg.compare.fingerprint import compute_digest
from bnnrg.compare.results import LearningCurve, read_result, write_result
from bnnrg.datasets.shifted import open_shifted_sets
from bnnrg.datasets.splitting import split_folds
from bnnrg.images.preprocessing import FIRST
from bnnrg.metrics.intervals import compute_paired_interval
from examples import LOOPBACK_CLUSTER, TinyNetwork, make_spots, make_tiny_model, write_set

pytestmark = pytest.mark.xdist_group("compare")
TRAINING_SETTINGS = {"epochs": 2, "batch_size": 7}
SAMPLER_SETTINGS = {"start_epochs": 0, "warmup": 0, "draws": 4, "steps": 1}


class SubsampledTiny(TinyNetwork):
    """``TinyNetwork`` on 36 pixels of a 150-pixel image, which keeps the number of weights small."""

    def __call__(self, images):
        return super().__call__(images[:, 65:89:4, 65:89:4])


@pytest.fixture(scope="module", name="data_path")
def write_simulated_set(tmp_path_factory):
    galaxies = bnnrg.datasets.simulate(20)
    return write_set(tmp_path_factory.mktemp("data") / "set.h5", galaxies.images, galaxies.labels)


def make_result(method="ivon", seed=0, overrides=None, **fields):
    """Return the result of a run with ``overrides`` of its settings, in which ``fields`` are replaced."""
    run = Run(method, method, seed, {"epochs": 3, **(overrides or {})})
    result = CompletedRun(
        run,
        "polar",
        {"test": "0"},
        **dict.fromkeys(["error", "nll", "brier", "ece", "uce", "validation_error", "validation_nll"], 1.0),
        seconds=150.0,
        settings={"augment": True, "temperature": 1.0, **run.settings},
        prior="by layer",
        probs=[[0.9, 0.1], [0.4, 0.6]],
        energy={"test": [0.0, 1.0]},
        auroc={},
        calibration={},
        curve=LearningCurve([1.0, 2.0], [0.7, 0.3]),
        diagnostics=bnnrg.Diagnostics(()),
        device="1 CPU core",
    )
    return replace(result, **fields)


def make_comparison(*results):
    return Comparison.from_results({str(index): result for index, result in enumerate(results)})


def test_paper_plan_has_published_seed_counts_and_settings():
    runs = plan_runs(recipe="paper")
    assert [run.seed for run in runs if run.label == "ivon-100n"] == list(range(10))
    assert sum(run.method == "hmc" for run in runs) == 1
    assert plan_runs(["ivon-100n"], settings={"ess": 5})[0].settings == {"ess": 100}


def test_overrides_apply_only_to_methods_with_that_setting():
    runs = plan_runs(["ivon", "svi", "hmc"], settings={"svi.epochs": 7, "epochs": 3})
    assert [run.settings for run in runs] == [{"epochs": 3}, {"epochs": 7}, {}]
    with pytest.raises(bnnrg.InputError, match=r"hmc\.epochs"):
        plan_runs(["ivon"], settings={"hmc.epochs": 3})


def test_prior_scale_varies_in_ess_sweep_but_not_in_temperature_sweep(data_path):
    splits = bnnrg.datasets.open_splits(data_path)

    def get_prior_scales(sweep):
        return [
            run.build_configuration(splits).model.priors["output.bias"].scale
            for run in plan_runs(recipe="paper", sweeps=[sweep])
        ]

    np.testing.assert_allclose(get_prior_scales("ess"), (np.array([0.1, 1, 10, 100]) * 12 * 1e-4) ** -0.5)
    assert len(set(get_prior_scales("temperature"))) == 1


def test_run_name_depends_on_seed_labels_and_defaults(data_path, tmp_path, monkeypatch):
    def compute_name(path, seed=0):
        return Study(tmp_path, str(path)).compute_run_name(Run("ivon", "ivon", seed))

    galaxies = bnnrg.datasets.read_set(data_path)
    relabelled_path = write_set(tmp_path / "set.h5", galaxies.images, 1 - galaxies.labels)
    original_name = compute_name(data_path)
    assert compute_name(data_path) == original_name
    names = {original_name, compute_name(data_path, seed=1), compute_name(relabelled_path)}
    monkeypatch.setattr(defaults, "POLAR_DEFAULTS", replace(defaults.POLAR_DEFAULTS, ivon_batch_size=5))
    assert len({*names, compute_name(data_path)}) == 4


def test_result_file_rounds_measurements_but_not_settings(tmp_path):
    result = make_result(overrides={"temperature": 1 / 3}, nll=1 / 3)
    write_result(path := tmp_path / "result.json", result)
    assert read_result(path) == replace(result, nll=0.33333)


@pytest.mark.parametrize("content", ['{"run": {"lab', "{}", "[]"])
def test_study_rejects_invalid_result_file(data_path, tmp_path, content):
    (tmp_path / "results").mkdir()
    (tmp_path / "results/run.json").write_text(content)
    with pytest.raises(bnnrg.InputError, match=r"invalid result file .*run\.json"):
        Study(tmp_path, str(data_path))


def test_row_titles_name_overrides_that_differ_within_method():
    overrides = {"temperature": 0.1}
    rows = summarize_results(
        [make_result(), make_result(overrides=overrides), make_result("svi", 0, overrides)]
    )
    assert [row.title for row in rows] == ["ivon", "ivon, temperature=0.1", "svi"]


def test_score_table_has_mean_and_std_over_seeds_and_published_scores():
    results = [make_result("svi", seed, network="lenet", error=error) for seed, error in enumerate([1, 2, 6])]
    table = tables.build_score_table(summarize_results(results), include_published=True)
    assert table[["Seeds", "Error (%)", "Time", "Paper's error"]].to_numpy().tolist() == [
        ["3", "3.00 ± 2.65", "2.5 min", "3.94 ± 0.01"]
    ]


def test_agreement_table_compares_with_longest_hmc_run_on_same_target():
    def make_hmc_result(gradient_count, probs):
        diagnostics = bnnrg.Diagnostics((), chains={"gradients": gradient_count})
        return make_result("hmc", 0, {"steps": gradient_count}, probs=probs, diagnostics=diagnostics)

    rows = summarize_results(
        [
            make_result(),
            make_result("svi", overrides={"temperature": 0.1}),
            make_hmc_result(100, [[0.8, 0.2], [0.7, 0.3]]),
            make_hmc_result(10, [[0.8, 0.2], [0.6, 0.4]]),
        ]
    )
    assert tables.build_agreement_table(rows).to_numpy().tolist() == [
        ["ivon", "0", "0.200", "0.300", "50"],
        ["hmc, steps=10", "0", "0.050", "0.100", "100"],
    ]


def test_sweep_plot_shows_mean_error_against_setting():
    runs = [run for run in plan_runs(seeds=2, sweeps=["ess"]) if run.settings["ess"] <= 1]
    results = [make_result(run=run, error=error) for run, error in zip(runs, [1, 3, 5, 9], strict=True)]
    error_axis = bnnrg.reports.plot_grid(make_comparison(*results), "ess", "error", Figure().subplots())
    np.testing.assert_array_equal(error_axis.lines[0].get_xydata(), [[0.1, 2], [1, 7]])


def test_comparison_rejects_malformed_scheduler_address(run_command, data_path, tmp_path):
    stderr = run_command(
        "--data", data_path, "--out", tmp_path, "--scheduler", "invalid://127.0.0.1", app=app
    )[2]
    assert stderr.startswith("error: no Dask scheduler")


def test_dry_run_prints_duration_and_writes_nothing(run_command, data_path, tmp_path):
    exit_status, stdout, _ = run_command(
        "--recipe", "paper", "--data", data_path, "--out", tmp_path / "output", "--dry-run", app=app
    )
    assert exit_status == 0
    # 25 s + 2 chains x 200,000 trajectories x 50 steps x 12 images x 0.6 ms
    assert "hmc: 1 x 40.0 h" in stdout
    assert "total:" in stdout
    assert not (tmp_path / "output").exists()


def test_comparison_reports_all_runs_and_retries_only_failed_runs(
    run_command, data_path, tmp_path, monkeypatch
):
    def raise_memory_error(*args):
        raise MemoryError("allocation failed")

    monkeypatch.setattr(bnnrg.SVI, "build_guide", raise_memory_error)
    output_directory = tmp_path / "output"
    shifted_path = write_set(tmp_path / "<b>.h5", np.full((3, 40, 40, 3), 99, np.uint8))
    arguments = [
        *("--methods", "svi,ivon,hmc", "--network", "test_compare:SubsampledTiny"),
        *("--data", data_path, "--shifted", shifted_path, "--out", output_directory),
        *(f"--set={name}={value}" for name, value in (TRAINING_SETTINGS | SAMPLER_SETTINGS).items()),
    ]
    exit_status, stdout, _ = run_command(*arguments, app=app)
    assert exit_status == 1
    assert "svi, seed 0 FAILED: MemoryError: allocation failed" in stdout
    assert "hmc (not converged)" in stdout

    runs = pd.read_csv(output_directory / "runs.csv", index_col="method")
    assert runs.status["svi"] == "failed: MemoryError: allocation failed"
    assert runs.status["hmc"].startswith("NOT CONVERGED")
    (posterior_path,) = output_directory.glob("posteriors/ivon-*.h5")
    posterior = bnnrg.load(posterior_path, bnnrg.Classifier(SubsampledTiny()))
    assert json.loads(runs.settings["ivon"]) == posterior.settings
    assert json.loads(runs.settings["svi"]) == TRAINING_SETTINGS | {"warmup": 0}
    evaluation = bnnrg.evaluate(posterior, bnnrg.datasets.open_splits(data_path).test)
    assert runs.nll["ivon"] == pytest.approx(evaluation["nll"], rel=1e-4)
    evaluate_arguments = "evaluate", posterior_path, "--data", data_path, "--json"
    assert "--model module:name" in run_command(*evaluate_arguments)[2]
    scores = json.loads(run_command(*evaluate_arguments, "--model", "test_compare:SubsampledTiny")[1])
    assert scores["nll"] == evaluation["nll"]
    test_energies = evaluation.prediction.energy
    shifted_energies = posterior.predict(bnnrg.datasets.read_shifted(shifted_path)).energy
    expected_auroc = roc_auc_score([0] * len(test_energies) + [1] * 3, [*test_energies, *shifted_energies])
    assert expected_auroc != 0.5
    assert runs["auroc <b>.h5"]["ivon"] == pytest.approx(expected_auroc, abs=1e-4)

    html = (output_directory / "report.html").read_text()
    assert html.count('src="data:image/png') == html.count("src=") == 8
    assert "FAILED" in html
    assert "Paper&#39;s error" not in html

    stdout = run_command(*arguments, app=app)[1]
    assert "1 of 3 runs pending" in stdout
    assert "svi, seed 0: FAILED" in stdout
    assert ": done" not in stdout
    assert "different data" in run_command("--data", data_path, "--out", output_directory, app=app)[2]


@pytest.mark.parametrize(
    "name", ["report.html", "runs.csv", "table.tex", "figures/energy.png", "figures/uce.pdf"]
)
def test_comparison_rejects_unrelated_file_in_output_directory(name, run_command, data_path, tmp_path):
    (path := tmp_path / "output" / name).parent.mkdir(parents=True)
    path.write_text("method,settings,my notes")
    exit_status, _, stderr = run_command("--data", data_path, "--out", tmp_path / "output", app=app)
    assert (exit_status, path.read_text()) == (1, "method,settings,my notes")
    assert f"{name} " in stderr


def test_cluster_completes_runs_after_worker_is_killed(tmp_path):
    from distributed import Client, LocalCluster

    @dataclass(frozen=True, kw_only=True)
    class ScaledIVON(bnnrg.IVON):
        """A local class, which reaches the workers by value, as a notebook's classes do."""

        def build_optimiser(self, objective):
            return optax.chain(super().build_optimiser(objective), optax.scale(0.5))

    def compare_methods(seeds, output_directory, **options):
        methods = {"a/b 5%": (make_tiny_model(), ScaledIVON(covariance="diagonal", **TRAINING_SETTINGS))}
        shifted_sets = [bnnrg.datasets.simulate(3)]
        return bnnrg.compare_methods(
            methods, make_spots(20), seeds, output_directory, shifted=shifted_sets, split_seed=3, **options
        )

    # This also populates the compilation cache that the workers read.
    expected = compare_methods([1], None)
    assert expected[["label", "method", "seed", "split_seed"]].to_numpy().tolist() == [
        ["a/b 5%", "ScaledIVON", 1, 3]
    ]
    assert (np.diff(expected.get_results()[0].curve.seconds, prepend=0) > 0).tolist() == [True, True]
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK_CLUSTER) as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor(1) as executor,
    ):
        worker_pids = client.run(os.getpid)
        future = executor.submit(compare_methods, 2, tmp_path, scheduler=cluster.scheduler_address)
        while not any(tmp_path.glob("posteriors/*.checkpoint/*/ivon")):
            assert not future.done(), future.result()
            time.sleep(0.05)
        busy_address = next(address for address, tasks in client.processing().items() if tasks)
        os.kill(worker_pids[busy_address], signal.SIGKILL)
        comparison = future.result(timeout=200)

    assert [type(result) for result in comparison.get_results()] == [CompletedRun] * 2
    np.testing.assert_allclose(comparison.get_results()[1].probs, expected.get_results()[0].probs, atol=1e-4)
    assert list(comparison["run"][1:]) == list(expected["run"])
    pd.testing.assert_frame_equal(bnnrg.compare.read_comparison(tmp_path), comparison)
    assert r"a/b 5\%" in (tmp_path / "table.tex").read_text()
    # 3.32 inches is 239 points.
    assert b"/MediaBox [ 0 0 239.04 " in (tmp_path / "figures/uce.pdf").read_bytes()


def test_grid_sets_arguments_of_factories_and_settings_of_methods():
    def build_entry(scale):
        return make_tiny_model(prior=dist.Normal(0, scale)), bnnrg.IVON(ess=5.0)

    entries = {"own": build_entry, "hmc": (TinyNetwork(), "hmc")}
    grid = {"scale": np.array([0.1, 1]), "temperature": [0.5], "hmc.steps": [2, 3]}
    runs = plan_object_runs(entries, 6, 1, grid, None, None)
    assert [run.settings for run in runs] == [
        *({"scale": scale, "temperature": 0.5} for scale in (0.1, 1)),
        *({"temperature": 0.5, "steps": steps} for steps in (2, 3)),
    ]
    model, method, _ = runs[0].configuration
    assert (model.priors["layers_0.bias"].scale, method.temperature, method.ess) == (0.1, 0.5, None)
    with pytest.raises(bnnrg.InputError, match="has the setting h1"):
        plan_object_runs(entries, 6, 1, grid | {"h1": [1]}, None, None)
    script_runs = plan_runs(["ivon", "hmc"], grid=parse_grid(["h0=0.1, 1"]), folds=2)
    assert [(run.settings.get("h0"), run.fold) for run in script_runs] == list(
        product([0.1, 1, None], [0, 1])
    )


def test_recipe_applies_to_own_network_and_subclass_of_ivon(data_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("own_methods.py").write_text(
        "import bnnrg\nclass Variant(bnnrg.IVON): pass\nvariant = Variant(b1=0.5)"
    )
    splits = bnnrg.datasets.open_splits(data_path)
    (run,) = plan_runs(["own_methods:variant"], 1, "paper", "test_compare:SubsampledTiny")
    (model, method, _), (lenet, expected) = (
        run.build_configuration(splits),
        bnnrg.recipe("paper", data=splits),
    )
    assert (run.label, type(method).__name__, vars(method)) == (
        "variant",
        "Variant",
        vars(expected) | {"b1": 0.5},
    )
    assert model.priors["layers_0.kernel"].scale == lenet.priors["output.kernel"].scale


def test_result_file_never_causes_an_import(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "named_in_file.py").write_text("raise SystemExit")
    run = Run("own", "named_in_file:Method", network="named_in_file:Network")
    write_result(tmp_path / "results/own.json", make_result(run=run))
    assert "own &" in bnnrg.compare.read_comparison(tmp_path).format_latex()


def test_digest_depends_on_code_and_values_but_not_on_objects():
    def compute_source_digest(source):
        namespace = {"__name__": "__main__"}
        exec(f"import flax.linen as nn, optax, numpyro.distributions as dist\n{source}", namespace)
        return compute_digest(namespace["value"])

    source = """
GAIN = 2
def activate(x): return nn.relu(x) * GAIN
class Network(nn.Module):
    width: int = 4
    @nn.compact
    def __call__(self, x): return activate(nn.Dense(self.width)(x))
value = Network(5), optax.adam(optax.cosine_decay_schedule(0.1, 7)), dist.Normal(0, 0.3)
"""
    edits = (
        ("= 2", "= 3"),
        ("relu", "tanh"),
        ("(5)", "(6)"),
        ("(x))", "(-x))"),
        ("0.1", "0.2"),
        ("0.3", "0.4"),
    )
    digests = {compute_source_digest(source.replace(*edit)) for edit in edits}
    assert len({*digests, compute_source_digest(source), compute_source_digest(f"# comment\n{source}")}) == 7


def test_folds_are_stratified_keep_copies_together_and_exclude_test_split():
    galaxies = make_spots(60, size=12)
    galaxies.targeted[:4] = True
    splits = bnnrg.Splits(galaxies[[*range(40), 10, 11]], galaxies[40:50], galaxies[50:])
    folds = split_folds(splits, 4, seed=0)
    assert sorted(np.concatenate([fold.test.ids for fold in folds])) == sorted([*range(4, 50), 10, 11])
    for fold in folds:
        assert np.bincount(fold.test.labels).tolist() == [6, 6]
        assert not set(fold.test.ids) & {*fold.train.ids, *fold.validation.ids}


def test_differences_pair_galaxies_of_shared_seeds():
    galaxies = {"labels": [0, 0], "galaxies": ["a", "b"]}
    comparison = make_comparison(
        make_result(**galaxies),
        make_result(seed=1, probs=[[0.1, 0.9]] * 2, **galaxies),
        make_result(
            "svi",
            probs=[[0.8, 0.2], [0.9, 0.1]],
            labels=[0, 0],
            galaxies=["b", "a"],
            inferred_sites="output.*",
        ),
    )
    differences = comparison.compute_differences()
    np.testing.assert_allclose(differences["difference"], [-50, np.log(0.5) / 2, -0.32])
    assert (differences["title"][0], differences["seed_count"][0]) == ("svi (output.* only)", 1)
    assert comparison.compute_differences("svi")["difference"][0] == 50
    assert comparison[comparison["label"] == "ivon"].compute_differences().empty
    assert "output.* only" in comparison._repr_html_()
    assert "Mean" not in comparison[["label", "nll"]]._repr_html_()


@pytest.mark.parametrize(("seed_count", "seed_std"), [(1, 0), (3, 0.3)])
def test_paired_interval_covers_true_difference(seed_count, seed_std):
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(100):
        rare_losses = rng.exponential(2, 100) * (rng.random(100) < 0.05)
        differences = (
            rare_losses + rng.normal(0, seed_std, (seed_count, 1)) + rng.normal(0, 0.1, (seed_count, 100))
        )
        low, high = compute_paired_interval(differences, 0)[1]
        covered_count += low < 0.1 < high
    assert covered_count >= 90


def test_shifted_sets_follow_image_size_and_pixel_scale(tmp_path):
    images = np.zeros((1, 150, 150), np.uint8)
    images[:, 65:85, 65:85] = 200
    template = bnnrg.Dataset(np.zeros((1, 64, 64), np.uint8), resolution=FIRST.replace(pixel_arcsec=3.6))
    sources = bnnrg.Dataset(images), write_set(tmp_path / "unscaled.h5", images)
    for dataset, side in zip(open_shifted_sets(sources, template), (10, 20 * 64 / 150), strict=True):
        assert (dataset.images.shape, dataset.resolution) == ((1, 64, 64), template.resolution)
        assert dataset.images.sum() / 200 == pytest.approx(side**2, rel=0.02)
