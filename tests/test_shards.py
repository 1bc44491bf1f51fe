"""Resumption and distribution of ``classify`` runs."""

import errno
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

import bnnrg
from bnnrg.catalogues.readers import read_catalogue
from bnnrg.images.cutouts import CutoutExtractor
from bnnrg.images.flags import Flags
from bnnrg.survey import classification, shards, training_set
from bnnrg.survey.extraction import ExtractionTask
from bnnrg.survey.sources import open_sources
from examples import LOOPBACK_CLUSTER
from sky_examples import FAST_OPTIONS, STAMP_OPTIONS, assert_tables_equal, write_survey

pytestmark = [
    pytest.mark.xdist_group("survey"),
    pytest.mark.optimised,
    pytest.mark.filterwarnings("ignore::bnnrg.ConvergenceWarning"),
]


@pytest.fixture
def survey(tmp_path_factory):
    """The paths of the simulated mosaic and its catalogue."""
    return write_survey(tmp_path_factory.mktemp("survey"))


def test_interrupted_run_recomputes_only_missing_shards(survey, tmp_path, monkeypatch):
    out, processed_batches, process_batch = (
        tmp_path / "out.fits",
        [],
        classification.ClassificationTask.__call__,
    )
    mosaic = survey[0]
    monkeypatch.setattr(shards, "SHARD_SIZE", 2)

    def run_classification(max_batch_count=99, **options):
        def count_batch(self, batch):
            if not len(batch.rows):  # The validation of the settings, which is not a shard.
                return process_batch(self, batch)
            if len(processed_batches) == max_batch_count:
                raise OSError(errno.ENOSPC, "No space left on device")
            processed_batches.append(batch)
            return process_batch(self, batch)

        processed_batches.clear()
        monkeypatch.setattr(classification.ClassificationTask, "__call__", count_batch)
        return bnnrg.classify(
            mosaic, survey[1], out=out, overwrite=True, workers=1, **STAMP_OPTIONS | options
        )

    def interrupt_run():
        original = out.read_bytes()
        with pytest.raises(OSError, match="No space"):
            run_classification(3)
        assert out.read_bytes() == original

    uninterrupted = run_classification()
    interrupt_run()
    assert_tables_equal(run_classification(), uninterrupted)
    assert len(processed_batches) == 1
    interrupt_run()
    truncated_path, corrupt_path, _ = tmp_path.glob("out.fits.shards/*/*.npz")
    truncated_path.write_bytes(truncated_path.read_bytes()[:300])
    content = corrupt_path.read_bytes()
    corrupt_path.write_bytes(content[:100] + bytes(100) + content[200:])
    assert_tables_equal(run_classification(), uninterrupted)
    assert len(processed_batches) == 3
    interrupt_run()
    replace(bnnrg.pretrained(), logit_temperature=2.0).save(tmp_path / "p.h5")
    for change in {"seed": 1}, {"posterior": tmp_path / "p.h5"}:
        run_classification(**change)
        assert len(processed_batches) == 4
    fits.setval(mosaic, "BMAJ", value=0.004)
    assert run_classification()["bnn_coarse_beam"][:5].all()


def test_run_without_output_keeps_no_temporary_file(survey, tmp_path, monkeypatch):
    def list_temporary_files(*args):
        listings.append(list(tmp_path.iterdir()))
        return shards.merge_shards(*args)

    listings = []
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(classification, "merge_shards", list_temporary_files)
    bnnrg.classify(*survey, bnnrg.pretrained(), **FAST_OPTIONS)
    assert listings == [[]]


@pytest.mark.parametrize(
    ("module", "name"),
    [(classification, "out.csv"), (classification, "out.csv.json"), (training_set, "out.csv")],
)
def test_file_that_appears_during_run_is_kept(module, name, survey, tmp_path, monkeypatch):
    def create_file(*args):
        (tmp_path / name).write_text("notes")
        return shards.merge_shards(*args)

    monkeypatch.setattr(module, "merge_shards", create_file)
    run = (
        partial(bnnrg.classify, posterior="pretrained", draws=8)
        if module is classification
        else bnnrg.cutouts
    )
    with pytest.raises(bnnrg.InputError, match=f"{name} exists"):
        run(*survey, out=tmp_path / "out.csv", progress=False)
    assert {path.name: path.read_text() for path in tmp_path.iterdir() if path.is_file()} == {name: "notes"}


def test_killed_parallel_run_resumes_with_same_result(survey, tmp_path, monkeypatch, capsys):
    table, out = tmp_path / "many.ecsv", tmp_path / "out.fits"
    Table.read(survey[1])[np.arange(64) % 8].write(table)
    # The script has no __main__ guard, like most users' scripts.
    (script := tmp_path / "job.py").write_text(
        "import sys, bnnrg, bnnrg.survey.shards\nbnnrg.survey.shards.SHARD_SIZE = 2\n"
        "bnnrg.classify(*sys.argv[1:3], 'pretrained', out=sys.argv[3], workers=2)"
    )
    (temporary_directory := tmp_path / "tmp").mkdir()
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "false", "TMPDIR": str(temporary_directory)}
    with subprocess.Popen([sys.executable, script, survey[0], table, out], env=environment) as process:
        while len(list(tmp_path.glob("out.fits.shards/*/*.npz"))) < 4:
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert not out.exists()
    assert not any(temporary_directory.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(shards, "SHARD_SIZE", 2)
        bnnrg.classify(survey[0], table, "pretrained", out=out, workers=1)
    assert "Resuming" in capsys.readouterr().err
    columns = ["bnn_status", "bnn_p_FRI", "bnn_energy", "bnn_shift_pvalue"]
    assert_tables_equal(read_catalogue(out)[columns], bnnrg.classify(survey[0], table, "pretrained")[columns])


def test_cluster_run_survives_worker_loss(survey, tmp_path, monkeypatch):
    from distributed import Client, LocalCluster

    monkeypatch.setattr(shards, "SHARD_SIZE", 1)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "false")
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **LOOPBACK_CLUSTER) as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor(1) as thread,
    ):
        workers = client.run(os.getpid)
        result = thread.submit(bnnrg.classify, *survey, scheduler=cluster.scheduler_address, **STAMP_OPTIONS)
        while not (busy_workers := [address for address, tasks in client.processing().items() if tasks]):
            assert not result.done(), result.result()
            time.sleep(0.01)
        os.kill(workers[busy_workers[0]], signal.SIGKILL)
        table = result.result(timeout=120)
    assert_tables_equal(table, bnnrg.classify(*survey, workers=1, **STAMP_OPTIONS))


def test_extraction_stage_runs_without_importing_jax(survey):
    batch = open_sources(*survey).create_batch(np.array([4, 5, 0]))
    code = """
import pickle, sys
task, batch = pickle.load(sys.stdin.buffer)
pickle.dump((task(batch), "jax" in sys.modules), sys.stdout.buffer)
"""
    arguments = pickle.dumps((ExtractionTask(CutoutExtractor(), include_flags=True), batch))
    shard, imported_jax = pickle.loads(subprocess.check_output([sys.executable, "-c", code], input=arguments))
    assert not imported_jax
    assert (shard.statuses.tolist(), shard.pixels.shape) == (["ok", "off the images", "ok"], (2, 150, 150))
    assert [Flags(*flags) for flags in shard.flags] == [Flags(unresolved=True), Flags(), Flags()]
