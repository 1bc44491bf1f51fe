"""Bayesian neural networks for radio galaxies."""

import os
import warnings

import lazy_loader

__version__ = "0.1.0.dev0"

# By default JAX reserves 75% of a GPU's memory, so that a second process on that GPU fails.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# NumPyro imports tqdm, which warns in a notebook without ipywidgets. No progress bar here uses either.
warnings.filterwarnings("ignore", "IProgress not found")

# The names in __init__.pyi are imported on first use, so that `bnnrg --help` does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
