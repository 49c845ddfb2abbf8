"""Validates an output directory for publication in the repository."""

import subprocess
from collections import defaultdict

import numpy as np

import bench
from bench.registry import scan_builtin_entries
from bench.runs.storage.model_outputs import load_ranks
from bench.runs.storage.run_store import OUTPUTS_FILE, RECORD_FILE, SCORES_FILE, load_runs
from bench.scoring.metrics import CUTOFFS
from bench.tasks import TASKS

MAX_DIRECTORY_BYTES = 100 * 10**6
TEXT_FREE_FILES = {RECORD_FILE, SCORES_FILE, OUTPUTS_FILE}
"""The files of a run that contain no dataset text."""


def list_unignored_files(directory):
    """Return the files in `directory` that git tracks or does not ignore. Outside a repository, return all files."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    paths = directory.rglob("*") if process.returncode else (directory / name for name in process.stdout.split("\0"))
    return [path for path in paths if path.is_file()]


def iter_validation_errors(directory, published_directories=(), synthetic=False):
    """Yield a message for each publication requirement that `directory` violates.

    Its data fingerprints must equal those in `published_directories`. `synthetic` is the expected `data.synthetic`.
    """
    check_result, paths = bench.check(directory, directory), list_unignored_files(directory)
    if check_result.code:
        yield from check_result.messages
        return
    if sum(path.stat().st_size for path in paths) > MAX_DIRECTORY_BYTES:
        yield f"{directory} is larger than {MAX_DIRECTORY_BYTES // 10**6} MB."
    for path in paths:
        is_text_free = path.name in TEXT_FREE_FILES or path.name.startswith("labels-")
        if path.is_relative_to(directory / "runs") and not is_text_free:
            yield f"{path} may contain dataset text."
    if (report_path := directory / "report.html").exists() and 'id="cases' in report_path.read_text(encoding="utf-8"):
        yield f"{report_path} contains dataset text. Run `bench report --no-cases`."
    runs, fingerprints_by_dataset = load_runs(directory), defaultdict(set)
    for run in [*runs, *(run for published in published_directories for run in load_runs(published))]:
        fingerprints_by_dataset[run.record.dataset].add(run.record.data.fingerprint)
    for dataset, fingerprints in fingerprints_by_dataset.items():
        if len(fingerprints) > 1:
            yield f"The runs on {dataset} have different data fingerprints: {', '.join(sorted(fingerprints))}."
    for run in runs:
        yield from (f"{run.directory}: {error}" for error in _iter_run_errors(run, synthetic))


def _iter_run_errors(run, synthetic):
    record = run.record
    if record.model not in scan_builtin_entries("models") or record.dataset not in scan_builtin_entries("datasets"):
        yield f"the model {record.model} or the dataset {record.dataset} is not built in."
    if not record.commit or record.commit.endswith("-dirty"):
        yield f"the commit {record.commit!r} is empty or has uncommitted changes."
    if record.data.preview or record.test_dialogues or record.data.synthetic != synthetic:
        yield "the data is a preview, a sample of the test split or synthetic."
    if record.scorer != (current_version := TASKS[record.task].scorer_version):
        yield f"the scorer version is {record.scorer}, and the current version is {current_version}."
    if record.task == "topic":
        ranks = load_ranks(run)
        if ranks is None or any((np.array(ranks) <= k).sum() != run.scores[f"hit@{k}"].sum() for k in CUTOFFS):
            yield "the Hit@k scores do not match the stored ranks."
