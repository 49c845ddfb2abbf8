"""Render plots as inline SVG. Text is not converted to paths, so the browser's fonts render it, including Chinese."""

import functools
import io
import math
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from bench.report.analysis.significance import AblationGroup, PairwiseTests
from bench.report.results.groups import ResultGroup, VariantResult
from bench.report.tables.ablations import format_variant_label
from bench.report.tables.data_scaling import ScalingSeries, count_train_dialogues
from bench.report.tables.footnotes import append_footnote_marks

COLOURS = ["#1f5fa8", "#d9741a", "#2a8c5a", "#c23b4b", "#7d5bb5", "#8a6340", "#1b9aaa", "#6b7280"]
MARKERS = "os^Dv"
LINE_STYLES = ["-", "--", ":", "-."]
WIDTH = 6
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "topicbench",
    "text.parse_math": False,
    "font.family": "DejaVu Sans",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa1ab",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.handletextpad": 0.4,
    "lines.markersize": 5,
}
Arguments = ParamSpec("Arguments")


@dataclass(frozen=True)
class Plot:
    svg: Markup
    caption: str


def _render_as_svg(plot_function: Callable[Arguments, Axes]) -> Callable[Arguments, Markup]:
    """Decorate `plot_function`, which returns `Axes`, so that it applies `STYLE` and returns inline SVG."""

    @functools.wraps(plot_function)
    def render_svg(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Markup:
        buffer = io.StringIO()
        with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            figure = plot_function(*args, **kwargs).get_figure(root=True)
            assert figure
            figure.savefig(buffer, format="svg", bbox_inches="tight", transparent=True, metadata={"Date": None})
        return Markup(_minify_svg(buffer.getvalue()))

    return render_svg


@_render_as_svg
def plot_ablations(
    group: ResultGroup,
    ablation_group: AblationGroup,
    results: Sequence[VariantResult],
    tests: PairwiseTests,
    metric: str,
) -> Axes:
    """Plot the difference in `metric` between each of `results` and the full model, with its 95% interval."""
    axes = _create_axes(0.5 + 0.3 * len(results), f"{metric}, minus the full model's", "Variant", width=WIDTH - 1.5)
    assert ablation_group.full_model
    for position, result in enumerate(results):
        test = tests[metric, result, ablation_group.full_model]
        if not math.isnan(test.margin):
            axes.plot([test.difference - test.margin, test.difference + test.margin], [position] * 2, color=COLOURS[0])
        fill_colour = COLOURS[0] if test.significant else "none"
        axes.plot(test.difference, position, "o", color=COLOURS[0], markerfacecolor=fill_colour, markersize=7)
    axes.axvline(0, color=COLOURS[-1], linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.set_yticks(range(len(results)), [format_variant_label(group, ablation_group, result) for result in results])
    axes.set_ylim(len(results) - 0.5, -0.5)
    return axes


@_render_as_svg
def plot_sweep(group: ResultGroup, ablation_group: AblationGroup, metrics: Sequence[str]) -> Axes:
    """Plot each of `metrics` against the swept setting, with 95% interval bands."""
    axes = _create_axes(2.4, f"Value of {ablation_group.setting}", "Test score")
    lines = []
    for metric, colour, marker in zip(metrics, COLOURS, MARKERS, strict=False):
        points = {index: result for index, result in enumerate(ablation_group.results) if metric in result.samples}
        lines += axes.plot(
            list(points), [result.get_metric_value(metric) for result in points.values()], color=colour, marker=marker
        )
        bounds = np.array([result.intervals[metric] for result in points.values()]).T
        axes.fill_between(list(points), *bounds, color=colour, alpha=0.12, linewidth=0)
    axes.set_xticks(
        range(len(ablation_group.results)),
        [format_variant_label(group, ablation_group, result) for result in ablation_group.results],
    )
    return _add_legend(axes, lines, metrics)


@_render_as_svg
def plot_data_scaling(group: ResultGroup, series_by_label: dict[str, ScalingSeries], models: Sequence[str]) -> Axes:
    """Plot the headline metric against the number of training dialogues.

    A model's index in `models` determines its style, which is therefore the same in every scaling plot.
    """
    metric = group.task.headline_metric
    axes = _create_axes(3.6, "Training dialogues", metric)
    lines = []
    series_counts: Counter[str] = Counter()
    for results in (list(series.values()) for series in series_by_label.values()):
        model = results[0].record.model
        style = _get_line_style(models.index(model), series_counts[model])
        series_counts[model] += 1
        lines += axes.plot(
            [*map(count_train_dialogues, results)], [result.get_metric_value(metric) for result in results], **style
        )
    sizes = sorted({count_train_dialogues(result) for series in series_by_label.values() for result in series.values()})
    axes.set_xscale("log")
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.xaxis.set_minor_locator(NullLocator())
    return _add_legend(axes, lines, list(series_by_label))


@_render_as_svg
def plot_self_play(group: ResultGroup, results: Sequence[VariantResult]) -> Axes:
    """Plot success against coherence for each of `results`, with 95% intervals."""
    axes = _create_axes(3.6, "coherence", "success")
    points = []
    for index, result in enumerate(results):
        x, y, style = (
            result.get_metric_value("coherence"),
            result.get_metric_value("success"),
            _get_line_style(index, 0),
        )
        for line in ((result.intervals["coherence"], [y, y]), ([x, x], result.intervals["success"])):
            axes.plot(*line, color=style["color"], linewidth=1, alpha=0.5)
        points += axes.plot(x, y, markersize=7, **style)
    axes.set_ylim(-0.04, 1.04)
    return _add_legend(axes, points, [append_footnote_marks(group, result) for result in results])


@_render_as_svg
def plot_co_occurrence(fractions_by_subset: dict[str, dict[str, float]], topics_per_subset: int = 5) -> Axes:
    """Plot the co-occurrence fractions of the first `topics_per_subset` topics of each subset as horizontal bars."""
    topics = list(
        dict.fromkeys(
            topic for fractions in fractions_by_subset.values() for topic in list(fractions)[:topics_per_subset]
        )
    )
    axes = _create_axes(0.6 + 0.36 * len(topics), "Fraction of those dialogues", "Topic")
    bar_height = 0.8 / len(fractions_by_subset)
    bars = [
        axes.barh(
            np.arange(len(topics)) + index * bar_height,
            [fractions.get(topic, 0) for topic in topics],
            bar_height,
            color=COLOURS[index - 1],
        )
        for index, fractions in enumerate(fractions_by_subset.values())
    ]
    axes.set_yticks(np.arange(len(topics)) + 0.4 - bar_height / 2, topics)
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    return _add_legend(axes, bars, [textwrap.fill(name, 60) for name in fractions_by_subset])


def _create_axes(height: float, x_label: str, y_label: str, width: float = WIDTH) -> Axes:
    return Figure((width, height)).add_subplot(xlabel=x_label, ylabel=y_label)


def _get_line_style(model_index: int, variant_index: int) -> dict[str, Any]:
    """Return plot keyword arguments: colour and marker by `model_index`, and line style by `variant_index`."""
    colour, marker = COLOURS[model_index % len(COLOURS)], MARKERS[model_index % len(MARKERS)]
    return {"color": colour, "marker": marker, "linestyle": LINE_STYLES[variant_index % len(LINE_STYLES)]}


def _add_legend(axes: Axes, handles: Sequence[Any], labels: Sequence[str]) -> Axes:
    """Add a legend below the x-axis labels, and return `axes`."""
    column_count = min(3, max(1, 80 // (max(map(len, labels)) + 6)))
    y_offset = -0.55 * axes.figure.dpi / axes.bbox.height
    axes.legend(
        handles, labels, loc="upper center", bbox_to_anchor=(0.46, y_offset), ncols=column_count, columnspacing=1
    )
    return axes


def _minify_svg(svg: str) -> str:
    """Return `svg` without the XML prologue, metadata, group ids, indentation and excess decimals."""
    svg = re.sub(r'<metadata>.*?</metadata>|(?<=<g) id="[^"<>]*"', "", svg[svg.index("<svg") :], flags=re.DOTALL)
    svg = re.sub(r"<[^<>]*>", lambda tag: " ".join(re.sub(r"(\d\.\d\d)\d+", r"\1", tag[0]).split()), svg)
    return re.sub(r">\s+<", "><", svg)
