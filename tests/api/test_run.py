"""End-to-end tests of `bench.run`, and of the commands that read its output directory."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import bench
from bench import BenchError
from bench.testing import ModelSuite
from examples.follows import Follows
from examples.path_gru import PathGru
from tests.helpers import (
    FOLLOWS_PLUGIN,
    PATH_GRU_PLUGIN,
    REPOSITORY_ROOT,
    build_command,
    get_record_mtimes,
    read_output_files,
    run_cli,
    run_in_process,
)

TOPIC_RUNS = "runs/demo/target/topic"
CONVERSATION = {"turns": [{"speaker": "user", "text": "hello there"}]}


class TestFollowsExample(ModelSuite):
    model = Follows


class TestPathGruExample(ModelSuite):
    model = PathGru


@pytest.fixture(scope="module")
def cli_run(tmp_path_factory):
    """The output directory and the completed process of one `run` command with the example plugins."""
    directory = tmp_path_factory.mktemp("run") / "结果 out"
    arguments = [
        "--datasets",
        "DEMO",
        "--plugin",
        FOLLOWS_PLUGIN,
        "--plugin",
        PATH_GRU_PLUGIN,
        "--tasks",
        "topic,reply",
    ]
    arguments += ["--ablations", "--sweep", "path-gru.width=8,64", "--set", "path-gru.dropout=0"]
    result = run_cli("run", *arguments, "--device", "cpu", "--out", directory)
    assert result.returncode == 0, result.stderr
    return directory, result


@pytest.fixture(scope="module")
def shared_directory(cli_run):
    """The output directory of `cli_run`, which tests must not modify."""
    return cli_run[0]


@pytest.fixture
def output_directory(shared_directory, tmp_path):
    """A copy of `shared_directory` that a test may modify."""
    return shutil.copytree(shared_directory, tmp_path / "out")


def test_run_prints_leaderboard(cli_run):
    _, result = cli_run
    for expected in ("path-gru", "follows", "copy", "popular", "synthetic"):
        assert expected in result.stdout


def test_run_stores_every_variant_and_seed(shared_directory):
    variants = ("default", "dropout=0.0", "last-topic-only", "width=8")
    deterministic_models = ("follows", "copy", "persona-copy", "popular", "constant-reply", "nearest-reply")
    expected = {f"path-gru/{variant}/seed-{seed}" for variant in variants for seed in (1, 2)}
    expected |= {f"{model_name}/default/seed-1" for model_name in deterministic_models}
    assert set(get_record_mtimes(shared_directory)) == expected


def test_run_writes_ablation_table_and_report(shared_directory):
    assert "last-topic-only" in (shared_directory / "ablations.md").read_text()
    assert (shared_directory / "report.html").exists()


def test_run_record_has_settings_curve_and_memory_usage(shared_directory):
    record = json.loads((shared_directory / TOPIC_RUNS / "path-gru/width=8/seed-2/run.json").read_text())
    assert record["settings"]["width"] == 8
    assert record["curve"]
    assert record["cost"]["memory_mb"] > 0


def test_output_directory_passes_check_against_itself(shared_directory):
    assert bench.check(shared_directory, shared_directory).code == 0


def test_repeated_run_recomputes_only_missing_and_corrupt_runs(output_directory):
    original_mtimes, expected = get_record_mtimes(output_directory), read_output_files(output_directory)
    shutil.rmtree(output_directory / TOPIC_RUNS / "path-gru/default/seed-2")
    (output_directory / TOPIC_RUNS / "copy/default/seed-1/dialogues.csv.gz").write_bytes(b"truncated")
    run_in_process("Path-GRU", "demo", plugins=PATH_GRU_PLUGIN, out=output_directory)
    recomputed = {run for run, mtime in get_record_mtimes(output_directory).items() if mtime != original_mtimes[run]}
    assert recomputed == {"path-gru/default/seed-2", "copy/default/seed-1"}
    assert read_output_files(output_directory) == expected


def test_imported_module_edit_archives_runs_until_reverted(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import bench, numpy\nimport my_sign\n"
        "class Mine(bench.Model):\n"
        "    name = 'mine'\n"
        "    def train(self, data): self.scores = my_sign.SIGN * data.label_counts\n"
        "    def predict(self, queries): return numpy.tile(self.scores, (len(queries), 1))\n"
    )

    def run_with_sign(sign, seed_count):
        """Return the mean and the seed count of Hit@5."""
        (tmp_path / "my_sign.py").write_text(f"SIGN = {sign}\n")
        results = run_in_process(None, "demo", plugins=tmp_path / "mine.py", seeds=seed_count, out=tmp_path / "out")
        return results.scores.query("model == 'mine' and metric == 'hit@5'")[["mean", "seeds"]].iloc[0].to_dict()

    original_score = run_with_sign(1, seed_count=2)
    original_mtimes = get_record_mtimes(tmp_path / "out")
    edited_score = run_with_sign(-1, seed_count=1)
    assert edited_score["mean"] < original_score["mean"]
    assert edited_score["seeds"] == 1  # The stale second seed is excluded from the mean.
    assert run_with_sign(1, seed_count=2) == original_score
    assert get_record_mtimes(tmp_path / "out") == original_mtimes


def test_changed_dataset_reruns_supported_models_and_skips_others(tmp_path, capsys):
    def run_with_topics(topics):
        """Return each model's Hit@1 on a dataset in which every dialogue has the sequence `topics`."""
        turns = [{"speaker": "ab"[index % 2], "text": topic, "topics": topic} for index, topic in enumerate(topics)]
        lines = [json.dumps({"id": index, "turns": [turns[0] | {"text": index}, *turns[1:]]}) for index in range(20)]
        (tmp_path / "chats.jsonl").write_text("\n".join(lines))
        scores = run_in_process("ckc", tmp_path / "chats.jsonl", tracks="target,no-target", out=tmp_path).scores
        return scores.query("metric == 'hit@1'").set_index("model")["mean"].to_dict()

    assert run_with_topics(["tea", "tea", "tea"]) == {"copy": 1, "popular": 1}
    assert run_with_topics(["tea", "jam", "egg"]) == {"copy": 0, "popular": 0.5}
    stderr = capsys.readouterr().err
    assert "Skipped ckc on chats: the data has no graph" in stderr
    assert "has no target" in stderr


