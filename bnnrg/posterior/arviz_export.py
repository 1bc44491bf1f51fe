"""A posterior's draws as ArviZ's groups, each with (chain, draw) dimensions whatever the method."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.distributions import biject_to

from bnnrg.errors import InputWarning, get_option
from bnnrg.posterior.latents import Model, Sites, Values, compute_log_densities, constrain_values
from bnnrg.xla import jit_reproducible, jit_unoptimized

if TYPE_CHECKING:
    import xarray as xr

NO_POINTWISE_TERMS = "LOO is withheld, because the model states no likelihood term for each row."
VALUES_PER_BLOCK, MAX_BLOCK_SIZE = 2**23, 16
MAX_PANEL_COUNT = 40
"""ArviZ plots a panel for each number in a group, and refuses more than this many."""
SAMPLER_METRICS = "diverging", "acceptance_rate", "n_steps", "step_size", "energy", "tree_depth"
PRIOR_STREAM, POSTERIOR_PREDICTIVE_STREAM, PRIOR_PREDICTIVE_STREAM = range(2**31 - 4, 2**31 - 1)
"""Folded into the seed. No draw of an approximation has such an index."""

type GroupVariables = Callable[[Values, Values], dict[str, Values]]
"""Maps one draw's latent and deterministic sites to the variables of ``posterior`` and any other groups."""


@dataclass(frozen=True)
class ExportOptions:
    """The keyword arguments of :meth:`Posterior.to_arviz`."""

    draws: int
    sites: Sequence[str] | None = None
    galaxies: Any = None
    prior_draws: int | None = None
    seed: int = 0


class DrawValues(NamedTuple):
    groups: dict[str, Values]
    log_priors: Values
    log_likelihoods: Values
    log_density: Array
    replicates: Values
    """A draw of each observed site, given the latents."""


@dataclass(frozen=True, kw_only=True)
class DrawSet:
    """Of a posterior or a prior. Draw ``i`` is draw ``i // chain_count`` of chain ``i % chain_count``."""

    chain_count: int
    chain_length: int
    get_draws: Callable[[np.ndarray], Any]
    """Maps indices to flat unconstrained latents."""
    deterministic_values: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Deterministic sites that are known for each draw, and so need not be computed."""
    extra_groups: Mapping[str, Mapping[str, np.ndarray]] = field(default_factory=dict)
    """Variables to add to each group, or to use instead of the model's."""

    @property
    def count(self) -> int:
        return self.chain_count * self.chain_length


