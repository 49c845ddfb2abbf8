"""Schedules jobs on devices, reports progress, and records a failed job without cancelling the others."""

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from bench.console import console
from bench.runs.execution.cost_estimate import CostEstimate, format_duration
from bench.runs.execution.devices import MemoryRequirement
from bench.runs.execution.remaining_time import RemainingTimeEstimator
from bench.runs.execution.worker_pool import WorkerPool
from bench.runs.planning.job import Job
from bench.settings import get_profile

Estimates = Mapping[Job, CostEstimate]


@dataclass(frozen=True)
class JobOutcome:
    """The result of a finished job, or its error message if it failed."""

    job: Job
    result: Any = None
    error: str | None = None


def run_jobs(
    workers: WorkerPool, function_name: str, jobs: Sequence[Job], estimates: Estimates | None = None
) -> Iterator[JobOutcome]:
    """Run the function `function_name` of `worker_tasks` on each of `jobs`, and yield outcomes in completion order."""
    queue, estimator, progress_bars = (
        JobQueue(workers, function_name, jobs, estimates or {}),
        RemainingTimeEstimator(estimates or {}),
        dict[str, TaskID](),
    )
    columns = BarColumn(20), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        overall_bar = progress.add_task("", total=len(jobs))
        while queue.unfinished:
            for job, future in queue.poll_jobs():
                finished_count = len(jobs) - len(queue.unfinished)
                if job.label in progress_bars:
                    progress.remove_task(progress_bars.pop(job.label))
                if error := future.exception():
                    console.print(f"[{finished_count}/{len(jobs)}] FAILED {job.label}: {error}")
                    yield JobOutcome(job, error=str(error))
                    continue
                result, seconds = future.result()
                estimator.record_duration(job, seconds)
                remaining_seconds = estimator.estimate_remaining_seconds(
                    queue.unfinished, queue.get_elapsed_seconds(), min(len(queue.running), workers.size)
                )
                eta_text = f"about {format_duration(remaining_seconds)} left" if remaining_seconds else ""
                console.print(
                    f"[{finished_count}/{len(jobs)}] {job.label}: {seconds:.0f} s" + f"; {eta_text}" * bool(eta_text)
                )
                progress.update(overall_bar, completed=finished_count, description=eta_text)
                yield JobOutcome(job, result)
            if console.is_terminal:
                _update_progress_bars(progress, progress_bars, [job for job, _, _ in queue.running.values()])


class JobQueue:
    """Starts jobs in order as workers and memory become available. A job with an unfinished parent run is deferred."""

    def __init__(self, workers: WorkerPool, function_name: str, jobs: Sequence[Job], estimates: Estimates) -> None:
        self.workers, self.function_name, self.estimates = workers, function_name, estimates
        self.unfinished, self.waiting = list(jobs), list(jobs)
        self.running: dict[Future, tuple[Job, str, MemoryRequirement]] = {}
        self._has_workers, self._start_times = True, dict[Job, float]()
        self._parent_paths = {
            job: {parent.path_components for parent in job.parent_records if function_name == "execute_job"}
            for job in jobs
        }

    def poll_jobs(self) -> Iterator[tuple[Job, Future]]:
        """Start the jobs that are ready, wait up to 0.5 seconds, and yield each finished job with its future."""
        self._start_ready_jobs()
        had_workers, self._has_workers = self._has_workers, self.workers.has_workers()
        if had_workers and not self._has_workers:
            console.print(
                f"The cluster has no worker, and {len(self.unfinished)} runs are waiting for one. "
                "If its workers have expired, start new ones: the runs resume from their last checkpoints."
            )
        for future in wait(self.running, timeout=0.5, return_when=FIRST_COMPLETED).done:
            job, _, _ = self.running.pop(future)
            self.unfinished.remove(job)
            self._start_ready_jobs()
            yield job, future

    def get_elapsed_seconds(self) -> dict[Job, float]:
        """Return the running time of each running job. It is empty for a cluster, which queues the jobs itself."""
        now = time.monotonic()
        return {
            job: now - start
            for job, start in self._start_times.items()
            if self.workers.machine and job in self.unfinished
        }

    def _start_ready_jobs(self) -> None:
        """Submit the waiting jobs that have no unfinished parent run, until workers or memory are exhausted."""
        unfinished_paths, machine = {job.record.path_components for job in self.unfinished}, self.workers.machine
        # A cluster receives all ready jobs, because it may still be scaling up, and it assigns jobs to workers itself.
        free_slots = self.workers.size - len(self.running) if machine else len(self.waiting)
        for job in [job for job in self.waiting if unfinished_paths.isdisjoint(self._parent_paths[job])][:free_slots]:
            device: str | None = job.device
            requirement = MemoryRequirement(0, 0)
            if machine:
                is_large = get_profile(job.record.profile).is_large and not job.record.card.deterministic
                requirement = (
                    self.estimates[job].memory_requirement
                    if job in self.estimates
                    else machine.get_default_requirement(is_large)
                )
                device = machine.select_device(
                    requirement, [(device, requirement) for _, device, requirement in self.running.values()]
                )
            if device is None:
                break
            self.waiting.remove(job)
            self._start_times[job] = time.monotonic()
            future = self.workers.submit_job(self.function_name, replace(job, device=device))
            self.running[future] = job, device, requirement


def _update_progress_bars(progress: Progress, progress_bars: dict[str, TaskID], jobs: list[Job]) -> None:
    """Update the bar of each of `jobs` from its progress file, and add a missing bar to `progress_bars`."""
    for job in jobs:
        with suppress(OSError, ValueError):
            progress_path = job.work_directory / "progress"
            if time.time() - progress_path.stat().st_mtime < 5:  # An older file is from an interrupted attempt.
                fraction, activity = progress_path.read_text(encoding="utf-8").split(" ", 1)
                if job.label not in progress_bars:
                    progress_bars[job.label] = progress.add_task("", total=1)
                progress.update(
                    progress_bars[job.label], completed=float(fraction), description=f"{job.label}: {activity}"
                )
