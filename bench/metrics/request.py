"""The metric options that `run`, `score`, `report`, `table`, `compare` and `check` share."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bench.data.dataset import DataFolder
from bench.metrics.corpora import CorpusFinder
from bench.metrics.evaluation import evaluate_metrics
from bench.metrics.selection import select_builtin_metric, select_metrics
from bench.metrics.storage import MetricScores, load_metric_scores
from bench.registry import Registry
from bench.runs.storage.run_store import Run
from bench.scoring.interface import Metric

Metrics = str | type[Metric] | Sequence[str | type[Metric]] | None
"""Metric names and `Metric` classes: a single one, a sequence, or a comma-separated string."""


class MetricRequest:
    """The validated `--metrics` of a command on `directories`, whose first is the output directory."""

    def __init__(
        self,
        requested: Metrics,
        directories: Sequence[Path],
        registry: Registry,
        changes: Mapping[str, Any] | None,
        data_directory: DataFolder,
    ) -> None:
        self.stored = load_metric_scores(directories)
        specs = {name: scores.spec for name, scores in self.stored.items()}
        selection = select_metrics(requested, registry, changes, specs)
        self.names, self.metrics = selection.names, selection.metrics
        self.corpus_finder = CorpusFinder(registry, data_directory, directories)

    def include_builtin_metrics(self, names: Iterable[str]) -> None:
        """Also compute those of `names` that are built in and have no settings."""
        self.metrics |= {name: metric for name in names if (metric := select_builtin_metric(name))}

    def evaluate_runs(self, runs: Sequence[Run], names: Iterable[str] | None = None) -> dict[str, MetricScores]:
        """Return the stored scores, updated with those of `names` (default: all available metrics) on `runs`."""
        selected = [self.metrics[name] for name in (self.metrics if names is None else names) if name in self.metrics]
        return self.stored | evaluate_metrics(selected, runs, self.stored, self.corpus_finder.load_corpus)
