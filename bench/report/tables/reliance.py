"""Measure input reliance: the change in a model's metrics when one input is replaced with another dialogue's."""

import math
from dataclasses import replace
from itertools import chain

import numpy as np

from bench.inference.input_permutation import INPUT_PERMUTERS
from bench.report.results.groups import ResultGroup, VariantResult, sort_by_metric
from bench.report.tables.captions import build_caption
from bench.report.tables.footnotes import append_footnote_marks
from bench.report.tables.table import (
    MISSING,
    Cell,
    Table,
    build_metric_cell,
    build_seed_count_cell,
    format_metric_value,
)
from bench.scoring.metrics import METRICS
from bench.scoring.significance import Comparison, Sample, compare_samples

RelianceTests = dict[tuple[VariantResult, str, str], Comparison]
"""Comparisons of the permuted minus the original score, by (result, input name, metric)."""


def measure_reliance(group: ResultGroup) -> RelianceTests:
    """Test the effect of permuting each input, for every result and metric of `group`."""
    reliance: RelianceTests = {}
    for result in group.results:
        for metric in group.metrics:
            changes = {
                input_name: change
                for input_name in INPUT_PERMUTERS
                if (change := _compute_score_change(result, metric, input_name))
            }
            tests = compare_with_zero(list(changes.values()))
            reliance |= {(result, input_name, metric): test for input_name, test in zip(changes, tests, strict=True)}
    return reliance


def compare_with_zero(changes: list[Sample]) -> list[Comparison]:
    """Test each of `changes` against a deterministic score of zero, as one family for Holm's correction."""
    return compare_samples([(change, Sample(np.zeros(1), np.zeros_like(change.residuals), True)) for change in changes])


def build_reliance_table(group: ResultGroup, reliance: RelianceTests) -> Table | None:
    """Return the table of changes in the headline metric, or None if no leaderboard entry has reliance scores."""
    metric = group.task.headline_metric
    headline_tests = {
        (result, input_name): test
        for (result, input_name, test_metric), test in reliance.items()
        if test_metric == metric and result.is_leaderboard_entry
    }
    input_names = [
        input_name
        for input_name in INPUT_PERMUTERS
        if any((result, input_name) in headline_tests for result in group.entries)
    ]
    if not input_names:
        return None
    results = {result for result, _ in headline_tests}
    blocks = [sort_by_metric(results.intersection(block), metric) for block in group.blocks]

    def build_row(result: VariantResult) -> list[Cell]:
        change_cells = [
            _build_change_cell(metric, headline_tests.get((result, input_name))) for input_name in input_names
        ]
        return [
            Cell(append_footnote_marks(group, result)),
            build_seed_count_cell(result),
            build_metric_cell(result, metric),
            *change_cells,
        ]

    introduction = (
        "Each model predicted again, with one input replaced by another dialogue's. "
        f"Δ is the change in {metric}: a drop shows that the model uses that input, "
        "and a change near zero that its score hardly depends on it."
    )
    notes = ["*: the change is significant.", *build_caption(group, [*chain(*blocks)], tested_within="a row")]
    header = ["Model", "Seeds", metric, *(f"Δ {input_name}" for input_name in input_names)]
    row_blocks = [[build_row(result) for result in block] for block in blocks if block]
    return Table("reliance", "Reliance on each input", header, row_blocks, notes, introduction)


def _compute_score_change(result: VariantResult, metric: str, input_name: str) -> Sample | None:
    """Return the change in `metric` when `input_name` is permuted, or None if it was not measured.

    Scores are paired by seed, so seed effects that are common to both scores cancel.
    """
    seed_scores = [run.scores for run in result.runs if f"{metric}/{input_name}" in run.scores]
    if not seed_scores:
        return None
    sums = np.array([scores[f"{metric}/{input_name}"] - scores[metric] for scores in seed_scores], float)
    weights = np.array([scores[METRICS[metric].weight] for scores in seed_scores], float)
    return Sample.from_sums(sums, weights, result.record.card.deterministic)


def _build_change_cell(metric: str, test: Comparison | None) -> Cell:
    if test is None:
        return Cell(MISSING)
    cell = Cell(format_metric_value(metric, test.difference, "+"), test.difference, star=test.significant)
    return cell if math.isnan(test.margin) else replace(cell, interval=f"± {format_metric_value(metric, test.margin)}")
