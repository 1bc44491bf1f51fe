"""JAX's persistent compilation cache, kept private, bounded and free of corrupt entries.

JAX never rewrites an entry that it cannot read, and its own size limit needs ``flock``.
"""

import os
import platform
import warnings
from compression import zstd
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

MAX_CACHE_BYTES = 2**29
"""The limit on the entries of all hosts together."""
ENTRY_PATTERN = "*-cache"
CACHE_MISS_WARNINGS = [f"Error {action} persistent compilation cache" for action in ("reading", "writing")]


def enable_compilation_cache() -> None:
    """Enable the cache, in a directory per host because its code is CPU-specific.

    A directory that the user set in ``JAX_COMPILATION_CACHE_DIR`` is used as it is. If the default one cannot
    be made private and writable, there is no cache.
    """
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    ignore_cache_misses()
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    root = user_cache_path("bnnrg") / "compiled"
    host_directory = root / platform.node()
    with suppress(OSError):
        for directory in root.parent, root, host_directory:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            directory.chmod(0o700)
        _evict_old_entries(root)
        _remove_invalid_entries(host_directory)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(host_directory)


def ignore_cache_misses() -> None:
    """Silence JAX's warnings about unusable entries, in this process and in those that it starts.

    JAX's writes are not atomic, so concurrent workers can read a partial entry or corrupt one. JAX then
    compiles the function, with the same result.
    """
    for message in CACHE_MISS_WARNINGS:
        warnings.filterwarnings("ignore", message)
    filters = [os.environ.get("PYTHONWARNINGS"), *(f"ignore:{message}" for message in CACHE_MISS_WARNINGS)]
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))


def _evict_old_entries(root: Path) -> None:
    """Delete the least recently used entries beyond ``MAX_CACHE_BYTES``."""
    entries = []
    for path in root.glob(f"*/{ENTRY_PATTERN}"):
        with suppress(FileNotFoundError):
            status = path.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total_bytes = 0
    for _, byte_count, path in sorted(entries, reverse=True):
        if (total_bytes := total_bytes + byte_count) > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)


def _remove_invalid_entries(directory: Path) -> None:
    """Delete the entries that another user owns, or that changed since the last call and are corrupt."""
    marker_path, pending_marker_path = directory / "verified", directory / "verifying"
    verified_time = marker_path.stat().st_mtime_ns if marker_path.exists() else 0
    pending_marker_path.touch()
    owner_id = directory.stat().st_uid
    for path in directory.glob(ENTRY_PATTERN):
        with suppress(FileNotFoundError):
            status = path.stat()
            if status.st_uid != owner_id or (status.st_ctime_ns >= verified_time and not _is_complete(path)):
                path.unlink()
    with suppress(FileNotFoundError):
        pending_marker_path.replace(marker_path)


def _is_complete(path: Path) -> bool:
    try:
        return bool(zstd.decompress(path.read_bytes()))
    except zstd.ZstdError:
        return False
