"""``fit`` and ``load``, which choose the type of the objective and of the posterior."""

import warnings
from pathlib import Path
from typing import Any, overload

import jax

from bnnrg.classifier.flax_network import is_network
from bnnrg.classifier.frozen_layers import freeze_layers
from bnnrg.classifier.model import Classifier
from bnnrg.classifier.objective import ClassifierObjective
from bnnrg.classifier.posterior import ClassifierPosterior
from bnnrg.datasets import mirabest
from bnnrg.errors import ConvergenceWarning, InputError
from bnnrg.galaxies.models import DenseModel, DenseObjective
from bnnrg.galaxies.posterior import SurveyPosterior
from bnnrg.galaxies.serialization import is_survey_file
from bnnrg.inference import InferenceLoop, Method, Objective
from bnnrg.inference.conditioning import condition_model
from bnnrg.inference.method import Callback
from bnnrg.inference.methods import get_method, select_implementation
from bnnrg.posterior.arguments import Arguments
from bnnrg.posterior.latents import Model
from bnnrg.posterior.posterior import Posterior, Provenance
from bnnrg.posterior.serialization import read_posterior_file
from bnnrg.settings import check_seed
from bnnrg.storage import PathLike, check_replaceable, open_work_directory, protect_output


@overload
def fit(
    model: Classifier, data: Any = None, method: str | Method = "ivon", **options: Any
) -> ClassifierPosterior: ...
@overload
def fit(model: Model, data: Any = None, method: str | Method = "ivon", **options: Any) -> Posterior: ...
def fit(
    model: Model,
    data: Any = None,
    method: str | Method = "ivon",
    *,
    seed: int = 0,
    start: Posterior | None = None,
    callback: Callback | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    include_data: bool = True,
    progress: bool = True,
    **settings: Any,
) -> Posterior:
    """Infer the posterior of a model's latents.

    Parameters
    ----------
    model
        A :class:`Classifier`, or any NumPyro model with continuous latents.
    data
        For a classifier, :class:`Splits`, a :class:`Dataset` or ``(images, labels)``; by default
        ``datasets.mirabest(seed)``. For any other model, its arguments: a tuple of positional ones, a
        dictionary of keywords, or None.
    method
        A name, or an instance such as ``IVON(epochs=100)``.
    seed
        The same seed gives the same result.
    start
        A posterior, such as ``pretrained()``, at whose mean this fit begins. With the setting
        ``latent_sites``, the sites that it does not select stay there.
    callback
        Called as ``callback(step_index, metrics)`` for each epoch, or each draw of a sampler. ``metrics``
        maps the names of ``history`` to numbers. Returning True ends the fit at that step.
    out
        A file to save the posterior in. The fit then keeps a checkpoint beside it, and the same call
        resumes a fit that was killed.
    overwrite
        Whether ``out`` may replace an existing file.
    include_data
        Whether ``out`` holds a classifier's training images.
    progress
        Whether to show progress.
    **settings
        Changes to the method's settings.

    Returns
    -------
    Posterior
        The fitted model.
    """
    check_seed(seed)
    seed, method, path = int(seed), get_method(method).replace(**settings), None if out is None else Path(out)
    if path:
        check_replaceable(path, overwrite)
    data = data if isinstance(model, Classifier) else Arguments.from_data(data)
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function of (step_index, metrics), not {callback!r}")
    objective = _build_objective(model, data, method, seed, start)
    method = select_implementation(method).resolve_settings(objective)

    settings, fingerprint = method.describe_settings(), ""
    if path:
        fingerprint = objective.compute_fingerprint(
            [method.name, settings, method.identify_functions(objective), seed]
        )
    with protect_output(path, overwrite), open_work_directory(path, "checkpoint", fingerprint) as directory:
        loop = InferenceLoop(directory, resumable=path is not None, progress=progress)
        result = loop.run_method(method, objective, jax.random.PRNGKey(seed), callback=callback)
        for warning in result.warnings:
            warnings.warn(warning, ConvergenceWarning, stacklevel=2)
        posterior = Posterior(
            model=model,
            sites=objective.model_sites,
            approximation=objective.embed_approximation(result.approximation),
            method=method.name,
            settings=settings,
            seed=seed,
            seconds=loop.seconds,
            training_data=data,
            provenance=Provenance(seed=seed),
            history=result.history,
            warnings=result.warnings,
        )
        if isinstance(result.objective, ClassifierObjective):
            posterior = result.objective.build_posterior(posterior, method.tunes_on_validation)
        if path:
            posterior.save(path, include_data=include_data or not isinstance(model, Classifier))
    return posterior


def load(path: PathLike, model: Model | None = None) -> Any:
    """Open a saved posterior.

    Parameters
    ----------
    path
        A file that ``fit`` or ``Posterior.save`` wrote.
    model
        The fitted model, if it is your own, or has your own network or prior.

    Returns
    -------
    Posterior
        The saved posterior.
    """
    if is_survey_file(path):
        return SurveyPosterior.from_file(path)
    with read_posterior_file(path) as (_, description):
        posterior_type = Posterior if description.preprocessing is None else ClassifierPosterior
    return posterior_type.from_file(path, model)


def _build_objective(
    model: Model, data: Any, method: Method, seed: int, start: Posterior | None
) -> Objective:
    settings = vars(method)
    augment = settings.get("augment", False)
    if isinstance(model, Classifier):
        objective = ClassifierObjective(model, mirabest(seed) if data is None else data, start, augment)
        if method.latent_sites is None:
            return objective
        return freeze_layers(objective, method.latent_sites, settings.get("rotations", 1), seed)
    if is_network(model) or not callable(model):
        raise InputError("model must be a NumPyro model; wrap a network as bnnrg.Classifier(network)")
    if isinstance(model, DenseModel):
        if start is not None or method.latent_sites is not None or callable(augment):
            raise InputError(
                "a DenseModel takes no start, latent_sites or augment function; set its prior_means"
            )
        return DenseObjective(model, data)
    function = augment if callable(augment) else None
    conditioned = condition_model(model, data, settings.get("batch_size"), function, start)
    if method.latent_sites is not None:
        conditioned.fix_sites(method.latent_sites)
    return conditioned
