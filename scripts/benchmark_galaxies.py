"""Time `bnnrg find-galaxies` beside PyBDSF and sep, and score all three on simulated sources.

    python -m venv .venv-finders && .venv-finders/bin/pip install bdsf sep "numpy<2.5"
    python scripts/benchmark_galaxies.py --peer-python .venv-finders/bin/python

The whole commands are timed from file to file, with start-up, and with a warm compilation cache. The noise
map and islands are timed from the file to the islands, without start-up. A source counts as found if a
detection lies within its FWHM, and a detection as false if it lies within that of no source.
"""

import argparse
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from astropy.table import Table

from benchmarks.commands import Cost, measure_command
from benchmarks.injected_field import format_completeness, match_detections, write_injected_field
from bnnrg.detection.sky_image import SkyImage
from bnnrg.images.fits import FitsImage, ImageOptions

PEER_SCRIPT = Path(__file__).resolve().with_name("benchmarks") / "source_finders.py"


class Result(NamedTuple):
    """The detections of one program, and its cost."""

    pixels: np.ndarray
    cost: Cost


def run_peer(python: str, name: str, image_path: Path) -> Result:
    """Return the result of PyBDSF with its start-up, or of sep without."""
    result_path = image_path.with_suffix(".npz")
    cost = measure_command(Path(python).absolute(), PEER_SCRIPT, name, image_path, result_path)
    with np.load(result_path) as result:
        return Result(
            result["pixels"], cost if name == "pybdsf" else Cost(result["seconds"], result["cpu_seconds"])
        )


def run_detection(image_path: Path) -> Result:
    """Return the centroids of bnnrg's islands."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    with closing(FitsImage(image_path, ImageOptions())) as image:
        islands = SkyImage(image).detect_islands(np.array([[0, 0], image.shape])).islands
    weights = np.add.reduceat(islands.snr, islands.offsets[:-1])[:, None]
    pixels = np.add.reduceat(islands.pixels * islands.snr[:, None], islands.offsets[:-1]) / weights
    return Result(pixels, Cost(time.perf_counter() - start_time, time.process_time() - start_cpu_time))


def run_find_galaxies(image_path: Path, run_count: int) -> tuple[Result, Table]:
    """Return the likely host positions of the last of ``run_count`` runs, and its table."""
    command = sys.executable, "-m", "bnnrg", "find-galaxies", image_path, "--overwrite", "--out"
    costs = [measure_command(*command, image_path.with_name("galaxies.fits")) for _ in range(run_count)]
    table, projection = (
        Table.read(image_path.with_name("galaxies.fits")),
        FitsImage(image_path, ImageOptions()).projection,
    )
    assert projection is not None
    return Result(projection.convert_to_pixels(table["bnn_ra"], table["bnn_dec"]), costs[-1]), table


def main() -> None:
    """Print the table of programs, and each program's completeness."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--side", type=int, default=4243, help="pixels")
    parser.add_argument(
        "--peer-python", help="an interpreter that has bdsf and sep; by default, no peer runs"
    )
    parser.add_argument("--runs", type=int, default=2, help="of find-galaxies, of which the last is timed")
    options = parser.parse_args()
    with TemporaryDirectory(prefix="bnnrg-") as directory:
        sources = write_injected_field(path := Path(directory, "field.fits"), options.side)
        result, table = run_find_galaxies(path, options.runs)
        results = {"bnnrg find-galaxies": result, "bnnrg, noise map and islands": run_detection(path)}
        if options.peer_python:
            results |= {name: run_peer(options.peer_python, name.lower(), path) for name in ("sep", "PyBDSF")}

    print(f"{len(sources):,} simulated sources in {options.side**2 / 1e6:.0f} megapixels.\n")
    print("| Program | Time (s) | CPU time (s) | Memory (GB) | Found | Found at S/N ≥ 6 | False detections |")
    print("|---" * 7 + "|")
    matches = {name: match_detections(sources, result.pixels) for name, result in results.items()}
    for (name, (indices, false_count)), result in zip(matches.items(), results.values(), strict=True):
        fractions = (
            f"{np.mean(indices[mask] >= 0):.1%}" for mask in (sources["snr"] > 0, sources["snr"] >= 6)
        )
        print(
            f"| {name}",
            *(f"{value:.2f}" if np.isfinite(value) else "" for value in result.cost),
            *fractions,
            f"{false_count} |",
            sep=" | ",
        )
    for name, (indices, _) in matches.items():
        print(f"\nCompleteness of {name}:\n\n{format_completeness(sources, indices >= 0)}")
    indices = matches["bnnrg find-galaxies"][0]
    for snr in np.unique(sources["snr"]):
        is_selected = (indices >= 0) & (sources["snr"] == snr)
        ratios = table["bnn_flux"][indices[is_selected]] / sources["flux"][is_selected]
        print(f"Median of measured over true flux at S/N {snr}: {np.median(np.asarray(ratios)):.2f}")


if __name__ == "__main__":
    main()
