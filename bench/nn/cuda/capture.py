"""Captures a function as a CUDA graph, and detects the functions for which a replay would be wrong."""

import os
import pickle
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch

Result = TypeVar("Result")


class CaptureError(Exception):
    """A step cannot run as a CUDA graph. The message is the reason that the run's record gives."""


def are_graphs_enabled() -> bool:
    return os.environ.get("BENCH_CUDA_GRAPHS") != "0"


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    """Return one stream per device, because cuBLAS allocates a workspace for each stream and never frees it."""
    return torch.cuda.Stream(device_index)


@contextmanager
def use_capture_stream() -> Iterator[None]:
    """Run on the capture stream, after the work queued so far and before any later work."""
    outer_stream, stream = torch.cuda.current_stream(), _get_capture_stream(torch.cuda.current_device())
    stream.wait_stream(outer_stream)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        outer_stream.wait_stream(stream)


def warm_up(function: Callable[[], Result], owners: Iterable[object]) -> Result:
    """Call `function` eagerly on the capture stream, and return its result.

    Raise `CaptureError` if it waits for the device, draws random numbers on the host, or changes a numeric attribute
    of one of `owners`. A replay executes no Python code, so it would repeat the values of the captured call.
    """
    owners = list(owners)
    host_state, previous_mode = _get_host_state(owners), torch.cuda.get_sync_debug_mode()
    with use_capture_stream():
        with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            result = function()
        except RuntimeError as error:
            if "synchronizing CUDA operation" not in str(error):
                raise
            raise CaptureError("the step waits for the device, as `item()` and `nonzero()` do") from None
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    if not host_state.items() <= _get_host_state(owners).items():  # A lazily set attribute is no change.
        raise CaptureError("the step changes Python state, such as a counter or a random generator")
    return result


def capture_graph(function: Callable[[], Result], pool: Any) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Return a graph of `function` in the memory pool `pool`, and its result, which each replay overwrites.

    `torch.cuda.graph` is not used, because it waits for the device and empties the allocator's cache at each capture.
    """
    graph = torch.cuda.CUDAGraph()
    with use_capture_stream():
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            try:
                result = function()
            finally:
                graph.capture_end()
        except RuntimeError as error:
            _reset_capture_state(pool)
            raise CaptureError(f"capture failed: {str(error.__context__ or error).splitlines()[0]}") from None
    return graph, result


def _reset_capture_state(pool: Any) -> None:
    """Take the allocator and the random generator out of capture mode, in which an invalidated capture leaves them."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    with warnings.catch_warnings(action="ignore"):  # torch warns that this graph is empty.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        graph.capture_end()


def _get_host_state(owners: Iterable[object]) -> dict[object, bytes]:
    """Return the serialized states of the host's random generators, and of each numeric attribute of `owners`."""
    values: dict[object, object] = {
        (id(owner), name): value
        for owner in owners
        for name, value in getattr(owner, "__dict__", {}).items()
        if isinstance(value, int | float | random.Random | np.random.Generator | np.random.RandomState)
        and not isinstance(value, bool)  # Layers of torch-geometric set a flag in their first call.
    }
    values["generators"] = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
    return {key: pickle.dumps(value) for key, value in values.items()}
