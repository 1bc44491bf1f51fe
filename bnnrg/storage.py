"""Protected, atomic file output, resumable work directories, and HDF5 input whose errors name the file."""

import glob
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import h5py

from bnnrg.errors import BnnrgError, DivergenceError, InputError

PathLike = str | os.PathLike[str]
SPREADSHEET_EXPRESSION_PATTERN = re.compile(r"\s*[-=+@'].*|\d[-+\d.,:/Ee ]*", re.DOTALL)
MEMORY_MAP_THRESHOLD_BYTES = 2**26
"""Arrays larger than this are memory-mapped instead of read."""
LEASE_SECONDS, HEARTBEAT_SECONDS = 15.0, 0.5
"""A lock expires if its holder, which renews it at every heartbeat, has not done so for a whole lease."""


@dataclass(frozen=True)
class OutputRule:
    """The conditions on replacing an existing file. The fields are the parameters of ``protect_output``."""

    path: Path
    overwrite: bool
    input_paths: tuple[Path, ...]
    check_content: Callable[[Path], None] | None

    def check_path(self) -> None:
        """Raise ``InputError`` if ``path`` exists and must not be replaced."""
        if not self.path.exists():
            return
        for input_path in filter(Path.exists, self.input_paths):
            if self.path.samefile(input_path):
                raise InputError(
                    f"the output {self.path} is one of the inputs ({input_path}); choose another name"
                )
        check_replaceable(self.path, self.overwrite)
        if self.check_content:
            self.check_content(self.path)


_OUTPUT_RULES: ContextVar[tuple[OutputRule, ...]] = ContextVar("output_rules", default=())


@contextmanager
def protect_output(
    path: PathLike | None,
    overwrite: bool,
    input_paths: Iterable[PathLike | None] = (),
    check_content: Callable[[Path], None] | None = None,
) -> Iterator[None]:
    """Refuse to replace ``path``: on entry, and whenever ``write_atomically`` commits it within the block.

    An existing file is replaced only if ``overwrite`` is set, it is none of ``input_paths`` (also through a
    link), and ``check_content(path)`` does not raise. Inputs that are None or do not exist are ignored, as is
    a ``path`` of None. The rules of nested blocks all apply, in the calling thread.
    """
    if path is None:
        yield
        return
    inputs = tuple(Path(input_path) for input_path in input_paths if input_path is not None)
    rule = OutputRule(Path(path), overwrite, inputs, check_content)
    rule.check_path()
    with _OUTPUT_RULES.set((*_OUTPUT_RULES.get(), rule)):
        yield


def check_output_rules(path: Path) -> None:
    """Raise ``InputError`` if an enclosing ``protect_output`` block forbids replacing ``path`` now."""
    check_replaceable(path, overwrite=True)
    for rule in _OUTPUT_RULES.get():
        if rule.path.resolve() == path.resolve():
            rule.check_path()


def check_replaceable(path: PathLike, overwrite: bool) -> None:
    """Raise ``InputError`` if ``path`` exists, unless it is a regular file and ``overwrite`` is set."""
    if not (path := Path(path)).exists():
        return
    if not path.is_file():
        file_type = "a directory" if path.is_dir() else "a device, pipe or socket"
        raise InputError(f"{path} is {file_type}; expected a file path")
    if not overwrite:
        raise InputError(
            f"{path} exists; choose another name, or replace it with --overwrite (overwrite=True)"
        )


