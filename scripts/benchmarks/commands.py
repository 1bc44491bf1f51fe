"""The time and the memory that a command takes. Measuring memory requires Linux."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

POLL_SECONDS = 0.2


class Cost(NamedTuple):
    """What one run took."""

    seconds: float
    cpu_seconds: float
    """Of all its processes."""
    gigabytes: float = float("nan")
    """The peak resident memory of its largest process."""


def measure_command(*arguments: object, environment: Mapping[str, str] | None = None) -> Cost:
    """Run a command in the directory of the scripts, and return its cost. Exit if it fails."""
    start_time, start_cpu_time, peak_kilobytes = time.perf_counter(), sum(os.times()[2:4]), 0
    with subprocess.Popen(
        list(map(str, arguments)),
        cwd=Path(__file__).parents[1],
        env={**os.environ, **(environment or {})},
        stdout=subprocess.DEVNULL,
    ) as command:
        while command.returncode is None:
            with suppress(OSError, ValueError, psutil.Error):
                for process in (parent := psutil.Process(command.pid)), *parent.children(recursive=True):
                    status = Path(f"/proc/{process.pid}/status").read_text().split()
                    peak_kilobytes = max(peak_kilobytes, int(status[status.index("VmHWM:") + 1]))
            with suppress(subprocess.TimeoutExpired):
                command.wait(POLL_SECONDS)
    if command.returncode:
        sys.exit(f"{command.args!r} failed")
    cpu_seconds = sum(os.times()[2:4]) - start_cpu_time
    return Cost(time.perf_counter() - start_time, cpu_seconds, peak_kilobytes * 1024 / 1e9)
