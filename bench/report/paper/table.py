"""Format-independent paper tables: selected results and metrics, with datasets side by side."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

from bench.report.analysis.significance import is_unranked, run_test_family
from bench.report.results.groups import ResultGroup, VariantResult, sort_by_metric
from bench.report.tables.costs import build_cost_cell, compute_costs, format_cost_title, list_cost_devices
from bench.report.tables.footnotes import FOOTNOTES, get_footnote_marks
from bench.report.tables.leaderboard import build_ranked_cell
from bench.report.tables.table import MISSING, Cell, build_metric_cell
from bench.scoring.metrics import COST_METRICS, MetricSpec
from bench.scoring.significance import Comparison

WORSE, BETTER, UNTESTED = "▽", "△", "∘"
COPY_HEAD_HEADING = "With the copy head"


@dataclass(frozen=True, eq=False)
class Column:
    """One metric of one result group."""

    group: ResultGroup
    metric: str
    results: dict[str, VariantResult]
    """The printed results that have `metric`, by name."""
    focus_result: VariantResult | None
    """The result that `--mine` selects, which is tested against every other result."""

    @cached_property
    def focus_tests(self) -> dict[VariantResult, Comparison]:
        """Tests of `focus_result` minus each other printed result. They alone form the family for Holm's correction."""
        if not self.focus_result or self.metric not in self.group.metrics:
            return {}
        pairs = [(self.focus_result, result) for result in self.results.values() if result is not self.focus_result]
        return {result: test for (_, _, result), test in run_test_family(self.metric, pairs).items()}

    @property
    def focus_beats_all(self) -> bool:
        """Whether `focus_result` is significantly better than every other printed result."""
        return bool(self.focus_tests) and all(
            self.get_significance_mark(result) == WORSE for result in self.focus_tests
        )

    def build_cells(self, has_focus: bool) -> dict[str, Cell]:
        """Return the cell of each result, by name. If `has_focus` is true, only `focus_result` can have a star."""
        cells = {name: build_metric_cell(result, self.metric) for name, result in self.results.items()}
        if self.metric not in self.group.metrics:
            return cells
        for has_copy_head in (False, True):
            ranked = [
                result
                for result in self.results.values()
                if result.has_copy_head == has_copy_head and not is_unranked(result)
            ]
            tests = run_test_family(self.metric, list(combinations(sort_by_metric(ranked, self.metric), 2)))
            cells |= {result.name: build_ranked_cell(result, self.metric, ranked, tests) for result in ranked}
        if not has_focus:
            return cells
        return {
            name: replace(cell, star=self.focus_beats_all and self.results[name] is self.focus_result)
            for name, cell in cells.items()
        }

    def get_spread(self, name: str, spread: str) -> tuple[float, ...]:
        """Return the standard deviation over seeds (`sd`) or the interval (`ci`) of a row, if it has one."""
        if not (result := self.results.get(name)):
            return ()
        if spread == "ci":
            return () if math.isnan(result.intervals[self.metric][0]) else result.intervals[self.metric]
        values = [*map(result.specs[self.metric].to_display_value, result.samples[self.metric].metric_values.tolist())]
        return (statistics.stdev(values),) if len(values) > 1 else ()

    def get_significance_mark(self, result: VariantResult | None) -> str:
        """Return `WORSE` or `BETTER` if `result` differs significantly from `focus_result`, or an empty string.

        Return `UNTESTED` if the two cannot be tested.
        """
        if not (self.focus_result and result and result in self.focus_tests):
            return ""
        if not (result.samples[self.metric].is_testable and self.focus_result.samples[self.metric].is_testable):
            return UNTESTED
        if not self.focus_tests[result].significant:
            return ""
        return (
            WORSE if result.get_signed_score(self.metric) < self.focus_result.get_signed_score(self.metric) else BETTER
        )


