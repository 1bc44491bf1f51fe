"""bnnrg on the paper's recipe, arranged so that compiled work can be timed repeatedly."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np

import bnnrg
from bnnrg.classifier.objective import ClassifierObjective
from bnnrg.inference import InferenceLoop
from bnnrg.inference.chunks import ChunkRunner


class Contender:
    """The paper's LeNet, with this implementation of its ``convolution``."""

    def __init__(self, data: dict[str, tuple[np.ndarray, np.ndarray]], convolution: Any) -> None:
        self.splits = bnnrg.Splits(**{name: bnnrg.Dataset(*arrays) for name, arrays in data.items()})  # type: ignore[arg-type]
        paper_model, self.method = bnnrg.recipe("paper", "ivon", self.splits)
        self.model = bnnrg.Classifier(paper_model.network.clone(convolution=convolution), paper_model.priors)
        self.objective, self.key = ClassifierObjective(self.model, self.splits), jax.random.PRNGKey(0)
        self.directory = TemporaryDirectory()
        self.loop, self.run_count = InferenceLoop(Path(self.directory.name), resumable=True), 0
        self.posterior: Any = None
        self.runner: ChunkRunner | None = None

    def train_epochs(self, count: int) -> None:
        """Do all that ``fit`` does after it has compiled: initialise, train, and save checkpoints."""
        self.run_count += 1
        method = self.method.replace(epochs=count).resolve_settings(self.objective)
        self.loop.run_method(method, self.objective, self.key, f"run {self.run_count}")

    def predict_test_set(self, draws: int) -> None:
        """Compute the test set's probabilities from ``draws`` draws."""
        if self.posterior is None:
            self.posterior = bnnrg.fit(self.model, self.splits.train[:50], self.method, epochs=1, keep="last")
        assert self.posterior.predict(self.splits.test, draws).probs.size

    def compute_gradients(self, count: int) -> None:
        """Make one HMC iteration of ``count`` leapfrog steps, in a single chain."""
        if self.runner is None:
            method = bnnrg.HMC(steps=count, chains=1, warmup=0, start_epochs=0).resolve_settings(
                self.objective
            )
            self.plan = method.build_plan(self.objective, self.key, run_subfit=None)  # type: ignore[arg-type]
            self.runner = ChunkRunner(method, self.plan)
            self.states = self.runner.init_states(self.plan)
        self.runner.run_chunk(self.plan, self.states, range(1))
