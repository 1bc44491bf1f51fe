"""Resampling, beam smoothing, statuses and quality flags of stamps."""

import os
from pathlib import Path

import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.wcs import WCS
from hypothesis import given, settings
from hypothesis import strategies as st

from bnnrg import datasets, sky
from bnnrg.images.flags import compute_flags
from bnnrg.images.preprocessing import FIRST
from sky_examples import (
    ASYMMETRIC,
    DEC,
    DOUBLE,
    POINT,
    RA,
    assert_matches_reference,
    extract_stamps,
    get_reference_image,
    make_catalogue,
    make_header,
    render_image,
    write_image,
)

pytestmark = pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")


GALACTIC = SkyCoord(RA, DEC, unit="deg").galactic


B1950 = SkyCoord(RA, DEC, unit="deg").fk4


ECLIPTIC = SkyCoord(RA, DEC, unit="deg").barycentricmeanecliptic
SUPERGALACTIC = SkyCoord(RA, DEC, unit="deg").supergalactic


GRIDS = {
    "PC": {"PC1_1": 0.8, "PC1_2": 0.6, "PC2_1": -0.6, "PC2_2": 0.8},
    "CROTA": {"CROTA2": 25.0},
    "non-square pixels": {"CDELT1": -1 / 3600, "CDELT2": 2 / 3600},
    "fine": {"pixel_arcsec": 0.6},
    "SIN far off axis": {"projection": "SIN", "CRVAL1": RA + 3, "is_off_axis": True},
    "NCP": {"projection": "NCP", "pixel_arcsec": 1.1},
    "Galactic": {"axes": ("GLON", "GLAT"), "centre": (GALACTIC.l.deg, GALACTIC.b.deg)},
    "B1950": {"centre": (B1950.ra.deg, B1950.dec.deg), "EPOCH": 1950.0, "pixel_arcsec": 1.5},
    "ecliptic": {"axes": ("ELON", "ELAT"), "centre": (ECLIPTIC.lon.deg, ECLIPTIC.lat.deg)},
    "supergalactic": {"axes": ("SLON", "SLAT"), "centre": (SUPERGALACTIC.sgl.deg, SUPERGALACTIC.sgb.deg)},
    "across RA 0": {"centre": (359.999, -20), "position": (0.001, -20), "pixel_arcsec": 1.5},
    "pole": {"centre": (10, 90), "position": (200, 89.998), "pixel_arcsec": 1.5},
}


def get_flag_names(stamp):
    """Return the names of the flags that are set for ``stamp``."""
    return {name for name, is_set in compute_flags(stamp, FIRST)._asdict().items() if is_set}


@pytest.mark.parametrize("name", GRIDS)
def test_stamp_is_independent_of_projection_and_frame(name, tmp_path):
    options = dict(GRIDS[name])
    position, is_off_axis = options.pop("position", (RA, DEC)), options.pop("is_off_axis", False)
    header = make_header(**options)
    if is_off_axis:
        x, y = WCS(header).world_to_pixel_values(*position)
        header.update(CRPIX1=header["CRPIX1"] - x + 170.3, CRPIX2=header["CRPIX2"] - y + 150.6)
    values = render_image(header, sources=[(*position, ASYMMETRIC)])
    assert_matches_reference(
        extract_stamps(write_image(tmp_path / "a.fits", values, header), make_catalogue(position))[0]
    )


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.floats(0.7, 1.7), st.floats(0, 360), st.floats(-0.5, 0.5), st.booleans())
def test_stamp_is_independent_of_random_grid(tmp_path_factory, pixel_arcsec, angle, offset, mirror):
    header = make_header(
        (200, 220),
        pixel_arcsec,
        CROTA2=angle,
        CRPIX1=110 + offset,
        CDELT1=(-1) ** mirror * pixel_arcsec / 3600,
    )
    path = write_image(tmp_path_factory.mktemp("grid") / "a.fits", render_image(header, (200, 220)), header)
    assert_matches_reference(extract_stamps(path, make_catalogue())[0])


@pytest.mark.parametrize("pixel_arcsec", [0.6, 0.9])
def test_snr_increases_when_fine_pixels_are_averaged(pixel_arcsec, tmp_path):
    header = make_header(pixel_arcsec=pixel_arcsec)
    values = render_image(header, sources=[(RA, DEC, POINT)], noise=0.02)
    (stamp,) = extract_stamps(write_image(tmp_path / "a.fits", values, header), make_catalogue())
    peak = np.exp(-(0.9**2) / (5.4 / 2.355) ** 2)
    assert stamp.snr == pytest.approx(peak / 0.02 * 1.8 / pixel_arcsec, rel=0.15)


