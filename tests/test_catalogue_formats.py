"""Reading each catalogue format, with its frame, units, UCDs and text."""

import bz2
import gzip
import io
import json
import lzma
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from astropy import units
from astropy.coordinates import FK4, FK5, BarycentricMeanEcliptic, Galactic, SkyCoord
from astropy.io import fits
from astropy.table import Column, Table

import bnnrg
from bnnrg.catalogues.columns import convert_to_floats, convert_to_strings
from bnnrg.catalogues.coordinates import has_positions, read_positions
from bnnrg.catalogues.labels import read_labels
from bnnrg.catalogues.readers import read_catalogue
from bnnrg.catalogues.writers import write_catalogue

RAS, DECS, NAMES = [150.125, 7.5], [-0.51, 30.25], ["007", "12E3"]
FRAMES = {
    "ICRS": "icrs",
    "B1950": FK4(),
    "B1900": FK4(equinox="B1900"),
    "J1975": FK5(equinox="J1975"),
    "galactic": Galactic(),
    "ecliptic": BarycentricMeanEcliptic(),
}


@pytest.fixture
def read_text(tmp_path):
    """Return a function that reads a catalogue from a file with the given text."""

    def read_content(text, *arguments):
        (tmp_path / "a.txt").write_bytes(text.encode())
        return read_catalogue(tmp_path / "a.txt", *arguments)

    return read_content


def assert_positions(table, *column_names):
    np.testing.assert_allclose(read_positions(table, *column_names)[:2], [RAS, DECS], rtol=0, atol=2e-5)


def compute_rows(frame_name):
    """Return the longitude and latitude of each test position in one of ``FRAMES``."""
    spherical = SkyCoord(RAS, DECS, unit="deg").transform_to(FRAMES[frame_name]).spherical
    return np.transpose([spherical.lon.deg, spherical.lat.deg]).tolist()


def create_table():
    return Table({"name": NAMES, "RA": RAS, "DEC": DECS})


def format_votable(*tables, coordinate_systems=""):
    """Return a VOTable. Each of ``tables`` is a name, the attributes of each field, and rows."""
    elements = (
        f'<TABLE name="{name}">'
        + "".join(f'<FIELD datatype="double" {field}/>' for field in fields)
        + "<DATA><TABLEDATA>"
        + "".join("<TR>" + "".join(f"<TD>{value}</TD>" for value in row) + "</TR>" for row in rows)
        + "</TABLEDATA></DATA></TABLE>"
        for name, fields, rows in tables
    )
    return f'<VOTABLE version="1.3">{coordinate_systems}<RESOURCE>{"".join(elements)}</RESOURCE></VOTABLE>'


ASCII_FORMATS = (
    "aastex basic commented_header csv ecsv fixed_width fixed_width_two_line ipac latex mrt rdb rst tab tdat"
)


@pytest.mark.filterwarnings(
    "ignore:table path was not set", "ignore::astropy.utils.exceptions.AstropyWarning"
)
@pytest.mark.parametrize(
    "name",
    [
        *(f"ascii.{name}" for name in ASCII_FORMATS.split()),
        "fits",
        "votable",
        "parquet",
        "hdf5",
        "pandas.json",
    ],
)
def test_astropy_format_is_read_with_any_compression(name, tmp_path):
    create_table().write(path := tmp_path / "a", format=name)
    content = path.read_bytes()
    for compress in bytes, gzip.compress, bz2.compress, lzma.compress:
        path.write_bytes(compress(content))
        assert_positions(table := read_catalogue(path))
        assert (table.colnames, convert_to_strings(table["name"])) == (["name", "RA", "DEC"], NAMES)
        assert table["RA"].dtype.kind == "f"


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_truncated_compressed_file_is_rejected(compress, tmp_path):
    content = compress(("ra,dec\n" + "".join(f"{index},1\n" for index in range(30_000))).encode())
    (tmp_path / "a").write_bytes(content[:-20])
    with pytest.raises(bnnrg.InputError):
        read_catalogue(tmp_path / "a")


