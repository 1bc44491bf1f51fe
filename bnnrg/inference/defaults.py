"""The table of default settings that an objective supplies, and the table for a general model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """The defaults for one kind of model. A section is a method's name, or that of a family of methods."""

    settings: Mapping[str, Mapping[str, Any]]
    """The default settings of each section."""
    update_counts: Mapping[str, int]
    """For each section, the number of gradient updates that the default ``epochs`` provides."""
    adam_b2: float
    """The decay of Adam's squared gradients in ``svi``."""
    gradients_per_chunk: int
    """The number of full-batch gradients that a sampler may evaluate between two checkpoints."""
    uses_lbfgs: bool
    """Whether L-BFGS searches for modes to start from. It needs cheap full-batch gradients."""
    checks_approximation: bool
    """Whether a Gaussian fit is expected to be close to the posterior, and warns if it is not."""
    estimates_posterior_scale: bool
    """Whether a round of ``mclmc`` warm-up explores enough of the posterior to estimate its scale."""
    allows_tf32: bool
    """Whether the noise of a stochastic gradient hides the rounding of a GPU's TF32 matrix products."""
    whitens_chains: bool = False
    """Whether the posterior has one mode, whose Hessian is a good mass matrix for every sampler."""


MODEL_DEFAULTS = Defaults(
    settings={
        "training": {"temperature": 1.0, "warmup": 0.05, "learning_rate": 0.05},
        "ivon": {"learning_rate": 0.2, "h0": 1.0, "samples": 16, "max_step": 30.0, "forgetting": 100.0},
        "svi": {"samples": 16, "init_scale": 0.1},
        "sampler": {
            "temperature": 1.0,
            "chains": 4,
            "start_epochs": 0,
            "warmup": 1000,
            "draws": 1000,
            "thinning": 1,
        },
        "hamiltonian": {"step_size": 0.1, "adapt_mass": True, "target_acceptance": 0.8},
        "hmc": {"steps": 50},
        "nuts": {"max_tree_depth": 10},
        "mclmc": {
            "warmup": 10_000,
            "thinning": 50,
            "energy_variance": 1e-6,
            "step_size": 0.01,
            "tuning_round": 2500,
        },
        "sghmc": {"warmup": 50, "steps": 50, "step_size": 0.15, "momentum": 0.85},
    },
    update_counts={"training": 5000, "ivon": 10_000, "svi": 20_000},
    # The first squared gradients can be many orders of magnitude larger than later ones.
    adam_b2=0.99,
    gradients_per_chunk=100_000,
    uses_lbfgs=True,
    checks_approximation=True,
    estimates_posterior_scale=True,
    allows_tf32=False,
)

NETWORK_DEFAULTS = replace(
    MODEL_DEFAULTS,
    settings={
        **MODEL_DEFAULTS.settings,
        "training": {"temperature": 1.0, "warmup": 0.05, "learning_rate": 1e-3},
        "ivon": {"learning_rate": 0.025, "h0": 0.1, "samples": 1, "max_step": 0.1, "forgetting": 8.0},
        "svi": {"samples": 1, "init_scale": 0.01},
        "sghmc": {"warmup": 10, "draws": 50, "steps": 200, "step_size": 0.01, "momentum": 0.9},
    },
    update_counts={"training": 7200},
    adam_b2=0.999,
    uses_lbfgs=False,
    checks_approximation=False,
    allows_tf32=True,
)
"""For a network that is written as a NumPyro model, and is fitted in minibatches."""
