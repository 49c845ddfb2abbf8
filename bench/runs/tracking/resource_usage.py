"""Measures the time, the memory and the parameter counts of a run."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from torch import nn

from bench.files import write_text
from bench.model import Model
from bench.runs.storage.record import ResourceUsage

USAGE_FILE = "usage.json"
"""The file in a run's work directory that has the usage of its attempts so far."""
POLL_SECONDS, POLLS_PER_SAVE = 0.2, 10


def synchronize_device(device: str) -> None:
    """Block until `device` has finished its queued kernels, so that a subsequent timing includes them."""
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)


@contextmanager
def measure_resources(device: str, usage_path: Path | None = None) -> Iterator[ResourceUsage]:
    """Yield a `ResourceUsage` whose CPU time, peak memory and peak memory of `device` are set when the block exits.

    The usage is saved in `usage_path` every few seconds, and continues from the usage that an interrupted attempt left
    there. The yielded `train_seconds` is the wall time of those earlier attempts.
    """
    usage = ResourceUsage(attempts=0)
    if usage_path:
        with suppress(OSError, ValueError):
            usage = ResourceUsage.model_validate_json(usage_path.read_bytes())
    usage.attempts += 1
    process, stop_event = psutil.Process(), threading.Event()
    cpu_origin, wall_origin = time.process_time() - usage.cpu_seconds, time.perf_counter() - usage.train_seconds

    def update_usage(must_save: bool) -> None:
        usage.memory_mb = max(usage.memory_mb, process.memory_info().rss // 2**20)
        usage.cpu_seconds = round(time.process_time() - cpu_origin, 2)
        if usage_path and must_save:
            saved_usage = usage.model_copy(update={"train_seconds": time.perf_counter() - wall_origin})
            with suppress(OSError):
                write_text(usage_path, saved_usage.model_dump_json())

    def poll_usage() -> None:
        poll_count = 0
        while not stop_event.wait(POLL_SECONDS):
            update_usage(must_save=poll_count % POLLS_PER_SAVE == 0)
            poll_count += 1

    if is_gpu := device.startswith("cuda"):
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(device)
    (thread := threading.Thread(target=poll_usage, daemon=True)).start()
    try:
        yield usage
    finally:
        stop_event.set()
        thread.join()
        update_usage(must_save=True)
    usage.gpu_memory_mb = torch.cuda.max_memory_reserved(device) // 2**20 if is_gpu else 0


def count_parameters(model: Model) -> tuple[int, int]:
    """Return the trainable and the total parameter count of the torch modules in `model` and in its component models.

    A parameter is trainable if it requires a gradient, or if it did so in an earlier training stage.
    """
    parameters: set[nn.Parameter] = set()
    pending: list[object] = [model]
    visited_ids = set()
    while pending:
        if id(value := pending.pop()) in visited_ids:
            continue
        visited_ids.add(id(value))
        if isinstance(value, nn.Module):
            parameters.update(value.parameters())
        elif isinstance(value, Model):
            pending += [*vars(value).values(), value.context.topic_fit]
        elif isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            pending += [item for item in items if isinstance(item, nn.Module | Model)]
    trainable = [tensor for tensor in parameters if tensor.requires_grad or hasattr(tensor, "was_trained")]
    return sum(tensor.numel() for tensor in trainable), sum(tensor.numel() for tensor in parameters)
