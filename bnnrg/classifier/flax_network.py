"""A Flax Linen module as a pure function of flat weights, with its dropout, batch statistics and heads."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.errors import InvalidRngError, ModifyScopeVariableError
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from bnnrg.errors import InputError
from bnnrg.posterior.latents import Values

STATISTICS = "batch_stats"
TRAINING_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
"""The values that put a network in training mode, which keeps its dropout on."""
SINGLE_HEAD = "logits"


def is_network(value: Any) -> bool:
    """Return whether ``value`` is a Linen module, or an NNX module, its class or a partial of that."""
    # NNX is slow to import, and is already imported if the value is one of its modules.
    nnx, target = sys.modules.get("flax.nnx"), value.func if isinstance(value, partial) else value
    target_type = target if isinstance(target, type) else type(value)
    return isinstance(value, nn.Module) or (nnx is not None and issubclass(target_type, nnx.Module))


def get_training_arguments(module: Any) -> dict[str, Any]:
    """Return those of ``TRAINING_ARGUMENTS`` that a call of ``module`` takes."""
    parameters = inspect.signature(module.__call__).parameters
    return {name: value for name, value in TRAINING_ARGUMENTS.items() if name in parameters}


@jax.tree_util.register_dataclass
@dataclass
class PreparedImages:
    """Images that :meth:`Classifier.prepare` has already processed."""

    inputs: Any
    other_inputs: dict[str, Any] = field(default_factory=dict)
    """The network's keyword arguments."""
    layer: str | None = field(default=None, metadata={"static": True})
    """If set, ``inputs`` are those of this layer, and the layers before it are skipped."""


class FlaxNetwork:
    """``module``, which takes what ``build_blank_inputs(image_count)`` returns."""

    def __init__(self, module: nn.Module, build_blank_inputs: Callable[[int], PreparedImages]) -> None:
        self.module, self.build_blank_inputs = module, build_blank_inputs
        self.mode = get_training_arguments(module)
        jax.eval_shape(self._inspect_module, jax.ShapeDtypeStruct((2,), jnp.uint32))

    def init_variables(self, key: Array) -> Values:
        """Return the module's own initial weights, and then its batch statistics."""
        blank = self.build_blank_inputs(1)
        variables = self.module.init(
            {"params": key, "dropout": key}, blank.inputs, **blank.other_inputs, **self.mode
        )
        if other_collections := variables.keys() - {"params", STATISTICS, "intermediates"}:
            raise InputError(
                f"the network may hold params and {STATISTICS}, but has {', '.join(other_collections)}"
            )
        return flatten_dict({**variables["params"], STATISTICS: variables.get(STATISTICS, {})}, sep=".")

    def compute_logits(
        self, values: Values, prepared: PreparedImages, key: Array | None, shared_dropout: bool
    ) -> Values:
        """Return each head's logits. If ``values`` has no batch statistics, the batch's own are used."""
        uses_stored_statistics = values.keys() >= self.statistic_shapes.keys()

        def call_method(call: Callable, args: Any, kwargs: Any, context: Any) -> Any:
            module = context.module
            if context.method_name != "__call__":
                return call(*args, **kwargs)
            if ".".join(module.path) == prepared.layer:
                args = prepared.inputs, *args[1:]
            if isinstance(module, nn.BatchNorm) and uses_stored_statistics:
                # The module is this call's own copy. Flax refuses a mode that is given twice.
                object.__setattr__(module, "use_running_average", None)
                return call(args[0], **kwargs | {"use_running_average": True})
            if isinstance(module, nn.Dropout) and shared_dropout:
                # One mask for the whole batch, so that a source's result does not depend on its row.
                return args[0] * call(jnp.ones_like(args[0][:1]), *args[1:], **kwargs)
            return call(*args, **kwargs)

        # XLA removes the layers that only lead to the replaced input.
        inputs = prepared if prepared.layer is None else self.build_blank_inputs(len(prepared.inputs))
        with nn.intercept_methods(call_method):
            output, _ = self._apply_module(
                values, inputs, key, [] if uses_stored_statistics else [STATISTICS]
            )
        if isinstance(output, Mapping):
            return {str(head): logits for head, logits in output.items()}
        if isinstance(output, tuple | list):
            return {str(index): logits for index, logits in enumerate(output)}
        return {SINGLE_HEAD: output}

    def compute_layer_inputs(self, values: Values, prepared: PreparedImages, layer: str) -> Any:
        """Return the first argument of the submodule ``layer``; None if it is not called with one."""
        arguments = []

        def record_argument(call: Callable, args: Any, kwargs: Any, context: Any) -> Any:
            if context.method_name == "__call__" and ".".join(context.module.path) == layer:
                arguments.extend(args[:1])
            return call(*args, **kwargs)

        with nn.intercept_methods(record_argument):
            self.compute_logits(values, prepared, None, False)
        return arguments[0] if arguments else None

    def compute_statistics(self, weights: Values, prepared: PreparedImages, key: Array) -> Values:
        """Return the statistics of this batch alone, whatever the momentum of their running averages."""

        def update_statistics(value: float) -> Values:
            statistics = {name: jnp.full(shape, value) for name, shape in self.statistic_shapes.items()}
            return flatten_dict(
                self._apply_module(weights | statistics, prepared, key, [STATISTICS])[1], sep="."
            )

        from_zeros, from_ones, initial = (
            update_statistics(0.0),
            update_statistics(1.0),
            self.init_variables(key),
        )
        rates = {name: 1 - (from_ones[name] - from_zeros[name]) for name in self.statistic_shapes}
        return {
            name: jnp.where(rate > 0, from_zeros[name] / rate, initial[name]) for name, rate in rates.items()
        }

    def _apply_module(
        self, values: Values, prepared: PreparedImages, key: Array | None, mutable: list[str]
    ) -> Any:
        parameters = unflatten_dict(values, sep=".")
        variables = {STATISTICS: parameters.pop(STATISTICS, {}), "params": parameters}
        # Flax takes any other random stream from "params".
        rngs = {} if key is None else {"dropout": key, "params": key}
        return self.module.apply(
            variables, prepared.inputs, **prepared.other_inputs, **self.mode, rngs=rngs, mutable=mutable
        )

    def _inspect_module(self, key: Array) -> None:
        # Attributes are set here, because JAX would sort the names of anything that is returned.
        values, blank = self.init_variables(key), self.build_blank_inputs(1)
        shapes = {name: array.shape for name, array in values.items()}
        self.statistic_shapes = {
            name: shape for name, shape in shapes.items() if name.startswith(f"{STATISTICS}.")
        }
        self.weight_shapes = {
            name: shape for name, shape in shapes.items() if name not in self.statistic_shapes
        }
        try:
            outputs = self.compute_logits(values, blank, key, False)
        except ModifyScopeVariableError:
            raise InputError(f"only flax.linen.BatchNorm may update the network's {STATISTICS}") from None
        for logits in outputs.values():
            if logits.ndim != 2 or logits.shape[1] < 2:
                raise InputError(
                    f"the network must give logits (image, class) for two or more classes, not {logits.shape}"
                )
        self.class_counts: dict[str, int] = {head: logits.shape[1] for head, logits in outputs.items()}
        try:
            self.compute_logits(values, blank, None, False)
            self.is_stochastic = False
        except InvalidRngError:
            self.is_stochastic = True
