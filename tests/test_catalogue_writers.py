"""Writing catalogues without loss in each output format."""

import csv
import io
import json
import tracemalloc
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits, votable
from astropy.table import Column, MaskedColumn, Table
from pyarrow import parquet

import bnnrg
from bnnrg.catalogues.columns import convert_to_strings
from bnnrg.catalogues.readers import read_catalogue
from bnnrg.catalogues.writers import check_writable, write_catalogue
from sky_examples import assert_tables_equal

RAS, DECS = [150.125, 7.5], [-0.51, 30.25]


def make_edge_case_table():
    """Return a table of values that a lossy writer or reader would change."""
    return Table(
        {
            "int64": [2**63 - 1, 2**53 + 1, 2**53 + 1],
            "masked": MaskedColumn([2**60 + 1, 0, 3], mask=[False, True, False]),
            "zeros": ["007", "010", "12E3"],
            "bytes": [b"J1", b"=1+1", b"#3"],
            "name": ["Cen Å", 'say "a", b', "<b>"],
            "RA": np.array([1.1, 2.2, np.nan], ">f8"),
            "formatted": Column([150.2303615, 0.00042, 1], format=".2f"),
            "int8": np.array([0, 2, -3], np.int8),
            "nulls": MaskedColumn(np.array([63, 0, 1], np.uint8), mask=[False, False, True]),
            "source_id": ["12.1", "12.10", "7"],
            "list": ["3,4", "7", "10,20"],
            "DEC": [0.1, -0.2, 0.3],
        }
    )


@pytest.mark.parametrize("extension", ["fits", "parquet", "ecsv", "CSV"])
def test_catalogue_round_trips_in_each_format(extension, tmp_path):
    table = make_edge_case_table()
    table.meta["BNN_SETS"] = "long " * 50 + "text"
    write_catalogue(tmp_path / f"a.{extension}", table)
    loaded = read_catalogue(tmp_path / f"a.{extension}")
    assert {name: convert_to_strings(loaded[name]) for name in loaded.colnames} == {
        name: convert_to_strings(table[name]) for name in table.colnames
    }
    assert loaded.meta["BNN_SETS"] == table.meta["BNN_SETS"]


def test_unsupported_values_are_rejected_or_converted(tmp_path):
    with pytest.raises(bnnrg.InputError, match="comments"):
        check_writable(tmp_path / "a.ecsv", Table({"name": ["a", "#b"]}), {"x": np.zeros(0)})
    table = Table(
        {
            "flag": MaskedColumn([True, True, False], mask=[0, 1, 0]),
            "day": np.array(["2020-01-02"] * 3, "M8[s]"),
        }
    )
    for extension, expected in ("parquet", "True"), ("ecsv", "True"), ("csv", "True"), ("fits", "1"):
        write_catalogue(path := tmp_path / f"a.{extension}", table)
        assert convert_to_strings(read_catalogue(path, ["flag"])["flag"])[:2] == [expected, ""]


def test_pandas_and_votable_columns_round_trip(tmp_path):
    pd.DataFrame({"id": pd.array([2**60 + 1, None]), "name": ["a", None], "ra": RAS, "dec": DECS}).to_parquet(
        tmp_path / "a.parquet"
    )
    table = read_catalogue(tmp_path / "a.parquet")
    assert (convert_to_strings(table["id"]), convert_to_strings(table["name"])) == (
        [str(2**60 + 1), ""],
        ["a", ""],
    )
    Table({"name": np.array(["a", "bc"], object), "ra": RAS, "dec": DECS}).write(
        tmp_path / "a.vot", format="votable"
    )
    for source in table, read_catalogue(tmp_path / "a.vot"):
        for extension in "fits", "parquet", "ecsv":
            write_catalogue(tmp_path / f"b.{extension}", source)
            assert convert_to_strings(
                read_catalogue(tmp_path / f"b.{extension}")["name"]
            ) == convert_to_strings(source["name"])


