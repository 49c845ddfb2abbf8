"""Metrics that are added to stored runs reach the tables, `compare` and `check`."""

import bz2
import json
import subprocess
import sys

import pandas as pd
import pytest

import bench
from bench import BenchError
from bench.report.writer import write_tables
from bench.runs.storage.run_store import OUTPUTS_FILE
from tests.helpers import FOLLOWS_PLUGIN, REPOSITORY_ROOT, get_record_mtimes, run_in_process
from tests.report.factories import read_files

METRIC_PLUGIN = REPOSITORY_ROOT / "examples" / "first_is_label.py"


class ReplyLength(bench.Metric):
    name, task, higher_is_better = "words", "reply", False

    def score_turns(self, turns):
        return [len(turn.reply.split()) for turn in turns]


def get_metric_rows(frame, metric):
    return frame[frame.metric == metric].drop(columns="metric").reset_index(drop=True)


def test_plugin_metric_gets_same_intervals_and_tests_as_equivalent_default_metric(output_directory):
    results = bench.write_report(output_directory, plugins=METRIC_PLUGIN)
    for frame in (results.scores, results.significance):
        assert len(get_metric_rows(frame, "first-is-label")) == 3
        pd.testing.assert_frame_equal(get_metric_rows(frame, "first-is-label"), get_metric_rows(frame, "turn_hit@1"))
    assert "first-is-label" in repr(results)
    assert "<button>first-is-label</button>" in results._repr_html_()
    assert bench.check(output_directory, output_directory).code == 0


def test_run_scores_committed_baseline_and_does_not_retrain_for_edited_metric(committed_directory, tmp_path):
    plugin, directory, expected_files = tmp_path / "mine.py", tmp_path / "out", read_files(committed_directory)
    options = {"plugins": plugin, "metrics": "hit@7", "profile": "cpu", "baselines": committed_directory}
    values, mtimes = [], []
    for operator in ("in", "not in"):
        plugin.write_text(FOLLOWS_PLUGIN.read_text() + METRIC_PLUGIN.read_text().replace("] in", f"] {operator}"))
        scores = run_in_process(None, "demo", out=directory, cases=False, **options).scores
        values.append(get_metric_rows(scores, "first-is-label")["mean"])
        mtimes.append(get_record_mtimes(directory))
    assert (values[0] + values[1]).tolist() == pytest.approx([1] * 4)
    assert len(get_metric_rows(scores, "hit@7")) == 4
    assert mtimes[0] == mtimes[1]
    assert read_files(committed_directory) == expected_files


def test_table_computes_reply_metric_from_committed_replies_without_writing(committed_directory, demo_runs):
    expected_files = read_files(committed_directory)
    frame = bench.table(committed_directory, metrics=[ReplyLength, "chrf"], format="dataframe", spread="ci")
    (predictions_path,) = demo_runs.glob("runs/*/*/reply/nearest-reply/*/*/predictions.jsonl")
    lengths = [len(json.loads(line)["reply"].split()) for line in predictions_path.read_text().splitlines()]
    mean, low, high = frame.set_index("row").loc["nearest-reply"].filter(like="words")
    assert mean == pytest.approx(sum(lengths) / len(lengths))
    assert 1 < low < mean < high
    assert "Lower words is better" in bench.table(committed_directory, metrics=ReplyLength)
    assert read_files(committed_directory) == expected_files


def test_stored_reply_that_equals_an_utterance_is_an_index(demo_runs):
    (path,) = demo_runs.glob(f"runs/*/*/reply/nearest-reply/*/*/{OUTPUTS_FILE}")
    assert {type(reply) for reply in json.loads(bz2.decompress(path.read_bytes()))["reply"]} == {int}


def test_rating_sheets_include_committed_replies(output_directory):
    for path in output_directory.glob("runs/**/predictions.jsonl"):
        path.unlink()
    (sheet_path,) = bench.write_sheets(output_directory, 1, 3)
    assert pd.read_excel(sheet_path, engine="calamine")["reply"].str.len().gt(0).tolist() == [True] * 6


@pytest.mark.parametrize("metric", [ReplyLength, "topic_rate"])
def test_compare_tests_reply_metric_and_writes_latex(demo_runs, metric):
    comparison = bench.compare(demo_runs, "nearest-reply", "constant-reply", metric=metric)
    (row,) = comparison.slices.itertuples()
    assert row.low < row.difference < row.high
    assert row.difference == pytest.approx(row.a - row.b)
    assert row.p_holm < 0.05
    is_first_better = (row.difference > 0) == (metric == "topic_rate")
    assert f"{'nearest' if is_first_better else 'constant'}-reply is significantly ahead" in comparison.to_latex()


