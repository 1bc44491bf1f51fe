"""The arguments of a user's model, split into arrays and the constants around them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bnnrg.errors import InputError
from bnnrg.posterior.latents import Model
from bnnrg.settings import check_unmasked, convert_to_scalar


@dataclass(frozen=True)
class Arguments:
    """``args`` and ``kwargs`` are JSON values, in which the list ``[i]`` stands for ``arrays[i]``.

    A dictionary whose keys are not all text is a list of ``[key, value]`` pairs.
    """

    args: list[Any]
    kwargs: dict[str, Any]
    arrays: tuple[np.ndarray, ...]
    names: tuple[str, ...] = ()
    """What messages call each array."""

    @classmethod
    def from_data(cls, data: Any) -> Arguments:
        """Return no arguments for None, keywords for a mapping, and positional ones for a tuple or a list."""
        arrays: dict[str, np.ndarray] = {}

        def encode_value(value: Any, name: str) -> Any:
            if isinstance(value := convert_to_scalar(value), Mapping):
                pairs = [
                    [_convert_key(key, name), encode_value(item, f"{name}[{key!r}]")]
                    for key, item in value.items()
                ]
                return dict(pairs) if all(isinstance(key, str) for key in value) else pairs
            if value is None or isinstance(value, str | int | float):
                return value
            arrays[name] = convert_to_array(value, name)
            return [len(arrays) - 1]

        if isinstance(data, Arguments):
            return data
        if isinstance(data, Mapping):
            if not all(isinstance(key, str) for key in data):
                raise InputError(f"the keys of data must be the names of arguments, not {list(data)}")
            return cls([], encode_value(data, "data"), tuple(arrays.values()), tuple(arrays))
        values = () if data is None else data if isinstance(data, tuple | list) else (data,)
        args = [encode_value(value, f"data[{index}]") for index, value in enumerate(values)]
        return cls(args, {}, tuple(arrays.values()), tuple(arrays))

    @property
    def is_pair(self) -> bool:
        """Whether these are two positional arrays, ``(x, y)``."""
        return self.args == [[0], [1]] and not self.kwargs

    def bind_model(self, model: Model) -> Model:
        """Return ``model`` as a function of replacements for ``arrays``. Without any, it gets ``arrays``."""
        return lambda *arrays: model(
            *(_decode_value(value, arrays or self.arrays) for value in self.args),
            **_decode_value(self.kwargs, arrays or self.arrays),
        )

    def transform_arrays(self, function: Callable[[Any], Any], arrays: Sequence[Any]) -> tuple[Any, ...]:
        """Return ``arrays`` after ``function``, which maps a tuple or dictionary of arguments to another."""
        positional = dict(enumerate(self.args))
        template: dict[Any, Any] = self.kwargs or positional
        data = _decode_value(template, arrays)
        result, transformed = function(data if self.kwargs else tuple(data.values())), list(arrays)

        def collect_arrays(encoded: Any, value: Any) -> None:
            if _is_array_reference(encoded):
                transformed[encoded[0]] = value
            elif isinstance(encoded, dict | list):
                for key, item in dict(encoded).items():
                    collect_arrays(item, value[key])

        collect_arrays(template, result)
        return tuple(transformed)


def _is_array_reference(value: Any) -> bool:
    return isinstance(value, list) and isinstance(value[0], int)


def _decode_value(value: Any, arrays: Sequence[Any]) -> Any:
    if _is_array_reference(value):
        return arrays[value[0]]
    if isinstance(value, dict | list):
        return {key: _decode_value(item, arrays) for key, item in dict(value).items()}
    return value


def _convert_key(key: Any, name: str) -> Any:
    if (key := convert_to_scalar(key)) is not None and not isinstance(key, str | int | float):
        raise InputError(f"the keys of {name} must be text, numbers or None, not {key!r}")
    return key


def convert_to_array(value: Any, name: str) -> np.ndarray:
    """Return a numeric copy of ``value``, or raise ``InputError`` if that would expose masked elements."""
    check_unmasked(value, name)
    array = np.array(value)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be a number, text, None or a numeric array, not {array.dtype}")
    return array.astype(array.dtype.newbyteorder("="))
