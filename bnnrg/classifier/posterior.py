"""The posterior of a classifier: predictions, the shift detector and conformal sets."""

import warnings
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self

import h5py
import numpy as np

from bnnrg.classifier.arviz_export import (
    PRIOR_DRAW_COUNT,
    add_predictions,
    compute_log_likelihoods,
    summarise_weights,
)
from bnnrg.classifier.logits import predict_logits
from bnnrg.classifier.model import Classifier, ModelDescription
from bnnrg.classifier.morphology import FEATURES, measure_morphology
from bnnrg.classifier.prediction import DEFAULT_COVERAGE, CalibrationSet, Prediction
from bnnrg.classifier.shift import ShiftDetector
from bnnrg.classifier.usage import Usage, UsedGalaxies
from bnnrg.datasets import Dataset, Splits
from bnnrg.datasets.dataset import convert_to_dataset
from bnnrg.datasets.files import read_group, write_group
from bnnrg.datasets.identity import GalaxyIdentities
from bnnrg.errors import InputError, InputWarning
from bnnrg.images.preprocessing import FIRST, Resolution
from bnnrg.metrics.conformal import fit_temperature
from bnnrg.posterior.approximations import Gaussian, Samples
from bnnrg.posterior.arrays import read_arrays, write_arrays
from bnnrg.posterior.arviz_export import ArvizExport, ExportOptions
from bnnrg.posterior.latents import Model, Rows, Sites
from bnnrg.posterior.posterior import DEFAULT_DRAWS, Posterior, Provenance
from bnnrg.posterior.serialization import FileDescription
from bnnrg.settings import check_count, check_seed

MAX_USED_FRACTION = 0.9
"""Calibration refuses a set of which more than this was used before, because it is the wrong set."""


