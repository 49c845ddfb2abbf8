"""Profiling runs: a few steps of every stage of a model on a data subset, to detect errors early and measure cost."""

import math
import pickle
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from bench.data.corpus import Corpus, Dialogue
from bench.model import RunContext
from bench.nn.cpu.aten_overrides import override_cpu_kernels
from bench.runs.execution.stages import get_job_examples, train_job_model
from bench.runs.planning.job import Job
from bench.runs.storage.record import ResourceUsage
from bench.runs.tracking.resource_usage import measure_resources, synchronize_device

TRAIN_DIALOGUES, VALID_DIALOGUES, INFERENCE_DIALOGUES = 100, 8, 16
STEP_COUNTS = {"cpu": 5, "cuda": 24}
"""By device type. On a GPU, several of the first steps capture a CUDA graph."""


@dataclass(frozen=True)
class ProfileResult:
    """The measurements of one profiling run."""

    setup_seconds: float
    """The training time that is spent outside of training steps."""
    seconds_per_example: dict[str, float]
    """The training time per example, by training stage."""
    seconds_per_query: float
    """The inference time per query."""
    checkpoint_bytes: int
    resource_usage: ResourceUsage
    seconds_per_encoding: float = 0
    """The time to score the topics of an unseen query. It bounds the time to prepare one training example."""


def select_profiling_subset(corpus: Corpus) -> Corpus:
    """Return a small subset of `corpus`, preferring dialogues that all tasks can use.

    Its test split consists of validation dialogues, which training has not encoded if there are enough of them.
    """
    topic_set = set(corpus.topics)

    def count_supported_tasks(dialogue: Dialogue) -> int:
        """Return how many of the topic and reply tasks have an example in `dialogue`."""
        turns = dialogue.turns
        return any(topic_set.intersection(turn.labels) for turn in turns) + any(turn.is_reply for turn in turns)

    train, valid = (
        tuple(sorted(split, key=count_supported_tasks, reverse=True)) for split in (corpus.train, corpus.valid)
    )
    unseen_dialogues = valid[VALID_DIALOGUES : VALID_DIALOGUES + INFERENCE_DIALOGUES]
    valid = valid[:VALID_DIALOGUES]
    return replace(corpus, train=train[:TRAIN_DIALOGUES], valid=valid, test=(*valid[:1], *unseen_dialogues))


def profile_job(job: Job, corpus: Corpus) -> ProfileResult:
    """Train the model of `job` on `corpus` for a few steps, run inference, and return the measurements."""
    step_count = STEP_COUNTS[job.device.partition(":")[0]]
    step_limits = {key: step_count for key in ("max_steps", "reply_max_steps") if key in job.record.settings}
    job = job.replace_record_fields(
        settings=job.record.settings | step_limits,
        test_dialogues=None,
        variant=job.record.variant.model_copy(update={"share": 1}),
    )
    timestamps: dict[str, list[float]] = defaultdict(list)

    def record_timestamp(activity: str, fraction: float) -> None:
        synchronize_device(job.device)
        timestamps[activity.partition(",")[0]].append(time.perf_counter())

    with job.importer, measure_resources(job.device) as usage:
        start_time, examples = time.perf_counter(), get_job_examples(job, corpus, "test")
        model = train_job_model(
            job, corpus, RunContext(job.record.task, job.record.seed, job.device, progress=record_timestamp)
        )
        training_end_time = time.perf_counter()
        with override_cpu_kernels():
            if model.predicts_topics and not model.costly and examples:
                model.predict([example.query for example in examples])
            encoding_end_time = time.perf_counter()
            # A dialogue index per example makes the batches as large as on the test split. Outputs are discarded.
            job.task.run_inference(
                model, [replace(example, dialogue=index) for index, example in enumerate(examples)], corpus.topics
            )
        seconds_per_query, counter = (time.perf_counter() - encoding_end_time) / max(len(examples), 1), _ByteCounter()
        with suppress(Exception):  # The full run reports why a model cannot be pickled.
            model.to("cpu")
            pickle.dump(model, counter, protocol=5)
    last_epochs = {epoch.stage: epoch for epoch in model.curve}
    seconds_per_example = {}
    for stage in last_epochs.keys() & timestamps.keys():
        # Use the median interval, because the first step also initializes the kernels and the optimizer.
        intervals = [end - start for start, end in pairwise(timestamps[stage])]
        step_seconds = sorted(intervals)[(len(intervals) - 1) // 2] if intervals else last_epochs[stage].seconds
        seconds_per_example[stage] = step_seconds / math.ceil(
            max(last_epochs[stage].examples, 1) / max(last_epochs[stage].steps, 1)
        )
    setup_seconds = max(
        training_end_time - start_time - sum(last_epochs[stage].seconds for stage in seconds_per_example), 0
    )
    seconds_per_encoding = (encoding_end_time - training_end_time) / max(len(examples), 1)
    return ProfileResult(
        setup_seconds, seconds_per_example, seconds_per_query, counter.byte_count, usage, seconds_per_encoding
    )


class _ByteCounter:
    """A writable file-like object that counts the bytes and discards them."""

    byte_count = 0

    def write(self, content: Any) -> None:
        self.byte_count += memoryview(content).nbytes
