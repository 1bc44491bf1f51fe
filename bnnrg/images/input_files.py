"""The identity of an input file: its name among the inputs, and its state at the start of a run."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bnnrg.errors import InputError, InputWarning

SET_SUFFIXES = ".h5", ".hdf5", ".hdf"
MAX_LISTED_NAMES = 10


@dataclass(frozen=True)
class InputFile:
    """A file that a run reads."""

    path: Path
    """The absolute path, in which symbolic links are not resolved."""
    name: str
    """The shortest trailing part of ``path`` that is unique among the inputs."""
    signature: tuple[int, ...]
    """The size and timestamps at the start of the run."""

    @property
    def is_png(self) -> bool:
        """Whether the file is a PNG image."""
        return self.path.suffix.lower() == ".png"

    @property
    def is_set(self) -> bool:
        """Whether the file is an HDF5 set."""
        return self.path.suffix.lower() in SET_SUFFIXES

    @property
    def is_fits(self) -> bool:
        """Whether the file is read as FITS, which applies to every other suffix."""
        return not (self.is_png or self.is_set)

    def check_unchanged(self) -> None:
        """Raise ``InputError`` if the file was modified, replaced or deleted since the start of the run."""
        if not self.path.exists() or _read_signature(self.path) != self.signature:
            raise InputError(f"{self.path} changed during the run; repeat the command to read the new file")

    @contextmanager
    def require_unchanged(self) -> Iterator[None]:
        """Check the file before and after the block. A change takes precedence over the block's error."""
        self.check_unchanged()
        try:
            yield
        finally:
            self.check_unchanged()


def identify_files(paths: Sequence[Path]) -> list[InputFile]:
    """Return the name and current signature of each of the existing ``paths``."""
    paths = [path.resolve() if ".." in path.parts else Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100
    names: dict[Path, str] = {}
    pending_paths, length = set(paths), 1
    while pending_paths:
        counts = Counter(path.parts[-length:] for path in pending_paths)
        unique_paths = {path for path in pending_paths if counts[path.parts[-length:]] == 1}
        names |= {path: Path(*path.parts[-length:]).as_posix() for path in unique_paths}
        pending_paths, length = pending_paths - unique_paths, length + 1
    return [InputFile(path, names[path], _read_signature(path)) for path in paths]


def warn_about_inputs(template: str, names: Sequence[str]) -> None:
    """Emit one ``InputWarning`` if there are any ``names``, which replace ``{}`` in ``template``."""
    if names:
        text = ", ".join(names[:MAX_LISTED_NAMES])
        if len(names) > MAX_LISTED_NAMES:
            text += f" and {len(names) - MAX_LISTED_NAMES:,} more ({len(names):,} in total)"
        warnings.warn(template.replace("{}", text), InputWarning, stacklevel=3)


def _read_signature(path: Path) -> tuple[int, ...]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
