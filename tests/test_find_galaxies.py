"""``find_galaxies``, and ``classify`` with the survey posterior, on a simulated field."""

import errno
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pandas as pd
import pytest
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.cosmology import Planck18
from astropy.io import fits
from astropy.io.votable.ucd import check_ucd
from astropy.nddata import NDData
from astropy.table import Table
from astropy.wcs import WCS
from matplotlib.figure import Figure
from PIL import Image
from regions import Regions

import bnnrg
from bnnrg.catalogues.readers import read_catalogue
from bnnrg.survey import galaxy_task, regions
from bnnrg.survey.galaxy_columns import format_names
from bnnrg.survey.hosts import read_hosts
from bnnrg.survey.simulated_field import NOISE_JY, add_gaussian, create_header, simulate_noise
from examples import LOOPBACK_CLUSTER
from sky_examples import assert_tables_equal

pytestmark = pytest.mark.xdist_group("galaxies")

SHAPE, OPTIONS = (240, 900), {"draws": 10, "progress": False}
HEADER = create_header(SHAPE, 1.8, 5.4)
DOUBLE, JET, POINT, EDGE = range(4)
CENTRES = np.array([[60.0, 450], [120, 150], [180, 750], [238, 300]])
"""The row and column of each galaxy. The double lies across the middle column."""
LOBES = CENTRES[DOUBLE] + [[6, -12], [-6, 12]]


@cache
def get_pixels():
    values = np.clip(simulate_noise(SHAPE, 3, np.random.default_rng(0)), -4, 4)
    for lobe in LOBES:
        add_gaussian(values, lobe, 3.5, 80)
        add_gaussian(values, 0.75 * lobe + 0.25 * CENTRES[DOUBLE], 6, 25)
    for offset in range(-18, 19, 3):
        add_gaussian(values, CENTRES[JET] + [offset, 0], 3 + abs(offset) / 5, 40 * np.exp(-abs(offset) / 9))
    for centre in CENTRES[POINT:]:
        add_gaussian(values, centre, 3, 100)
    return NOISE_JY * values


def create_hdu():
    return fits.PrimaryHDU(get_pixels().copy(), HEADER)


def convert_to_sky(pixels):
    return WCS(HEADER).pixel_to_world(*np.transpose(pixels)[::-1])


@cache
def get_table():
    """Return the galaxies of the whole field. Callers must not modify the table."""
    return bnnrg.find_galaxies(create_hdu(), **OPTIONS)


def assert_galaxies_equal(actual, expected, ignored=("bnn_image",)):
    for name in set(expected.colnames).difference(ignored):
        if expected[name].dtype.kind == "f":
            np.testing.assert_allclose(actual[name], expected[name], rtol=1e-6, atol=1e-5, err_msg=name)
        else:
            assert actual[name].tolist() == expected[name].tolist(), name


@pytest.fixture
def path(tmp_path):
    create_hdu().writeto(tmp_path / "field.fits")
    return tmp_path / "field.fits"


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(regions, "TILE_BEAMS", 50)
    monkeypatch.setattr(regions, "MAX_ENLARGED_TILE_PIXELS", 0)
    monkeypatch.setattr(regions, "BATCH_PIXELS", 400_000)


def test_each_galaxy_has_one_row_with_its_measurements():
    table = get_table()
    assert table["bnn_galaxy_id"].tolist() == [1, 2, 3, 4]
    assert table["bnn_class"].tolist()[:3] == ["FRII", "FRI", "compact"]
    assert table["bnn_grade"][POINT] == "too small or faint"
    assert table["bnn_edge"].tolist() == [False, False, False, True]
    positions = SkyCoord(table["bnn_ra"], table["bnn_dec"])
    assert positions.separation(convert_to_sky(CENTRES)).arcsec.max() < 5.4
    expected_fluxes = NOISE_JY * np.array([2 * (80 * (3.5 / 3) ** 2 + 25 * 4), 100])
    np.testing.assert_allclose(table["bnn_flux"][[DOUBLE, POINT]], expected_fluxes, rtol=0.05)
    # East is towards lower columns, so the lobe to the north is also to the east.
    assert table["bnn_position_angle"][DOUBLE] == pytest.approx(np.degrees(np.arctan2(12, 6)), abs=2)
    assert table["bnn_size"][DOUBLE] == pytest.approx(1.8 * np.hypot(12, 24), abs=5.4)
    np.testing.assert_allclose(sum(table[f"bnn_p_{name}"] for name in ("FRI", "FRII", "compact")), 1, 1e-5)
    for column in table.itercols():
        assert column.description
        assert check_ucd(column.meta["ucd"], check_controlled_vocabulary=True), column.name


