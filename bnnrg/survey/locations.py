"""The paths of a run's inputs, as a table's metadata stores them: never absolute, so it can be published.

A path is stored relative to the table. The absolute paths stay in the user's cache, for a table that has
moved or has no file, and for inputs that share only the root directory with it.
"""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from platformdirs import user_cache_path

from bnnrg.galaxies.pretrained import PRETRAINED_PATHS
from bnnrg.storage import write_text
from bnnrg.survey.tables import RunDescription


def make_paths_relative(run: RunDescription, table_path: Path | None) -> RunDescription:
    """Return ``run`` with paths relative to ``table_path``, or to the working directory if that is None."""

    def make_relative(path: str) -> str:
        if Path(os.path.commonpath([path, directory])) == Path(directory.anchor):
            return Path(path).name
        return os.path.relpath(path, directory)

    directory, run = _get_directory(table_path), _make_paths_absolute(run, Path.cwd())
    record = json.dumps({name: vars(run)[name] for name in ("folder", "images", "posterior", "hosts")})
    location_id = hashlib.sha256(record.encode()).hexdigest()[:16]
    with suppress(OSError):
        write_text(_get_record_path(location_id), record)
    posterior = run.posterior
    if posterior is not None and posterior not in PRETRAINED_PATHS:
        # The prefix distinguishes a file from a built-in name.
        posterior = f"./{make_relative(posterior)}"
    return replace(
        run,
        folder="." if run.images else make_relative(run.folder),
        images=list(map(make_relative, run.images)),
        posterior=posterior,
        location_id=location_id,
        hosts=run.hosts and make_relative(run.hosts),
    )


def locate_inputs(run: RunDescription, table_path: Path | None, file_names: list[str]) -> RunDescription:
    """Return ``run`` with absolute paths. ``file_names`` are the images if ``run`` lists none."""
    run = replace(run, images=run.images or file_names)
    run = _make_paths_absolute(run, _get_directory(table_path))
    with suppress(OSError, ValueError, LookupError):
        record = json.loads(_get_record_path(str(run.location_id)).read_bytes())
        if not all(Path(path).exists() for path in run.images):
            images = record["images"] or [str(Path(record["folder"], name)) for name in file_names]
            run = replace(run, images=images)
        if run.posterior is not None and not Path(run.posterior).exists():
            run = replace(run, posterior=record["posterior"])
        if run.hosts is not None and not Path(run.hosts).exists():
            run = replace(run, hosts=record["hosts"])
    return run


def _make_paths_absolute(run: RunDescription, directory: Path) -> RunDescription:
    def make_absolute(name: str) -> str:
        # A link's own name is kept, because its extension gives the format.
        path = working_directory / name
        return os.path.normpath(path.parent.resolve() / path.name)

    working_directory, posterior = (directory / run.folder).resolve(), run.posterior
    if posterior is not None and posterior not in PRETRAINED_PATHS:
        posterior = str((directory / posterior).resolve())
    images = list(map(make_absolute, run.images))
    hosts = run.hosts and str((directory / run.hosts).resolve())
    return replace(run, folder=str(working_directory), images=images, posterior=posterior, hosts=hosts)


def _get_directory(table_path: Path | None) -> Path:
    return Path.cwd() if table_path is None else table_path.resolve().parent


def _get_record_path(location_id: str) -> Path:
    return user_cache_path("bnnrg") / "locations" / f"{Path(location_id).name}.json"
