"""Measure the pretrained posterior's detection of distribution shift, as AUROC against MiraBest's test set.

    BNNRG_DATA=/path/to/data python scripts/evaluate_shift.py [FIGURE.png]

The directory must contain the two substitute sets, and ``first_fits``: raw cutouts of training galaxies.
"""

import os
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from scipy import ndimage

import bnnrg
from bnnrg.classifier.shift import FLAG_LEVEL, ShiftDetector
from bnnrg.datasets.shifted import SUBSTITUTE_SET_NAMES, load_stand_ins, resize_to_stamps
from bnnrg.images.preprocessing import BEAM_ARCSEC, FWHM_PER_SIGMA, PIXEL_ARCSEC, estimate_noise, preprocess
from bnnrg.metrics import auroc
from bnnrg.reports.pages import render_png
from bnnrg.reports.style import COLOURS, create_panels

LOFAR_PIXEL_ARCSEC, LOFAR_IMAGE_SIZE = 1.5, 95
PLOTTED_SET_NAMES = *SUBSTITUTE_SET_NAMES.values(), 'FIRST smoothed to a 15" beam', "Simulated point sources"
rng = np.random.default_rng(1)


def convert_to_sigma(fwhm_arcsec: float) -> float:
    """Return the standard deviation, in FIRST pixels, of a Gaussian with this FWHM."""
    return fwhm_arcsec / PIXEL_ARCSEC / FWHM_PER_SIGMA


def smooth_to_beam(cutout: np.ndarray, beam_arcsec: float) -> np.ndarray:
    """Return a FIRST cutout smoothed to a beam with an FWHM of ``beam_arcsec``."""
    return ndimage.gaussian_filter(cutout, convert_to_sigma(np.sqrt(beam_arcsec**2 - BEAM_ARCSEC**2)))


