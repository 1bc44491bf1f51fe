"""Fits the survey model. Member ``i`` of each ensemble never sees the FIRST galaxies of fold ``i``."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.special import expit

import bnnrg
from bnnrg.detection.islands import BEAM_AREA
from bnnrg.galaxies.association import PairScorer, associate_components
from bnnrg.galaxies.augmentation import build_training_rows
from bnnrg.galaxies.deblending import deblend_islands
from bnnrg.galaxies.ensembles import GaussianEnsemble
from bnnrg.galaxies.models import GalaxyModel, PairModel
from bnnrg.galaxies.networks import compute_pair_logits
from bnnrg.galaxies.stamps import Montage
from bnnrg.storage import write_atomically
from survey_model.catalogues import (
    ALWAYS_TRAINED,
    BEAM_PIXELS,
    COMPACT,
    FOLD_COUNT,
    SCHEMES,
    Cutout,
    read_first_cutouts,
    read_radiogalaxynet_cutouts,
)
from survey_model.examples import build_targets, collect_pair_rows, select_examples
from survey_model.fields import Fields, build_fields

FIELDS_PER_CHUNK, DIFFUSE_STRIDE = 256, 4
MIN_RESOLVED_FLUX = 1.3 * BEAM_AREA * BEAM_PIXELS**2
FIELD_COUNTS = {"MiraBest": 10, "Griese": 5, "RadioGalaxyNET": 2}
"""How many fields are made of each cutout."""
DISTORTION_COUNTS = {"MiraBest": 7, "Griese": 7, "RadioGalaxyNET": 1}
"""How many training rows are made of each galaxy in a field."""
UNCHANGED_DISTORTION_COUNT = 7
PAIR_SETTINGS: dict[str, Any] = {
    "epochs": 15,
    "batch_size": 512,
    "learning_rate": 0.03,
    "h0": 0.03,
    "temperature": 0.3,
}
GALAXY_SETTINGS: dict[str, Any] = {
    "epochs": 9,
    "batch_size": 256,
    "learning_rate": 0.025,
    "h0": 0.03,
    "temperature": 0.4,
}


@dataclass(frozen=True)
class Stages:
    """Keeps each finished stage in ``directory``, so that an interrupted run resumes."""

    directory: Path

    def run_stage[T](self, name: str, compute: Callable[[], T]) -> T:
        """Return the stored result of the stage ``name``, or else that of ``compute``."""
        if (path := self.directory / f"{name}.pickle").exists():
            return pickle.loads(path.read_bytes())
        start_time, result = process_time(), compute()
        with write_atomically(path) as temporary:
            temporary.write_bytes(pickle.dumps(result))
        print(f"{name}: {process_time() - start_time:.0f} CPU seconds", flush=True)
        return result


@dataclass(frozen=True)
class Rows:
    """A model's arguments, and the fold of each row."""

    arrays: list[np.ndarray]
    folds: np.ndarray

    @classmethod
    def from_parts(cls, parts: Sequence[tuple[Sequence[np.ndarray], int]]) -> Rows:
        """Return the rows of all ``parts``, each of which has arrays and their fold."""
        arrays = [np.concatenate(columns) for columns in zip(*(part for part, _ in parts), strict=True)]
        return cls(arrays, np.concatenate([np.full(len(part[0]), fold) for part, fold in parts]))

    def select_training_rows(self, member: int) -> tuple[np.ndarray, ...]:
        """Return the arguments without the fold ``member``."""
        return tuple(array[self.folds != member] for array in self.arrays)


def read_cutouts(data_directory: Path) -> list[Cutout]:
    """Return the cutouts of all three catalogues."""
    return read_first_cutouts(data_directory) + read_radiogalaxynet_cutouts(data_directory)


def iterate_chunks(cutouts: Sequence[Cutout], catalogue: str) -> Iterator[Sequence[Cutout]]:
    """Yield the training cutouts of ``catalogue``, repeated for each field, in chunks of one fold."""
    for fold in ALWAYS_TRAINED, *range(FOLD_COUNT):
        selected = [cutout for cutout in cutouts if (cutout.catalogue, cutout.fold) == (catalogue, fold)]
        yield from batched(selected * FIELD_COUNTS[catalogue], FIELDS_PER_CHUNK, strict=False)


def build_training_fields(cutouts: Sequence[Cutout], catalogues: Sequence[str], seed: int) -> list[Fields]:
    """Return the fields of ``catalogues``."""
    rng, neighbours = (
        np.random.default_rng(seed),
        [cutout for cutout in cutouts if cutout.fold == ALWAYS_TRAINED],
    )
    return [
        build_fields(chunk, rng, neighbours) for name in catalogues for chunk in iterate_chunks(cutouts, name)
    ]


def build_diffuse_fields(cutouts: Sequence[Cutout]) -> list[Fields]:
    """Return the fields that only the pair model uses, which have unrelated diffuse sources."""
    rng = np.random.default_rng(2)
    return [
        build_fields(chunk[::DIFFUSE_STRIDE], rng, has_diffuse_sources=True)
        for name in ("MiraBest", "RadioGalaxyNET")
        for chunk in iterate_chunks(cutouts, name)
    ]


