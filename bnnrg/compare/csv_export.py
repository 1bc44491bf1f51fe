"""Export of a comparison's results as CSV."""

import csv
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from bnnrg.compare.results import FailedRun, RunResult
from bnnrg.errors import InputError
from bnnrg.storage import PathLike, escape_spreadsheet_text, write_text

SCORE_COLUMNS = "error", "nll", "uce", "ece", "brier", "validation_error", "validation_nll", "seconds"
DESCRIPTION_COLUMNS = (
    *("method", "seed", "network", "group", "recipe", "status", "data"),
    *("prior", "temperature", "budget", "device", "settings"),
    *("split_seed", "fold", "inferred_sites", "balanced_error"),
)
SHIFT_PREFIXES = "auroc ", "pvalue auroc ", "flagged "


def write_csv(path: PathLike, results: Sequence[RunResult]) -> None:
    """Write a CSV file with a row for each run, including failed runs.

    The last column, ``settings``, is a JSON object with every setting of the method. For a failed
    run it has only the overrides, ``Run.settings``.

    Parameters
    ----------
    path
        The file to write or replace.
    results
        Results from :meth:`Study.read_results`.

    Returns
    -------
    None
    """
    records = [build_record(result) for result in results]
    table = pd.DataFrame(
        [{name: escape_spreadsheet_text(record[name]) for name in record} for record in records], dtype=object
    )
    table["settings"] = table.pop("settings")
    write_text(path, table.to_csv(index=False, lineterminator="\n"))


def check_exported(path: Path) -> None:
    """Raise ``InputError`` unless ``path`` has only columns that :func:`write_csv` writes."""
    lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
    names = {name for name in next(csv.reader(lines), []) if not name.startswith(SHIFT_PREFIXES)}
    if "settings" not in names or not names <= {*SCORE_COLUMNS, *DESCRIPTION_COLUMNS}:
        raise InputError(
            f"{path} has columns that the comparison did not write; move it, or choose another output"
        )


def build_record(result: RunResult) -> dict[str, Any]:
    """Return the values of the columns of one run. The scores of a failed run are NaN."""
    run = result.run
    record = {
        "method": run.label,
        "seed": run.seed,
        **{name: vars(result).get(name, math.nan) for name in (*SCORE_COLUMNS, "balanced_error")},
        "network": result.network,
        "group": run.group,
        "recipe": run.recipe,
        "split_seed": run.get_split_seed(),
        "fold": run.fold,
    }
    if isinstance(result, FailedRun):
        return record | {"status": f"failed: {result.failure}", "settings": json.dumps(run.settings)}
    shift_scores = result.auroc, result.pvalue_auroc, result.flagged
    return record | {
        "status": " ".join(result.diagnostics.warnings) or "ok",
        "data": next(iter(result.data)),
        "prior": result.prior,
        "temperature": result.settings["temperature"],
        "inferred_sites": result.inferred_sites,
        "budget": result.budget,
        "device": result.device,
        **{
            prefix + name: value
            for prefix, scores in zip(SHIFT_PREFIXES, shift_scores, strict=True)
            for name, value in scores.items()
        },
        "settings": json.dumps(result.settings),
    }