def flush_to_disk(path: Path) -> None:
    """Block until the contents of ``path`` are on disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def acquire_lock(lock_path: Path, error_message: str) -> Iterator[None]:
    """Hold a lock that needs no ``flock``. If a running process holds it, raise ``InputError``.

    The lock of a killed process is taken over: at once on the same host, else after ``LEASE_SECONDS``.
    """
    from filelock import SoftFileLease, Timeout

    def read_renewal_time() -> int | None:
        # Opening the file bypasses the attribute cache of NFS.
        with suppress(FileNotFoundError), lock_path.open("rb") as file:
            return os.fstat(file.fileno()).st_mtime_ns
        return None

    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lease = SoftFileLease(lock_path, lease_duration=LEASE_SECONDS, heartbeat_interval=HEARTBEAT_SECONDS)
    if lock_path.exists() and lease.owner is None:
        time.sleep(HEARTBEAT_SECONDS)  # Its creator may be about to write its record.
        with suppress(FileNotFoundError):
            if not lock_path.stat().st_size:
                lock_path.unlink()
            elif lease.owner is None:
                raise InputError(f"{lock_path} is not a lock of this version of bnnrg; move or delete it")
    renewal_time = read_renewal_time()
    try:
        lock = lease.acquire(
            timeout=2 * LEASE_SECONDS, cancel_check=lambda: read_renewal_time() not in (None, renewal_time)
        )
    except Timeout:
        raise InputError(error_message) from None
    with lock:
        yield


@contextmanager
def open_work_directory(output_path: Path | None, suffix: str, fingerprint: str) -> Iterator[Path]:
    """Yield the directory ``<output_path>.<suffix>/<fingerprint>``, locked against concurrent runs.

    It is removed on success or divergence, and is kept for resumption after any other error or a kill.
    If ``output_path`` is None, the directory is temporary.
    """
    if output_path is None:
        with TemporaryDirectory(prefix="bnnrg-", ignore_cleanup_errors=True) as temporary_directory:
            yield Path(temporary_directory)
        return
    output_path = _follow_link(output_path)
    root = output_path.with_name(f"{output_path.name}.{suffix}")
    if root.exists() and not root.is_dir():
        raise InputError(f"{root} is a file, but is the work directory of {output_path}; choose another name")
    partial_pattern = f".{glob.escape(output_path.name)}.{'[0-9a-f]' * 8}.partial"
    try:
        with acquire_lock(root / "lock", f"another run is writing {output_path}"):
            check_output_rules(output_path)
            for stale_path in output_path.parent.glob(partial_pattern):
                stale_path.unlink()
            try:
                yield root / fingerprint
            except DivergenceError:
                shutil.rmtree(root / fingerprint, ignore_errors=True)
                raise
            shutil.rmtree(root / fingerprint, ignore_errors=True)
    finally:
        with suppress(OSError):
            root.rmdir()


@contextmanager
def write_atomically(path: PathLike, dry_run: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces ``path`` after the block succeeds, unless ``dry_run`` is set.

    A symbolic link is written through, and an existing file keeps its mode and group.
    """
    target_path = _follow_link(path := Path(path))
    target_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target_path.with_name(f".{target_path.name}.{secrets.token_hex(4)}.partial")
    try:
        if target_path.exists():
            temporary_path.touch(0o600)
        yield temporary_path
        if not dry_run:
            flush_to_disk(temporary_path)
            _commit_file(temporary_path, target_path)
    except OSError as error:
        if error.errno is None:
            raise OSError(f"{path} was not written: {error}") from error
        if error.filename not in (None, str(temporary_path)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _follow_link(path: Path) -> Path:
    return path.resolve() if path.is_symlink() else path


def _commit_file(temporary_path: Path, path: Path) -> None:
    # Unlike a rename, a hard link fails if the path exists. Some file systems have no hard links.
    with suppress(OSError):
        path.hardlink_to(temporary_path)
        return
    check_output_rules(path)
    if path.exists():
        status = path.stat()
        with suppress(OSError):
            shutil.chown(temporary_path, group=status.st_gid)
        with suppress(OSError):
            temporary_path.chmod(stat.S_IMODE(status.st_mode))
    temporary_path.replace(path)


def write_text(path: PathLike, text: str) -> None:
    """Write ``text`` to ``path`` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


@contextmanager
def write_hdf5(path: PathLike) -> Iterator[h5py.File]:
    """Yield a new HDF5 file that replaces ``path`` atomically after the block succeeds."""
    # With a Python file object, a full disk raises OSError; HDF5's native driver can crash on close.
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w+b") as stream,
        h5py.File(stream, "w", track_order=True) as file,
    ):
        yield file


@contextmanager
def read_hdf5(path: PathLike, file_type: str) -> Iterator[h5py.File]:
    """Yield an open HDF5 file. Errors in the block become an ``InputError`` that names ``path``."""
    if not Path(path).is_file():
        raise InputError(f"{path}: no such file")
    try:
        with _open_hdf5(path) as file:
            yield file
    except BnnrgError as error:
        raise InputError(f"{path}: {error}") from error
    except (OSError, LookupError, AttributeError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a valid {file_type} file: {error}") from error


def _open_hdf5(path: PathLike) -> h5py.File:
    """Open ``path`` without ``flock``, which many cluster file systems lack and atomic writes don't need."""
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        # HDF5 requires the locking mode of any handle that this process already has on the file.
        if "locking" not in str(error):
            raise
        return h5py.File(path, "r")


def escape_spreadsheet_text(value: Any) -> Any:
    """Return ``value``, prefixed with ``'`` if a spreadsheet would parse it as a formula, number or date."""
    is_expression = isinstance(value, str) and SPREADSHEET_EXPRESSION_PATTERN.fullmatch(value)
    return f"'{value}" if is_expression else value
