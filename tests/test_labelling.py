"""The review page, and training sets built from its label sheet."""

import base64
import csv
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table

import bnnrg
from bnnrg.datasets.splitting import split_stratified
from bnnrg.galaxies.pretrained import PRETRAINED_PATHS
from bnnrg.labelling.selection import select_galaxies
from bnnrg.survey.galaxy_rows import read_galaxy_rows
from sky_examples import (
    DEC,
    DOUBLE,
    FAST_OPTIONS,
    JETS,
    RA,
    STAMP_OPTIONS,
    make_catalogue,
    make_header,
    render_image,
    write_field,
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


def fill_label_sheet(sheet, labels):
    """Add ``labels`` by name, and save with semicolons and decimal commas, as a German locale does."""
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    with sheet.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        for row in rows:
            decimal_comma_cells = {
                name: row[name].replace(".", ",") for name in ("ra_deg", "dec_deg") if name in row
            }
            writer.writerow(row | decimal_comma_cells | {"label": labels.get(row["name"], "")})
    return rows


def test_label_sheet_round_trips_to_training_set(survey, run_command, tmp_path):
    table, page, sheet = tmp_path / "out.csv", tmp_path / "page.html", tmp_path / "page-labels.csv"
    bnnrg.classify(*survey, out=table, **STAMP_OPTIONS)
    assert run_command("review", table, "--out", page, "--random-share", 0.4)[0] == 0
    rows = fill_label_sheet(sheet, {"<b>": "fr 2", "'007": "FRII", "Cen Å": "FR1"})
    assert sorted(row["name"] for row in rows) == ["'007", "'=1+1", "'=1+1", "<b>", "Cen Å"]
    assert sorted(row["picked_by"] for row in rows) == ["margin"] * 3 + ["random"] * 2
    assert {row["file"] for row in rows} == {"mosaic.fits"}
    assert "contains labels" in run_command("review", table, "--out", page, "--overwrite")[2]
    output = run_command(
        "cutouts", survey[0], "--catalogue", sheet, "--label", "label", "--out", tmp_path / "set.h5"
    )[1]
    assert "FRI: 1\n  FRII: 2\nLeft out: 2 unlabelled" in output
    data = bnnrg.datasets.read_set(tmp_path / "set.h5")
    random_names = {row["name"].lstrip("'") for row in rows if row["picked_by"] == "random"}
    assert set(data.ids[~data.targeted]) == random_names & set(data.ids)
    assert sorted(data.ids) == ["007", "<b>", "Cen Å"]
    np.testing.assert_array_equal(bnnrg.pretrained().predict(data, 8).labels, data.labels)


def test_labels_join_cutouts_by_file_name(tmp_path):
    (directory := tmp_path / "cutouts").mkdir()
    for name, components in ("a", DOUBLE), ("b", JETS):
        write_image(
            directory / f"{name}.fits",
            render_image(make_header(), sources=[(RA, DEC, components)], noise=0.02),
        )
    sheet = bnnrg.review(bnnrg.classify(directory, **STAMP_OPTIONS), out=tmp_path / "page.html")
    fill_label_sheet(sheet, {"a.fits": "FRII", "b.fits": "FRI"})
    for table in sheet, Table({"file": ["b", "a.fits"], "label": ["FRI", "FRII"]}):
        bnnrg.cutouts(directory, table, label="label", out=tmp_path / "set.h5", overwrite=True)
        data = bnnrg.datasets.read_set(tmp_path / "set.h5")
        np.testing.assert_array_equal(bnnrg.pretrained().predict(data, 8).labels, data.labels)


@pytest.mark.filterwarnings("ignore:conformal sets of coverage", "ignore:.* has too few galaxies")
def test_targeted_sources_are_used_only_for_training():
    galaxies = bnnrg.datasets.simulate(40)
    data = bnnrg.Dataset(galaxies.images, galaxies.labels, targeted=np.arange(40) < 32)
    train, validation, test = split_stratified(data, 0)
    assert (train.targeted.sum(), len(validation), len(test)) == (32, 4, 4)
    assert bnnrg.evaluate(bnnrg.pretrained(), data, 8).sources == 8
    with pytest.warns(bnnrg.InputWarning, match="4 of FRI and 4 of FRII"):
        assert len(bnnrg.pretrained().conformalize(data).conformal.labels) == 8


@pytest.mark.parametrize(
    "edit_text",
    [
        lambda text: text.replace("label\n", "label,expert\n").replace(",\n", ",,FRI\n"),
        lambda text: text.replace("Cen Å", "Cen A"),
        lambda text: "".join(text.splitlines(keepends=True)[:-1]),
    ],
)
def test_only_unedited_sheet_is_replaced(edit_text, survey, tmp_path):
    table, page = bnnrg.classify(*survey, **FAST_OPTIONS), tmp_path / "page.html"
    bnnrg.review(table, out=page, count=2)
    sheet = bnnrg.review(table, out=page, overwrite=True)
    sheet.write_text(edit_text(sheet.read_text(encoding="utf-8")), encoding="utf-8")
    expected = page.read_bytes(), sheet.read_bytes()
    with pytest.raises(bnnrg.InputError, match="other edits"):
        bnnrg.review(table, out=page, overwrite=True)
    with pytest.raises(bnnrg.InputError, match="is a label sheet"):
        bnnrg.classify(*survey, out=sheet, overwrite=True)
    assert (page.read_bytes(), sheet.read_bytes()) == expected


def test_review_does_not_replace_any_input(survey, tmp_path):
    posterior_path, table_path = (
        shutil.copy(PRETRAINED_PATHS["pretrained"], tmp_path / "p.h5"),
        tmp_path / "out.csv",
    )
    bnnrg.classify(*survey, posterior_path, out=table_path, **FAST_OPTIONS)
    for path in survey[0], posterior_path, table_path, tmp_path / "out.csv.json":
        with pytest.raises(bnnrg.InputError, match="one of the inputs"):
            bnnrg.review(table_path, out=path, overwrite=True)


@pytest.mark.parametrize("extension", ["fits", "vot"])
def test_review_finds_inputs_without_absolute_paths(extension, tmp_path):
    (project := tmp_path / "project").mkdir()
    posterior_path, name = shutil.copy(PRETRAINED_PATHS["pretrained"], project / "p.h5"), f"out.{extension}"
    table = bnnrg.classify(*write_survey(project), posterior_path, out=project / name, **FAST_OPTIONS)
    settings = json.loads(table.meta["BNN_SETS"])
    assert [settings[key] for key in ("folder", "images", "posterior")] == [".", ["mosaic.fits"], "./p.h5"]
    moved_table_path = shutil.copy(project / name, tmp_path / name)
    expected = bnnrg.review(moved_table_path, out=tmp_path / "a.html").read_bytes()
    moved_project = project.rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "cache")
    assert bnnrg.review(moved_project / name, out=tmp_path / "b.html").read_bytes() == expected


