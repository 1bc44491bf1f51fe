"""Builds the posterior from the fitted weights, with its held-out sets, shift detector and used galaxies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bnnrg.classifier.usage import Usage, UsedGalaxies
from bnnrg.datasets import Dataset
from bnnrg.galaxies.deblending import Components
from bnnrg.galaxies.ensembles import GaussianEnsemble
from bnnrg.galaxies.networks import FEATURE_COUNT, TRUNK_LAYERS
from bnnrg.galaxies.pair_features import find_group_maxima
from bnnrg.galaxies.posterior import SurveyPosterior
from bnnrg.galaxies.results import Association, concatenate_galaxies
from bnnrg.galaxies.schemes import Scheme, SchemeProvenance, ValidationSet
from bnnrg.galaxies.shift import OutlierDetector
from bnnrg.galaxies.stamps import Montage
from bnnrg.galaxies.validation import build_validation_set
from bnnrg.galaxies.variants import build_variants
from bnnrg.galaxies.views import MORPHOLOGY_FEATURES
from survey_model.catalogues import BEAM_PIXELS, FOLD_COUNT, NEVER_TRAINED, SCHEMES, Cutout, Label
from survey_model.training import Rows

SHIFT_REFERENCE_COUNT = 4000
DATA_NAME = "MiraBest, Griese et al. and RadioGalaxyNET"


@dataclass(frozen=True, eq=False)
class HeldOutGalaxies:
    """Unchanged cutouts of one catalogue and fold, associated by weights that have not seen them."""

    posterior: SurveyPosterior
    cutouts: Sequence[Cutout]
    montage: Montage
    association: Association
    galaxy_indices: np.ndarray
    """The galaxy that holds each label's brightest component, or else the central one."""
    labels: list[Label]
    cutout_indices: np.ndarray
    owners: np.ndarray
    """(component,): the index of its label, or -1."""

    @property
    def hosts(self) -> np.ndarray:
        """Each label's host, in the montage's plane."""
        return np.array([label.host for label in self.labels]) + self.montage.get_origins(self.cutout_indices)


def iterate_held_out(
    posterior: SurveyPosterior, cutouts: Sequence[Cutout], catalogue: str, beam_pixels: float = BEAM_PIXELS
) -> Iterator[HeldOutGalaxies]:
    """Yield the held-out galaxies of ``catalogue``, fold by fold."""
    for fold in NEVER_TRAINED, *range(FOLD_COUNT):
        if not (
            selected := [cutout for cutout in cutouts if (cutout.catalogue, cutout.fold) == (catalogue, fold)]
        ):
            continue
        held_out = posterior if fold == NEVER_TRAINED else posterior.select_member(fold)
        montage = Montage(np.array([cutout.snr for cutout in selected], np.float32), beam_pixels)
        association = held_out.associate_islands(montage.islands)
        cutout_indices = np.repeat(np.arange(len(selected)), [len(cutout.labels) for cutout in selected])
        labels = [label for cutout in selected for label in cutout.labels]
        peaks, owners = _find_owners(selected, montage, association.components, cutout_indices)
        if selected[0].owners is None:
            galaxies = montage.select_central_galaxies(association)
        else:
            brightest = find_group_maxima(peaks, owners + 1, len(labels) + 1)[1:]
            galaxies = np.where(brightest >= 0, association.galaxy_indices[brightest], -1)
        yield HeldOutGalaxies(
            held_out, selected, montage, association, galaxies, labels, cutout_indices, owners
        )