@pytest.mark.usefixtures("small_tiles")
def test_result_is_independent_of_tiling():
    assert_galaxies_equal(bnnrg.find_galaxies(create_hdu(), **OPTIONS), get_table())


@pytest.mark.parametrize(("stop", "start"), [(600, 300), (452, 400), (500, 447)])
def test_galaxy_in_two_mosaics_is_found_once_and_whole(stop, start):
    mosaics = [
        (get_pixels()[:, columns], WCS(HEADER)[:, columns]) for columns in (slice(stop), slice(start, None))
    ]
    table = bnnrg.find_galaxies(mosaics, beam_arcsec=5.4, **OPTIONS)
    np.testing.assert_allclose(np.sort(table["bnn_flux"]), np.sort(get_table()["bnn_flux"]), rtol=0.04)
    rows = bnnrg.classify(mosaics, convert_to_sky(LOBES), beam_arcsec=5.4, **OPTIONS)
    assert rows["bnn_galaxy_id"].tolist() == [1, 1]
    assert rows["bnn_flux"][0] == pytest.approx(get_table()["bnn_flux"][DOUBLE], rel=0.04)


@pytest.mark.usefixtures("small_tiles")
def test_classify_gives_each_position_the_row_of_its_galaxy():
    pixels = [*LOBES, CENTRES[DOUBLE], CENTRES[JET] + [15, 0], CENTRES[POINT], [150, 600], [-50, 0]]
    table = bnnrg.classify(create_hdu(), convert_to_sky(pixels), **OPTIONS)
    assert table["bnn_status"].tolist() == ["ok"] * 5 + ["nothing above the noise", "off the images"]
    assert table["bnn_galaxy_id"].tolist() == [1, 1, 1, 2, 3, None, None]
    assert table["bnn_class"].tolist()[5:] == ["", ""]
    assert_galaxies_equal(table[:5], get_table()[[DOUBLE] * 3 + [JET, POINT]], ["bnn_ra", "bnn_dec"])
    np.testing.assert_allclose(table["bnn_host_ra"][:3], get_table()["bnn_ra"][DOUBLE])
    assert "\n3 galaxies\n" in bnnrg.summary(table)
    assert "\n1 galaxy\n" in bnnrg.summary(table[:3])
    with pytest.warns(bnnrg.InputWarning, match="2 of 7 components are in no galaxy"):
        galaxies = bnnrg.find_galaxies(create_hdu(), convert_to_sky(pixels), **OPTIONS)
    assert galaxies["bnn_component_count"].tolist() == [3, 1, 1]
    assert_galaxies_equal(galaxies, get_table()[:3])


def test_hosts_give_their_columns_size_and_luminosity():
    positions = convert_to_sky([[20, 20], CENTRES[POINT], CENTRES[DOUBLE]])
    hosts = pd.DataFrame({"id": ["a", "b", "c"], "RA": positions.ra.deg, "Dec": positions.dec.deg})
    hosts["z"], hosts["z_phot"] = [19.5, 21, 20], [0.1, -99, 0.7]
    with pytest.warns(bnnrg.InputWarning, match="column z does not hold redshifts"):
        table = bnnrg.find_galaxies(create_hdu(), hosts=hosts, **OPTIONS)
    assert table["bnn_host_index"].tolist() == [2, None, 1, None]
    assert table["host_id"].tolist() == ["c", None, "b", None]
    assert np.isnan(table["bnn_luminosity"][1:]).all()
    row, distance = table[DOUBLE], Planck18.luminosity_distance(0.7)
    assert row["bnn_ra"] == pytest.approx(positions[2].ra.deg, abs=1e-6)
    scale = Planck18.kpc_proper_per_arcmin(0.7).value / 60
    assert row["bnn_physical_size"] == pytest.approx(row["bnn_size"] * scale, rel=1e-3)
    luminosity = 4 * np.pi * distance**2 * float(row["bnn_flux"]) * units.Jy * 1.7**-0.3
    assert row["bnn_luminosity"] == pytest.approx(luminosity.to_value("W/Hz"), rel=1e-3)