@dataclass(frozen=True, eq=False)
class CostColumn(Column):
    """One cost of one result group. A time has a separate column for each device."""

    device: str = ""

    @property
    def title(self) -> str:
        return format_cost_title(self.metric, self.device)

    def build_cells(self, has_focus: bool) -> dict[str, Cell]:
        return {name: build_cost_cell(result, self.metric, self.device) for name, result in self.results.items()}

    def get_spread(self, name: str, spread: str) -> tuple[float, ...]:
        return ()


@dataclass(frozen=True)
class PaperRow:
    name: str
    label: str
    footnote_marks: str
    copy_head: bool
    is_unranked: bool
    cells: list[Cell]
    significance_marks: list[str]
    p_values: list[float]
    """For each column, the Holm-corrected p-value of this row against the focus result, or NaN."""


@dataclass(frozen=True, eq=False)
class PaperTable:
    columns: list[Column]
    rows: list[PaperRow]
    focus_row: PaperRow | None
    spread: str | None = None
    """`sd` or `ci`, if each mean is followed by that."""

    @property
    def specs(self) -> list[MetricSpec]:
        """The definition of each column's metric, except for costs."""
        return [column.group.specs[column.metric] for column in self.columns if not isinstance(column, CostColumn)]

    @property
    def blocks(self) -> list[list[PaperRow]]:
        """The rows, grouped and sorted by (`copy_head`, `is_unranked`)."""
        block_keys = sorted({(row.copy_head, row.is_unranked) for row in self.rows})
        return [[row for row in self.rows if (row.copy_head, row.is_unranked) == block_key] for block_key in block_keys]

    @property
    def results_by_group(self) -> dict[ResultGroup, list[VariantResult]]:
        """The printed results of each group."""
        named_results: dict[ResultGroup, dict[str, VariantResult]] = {}
        for column in self.columns:
            named_results.setdefault(column.group, {}).update(column.results)
        return {group: list(results.values()) for group, results in named_results.items()}


def build_paper_table(
    column_specs: Sequence[tuple[ResultGroup, str]],
    result_names: Sequence[str],
    focus_name: str | None,
    display_names: Mapping[str, str],
    spread: str | None = None,
) -> PaperTable:
    """Build the table with one column per (group, metric) in `column_specs` and one row per item of `result_names`.

    Every named result must have a value in at least one column. `focus_name` names the result that is tested against
    the others, and `display_names` overrides row labels.
    """
    columns: list[Column] = []
    for group, metric in column_specs:
        named_results = [result for result in group.results if result.name in result_names]
        if metric in COST_METRICS:
            for device in list_cost_devices(named_results, metric):
                results = {result.name: result for result in named_results if device in compute_costs(result, metric)}
                columns.append(CostColumn(group, metric, results, None, device))
        elif results := {result.name: result for result in named_results if metric in result.samples}:
            columns.append(Column(group, metric, results, results.get(focus_name or "")))
    cells = [column.build_cells(focus_name is not None) for column in columns]
    rows = {}
    for name in result_names:
        occurrences = [(column.group, column.results[name]) for column in columns if name in column.results]
        (group, result), footnote_marks = (
            occurrences[0],
            "".join(get_footnote_marks(*occurrence) for occurrence in occurrences),
        )
        tags = dict.fromkeys(tag for _, tagged_result in occurrences for tag in tagged_result.record.card.marks)
        tests = [column.focus_tests.get(column.results[name]) if name in column.results else None for column in columns]
        rows[name] = PaperRow(
            name,
            display_names[name] + f" [{', '.join(tags)}]" * bool(tags)
            if name in display_names
            else group.labels[result],
            "".join(mark for mark in FOOTNOTES if mark in footnote_marks),
            result.has_copy_head,
            is_unranked(result),
            [column.get(name, Cell(MISSING)) for column in cells],
            [column.get_significance_mark(column.results.get(name)) for column in columns],
            [test.p_holm if test else math.nan for test in tests],
        )
    return PaperTable(columns, list(rows.values()), rows.get(focus_name or ""), spread)
