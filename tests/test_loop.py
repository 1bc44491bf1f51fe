"""The inference loop, run with methods that are defined outside the package."""

import re
import tracemalloc
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bnnrg
from bnnrg import xla
from bnnrg.classifier.objective import ClassifierObjective
from bnnrg.inference import InferenceLoop, Method, Plan, checkpoint, loop
from bnnrg.inference.chunks import ChunkRunner
from bnnrg.inference.conditioning import condition_model
from bnnrg.posterior.approximations import Samples
from bnnrg.settings import declare_count, declare_positive
from examples import (
    build_quick_method,
    make_regression_data,
    make_tiny_model,
    make_tiny_splits,
    regression_model,
    solve_regression,
)

KEY = jax.random.PRNGKey(0)


@dataclass(frozen=True, kw_only=True)
class GradientAscent(Method):
    name = "gradient-ascent"

    step_count: int = declare_count(2000)
    step_size: float = declare_positive(2e-3)

    def build_plan(self, objective, key, run_subfit):
        return Plan(objective.prepare_full_batch(), [(key,)], [key], range(self.step_count))

    def init(self, objective, key):
        return objective.sites.flatten_values(objective.sample_initial_position(key))

    def step(self, objective, position, key):
        log_density, gradient = jax.value_and_grad(objective.compute_log_density)(position, self.temperature)
        return position + self.step_size * gradient, {"loss": -log_density}

    def build_approximation(self, objective, states, history):
        return Samples(np.asarray(states)[None])


@dataclass(frozen=True, kw_only=True)
class Counter(Method):
    """Each of two chains counts its steps, and records that number ``width`` times."""

    name = "counter"

    width: int = declare_count(1)

    def build_plan(self, objective, key, run_subfit):
        return Plan(objective, [(0,), (1000,)], [key, key], range(7, 608, 3), chunk_size=5)

    def init(self, objective, offset):
        return jnp.int32(offset)

    def step(self, objective, count, key):
        return count + 1, {"count": jnp.full(self.width, count)}

    def build_approximation(self, objective, states, history):
        return Samples(history["count"])


@pytest.fixture(scope="module")
def objective():
    return condition_model(regression_model, make_regression_data())


def test_custom_method_fits_and_saves(tmp_path):
    data = make_regression_data()
    bnnrg.fit(regression_model, data, GradientAscent(), out=tmp_path / "p.h5")
    posterior = bnnrg.load(tmp_path / "p.h5", regression_model)
    np.testing.assert_allclose(posterior.draws(1)["w"][0], solve_regression(*data)[0], atol=1e-3)
    assert (posterior.method, posterior.history["loss"].shape) == ("gradient-ascent", (2000,))


def test_loop_detects_non_finite_loss(objective, tmp_path):
    with pytest.raises(bnnrg.DivergenceError, match="gradient-ascent diverged by step 100"):
        InferenceLoop(tmp_path).run_method(GradientAscent(step_size=1.0, temperature=1.0), objective, KEY)


def test_loop_records_planned_steps_in_constant_memory(objective, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "MEMORY_MAP_THRESHOLD_BYTES", 10**6)
    tracemalloc.start()
    counts = (
        InferenceLoop(tmp_path, resumable=True)
        .run_method(Counter(width=25_000), objective, KEY)
        .approximation.values
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < counts.nbytes / 5
    np.testing.assert_array_equal(counts[..., -1], np.arange(7, 608, 3)[:, None] + [0, 1000])


@pytest.mark.parametrize("name", ["checkpoint.h5", "count.bin"])
def test_loop_restarts_after_truncated_checkpoint(name, objective, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 1000)
    inference_loop = InferenceLoop(tmp_path, resumable=True)
    expected = inference_loop.run_method(Counter(), objective, KEY).approximation.values
    path = tmp_path / "counter" / name
    path.write_bytes(path.read_bytes()[:500])
    np.testing.assert_array_equal(
        inference_loop.run_method(Counter(), objective, KEY).approximation.values, expected
    )


@pytest.mark.parametrize(
    ("is_classifier", "method_name", "expected"),
    [(True, "hmc", {"HIGHEST"}), (False, "map", {"HIGHEST"}), (True, "map", {"DEFAULT"})],
)
def test_only_network_training_allows_tf32(is_classifier, method_name, expected, objective, monkeypatch):
    if is_classifier:
        objective = ClassifierObjective(make_tiny_model(), make_tiny_splits())
    method = build_quick_method(method_name).resolve_settings(objective)
    plan = method.build_plan(objective, KEY, None)
    runner = ChunkRunner(method, plan)
    state = jax.eval_shape(runner._init_chain, runner.arrays, *plan.init_arguments[0])
    monkeypatch.setattr(xla, "is_cpu_backend", lambda: False)
    program = runner._advance.lower(runner.arrays, state, KEY, 0, 1).as_text()
    assert set(re.findall(r"dot_general.*precision = \[(\w+)", program)) == expected


def test_gpu_programs_have_no_branch_or_scatter(monkeypatch):
    for module in "xla", "networks.polar", "networks.lenet":
        monkeypatch.setattr(f"bnnrg.{module}.is_cpu_backend", lambda: False)
    images = bnnrg.datasets.simulate(2).images
    for network in bnnrg.PolarNet(), bnnrg.LeNet():
        model = bnnrg.Classifier(network)

        def compute_loss(weights, model=model):
            return model.compute_logits(weights, model.prepare(images, KEY)).sum()

        weights = {name: np.zeros(shape, np.float32) for name, shape in model.shapes.items()}
        program = xla.jit_reproducible(jax.grad(compute_loss)).lower(weights).as_text()
        assert "stablehlo.dot_general" in program
        assert not re.search(r"stablehlo\.(case|scatter|select_and_scatter)", program)