@dataclass(frozen=True, kw_only=True)
class ArvizExport:
    """What to export."""

    model: Model
    sites: Sites
    arguments: tuple[Any, ...] = ()
    """The model's arguments for the log likelihood."""
    constraint_arguments: tuple[Any, ...] = ()
    """Arguments that determine the supports of the latents."""
    posterior: DrawSet
    prior: DrawSet | None
    group_variables: GroupVariables
    hidden_sites: frozenset[str]
    """Sites that are the same in every draw, and so are in no group."""
    temperature: float
    seed: int
    dims: Mapping[str, list[str]] = field(default_factory=dict)
    """The names of a variable's own dimensions."""
    coords: Mapping[str, Any] = field(default_factory=dict)

    def build_tree(self, statistics: Mapping[str, np.ndarray], attrs: dict[str, Any]) -> xr.DataTree:
        """Return the groups, with a sampler's ``statistics`` (draw, chain) and with ``attrs`` on each."""
        import xarray as xr

        values, observed = self.evaluate_draws(self.posterior)
        pointwise = select_pointwise_terms(values.log_likelihoods, observed)
        if values.log_likelihoods and not pointwise:
            warnings.warn(NO_POINTWISE_TERMS, InputWarning, stacklevel=3)
        groups: dict[str, Any] = {
            **values.groups,
            "posterior_predictive": values.replicates,
            "log_likelihood": pointwise,
            "log_prior": values.log_priors,
            "sample_stats": {"lp": values.log_density}
            | {name: rows.ravel() for name, rows in statistics.items()},
        }
        for name, variables in self.posterior.extra_groups.items():
            groups[name] = {**groups.get(name, {}), **variables}
        datasets = {name: self._build_dataset(groups[name], attrs, self.posterior) for name in groups}
        if self.prior is not None:
            values, _ = self.evaluate_draws(self.prior, PRIOR_PREDICTIVE_STREAM)
            prior_variables: dict[str, Any] = {
                **values.groups["posterior"],
                **self.prior.extra_groups.get("posterior", {}),
            }
            datasets["prior"] = self._build_dataset(prior_variables, attrs, self.prior)
            datasets["prior_predictive"] = self._build_dataset(values.replicates, attrs, self.prior)
        datasets = {name: dataset for name, dataset in datasets.items() if dataset.data_vars}
        return xr.DataTree.from_dict(datasets | {"observed_data": self._build_dataset(observed, attrs, None)})

    def evaluate_draws(
        self, draws: DrawSet, stream: int = POSTERIOR_PREDICTIVE_STREAM
    ) -> tuple[DrawValues, Values]:
        """Return the values of ``draws``, each with a leading draw axis, and the observed values."""

        arguments = self.arguments, self.constraint_arguments
        first_values = {name: values[0] for name, values in draws.deterministic_values.items()}
        shapes, _ = jax.eval_shape(
            partial(self._evaluate_draw, *arguments), jnp.zeros(self.sites.size), first_values, 0, stream
        )
        values_per_draw = self.sites.size + sum(array.size for array in jax.tree.leaves(shapes))
        block_size = min(max(VALUES_PER_BLOCK // values_per_draw, 1), MAX_BLOCK_SIZE)
        blocks = []
        for first in range(0, draws.count, block_size):
            indices = np.arange(first, first + block_size) % draws.count
            known_values = {name: values[indices] for name, values in draws.deterministic_values.items()}
            block, observed = jax.device_get(
                self._evaluate_block(*arguments, draws.get_draws(indices), known_values, indices, stream)
            )
            blocks.append(block)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: draws.count], *blocks), observed

    @cached_property
    def _evaluate_block(self) -> Callable:
        """Compiled once for the posterior and the prior, whose blocks have the same size."""
        evaluate_block = jax.vmap(self._evaluate_draw, (None, None, 0, 0, 0, None), (0, None))
        # With a network's logits known, little work remains.
        return (jit_unoptimized if self.posterior.deterministic_values else jit_reproducible)(evaluate_block)

    def _evaluate_draw(
        self,
        arguments: Any,
        constraint_arguments: Any,
        position: Array,
        known_values: Values,
        index: Array,
        stream: Array,
    ) -> Any:
        latents, log_det = constrain_values(
            self.model, self.sites.unflatten_position(position), *constraint_arguments
        )
        values = latents | known_values
        log_priors, log_likelihoods, observed = compute_log_densities(self.model, values, *arguments)
        log_likelihood = sum(terms.sum() for terms in log_likelihoods.values())
        log_density = sum(log_priors.values()) + log_det + log_likelihood / self.temperature
        trace = _trace_model(self.model, values, jax.random.PRNGKey(0), arguments)
        deterministic = {
            name: jnp.asarray(site["value"])
            for name, site in trace.items()
            if site["type"] == "deterministic"
        }
        replicates = _sample_replicates(
            {name: trace[name] for name in observed}, _derive_key(self.seed, stream, index)
        )
        latents, log_priors = (
            {name: sites[name] for name in sites if name not in self.hidden_sites}
            for sites in (latents, log_priors)
        )
        groups = self.group_variables(latents, deterministic)
        return DrawValues(groups, log_priors, log_likelihoods, log_density, replicates), observed

    def _build_dataset(
        self, variables: Mapping[str, Any], attrs: dict[str, Any], draws: DrawSet | None
    ) -> xr.Dataset:
        import xarray as xr

        dataset, sample_dims = xr.Dataset(attrs=attrs), ["chain", "draw"] if draws else []
        for name, values in variables.items():
            name, values = name.replace("/", "."), np.asarray(values)
            if draws:
                values = values.reshape(draws.chain_length, draws.chain_count, *values.shape[1:])
                values = values.swapaxes(0, 1)
            dims = self.dims.get(name) or [f"{name}_dim_{i}" for i in range(values.ndim - len(sample_dims))]
            dataset[name] = sample_dims + dims, values
        return dataset.assign_coords(
            {dim: self.coords.get(str(dim), np.arange(size)) for dim, size in dataset.sizes.items()}
        )


