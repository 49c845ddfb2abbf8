"""The current code loads and reuses what earlier releases stored, and runs their examples. Requires the git history."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

import openpyxl
import pandas as pd
import pytest

import bench
from bench.data.dataset import DataFolder
from bench.nn.model import NeuralModel
from bench.registry import Registry
from bench.runs.planning.run_data import RunData
from bench.runs.storage.checkpoint import FORMAT_1_SOURCE
from bench.runs.storage.output_directory import ARCHIVE_DIRECTORY
from bench.runs.storage.run_store import CHECKPOINT_FILE, list_run_directories, load_record, load_runs
from tests.helpers import REPOSITORY_ROOT, run_cli

pytestmark = pytest.mark.slow
COMMITS_BY_VERSION = {"0.1.0": "49b1012", "0.2.0": "69fe08a"}
CHANGED_MODELS = {"petd", "petd-llm"}
"""The models whose default settings differ from those of 0.2.0."""
NO_TARGET_MODELS = ["copy", "sgta", "dkrn"]
STEP_LIMITS = {"*.max_steps": 30, "*.reply_max_steps": 20}
COMMON_OPTIONS = {"datasets": "demo", "profile": "quick", "device": "cpu"}
SHORT_RUN_OPTIONS = COMMON_OPTIONS | {"tasks": "topic,reply", "seeds": 1, "changes": STEP_LIMITS}
CONVERSATIONS = [
    {"turns": [{"speaker": "user", "text": "can we talk about music ?"}]},
    {
        "personas": {"bot": ["i like music", "i keep bees"]},
        "turns": [{"speaker": "bot", "text": "do you play the guitar ?"}, {"speaker": "user", "text": "no , sorry"}],
    },
]
TARGET_CONVERSATIONS = [conversation | {"target": ["guitar"]} for conversation in CONVERSATIONS]

# The scripts are executed by every release, so they use only names that all releases define.
LIST_MODELS_SCRIPT = """
import json
from bench.registry import Registry
print(json.dumps(list(Registry().entries)))
"""
TRAIN_SCRIPT = """
import json, sys, bench
for options in json.loads(sys.argv[1]):
    bench.run(out="out", **options)
bench.tune("path-gru", "demo", trials=2, profile="quick", device="cpu", plugins="examples/path_gru.py", out="tuning")
bench.write_sheets("out", 1, 3)
"""
READ_SHEET_SCRIPT = """
import json, sys, bench
bench.read_sheets("out", json.loads(sys.argv[1]))
"""
PREDICT_SCRIPT = """
import json, pathlib, sys, bench
track, conversations = json.loads(sys.argv[1])
predictions = {}
for path in sorted(pathlib.Path("out", "runs", "demo", track).glob("**/run.json")):
    if json.loads(path.read_bytes()).get("no_checkpoint"):
        continue
    trained = bench.load(path.parent, device="cpu")
    predictions[str(path)] = [
        {
            "topics": list(trained.next_topics(conversation)["topic"]) if trained.model.predicts_topics else None,
            "reply": trained.reply(conversation) if trained.record.task == "reply" else None,
        }
        for conversation in conversations
    ]
