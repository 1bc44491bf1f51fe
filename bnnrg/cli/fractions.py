"""The command that estimates class fractions from a classified table."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import bnnrg
from bnnrg.cli.commands import OverwriteOption, app
from bnnrg.errors import InputError, get_option

PLOT_FORMATS = {".png": "png", ".pdf": "pdf", ".svg": "svg"}
PLOT_DOTS_PER_INCH = 200


@app.command("estimate-fractions")
def estimate_fractions(
    table: Annotated[
        Path, Argument(help="A table from `classify` or `find-galaxies`, or a subset of its rows.")
    ],
    out: Annotated[
        Path | None, Option(help="Output table: .fits, .parquet, .vot, .xml, .ecsv or .csv.")
    ] = None,
    by: Annotated[str | None, Option(help="Column to bin. By default, all galaxies are one bin.")] = None,
    bins: Annotated[
        str | None,
        Option(
            metavar="N|EDGE,EDGE,...",
            help="Number of bins with equal counts, or their edges in the column's unit.",
        ),
    ] = None,
    labels: Annotated[list[Path] | None, Option(help="A label sheet from `review`. May be repeated.")] = None,
    plot: Annotated[Path | None, Option(help="Output figure: .png, .pdf or .svg.")] = None,
    arviz: Annotated[
        Path | None, Option(help="Output netCDF file of the posterior draws, for ArviZ.")
    ] = None,
    seed: Annotated[int, Option(help="Random seed of the sampler.")] = 0,
    overwrite: OverwriteOption = False,
) -> None:
    """Infer each class's fraction, with 90% intervals that allow for the classifier's errors."""
    from bnnrg.catalogues.writers import get_output_format, protect_sidecar, write_catalogue
    from bnnrg.storage import write_atomically
    from bnnrg.survey.outputs import protect_survey_output

    plot_format = plot and get_option("plot format", plot.suffix.lower(), PLOT_FORMATS)
    if out:
        get_output_format(out)
    output_paths, input_paths = [path for path in (out, plot, arviz) if path], [table, *(labels or [])]
    if len({path.resolve() for path in output_paths}) < len(output_paths):
        raise InputError("--out, --plot and --arviz must name different files")
    with ExitStack() as stack:
        for path in output_paths:
            stack.enter_context(protect_survey_output(path, overwrite, input_paths))
        stack.enter_context(protect_sidecar(out, input_paths))
        fractions = bnnrg.estimate_class_fractions(
            table, by, _parse_bins(bins), labels=labels or (), seed=seed
        )
        print(*fractions.pformat(), *fractions.notes, sep="\n")
        if out:
            write_catalogue(out, fractions)
            print(f"Table: {out}")
        if plot:
            with write_atomically(plot) as temporary_path:
                fractions.plot().savefig(temporary_path, format=plot_format, dpi=PLOT_DOTS_PER_INCH)
            print(f"Plot: {plot}")
        if arviz:
            with write_atomically(arviz) as temporary_path:
                fractions.to_arviz().to_netcdf(temporary_path, engine="h5netcdf")
            print(f"Draws: {arviz}")


def _parse_bins(text: str | None) -> int | list[float] | None:
    if text is None:
        return None
    try:
        return list(map(float, text.split(","))) if "," in text else int(text)
    except ValueError:
        raise InputError(f"--bins must be a count or comma-separated edges, not {text!r}") from None
