"""iVON: Improved Variational Online Newton (Shen et al. 2024), as Mohan & Scaife (2025) state it.

It minimises the negative ELBO ``F`` of a mean-field Gaussian with mean ``m`` and precision ``s``.
The paper's Hessian ``h`` is in units of the mean loss: ``s = ess * (h + weight decay)``, with
``ess = N / temperature``. The reparameterised gradient ``dF/ds`` already holds the Hessian estimate
of equation 7, so equations 8 and 9 become

    r = -2 (1 - b2) s dF/ds
    s <- s (1 + r + r^2 / 2)
    m <- m - learning_rate * momentum(dF/dm) / s

and run under NumPyro's own ``SVI``, with whatever prior the model has. For a full covariance the same
update runs in a basis that is rotated at intervals, so that the expected Hessian stays diagonal in it.
For a Kronecker covariance it runs in each site's own eigenbasis; see ``inference/kronecker.py``.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from numpyro.infer import ELBO, TraceMeanField_ELBO, init_to_median
from numpyro.infer.svi import SVIState

from bnnrg.errors import InputError
from bnnrg.inference.guides import LOC_SUFFIX, GaussianGuide
from bnnrg.inference.kronecker import rotate_eigenbases, track_gradient_moments
from bnnrg.inference.method import Metrics
from bnnrg.inference.methods.training import TrainingState
from bnnrg.inference.methods.variational import Variational
from bnnrg.inference.objective import Objective
from bnnrg.posterior.latents import Model
from bnnrg.settings import declare_choice, declare_fraction, declare_positive

PRECISION_SUFFIX = "_precision"
ROTATION_COUNT = 40
"""How often a fit with a full covariance updates its basis."""
ROTATION_INTERVAL_LIMITS = 20, 100
"""A fit with a Kronecker covariance aims for as many, within these limits on the updates between two."""


class IVONGuide(GaussianGuide):
    """The guide that :func:`ivon` optimises, for any model with continuous latents.

    Its parameters are ``<site>_loc`` and ``<site>_precision``, both of the unconstrained latent.

    Parameters
    ----------
    model
        The NumPyro model.
    init_precision
        ``ess * (h0 + weight decay)`` in the paper's terms: one number, or one for each site.
    init_loc_fn
        One of NumPyro's ``init_to_*`` strategies, or :meth:`Classifier.init_strategy`.
    """

    suffix = PRECISION_SUFFIX

    def __init__(
        self,
        model: Model,
        init_precision: float | Mapping[str, Any] = 100.0,
        init_loc_fn: Callable = init_to_median,
    ) -> None:
        super().__init__(model, init_loc_fn)
        self.init_precision = init_precision

    def _convert_to_scale(self, parameter: Array) -> Array:
        return lax.rsqrt(parameter)

    def _init_parameter(self, key: Array, name: str, shape: tuple[int, ...]) -> Array:
        precision = self.init_precision
        return jnp.full(shape, precision[name] if isinstance(precision, Mapping) else precision, float)


class IVONState(NamedTuple):
    step: Array
    momentum: dict[str, Array]


def ivon(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: optax.ScalarOrSchedule = 0.999,
    max_step: float | None = None,
) -> optax.GradientTransformation:
    """The iVON update, as an Optax transformation for the parameters of an :class:`IVONGuide`.

    Parameters
    ----------
    learning_rate
        The fraction of a Newton step to take: alpha in equation 9.
    b1
        The momentum of the mean's gradient.
    b2
        ``1 - rho`` in equation 8. The precision forgets its start over ``1 / (1 - b2)`` steps, so
        the variances are only learned if the run is several times longer than that.
    max_step
        If given, no mean moves further than this many of its standard deviations in one step.

    Returns
    -------
    optax.GradientTransformation
        The optimiser, for NumPyro's ``SVI``.
    """

    def init_state(params: Any) -> IVONState:
        sites = [name.removesuffix(LOC_SUFFIX) for name in params if name.endswith(LOC_SUFFIX)]
        if set(params) != {site + suffix for site in sites for suffix in (LOC_SUFFIX, PRECISION_SUFFIX)}:
            raise InputError(f"ivon needs the parameters of an IVONGuide, not {sorted(params)}")
        return IVONState(
            jnp.zeros((), jnp.int32), {site: jnp.zeros_like(params[site + LOC_SUFFIX]) for site in sites}
        )

    def compute_updates(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        rate = learning_rate(state.step) if callable(learning_rate) else learning_rate
        rho = 1 - (b2(state.step) if callable(b2) else b2)
        step = state.step + 1
        updates, momenta = {}, {}
        for site, momentum in state.momentum.items():
            precision = params[site + PRECISION_SUFFIX]
            r = -2 * rho * precision * grads[site + PRECISION_SUFFIX]
            updates[site + PRECISION_SUFFIX] = precision * (r + r**2 / 2)
            precision = precision + updates[site + PRECISION_SUFFIX]

            momenta[site] = b1 * momentum + (1 - b1) * grads[site + LOC_SUFFIX]
            displacement = -rate * momenta[site] / (1 - b1**step) / precision
            if max_step is not None:
                displacement = jnp.clip(
                    displacement, -max_step * lax.rsqrt(precision), max_step * lax.rsqrt(precision)
                )
            updates[site + LOC_SUFFIX] = displacement
        return updates, IVONState(step, momenta)

    return optax.GradientTransformation(init_state, compute_updates)


def _map_momentum(function: Callable[[str, Array], Array], optimiser_state: Any) -> Any:
    """Return ``optimiser_state``, which may be nested, with ``function`` applied to each site's momentum."""

    def map_state(state: Any) -> Any:
        if not isinstance(state, IVONState):
            return state
        return state._replace(
            momentum={site: function(site, value) for site, value in state.momentum.items()}
        )

    return jax.tree.map(map_state, optimiser_state, is_leaf=lambda state: isinstance(state, IVONState))


