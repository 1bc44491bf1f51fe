"""Reading FITS and PNG files: a stamp does not depend on the storage format."""

import gzip
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from PIL import Image

import bnnrg
from sky_examples import (
    DEC,
    RA,
    assert_matches_reference,
    extract_stamps,
    get_reference_image,
    get_reference_stamp,
    make_catalogue,
    make_header,
    write_image,
)

pytestmark = pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")


def make_4d_header(third_axis, fourth_axis):
    """Return a header with two additional axes of the given types."""
    return make_header(CTYPE3=third_axis, CTYPE4=fourth_axis, CRVAL3=1, CRVAL4=1, CUNIT3="HZ", WCSAXES=4)


def write_gzip_image(path, values):
    """Write ``values`` as a gzip-compressed FITS file."""
    path.write_bytes(gzip.compress(write_image(path.with_name("plain.fits"), values).read_bytes()))


def write_tiled_image(path, values):
    """Write ``values`` with lossless FITS tile compression."""
    fits.CompImageHDU(values, make_header(), compression_type="GZIP_2", quantize_level=0).writeto(path)


IMAGE_WRITERS = {
    "plain.FITS": write_image,
    "freq-stokes.fits": lambda path, values: write_image(
        path, values[None, None], make_4d_header("FREQ", "STOKES")
    ),
    "stokes-freq.fits": lambda path, values: write_image(
        path, values[None, None], make_4d_header("STOKES", "FREQ")
    ),
    "2d-data-4d-header.fits": lambda path, values: write_image(
        path, values, make_4d_header("FREQ", "STOKES")
    ),
    "extension.fits": lambda path, values: fits.ImageHDU(values, make_header()).writeto(path),
    "compressed.fits.gz": write_gzip_image,
    "tiled.fits.fz": write_tiled_image,
    "tiled-4d.fits.fz": lambda path, values: write_tiled_image(path, values[None, None]),
    "unit.fits": lambda path, values: write_image(path, values, CUNIT1="DEGREES", CUNIT2="DEG"),
    "double.fits": lambda path, values: write_image(path, values.astype(">f8")),
    "millijansky.fits": lambda path, values: write_image(path, 1024 * values, BUNIT="mJy/beam"),
    "mirrored.fits": lambda path, values: write_image(path, values[:, ::-1], CDELT1=0.0005),
    "rotated.fits": lambda path, values: write_image(
        path, np.rot90(values), make_header((360, 320), CDELT1=None, CDELT2=None, CD1_2=0.0005, CD2_1=0.0005)
    ),
    "swapped.fits": lambda path, values: write_image(
        path, values.T, make_header((360, 320), -1.8, (DEC, RA), axes=("DEC-", "RA--"))
    ),
}


@pytest.mark.parametrize("name", IMAGE_WRITERS)
def test_stamp_is_independent_of_storage_format(name, tmp_path):
    IMAGE_WRITERS[name](path := tmp_path / name, get_reference_image())
    for table in None, make_catalogue():
        np.testing.assert_array_equal(extract_stamps(path, table)[0].pixels, get_reference_stamp())


@pytest.mark.parametrize("hdu_type", [fits.PrimaryHDU, fits.CompImageHDU])
def test_scaled_integers_are_converted_and_blanks_masked(hdu_type, tmp_path):
    stored_values = np.rint((get_reference_image() - 0.25) * 40_000).astype(np.int16)
    stored_values[:100] = -32768
    hdu = hdu_type(stored_values, make_header())
    hdu.header.update(BSCALE=1 / 40_000, BZERO=0.25, BLANK=-32768)
    hdu.writeto(tmp_path / "a.fits")
    (stamp,) = extract_stamps(tmp_path / "a.fits", make_catalogue())
    assert np.abs(stamp.pixels.astype(int) - get_reference_stamp()).max() <= 2
    assert stamp.valid_fraction == 0.9