@dataclass(frozen=True)
class ClassifierProvenance(Provenance):
    """Also which images influenced the posterior, by their digests."""

    digests: list[str] = field(default_factory=list)
    """The training images."""
    also_used: list[str] = field(default_factory=list)
    """The images of early stopping and of earlier fits."""
    class_counts: list[int] = field(default_factory=list)
    recalibrated_on: list[str] = field(default_factory=list)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ClassifierPosterior(Posterior):
    """A fitted :class:`Classifier`."""

    model: Classifier
    training_data: Dataset | None
    provenance: ClassifierProvenance
    class_names: tuple[str, ...]
    shift: ShiftDetector
    used_galaxies: UsedGalaxies
    resolution: Resolution = FIRST
    """The pixel scale and beam of the training stamps."""
    conformal: CalibrationSet | None = None
    logit_temperature: float = 1.0
    """The result of :meth:`recalibrate`. Predictions divide their logits by it."""

    @property
    def uses_mirrored_draws(self) -> bool:
        """Whether predictions use mirrored pairs of draws, which about halves their Monte Carlo error."""
        return isinstance(self.approximation, Gaussian) and self.model.has_orientations

    @property
    def has_finite_draws(self) -> bool:
        return super().has_finite_draws and not self.model.has_dropout

    def predict(
        self, data: Any = None, draws: int = DEFAULT_DRAWS, seed: int = 0, head: str | None = None
    ) -> Prediction:
        """Classify images.

        Parameters
        ----------
        data
            A :class:`Dataset`, an array (source, y, x) or one image.
        draws
            The number of draws of the weights.
        seed
            The same seed gives the same draws.
        head
            Which of the network's heads to use. Only the first, the default, has class names and
            calibration.

        Returns
        -------
        Prediction
            Each source's probabilities and uncertainties.
        """
        check_count("draws", draws)
        check_seed(seed)
        if not isinstance(data, Dataset | Splits):
            data = Dataset(np.asanyarray(data)[None] if np.ndim(data) == 2 else data)
        dataset, model, approximation = convert_to_dataset(data, None), self.model, self.approximation
        pixel_arcsec = dataset.resolution.pixel_arcsec
        if dataset.resolution is not FIRST and not np.isclose(pixel_arcsec, self.resolution.pixel_arcsec):
            raise InputError(
                f"these stamps have pixels of {pixel_arcsec:g} arcsec, but the posterior's have "
                f"{self.resolution.pixel_arcsec:g}; cut them again with bnnrg cutouts"
            )
        model.check_inputs(inputs := dataset.get_inputs())
        if dataset.standardisation:
            mean, std = dataset.standardisation
            preprocessing: dict[str, Any] = {**model.preprocessing, "pixel_mean": mean, "pixel_std": std}
            model = Classifier(model.network, model.priors, **preprocessing)

        distinct_count, sample_draws = draws, approximation.sample_draws
        if isinstance(approximation, Gaussian) and self.uses_mirrored_draws:
            sample_draws = approximation.sample_mirrored_draws
        elif isinstance(approximation, Samples) and self.has_finite_draws and not model.has_orientations:
            distinct_count = min(draws, approximation.count)
        logits = predict_logits(
            model, partial(sample_draws, seed=seed), inputs, distinct_count, seed, orient=True, head=head
        )
        if distinct_count < draws:
            logits = logits[np.arange(draws) % distinct_count]
        morphology = measure_morphology(dataset.images)
        if head not in (None, model.heads[0]):
            return Prediction(logits, tuple(map(str, range(logits.shape[-1]))), morphology, self.shift)
        logits /= self.logit_temperature
        return Prediction(logits, self.class_names, morphology, self.shift, self.conformal)

    def recalibrate(self, data: Any) -> Self:
        """Fit one temperature for the logits.

        Parameters
        ----------
        data
            A labelled :class:`Dataset` or ``(images, labels)`` that did not influence the weights.

        Returns
        -------
        Posterior
            A copy, which has no conformal sets until :meth:`conformalize` gets other galaxies.
        """
        dataset, labels = self._prepare_calibration_data(data, Usage.TEMPERATURE)
        unscaled = replace(self, logit_temperature=1.0, conformal=None)
        return replace(
            unscaled,
            logit_temperature=fit_temperature(unscaled.predict(dataset).logits, labels),
            provenance=replace(self.provenance, recalibrated_on=dataset.compute_digests()),
            used_galaxies=self.used_galaxies.select_usages(Usage.TRAINING).add_galaxies(
                dataset, Usage.TEMPERATURE
            ),
        )

    def conformalize(self, data: Any) -> Self:
        """Calibrate the conformal prediction sets.

        Parameters
        ----------
        data
            A labelled :class:`Dataset` or ``(images, labels)`` that influenced neither the weights nor
            the temperature.

        Returns
        -------
        Posterior
            A copy whose sets keep their coverage on galaxies like these.
        """
        dataset, labels = self._prepare_calibration_data(data)
        min_count = round(1 / (1 - DEFAULT_COVERAGE)) - 1
        counts = dict(
            zip(self.class_names, np.bincount(labels, minlength=len(self.class_names)), strict=True)
        )
        if rare := [f"{count} of {name}" for name, count in counts.items() if count < min_count]:
            message = (
                f"conformal sets of coverage {DEFAULT_COVERAGE} need {min_count} galaxies of each class, but "
                f"there are {' and '.join(rare)}; such a class is in every set"
            )
            warnings.warn(message, InputWarning, stacklevel=2)
        used_galaxies = self.used_galaxies.select_usages(Usage.TRAINING, Usage.TEMPERATURE)
        return replace(
            self,
            conformal=CalibrationSet(self.predict(dataset).probs[np.arange(len(labels)), labels], labels),
            used_galaxies=used_galaxies.add_galaxies(dataset, Usage.CONFORMAL),
        )

    def match_usages(self, data: Dataset) -> np.ndarray:
        """Find what the posterior has used each galaxy for, by its pixels or its sky position.

        Parameters
        ----------
        data
            The images to look for.

        Returns
        -------
        numpy.ndarray
            The :class:`Usage` of each image.
        """
        usages, digests = (
            self.used_galaxies.match_usages(GalaxyIdentities.from_dataset(data)),
            data.compute_digests(),
        )
        usages[np.isin(digests, self.provenance.recalibrated_on) & (usages < Usage.TEMPERATURE)] = (
            Usage.TEMPERATURE
        )
        usages[np.isin(digests, [*self.provenance.digests, *self.provenance.also_used])] = Usage.TRAINING
        return usages

    def was_trained_on(self, data: Dataset) -> np.ndarray:
        """Find the images that influenced the weights, by training, early stopping or an earlier fit.

        Parameters
        ----------
        data
            The images to look for.

        Returns
        -------
        numpy.ndarray
            A boolean for each image.
        """
        return self.match_usages(data) == Usage.TRAINING

    def _prepare_calibration_data(self, data: Any, *allowed_usages: Usage) -> tuple[Dataset, np.ndarray]:
        """Return one image of each galaxy and its label, without those that have another usage than these."""
        dataset = convert_to_dataset(data, self.class_names).select_untargeted()
        usages, is_used, causes = self.match_usages(dataset), np.zeros(len(dataset), bool), []
        for usage, verb in (Usage.TRAINING, "were trained on"), (Usage.TEMPERATURE, "fitted the temperature"):
            if usage not in allowed_usages and (count := np.sum(usages == usage)):
                is_used |= usages == usage
                causes.append(f"{count} of these galaxies {verb}")
        if is_used.sum() > MAX_USED_FRACTION * len(dataset):
            raise InputError(f"{' and '.join(causes)}; calibration needs other, held-out ones")
        if causes:
            message = f"{' and '.join(causes)}, so calibration uses the other {np.sum(~is_used)}"
            warnings.warn(message, InputWarning, stacklevel=3)
            dataset = dataset[~is_used]
        dataset = dataset[GalaxyIdentities.from_dataset(dataset).find_first_copies()]
        return dataset, dataset.map_labels(self.class_names)

    def _get_example_call(self) -> tuple[Model, Rows]:
        # Two fixed patterns with each label, so that the log likelihoods determine the logits.
        size, class_count = self.model.image_size, self.model.num_classes
        patterns = (np.arange(2 * size**2).reshape(2, size, size) ** 2 % 251).astype(np.uint8)
        inputs = self.model.complete_inputs(np.tile(patterns, (class_count, 1, 1)))
        return self.model, (inputs, np.repeat(np.arange(class_count), 2))

    def _build_export(self, data: Any, options: ExportOptions) -> ArvizExport:
        dataset = convert_to_dataset(data, self.class_names)
        self.model.check_dataset(dataset)
        dataset = dataset if dataset.targets is None else dataset[dataset.has_single_class]
        if options.prior_draws is None:
            options = replace(options, prior_draws=PRIOR_DRAW_COUNT)
        export = self._export_model(*self._get_example_call(), options)
        if data is self.training_data:
            export = replace(export, temperature=export.temperature * self.settings.get("rotations", 1))
        if not options.sites:
            export = replace(export, group_variables=partial(summarise_weights, self.model.last_layer))
        galaxies = [] if options.sites and options.galaxies is None else options.galaxies
        return add_predictions(export, self.model, dataset, self.class_names, galaxies)

    def _list_fixed_sites(self) -> set[str]:
        return super()._list_fixed_sites() | self.model.flax_network.statistic_shapes.keys()

    def _compute_held_out_log_likelihoods(self, data: Any, draws: int, seed: int) -> np.ndarray:
        dataset = convert_to_dataset(data, self.class_names).select_untargeted()
        is_used = self.match_usages(dataset) > Usage.CONFORMAL
        message = f"{is_used.sum()} of these galaxies were trained on"
        if is_used.sum() > len(dataset) / 2:
            raise InputError(f"{message}; estimate_elpd needs held-out ones")
        if is_used.any():
            warnings.warn(f"{message}, and are left out of the ELPD", InputWarning, stacklevel=3)
        dataset = dataset[~is_used]
        dataset = dataset[GalaxyIdentities.from_dataset(dataset).find_first_copies()]
        labels = dataset.map_labels(self.class_names)
        return compute_log_likelihoods(self.predict(dataset, draws, seed).logits, labels)

    def _build_description(self) -> FileDescription:
        model = self.model.build_description()
        return replace(
            super()._build_description(),
            logit_temperature=self.logit_temperature,
            class_names=list(self.class_names),
            resolution=vars(self.resolution),
            model=asdict(model) if model else None,
            preprocessing=self.model.preprocessing,
        )

    def _write_groups(self, file: h5py.File, include_data: bool) -> None:
        write_arrays(file, "shift", {"galaxies": self.shift.galaxies, "twins": self.shift.twins})
        write_arrays(file, "used_galaxies", self.used_galaxies)
        if self.conformal is not None:
            write_arrays(file, "conformal", self.conformal)
        if self.training_data is not None and include_data:
            write_group(file.create_group("data"), self.training_data)
            if extra_arrays := self.training_data.get_extra_arrays():
                file.attrs["format_version"] = 2
                write_arrays(file, "data_extras", extra_arrays)

    @classmethod
    def _read_fields(cls, file: h5py.File, description: FileDescription, model: Any) -> dict[str, Any]:
        if description.preprocessing is None:
            raise InputError("it is not the posterior of a Classifier")
        if model is None and description.model is not None:
            model = Classifier.from_description(ModelDescription(**description.model))
        fields = super()._read_fields(file, description, model)
        preprocessing = model.preprocessing if isinstance(model, Classifier) else None
        if preprocessing != description.preprocessing:
            raise InputError(
                f"the model's preprocessing is {preprocessing}, not the saved {description.preprocessing}"
            )
        if len(description.class_names) != model.num_classes:
            raise InputError(
                f"it has {len(description.class_names)} class names for {model.num_classes} classes"
            )
        return fields

    @staticmethod
    def _read_data_fields(file: h5py.File, description: FileDescription) -> dict[str, Any]:
        provenance = ClassifierProvenance(**description.provenance)
        shift = ShiftDetector(**read_arrays(file["shift"])) if "shift" in file else None
        if shift is None or not shift.galaxies.shape == shift.twins.shape == (
            len(shift.twins),
            len(FEATURES),
        ):
            raise InputError(f"it has no shift detector with {len(FEATURES)} features")
        if not 0 < description.logit_temperature < np.inf:
            raise InputError(f"logit_temperature must be positive, not {description.logit_temperature}")
        training_data = read_group(file["data"], provenance.name) if "data" in file else None
        if training_data is not None and "data_extras" in file:
            training_data.set_extra_arrays(read_arrays(file["data_extras"]))
        used_galaxies = UsedGalaxies(**read_arrays(file.get("used_galaxies", {})))
        if "used_galaxies" not in file and training_data is not None:
            used_galaxies = used_galaxies.add_galaxies(training_data, Usage.TRAINING)
        return {
            "training_data": training_data,
            "used_galaxies": used_galaxies,
            "provenance": provenance,
            "class_names": tuple(description.class_names),
            "shift": shift,
            "resolution": Resolution(**description.resolution),
            "conformal": CalibrationSet(**read_arrays(file["conformal"])) if "conformal" in file else None,
            "logit_temperature": description.logit_temperature,
        }

    @staticmethod
    def _get_sites(model: Any, training_data: Any) -> Sites:
        return model.sites