def test_full_disk_preserves_finished_runs(output_directory):
    expected = read_output_files(output_directory)
    shutil.rmtree(output_directory / TOPIC_RUNS / "path-gru/default/seed-2")
    arguments = build_command(
        "run", "--datasets", "demo", "--plugin", PATH_GRU_PLUGIN, "--out", output_directory, "--device", "cpu"
    )
    # A file size limit makes writes fail as they do on a full disk.
    result = subprocess.run(["sh", "-c", 'ulimit -f 4; exec "$@"', "-", *arguments], capture_output=True, text=True)
    assert result.returncode == 1
    assert "File too large" in result.stderr
    assert "Traceback" not in result.stderr
    run_in_process(None, "demo", plugins=PATH_GRU_PLUGIN, out=output_directory)
    assert read_output_files(output_directory) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": "poplar"}, "Did you mean 'popular'"),
        ({"changes": {"path-gru.widht": 8}}, "Did you mean 'width'"),
        ({"changes": {"path-gru.batch_size": "0"}}, "path-gru.batch_size=0.*greater than 0"),
        ({"changes": {"width": 8}}, "names no model"),
        ({"changes": {"sgta.width": 8}}, "not being run"),
        ({"sweep": {"path-gru.width": ["wide"]}}, "valid integer"),
        ({"models": "constant-reply"}, "only the reply task"),
        ({"datasets": "dmo"}, "Did you mean 'demo'"),
        ({"datasets": "no/such/directory"}, "does not exist"),
        ({"datasets": "tgredial-mini"}, "valid_resp.pkl"),
        ({"tracks": "targets"}, "Did you mean 'target'"),
        ({"profile": "fast"}, "Unknown profile"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"seeds": 0}, "at least 1"),
        ({"baselines": "missing"}, "no stored runs"),
        ({"plugins": REPOSITORY_ROOT / "tests" / "helpers.py"}, "has no model"),
        ({"plugins": REPOSITORY_ROOT / "run_all.sh"}, r"run_all.sh, line \d+: SyntaxError"),
    ],
)
def test_run_rejects_invalid_option_before_training(tmp_path, options, message):
    defaults = {"datasets": "demo", "plugins": PATH_GRU_PLUGIN, "out": tmp_path, "data_dir": tmp_path, "offline": True}
    with pytest.raises(BenchError, match=message):
        run_in_process(**defaults | options)
    assert not (tmp_path / "runs").exists()