TEXT_FILES = {
    "SExtractor": "#   1 name Label\n#   2 ALPHA_J2000 Right ascension [deg]\n#   3 DELTA_J2000 Dec [deg]\n"
    "007 150.125 -0.51\n12E3 7.5 +30.25\n",
    "Selavy": "#  name  ra_deg_cont  dec_deg_cont  flag    comment\n#    --        [deg]         [deg]\n"
    "    007      150.125         -0.51                 \n"
    "   12E3          7.5         30.25     1  two words\n",
    "left-aligned": "name  note     RA       DEC\n007            150.125  -0.51\n"
    "12E3  a b      7.5      30.25\n",
    "Markdown": "| name | RA | DEC |\n|:--|--:|--:|\n| 007 | 150.125 | -0.51 |\n| 12E3 | 7.5 | 30.25 |\n",
    "spaced units": "name RA (deg) Dec (deg)\n007 150.125 -0.51\n12E3 7.5 30.25\n",
    "LaTeX units": "\\begin{tabular}{ccc}\nname & RA & DEC \\\\\n"
    " & $\\mathrm{{}^{\\circ}}$ & $^\\circ$ \\\\\n"
    "007 & 150.125 & -0.51 \\\\\n12E3 & 7.5 & 30.25 \\\\\n\\end{tabular}\n",
    "numbered comments": "# 1 Source list\n# 2 Second version\nname,RA,DEC\n007,150.125,-0.51\n"
    "12E3,7.5,30.25\n",
    "DS9": 'fk5\ncircle(10:00:30,-0:30:36,20") # text={007}\n'
    "polygon(7.49,30.25,7.5,30.26,7.51,30.25,7.5,30.24)"
    " # text={12E3}\n",
    "CRTF": '#CRTFv0\ncircle[[150.125deg,-0.51deg],3arcsec] coord=J2000, label="007"\n'
    'symbol[[7.5deg,30.25deg], .] coord=ICRS, label="12E3"\n',
    "host": "name,RA_host,DEC_host,e_RA,e_DEC,pmra,pmdec\n007,150.125,-0.51,1,1,1,1\n"
    "12E3,7.5,30.25,1,1,1,1\n",
    "full-width": "name,RA\uff08deg\uff09,DEC\n007,\uff11\uff150\uff0e125,\uff0d0.51\n12E3,7.5,30.25\n",
    "prefix": "name,optRA,optDec\n007,150.125,-0.51\n12E3,7.5,30.25\n",
}


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
@pytest.mark.parametrize("name", TEXT_FILES)
def test_text_format_gives_positions_and_unchanged_names(name, line_ending, read_text):
    assert_positions(table := read_text(TEXT_FILES[name].replace("\n", line_ending)))
    assert table["name"].tolist() == NAMES


def test_headerless_files_are_read_by_column_number_or_readme(read_text, tmp_path):
    rows = "150.125 -0.51\n  7.500 30.25\n"
    assert_positions(read_text(rows, ["col1", "col2"]), "col1", "col2")
    rule = "-" * 80
    (tmp_path / "ReadMe").write_text(
        f"Byte-by-byte Description of file: a.txt\n{rule}\n Bytes Format Units Label Explanations\n{rule}\n"
        f" 1-  7 F7.3 deg RAdeg Right ascension (J2000)\n 9- 13 F5.2 deg DEdeg Declination (J2000)\n{rule}\n"
    )
    assert_positions(table := read_text(rows))
    assert (table["DEdeg"].unit, table["DEdeg"].description) == ("deg", "Declination (J2000)")


def test_total_row_is_skipped_with_warning(read_text):
    with pytest.warns(bnnrg.InputWarning, match="line 4.*'Total'"):
        assert_positions(read_text(TEXT_FILES["prefix"] + "Total,157.625,29.74\n"))


def test_skipped_regions_are_reported(read_text):
    text = TEXT_FILES["DS9"] + '-circle(1,2,3")\nimage\npoint(1,2)\n'
    with pytest.warns(bnnrg.InputWarning, match="skipped 2 regions"):
        assert_positions(read_text(text))
    with pytest.raises(bnnrg.InputError, match="pixel coordinates"):
        read_text("image\npoint(1,2)\n")


