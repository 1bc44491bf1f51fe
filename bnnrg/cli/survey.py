"""The commands that process survey images and catalogues.

Their parameters have the names of the keyword arguments of the Python functions that they call.
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import bnnrg
from bnnrg.cli.assignments import parse_assignments
from bnnrg.cli.commands import ModelOption, OverwriteOption, SchedulerOption, SchemeOption, app

ImagesArgument = Annotated[
    list[Path],
    Argument(
        metavar="IMAGE...", help="FITS mosaics, FITS or PNG cutouts, directories of them, or one HDF5 set."
    ),
]
CatalogueOption = Annotated[
    Path | None, Option(help="Table of source positions. By default, one source at the centre of each image.")
]
CatalogueTableOption = Annotated[
    str | None, Option(help="Index or name of a table in the file. By default, the first with positions.")
]
RaOption = Annotated[str | None, Option(help="Right ascension column. By default, detected by name.")]
DecOption = Annotated[str | None, Option(help="Declination column. By default, detected by name.")]
RaUnitOption = Annotated[
    str | None, Option(help="deg, hour or rad. With rad, declinations are also in radians.")
]
HduOption = Annotated[int | None, Option(help="Index of the FITS HDU. By default, the first with an image.")]
PlaneOption = Annotated[int | None, Option(help="Zero-based index of the plane of a cube.")]
PixelScaleOption = Annotated[float | None, Option(help="Pixel scale of images without a WCS.")]
BeamOption = Annotated[float | None, Option(help="Beam FWHM of the images. Overrides their headers.")]
WorkersOption = Annotated[
    int | None, Option(help="Number of local processes. By default, up to one per available core.")
]
TableOutputOption = Annotated[Path, Option(help="Output table: .fits, .parquet, .vot, .xml, .ecsv or .csv.")]
SurveyPosteriorOption = Annotated[
    str, Option(help="A posterior file from `bnnrg fit`, survey, or pretrained.")
]
HostsOption = Annotated[Path | None, Option(help="Table of optical or infrared positions that may be hosts.")]
HostRaOption = Annotated[str | None, Option(help="As --ra, for the table of hosts.")]
HostDecOption = Annotated[str | None, Option(help="As --dec, for the table of hosts.")]
RedshiftOption = Annotated[
    str | None, Option(help="Redshift column of the hosts. By default, detected by name.")
]
CoverageOption = Annotated[float, Option(help="Target coverage of the conformal prediction sets, in (0, 1).")]
ClassPriorOption = Annotated[
    str | None,
    Option(metavar="FRI=0.8,FRII=0.2", help="Prior class fractions. By default, those of the training set."),
]
DrawsOption = Annotated[
    int | None,
    Option(help="Number of posterior draws. By default, enough for a Monte Carlo error below 0.02."),
]
SeedOption = Annotated[int, Option(help="Random seed of the posterior draws.")]


@app.command("find-galaxies")
def find_galaxies(
    images: Annotated[list[Path], Argument(metavar="IMAGE...", help="FITS images, or directories of them.")],
    out: TableOutputOption,
    catalogue: Annotated[
        Path | None, Option(help="Table of components. Only the galaxies that contain one are reported.")
    ] = None,
    hosts: HostsOption = None,
    scheme: SchemeOption = None,
    segmentation: Annotated[
        Path | None, Option(help="Output FITS image in which each pixel holds the id of its galaxy.")
    ] = None,
    regions: Annotated[Path | None, Option(help="Output DS9 region file of the galaxies' outlines.")] = None,
    posterior: Annotated[str, Option(help="A posterior file from `bnnrg fit --start survey`.")] = "survey",
    coverage: CoverageOption = 0.95,
    class_prior: ClassPriorOption = None,
    draws: DrawsOption = None,
    seed: SeedOption = 0,
    catalogue_table: CatalogueTableOption = None,
    ra: RaOption = None,
    dec: DecOption = None,
    ra_unit: RaUnitOption = None,
    host_ra: HostRaOption = None,
    host_dec: HostDecOption = None,
    redshift: RedshiftOption = None,
    hdu: HduOption = None,
    plane: PlaneOption = None,
    pixel_arcsec: PixelScaleOption = None,
    beam_arcsec: BeamOption = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Find, measure and classify the galaxies in images. After an interruption, the same command resumes."""
    arguments = dict(locals())
    arguments["class_prior"] = _parse_class_prior(class_prior)
    from bnnrg.survey.galaxy_catalogue import run_galaxy_search
    from bnnrg.survey.summary import count_galaxies

    print(run_galaxy_search(count_galaxies, **arguments), f"Table: {out}", sep="\n")


