"""Assignment of catalogue rows to overlapping mosaics."""

import os
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table

import bnnrg
from bnnrg.images.cutouts import MAX_OPEN_MOSAICS, CutoutExtractor, open_mosaic
from bnnrg.images.fits import ImageOptions
from bnnrg.images.input_files import identify_files
from bnnrg.survey.extraction import ExtractionTask
from bnnrg.survey.sources import open_sources
from sky_examples import (
    DEC,
    RA,
    extract_stamps,
    get_reference_image,
    make_catalogue,
    make_header,
    render_image,
    write_image,
)

pytestmark = pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")


@pytest.mark.parametrize(
    ("image_name", "map_name"),
    [
        ("mosaic.fits", "mosaic.rms.fits"),
        ("mosaic.fits", "mosaic-psf.fits"),
        ("mosaic.fits", "mosaic.smooth.fits"),
        ("mosaic.fits", "rms.fits"),
        ("field-MFS-image-pb.fits", "field-MFS-psf.fits"),
        ("image.i.SB1.restored.fits", "noiseMap.image.i.SB1.fits"),
    ],
)
def test_auxiliary_map_is_skipped_unless_named(image_name, map_name, tmp_path):
    write_image(tmp_path / image_name, np.where(np.arange(360) < 130, np.nan, get_reference_image()))
    write_image(tmp_path / map_name, get_reference_image()[::-1])
    for images in tmp_path, sorted(tmp_path.iterdir()):
        with pytest.warns(bnnrg.InputWarning, match=f"skipped {map_name}"):
            assert extract_stamps(images, make_catalogue())[0].image_name == image_name
    names = [map_name, image_name]
    stamps = extract_stamps(tmp_path, make_catalogue((RA, DEC), (RA, DEC), file=names))
    assert [stamp.image_name for stamp in stamps] == names


def test_overlapping_stamps_are_independent_of_row_order(tmp_path):
    original_bytes = (path := write_image(tmp_path / "a.fits", get_reference_image())).read_bytes()
    table = make_catalogue((RA, DEC), (RA + 0.01, DEC))
    for first, second in zip(
        extract_stamps(path, table), extract_stamps(path, table[::-1])[::-1], strict=True
    ):
        np.testing.assert_array_equal(first.pixels, second.pixels)
    assert path.read_bytes() == original_bytes


def test_mosaic_with_most_valid_pixels_is_selected(tmp_path):
    masked_image = get_reference_image().copy()
    masked_image[:120] = np.nan
    paths = [
        write_image(tmp_path / "masked.fits", masked_image),
        write_image(tmp_path / "complete.fits", get_reference_image()[60:], CRPIX2=100.5),
        write_image(tmp_path / "edge.fits", get_reference_image()[150:], CRPIX2=10.5),
    ]
    for order in paths, paths[::-1]:
        (stamp,) = extract_stamps(order, make_catalogue())
        assert (stamp.image_name, stamp.valid_fraction) == ("complete.fits", 1)


def test_file_column_selects_mosaic(tmp_path):
    for name in "ab":
        write_image(tmp_path / f"{name}.fits", get_reference_image(), BMAJ=0.0015)
    with pytest.warns(bnnrg.InputWarning, match="b.fits has the pixel grid of a.fits"):
        stamps = extract_stamps(tmp_path, make_catalogue(*[(RA, DEC)] * 2, file=["b.fits", ""]))
    assert [stamp.image_name for stamp in stamps] == ["b.fits", "a.fits"]
    with pytest.raises(bnnrg.InputError, match=r"the file 'c\.fits' has no unique match"):
        extract_stamps(tmp_path, make_catalogue(*[(RA, DEC)] * 2, file=["b.fits", "c.fits"]))


