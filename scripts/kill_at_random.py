"""Kill each long command at random times, and check that it resumes.

    python scripts/kill_at_random.py [--kills 20] [--seed 0] [JOB...]

Each job first runs without interruption. It is then repeatedly started and killed, and each time
that it completes, its result must equal the uninterrupted result bit for bit. Requires POSIX.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import h5py
from astropy.io import fits

from benchmarks.injected_field import write_injected_field
from benchmarks.mosaic import build_mosaic

BNNRG_COMMAND = sys.executable, "-m", "bnnrg"
COMPARE_COMMAND = sys.executable, Path(__file__).resolve().with_name("compare_methods.py")


@dataclass(frozen=True)
class Job:
    """A command without ``--out``, the name of its output, and a reader of the reproducible part of it."""

    command: list[Any]
    output_name: str
    read_output: Callable[[Path], Any]


def read_posterior_arrays(path: Path) -> dict[tuple[str, str], bytes]:
    """Return the bytes of each array in a posterior file, except timings, by group and name."""
    with h5py.File(path) as file:
        return {
            (group_name, name): array[()].tobytes()
            for group_name in ("approximation", "history", "conformal", "shift")
            for name, array in file[group_name].items()
            if "seconds" not in name
        }


def read_comparison_results(output_directory: Path) -> list[Any]:
    """Return the posterior arrays and the test probabilities of each run of a comparison."""
    return [
        *(read_posterior_arrays(path) for path in sorted(output_directory.glob("posteriors/*.h5"))),
        *(json.loads(path.read_bytes())["probs"] for path in sorted(output_directory.glob("results/*"))),
    ]


def create_fit_job(work_directory: Path) -> Job:
    """Return a job that fits the default classifier for 100 epochs."""
    return Job([*BNNRG_COMMAND, "fit", "--epochs", 100, "--overwrite"], "posterior.h5", read_posterior_arrays)


def create_scheme_job(work_directory: Path) -> Job:
    """Return a job that fits MiraBest's classes as a scheme of the survey posterior."""
    return Job([*BNNRG_COMMAND, "fit", "--start", "survey", "--overwrite"], "scheme.h5", Path.read_bytes)


def create_classify_job(work_directory: Path) -> Job:
    """Write a mosaic and a catalogue to ``work_directory``, and return a job that classifies them."""
    mosaic_path, catalogue = build_mosaic(work_directory, 8192, 1024, 1.8, 5.4, "mirabest")
    catalogue.write(catalogue_path := work_directory / "sources.fits")
    options = "--catalogue", catalogue_path, "--draws", 16, "--overwrite"
    return Job([*BNNRG_COMMAND, "classify", mosaic_path, *options], "classes.fits", Path.read_bytes)


def create_galaxy_job(work_directory: Path) -> Job:
    """Write four mosaics to ``work_directory``, and return a job that finds their galaxies."""
    (directory := work_directory / "mosaics").mkdir()
    for index in range(4):
        write_injected_field(path := directory / f"{index}.fits", 4096, index)
        fits.setval(path, "CRVAL1", value=180 + 3 * index)
    return Job([*BNNRG_COMMAND, "find-galaxies", directory, "--overwrite"], "galaxies.fits", Path.read_bytes)


def create_comparison_job(work_directory: Path) -> Job:
    """Return a job that compares short runs of iVON and HMC."""
    settings = "epochs=30", "start_epochs=5", "hmc.warmup=2", "draws=6", "steps=3"
    options = [f"--set={setting}" for setting in settings]
    return Job([*COMPARE_COMMAND, "--methods", "ivon,hmc", *options], "comparison", read_comparison_results)


JOB_FACTORIES = {
    "fit": create_fit_job,
    "scheme": create_scheme_job,
    "find-galaxies": create_galaxy_job,
    "classify": create_classify_job,
    "comparison": create_comparison_job,
}


def run_job(job: Job, output_directory: Path, timeout: float | None = None) -> bool:
    """Run ``job``, killing it after ``timeout`` seconds. Return whether it completed."""
    arguments = [*map(str, job.command), "--out", str(output_directory / job.output_name)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            stderr = process.communicate(timeout=timeout)[1]
        except subprocess.TimeoutExpired:
            process.kill()
            return False
    if process.returncode:
        sys.exit(stderr.decode())
    return True


def check_resumption(
    job_name: str, work_directory: Path, required_kill_count: int, rng: random.Random
) -> str:
    """Kill and resume a job ``required_kill_count`` times. Return a summary, or exit on a mismatch."""
    job = JOB_FACTORIES[job_name](work_directory)
    start_time = time.perf_counter()
    # A table records its inputs relative to itself, so both output directories are at the same depth.
    run_job(job, reference_directory := work_directory / "uninterrupted")
    seconds, expected = (
        time.perf_counter() - start_time,
        job.read_output(reference_directory / job.output_name),
    )
    kill_count, completion_count, output_directory = 0, 0, work_directory / "interrupted"
    while kill_count < required_kill_count or output_directory.exists():
        timeout = rng.uniform(0.1, 0.6) * seconds if kill_count < required_kill_count else None
        if not run_job(job, output_directory, timeout):
            kill_count += 1
            continue
        if job.read_output(output_directory / job.output_name) != expected:
            sys.exit(
                f"{job_name}: after {kill_count} kills, the result differs from the uninterrupted result"
            )
        if (file_names := [path.name for path in output_directory.iterdir()]) != [job.output_name]:
            sys.exit(
                f"{job_name}: after {kill_count} kills, expected only {job.output_name}, found {file_names}"
            )
        completion_count += 1
        shutil.rmtree(output_directory)
    return (
        f"{job_name}: {kill_count} kills; all {completion_count} completed runs "
        f"equal the uninterrupted run of {seconds:.0f} s"
    )


def main() -> None:
    """Check each job that the command line names."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "jobs", nargs="*", default=list(JOB_FACTORIES), help=f"any of {', '.join(JOB_FACTORIES)}"
    )
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for job_name in options.jobs:
        with TemporaryDirectory(prefix="bnnrg-") as work_directory:
            rng = random.Random(options.seed)
            print(check_resumption(job_name, Path(work_directory), options.kills, rng), flush=True)


if __name__ == "__main__":
    main()