def select_pointwise_terms(log_likelihoods: Values, observed: Values) -> Values:
    """Return the sites whose terms (draw, ...) each belong to one row of the data."""
    # A factor with a single term is a prior or a sum over rows, and LOO would take it for one row.
    return {name: terms for name, terms in log_likelihoods.items() if name in observed or terms[0].size > 1}


def select_statistics(
    history: Mapping[str, np.ndarray], settings: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """Return a sampler's statistics (draw, chain) under ArviZ's names; none for another method."""
    statistics = {name: history[name] for name in SAMPLER_METRICS if name in history and "lp" in history}
    if "tree_depth" in statistics:
        statistics["reached_max_treedepth"] = statistics["tree_depth"] >= settings["max_tree_depth"]
    return statistics


def group_sites(names: Sequence[str] | None, latents: Values, deterministic: Values) -> dict[str, Values]:
    """Return the groups of one draw: the sites ``names``, or by default as many as ArviZ can plot."""
    if names:
        return {"posterior": {name: get_option("site", name, latents | deterministic) for name in names}}
    groups: dict[str, Values] = {"posterior": dict(latents), "predictions": {}}
    panel_count = sum(value.size for value in latents.values())
    for name, value in sorted(deterministic.items(), key=lambda item: item[1].size):
        exceeds_limit = panel_count <= MAX_PANEL_COUNT < panel_count + value.size
        groups["predictions" if exceeds_limit else "posterior"][name] = value
        panel_count += 0 if exceeds_limit else value.size
    return groups


def build_prior_draws(
    model: Model, arguments: tuple[Any, ...], sites: Sites, fixed_values: Values, count: int, seed: int
) -> DrawSet | None:
    """Return ``count`` draws of the prior, given ``fixed_values``; None if it is improper, or for 0."""

    def sample_position(index: Array) -> Array:
        trace = _trace_model(model, fixed_values, _derive_key(seed, PRIOR_STREAM, index), arguments)
        return sites.flatten_values(
            {name: biject_to(trace[name]["fn"].support).inv(trace[name]["value"]) for name in sites.shapes}
        )

    if not count:
        return None
    # NumPyro's handlers share one global stack, so the model is traced now, and not in a caller's thread.
    try:
        lowered = jit_unoptimized(sample_position).lower(np.int32(0))
    except NotImplementedError:
        return None
    # The caller compiles the posterior's functions meanwhile.
    pool = ThreadPoolExecutor(1)
    compilation = pool.submit(lowered.compile)
    pool.shutdown(wait=False)

    def get_draws(indices: np.ndarray) -> np.ndarray:
        return np.stack([compilation.result()(index) for index in indices.astype(np.int32)])

    return DrawSet(chain_count=1, chain_length=count, get_draws=get_draws)


def _derive_key(seed: int, stream: Array | int, index: Array) -> Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.PRNGKey(seed), stream), index)


def _trace_model(model: Model, values: Values, key: Array, arguments: tuple[Any, ...]) -> dict[str, Any]:
    with handlers.block():
        return handlers.trace(handlers.substitute(handlers.seed(model, key), values)).get_trace(*arguments)


def _sample_replicates(sites: Mapping[str, Any], key: Array) -> Values:
    """Return a draw, in the shape of its observations, of each of ``sites`` that can be sampled."""
    replicates = {}
    for index, (name, site) in enumerate(sites.items()):
        distribution, shape = site["fn"], jnp.shape(site["value"])
        batch_shape = jnp.broadcast_shapes(
            shape[: len(shape) - distribution.event_dim], distribution.batch_shape
        )
        with suppress(NotImplementedError):
            replicates[name] = distribution.expand(batch_shape).sample(jax.random.fold_in(key, index))
    return replicates