def extract_noise(cutout: np.ndarray) -> np.ndarray:
    """Return the cutout with its corners rolled to the centre, and pixels beyond 4 sigma set to 0."""
    corners = np.roll(cutout, len(cutout) // 2, (0, 1))
    return np.where(np.abs(corners) > 4 * estimate_noise(cutout), 0, corners)


def simulate_point_source(cutout: np.ndarray) -> np.ndarray:
    """Return the cutout's noise plus a central point source with an SNR from 10 to 1000."""
    offsets = np.arange(len(cutout)) - (len(cutout) - 1) / 2
    y_profile, x_profile = (
        np.exp(-((offsets - rng.normal(0, 0.5)) ** 2) / (2 * convert_to_sigma(BEAM_ARCSEC) ** 2))
        for _ in "yx"
    )
    source = np.outer(y_profile, x_profile) * estimate_noise(cutout) * 10 ** rng.uniform(1, 3)
    return extract_noise(cutout) + source


def scale_emission(cutout: np.ndarray, factor: float) -> np.ndarray:
    """Return the cutout with its emission multiplied by ``factor``, at an unchanged noise level."""
    if factor < 1:
        return factor * cutout + np.sqrt(1 - factor**2) * extract_noise(cutout)
    smoothed = ndimage.gaussian_filter(cutout, 1)
    islands, _ = ndimage.label(smoothed > 2 * estimate_noise(smoothed))
    is_emission = np.isin(islands, islands[cutout > 6 * estimate_noise(cutout)]) & (islands > 0)
    return cutout * (1 + (factor - 1) * ndimage.gaussian_filter(is_emission.astype(np.float32), 1))


def degrade_to_lofar_format(stamps: np.ndarray) -> np.ndarray:
    """Return ``stamps`` cropped and resampled to the LoTSS set's grid, and converted back to stamps."""
    enlarged = np.array([ndimage.zoom(stamp, PIXEL_ARCSEC / LOFAR_PIXEL_ARCSEC, order=1) for stamp in stamps])
    crop = slice(start := (enlarged.shape[1] - LOFAR_IMAGE_SIZE) // 2, start + LOFAR_IMAGE_SIZE)
    return resize_to_stamps(enlarged[:, crop, crop], LOFAR_PIXEL_ARCSEC)


def plot_roc_curve(axis: Any, reference: np.ndarray, shifted_scores: np.ndarray, name: str) -> None:
    """Plot the ROC curve that separates ``shifted_scores`` from the ``reference`` scores."""
    thresholds = np.unique([*reference, *shifted_scores, np.inf])[:, None]
    curve = (100 * np.mean(scores >= thresholds, 1) for scores in (reference, shifted_scores))
    axis.plot(*curve, color=COLOURS[PLOTTED_SET_NAMES.index(name)], label=name, clip_on=False)
    axis.set(xlabel="MiraBest test galaxies flagged (%)", xlim=(0, 100), ylim=(0, 100))


def main() -> None:
    """Print a Markdown table of scores, and write the ROC figure if a path is given."""
    data, posterior = bnnrg.datasets.mirabest(), bnnrg.pretrained()
    paths = sorted((Path(os.environ["BNNRG_DATA"]) / "first_fits").glob("*.fits"))
    with warnings.catch_warnings(action="ignore"):
        cutouts = [np.nan_to_num(fits.getdata(path).astype(np.float32)) for path in paths]
    # Transformed galaxies are scored by a detector that was fitted without their originals.
    other_images = [
        split.images[~np.isin(split.ids, [path.stem for path in paths])]
        for split in (data.train, data.validation)
    ]
    held_out_posterior = replace(posterior, shift=ShiftDetector.from_stamps(*other_images))
    transforms: dict[str, Any] = {
        'FIRST smoothed to a 15" beam': lambda cutout: smooth_to_beam(cutout, 15),
        'FIRST smoothed to an 8" beam': lambda cutout: smooth_to_beam(cutout, 8),
        "Simulated point sources": simulate_point_source,
        "FIRST noise": extract_noise,
        "FIRST unchanged": lambda cutout: cutout,
        **{
            f"FIRST {factor}x brighter": lambda cutout, scale=factor: scale_emission(cutout, scale)
            for factor in (10, 50)
        },
        **{
            f"FIRST {factor}x fainter": lambda cutout, scale=factor: scale_emission(cutout, 1 / scale)
            for factor in (3, 10)
        },
    }
    sets = [(images.name, posterior, images.images) for images in (data.test, *load_stand_ins())]
    sets.append(
        ("The test set, stored like the LoTSS stand-in", posterior, degrade_to_lofar_format(data.test.images))
    )
    sets.append(("MiraBest Uncertain", posterior, bnnrg.datasets.mirabest(subset="uncertain").train.images))
    sets += [
        (name, held_out_posterior, np.array([preprocess(transform(cutout)) for cutout in cutouts]))
        for name, transform in transforms.items()
    ]

    reference = {model: model.predict(data.test) for model in (posterior, held_out_posterior)}
    print(
        "| Set | Images | `shift_pvalue` AUROC | Energy AUROC | Flagged at 0.05 | First 100 differ |\n"
        + "|---" * 6
        + "|"
    )
    figure, ((energy_axis, shift_axis),) = create_panels(1, 2, 4.6, 3.4, sharey=True)
    for name, model, images in sets:
        prediction, test = model.predict(images), reference[model]
        differs = model.predict(images[:100], 1).batch_shift().differs
        if name in PLOTTED_SET_NAMES:
            plot_roc_curve(energy_axis, test.energy, prediction.energy, name)
            plot_roc_curve(shift_axis, -test.shift_pvalue, -prediction.shift_pvalue, name)
        print(
            f"| {name} | {len(images)} | {auroc(-test.shift_pvalue, -prediction.shift_pvalue):.3f} "
            f"| {auroc(test.energy, prediction.energy):.2f} "
            f"| {np.mean(prediction.shift_pvalue <= FLAG_LEVEL):.0%} | {'yes' if differs else 'no'} |"
        )
    energy_axis.set(title="The paper's energy score", ylabel="Unfamiliar images flagged (%)")
    shift_axis.set_title("bnnrg's shift p-value")
    shift_axis.legend(frameon=False, fontsize=9, loc="lower right")
    if len(sys.argv) > 1:
        Path(sys.argv[1]).write_bytes(render_png(figure))


if __name__ == "__main__":
    main()
