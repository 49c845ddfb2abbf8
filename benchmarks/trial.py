"""Measures one model's training steps and decoding, on the current code or on release 0.2.0's.

`benchmarks.release` runs it as a program, with the code to measure on `PYTHONPATH` and a JSON request as its argument.
"""

import fcntl
import json
import pickle
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from bench.registry import Registry

IS_RELEASE = hasattr(Registry, "model")
NAMES = {
    "context": ("bench.model:RunContext", "bench.adapter:Context"),
    "build_data": ("bench.data.examples:build_training_data", "bench.data.examples:training_data"),
    "train_model": ("bench.runs.training:train_model", "bench.runs.fit:train_model"),
    "kernels": ("bench.nn.cpu.aten_overrides:override_cpu_kernels", "bench.nn.kernels:fast_kernels"),
    "load_class": ("bench.registry:Registry.load_model_class", "bench.registry:Registry.model"),
    "build_settings": ("bench.model:Model.build_settings", "bench.adapter:Model.settings_for"),
}
"""Each function's name in the current code and in the release."""


def resolve_function(key: str) -> Any:
    function = resolve_name(NAMES[key][IS_RELEASE])
    return getattr(function, "__func__", function)


def read_clock(device: str) -> float:
    """Return the CPU time in seconds or, on a GPU, the wall time after synchronizing."""
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


class DeviceLock:
    """Lets the trials on a GPU prepare at the same time, but gives each timed section the device to itself."""

    def __init__(self, path: Path, device: str) -> None:
        self.file, self.is_enabled = path.open("a"), device != "cpu"
        self.set_exclusive(False)

    def set_exclusive(self, is_exclusive: bool) -> None:
        if self.is_enabled:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            fcntl.flock(self.file, fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH)

    @contextmanager
    def hold_exclusively(self) -> Iterator[None]:
        self.set_exclusive(True)
        yield
        self.set_exclusive(False)


@dataclass
class StepTimer:
    """A progress callback, which the trainer calls before each step. It times the steps after a warm-up."""

    stage_name: str
    device: str
    lock: DeviceLock
    warmup_steps: int
    timed_steps: int
    step_count: int = 0
    times: list[float] = field(default_factory=list)

    def __call__(self, activity: str, fraction: float) -> None:
        if not activity.startswith(f"{self.stage_name},"):
            return
        # The lock is taken a few steps early, so that the allocator's cache is filled again before timing starts.
        if self.step_count == max(self.warmup_steps - 4, 0):
            self.lock.set_exclusive(True)
        if self.step_count in (self.warmup_steps, self.warmup_steps + self.timed_steps):
            self.times.append(read_clock(self.device))
        if self.step_count == self.warmup_steps + self.timed_steps:
            self.lock.set_exclusive(False)
        self.step_count += 1


def run_trial(request: dict[str, Any]) -> dict[str, Any]:
    """Return the seconds per training step of each task, and per validation query, and per decoded reply."""
    device, steps = request["device"], (request["warmup_steps"], request["timed_steps"])
    if device != "cpu":
        torch.backends.cuda.enable_cudnn_sdp(False)  # As in a worker process.
    model_class = resolve_function("load_class")(Registry(), request["model"])
    limits = {"max_steps": sum(steps) + 1, "reply_max_steps": sum(steps) + 1, "graph_steps": 1, "pool": 500}
    overrides = {
        key: value for key, value in (limits | request["overrides"]).items() if key in model_class.Settings.model_fields
    }
    settings = resolve_function("build_settings")(model_class, request["profile"], overrides)
    corpus = pickle.loads(Path(request["corpus_path"]).read_bytes())
    data = resolve_function("build_data")(corpus, request["track"], settings.history, request["is_synthetic"])
    lock, model, results = DeviceLock(Path(request["corpus_path"]).with_suffix(".lock"), device), None, {}
    for task in (task for task in ("topic", "reply") if task in model_class.tasks):
        timer = StepTimer(task, device, lock, *steps)
        context = resolve_function("context")(task, 1, device, progress=timer, topic_fit=model)
        model = resolve_function("train_model")(model_class, settings, context, data)
        if timer.times:
            results[f"{task} step"] = (timer.times[1] - timer.times[0]) / timer.timed_steps
            results[f"{task} eager reason"] = "" if IS_RELEASE else model.curve[-1].eager_reason
        if task == "topic" or hasattr(settings, "reply_tokens"):
            examples = data.valid.topic_examples if task == "topic" else data.valid.reply_examples
            queries = [example.query for example in examples[: request["query_count"]]]
            topics = [example.labels[:1] or (0,) for example in examples[: len(queries)]]
            infer = partial(model.predict, queries) if task == "topic" else partial(model.generate, queries, topics)
            with lock.hold_exclusively(), resolve_function("kernels")():
                infer()
                start_time = read_clock(device)
                infer()
                results[f"{task} query"] = (read_clock(device) - start_time) / len(queries)
    return results


def train_to_convergence(request: dict[str, Any]) -> dict[str, Any]:
    """Return the CPU seconds of training the topic model and predicting one split, and its validation curve."""
    model_class = resolve_function("load_class")(Registry(), request["model"])
    settings = resolve_function("build_settings")(model_class, request["profile"], request["overrides"])
    corpus, start_time = pickle.loads(Path(request["corpus_path"]).read_bytes()), time.process_time()
    data = resolve_function("build_data")(corpus, request["track"], settings.history, request["is_synthetic"])
    model = resolve_function("train_model")(model_class, settings, resolve_function("context")("topic", 1), data)
    with resolve_function("kernels")():
        model.predict([example.query for example in data.valid.topic_examples])
    epochs = [epoch for epoch in model.curve if epoch.stage == "topic"]
    return {
        "CPU seconds": round(time.process_time() - start_time),
        "epochs": len(epochs),
        "validation MRR": max(epoch.score for epoch in epochs),
        "curve": [epoch.score for epoch in epochs],
    }


if __name__ == "__main__":
    trial_request = json.loads(sys.argv[1])
    print(json.dumps((train_to_convergence if trial_request.get("converge") else run_trial)(trial_request)))
