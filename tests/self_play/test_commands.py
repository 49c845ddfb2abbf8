"""Tests of self-play, test samples and chat through the public API and the CLI."""

import json
import shutil

import pytest

import bench
from bench import BenchError
from bench.cli.chat import Chat
from bench.runs.storage.run_store import load_record, load_run
from tests.helpers import REPOSITORY_ROOT, run_cli, run_in_process

PLUGIN_PATH = REPOSITORY_ROOT / "tests" / "self_play" / "fake_plugin.py"
MODEL_NAME = "target-aware"


def run_plugin(output_directory, **options):
    return run_in_process(MODEL_NAME, "route", plugins=PLUGIN_PATH, profile="cpu", out=output_directory, **options)


def get_run_directory(output_directory, task, model_name=MODEL_NAME):
    return output_directory / "runs" / "route" / "target" / task / model_name / "default" / "seed-1"


def run_on_sample(output_directory, sample_size):
    run_plugin(output_directory, test_dialogues=sample_size)
    return load_run(get_run_directory(output_directory, "topic"))


@pytest.fixture(scope="module")
def self_play_run(tmp_path_factory):
    """The output directory and the results of self-play on both tracks."""
    directory = tmp_path_factory.mktemp("self-play")
    return directory, run_plugin(directory, tasks="self-play", tracks="target,no-target")


@pytest.fixture(scope="module")
def output_directory(self_play_run):
    return self_play_run[0]


@pytest.fixture(scope="module")
def sampled_run(tmp_path_factory):
    """The output directory and the stored topic run for a sample of 5 test dialogues."""
    directory = tmp_path_factory.mktemp("sample")
    return directory, run_on_sample(directory, 5)


def test_self_play_scores_plugin_and_baselines(self_play_run):
    _, results = self_play_run
    means = results.scores.set_index(["track", "model", "metric"])["mean"].sort_index()
    assert means["target", MODEL_NAME, "success"] == 1
    assert means["no-target", "blurt", "far_success"] == 1
    assert means["target", "nearest-reply", "success"] < 0.5


def test_self_play_reuses_model_of_reply_run(output_directory):
    run_directory = get_run_directory(output_directory, "self-play")
    expected = load_record(get_run_directory(output_directory, "reply")).cost.train_seconds
    assert load_record(run_directory).cost.train_seconds == expected
    assert not (run_directory / "checkpoint.zip").exists()


def test_self_play_records_tagger_agreement(output_directory):
    assert load_record(get_run_directory(output_directory, "self-play")).tagger["turns"] == 1


def test_successful_transcript_ends_with_target(output_directory):
    predictions_path = get_run_directory(output_directory, "self-play") / "predictions.jsonl"
    transcript = json.loads(predictions_path.read_text().splitlines()[0])
    assert transcript["turns"][-1]["topics"] == [transcript["target"]]
    assert transcript["cues"][-1] == transcript["target"]


def test_self_play_run_is_rescored_without_transcripts(output_directory, tmp_path):
    copied_directory = shutil.copytree(output_directory, tmp_path / "out")
    run_directory = get_run_directory(copied_directory, "self-play")
    scores_path, predictions_path = run_directory / "dialogues.csv.gz", run_directory / "predictions.jsonl"
    expected = scores_path.read_bytes()
    scores_path.unlink()
    predictions_path.unlink()  # A committed run has no transcripts.
    run_plugin(copied_directory, tasks="self-play")
    assert scores_path.read_bytes() == expected
    assert not predictions_path.exists()


def test_stored_run_is_reused_when_sample_size_changes(sampled_run, tmp_path, capsys):
    sample_directory, sample_run = sampled_run
    directory = shutil.copytree(sample_directory, tmp_path / "out")
    full_run = run_on_sample(directory, 30)
    assert sample_run.record.test_dialogues == 5
    assert full_run.record.test_dialogues is None
    assert "repeat inference on route" in capsys.readouterr().err
    is_sampled = sample_run.scores["turns"] > 0
    assert is_sampled.sum() == 5
    assert sample_run.scores["hit@1"][is_sampled].equals(full_run.scores["hit@1"][is_sampled])
    assert run_on_sample(directory, 5).record == full_run.record


