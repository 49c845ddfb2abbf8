"""Compute the bar charts and learning curves that templates render as SVG, to match the page's width and colours."""

import math
from dataclasses import dataclass

import numpy as np

from bench.report.analysis.significance import is_unranked
from bench.report.results.groups import ResultGroup, VariantResult, sort_by_metric
from bench.report.tables.footnotes import append_footnote_marks
from bench.report.tables.table import format_metric_value

CURVE_WIDTH, CURVE_HEIGHT = 200, 70
MAX_RANKED_BARS = 8
"""Maximum number of ranked results in a chart. The best trivial baseline and unranked results are always included."""


@dataclass(frozen=True)
class Bar:
    label: str
    text: str
    category: str
    length: float
    """Fraction of the chart's width. The bounds of `interval` have the same unit."""
    interval: tuple[float, float] | None = None
    is_best: bool = False


@dataclass(frozen=True)
class Curve:
    label: str
    metric_name: str
    scores: list[float]

    @property
    def best_index(self) -> int:
        return int(np.argmax(self.scores))

    @property
    def svg_points(self) -> list[str]:
        """The `x,y` SVG coordinates of `scores`, scaled to `CURVE_WIDTH` and `CURVE_HEIGHT`."""
        low, high, last_index = min(self.scores), max(self.scores), max(1, len(self.scores) - 1)
        heights = [(high - score) / (high - low) if high > low else 0.5 for score in self.scores]
        return [
            f"{index / last_index * CURVE_WIDTH:.0f},{height * CURVE_HEIGHT:.1f}"
            for index, height in enumerate(heights)
        ]


def build_score_bars(group: ResultGroup) -> list[Bar]:
    """Return headline metric bars for the best results of the first block, and the best result with the copy head."""
    metric = group.task.headline_metric
    first_block, *other_blocks = [sort_by_metric(block, metric) for block in group.blocks] or [[]]
    selected_results = [result for result in first_block if not is_unranked(result)][:MAX_RANKED_BARS] + [
        result for block in other_blocks for result in block[:1]
    ]
    selected_results += [result for result in first_block if _get_bar_category(result) == "trivial"][:1] + [
        result for result in first_block if is_unranked(result)
    ]
    max_value = (
        max(
            (np.nanmax([result.get_metric_value(metric), *result.intervals[metric]]) for result in selected_results),
            default=0,
        )
        or 1
    )
    bars = []
    for result in sort_by_metric(set(selected_results), metric):
        value, (low, high) = result.get_metric_value(metric), result.intervals[metric]
        interval = None if math.isnan(low) else (low / max_value, high / max_value)
        bars.append(
            Bar(
                append_footnote_marks(group, result),
                format_metric_value(metric, value),
                _get_bar_category(result),
                value / max_value,
                interval,
                result is selected_results[0] and not is_unranked(result),
            )
        )
    return bars


def build_learning_curves(group: ResultGroup) -> list[Curve]:
    """Return the first seed's validation curve for each trained result that has finite scores."""
    curves = []
    for result in _select_trained_results(group):
        epochs = result.record.curve
        stage = group.display_config.curve_stage or (epochs[-1].stage if epochs else "")
        if scores := [epoch.score for epoch in epochs if epoch.stage == stage and math.isfinite(epoch.score)]:
            curves.append(
                Curve(append_footnote_marks(group, result), _get_validation_metric_name(result, stage, scores), scores)
            )
    return curves


def _get_validation_metric_name(result: VariantResult, stage: str, scores: list[float]) -> str:
    if max(scores) < 0:
        return "negative loss"
    if stage != "topic":
        return "validation score"
    # In release 0.1.0, whose records list no source files, each model validated on hit@k with its choice of k.
    return "mrr" if result.record.code.fit else "hit@k"


def _select_trained_results(group: ResultGroup) -> list[VariantResult]:
    """Return the first block's results that are not external, best first. The second would double each chart's size."""
    results = [result for block in group.blocks[:1] for result in sort_by_metric(block, group.task.headline_metric)]
    return [result for result in results if not result.is_external]


def _get_bar_category(result: VariantResult) -> str:
    if is_unranked(result):
        return "not ranked"
    return "copy head" if result.has_copy_head else "trivial" if result.record.card.group == "trivial" else ""