def test_parquet_output_has_native_nulls_and_timestamps(tmp_path):
    columns = {"id": [2**60 + 1, None], "flag": [True, None], "when": [datetime(2020, 1, 2, 3), None]}
    text_columns = {"day": [date(2020, 1, 2)] * 2, "flux": [Decimal("1.10")] * 2}
    parquet.write_table(pa.table(columns | text_columns), tmp_path / "a.parquet")
    write_catalogue(tmp_path / "b.parquet", read_catalogue(tmp_path / "a.parquet"))
    written = parquet.read_table(tmp_path / "b.parquet").to_pydict()
    assert {name: written[name] for name in columns} == columns
    assert (written["day"][0], written["flux"][0]) == ("2020-01-02", "1.10")
    loaded = read_catalogue(tmp_path / "b.parquet")
    assert loaded["id"].tolist() == columns["id"]
    for extension in "parquet", "fits", "ecsv", "csv":
        write_catalogue(tmp_path / f"c.{extension}", loaded)
    assert parquet.read_table(tmp_path / "c.parquet").to_pydict() == written


def test_check_writable_rejects_null_in_list_column(tmp_path):
    parquet.write_table(pa.table({"parts": [[1], [2, 3], None]}), tmp_path / "a.parquet")
    with pytest.raises(bnnrg.InputError, match="cannot store"):
        check_writable(tmp_path / "b.parquet", read_catalogue(tmp_path / "a.parquet"), {"x": np.zeros(0)})


def test_input_checksum_is_removed_from_output(tmp_path):
    write_catalogue(tmp_path / "a.fits", Table({"x": [1]}, meta={"CHECKSUM": "stale", "ORIGIN": "kept"}))
    assert read_catalogue(tmp_path / "a.fits").meta == {"ORIGIN": "kept"}


def make_annotated_table():
    """Return a table in which a mixin column, stored as two columns, precedes annotated ones."""
    table = Table({"centre": SkyCoord(RAS, DECS, unit="deg")})
    annotations = {"description": "Peak flux density, " * 5 + "by Å", "meta": {"ucd": "phot.flux.density"}}
    table["peak"] = MaskedColumn([1.5, 2], mask=[False, True], unit="mJy", **annotations)
    table["name"] = Column(np.array(["a", "b"], object), description="Name", meta={"ucd": "meta.id"})
    return table


@pytest.mark.parametrize("extension", ["fits", "parquet", "ecsv", "vot", "xml"])
def test_units_ucds_and_descriptions_are_written(extension, tmp_path):
    write_catalogue(path := tmp_path / f"a.{extension}", table := make_annotated_table())
    loaded_tables = [Table.read(path, format="votable" if extension == "vot" else None)]
    if extension == "parquet":
        document = parquet.read_schema(path).metadata[b"IVOA.VOTable-Parquet.content"]
        loaded_tables.append(
            votable.parse_single_table(io.BytesIO(document)).to_table(use_names_over_ids=True)
        )
        assert loaded_tables[1].colnames == parquet.read_schema(path).names
    for loaded in loaded_tables:
        for name in "peak", "name":
            assert " ".join(loaded[name].description.split()) == table[name].description
            assert (loaded[name].unit, loaded[name].meta["ucd"]) == (
                table[name].unit,
                table[name].meta["ucd"],
            )
    if extension == "fits":
        header = fits.getheader(path, 1)
        assert [header[f"{key}4"] for key in ("TTYPE", "TUCD", "TCOMM")] == ["name", "meta.id", "Name"]


def test_votable_keeps_every_data_type(tmp_path):
    table = make_edge_case_table()
    table["flag"] = MaskedColumn([True, True, False], mask=[0, 1, 0])
    table["unsigned"], table["text"] = np.array([0, 1, 2**32 - 1], np.uint32), [" a ", "\x01", ""]
    write_catalogue(path := tmp_path / "a.vot", table)
    loaded = Table.read(path, format="votable")
    for name in "int64", "masked", "name", "int8", "nulls", "flag", "unsigned", "text":
        assert loaded[name].tolist() == table[name].tolist()
    with pytest.raises(bnnrg.InputError, match="exceeds the range"):
        check_writable(path, Table({"id": np.array([0, 2**63], np.uint64)}), {"x": np.zeros(0)})