def test_large_mosaic_is_read_with_bounded_memory(tmp_path):
    size = 40_000
    header = fits.PrimaryHDU(np.zeros((1, 1), np.int16), make_header((size, size))).header
    header.update(NAXIS1=size, NAXIS2=size, BSCALE=0.001, BLANK=-1)
    with (path := tmp_path / "huge.fits").open("wb") as file:
        start = file.write(header.tostring().encode())
        for row, values in enumerate(np.rint(1000 * get_reference_image()).astype(">i2"), size // 2 - 160):
            file.seek(start + 2 * (row * size + size // 2 - 180))
            file.write(values.tobytes())
        file.truncate(start + 2 * size**2)
    tracemalloc.start()
    (stamp,) = extract_stamps(path, make_catalogue())
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_matches_reference(stamp)
    assert peak_bytes < 20e6


def test_cube_requires_plane_option(tmp_path):
    path = write_image(
        tmp_path / "cube.fits",
        np.stack([get_reference_image()[::-1], get_reference_image()])[None],
        make_4d_header("FREQ", "STOKES"),
    )
    with pytest.raises(bnnrg.InputError, match=r"cube\.fits: .*2 planes.*--plane"):
        extract_stamps(path, make_catalogue())
    np.testing.assert_array_equal(
        extract_stamps(path, make_catalogue(), plane=1)[0].pixels, get_reference_stamp()
    )


def test_beam_is_read_from_primary_header_or_casa_table(tmp_path):
    image = fits.ImageHDU(get_reference_image(), make_header())
    fits.HDUList([fits.PrimaryHDU(header=fits.Header({"BMAJ": 15 / 3600})), image]).writeto(
        tmp_path / "a.fits"
    )
    beams = fits.BinTableHDU(Table({"BMAJ": [15.0], "BMIN": [15.0], "BPA": [0.0]}), name="BEAMS")
    fits.HDUList([fits.PrimaryHDU(get_reference_image(), make_header(CASAMBM=True)), beams]).writeto(
        tmp_path / "b.fits"
    )
    assert [stamp.beam_widths for stamp in extract_stamps(tmp_path)] == [pytest.approx((15, 15))] * 2


def test_beam_warns_if_missing_and_is_converted_from_its_unit(tmp_path):
    for table in None, make_catalogue():
        with pytest.warns(bnnrg.InputWarning, match="no beam is stated in a.fits"):
            extract_stamps(write_image(tmp_path / "a.fits", get_reference_image(), CASAMBM=True), table)
    write_image(tmp_path / "a.fits", get_reference_image(), CLEANBMJ=15 / 3600)
    beams = Table({"BMAJ": [0.25], "BMIN": [0.25], "BPA": [0.0]}, units=["arcmin", "arcmin", "deg"])
    hdus = [
        fits.PrimaryHDU(get_reference_image(), make_header(CASAMBM=True)),
        fits.BinTableHDU(beams, name="BEAMS"),
    ]
    fits.HDUList(hdus).writeto(tmp_path / "b.fits")
    assert [stamp.beam_widths for stamp in extract_stamps(tmp_path)] == [pytest.approx((15, 15))] * 2


def test_wcs_without_pixel_scale_warns_and_uses_default(tmp_path):
    path = write_image(tmp_path / "a.fits", get_reference_image(), make_header(CDELT2=None))
    with pytest.warns(bnnrg.InputWarning, match="a.fits states no pixel scale"):
        assert extract_stamps(path, make_catalogue())[0].valid_fraction == 1


def test_wcs_without_conversion_to_icrs_is_rejected(tmp_path):
    path = write_image(tmp_path / "a.fits", get_reference_image(), make_header(axes=("HPLN", "HPLT")))
    assert "no conversion to ICRS from axis type HPLN" in extract_stamps(path)[0].status


@pytest.mark.parametrize(
    "cards",
    [
        {"EQUINOX": 0},
        {"EPOCH": 0.0, "RADESYS": "FK5"},
        {"RADESYS": "J2000"},
        {"RADECSYS": "fk5", "EQUINOX": 2000},
        {"CDELT1": None, "CDELT2": None, "PC1_1": -0.0005, "PC2_2": 0.0005},
        {"CRVAL1": None, "CRVAL2": None},
    ],
)
def test_wcs_defaults_and_placeholders_give_j2000(cards, tmp_path):
    path = write_image(tmp_path / "a.fits", get_reference_image(), make_header(**cards))
    (stamp,) = extract_stamps(path, make_catalogue((0, 0) if "CRVAL1" in cards else (RA, DEC)))
    np.testing.assert_array_equal(stamp.pixels, get_reference_stamp())


@pytest.mark.parametrize("hdu_type", [fits.PrimaryHDU, fits.CompImageHDU])
@pytest.mark.parametrize("channel_count", [1, 2])
@pytest.mark.parametrize("axis_order", [(3, 1, 2), (1, 3, 2), (2, 3, 1)])
def test_stamp_is_independent_of_axis_order(axis_order, channel_count, hdu_type, tmp_path):
    cube = np.stack([get_reference_image()[::-1], get_reference_image()][-channel_count:])
    cards = make_header(CTYPE3="FREQ")
    header = fits.Header({f"{key[:-1]}{axis_order.index(int(key[-1])) + 1}": cards[key] for key in cards})
    values = cube.transpose([3 - axis for axis in reversed(axis_order)])
    hdu_type(np.rint(values * 2**20).astype(np.int32), header).writeto(path := tmp_path / "a.fits")
    (stamp,) = extract_stamps(path, make_catalogue(), plane=channel_count - 1 or None)
    assert np.abs(stamp.pixels.astype(int) - get_reference_stamp()).max() <= 1


def test_casa_beam_is_selected_by_channel_and_polarisation(tmp_path):
    beams = Table({"BMAJ": [9.0, 8, 7, 6], "CHAN": [1, 0, 1, 0], "POL": [1, 1, 0, 0]})
    beams["BMIN"], beams["BPA"] = 6.0, 0.0
    cube = np.broadcast_to(get_reference_image(), (2, 2, 320, 360))
    hdus = [fits.PrimaryHDU(cube, make_4d_header("STOKES", "FREQ")), fits.BinTableHDU(beams, name="BEAMS")]
    fits.HDUList(hdus).writeto(path := tmp_path / "a.fits")
    widths = [extract_stamps(path, plane=plane)[0].beam_widths[0] for plane in range(4)]
    assert widths == pytest.approx([6, 8, 7, 9])


CLEAN_CARD = "AIPS   CLEAN BMAJ=  1.7000E-03 BMIN=  1.5000E-03 BPA=   0.00"
CONVOLUTION_CARD = "CONVL BMAJ=  15.0000 BMIN=  10.0000 BPA=   0.0/Output beam"


@pytest.mark.parametrize(
    "history",
    [
        [CLEAN_CARD, CONVOLUTION_CARD],
        [CONVOLUTION_CARD, CLEAN_CARD],
        ["> restoration: 15.0 by 10.0 (arcsec) at pa 82.8827 (deg)"],
    ],
)
def test_beam_is_read_from_history(history, tmp_path):
    header = make_header()
    header.extend(("HISTORY", line) for line in history)
    (stamp,) = extract_stamps(write_image(tmp_path / "a.fits", get_reference_image(), header))
    assert stamp.beam_widths == pytest.approx((15, 10))


@pytest.mark.parametrize("major", [0.1, 1.5, 6])
def test_beam_in_wrong_unit_requires_option(major, tmp_path):
    path = write_image(tmp_path / "a.fits", get_reference_image(), BMAJ=major)
    with pytest.raises(bnnrg.InputError, match=f"{major} degrees.*--beam-arcsec"):
        extract_stamps(path, make_catalogue())
    assert extract_stamps(path, make_catalogue(), beam_arcsec=6)[0].beam_widths == (6, 6)


@pytest.mark.parametrize(
    "card", ["CRPIX1  = 1.805D+02", "CRVAL1  = '150.0'", "CDELT2  = 0.5D-03", "EQUINOX = 'J2000'"]
)
def test_wcs_accepts_fortran_and_quoted_numbers(card, tmp_path):
    header = make_header(**{card[:8].strip(): None})
    header.append(fits.Card.fromstring(card))
    assert_matches_reference(
        *extract_stamps(write_image(tmp_path / "a.fits", get_reference_image(), header), make_catalogue())
    )


def test_image_without_wcs_requires_pixel_scale(tmp_path):
    path = write_image(tmp_path / "a.fits", get_reference_image(), fits.Header())
    assert "--pixel-arcsec" in extract_stamps(path)[0].status
    np.testing.assert_array_equal(extract_stamps(path, pixel_arcsec=1.8)[0].pixels, get_reference_stamp())
    with pytest.raises(bnnrg.InputError, match="no WCS"):
        extract_stamps(path, make_catalogue(), pixel_arcsec=1.8)


def test_corrupt_tile_gives_unreadable_status(tmp_path):
    fits.CompImageHDU(get_reference_image(), make_header()).writeto(path := tmp_path / "a.fits.fz")
    content = path.read_bytes()
    path.write_bytes(content[:20_000] + bytes([255]) * 9000 + content[29_000:])
    assert extract_stamps(path)[0].status.startswith("unreadable")


@pytest.mark.parametrize("name", ["plain.FITS", "compressed.fits.gz", "tiled.fits.fz"])
@pytest.mark.parametrize("truncated_size", [0, 1000, 100_000])
def test_truncated_fits_error_names_the_file(name, truncated_size, tmp_path):
    IMAGE_WRITERS[name](path := tmp_path / name, get_reference_image())
    path.write_bytes(path.read_bytes()[:truncated_size])
    with pytest.raises(bnnrg.InputError, match=f"{name}: .*truncated"):
        extract_stamps(path, make_catalogue())


def test_png_is_accepted_only_in_greyscale_with_known_scale(tmp_path):
    Image.fromarray(get_reference_stamp()).convert("RGBA").save(tmp_path / "stamp.png")
    Image.fromarray(np.rint(5000 + 50_000 * get_reference_image()).astype(np.uint16)).save(
        tmp_path / "raw.PNG"
    )
    Image.new("RGB", (150, 150), "red").save(tmp_path / "colour.png")
    colour, raw, stamp = extract_stamps(tmp_path)
    np.testing.assert_array_equal(stamp.pixels, get_reference_stamp())
    assert "colour" in colour.status
    assert "--pixel-arcsec" in raw.status
    assert_matches_reference(extract_stamps(tmp_path / "raw.PNG", pixel_arcsec=1.8)[0])


@pytest.mark.real_data
def test_first_cutouts_equal_mirabest_images(tmp_path):
    bnnrg.cutouts(Path(os.environ["BNNRG_DATA"]) / "first_fits", out=tmp_path / "set.h5")
    actual, data = bnnrg.datasets.read_set(tmp_path / "set.h5"), bnnrg.datasets.mirabest()
    archive_images = {
        name: image
        for split in (data.train, data.validation)
        for name, image in zip(split.ids, split.images, strict=True)
    }
    assert len(actual) == 128
    np.testing.assert_array_equal(
        actual.images, [archive_images[name.removesuffix(".fits")] for name in actual.ids]
    )


@pytest.mark.real_data
def test_real_headers_give_expected_beams_and_statuses():
    directory = Path(os.environ["BNNRG_DATA"]) / "survey"
    assert extract_stamps(directory / "aegean/AIPS_header.fits")[0].beam_widths == pytest.approx((45, 45))
    assert extract_stamps(directory / "aegean/WCS_edge.fits")[0].pixels is None
    assert extract_stamps(directory / "caesar", pixel_arcsec=1.8)[0].beam_widths == pytest.approx(
        (6.4, 5.4), abs=0.01
    )
    assert [stamp.status for stamp in extract_stamps(directory / "first_3c")] == ["ok"] * 3
