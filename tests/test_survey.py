"""The output of ``classify`` with a classifier of stamps, for mosaics, cutouts and HDF5 sets."""

import hashlib
import json
import os
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from astropy.io.votable.ucd import check_ucd
from astropy.table import Table
from scipy import ndimage

import bnnrg
from bnnrg import datasets
from bnnrg.catalogues.columns import convert_to_strings
from bnnrg.catalogues.readers import read_catalogue
from bnnrg.datasets.mightee_field import LABELS_FILE_NAME
from bnnrg.galaxies.pretrained import PRETRAINED_PATHS
from examples import write_set
from sky_examples import (
    DEC,
    DOUBLE,
    FAST_OPTIONS,
    JETS,
    RA,
    STAMP_OPTIONS,
    SURVEY_CLASSES,
    SURVEY_NAMES,
    assert_tables_equal,
    make_header,
    render_image,
    write_image,
    write_survey,
)

pytestmark = [
    pytest.mark.xdist_group("survey"),
    pytest.mark.optimised,
    pytest.mark.filterwarnings("ignore::bnnrg.ConvergenceWarning"),
]


@pytest.fixture
def survey(tmp_path_factory):
    """The paths of the simulated mosaic and its catalogue."""
    return write_survey(tmp_path_factory.mktemp("survey"))


@pytest.mark.parametrize("extension", ["fits", "parquet", "ecsv", "csv", "vot"])
def test_every_row_has_class_or_status_in_each_format(extension, survey, run_command, tmp_path):
    out = tmp_path / f"out.{extension}"
    status, output, _ = run_command(
        "classify",
        survey[0],
        "--catalogue",
        survey[1],
        "--out",
        out,
        "--draws",
        16,
        "--posterior",
        "pretrained",
    )
    table, input_table = read_catalogue(out), Table.read(survey[1])
    assert status == 0
    assert "8 sources: 2 no position, 1 off the images, 5 ok" in output
    assert table.colnames[:4] == input_table.colnames
    assert (convert_to_strings(table["name"]), table["id"].tolist()) == (
        SURVEY_NAMES,
        input_table["id"].tolist(),
    )
    assert convert_to_strings(table["bnn_class"])[:4] == SURVEY_CLASSES
    assert convert_to_strings(table["bnn_class"])[5:] == [""] * 3
    assert convert_to_strings(table["bnn_unresolved"])[:5] == ["False"] * 4 + ["True"]
    assert np.isnan(np.ma.filled(table["bnn_p_FRI"], np.nan)[5:]).all()
    assert table.meta["BNN_HASH"] == hashlib.sha256(PRETRAINED_PATHS["pretrained"].read_bytes()).hexdigest()
    assert json.loads(table.meta["BNN_SETS"])["draws"] == 16
    assert {path.name for path in tmp_path.iterdir()} <= {out.name, "out.csv.json", "cache"}
    assert "--overwrite" in run_command("classify", survey[0], "--catalogue", survey[1], "--out", out)[2]


def test_columns_equal_prediction_of_stamps(survey, tmp_path):
    bnnrg.cutouts(*survey, out=tmp_path / "set.h5")
    prediction = bnnrg.pretrained().predict(bnnrg.datasets.read_set(tmp_path / "set.h5"), 8, seed=3)
    for table in (
        bnnrg.classify(*survey, seed=3, **STAMP_OPTIONS)[:5],
        bnnrg.classify(tmp_path / "set.h5", seed=3, **STAMP_OPTIONS),
    ):
        np.testing.assert_array_equal(table["bnn_p_FRII"], prediction.probs[:, 1])
        np.testing.assert_array_equal(table["bnn_p_FRI_high"], prediction.interval()[1, :, 0])
        for name in "entropy", "mutual_information", "energy", "shift_pvalue":
            np.testing.assert_allclose(table[f"bnn_{name}"], getattr(prediction, name), rtol=1e-6)
    draws = np.exp(prediction.logits[..., 0] - np.logaddexp.reduce(prediction.logits, -1))
    counts = (np.random.default_rng(0).random((20_000, *draws.shape)) < draws).sum(-1)
    assert json.loads(table.meta["BNN_SUMM"])["totals"]["FRI"] == pytest.approx(
        [counts.mean(), counts.std()], abs=0.02
    )


def test_class_prior_multiplies_odds(survey):
    unweighted, weighted = (
        bnnrg.classify(*survey, "pretrained", draws=1, class_prior=prior)[:5]
        for prior in (None, {"FRI": 9, "FRII": 1})
    )
    fri, frii = bnnrg.pretrained().provenance.class_counts
    odds = [table["bnn_p_FRI"] / table["bnn_p_FRII"] for table in (unweighted, weighted)]
    np.testing.assert_allclose(odds[1] / odds[0], 9 * frii / fri, rtol=1e-4)
    with pytest.raises(bnnrg.InputError, match="each of FRI, FRII"):
        bnnrg.classify(*survey, class_prior={"FRI": 0.9})


