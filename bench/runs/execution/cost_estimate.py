"""Estimates the time, disk space and memory of a job from its profiling run."""

import heapq
import math
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bench.console import console
from bench.data.corpus import Corpus
from bench.errors import BenchError
from bench.nn.early_stopping import LARGE_SPLIT_EXAMPLES
from bench.runs.execution.devices import MemoryRequirement
from bench.runs.execution.profiling import ProfileResult
from bench.runs.planning.job import Job
from bench.self_play.rollout import MAX_EXCHANGES
from bench.tasks import TASKS, TOPIC

IMPROVING_EPOCHS = 6
"""The assumed number of epochs that improve the validation score. Without `min_gain`, `patience` follows them."""
PERMUTED_INPUTS_PER_QUERY = 3.5
OUTPUT_BYTES_PER_QUERY = 300
TEMPORARY_WEIGHT_COPIES = 8
"""In training, a run saves its current and best weights and Adam's two moments, while the previous save exists."""
MEMORY_MARGIN, CUDA_CONTEXT_MB = 1.5, 1000
"""The margin is needed because a profiling run has neither the longest batches nor the largest vocabulary."""


@dataclass(frozen=True)
class CostEstimate:
    """The estimated time, disk space and memory of one job."""

    seconds: float
    stored_bytes: float
    """The disk space that the completed run occupies."""
    temporary_bytes: float
    """The additional disk space that is needed during training."""
    memory_requirement: MemoryRequirement


def estimate_cost(job: Job, measurements: ProfileResult, corpus: Corpus) -> CostEstimate:
    """Return the cost of `job` on `corpus`, extrapolated from the `measurements` of its profiling run."""
    settings, task = job.record.settings, job.task
    query_count = _count_examples(corpus, "test", task.name, job.record.test_dialogues)
    seconds = measurements.setup_seconds + measurements.seconds_per_query * query_count * (
        1 + PERMUTED_INPUTS_PER_QUERY * bool(task.run_probe)
    )
    train_count = _count_examples(corpus, "train", task.name) * job.record.variant.share
    valid_count = _count_examples(corpus, "valid", task.name)
    seconds += measurements.seconds_per_encoding * (train_count + valid_count)
    stops_on_plateau = settings.get("min_gain") and train_count >= LARGE_SPLIT_EXAMPLES
    converged_epoch_count = IMPROVING_EPOCHS + (0 if stops_on_plateau else settings.get("patience", 0))
    for stage, seconds_per_example in measurements.seconds_per_example.items():
        if stage != task.name and task.name in measurements.seconds_per_example:
            continue  # This stage is short, or is included in the estimate of the parent run.
        prefix = "" if task is TOPIC else f"{task.name}_"
        epoch_count = min(converged_epoch_count, settings.get(f"{prefix}epochs") or 10**9)
        # Validation computes no gradients, so an example costs about a third of a training example.
        example_count = epoch_count * (train_count + valid_count / 3)
        max_examples = settings.get(f"{prefix}max_steps", 0) * settings.get(f"{prefix}batch_size", 1)
        seconds += seconds_per_example * min(example_count, max_examples or example_count)
    stored_bytes = measurements.checkpoint_bytes * job.keeps_checkpoint + OUTPUT_BYTES_PER_QUERY * query_count
    gpu_memory_mb = measurements.resource_usage.gpu_memory_mb * MEMORY_MARGIN + CUDA_CONTEXT_MB
    return CostEstimate(
        seconds,
        stored_bytes,
        TEMPORARY_WEIGHT_COPIES * measurements.checkpoint_bytes,
        MemoryRequirement(measurements.resource_usage.memory_mb * MEMORY_MARGIN, gpu_memory_mb),
    )


def compute_wall_seconds(durations: Sequence[float], concurrency: int) -> float:
    """Return the time that `concurrency` workers take for jobs of these `durations`, started in order."""
    end_times = [0.0] * max(concurrency, 1)
    for duration in durations:
        heapq.heapreplace(end_times, end_times[0] + duration)
    return max(end_times)


def report_total_cost(estimates: Sequence[CostEstimate], concurrency: int, output_directory: Path) -> None:
    """Print the total time and disk space of `estimates`, with `concurrency` jobs running at once.

    Raise `BenchError` if the peak disk usage exceeds the free space in `output_directory`.
    """
    concurrency = min(concurrency, len(estimates))
    wall_seconds = compute_wall_seconds([cost.seconds for cost in estimates], concurrency)
    stored_bytes = sum(cost.stored_bytes for cost in estimates)
    peak_bytes = stored_bytes + sum(sorted(cost.temporary_bytes for cost in estimates)[-concurrency:])
    free_bytes = shutil.disk_usage(
        next(directory for directory in (output_directory, *output_directory.parents) if directory.exists())
    ).free
    console.print(
        f"Time: roughly {format_duration(wall_seconds)} with {concurrency} concurrent runs, "
        f"if validation improves for {IMPROVING_EPOCHS} epochs.\n"
        f"Disk: about {_format_size(stored_bytes)} of results, and up to {_format_size(peak_bytes)} "
        f"during training; {_format_size(free_bytes)} is free."
    )
    if peak_bytes > free_bytes:
        raise BenchError(
            f"The disk of {output_directory} is too small for these runs. Free "
            f"{_format_size(peak_bytes - free_bytes)}, use another --out, select fewer models, or lower --jobs."
        )


def print_request_counts(jobs: Sequence[Job], corpora: Mapping[str, Corpus]) -> None:
    """Print the maximum number of requests that `jobs` send to each `costly` model and to the self-play partner."""
    request_counts: Counter[str] = Counter()
    for job in (job for job in jobs if job.stage != "scores" and (job.partner or job.entry.load_class().costly)):
        record, task = job.record, job.task
        example_count = len(
            task.build_examples(corpora[record.dataset], "test", record.track, 1, record.test_dialogues)
        )
        model_class = job.entry.load_class()
        calls_per_example = (
            task.max_calls_per_example if model_class.predicts_topics else math.ceil(task.max_calls_per_example / 2)
        )
        request_counts[record.model] += example_count * calls_per_example * model_class.costly
        request_counts["The partner"] += example_count * MAX_EXCHANGES * bool(job.partner)
    for name, count in (+request_counts).items():
        console.print(f"{name} receives up to {count:,} requests. To send fewer, set --test-dialogues.")


def format_duration(seconds: float) -> str:
    """Return `seconds` as text in the largest unit in which the value is at least 2, such as `90 s` or `2.5 h`."""
    seconds_per_unit: Mapping[str, int] = {"days": 86_400, "h": 3600, "min": 60}
    unit = next((unit for unit, unit_seconds in seconds_per_unit.items() if seconds >= 2 * unit_seconds), "s")
    value = seconds / seconds_per_unit.get(unit, 1)
    return f"{value:.1f} {unit}" if value < 10 and unit != "s" else f"{value:.0f} {unit}"


def _format_size(byte_count: float) -> str:
    """Return `byte_count` as text in GB, or in MB if it is less than 1 GB."""
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.0f} MB"


@cache
def _count_examples(corpus: Corpus, split: str, task_name: str, sample_size: int | None = None) -> int:
    return len(TASKS[task_name].build_examples(corpus, split, "no-target", 1, sample_size))
