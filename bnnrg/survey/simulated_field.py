"""A simulated field for the demo and the benchmarks: stamps of galaxies and point sources, in noise."""

import numpy as np
from astropy.io import fits
from scipy import ndimage

from bnnrg.images.preprocessing import BEAM_ARCSEC, FWHM_PER_SIGMA, PIXEL_ARCSEC

NOISE_JY, GALAXY_PEAK_SNR, POINT_PEAK_SNR = 1.5e-4, (60, 150), (6, 100)


def create_header(shape: tuple[int, int], pixel_arcsec: float, beam_arcsec: float) -> fits.Header:
    """Return the header of a float32 image in Jy/beam, at an arbitrary position on the sky."""
    header = fits.PrimaryHDU(np.zeros((1, 1), np.float32)).header
    header.update(
        NAXIS1=shape[1], NAXIS2=shape[0], CTYPE1="RA---SIN", CTYPE2="DEC--SIN", CRVAL1=180, CRVAL2=45
    )
    header.update(
        CRPIX1=shape[1] / 2, CRPIX2=shape[0] / 2, CDELT1=-pixel_arcsec / 3600, CDELT2=pixel_arcsec / 3600
    )
    header.update(
        BMAJ=beam_arcsec / 3600, BMIN=beam_arcsec / 3600, BPA=0, BUNIT="Jy/beam", OBJECT="simulated"
    )
    return header


def simulate_noise(shape: tuple[int, int], beam_pixels: float, rng: np.random.Generator) -> np.ndarray:
    """Return Gaussian noise of unit variance, whose autocorrelation is the beam."""
    sigma = beam_pixels / FWHM_PER_SIGMA / 2**0.5
    noise = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), sigma, mode="wrap")
    return noise / noise.std()


def add_gaussian(values: np.ndarray, centre: np.ndarray, fwhm: float, peak: float) -> None:
    """Add a circular Gaussian to ``values`` in place. ``centre`` and ``fwhm`` are in pixels."""
    start, stop = np.clip([centre - 2 * fwhm, centre + 2 * fwhm + 1], 0, values.shape).astype(int)
    rows, columns = (0.5 ** (4 * ((np.arange(start[i], stop[i]) - centre[i]) / fwhm) ** 2) for i in (0, 1))
    values[start[0] : stop[0], start[1] : stop[1]] += peak * np.outer(rows, columns)


def isolate_galaxy(stamp: np.ndarray) -> np.ndarray:
    """Return an 8-bit stamp with a peak of 1, without its step at the threshold or its specks of noise."""
    values = np.maximum(stamp - 1.5 * stamp[stamp > 0].min(), 0)
    values *= ndimage.binary_dilation(ndimage.binary_opening(values > 0, np.ones((3, 3))), iterations=2)
    return (values / (values.max() or 1)).astype(np.float32)


def simulate_field(stamps: np.ndarray, column_count: int, point_count: int, seed: int = 0) -> fits.PrimaryHDU:
    """Return an image at FIRST's resolution, with the 8-bit ``stamps`` on an irregular grid."""
    rng, size = np.random.default_rng(seed), stamps.shape[1]
    spacing, beam_pixels = size * 4 // 5, BEAM_ARCSEC / PIXEL_ARCSEC
    jitter = spacing // 3
    height, width = (
        (count - 1) * spacing + size + jitter for count in (-(-len(stamps) // column_count), column_count)
    )
    values = simulate_noise((height, width), beam_pixels, rng)
    for index, stamp in enumerate(stamps):
        top, left = spacing * np.array(divmod(index, column_count)) + rng.integers(jitter, size=2)
        values[top : top + size, left : left + size] += rng.uniform(*GALAXY_PEAK_SNR) * isolate_galaxy(stamp)
    for centre in rng.uniform(0.03, 0.97, (point_count, 2)) * values.shape:
        add_gaussian(values, centre, beam_pixels, np.exp(rng.uniform(*np.log(POINT_PEAK_SNR))))
    return fits.PrimaryHDU(NOISE_JY * values, create_header((height, width), PIXEL_ARCSEC, BEAM_ARCSEC))
