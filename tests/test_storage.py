"""Protection of existing files, locks and HDF5 without ``flock``, and the compilation cache."""

import errno
import fcntl
import os
import socket
import stat
import subprocess
import sys
from compression import zstd
from pathlib import Path

import h5py
import pytest

from bnnrg import InputError, storage
from bnnrg.cli import compilation_cache
from bnnrg.storage import acquire_lock, open_work_directory, protect_output, read_hdf5, write_text


def raise_unsupported(*args):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.fixture
def disable_flock(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(storage, "HEARTBEAT_SECONDS", 0.02)


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_output_that_appears_during_run_is_kept(has_hard_links, tmp_path, monkeypatch):
    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", raise_unsupported)
    with protect_output(path := tmp_path / "out", overwrite=False):
        write_text(path, "first")
        with pytest.raises(InputError, match="--overwrite"):
            write_text(path, "second")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["first"]
    write_text(path, "unprotected")
    assert path.read_text() == "unprotected"


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
def test_link_to_input_is_rejected_despite_overwrite(create_link, tmp_path):
    (input_path := tmp_path / "input").write_text("pixels")
    with protect_output(path := tmp_path / "out", True, [None, "missing", input_path]):
        create_link(path, input_path)
        with protect_output(path, True), pytest.raises(InputError, match="one of the inputs"):
            write_text(path, "table")
    assert path.read_text() == "pixels"


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664])
def test_output_is_written_through_link_and_keeps_mode(mode, tmp_path):
    (link := tmp_path / "link").symlink_to(target := tmp_path / "store" / "target")
    write_text(link, "first")
    target.chmod(mode)
    write_text(link, "second")
    assert (link.is_symlink(), target.read_text()) == (True, "second")
    assert stat.S_IMODE(target.stat().st_mode) == mode


def test_pipe_is_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(InputError, match="pipe or socket"):
        write_text(path, "text")
    assert path.is_fifo()


@pytest.mark.parametrize("name", ["out.shards", "out.shards/lock"])
def test_unrelated_file_at_work_directory_is_kept(name, tmp_path):
    write_text(tmp_path / name, "notes")
    with pytest.raises(InputError, match=name), open_work_directory(tmp_path / "out", "shards", "key"):
        pass
    assert (tmp_path / name).read_text() == "notes"


@pytest.mark.usefixtures("disable_flock")
def test_running_job_blocks_second_job_through_link(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "out")
    with (
        open_work_directory(tmp_path / "out", "shards", "key"),
        pytest.raises(InputError, match="another run"),
        open_work_directory(link, "shards", "key"),
    ):
        pass
    assert list(tmp_path.iterdir()) == [link]


@pytest.mark.usefixtures("disable_flock")
def test_lock_of_killed_job_on_another_host_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "LEASE_SECONDS", 0.3)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "other-node")
        with acquire_lock(path := tmp_path / "lock", "held"):
            record = path.read_bytes()
    path.write_bytes(record)
    with acquire_lock(path, "held"):
        assert b"other-node" in record
        assert b"other-node" not in path.read_bytes()


@pytest.mark.usefixtures("disable_flock")
def test_lock_without_record_is_taken_over(tmp_path):
    (path := tmp_path / "lock").touch()
    with acquire_lock(path, "held"):
        assert path.stat().st_size


def test_hdf5_is_read_without_lock_and_beside_open_handle(tmp_path):
    with storage.write_hdf5(path := tmp_path / "a.h5") as file:
        file["x"] = 3
    with path.open("rb") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)  # Any attempt to lock the file now fails.
        with read_hdf5(path, "test") as file:
            assert file["x"][()] == 3
    with h5py.File(path), read_hdf5(path, "test") as file:
        assert file["x"][()] == 3


def test_corrupt_cache_entry_is_compiled_again_without_warning(tmp_path):
    program = (
        "from bnnrg.cli import enable_compilation_cache; enable_compilation_cache(); "
        "import jax; print(jax.jit(lambda x: x * 3)(2))"
    )
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "PYTHONWARNINGS": ""}
    subprocess.check_output([sys.executable, "-c", program], env=environment)
    (entry,) = tmp_path.glob("*lambda*-cache")
    entry.write_bytes(entry.read_bytes() + b"the end of a longer write")
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("6\n", "")


def test_compilation_cache_is_private_bounded_and_repaired(monkeypatch):
    def enable_cache():
        monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
        compilation_cache.enable_compilation_cache()
        return Path(os.environ["JAX_COMPILATION_CACHE_DIR"])

    directory, entry = enable_cache(), zstd.compress(os.urandom(1000))
    directory.chmod(0o775)
    (old_path := directory.with_name("other-node") / "old-cache").parent.mkdir()
    for path in old_path, directory / "whole-cache", directory / "truncated-cache":
        path.write_bytes(entry)
    os.utime(old_path, (0, 0))
    enable_cache()
    assert old_path.exists()
    (directory / "truncated-cache").write_bytes(entry[:500])
    (directory / "empty-cache").touch()
    monkeypatch.setattr(compilation_cache, "MAX_CACHE_BYTES", 2000)
    enable_cache()
    assert [path.name for path in directory.parent.glob("*/*-cache")] == ["whole-cache"]
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