@pytest.mark.parametrize(
    ("header", "first_row", "second_row"),
    [
        ("RA_h,RA_m,RA_s,DE_sign,DE_d,DE_m,DE_s", "10,0,30,-,0,30,36", "0,30,0,+,30,15,0"),
        ("RAh,RAm,RAs,DE-,DEd,DEm,DEs", "10,00,30.0,-,00,30,36", "00,30,00.0,,30,15,00"),
        ("ra_hour,ra_min,ra_sec,dec_deg,dec_arcmin,dec_arcsec", "10,0,30,-0,30,36", "0,30,0,30,15,0"),
        ("RA (h),RA (m),RA (s),Dec (d),Dec (m),Dec (s)", "10,0,30,-00,30,36", "0,30,0,+30,15,0"),
        ("RA,,,Dec,,", "10,0,30,0,-30,36", "0,30,0,30,15,0"),
        ("RA,m,s,Dec,m,s", "10,0,30,-0,30,36", "0,30,0,30,15,0"),
        ("RAh,RAm,RAds,DEd,DEdm", "10,0,300,-0,306", "0,30,0,30,150"),
        ("RAd,RAm,DEd,DEm", "150,7.5,-0,30.6", "7,30,30,15"),
    ],
)
def test_split_sexagesimal_columns_are_combined(header, first_row, second_row, read_text):
    assert_positions(table := read_text(f"{header}\n{first_row}\n{second_row}\n"))
    dec_name = next(name for name in table.colnames if name[0] in "dD" and name not in ("DE-", "DE_sign"))
    assert_positions(table, table.colnames[0], dec_name)


def test_bounding_box_is_not_combined_as_minutes():
    table = Table({"ra": [10], "ra_min": [9], "ra_max": [11], "dec": [20]})
    assert read_positions(table).ra.tolist() == [10]


def test_equally_likely_position_pairs_require_options():
    table = Table({"RA_host": RAS, "DEC_host": DECS, "RA_radio": [1, 2], "DEC_radio": [1, 2]})
    with pytest.raises(bnnrg.InputError, match=r"RA_host, DEC_host or RA_radio, DEC_radio.*--ra and --dec"):
        read_positions(table)
    assert_positions(table, "RA_host")


@pytest.mark.parametrize(
    ("header", "frame_name"),
    [
        ("# Equinox : 1950.0 \n\n# RA,DEC", "B1950"),
        ("# RADESYS = FK5\n# EQUINOX = 1975\nRA,DEC", "J1975"),
        ("Positions (B1950)\nRA,DEC", "B1950"),
        ("RA,DEC\n(B1950),(B1950)", "B1950"),
        ("# Equinox : 1950.0\nRAJ2000,DEJ2000", "ICRS"),
        ("# Field of PKS B1950-613, near the galactic plane\n# Epoch: 1995.5\nRA,DEC", "ICRS"),
        ("RAB1900,DEB1900", "B1900"),
        ("RA (J1975),Dec (J1975)", "J1975"),
        ("_RA.1950,_DE.1950", "B1950"),
        ("l,b", "galactic"),
        ("GLON_peak,GLAT_peak", "galactic"),
        ("ELON,ELAT", "ecliptic"),
        ("# Frame: ecliptic\nlon,lat", "ecliptic"),
    ],
)
def test_text_frame_is_read_from_comments_and_names(header, frame_name, read_text):
    assert_positions(read_text("\n".join([header, *(f"{x},{y}" for x, y in compute_rows(frame_name))])))


def test_lon_and_lat_are_galactic_with_warning_unless_from_aegean():
    table = Table(rows=compute_rows("galactic"), names=["lon", "lat"])
    with pytest.warns(bnnrg.InputWarning, match="Galactic"):
        assert_positions(table)
    table["island"] = table["source"] = 0
    assert_positions(table)


@pytest.mark.parametrize("hdu_index", [0, 1])
@pytest.mark.parametrize(
    ("keywords", "frame_name"),
    [
        ({"EQUINOX": 1950.0}, "B1950"),
        ({"EPOCH": 1950.0}, "B1950"),
        ({"RADESYS": "FK4"}, "B1950"),
        ({"RADECSYS": "FK5", "EQUINOX": 1975.0}, "J1975"),
        ({"RADESYS": "ICRS", "EQUINOX": 1950.0}, "ICRS"),
        ({"EQUINOX": 0, "EPOCH": 2015.5}, "ICRS"),
    ],
)
def test_fits_frame_is_read_from_keywords_and_survives_csv(keywords, frame_name, hdu_index, tmp_path):
    table = Table(rows=compute_rows(frame_name), names=["RA", "DEC"])
    hdus = fits.HDUList([fits.PrimaryHDU(), fits.table_to_hdu(table)])
    hdus[hdu_index].header.update(keywords)
    hdus.writeto(tmp_path / "a.fits")
    assert_positions(table := read_catalogue(tmp_path / "a.fits"))
    write_catalogue(tmp_path / "b.csv", table)
    assert_positions(read_catalogue(tmp_path / "b.csv"))


