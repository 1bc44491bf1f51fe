"""Named recipes. Each builds both a model and a method, because a method never overrides a prior."""

import math
from collections.abc import Callable
from typing import Any

import numpyro.distributions as dist

from bnnrg.classifier.model import Classifier
from bnnrg.classifier.references import import_classifier, is_reference, resolve_method
from bnnrg.datasets import Dataset, Splits
from bnnrg.errors import InputError, get_option
from bnnrg.images.preprocessing import STAMP_SIZE
from bnnrg.inference.method import Method
from bnnrg.inference.methods import (
    HMC,
    IVON,
    MAP,
    MCLMC,
    METHODS,
    NUTS,
    SGHMC,
    SVI,
    Dropout,
    Ensemble,
    Laplace,
)
from bnnrg.inference.methods.sampling import Sampler
from bnnrg.networks import DEFAULT_NETWORK, NETWORKS, LeNet

MIRABEST_TRAINING_SIZE = 584
DROPOUT_RATE = 0.5

type Builder = Callable[[int, dict[str, Any]], tuple[float, Method]]
"""From the number of training images and the changed settings, to the prior's scale and the method."""


def recipe(
    name: str, method: str = "ivon", data: Splits | Dataset | None = None, **settings: Any
) -> tuple[Classifier, Method]:
    """Build the model and the method of a published recipe.

    Parameters
    ----------
    name
        ``"paper"``: the settings of Mohan & Scaife (2024, 2025). They did not run NUTS, MCLMC or
        SGHMC, which get the model of their HMC and default settings.
    method
        The method's name.
    data
        What will be fitted, if not MiraBest Confident. Priors given as weight decay depend on its size.
    **settings
        Changes to the method's settings. As in the paper, iVON's ``ess`` also moves its prior, and
        its ``h0`` also scales its learning rate. ``temperature`` leaves the prior unchanged.

    Returns
    -------
    tuple
        The :class:`Classifier` and the method, to pass to :func:`fit`.
    """
    build = get_option("method", method.lower(), get_option("recipe", name, RECIPES))
    train = data.train if isinstance(data, Splits) else data
    size, classes = (MIRABEST_TRAINING_SIZE, 2) if train is None else (len(train), len(train.class_names))
    prior_scale, configured_method = build(max(size, 1), settings)
    # A sampler's short initial fit would hardly leave the plateau that the paper's small weights begin on.
    has_initial_fit = isinstance(configured_method, Sampler) and configured_method.start_epochs != 0
    network = LeNet(
        max(classes, 2), _get_dropout_rate(configured_method), start="scaled" if has_initial_fit else "paper"
    )
    return Classifier(network, dist.Normal(0.0, prior_scale)), configured_method


def configure_fit(
    method: str,
    data: Splits,
    recipe_name: str | None = None,
    network: str | None = None,
    settings: dict[str, Any] | None = None,
) -> tuple[Classifier, Method]:
    """Return the model and the method that these names stand for, with the data's classes and image size.

    ``method`` and ``network`` may have the form ``module:name``.
    """
    image_size, classes = data.train.images.shape[1], max(len(data.train.class_names), 2)
    configured_method, prior = resolve_method(method).replace(**(settings or {})), None
    if network and is_reference(network):
        if recipe_name is not None:
            model, configured_method = _apply_recipe(recipe_name, configured_method, data, settings or {})
            prior = model.priors["output.kernel"]
        dropout = _get_dropout_rate(configured_method)
        return import_classifier(network, classes, image_size, dropout, prior), configured_method
    module: Any = get_option("network", (network or DEFAULT_NETWORK).lower(), NETWORKS)
    if recipe_name is None:
        return Classifier(
            module(num_classes=classes, dropout=_get_dropout_rate(configured_method)), image_size=image_size
        ), configured_method
    if (network is not None and module is not LeNet) or image_size != STAMP_SIZE:
        raise InputError(
            f"a recipe needs the LeNet and images of {STAMP_SIZE} pixels, "
            f"not {network or 'lenet'} and {image_size}"
        )
    return _apply_recipe(recipe_name, configured_method, data, settings or {})