def test_redshifts_with_decimal_commas_are_read(tmp_path):
    (path := tmp_path / "hosts.csv").write_text("RA;DEC;z best;count\n10,5;2,25;0,110;1,200\n11;3;1,310;7\n")
    hosts = read_hosts(path)
    assert (hosts.redshifts.tolist(), hosts.table["count"].tolist()) == ([0.11, 1.31], ["1,200", "7"])


def test_scheme_and_class_prior_change_probabilities():
    table = bnnrg.find_galaxies(create_hdu(), scheme="radiogalaxynet", **OPTIONS)
    names = "FRI", "FRII", "FRX", "R", "compact"
    np.testing.assert_allclose(sum(table[f"bnn_p_{name}"] for name in names), 1, 1e-5)
    before, after = (
        bnnrg.find_galaxies(create_hdu(), draws=1, class_prior=prior)
        for prior in (None, {"FRI": 9, "FRII": 1})
    )
    fri, frii, _ = bnnrg.pretrained("survey").class_counts
    ratios = after["bnn_p_FRI"] / after["bnn_p_FRII"] / (before["bnn_p_FRI"] / before["bnn_p_FRII"])
    np.testing.assert_allclose(ratios, 9 * frii / fri, rtol=1e-3)


def test_command_writes_table_segmentation_and_regions(path, run_command, tmp_path):
    out, segmentation, region_path = (tmp_path / name for name in ("g.csv", "ids.fits.gz", "g.reg"))
    arguments = "find-galaxies", path, "--draws", 10, "--out", out, "--regions", region_path, "--segmentation"
    assert "one of the inputs" in run_command(*arguments, path, "--overwrite")[2]
    status, output, _ = run_command(*arguments, segmentation)
    assert (status, output.splitlines()[0]) == (0, "4 galaxies")
    ids, header = fits.getdata(segmentation, header=True)
    outlines = Regions.read(region_path)[::2]
    for row, outline in zip(read_catalogue(out), outlines, strict=True):
        y, x = np.nonzero(ids == row["bnn_galaxy_id"])
        assert [x.min(), x.max(), y.min(), y.max()] == list(
            row["bnn_x_min", "bnn_x_max", "bnn_y_min", "bnn_y_max"]
        )
        assert outline.contains(WCS(header).pixel_to_world(x, y), WCS(HEADER)).all()
        assert outline.meta["text"] == f"{row['bnn_galaxy_id']} {row['bnn_class']}"
    assert bnnrg.cutouts(path, out, out=tmp_path / "set.h5").stamp_count == 4
    assert bnnrg.classify(tmp_path / "set.h5", **OPTIONS)["bnn_class"].tolist()[:3] == [
        "FRII",
        "FRI",
        "compact",
    ]
    ax = bnnrg.reports.plot_galaxies(path, read_catalogue(out), Figure().add_subplot())
    assert len(ax.patches) == 4
    assert ax.texts[0].get_text().startswith(get_table()["bnn_name"][DOUBLE])


def test_cutouts_of_each_kind_are_classified_at_their_centres(tmp_path):
    window = np.s_[0:121, 390:511]
    fits.PrimaryHDU(get_pixels()[window], WCS(HEADER)[window].to_header()).writeto(tmp_path / "a.fits")
    (tmp_path / "b.fits").write_bytes((tmp_path / "a.fits").read_bytes()[:9000])
    stamp = np.where(get_pixels() > 3 * NOISE_JY, get_pixels(), 0)[45:195, 75:225]
    Image.fromarray((255 * (stamp / stamp.max())).astype(np.uint8)).save(tmp_path / "c.png")
    with pytest.warns(bnnrg.InputWarning, match="b.fits: truncated|no beam"):
        table = bnnrg.classify(sorted(tmp_path.glob("?.*")), **OPTIONS)
    assert table["bnn_class"].tolist() == ["FRII", "", "FRI"]
    assert table["bnn_image"].tolist() == ["a.fits", "b.fits", "c.png"]
    assert table["bnn_beam"][0] == pytest.approx(5.4, rel=0.1)


def test_objects_give_same_table_as_file(path):
    expected, values = bnnrg.find_galaxies(path, **OPTIONS), get_pixels()
    milli_jansky = 1000 * values * units.mJy / units.beam
    for image in (
        fits.HDUList(create_hdu()),
        [(values, HEADER)],
        NDData(milli_jansky, wcs=WCS(HEADER), meta=HEADER),
    ):
        actual = bnnrg.find_galaxies(image, **OPTIONS)
        np.testing.assert_allclose(actual["bnn_flux"], expected["bnn_flux"], rtol=1e-4)
        assert actual["bnn_name"].tolist() == expected["bnn_name"].tolist()