@pytest.mark.parametrize(
    ("attributes", "ucds", "frame_name"),
    [
        ('system="eq_FK4"', ("pos.eq.ra", "pos.eq.dec"), "B1950"),
        ('system="eq_FK4" equinox="B1900"', ("POS_EQ_RA_MAIN", "POS_EQ_DEC_MAIN"), "B1900"),
        ('system="eq_FK5" equinox="J1975"', ("pos.eq.ra;meta.main", "pos.eq.dec;meta.main"), "J1975"),
        ('system="ICRS" epoch="J2016"', ("pos.galactic.lon", "pos.galactic.lat"), "galactic"),
        ('system="ecl_FK5"', ("pos.ecliptic.lon", "pos.ecliptic.lat"), "ecliptic"),
    ],
)
@pytest.mark.parametrize("reference", ["", 'ref="frame"'])
def test_votable_positions_are_found_by_ucd_in_their_frame(
    attributes, ucds, frame_name, reference, read_text
):
    fields = [
        f'name="{name}" ID="col_{name}" ucd="{ucd}" {reference}' for name, ucd in zip("xy", ucds, strict=True)
    ]
    systems = f'<COOSYS ID="frame" {attributes}/>' + (
        '<COOSYS ID="other" system="ICRS"/>' if reference else ""
    )
    table = read_text(format_votable(("a", fields, compute_rows(frame_name)), coordinate_systems=systems))
    assert has_positions(table)
    assert_positions(table)
    assert (table.colnames, table["x"].meta["ucd"]) == (["x", "y"], ucds[0])


def test_fits_column_keywords_become_column_metadata(tmp_path):
    hdu = fits.table_to_hdu(Table({"x": RAS, "y": DECS}))
    hdu.header.update(TUCD1="pos.eq.ra", TUCD2="pos.eq.dec", TCOMM2="Declination", TUNIT2="DEGREES")
    hdu.writeto(tmp_path / "a.fits")
    assert_positions(table := read_catalogue(tmp_path / "a.fits"))
    assert (table["y"].meta["ucd"], table["y"].description, table["y"].unit) == (
        "pos.eq.dec",
        "Declination",
        "deg",
    )
    assert not table.meta


def test_fits_variable_length_text_is_read_as_strings(tmp_path):
    column = fits.Column("name", "PA()", array=np.array(["a b", "J1"], object))
    fits.BinTableHDU.from_columns([column]).writeto(tmp_path / "a.fits")
    assert read_catalogue(tmp_path / "a.fits")["name"].tolist() == ["a b", "J1"]


def test_table_with_positions_is_selected_and_others_are_named(tmp_path, read_text):
    tables = {
        "LDAC_IMHEAD": Table({"card": ["x"]}),
        "LDAC_OBJECTS": create_table(),
        "MORE": create_table()[:1],
    }
    hdus = [fits.BinTableHDU(table, name=name) for name, table in tables.items()]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(path := tmp_path / "a.fits")
    with pytest.warns(bnnrg.InputWarning, match=r"skipped 1 \(LDAC_IMHEAD\), 3 \(MORE\).*--catalogue-table"):
        assert_positions(read_catalogue(path))
    assert [len(read_catalogue(path, table=key)) for key in (3, "3", "more", 2)] == [1, 1, 1, 2]
    with pytest.raises(
        bnnrg.InputError, match=r"--catalogue-table must be one of 1 \(LDAC_IMHEAD\).*not 'x'"
    ):
        read_catalogue(path, table="x")

    text = format_votable(
        ("log", ['name="x"'], [[1]]), ("sources", ['name="RA"', 'name="DEC"'], compute_rows("ICRS"))
    )
    with pytest.warns(bnnrg.InputWarning, match=r"skipped 0 \(log\)"):
        assert_positions(read_text(text))
    assert read_text(text, (), "log").colnames == ["x"]