def test_settings_omit_directories_unrelated_to_table(survey, monkeypatch):
    monkeypatch.chdir(Path(survey[0].anchor))
    assert json.loads(bnnrg.classify(*survey, **FAST_OPTIONS).meta["BNN_SETS"])["images"] == ["mosaic.fits"]


def test_review_accepts_table_of_earlier_version(survey, tmp_path):
    table = bnnrg.classify(*survey, **STAMP_OPTIONS)
    settings = json.loads(table.meta["BNN_SETS"])
    del settings["location_id"]
    paths = {"folder": str(survey[0].parent), "images": ["mosaic.fits"], "posterior": "pretrained"}
    table.meta |= {"BNN_SETS": json.dumps(settings | paths), "BNN_HASH": "an earlier built-in file"}
    assert len(fill_label_sheet(bnnrg.review(table, out=tmp_path / "page.html"), {})) == 5


def test_review_finds_sources_whose_unit_is_lost_in_csv(survey, tmp_path):
    positions = Table.read(survey[1])[:5]
    coordinates = SkyCoord(positions["RA"], positions["DEC"])
    catalogue = Table({"RA": coordinates.ra.to("rad"), "DEC": coordinates.dec.to("rad")})
    bnnrg.classify(survey[0], catalogue, out=tmp_path / "out.csv", **STAMP_OPTIONS)
    rows = fill_label_sheet(bnnrg.review(tmp_path / "out.csv", out=tmp_path / "page.html"), {})
    assert sorted(float(row["ra_deg"]) for row in rows) == pytest.approx(sorted(positions["RA"]), abs=1e-6)


