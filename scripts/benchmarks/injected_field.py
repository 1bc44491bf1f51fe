"""A simulated mosaic with sources of known position, size and brightness, and the score of a finder on it."""

from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import Table
from scipy.spatial import KDTree

from bnnrg.survey.simulated_field import NOISE_JY, add_gaussian, create_header, simulate_noise

PIXEL_ARCSEC, BEAM_PIXELS = 1.5, 4.0
PEAK_SNRS = 4, 5, 6, 8, 12, 30
SIZES = 0, 1, 2, 4, 8
"""The FWHM of each Gaussian source before the beam, in beams."""
SIZE_FRACTIONS = 0.6, 0.16, 0.08, 0.08, 0.08
SPACING_BEAMS = 22
"""Sources lie on an irregular grid. This gives 740 in a square degree, about as in LoTSS."""


def write_injected_field(path: Path, side: int, seed: int = 0) -> Table:
    """Write an image whose noise doubles from left to right, and return its sources."""
    rng, spacing = np.random.default_rng(seed), SPACING_BEAMS * BEAM_PIXELS
    values, cell_count = simulate_noise((side, side), BEAM_PIXELS, rng), int(side // spacing)
    centres = (
        np.indices((cell_count,) * 2).reshape(2, -1).T + rng.uniform(0.3, 0.7, (cell_count**2, 2))
    ) * spacing
    sources = Table({"y": centres[:, 0], "x": centres[:, 1]})
    sources["snr"], sources["size"] = (
        rng.choice(PEAK_SNRS, len(sources)),
        rng.choice(SIZES, len(sources), p=SIZE_FRACTIONS),
    )
    for centre, snr, size in zip(centres, sources["snr"], sources["size"], strict=True):
        add_gaussian(values, centre, BEAM_PIXELS * np.hypot(1, size), snr)
    values *= NOISE_JY * np.linspace(1, 2, side, dtype=np.float32)
    sources["flux"] = NOISE_JY * (1 + sources["x"] / side) * sources["snr"] * (1 + sources["size"] ** 2)
    header = create_header((side, side), PIXEL_ARCSEC, PIXEL_ARCSEC * BEAM_PIXELS)
    header["RESTFREQ"] = 1.44e8
    fits.PrimaryHDU(values, header).writeto(path, overwrite=True)
    return sources


def match_detections(sources: Table, pixels: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the nearest of the detections ``pixels`` on each source or -1, and the number on no source."""
    centres, radii = np.column_stack([sources["y"], sources["x"]]), BEAM_PIXELS * np.hypot(1, sources["size"])
    distances, nearest = KDTree(pixels).query(centres)
    separations, owners = KDTree(centres).query(pixels)
    return np.where(distances < radii, nearest, -1), int(np.sum(separations >= radii[owners]))


def format_completeness(sources: Table, is_found: np.ndarray) -> str:
    """Return a Markdown table of the fraction of the sources that were found, by size and peak."""
    lines = [
        f"| Size in beams | {' | '.join(f'S/N {snr}' for snr in PEAK_SNRS)} |",
        "|---" * (len(PEAK_SNRS) + 1) + "|",
    ]
    for size in SIZES:
        masks = ((sources["size"] == size) & (sources["snr"] == snr) for snr in PEAK_SNRS)
        cells = (f"{is_found[mask].mean():.0%}" if mask.any() else "" for mask in masks)
        lines.append(f"| {size} | {' | '.join(cells)} |")
    return "\n".join(lines)