@pytest.mark.parametrize(
    ("text", "unit"),
    [
        ("RA,DEC,LAS (arcmin)\n1,2,3", "arcmin"),
        ("RA,DEC,LAS [Degrees]\n1,2,3", "deg"),
        ("RA,DEC,LAS (')\n1,2,3", "arcmin"),
        ("RA,DEC,las_arcmin\n1,2,3", "arcmin"),
        ("RA,DEC,S (1.4 GHz) (mJy)\n1,2,3", "mJy"),
        ("RA,DEC,mag (g)\n1,2,3", None),
        ("RA,DEC,LAS\ndeg,deg,arcmin\n1,2,3", "arcmin"),
        ("RA,DEC,LAS\n,,(arcmin)\n1,2,3", "arcmin"),
        ("file,LAS\n,arcmin\na.fits,3", "arcmin"),
        ("# RA DEC LAS\n# [deg] [deg] [arcmin]\n1 2 3", "arcmin"),
        ("RA  DEC    LAS\n        arcmin\n--- --- ------\n  1   2      3", "arcmin"),
        ("# Generated by PyBDSF version 1.14\n\n# RA DEC Maj\n1 2 3", "deg"),
        ("RA,DEC,Maj\n1,2,3", None),
        ("island,source,ra,dec,a\n1,1,1,2,3", "arcsec"),
    ],
)
def test_stated_unit_is_stored_in_column(text, unit, read_text):
    column = read_text(text + "\n").columns[-1]
    assert (column.tolist(), column.unit) == ([3], unit and units.Unit(unit))


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["1.10", "2.25", ""], "f"),
        (["12", "13.5", "-0"], "f"),
        (["+1.50", "-2.00", "+0.25"], "f"),
        (["1.50e-03", "2.00e+01", "1.25e-10"], "f"),
        (["0.1", "2.0", "3.125"], "f"),
        (["1.10", "1.1", "2"], "U"),
    ],
)
def test_text_of_numbers_is_unchanged(cells, kind, read_text):
    column = read_text("RA,DEC,value\n" + "".join(f"1,2,{cell}\n" for cell in cells))["value"]
    assert (convert_to_strings(column), column.dtype.kind) == (cells, kind)
    np.testing.assert_array_equal(convert_to_floats(column), [float(cell or "nan") for cell in cells])


@pytest.mark.parametrize("extension", ["csv", "ecsv", "parquet"])
def test_memory_is_proportional_to_text_with_one_long_cell(extension, tmp_path):
    labels = ["x" * 20_000] + ["FRI"] * 2_000
    frame = pd.DataFrame({"RA": 1, "DEC": 2, "label": labels})
    if extension == "parquet":
        frame.to_parquet(tmp_path / "a")
    else:
        Table({"RA": [1], "DEC": [2], "label": ["a"]})[:0].write(
            header := io.StringIO(), format=f"ascii.{extension}"
        )
        rows = frame.to_csv(header=False, index=False, sep="," if extension == "csv" else " ")
        (tmp_path / "a").write_text(header.getvalue() + rows)
    tracemalloc.start()
    try:
        column = read_catalogue(tmp_path / "a")["label"]
        class_indices, _ = read_labels(column)
        _, peak_size = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (column.tolist(), class_indices.sum()) == (labels, 1)
    assert peak_size < 20e6  # Fixed-width strings take 160 MB.


@pytest.mark.parametrize("content", [b'{"author": "x", "BNN_ESCAPED": true}', b"[1]", b"{", b"\xff"])
def test_unrelated_sidecar_is_ignored(content, read_text, tmp_path):
    (tmp_path / "a.txt.json").write_bytes(content)
    table = read_text("name,RA,DEC\n'a,1,2\n")
    assert (table["name"].tolist(), table.meta) == (["'a"], {})


def test_escaped_text_loses_one_apostrophe(read_text, tmp_path):
    (tmp_path / "a.txt.json").write_text(json.dumps({"BNN_ESCAPED": True, "BNN_SETS": "{}"}))
    table = read_text("'=name,RA,DEC\n'=1+1,1,2\n''a,1,2\nb',1,2\n")
    assert (table["=name"].tolist(), table.meta) == (["=1+1", "'a", "b'"], {"BNN_SETS": "{}"})


def test_placeholder_and_doubtful_labels_are_unlabelled():
    placeholders = ["#N/A", "-99", "-1", "-99.0", "999", "<NA>", "None", "??", "FRI?", "?FRII", "\u2013"]
    placeholders += ["\u2014", "...", "#DIV/0!", "N.A.", "unknown", "TBD"]
    class_indices, names = read_labels(Column(["FRI", "FRII", *placeholders], "class"))
    assert (class_indices.tolist(), names) == ([0, 1] + [-1] * len(placeholders), ("FRI", "FRII"))