def test_labels_stay_on_their_mosaic_where_mosaics_overlap(tmp_path):
    paths = [tmp_path / name / "image.fits" for name in ("e1", "e2")]
    for path, components in zip(paths, (DOUBLE, JETS), strict=True):
        path.parent.mkdir()
        write_image(path, render_image(make_header(), sources=[(RA, DEC, components)], noise=0.02))
    catalogue = make_catalogue((RA, DEC), (RA, DEC), name=["a", "b"], file=list(map(str, paths)))
    table = bnnrg.classify(paths, catalogue, **FAST_OPTIONS)
    # With one source, the sheet must still tell its image from the other.
    sheet = bnnrg.review(table[1:], out=tmp_path / "page.html")
    assert [row["file"] for row in fill_label_sheet(sheet, {"b": "FRI"})] == ["e2/image.fits"]
    bnnrg.cutouts(paths, sheet, out=tmp_path / "set.h5")
    prediction = bnnrg.pretrained().predict(bnnrg.datasets.read_set(tmp_path / "set.h5"), 8)
    np.testing.assert_allclose(prediction.probs[:, 0], table["bnn_p_FRI"][1:], atol=1e-3)


def read_page_galaxies(page_path):
    text = page_path.read_text(encoding="utf-8").partition('type="application/json">')[2]
    return json.loads(text.partition("</script>")[0])["galaxies"]


def test_page_outlines_each_galaxy_once_and_sheet_matches_both_tables(tmp_path):
    mosaic_path, positions = write_field(tmp_path)
    make_catalogue(*positions).write(tmp_path / "hosts.fits")
    table = bnnrg.find_galaxies(mosaic_path, hosts=tmp_path / "hosts.fits", **FAST_OPTIONS)
    table["name"] = [f"galaxy {index}" for index in range(len(table))]
    sheet = bnnrg.review(table, out=tmp_path / "page.html", random_share=1)
    galaxies = {galaxy["name"]: galaxy for galaxy in read_page_galaxies(tmp_path / "page.html")}
    assert sorted(galaxies) == sorted(table["name"])
    for row in table:
        galaxy = galaxies[row["name"]]
        planes = np.frombuffer(zlib.decompress(base64.b64decode(galaxy["view"]["planes"])), np.uint8)
        outlined_pixels = np.argwhere(planes.reshape(2, *galaxy["view"]["shape"])[1])
        assert np.ptp(outlined_pixels, axis=0).tolist() == [
            row[f"bnn_{a}_max"] - row[f"bnn_{a}_min"] for a in "yx"
        ]
        assert len(galaxy["hosts"]) == 1

    point_source = table[table["bnn_ra"].argmin()]
    fill_label_sheet(sheet, {point_source["name"]: "compact"})
    # Each position twice, and 3 arcsec from its host.
    catalogue = make_catalogue(*(np.array(positions * 2) + np.array([0.001, 0])))
    components = bnnrg.classify(mosaic_path, catalogue, **FAST_OPTIONS)
    bnnrg.review(components, out=tmp_path / "second.html")
    assert len(read_page_galaxies(tmp_path / "second.html")) == len(positions) - 1

    write_image(mosaic_path, np.roll(fits.getdata(mosaic_path), 3, 0), fits.getheader(mosaic_path))
    with pytest.raises(bnnrg.InputError, match="may have changed"):
        bnnrg.review(table, out=tmp_path / "third.html", labels=[])


def test_selection_is_informative_diverse_and_new():
    # Six near copies of the most doubtful galaxy, two other doubtful ones, and confident or faint ones.
    probabilities = np.array([0.5] * 6 + [0.55, 0.6] + [0.99] * 20 + [0.5])
    table = Table({"bnn_p_a": probabilities, "bnn_p_b": 1 - probabilities, "bnn_p_a_low": 0 * probabilities})
    table["bnn_p_b_low"], table["bnn_size"] = 0, [*np.linspace(30, 30.1, 6), 300, 3, *[30] * 21]
    table["bnn_grade"] = ["reliable"] * 28 + ["too small or faint"]
    galaxies, is_labelled = read_galaxy_rows(table), np.zeros(29, bool)
    assert sorted(select_galaxies(table, galaxies, is_labelled, 3, "margin", 0, 0, False)) == [0, 6, 7]
    is_labelled[[0, 6]] = True
    criteria = select_galaxies(table, galaxies, is_labelled, 100, "margin", 0.2, 0, False)
    assert sorted(criteria) == np.flatnonzero(~is_labelled).tolist()
    assert list(criteria.values()).count("random") == 5
