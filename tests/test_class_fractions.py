"""Class fractions, from simulated classifiers whose errors are known. Tests share the model's shapes."""

import re

import arviz
import numpy as np
import pytest
from astropy import units
from astropy.table import MaskedColumn, Table, vstack
from hypothesis import given, settings, strategies
from scipy.special import expit
from scipy.stats import beta

import bnnrg
from bnnrg.catalogues.readers import read_catalogue
from bnnrg.catalogues.writers import write_catalogue
from bnnrg.survey import class_fractions
from bnnrg.survey.class_fractions_bins import assign_bins
from bnnrg.survey.class_fractions_errors import HeldOutErrors
from bnnrg.survey.class_fractions_nuts import sample_errors_by_nuts
from bnnrg.survey.class_fractions_unlabelled import sample_unlabelled_errors
from bnnrg.survey.galaxy_rows import read_galaxy_rows
from bnnrg.survey.label_sheets import match_label_sheets
from sky_examples import FAST_OPTIONS, write_survey

pytestmark = [pytest.mark.xdist_group("fractions"), pytest.mark.optimised]
CLASS_NAMES = "FRI", "FRII"


def simulate_log_odds(labels, error_rates, generator):
    """Return the log odds of FRII from a classifier that is always 95% confident."""
    return np.where(labels ^ (generator.random(len(labels)) < error_rates), 3.0, -3.0)


def simulate_table(labels, snr=50.0, error_rates=0.1, get_held_out_rates=lambda snr: 0.1):
    """Return a classified table of galaxies of the classes ``labels``, with 6,000 held-out galaxies."""
    generator, labels = np.random.default_rng(0), np.asarray(labels, bool)
    held_out_labels, held_out_snr = np.arange(6000) % 2, np.repeat([10.0, 50, 200], 2000)
    log_odds = simulate_log_odds(held_out_labels, get_held_out_rates(held_out_snr), generator)
    logits = np.stack([0 * log_odds, log_odds], 1)[None]
    errors = HeldOutErrors.from_logits(CLASS_NAMES, logits, held_out_labels, snr=held_out_snr)
    probabilities = expit(simulate_log_odds(labels, error_rates, generator))
    columns = {
        "bnn_galaxy_id": np.arange(len(labels)),
        "bnn_class": np.where(probabilities > 0.5, "FRII", "FRI"),
        "bnn_p_FRI": 1 - probabilities,
        "bnn_p_FRII": probabilities,
        "bnn_snr": np.full(len(labels), snr),
        "label": np.where(labels, "FRII", "FRI"),
    }
    return Table(columns, meta={"BNN_ERRS": errors.encode_json()})


def get_interval(fractions, name="FRII", index=0):
    return fractions[f"{name}_low"][index], fractions[f"{name}_high"][index]


def test_interval_without_errors_is_jeffreys_interval():
    table = simulate_table(np.arange(60) < 12, error_rates=0, get_held_out_rates=lambda snr: 0)
    fractions = bnnrg.estimate_class_fractions(table)
    assert fractions.colnames == [
        "galaxy_count",
        "FRI",
        "FRI_low",
        "FRI_high",
        "FRII",
        "FRII_low",
        "FRII_high",
    ]
    # The Monte Carlo error of either quantile is 0.004.
    assert get_interval(fractions) == pytest.approx(beta.ppf([0.05, 0.95], 12.5, 48.5), abs=0.012)


def test_unlabelled_sampler_agrees_with_nuts(monkeypatch):
    """Some strata have no errors, so the posterior is far from its Laplace approximation."""
    calls, sample_fractions = [], class_fractions.sample_fractions
    monkeypatch.setattr(
        class_fractions, "sample_fractions", lambda *args: calls.append(args) or sample_fractions(*args)
    )
    table = simulate_table(np.arange(60) < 12, get_held_out_rates=lambda snr: 0.3 * (snr < 20))
    bnnrg.estimate_class_fractions(table)
    counts = calls[0][0]
    actual, expected = (
        np.quantile(np.log(draws[:, :, [0, 1], [1, 0]]), [0.25, 0.5, 0.75], (0, 1))
        for draws in (
            sample_unlabelled_errors(counts, np.random.default_rng(0)),
            sample_errors_by_nuts(counts, 0)[0],
        )
    )
    # The Monte Carlo error of a difference of quartiles is about 0.07 of the interquartile range.
    np.testing.assert_allclose((actual - expected) / (expected[2] - expected[0]), 0, atol=0.25)


def test_shared_error_rates_correct_bias_and_limit_precision():
    table = simulate_table(np.arange(100_000) % 10 < 2)
    low, high = get_interval(fractions := bnnrg.estimate_class_fractions(table))
    assert low < 0.2 < high
    assert fractions["FRII"][0] == pytest.approx(0.2, abs=0.025)  # The count of predictions gives 0.26.
    assert high - low > 0.05  # Counting noise alone gives 0.004.


