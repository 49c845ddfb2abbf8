"""Tabulate each model's score at each fraction of the training dialogues, and changes in the ranking."""

import math
from dataclasses import replace
from itertools import combinations

from bench.report.analysis.significance import PairwiseTests, build_scaling_series, find_test
from bench.report.results.groups import ResultGroup, VariantResult, sort_by_metric
from bench.report.tables.captions import build_caption
from bench.report.tables.footnotes import get_footnote_marks
from bench.report.tables.table import MISSING, Cell, Table, build_metric_cell, format_p_value
from bench.scoring.significance import Comparison

ScalingSeries = dict[float, VariantResult]
MAX_LISTED_REVERSALS = 3
"""Maximum number of non-significant ranking reversals that are listed for each training fraction."""


def sort_scaling_series(group: ResultGroup) -> dict[str, ScalingSeries]:
    """Return the scaling series by label, from best to worst headline metric at each series' largest fraction."""
    series_by_result = {series[max(series)]: series for series in build_scaling_series(group)}
    return {
        group.labels[result]: series_by_result[result]
        for result in sort_by_metric(series_by_result, group.task.headline_metric)
    }


def count_train_dialogues(result: VariantResult) -> int:
    return result.record.train_dialogues or result.record.data.dialogues["train"]


def build_scaling_table(group: ResultGroup, tests: PairwiseTests) -> Table | None:
    """Return the table of the headline metric by training set size, or None if no model ran on a fraction."""
    if not (series_by_label := sort_scaling_series(group)):
        return None
    dialogue_counts = dict(
        sorted(
            (fraction, count_train_dialogues(result))
            for series in series_by_label.values()
            for fraction, result in series.items()
        )
    )
    rows = [
        [
            Cell(label),
            _build_seed_counts_cell(series),
            *(_build_score_cell(group, series.get(fraction)) for fraction in dialogue_counts),
        ]
        for label, series in series_by_label.items()
    ]
    listed_results = [result for series in series_by_label.values() for result in series.values()]
    introduction, *notes = _describe_ranking_changes(group, series_by_label, dialogue_counts, tests)
    if excluded_labels := [
        group.labels[result] for result in group.results if result.is_train_subset and result not in listed_results
    ]:
        notes.append(f"Excluded, since they also differ in settings or profile: {', '.join(excluded_labels)}.")
    source_hashes = {
        result: series[max(series)].record.source for series in series_by_label.values() for result in series.values()
    }
    if other_source_labels := [
        group.labels[result] for result in listed_results if result.record.source != source_hashes[result]
    ]:
        notes.append(
            f"The source code differs from that of the same model on the most data: {', '.join(other_source_labels)}."
        )
    notes.append("Each part of the training dialogues lies within the next. Validation and test are always whole.")
    header = [
        "Model",
        "Seeds",
        *(f"{dialogue_count:,} ({100 * fraction:g}%)" for fraction, dialogue_count in dialogue_counts.items()),
    ]
    title = f"{group.task.headline_metric} by the number of training dialogues"
    return Table("shares", title, header, [rows], [*notes, *build_caption(group, listed_results)], introduction)


def _build_seed_counts_cell(series: ScalingSeries) -> Cell:
    seed_counts = sorted({len(result.runs) for result in series.values() if not result.record.card.deterministic})
    return Cell(", ".join(map(str, seed_counts)), seed_counts[0]) if seed_counts else Cell(MISSING)


def _build_score_cell(group: ResultGroup, result: VariantResult | None) -> Cell:
    if result is None:
        return Cell(MISSING)
    cell = build_metric_cell(result, group.task.headline_metric)
    return replace(cell, text=f"{get_footnote_marks(group, result)} {cell.text}".strip())


def _describe_ranking_changes(
    group: ResultGroup,
    series_by_label: dict[str, ScalingSeries],
    dialogue_counts: dict[float, int],
    tests: PairwiseTests,
) -> list[str]:
    """Return a sentence on whether the ranking is the same at all sizes, then one for each size with reversals."""
    metric, (*smaller_fractions, largest) = group.task.headline_metric, dialogue_counts
    sentences, compared_sizes = [], []
    reversal_tests: list[Comparison] = []
    for fraction in smaller_fractions:
        pairs = list(
            combinations(
                [label for label, series in series_by_label.items() if {fraction, largest} <= series.keys()], 2
            )
        )
        compared_sizes += [f"{dialogue_counts[fraction]:,}"] * bool(pairs)
        reversals = {
            f"{lower} passes {higher}": find_test(
                tests, metric, series_by_label[lower][fraction], series_by_label[higher][fraction]
            )
            for higher, lower in pairs
            if series_by_label[higher][largest].get_signed_score(metric)
            > series_by_label[lower][largest].get_signed_score(metric)
            and series_by_label[higher][fraction].get_signed_score(metric)
            < series_by_label[lower][fraction].get_signed_score(metric)
        }
        if reversals:
            significant_count = sum(test.significant for test in reversals.values())
            sorted_reversals = sorted(
                reversals.items(), key=lambda item: (not item[1].significant, -item[1].difference)
            )
            listed_reversals = [
                f"{text} ({format_p_value(test.p_holm)})"
                for text, test in sorted_reversals[: significant_count + MAX_LISTED_REVERSALS]
            ]
            untested_count = sum(math.isnan(test.p) for test in reversals.values())
            sentences.append(
                f"With {dialogue_counts[fraction]:,}, the order is reversed in {len(reversals)} of {len(pairs)} pairs"
                + (f" ({untested_count} not tested)" if untested_count else "")
                + f": {'; '.join(listed_reversals)}{'; and others' * (len(listed_reversals) < len(reversals))}."
            )
            reversal_tests += reversals.values()
    if not compared_sizes:
        return ["No two models ran on the same two sizes, so there is no order to compare."]
    prefix = f"The order of the models with {dialogue_counts[largest]:,} dialogues"
    if not sentences:
        return [f"{prefix} is the same with {' and with '.join(compared_sizes)}."]
    return [f"{prefix} changes with fewer, {_format_reversal_significance(reversal_tests)}.", *sentences]


def _format_reversal_significance(reversals: list[Comparison]) -> str:
    """Return a clause that states how many of `reversals` are significant."""
    if all(math.isnan(test.p) for test in reversals):
        return "but one seed is too few to test a reversal"
    significant_count = sum(test.significant for test in reversals)
    return {0: "but no reversal is", 1: "and one reversal is"}.get(
        significant_count, f"and {significant_count} reversals are"
    ) + " significant"
