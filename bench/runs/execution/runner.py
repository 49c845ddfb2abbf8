"""Executes the pending jobs of a schedule: first the profiling runs and the cost estimate, then the runs."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from bench.console import console
from bench.data.corpus import Corpus
from bench.errors import BenchError
from bench.runs.execution.cost_estimate import estimate_cost, report_total_cost
from bench.runs.execution.scheduler import Estimates, JobOutcome, run_jobs
from bench.runs.execution.worker_pool import WorkerPool
from bench.runs.planning.job import Job
from bench.settings import get_profile

REFRESH_SECONDS = 30
LARGE_SPLIT_DIALOGUES = 2000


def select_long_jobs(jobs: Sequence[Job]) -> list[Job]:
    """Return the `jobs` that train a model with a `max_steps` setting, except for previews and self-play."""
    training_jobs = [
        job for job in jobs if job.stage == "fit" and not (job.record.data.preview or job.task.is_interactive)
    ]
    return [job for job in training_jobs if "max_steps" in job.record.settings]


def profile_jobs(
    workers: WorkerPool, jobs: Sequence[Job], corpora: Mapping[str, Corpus], force: bool
) -> tuple[Estimates, list[JobOutcome]]:
    """Profile the long `jobs`, print their estimated cost, and return the estimates and the outcomes of failed jobs.

    A defective model thereby fails within minutes. Unless `force` is true, profiling is skipped if neither the profile
    nor the data is large, and all long jobs can start at once.
    """
    slow_jobs = select_long_jobs(jobs)
    is_large = any(
        get_profile(job.record.profile).is_large or job.record.data.dialogues["train"] >= LARGE_SPLIT_DIALOGUES
        for job in slow_jobs
    )
    if not slow_jobs or not (force or is_large or len(slow_jobs) > workers.size):
        return {}, []
    console.print("Profiling a few steps of every stage of every model.")
    representative_jobs = list({_get_profiling_key(job): job for job in reversed(slow_jobs)}.values())[::-1]
    outcomes_by_key = {
        _get_profiling_key(outcome.job): outcome for outcome in run_jobs(workers, "run_profiling", representative_jobs)
    }
    outcomes = {job: outcomes_by_key[_get_profiling_key(job)] for job in slow_jobs}
    estimates = {
        job: estimate_cost(job, outcome.result, corpora[job.record.dataset])
        for job, outcome in outcomes.items()
        if not outcome.error
    }
    if estimates:
        # Runs on the same GPU share its compute time, so the GPU count limits the effective concurrency.
        gpu_count = len(workers.machine.gpus) if workers.machine else 0
        report_total_cost(
            list(estimates.values()), min(gpu_count or workers.size, workers.size), slow_jobs[0].output_directory
        )
    return estimates, [JobOutcome(job, error=outcome.error) for job, outcome in outcomes.items() if outcome.error]


def execute_jobs(
    workers: WorkerPool, jobs: Sequence[Job], estimates: Estimates, refresh_tables: Callable[[], object]
) -> list[JobOutcome]:
    """Execute `jobs`, and return the outcomes of those that failed.

    `refresh_tables` is called after a job succeeds, at most once per `REFRESH_SECONDS`.
    """
    failures, last_refresh_time = [], time.monotonic()
    for outcome in run_jobs(workers, "execute_job", jobs, estimates):
        if outcome.error:
            failures.append(outcome)
        elif time.monotonic() - last_refresh_time > REFRESH_SECONDS:
            with suppress(BenchError, OSError):  # The final write of the tables, after all jobs, reports the error.
                refresh_tables()
            last_refresh_time = time.monotonic()
    for job in jobs:
        job.work_directory.with_suffix(".lock").unlink(missing_ok=True)
    return failures


def _get_profiling_key(job: Job) -> tuple[object, ...]:
    """Return the key that `job` has in common with all jobs for which one profiling run suffices."""
    record = job.record
    variant_name = record.variant.name if record.variant.kind in ("set", "copy-head") else ""
    return record.model, record.dataset, record.task, variant_name
