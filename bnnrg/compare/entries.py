"""Runs of the models and methods that a user passes as Python objects."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from numpyro.distributions import Distribution

from bnnrg.classifier.flax_network import is_network
from bnnrg.classifier.model import Classifier
from bnnrg.classifier.posterior import ClassifierPosterior
from bnnrg.classifier.priors import format_prior
from bnnrg.compare.plan import Configuration, Run, expand_grid, repeat_run
from bnnrg.datasets import Splits
from bnnrg.errors import InputError
from bnnrg.inference import METHODS
from bnnrg.inference.methods import get_method
from bnnrg.settings import convert_to_scalar


@dataclass(frozen=True, kw_only=True)
class ObjectRun(Run):
    """A run that holds its objects. Its other fields only describe them."""

    configuration: Configuration = field(compare=False, repr=False)

    def build_configuration(self, data: Splits) -> Configuration:
        return self.configuration

    def describe_run(self) -> Run:
        return Run(**{item.name: getattr(self, item.name) for item in fields(Run)})


def plan_object_runs(
    entries: Mapping[str, Any],
    image_size: int,
    seeds: int | Sequence[int],
    grid: Mapping[str, Sequence[Any]],
    split_seed: int | None,
    folds: int | None,
) -> list[Run]:
    """Return the runs of ``entries``. The parameters are those of :func:`bnnrg.compare_methods`."""
    if not isinstance(entries, Mapping) or not entries:
        raise InputError(f"methods must be a dictionary from labels to (model, method), not {entries!r}")
    runs, unused_keys = [], set(grid)
    for label, entry in entries.items():
        label = str(label)
        parameters = inspect.signature(entry).parameters if _is_factory(entry) else {}
        keys = {name: key for key in sorted(grid, key=len) if (name := _get_grid_name(key, label))}
        factory_grid = {name: grid[key] for name, key in keys.items() if name in parameters}
        for arguments in expand_grid(factory_grid):
            model, method, start = _convert_entry(
                label, entry(**arguments) if _is_factory(entry) else entry, image_size
            )
            method_grid = {
                name: grid[keys[name]] for name in keys if name in vars(method).keys() - parameters
            }
            unused_keys -= {keys[name] for name in factory_grid | method_grid}
            for settings in expand_grid(method_grid):
                # iVON's ess and temperature are two ways to give the same setting.
                replaced_names = {"ess", "temperature"} & vars(method).keys()
                cleared = dict.fromkeys(replaced_names) if replaced_names & settings.keys() else {}
                template = ObjectRun(
                    label,
                    method.name if type(method) in METHODS.values() else type(method).__name__,
                    settings={
                        name: _describe_setting(value) for name, value in (arguments | settings).items()
                    },
                    configuration=Configuration(model, method.replace(**cleared | settings), start),
                )
                runs += repeat_run(template, seeds, split_seed, folds)
    if unused_keys:
        raise InputError(f"no method in the comparison has the setting {', '.join(sorted(unused_keys))}")
    return runs


def _get_grid_name(key: str, label: str) -> str | None:
    """Return the setting that the grid's ``key`` names for ``label``; None if it is for another label."""
    prefix, _, name = key.rpartition(".")
    return name if prefix in ("", label) else None


def _is_factory(entry: Any) -> bool:
    return callable(entry) and not isinstance(entry, Classifier) and not is_network(entry)


def _convert_entry(label: str, entry: Any, image_size: int) -> Configuration:
    if not isinstance(entry, tuple | list) or len(entry) not in (2, 3):
        raise InputError(f"{label!r} must map to (model, method) or (model, method, start), not {entry!r}")
    model, method, start = entry[0], entry[1], entry[2] if len(entry) == 3 else None
    if is_network(model):
        model = Classifier(model, image_size=image_size)
    if not isinstance(model, Classifier):
        raise InputError(
            f"the model of {label!r} must be a Classifier or a Flax module, not {model!r}; "
            "compare other models with Posterior.estimate_elpd and arviz.compare"
        )
    if not isinstance(start, ClassifierPosterior | None):
        raise InputError(f"the start of {label!r} must be a classifier's posterior, not {start!r}")
    return Configuration(model, get_method(method), start)


def _describe_setting(value: Any) -> Any:
    """Return ``value`` if JSON can encode it, and otherwise short text."""
    if (value := convert_to_scalar(value)) is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple | list):
        return f"({', '.join(str(_describe_setting(item)) for item in value)})"
    return (
        format_prior(value)
        if isinstance(value, Distribution)
        else getattr(value, "__name__", type(value).__name__)
    )
