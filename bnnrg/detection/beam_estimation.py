"""Measurement of the beam of an image whose header states none, from its noise and its sharpest sources."""

from functools import cache

import numpy as np

from bnnrg.images.padding import erode_mask
from bnnrg.images.preprocessing import FWHM_PER_SIGMA

MIN_PEAK_SNR, MAX_PEAK_COUNT = 8, 200
MIN_CORRELATION, TARGET_CORRELATION, MAX_LAG = 0.1, 0.8, 32
"""Noise is white below the first correlation. It is measured at a lag that gives less than the second."""
WIDTH_RATIOS = 2**-0.5, 1.0
"""The range of the beam's width relative to that of the noise's autocorrelation."""
DEFAULT_WIDTH = 3.0
"""In pixels: the beam of an image that has neither correlated noise nor a source."""


def estimate_beam_covariance(snr: np.ndarray) -> np.ndarray:
    """Return the beam as a (2, 2) matrix in square pixels, whose eigenvalues are its squared FWHMs.

    ``snr`` is a block of signal-to-noise ratios. The autocorrelation of interferometric noise has the beam's
    shape, and 1 to 1.4 times its width, depending on the weighting. The sharpest peaks decide within that.
    """
    covariance, widths = _fit_noise_correlation(snr), _measure_peak_widths(snr)
    peak_width = np.quantile(widths, 0.25, method="lower") if len(widths) else np.inf
    if covariance is None:
        return np.eye(2) * (peak_width if len(widths) else DEFAULT_WIDTH) ** 2
    return covariance * np.clip(peak_width / np.linalg.det(covariance) ** 0.25, *WIDTH_RATIOS) ** 2


def _fit_noise_correlation(snr: np.ndarray) -> np.ndarray | None:
    """Return the squared FWHMs of a Gaussian fit to the noise's autocorrelation, or None if it is white."""
    is_sky = np.abs(snr) < 4
    is_sky = erode_mask(np.pad(is_sky, 3, constant_values=True), 7)
    values, (height, width) = np.where(is_sky, snr, 0), snr.shape

    squares, weights = values**2, is_sky.astype(values.dtype)

    def sum_products(left: np.ndarray, right: np.ndarray) -> float:
        return float(np.vecdot(left, right).sum())

    @cache
    def correlate_pixels(row_lag: int, column_lag: int) -> float:
        first = np.s_[: height - row_lag, max(-column_lag, 0) : width - max(column_lag, 0)]
        second = np.s_[row_lag:, max(column_lag, 0) : width - max(-column_lag, 0)]
        power = sum_products(squares[first], weights[second]) + sum_products(squares[second], weights[first])
        return 2 * sum_products(values[first], values[second]) / power if power else 0.0

    lag = 1
    while lag < min(MAX_LAG, height // 4, width // 4) and (
        correlate_pixels(lag, 0) + correlate_pixels(0, lag) > 2 * TARGET_CORRELATION
    ):
        lag += 1 + lag // 3
    correlations = np.array(
        [correlate_pixels(*lags) for lags in [(lag, 0), (0, lag), (lag, lag), (lag, -lag)]]
    )
    if correlations[:2].min() < MIN_CORRELATION:
        return None
    vertical, horizontal, rising, falling = -np.log2(correlations.clip(0.01, 0.999)) / (4 * lag**2)
    precision = np.array([[vertical, (rising - falling) / 4], [(rising - falling) / 4, horizontal]])
    return np.linalg.inv(precision) if np.linalg.det(precision) > 0 else None


def _measure_peak_widths(snr: np.ndarray) -> np.ndarray:
    """Return the FWHM, in pixels, that the curvature at each bright peak implies."""
    values = np.pad(np.nan_to_num(snr), MAX_LAG)
    peaks = np.argwhere(values > MIN_PEAK_SNR)
    offsets = np.indices((3, 3)).reshape(2, -1).T - 1
    peaks = peaks[values[*(peaks[:, None] + offsets).T].argmax(0) == len(offsets) // 2]
    widths = []
    for row, column in peaks[np.argsort(-values[*peaks.T], kind="stable")[:MAX_PEAK_COUNT]]:
        for lag in range(1, MAX_LAG):
            ratios = (
                values[row + lag * offsets[1::2, 0], column + lag * offsets[1::2, 1]] / values[row, column]
            )
            if ratios.min() <= 0:
                break
            if (curvature := -np.log(ratios).mean()) > 0.25:
                widths.append(FWHM_PER_SIGMA * lag / np.sqrt(2 * curvature))
                break
    return np.array(widths)
