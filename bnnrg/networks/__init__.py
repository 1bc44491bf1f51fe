"""Flax modules that map images to logits. They know neither priors nor optimiser settings."""

import flax.linen as nn

from bnnrg.networks.lenet import LeNet
from bnnrg.networks.polar import PolarNet
from bnnrg.networks.protocols import PreparingNetwork, ViewNetwork

NETWORKS: dict[str, type[nn.Module]] = {"polar": PolarNet, "lenet": LeNet}
"""The networks that the command line and saved files can name."""

DEFAULT_NETWORK = "polar"

__all__ = ["DEFAULT_NETWORK", "NETWORKS", "LeNet", "PolarNet", "PreparingNetwork", "ViewNetwork"]
