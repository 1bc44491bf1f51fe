"""The HTML report of one fitted classifier."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bnnrg.classifier.evaluation import Evaluation
from bnnrg.classifier.posterior import ClassifierPosterior
from bnnrg.datasets import Dataset, simulator
from bnnrg.galaxies.posterior import SurveyPosterior
from bnnrg.reports import plots
from bnnrg.reports.pages import render_png, write_page
from bnnrg.reports.style import create_panels
from bnnrg.storage import PathLike

MAX_ERROR_COUNT = 96


def write_fit_report(
    path: PathLike, posterior: ClassifierPosterior | SurveyPosterior, test: Dataset, evaluation: Evaluation
) -> None:
    """Write an HTML page with the scores, learning curves, calibration and errors of a fit.

    Parameters
    ----------
    path
        The file to write or replace.
    posterior
        A classifier's posterior.
    test
        The labelled test set.
    evaluation
        The result of ``evaluate(posterior, test)``.

    Returns
    -------
    None
    """
    curves: list[Callable[..., Any]] = []
    if isinstance(posterior, SurveyPosterior):
        summary = f"The scheme {posterior.scheme} of a survey posterior, fitted by the method ivon."
    else:
        names = [name for name in plots.HISTORY_AXIS_LABELS if name in posterior.history]
        curves = [partial(plots.plot_history, posterior, name) for name in names]
        epochs = posterior.settings.get("epochs")
        summary = (
            f"A network of {posterior.model.num_weights:,} weights, fitted by the method {posterior.method} "
            f"at temperature {posterior.settings['temperature']:g}"
            f"{f' for {epochs} epochs' if epochs else ''}, in {posterior.seconds:.0f} seconds."
        )
    panels: dict[str, list[Callable[..., Any]]] = {
        "learning": curves,
        "calibration": [
            *(partial(plots.plot_reliability, evaluation, metric) for metric in ("ece", "uce")),
            partial(plots.plot_risk_coverage, evaluation),
        ],
        "gallery": [partial(plots.plot_gallery, evaluation)],
    }
    pngs = {}
    for name, functions in panels.items():
        if functions:
            figure, (axes,) = create_panels(
                1, len(functions), *(10.8, 6.2) if name == "gallery" else (3.6, 3.1)
            )
            for plot, ax in zip(functions, axes, strict=True):
                plot(ax=ax)
            pngs[name] = render_png(figure)
    write_page(
        path,
        "fit.html",
        title=f"Classifying {test.name}",
        data_name=test.name,
        notices=[*simulator.get_notices(test.name), *evaluation.notes],
        summary=summary,
        evaluation=evaluation,
        error_gallery=evaluation.render_error_gallery(MAX_ERROR_COUNT),
        pngs=pngs,
    )
