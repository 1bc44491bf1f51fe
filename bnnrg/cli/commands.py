"""The ``bnnrg`` application, and its commands that fit, evaluate and calibrate a posterior."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import bnnrg
from bnnrg.cli.assignments import parse_assignments
from bnnrg.errors import DataUnavailableError, InputError

POSTERIOR_HELP = "A posterior file from `bnnrg fit`, survey or pretrained."
DATA_HELP = "mirabest, simulated, or an HDF5 file with images and labels."
PosteriorArgument = Annotated[str, Argument(metavar="POSTERIOR", help=POSTERIOR_HELP)]
PosteriorOutputOption = Annotated[Path, Option("--out", help="Output posterior file.")]
NetworkOption = Annotated[
    str | None,
    Option(
        "--network",
        "--model",
        help="polar (the default), lenet, or module:name for your network or Classifier.",
    ),
]
ModelOption = Annotated[
    str | None,
    Option(
        "--model",
        "--network",
        help="module:name of the network or Classifier, if the posterior is of your own.",
    ),
]
SchemeOption = Annotated[
    str | None, Option(help="Convention of the classes: default, radiogalaxynet, or one that you fitted.")
]
EpochsOption = Annotated[int | None, Option(help="Number of training epochs.")]
SplitSeedOption = Annotated[
    int | None, Option(help="Random seed of the validation split. By default, the seed of the fit.")
]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace an existing output file.")]
SchedulerOption = Annotated[
    str | None, Option(help="Address of a Dask scheduler to use instead of local processes.")
]

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True, help="Bayesian neural networks for radio galaxies.")
def handle_global_options(
    context: typer.Context, version: Annotated[bool, Option("--version", help="Show the version.")] = False
) -> None:
    """Print the version if ``version`` is set, or the help text if no command is given."""
    if version:
        print(f"bnnrg {bnnrg.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command("demo")
def run_demo(
    context: typer.Context,
    output_directory: Annotated[
        Path, Option("--out", help="Output directory for the field, the report and the posterior.")
    ] = Path("bnnrg-demo"),
    epochs: EpochsOption = None,
) -> None:
    """Find the galaxies in a simulated field, then train a classifier and write an HTML report."""
    from bnnrg.posterior.serialization import check_posterior_file
    from bnnrg.reports.demo_field import write_demo_field
    from bnnrg.reports.pages import check_generated
    from bnnrg.storage import protect_output

    try:
        splits = bnnrg.datasets.mirabest()
    except DataUnavailableError as error:
        print(f"{error}.\nThe demo continues with SIMULATED galaxies.", flush=True)
        splits = bnnrg.datasets.simulated()
    posterior_path, report_path = (
        output_directory / "demo-posterior.h5",
        output_directory / "demo-report.html",
    )
    context.with_resource(protect_output(report_path, True, check_content=check_generated))
    context.with_resource(protect_output(posterior_path, True, check_content=check_posterior_file))
    image_path, picture_path = output_directory / "demo-field.fits", output_directory / "demo-field.png"
    galaxies = write_demo_field(image_path, picture_path, splits.test)
    print(f"Found {len(galaxies)} galaxies in the simulated field {image_path}.\nPicture: {picture_path}")
    print(f"Fitting {len(splits.train)} images of {splits.train.name} with iVON.", flush=True)
    posterior = bnnrg.fit(bnnrg.Classifier(), splits, epochs=epochs, out=posterior_path, overwrite=True)
    evaluation = bnnrg.evaluate(posterior, splits.test)
    bnnrg.reports.write_fit_report(report_path, posterior, splits.test, evaluation)
    print(
        evaluation,
        *bnnrg.datasets.simulator.get_notices(splits.test.name),
        f"Posterior: {posterior_path}",
        f"Report: {report_path}",
        sep="\n",
    )


@app.command("fit")
def fit_posterior(
    context: typer.Context,
    output_path: PosteriorOutputOption,
    data_source: Annotated[str, Option("--data", help=DATA_HELP)] = "mirabest",
    network: NetworkOption = None,
    method_name: Annotated[
        str,
        Option(
            "--method",
            help="ivon, svi, hmc, nuts, mclmc, sghmc, map, ensemble, dropout, laplace or module:name.",
        ),
    ] = "ivon",
    recipe: Annotated[str | None, Option(help="paper: the published network, prior and settings.")] = None,
    epochs: EpochsOption = None,
    seed: Annotated[int, Option(help="Random seed of the fit.")] = 0,
    split_seed: SplitSeedOption = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Override a setting of the method.")
    ] = None,
    start: Annotated[str | None, Option(help=f"Source of the initial weights. {POSTERIOR_HELP}")] = None,
    scheme: Annotated[
        str | None, Option(help="With --start survey, the new scheme's name. By default, the data's name.")
    ] = None,
    without_images: Annotated[
        bool, Option("--without-images", help="Omit the training images from the output file.")
    ] = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Fit a posterior. After an interruption, the same command resumes from the checkpoint."""
    from bnnrg.classifier.recipes import configure_fit

    _protect_output(context, output_path, overwrite, data_source, start)
    settings = parse_assignments(assignments or []) | ({} if epochs is None else {"epochs": epochs})
    initial_posterior = None if start is None else _load_posterior(start, network)
    if isinstance(initial_posterior, bnnrg.SurveyPosterior):
        if network or recipe or settings or method_name != "ivon":
            raise InputError("--start survey takes none of --network, --method, --recipe, --epochs and --set")
        _fit_scheme(initial_posterior, data_source, scheme, seed, output_path, overwrite)
        return
    if scheme is not None:
        raise InputError("--scheme needs a survey posterior; add --start survey")
    splits = bnnrg.datasets.open_splits(data_source, seed if split_seed is None else split_seed)
    if initial_posterior and network is None and recipe is None:
        description = initial_posterior.model.build_description()
        network = description.network if description else None
    model, method = configure_fit(method_name, splits, recipe, network, settings)
    print(splits.format_class_table(), flush=True)
    posterior = bnnrg.fit(
        model,
        splits,
        method,
        seed=seed,
        start=initial_posterior,
        out=output_path,
        overwrite=overwrite,
        include_data=not without_images,
    )
    print(
        f"Fitted {len(splits.train)} images of {splits.train.name} with {method.name} "
        f"in {posterior.seconds:.0f} s: {output_path}"
    )


