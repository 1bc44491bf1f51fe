"""The result of a fit."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self

import h5py
import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import Predictive

from bnnrg.display import render_fragment, render_table
from bnnrg.errors import InputError
from bnnrg.posterior.approximations import Approximation, Samples
from bnnrg.posterior.arguments import Arguments
from bnnrg.posterior.arviz_export import (
    ArvizExport,
    DrawSet,
    ExportOptions,
    build_prior_draws,
    group_sites,
    select_pointwise_terms,
    select_statistics,
)
from bnnrg.posterior.latents import Model, Rows, Sites, compute_log_densities, constrain_values
from bnnrg.posterior.serialization import (
    FileDescription,
    read_approximation,
    read_arguments,
    read_arrays,
    read_posterior_file,
    write_approximation,
    write_arguments,
    write_arrays,
    write_posterior_file,
)
from bnnrg.settings import check_count, check_seed
from bnnrg.storage import PathLike
from bnnrg.xla import jit_reproducible, jit_unoptimized, use_full_precision

DEFAULT_DRAWS, MAX_PRIOR_DRAWS, DISPLAY_DRAWS = 200, 1000, 100
PROBE_ROW_COUNT = 100

type History = dict[str, np.ndarray]


def derive_prediction_key(seed: int) -> jax.Array:
    """Return the key of a prediction's own randomness, which no draw of the latents shares."""
    return jax.random.fold_in(jax.random.PRNGKey(seed), 2**31 - 1)


