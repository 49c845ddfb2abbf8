"""Compares planned jobs with an output directory, to find the pending jobs and the stored runs to archive."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from shutil import rmtree
from typing import Self

from bench.console import console
from bench.generated_files import ARCHIVE_DIRECTORY
from bench.runs.caching.invalidation import CacheStatus, get_cache_status
from bench.runs.planning.job import Job
from bench.runs.storage.output_directory import (
    archive_run,
    find_runs_with_stale_data,
    move_directory,
)
from bench.runs.storage.record import RunRecord
from bench.runs.storage.run_store import RECORD_FILE, save_record, try_load_record

_STAGE_VERBS = {"fit": "train", "answers": "repeat inference", "scores": "rescore"}
_RERUN_PREFIX = "rerun-"


@dataclass
class Schedule:
    """The work that remains for `planned_jobs`. Only `prepare_output_directory` modifies files."""

    planned_jobs: Sequence[Job]
    jobs: list[Job] = field(default_factory=list)
    """The pending jobs, each starting at its first stale stage."""
    stale_runs: dict[Path, RunRecord] = field(default_factory=dict)
    """The records of the runs to archive, by run directory."""
    runs_to_restore: dict[Path, Path] = field(default_factory=dict)
    """The destination of each archived run that is valid again, by its directory in the archive."""
    updated_records: dict[Path, RunRecord] = field(default_factory=dict)
    """The new records of the valid runs whose metadata has changed, by run directory."""
    cache_statuses: list[CacheStatus] = field(default_factory=list)
    rerun: bool = False

    @classmethod
    def from_plan(cls, planned_jobs: Sequence[Job], keep_stored: bool = False, rerun: bool = False) -> Self:
        """Compare each of `planned_jobs` with its stored run. The flags are `--keep-stored` and `--rerun`."""
        schedule = cls(
            planned_jobs,
            stale_runs=find_runs_with_stale_data(
                planned_jobs[0].output_directory, [job.record for job in planned_jobs]
            ),
            rerun=rerun,
        )
        planned_directories = {job.run_directory for job in planned_jobs}
        for job in planned_jobs:
            schedule._add_job(job, keep_stored, is_planned=True)
        # Tables also include a variant's stored seeds that are not planned, so those must be updated or archived too.
        for variant_directory, job in {job.run_directory.parent: job for job in planned_jobs}.items():
            for run_directory in sorted(set(variant_directory.glob("seed-*")) - planned_directories):
                if stored := try_load_record(run_directory):
                    schedule._add_job(job.replace_record_fields(seed=stored.seed), keep_stored, is_planned=False)
        return schedule

    def print_summary(self) -> None:
        """Print the numbers of pending jobs, and the changes that made stored runs stale."""
        first_job = self.planned_jobs[0]
        environment = f"in the {first_job.record.profile} profile, on {first_job.device}"
        console.print(f"{len(self.planned_jobs)} runs {environment}; {len(self.jobs)} to do.")
        counts_by_heading: dict[str, Counter[str]] = {}
        for job in self.jobs:
            verb = "play" if job.task.is_interactive and job.stage == "fit" else _STAGE_VERBS[job.stage]
            heading = f"{verb} on {job.record.dataset}, {job.record.track}, {job.record.task}"
            counts_by_heading.setdefault(heading, Counter())[job.record.model] += 1
        for heading, counts in counts_by_heading.items():
            console.print(f"  {heading}: {', '.join(f'{model} x{count}' for model, count in counts.items())}")
        if causes := Counter(cause for status in self.cache_statuses for cause in status.causes):
            console.print("These have changed since the stored runs were made:")
            console.print(*(f"  {cause} ({count} runs)" for cause, count in sorted(causes.items())), sep="\n")
        if count := sum(
            status.can_keep_stored or (status.stage == "answers" and bool(status.causes))
            for status in self.cache_statuses
        ):
            console.print(
                f"If the changes cannot affect their outputs, stop and add --keep-stored, which keeps {count} of them."
            )

    def prepare_output_directory(self) -> None:
        """Archive `stale_runs`, restore `runs_to_restore` and save `updated_records`.

        With `rerun`, also delete the work directories of the pending jobs.
        """
        output_directory = self.planned_jobs[0].output_directory
        for run_directory, stored in self.stale_runs.items():
            archive_name = f"{_RERUN_PREFIX}{time.strftime('%Y%m%d-%H%M%S')}" if self.rerun else None
            archive_run(output_directory, run_directory, stored, archive_name)
        if self.stale_runs:
            console.print(f"Moved {len(self.stale_runs)} stale runs to {output_directory / ARCHIVE_DIRECTORY}.")
        for source, destination in self.runs_to_restore.items():
            move_directory(source, destination)
        for run_directory, record in self.updated_records.items():
            save_record(run_directory, record)
        for job in self.jobs if self.rerun else ():
            rmtree(job.work_directory, ignore_errors=True)

    def _add_job(self, job: Job, keep_stored: bool, is_planned: bool) -> None:
        """Determine the cache status of `job`, and add the work that follows from it to this schedule.

        `is_planned` is false for a stored seed that was not requested. Such a run is archived instead of retrained.
        """
        status = CacheStatus("fit", job.record)
        if (stored := try_load_record(job.run_directory)) and job.run_directory not in self.stale_runs:
            status = status if self.rerun else get_cache_status(job, stored, job.run_directory, keep_stored)
            if status.stage == "fit":
                self.stale_runs[job.run_directory] = stored
        if status.stage == "fit" and is_planned and not self.rerun:
            for archived_directory in _find_archived_runs(job):
                if (stored := try_load_record(archived_directory)) and (
                    archived_status := get_cache_status(job, stored, archived_directory, keep_stored)
                ).stage != "fit":
                    status, self.runs_to_restore[archived_directory] = archived_status, job.run_directory
                    break
        self.cache_statuses.append(status)
        if status.stage is None and status.record != stored:
            self.updated_records[job.run_directory] = status.record
        elif status.stage and (is_planned or status.stage != "fit"):
            self.jobs.append(status.build_job(job))


def _find_archived_runs(job: Job) -> list[Path]:
    """Return the directories of the archived runs of `job`, newest first, except those that `--rerun` replaced."""
    archives = [
        path for path in (job.output_directory / ARCHIVE_DIRECTORY).glob("*") if not path.name.startswith(_RERUN_PREFIX)
    ]
    record_paths = filter(
        Path.exists, (archive.joinpath(*job.record.path_components, RECORD_FILE) for archive in archives)
    )
    return [path.parent for path in sorted(record_paths, key=lambda path: -path.stat().st_mtime_ns)]
