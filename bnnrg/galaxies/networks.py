"""The networks of association, host and class, as functions of their weights.

They use only the array API, so that JAX differentiates them and NumPy predicts without compiling.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bnnrg.galaxies.pair_features import PAIR_FEATURE_COUNT
from bnnrg.galaxies.views import ANCHOR_COUNT, ANCHOR_SIZE, MORPHOLOGY_FEATURES, VIEW_SIZE, Views

type Weights = Mapping[str, Any]
type LayerShapes = Mapping[str, tuple[int, int]]
"""The numbers of inputs and outputs of dense layers, whose weights are ``<name>.kernel`` and ``.bias``."""

FEATURE_COUNT = 48
PAIR_LAYERS = {"pair1": (PAIR_FEATURE_COUNT, 64), "pair2": (64, 48), "pair_output": (48, 1)}
TRUNK_LAYERS = {
    "view": (VIEW_SIZE, 48),
    "anchor1": (ANCHOR_SIZE, 64),
    "context": (48 + 64 + len(MORPHOLOGY_FEATURES), 64),
    "anchor2": (64, 64),
    "features": (64, FEATURE_COUNT),
    "host": (FEATURE_COUNT, 5),
    "bent": (FEATURE_COUNT, 1),
}
STUDENT_DEGREES = 3
"""The degrees of freedom of the distribution of a host about its anchor."""
MIN_HOST_WIDTH = 0.05


class TrunkOutput(NamedTuple):
    """Arrays of shape (galaxy, anchor, ...). The host's distribution is a mixture over the anchors."""

    features: Any
    """A scheme's head maps these to the class logits, given that the host is at this anchor."""
    anchor_logits: Any
    host_means: Any
    host_widths: Any
    bent_logits: Any


def apply_dense(weights: Weights, name: str, inputs: Any) -> Any:
    """Return the output of the dense layer ``name``."""
    outputs = inputs.reshape(-1, inputs.shape[-1]) @ weights[f"{name}.kernel"]
    outputs += weights[f"{name}.bias"]
    return outputs.reshape(*inputs.shape[:-1], outputs.shape[-1])


def _apply_relu(inputs: Any) -> Any:
    # NumPy vectorises this only if it has both limits.
    return inputs.clip(0, np.inf)


def compute_pair_logits(weights: Weights, features: Any) -> Any:
    """Return the log odds that each pair of groups belongs to one galaxy."""
    for name in "pair1", "pair2":
        features = _apply_relu(apply_dense(weights, name, features))
    return apply_dense(weights, "pair_output", features)[..., 0]


def apply_trunk(weights: Weights, views: Views) -> TrunkOutput:
    """Return what all schemes share, for each anchor of each galaxy."""
    xp, scales = weights["view.bias"].__array_namespace__(), views.anchor_scales
    # The known host changes nothing but the outputs of its own anchor.
    is_valid = (scales > 0) & (np.arange(ANCHOR_COUNT) < ANCHOR_COUNT - 1)
    view = _apply_relu(apply_dense(weights, "view", views.images))
    anchors = _apply_relu(apply_dense(weights, "anchor1", views.anchor_features))
    pooled = ((is_valid / is_valid.sum(1, keepdims=True, dtype=anchors.dtype))[:, None] @ anchors)[:, 0]
    morphology = views.images[:, -len(MORPHOLOGY_FEATURES) :]
    context = apply_dense(weights, "context", xp.concat([view, pooled, morphology], axis=1))
    anchors = _apply_relu(apply_dense(weights, "anchor2", anchors) + context[:, None])
    features = _apply_relu(apply_dense(weights, "features", anchors))
    host = apply_dense(weights, "host", features)
    return TrunkOutput(
        features,
        xp.where(is_valid, host[..., 0], -1e4),
        views.anchor_positions + host[..., 1:3] * scales[..., None],
        MIN_HOST_WIDTH + xp.exp(3 * xp.tanh(host[..., 3:] / 3)) * scales[..., None],
        apply_dense(weights, "bent", features)[..., 0],
    )


def compute_host_log_densities(offsets: Any, widths: Any) -> Any:
    """Return the log density, for each square beam, of a bivariate Student's t at ``offsets`` (2, ...)."""
    xp, scaled = offsets.__array_namespace__(), offsets / widths
    log_kernel = -(STUDENT_DEGREES / 2 + 1) * xp.log1p((scaled[0] ** 2 + scaled[1] ** 2) / STUDENT_DEGREES)
    return log_kernel - xp.log(2 * xp.pi * widths[0] * widths[1])
