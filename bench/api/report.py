"""`bench report`: add metrics to stored runs, and write the tables and the report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bench.arguments import Names, parse_names
from bench.data.dataset import DataFolder
from bench.errors import BenchError
from bench.metrics.request import MetricRequest, Metrics
from bench.metrics.storage import get_run_id, save_metric_scores
from bench.registry import Registry
from bench.report import writer
from bench.report.builder import Results
from bench.report.results.added_metrics import list_runs
from bench.report.results.loader import load_result_groups
from bench.report.results.selection import list_directories


def write_report(
    out: str | Path,
    baselines: Names = (),
    figure_topic: str | None = None,
    cases: bool = True,
    *,
    metrics: Metrics = None,
    changes: Mapping[str, Any] | None = None,
    plugins: Names = None,
    data_dir: str | Path | None = None,
    offline: bool = False,
) -> Results:
    """Write the tables and `report.html` from stored runs.

    Args:
        out: The output directory that contains the runs.
        baselines: Other output directories whose results are added to the tables. They are saved, and apply to later
            calls until other baselines are passed.
        figure_topic: The topic of the co-occurrence plot. Defaults to the most common training topic.
        cases: Whether to include example turns and conversations. If false, the page contains no dataset text.
        metrics: Additional metrics, which are computed from the stored outputs and saved in `out`.
        changes: `--set`: the settings of `metrics`, such as `{"llm-judge.model": "NAME"}`.
        plugins: Python files that define additional metrics or datasets. Their metrics are always added.
        data_dir: The data directory. Defaults to `BENCH_DATA`, or else the user's data directory.
        offline: Whether to forbid dataset downloads.

    Returns:
        The results, with the pandas frames `scores`, `significance` and `reliance`.
    """
    directories, registry = list_directories(out, baselines), Registry(parse_names(plugins))
    request = MetricRequest(metrics, directories, registry, changes, DataFolder.find(data_dir, offline))
    return add_metrics_and_report(request, Path(out), [*map(Path, parse_names(baselines))], cases, figure_topic)


def add_metrics_and_report(
    request: MetricRequest, out: Path, baselines: Sequence[Path], cases: bool, figure_topic: str | None = None
) -> Results:
    """Save the scores of the metrics of `request` on all runs of `out` and its baselines, then write the report.

    Stored built-in metrics are extended to new runs. The report is also written if a metric fails.
    """
    request.include_builtin_metrics(request.stored)
    try:
        if request.metrics:
            runs = list_runs(load_result_groups(out, list_directories(out, baselines)[1:]))
            run_ids, tasks = {get_run_id(run.record) for run in runs}, {run.record.task for run in runs}
            for name, selected in request.metrics.items():
                if selected.spec.task not in tasks and name in request.names:
                    raise BenchError(f"{name} scores {selected.spec.task} runs, and {out} has none. Add --tasks.")
                scores = request.evaluate_runs(runs, [name])[name]
                scores.runs = {run_id: sums for run_id, sums in scores.runs.items() if run_id in run_ids}
                save_metric_scores(out, {name: scores})
    finally:
        results = writer.write_report(out, baselines, figure_topic, cases)
    return results
