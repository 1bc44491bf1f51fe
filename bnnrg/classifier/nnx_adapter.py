"""A Flax NNX network as a Linen module, whose weights have the paths of its attributes."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from bnnrg.classifier.flax_network import get_training_arguments
from bnnrg.errors import InputError

BATCH_NORM_SETTINGS = "axis", "momentum", "epsilon", "use_bias", "use_scale"


class NNXAdapter(nn.Module):
    """``build_network(rngs=...)`` returns a new NNX module."""

    build_network: Callable[..., nnx.Module]

    @classmethod
    def from_network(cls, network: Any) -> NNXAdapter:
        """Adapt a class or partial; or an instance, whose weights are then the initial ones of any seed."""
        return cls((lambda rngs: nnx.clone(network)) if isinstance(network, nnx.Module) else network)

    def __call__(self, images: Any, **inputs: Any) -> Any:
        key = self.make_rng("params") if self.is_initializing() else 0
        network = self.build_network(rngs=nnx.Rngs(key))
        mode = get_training_arguments(network)
        if self.is_initializing():
            _sort_attributes(network, images, **inputs, **{name: not value for name, value in mode.items()})
        network.train()
        nodes, bound_nodes = list(nnx.iter_graph(network)), dict[int, Any]()
        self.bind_attributes(network, bound_nodes)
        for path, node in nodes:
            if isinstance(node, nnx.Variable) and id(node) not in bound_nodes:
                raise InputError(
                    "an NNX network may hold nnx.Param attributes and the state of nnx.Dropout and "
                    f"nnx.BatchNorm, but has {type(node).__name__} at {'.'.join(map(str, path))}"
                )
        return network(images, **inputs, **mode)

    @nn.compact
    def bind_attributes(self, module: nnx.Module, bound_nodes: dict[int, Any]) -> None:
        """Give ``module`` this scope's weights, and Linen's dropout and batch normalisation.

        ``bound_nodes`` maps the id of each visited node to its replacement, so that shared ones stay shared.
        """
        for name, node in vars(module).items():
            if not isinstance(node, nnx.Param | nnx.Module):
                continue
            if id(node) not in bound_nodes:
                bound_nodes[id(node)] = node
                if isinstance(node, nnx.Param):
                    node.set_value(self.param(name, lambda key, node=node: node[...]))
                elif isinstance(node, nnx.Dropout | nnx.BatchNorm):
                    bound_nodes |= {id(child): child for _, child in nnx.iter_graph(node)}
                    bound_nodes[id(node)] = _convert_layer(node, name)
                else:
                    NNXAdapter(self.build_network, name=name).bind_attributes(node, bound_nodes)
            vars(module)[name] = bound_nodes[id(node)]


def _list_parameters(node: Any) -> list[nnx.Param]:
    return [child for _, child in nnx.iter_graph(node) if isinstance(child, nnx.Param)]


def _sort_attributes(network: Any, *args: Any, **kwargs: Any) -> None:
    """Order each module's attributes as a call uses their weights, so that the last layer comes last."""

    def apply_network(values: list[Any]) -> Any:
        clone = nnx.clone(network)
        clone.eval()
        for parameter, value in zip(_list_parameters(clone), values, strict=True):
            parameter.set_value(value)
        return clone(*args, **kwargs)

    parameters = _list_parameters(network)
    jaxpr = jax.make_jaxpr(apply_network)([parameter[...] for parameter in parameters]).jaxpr
    uses = {id(value): index for index, equation in enumerate(jaxpr.eqns) for value in equation.invars}
    ranks = {id(p): uses.get(id(value), -1) for p, value in zip(parameters, jaxpr.invars, strict=True)}

    def rank_node(node: Any) -> int:
        is_graph = isinstance(node, nnx.Param | nnx.Module)
        return (
            max((ranks[id(parameter)] for parameter in _list_parameters(node)), default=-1)
            if is_graph
            else -1
        )

    for attributes in [vars(module) for _, module in nnx.iter_modules(network)]:
        for name in sorted(attributes, key=lambda name: rank_node(attributes[name])):
            attributes[name] = attributes.pop(name)


def _convert_layer(layer: Any, name: str) -> Callable:
    """Return a function that applies the Linen equivalent of ``layer``, in training mode."""
    if isinstance(layer, nnx.Dropout):
        dropout = nn.Dropout(layer.rate, layer.broadcast_dims, deterministic=False, name=name)
        return lambda inputs, **_: dropout(inputs)
    norm = nn.BatchNorm(
        use_running_average=False,
        scale_init=lambda *_: layer.scale[...],
        bias_init=lambda *_: layer.bias[...],
        name=name,
        **{setting: getattr(layer, setting) for setting in BATCH_NORM_SETTINGS},
    )
    if norm.is_initializing():
        # This creates its weights in the order of the attributes, which determines the last layer.
        shape = [1] * (abs(layer.axis) + 1)
        shape[layer.axis] = layer.num_features
        norm(jnp.zeros(shape))
    return lambda inputs, mask=None, **_: norm(inputs, mask=mask)