def test_classify_handles_sizes_previous_columns_and_empty_catalogues(survey):
    table = Table.read(survey[1])
    table["LAS"] = np.arange(8) * 100.0
    first = bnnrg.classify(survey[0], table, size="las", **STAMP_OPTIONS)
    assert first["bnn_too_large"].tolist()[:4] == [False, False, False, True]
    assert "bnn_class" not in table.colnames
    assert_tables_equal(
        bnnrg.classify(survey[0], first, **STAMP_OPTIONS)[["previous_bnn_class"]],
        Table({"previous_bnn_class": first["bnn_class"]}),
    )
    assert bnnrg.classify(survey[0], table[:0], **STAMP_OPTIONS).colnames == first.colnames
    with pytest.warns(bnnrg.InputWarning, match="no position .* lies on the images"):
        assert bnnrg.classify(survey[0], table[5:6], **STAMP_OPTIONS)["bnn_status"].tolist() == [
            "off the images"
        ]


def test_unreadable_cutout_does_not_abort_run(run_command, tmp_path):
    valid_path, truncated_path = (
        write_image(tmp_path / "z.fits", render_image(make_header(), sources=[(RA, DEC, DOUBLE)])),
        tmp_path / "a.fits",
    )
    truncated_path.write_bytes(valid_path.read_bytes()[:9000])
    with pytest.warns(bnnrg.InputWarning, match="a.fits: truncated FITS file"):
        table = bnnrg.classify([valid_path, truncated_path], **STAMP_OPTIONS)
    assert table["bnn_class"].tolist() == ["FRII", ""]
    assert table["bnn_ra"][0] == pytest.approx(RA)
    assert run_command("classify", truncated_path, "--out", tmp_path / "out.csv")[2].startswith(
        "error: a.fits: truncated FITS file"
    )
    assert "one of the inputs" in run_command("classify", valid_path, "--out", valid_path, "--overwrite")[2]
    assert "choose from" in run_command("classify", valid_path, "--out", tmp_path / "out.xlsx")[2]


def test_set_gives_same_columns_as_its_mosaic(survey, tmp_path):
    bnnrg.cutouts(*survey, out=tmp_path / "set.h5", beam_arcsec=np.float32(7))
    assert bnnrg.datasets.read_set(tmp_path / "set.h5").resolution.beam_arcsec == 7
    direct = bnnrg.classify(*survey, beam_arcsec=7, seed=np.int64(0), **STAMP_OPTIONS)[:5]
    columns = [name for name in direct.colnames[4:] if name != "bnn_image"]
    assert_tables_equal(bnnrg.classify(tmp_path / "set.h5", **STAMP_OPTIONS)[columns], direct[columns])
    assert direct["bnn_coarse_beam"].all()


def test_set_is_resampled_from_another_pixel_scale(survey, tmp_path):
    bnnrg.cutouts(
        *survey, out=tmp_path / "set.h5", resolution=bnnrg.sky.Resolution(pixel_arcsec=1.5), image_size=95
    )
    table = bnnrg.classify(tmp_path / "set.h5", **STAMP_OPTIONS)
    assert table["bnn_class"].tolist()[:4] == SURVEY_CLASSES
    np.testing.assert_allclose(table["bnn_valid_fraction"], (95 * 1.5 / 270) ** 2, atol=0.01)
    with pytest.raises(bnnrg.InputError, match=r"pixels of 1\.5 arcsec"):
        bnnrg.pretrained().predict(bnnrg.datasets.read_set(tmp_path / "set.h5"))
    with h5py.File(tmp_path / "set.h5") as file:
        assert table["ids"].tolist() == file["ids"].asstr()[()].tolist() == SURVEY_NAMES[:5]


@pytest.mark.filterwarnings("ignore:.* has too few galaxies")
def test_classify_uses_posterior_classes_and_resolution(survey, run_command, tmp_path):
    table = Table.read(survey[1])[np.arange(20) % 5]
    table["morphology"] = np.array(["double", "jets", "Double", "jets", "point"])[np.arange(20) % 5]
    table.write(catalogue_path := tmp_path / "labelled.ecsv")
    data, out = tmp_path / "set.h5", tmp_path / "p.h5"
    resolution_options = "--stamp-pixel-arcsec", 3, "--stamp-beam-arcsec", 9, "--image-size", 64
    run_command(
        "cutouts",
        survey[0],
        "--catalogue",
        catalogue_path,
        "--label",
        "morphology",
        "--out",
        data,
        *resolution_options,
    )
    assert (
        "point"
        in run_command("fit", "--data", data, "--start", "pretrained", "--epochs", 60, "--out", out)[1]
    )
    classified = bnnrg.classify(*survey, out, **FAST_OPTIONS)[:5]
    assert classified["bnn_class"].tolist() == ["Double", "jets", "Double", "jets", "point"]
    expected = bnnrg.load(out).predict(bnnrg.datasets.read_set(data)[:5], 8).probs[:, 2]
    np.testing.assert_array_equal(classified["bnn_p_point"], expected)


