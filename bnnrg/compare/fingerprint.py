"""Digests of a user's networks, priors and methods, so that edited code never gets an old run's results."""

import dataclasses
import hashlib
import inspect
import json
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import jax
import numpy as np

PACKAGE_DIRECTORIES = {"site-packages", "dist-packages"}


def compute_digest(value: Any) -> str:
    """Return eight hexadecimal digits that depend on the data and the user's bytecode in ``value``.

    They are the same in every process, and also cover code that has no source file, as in a notebook.
    A function or class of an installed package is identified by its name alone.
    """
    return hashlib.sha256(json.dumps(_describe_value(value, {})).encode()).hexdigest()[:8]


def _describe_value(value: Any, visited: dict[int, Any]) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)  # type: ignore[arg-type]
        return [array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
    if isinstance(value, tuple):
        return [_describe_value(item, visited) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(_describe_value(item, {})) for item in value)
    if id(value) in visited:
        return "visited"
    # Only cycles are cut, so that the digest does not depend on which equal objects are shared.
    visited[id(value)] = value
    description = _describe_value(tuple(_list_parts(value)), visited)
    del visited[id(value)]
    return description


def _list_parts(value: Any) -> Any:
    """Return the values that determine the behaviour of ``value``."""
    if isinstance(value, list):
        return value
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, bytes):
        return [value.hex()]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property):
        return [value.fget]
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.isclass(value):
        if _is_library(value.__module__):
            return [value.__name__]
        attributes = vars(value).items()
        names = "__call__", "__post_init__", *([] if dataclasses.is_dataclass(value) else ["__init__"])
        return *value.__bases__, *(item for item in attributes if item[0][:2] != "__" or item[0] in names)
    if callable(value) and (function := inspect.unwrap(value)) is not value:
        return [function]
    if inspect.isfunction(value):
        return _list_function_parts(value)
    if dataclasses.is_dataclass(value):
        return type(value), {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    if not jax.tree_util.all_leaves([value]):
        return type(value), jax.tree.leaves(value)
    return type(value), None if _is_library(type(value).__module__) else getattr(value, "__dict__", None)


def _list_function_parts(function: Any) -> list[Any]:
    # A library's closure, such as an Optax schedule, holds the user's numbers.
    parts = [function.__name__, *(cell.cell_contents for cell in function.__closure__ or ())]
    if _is_library(function.__module__):
        return parts
    names = _list_names(function.__code__)
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [value for value in values if isinstance(value, ModuleType) and not _is_library(value.__name__)]
    values += [vars(module)[name] for module in modules for name in names if name in vars(module)]
    return [*parts, function.__code__, function.__defaults__, function.__kwdefaults__, *values]


def _list_names(code: CodeType) -> list[str]:
    inner_codes = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return sorted({*code.co_names, *(name for inner in inner_codes for name in _list_names(inner))})


def _is_library(module_name: str | None) -> bool:
    """Return whether a module is part of bnnrg, of the standard library or of an installed package."""
    if (package_name := (module_name or "").partition(".")[0]) == "__main__":
        return False
    path = Path(getattr(sys.modules.get(package_name), "__file__", None) or "")
    return (
        package_name == "bnnrg"
        or package_name in sys.stdlib_module_names
        or bool(PACKAGE_DIRECTORIES & {*path.parts})
    )
