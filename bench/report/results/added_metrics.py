"""Adds the columns of added metrics to loaded results."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from bench.metrics.storage import MetricScores, get_run_id
from bench.report.results.groups import ResultGroup, VariantResult
from bench.runs.storage.run_store import Run


def add_metric_columns(groups: Sequence[ResultGroup], metrics: Mapping[str, MetricScores]) -> list[ResultGroup]:
    """Return copies of `groups` whose runs have exactly those of `metrics` that have scores for them."""
    if not metrics:
        return list(groups)
    return [
        replace(group, results=tuple(add_result_columns(result, metrics) for result in group.results))
        for group in groups
    ]


def add_result_columns(result: VariantResult, metrics: Mapping[str, MetricScores]) -> VariantResult:
    source_result = result.source_result and add_result_columns(result.source_result, metrics)
    return replace(
        result, runs=tuple(_add_run_columns(run, metrics) for run in result.runs), source_result=source_result
    )


def list_runs(groups: Sequence[ResultGroup], result_names: Collection[str] = ()) -> list[Run]:
    """Return each stored run behind `groups` once. A non-empty `result_names` selects only those results."""
    results = (
        result for group in groups for result in group.results if result.name in result_names or not result_names
    )
    runs = (run for result in results for run in result.unrestricted_result.runs)
    return list({run.directory: run for run in runs}.values())


def _add_run_columns(run: Run, metrics: Mapping[str, MetricScores]) -> Run:
    run_id, specs = get_run_id(run.record), {}
    columns: dict[str | None, list[float]] = {}
    for name, scores in metrics.items():
        if run_scores := scores.runs.get(run_id):
            specs[name] = spec = scores.spec
            columns |= {spec.column: run_scores.sums, spec.weight: run_scores.weights}
    if not (columns or run.added_metrics):
        return run
    scores = run.scores.drop(columns=list(columns), errors="ignore") if run.added_metrics else run.scores
    index, retained = scores.index, scores.columns
    values = np.column_stack([scores.to_numpy(), *(np.array(column)[index.to_numpy()] for column in columns.values())])
    return replace(run, scores=pd.DataFrame(values, index, [*retained, *columns]), added_metrics=specs)
