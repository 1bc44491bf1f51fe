"""Reading catalogues: text formats, positions, labels and file names."""

import numpy as np
import pytest
from astropy import units
from astropy.coordinates import Angle, SkyCoord
from astropy.table import Column, Table
from hypothesis import given, settings
from hypothesis import strategies as st

import bnnrg
from bnnrg.catalogues.coordinates import read_positions
from bnnrg.catalogues.labels import read_labels
from bnnrg.catalogues.path_matching import match_paths
from bnnrg.catalogues.readers import read_catalogue

RAS, DECS = [150.125, 7.5], [-0.51, 30.25]


def read_coordinates(table, **options):
    """Return the right ascensions and declinations of ``table``."""
    return read_positions(table, **options)[:2]


TEXT_TABLES = {
    "plain": "id,RA,DEC\n007,150.125,-0.51\n8,7.5,30.25\n",
    "spreadsheet": "\ufeffRA Dec;;;\r\n\r\nid;ra;Dec;\r\n007;150,125;-0,51;\r\n;;;\r\n8;7,5;30,25;\r\n",
    "quoted commas": 'id,RA (deg),Dec (deg)\n007,"150,125","\u22120,51"\n\n8,"7,5","30,25"',
    "tabs": "sep=\t\nid\tRAJ2000\tDEJ2000\n\tdeg\tdeg\n---\t---\t---\n007\t150.125\t-0.51\n8\t7.5\t30.25\n",
    "PyBDSF": "# List\n# Equinox : 2000.0\n\n# id RA E_RA DEC\n  007 150.125 1 -0.51\n 8  7.5 1 30.25\n",
    "PyBDSF csv": "# Source list\n# id, RA, DEC\n007, 150.125, -0.51\n8, 7.5, 30.25\n",
    "Selavy": "#  id  ra_deg_cont dec_deg_cont\n#  --  [deg] [deg]\n 007 150.125 -0.51\n 8 7.5 30.25\n",
    "sexagesimal": "id,ra,dec\n007,10:00:30,-00:30:36\n8,00 30 00.0,+30 15 00\n",
    "lettered": "id,ra,dec\n007,10h00m30s,-0d30m36s\n8,7d30m00s,30.15.00.0\n",
    "degrees in three parts": "id,ra,dec\n007,150:07:30,-00:30.6\n8,07:30:00,30:15\n",
    "hours": "id,RA [h],dec\n007,10.00833333333,-0.51\n8,0.5,30.25\n",
    "joined files": "id,RA,DEC\n007,150.125,-0.51\nid,RA,DEC\n8,7.5,30.25\n",
}


