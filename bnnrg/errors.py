"""Exceptions and warnings for conditions that the user can correct. The CLI prints each as one line."""

from collections.abc import Mapping


class BnnrgError(Exception):
    """Base class of the exceptions that bnnrg raises."""


class InputError(BnnrgError, ValueError):
    """A dataset, file or setting is invalid."""


class DataUnavailableError(BnnrgError, OSError):
    """A public dataset is not on disk and cannot be downloaded."""


class DivergenceError(BnnrgError, ArithmeticError):
    """A fit diverged numerically."""


class ConvergenceWarning(UserWarning):
    """A fit completed without converging to its target distribution."""


class InputWarning(UserWarning):
    """Part of the input was invalid, and the remainder was processed."""


def get_option[T](kind: str, name: str, options: Mapping[str, T]) -> T:
    """Return ``options[name]``, or raise an ``InputError`` that lists the valid names of this ``kind``."""
    if name not in options:
        raise InputError(f"unknown {kind} {name!r}; choose from {', '.join(options)}")
    return options[name]
