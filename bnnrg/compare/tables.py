"""Tables of a comparison, as data frames of formatted text."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bnnrg.compare.differences import compute_differences
from bnnrg.compare.results import CompletedRun, FailedRun, RunResult
from bnnrg.compare.summary import SCORE_LABELS, SummaryRow

TITLE_COLUMN = "Method"
LAYER_FORMAT = "{scale:.3g} ({scale_5:.3g} to {scale_95:.3g}); {signal_to_noise:.2g}"
PUBLISHED_COLUMNS = "Paper's error", "Paper's UCE", "Paper's time"
PUBLISHED_SCORES = {
    "ivon at T = 0.1": ("3.07 ± 1.47", "8.37 ± 4.12", "25 min"),
    "ivon at T = 0.01": ("3.36 ± 1.23", "12.19 ± 6.57", "25 min"),
    "svi": ("3.94 ± 0.01", "12.77 ± 6.11", "40 min"),
    "hmc": ("4.16 ± 0.45", "14.76 ± 0.95", "7 days"),
    "map": ("5.76", "", ""),
    "ensemble": ("7.69", "24.41", ""),
    "dropout": ("7.88 ± 2.81", "25.75 ± 4.44", ""),
    "laplace": ("8.85 ± 2.09", "23.84 ± 3.54", ""),
}
"""Scores of the LeNet on MiraBest Confident, from Mohan & Scaife (2024, 2025)."""


def build_score_table(rows: Sequence[SummaryRow], include_published: bool) -> pd.DataFrame:
    """Return the test scores of each row and, if ``include_published``, the paper's where it has any."""
    table = pd.DataFrame(
        {
            TITLE_COLUMN: row.title,
            "Network": row.results[0].network,
            "Recipe": row.results[0].run.recipe or "default",
            "Seeds": _format_seed_count(row),
            "Budget": row.results[0].budget,
            "Prior": row.results[0].prior,
            "T": f"{row.results[0].settings['temperature']:.3g}",
            "Error (%)": format_mean_and_std([result.error for result in row.results]),
            "UCE (%)": format_mean_and_std([result.uce for result in row.results]),
            "NLL": format_mean_and_std([result.nll for result in row.results], decimals=3),
            "ECE (%)": format_mean_and_std([result.ece for result in row.results]),
            "Time": format_duration(float(np.mean([result.seconds for result in row.results]))),
        }
        for row in rows
    )
    published = pd.DataFrame(
        [_get_published_scores(row.results[0]) for row in rows], columns=PUBLISHED_COLUMNS
    )
    return table.join(published) if include_published and (published != "").any(axis=None) else table


def build_difference_table(rows: Sequence[SummaryRow]) -> pd.DataFrame:
    """Return the paired differences of each row from the first, with their intervals."""
    records: dict[str, dict[str, str]] = {}
    for item in compute_differences(rows).itertuples():
        value, low, high = (
            f"{number:+.{get_decimal_count(item.score)}f}"
            for number in (item.difference, item.low, item.high)
        )
        record = {TITLE_COLUMN: item.title, "Minus": item.reference, "Shared seeds": str(item.seed_count)}
        records.setdefault(item.title, record)[SCORE_LABELS[item.score]] = f"{value} ({low} to {high})"
    return pd.DataFrame(records.values())


def build_shift_table(rows: Sequence[SummaryRow]) -> pd.DataFrame:
    """Return how well the energy score and the shift p-value tell each shifted set from the test set."""

    def format_scores(row: SummaryRow, field_name: str, data_name: str, decimals: int) -> str:
        values = [vars(result)[field_name].get(data_name, math.nan) for result in row.results]
        return format_mean_and_std(values, decimals)

    return pd.DataFrame(
        {
            TITLE_COLUMN: row.title,
            "Shifted set": name,
            "AUROC of energy": format_scores(row, "auroc", name, 2),
            "AUROC of p-value": format_scores(row, "pvalue_auroc", name, 2),
            "p ≤ 0.05 (%)": format_scores(row, "flagged", name, 0),
            "Test set, p ≤ 0.05 (%)": format_scores(row, "flagged", row.data_name, 0),
        }
        for name in (rows[0].results[0].auroc if rows else ())
        for row in rows
    )


def build_sampler_table(rows: Sequence[SummaryRow]) -> pd.DataFrame:
    """Return the initial and final scores and the convergence statistics of each sampler run."""
    return pd.DataFrame(
        {
            TITLE_COLUMN: row.title,
            "Seed": _format_seed(result),
            "Start error (%)": f"{result.start_error:.2f}",
            "Error (%)": f"{result.error:.2f}",
            "Start NLL": f"{result.start_nll:.3f}",
            "NLL": f"{result.nll:.3f}",
            "R-hat, log density": f"{chains['lp_r_hat']:.2f}",
            "R-hat, predictions (median / highest)": (
                f"{chains['prediction_r_hat']:.2f} / {chains['prediction_r_hat_max']:.2f}"
            ),
            "ESS, predictions": f"{chains['prediction_ess']:.0f}",
            "ESS per second": f"{chains['prediction_ess_per_second']:.2g}",
            "Divergences": f"{chains['divergences']:.0f}",
            "Gradients": f"{chains['gradients']:.0f}",
            "LOO elpd (highest k)": (
                f"{loo['elpd']:.1f} ({loo['highest_k']:.2f})"
                if (loo := result.diagnostics.loo)
                else "not valid"
            ),
        }
        for row in rows
        for result in row.results
        if (chains := result.diagnostics.chains)
    )


