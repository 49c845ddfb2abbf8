"""Tests that a plugin's side effects and failures affect no other run. One command runs all plugins on one worker."""

import sys

import pytest

import bench
from bench import BenchError
from bench.runs.storage.run_store import load_record
from tests.helpers import PATH_GRU_PLUGIN, REPOSITORY_ROOT, run_cli, run_in_process

PLUGIN_TEMPLATE = """
import collections, os, signal, sys
import numpy as np
import bench
{module_code}

class Mine(bench.Model):
    name, deterministic = "{model_name}", True

    def train(self, data):
        self.scores = data.label_counts * 1.0
        {training_code}

    def predict(self, queries):
        return np.tile(self.scores, (len(queries), 1))
"""
SIGNED_SCORE_CODE = "from helper import SIGN", "import lazy; self.scores *= SIGN * lazy.ONE"
PLUGINS = {
    # File path: (model_name, module_code, training_code).
    "positive/model.py": ("positive", *SIGNED_SCORE_CODE),
    "negative/model.py": ("negative", *SIGNED_SCORE_CODE),
    "mutates_data.py": ("mutates-data", "", "data.graph.tails[:] = 0; bench.Query.path = ()"),
    "no_gradients.py": ("no-gradients", "import torch", "torch.set_grad_enabled(False)"),
    "patches_scorer.py": ("patches-scorer", "import bench.scoring.topics as t", "t.CUTOFFS = (); t.pad_ranks = None"),
    "unpicklable.py": ("unpicklable", "", "self.counts = collections.defaultdict(lambda: 0)"),
    "unseeded.py": ("unseeded", "", "self.scores = np.random.default_rng().random(len(self.scores))"),
    "seeded.py": ("seeded", "", "self.scores = np.random.random(len(self.scores))"),
    "declares_weights.py": ("declares-weights", "", "self.weights = []"),
    "raises.py": ("raises", "", "1 / 0"),
    "allocation_error.py": ("allocation-error", "import torch", "raise torch.OutOfMemoryError()"),
    "sys_exit.py": ("sys-exit", "", "sys.exit()"),
    "exit_0.py": ("exit-0", "", "os._exit(0)"),
    "exit_9.py": ("exit-9", "", "os._exit(9)"),
    "killed.py": ("killed", "", "os.kill(os.getpid(), signal.SIGKILL)"),
}
EXPECTED_FAILURE_CAUSES = {
    "raises": "ZeroDivisionError",
    "allocation-error": "Out of memory",
    "sys-exit": "sys.exit()",
    "exit-0": "os._exit",
    "exit-9": "exited with status 9",
    "killed": "memory",
}


def find_run_directory(output_directory, model_name):
    return next(output_directory.glob(f"runs/demo/target/topic/{model_name}/*/seed-1"))


def read_predictions(output_directory, model_name):
    return (find_run_directory(output_directory, model_name) / "predictions.jsonl").read_text()


def parse_failure_summary(stderr):
    """Return the line of each failed run in the summary at the end of `stderr`, by model name."""
    lines = stderr[stderr.index(f"{len(EXPECTED_FAILURE_CAUSES)} of the runs failed") :].splitlines()[1:]
    return {line.split(",")[0].strip(): line for line in lines}


@pytest.fixture(scope="module")
def plugin_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugins")
    for subdirectory, sign in ((directory / "positive", 1), (directory / "negative", -1)):
        subdirectory.mkdir()
        (subdirectory / "helper.py").write_text(f"SIGN = {sign}")
        (subdirectory / "lazy.py").write_text("ONE = 1")
    for relative_path, (model_name, module_code, training_code) in PLUGINS.items():
        source = PLUGIN_TEMPLATE.format(model_name=model_name, module_code=module_code, training_code=training_code)
        (directory / relative_path).write_text(source)
    return directory


@pytest.fixture(scope="module")
def cli_result(plugin_directory):
    """The completed process that ran `ckc` and all `PLUGINS`."""
    arguments = ["--models", "ckc", "--datasets", "demo", "--seeds", 1, "--set", "*.max_steps=20"]
    arguments += ["--device", "cpu", "--jobs", 1, "--out", plugin_directory / "out"]
    for relative_path in PLUGINS:
        arguments += ["--plugin", plugin_directory / relative_path]
    # `python -m` adds the working directory, and so the first plugin's `helper.py`, to `sys.path`.
    return run_cli("run", *arguments, cwd=plugin_directory / "positive")


@pytest.fixture(scope="module")
def output_directory(plugin_directory, cli_result):
    return plugin_directory / "out"


@pytest.fixture(scope="module")
def path_gru_records(tmp_path_factory):
    """The records of `path-gru` with the copy head and training fractions, by variant name."""
    directory = tmp_path_factory.mktemp("variants")
    options = {"seeds": 1, "changes": {"path-gru.max_steps": 10}, "out": directory}
    run_in_process(None, "demo", plugins=PATH_GRU_PLUGIN, copy_head=True, train_share="0.25,1", **options)
    return {path.parent.name: load_record(path) for path in directory.glob("runs/*/*/*/path-gru/*/seed-1")}


def test_plugin_modules_with_same_name_are_isolated(output_directory):
    expected = read_predictions(output_directory, "popular")
    assert read_predictions(output_directory, "positive") == expected
    assert read_predictions(output_directory, "negative") != expected
    positive_model, negative_model = (bench.load(output_directory, name) for name in ("positive", "negative"))
    assert positive_model.next_topics({"turns": []})["score"][0] > 0
    assert negative_model.next_topics({"turns": []})["score"][0] <= 0
    assert "helper" not in sys.modules


