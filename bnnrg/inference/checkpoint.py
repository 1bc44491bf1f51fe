"""The state and the history of a running fit, on disk.

Rows of the history are appended to one file for each metric, so memory stays flat however long the fit is.
A checkpoint holds the state and the number of rows that belong to it; later rows are written again.
"""

import json
import math
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
import numpy as np

from bnnrg.errors import InputError
from bnnrg.posterior.posterior import History
from bnnrg.storage import MEMORY_MAP_THRESHOLD_BYTES, flush_to_disk, read_hdf5, write_hdf5


class Checkpoint:
    """The files of one fit, in ``directory``."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self.path = directory, directory / "checkpoint.h5"
        self.layouts: dict[str, tuple[str, list[int]]] = {}
        """The dtype and shape of each metric."""

    def append_history(self, history: History) -> None:
        """Append the rows of each metric to its file."""
        for name, rows in history.items():
            _, shape = self.layouts.setdefault(name, (rows.dtype.str, [0, *rows.shape[1:]]))
            with self._get_metric_path(name).open("r+b" if shape[0] else "wb") as file:
                file.seek(shape[0] * rows[0].nbytes)
                file.write(rows.tobytes())
            shape[0] += len(rows)

    def read_history(self) -> History:
        """Return all the rows. A large metric stays mapped from its file."""
        mapped = {
            name: np.memmap(self._get_metric_path(name), dtype, "r", shape=tuple(shape))
            for name, (dtype, shape) in self.layouts.items()
        }
        return {
            name: rows if rows.nbytes > MEMORY_MAP_THRESHOLD_BYTES else np.array(rows)
            for name, rows in mapped.items()
        }

    def save_state(self, state: Any, step_count: int, seconds: float) -> None:
        """Save ``state``, which ``step_count`` steps reached in ``seconds``."""
        for name in self.layouts:
            flush_to_disk(self._get_metric_path(name))
        with write_hdf5(self.path) as file:
            file.attrs.update(step_count=step_count, seconds=seconds, layouts=json.dumps(self.layouts))
            for i, leaf in enumerate(jax.tree.leaves(state)):
                file[str(i)] = np.asarray(leaf)

    def restore_state[State](self, initial_state: State) -> tuple[State, int, float]:
        """Return the arguments of the last :meth:`save_state`; if that is missing or damaged, the start."""
        structure: Any = jax.tree.structure(initial_state)
        try:
            with read_hdf5(self.path, "checkpoint") as file:
                layouts = json.loads(file.attrs["layouts"])
                for name, (dtype, shape) in layouts.items():
                    if self._get_metric_path(name).stat().st_size < np.dtype(dtype).itemsize * math.prod(
                        shape
                    ):
                        raise InputError(f"the history of {name} is truncated")
                leaves = [jax.device_put(file[str(i)][()]) for i in range(structure.num_leaves)]
                restored = (
                    structure.unflatten(leaves),
                    int(file.attrs["step_count"]),
                    float(file.attrs["seconds"]),
                )
        except InputError:
            # Its rows are about to be overwritten, so it must not be found again.
            self.path.unlink(missing_ok=True)
            return initial_state, 0, 0.0
        self.layouts = layouts
        return restored

    def _get_metric_path(self, name: str) -> Path:
        return self.directory / f"{quote(name)}.bin"