def test_compare_slices_hit_rate_at_any_cutoff(demo_runs):
    slices = bench.compare(demo_runs, "copy", "popular", metric="hit@10").slices.set_index("slice")
    parts = slices.loc[["In the target", "Outside the target"]]
    assert (parts.a * parts.labels).sum() / parts.labels.sum() == pytest.approx(slices.a["All labels"])


def test_check_compares_baseline_metrics_and_needs_plugin_for_its_metric(tmp_path):
    """The two systems differ only below rank 5, where no default metric but `mrr` can see it."""
    queries, topics = bench.export("demo"), bench.export("demo", split="train").labels.explode().value_counts().index
    baseline, output_directory = tmp_path / "baseline", tmp_path / "out"
    for directory, tail in ((baseline, topics[5:]), (output_directory, topics[:4:-1])):
        predictions = queries.assign(topics=[[*topics[:5], *tail]] * len(queries))
        options = {"metrics": "hit@20", "plugins": METRIC_PLUGIN} if directory == baseline else {}
        bench.score(predictions, "demo", "mine", directory, deterministic=True, **options)
    for plugins, expected in ((METRIC_PLUGIN, ["hit@20"]), (None, ["first-is-label", "hit@20"])):
        result = bench.check(output_directory, baseline, max_drop=0.05, plugins=plugins)
        assert sorted(message.partition(": ")[0].rpartition(" ")[2] for message in result.messages) == expected


def test_external_ranking_keeps_unknown_topics_positions_and_its_depth(tmp_path):
    queries = bench.export("demo")
    predictions = queries.assign(topics=[["unlisted", *target, *"abcdef"][:6] for target in queries.target])
    options = {"metrics": "hit@6,hit@7", "plugins": METRIC_PLUGIN, "deterministic": True}
    scores = bench.score(predictions, "demo", "mine", tmp_path, **options).scores.set_index("metric")["mean"]
    assert scores["first-is-label"] == 0 < scores["hit@6"]
    assert "hit@7" not in scores
    outputs = bench.load_outputs(tmp_path, "mine")
    assert outputs["rank"].isna().any()
    assert (outputs["rank"] <= 3).mean() == pytest.approx(scores["hit@3"], abs=1e-6)


@pytest.mark.parametrize(
    ("attributes", "expected_message"),
    [
        ({"score_turns": lambda self, turns: [1]}, "returned the shape"),
        ({"score_turns": lambda self, turns: [float("inf")] * len(turns)}, "returned infinity"),
        ({"score_turns": lambda self, turns: 1 / 0}, r"test_added_metrics.py, line \d+\): ZeroDivisionError"),
        ({"score_turns": lambda self, turns: turns[0].ranking[:10]}, "use turn.ranks"),
        ({"name": "hit@2"}, "built in"),
        ({"task": "replies"}, "Use topic or reply"),
    ],
)
def test_invalid_metric_raises_bench_error(demo_runs, attributes, expected_message):
    with pytest.raises(BenchError, match=expected_message):
        bench.table(demo_runs, metrics=type("Invalid", (ReplyLength,), attributes))


def test_damaged_metric_file_names_its_path(output_directory):
    (output_directory / "metrics").mkdir()
    (output_directory / "metrics" / "chrf.json.gz").write_text("text")
    with pytest.raises(BenchError, match=r"chrf.json.gz is damaged"):
        write_tables(output_directory)


def test_table_compare_and_check_commands_do_not_import_torch(demo_runs):
    commands = [
        ["table", "--metrics", "ndcg@10,train_seconds", "--spread", "sd", "--mine", "copy", "--name", "copy=Mine"],
        ["compare", "copy", "popular", "--format", "latex"],
        ["check", "--baseline", str(demo_runs)],
    ]
    script = f"""
import sys
from bench.cli.main import app
for name, *arguments in {commands!r}:
    app([name, {str(demo_runs)!r}, *arguments], standalone_mode=False)
assert "torch" not in sys.modules
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=REPOSITORY_ROOT)
    assert process.returncode == 0, process.stderr
    assert all(text in process.stdout for text in ("\nMine & ", "\nOutside the target & ", "within tolerance"))