def test_plugin_side_effects_do_not_change_other_runs(output_directory, tmp_path):
    run_in_process("ckc", "demo", seeds=1, changes={"*.max_steps": 20}, out=tmp_path)
    for model_name in ("ckc", "copy"):
        for file_name in ("predictions.jsonl", "dialogues.csv.gz"):
            expected = (find_run_directory(tmp_path, model_name) / file_name).read_bytes()
            assert (find_run_directory(output_directory, model_name) / file_name).read_bytes() == expected


def test_unpicklable_model_is_scored_without_checkpoint(output_directory, cli_result):
    assert read_predictions(output_directory, "unpicklable") == read_predictions(output_directory, "popular")
    assert "has no checkpoint" in cli_result.stderr
    with pytest.raises(BenchError, match=r"no checkpoint, since it could not be pickled.*lambda"):
        bench.load(output_directory, "unpicklable")


def test_run_with_failures_prints_other_results_and_exits_with_status_1(cli_result):
    assert cli_result.returncode == 1
    assert "popular" in cli_result.stdout


@pytest.mark.parametrize(("model_name", "expected_cause"), EXPECTED_FAILURE_CAUSES.items())
def test_failure_summary_names_cause(cli_result, model_name, expected_cause):
    assert expected_cause in parse_failure_summary(cli_result.stderr)[model_name]


def test_failure_summary_mentions_memory_only_for_allocation_error_and_sigkill(cli_result):
    lines_by_model = parse_failure_summary(cli_result.stderr)
    actual = {model_name for model_name, line in lines_by_model.items() if "memory" in line}
    assert actual == {"allocation-error", "killed"}


def test_traceback_is_logged_to_file_instead_of_stderr(output_directory, cli_result):
    assert "Traceback" not in cli_result.stderr
    assert "1 / 0" in next(output_directory.glob("failures/*raises*")).read_text()


def test_false_deterministic_flag_is_corrected(output_directory, cli_result):
    expected = {"unseeded": False, "seeded": False, "positive": True}
    actual = {name: load_record(find_run_directory(output_directory, name)).card.deterministic for name in expected}
    assert actual == expected
    assert "unseeded is declared deterministic" in cli_result.stderr


def test_model_with_false_deterministic_flag_has_no_p_value(output_directory):
    significance = bench.write_report(output_directory).significance
    assert significance.query("'unseeded' in a or 'unseeded' in b")["p"].isna().all()
    assert significance["p"].notna().any()


def test_plugin_weights_default_to_undeclared(output_directory):
    expected = {"positive": None, "declares-weights": [], "ckc": []}
    actual = {name: load_record(find_run_directory(output_directory, name)).weights for name in expected}
    assert actual == expected
    assert "not declared" in (output_directory / "leaderboard.md").read_text()


def test_plugin_that_exits_on_import_is_rejected(tmp_path):
    (tmp_path / "script.py").write_text("import sys\nsys.exit(0)\n")
    with pytest.raises(BenchError, match=r"script.py, line 2: SystemExit"):
        bench.list_models(tmp_path / "script.py")


def test_copy_head_and_train_fraction_each_add_one_variant(path_gru_records):
    assert set(path_gru_records) == {"max_steps=10", "copy-head,max_steps=10", "train=0.25,max_steps=10"}


def test_copy_head_variant_lowers_initial_loss(path_gru_records):
    base_record, copy_head_record = path_gru_records["max_steps=10"], path_gru_records["copy-head,max_steps=10"]
    assert copy_head_record.settings == base_record.settings | {"copy_head": True}
    assert copy_head_record.curve[0].loss < base_record.curve[0].loss


def test_train_fraction_variant_preserves_dataset_metadata(path_gru_records):
    record = path_gru_records["train=0.25,max_steps=10"]
    assert record.train_dialogues == 75
    assert record.data == path_gru_records["max_steps=10"].data


def test_run_stopped_by_max_steps_is_not_converged(path_gru_records):
    assert path_gru_records["max_steps=10"].converged is False


def test_export_and_run_accept_dataset_plugin(tmp_path):
    (tmp_path / "scripts").mkdir()
    for index in range(20):
        (tmp_path / "scripts" / f"{index}.txt").write_text(f"ana: hello {index} #tea\nbo: yes #jam\nana: so #egg")
    options = {"plugins": REPOSITORY_ROOT / "examples" / "reader.py", "data_dir": tmp_path}
    assert len(bench.export("scripts", **options)) == 4
    scores = run_in_process("popular", "scripts", out=tmp_path / "out", **options).scores
    assert scores.query("model == 'popular' and metric == 'hit@1'")["mean"].item() == 0.5


def test_speaker_and_path_identify_user_dataset(tmp_path):
    dialogues = [f"{index},ana,hello {index},tea\n{index},bo,yes,jam\n{index},ana,so,egg" for index in range(20)]
    dataset, same_name_dataset = tmp_path / "a" / "chats.csv", tmp_path / "b" / "chats.csv"
    for path, ordered_dialogues in ((dataset, dialogues), (same_name_dataset, dialogues[::-1])):
        path.parent.mkdir()
        path.write_text("\n".join(["dialogue,speaker,text,topics", *ordered_dialogues]))
    queries = bench.export(dataset, tmp_path / "queries.jsonl", speaker="bo")
    assert set(queries["speaker"]) == {"bo"}
    queries.assign(reply="yes").to_json(tmp_path / "replies.jsonl", orient="records", lines=True)
    bench.score(tmp_path / "replies.jsonl", dataset, "mine", tmp_path / "out", speaker="bo")
    for path, speaker in ((dataset, "ana"), (same_name_dataset, "bo")):
        with pytest.raises(BenchError, match="also called chats"):
            run_in_process("copy", path, speaker=speaker, out=tmp_path / "out")