def _rotate_state(state: SVIState) -> SVIState:
    """Return ``state`` in new eigenbases, with the same means and the diagonal of the precision there."""
    update_count, (params, (moment_state, optimiser_state)) = state.optim_state
    moment_state, rotations = rotate_eigenbases(moment_state)
    params = dict(params)
    for site, rotation in rotations.items():
        params[site + LOC_SUFFIX] = rotation.rotate_array(params[site + LOC_SUFFIX])
        params[site + PRECISION_SUFFIX] = rotation.rotate_variances(params[site + PRECISION_SUFFIX])
    optimiser_state = _map_momentum(
        lambda site, value: rotations[site].rotate_array(value) if site in rotations else value,
        optimiser_state,
    )
    return state._replace(optim_state=(update_count, (params, (moment_state, optimiser_state))))


@dataclass(frozen=True, kw_only=True)
class IVON(Variational):
    """Natural-gradient variational inference. See :func:`ivon` for ``b1``, ``b2`` and ``max_step``."""

    name: ClassVar[str] = "ivon"
    sections: ClassVar[tuple[str, ...]] = "ivon", "training"

    covariance: str = declare_choice(None, "diagonal", "kronecker", "full")
    """By default full, except for a network or for more than 1,000 latents."""
    ess: float | None = declare_positive()
    """The paper's effective sample size: another way to give the temperature, as ``N / ess``."""
    h0: float = declare_positive()
    """The initial Hessian of the mean loss; for a small model, as a multiple of the Hessian at the mode."""
    b1: float = declare_fraction()
    b2: float | None = declare_fraction()
    """If None, ``1 - b2`` decays along a cosine, and its sum over the updates is ``forgetting``."""
    forgetting: float = declare_positive()
    """By how many factors of e the weight of the initial precision decays over the fit."""
    max_step: float | None = declare_positive()

    def resolve_settings(self, objective: Objective) -> Self:
        method = super().resolve_settings(objective).fill_defaults(b1=0.9)
        if self.ess is not None:
            if self.temperature is not None:
                raise InputError("give ess or temperature, not both: temperature is N / ess")
            method = method.replace(temperature=objective.row_count / self.ess, ess=None)
        return method if self.b2 is None else method.replace(forgetting=self.forgetting)

    def build_guide(self, objective: Objective) -> IVONGuide:
        if self.uses_basis(objective):
            return IVONGuide(objective.model, self.h0)
        data_precision = objective.row_count / self.temperature * self.h0
        precision = {
            name: objective.get_initial_precision(name, data_precision) for name in objective.sites.shapes
        }
        return IVONGuide(objective.model, precision)

    def build_optimiser(self, objective: Objective) -> optax.GradientTransformation:
        return ivon(
            self.build_learning_rate_schedule(objective), self.b1, self._build_b2(objective), self.max_step
        )

    def build_loss(self) -> ELBO:
        # Mirrored pairs would cancel the noise of the gradient, whose second moments give the eigenbases.
        return TraceMeanField_ELBO(self.samples) if self.covariance == "kronecker" else super().build_loss()

    def step(self, objective: Objective, state: TrainingState, key: Array) -> tuple[TrainingState, Metrics]:
        if self.covariance == "full":
            interval = max(self.epochs // ROTATION_COUNT, 1) * self.count_batches(objective)
            index, remainder = divmod(state.svi.optim_state[0], interval)
            # The first rotations follow the posterior, and the later ones average out the noise.
            rotate_basis = partial(
                self._rotate_basis, objective, jax.random.fold_in(key, 2), jnp.minimum(4 / (index + 1), 1)
            )
            state = lax.cond((remainder == 0) & (index > 0), rotate_basis, lambda state: state, state)
        return super().step(objective, state, key)

    def _build_transformation(self, objective: Objective) -> optax.GradientTransformation:
        optimiser = super()._build_transformation(objective)
        return (
            optax.chain(track_gradient_moments(), optimiser) if self.covariance == "kronecker" else optimiser
        )

    def _update_state(self, objective: Objective, *arguments: Any) -> tuple[SVIState, Array]:  # type: ignore[override]
        state, loss = super()._update_state(objective, *arguments)
        if self.covariance != "kronecker":
            return state, loss
        shortest, longest = ROTATION_INTERVAL_LIMITS
        interval = min(max(self.epochs * self.count_batches(objective) // ROTATION_COUNT, shortest), longest)
        is_due = state.optim_state[0] % interval == 0
        return lax.cond(is_due, _rotate_state, lambda state: state, state), loss

    def _rotate_basis(
        self, objective: Objective, key: Array, rate: Array, state: TrainingState
    ) -> TrainingState:
        """Absorb the Gaussian into the basis, update its correlations, and restart as a standard normal."""
        assert state.basis is not None
        guide, sites = self.build_guide(objective), objective.sites
        update_count, (params, optimiser_state) = state.svi.optim_state
        basis = state.basis.absorb_gaussian(
            sites.flatten_values(guide.locs(params)), sites.flatten_values(guide.scales(params))
        )
        rows, weight = objective.sample_search_rows(jax.random.fold_in(key, 1))
        if objective.augment_rows is not None:
            rows = objective.augment_rows(jax.random.fold_in(key, 2), rows)
        basis = basis.update_correlations(
            partial(objective.compute_flat_potential, rows=rows, weight=weight / self.temperature), key, rate
        )
        params = {
            name: jnp.full_like(value, name.endswith(PRECISION_SUFFIX)) for name, value in params.items()
        }
        optimiser_state = _map_momentum(lambda _, momentum: jnp.zeros_like(momentum), optimiser_state)
        return state._replace(
            svi=state.svi._replace(optim_state=(update_count, (params, optimiser_state))), basis=basis
        )

    def _build_b2(self, objective: Objective) -> optax.ScalarOrSchedule:
        if self.b2 is not None:
            return self.b2
        # A decaying rate first finds each variance, and then averages out its noise.
        update_count = self.epochs * self.count_batches(objective)
        rho = optax.cosine_decay_schedule(min(2 * self.forgetting / update_count, 0.1), update_count)
        return lambda step: 1 - rho(step)