print(json.dumps(predictions))
"""


class Release(NamedTuple):
    """A checkout of a release, with the runs that it trained."""

    version: str
    directory: Path
    run_options: list[dict]
    """The keyword arguments of each `bench.run` call that wrote to `output_directory`."""

    @property
    def output_directory(self):
        return self.directory / "out"


def run_script(script, directory, argument=None):
    """Execute `script` in `directory` with `argument` as JSON in `sys.argv[1]`, and return its stdout.

    The script imports the `bench` package in `directory`, or the current one if `directory` has none.
    """
    command = [sys.executable, "-c", script, json.dumps(argument)]
    process = subprocess.run(command, capture_output=True, text=True, cwd=directory)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


def fill_rating_sheet(path):
    workbook = openpyxl.load_workbook(path)
    header, *rows = workbook.worksheets[0].iter_rows()
    for row_index, row in enumerate(rows):
        for header_cell, cell in zip(header, row, strict=True):
            if header_cell.value in ("relevance", "fluency", "informativeness"):
                cell.value = row_index % 3
    workbook.save(path)


def create_release(version, directory):
    """Extract release `version` into `directory`, and use it to train, tune and rate models on `demo`."""
    archive_path = directory / "release.zip"
    command = ["git", "archive", "--format=zip", "-o", archive_path, COMMITS_BY_VERSION[version]]
    subprocess.run(command, check=True, cwd=REPOSITORY_ROOT)
    shutil.unpack_archive(archive_path, directory)
    # `llm-api` requires a server, and `blurt` supports only self-play.
    models = [
        name for name in json.loads(run_script(LIST_MODELS_SCRIPT, directory)) if name not in ("llm-api", "blurt")
    ]
    plugins = [str(directory / "examples" / name) for name in ("follows.py", "path_gru.py")]
    run_options = [
        SHORT_RUN_OPTIONS | {"models": [*models, "follows", "path-gru"], "plugins": plugins},
        SHORT_RUN_OPTIONS | {"models": NO_TARGET_MODELS, "tracks": "no-target"},
        COMMON_OPTIONS | {"models": "path-gru", "plugins": plugins, "seeds": 2, "ablations": True},
    ]
    run_script(TRAIN_SCRIPT, directory, run_options)
    (sheet_path,) = directory.glob("out/ratings/sheets/*.xlsx")
    fill_rating_sheet(sheet_path)
    run_script(READ_SHEET_SCRIPT, directory, [str(sheet_path)])
    return Release(version, directory, run_options)


@pytest.fixture(scope="module")
def release_0_1_0(tmp_path_factory):
    return create_release("0.1.0", tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def release_0_2_0(tmp_path_factory):
    return create_release("0.2.0", tmp_path_factory.mktemp("release"))


@pytest.fixture(params=COMMITS_BY_VERSION)
def release(request):
    """Each release in turn. The module-scoped fixtures train each one only once, regardless of the test order."""
    return request.getfixturevalue(f"release_{request.param.replace('.', '_')}")


def copy_output_directory(release, parent_directory):
    return shutil.copytree(release.output_directory, parent_directory / "out")


def parse_metric_cells(table_path):
    """Return the name and the numeric cells of each Markdown table row, with their rank and significance markup."""
    rows = [line.split("|") for line in table_path.read_text(encoding="utf-8").splitlines() if line.startswith("| ")]
    return [(row[1].strip(), [cell.strip() for cell in row[2:] if re.search(r"\d\.\d", cell)]) for row in rows]


def predict_with_both_versions(release, temporary_directory, track, conversations):
    """Return the predictions of all checkpoints on `track`, by run: from the current code, and from `release`."""
    copy_output_directory(release, temporary_directory)
    return [
        json.loads(run_script(PREDICT_SCRIPT, directory, [track, conversations]))
        for directory in (temporary_directory, release.directory)
    ]


def build_example_arguments(release, output_directory):
    """Return the CLI arguments that run the example plugins of `release` into `output_directory`."""
    examples_directory = release.directory / "examples"
    plugin_options = ["--plugin", examples_directory / "follows.py", "--plugin", examples_directory / "path_gru.py"]
    return ["run", *plugin_options, "--datasets", "demo", "--device", "cpu", "--out", output_directory]


def load_training_signatures(output_directory):
    """Return the values that retraining would change, by run path: the timings and the checkpoint's mtime.

    `CHANGED_MODELS` are omitted.
    """
    signatures = {}
    for directory in list_run_directories(output_directory):
        record, checkpoint_path = load_record(directory), directory / CHECKPOINT_FILE
        if record.model in CHANGED_MODELS:
            continue
        modification_time = checkpoint_path.stat().st_mtime_ns if checkpoint_path.exists() else None
        signatures[record.path_components] = record.cost, record.curve, modification_time
    return signatures


def load_stored_fingerprints(output_directory):
    """Return the set of `(dataset, data fingerprint, graph fingerprint)` of the runs in `output_directory`."""
    records = map(load_record, list_run_directories(output_directory))
    return {(record.dataset, record.data.fingerprint, record.graph_fingerprint) for record in records}


def compute_current_fingerprints(dataset, data_directory, profile=None):
    data = RunData.from_name(dataset, data_directory, profile)
    return dataset, data.metadata.fingerprint, data.graph.fingerprint if data.graph else ""


def test_format_1_source_matches_release_0_1_0(release_0_1_0):
    with zipfile.ZipFile(FORMAT_1_SOURCE) as archive:
        for name in archive.namelist():
            expected = (release_0_1_0.directory / name.replace("bench/models/", "models/")).read_bytes()
            assert archive.read(name) == expected


def test_regenerated_tables_match_release(release, tmp_path):
    output_directory = copy_output_directory(release, tmp_path)
    result = bench.check(output_directory, release.output_directory)
    assert result.code == 0, result.messages
    bench.write_report(output_directory)
    for expected_path in release.output_directory.glob("*.csv"):
        actual, expected = pd.read_csv(output_directory / expected_path.name), pd.read_csv(expected_path)
        if (release.version, expected_path.name) == ("0.1.0", "significance.csv"):
            # Since 0.2.0, Holm's correction of the ranker's tests counts only the ranker's comparisons.
            involves_ranker = actual.a.str.match("ranker(/|$)") | actual.b.str.match("ranker(/|$)")
            actual = actual.assign(p_holm=actual.p_holm.mask(involves_ranker, expected.p_holm))
        pd.testing.assert_frame_equal(actual, expected, obj=expected_path.name)
    for name in ("leaderboard.md", "ablations.md"):
        assert parse_metric_cells(output_directory / name) == parse_metric_cells(release.output_directory / name) != []
    assert "relevance" in set(pd.read_csv(output_directory / "scores.csv")["metric"])
    result = bench.check(output_directory, release.output_directory)
    assert result.code == 0, result.messages


def test_target_checkpoints_reproduce_topics_and_replies(release, tmp_path):
    actual, expected = predict_with_both_versions(release, tmp_path, "target", [*CONVERSATIONS, *TARGET_CONVERSATIONS])
    assert len(expected) > 40
    assert actual == expected


def test_no_target_checkpoints_reproduce_topics_and_replies(release, tmp_path):
    """The conversations have no target, since 0.1.0 ignores it on this track and later releases steer towards it."""
    actual, expected = predict_with_both_versions(release, tmp_path, "no-target", CONVERSATIONS)
    assert {Path(path).parts[-4] for path in expected} >= set(NO_TARGET_MODELS)
    assert actual == expected


def test_no_target_checkpoints_reproduce_steered_topics_and_replies(release_0_2_0, tmp_path):
    conversations = [*CONVERSATIONS, *TARGET_CONVERSATIONS]
    actual, expected = predict_with_both_versions(release_0_2_0, tmp_path, "no-target", conversations)
    # The target must change some prediction, or the comparison would not cover steering.
    assert any(outputs[: len(CONVERSATIONS)] != outputs[len(CONVERSATIONS) :] for outputs in expected.values())
    assert actual == expected


def test_dry_run_reports_changed_source_and_suggests_keep_stored(release, tmp_path):
    arguments = build_example_arguments(release, copy_output_directory(release, tmp_path))
    stderr = run_cli(*arguments, "--models", "copy,follows", "--dry-run").stderr
    # A record of 0.1.0 has no per-file source hashes.
    assert ("release 0.1.0" if release.version == "0.1.0" else "bench/model.py") in stderr
    assert "--keep-stored" in stderr


def test_example_plugins_run_with_stored_runs_and_tuning_results(release, tmp_path):
    output_directory = copy_output_directory(release, tmp_path)
    tuned_path = release.directory / "tuning" / "tuned.json"
    process = run_cli(*build_example_arguments(release, output_directory), "--keep-stored", "--tuned", tuned_path)
    assert process.returncode == 0, process.stderr
    records = {run.record.path_components[2:5]: run.record for run in load_runs(output_directory)}
    assert records["topic", "follows", "default"].kept
    assert records["topic", "path-gru", "default"].tuning_trials == 2
    assert len(bench.load(output_directory, "follows").next_topics(TARGET_CONVERSATIONS[0])) == 5


def test_keep_stored_retrains_only_models_with_changed_settings(release_0_2_0, tmp_path):
    output_directory = copy_output_directory(release_0_2_0, tmp_path)
    expected = load_training_signatures(output_directory)
    for options in release_0_2_0.run_options:
        bench.run(out=output_directory, keep_stored=True, **options)
    assert {path.parts[-4] for path in (output_directory / ARCHIVE_DIRECTORY).rglob("run.json")} == CHANGED_MODELS
    assert load_training_signatures(output_directory) == expected
    assert {run.record.model for run in load_runs(output_directory) if not run.record.kept} == CHANGED_MODELS


def test_new_reply_runs_reuse_stored_topic_models(release_0_2_0, tmp_path):
    output_directory, registry = copy_output_directory(release_0_2_0, tmp_path), Registry()
    for directory in (output_directory / "ratings", *output_directory.glob("runs/demo/*/reply")):
        shutil.rmtree(directory)
    track_directory = output_directory / "runs" / "demo" / "target"
    models = [
        name
        for name in registry.entries
        if issubclass(model_class := registry.load_model_class(name), NeuralModel)
        and {"topic", "reply"} <= set(model_class.tasks)
        and (track_directory / "topic" / name).exists()
        and name not in CHANGED_MODELS
    ]
    assert {"dkrn", "eccf", "sgta"} <= set(models)
    stored_signatures = load_training_signatures(output_directory)

    bench.run(models, out=output_directory, keep_stored=True, **SHORT_RUN_OPTIONS)

    signatures = load_training_signatures(output_directory)
    assert {path: signatures[path] for path in stored_signatures} == stored_signatures
    run_directories = {
        name: [next(track_directory.glob(f"{task}/{name}/*/seed-1")) for task in ("topic", "reply")] for name in models
    }
    # A reply run inherits `kept` only if it started from the model of the topic run.
    assert [name for name, (_, directory) in run_directories.items() if not load_record(directory).kept] == []
    for name, directories in run_directories.items():
        topic_run, reply_run = (bench.load(directory, device="cpu") for directory in directories)
        # `llm` discards its topic model in a reply run. The curve includes timings, which retraining would change.
        if topic_model := reply_run.model.context.topic_fit:
            assert topic_model.curve == topic_run.record.curve, name
            for conversation in TARGET_CONVERSATIONS:
                actual, expected = (list(run.next_topics(conversation)["topic"]) for run in (reply_run, topic_run))
                assert actual == expected, name


def test_demo_fingerprints_match_release(release):
    expected = load_stored_fingerprints(release.output_directory)
    assert {compute_current_fingerprints("demo", DataFolder.find(), "quick")} == expected


@pytest.mark.real_data
def test_real_dataset_fingerprints_match_release(release, data_directory):
    expected = load_stored_fingerprints(release.directory / "results" / "reference")
    assert expected
    assert {compute_current_fingerprints(dataset, data_directory) for dataset, *_ in expected} == expected