def build_agreement_table(rows: Sequence[SummaryRow]) -> pd.DataFrame:
    """Return the distance of each run's probabilities from its target's longest HMC or NUTS run."""
    hmc_results = sorted(
        (result for row in rows for result in row.results if result.run.method in ("hmc", "nuts")),
        key=lambda result: result.diagnostics.chains["gradients"],
    )
    references = {_get_target_key(result): result for result in hmc_results}
    return pd.DataFrame(
        {TITLE_COLUMN: row.title, "Seed": _format_seed(result), **_format_agreement(result, reference)}
        for row in rows
        for result in row.results
        if (reference := references.get(_get_target_key(result), result)) is not result
    )


def build_layer_table(rows: Sequence[SummaryRow]) -> pd.DataFrame:
    """Return the scale and signal-to-noise ratio of each site, for the best run of each Gaussian fit."""
    fits = [(row.title, layers) for row in rows if (layers := row.best_result.diagnostics.layers)]
    return pd.DataFrame(
        [
            [site, *(LAYER_FORMAT.format(**layers[site]) if site in layers else "" for _, layers in fits)]
            for site in dict.fromkeys(site for _, layers in fits for site in layers)
        ],
        columns=["Site", *(title for title, _ in fits)],
    )


def format_markdown(table: pd.DataFrame) -> str:
    """Return ``table`` as Markdown with aligned columns."""
    widths = [max(map(len, [name, *column])) for name, column in table.items()]
    lines = table.columns, ["-" * width for width in widths], *table.to_numpy()
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths, strict=True))} |" for cells in lines)


def format_duration(seconds: float) -> str:
    """Return ``seconds`` as text, in the largest unit that gives a value of at least 2."""
    if math.isnan(seconds):
        return "unknown"
    for unit, unit_seconds in ("days", 86_400), ("h", 3600), ("min", 60):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.0f} s"


def _get_published_scores(result: CompletedRun) -> tuple[str, str, str]:
    """Return the cells of ``PUBLISHED_COLUMNS`` for the method of ``result``; empty if none are published."""
    is_comparable = (result.network, result.run.fold, result.inferred_sites) == ("lenet", None, "all")
    method = result.run.method if is_comparable else ""
    return PUBLISHED_SCORES.get(
        f"{method} at T = {result.settings['temperature']:.3g}", PUBLISHED_SCORES.get(method, ("", "", ""))
    )


def format_failures(results: Sequence[RunResult]) -> list[str]:
    """Return a message for each failed run in ``results``."""
    return [
        f"{result.title} FAILED: {result.failure}"
        + (f" (with {result.run.settings})" if result.run.settings else "")
        for result in results
        if isinstance(result, FailedRun)
    ]


def get_decimal_count(score_name: str) -> int:
    """Return the number of decimals with which tables show a score."""
    return {"seconds": 0, "nll": 3, "validation_nll": 3, "brier": 3}.get(score_name, 2)


def _format_seed(result: CompletedRun) -> str:
    return str(result.run.seed) + ("" if result.run.fold is None else f", fold {result.run.fold}")


def _format_seed_count(row: SummaryRow) -> str:
    seed_count, fold_count = len({result.run.seed for result in row.results}), row.results[0].run.fold_count
    return f"{seed_count} ({len(row.results)} folds in all)" if fold_count else str(seed_count)


def format_mean_and_std(values: Any, decimals: int = 2) -> str:
    """Return the mean of ``values`` as text, with their standard deviation if there are several."""
    return f"{np.mean(values):.{decimals}f}" + (
        f" ± {np.std(values, ddof=1):.{decimals}f}" if len(values) > 1 else ""
    )


def _get_target_key(result: CompletedRun) -> tuple[Any, ...]:
    """Return a key that is equal for runs with the same target distribution."""
    # Samplers with equal seeds have equal rotated images. Other methods resample augmentations each epoch.
    rotation_count = None if result.run.method == "sghmc" else result.settings.get("rotations")
    augmentation = (augment := result.settings.get("augment")) and (augment, rotation_count)
    run = result.run
    data_key = run.seed, run.get_split_seed(), run.fold, run.fold_count, augmentation
    return *data_key, result.model_digest or (result.network, result.prior), result.settings["temperature"]


def _format_agreement(result: CompletedRun, reference: CompletedRun) -> dict[str, str]:
    distances = np.abs(np.subtract(result.probs, reference.probs)).max(1)
    return {
        "Mean |p - HMC's p|": f"{distances.mean():.3f}",
        "Largest": f"{distances.max():.3f}",
        "Same class (%)": f"{100 * np.mean(np.argmax(result.probs, 1) == np.argmax(reference.probs, 1)):.0f}",
    }