def _fit_scheme(
    start: bnnrg.SurveyPosterior, data_source: str, name: str | None, seed: int, path: Path, overwrite: bool
) -> None:
    """Fit all of a set, or all but the test split of a built-in data set, and print the scores."""
    from bnnrg.datasets.files import BUILT_IN_DATASETS
    from bnnrg.datasets.splitting import concatenate_datasets

    if data_source.lower() in BUILT_IN_DATASETS:
        splits = bnnrg.datasets.open_splits(data_source, seed)
        dataset = concatenate_datasets(splits.train, splits.validation)
    else:
        dataset = bnnrg.datasets.read_set(data_source)
    posterior = bnnrg.fit_scheme(
        dataset, name or Path(data_source).stem, start, seed, out=path, overwrite=overwrite
    )
    trunk = "its own tuned" if posterior.scheme_definitions[posterior.scheme].trunk else "the shared"
    print(
        bnnrg.evaluate(posterior, dataset), f"Scheme {posterior.scheme}, on {trunk} trunk: {path}", sep="\n"
    )


@app.command("evaluate")
def evaluate_posterior(
    context: typer.Context,
    posterior_name: PosteriorArgument,
    data_source: Annotated[
        str | None, Option("--data", help=f"{DATA_HELP} By default, the dataset of the fit.")
    ] = None,
    split: Annotated[
        str | None,
        Option(
            help="train, validation or test. By default test, or all images of a file that was not fitted."
        ),
    ] = None,
    draws: Annotated[int, Option(help="Number of posterior draws.")] = 200,
    model: ModelOption = None,
    scheme: SchemeOption = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    report_path: Annotated[
        Path | None,
        Option("--report", help="Write an HTML page, with calibration and a gallery of the errors."),
    ] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Score a posterior on labelled images."""
    from bnnrg.datasets.files import open_evaluation_set

    _protect_output(context, report_path, overwrite, data_source, posterior_name)
    posterior = _load_posterior(posterior_name, model, scheme)
    provenance = posterior.provenance
    # A scheme trains on all of a set, so that set has no test split.
    digests = None if isinstance(posterior, bnnrg.SurveyPosterior) else provenance.digests
    dataset = open_evaluation_set(data_source or provenance.source, split, provenance.seed, digests)
    evaluation = bnnrg.evaluate(posterior, dataset, draws)
    if report_path is not None:
        bnnrg.reports.write_fit_report(report_path, posterior, evaluation.dataset, evaluation)
    print(json.dumps(evaluation.to_dict()) if as_json else evaluation)


@app.command("calibrate")
def calibrate_posterior(
    context: typer.Context,
    posterior_name: PosteriorArgument,
    data_path: Annotated[Path, Option("--data", help="An HDF5 set of labelled images from your survey.")],
    output_path: PosteriorOutputOption,
    temperature: Annotated[
        bool,
        Option(
            help="Fit a temperature on half of the images. The remainder calibrate the conformal sets. "
            "A survey posterior has no temperature."
        ),
    ] = True,
    model: ModelOption = None,
    scheme: SchemeOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Recalibrate a posterior's probabilities and conformal sets on your labels, without training."""
    from bnnrg.classifier.usage import Usage
    from bnnrg.datasets.splitting import split_in_half

    _protect_output(context, output_path, overwrite, data_path, posterior_name)
    posterior, dataset = _load_posterior(posterior_name, model, scheme), bnnrg.datasets.read_set(data_path)
    temperature &= not isinstance(posterior, bnnrg.SurveyPosterior)
    calibration_set = dataset[
        posterior.match_usages(dataset) < (Usage.TRAINING if temperature else Usage.TEMPERATURE)
    ].select_untargeted()
    if excluded_count := len(dataset) - len(calibration_set):
        print(f"Excluded: {excluded_count} images that were used in training or not selected at random.")
    if not len(calibration_set):
        raise InputError(f"every galaxy of {data_path} was trained on; calibration needs held-out ones")
    if temperature:
        temperature_set, calibration_set = split_in_half(calibration_set)
        if not len(temperature_set) or not len(calibration_set):
            raise InputError(f"{data_path} has too few galaxies to split in half; use --no-temperature")
        posterior = posterior.recalibrate(temperature_set)
        print(f"Temperature {posterior.logit_temperature:.2f}, from {len(temperature_set)} images.")
    posterior.conformalize(calibration_set).save(output_path)
    print(f"Conformal sets from {len(calibration_set)} images: {output_path}")


def _load_posterior(name: str, model_reference: str | None = None, scheme: str | None = None) -> Any:
    from bnnrg.galaxies.pretrained import load_any_posterior

    posterior = load_any_posterior(name, model_reference)
    if isinstance(posterior, bnnrg.SurveyPosterior):
        return posterior.select_scheme(scheme)
    if scheme is not None:
        raise InputError(f"--scheme needs a survey posterior, but {name} classifies stamps")
    return posterior


def _protect_output(
    context: typer.Context, path: Path | None, overwrite: bool, data_source: Any, posterior_name: str | None
) -> None:
    """Until the command ends, refuse to replace ``path`` if it is an input or ``overwrite`` is not set."""
    from bnnrg.galaxies.pretrained import get_posterior_path
    from bnnrg.storage import protect_output

    context.with_resource(
        protect_output(path, overwrite, [data_source, posterior_name and get_posterior_path(posterior_name)])
    )
