"""Inference for any NumPyro model: objectives, methods, and the loop that runs them."""

from bnnrg.inference.loop import FitResult, InferenceLoop
from bnnrg.inference.method import Method, Plan
from bnnrg.inference.methods import METHODS
from bnnrg.inference.objective import Objective

__all__ = ["METHODS", "FitResult", "InferenceLoop", "Method", "Objective", "Plan"]