def get_network_name(model: Classifier) -> str:
    """Return the name of a built-in network, or else the name of its class."""
    names = {network: name for name, network in NETWORKS.items()}
    return names.get(type(model.network), type(model.network).__name__)


def _apply_recipe(
    name: str, method: Method, data: Splits, settings: dict[str, Any]
) -> tuple[Classifier, Method]:
    """Return the recipe of the built-in method that ``method`` derives from, with its class and changes."""
    base: Any = next((cls for cls in type(method).__mro__ if cls in METHODS.values()), None)
    if base is None:
        raise InputError(
            f"a recipe needs a built-in method or a subclass of one, not {type(method).__name__}"
        )
    changes = {
        key: value
        for key, default in vars(base()).items()
        if (value := vars(method)[key]) != default or key in settings
    }
    model, recipe_method = recipe(name, base.name, data, **changes)
    return model, method.replace(**vars(recipe_method))


def _get_dropout_rate(method: Method) -> float:
    return DROPOUT_RATE if isinstance(method, Dropout) else 0.0


def _build_paper_ivon(size: int, settings: dict[str, Any]) -> tuple[float, Method]:
    weight_decay = 1e-4
    method = IVON(epochs=1000, batch_size=50, h0=0.5, b1=0.9, b2=1 - 1e-6, samples=1, keep="best_loss")
    method = method.replace(**settings)
    if method.h0 is None or method.epochs is None:
        raise InputError("the paper's iVON needs values for h0 and epochs")
    ess = method.ess or 10 * size
    if method.temperature is None:
        method = method.replace(ess=ess)
    # The authors' optimiser multiplies its learning rate of 0.2 by h0 + weight decay.
    rate = 0.2 * (method.h0 + weight_decay)
    return (ess * weight_decay) ** -0.5, method.fill_defaults(
        learning_rate=rate, warmup=min(5 / method.epochs, 0.5)
    )


def _set_prior_scale(scale: float, method: Method) -> Builder:
    return lambda size, settings: (scale, method.replace(**settings))


def _set_weight_decay(weight_decay: float, method: Method) -> Builder:
    return lambda size, settings: ((size * weight_decay) ** -0.5, method.replace(**settings))


_ADAM: dict[str, Any] = {
    "temperature": 1.0,
    "warmup": 0.0,
    "schedule": "plateau",
    "keep": "best_loss",
    "epochs": 600,
}
_PAPER_SVI = SVI(
    temperature=0.01,
    epochs=1500,
    learning_rate=5e-5,
    schedule="constant",
    warmup=0.0,
    samples=1,
    init_radius=0.1,
    init_scale=math.exp(-4.5),
    keep="best_error",
)
_PAPER_HMC = HMC(
    chains=2,
    warmup=0,
    draws=100,
    thinning=2000,
    start_epochs=0,
    steps=50,
    step_size=1e-4,
    adapt_step_size=False,
    jitter=0.0,
)

RECIPES: dict[str, dict[str, Builder]] = {
    "paper": {
        "ivon": _build_paper_ivon,
        "svi": _set_prior_scale(0.1, _PAPER_SVI),
        "hmc": _set_prior_scale(0.1, _PAPER_HMC),
        "nuts": _set_prior_scale(0.1, NUTS()),
        "mclmc": _set_prior_scale(0.1, MCLMC()),
        "sghmc": _set_prior_scale(0.1, SGHMC()),
        "map": _set_weight_decay(1e-6, MAP(learning_rate=1e-4, **_ADAM)),
        "ensemble": _set_weight_decay(1e-6, Ensemble(members=10, learning_rate=1e-4, **_ADAM)),
        "dropout": _set_weight_decay(1e-4, Dropout(learning_rate=1e-3, **_ADAM)),
        "laplace": _set_weight_decay(
            1e-6, Laplace(covariance="diagonal", empirical_bayes=True, learning_rate=1e-4, **_ADAM)
        ),
    }
}