@dataclass(frozen=True)
class Provenance:
    """Where the training data came from."""

    name: str = "user's data"
    source: str | None = None
    """With ``seed``, what is needed to open the same data again."""
    seed: int = 0


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Posterior:
    """A fitted model. :func:`bnnrg.fit` and :func:`bnnrg.load` return one."""

    model: Model
    sites: Sites
    approximation: Approximation
    method: str
    settings: dict[str, Any]
    """The method's settings, with every default filled in."""
    seed: int
    seconds: float
    """Wall time of the fit, compilation included, summed over resumed parts."""
    training_data: Any
    provenance: Provenance
    history: History = field(default_factory=dict)
    """A row for each epoch, or for each draw of a sampler."""
    warnings: tuple[str, ...] = ()
    """Why the fit should not be trusted, such as chains that have not converged."""

    def draws(self, count: int = DEFAULT_DRAWS, seed: int = 0) -> dict[str, np.ndarray]:
        """Draw the latents.

        Parameters
        ----------
        count
            The number of draws. The samples of a short chain are repeated.
        seed
            The same seed gives the same draws.

        Returns
        -------
        dict
            The values of each latent site, with a leading draw axis.
        """
        check_count("count", count)
        check_seed(seed)
        return self.constrain_draws(self.approximation.sample_draws(np.arange(count), seed))

    def constrain_draws(self, positions: Any) -> dict[str, np.ndarray]:
        """Map unconstrained latents to the sites' own values.

        Parameters
        ----------
        positions
            Flat unconstrained latents (draw, latent).

        Returns
        -------
        dict
            The values of each latent site, with a leading draw axis.
        """
        values: Any = self.sites.unflatten_position(np.asarray(positions))
        if self.sites.is_constrained:
            model, arguments = self._get_example_call()
            values = jit_reproducible(jax.vmap(lambda draw: constrain_values(model, draw, *arguments)[0]))(
                values
            )
        return {name: np.asarray(values[name]) for name in self.sites.shapes}

    def predict(self, data: Any = None, draws: int = DEFAULT_DRAWS, seed: int = 0) -> Any:
        """Draw from the posterior predictive distribution.

        Parameters
        ----------
        data
            The model's arguments without the observations, as :func:`fit` takes them. After a fit to
            ``(x, y)`` this is ``x`` itself.
        draws
            The number of draws.
        seed
            The same seed gives the same draws.

        Returns
        -------
        dict
            The values of each observed and deterministic site, with a leading draw axis.
        """
        check_count("draws", draws)
        is_first_argument = self.training_data.is_pair and not isinstance(data, Mapping)
        arguments = Arguments.from_data((data,) if is_first_argument else data)
        predictive = Predictive(arguments.bind_model(self.model), self.draws(draws, seed))
        with use_full_precision():
            return jax.device_get(predictive(derive_prediction_key(seed)))

    def to_arviz(
        self,
        data: Any = None,
        *,
        draws: int = DEFAULT_DRAWS,
        sites: list[str] | None = None,
        galaxies: Any = None,
        prior_draws: int | None = None,
        seed: int = 0,
    ) -> Any:
        """Export to ArviZ.

        Parameters
        ----------
        data
            The labelled data of the likelihood and of the predictive groups; by default the training
            data. LOO only holds for exact draws at temperature 1, on the training data.
        draws
            The number of draws of a variational fit. A sampler's own draws are all used.
        sites
            The latent and deterministic sites of the ``posterior`` group. By default that is all of them,
            but for a classifier each kernel's root mean square and the last biases.
        galaxies
            For a classifier, the galaxies whose class probabilities are in the ``posterior`` group: ids in
            ``data``, or a :class:`Dataset`. By default, the few on which the draws disagree most.
        prior_draws
            The number of draws in ``prior`` and ``prior_predictive``; 0 omits them. By default 32 for a
            classifier, and otherwise that of the posterior, limited to the range from 200 to 1,000.
        seed
            The same seed gives the same draws.

        Returns
        -------
        xarray.DataTree
            ArviZ's groups.
        """
        check_count("draws", draws)
        check_count("prior_draws", prior_draws or 0, minimum=0)
        check_seed(seed)
        if (data := self.training_data if data is None else data) is None:
            raise InputError(
                "this posterior was saved without its training data; pass them as to_arviz(data)"
            )
        attrs = {
            "inference_library": "bnnrg",
            "method": self.method,
            "temperature": self.settings["temperature"],
            "warnings": " ".join(self.warnings),
            "inferred_sites": " ".join(self.inferred_sites),
        }
        export = self._build_export(data, ExportOptions(draws, sites, galaxies, prior_draws, seed))
        return export.build_tree(select_statistics(self.history, self.settings), attrs)

    def estimate_elpd(self, data: Any, draws: int = DEFAULT_DRAWS, seed: int = 0) -> Any:
        """Estimate the expected log pointwise predictive density (ELPD) on held-out data.

        Unlike LOO, it holds for every method and temperature.

        Parameters
        ----------
        data
            Labelled data that did not influence the fit, as :func:`fit` takes them.
        draws
            The number of draws of the latents.
        seed
            The same seed gives the same draws.

        Returns
        -------
        arviz_stats.utils.ELPDData
            What ``arviz.compare`` takes. Compare only fits to the same data, on the same held-out data.
        """
        from bnnrg.posterior.elpd import compute_elpd

        check_count("draws", draws)
        check_seed(seed)
        return compute_elpd(self._compute_held_out_log_likelihoods(data, draws, seed))

    def save(self, path: PathLike, *, include_data: bool = True) -> None:
        """Write one HDF5 file.

        Parameters
        ----------
        path
            The file, which is replaced if it exists.
        include_data
            Whether the file holds the training data. Only a classifier can run without them.
        """
        with write_posterior_file(path, description := self._build_description()) as file:
            write_approximation(file, self.approximation)
            write_arrays(file, "history", self.history)
            self._write_groups(file, include_data)
            if description.model is None:
                file["probe"] = self._compute_probe()

    @classmethod
    def from_file(cls, path: PathLike, model: Model | None = None) -> Self:
        """Read a posterior of this type.

        Parameters
        ----------
        path
            A file that :meth:`save` wrote.
        model
            The fitted model, if the file can't describe it.

        Returns
        -------
        Posterior
            The saved posterior.
        """
        with read_posterior_file(path) as (file, description):
            fields = cls._read_fields(file, description, model)
            shapes = {name: tuple(shape) for name, shape in description.shapes.items()}
            expected_probe = file["probe"][()] if "probe" in file else None
            saved_model = (
                cls._read_fields(file, description, None)["model"] if model and description.model else None
            )
        # Outside the block, an exception in the user's own model is not taken for a fault of the file.
        sites = cls._get_sites(fields["model"], fields["training_data"])
        if list(sites.shapes.items()) != list(shapes.items()):
            raise InputError(f"{path}: the model's latents {sites.shapes} are not the saved ones, {shapes}")
        posterior = cls(sites=sites, **fields)
        if saved_model is not None:
            expected_probe = replace(posterior, model=saved_model)._compute_probe()
        if expected_probe is not None:
            probe = posterior._compute_probe()
            if probe.shape != expected_probe.shape or not np.allclose(
                probe, expected_probe, rtol=1e-4, atol=1e-3
            ):
                raise InputError(f"{path}: model is not the saved one; its prior or its likelihood differs")
        return posterior

    def __repr__(self) -> str:
        summary = f"<Posterior: {self.method}, {self.sites.size:,} latents, fitted to {self.provenance.name}>"
        return "\n".join([summary, *self.notes])

    @property
    def inferred_sites(self) -> list[str]:
        """The sites that the method inferred. Any other stayed at the mean of ``start``."""
        return self.sites.match_names(self.settings.get("latent_sites") or "*")

    @property
    def notes(self) -> tuple[str, ...]:
        """What must accompany every result: the warnings, and the inferred sites unless those are all."""
        if len(self.inferred_sites) == len(self.sites.shapes):
            return self.warnings
        return (
            *self.warnings,
            f"Inferred sites: {', '.join(self.inferred_sites)}. The others are fixed.",
        )

    @property
    def has_finite_draws(self) -> bool:
        """Whether the stored samples are all the draws that there are."""
        return isinstance(self.approximation, Samples)

    def _get_example_call(self) -> tuple[Model, Rows]:
        """Return the model, and arguments with which it has all its sites."""
        return self.training_data.bind_model(self.model), ()

    def _compute_probe(self) -> np.ndarray:
        """Return the terms of the log density at one position, which identify the model without its code."""

        model, arguments = self._get_example_call()

        def compute_terms(position: jax.Array, arguments: Any) -> jax.Array:
            values, _ = constrain_values(model, self.sites.unflatten_position(position), *arguments)
            log_priors, log_likelihoods, _ = compute_log_densities(model, values, *arguments)
            terms = [
                *log_priors.values(),
                *(jnp.ravel(site)[:PROBE_ROW_COUNT] for site in log_likelihoods.values()),
            ]
            return jnp.hstack(terms)

        return np.asarray(jit_unoptimized(compute_terms)(self.approximation.centre, arguments))

    def _build_export(self, data: Any, options: ExportOptions) -> ArvizExport:
        if options.galaxies is not None:
            raise InputError("galaxies needs the posterior of a Classifier")
        return self._export_model(Arguments.from_data(data).bind_model(self.model), (), options)

    def _export_model(self, model: Model, arguments: Rows, options: ExportOptions) -> ArvizExport:
        chain_count, chain_length, seed = 1, options.draws, options.seed
        get_draws: Any = partial(self.approximation.sample_draws, seed=seed)
        if isinstance(self.approximation, Samples) and self.has_finite_draws:
            chain_length, chain_count, _ = self.approximation.values.shape
            get_draws = self.approximation.take_draws
        prior_count = options.prior_draws
        if prior_count is None:
            prior_count = min(max(chain_count * chain_length, DEFAULT_DRAWS), MAX_PRIOR_DRAWS)
        fixed_values: Any = {}
        if fixed_sites := self._list_fixed_sites():
            centre = self.constrain_draws([self.approximation.centre])
            fixed_values = {name: jnp.asarray(centre[name][0]) for name in fixed_sites}
        return ArvizExport(
            model=model,
            sites=self.sites,
            posterior=DrawSet(chain_count=chain_count, chain_length=chain_length, get_draws=get_draws),
            prior=build_prior_draws(model, arguments, self.sites, fixed_values, prior_count, seed),
            hidden_sites=frozenset(fixed_sites.difference(options.sites or ())),
            group_variables=partial(group_sites, options.sites),
            temperature=self.settings["temperature"],
            seed=seed,
        )

    def _list_fixed_sites(self) -> set[str]:
        return self.sites.shapes.keys() - self.inferred_sites

    def _compute_held_out_log_likelihoods(self, data: Any, draws: int, seed: int) -> np.ndarray:
        """Return the log likelihoods (draw, row) of ``data``, if it is not the training data."""
        arrays, training_arrays = Arguments.from_data(data).arrays, self.training_data.arrays
        if len(arrays) == len(training_arrays) and all(
            map(np.array_equal, arrays, training_arrays, strict=True)
        ):
            raise InputError("estimate_elpd needs held-out data, but these are the training data")
        export = self._build_export(data, ExportOptions(draws, prior_draws=0, seed=seed))
        values, observed = export.evaluate_draws(export.posterior)
        if not (pointwise := select_pointwise_terms(values.log_likelihoods, observed)):
            raise InputError("estimate_elpd needs observations, with a likelihood term for each row")
        return np.hstack([terms.reshape(len(terms), -1) for terms in pointwise.values()])

    def _repr_html_(self) -> str:
        draws = self.constrain_draws(self.approximation.sample_draws(np.arange(DISPLAY_DRAWS), 0))
        rows = [
            (name, values.shape[1:], f"{values.mean():.3g}", f"{values.std(0, dtype=float).mean():.3g}")
            for name, values in draws.items()
        ]
        settings = [(name, value) for name, value in self.settings.items() if value is not None]
        return render_fragment(
            repr(self).partition("\n")[0].strip("<>"),
            render_table(
                ("Site", "Shape", "Mean", "Standard deviation"),
                rows,
                f"From {DISPLAY_DRAWS} draws, averaged over each site's elements:",
            ),
            f"<details><summary>Settings</summary>{render_table(('Name', 'Value'), settings)}</details>",
            notes=self.notes,
        )

    def _build_description(self) -> FileDescription:
        return FileDescription(
            method=self.method,
            settings=self.settings,
            seed=self.seed,
            seconds=self.seconds,
            provenance=asdict(self.provenance),
            warnings=list(self.warnings),
            approximation=type(self.approximation).__name__.lower(),
            shapes=self.sites.shapes,
        )

    def _write_groups(self, file: h5py.File, include_data: bool) -> None:
        if not include_data:
            raise InputError(
                "include_data=False needs a Classifier; other models can't run without their data"
            )
        write_arguments(file, self.training_data)

    @classmethod
    def _read_fields(cls, file: h5py.File, description: FileDescription, model: Any) -> dict[str, Any]:
        """Return the constructor's keyword arguments, except ``sites``."""
        if model is None and description.model is None:
            raise InputError(
                "it was fitted with your own model, network or prior; use bnnrg.load(path, model=...), "
                "or the option --model module:name"
            )
        return {
            "model": model,
            "approximation": read_approximation(file, description),
            "method": description.method,
            "settings": description.settings,
            "seed": description.seed,
            "seconds": description.seconds,
            "history": read_arrays(file["history"]),
            "warnings": tuple(description.warnings),
            **cls._read_data_fields(file, description),
        }

    @staticmethod
    def _read_data_fields(file: h5py.File, description: FileDescription) -> dict[str, Any]:
        return {
            "training_data": read_arguments(file),
            "provenance": Provenance(**description.provenance),
        }

    @staticmethod
    def _get_sites(model: Any, training_data: Any) -> Sites:
        return Sites.from_model(training_data.bind_model(model))
