import os
import subprocess
import sys
import time
from functools import partial

import pytest

from bnnrg.parallel import WorkerLostError, run_tasks
from examples import LOOPBACK_CLUSTER


def test_tasks_are_retried_after_worker_deaths(tmp_path):
    def exit_on_first_attempt(directory, task):
        if task % 4 == 3 and not (directory / str(task)).exists():
            (directory / str(task)).touch()
            time.sleep(0.05)
            os._exit(1)
        time.sleep(0.1)
        return -task

    assert dict(run_tasks(partial(exit_on_first_attempt, tmp_path), range(16), 2)) == {
        i: -i for i in range(16)
    }
    with pytest.raises(WorkerLostError, match="keep dying"):
        list(run_tasks(os._exit, [1, 1], 2))


@pytest.mark.parametrize(
    ("statement", "is_forked"),
    [
        ("pass", sys.platform == "linux"),
        ("import jax", False),
        ("threading.Thread(target=threading.Event().wait, daemon=True).start()", False),
    ],
)
def test_workers_are_forked_only_without_other_threads(statement, is_forked, tmp_path):
    code = f"""
import pathlib, sys, threading
from bnnrg.parallel import run_tasks
from bnnrg.storage import acquire_lock
{statement}
sys.is_parent = True
with acquire_lock(pathlib.Path("lock"), "locked"):
    print(*dict(run_tasks(lambda _: hasattr(sys, "is_parent"), range(2), 2)).values())
    assert pathlib.Path("lock").exists()
"""
    output = subprocess.check_output([sys.executable, "-W", "error", "-c", code], cwd=tmp_path, text=True)
    assert output.split() == [str(is_forked)] * 2


def test_workers_take_one_gpu_each_and_do_not_reserve_its_memory(tmp_path, monkeypatch):
    def get_gpu_settings(task):
        # Each task waits for the other, so that they run in different workers.
        (tmp_path / str(task)).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    results = dict(run_tasks(get_gpu_settings, range(2), 2, gpu_count=2))
    assert sorted(results.values()) == [("3", "false"), ("5", "false")]


def test_lost_scheduler_raises_worker_lost_error(monkeypatch):
    import dask
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=1, threads_per_worker=1, protocol="tcp", processes=False, **LOOPBACK_CLUSTER
    ) as cluster:
        results = run_tasks(time.sleep, [0.1] * 20, scheduler=cluster.scheduler_address)
        next(results)
        cluster.sync(cluster.scheduler.close)
        with pytest.raises(WorkerLostError, match="lost the scheduler"):
            list(results)
        # Closing the cluster waits this long for the scheduler.
        monkeypatch.setitem(dask.config.get("distributed.comm.timeouts"), "connect", "0.2s")
