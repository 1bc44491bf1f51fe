"""The public names of MiraBest's preprocessing."""

from bnnrg.images.preprocessing import Resolution, preprocess

__all__ = ["Resolution", "preprocess"]