def build_class_fields(cutouts: Sequence[Cutout], pair_weights: GaussianEnsemble) -> list[Fields]:
    """Return the fields that only the class model uses: Griese et al.'s, and RadioGalaxyNET's unchanged."""
    askap = [cutout for cutout in cutouts if cutout.fold == ALWAYS_TRAINED]
    griese = build_training_fields(add_central_owners(cutouts, pair_weights) + askap, ["Griese"], 1)
    return griese + [build_fields(chunk, None) for chunk in batched(askap, FIELDS_PER_CHUNK, strict=False)]


def build_scorer(ensemble: GaussianEnsemble, fold: int) -> PairScorer:
    """Return the pair probabilities at the mean of the member that has not seen ``fold``."""
    weights = ensemble.get_mean_weights(fold % ensemble.member_count)
    return lambda features, _: expit(compute_pair_logits(weights, features))


def collect_all_pairs(fields: list[Fields], ensemble: GaussianEnsemble | None) -> Rows:
    """Return the pairs that association with ``ensemble`` meets; without one, those of the first round."""
    rng = np.random.default_rng(0)
    return Rows.from_parts(
        [
            (collect_pair_rows(f, build_scorer(ensemble, f.fold) if ensemble else None, rng), f.fold)
            for f in fields
        ]
    )


def fit_member(
    model: PairModel | GalaxyModel, rows: Rows, member: int, **settings: float
) -> GaussianEnsemble:
    """Return the iVON fit that leaves out the fold ``member``."""
    data = rows.select_training_rows(member)
    return GaussianEnsemble.from_posterior(
        bnnrg.fit(model, data, "ivon", seed=member, progress=False, **settings)
    )


def fit_ensemble(stages: Stages, name: str, fit: Callable[[int], GaussianEnsemble]) -> GaussianEnsemble:
    """Return the ensemble of ``fit(member)`` for each fold."""
    return GaussianEnsemble.from_members(
        [stages.run_stage(f"{name}-{i}", partial(fit, i)) for i in range(FOLD_COUNT)]
    )


def fit_association(stages: Stages, fields: list[Fields]) -> GaussianEnsemble:
    """Return the pair model. It learns from the groups that a first fit, to single components, merges."""
    first = stages.run_stage(
        "first-pairs",
        lambda: fit_member(PairModel(), collect_all_pairs(fields, None), 0, **PAIR_SETTINGS | {"epochs": 3}),
    )
    rows = stages.run_stage("pair-rows", lambda: collect_all_pairs(fields, first))
    return fit_ensemble(stages, "pairs", partial(fit_member, PairModel(), rows, **PAIR_SETTINGS))


def add_central_owners(cutouts: Sequence[Cutout], pair_weights: GaussianEnsemble) -> list[Cutout]:
    """Return the cutouts whose galaxy has no known extent, with the one that the pair model finds."""
    results = []
    for fold in range(FOLD_COUNT):
        selected = [cutout for cutout in cutouts if cutout.owners is None and cutout.fold == fold]
        montage = Montage(np.array([cutout.snr for cutout in selected], np.float32), BEAM_PIXELS)
        association = associate_components(deblend_islands(montage.islands), build_scorer(pair_weights, fold))
        islands = association.islands
        is_central = np.isin(association.galaxy_indices, montage.select_central_galaxies(association))
        image_indices, pixels = montage.locate_pixels(islands.pixels[is_central[islands.island_indices]])
        for index in np.unique(image_indices):
            cutout, members = selected[index], pixels[image_indices == index]
            owners = np.zeros(cutout.snr.shape, np.int8)
            owners[*members.T] = 1
            # Some FR labels come from sharper images, of galaxies that FIRST shows as points.
            snr = cutout.snr[*members.T].astype(np.float32)
            if cutout.labels[0].classes != COMPACT and snr.sum() < MIN_RESOLVED_FLUX * snr.max():
                continue
            label = replace(cutout.labels[0], size=np.hypot(*np.ptp(members, 0)) / BEAM_PIXELS - 2.5)
            results.append(replace(cutout, owners=ndimage.maximum_filter(owners, 3), labels=[label]))
    return results


def collect_galaxy_rows(fields: list[Fields], pair_weights: GaussianEnsemble) -> Rows:
    """Return distorted views of the labelled galaxies, each as automatic association finds it."""
    rng, parts = np.random.default_rng(0), []
    for chunk in fields:
        association = associate_components(chunk.components, build_scorer(pair_weights, chunk.fold))
        count = UNCHANGED_DISTORTION_COUNT if chunk.is_unchanged else DISTORTION_COUNTS[chunk.catalogue]
        draws = [select_examples(chunk, association, rng) for _ in range(count)]
        galaxies, labels = (
            np.concatenate([g for g, _ in draws]),
            [label for _, part in draws for label in part],
        )
        parts.append((build_training_rows(association, build_targets(galaxies, labels), rng), chunk.fold))
    return Rows.from_parts(parts)


def build_galaxy_model() -> GalaxyModel:
    """Return the model with a head for each shipped scheme."""
    return GalaxyModel(class_counts={name: len(classes) for name, classes in SCHEMES.items()})