def test_export_and_score_use_same_sample_as_run(sampled_run, tmp_path):
    sample_directory, sample_run = sampled_run
    directory = shutil.copytree(sample_directory, tmp_path / "out")
    queries = bench.export("route", plugins=PLUGIN_PATH, test_dialogues=5)
    assert len(queries) == sample_run.scores["turns"].sum()
    predictions_path = tmp_path / "predictions.jsonl"
    queries.assign(topics=queries["target"]).to_json(predictions_path, orient="records", lines=True)
    with pytest.raises(BenchError, match="--test-dialogues"):
        bench.score(predictions_path, "route", "mine", directory, plugins=PLUGIN_PATH)
    bench.score(predictions_path, "route", "mine", directory, plugins=PLUGIN_PATH, test_dialogues=5)
    assert load_run(get_run_directory(directory, "topic", "mine")).scores["turns"].equals(sample_run.scores["turns"])


def test_loaded_model_reproduces_stored_predictions(output_directory):
    model = bench.load(output_directory, MODEL_NAME, track="target")
    lines = (get_run_directory(output_directory, "reply") / "predictions.jsonl").read_text().splitlines()
    queries = bench.export("route", plugins=PLUGIN_PATH).to_dict("records")
    for query, expected in zip(queries, map(json.loads, lines), strict=True):
        assert model.reply(query) == expected["reply"]
        assert list(model.next_topics(query)["topic"]) == expected["topics"][:5]


def test_chat_prints_topics_and_target_status(output_directory):
    stdin = "we are in dent\n/target nowhere\n\ngo on\n/target arden\n/new\nwe are in brill\n/quit\nignored\n"
    result = run_cli("chat", output_directory, MODEL_NAME, "--track", "target", "--target", "Frome", input=stdin)
    assert result.returncode == 0
    assert f"'frome', and {MODEL_NAME} receives it" in result.stdout
    assert "your topics: dent; chosen topic: elland" in result.stdout
    assert result.stdout.count("is reached") == 2
    reply_lines = [line for line in result.stdout.splitlines() if line.startswith(f"{MODEL_NAME}>")]
    assert [line.split()[-1] for line in reply_lines] == ["elland", "frome", "arden"]
    assert "The nearest are" in result.stderr
    assert "Traceback" not in result.stderr


def test_chat_uses_speaker_names_of_dataset(output_directory):
    chat = Chat(bench.load(output_directory, MODEL_NAME, track="no-target"), [])
    assert (chat.user, chat.bot) == ("user", "guide")


def test_model_trained_without_targets_is_steered(output_directory):
    model = bench.load(output_directory, MODEL_NAME, track="no-target")
    assert "is steered to 'hythe'" in Chat(model, []).set_target("hythe")
    turns = [{"speaker": "user", "text": "we are in dent"}]
    assert len({model.reply({"turns": turns, "target": [topic]}) for topic in model.topics}) > 2


def test_chat_reports_model_that_cannot_be_steered(output_directory):
    model = bench.load(output_directory, "constant-reply", track="no-target")
    assert "cannot be steered" in Chat(model, []).set_target("hythe")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partner": "sgta", "tasks": "self-play"}, "cannot be the partner"),
        ({"partner": "llm"}, "Add --tasks self-play"),
        ({"changes": {"partner.model": "x"}}, "Name one with --partner"),
        ({"partner": "llm-api", "tasks": "self-play"}, "--set partner.base_url="),
        ({"test_dialogues": 0}, "at least 1"),
    ],
)
def test_run_rejects_invalid_partner_or_sample_size_before_training(tmp_path, options, message):
    with pytest.raises(BenchError, match=message):
        run_plugin(tmp_path, **options)
    assert not (tmp_path / "runs").exists()
