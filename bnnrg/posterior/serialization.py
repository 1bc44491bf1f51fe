"""The posterior file: HDF5 with arrays and one JSON description. Reading one runs none of its content."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from bnnrg import __version__
from bnnrg.errors import InputError, get_option
from bnnrg.posterior.approximations import Approximation, Gaussian, KroneckerGaussian, Samples
from bnnrg.posterior.arguments import Arguments
from bnnrg.posterior.arrays import check_file_format, read_arrays, write_arrays
from bnnrg.storage import PathLike, read_hdf5, write_hdf5

FORMAT = "bnnrg posterior"
FORMAT_VERSION = 2
"""The newest. A file that needs nothing of version 2 is written as version 1."""
APPROXIMATIONS = {"gaussian": Gaussian, "kroneckergaussian": KroneckerGaussian, "samples": Samples}


@dataclass(frozen=True, kw_only=True)
class FileDescription:
    """The file's attribute ``description``. A subclass of the posterior fills in the fields with defaults."""

    method: str
    settings: dict[str, Any]
    seed: int
    seconds: float
    provenance: dict[str, Any]
    warnings: list[str]
    approximation: str
    shapes: dict[str, Any]
    logit_temperature: float = 1.0
    class_names: list[str] = field(default_factory=list)
    resolution: dict[str, float] = field(default_factory=dict)
    model: dict[str, Any] | None = None
    preprocessing: dict[str, Any] | None = None


@contextmanager
def write_posterior_file(path: PathLike, description: FileDescription) -> Iterator[h5py.File]:
    """Yield a new posterior file, which replaces ``path`` once it is complete."""
    with write_hdf5(path) as file:
        file.attrs.update(format=FORMAT, format_version=1, bnnrg_version=__version__)
        file.attrs["description"] = json.dumps(dataclasses.asdict(description))
        yield file


@contextmanager
def read_posterior_file(path: PathLike) -> Iterator[tuple[h5py.File, FileDescription]]:
    """Yield the open file and its description. Any error in the block is reported as a fault of the file."""
    with read_hdf5(path, "posterior") as file:
        check_file_format(file, FORMAT, FORMAT_VERSION)
        yield file, FileDescription(**json.loads(file.attrs["description"]))


def check_posterior_file(path: PathLike) -> None:
    """Raise ``InputError`` unless ``path`` is a posterior file."""
    with read_posterior_file(path):
        pass


def write_approximation(file: h5py.File, approximation: Approximation) -> None:
    """Write the group ``approximation``."""
    write_arrays(file, "approximation", approximation)
    if file["approximation"].keys() & {"eigenvectors", "fixed_position"}:
        file.attrs["format_version"] = 2


def read_approximation(file: h5py.File, description: FileDescription) -> Approximation:
    """Return the file's approximation, after checking that it is finite and has the described size."""
    arrays = read_arrays(file["approximation"])
    approximation = get_option("approximation", description.approximation, APPROXIMATIONS)(**arrays)
    size = sum(int(np.prod(shape)) for shape in description.shapes.values())
    if approximation.size != size:
        raise InputError(f"the approximation has {approximation.size} values for {size} latents")
    # A chain may be too long to read in full, and one that stops being finite stays so.
    checked = (
        [approximation.values[-1], approximation.centre]
        if isinstance(approximation, Samples)
        else arrays.values()
    )
    if not all(np.isfinite(array).all() for array in checked):
        raise InputError("the latents are not finite")
    return approximation


def write_arguments(file: h5py.File, arguments: Arguments) -> None:
    """Write a model's ``arguments`` as the group ``data``."""
    names = "xy" if arguments.is_pair else map(str, range(len(arguments.arrays)))
    write_arrays(file, "data", dict(zip(names, arguments.arrays, strict=True)))
    if not arguments.is_pair:
        file.attrs["format_version"] = 2
        file["data"].attrs["arguments"] = json.dumps([arguments.args, arguments.kwargs])


def read_arguments(file: h5py.File) -> Arguments:
    """Return what :func:`write_arguments` wrote."""
    group = file["data"]
    if "arguments" not in group.attrs:
        return Arguments.from_data((group["x"][()], group["y"][()]))
    args, kwargs = json.loads(group.attrs["arguments"])
    return Arguments(args, kwargs, tuple(group[str(index)][()] for index in range(len(group))))