def test_mightee_is_extracted_with_each_recipe(tmp_path):
    for name, ra, components, projection in ("COSMOS", 150, DOUBLE, "SIN"), ("XMMLSS", 35, JETS, "TAN"):
        header = make_header((500, 500), 1.1, (ra, 2), projection, BMAJ=5 / 3600, BMIN=5 / 3600)
        values = render_image(header, (500, 500), [(ra, 2, components)], (5, 5, 0), noise=0.02)
        write_image(
            tmp_path / f"{name}_image.fits", values[None, None] if projection == "SIN" else values, header
        )
        columns = [
            fits.Column("NAME", "9A", array=[name, f"{name}-2"]),
            *(fits.Column(key, "E", "DEG", array=[value] * 2) for key, value in (("RA", ra), ("DEC", 2))),
        ]
        fits.BinTableHDU.from_columns(columns).writeto(tmp_path / f"{name}_Level1.fits")
    votes = [
        ("COSMOS", "FRII", 0.8),
        ("XMMLSS", "FRI", 1.0),
        ("XMMLSS-2", "FRI", 0.6),
        ("COSMOS-2", "Point Source", 1),
    ]
    pd.DataFrame(votes, columns=["filename", "majority_classification", "vote_fraction"]).to_parquet(
        tmp_path / LABELS_FILE_NAME
    )

    data, paper = bnnrg.datasets.mightee(tmp_path), bnnrg.datasets.mightee(tmp_path, "paper")
    assert (data.ids.tolist(), data.labels.tolist()) == (["COSMOS", "XMMLSS"], [1, 0])
    assert bnnrg.evaluate(bnnrg.pretrained(), data, 8)["error"] == 0
    for images, pixel_arcsec in (data.images, 1.8), (paper.images, 1.1 * 114 / 150):
        lobe = ndimage.center_of_mass(images[0] * (images[0] > 100) * (np.arange(150) < 75))
        np.testing.assert_allclose(np.subtract(lobe, 74.5) * pixel_arcsec, [10, -20], atol=0.7)
    assert paper[:1].standardisation == (1.6e-5, 0.0038)


@pytest.mark.real_data
@pytest.mark.parametrize(("pixel_arcsec", "angle"), [(1.1, 0), (0.6, 0), (1.8, 37)])
def test_classes_are_stable_under_regridding(pixel_arcsec, angle, tmp_path):
    paths = sorted((Path(os.environ["BNNRG_DATA"]) / "first_fits").iterdir())[::3]
    size, cos, sin = round(300 / pixel_arcsec), np.cos(np.radians(angle)), np.sin(np.radians(angle))
    step = np.array([[cos, -sin], [sin, cos]]) * pixel_arcsec / 1.8
    for path in paths:
        values = np.nan_to_num(fits.getdata(path).astype(float))
        resampled = ndimage.affine_transform(
            values, step, 149.5 - step.sum(1) * (size - 1) / 2, (size, size), order=1
        )
        write_image(tmp_path / path.name, resampled, make_header((size, size), pixel_arcsec))
    original, regridded = (
        bnnrg.classify(images, None, "pretrained", draws=64)["bnn_class"] for images in (paths, tmp_path)
    )
    assert np.mean(original == regridded) >= 0.97


def test_unlabelled_set_rows_are_classified_with_empty_label(tmp_path):
    images = datasets.simulate(3).images
    path = write_set(tmp_path / "set.h5", images, [1, -1, -99], class_names=["a", "b"])
    table = bnnrg.classify(path, **STAMP_OPTIONS)
    assert (table["labels"].tolist(), table["bnn_status"].tolist()) == (["b", "", ""], ["ok"] * 3)


def test_summary_reports_shift_test_for_ten_or_more_sources(survey):
    rows = Table.read(survey[1])[np.full(10, 4)]
    tested, untested = (bnnrg.classify(survey[0], table, **STAMP_OPTIONS) for table in (rows, rows[:9]))
    assert json.loads(tested.meta["BNN_SUMM"])["differs"] is True
    assert json.loads(untested.meta["BNN_SUMM"]).keys() == {"totals", "notes"}
    assert "Flags: 10 unresolved, 0 edge" in bnnrg.summary(tested)
    assert "DIFFER" in bnnrg.summary(tested)
    assert "DIFFER" not in bnnrg.summary(tested[:9])


def test_added_columns_have_ucd_and_description(survey):
    table = bnnrg.classify(*survey, ra="RA", dec="DEC", **STAMP_OPTIONS)
    for name in table.colnames[4:]:
        assert table[name].description
        assert check_ucd(table[name].meta["ucd"], check_controlled_vocabulary=True), name
    assert table["bnn_ra"].unit == table["bnn_dec"].unit == "deg"


def test_output_does_not_replace_posterior(survey, tmp_path):
    (posterior_path := tmp_path / "p.h5").write_bytes(PRETRAINED_PATHS["pretrained"].read_bytes())
    (out := tmp_path / "out.fits").symlink_to(posterior_path)
    with pytest.raises(bnnrg.InputError, match="one of the inputs"):
        bnnrg.classify(*survey, posterior_path, out=out, overwrite=True, **FAST_OPTIONS)
    assert posterior_path.read_bytes() == PRETRAINED_PATHS["pretrained"].read_bytes()