@pytest.mark.parametrize(
    ("extension", "dtype", "character"),
    [
        *((extension, "T", "Å") for extension in ("fits", "parquet", "ecsv", "csv", "vot")),
        ("fits", object, "x"),
        ("parquet", object, "x"),
    ],
)
def test_long_cell_does_not_pad_other_rows(extension, dtype, character, tmp_path):
    texts = [f"{character} " * 10_000 + "end", *["a b"] * 999]
    table = Table({"id": np.arange(1000), "notes": np.array(texts, dtype), "last": np.arange(1000)})
    write_catalogue(path := tmp_path / f"a.{extension}", table[:1])  # Imports the libraries.
    tracemalloc.start()
    write_catalogue(path, table)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 5_000_000  # A fixed width needs 80 MB.
    assert path.stat().st_size < 100_000
    loaded = Table.read(path, format="votable" if extension == "vot" else None)
    cells = loaded["notes"].tolist()
    if extension == "fits":
        cells = [bytes(cell).decode() if character == "Å" else "".join(np.asarray(cell)) for cell in cells]
    assert (cells, loaded["last"].tolist()) == (texts, list(range(1000)))


def test_csv_escapes_only_formulas_and_apostrophes(tmp_path):
    formulas = ["=1+1", "@SUM(A1)", "+cmd", "-cmd|' /C calc'!A0", "-1+1", "-2+3*A1", "'quoted"]
    literals = ["-1.5", "+3", "-1e-3", "-30:15:00.0", "+30 15 00", "-30d15m00s", "-", "007", "a=b"]
    write_catalogue(path := tmp_path / "a.csv", Table({"=name": formulas + literals, "x": [-1.5] * 16}))
    with path.open(newline="") as file:
        texts, numbers = zip(*csv.reader(file), strict=True)
    assert list(texts) == [f"'{text}" for text in ["=name", *formulas]] + literals
    assert set(numbers) == {"x", "-1.5"}
    assert json.loads((tmp_path / "a.csv.json").read_text()) == {"BNN_ESCAPED": True}


@pytest.mark.parametrize("content", ['{"notes": 1}', "[]", "{}", "not JSON"])
def test_unrelated_file_is_not_replaced_by_sidecar(content, tmp_path):
    (sidecar_path := tmp_path / "a.csv.json").write_text(content)
    with pytest.raises(bnnrg.InputError, match="not a sidecar"):
        write_catalogue(tmp_path / "a.csv", Table({"x": [1]}))
    assert (list(tmp_path.iterdir()), sidecar_path.read_text()) == ([sidecar_path], content)


def test_csv_input_is_written_with_its_own_digits(tmp_path):
    (tmp_path / "a.csv").write_text(text := "ra,dec,flux,id\n10.500,-1.250,1.10,007\n11.000,2.000,,12E3\n")
    write_catalogue(tmp_path / "b.csv", read_catalogue(tmp_path / "a.csv"))
    assert (tmp_path / "b.csv").read_text() == text


@pytest.mark.parametrize("extension", ["fits", "parquet", "vot", "ecsv", "csv"])
def test_chunked_file_equals_whole_file(extension, tmp_path, monkeypatch):
    monkeypatch.setattr("bnnrg.catalogues.text_storage.MAX_PADDING_BYTES", 10)
    indices = np.arange(25)
    table = Table(
        {
            "RA": indices / 7,
            "DEC": MaskedColumn(indices / 3, mask=indices == 24, unit="deg", meta={"ucd": "pos.eq.dec"}),
            "count": MaskedColumn(np.where(indices == 13, -32768, indices).astype("i2"), mask=indices == 2),
            "flag": MaskedColumn(indices % 2 == 0, mask=indices == 20),
            "name": ["é" * 3 if index == 22 else "a" * (index % 5 + 1) for index in indices],
            "note": ["x" * 200 * int(index == 11) + str(index) + "y" for index in indices],
        },
        meta={"BNN_SEED": 3},
    )
    write_catalogue(whole_path := tmp_path / f"whole.{extension}", table)
    monkeypatch.setattr("bnnrg.catalogues.chunks.CHUNK_ROW_COUNT", 10)
    write_catalogue(chunked_path := tmp_path / f"chunked.{extension}", table)
    actual, expected = read_catalogue(chunked_path), read_catalogue(whole_path)
    assert_tables_equal(actual, expected)
    assert (actual.dtype, actual.meta, actual["DEC"].unit) == (
        expected.dtype,
        expected.meta,
        expected["DEC"].unit,
    )
