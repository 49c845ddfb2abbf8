"""The costs of a result: parameters, training time and inference throughput. Times are kept apart by device."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from bench.report.results.groups import ResultGroup, VariantResult, sort_by_metric
from bench.report.tables.footnotes import append_footnote_marks
from bench.report.tables.table import MISSING, Cell, Table, build_metric_cell
from bench.runs.storage.record import RunRecord
from bench.runs.storage.run_store import Run
from bench.scoring.metrics import COST_METRICS

COST_TITLES = dict(zip(COST_METRICS, ["Parameters", "Training seconds", "Queries per second"], strict=True))


def get_device_name(record: RunRecord) -> str:
    """Return the name of the GPU of `record`, or that of its CPU with the thread count if it exceeds 1."""
    hardware = record.hardware
    if (device := str(hardware.get("device", "cpu"))) != "cpu":
        return device
    name = hardware.get("cpu") or f"CPU {hardware.get('processor', '')}"
    name = " ".join(name.replace("(R)", "").replace("(TM)", "").replace(" Processor", "").split())
    return str(name + f", {hardware.get('threads')} threads" * (hardware.get("threads", 1) > 1))


def compute_costs(result: VariantResult, metric: str) -> dict[str, float]:
    """Return the mean of the cost `metric` over the seeds on each device. The device of `parameters` is empty."""
    values_by_device = defaultdict(list)
    for run in () if result.is_external else result.unrestricted_result.runs:
        if (value := _get_run_cost(run, metric)) is not None:
            values_by_device["" if metric == "parameters" else get_device_name(run.record)].append(value)
    return {device: fmean(values) for device, values in values_by_device.items()}


def list_cost_devices(results: Iterable[VariantResult], metric: str) -> list[str]:
    """Return the sorted devices on which any of `results` has a value of the cost `metric`."""
    return sorted({device for result in results for device in compute_costs(result, metric)})


def format_cost_title(metric: str, device: str) -> str:
    return COST_TITLES[metric] + f" ({device})" * bool(device)


def build_cost_cell(result: VariantResult, metric: str, device: str) -> Cell:
    if (value := compute_costs(result, metric).get(device)) is None:
        return Cell(MISSING)
    if metric == "parameters" and value >= 1e4:
        return Cell(f"{value / 1e6:,.2f} M", value)
    return Cell(f"{value:,.{int(metric == 'train_seconds' and value < 10)}f}", value)


def build_cost_table(group: ResultGroup) -> Table | None:
    """Return the table of the headline metric and the costs of the first block, or None if no cost is recorded."""
    metric = group.task.headline_metric
    results = [result for block in group.blocks[:1] for result in sort_by_metric(block, metric)]
    if not (columns := [(cost, device) for cost in COST_METRICS for device in list_cost_devices(results, cost)]):
        return None
    rows = [
        [
            Cell(append_footnote_marks(group, result)),
            build_metric_cell(result, metric),
            *(build_cost_cell(result, *column) for column in columns),
        ]
        for result in results
    ]
    notes = ["Times are means over the seeds that ran on the named device. Parameters are those of torch modules."]
    return Table(
        "costs", "Costs", ["Model", metric, *(format_cost_title(*column) for column in columns)], [rows], notes
    )


def _get_run_cost(run: Run, metric: str) -> float | None:
    """Return the cost `metric` of `run`, or None if it was not recorded, or if a cache answered some queries."""
    cost = run.record.cost
    if metric != "queries_per_second":
        return cost.parameters if metric == "parameters" else cost.train_seconds
    query_column = {"topic": "turns", "reply": "replies"}.get(run.record.task)
    if not (query_column and cost.predict_seconds) or run.record.counts.get("cached"):
        return None
    return float(run.scores[query_column].sum() / cost.predict_seconds)
