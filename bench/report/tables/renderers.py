"""Render tables as Markdown, LaTeX, HTML, CSV and terminal text. Special characters in names are escaped."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import chain

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from rich import box
from rich.console import Console
from rich.style import Style
from rich.table import Table as RichTable
from rich.text import Text
from tabulate import tabulate

from bench.report.tables.table import Cell, DetailNote, SignificanceNote, Table, format_fixed

LAYOUT_VERSION = 5
"""Increment on any change to table captions, columns or files. Release 0.1.0 had layout 1 and no version marker."""
LAYOUT_MARKER = f"topicbench layout {LAYOUT_VERSION}"
LATEX_HEADER = "% Written by topicbench from its run records. Needs the booktabs and graphicx packages.\n"
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, LaTeX would parse these characters as arguments of the preceding line break.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "Δ": r"$\Delta$", "–": "--"}
    | {"†": r"\dag{}", "‡": r"\ddag{}", "§": r"\S{}", "¶": r"\P{}"}
)
MAX_TERMINAL_CHUNKS = 2
"""Maximum number of column chunks into which a terminal table is split."""
OPTIONAL_COLUMNS = ["bleu-2-only", "distinct-1", "distinct_replies", "bleu-1", "distinct-2", "hit@5"]
"""Columns that are dropped from a leaderboard, in this order, until it fits the terminal."""
MAX_UNWRAPPED_NAME_LENGTH = 24
"""A longer name is wrapped in preference to splitting its table."""
# An underscore inside a word is not emphasis, so it is left unescaped to keep metric names readable.
MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")


def escape_markdown(text: str) -> str:
    """Return `text` with whitespace collapsed and Markdown's special characters escaped."""
    return MARKDOWN_SPECIAL.sub(r"\\\g<0>", " ".join(text.split()))


def render_markdown_page(title: str, blocks: Sequence[str]) -> str:
    return "\n\n".join([f"# {title}", *blocks, f"<!-- {LAYOUT_MARKER} -->"]) + "\n"


def render_markdown_table(table: Table) -> str:
    def render_cell(cell: Cell) -> str:
        text = escape_markdown(cell.text)
        return (f"**{text}**" if cell.best else f"<ins>{text}</ins>" if cell.runner_up else text) + r"\*" * cell.star

    rows = [
        [render_cell(cell) for cell in row] for block in table.blocks for row in [[Cell("")] * len(block[0]), *block]
    ]
    alignment = ["right" if is_numeric else "left" for is_numeric in table.numeric_columns]
    body = tabulate(rows[1:], [*map(escape_markdown, table.header)], "pipe", disable_numparse=True, colalign=alignment)
    paragraphs = [
        f"### {escape_markdown(table.title)}",
        escape_markdown(table.introduction),
        body,
        escape_markdown(" ".join(table.notes)),
    ]
    return "\n\n".join(filter(None, paragraphs))


def render_latex_table(table: Table, caption: Sequence[str]) -> str:
    def escape_latex(text: str) -> str:
        return " ".join(text.split()).translate(LATEX_ESCAPES)

    def render_cell(cell: Cell) -> str:
        text = (
            escape_latex(cell.text)
            if cell.value is None
            else re.sub("(?:^|(?<=, ))([-+])", r"$\1$", escape_latex(cell.text))
        )
        text = rf"\textbf{{{text}}}" if cell.best else rf"\underline{{{text}}}" if cell.runner_up else text
        return text + r"\rlap{$^{*}$}" * cell.star

    details = [note for note in caption if isinstance(note, DetailNote) and not isinstance(note, SignificanceNote)]
    blocks = [[map(escape_latex, table.header)], *([map(render_cell, row) for row in block] for block in table.blocks)]
    lines = [
        f"% {LAYOUT_MARKER}",
        r"\begin{table}[htbp]",
        r"\centering\small",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{''.join('r' if is_numeric else 'l' for is_numeric in table.numeric_columns)}}}",
        r"\toprule",
        "\n\\midrule\n".join("\n".join(" & ".join(row) + r" \\" for row in block) for block in blocks),
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\caption{{{escape_latex(' '.join(note for note in caption if note not in details))}}}",
        r"\end{table}",
        *(f"% {' '.join(note.split())}" for note in details),
    ]
    return LATEX_HEADER + "\n".join(lines) + "\n"


