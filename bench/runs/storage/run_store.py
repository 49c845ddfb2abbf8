"""Reads and writes runs. `run.json` is written last, marks a run as complete, and has the other files' checksums."""

import gzip
import hashlib
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from pydantic import ValidationError

from bench.errors import BenchError
from bench.files import write_bytes, write_text
from bench.runs.storage.record import FORMAT_VERSION, RunRecord
from bench.scoring.metrics import MetricSpec

RECORD_FILE = "run.json"
CHECKPOINT_FILE = "checkpoint.zip"
OUTPUTS_FILE = "answers.json.bz2"
PREDICTIONS_FILE = "predictions.jsonl"
SCORES_FILE = "dialogues.csv.gz"


class CorruptRunError(BenchError):
    """A file of a stored run is missing or invalid."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(
            f"{path} is damaged: {cause}. Repeat the command that created the run, or delete the run directory."
        )


@dataclass(frozen=True, eq=False)
class Run:
    """A completed run, loaded from `directory`."""

    record: RunRecord
    scores: pd.DataFrame
    """One row per test dialogue, in order, with the sums that `bench.scoring.metrics` defines as columns."""
    directory: Path
    added_metrics: Mapping[str, MetricSpec] = field(default_factory=dict)
    """The metrics beyond the default ones that have columns in `scores`, by name."""


def get_run_directory(output_directory: Path, record: RunRecord) -> Path:
    return output_directory.joinpath("runs", *record.path_components)


def save_run(output_directory: Path, record: RunRecord, scores: pd.DataFrame) -> Run:
    """Write `scores` and then `record` to the run directory, and return the run as it is loaded from there."""
    run_directory = get_run_directory(output_directory, record)
    compressed = gzip.compress(scores.to_csv(index=False, float_format="%.8g", lineterminator="\n").encode(), mtime=0)
    write_bytes(run_directory / SCORES_FILE, compressed)
    save_record(run_directory, record.model_copy(update={"scores_sha256": hashlib.sha256(compressed).hexdigest()}))
    return load_run(run_directory)


def save_record(run_directory: Path, record: RunRecord) -> None:
    write_text(run_directory / RECORD_FILE, record.model_dump_json(indent=1) + "\n")


def load_record(run_directory: Path) -> RunRecord:
    """Return the record in `run_directory`.

    Raise `CorruptRunError` if it is missing or invalid, and `BenchError` if its format exceeds `FORMAT_VERSION`.
    """
    path = run_directory / RECORD_FILE
    try:
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and isinstance(content.get("format"), int) and content["format"] > FORMAT_VERSION:
            raise BenchError(
                f"{path} has format {content['format']}, and this release reads formats up to {FORMAT_VERSION}. "
                "Upgrade topicbench."
            )
        return RunRecord.model_validate(content)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise CorruptRunError(path, f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}") from None
    except (ValueError, FileNotFoundError) as error:
        raise CorruptRunError(path, str(error)) from None


def try_load_record(run_directory: Path) -> RunRecord | None:
    """Return the record in `run_directory`, or None if it is missing or invalid."""
    try:
        return load_record(run_directory)
    except CorruptRunError:
        return None


def load_run(run_directory: Path) -> Run:
    """Return the run in `run_directory`. Raise `CorruptRunError` if its record or scores are missing or invalid."""
    record = load_record(run_directory)
    if not matches_checksum(run_directory / SCORES_FILE, record.scores_sha256):
        raise CorruptRunError(
            run_directory / SCORES_FILE, f"it is missing, or its checksum is not the one in {RECORD_FILE}"
        )
    return Run(
        record, pd.read_csv(io.BytesIO(gzip.decompress((run_directory / SCORES_FILE).read_bytes()))), run_directory
    )


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def matches_checksum(path: Path, expected_sha256: str) -> bool:
    """Return whether `path` is an existing file whose checksum is `expected_sha256`."""
    return path.is_file() and compute_checksum(path) == expected_sha256


def list_run_directories(output_directory: Path) -> list[Path]:
    """Return the sorted directories of the completed runs in `output_directory`."""
    return sorted(path.parent for path in output_directory.glob(f"runs/*/*/*/*/*/seed-*/{RECORD_FILE}"))


def load_runs(output_directory: Path) -> list[Run]:
    return [load_run(run_directory) for run_directory in list_run_directories(output_directory)]
