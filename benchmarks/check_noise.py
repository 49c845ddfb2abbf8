"""Measure how often `check` fails on seed noise alone, and how many rate metrics could drop to zero and still pass.

python -m benchmarks.check_noise results/reference tests/regression/baselines/*
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd

from bench.report.regression.tolerance import ABSOLUTE_TOLERANCE, compute_metric_delta
from bench.report.results.groups import ResultGroup, VariantResult
from bench.report.results.loader import load_result_groups
from bench.scoring.metrics import METRICS

MAX_DROP_BY_RULE = {"--max-drop": ABSOLUTE_TOLERANCE, "default": None}


def count_false_positives(group: ResultGroup) -> Iterator[dict]:
    """Yield the counts of failed checks for each seed, result and rule, with the other seeds of `group` as baseline."""
    for seed in sorted({run.record.seed for result in group.results for run in result.runs}):
        baselines = {
            result: VariantResult(tuple(run for run in result.runs if run.record.seed != seed))
            for result in group.results
        }
        baselines = {result: baseline for result, baseline in baselines.items() if baseline.runs}
        for result, baseline in baselines.items():
            for candidate in (VariantResult((run,)) for run in result.runs if run.record.seed == seed):
                for rule, max_drop in MAX_DROP_BY_RULE.items():
                    metric_names = [
                        name for name in group.metrics if name in candidate.samples and name in baseline.samples
                    ]
                    deltas = [
                        compute_metric_delta(candidate, baseline, name, list(baselines.values()), max_drop, False)
                        for name in metric_names
                    ]
                    drop_count = sum(delta.exceeds_tolerance and delta.is_worse for delta in deltas)
                    counts = {
                        "figures": len(deltas),
                        "drop": drop_count,
                        "either": sum(delta.exceeds_tolerance for delta in deltas),
                    }
                    yield {"rule": rule, **counts, "rows": 1, "rows that drop": int(drop_count > 0)}


def count_false_negatives(group: ResultGroup) -> Iterator[dict]:
    """Yield, for each result and rule, how many rate metrics pass the check when they are zero in the first run."""
    for result in group.results:
        run, rate_names = result.runs[0], [name for name in group.metrics if name in result.samples and name != "ppl"]
        record = run.record.model_copy(update={"totals": dict.fromkeys(run.record.totals, 0.0)})
        scores = run.scores.assign(**{name: 0 for name in rate_names if METRICS[name].weight})
        candidate = VariantResult((replace(run, record=record, scores=scores),))
        for rule, max_drop in (MAX_DROP_BY_RULE | {"--same-seeds": None}).items():
            baseline = VariantResult((run,)) if rule == "--same-seeds" else result
            deltas = [
                compute_metric_delta(candidate, baseline, name, group.results, max_drop, rule == "--same-seeds")
                for name in rate_names
            ]
            yield {
                "rule": rule,
                "rates": len(deltas),
                "never fail": sum(not delta.exceeds_tolerance for delta in deltas),
            }


if __name__ == "__main__":
    rows = [
        {"folder": Path(directory).name, "task": group.task.name, **counts}
        for directory in sys.argv[1:]
        for group in load_result_groups(Path(directory))
        for counts in (*count_false_positives(group), *count_false_negatives(group))
    ]
    print(pd.DataFrame(rows).groupby(["folder", "task", "rule"]).sum().astype(int).to_string())
