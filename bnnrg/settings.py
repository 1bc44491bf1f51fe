"""Settings as frozen dataclasses whose fields declare their own constraint."""

import dataclasses
import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from bnnrg.errors import InputError, get_option


def convert_to_scalar(value: Any) -> Any:
    """Return a NumPy scalar as a Python scalar, which JSON can encode, and any other value unchanged."""
    return value.item() if isinstance(value, np.generic) else value


def check_count(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> None:
    """Raise ``InputError`` unless the parameter ``name`` is an integer from ``minimum`` to ``maximum``."""
    if not _is_count(value, minimum):
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    if maximum is not None and value > maximum:
        raise InputError(f"{name} must be at most {maximum:,}, not {value:,}")


def convert_widths(name: str, values: Any, length: int) -> tuple[int, ...]:
    """Return the parameter ``name`` as a tuple, or raise ``InputError`` unless it is ``length`` counts."""
    if np.shape(values) != (length,) or not all(_is_count(value, 1) for value in values):
        raise InputError(f"{name} must be {length} positive integers, not {values!r}")
    return tuple(map(int, values))


def check_seed(seed: Any) -> None:
    """Raise ``InputError`` unless ``seed`` is a non-negative 32-bit integer."""
    if not _is_count(seed, 0):
        raise InputError(f"seed must be an integer from 0 to {2**31 - 1}, not {seed!r}")


def check_unmasked(value: Any, name: str) -> None:
    """Raise ``InputError`` if ``value`` is a masked array, column or quantity with any masked element."""
    if masked_count := np.count_nonzero(np.ma.getmask(value)):
        raise InputError(f"{name} has {masked_count} masked values; remove or fill them")


def declare_count(default: int | None = None, minimum: int = 1) -> Any:
    """Return a field that accepts integers of at least ``minimum``."""
    return declare_field(
        default, lambda value: _is_count(value, minimum), f"an integer of at least {minimum}"
    )


def declare_positive(default: float | None = None) -> Any:
    """Return a field that accepts finite positive numbers."""
    return declare_field(default, is_positive, "a positive number")


def declare_fraction(default: float | None = None) -> Any:
    """Return a field that accepts numbers in [0, 1)."""
    return declare_field(
        default, lambda value: _is_number(value) and 0 <= value < 1, "at least 0 and below 1"
    )


def declare_boolean(default: bool | None = None) -> Any:
    """Return a field that accepts True and False."""
    return declare_field(default, lambda value: isinstance(value, bool), "true or false")


def declare_choice(default: str | None, *options: str) -> Any:
    """Return a field that accepts one of ``options``."""
    return declare_field(default, lambda value: value in options, f"one of {', '.join(options)}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Validated settings. A field whose default is None may stay None until :meth:`fill_defaults`.

    Each field is annotated with the type that it has after that call.
    """

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, value := convert_to_scalar(getattr(self, field.name)))
            if not (value is None and field.default is None) and not field.metadata["is_valid"](value):
                raise InputError(f"{field.name} must be {field.metadata['expected']}, not {value!r}")

    def replace(self, **changes: Any) -> Self:
        """Return a copy in which the settings named in ``changes`` have new values."""
        for name in changes:
            get_option("setting", name, vars(self))
        return dataclasses.replace(self, **changes)

    def fill_defaults(self, **defaults: Any) -> Self:
        """Return a copy in which each setting that is None takes its value from ``defaults``."""
        return self.replace(
            **{name: value for name, value in defaults.items() if getattr(self, name) is None}
        )


def declare_field(default: Any, is_valid: Callable[[Any], bool], expected: str) -> Any:
    """Return a field that accepts values for which ``is_valid`` holds. ``expected`` describes them."""
    return dataclasses.field(default=default, metadata={"is_valid": is_valid, "expected": expected})


def is_positive(value: Any) -> bool:
    """Return whether ``value`` is a finite positive number."""
    return _is_number(value) and 0 < value < math.inf


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_count(value: Any, minimum: int) -> bool:
    return _is_number(value) and isinstance(value, Integral) and minimum <= int(value) < 2**31
