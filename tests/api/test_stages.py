"""Tests that a stored run is recomputed from its first stale stage. The plugin logs each call of `train`."""

import json
import re
import shutil
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import bench
from bench import BenchError
from bench.runs.storage.run_store import (
    CHECKPOINT_FILE,
    OUTPUTS_FILE,
    PREDICTIONS_FILE,
    SCORES_FILE,
    list_run_directories,
    load_record,
    save_record,
)
from tests.helpers import run_in_process

PLUGIN_SOURCE = """
import importlib, os, pathlib
import numpy as np
import safetensors.numpy
import bench

PLUGIN_DIRECTORY = pathlib.Path(__file__).parent
IMPORT_TIME_INPUT = (PLUGIN_DIRECTORY / ("import" + ".txt")).read_text()


class Mine(bench.Model):
    name, title, citation = "mine", "Mine", "Doe 2020"
    tasks = ("topic", "reply")
    weights = ["someone/encoder"]

    class Settings(bench.Settings):
        vector_directory: str = "vectors"
        table_path: str = "table.bin"

    def train(self, data):
        with open("calls.log", "a") as log:
            log.write(f"train {self.context.task} {self.context.seed}\\n")
        (PLUGIN_DIRECTORY / ("train" + ".txt")).read_text()
        os.listdir(PLUGIN_DIRECTORY / "shards")
        importlib.import_module("la" + "zy")
        safetensors.numpy.load_file(PLUGIN_DIRECTORY / "native.safetensors")
        self.scores = np.random.default_rng().random(len(data.topics))  # Unseeded, so every training differs.

    def predict(self, queries):
        (PLUGIN_DIRECTORY / ("predict" + ".txt")).read_text()
        return np.tile(self.scores, (len(queries), 1))

    def generate(self, queries, topics):
        return [f"topic {topic_ids[0]}" for topic_ids in topics]
"""
TOPIC_RUN, REPLY_RUN = (Path("out/runs/demo/target", task, "mine/default/seed-1") for task in ("topic", "reply"))
INPUT_FILES = [
    "code/import.txt",
    "code/train.txt",
    "code/predict.txt",
    "code/lazy.py",
    "vectors/a",
    "table.bin",
    "hub/models--someone--encoder/refs/main",
]
INITIAL_TRAIN_CALLS = ["train topic 1", "train reply 1"]
RETRAIN_PLAN = {"topic": "train", "reply": "train"}


def run_plugin(**options):
    defaults = {"plugins": "code/mine.py", "tasks": "topic,reply", "seeds": 1, "cases": False, "out": "out"}
    return run_in_process("mine", "demo", **defaults | options)


def get_dry_run_output(**options):
    with redirect_stderr(StringIO()) as stderr:
        run_plugin(dry_run=True, **options)
    return stderr.getvalue()


def parse_plan(dry_run_output):
    """Return the plugin's pending action in `dry_run_output`, by task name."""
    return {
        task: action
        for action, task in re.findall(
            r"  (train|repeat inference|rescore).* on demo, target, (\w+): .*mine", dry_run_output
        )
    }


def get_plan(**options):
    return parse_plan(get_dry_run_output(**options))


def read_train_calls():
    return Path("calls.log").read_text().splitlines()


def read_topic_predictions():
    return (TOPIC_RUN / PREDICTIONS_FILE).read_bytes()


def replace_in_file(path, old_text, new_text):
    Path(path).write_text(Path(path).read_text().replace(old_text, new_text))


def simulate_source_change(stage, source_file):
    """Modify every stored record as if `source_file` had had another hash in `stage` when the run was stored."""
    for run_directory in list_run_directories(Path("out")):
        record = load_record(run_directory)
        getattr(record.code, stage)[source_file] = "other"
        save_record(run_directory, record.model_copy(update={"key": "other"} if stage == "fit" else {}))


