"""Manages an output directory: locks it for one command at a time, and archives runs instead of overwriting them."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from bench.console import console
from bench.errors import BenchError
from bench.fingerprint import compute_digest
from bench.generated_files import ARCHIVE_DIRECTORY
from bench.runs.storage.record import RunRecord
from bench.runs.storage.run_store import list_run_directories, try_load_record

REPEAT_FILE_NAME = "repeat.toml"


@contextmanager
def lock_output_directory(output_directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `output_directory`. The operating system releases it if the process terminates."""
    output_directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(output_directory / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        console.print(f"Another command is writing to {output_directory}. Waiting for it to finish.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def validate_baselines(baselines: Sequence[Path]) -> None:
    """Raise `BenchError` if a directory in `baselines` contains no stored run."""
    for directory in baselines:
        if not list_run_directories(directory):
            raise BenchError(
                f"The baseline {directory} has no stored runs. Specify an output directory as the baseline, "
                "or delete baselines.json in your own output directory if it lists this path."
            )


def validate_comparability(output_directory: Path, baselines: Sequence[Path], records: Sequence[RunRecord]) -> None:
    """Raise `BenchError` if the data of the planned `records` conflicts with that of stored runs.

    It conflicts if the runs could not be ranked with those in `baselines`, or if they would replace runs in
    `output_directory` on a different dataset of the same name.
    """
    validate_baselines(baselines)
    planned_datasets = {record.dataset: record.data for record in records}
    for directory in [output_directory, *baselines]:
        for record in load_records(directory).values():
            planned, stored = planned_datasets.get(record.dataset, record.data), record.data
            if planned.fingerprint == stored.fingerprint:
                continue
            if directory == output_directory and stored.origin not in ("", planned.origin):
                raise BenchError(
                    f"{output_directory} has runs on a dataset that is also called {record.dataset}, from another "
                    "path or for another --speaker. Rename your dataset, or use another output directory."
                )
            if directory != output_directory or planned.preview != stored.preview:
                differing_components = ", ".join(
                    name for name, digest in planned.parts.items() if stored.parts.get(name) != digest
                )
                is_same_size = planned.preview == stored.preview
                remedy = (
                    "Use the same files" if is_same_size else f"Add --profile {'quick' if stored.preview else 'cpu'}"
                )
                raise BenchError(
                    f"{directory} has runs on other data called {record.dataset} (these differ: "
                    f"{differing_components}), so they cannot be ranked with yours. {remedy}, or use another directory."
                )


def find_runs_with_stale_data(output_directory: Path, records: Sequence[RunRecord]) -> dict[Path, RunRecord]:
    """Return the stored records, by run directory, whose dataset has a different fingerprint in `records`."""
    fingerprints = {record.dataset: record.data.fingerprint for record in records}
    stored_runs = load_records(output_directory).items()
    return {
        run_directory: record
        for run_directory, record in stored_runs
        if fingerprints.get(record.dataset, record.data.fingerprint) != record.data.fingerprint
    }


def archive_conflicting_runs(output_directory: Path, records: Sequence[RunRecord]) -> None:
    """Archive the stored runs that conflict with `records`, which replace all seeds of their variants.

    These are the runs of the same variant with a different key, and all runs on stale data.
    """
    keys = {record.path_components[:-1]: record.key for record in records}
    conflicts = {
        run_directory: record
        for run_directory, record in load_records(output_directory).items()
        if keys.get(record.path_components[:-1], record.key) != record.key
    }
    for run_directory, stored in (
        conflicts := conflicts | find_runs_with_stale_data(output_directory, records)
    ).items():
        archive_run(output_directory, run_directory, stored)
    if conflicts:
        console.print(f"Moved {len(conflicts)} stale runs to {output_directory / ARCHIVE_DIRECTORY}.")


def archive_run(
    output_directory: Path, run_directory: Path, stored: RunRecord, archive_name: str | None = None
) -> None:
    """Move `run_directory` below `superseded/<archive_name>`. The default name is a digest of fields of `stored`."""
    archive_name = archive_name or compute_digest([stored.key, stored.inputs, stored.kept])
    names = (archive_name + f"-{number}" * (number > 1) for number in count(1))
    destinations = (output_directory.joinpath(ARCHIVE_DIRECTORY, name, *stored.path_components) for name in names)
    move_directory(run_directory, next(destination for destination in destinations if not destination.exists()))


def remove_failure_logs(output_directory: Path) -> None:
    """Delete the tracebacks of failed runs, and their directory unless it has other files."""
    for path in output_directory.glob("failures/*target_*_seed-*.log"):
        path.unlink()
    with suppress(OSError):
        (output_directory / "failures").rmdir()


def move_directory(source: Path, destination: Path) -> None:
    """Move `source` to `destination`, replacing any directory at that path."""
    shutil.rmtree(destination, ignore_errors=True)
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.rename(destination)


def load_records(output_directory: Path) -> dict[Path, RunRecord]:
    """Return the valid records in `output_directory`, by run directory."""
    return {
        directory: record
        for directory in list_run_directories(output_directory)
        if (record := try_load_record(directory))
    }
