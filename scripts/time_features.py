"""Time every feature through the command line and Python, on inputs that were not used for tuning.

    python scripts/time_features.py [commands] [schemes] [posteriors] [methods] [sizes]

Each benchmark prints a Markdown table. The galaxies are the Uncertain subset of MiraBest, unless stated.
"""

import argparse
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import h5py
import numpy as np
from astropy.io import fits
from astropy.nddata import Cutout2D
from astropy.table import Table
from astropy.wcs import WCS

import bnnrg
from benchmarks.commands import measure_command
from benchmarks.mosaic import build_mosaic
from bnnrg.classifier.recipes import configure_fit
from bnnrg.inference import METHODS
from bnnrg.inference.methods.sampling import Sampler
from bnnrg.networks import NETWORKS
from bnnrg.reports import write_fit_report

type TableRows = Iterator[list[str]]
TRAINING_IMAGE_COUNT = 200
EPOCH_COUNT = 17
"""A prime number, so that each epoch is a separate compiled call with its own timestamp."""
FIT_COLUMNS = [f"{network}: {quantity}" for network in NETWORKS for quantity in ("start (s)", "image (ms)")]
SHORT_FIT_SETTINGS = {
    "steps": 3,
    "max_tree_depth": 2,
    "members": 2,
    "draws": 4,
    "thinning": 1,
    "start_epochs": 0,
}


def time_call(function: Callable, *args: Any) -> str:
    """Return the wall time of ``function(*args)`` in seconds, as a table cell."""
    start_time = time.perf_counter()
    function(*args)
    return f"{time.perf_counter() - start_time:.3g}"


@cache
def load_uncertain_splits() -> bnnrg.Splits:
    """Return the Uncertain subset of MiraBest."""
    return bnnrg.datasets.mirabest(subset="uncertain")


def select_galaxies(image_count: int) -> bnnrg.Dataset:
    """Return ``image_count`` training images, repeating the training set if necessary."""
    training_set = load_uncertain_splits().train
    return training_set[np.arange(image_count) % len(training_set)]


def write_cutouts(directory: Path, mosaic_path: Path, catalogue: Table) -> None:
    """Write a FITS file of 300 pixels a side around each row of ``catalogue``."""
    directory.mkdir()
    values, header = fits.getdata(mosaic_path, header=True)
    wcs = WCS(header)
    for index, centre in enumerate(
        np.transpose(wcs.world_to_pixel_values(catalogue["RA"], catalogue["DEC"]))
    ):
        cutout = Cutout2D(values, centre, 300, wcs, mode="partial")
        header.update(cutout.wcs.to_header())
        fits.writeto(directory / f"{index}.fits", cutout.data, header)


def time_commands(work_directory: Path) -> TableRows:
    """Yield the table of each command's wall time with an empty and a populated compilation cache."""
    mosaic_path, catalogue = build_mosaic(work_directory, 4096, 2000, 1.2, 5.0, "mirabest")
    catalogue["label"] = catalogue["id"] % 2
    for source_count in 1, 2000:
        catalogue[:source_count].write(work_directory / f"{source_count}.fits")
    write_cutouts(work_directory / "cutouts", mosaic_path, catalogue[:500])
    run_process = partial(subprocess.run, cwd=work_directory, check=True, capture_output=True)
    yield ["Command", "First run (s)", "Second run (s)"]
    for code in "import bnnrg", "from bnnrg import fit":
        yield [f"`{code}`", *(time_call(run_process, [sys.executable, "-c", code]) for _ in range(2))]
    options_by_title = {
        "--help": "",
        "fit --epochs 1": "--out p.h5",
        "evaluate pretrained": "",
        "find-galaxies, 17 megapixels": f"{mosaic_path} --out galaxies.fits",
        "classify, 1 source": f"{mosaic_path} --catalogue 1.fits --out one.fits",
        "classify, 2,000 sources": f"{mosaic_path} --catalogue 2000.fits --out all.fits",
        "classify, 500 FITS cutouts": "cutouts --out cutouts.fits",
        "cutouts, 1 source": f"{mosaic_path} --catalogue 1.fits --out one.h5",
        "cutouts, 2,000 sources": f"{mosaic_path} --catalogue 2000.fits --label label --out all.h5",
        "review, 1 source": "one.fits --out one.html",
        "review, 100 sources": "all.fits --out all.html",
    }
    for index, (title, options) in enumerate(options_by_title.items()):
        arguments = [*title.split(",")[0].split(), *options.split(), *["--overwrite"] * ("--out" in options)]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(work_directory / f"compiled{index}")}
        run_command = partial(run_process, [sys.executable, "-m", "bnnrg", *arguments], env=environment)
        yield [f"`{title}`", time_call(run_command), time_call(run_command)]


def time_schemes(work_directory: Path) -> TableRows:
    """Yield the table of the cost of ``fit --start survey`` on simulated labels, after a first run."""
    yield ["Labels", "Time (s)", "Memory (GB)"]
    for label_count, run_count in (500, 2), (5000, 1):
        dataset = bnnrg.datasets.simulate(label_count)
        with h5py.File(set_path := work_directory / f"{label_count}.h5", "w") as file:
            file["images"], file["labels"] = dataset.images, dataset.labels
        options = (
            "--start",
            "survey",
            "--data",
            set_path,
            "--out",
            work_directory / "scheme.h5",
            "--overwrite",
        )
        costs = [measure_command(sys.executable, "-m", "bnnrg", "fit", *options) for _ in range(run_count)]
        yield [f"{label_count:,}", f"{costs[-1].seconds:.0f}", f"{costs[-1].gigabytes:.2f}"]


