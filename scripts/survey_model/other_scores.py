"""Scores of the whole ensemble, on data that none of its members was trained on."""

from pathlib import Path

import h5py
import numpy as np
from astropy.table import vstack

import bnnrg
from bnnrg.detection.islands import find_islands
from bnnrg.galaxies.pair_features import find_group_maxima
from bnnrg.galaxies.posterior import SurveyPosterior
from bnnrg.galaxies.stamps import Montage
from bnnrg.images.preprocessing import Resolution
from survey_model.catalogues import ASKAP_BEAM_PIXELS, BEAM_PIXELS, read_radiogalaxynet_fields
from survey_model.fields import MAX_POINT_COUNT, SIDE, sample_noise, simulate_points
from survey_model.first_scores import compute_probs, format_fr_scores

POINT_FIELD_COUNT, CONFIDENT_PROBABILITY = 40, 0.8
COCO_CATEGORIES = {"FRII": 1, "FRI": 2, "FRX": 3, "R": 4}
BOX_OFFSET = -1.5
"""RadioGalaxyNET's boxes are displaced from its pixels by this much."""
LOTSS_RESOLUTION = Resolution(pixel_arcsec=1.5, beam_arcsec=6.0)


def score_point_sources(posterior: SurveyPosterior, _: Path) -> None:
    """Print how many simulated, unrelated compact sources are in a galaxy that is called compact."""
    rng = np.random.default_rng(2027)
    for count in 15, 45, MAX_POINT_COUNT:
        fields = [
            simulate_points(rng, count) for _ in range(POINT_FIELD_COUNT * MAX_POINT_COUNT // count // 2)
        ]
        montage = Montage(np.array([image + sample_noise(rng) for image, *_ in fields]), BEAM_PIXELS)
        association = posterior.associate_islands(montage.islands)
        prediction = posterior.classify_galaxies(association, np.arange(association.galaxy_count))
        is_compact = compute_probs(prediction).argmax(1) == posterior.class_names.index("compact")
        print(
            f"Simulated, a source in {(SIDE / BEAM_PIXELS) ** 2 / count:.0f} square beams: called compact "
            f"{is_compact[association.galaxy_indices].mean():.1%} of components, "
            f"{is_compact.mean():.1%} of galaxies"
        )


def score_radiogalaxynet(posterior: SurveyPosterior, data_directory: Path) -> None:
    """Print COCO's box AP on RadioGalaxyNET's validation fields. It needs the package pycocotools."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    posterior, detections = posterior.select_scheme("radiogalaxynet"), []
    for record, snr, _ in read_radiogalaxynet_fields(data_directory, "val"):
        association = posterior.associate_islands(find_islands(snr, np.eye(2) / ASKAP_BEAM_PIXELS))
        count, islands = association.galaxy_count, association.islands
        probs = compute_probs(posterior.classify_galaxies(association, np.arange(count), draws=10))
        galaxies = association.galaxy_indices[islands.island_indices]
        low, high = (
            np.stack(
                [
                    values[find_group_maxima(sign * values, galaxies, count)]
                    for values in islands.pixels.T[::-1]
                ],
                1,
            )
            for sign in (-1, 1)
        )
        boxes = np.hstack([low + BOX_OFFSET, high - low + 1]).tolist()
        for name, category in COCO_CATEGORIES.items():
            scores = probs[:, posterior.class_names.index(name)] * association.probabilities
            detections += [
                {
                    "image_id": record["id"],
                    "category_id": category,
                    "bbox": boxes[i],
                    "score": float(scores[i]),
                }
                for i in np.flatnonzero(scores > 0.002)
            ]
    truth = COCO(data_directory / "RadioGalaxyNET" / "annotations" / "val.json")
    truth.dataset.setdefault("info", {})
    evaluation = COCOeval(truth, truth.loadRes(detections), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    print(f"RadioGalaxyNET box AP: {100 * evaluation.stats[0]:.1f}")


def score_vlass_epochs(posterior: SurveyPosterior, data_directory: Path) -> None:
    """Print how often two epochs of one position disagree."""
    first, second = (
        bnnrg.classify(
            sorted((data_directory / "vlass_epochs").glob(f"*epoch{epoch}*")),
            posterior=posterior,
            progress=False,
        )
        for epoch in (1, 2)
    )
    both = vstack([first, second], metadata_conflicts="silent")
    probs, low, high = (
        np.array([both[f"bnn_p_{name}{suffix}"] for name in posterior.class_names]).T.reshape(
            2, len(first), -1
        )
        for suffix in ("", "_low", "_high")
    )
    is_valid = np.isfinite(probs).all((0, 2))
    differs = (probs[0].argmax(1) != probs[1].argmax(1)) & (probs.max(2) > CONFIDENT_PROBABILITY).all(0)
    is_disjoint = (low.max(0) > high.min(0) + 0.01).any(1)
    print(
        f"VLASS, of {is_valid.sum()} positions: {differs.sum()} confidently differ, "
        f"{is_disjoint.sum()} have disjoint intervals"
    )


def score_lotss(posterior: SurveyPosterior, data_directory: Path) -> None:
    """Print the scores on the LoTSS stand-in, a catalogue that was left out of training."""
    with h5py.File(data_directory / "lotss_dr1.h5") as file:
        labels, images = file["labels"][()], file["images"][()]
    prediction = posterior.predict(bnnrg.Dataset(images[labels >= 0], resolution=LOTSS_RESOLUTION))
    labels = labels[labels >= 0]
    sets = prediction.sets()
    print(
        f"LoTSS stand-in: {format_fr_scores(prediction.probs, labels)}; "
        f"three classes {np.mean(prediction.labels != labels):.1%}"
    )
    print(
        f"  95% sets cover {sets[np.arange(len(labels)), labels].mean():.1%}, "
        f"with {sets.sum(1).mean():.2f} classes"
    )


def score_mirabest_test(posterior: SurveyPosterior, _: Path) -> None:
    """Print the scores on the stamps of MiraBest's test galaxies."""
    test = bnnrg.datasets.mirabest().test
    prediction, labels = posterior.predict(test), test.get_labels()
    print(
        f"MiraBest's test stamps: {format_fr_scores(prediction.probs, labels)}; "
        f"three classes {np.mean(prediction.labels != labels):.1%}"
    )