@pytest.mark.parametrize("has_positions", [False, True])
def test_image_name_is_shortest_unique_path_and_selects_its_image(has_positions, tmp_path):
    names = ["e1/image.fits", "e2/image.fits", "other.fits", "other.fits.gz"]
    paths = [tmp_path / "e1/image.fits", *(tmp_path / "e2" / Path(name).name for name in names[1:])]
    for index, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        write_image(path, get_reference_image(), BMAJ=(index + 6) / 3600)
    table = make_catalogue(*[(RA, DEC)] * 4, file=names[::-1])
    stamps = extract_stamps(paths, table if has_positions else table[["file"]])
    assert [stamp.image_name for stamp in stamps] == names[::-1]
    assert [stamp.beam_widths[0] for stamp in stamps] == pytest.approx([9, 8, 7, 6])


def test_file_column_matches_symbolic_link_or_its_target(tmp_path):
    (link := tmp_path / "link.fits").symlink_to(write_image(tmp_path / "target.fits", get_reference_image()))
    stamps = extract_stamps(link, make_catalogue(*[(RA, DEC)] * 2, file=["link.fits", "target.fits"]))
    assert [stamp.image_name for stamp in stamps] == ["link.fits"] * 2


@pytest.mark.parametrize("table", [None, make_catalogue()])
def test_image_replaced_during_run_is_rejected(table, tmp_path):
    sources = open_sources(path := write_image(tmp_path / "a.fits", get_reference_image()), table)
    extract_shard = ExtractionTask(CutoutExtractor())
    assert extract_shard(sources.create_batch(np.arange(1))).is_ok.all()
    write_image(tmp_path / "new.fits", get_reference_image()[1:]).replace(path)
    with pytest.raises(bnnrg.InputError, match=r"a\.fits changed during the run"):
        extract_shard(sources.create_batch(np.arange(1)))
    with pytest.raises(bnnrg.InputError, match=r"a\.fits changed during the run"):
        sources.check_unchanged()


def test_mosaic_is_closed_when_it_leaves_the_cache(tmp_path):
    paths = [
        write_image(tmp_path / f"{index}.fits", np.ones((4, 4))) for index in range(MAX_OPEN_MOSAICS + 1)
    ]
    streams = []
    for file in identify_files(paths):
        image = open_mosaic(file, ImageOptions())
        assert image[0:2, 0:2].all()
        streams.append(image._file)
    assert [stream.closed for stream in streams] == [True] + [False] * MAX_OPEN_MOSAICS
    open_mosaic.cache_clear()
    assert all(stream.closed for stream in streams)


@pytest.mark.parametrize(
    ("unit", "ra", "dec"), [("hour", RA / 15, DEC), ("rad", np.radians(RA), np.radians(DEC))]
)
def test_unitless_hours_and_radians_require_unit_option(unit, ra, dec, tmp_path):
    path, table = (
        write_image(tmp_path / "a.fits", render_image(make_header())),
        Table({"ra": [ra], "dec": [dec]}),
    )
    with pytest.raises(bnnrg.InputError, match=f"--ra-unit {unit}"):
        extract_stamps(path, table)
    assert extract_stamps(path, table, ra_unit=unit)[0].status == "ok"


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("image", "table", "row_count"),
    [
        ("aegean/1904-66_SIN.fits", "aegean/1904_comp.fits", 51),
        ("aegean/1904-66_SIN.fits", "aegean/1904_auto_comp.vot", 53),
        ("pybdsf/*I.fits", "pybdsf/*.srl", 43),
        ("pybdsf/*I.fits", "pybdsf/*.srl.FITS", 43),
        ("selavy/epoch01.fits", "selavy/*.xml", 4),
    ],
)
def test_source_finder_catalogues_locate_their_sources(image, table, row_count):
    directory = Path(os.environ["BNNRG_DATA"]) / "survey"
    stamps = extract_stamps(next(directory.glob(image)), next(directory.glob(table)))
    central_peaks = [stamp.pixels[73:77, 73:77].max() for stamp in stamps if stamp.status == "ok"]
    assert len(stamps) == row_count
    assert np.count_nonzero(central_peaks) > 0.8 * row_count
