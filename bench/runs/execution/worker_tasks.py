"""The functions that a worker calls on a job. `WorkerPool.submit_job` selects them by name.

Model code runs only in subprocesses, so a worker can be reused for many runs, and can compute the scores itself.
"""

import json
import shutil
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import Enum, auto
from importlib import import_module
from typing import TypeVar

import torch
from filelock import FileLock

from bench.console import console
from bench.data.corpus import Corpus
from bench.errors import BenchError
from bench.files import write_text
from bench.runs.caching.input_state import find_changed_inputs
from bench.runs.caching.invalidation import get_cache_status
from bench.runs.execution.memory import is_out_of_memory
from bench.runs.execution.profiling import ProfileResult, profile_job, select_profiling_subset
from bench.runs.execution.stages import JOURNAL_FILE, get_job_examples, train_and_infer
from bench.runs.execution.subprocess_runner import run_in_subprocess
from bench.runs.execution.trials import TrialResult, copy_training_state, get_trial_directory, run_trial
from bench.runs.planning.job import Job
from bench.runs.storage.model_outputs import load_outputs, save_outputs, score_and_save_run
from bench.runs.storage.run_store import CHECKPOINT_FILE, try_load_record
from bench.scoring.metrics import METRICS
from bench.settings import MEMORY_SETTINGS

Result = TypeVar("Result")


def execute_job(job: Job) -> None:
    """Execute `job` from its first stale stage, and store the run."""
    with _convert_errors(job), FileLock(job.work_directory.with_suffix(".lock")), _manage_work_directory(job):
        # A cluster worker may have finished this run for a command that was interrupted.
        if (stored := try_load_record(job.run_directory)) and (
            get_cache_status(job, stored, job.run_directory, keep_stored=False).stage is None
        ):
            return
        corpus = job.corpus
        examples = get_job_examples(job, corpus, "test")
        if job.stage == "scores":
            record, outputs = job.record, load_outputs(job.run_directory, job.record, corpus)
        else:
            record, outputs = _run_with_retries(train_and_infer, job, corpus)
            record = save_outputs(job.output_directory, record, corpus, examples, outputs)
        if job.stage == "fit":
            (job.run_directory / CHECKPOINT_FILE).unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                (job.work_directory / CHECKPOINT_FILE).replace(job.run_directory / CHECKPOINT_FILE)
        score_and_save_run(job.output_directory, record, corpus, examples, outputs)


def run_profiling(job: Job) -> ProfileResult:
    """Return the measurements of a profiling run of `job`. The run is not stored."""
    with _convert_errors(job):
        return _run_with_retries(profile_job, job, select_profiling_subset(job.corpus))


def evaluate_trial(job: Job) -> TrialResult:
    """Train the model of `job`, and return its result with the task's tuning metric. Its training state is retained."""
    corpus = job.corpus
    with _convert_errors(job), _manage_work_directory(job):
        if not (examples := get_job_examples(job, corpus, "valid")):
            raise BenchError(f"The valid split of {job.record.dataset} has no turn for the {job.task.name} task.")
        if not (result := _run_with_retries(run_trial, job, corpus)).outputs:
            return result
        scores, totals = job.task.compute_scores(corpus, corpus.valid, examples, result.outputs)
        copy_training_state(job.work_directory, get_trial_directory(job.output_directory, job))
    metric = next(METRICS[name] for name in job.task.tuning_metrics if name in scores)
    score = (metric.compute_ratio(scores, totals) or 0) * (-1 if metric.exponential else 1)
    return replace(result, outputs=[], score=score)


class _Retry(Enum):
    """Returned by a subprocess instead of a result, to request a retry with this change."""

    SMALLER_BATCHES = auto()
    NO_FORK = auto()


def _run_with_retries(function: Callable[[Job, Corpus], Result], job: Job, corpus: Corpus) -> Result:
    """Return `function(job, corpus)`, computed in a subprocess.

    After an out-of-memory error, a new subprocess resumes with smaller micro-batches. If a forked subprocess cannot
    initialize CUDA, the next one is not forked.
    """
    fork, trusted = True, not job.entry.is_plugin
    if "max_steps" in job.record.settings:
        import_module("torch._dynamo")  # Every optimizer imports it, which would take seconds in each subprocess.
    while isinstance(
        result := run_in_subprocess(_call_on_device, function, job, corpus, fork, fork=fork, trusted=trusted), _Retry
    ):
        if result is _Retry.NO_FORK:
            fork = False
        else:
            job = _halve_batch_sizes(job)
    return result


def _halve_batch_sizes(job: Job) -> Job:
    """Return a copy of `job` with its `MEMORY_SETTINGS` halved. Raise `BenchError` if none of them exceeds 1."""
    settings = job.record.settings
    full_batch_size = max(settings.get("batch_size", 1), settings.get("reply_batch_size", 1))
    sizes = {key: settings[key] or full_batch_size for key in sorted(MEMORY_SETTINGS & settings.keys())}
    if max(sizes.values(), default=1) == 1:
        raise BenchError("Out of memory, and the batch size cannot be reduced further. Lower --jobs or the model size.")
    halved_sizes = {key: max(size // 2, 1) for key, size in sizes.items()}
    console.print(
        f"{job.label} ran out of memory, and continues with "
        f"{', '.join(f'{key}={size}' for key, size in halved_sizes.items())}."
    )
    return job.replace_record_fields(settings=settings | halved_sizes)


def _call_on_device(
    function: Callable[[Job, Corpus], Result], job: Job, corpus: Corpus, is_forked: bool
) -> Result | _Retry:
    """Initialize `job.device` and return `function(job, corpus)`, or a `_Retry` after a recoverable error."""
    with _convert_errors(job):
        try:
            if job.device.startswith("cuda") and not _initialize_gpu(job.device, is_forked):
                return _Retry.NO_FORK
            return function(job, corpus)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
    return _Retry.SMALLER_BATCHES


def _initialize_gpu(device: str, is_forked: bool) -> bool:
    """Select `device`. Return False if this is a fork of a worker in which a library has initialized CUDA."""
    try:
        torch.cuda.init()
    except RuntimeError:
        if is_forked:
            return False
        raise
    torch.cuda.set_device(torch.device(device).index or 0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN builds a plan for each shape, and batch shapes vary.
    return True


@contextmanager
def _manage_work_directory(job: Job) -> Iterator[None]:
    """Create `job.work_directory`, and delete it on success. After a failure it remains, so that the run can resume.

    Its previous contents are deleted if an input in the journal has changed.
    """
    journal_path = job.work_directory / JOURNAL_FILE
    if journal_path.exists() and find_changed_inputs(json.loads(journal_path.read_bytes()), job.plugin_directory):
        shutil.rmtree(job.work_directory)
    job.work_directory.mkdir(parents=True, exist_ok=True)
    yield
    shutil.rmtree(job.work_directory, ignore_errors=True)


@contextmanager
def _convert_errors(job: Job) -> Iterator[None]:
    """Convert any other exception to a one-line `BenchError`, and write its traceback to a log file in `failures/`."""
    try:
        yield
    except BenchError:
        raise
    except BaseException as error:
        message = f"{type(error).__name__}: {error}"
        if isinstance(error, SystemExit):
            message = f"The model called sys.exit({'' if error.code is None else repr(error.code)}) during the run"
        with suppress(OSError):
            write_text(
                log_path := job.output_directory / "failures" / f"{'_'.join(job.record.path_components)}.log",
                traceback.format_exc(),
            )
            message += f" (traceback in {log_path})"
        raise BenchError(message) from None
