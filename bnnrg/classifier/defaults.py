"""The default settings for a classifier, by its network."""

from dataclasses import dataclass, replace
from typing import Any

import flax.linen as nn

from bnnrg.inference.defaults import MODEL_DEFAULTS, NETWORK_DEFAULTS, Defaults
from bnnrg.networks import PolarNet

BATCH_SIZE, IVON_EPOCHS = 50, 280
START_IMAGE_COUNT = 60 * 584
"""The iVON fit that starts a chain sees this many images: 60 epochs of MiraBest."""
WARM_START_SPEEDUP = 4
"""A fit that starts from a posterior is this many times shorter, so that it retains more of it."""


@dataclass(frozen=True)
class NetworkDefaults:
    """The defaults that depend on the network. Those given here were chosen on the LeNet."""

    update_count: int = 2400
    temperature: float = 0.01
    sampling_temperature: float = 1.0
    chain_length: int = 1
    """Multiplies the samplers' warm-up and draws."""
    sghmc_warmup: int = 4
    sghmc_draws: int = 8
    h0: float = 0.5
    ivon_batch_size: int = BATCH_SIZE
    ivon_update_limits: tuple[int, int] = 2400, 2400
    """Within these numbers of updates, iVON runs for ``IVON_EPOCHS``."""
    ivon_learning_rate: float = 0.01
    b1: float = 0.9
    max_step: float | None = None


POLAR_DEFAULTS = NetworkDefaults(
    update_count=7200,
    temperature=0.002,
    sampling_temperature=0.03,
    chain_length=4,
    sghmc_warmup=5,
    sghmc_draws=25,
    h0=0.1,
    ivon_batch_size=32,
    ivon_update_limits=(5320, 11_250),
    ivon_learning_rate=0.0125,
    b1=0.8,
    max_step=0.1,
)


def build_defaults(network: nn.Module, image_count: int, is_warm_start: bool) -> Defaults:
    """Return the table for fitting ``network`` to ``image_count`` images."""
    row = POLAR_DEFAULTS if isinstance(network, PolarNet) else NetworkDefaults()
    length, (min_count, max_count) = row.chain_length, row.ivon_update_limits
    ivon_count = min(max(IVON_EPOCHS * -(-image_count // row.ivon_batch_size), min_count), max_count)
    speedup = WARM_START_SPEEDUP if is_warm_start else 1
    return Defaults(
        settings={
            "training": {
                "temperature": row.temperature,
                "batch_size": BATCH_SIZE,
                "warmup": 0.05,
                "learning_rate": 1e-3,
            },
            "ivon": {
                "batch_size": row.ivon_batch_size,
                "learning_rate": row.ivon_learning_rate,
                "b1": row.b1,
                "h0": row.h0,
                "samples": 1,
                "max_step": row.max_step,
                "forgetting": 8.0,
            },
            "svi": {"samples": 1, "init_scale": 0.01},
            "sampler": {
                "temperature": row.sampling_temperature,
                "chains": 2,
                "start_epochs": -(-START_IMAGE_COUNT // image_count),
                "warmup": 15 * length,
                "draws": 25 * length,
                "thinning": 1,
            },
            # Warm-up is far too short to estimate each weight's variance. The density still sharpens
            # after it, so the step size needs the margin of a high acceptance rate.
            "hamiltonian": {"step_size": 2e-4, "adapt_mass": False, "target_acceptance": 0.95},
            "hmc": {"steps": 25},
            "nuts": {"max_tree_depth": 5},
            "mclmc": {
                "warmup": 200 * length,
                "draws": 50 * length,
                "thinning": 6,
                "energy_variance": 1e-7,
                "step_size": 0.05,
                "tuning_round": 10,
            },
            "sghmc": {
                **NETWORK_DEFAULTS.settings["sghmc"],
                "temperature": row.temperature,
                "batch_size": BATCH_SIZE,
                "start_epochs": 0,
                "warmup": row.sghmc_warmup,
                "draws": row.sghmc_draws,
            },
        },
        update_counts={"training": row.update_count // speedup, "ivon": ivon_count // speedup},
        adam_b2=0.999,
        gradients_per_chunk=20,
        uses_lbfgs=False,
        checks_approximation=False,
        estimates_posterior_scale=False,
        allows_tf32=True,
    )


def build_last_layer_defaults(network_defaults: Defaults) -> Defaults:
    """Return the table for a few latents on stored features: a small model at the network's temperatures."""
    changes: dict[str, dict[str, Any]] = {
        section: {"temperature": network_defaults.settings[section]["temperature"]}
        for section in ("training", "sampler")
    }
    changes["sampler"] |= {"warmup": 200, "draws": 500}
    changes |= {"ivon": {"samples": 8}, "svi": {"samples": 8}, "hmc": {"steps": 15}}
    changes |= {"hamiltonian": {"adapt_mass": False, "target_acceptance": 0.9}}
    changes |= {"mclmc": {"warmup": 2500, "thinning": 10}}
    return replace(
        MODEL_DEFAULTS,
        settings={
            section: {**values, **changes.get(section, {})}
            for section, values in MODEL_DEFAULTS.settings.items()
        },
        update_counts={"training": 1000, "ivon": 2000, "svi": 4000},
        gradients_per_chunk=10_000,
        checks_approximation=False,
        whitens_chains=True,
    )
