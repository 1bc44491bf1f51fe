"""Cross-validated scores on FIRST galaxies, with automatic association."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from scipy import ndimage
from scipy.spatial import KDTree
from scipy.special import softmax

from bnnrg.detection.noise_map import compute_snr_image
from bnnrg.galaxies.posterior import SurveyPosterior
from bnnrg.galaxies.results import GalaxyPrediction
from bnnrg.galaxies.stamps import select_nearest_galaxies
from bnnrg.images.preprocessing import BEAM_ARCSEC, FWHM_PER_SIGMA, PIXEL_ARCSEC
from bnnrg.images.sphere import compute_unit_vectors
from survey_model.assembly import HeldOutGalaxies, iterate_held_out
from survey_model.catalogues import BEAM_PIXELS, SCHEMES, Cutout, compute_member_radius

COMPLETE_FRACTION = 0.9
UNRELATED_COUNT, UNRELATED_RANGE = 10, 75
"""Each true host has this many unrelated candidates, within this many pixels along each axis."""
WIDE_BEAM_ARCSEC, MIN_SIZE_ARCSEC = 12.0, 60.0


def compute_probs(prediction: GalaxyPrediction) -> np.ndarray:
    """Return the predictive mean (galaxy, class)."""
    return softmax(prediction.logits, -1).mean(0)


def classify_detected(
    held_out: HeldOutGalaxies, galaxy_indices: np.ndarray, hosts: np.ndarray | None = None
) -> GalaxyPrediction:
    """Return the prediction of ``galaxy_indices``. An undetected galaxy, -1, gets a wrong guess."""
    prediction = held_out.posterior.classify_galaxies(held_out.association, galaxy_indices.clip(0), hosts)
    rows = np.flatnonzero(galaxy_indices < 0)
    prediction.logits[:, rows] = 0
    prediction.logits[:, rows, get_class_indices(held_out)[rows].clip(max=2)] = -1e-3
    prediction.bent_probabilities[rows], prediction.host_indices[rows] = 0, -1
    prediction.positions[rows] = np.inf
    return prediction


def format_fr_scores(probs: np.ndarray, labels: np.ndarray) -> str:
    """Return the error and the NLL of FRI against FRII, on the galaxies with one of those ``labels``."""
    rows = np.flatnonzero(labels < 2)
    true_probs = probs[rows, labels[rows]] / probs[rows, :2].sum(1)
    error, nll = np.mean(true_probs < 0.5), -np.log(true_probs).mean()
    return f"FRI or FRII error {error:.1%}, NLL {nll:.3f} ({len(rows)})"


def get_class_indices(held_out: HeldOutGalaxies) -> np.ndarray:
    """Return each label's index in the default scheme, or 3 for a bent galaxy with no FR class."""
    classes = [label.classes["default"] for label in held_out.labels]
    return np.array([SCHEMES["default"].index(names[0]) if len(names) == 1 else 3 for names in classes])


def score_components(posterior: SurveyPosterior, cutouts: Sequence[Cutout], data_directory: Path) -> None:
    """Print the scores of MiraBest's galaxies from the rows of the FIRST catalogue."""
    table = Table.read(data_directory / "first_components.csv")
    tree = KDTree(compute_unit_vectors(table["RA"], table["DEC"]))
    brightest_rows, all_rows = [], []
    for held_out in iterate_held_out(posterior, cutouts, "MiraBest"):
        association, islands = held_out.association, held_out.association.islands
        pixel_tree, pixel_galaxies = (
            KDTree(islands.pixels),
            association.galaxy_indices[islands.island_indices],
        )
        galaxies = np.arange(association.galaxy_count)
        probs = compute_probs(held_out.posterior.classify_galaxies(association, galaxies))
        for cutout, host, label in zip(
            held_out.cutouts, held_out.hosts, get_class_indices(held_out), strict=True
        ):
            rows = table[tree.query_ball_point(compute_unit_vectors(*cutout.position), np.radians(0.08))]
            wcs = _read_wcs(data_directory / "first_training" / cutout.name)
            offsets = (
                np.stack(wcs.world_to_pixel_values(rows["RA"], rows["DEC"])[::-1], 1) - cutout.labels[0].host
            )
            is_member = np.hypot(*offsets.T) < compute_member_radius(cutout.labels[0].size) * BEAM_PIXELS
            if is_member.any():
                found = pixel_galaxies[pixel_tree.query(host + offsets[is_member])[1]]
                fluxes, main = np.asarray(rows["Fint"][is_member]), found[np.argmax(rows["Fpeak"][is_member])]
                brightest_rows.append((probs[main], label, fluxes[found == main].sum() / fluxes.sum()))
                all_rows += [(probs[galaxy], label) for galaxy in found]
    probs, labels, fractions = map(np.array, zip(*brightest_rows, strict=True))
    is_complete = fractions >= COMPLETE_FRACTION
    print(f"MiraBest, from the brightest row: {format_fr_scores(probs, labels)}")
    print(f"  from every row: {format_fr_scores(*map(np.array, zip(*all_rows, strict=True)))}")
    print(
        f"  complete {is_complete.mean():.1%}; "
        f"and rightly classed {np.mean(is_complete & (probs.argmax(1) == labels)):.1%}"
    )


