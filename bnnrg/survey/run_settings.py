"""The settings that ``classify`` and ``find_galaxies`` share: their validation, and their record."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bnnrg import __version__
from bnnrg.catalogues.writers import get_output_format
from bnnrg.errors import InputError
from bnnrg.galaxies.posterior import SURVEY_DRAWS, SurveyPosterior
from bnnrg.settings import check_count, check_seed, convert_to_scalar
from bnnrg.storage import PathLike, check_replaceable
from bnnrg.survey.hosts import Hosts
from bnnrg.survey.locations import make_paths_relative
from bnnrg.survey.posterior_reference import AnyPosterior, create_posterior_reference
from bnnrg.survey.prediction import PredictionTask, compute_log_prior_ratio
from bnnrg.survey.sources import Sources
from bnnrg.survey.summary import count_held_out_errors
from bnnrg.survey.tables import RunDescription, RunSummary

PAIRED_DRAWS, INDEPENDENT_DRAWS = 64, 640
"""Each limits a probability's Monte Carlo error to 0.02: as measured, and by the bound 0.5 / sqrt(draws)."""
MAX_DRAWS = 10_000


def check_output(out: PathLike | None, overwrite: bool) -> Path | None:
    """Return the path of the output table, after checking its format and that it may be written."""
    if out is None:
        return None
    get_output_format(Path(out))
    check_replaceable(out, overwrite)
    return Path(out)


def create_prediction_task(
    posterior: PathLike | AnyPosterior,
    scheme: str | None,
    draws: int | None,
    seed: int,
    coverage: float,
    class_prior: Mapping[str, float] | None,
    scheduler: str | None,
) -> PredictionTask:
    """Return the validated settings of the prediction. The parameters are those of ``classify``."""
    draws, seed, coverage = map(convert_to_scalar, (draws, seed, coverage))
    check_seed(seed)
    if not (isinstance(coverage, int | float) and 0 < coverage < 1):
        raise InputError(f"coverage must be between 0 and 1, not {coverage!r}")
    reference = create_posterior_reference(posterior, scheme)
    if scheduler and reference.instance is not None:
        raise InputError("with scheduler, posterior must be a file that the workers can read, not an object")
    posterior = reference.load_posterior()
    if isinstance(posterior, SurveyPosterior):
        default_draws = SURVEY_DRAWS
    else:
        default_draws = PAIRED_DRAWS if posterior.uses_mirrored_draws else INDEPENDENT_DRAWS
    draws = default_draws if draws is None else draws
    check_count("draws", draws, maximum=MAX_DRAWS)
    log_prior_ratio = compute_log_prior_ratio(posterior, _convert_weights(class_prior))
    return PredictionTask(reference, draws, seed, coverage, log_prior_ratio)


def create_metadata(
    task: PredictionTask,
    sources: Sources,
    class_prior: Mapping[str, float] | None,
    size: str | None,
    run_summary: RunSummary,
    out: Path | None,
    hosts: Hosts | None,
) -> dict[str, Any]:
    """Return the ``BNN_`` metadata of the table ``out``."""
    posterior = task.posterior.load_posterior()
    description = RunDescription(
        **vars(sources.description),
        draws=task.draw_count,
        coverage=task.coverage,
        class_prior=_convert_weights(class_prior),
        posterior=task.posterior.name,
        size=size,
        scheme=posterior.scheme if isinstance(posterior, SurveyPosterior) else None,
        hosts=str(hosts.paths[0]) if hosts and hosts.paths else None,
    )
    return {
        "BNN_VERS": __version__,
        "BNN_HASH": task.posterior.digest,
        "BNN_SEED": task.seed,
        "BNN_SETS": json.dumps(vars(make_paths_relative(description, out))),
        "BNN_SUMM": run_summary.encode_json(),
        "BNN_ERRS": count_held_out_errors(posterior, task.log_prior_ratio).encode_json(),
    }


def _convert_weights(class_prior: Mapping[str, float] | None) -> dict[str, float] | None:
    if class_prior is None:
        return None
    return {name: convert_to_scalar(weight) for name, weight in class_prior.items()}