def activate_project(directory, monkeypatch):
    """Make `directory` the working directory, and its subdirectory `hub` the Hugging Face cache."""
    monkeypatch.chdir(directory)
    monkeypatch.setenv("HF_HUB_CACHE", str(directory / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(directory / "hub"))


@pytest.fixture(scope="module")
def project_template(tmp_path_factory):
    """A directory with the plugin, its input files and its finished runs."""
    directory = tmp_path_factory.mktemp("stages")
    for relative_path in [*INPUT_FILES, "code/shards/0"]:
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (directory / relative_path).write_text("1")
    (directory / "code/mine.py").write_text(PLUGIN_SOURCE)
    save_file({"w": np.zeros(1)}, directory / "code/native.safetensors")
    with pytest.MonkeyPatch.context() as monkeypatch:
        activate_project(directory, monkeypatch)
        run_plugin()
    return directory


@pytest.fixture(autouse=True)
def project_copy(project_template, tmp_path, monkeypatch):
    activate_project(shutil.copytree(project_template, tmp_path / "copy"), monkeypatch)


def test_moved_project_has_no_pending_jobs():
    assert "; 0 to do" in get_dry_run_output()


def test_reply_run_reuses_model_of_topic_run():
    assert read_train_calls() == INITIAL_TRAIN_CALLS
    topic_prediction, reply_prediction = (
        json.loads((run_directory / PREDICTIONS_FILE).read_text().splitlines()[0])
        for run_directory in (TOPIC_RUN, REPLY_RUN)
    )
    expected_topics, model = topic_prediction["topics"], bench.load("out", "mine")
    assert reply_prediction["topics"] == expected_topics
    assert reply_prediction["reply"] == f"topic {model.topics.index(expected_topics[0])}"
    assert list(model.next_topics({"turns": []})["topic"]) == expected_topics[:5]


def test_topic_model_is_not_loaded_from_baseline_directory():
    run_plugin(tasks="reply", out="other", baselines="out")
    assert read_train_calls() == INITIAL_TRAIN_CALLS * 2


@pytest.mark.parametrize("path", [*INPUT_FILES, "vectors/new", "code/shards/1", "code/native.safetensors"])
def test_changed_input_is_reported_as_cause_of_retraining(path):
    Path(path).write_text("2")
    dry_run_output = get_dry_run_output()
    assert parse_plan(dry_run_output) == RETRAIN_PLAN
    assert re.search(r"shards|vectors|someone/encoder|\.(txt|py|bin|safetensors)", dry_run_output)


def test_touched_output_and_unread_files_do_not_invalidate_runs():
    Path("code/train.txt").write_text("1")
    Path("calls.log").write_text("")
    Path("code/notes.txt").write_text("")
    assert get_plan() == {}


def test_reverted_input_restores_archived_run():
    original_predictions = read_topic_predictions()
    Path("code/train.txt").write_text("2")
    run_plugin(tasks="topic")
    assert read_topic_predictions() != original_predictions
    Path("code/train.txt").write_text("1")
    run_plugin(tasks="topic")
    assert read_topic_predictions() == original_predictions
    assert read_train_calls() == [*INITIAL_TRAIN_CALLS, "train topic 1"]


def test_metadata_change_updates_tables_without_training():
    replace_in_file("code/mine.py", '"Mine", "Doe 2020"', '"Ours", "Doe 2021"')
    run_plugin()
    assert read_train_calls() == INITIAL_TRAIN_CALLS
    assert load_record(TOPIC_RUN).card.citation == "Doe 2021"
    assert "Ours" in Path("out/leaderboard.md").read_text()


def test_scoring_change_rescores_without_checkpoint():
    def read_scores_and_identities():
        """Human ratings refer to `identity`, so rescoring must preserve it."""
        return [
            ((run_directory / SCORES_FILE).read_bytes(), load_record(run_directory).identity)
            for run_directory in (TOPIC_RUN, REPLY_RUN)
        ]

    expected = read_scores_and_identities()
    simulate_source_change("scores", "bench/scoring/metrics.py")
    for run_directory in (TOPIC_RUN, REPLY_RUN):
        (run_directory / CHECKPOINT_FILE).unlink()
        (run_directory / SCORES_FILE).write_bytes(b"stale scores")
    assert get_plan() == {"topic": "rescore", "reply": "rescore"}
    run_plugin()
    assert read_scores_and_identities() == expected
    assert read_train_calls() == INITIAL_TRAIN_CALLS
    assert get_plan() == {}


@pytest.mark.parametrize("stores_replies", [True, False])
def test_committed_reply_run_is_rescored_only_if_its_outputs_have_replies(stores_replies):
    save_record(REPLY_RUN, load_record(REPLY_RUN).model_copy(update={"stores_replies": stores_replies}))
    simulate_source_change("scores", "bench/scoring/metrics.py")
    for run_directory in (TOPIC_RUN, REPLY_RUN):  # A committed run has neither file.
        (run_directory / CHECKPOINT_FILE).unlink()
        (run_directory / PREDICTIONS_FILE).unlink()
    assert get_plan() == {"topic": "rescore"} | ({"reply": "rescore"} if stores_replies else {})


def test_corrupt_outputs_or_inference_change_repeat_only_inference():
    expected = (REPLY_RUN / OUTPUTS_FILE).read_bytes()
    (REPLY_RUN / OUTPUTS_FILE).write_bytes(b"truncated")
    assert get_plan() == {"reply": "repeat inference"}
    simulate_source_change("answers", "bench/inference/batch_inference.py")
    assert get_plan() == {"topic": "repeat inference", "reply": "repeat inference"}
    run_plugin()
    assert (REPLY_RUN / OUTPUTS_FILE).read_bytes() == expected
    assert read_train_calls() == INITIAL_TRAIN_CALLS
    assert get_plan() == {}


def test_builtin_source_change_is_reported_as_cause_of_retraining():
    simulate_source_change("fit", "bench/runs/training.py")
    dry_run_output = get_dry_run_output()
    assert parse_plan(dry_run_output) == RETRAIN_PLAN
    assert "bench/runs/training.py (7 runs)" in dry_run_output
    assert "--keep-stored" in dry_run_output


def test_keep_stored_accepts_builtin_source_change():
    simulate_source_change("fit", "bench/runs/training.py")
    run_plugin(keep_stored=True, seeds=2, tasks="topic")
    assert read_train_calls() == [*INITIAL_TRAIN_CALLS, "train topic 2"]
    assert load_record(TOPIC_RUN).kept == ["bench/runs/training.py"]
    assert get_plan(tasks="topic") == {}


@pytest.mark.parametrize(
    ("path", "old_text", "new_text"), [("code/mine.py", "topic {", "on {"), ("code/train.txt", "1", "2")]
)
def test_keep_stored_retrains_after_plugin_or_input_change(path, old_text, new_text):
    simulate_source_change("fit", "bench/runs/training.py")
    replace_in_file(path, old_text, new_text)
    assert get_plan(keep_stored=True) == RETRAIN_PLAN


def test_rerun_archives_stored_run_and_retrains():
    original_predictions = read_topic_predictions()
    run_plugin(rerun=True, tasks="topic")
    (archived_path,) = Path("out/superseded").glob(f"*/demo/target/topic/mine/default/seed-1/{PREDICTIONS_FILE}")
    assert read_train_calls() == [*INITIAL_TRAIN_CALLS, "train topic 1"]
    assert archived_path.read_bytes() == original_predictions
    assert read_topic_predictions() != original_predictions


def test_rerun_conflicts_with_keep_stored():
    with pytest.raises(BenchError, match="one of the two"):
        run_plugin(rerun=True, keep_stored=True)


def test_retry_after_inference_failure_reuses_trained_model():
    # The first attempt fails. `posix` bypasses the input tracker, so the marker does not make the model stale.
    failure_code = "import posix; assert posix.access('failed', 0) or posix.mkdir('failed')"
    replace_in_file("code/mine.py", "        return np.tile", f"        {failure_code}\n        return np.tile")
    with pytest.raises(BenchError, match="1 of the runs failed"):
        run_plugin(tasks="topic")
    # An unrelated command must not delete the work directory of the failed run.
    run_in_process("copy", "demo", tracks="no-target", out="out")
    run_plugin(tasks="topic")
    assert read_train_calls() == [*INITIAL_TRAIN_CALLS, "train topic 1"]
    assert not Path("out/.work").exists()


def test_missing_baseline_directory_raises_before_training():
    Path("out/baselines.json").write_text('["../deleted"]')
    with pytest.raises(BenchError, match="deleted has no stored runs"):
        run_plugin(seeds=2)
    assert read_train_calls() == INITIAL_TRAIN_CALLS


def test_load_uses_source_embedded_in_checkpoint():
    expected = bench.load("out", "mine").reply({"turns": []})
    replace_in_file("code/mine.py", "topic {", "on {")
    assert bench.load("out", "mine").reply({"turns": []}) == expected
    Path("code/mine.py").unlink()
    assert bench.load("out", "mine").reply({"turns": []}) == expected
