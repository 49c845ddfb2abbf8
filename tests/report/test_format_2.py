"""`release-0.2.0.tar.xz` is an output directory that release 0.2.0 wrote on `demo`, without its checkpoints."""

import json
import shutil

import pytest

import bench
from bench.report.results.example_store import load_example_store
from bench.report.results.loader import load_result_groups
from bench.runs.storage.model_outputs import load_label_attributes
from bench.runs.storage.record import RunRecord
from bench.runs.storage.run_store import load_runs
from tests.helpers import run_in_process
from tests.report.factories import extract_release

RUN_OPTIONS = {"profile": "quick", "seeds": 1, "changes": {"*.max_steps": 5}}


@pytest.fixture
def released_directory(tmp_path):
    return extract_release("0.2.0", tmp_path / "released")


def test_released_directory_remains_valid_baseline(released_directory, tmp_path):
    rewritten_directory = shutil.copytree(released_directory, tmp_path / "rewritten")
    bench.write_report(rewritten_directory)
    assert (rewritten_directory / "scores.csv").read_bytes() == (released_directory / "scores.csv").read_bytes()
    assert bench.check(rewritten_directory, released_directory).code == 0


def test_slices_and_examples_load_after_migration(released_directory):
    assert all(load_label_attributes(run) is not None for run in load_runs(released_directory))
    assert load_example_store(released_directory, load_result_groups(released_directory)[0]) is not None


def test_keep_stored_migrates_runs_without_retraining(released_directory):
    expected = {run.record.model: run.record.cost for run in load_runs(released_directory)}
    run_in_process("ckc,sgta", "demo", out=released_directory, keep_stored=True, **RUN_OPTIONS)
    runs = load_runs(released_directory)
    assert {run.record.model: run.record.cost for run in runs} == expected
    assert {run.record.model: run.record.graph.name for run in runs if run.record.graph} == {"ckc": "demo"}
    assert all(load_label_attributes(run) is not None for run in runs)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"persona_topics": 10, "expansion": "personas", "auxiliary": "contrastive"}, "mean"), ({"width": 8}, None)],
)
def test_migration_records_mean_pooling_only_for_petd_settings(released_directory, settings, expected):
    stored = json.loads(next(released_directory.glob("runs/**/run.json")).read_bytes())
    assert RunRecord.model_validate(stored | {"settings": settings}).settings.get("pooling") == expected
