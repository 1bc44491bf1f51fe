"""Resumable, parallel comparison of inference methods and seeds on one dataset."""

from bnnrg.compare.csv_export import write_csv
from bnnrg.compare.frame import Comparison, read_comparison
from bnnrg.compare.plan import Run, plan_runs
from bnnrg.compare.results import CompletedRun, FailedRun
from bnnrg.compare.study import Study
from bnnrg.compare.summary import SummaryRow, summarize_results

__all__ = [
    "Comparison",
    "CompletedRun",
    "FailedRun",
    "Run",
    "Study",
    "SummaryRow",
    "plan_runs",
    "read_comparison",
    "summarize_results",
    "write_csv",
]
