"""The interface between an inference method and the loop that runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import jax
from jax import Array

from bnnrg.inference.objective import Objective
from bnnrg.posterior.approximations import Approximation
from bnnrg.posterior.posterior import History
from bnnrg.settings import Settings, declare_field, declare_positive

type Callback = Callable[[int, dict[str, float]], Any]
"""Gets the index of a row of the history and its metrics. Returning True stops the fit."""
type Metrics = dict[str, Array]
type RunSubfit = Callable[[Method, Array, str], Approximation]
"""Fits the same objective by another method, with a key and under a name."""


def declare_augment() -> Any:
    """Return the field ``augment``, which accepts True, False and a function."""
    return declare_field(
        True, lambda value: isinstance(value, bool) or callable(value), "true, false or a function"
    )


@dataclass(frozen=True)
class Plan:
    """What the loop is to run. Its chains are independent states that advance together."""

    objective: Objective
    """The objective that ``init`` and ``step`` get."""
    init_arguments: Sequence[tuple[Any, ...]]
    """For each chain, the arguments of ``init`` after the objective."""
    step_keys: Sequence[Array]
    """For each chain, the key from which the loop derives that of each step."""
    recorded_steps: range
    """The steps whose metrics enter the history. Earlier ones are warm-up, and ``stop`` is the step count."""
    chunk_size: int = 100
    """The maximum number of steps in one compiled call, and so between two checkpoints."""
    optimizes_init: bool = False
    """Whether ``init`` does enough work to repay optimising it."""
    is_compiled: bool = True
    """Whether the loop compiles ``step``. If not, ``step`` compiles its own parts."""
    allows_tf32: bool = False
    """Whether a GPU may round the operands of matrix products in ``step``."""
    warnings: tuple[str, ...] = ()
    """Reasons not to trust the fit that are known before it starts."""


@dataclass(frozen=True, kw_only=True)
class Method(Settings):
    """An inference method and its settings. Those left as None come from the objective's defaults.

    ``init`` and ``step`` are pure functions of a state, which is a tree of arrays.
    """

    name: ClassVar[str]
    sections: ClassVar[tuple[str, ...]] = ()
    """The sections of an objective's defaults that apply, the most specific first."""

    temperature: float = declare_positive()
    """The target is ``likelihood ** (1 / temperature) * prior``."""
    latent_sites: str | tuple[str, ...] | None = declare_field(
        None,
        lambda value: (
            isinstance(value, str | tuple) and len(value) > 0 and all(isinstance(x, str) for x in value)
        ),
        "a pattern such as 'output.*', or a list of them",
    )
    """The sites to infer. The others stay at the mean of the fit's ``start``."""

    def __post_init__(self) -> None:
        if isinstance(self.latent_sites, list):
            object.__setattr__(self, "latent_sites", tuple(self.latent_sites))
        super().__post_init__()

    def describe_settings(self) -> dict[str, Any]:
        """Return the settings in types that JSON can encode. A function or an object is given by its name."""

        def describe_value(value: Any) -> Any:
            if value is None or isinstance(value, str | int | float):
                return value
            if type(value) is tuple:
                return list(map(describe_value, value))
            value = value.func if isinstance(value, partial) else value
            return f"<{getattr(value, '__name__', type(value).__name__)}>"

        return {name: describe_value(value) for name, value in vars(self).items()}

    def identify_functions(self, objective: Objective) -> str:
        """Return text that changes whenever a function among the settings does."""
        if objective.augment_rows is None:
            return ""
        sample_batch = jax.jit(lambda arrays, key: objective.bind_arrays(arrays).sample_batch(key, None, 1.0))
        return sample_batch.lower(objective.arrays, jax.random.PRNGKey(0)).as_text()

    @property
    def tunes_on_validation(self) -> bool:
        """Whether the validation rows influence the fit, which makes them unfit for calibration."""
        return False

    def resolve_settings(self, objective: Objective) -> Self:
        """Return a copy with every default filled in, or raise ``InputError`` if it can't apply."""
        method = self
        for section in self.sections:
            method = method.fill_defaults(**objective.defaults.settings.get(section, {}))
        return method.fill_defaults(temperature=1.0)

    def count_gradient_evaluations(self) -> int:
        """Return an upper bound on the number of gradients of the whole training set."""
        raise NotImplementedError

    def build_plan(self, objective: Objective, key: Array, run_subfit: RunSubfit) -> Plan:
        """Return the chains and steps of a fit seeded by ``key``."""
        raise NotImplementedError

    def init(self, objective: Objective, *arguments: Any) -> Any:
        """Return the initial state of a chain, from its ``arguments`` in the plan."""
        raise NotImplementedError

    def step(self, objective: Objective, state: Any, key: Array) -> tuple[Any, Metrics]:
        """Return the next state and its metrics. A ``loss`` or ``lp`` that is not finite is a divergence."""
        raise NotImplementedError

    def compute_chunk_metrics(self, objective: Objective, state: Any, key: Array) -> Metrics:
        """Return metrics that cost too much for each step. They are repeated for each step of a chunk."""
        return {}

    def detect_divergence(
        self, objective: Objective, state: Any, metrics: History, is_last: bool
    ) -> str | None:
        """Return why a chain has diverged, given its ``metrics`` in the latest chunk; or None."""
        return None

    def build_approximation(self, objective: Objective, states: list[Any], history: History) -> Approximation:
        """Return the fitted distribution, from the final ``states`` and ``history`` (step, chain, ...)."""
        raise NotImplementedError

    def build_history(self, plan: Plan, history: History) -> History:
        """Return what the posterior keeps of the loop's ``history``; by default, the first chain's."""
        return {name: rows[:, 0] for name, rows in history.items()}

    def check_convergence(
        self, objective: Objective, approximation: Approximation, history: History
    ) -> tuple[str, ...]:
        """Return the reasons not to trust a finished fit, given the loop's ``history``."""
        return ()
