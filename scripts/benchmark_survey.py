"""Time `bnnrg classify` from file to file on simulated mosaics, against an astropy baseline.

    pip install -e ".[benchmark]"
    python scripts/benchmark_survey.py

Each mosaic is as large as its number of galaxies needs. The baseline is too slow for a whole catalogue, so it
runs on two small ones, and its start-up time is subtracted. bnnrg's times include its start-up, and its
compilation cache is filled by an earlier run on the first 100 rows.
"""

import argparse
import sys
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from astropy.table import Table

from benchmark import RETAIN_MEMORY
from benchmarks.commands import Cost, measure_command
from benchmarks.mosaic import STRIP_HEIGHT, build_mosaic
from bnnrg.images.preprocessing import BEAM_ARCSEC

BASELINE_SOURCE_COUNTS = 1, 101
WARMUP_SOURCE_COUNT = 100


def write_catalogue(mosaic_path: Path, table: Table) -> tuple[Path, Path]:
    """Write ``table`` beside the mosaic, and return its path and that of a result."""
    table.write(path := mosaic_path.with_name("catalogue.fits"), overwrite=True)
    return path, mosaic_path.with_name(f"result{len(table)}.fits")


def measure_baseline(mosaic_path: Path, table: Table) -> float:
    """Return the baseline's sources per second."""
    command = sys.executable, "-m", "benchmarks.astropy_baseline", mosaic_path
    short_cost, long_cost = (
        measure_command(*command, *write_catalogue(mosaic_path, table[:count]), environment=RETAIN_MEMORY)
        for count in BASELINE_SOURCE_COUNTS
    )
    return (BASELINE_SOURCE_COUNTS[1] - BASELINE_SOURCE_COUNTS[0]) / (long_cost.seconds - short_cost.seconds)


def measure_classify(mosaic_path: Path, posterior: str, table: Table) -> Cost:
    """Return the cost of classifying ``table``."""
    catalogue_path, output_path = write_catalogue(mosaic_path, table)
    options = "--posterior", posterior, "--catalogue", catalogue_path, "--out", output_path, "--overwrite"
    return measure_command(sys.executable, "-m", "bnnrg", "classify", mosaic_path, *options)


def main() -> None:
    """Print a row for each pixel size, number of sources and posterior."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sources", type=int, nargs="+", default=[3000, 30_000])
    parser.add_argument("--pixels", type=float, nargs="+", default=[1.8, 1.1], help="arcseconds")
    parser.add_argument("--density", type=float, default=180, help="galaxies in a square degree")
    parser.add_argument("--data", default="mirabest")
    parser.add_argument("--posteriors", nargs="+", default=["survey", "pretrained"])
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()

    print("| Program | Pixel | Rows | Megapixels | Time (s) | Rows per second | Largest process (GB) |")
    print("|---" * 7 + "|")
    for index, (pixel, count) in enumerate(product(options.pixels, options.sources)):
        side = STRIP_HEIGHT * max(round((count / options.density) ** 0.5 * 3600 / pixel / STRIP_HEIGHT), 1)
        with TemporaryDirectory(prefix="bnnrg-") as directory:
            mosaic_path, table = build_mosaic(Path(directory), side, count, pixel, BEAM_ARCSEC, options.data)
            if index == 0 and not options.no_peer:
                print(f'| Baseline | {pixel}" | | | | {measure_baseline(mosaic_path, table):.1f} | |')
            for posterior in options.posteriors:
                measure = partial(measure_classify, mosaic_path, posterior)
                if index == 0:
                    measure(table[:WARMUP_SOURCE_COUNT])
                seconds, _, gigabytes = measure(table)
                print(
                    f'| `{posterior}` | {pixel}" | {count:,} | {side**2 / 1e6:.0f} | {seconds:.1f} |',
                    f"{count / seconds:.0f} | {gigabytes:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
