"""Shared helpers for tests that run complete commands."""

import pickle
import subprocess
import sys
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import bench

REPOSITORY_ROOT = Path(__file__).parent.parent
FOLLOWS_PLUGIN = REPOSITORY_ROOT / "examples" / "follows.py"
PATH_GRU_PLUGIN = REPOSITORY_ROOT / "examples" / "path_gru.py"


def build_command(*arguments):
    return [sys.executable, "-m", "bench", *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(
        build_command(*arguments), capture_output=True, text=True, **{"cwd": REPOSITORY_ROOT} | options
    )


def use_in_process_worker():
    """Return a context manager inside which the test process acts as the worker, which saves the worker's start-up.

    Each run still executes in its own forked subprocess. Forking is unsafe after torch has started OpenMP or CUDA
    threads, so real workers are used if torch has several threads or a GPU.
    """
    import torch

    from bench.runs.execution import worker_pool

    def submit_job(pool, function_name, job):
        future = Future()
        try:
            # A real worker receives a pickled copy of `job`.
            future.set_result(worker_pool._call_worker_task(function_name, pickle.loads(pickle.dumps(job))))
        except bench.BenchError as error:
            future.set_exception(error)
        return future

    if torch.get_num_threads() > 1 or torch.cuda.is_available():
        return nullcontext()
    return patch.object(worker_pool.WorkerPool, "submit_job", submit_job)


def run_in_process(*arguments, **options):
    """Call `bench.run` inside `use_in_process_worker`, by default on the CPU with one job."""
    with use_in_process_worker():
        return bench.run(*arguments, **{"device": "cpu", "jobs": 1} | options)


def get_record_mtimes(output_directory):
    """Return the modification time of each `run.json` in `output_directory`, by `model/variant/seed`."""
    return {"/".join(path.parts[-4:-1]): path.stat().st_mtime_ns for path in output_directory.glob("runs/**/run.json")}


def read_output_files(output_directory):
    """Return the content of the files that must be identical for any execution of the same plan, by relative path."""
    paths = [
        *output_directory.glob("runs/**/predictions.jsonl"),
        *output_directory.glob("*.csv"),
        output_directory / "leaderboard.md",
    ]
    return {path.relative_to(output_directory): path.read_bytes() for path in paths}
