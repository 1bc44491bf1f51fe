"""Checks a user's model and data, and makes an objective of them."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from numpyro.infer import init_to_value

from bnnrg.errors import InputError
from bnnrg.inference.network_objective import NetworkObjective, is_network
from bnnrg.inference.objective import Objective
from bnnrg.posterior.approximations import Samples
from bnnrg.posterior.arguments import Arguments
from bnnrg.posterior.latents import (
    Model,
    Sites,
    Values,
    get_initial_values,
)
from bnnrg.posterior.posterior import Posterior
from bnnrg.xla import jit_unoptimized

MAX_ROUNDING_ERROR = 1e-3
"""How far single precision may move a value, as a fraction of its column's standard deviation."""
SUBSAMPLE_SIZE = 10_000
"""With minibatches, searches and checks see this many rows, which give the Hessian to about 1%."""


def condition_model(
    model: Model,
    data: object,
    batch_size: int | None = None,
    augment: Callable | None = None,
    start: Posterior | None = None,
) -> Objective:
    """Return the objective of ``model`` on ``data``, which ``Arguments`` reads, or raise ``InputError``.

    ``batch_size`` and a function ``augment`` are the method's, and ``start`` is an earlier fit.
    """
    arguments = Arguments.from_data(data)
    for name, array in zip(arguments.names, arguments.arrays, strict=True):
        _check_precision(name, array)
    model = arguments.bind_model(model)
    try:
        traced_sites: list[Sites] = []
        jax.eval_shape(
            lambda *arrays: traced_sites.append(Sites.from_model(model, *arrays)), *arguments.arrays
        )
        sites, rows = traced_sites[0], arguments.arrays
    except Exception:
        # The model needs its arrays as constants: for NumPy functions, boolean indices or shapes. Any
        # other fault is raised again here.
        sites, rows = Sites.from_model(model), ()
    if arguments.arrays and not sites.observed:
        raise InputError("the model has no observed site; pass the data to numpyro.sample as obs=y")
    if sites.is_subsampled:
        raise InputError("the model has a subsampled plate; remove subsample_size, and set batch_size")
    objective = Objective(model, sites, rows)
    objective.row_count = _count_observed_rows(objective, arguments)
    if batch_size is not None and batch_size < objective.row_count:
        objective.check_batch_size(batch_size)
        if is_network(sites):
            objective = NetworkObjective(model, sites, rows, row_count=objective.row_count)
            objective.subsample_size = batch_size
        elif (size := max(batch_size, SUBSAMPLE_SIZE)) < objective.row_count:
            objective.subsample_size = size
    if augment is not None:
        if not rows:
            raise InputError("an augment function needs arrays in data that the model uses only through JAX")
        objective.augment_rows = lambda key, rows: arguments.transform_arrays(partial(augment, key), rows)
    if start is not None:
        objective.initial_values = _transfer_latents(start, objective)
    _check_likelihood(objective, arguments)
    return objective


def _count_observed_rows(objective: Objective, arguments: Arguments) -> int:
    """Return the length of the longest observed site, after checking each site's shape."""
    _, log_likelihoods, observed = objective.trace_densities(objective.train)
    for name, terms in log_likelihoods.items():
        if name in observed and terms.size > observed[name].size > 1:
            raise InputError(f"{name!r} has shape {observed[name].shape}, which broadcasts to {terms.shape}")
        if not terms.size:
            raise InputError(f"{name!r} has no rows")
    lengths = [len(terms) for terms in log_likelihoods.values() if terms.ndim]
    return max(lengths or [len(array) for array in arguments.arrays if array.ndim] or [1])


def _check_likelihood(objective: Objective, arguments: Arguments) -> None:
    """Raise ``InputError`` unless the likelihood is finite at the initial position."""
    compute_densities = jit_unoptimized(objective.compute_densities)
    pairs = zip(arguments.names, arguments.arrays, strict=True)
    invalid_names = [name for name, array in pairs if not np.isfinite(array).all()]
    position, size = objective.sample_flat_position(jax.random.PRNGKey(0)), objective.subsample_size
    starts = [0]
    # A network's pass over all the rows is only worth its time if some of them are suspect.
    if size is not None and (invalid_names or not isinstance(objective, NetworkObjective)):
        starts = [*range(0, objective.row_count - size, size), objective.row_count - size]
    for start in starts:
        rows = objective.slice_rows(slice(start, size and start + size))
        for name, terms in compute_densities(position, rows)[0].log_likelihoods.items():
            if not np.isfinite(terms).all():
                cause = (
                    f"{invalid_names[0]} has NaN or infinite values"
                    if invalid_names
                    else "are its values in the support?"
                )
                raise InputError(f"the likelihood of {name!r} is not finite; {cause}")


def _transfer_latents(start: Posterior, objective: Objective) -> Values:
    """Return the mean of ``start``, in the objective's unconstrained space, for the sites that they share."""
    if not isinstance(start, Posterior):
        raise InputError(f"start must be a posterior, not {start!r}")
    names = [name for name, shape in objective.sites.shapes.items() if start.sites.shapes.get(name) == shape]
    if not names:
        raise InputError(
            f"start has none of the model's sites {objective.sites.shapes}, but {start.sites.shapes}"
        )
    approximation = start.approximation
    # The mean of a network's modes is no mode.
    position = approximation.centre
    if isinstance(approximation, Samples) and not is_network(start.sites):
        position = approximation.compute_mean()
    means = start.constrain_draws([position])
    strategy = init_to_value(values={name: means[name][0] for name in names})
    values = jit_unoptimized(partial(get_initial_values, objective.model, strategy))(
        jax.random.PRNGKey(0), *objective.example_rows
    )
    for name in names:
        if not np.isfinite(values[name]).all():
            raise InputError(f"{name} of start is outside the support of this model's prior")
    return {name: jax.device_get(values[name]) for name in names}


def _check_precision(name: str, array: np.ndarray) -> None:
    """JAX silently rounds to 32 bits, which can remove all the variation of values such as Julian dates."""
    if not (array := np.atleast_1d(array)).size:
        return
    with np.errstate(over="ignore", invalid="ignore"):
        error = np.abs(array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) - array.astype(float))
        scale = np.where((array == array[0]).all(0), np.abs(array[0].astype(float)), array.std(0))
    if (error > MAX_ROUNDING_ERROR * scale).any():
        raise InputError(f"{name} loses precision in 32 bits; subtract its offset, or set JAX_ENABLE_X64=1")
