"""Fits a user's classes as a new scheme of a survey posterior, and leaves its other schemes unchanged.

Member ``i`` of the ensemble never sees fold ``i`` of the labels, so one set of fits is both the result and
its cross-validation.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from bnnrg import __version__
from bnnrg.api import fit
from bnnrg.classifier.usage import Usage
from bnnrg.datasets import Dataset
from bnnrg.datasets.dataset import convert_to_dataset
from bnnrg.datasets.identity import GalaxyIdentities
from bnnrg.datasets.splitting import assign_folds
from bnnrg.errors import InputError
from bnnrg.galaxies.augmentation import Targets, build_training_rows
from bnnrg.galaxies.classification import compute_softmax, evaluate_trunk
from bnnrg.galaxies.ensembles import GaussianEnsemble
from bnnrg.galaxies.models import GalaxyModel, HeadModel
from bnnrg.galaxies.networks import TRUNK_LAYERS
from bnnrg.galaxies.posterior import SurveyPosterior
from bnnrg.galaxies.pretrained import pretrained
from bnnrg.galaxies.results import Association
from bnnrg.galaxies.schemes import Scheme, SchemeProvenance
from bnnrg.galaxies.validation import build_validation_set
from bnnrg.galaxies.views import Views
from bnnrg.metrics.conformal import fit_temperature
from bnnrg.settings import check_seed
from bnnrg.storage import PathLike, check_replaceable, open_work_directory, protect_output, write_atomically

MIN_CLASS_COUNT, MAX_LABEL_COUNT = 2, 20_000
MIN_TUNING_COUNT = 200
"""With this many labels, a tuned trunk competes with the shared one."""
HEAD_ROW_COUNT, TUNING_ROW_COUNT = 4096, 16_384
"""The labelled galaxies are distorted until there are at least this many rows."""
HEAD_TEMPERATURE, TUNING_TEMPERATURE = 1.0, 0.03
"""For the labels themselves; all the distortions of one galaxy together count as one label."""
HEAD_UPDATES, TUNING_UPDATES, BATCH_SIZE = 1000, 500, 128
HEAD_PRIOR_GAIN, TUNING_PRIOR_GAIN = 1.0, 0.3
VALIDATION_DRAWS = 8


@dataclass(frozen=True, eq=False)
class LabelledGalaxies:
    """A user's stamps, as the galaxies at their centres."""

    association: Association
    targets: Targets
    """The hosts and bends are the starting posterior's own predictions, so a tuned trunk retains them."""
    labels: np.ndarray
    folds: np.ndarray
    """-1 for a galaxy that every member trains on, and that is never scored."""

    def build_rows(self, min_row_count: int, seed: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the arguments of ``GalaxyModel`` for distortions of all galaxies, and each row's fold."""
        rng, repeat_count = np.random.default_rng(seed), -(-min_row_count // len(self.labels))
        targets, rows = self.targets, np.tile(np.arange(len(self.labels)), repeat_count)
        repeated = Targets(
            targets.galaxy_indices[rows],
            targets.hosts[rows],
            targets.bent[rows],
            [targets.class_masks[0][rows]],
            targets.strengths[rows],
        )
        return build_training_rows(self.association, repeated, rng), self.folds[rows]


def fit_scheme(
    data: Any,
    name: str = "own",
    start: SurveyPosterior | None = None,
    seed: int = 0,
    tune: bool | None = None,
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> SurveyPosterior:
    """Fit your own classes, as a new scheme on the trunk of a survey posterior.

    Parameters
    ----------
    data
        A labelled :class:`Dataset`, such as a set from ``bnnrg cutouts``, or ``(images, labels)``.
    name
        The scheme's name, which ``start`` must not have yet.
    start
        The posterior to extend; by default ``pretrained("survey")``.
    seed
        The same seed gives the same result.
    tune
        Whether to try a tuned trunk, which is kept if its cross-validated NLL is lower. By default it is
        tried with 200 labels or more.
    out
        A file to save the posterior in. Each finished stage is then kept beside it, and the same call
        resumes a fit that was killed.
    overwrite
        Whether ``out`` may replace an existing file.

    Returns
    -------
    SurveyPosterior
        A posterior with the schemes of ``start`` unchanged, and the new one selected.
    """
    check_seed(seed)
    start, dataset = start or pretrained("survey"), convert_to_dataset(data, None)
    _check_labels(dataset, name, start)
    dataset = dataset[GalaxyIdentities.from_dataset(dataset).find_first_copies()]
    path = None if out is None else Path(out)
    tune = len(dataset) >= MIN_TUNING_COUNT if tune is None else tune
    if path:
        check_replaceable(path, overwrite)
    galaxies = _find_galaxies(start, dataset, seed)
    fingerprint = _compute_fingerprint(start, dataset, galaxies, seed)
    with protect_output(path, overwrite), open_work_directory(path, "checkpoint", fingerprint) as directory:
        scheme = _select_scheme(start, dataset, galaxies, seed, tune, directory)
        posterior = replace(
            start,
            scheme_definitions=start.scheme_definitions | {name: scheme},
            scheme=name,
            used_galaxies=start.used_galaxies.add_galaxies(dataset, Usage.TRAINING),
        )
        if path:
            posterior.save(path)
    return posterior


def _compute_fingerprint(
    start: SurveyPosterior, dataset: Dataset, galaxies: LabelledGalaxies, seed: int
) -> str:
    """Return a digest of everything that the stored stages depend on."""
    digest = hashlib.sha256(repr([__version__, int(seed), dataset.class_names, dataset.resolution]).encode())
    arrays = [dataset.images, galaxies.labels, galaxies.folds, galaxies.targets.hosts, galaxies.targets.bent]
    for ensemble in start.pair_weights, start.trunk:
        arrays += [*ensemble.means.values(), *ensemble.scales.values()]
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def _run_stage(path: Path, compute: Callable[[], GaussianEnsemble]) -> GaussianEnsemble:
    """Return the ensemble in ``path``; or, if that is missing or corrupt, compute it and store it there."""
    # Corrupt bytes raise the errors of zipfile and of NumPy's header parser.
    with suppress(Exception), path.open("rb") as file, np.load(file) as arrays:
        return GaussianEnsemble(*({site: arrays[site][index] for site in arrays} for index in range(2)))
    ensemble = compute()
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as output:
        np.savez(output, **{site: [mean, ensemble.scales[site]] for site, mean in ensemble.means.items()})
    return ensemble


def _select_scheme(
    start: SurveyPosterior,
    dataset: Dataset,
    galaxies: LabelledGalaxies,
    seed: int,
    tune: bool,
    directory: Path,
) -> Scheme:
    """Return the calibrated scheme, on the shared or a tuned trunk, with the lower cross-validated NLL."""
    heads = _run_stage(directory / "heads.npz", lambda: _fit_heads(start.trunk, galaxies, seed))
    candidates: list[tuple[GaussianEnsemble, GaussianEnsemble | None]] = [(heads, None)]
    if tune:
        candidates.append(_tune_trunk(start.trunk, heads, galaxies, seed, directory))

    is_scored, warnings = galaxies.folds >= 0, []
    if count := np.sum(start.was_trained_on(dataset)):
        warnings.append(f"The trunk was trained on {count} of these galaxies, so the scores may be too good.")
    digests = np.array(dataset.compute_digests())[is_scored].tolist()
    provenance = SchemeProvenance(dataset.name, None, seed, digests, warnings)
    labels, schemes = galaxies.labels[is_scored], []
    for head, trunk in candidates:
        # One factor on the logits makes the held-out predictions as confident as they are accurate.
        logits = _validate_scheme(start, dataset, galaxies, head, trunk, provenance).validation.logits
        calibrated = head.scale_weights(1 / fit_temperature(logits, labels))
        schemes.append(_validate_scheme(start, dataset, galaxies, calibrated, trunk, provenance))
    return max(
        schemes, key=lambda scheme: np.log(scheme.validation.probs[np.arange(len(labels)), labels]).sum()
    )


def _check_labels(dataset: Dataset, name: str, start: SurveyPosterior) -> None:
    if name in start.schemes:
        raise InputError(f"the posterior already has a scheme {name!r}; choose another name")
    if len(dataset) > MAX_LABEL_COUNT:
        raise InputError(f"{dataset.name} has {len(dataset):,} images, but the limit is {MAX_LABEL_COUNT:,}")
    counts = np.bincount(dataset.get_labels(), minlength=len(dataset.class_names))
    if len(counts) < 2 or counts.min() < MIN_CLASS_COUNT:
        found = ", ".join(
            f"{count} of {label}" for label, count in zip(dataset.class_names, counts, strict=True)
        )
        raise InputError(
            f"a scheme needs 2 classes or more, with {MIN_CLASS_COUNT} galaxies each; found {found}"
        )


def _find_galaxies(start: SurveyPosterior, dataset: Dataset, seed: int) -> LabelledGalaxies:
    _, association, indices = start.associate_stamps(dataset)
    prediction = start.classify_galaxies(association, indices, draws=start.trunk.member_count)
    labels, bent = dataset.get_labels(), np.round(2 * prediction.bent_probabilities - 1)
    mask = labels[:, None] == np.arange(len(dataset.class_names))
    fold_count = min(start.trunk.member_count, len(dataset.select_untargeted()))
    targets = Targets(indices, prediction.positions, bent, [mask], np.full(len(labels), 0.7))
    return LabelledGalaxies(association, targets, labels, assign_folds(dataset, fold_count, seed))


def _fit_rows(model: Any, arrays: list[np.ndarray], update_count: int, **settings: Any) -> GaussianEnsemble:
    epochs = -(-update_count * BATCH_SIZE // len(arrays[0]))
    posterior = fit(
        model, tuple(arrays), "ivon", epochs=epochs, batch_size=BATCH_SIZE, progress=False, **settings
    )
    return GaussianEnsemble.from_posterior(posterior)


def _fit_heads(trunk: GaussianEnsemble, galaxies: LabelledGalaxies, seed: int) -> GaussianEnsemble:
    (arrays, folds), members = galaxies.build_rows(HEAD_ROW_COUNT, seed), np.arange(trunk.member_count)
    views = Views(*(array.astype(np.float32) for array in arrays[:4]))
    outputs = [evaluate_trunk(trunk.get_mean_weights(member), views) for member in members]
    features = np.stack([output.features for output in outputs], 1)
    priors = np.stack([compute_softmax(output.anchor_logits, 1) for output in outputs], 1)
    model = HeadModel(class_count=arrays[-1].shape[1], member_count=len(members), prior_gain=HEAD_PRIOR_GAIN)
    heads = _fit_rows(
        model,
        [features, priors, (folds[:, None] != members).astype(np.float32), arrays[-1]],
        HEAD_UPDATES,
        temperature=HEAD_TEMPERATURE * len(folds) / len(galaxies.labels),
        learning_rate=0.05,
        h0=0.5,
        max_step=0.5,
        seed=seed,
    )
    return GaussianEnsemble.from_members([heads.select_layers({name: "head"}) for name in model.layers])


def _tune_trunk(
    trunk: GaussianEnsemble, heads: GaussianEnsemble, galaxies: LabelledGalaxies, seed: int, directory: Path
) -> tuple[GaussianEnsemble, GaussianEnsemble]:
    get_rows = cache(partial(galaxies.build_rows, TUNING_ROW_COUNT, seed))

    def tune_member(member: int) -> GaussianEnsemble:
        arrays, folds = get_rows()
        weights = trunk.get_mean_weights(member) | heads.select_layers({"head": "head.own"}).get_mean_weights(
            member
        )
        model = GalaxyModel(
            class_counts={"own": arrays[-1].shape[1]}, prior_means=weights, prior_gain=TUNING_PRIOR_GAIN
        )
        temperature = TUNING_TEMPERATURE * len(folds) / len(galaxies.labels)
        rows = [array[folds != member] for array in arrays]
        return _fit_rows(model, rows, TUNING_UPDATES, temperature=temperature, seed=seed + member)

    members = [
        _run_stage(directory / f"member{member}.npz", partial(tune_member, member))
        for member in range(trunk.member_count)
    ]
    tuned = GaussianEnsemble.from_members(members)
    return tuned.select_layers({"head.own": "head"}), tuned.select_layers(
        {name: name for name in TRUNK_LAYERS}
    )


def _validate_scheme(
    start: SurveyPosterior,
    dataset: Dataset,
    galaxies: LabelledGalaxies,
    head: GaussianEnsemble,
    trunk: GaussianEnsemble | None,
    provenance: SchemeProvenance,
) -> Scheme:
    """Return the scheme, with each galaxy predicted by the member that has not seen it."""
    association, indices, is_scored = (
        galaxies.association,
        galaxies.targets.galaxy_indices,
        galaxies.folds >= 0,
    )
    logits = np.zeros((VALIDATION_DRAWS, len(indices), len(dataset.class_names)), np.float32)
    validation = build_validation_set(
        start.trunk,
        association,
        indices[is_scored],
        logits[:, is_scored],
        galaxies.labels[is_scored],
        dataset.name,
    )
    counts = tuple(np.bincount(galaxies.labels, minlength=len(dataset.class_names)))
    scheme = Scheme(dataset.class_names, counts, head, validation, trunk, provenance)
    posterior = replace(start, scheme_definitions={"own": scheme}, scheme="own")
    for member in np.unique(galaxies.folds[is_scored]):
        rows = galaxies.folds == member
        held_out = posterior.select_member(member)
        logits[:, rows] = held_out.classify_galaxies(
            association, indices[rows], draws=VALIDATION_DRAWS
        ).logits
    return replace(scheme, validation=replace(validation, logits=logits[:, is_scored]))
