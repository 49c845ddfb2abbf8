"""Compute the scatter plots of score against cost, which a template renders as SVG."""

import math
from dataclasses import dataclass

import numpy as np

from bench.report.results.groups import ResultGroup, VariantResult, sort_by_metric
from bench.report.tables.costs import COST_TITLES, compute_costs, list_cost_devices
from bench.report.tables.footnotes import append_footnote_marks
from bench.report.tables.table import format_metric_value
from bench.scoring.metrics import COST_METRICS

WIDTH, MIN_HEIGHT, LINE_HEIGHT = 300, 160, 14
"""The size of the plot area, and the vertical distance between labels, in SVG units."""


@dataclass(frozen=True)
class Point:
    label: str
    x: float
    y: float
    label_y: float
    """The position of the label in the margin, where labels stand in the order of their scores."""


@dataclass(frozen=True)
class CostChart:
    title: str
    caption: str
    height: int
    points: list[Point]
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]
    width: int = WIDTH


def build_cost_charts(group: ResultGroup) -> list[CostChart]:
    """Return a chart of the headline metric against each cost, for each device that has at least two results."""
    results = [result for block in group.blocks[:1] for result in sort_by_metric(block, group.task.headline_metric)]
    charts = []
    for metric in COST_METRICS:
        for device in list_cost_devices(results, metric):
            costs = {result: cost for result in results if (cost := compute_costs(result, metric).get(device))}
            caption = f"On {device}." if device else "Models without torch parameters are omitted."
            charts += [_build_chart(group, costs, COST_TITLES[metric], caption)] if len(costs) > 1 else []
    return charts


def _build_chart(group: ResultGroup, costs: dict[VariantResult, float], title: str, caption: str) -> CostChart:
    """Return the chart of the positive `costs` on a logarithmic axis. Its keys are sorted by descending score."""
    metric, height = group.task.headline_metric, max(MIN_HEIGHT, LINE_HEIGHT * len(costs))
    scores, exponents = [result.get_metric_value(metric) for result in costs], np.log10([*costs.values()])
    decades = range(math.floor(exponents.min()), math.floor(exponents.max()) + 2)
    x_axis, y_axis = ([decades[0], decades[-1]], [0, WIDTH]), ([scores[-1], scores[0]], [height, 0])
    points = zip(
        (append_footnote_marks(group, result) for result in costs),
        np.interp(exponents, *x_axis).round(1).tolist(),
        np.interp(scores, *y_axis).round(1).tolist(),
        np.linspace(0, height, len(costs)).round(1).tolist(),
        strict=True,
    )
    return CostChart(
        f"{title} (log scale) against {metric}",
        caption,
        height,
        [Point(*point) for point in points],
        {round(float(np.interp(decade, *x_axis)), 1): _format_power_of_ten(decade) for decade in decades},
        {0: format_metric_value(metric, scores[0]), height: format_metric_value(metric, scores[-1])},
    )


def _format_power_of_ten(exponent: int) -> str:
    """Return 10 ** `exponent` with a metric prefix, such as `10 M`."""
    prefix_index = min(max(exponent // 3, 0), 3)
    return f"{10 ** (exponent - 3 * prefix_index):g} {['', 'k', 'M', 'G'][prefix_index]}".strip()