def test_image_without_galaxies_gives_empty_table(tmp_path):
    for values in get_pixels()[:100, :100], np.full((50, 50), np.nan), np.zeros((50, 50)):
        table = bnnrg.find_galaxies((values, HEADER), out=tmp_path / "out.fits", overwrite=True)
        assert (len(table), table.colnames) == (0, get_table().colnames)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": np.zeros((9, 9))}, r"a pair \(array, WCS\)"),
        ({"posterior": "pretrained"}, "classifies stamps"),
        ({"scheme": "other"}, "choose from default, radiogalaxynet"),
        ({"hosts": Table({"a": [1]})}, "hosts: no position columns .* --host-ra and --host-dec"),
        ({"hosts": Table({"ra": [1], "dec": [1], "z": [20]}), "redshift": "z"}, "does not hold redshifts"),
        ({"scheduler": "tcp://127.0.0.1:1"}, "images must be files"),
    ],
)
def test_invalid_argument_is_named(options, message):
    with pytest.raises(bnnrg.InputError, match=message):
        bnnrg.find_galaxies(**{"images": create_hdu()} | options)


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("survey.regions.MAX_IMAGE_SIDE", "a side of 240 pixels"),
        ("survey.hosts.MAX_HOST_COUNT", "2 rows"),
        ("detection.sky_image.MAX_EMISSION_PIXELS", "exceed 3 sigma"),
    ],
)
def test_input_past_limit_is_refused(limit, message, monkeypatch):
    monkeypatch.setattr(f"bnnrg.{limit}", 1)
    with pytest.raises(bnnrg.InputError, match=message):
        bnnrg.find_galaxies(create_hdu(), hosts=convert_to_sky(LOBES))


def test_sidelobe_of_bright_source_is_graded():
    hdu = create_hdu()
    for offset, peak in (0, 3000), (50, 9), (60, -9):
        add_gaussian(hdu.data, CENTRES[POINT] - [0, offset], 3, peak * NOISE_JY)
    table = bnnrg.find_galaxies(hdu, **OPTIONS)
    assert table["bnn_x_min"][table["bnn_grade"] == "likely sidelobe"].tolist() == [pytest.approx(698, abs=1)]


def test_names_are_truncated_coordinates():
    names = format_names(np.array([187.705930, 359.9999999, np.nan]), np.array([12.391123, -0.50027, np.nan]))
    assert names.tolist() == ["J123049.4+122328", "J235959.9-003000", ""]


@pytest.mark.usefixtures("small_tiles")
def test_run_resumes_after_full_disk(path, tmp_path, monkeypatch):
    def fail_on_third_batch(self, batch):
        if len(batches) == 2 and not is_resumed:
            raise OSError(errno.ENOSPC, "No space left on device")
        batches.append(batch)
        return process_batch(self, batch)

    batches, is_resumed, process_batch = [], False, galaxy_task.GalaxyTask.__call__
    monkeypatch.setattr(galaxy_task.GalaxyTask, "__call__", fail_on_third_batch)
    with pytest.raises(OSError, match="No space"):
        bnnrg.find_galaxies(path, out=tmp_path / "out.fits", **OPTIONS)
    is_resumed = True
    assert_galaxies_equal(bnnrg.find_galaxies(path, out=tmp_path / "out.fits", **OPTIONS), get_table())
    assert sum(len(batch.regions) for batch in batches) == 2 * 6
    assert not (tmp_path / "out.fits.shards").exists()


@pytest.mark.usefixtures("small_tiles")
def test_cluster_run_survives_worker_loss(path):
    from distributed import Client, LocalCluster

    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **LOOPBACK_CLUSTER) as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor(1) as thread,
    ):
        workers = client.run(os.getpid)
        result = thread.submit(bnnrg.find_galaxies, path, scheduler=cluster.scheduler_address, **OPTIONS)
        while not (busy_workers := [address for address, tasks in client.processing().items() if tasks]):
            assert not result.done(), result.result()
            time.sleep(0.01)
        os.kill(workers[busy_workers[0]], signal.SIGKILL)
        table = result.result(timeout=120)
    assert_tables_equal(table, bnnrg.find_galaxies(path, workers=1, **OPTIONS))
