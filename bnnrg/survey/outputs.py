"""Protection of the files that the output of a survey command must not replace."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bnnrg.catalogues.readers import get_metadata_path
from bnnrg.errors import InputError
from bnnrg.storage import PathLike, protect_output
from bnnrg.survey.tables import COLUMN_PREFIX, CRITERION_COLUMN

MAX_HEADER_BYTES = 2**16


@contextmanager
def protect_survey_output(
    path: Path | None, overwrite: bool, input_paths: Iterable[PathLike]
) -> Iterator[None]:
    """As ``protect_output``, which here also refuses to replace an input's sidecar or a label sheet."""
    paths = list(map(Path, input_paths))
    sidecar_paths = [get_metadata_path(path) for path in paths if path.suffix.lower() == ".csv"]
    with protect_output(path, overwrite, paths + sidecar_paths, _reject_label_sheet):
        yield


def is_label_sheet(path: Path) -> bool:
    """Return whether the file ``path`` has the header of a label sheet."""
    if path.resolve().suffix.lower() != ".csv":
        return False
    with path.open("rb") as file:
        header = file.readline(MAX_HEADER_BYTES).decode(errors="replace")
    return CRITERION_COLUMN in header and f"{COLUMN_PREFIX}status" not in header


def _reject_label_sheet(path: Path) -> None:
    if is_label_sheet(path):
        raise InputError(f"{path} is a label sheet, which only `review` replaces; choose another name")
