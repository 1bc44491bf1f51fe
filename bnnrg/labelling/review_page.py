"""``review``: an HTML page in which an expert labels galaxies, and the CSV sheet for the labels."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from astropy.table import Table

from bnnrg.catalogues.columns import convert_to_strings, get_column
from bnnrg.catalogues.coordinates import Positions, read_positions
from bnnrg.catalogues.labels import normalise_label
from bnnrg.catalogues.readers import convert_to_table, read_catalogue
from bnnrg.errors import InputError
from bnnrg.galaxies.pretrained import PRETRAINED_PATHS
from bnnrg.images.memory import Images, open_image_paths
from bnnrg.labelling.page_data import build_page_data, create_page_galaxies
from bnnrg.labelling.pictures import Picture, create_pictures
from bnnrg.labelling.selection import select_galaxies
from bnnrg.labelling.sheet import (
    check_sheet_unedited,
    compute_sheet_digest,
    format_sheet_lines,
    match_earlier_sheets,
)
from bnnrg.reports.pages import write_page
from bnnrg.storage import PathLike, check_replaceable, protect_output, write_text
from bnnrg.survey.galaxy_rows import GalaxyRows, read_floats, read_galaxy_rows
from bnnrg.survey.label_sheets import MATCH_RADIUS_ARCSEC, LabelSheets, MatchedLabels, match_label_sheets
from bnnrg.survey.locations import locate_inputs
from bnnrg.survey.outputs import protect_survey_output
from bnnrg.survey.posterior_reference import AnyPosterior, PosteriorReference, create_posterior_reference
from bnnrg.survey.summary import read_run_summary
from bnnrg.survey.tables import CRITERION_COLUMN, RunDescription, read_json_metadata
from bnnrg.survey.training_set import read_source_ids


def review(
    table: PathLike | Table,
    images: Images = None,
    *,
    out: PathLike,
    posterior: PathLike | AnyPosterior | None = None,
    count: int = 100,
    by: str = "margin",
    random_share: float = 0.2,
    seed: int = 0,
    clean: bool = False,
    labels: LabelSheets | None = None,
    hosts: Any = None,
    overwrite: bool = False,
) -> Path:
    """Write a self-contained HTML page in which to label galaxies, and an empty CSV sheet for the labels.

    Parameters
    ----------
    table
        The result of :func:`classify` or :func:`find_galaxies`, a subset of its rows, or its path.
    images
        The classified images. Required only if they have moved, or were passed as objects.
    out
        Path of the HTML page.
    posterior
        The posterior that classified the table. Required only if it has moved or had no file.
    count
        Number of galaxies to show.
    by
        Ranking criterion: ``"margin"``, ``"entropy"``, ``"mutual_information"`` or ``"shift"``.
    random_share
        Fraction of the galaxies that is sampled at random instead, for an unbiased estimate of the error.
    seed
        Random seed of that sample.
    clean
        Whether to select only rows for which ``bnn_clean`` is true, or without it those graded reliable.
    labels
        The sheets of earlier rounds, whose labelled galaxies are left out. By default, the other sheets in
        the directory of ``out``.
    hosts
        Optical or infrared positions to mark as candidate hosts, as for :func:`find_galaxies`. The default is
        the file that the classification used.
    overwrite
        Whether to replace an existing page. An input, or a sheet that has been edited, is never replaced.

    Returns
    -------
    pathlib.Path
        The path of the empty label sheet, ``<stem of out>-labels.csv``. The page saves it with its labels.
    """
    out = Path(out)
    sheet_path = out.with_name(f"{out.stem}-labels.csv")
    check_replaceable(out, overwrite)
    table_path = None if isinstance(table, Table) else Path(table)
    table_name = table_path.name if table_path else "the table"
    table = table if isinstance(table, Table) else read_catalogue(table, ["bnn_class"])
    run = RunDescription(**read_json_metadata(table, "BNN_SETS", table_name))
    file_names = [] if run.images else list(dict.fromkeys(convert_to_strings(get_column(table, "file"))))
    is_file_list, run = not run.images, locate_inputs(run, table_path, file_names)
    galaxies, run_summary = read_galaxy_rows(table), read_run_summary(table)
    # A new fit may move a galaxy's host position, but not out of the galaxy.
    radii = np.fmax(read_floats(table, "bnn_size") / 2, MATCH_RADIUS_ARCSEC)
    if labels is None:
        earlier_sheets = match_earlier_sheets(table, sheet_path, radii)
    else:
        earlier_sheets = match_label_sheets(table, labels, radii)
    is_labelled, class_names, notices = _read_earlier_rounds(galaxies, earlier_sheets)
    criteria = select_galaxies(table, galaxies, is_labelled, count, by, random_share, seed, clean)
    rows = galaxies.rows[list(criteria)]
    names, selection = read_source_ids(table)[rows].tolist(), table[rows]

    reference = _open_posterior(posterior or run.posterior, table, table_name)
    host_positions, host_path = _read_host_positions(hosts, run.hosts, notices)
    if images is None:
        images = run.images
        if is_file_list:
            paths_by_name = dict(zip(file_names, run.images, strict=True))
            selected_names = dict.fromkeys(convert_to_strings(get_column(selection, "file")))
            images = [paths_by_name[name] for name in selected_names]
    with open_image_paths(images) as image_paths:
        pictures, input_paths = create_pictures(selection, image_paths, run, reference)

    key_columns = _build_key_columns(selection, pictures, run.key)
    header, *sheet_rows = format_sheet_lines(
        key_columns | {"name": names, CRITERION_COLUMN: criteria.values()}
    )
    sheet_text = "\n".join([header, *sheet_rows, ""])
    page_galaxies = create_page_galaxies(
        selection, names, list(criteria.values()), pictures, sheet_rows, host_positions
    )
    other_inputs = table_path, host_path, *(sheet.path for sheet in earlier_sheets)
    input_paths += [*map(Path, [*run.images, *filter(None, other_inputs)]), *reference.list_paths()]
    check_sheet = partial(check_sheet_unedited, page_path=out, new_text=sheet_text)
    with (
        protect_survey_output(out, overwrite, input_paths),
        protect_output(sheet_path, overwrite, input_paths, check_sheet),
    ):
        # The old page must outlast the old sheet, whose digest it records.
        write_text(sheet_path, sheet_text)
        write_page(
            out,
            "review.html",
            title=f"{len(rows):,} galaxies of {table_name} to label",
            data_name=reference.load_posterior().provenance.name,
            notices=notices + (run_summary.notes[:1] if run_summary.differs else []),
            data=build_page_data(page_galaxies, class_names, sheet_path.name, header, galaxies.class_names),
            sheet_digest=compute_sheet_digest(sheet_text.encode()),
            has_association=(read_floats(selection, "bnn_x_min") >= 0).any(),
            has_hosts=any(galaxy.hosts for galaxy in page_galaxies),
        )
    return sheet_path


def _read_earlier_rounds(
    galaxies: GalaxyRows, sheets: list[MatchedLabels]
) -> tuple[np.ndarray, list[str], list[str]]:
    """Return a mask of the labelled galaxies, the table's classes followed by new ones, and notices."""
    is_labelled, notices = np.zeros(len(galaxies.rows), bool), []
    names = {(normalise_label(name) or name).casefold(): name for name in galaxies.class_names}
    for sheet in sheets:
        indices = np.setdiff1d(galaxies.galaxy_indices[sheet.rows[sheet.rows >= 0]], [-1])
        is_labelled[indices] = True
        if len(indices):
            sheet_name = Path(sheet.path).name if sheet.path else "an earlier sheet"
            notices.append(f"Left out: {len(indices):,} galaxies that are labelled in {sheet_name}.")
            for name in filter(None, map(normalise_label, dict.fromkeys(sheet.labels))):
                names.setdefault(name.casefold(), name)
    return is_labelled, list(names.values()), notices