def time_posterior_calls(work_directory: Path) -> TableRows:
    """Yield the table of the first and second call of each Python function that uses a posterior."""
    posterior, test_set = bnnrg.pretrained(), load_uncertain_splits().test
    mosaic_path, catalogue = build_mosaic(work_directory, 2048, 500, 1.2, 5.0, "mirabest")
    posterior_path, table_path = work_directory / "posterior.h5", work_directory / "classes.fits"
    calls_by_title = {
        "`predict`, 1 image": lambda: posterior.predict(test_set[:1]).probs,
        "`predict`, 1,000 images": lambda: posterior.predict(select_galaxies(1000)).probs,
        "`save`": lambda: posterior.save(posterior_path),
        "`load`": lambda: bnnrg.load(posterior_path),
        f"`evaluate`, {len(test_set)} images": lambda: bnnrg.evaluate(posterior, test_set),
        "`to_arviz`, 500 images": lambda: posterior.to_arviz(select_galaxies(500)),
        "The demo's report": lambda: write_fit_report(
            work_directory / "report.html", posterior, test_set, bnnrg.evaluate(posterior, test_set)
        ),
        "`classify`, 500 sources": lambda: bnnrg.classify(
            mosaic_path, catalogue, out=table_path, progress=False, overwrite=True
        ),
        "`cutouts`, 500 sources": lambda: bnnrg.cutouts(
            mosaic_path, catalogue, out=work_directory / "set.h5", progress=False, overwrite=True
        ),
        "`review`, 100 sources": lambda: bnnrg.review(
            table_path, out=work_directory / "review.html", overwrite=True
        ),
    }
    yield ["Python", "First call (s)", "Second call (s)"]
    for title, function in calls_by_title.items():
        yield [title, time_call(function), time_call(function)]
    yield [
        "`predict`, 100,000 images, 16 draws",
        "",
        time_call(posterior.predict, select_galaxies(100_000), 16),
    ]


def time_fits(method_name: str, dataset: bnnrg.Dataset, epoch_count: int = EPOCH_COUNT) -> Iterator[str]:
    """Yield, for each network, the seconds to the first epoch or draw and the ms per later image gradient."""
    is_sampler = issubclass(METHODS[method_name], Sampler)
    settings = {
        name: value for name, value in SHORT_FIT_SETTINGS.items() if name in vars(METHODS[method_name]())
    }
    settings |= {"warmup": 0} if is_sampler else {"epochs": epoch_count}
    splits = bnnrg.Splits(dataset, dataset[:0], dataset[:0])
    for network in NETWORKS:
        model, method = configure_fit(method_name, splits, None, network, settings)
        history = bnnrg.fit(model, dataset, method, progress=False).history
        timestamps = history["seconds"]
        gradient_count = history["n_steps"][1:].sum() if is_sampler else len(timestamps) - 1
        yield f"{timestamps[0]:.1f}"
        yield f"{1000 * (timestamps[-1] - timestamps[0]) / gradient_count / len(dataset):.2f}"


def time_methods(work_directory: Path) -> TableRows:
    """Yield the table of fit timings for each inference method."""
    yield ["Method", *FIT_COLUMNS]
    for method_name in METHODS:
        yield [f"`{method_name}`", *time_fits(method_name, select_galaxies(TRAINING_IMAGE_COUNT))]


def time_input_sizes(work_directory: Path) -> TableRows:
    """Yield the table of iVON's timings on dense images, small images and a large training set."""
    dataset = select_galaxies(TRAINING_IMAGE_COUNT)
    images, labels = dataset.images, dataset.labels
    noise = np.random.default_rng(0).integers(1, 20, images.shape, np.uint8)
    yield ["`ivon` on", *FIT_COLUMNS]
    yield ["No empty sky", *time_fits("ivon", bnnrg.Dataset(np.maximum(images, noise), labels))]
    yield ["64 pixels a side", *time_fits("ivon", bnnrg.Dataset(images[:, 43:-43, 43:-43], labels))]
    yield ["5,840 images", *time_fits("ivon", select_galaxies(5840), epoch_count=2)]


BENCHMARKS = {
    "commands": time_commands,
    "schemes": time_schemes,
    "posteriors": time_posterior_calls,
    "methods": time_methods,
    "sizes": time_input_sizes,
}


def main() -> None:
    """Print the table of each benchmark that the command line names."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmarks", nargs="*", default=list(BENCHMARKS))
    warnings.simplefilter("ignore", bnnrg.ConvergenceWarning)
    for name in parser.parse_args().benchmarks:
        with TemporaryDirectory(prefix="bnnrg-") as work_directory:
            for index, cells in enumerate(BENCHMARKS[name](Path(work_directory))):
                print(
                    "|", " | ".join(cells), "|" + ("" if index else "\n|" + "---|" * len(cells)), flush=True
                )
        print()


if __name__ == "__main__":
    main()