@pytest.mark.parametrize("in_history", [False, True])
@pytest.mark.parametrize(("beam", "pixel_arcsec"), [((2.5, 2.5, 0), 0.6), ((5, 2.5, 30), 1.0)])
def test_narrow_beam_is_smoothed_to_target(beam, pixel_arcsec, in_history, tmp_path):
    header, degrees = make_header(pixel_arcsec=pixel_arcsec), (beam[0] / 3600, beam[1] / 3600, beam[2])
    if in_history:
        header.add_history("AIPS   CLEAN BMAJ=  1.0000E-02 BMIN=  1.0000E-02 BPA=   0.00")
        header.add_history("AIPS   CLEAN BMAJ=  {:.4E} BMIN=  {:.4E} BPA=  {:.2f}".format(*degrees))
    else:
        header.update(zip(("BMAJ", "BMIN", "BPA"), degrees, strict=True))
    (stamp,) = extract_stamps(
        write_image(tmp_path / "a.fits", render_image(header, beam=beam), header), make_catalogue()
    )
    assert_matches_reference(stamp)
    assert "coarse_beam" not in get_flag_names(stamp)


def test_beam_angle_is_relative_to_image_frame(tmp_path):
    position = SkyCoord(RA, DEC, unit="deg")
    header = make_header(
        pixel_arcsec=1.0, centre=(position.galactic.l.deg, position.galactic.b.deg), axes=("GLON", "GLAT")
    )
    north_angle = position.position_angle(SkyCoord(0, 90, unit="deg", frame="galactic")).deg
    values = render_image(header, beam=(5, 2.5, 20 + north_angle))
    path = write_image(tmp_path / "a.fits", values, header, BMAJ=5 / 3600, BMIN=2.5 / 3600, BPA=20)
    assert_matches_reference(*extract_stamps(path, make_catalogue()))


def test_beam_is_constant_on_pixel_grid_of_pointing(tmp_path):
    header = make_header(pixel_arcsec=1.0, centre=(RA, 86), projection="SIN", CRPIX1=7380.5)
    position, above = WCS(header).pixel_to_world([179.5, 179.5], [159.5, 160.5])
    beam, centre = (5.2, 2.6, position.position_angle(above).deg), (position.ra.deg, position.dec.deg)
    values = render_image(header, sources=[(*centre, ASYMMETRIC)], beam=beam)
    path = write_image(tmp_path / "a.fits", values, header, BMAJ=5.2 / 3600, BMIN=2.6 / 3600, BPA=0)
    assert_matches_reference(*extract_stamps(path, make_catalogue(centre)))


@pytest.mark.parametrize(
    ("components", "beam", "expected_flags"),
    [
        (DOUBLE, (5.4, 5.4, 0), set()),
        ([(0, 4, 0, 1), (0, -4, 0, 1)], (5.4, 5.4, 0), set()),
        ([*DOUBLE, (70, 70, 3, 30)], (5.4, 5.4, 0), {"off_centre"}),
        (POINT, (6.4, 5.4, 0), {"unresolved"}),
        ([*POINT, (90, 90, 0, 0.5)], (15, 10, 40), {"unresolved", "coarse_beam"}),
        ([(0, east, 6, 1) for east in range(-200, 200, 10)], (5.4, 5.4, 0), {"too_large"}),
    ],
)
def test_flags_match_source_morphology(components, beam, expected_flags, tmp_path):
    values = render_image(make_header(), sources=[(RA, DEC, components)], beam=beam)
    path = write_image(tmp_path / "a.fits", values, BMAJ=beam[0] / 3600, BMIN=beam[1] / 3600, BPA=beam[2])
    assert get_flag_names(extract_stamps(path)[0]) == expected_flags


@pytest.mark.parametrize("blank", [np.nan, 0, None])
def test_noise_estimate_excludes_blank_pixels(blank, tmp_path):
    values, header = get_reference_image().copy(), make_header()
    if blank is None:
        values, header = values[130:, 135:], make_header(CRPIX1=45.5, CRPIX2=30.5)
    else:
        values[:130], values[:, :135] = blank, blank
    (stamp,) = extract_stamps(write_image(tmp_path / "a.fits", values, header), make_catalogue())
    assert stamp.valid_fraction == pytest.approx(105 * 120 / 150**2)
    assert stamp.snr == pytest.approx(get_reference_image().max() / 0.002, rel=0.03)
    assert get_flag_names(stamp) == {"edge"}


@pytest.mark.parametrize(
    ("values", "status"),
    [
        (np.random.default_rng(0).uniform(-1, 1, (320, 360)), "nothing above the noise"),
        (np.ones((320, 360)), "nothing above the noise"),
        (np.full((320, 360), np.nan), "blank"),
        (-get_reference_image(), "negative source"),
    ],
)
def test_empty_field_has_status_and_no_pixels(values, status, tmp_path):
    (stamp,) = extract_stamps(write_image(tmp_path / "a.fits", values), make_catalogue())
    assert (stamp.status, stamp.pixels) == (status, None)


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_preprocess_returns_zeros_for_empty_cutout(value):
    assert not sky.preprocess(np.full((300, 300), value)).any()


@pytest.mark.real_data
@pytest.mark.filterwarnings("ignore")
def test_preprocess_reproduces_mirabest_images():
    data = datasets.mirabest()
    stamps = {
        name: image
        for split in (data.train, data.validation)
        for name, image in zip(split.ids, split.images, strict=True)
    }
    files = sorted(Path(os.environ["BNNRG_DATA"], "first_fits").glob("*.fits"))
    assert len(files) == 128
    for file in files:
        np.testing.assert_array_equal(sky.preprocess(fits.getdata(file)), stamps[file.stem])