def test_run_falls_back_to_demo_without_real_data(output_directory, tmp_path, capsys):
    results = run_in_process("copy", out=output_directory, data_dir=tmp_path / "empty", offline=True)
    assert set(results.scores["dataset"]) == {"demo"}
    assert "No real dataset is available" in capsys.readouterr().err


def test_run_rejects_preview_and_full_data_in_one_directory(tmp_path):
    turns = [{"speaker": speaker, "text": "tea", "topics": "tea"} for speaker in "ab"]
    lines = [json.dumps({"turns": [turns[0] | {"text": index}, turns[1]]}) for index in range(600)]
    (tmp_path / "chats.jsonl").write_text("\n".join(lines))
    run_in_process("copy", tmp_path / "chats.jsonl", profile="quick", out=tmp_path)
    with pytest.raises(BenchError, match=r"cannot be ranked with yours\. Add --profile quick"):
        run_in_process("copy", tmp_path / "chats.jsonl", profile="cpu", out=tmp_path)


def test_loaded_model_ranks_topics_for_new_conversation(shared_directory):
    model = bench.load(shared_directory, "path-gru")
    target = model.topics[3]
    ranking = model.next_topics(CONVERSATION | {"target": target}, count=4)
    assert len(ranking) == 4
    assert ranking["score"].is_monotonic_decreasing
    assert target in set(ranking["topic"])


def test_loaded_model_replies_to_new_conversation(shared_directory):
    assert bench.load(shared_directory, "nearest-reply").reply(CONVERSATION)


def test_loaded_topic_model_rejects_reply_request(shared_directory):
    model = bench.load(shared_directory, "path-gru")
    with pytest.raises(BenchError, match="topics only"):
        model.reply(CONVERSATION)


def test_load_rejects_ambiguous_run(shared_directory):
    with pytest.raises(BenchError, match="several such runs"):
        bench.load(shared_directory)


def test_load_rejects_corrupt_checkpoint(output_directory):
    checkpoint_path = output_directory / TOPIC_RUNS / "path-gru/default/seed-1/checkpoint.zip"
    content = bytearray(checkpoint_path.read_bytes())
    content[len(content) // 2] ^= 1
    checkpoint_path.write_bytes(content)
    with pytest.raises(BenchError, match="is damaged"):
        bench.load(checkpoint_path.parent)


@pytest.mark.parametrize("subcommand", ["--help", "list", "report", "check"])
def test_subcommand_does_not_import_torch(subcommand, output_directory):
    arguments = {"report": [output_directory], "check": [output_directory, "--baseline", output_directory]}
    argv = [sys.executable, "-X", "importtime", *build_command(subcommand, *arguments.get(subcommand, []))[1:]]
    result = subprocess.run(
        argv, capture_output=True, text=True, cwd=REPOSITORY_ROOT, env=os.environ | {"BENCH_DATA": "none"}
    )
    assert result.returncode == 0
    assert " typer" in result.stderr
    assert " torch\n" not in result.stderr


@pytest.fixture(scope="module")
def real_data_run(tmp_path_factory):
    """The output directory and the results of the trivial baselines on `tgredial-mini`."""
    directory = tmp_path_factory.mktemp("real-data")
    options = {"tracks": "target,no-target", "profile": "cpu", "offline": True}
    return directory, run_in_process("copy", "tgredial-mini", out=directory, **options)


@pytest.mark.real_data
def test_copy_baseline_matches_expected_scores_on_real_data(real_data_run):
    _, results = real_data_run
    means = results.scores.query("model == 'copy'").set_index(["track", "metric"])["mean"].round(3)
    assert [means["target", metric] for metric in ("hit@1", "hit@3", "ceiling@1")] == [0.516, 0.714, 0.806]
    assert [means["no-target", metric] for metric in ("hit@1", "hit@3")] == [0.221, 0.380]


@pytest.mark.real_data
def test_audit_rescores_runs_that_have_predictions(real_data_run, tmp_path, capsys):
    directory = shutil.copytree(real_data_run[0], tmp_path / "out")
    (directory / "runs/tgredial-mini/target/topic/popular/default/seed-1/predictions.jsonl").unlink()
    _, protocol_scores = bench.audit(directory, offline=True)
    assert "1 run: popular seed 1" in " ".join(capsys.readouterr().err.split())
    actual = protocol_scores.query("track == 'target' and model == 'copy' and metric == 'hit@1'").round(3)
    assert actual[["ours", "by turn", "by slot"]].values.tolist() == [[0.516, 0.640, 0.710]]
