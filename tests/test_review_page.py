"""The review page in Chromium, operated by the keyboard alone."""

import csv
import os
import shutil

import h5py
import numpy as np
import pytest
from astropy import units
from astropy.coordinates import SkyCoord
from playwright.sync_api import expect, sync_playwright
from scipy.ndimage import center_of_mass

import bnnrg
from sky_examples import (
    DEC,
    FAST_OPTIONS,
    RA,
    make_catalogue,
    make_header,
    render_image,
    write_image,
    write_survey,
)

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.optimised]
STAMP_OPTIONS = FAST_OPTIONS | {"posterior": "pretrained"}
MARKUP = '</script><img src=x onerror="document.title=1">&amp; "a,b"'
READ_GREEN_SCRIPT = """canvas => {
    const context = new OffscreenCanvas(200, 200).getContext("2d");
    context.drawImage(canvas, 0, 0, 200, 200);
    return [...context.getImageData(0, 0, 200, 200).data].filter((_, index) => index % 4 === 1);
}"""


@pytest.fixture(scope="module")
def browser():
    # With BNNRG_DATA set, as in CI, a missing browser is a failure and never a skip.
    if not (path := shutil.which("chromium")) and "BNNRG_DATA" not in os.environ:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path or "chromium")


@pytest.fixture
def page(browser):
    """An offline page with empty storage, which must raise no error and request nothing but its own file."""
    context, errors, urls = browser.new_context(offline=True), [], []
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("request", lambda request: urls.append(request.url))
    yield context.new_page()
    context.close()
    assert errors == []
    assert [url for url in urls if not url.endswith(".html")] == []


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def save_sheet(page, path):
    """Save the page's sheet as ``path``, and return its rows."""
    with page.expect_download() as download:
        page.keyboard.press("d")
    download.value.save_as(path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_labels_survive_reload_and_feed_cutouts_and_next_round(page, tmp_path):
    mosaic_path, catalogue_path = write_survey(tmp_path)
    table = bnnrg.classify(mosaic_path, catalogue_path, **STAMP_OPTIONS)
    sheet_path = bnnrg.review(table, out=tmp_path / "first.html")
    empty_sheet = sheet_path.read_bytes()
    page.goto((tmp_path / "first.html").as_uri())
    save_sheet(page, sheet_path)
    assert sheet_path.read_bytes() == empty_sheet

    assert "The model:" not in page.locator("main").text_content()
    press_keys(page, "2")
    expect(page.locator("#answer")).to_contain_text("Last labelled: 1.")
    expect(page.locator("#answer")).to_contain_text("Your label: FRII. The model: FR")
    press_keys(page, "z")
    assert "The model:" not in page.locator("main").text_content()
    press_keys(page, "1", "n", "?", "Enter")
    expect(page.locator("#status")).to_contain_text('1 of 5 labelled. "?" would be read as no label')
    press_keys(page, "Escape", "n")
    page.keyboard.type('=<i>"x", y')
    press_keys(page, "Enter", "u", "2")
    page.reload()
    expect(page.locator("#name")).to_contain_text("5. ")
    press_keys(page, "Control+z", "w", "ArrowLeft", "ArrowLeft", "ArrowLeft", "ArrowLeft")
    expect(page.locator("#classes [aria-pressed=true]")).to_have_text("1 FRI")
    expect(page.locator("#classes button").nth(2)).to_have_text('3 =<i>"x", y')
    rows = save_sheet(page, sheet_path)
    assert [row["label"] for row in rows] == ["FRI", '\'=<i>"x", y', "unsure", "wrongly associated", ""]

    counts = bnnrg.cutouts(mosaic_path, sheet_path, label="label", out=tmp_path / "set.h5", progress=False)
    assert counts.class_counts == {'=<i>"x", y': 1, "FRI": 1}
    bnnrg.review(table, out=tmp_path / "second.html")
    page.goto((tmp_path / "second.html").as_uri())
    expect(page.locator(".notice").first).to_have_text(
        "Left out: 4 galaxies that are labelled in first-labels.csv."
    )
    press_keys(page, "3")
    (row,) = save_sheet(page, tmp_path / "second-labels.csv")
    assert (row["ra_deg"], row["label"]) == (rows[4]["ra_deg"], rows[1]["label"])


def test_picture_has_north_up_and_true_scale(page, tmp_path):
    cos, sin = np.cos(0.5), np.sin(0.5)
    header = make_header(pixel_arcsec=1.2, PC1_1=cos, PC1_2=sin, PC2_1=sin, PC2_2=-cos)
    path = write_image(
        tmp_path / "a.fits", render_image(header, noise=0.01), header, BMAJ=0.0015, BMIN=0.0015
    )
    # The galaxy's brightest component is 20 arcsec north and 31 east.
    host = SkyCoord(RA, DEC, unit="deg").spherical_offsets_by(31 * units.arcsec, 20 * units.arcsec)
    table = bnnrg.classify(path, make_catalogue(), **STAMP_OPTIONS)
    bnnrg.review(
        table, out=tmp_path / "page.html", hosts=make_catalogue((host.ra.deg, host.dec.deg), (RA, -DEC))
    )
    page.goto((tmp_path / "page.html").as_uri())
    page.wait_for_selector("#picture[data-galaxy-id]")
    assert f"ra={RA:g}&dec={DEC:g}" in page.locator("#legacy-link").get_attribute("href")

    def get_centre(selector):
        box = page.locator(selector).bounding_box()
        return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])

    length, unit = page.locator("#scale-text").text_content().split()
    bar_width = page.locator("#scale-bar").evaluate("bar => bar.getBoundingClientRect().width")
    pixels_per_arcsec = bar_width / (float(length) * units.Unit(unit).to("arcsec"))
    beam_width = page.locator("#beam").evaluate("beam => beam.getBoundingClientRect().width")
    assert beam_width / pixels_per_arcsec == pytest.approx(5.4, abs=0.2)
    origin = get_centre("#likely-host")
    assert (get_centre("#hosts") - origin) / pixels_per_arcsec == pytest.approx([-31, -20], abs=0.3)

    green = np.reshape(page.locator("#image").evaluate(READ_GREEN_SCRIPT), (200, 200))
    box = page.locator("#image").bounding_box()
    peak = (np.array(center_of_mass((green - 170).clip(0)))[::-1] + 0.5) / 200 * box["width"] + [
        box["x"],
        box["y"],
    ]
    assert (peak - origin) / pixels_per_arcsec == pytest.approx([-31, -20], abs=0.3)
    outline = page.locator("#outline").evaluate("path => path.getBoundingClientRect().toJSON()")
    assert outline["left"] < peak[0] < origin[0] < outline["right"]
    press_keys(page, "s", "o")
    expect(page.locator("#outline")).to_be_hidden()
    assert np.mean(page.locator("#image").evaluate(READ_GREEN_SCRIPT)) < 0.5 * green.mean()


def test_2000_galaxies_with_markup_in_names(page, tmp_path):
    with h5py.File(tmp_path / "set.h5", "w") as file:
        file["images"] = bnnrg.datasets.simulate(4).images
    table = bnnrg.classify(tmp_path / "set.h5", **STAMP_OPTIONS)[np.arange(2000) % 4]
    table["name"] = [f"{MARKUP} {index}" for index in range(2000)]
    bnnrg.review(table, out=tmp_path / "page.html", count=2000)
    page.goto((tmp_path / "page.html").as_uri())
    expect(page.locator("#name")).to_contain_text(MARKUP)
    page.keyboard.type("12u1" * 15)
    page.reload()
    expect(page.locator("#status")).to_have_text("60 of 2000 labelled.")
    rows = save_sheet(page, tmp_path / "saved.csv")
    assert [row["label"] for row in rows] == ["FRI", "FRII", "unsure", "FRI"] * 15 + [""] * 1940
    assert sorted(row["name"] for row in rows) == sorted(table["name"])
    assert (page.title(), page.locator("img").count()) == ("2,000 galaxies of the table to label", 0)
