"""The posterior of the survey model: association, hosts, and classes in several schemes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import expit

from bnnrg.classifier.prediction import CalibrationSet, Prediction
from bnnrg.classifier.usage import Usage, UsedGalaxies
from bnnrg.datasets import Dataset, Splits
from bnnrg.datasets.dataset import convert_to_dataset
from bnnrg.datasets.identity import GalaxyIdentities
from bnnrg.detection.islands import Islands
from bnnrg.errors import InputError, get_option
from bnnrg.galaxies import serialization
from bnnrg.galaxies.association import associate_components
from bnnrg.galaxies.classification import classify_galaxies, map_blocks
from bnnrg.galaxies.deblending import deblend_islands
from bnnrg.galaxies.ensembles import GaussianEnsemble
from bnnrg.galaxies.networks import Weights, compute_pair_logits
from bnnrg.galaxies.results import Association, GalaxyPrediction, GalaxySelection, concatenate_galaxies
from bnnrg.galaxies.schemes import COMPACT_CLASS, Scheme, SchemeProvenance, ValidationSet
from bnnrg.galaxies.shift import OutlierDetector
from bnnrg.galaxies.stamps import Montage, build_stamp_montage
from bnnrg.galaxies.validation import build_validation_set
from bnnrg.images.preprocessing import FIRST, Resolution
from bnnrg.settings import check_count, check_seed
from bnnrg.storage import PathLike

SURVEY_DRAWS = 40
"""Each of five members sees each of eight variants of a galaxy."""
PAIRS_PER_BLOCK, STAMPS_PER_MONTAGE = 256, 1024


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SurveyPosterior:
    """Fitted models that turn islands of emission into classified galaxies, on any survey."""

    pair_weights: GaussianEnsemble
    trunk: GaussianEnsemble
    scheme_definitions: dict[str, Scheme]
    scheme: str = "default"
    """The name of the scheme that predictions use."""
    shift: OutlierDetector
    used_galaxies: UsedGalaxies = field(default_factory=UsedGalaxies)

    @property
    def schemes(self) -> dict[str, tuple[str, ...]]:
        """The class names of each scheme."""
        return {name: scheme.class_names for name, scheme in self.scheme_definitions.items()}

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.schemes[self.scheme]

    @property
    def class_counts(self) -> tuple[int, ...]:
        """The mix of classes that the probabilities assume."""
        return self.scheme_definitions[self.scheme].class_counts

    @property
    def validation(self) -> ValidationSet:
        """The held-out galaxies of the selected scheme."""
        return self.scheme_definitions[self.scheme].validation

    @property
    def provenance(self) -> SchemeProvenance:
        """Where the selected scheme's labels came from."""
        return self.scheme_definitions[self.scheme].provenance

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader must know before quoting the selected scheme's scores."""
        return tuple(self.provenance.warnings)

    @property
    def resolution(self) -> Resolution:
        """The pixel scale and beam of stamps that state none."""
        return FIRST

    @cached_property
    def conformal(self) -> CalibrationSet:
        """The probability that each held-out galaxy's class was given."""
        labels = self.validation.labels
        return CalibrationSet(self.validation.probs[np.arange(len(labels)), labels], labels)

    def __repr__(self) -> str:
        others = ", ".join(name for name in self.schemes if name != self.scheme)
        return f"<SurveyPosterior: scheme {self.scheme} ({', '.join(self.class_names)}); also {others}>"

    def select_scheme(self, name: str | None) -> Self:
        """Select the convention of classes.

        Parameters
        ----------
        name
            One of :attr:`schemes`, or None to keep the present one.

        Returns
        -------
        SurveyPosterior
            A posterior that predicts those classes.
        """
        if name in (None, self.scheme):
            return self
        return replace(self, scheme=get_option("scheme", name, {key: key for key in self.schemes}))

    def select_member(self, index: int) -> Self:
        """Select one member of the ensemble, which was fitted without one fold of the labels.

        Parameters
        ----------
        index
            The member, and its fold.

        Returns
        -------
        SurveyPosterior
            A posterior whose draws all come from that member.
        """
        schemes = {
            name: replace(
                scheme,
                head=scheme.head.select_member(index),
                trunk=scheme.trunk and scheme.trunk.select_member(index),
            )
            for name, scheme in self.scheme_definitions.items()
        }
        pair_weights, trunk = self.pair_weights.select_member(index), self.trunk.select_member(index)
        return replace(self, pair_weights=pair_weights, trunk=trunk, scheme_definitions=schemes)

    def associate_islands(self, islands: Islands) -> Association:
        """Deblend islands, and group the parts into galaxies.

        Parameters
        ----------
        islands
            The emission of one image.

        Returns
        -------
        Association
            The galaxy of each part, and its probability.
        """
        return associate_components(deblend_islands(islands), self._score_pairs)

    def classify_galaxies(
        self,
        association: Association,
        galaxy_indices: np.ndarray,
        hosts: np.ndarray | None = None,
        draws: int = SURVEY_DRAWS,
        seed: int = 0,
    ) -> GalaxyPrediction:
        """Predict the classes and hosts of some galaxies.

        Parameters
        ----------
        association
            The result of :meth:`associate_islands`.
        galaxy_indices
            The galaxies to classify.
        hosts
            (candidate, 2): the rows and columns of all candidate hosts in the region, or None.
        draws
            The number of Monte Carlo draws.
        seed
            The same seed gives the same draws.

        Returns
        -------
        GalaxyPrediction
            A result for each of ``galaxy_indices``.
        """
        galaxy_indices = np.asarray(galaxy_indices, int)
        if ((galaxy_indices < 0) | (galaxy_indices >= association.galaxy_count)).any():
            raise InputError(f"galaxy_indices must be from 0 to {association.galaxy_count - 1}")
        return self.classify_selections([GalaxySelection(association, galaxy_indices, hosts)], draws, seed)

    def classify_selections(
        self, selections: Sequence[GalaxySelection], draws: int = SURVEY_DRAWS, seed: int = 0
    ) -> GalaxyPrediction:
        """Predict as :meth:`classify_galaxies` does, for several images at once, which is faster.

        Parameters
        ----------
        selections
            The galaxies of each of one or more images.
        draws, seed
            As for :meth:`classify_galaxies`.

        Returns
        -------
        GalaxyPrediction
            The results of all selections, in order.
        """
        check_count("draws", draws)
        check_seed(seed)
        names, weights = self.class_names, [self._get_weights(index, seed) for index in range(draws)]
        compact_index = names.index(COMPACT_CLASS) if COMPACT_CLASS in names else None
        return classify_galaxies(selections, weights, self.trunk.member_count, compact_index)

    def associate_stamps(self, dataset: Dataset) -> tuple[Montage, Association, np.ndarray]:
        """Find the galaxy at the centre of each stamp.

        Parameters
        ----------
        dataset
            Images that are clipped at three times their noise.

        Returns
        -------
        tuple
            The stamps' islands in one plane, their association, and each stamp's galaxy.
        """
        montage = build_stamp_montage(dataset.images, dataset.resolution)
        association = self.associate_islands(montage.islands)
        return montage, association, montage.select_central_galaxies(association)

    def classify_stamps(self, data: Any, draws: int = SURVEY_DRAWS, seed: int = 0) -> GalaxyPrediction:
        """Predict the class and host of the galaxy at the centre of each stamp.

        Parameters
        ----------
        data
            A :class:`Dataset`, an array (source, y, x) or one image.
        draws
            The number of Monte Carlo draws.
        seed
            The same seed gives the same draws.

        Returns
        -------
        GalaxyPrediction
            A result for each stamp, with positions in its own pixels.
        """
        if not isinstance(data, Dataset | Splits):
            data = Dataset(np.asanyarray(data)[None] if np.ndim(data) == 2 else data)
        dataset, parts = convert_to_dataset(data, None), []
        for start in range(0, max(len(dataset), 1), STAMPS_PER_MONTAGE):
            montage, association, galaxies = self.associate_stamps(
                dataset[start : start + STAMPS_PER_MONTAGE]
            )
            part = self.classify_galaxies(association, galaxies, None, draws, seed)
            parts.append(
                replace(part, positions=part.positions - montage.get_origins(np.arange(len(galaxies))))
            )
        return concatenate_galaxies(parts)

    def predict(self, data: Any = None, draws: int = SURVEY_DRAWS, seed: int = 0) -> Prediction:
        """Classify the galaxy at the centre of each stamp.

        Parameters
        ----------
        data
            A :class:`Dataset`, an array (source, y, x) or one image.
        draws
            The number of Monte Carlo draws.
        seed
            The same seed gives the same draws.

        Returns
        -------
        Prediction
            Each source's probabilities and uncertainties.
        """
        return self.build_prediction(self.classify_stamps(data, draws, seed))

    def predict_held_out(self, data: Dataset) -> tuple[Prediction, Dataset] | None:
        """Look up the cross-validated predictions of a user's scheme for its own training images.

        Parameters
        ----------
        data
            The images to look for.

        Returns
        -------
        tuple or None
            The prediction and the images that have one; None unless every image was trained on and some have.
        """
        rows_by_digest = {digest: row for row, digest in enumerate(self.provenance.digests)}
        rows = {rows_by_digest[d]: i for i, d in enumerate(data.compute_digests()) if d in rows_by_digest}
        if not rows or not self.was_trained_on(data).all():
            return None
        dataset, logits = data[list(rows.values())], self.validation.logits[:, list(rows)].astype(np.float32)
        return replace(self.predict(dataset, draws=1), logits=logits, conformal=None), dataset

    def build_prediction(self, galaxies: GalaxyPrediction) -> Prediction:
        """Summarise the draws of some galaxies.

        Parameters
        ----------
        galaxies
            The result of :meth:`classify_galaxies`.

        Returns
        -------
        Prediction
            Their probabilities, intervals, shift p-values and conformal sets.
        """
        return Prediction(galaxies.logits, self.class_names, galaxies.morphology, self.shift, self.conformal)

    def conformalize(self, data: Any) -> Self:
        """Calibrate the selected scheme's conformal sets, and its error rates, on your own labels.

        Parameters
        ----------
        data
            A labelled :class:`Dataset` or ``(images, labels)``. Galaxies that were trained on are left out.

        Returns
        -------
        SurveyPosterior
            A copy whose held-out set has these galaxies. A class that they lack keeps its present ones.
        """
        dataset = convert_to_dataset(data, self.class_names).select_untargeted()
        dataset = dataset[
            ~self.was_trained_on(dataset) & GalaxyIdentities.from_dataset(dataset).find_first_copies()
        ]
        if not len(dataset):
            raise InputError("all of these galaxies were trained on; calibration needs other, held-out ones")
        labels, (_, association, indices) = (
            dataset.map_labels(self.class_names),
            self.associate_stamps(dataset),
        )
        logits = self.classify_galaxies(association, indices, draws=len(self.validation.logits)).logits
        retained = self.validation.select_galaxies(~np.isin(self.validation.labels, labels))
        validation = concatenate_galaxies(
            [build_validation_set(self.trunk, association, indices, logits, labels, dataset.name), retained]
        )
        scheme = self.scheme_definitions[self.scheme]
        scheme = replace(scheme, validation=validation, provenance=replace(scheme.provenance, digests=[]))
        return replace(
            self,
            scheme_definitions=self.scheme_definitions | {self.scheme: scheme},
            used_galaxies=self.used_galaxies.add_galaxies(dataset, Usage.CONFORMAL),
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
        return self.used_galaxies.match_usages(GalaxyIdentities.from_dataset(data))

    def was_trained_on(self, data: Dataset) -> np.ndarray:
        """Find the images that influenced the weights.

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

    def save(self, path: PathLike) -> None:
        """Write the posterior, with all its schemes, to an HDF5 file.

        Parameters
        ----------
        path
            The file, which is replaced once the new one is complete.
        """
        serialization.write_survey_file(path, self)

    @classmethod
    def from_file(cls, path: PathLike) -> Self:
        """Open a saved posterior.

        Parameters
        ----------
        path
            A file that :meth:`save` wrote.

        Returns
        -------
        SurveyPosterior
            The posterior, with the scheme that was selected when it was saved.
        """
        return cls(**serialization.read_survey_file(path))

    @cached_property
    def _weight_cache(self) -> dict[tuple[int, int], Weights]:
        return {}

    def _get_weights(self, index: int, seed: int) -> Weights:
        if (index, seed) not in self._weight_cache:
            if index == 0:
                self._weight_cache.clear()
            scheme = self.scheme_definitions[self.scheme]
            trunk = (scheme.trunk or self.trunk).sample_weights(index, seed)
            self._weight_cache[index, seed] = trunk | scheme.head.sample_weights(index, seed + 1)
        return self._weight_cache[index, seed]

    @cached_property
    def _pair_draws(self) -> list[Weights]:
        return [self.pair_weights.sample_weights(i, 0) for i in range(2 * self.pair_weights.member_count)]

    def _score_pairs(self, features: np.ndarray, _: np.ndarray) -> np.ndarray:
        def score_block(block: np.ndarray) -> list[np.ndarray]:
            return [expit([compute_pair_logits(weights, block) for weights in self._pair_draws]).mean(0)]

        return map_blocks(score_block, (features,), PAIRS_PER_BLOCK)[0] if len(features) else np.zeros(0)
