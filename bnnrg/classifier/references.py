"""A user's own network, model or method, given as the text ``module:name``.

Importing runs code, so a reference must come from the user, and never from a file.
"""

import inspect
import pkgutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

import flax.linen as nn

from bnnrg.classifier.flax_network import is_network
from bnnrg.classifier.model import Classifier
from bnnrg.errors import InputError
from bnnrg.inference import Method
from bnnrg.inference.methods import get_method


def is_reference(name: str | None) -> bool:
    """Return whether ``name`` has the form ``module:name``, instead of being a built-in name."""
    return name is not None and ":" in name


def import_object(reference: str) -> Any:
    """Return the object that ``reference`` names, from an installed module or the working directory."""
    if not is_reference(reference):
        raise InputError(f"{reference!r} must have the form module:name, such as my_models:MyNetwork")
    # Appended, so that no file in the working directory shadows a library.
    if (directory := str(Path.cwd())) not in sys.path:
        sys.path.append(directory)
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {reference} as module:name: {error}") from error


def resolve_method(name: str) -> Method:
    """Return the built-in method ``name``, or the method, class or factory's result that it references."""
    if not is_reference(name):
        return get_method(name)
    method = _instantiate_object(name, Method)
    if not isinstance(method, Method):
        raise InputError(
            f"{name} must be a Method, its class, or a function that returns one, not {method!r}"
        )
    return method


def import_classifier(
    reference: str, class_count: int, image_size: int, dropout: float = 0.0, prior: Any = None
) -> Classifier:
    """Return the classifier that ``reference`` names, or one with ``prior`` around the network that it names.

    A class or function is called with those of ``num_classes``, ``dropout`` (if it is not 0) and
    ``image_size`` that it has as parameters.
    """
    options = {"num_classes": class_count, "image_size": image_size} | (
        {"dropout": dropout} if dropout else {}
    )
    model = _instantiate_object(reference, Classifier | nn.Module, **options)
    if not isinstance(model, Classifier):
        return Classifier(model, prior, image_size=image_size)
    if prior is not None:
        raise InputError(f"a recipe sets the prior, so {reference} must be a network, not a Classifier")
    return model


def _instantiate_object(reference: str, expected_type: Any, **options: Any) -> Any:
    value = import_object(reference)
    if isinstance(value, expected_type) or not (inspect.isclass(value) or inspect.isfunction(value)):
        return value
    # The metaclass of an NNX module hides the parameters of its constructor.
    signature = inspect.signature(
        partial(inspect.getattr_static(value, "__init__"), None) if is_network(value) else value
    )
    options = {name: option for name, option in options.items() if name in signature.parameters}
    # An NNX class is instantiated later, with each fit's random streams.
    deferred_options = {"rngs": None} if is_network(value) else {}
    try:
        signature.bind(**options, **deferred_options)
    except TypeError as error:
        raise InputError(f"cannot call {reference}: {error}; give that parameter a default") from error
    return partial(value, **options) if deferred_options else value(**options)
