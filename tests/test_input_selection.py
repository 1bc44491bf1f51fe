"""Every file, HDU and option is either used or named in a message."""

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from PIL import Image

import bnnrg
from sky_examples import (
    extract_stamps,
    get_reference_image,
    get_reference_stamp,
    make_catalogue,
    make_header,
    write_field,
    write_image,
)


@pytest.mark.parametrize("table", [None, make_catalogue()])
@pytest.mark.parametrize("name", ["b.jpg", "nested/b.fits", "a.rms.fits", "table.fits"])
def test_skipped_directory_entry_is_named(name, table, tmp_path):
    write_image(tmp_path / "a.fits", get_reference_image())
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    if name == "table.fits":
        make_catalogue().write(path)
    else:
        write_image(path, get_reference_image())
    with pytest.warns(bnnrg.InputWarning, match=f"skipped .*{name.partition('/')[0]}"):
        assert [stamp.image_name for stamp in extract_stamps(tmp_path, table)] == ["a.fits"]


@pytest.mark.parametrize("names", [["double.fits", "noise.fits"], ["model_1.fits", "model_2.fits"]])
def test_cutout_is_kept_if_its_name_derives_from_no_other(names, tmp_path):
    for name in names:
        write_image(tmp_path / name, get_reference_image())
    assert [stamp.image_name for stamp in extract_stamps(tmp_path)] == names


@pytest.mark.parametrize("table", [None, make_catalogue()])
def test_second_image_extension_is_named(table, tmp_path):
    hdus = [fits.ImageHDU(get_reference_image()[::step], make_header()) for step in (-1, 1)]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(path := tmp_path / "a.fits")
    with pytest.warns(bnnrg.InputWarning, match="skipped HDU 2 of a.fits.*--hdu"):
        extract_stamps(path, table)
    np.testing.assert_array_equal(extract_stamps(path, table, hdu=2)[0].pixels, get_reference_stamp())


def test_missing_beams_are_counted_in_every_cutout(tmp_path):
    for index in range(13):
        write_image(
            tmp_path / f"{index:02}.fits", np.ones((4, 4)), make_header(BMAJ=None if index else 0.0015)
        )
    with pytest.warns(bnnrg.InputWarning, match=r"no beam is stated in 01\.fits, .*12 in total"):
        extract_stamps(tmp_path)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("a.fits", "plane", 3),
        ("a.fits", "pixel_arcsec", 1.5),
        ("a.fits", "ra", "RA"),
        ("a.fits", "ra_unit", "hour"),
        ("a.fits", "catalogue_table", 2),
        ("a.png", "hdu", 1),
    ],
)
def test_inapplicable_option_is_named(name, option, value, tmp_path):
    write_image(tmp_path / "a.fits", get_reference_image())
    Image.fromarray(get_reference_stamp()).save(tmp_path / "a.png")
    with pytest.warns(bnnrg.InputWarning, match=f"--{option.replace('_', '-')} {value}"):
        (stamp,) = extract_stamps(tmp_path / name, **{option: value})
    np.testing.assert_array_equal(stamp.pixels, get_reference_stamp())


def test_mosaic_requires_catalogue(tmp_path):
    with pytest.raises(bnnrg.InputError, match=r"mosaic\.fits is a mosaic.*--catalogue"):
        extract_stamps(write_field(tmp_path)[0])
    with pytest.warns(bnnrg.InputWarning, match="only the centre of a.fits.*--catalogue"):
        extract_stamps(write_image(tmp_path / "a.fits", np.tile(get_reference_image(), 2)))


def test_rows_that_share_a_mosaic_require_positions(tmp_path):
    path, positions = write_field(tmp_path)
    table = make_catalogue(*positions, file=[path.name] * 5)
    table.rename_columns(["RA", "DEC"], ["first", "second"])
    with pytest.raises(bnnrg.InputError, match=r"share the image mosaic\.fits.*--ra and --dec"):
        extract_stamps(path, table)
    assert [stamp.position for stamp in extract_stamps(path, table, ra="first", dec="second")] == positions


def test_positions_are_used_despite_preview(tmp_path):
    path, positions = write_field(tmp_path)
    Image.new("L", (8, 8)).save(tmp_path / "preview.png")
    with pytest.warns(bnnrg.InputWarning, match="skipped preview.png"):
        stamps = extract_stamps(tmp_path, make_catalogue(*positions, file=[path.name] * 5))
    assert [stamp.position for stamp in stamps] == positions


def test_cutout_without_row_is_named(tmp_path):
    for name in "ab":
        write_image(tmp_path / f"{name}.fits", get_reference_image())
    with pytest.warns(bnnrg.InputWarning, match="skipped b.fits: not named in the column 'file'"):
        assert len(extract_stamps(tmp_path, Table({"file": ["a.fits"], "label": ["FRI"]}))) == 1


def test_catalogue_table_selects_positions(tmp_path):
    path, positions = write_field(tmp_path)
    tables = [fits.BinTableHDU(make_catalogue(position)) for position in positions[:2]]
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(tmp_path / "tables.fits")
    assert extract_stamps(path, tmp_path / "tables.fits", catalogue_table=2)[0].position == positions[1]
