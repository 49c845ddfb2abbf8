"""Stores an added metric's per-dialogue sums in `metrics/NAME.json.gz`, for a directory's runs and its baselines'."""

import gzip
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from bench.errors import BenchError
from bench.files import write_bytes
from bench.runs.storage.record import RunRecord
from bench.scoring.metrics import MetricSpec

METRICS_DIRECTORY = "metrics"


class RunScores(BaseModel):
    """One run's weighted sum and total weight in each test dialogue."""

    sums: list[float]
    weights: list[float]
    by_query: dict[str, float] = {}
    """For a model-labelled metric, the score of each rated query, which is compared with human ratings."""


class MetricScores(BaseModel):
    """The definition of an added metric, and its scores on any number of runs."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    spec: MetricSpec
    runs: dict[str, RunScores] = {}
    """By the result of `get_run_id`."""


def get_run_id(record: RunRecord) -> str:
    """Return an identifier of a run's data and outputs. It is the same in any directory that has the run."""
    return f"{record.data.fingerprint}/{record.track}/{record.task}/{record.answers_sha256[:16]}/{record.identity}"


def load_metric_scores(directories: Iterable[Path]) -> dict[str, MetricScores]:
    """Return the metrics that are stored in `directories`, by name. The first directory's version of each applies."""
    metrics: dict[str, MetricScores] = {}
    for path in (
        path for directory in directories for path in sorted(directory.glob(f"{METRICS_DIRECTORY}/*.json.gz"))
    ):
        try:
            stored = MetricScores.model_validate_json(gzip.decompress(path.read_bytes()))
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error):
            raise BenchError(f"{path} is damaged. Delete it, and add the metric again with --metrics.") from None
        if (first := metrics.setdefault(stored.spec.name, stored)).spec == stored.spec:
            first.runs = stored.runs | first.runs
    return metrics


def save_metric_scores(output_directory: Path, metrics: Mapping[str, MetricScores]) -> None:
    for name, scores in metrics.items():
        content = gzip.compress(scores.model_dump_json().encode(), compresslevel=1, mtime=0)
        write_bytes(output_directory / METRICS_DIRECTORY / f"{name}.json.gz", content)
