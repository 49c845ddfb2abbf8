"""The worker processes that execute jobs, on the local machine or as children of a Dask cluster's workers.

A worker exists for only one command, so it always has the current harness code. It starts a subprocess for each run.
"""

import multiprocessing
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import loky

from bench.errors import BenchError, require_extra
from bench.runs.execution.devices import Machine
from bench.runs.execution.gpu_probe import probe_gpu
from bench.runs.execution.subprocess_runner import exit_with_parent
from bench.runs.planning.job import Job

# One thread per run: small matrix products gain little from more, and scores then do not depend on the core count.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
# By default, glibc returns large freed blocks to the OS immediately, so every training step incurs page faults again.
_MALLOC_ENV = {"MALLOC_MMAP_THRESHOLD_": str(2**28), "MALLOC_TRIM_THRESHOLD_": str(2**29)}
# oneDNN caches a kernel per shape. If shapes depend on text length, the default of 1,024 kernels takes over 1 GB.
_KERNEL_CACHE_ENV = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}
# loky would treat the import of torch as a memory leak, and restart the process after every run.
_LOKY_ENV = {"LOKY_MAX_MEMORY_LEAK_SIZE": "4e9"}
_LIBRARY_ENV = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # `torch.cuda.is_available` then does not initialize CUDA.
    "DISABLE_SAFETENSORS_CONVERSION": "1",  # transformers would start a thread that outlives the run.
}
_IDLE_TIMEOUT_SECONDS = 60

_worker_processes: dict[tuple[str, int], loky.ProcessPoolExecutor] = {}
"""The worker processes that this process has started, by command id and thread id."""


@dataclass(frozen=True)
class WorkerPool:
    """The workers of one command."""

    executor: Executor
    size: int
    """The number of workers."""
    command_id: str
    machine: Machine | None
    """None for a cluster."""
    has_workers: Callable[[], bool] = lambda: True
    """Returns whether any worker exists. A cluster's workers may be queued or expired."""

    def submit_job(self, function_name: str, job: Job) -> Future[tuple[Any, float]]:
        """Run the function `function_name` of `worker_tasks` on `job`. Return a future of `(result, seconds)`."""
        return self.executor.submit(_run_in_worker, self.command_id, os.getcwd(), function_name, job)  # noqa: PTH109


@contextmanager
def start_workers(device: str, worker_count: int | None, scheduler_address: str | None = None) -> Iterator[WorkerPool]:
    """Yield a pool of `worker_count` local workers, or of the Dask cluster at `scheduler_address` if that is set.

    The worker processes are stopped on exit.
    """
    command_id = uuid.uuid4().hex
    if scheduler_address is None:
        machine = Machine.from_device(device)
        thread_pool = ThreadPoolExecutor(worker_count := worker_count or machine.default_worker_count)
        try:
            yield WorkerPool(thread_pool, worker_count, command_id, machine)
        finally:
            thread_pool.shutdown(wait=False, cancel_futures=True)
            _stop_workers(command_id)
        return
    with require_extra("cluster"):
        from distributed import Client
    try:
        client = Client(scheduler_address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BenchError(f"No Dask scheduler is reachable at --scheduler {scheduler_address}: {error}") from None
    with client:
        try:
            size = max(sum(client.nthreads().values()), 1)
            yield WorkerPool(client.get_executor(pure=False), size, command_id, None, lambda: bool(client.nthreads()))
        finally:
            client.run(_stop_workers, command_id, on_error="ignore")


def get_worker_environment(device: str = "cpu") -> dict[str, str]:
    """Return the environment variables that a worker process for `device` has in addition to this process's."""
    thread_env = dict.fromkeys(_THREAD_VARIABLES, os.environ.get("OMP_NUM_THREADS", "1"))
    gpu_env = {} if device == "cpu" else probe_gpu(device).environment
    return thread_env | _MALLOC_ENV | gpu_env | _KERNEL_CACHE_ENV | _LOKY_ENV | _LIBRARY_ENV


def create_worker_process(device: str = "cpu", working_directory: str = ".") -> loky.ProcessPoolExecutor:
    """Return a single-process executor that has the environment variables for runs, and exits with this process."""
    return loky.ProcessPoolExecutor(
        max_workers=1,
        timeout=_IDLE_TIMEOUT_SECONDS,
        initializer=_initialize_worker,
        initargs=(os.getpid(), working_directory),
        env=get_worker_environment(device),
    )


def _run_in_worker(command_id: str, working_directory: str, function_name: str, job: Job) -> tuple[Any, float]:
    """Return the result of `_call_worker_task` in this thread's worker process, which is started on first use."""
    key = command_id, threading.get_ident()
    if key not in _worker_processes:
        # A Dask worker is a daemon process, which Python forbids to have children. These exit with their parent.
        multiprocessing.current_process().daemon = False
        _worker_processes[key] = create_worker_process(job.device, working_directory)
    try:
        return _worker_processes[key].submit(_call_worker_task, function_name, job).result()
    except loky.BrokenProcessPool:
        _worker_processes.pop(key, None)
        raise BenchError("The run's worker process terminated, probably for lack of memory. Lower --jobs.") from None


def _call_worker_task(function_name: str, job: Job) -> tuple[Any, float]:
    """Call the function `function_name` of `worker_tasks` with `job`, and return its result and duration in seconds."""
    from bench.runs.execution import worker_tasks

    start_time = time.perf_counter()
    return getattr(worker_tasks, function_name)(job), time.perf_counter() - start_time


def _initialize_worker(parent_pid: int, working_directory: str) -> None:
    exit_with_parent(parent_pid)
    with suppress(OSError):  # The directory may not exist on a cluster node.
        os.chdir(working_directory)
    sys.path.append(working_directory)  # A plugin may import modules from the command's working directory.


def _stop_workers(command_id: str) -> None:
    """Kill the worker processes that this process has started for `command_id`."""
    for key in [key for key in list(_worker_processes) if key[0] == command_id]:
        if process := _worker_processes.pop(key, None):
            process.shutdown(kill_workers=True)
