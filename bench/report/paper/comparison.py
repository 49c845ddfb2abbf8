"""Render the comparison of two results as text, LaTeX or HTML."""

import math
from typing import Any

from tabulate import tabulate

from bench.report.tables.renderers import render_latex_table
from bench.report.tables.slice_tests import SliceComparison
from bench.report.tables.table import MISSING, Cell, Table, format_metric_value, format_p_value


def build_comparison_table(comparison: SliceComparison) -> Table:
    """Return a table with a row per slice: both values, their difference, its interval and the corrected p-value."""
    header = ["Slice", comparison.unit, "A", "B", "A - B", "95% interval", "p (Holm)"]
    rows = [_build_row(row, comparison.metric) for row in comparison.slices.itertuples()]
    return Table("comparison", comparison.title, header, [rows], [comparison.summary, *comparison.notes])


def render_text(comparison: SliceComparison) -> str:
    """Return the table of `comparison` without its title and notes."""
    table = build_comparison_table(comparison)
    rows = [[cell.text for cell in row] for row in table.blocks[0]]
    return tabulate(rows, table.header, disable_numparse=True, colalign=["left", *["right"] * 6])


def render_latex(comparison: SliceComparison) -> str:
    table = build_comparison_table(comparison)
    return render_latex_table(table, [*(f"{line}." for line in table.title.splitlines()), *table.notes])


def _build_row(row: Any, metric: str) -> list[Cell]:
    """Return the cells for `row`, a named tuple from the `slices` frame."""
    values = [Cell(format_metric_value(metric, value), value) for value in (row.a, row.b)]
    difference = Cell(format_metric_value(metric, row.difference, "+"), row.difference)
    test_cells = [Cell(MISSING)] * 2
    if not math.isnan(row.p):
        interval = ", ".join(format_metric_value(metric, bound, "+") for bound in (row.low, row.high))
        p_value = format_p_value(row.p_holm).removeprefix("p ").removeprefix("= ")
        test_cells = [Cell(interval, row.low), Cell(p_value, row.p_holm)]
    return [Cell(row.slice), Cell(f"{row.labels:,}", row.labels), *values, difference, *test_cells]
