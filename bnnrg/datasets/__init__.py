"""Labelled images: MiraBest, simulated galaxies and users' own sets."""

from bnnrg.datasets.dataset import Dataset, Splits
from bnnrg.datasets.files import open_splits, read_set
from bnnrg.datasets.mightee_field import mightee
from bnnrg.datasets.mirabest_archive import mirabest
from bnnrg.datasets.shifted import galaxy_mnist, read_shifted
from bnnrg.datasets.simulator import simulate, simulated

__all__ = [
    "Dataset",
    "Splits",
    "galaxy_mnist",
    "mightee",
    "mirabest",
    "open_splits",
    "read_set",
    "read_shifted",
    "simulate",
    "simulated",
]