def test_bins_have_error_rates_of_their_signal_to_noise_ratio(run_command, tmp_path):
    def get_rates(snr):
        return np.where(snr < 20, 0.2, np.where(snr < 80, 0.05, 0.01))

    snr = np.repeat([10.0, 200.0], 5000)
    table = simulate_table(np.arange(10_000) % 10 < 3, snr, get_rates(snr), get_rates)
    table["flux"] = snr * units.mJy
    write_catalogue(path := tmp_path / "table.fits", table)
    outputs = "--out", tmp_path / "out.ecsv", "--plot", tmp_path / "out.png", "--arviz", tmp_path / "out.nc"
    assert run_command("estimate-fractions", path, "--by", "flux", "--bins", "1,50,300,400", *outputs)[0] == 0
    fractions = Table.read(tmp_path / "out.ecsv")
    assert (fractions["galaxy_count"].tolist(), fractions["bin_low"].unit) == ([5000, 5000, 0], "mJy")
    (faint_low, faint_high), (bright_low, bright_high) = (get_interval(fractions, index=i) for i in (0, 1))
    assert max(faint_low, bright_low) < 0.3 < min(faint_high, bright_high)
    assert fractions["FRII"][0] < 0.34  # The count of predictions gives 0.38.
    assert faint_high - faint_low > 3 * (bright_high - bright_low)
    assert np.isnan(fractions["FRII"][2])
    draws = arviz.from_netcdf(tmp_path / "out.nc").posterior["fraction"].sel({"class": "FRII"})
    np.testing.assert_allclose(draws.quantile(0.5, ["chain", "draw"], skipna=False), fractions["FRII"])
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert "one of the inputs" in run_command("estimate-fractions", path, "--out", path, "--overwrite")[2]


def test_random_labels_overrule_held_out_rates_and_add_classes():
    labels = np.arange(5000) % 10 < 2
    table = simulate_table(
        labels, error_rates=np.where(labels, 0.05, 0.3), get_held_out_rates=lambda snr: 0.03
    )
    assert get_interval(bnnrg.estimate_class_fractions(table))[0] > 0.3
    sheet = table["bnn_galaxy_id", "label"][:600]
    sheet["picked_by"] = np.where(np.arange(600) < 500, "random", "entropy")
    sheet["label"] = np.where((np.arange(600) % 10 == 9) | (np.arange(600) >= 500), "spiral", sheet["label"])
    sheet["label"][5] = "unsure"
    fractions = bnnrg.estimate_class_fractions(table, labels=sheet)
    for name, expected in ("FRII", 0.2), ("spiral", 0.1):
        low, high = get_interval(fractions, name)
        assert expected - 0.05 < low < expected < high < expected + 0.05
    assert fractions.notes == [
        "499 labels of a random sample are used.",
        'Labels not used: 1 "unsure"; 100 not sampled at random.',
    ]


def test_shifted_galaxies_widen_interval():
    table = simulate_table(np.arange(2000) % 2, error_rates=0.02, get_held_out_rates=lambda snr: 0.02)
    expected_width = np.ptp(get_interval(bnnrg.estimate_class_fractions(table)))
    table["bnn_shift_pvalue"] = 0.01
    fractions = bnnrg.estimate_class_fractions(table)
    assert np.ptp(get_interval(fractions)) > 3 * expected_width
    assert "unlike the training data" in fractions.notes[0]


def test_components_count_once_and_exclusions_are_reported():
    galaxies = simulate_table(np.arange(50) % 2)
    galaxies["flux"] = MaskedColumn(np.arange(50.0), mask=np.arange(50) == 3)
    galaxies["bnn_status"] = np.where(np.arange(50) < 2, "blank", "ok")
    galaxies["bnn_grade"] = np.where(np.arange(50) == 2, "likely sidelobe", "reliable")
    components = galaxies[[*range(50), 10, 10, 11]]
    components["flux"][50] = 0
    fractions, expected = (
        bnnrg.estimate_class_fractions(table, "flux", [5, 100]) for table in (components, galaxies)
    )
    assert fractions.as_array().tolist() == expected.as_array().tolist()
    assert fractions["galaxy_count"][0] == 45
    assert fractions.notes == [
        "Left out: 2 blank; 1 likely sidelobes; 1 with no value of flux; 1 outside the bins.",
        "51 classified rows are the components of 48 galaxies.",
        "The rows of 1 galaxies differ in flux; the largest value is used.",
    ]


def test_stacked_tables_keep_galaxies_with_equal_ids():
    first, second = (simulate_table([label] * 5, error_rates=0) for label in (0, 1))
    assert len(read_galaxy_rows(vstack([first, second, first])).rows) == 10


@pytest.mark.parametrize("extension", ["fits", "csv", "vot", "parquet"])
def test_saved_subset_carries_held_out_errors(extension, tmp_path):
    table = simulate_table(np.arange(40) % 2)
    write_catalogue(path := tmp_path / f"table.{extension}", table[::3])
    actual = HeldOutErrors.from_metadata(read_catalogue(path, ["bnn_class"]))
    np.testing.assert_array_equal(actual.counts, HeldOutErrors.from_metadata(table).counts)


