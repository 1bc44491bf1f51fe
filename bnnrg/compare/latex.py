"""A comparison's table as LaTeX."""

from collections.abc import Sequence

from bnnrg.compare.differences import MAX_DIFFERENCES, compute_differences
from bnnrg.compare.summary import SCORE_LABELS, SummaryRow, find_row
from bnnrg.compare.tables import format_mean_and_std, get_decimal_count
from bnnrg.datasets.simulator import get_notices
from bnnrg.errors import InputError, get_option

DEFAULT_COLUMNS = "error", "uce", "nll", "delta_nll", "seconds"
DIFFERENCE_PREFIX = "delta_"
ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # These would be arguments of a preceding \\.
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\n": " ",
    }
)


def escape_latex(text: str) -> str:
    """Return LaTeX source that prints ``text`` verbatim."""
    return text.translate(ESCAPES)


def format_latex_table(
    rows: Sequence[SummaryRow],
    columns: Sequence[str] = DEFAULT_COLUMNS,
    reference: str | None = None,
    caption: str | None = None,
    label: str = "tab:methods",
) -> str:
    """Return the table of ``rows``. The parameters are those of :meth:`Comparison.format_latex`."""
    if not rows:
        raise InputError("the comparison has no completed run")
    headers = {name: escape_latex(text) for name, text in SCORE_LABELS.items()}
    headers |= {DIFFERENCE_PREFIX + name: rf"$\Delta$ {headers[name]}" for name in MAX_DIFFERENCES}
    differences = {
        (item.title, DIFFERENCE_PREFIX + item.score): item
        for item in compute_differences(rows, reference).itertuples()
    }
    columns = [name for name in columns if differences or not name.startswith(DIFFERENCE_PREFIX)]

    def format_cell(row: SummaryRow, name: str) -> str:
        decimals = get_decimal_count(name.removeprefix(DIFFERENCE_PREFIX))
        if name in SCORE_LABELS:
            return f"${format_mean_and_std(row.get_scores(name), decimals)}$".replace("±", r"\pm")
        if (item := differences.get((row.title, name))) is None:
            return "--"
        return rf"${item.difference:+.{decimals}f}\ [{item.low:+.{decimals}f}, {item.high:+.{decimals}f}]$"

    lines = [["Method", "Runs", *(get_option("column", name, headers) for name in columns)]]
    lines += [
        [escape_latex(row.title), str(len(row.results)), *(format_cell(row, name) for name in columns)]
        for row in rows
    ]
    header, *body = (" & ".join(cells) + r" \\" for cells in lines)
    if caption is None:
        has_differences = any(name.startswith(DIFFERENCE_PREFIX) for name in columns)
        caption = _format_caption(rows, find_row(rows, reference).title if has_differences else None)
    return "\n".join(
        [
            r"% Made by bnnrg. It needs \usepackage{booktabs}.",
            r"\begin{table*}",
            r"\centering",
            rf"\caption{{{caption}}}",
            rf"\label{{{label}}}",
            rf"\begin{{tabular}}{{l{'c' * (len(columns) + 1)}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}",
            r"\end{table*}",
            "",
        ]
    )


def _format_caption(rows: Sequence[SummaryRow], reference_title: str | None) -> str:
    data_names = ", ".join(dict.fromkeys(row.describe_test_data() for row in rows))
    sentences = [f"Scores on {data_names}: the mean and standard deviation over runs."]
    if reference_title is not None:
        sentences.append(f"Differences from {reference_title} are paired, with 95% intervals.")
    return escape_latex(" ".join([*sentences, *get_notices(rows[0].data_name)]))