def _read_host_positions(
    hosts: Any, recorded_path: str | None, notices: list[str]
) -> tuple[Positions | None, PathLike | None]:
    """Return the candidates and their file. If the recorded file is unreadable, append to ``notices``."""
    if hosts is not None:
        path = hosts if isinstance(hosts, str | os.PathLike) else None
        return read_positions(read_catalogue(path) if path else convert_to_table(hosts, "hosts")), path
    try:
        return read_positions(read_catalogue(recorded_path)) if recorded_path else None, recorded_path
    except InputError:
        notices.append(f"The candidate hosts in {Path(str(recorded_path)).name} were not read; pass --hosts.")
        return None, recorded_path


def _open_posterior(
    posterior: PathLike | AnyPosterior | None, table: Table, table_name: str
) -> PosteriorReference:
    if posterior is None:
        raise InputError(
            f"{table_name} was classified with a posterior that had no file; pass it as posterior"
        )
    reference = create_posterior_reference(posterior)
    # A built-in file changes between versions, so it is verified by its results, as an object is.
    if reference.name not in (None, *PRETRAINED_PATHS) and reference.digest != table.meta["BNN_HASH"]:
        raise InputError(f"{posterior} did not classify {table_name}: its SHA-256 differs from BNN_HASH")
    return reference


def _build_key_columns(selection: Table, pictures: list[Picture], key: str | None) -> dict[str, Any]:
    """Return the columns by which ``cutouts`` locates each galaxy: its key, or its position and image."""
    if key:
        values = convert_to_strings(get_column(selection, key))
        return {key: map(int, values) if key == "index" else values}
    ra, dec = np.round([picture.position for picture in pictures], 7).T.tolist()
    return {"ra_deg": ra, "dec_deg": dec, "file": [picture.image_name for picture in pictures]}