def _find_owners(
    cutouts: Sequence[Cutout], montage: Montage, components: Components, cutout_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each component's peak, and the label that owns that pixel or -1."""
    islands = components.islands
    brightest = find_group_maxima(islands.snr, islands.island_indices, len(islands))
    if cutouts[0].owners is None:
        return islands.snr[brightest], np.full(len(islands), -1)
    images, pixels = montage.locate_pixels(islands.pixels[brightest])
    owners = np.array([cutout.owners for cutout in cutouts])[images, *pixels.T].astype(int)
    return islands.snr[brightest], np.where(
        owners > 0, np.searchsorted(cutout_indices, images) + owners - 1, -1
    )


def build_posterior(pair_weights: GaussianEnsemble, weights: GaussianEnsemble, rows: Rows) -> SurveyPosterior:
    """Return the posterior of these fits to ``rows``, with no held-out galaxies yet."""
    schemes = {}
    for (name, class_names), masks in zip(SCHEMES.items(), rows.arrays[-len(SCHEMES) :], strict=True):
        logits, none = np.zeros((1, 0, len(class_names))), np.zeros(0, int)
        empty = ValidationSet(logits, none, none, none, none, np.zeros((0, FEATURE_COUNT)))
        # A partial label counts towards the classes that it allows, in the proportions of the full labels.
        shares = masks * masks[masks.sum(1) == 1].mean(0)
        counts = (shares / shares.sum(1, keepdims=True))[~masks.all(1)].sum(0).round().astype(int)
        schemes[name] = Scheme(
            class_names,
            tuple(counts),
            weights.select_layers({f"head.{name}": "head"}),
            empty,
            None,
            SchemeProvenance(DATA_NAME, "mirabest"),
        )
    reference = np.random.default_rng(0).choice(
        rows.arrays[0][:, -len(MORPHOLOGY_FEATURES) :], SHIFT_REFERENCE_COUNT, False
    )
    galaxies, others = np.split(reference.astype(np.float32), 2)
    return SurveyPosterior(
        pair_weights=pair_weights,
        trunk=weights.select_layers({name: name for name in TRUNK_LAYERS}),
        scheme_definitions=schemes,
        shift=OutlierDetector(galaxies, others, MORPHOLOGY_FEATURES),
    )


def add_validation_sets(posterior: SurveyPosterior, cutouts: Sequence[Cutout]) -> SurveyPosterior:
    """Return ``posterior`` with the held-out predictions of every galaxy that has one class in a scheme."""
    parts: dict[str, list[ValidationSet]] = {name: [] for name in SCHEMES}
    for catalogue in "MiraBest", "Griese", "RadioGalaxyNET":
        for held_out in iterate_held_out(posterior, cutouts, catalogue):
            for name, class_names in SCHEMES.items():
                classes = [label.classes.get(name, ()) for label in held_out.labels]
                rows = np.flatnonzero(
                    [len(allowed) == 1 for allowed in classes] & (held_out.galaxy_indices >= 0)
                )
                if not len(rows):
                    continue
                association, galaxies = held_out.association, held_out.galaxy_indices[rows]
                logits = (
                    held_out.posterior.select_scheme(name)
                    .classify_galaxies(association, galaxies, draws=20)
                    .logits
                )
                labels = np.array([class_names.index(classes[row][0]) for row in rows])
                parts[name].append(
                    build_validation_set(posterior.trunk, association, galaxies, logits, labels, catalogue)
                )
    schemes = {
        name: replace(scheme, validation=concatenate_galaxies(parts[name]))
        for name, scheme in posterior.scheme_definitions.items()
    }
    return replace(posterior, scheme_definitions=schemes)


def calibrate_shift(posterior: SurveyPosterior, cutouts: Sequence[Cutout]) -> SurveyPosterior:
    """Return ``posterior`` with shift p-values that are uniform on the unchanged FIRST galaxies."""
    parts = [
        build_variants(held_out.association, held_out.galaxy_indices[held_out.galaxy_indices >= 0])
        for catalogue in ("MiraBest", "Griese")
        for held_out in iterate_held_out(posterior, cutouts, catalogue)
    ]
    galaxies = np.concatenate([part.views.images[:, -len(MORPHOLOGY_FEATURES) :] for part in parts])
    shift = replace(posterior.shift, galaxies=galaxies, twins=posterior.shift.twins[: len(galaxies)])
    return replace(posterior, shift=shift)


def record_used_galaxies(cutouts: Sequence[Cutout]) -> UsedGalaxies:
    """Return the identities of the FIRST galaxies, from stamps like MiraBest's."""
    first = [cutout for cutout in cutouts if cutout.fold >= 0]
    snr = np.array([cutout.snr[75:225, 75:225] for cutout in first], np.float32)
    stamps = (255 * snr * (snr > 3) / snr.max((1, 2), keepdims=True).clip(3)).astype(np.uint8)
    dataset = Dataset(stamps, positions=np.array([cutout.position for cutout in first]))
    return UsedGalaxies().add_galaxies(dataset, Usage.TRAINING)
