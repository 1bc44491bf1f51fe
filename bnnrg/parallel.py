"""Independent tasks in this process, in local ones, or on a Dask cluster."""

import concurrent.futures
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from bnnrg.errors import BnnrgError, InputError
from bnnrg.settings import check_count

CONNECT_TIMEOUT_SECONDS = 20
TASKS_PER_WORKER = 3
MAX_RESTARTS = 3
"""Consecutive restarts, with no task finished between them."""
THREAD_LIMIT_VARIABLES = "PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LOKY_MAX_CPU_COUNT"
TASK_LOCK = threading.Lock()
"""NumPyro's handlers share one global stack, so a worker's threads must not run tasks concurrently."""


class WorkerLostError(BnnrgError):
    """The processes that ran a task kept dying."""


def get_cpu_count() -> int:
    """Return how many cores this job may use, given its affinity, its container's quota and SLURM."""
    from loky import cpu_count

    return min(cpu_count(), int(os.environ.get("SLURM_CPUS_PER_TASK") or cpu_count()))


def run_tasks(
    function: Callable[[Any], Any],
    tasks: Sequence[Any],
    workers: int = 1,
    scheduler: str | None = None,
    gpu_count: int = 0,
) -> Iterator[tuple[int, Any]]:
    """Yield each task's index and result as it ends. A task whose worker died is retried.

    Local workers are spread over ``gpu_count`` GPUs, and share them if there are more workers than that.
    """
    check_count("workers", workers)
    call = partial(_call_with_lock, function)
    if scheduler is not None:
        return _run_on_cluster(call, tasks, scheduler)
    if (worker_count := min(workers, len(tasks))) > 1:
        return _run_on_processes(call, tasks, worker_count, gpu_count)
    return enumerate(map(call, tasks))


def _call_with_lock(function: Callable, task: Any) -> Any:
    with TASK_LOCK:
        return function(task)


def _run_on_processes(
    function: Callable, tasks: Sequence[Any], worker_count: int, gpu_count: int
) -> Iterator[tuple[int, Any]]:
    # Unlike multiprocessing, loky does not run the user's script again in each worker.
    from loky import BrokenProcessPool, ProcessPoolExecutor

    limits = dict.fromkeys(THREAD_LIMIT_VARIABLES, str(max(get_cpu_count() // worker_count, 1)))
    pending, failure_count = set(range(len(tasks))), 0
    while failure_count < MAX_RESTARTS:
        pool = ProcessPoolExecutor(
            worker_count,
            context=multiprocessing.get_context("fork") if _is_fork_safe() else None,
            initializer=_init_worker,
            initargs=(os.getpid(), gpu_count, limits),
            env=limits,
        )
        try:
            queued = iter(sorted(pending))
            futures: dict[concurrent.futures.Future, int] = {}
            while pending:
                # A bounded number of tasks in flight bounds the memory of results that await the caller.
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
                    for index in islice(queued, TASKS_PER_WORKER * worker_count - len(futures)):
                        futures[pool.submit(function, tasks[index])] = index
                future = next(concurrent.futures.as_completed(futures))
                yield futures[future], future.result()
                pending.remove(futures.pop(future))
                failure_count = 0
            return
        except BrokenProcessPool:
            failure_count += 1
        finally:
            pool.shutdown(kill_workers=bool(pending))
    raise WorkerLostError("worker processes keep dying, perhaps for lack of memory; try fewer --workers")


def _is_fork_safe() -> bool:
    """Return whether workers can be forked, which saves each the second that its imports take.

    Another thread may hold a lock that the worker would never release. Only filelock's heartbeat allows for
    forks; JAX has threads that Python does not list.
    """
    threads = set(threading.enumerate()) - {threading.current_thread()}
    has_other_threads = any(not thread.name.startswith("filelock") for thread in threads)
    return sys.platform == "linux" and "jax" not in sys.modules and not has_other_threads


def _init_worker(parent_pid: int, gpu_count: int, thread_limits: dict[str, str]) -> None:
    """Select this worker's GPU, leave Ctrl-C to the parent, and exit with it."""
    # A forked worker does not receive the pool's environment.
    os.environ.update(thread_limits)
    if gpu_count > 1:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpu_ids = visible.split(",") if visible else list(map(str, range(gpu_count)))
        # A pool's processes are numbered consecutively, as in "LokyProcess-3".
        worker_number = int(re.split(r"\D", multiprocessing.current_process().name)[-1])
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu_ids[worker_number % gpu_count]
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_monitor_parent, args=(parent_pid,), daemon=True).start()


def _monitor_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(1)


def _run_on_cluster(function: Callable, tasks: Sequence[Any], scheduler: str) -> Iterator[tuple[int, Any]]:
    from distributed import Client, KilledWorker, as_completed

    try:
        client = Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler at {scheduler}, as tcp://HOST:PORT: {error}") from error
    with client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        # Wrapped, so that Dask does not search a task's own lists and dataclasses for futures.
        futures = {client.submit(partial(function, task), pure=False): i for i, task in enumerate(tasks)}
        lost_count = 0
        for future in as_completed(futures, loop=client.loop):
            try:
                yield futures.pop(future), future.result()
            except KilledWorker:
                lost_count += 1
            except concurrent.futures.CancelledError as error:
                raise WorkerLostError(
                    f"lost the scheduler at {scheduler}; the same command resumes"
                ) from error
        if lost_count:
            raise WorkerLostError(f"workers kept dying on {lost_count} task(s), perhaps for lack of memory")
