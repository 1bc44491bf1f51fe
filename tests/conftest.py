import gc
import os
import socket
import tempfile
from pathlib import Path

import pytest

# Importing bnnrg also stops JAX from reserving most of a GPU's memory in each process.
from bnnrg.cli.compilation_cache import ignore_cache_misses

# Read before JAX starts. Workers and the processes that tests start all share one run's compilations.
if "PYTEST_XDIST_WORKER" not in os.environ:
    COMPILATIONS = tempfile.TemporaryDirectory(prefix="bnnrg-tests-")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", COMPILATIONS.name)
    ignore_cache_misses()
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# An idle BLAS thread spins on the core that the other worker needs.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Most tests spend their time compiling. Those marked `optimised` get the code that users get.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"
os.environ["MPLBACKEND"] = "Agg"
# Tracing allocates many objects that stay alive, so frequent collections only cost time.
gc.set_threshold(200_000)
REAL_DATA = os.environ.get("BNNRG_DATA") and str(Path(os.environ["BNNRG_DATA"]).resolve())


def pytest_addoption(parser):
    parser.addoption("--run-gpu-tests-on-cpu", action="store_true", help="do not skip the tests marked gpu")


def pytest_runtest_setup(item):
    # With BNNRG_DATA set, missing data is a failure and never a skip.
    if item.get_closest_marker("real_data") and not REAL_DATA:
        pytest.skip("BNNRG_DATA is not set")
    if item.get_closest_marker("gpu") and not item.config.getoption("--run-gpu-tests-on-cpu"):
        import jax

        if jax.default_backend() != "gpu":
            pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def isolate_environment(request, monkeypatch, tmp_path):
    """No test sees the user's cache, reaches past loopback, or finds real data without asking."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("BNNRG_DATA", raising=False)
    if request.node.get_closest_marker("real_data"):
        monkeypatch.setenv("BNNRG_DATA", REAL_DATA)
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **kwargs):
        if host not in ("127.0.0.1", "localhost"):
            raise socket.gaierror(f"tests may not reach {host}")
        return getaddrinfo(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)


@pytest.fixture(autouse=True)
def set_optimization_level(request, monkeypatch):
    """Enables XLA's optimisations for tests marked `optimised`, also in the processes that they start."""
    import jax

    is_disabled = not request.node.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", is_disabled)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_disabled).lower())


@pytest.fixture
def run_command(capsys, monkeypatch):
    """Runs the command line in this process, and gives its status, output and errors."""
    from bnnrg import cli

    def run_application(*arguments, app=cli.app):
        monkeypatch.setattr("sys.argv", ["bnnrg", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.run_application(app)
        return stopped.value.code or 0, *capsys.readouterr()

    return run_application
