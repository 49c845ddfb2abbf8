"""Render a paper table as LaTeX, Markdown or CSV."""

import math
import re
from collections.abc import Callable
from itertools import groupby

import pandas as pd
from tabulate import tabulate

from bench.report.paper.captions import format_column_title, format_dataset_title, format_provenance
from bench.report.paper.table import BETTER, COPY_HEAD_HEADING, UNTESTED, WORSE, CostColumn, PaperRow, PaperTable
from bench.report.tables.renderers import LATEX_ESCAPES, escape_markdown, render_csv
from bench.report.tables.table import Cell, format_fixed, format_metric_value

MATH_SYMBOLS = {
    WORSE: r"\bigtriangledown",
    BETTER: r"\bigtriangleup",
    UNTESTED: r"\circ",
    "±": r"\pm",
    "¶": r"\P",
    "‡": r"\ddagger",
    "§": r"\S",
}
"""Math-mode commands. Without the cm-super fonts, ‡ and § are bitmaps in text mode, which publishers reject."""
ESCAPES = LATEX_ESCAPES | str.maketrans({sign: f"${command}$" for sign, command in MATH_SYMBOLS.items()})
MAX_NARROW_TABLE_COLUMNS = 4
"""A table with more metric columns spans both columns of a page."""


def render_latex(paper_table: PaperTable, caption: str, label: str) -> str:
    def render_cell(cell: Cell, significance_mark: str, spread: str) -> str:
        text = _escape_latex(cell.text)
        text = rf"\textbf{{{text}}}" if cell.best else rf"\underline{{{text}}}" if cell.runner_up else text
        superscript = (
            "*" if cell.star else rf"\scriptscriptstyle{MATH_SYMBOLS[significance_mark]}" if significance_mark else ""
        )
        if spread:
            return text + rf"$^{{{superscript}}}$" * bool(superscript) + rf"\,{{\scriptsize {_escape_latex(spread)}}}"
        return text + rf"\rlap{{$^{{{superscript}}}$}}" * bool(superscript)

    column_count, group_headers, rules, last_column = len(paper_table.columns), [], [], 1
    for title, columns in groupby(format_dataset_title(column.group) for column in paper_table.columns):
        first_column, last_column = last_column + 1, last_column + len(list(columns))
        # Split the title into two lines, so that a long title does not widen its last column.
        stacked_title = r"\\".join(map(_escape_latex, title.rsplit(", ", 1)))
        group_headers.append(
            rf"\multicolumn{{{last_column - first_column + 1}}}{{c}}{{\shortstack{{\strut {stacked_title}\strut}}}}"
        )
        rules.append(rf"\cmidrule(lr){{{first_column}-{last_column}}}")
    body = []
    for block, heading in _get_blocks_with_headings(paper_table):
        body += [r"\midrule", *[rf"\multicolumn{{{column_count + 1}}}{{l}}{{\emph{{{heading}}}}} \\"] * bool(heading)]
        body += [
            " & ".join(
                [
                    _escape_latex(_format_row_label(row)),
                    *map(render_cell, row.cells, row.significance_marks, _format_spreads(paper_table, row)),
                ]
            )
            + r" \\"
            for row in block
        ]
    float_name = "table" if column_count <= MAX_NARROW_TABLE_COLUMNS else "table*"
    lines = [
        "% Needs the booktabs and graphicx packages.",
        rf"\begin{{{float_name}}}[tp]",
        r"\centering\small",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'c' * column_count}}}",
        r"\toprule",
        " & ".join(["", *group_headers]) + r" \\",
        " ".join(rules),
        " & ".join(["Model", *(_escape_latex(format_column_title(column)) for column in paper_table.columns)]) + r" \\",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\caption{{{_escape_latex(caption)}}}",
        rf"\label{{{label}}}",
        rf"\end{{{float_name}}}",
        *(f"% {' '.join(note.split())}" for note in format_provenance(paper_table)),
    ]
    return "\n".join(lines) + "\n"