@cache
def get_template_environment() -> Environment:
    loader = PackageLoader("bench.report.html")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["format_fixed"] = format_fixed
    return environment


def render_html_table(table: Table) -> str:
    return get_template_environment().get_template("table.html").render(table=table)


def render_notebook_tables(titled_tables: Sequence[tuple[str, Table, Sequence[str]]]) -> str:
    """Return an HTML fragment for a notebook, with each `(title, table, notes)` of `titled_tables`."""
    tables = [(title, render_html_table(table), notes) for title, table, notes in titled_tables]
    return get_template_environment().get_template("notebook.html").render(tables=tables)


def render_terminal_tables(table: Table, console: Console) -> list[RichTable]:
    """Split `table` into the fewest column chunks that fit `console`, up to `MAX_TERMINAL_CHUNKS`.

    Each chunk repeats the first column.
    """
    unbounded_options, value_columns = console.options.update_width(10_000), range(1, len(table.header))
    max_width = console.width + max(
        0, max(len(row[0].text) for block in table.blocks for row in block) - MAX_UNWRAPPED_NAME_LENGTH
    )
    for chunk_count in range(1, MAX_TERMINAL_CHUNKS + 1):
        chunk_size = math.ceil(len(value_columns) / chunk_count)
        chunks = [
            _render_terminal_table(table, [0, *value_columns[start : start + chunk_size]])
            for start in range(0, len(value_columns), chunk_size)
        ]
        if all(console.measure(chunk, options=unbounded_options).maximum <= max_width for chunk in chunks):
            break
    return chunks


def drop_optional_columns(table: Table, console: Console) -> Table:
    """Return `table` without as many `OPTIONAL_COLUMNS` as must be dropped to fit `console` in one chunk."""
    for column_name in OPTIONAL_COLUMNS:
        if column_name in table.header and len(render_terminal_tables(table, console)) > 1:
            index = table.header.index(column_name)
            blocks = [[row[:index] + row[index + 1 :] for row in block] for block in table.blocks]
            table = replace(table, header=table.header[:index] + table.header[index + 1 :], blocks=blocks)
    return table


def _render_terminal_table(table: Table, column_indices: Sequence[int]) -> RichTable:
    rich_table = RichTable(box=box.HORIZONTALS, pad_edge=False, collapse_padding=True, show_edge=False)
    for index in column_indices:
        # Abbreviate long headings, or wrap them after a hyphen or underscore, so that model names fit in 80 columns.
        name = table.header[index].replace("distinct", "dist")
        heading = re.sub(r"(?<=[-_])(?=[^-_]*$)", "\n", name) if len(name) > 8 else name
        rich_table.add_column(
            Text(heading), justify="right" if table.numeric_columns[index] else "left", overflow="fold"
        )
        rich_table.columns[-1].no_wrap = table.numeric_columns[index] or any(
            row[index].short_text for row in chain(*table.blocks)
        )
    for block in table.blocks:
        for row in block:
            rich_table.add_row(*(_render_terminal_cell(row[index]) for index in column_indices))
        rich_table.add_section()
    return rich_table


def _render_terminal_cell(cell: Cell) -> Text:
    return Text.assemble(
        (cell.short_text or cell.text, Style(bold=cell.best, underline=cell.runner_up)), "*" * cell.star
    )


def render_csv(frame: pd.DataFrame) -> str:
    """Return `frame` as CSV. Text such as `=1+1` is prefixed with an apostrophe, so spreadsheets do not evaluate it."""
    escaped_frame = frame.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    return escaped_frame.to_csv(index=False, float_format="%.10g", lineterminator="\n")