def _read_wcs(path: Path) -> WCS:
    header = fits.getheader(path, 1)
    return WCS(
        {
            key: header[key]
            for axis in "12"
            for key in (f"{n}{axis}" for n in ("CTYPE", "CRVAL", "CRPIX", "CDELT"))
        }
    )


def score_hosts(posterior: SurveyPosterior, cutouts: Sequence[Cutout], _: Path) -> None:
    """Print the scores with candidate hosts, and the host's position without them.

    The model never sees where a cutout's centre is, so the result is the same for a shifted cutout.
    """
    rng, parts = np.random.default_rng(0), []
    for held_out in iterate_held_out(posterior, cutouts, "MiraBest"):
        association, hosts = held_out.association, held_out.hosts
        unrelated = hosts[:, None] + rng.uniform(
            -UNRELATED_RANGE, UNRELATED_RANGE, (len(hosts), UNRELATED_COUNT, 2)
        )
        galaxies = select_nearest_galaxies(association, held_out.owners, hosts)
        alone = classify_detected(held_out, galaxies)
        matched = classify_detected(held_out, galaxies, np.concatenate([hosts, *unrelated]))
        errors = np.hypot(*(alone.positions - hosts).T)
        is_right, is_covered = (
            matched.host_indices == np.arange(len(hosts)),
            errors < alone.position_errors * BEAM_PIXELS,
        )
        parts.append((compute_probs(matched), get_class_indices(held_out), is_right, errors, is_covered))
    probs, labels, is_right, errors, is_covered = map(np.concatenate, zip(*parts, strict=True))
    median, high = np.percentile(errors * PIXEL_ARCSEC, [50, 90])
    print(f"MiraBest, with hosts: {format_fr_scores(probs, labels)}; right host {is_right.mean():.1%}")
    print(
        f"  from the radio alone: median {median:.2f}, 90th percentile {high:.1f} arcsec; "
        f"{is_covered.mean():.0%} covered"
    )


def score_griese(posterior: SurveyPosterior, cutouts: Sequence[Cutout], _: Path) -> None:
    """Print the scores on the galaxies of Griese et al. that are not in MiraBest."""
    parts = []
    for held_out in iterate_held_out(posterior, cutouts, "Griese"):
        prediction = classify_detected(held_out, held_out.galaxy_indices)
        parts.append((compute_probs(prediction), prediction.bent_probabilities, get_class_indices(held_out)))
    probs, bent, labels = map(np.concatenate, zip(*parts, strict=True))
    error = np.mean(np.where(bent > 0.5, 3, probs.argmax(1)) != labels)
    print(f"Griese et al.: {format_fr_scores(probs, labels)}; four classes {error:.1%} ({len(labels)})")


def score_wider_beam(posterior: SurveyPosterior, cutouts: Sequence[Cutout], _: Path) -> None:
    """Print how many large MiraBest galaxies keep their class when they are smoothed to a wider beam."""
    large = [
        c for c in cutouts if c.catalogue == "MiraBest" and c.labels[0].size * BEAM_ARCSEC > MIN_SIZE_ARCSEC
    ]
    wide_pixels = WIDE_BEAM_ARCSEC / PIXEL_ARCSEC
    sigma = np.sqrt(wide_pixels**2 - BEAM_PIXELS**2) / FWHM_PER_SIGMA
    images = (ndimage.gaussian_filter(cutout.snr.astype(np.float32), sigma) for cutout in large)
    smoothed = [
        replace(cutout, snr=np.nan_to_num(compute_snr_image(image, np.eye(2) / wide_pixels)))
        for cutout, image in zip(large, images, strict=True)
    ]
    before, after = (
        np.concatenate(
            [
                compute_probs(classify_detected(part, part.galaxy_indices)).argmax(1)
                for part in iterate_held_out(posterior, selected, "MiraBest", beam_pixels)
            ]
        )
        for selected, beam_pixels in ((large, BEAM_PIXELS), (smoothed, wide_pixels))
    )
    print(
        f"Same class at a beam of {WIDE_BEAM_ARCSEC:g} arcsec: {np.mean(before == after):.1%} ({len(before)})"
    )