def render_markdown(paper_table: PaperTable, caption: str, label: str) -> str:
    def render_cell(cell: Cell, significance_mark: str, spread: str) -> str:
        text = f"**{cell.text}**" if cell.best else f"<ins>{cell.text}</ins>" if cell.runner_up else cell.text
        return text + r"\*" * cell.star + significance_mark + f" {spread}" * bool(spread)

    column_count = len(paper_table.columns)
    rows: list[list[str]] = []
    for block, heading in _get_blocks_with_headings(paper_table):
        rows += [[f"*{heading}*" if heading else "", *[""] * column_count]] * bool(rows or heading)
        rows += [
            [
                escape_markdown(_format_row_label(row)),
                *map(render_cell, row.cells, row.significance_marks, _format_spreads(paper_table, row)),
            ]
            for row in block
        ]
    header, previous_title = ["Model"], None
    for column in paper_table.columns:
        title = format_dataset_title(column.group)
        header.append(escape_markdown(f"{title}: " * (title != previous_title) + format_column_title(column)))
        previous_title = title
    body = tabulate(rows, header, "pipe", disable_numparse=True, colalign=["left", *["right"] * column_count])
    return (
        "\n\n".join([body, escape_markdown(caption), escape_markdown(" ".join(format_provenance(paper_table)))]) + "\n"
    )


def build_frame(paper_table: PaperTable) -> pd.DataFrame:
    """Return `paper_table` as a frame. Values stay numeric, so marks, spreads and p-values have separate columns."""
    rows = [row for block in paper_table.blocks for row in block]
    frame = pd.DataFrame(
        [(row.name, row.label, row.footnote_marks, row.copy_head, not row.is_unranked) for row in rows],
        columns=["row", "name", "marks", "copy_head", "ranked"],
    )
    for index, column in enumerate(paper_table.columns):
        is_cost = isinstance(column, CostColumn)
        device = column.device if isinstance(column, CostColumn) else ""
        title = f"{format_dataset_title(column.group)}: {column.metric}" + f" ({device})" * bool(device)
        columns = {title: [row.cells[index].value for row in rows]}
        if paper_table.spread and not is_cost:
            spreads = [column.get_spread(row.name, paper_table.spread) for row in rows]
            for position, suffix in enumerate(["sd"] if paper_table.spread == "sd" else ["low", "high"]):
                columns[f"{title} {suffix}"] = [spread[position] if spread else None for spread in spreads]
        columns = {
            name: [math.nan if value is None else float(format_fixed(value, 6)) for value in values]
            for name, values in columns.items()
        }
        if paper_table.focus_row and not is_cost:
            columns[f"{title} p_holm"] = [float(f"{row.p_values[index]:.3g}") for row in rows]
        frame = pd.concat([frame, pd.DataFrame(columns)], axis=1)
    return frame


def render_paper_csv(paper_table: PaperTable, caption: str, label: str) -> str:
    # Headings contain dataset titles, which must also be escaped so that spreadsheets do not evaluate them.
    return render_csv(
        build_frame(paper_table).rename(columns=lambda heading: re.sub(r"^(?=[=+\-@\t\r])", "'", heading))
    )


FORMATS: dict[str, Callable[[PaperTable, str, str], str]] = {
    "latex": render_latex,
    "markdown": render_markdown,
    "csv": render_paper_csv,
}


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(ESCAPES)


def _format_spreads(paper_table: PaperTable, row: PaperRow) -> list[str]:
    """Return the text that follows each cell of `row`: `± sd`, `[low, high]` or an empty string."""
    texts = []
    for column in paper_table.columns:
        values = column.get_spread(row.name, paper_table.spread) if paper_table.spread else ()
        numbers = ", ".join(format_metric_value(column.metric, value) for value in values)
        texts.append(numbers and (f"± {numbers}" if paper_table.spread == "sd" else f"[{numbers}]"))
    return texts


def _format_row_label(row: PaperRow) -> str:
    return f"{row.label} {row.footnote_marks}".strip()


def _get_blocks_with_headings(paper_table: PaperTable) -> list[tuple[list[PaperRow], str]]:
    """Return (block, heading) pairs. Only the first block with the copy head has a non-empty heading."""
    first_copy_head_block = next((block for block in paper_table.blocks if block[0].copy_head), None)
    return [(block, COPY_HEAD_HEADING * (block == first_copy_head_block)) for block in paper_table.blocks]
