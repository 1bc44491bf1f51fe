"""A flux scale, a background, a floor, padding or an inverted grey scale does not change a stamp."""

from functools import cache

import numpy as np
import pytest
from astropy.io import fits
from scipy import ndimage

from bnnrg.images.cutouts import CutoutExtractor
from bnnrg.images.preprocessing import preprocess
from sky_examples import extract_stamps, get_reference_image, make_catalogue, make_header, write_image

NOISE = 0.02


@cache
def get_noisy_image():
    """Return the reference galaxy in noise that a beam has correlated. Callers must not modify it."""
    noise = ndimage.gaussian_filter(np.random.default_rng(1).normal(size=(320, 360)), 1.3)
    return (get_reference_image() + NOISE * noise / noise.std()).astype(np.float32)


def add_padding(values, constant=0):
    """Return ``values`` with ``constant`` in 27% of the central stamp."""
    return np.where(np.arange(360) < 145, constant, values).astype(values.dtype)


def convert_to_grey(values, minimum):
    """Return ``values`` in 8 bits, from ``minimum`` to their peak."""
    return np.rint(255 * ((values - minimum) / (values.max() - minimum)).clip(0)).astype(np.uint8)


def assert_similar_pixels(actual, expected):
    """Assert that two stamps have the same emission, and about the same number of noise peaks."""
    assert np.abs(actual.astype(int) - expected)[expected > 30].max() <= 3
    assert np.count_nonzero(actual) == pytest.approx(np.count_nonzero(expected), rel=0.2)


@pytest.mark.parametrize(
    ("scale", "dtype"), [(2.0**76, "f4"), (2.0**-100, "f4"), (2.0**1000, "f8"), (2.0**-900, "f8")]
)
def test_stamp_is_independent_of_flux_scale(scale, dtype, tmp_path):
    (stamp,) = extract_stamps(write_image(tmp_path / "a.fits", get_noisy_image().astype(dtype) * scale))
    np.testing.assert_array_equal(stamp.pixels, preprocess(get_noisy_image()[10:310, 30:330]))


DISTORTIONS = {
    "small background": lambda values: values + 0.5 * NOISE,
    "background": lambda values: values + 3 * NOISE,
    "negative background": lambda values: values - 3 * NOISE,
    "huge background": lambda values: values.astype(float) + 1e9,
    "gradient": lambda values: values + np.linspace(0, 6 * NOISE, 360),
    "floor": lambda values: values.clip(0),
    "low floor": lambda values: values.clip(-NOISE),
    "high floor": lambda values: values.clip(NOISE),
    "threshold": lambda values: np.where(values > NOISE / 2, values, 0),
    "floor and background": lambda values: (values + NOISE).clip(0),
}


# Smoothing needs the pixels that a high floor has removed, and then leaves more noise peaks.
@pytest.mark.parametrize(
    ("name", "pixel_arcsec"),
    [(name, 1.8) for name in DISTORTIONS] + [(name, 1.5) for name in DISTORTIONS if name != "high floor"],
)
def test_background_or_floor_gives_clean_stamp(name, pixel_arcsec, tmp_path):
    header = make_header(pixel_arcsec=pixel_arcsec, BMAJ=3 * pixel_arcsec / 3600)
    write_image(tmp_path / "a.fits", DISTORTIONS[name](get_noisy_image()), header)
    write_image(tmp_path / "b.fits", get_noisy_image(), header)
    actual, expected = extract_stamps(tmp_path)
    assert_similar_pixels(actual.pixels, expected.pixels)
    assert actual.snr == pytest.approx(expected.snr, rel=0.15)
    assert actual.valid_fraction == 1


@pytest.mark.parametrize(
    ("values", "constant", "is_dithered"),
    [
        (get_noisy_image(), 0, True),
        (get_noisy_image() + 5 * NOISE, 0, True),
        (get_noisy_image() + 5 * NOISE, 0, False),
        (get_noisy_image(), -99, False),
        (get_noisy_image().clip(0), 0, False),
    ],
)
def test_padding_is_equivalent_to_nan(values, constant, is_dithered, tmp_path):
    compression = {"quantize_level": 4, "quantize_method": 1, "dither_seed": 1}
    hdu_type, options = (fits.CompImageHDU, compression) if is_dithered else (fits.PrimaryHDU, {})
    hdu_type(add_padding(values, constant), make_header(), **options).writeto(tmp_path / "a.fits")
    write_image(tmp_path / "b.fits", add_padding(get_noisy_image(), np.nan))
    actual, expected = (extract_stamps(path, make_catalogue())[0] for path in sorted(tmp_path.glob("*.fits")))
    assert_similar_pixels(actual.pixels, expected.pixels)
    assert actual.snr == pytest.approx(expected.snr, rel=0.06)
    assert actual.valid_fraction == pytest.approx(110 / 150, abs=0.01)


@pytest.mark.parametrize("is_inverted", [False, True])
@pytest.mark.parametrize("minimum", [0, -5 * NOISE])
@pytest.mark.parametrize("crop", [np.s_[:], np.s_[85:235, 105:255]])
def test_grey_scale_gives_clean_stamp(crop, minimum, is_inverted):
    grey = convert_to_grey(get_noisy_image()[crop], minimum)
    stamp = CutoutExtractor().extract_from_array(255 - grey if is_inverted else grey, 1.8)
    assert_similar_pixels(stamp.pixels, preprocess(get_noisy_image()[10:310, 30:330]))


def test_preprocessed_stamp_is_unchanged_even_if_inverted():
    pixels = preprocess(get_noisy_image()[10:310, 30:330])
    for image in pixels, 255 - pixels:
        stamp = CutoutExtractor().extract_from_array(image)
        np.testing.assert_array_equal(stamp.pixels, pixels)
        assert stamp.valid_fraction == 1