@app.command("classify")
def classify_sources(
    images: ImagesArgument,
    out: TableOutputOption,
    catalogue: CatalogueOption = None,
    hosts: HostsOption = None,
    scheme: SchemeOption = None,
    posterior: SurveyPosteriorOption = "survey",
    model: ModelOption = None,
    coverage: CoverageOption = 0.95,
    class_prior: ClassPriorOption = None,
    size: Annotated[str | None, Option(help="Angular size column, for the flag too_large.")] = None,
    draws: DrawsOption = None,
    seed: SeedOption = 0,
    catalogue_table: CatalogueTableOption = None,
    ra: RaOption = None,
    dec: DecOption = None,
    ra_unit: RaUnitOption = None,
    host_ra: HostRaOption = None,
    host_dec: HostDecOption = None,
    redshift: RedshiftOption = None,
    hdu: HduOption = None,
    plane: PlaneOption = None,
    pixel_arcsec: PixelScaleOption = None,
    beam_arcsec: BeamOption = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Classify the galaxy of each row or cutout. After an interruption, the same command resumes."""
    arguments = dict(locals())
    arguments["class_prior"] = _parse_class_prior(class_prior)
    from bnnrg.survey.classification import run_classification
    from bnnrg.survey.posterior_reference import create_posterior_reference
    from bnnrg.survey.summary import count_galaxies

    if arguments.pop("model") is not None:
        arguments["posterior"] = replace(create_posterior_reference(posterior), model_reference=model)
    print(run_classification(count_galaxies, **arguments), f"Table: {out}", sep="\n")


def _parse_class_prior(text: str | None) -> dict[str, float] | None:
    return None if text is None else parse_assignments(text.split(","), as_identifiers=False)


@app.command("cutouts")
def extract_cutouts(
    images: ImagesArgument,
    out: Annotated[Path, Option(help="Output HDF5 set.")],
    catalogue: CatalogueOption = None,
    catalogue_table: CatalogueTableOption = None,
    label: Annotated[str | None, Option(help="Class label column. Unlabelled rows are skipped.")] = None,
    class_names: Annotated[
        str,
        Option(metavar="FRI,FRII", help="Comma-separated class names, in the order of the integer labels."),
    ] = "",
    stamp_pixel_arcsec: Annotated[float, Option(help="Pixel scale of the stamps.")] = 1.8,
    stamp_beam_arcsec: Annotated[
        float, Option(help="Beam FWHM to which images of higher resolution are smoothed.")
    ] = 5.4,
    image_size: Annotated[int, Option(help="Side length of the stamps, in pixels.")] = 150,
    ra: RaOption = None,
    dec: DecOption = None,
    ra_unit: RaUnitOption = None,
    hdu: HduOption = None,
    plane: PlaneOption = None,
    pixel_arcsec: PixelScaleOption = None,
    beam_arcsec: BeamOption = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Extract stamps into an HDF5 set, for training or classification."""
    arguments = dict(locals())
    arguments["resolution"] = bnnrg.sky.Resolution(
        pixel_arcsec=arguments.pop("stamp_pixel_arcsec"), beam_arcsec=arguments.pop("stamp_beam_arcsec")
    )
    arguments["class_names"] = class_names.split(",") if class_names else ()
    print(bnnrg.cutouts(**arguments), f"Set: {out}", sep="\n")


@app.command("review")
def write_review_page(
    table: Annotated[Path, Argument(help="An output table of `classify` or `find-galaxies`.")],
    out: Annotated[Path, Option(help="Output HTML page. The label sheet is written to the same directory.")],
    images: Annotated[
        list[Path] | None,
        Argument(metavar="[IMAGE]...", help="Overrides the image paths stored in the table."),
    ] = None,
    posterior: Annotated[str | None, Option(help="Overrides the posterior path stored in the table.")] = None,
    count: Annotated[int, Option(help="Number of galaxies on the page.")] = 100,
    by: Annotated[
        str, Option(help="Ranking criterion: margin, entropy, mutual_information or shift.")
    ] = "margin",
    random_share: Annotated[
        float, Option(help="Fraction of the galaxies that is sampled at random, to estimate the error.")
    ] = 0.2,
    seed: Annotated[int, Option(help="Seed of the random sample.")] = 0,
    clean: Annotated[bool, Option("--clean", help="Select only sources with no flag and no shift.")] = False,
    labels: Annotated[
        list[Path] | None,
        Option(help="An earlier sheet, whose galaxies to leave out. By default, all sheets beside the page."),
    ] = None,
    hosts: Annotated[
        Path | None, Option(help="Candidate hosts to mark. By default, those of the table.")
    ] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Write an HTML page in which to label the most informative galaxies, and an empty label sheet."""
    sheet_path = bnnrg.review(**locals())
    print(
        f"Page: {out}",
        f"Empty label sheet: {sheet_path}",
        "In the page, D saves it with your labels.",
        sep="\n",
    )
