"""`bench table`: a results table for a paper, in LaTeX, Markdown or CSV."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bench import arguments
from bench.arguments import Names, parse_choices
from bench.data.dataset import DataFolder
from bench.errors import BenchError, make_unknown_name_error
from bench.metrics.request import MetricRequest, Metrics
from bench.registry import Registry
from bench.report.paper import captions
from bench.report.paper.renderers import FORMATS, build_frame
from bench.report.paper.table import build_paper_table
from bench.report.results.added_metrics import add_metric_columns, list_runs
from bench.report.results.groups import ResultGroup, VariantResult, select_groups_on_common_dialogues, sort_by_metric
from bench.report.results.selection import (
    list_directories,
    load_stored_groups,
    parse_display_names,
    resolve_result_name,
    resolve_result_names,
    resolve_tracks,
)
from bench.report.tables.costs import compute_costs
from bench.scoring.metrics import COST_METRICS, METRICS
from bench.tasks import TASKS

logger = logging.getLogger(__name__)
FRAME_FORMAT = "dataframe"


def table(
    out: str | Path,
    models: Names = None,
    datasets: Names = None,
    metrics: Metrics = None,
    *,
    mine: str | None = None,
    format: str = "latex",
    spread: str | None = None,
    names: Mapping[str, str] | Sequence[str] | None = None,
    caption: str | None = None,
    label: str = "tab:results",
    baselines: Names = None,
    changes: Mapping[str, Any] | None = None,
    plugins: Names = None,
    data_dir: str | Path | None = None,
    offline: bool = False,
) -> Any:
    """Render one results table for a paper, with a column group per dataset.

    Args:
        out: The output directory that contains the runs.
        models: The rows in order, each as `MODEL` or `MODEL/VARIANT`. Defaults to all leaderboard rows.
        datasets: Each as `DATASET` or `DATASET/TRACK`. Defaults to all datasets that have runs for the metrics' tasks.
        metrics: Metric names, `Metric` classes and costs. Those that are not stored are computed from the stored
            outputs. Defaults to the main metrics of the first task that has runs, and the plugins' metrics.
        mine: The row that is tested for significance against each other row of the table.
        format: `latex`, `markdown`, `csv` or `dataframe`.
        spread: `sd` adds the standard deviation over seeds to each mean, and `ci` its 95% interval.
        names: Display names, as a mapping from row name to text, or as `ROW=TEXT` strings.
        caption: The first sentence of the caption, as plain text.
        label: The LaTeX label.
        baselines: Other output directories whose runs are included. Defaults to those recorded in `out`.
        changes: `--set`: the settings of the metrics, such as `{"llm-judge.model": "NAME"}`.
        plugins: Python files that define additional metrics or datasets.
        data_dir: The data directory. Defaults to `BENCH_DATA`, or else the user's data directory.
        offline: Whether to forbid dataset downloads.

    Returns:
        The text of the table in `format`, or a pandas DataFrame with the columns of the CSV format.
    """
    (format,) = parse_choices("format", [format], [*FORMATS, FRAME_FORMAT])
    (spread,) = parse_choices("spread", [spread], list(captions.SPREAD_NOTES)) if spread else (None,)
    if not re.fullmatch(r"[\w:./-]+", label):
        raise BenchError(f"--label '{label}' is not a valid LaTeX label. Use letters, digits and : . / _ -")
    groups = load_stored_groups(out, baselines)
    selected_names, mine = (
        resolve_result_names(models, groups),
        None if mine is None else resolve_result_name(mine, groups),
    )
    compared_names = {
        *(selected_names or (result.name for group in groups for result in group.entries)),
        *filter(None, [mine]),
    }
    registry, data_directory = Registry(arguments.parse_names(plugins)), DataFolder.find(data_dir, offline)
    request = MetricRequest(metrics, list_directories(out, baselines), registry, changes, data_directory)
    dataset_names, groups = (
        [*map(str, arguments.parse_names(datasets))],
        select_groups_on_common_dialogues(groups, compared_names),
    )
    tracks = resolve_tracks(groups, dataset_names)
    selected_groups = [group for group in groups if (group.dataset, group.track) in tracks or not dataset_names]
    runs = list_runs(selected_groups, {*compared_names, *registry.list_models_in_groups("trivial")})
    groups = add_metric_columns(groups, request.evaluate_runs(runs, request.names or None))
    columns = _select_columns(groups, dataset_names, request.names, list(request.metrics))
    if not selected_names:
        selected_names = [
            result.name for group, metric in columns for result in _sort_results(group, group.entries, metric)
        ]
    selected_names = list(dict.fromkeys([*selected_names, *filter(None, [mine])]))
    available_names = {
        result.name for group, metric in columns for result in _sort_results(group, group.results, metric)
    }
    if missing_names := [name for name in selected_names if name not in available_names]:
        raise BenchError(
            f"{', '.join(missing_names)}: no metric value in these columns. Change --datasets or --metrics."
        )
    if not selected_names:
        raise BenchError(f"{out} has no leaderboard row with these metrics. Select its variants with --models.")
    paper_table = build_paper_table(columns, selected_names, mine, parse_display_names(names, groups), spread)
    for note in [
        *captions.format_sample_notes(paper_table),
        *captions.format_inequality_notes(paper_table),
        *captions.format_omitted_baseline_notes(paper_table),
    ]:
        logger.warning(note)
    if format == FRAME_FORMAT:
        return build_frame(paper_table)
    return FORMATS[format](paper_table, captions.build_caption(paper_table, caption), label)


def _sort_results(group: ResultGroup, results: Sequence[VariantResult], metric: str) -> list[VariantResult]:
    """Return the `results` that have `metric`, best first. For a cost, the order is that of the headline metric."""
    if metric not in COST_METRICS:
        return sort_by_metric(results, metric)
    return [result for result in sort_by_metric(results, group.task.headline_metric) if compute_costs(result, metric)]


def _select_columns(
    groups: Sequence[ResultGroup], datasets: Sequence[str], requested_metrics: Sequence[str], plugin_metrics: list[str]
) -> list[tuple[ResultGroup, str]]:
    """Return a `(group, metric)` pair per table column. Costs are those of the first metric's task.

    If `requested_metrics` is empty, use the main metrics of the first task that has runs, and its `plugin_metrics`.
    """
    specs = METRICS | {name: spec for group in groups for name, spec in group.specs.items()}
    if unranked_metrics := [name for name in requested_metrics if name in specs and not specs[name].ranked]:
        raise make_unknown_name_error("metric", unranked_metrics[0], [name for name in specs if specs[name].ranked])
    dataset_tracks = resolve_tracks(groups, datasets)
    first_group = min(
        (group for group in groups if (group.dataset, group.track) in dataset_tracks),
        key=lambda group: list(TASKS).index(group.task.name),
    )
    metrics = requested_metrics or [
        *first_group.display_config.main_metrics,
        *(name for name in plugin_metrics if name in first_group.specs),
    ]
    task_names = [specs[metric].task for metric in metrics if metric in specs] or [first_group.task.name]
    task_groups = [group for group in groups if group.task.name in task_names]
    columns = [
        (group, metric)
        for dataset_track in resolve_tracks(groups if datasets else task_groups, datasets)
        for metric in metrics
        for group in task_groups
        if (group.dataset, group.track) == dataset_track
        and _sort_results(group, group.results, metric)
        and (metric not in COST_METRICS or group.task.name == task_names[0])
    ]
    if requested_metrics and (
        missing_metrics := [
            metric for metric in metrics if metric not in {column_metric for _, column_metric in columns}
        ]
    ):
        raise BenchError(f"No run on these datasets has {', '.join(missing_metrics)}. Change --metrics or --datasets.")
    column_tracks = {(group.dataset, group.track) for group, _ in columns}
    if datasets and (
        missing_tracks := [
            dataset_track for dataset_track in resolve_tracks(groups, datasets) if dataset_track not in column_tracks
        ]
    ):
        raise BenchError(f"{'/'.join(missing_tracks[0])} has no run with {', '.join(metrics)}. Change --metrics.")
    return columns