@pytest.mark.parametrize("name", TEXT_TABLES)
def test_text_table_is_parsed_in_each_dialect(name, tmp_path):
    (tmp_path / "a.txt").write_bytes(TEXT_TABLES[name].encode())
    table = read_catalogue(tmp_path / "a.txt")
    np.testing.assert_allclose(read_coordinates(table), [RAS, DECS])
    assert list(table["id"]) == ["007", "8"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"x,y\n1,2\n", "--ra and --dec"),
        (b"id,ra,dec\na,1,5,2,5\n", "line 2 has 5 values for 3 columns"),
        (b"ra,dec,flux\n1,2,3\n4,5", "truncated file"),
        ("ra,dec\n1,2\n".encode("utf-16"), "UTF-8"),
        (b"PK\x03\x04", "save it as CSV"),
        (b"PAR1 and no more", "corrupt or truncated catalogue"),
        (b"SIMPLE  =", "corrupt or truncated catalogue"),
        (b"<?xml version='1.0'?><VOTABLE><RES", "corrupt or truncated catalogue"),
    ],
)
def test_invalid_table_error_names_file_and_cause(content, message, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(bnnrg.InputError, match=f"a.csv.*{message}"):
        read_catalogue(tmp_path / "a.csv")


@pytest.mark.parametrize("text", ['ra,dec,note\n1,3,"bent\n2,3,ok\n', 'ra\tdec\tnote\n1\t3\t"\n2\t3\t"\n'])
def test_unbalanced_quote_is_rejected_and_multiline_cell_accepted(text, tmp_path):
    (path := tmp_path / "a.txt").write_text(text)
    with pytest.raises(bnnrg.InputError, match="line 2 opens a quote"):
        read_catalogue(path)
    path.write_text('ra,dec,note\n1,3,"bent\nwide, faint, odd"\n2,3,5" across\n')
    assert read_catalogue(path)["note"].tolist() == ["bent\nwide, faint, odd", '5" across']


@pytest.mark.parametrize("unit", ["deg", "rad", "hourangle", "arcmin"])
def test_positions_are_converted_from_column_unit(unit):
    table = Table({"ra": (RAS * units.deg).to(unit), "dec": DECS * units.deg})
    np.testing.assert_allclose(read_coordinates(table), [RAS, DECS])


def test_positions_are_read_from_galactic_and_named_columns():
    coordinates = SkyCoord(RAS, DECS, unit="deg")
    unrecognised_unit_table = Table(
        {"RA": Column(RAS, dtype=">f4", unit=units.UnrecognizedUnit("DEG")), "DEC": DECS}
    )
    for table in (
        unrecognised_unit_table,
        Table({"GLON": coordinates.galactic.l.deg, "GLAT": coordinates.galactic.b.deg}),
    ):
        np.testing.assert_allclose(read_coordinates(table), [RAS, DECS])
    host_table = Table(
        {"RA": [0, 0], "DEC": [0, 0], "optRA": coordinates.ra.rad, "optDec": coordinates.dec.rad}
    )
    np.testing.assert_allclose(
        read_coordinates(host_table, ra="OPTRA", dec="optdec", ra_unit="rad"), [RAS, DECS]
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.floats(0, 359.99), st.floats(-90, 90), st.sampled_from([":", " ", "fromunit"]))
def test_sexagesimal_parser_inverts_astropy_formatting(ra, dec, separator):
    ra_text = Angle(ra, "deg").to_string("hour", sep=separator, precision=4)
    dec_text = Angle(dec, "deg").to_string(sep=separator, precision=3, alwayssign=True, pad=True)
    np.testing.assert_allclose(
        read_coordinates(Table({"ra": [ra_text], "dec": [dec_text]})), [[ra], [dec]], atol=1e-6
    )


def test_positions_handle_b1950_skycoord_and_placeholders():
    coordinates = SkyCoord(RAS, DECS, unit="deg")
    b1950_columns = {"RA (B1950)": coordinates.fk4.ra.deg, "Dec (B1950)": coordinates.fk4.dec.deg}
    for table in (
        Table(b1950_columns),
        Table(b1950_columns | {"RA (J2000)": RAS, "Dec (J2000)": DECS}),
        Table({"where": coordinates.galactic}),
    ):
        np.testing.assert_allclose(read_coordinates(table), [RAS, DECS], atol=1e-6)
    table = Table({"ra": ["10:00:30", "00:30:00", "99:00:00"], "dec": [*DECS, 0]})
    np.testing.assert_allclose(read_coordinates(table), [[*RAS, np.nan], [*DECS, np.nan]])


def test_custom_ra_column_requires_dec_column():
    table = Table({"RA": RAS, "DEC": DECS, "RA_host": RAS, "DEC_host": DECS[::-1]})
    with pytest.raises(bnnrg.InputError, match="--dec"):
        read_positions(table, "RA_host")
    assert read_positions(table, "ra").dec.tolist() == DECS


def test_path_matching_rejects_ambiguous_and_unknown_paths():
    candidates = ["/data/FRI/1.fits", "/data/FRII/1.fits", "2.fits"]
    assert match_paths(["FRII/1.fits", "FRI\\1", "/old/2.fits", "'2"], candidates).tolist() == [1, 0, 2, 2]
    for queries, available in (
        (["1.fits"], candidates),
        (["FRII/1.fits"], candidates[:1]),
        (["a/2.fits", "b/2.fits"], candidates),
    ):
        with pytest.raises(bnnrg.InputError, match="among the images"):
            match_paths(queries, available)


def test_numeric_labels_map_to_class_names():
    actual, names = read_labels(Column([1, 0, -1], "class"), ["FRII", "FRI"])
    assert (actual.tolist(), names) == ([0, 1, -1], ("FRI", "FRII"))
    with pytest.raises(bnnrg.InputError, match="found 2"):
        read_labels(Column([1, 2], "class"), ["FRI", "FRII"])


@pytest.mark.parametrize(
    ("cells", "labels", "names"),
    [
        (["FRI", "fr1", "FR II", " fr-2", "", "Fr I."], [0, 0, 1, 1, -1, 0], ("FRI", "FRII")),
        ([1.0, 2.0, np.nan, 10.0], [0, 1, -1, 2], ("1", "2", "10")),
        ([0, 1, -1], [0, 1, -1], ("0", "1")),
        ([1, -1], [1, 0], ("-1", "1")),
        ([b"bent", b"Bent", b"FRII", b"N/A", b"compact"], [0, 0, 2, -1, 1], ("Bent", "compact", "FRII")),
    ],
)
def test_labels_are_normalised_and_sorted(cells, labels, names):
    actual, actual_names = read_labels(Column(cells, "class"))
    assert (actual.tolist(), actual_names) == (labels, names)
