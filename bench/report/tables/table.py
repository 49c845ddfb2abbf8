"""Format-independent tables. All text is plain, and each renderer escapes it."""

import math
from dataclasses import dataclass, field

from bench.report.results.groups import VariantResult
from bench.scoring.metrics import METRICS

MISSING = "–"


class DetailNote(str):
    """A note that a LaTeX file has as a comment, so that its caption stays short."""


class ProvenanceNote(DetailNote):
    """A note on how the values were produced. It is optional reading, and is rendered once, below the tables."""


class SignificanceNote(ProvenanceNote):
    """The description of the significance test, which a LaTeX caption always includes."""


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None
    """The sort key in a numeric column."""
    interval: str = ""
    best: bool = False
    runner_up: bool = False
    star: bool = False
    """Whether to append the asterisk that marks statistical significance."""
    short_text: str = ""
    """Abbreviated text for the terminal."""


@dataclass(frozen=True)
class Table:
    name: str
    """Identifier that is used in file names."""
    title: str
    header: list[str]
    blocks: list[list[list[Cell]]]
    """Groups of rows, separated by horizontal rules."""
    notes: list[str] = field(default_factory=list)
    introduction: str = ""
    """Text that precedes the table."""
    abbreviation_legend: str = ""
    """Explains the abbreviations in the cells' `short_text`."""

    @property
    def numeric_columns(self) -> list[bool]:
        """For each column, whether any of its cells has a numeric value."""
        rows = [row for block in self.blocks for row in block]
        return [any(cell.value is not None for cell in column) for column in zip(*rows, strict=True)]


def format_fixed(value: float, decimals: int, sign: str = "") -> str:
    """Format `value` with `decimals` decimals and the format option `sign`, identically on every CPU.

    Rounding to 10 decimals first removes floating-point error, which could otherwise decide a tie.
    """
    return f"{round(round(value, 10), decimals) + 0.0:{sign}.{decimals}f}"


def format_metric_value(metric: str, value: float, sign: str = "") -> str:
    """Format `value` with one decimal if `metric` is a perplexity and three otherwise, or with an exponent from 1e6."""
    if abs(value) >= 1e6:
        return f"{value:{sign}.1e}"
    return format_fixed(value, 1 if metric in METRICS and METRICS[metric].exponential else 3, sign)


def format_p_value(p_value: float) -> str:
    return "not tested" if math.isnan(p_value) else "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def build_metric_cell(result: VariantResult, metric: str) -> Cell:
    """Return a cell with the mean and interval of `metric`, or a `MISSING` cell if `result` lacks it."""
    if metric not in result.samples:
        return Cell(MISSING)
    return build_estimate_cell(metric, result.get_metric_value(metric), *result.intervals[metric])


def build_estimate_cell(metric: str, mean: float, low: float, high: float) -> Cell:
    """Return a cell with `mean` and the interval from `low` to `high`, which is omitted if `low` is NaN."""
    interval = "" if math.isnan(low) else f"{format_metric_value(metric, low)}–{format_metric_value(metric, high)}"
    return Cell(format_metric_value(metric, mean), mean, interval)


def build_seed_count_cell(result: VariantResult) -> Cell:
    """Return a cell with the seed count of `result`, or a `MISSING` cell if its model is deterministic."""
    return Cell(MISSING) if result.record.card.deterministic else Cell(str(len(result.runs)), len(result.runs))