def test_summary_of_subset_has_its_own_fractions(tmp_path):
    mosaic_path, catalogue_path = write_survey(tmp_path)
    catalogue = Table.read(catalogue_path)[np.arange(160) % 8]
    table = bnnrg.classify(mosaic_path, catalogue, posterior="pretrained", **FAST_OPTIONS)
    held_out, counts = bnnrg.pretrained().conformal, HeldOutErrors.from_metadata(table).counts.sum(-1)
    assert (counts.sum(), counts.trace()) == (len(held_out.labels), np.sum(held_out.probs > 0.5))
    subset = table[np.arange(160) % 8 != 1]
    row, text = bnnrg.estimate_class_fractions(subset)[0], bnnrg.summary(subset)
    assert re.search(
        rf"FRII +\d+  {row['FRII']:.3f} \({row['FRII_low']:.3f} to {row['FRII_high']:.3f}\)", text
    )
    assert row["FRII_low"] < 2 / 3 < row["FRII_high"]
    assert "Fraction of 60 galaxies" in text
    assert "20 unresolved, which have no FR class" in text


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(strategies.lists(strategies.integers(-5, 20), min_size=1), strategies.integers(1, 8))
def test_equal_count_bins_match_histogram(values, bin_count):
    bins = assign_bins(MaskedColumn(values, "x", dtype=float), np.arange(len(values)), bin_count)
    expected = np.histogram(values, [*bins.columns[1], bins.columns[2][-1]])[0]
    assert np.bincount(bins.indices, minlength=bins.count).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("values", "bins", "expected"),
    [
        (["b", "a", "", "b"], None, [1, 0, -1, 1]),
        (["10", "9", "n/a", "100"], [0, 10, 100], [1, 0, -1, 1]),
        ([True, False, True, True], None, [1, 0, 1, 1]),
        ([1, 2, 3, np.inf] * units.Jy, [500, 2500, 3000] * units.mJy, [0, 0, 1, -1]),
    ],
)
def test_bins_of_each_column_type(values, bins, expected):
    assert assign_bins(Table({"x": values})["x"], np.arange(4), bins).indices.tolist() == expected


@pytest.mark.parametrize(
    "text",
    [
        "bnn_galaxy_id,label,picked_by\n2,FRI,random\n0,FRII,entropy\n",
        "bnn_galaxy_id,label,picked_by\n2.0,FRI,Random.\n0.0,FRII,entropy\n,,\n",
        "Bnn Galaxy Id;Label;Picked By\n2,0;FRI;\uff52andom\n0,0;FRII;entropy\n",
    ],
)
def test_resaved_sheet_has_same_rows_and_criteria(text, tmp_path):
    (path := tmp_path / "sheet.csv").write_text(text, encoding="utf-8")
    (match,) = match_label_sheets(simulate_table([0, 1, 0]), path)
    assert (match.rows.tolist(), match.is_random.tolist()) == ([2, 0], [True, False])


def test_sheet_matches_positions_within_radius():
    table = Table({"bnn_ra": [359.9999, 10, np.nan], "bnn_dec": [0, 0, np.nan]})
    sheet = Table({"RA": [10.001, 0.0001, 10, np.nan], "Dec": [0.0] * 4, "Label": ["a", "b", "", "c"]})
    (match,) = match_label_sheets(table, sheet)
    assert (match.rows.tolist(), match.labels) == ([-1, 0, -1], ["a", "b", "c"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "flux"}, "missing column 'flux'"),
        ({"bins": 3}, "bins needs by"),
        ({"by": "bnn_snr", "bins": [2, 1]}, "increasing edges"),
        ({"by": "bnn_snr", "bins": [1, 2]}, "no galaxy to count. Left out: 4 outside the bins"),
        ({"by": "label", "bins": 2}, "holds text"),
        ({"labels": Table({"bnn_galaxy_id": [0], "label": [""]})}, "has no labels"),
        ({"labels": Table({"label": ["FRI"]})}, "shares neither positions"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(bnnrg.InputError, match=message):
        bnnrg.estimate_class_fractions(simulate_table([0, 1, 0, 1]), **options)


def test_table_without_sizes_uses_held_out_galaxies_of_every_size():
    logits, sizes, snr = np.array([[[0, 3.0], [3, 0], [0, 3]]]), np.array([1, 5, 20]), np.array([10, 50, 500])
    errors = HeldOutErrors.from_logits(CLASS_NAMES, logits, np.array([0, 0, 1]), sizes, snr)
    expected = HeldOutErrors.from_logits(CLASS_NAMES, logits, np.array([0, 0, 1]), snr=snr)
    assert errors.pool_levels(has_sizes=False, has_snr=True).encode_json() == expected.encode_json()
