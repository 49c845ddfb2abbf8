"""Tests of `bench.export` and `bench.score`."""

import json
import math
from itertools import permutations

import pytest
from typer.testing import CliRunner

import bench
from bench import BenchError
from bench.cli.main import app
from bench.runs.storage.predictions import read_predictions
from tests.helpers import get_record_mtimes, run_in_process

FULL_WIDTH_OFFSET = 0xFEE0


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def map_topics(predictions, transform):
    return [prediction | {"topics": transform(prediction["topics"])} for prediction in predictions]


def score_file(path, output_directory, dataset="demo", **options):
    """Score the predictions in `path`, and return the mean of each metric."""
    scores = bench.score(path, dataset, "mine", output_directory, **options).scores
    return scores[scores["model"] == "mine"].set_index("metric")["mean"].to_dict()


def write_constant_predictions(directory, dataset, topics, **export_options):
    """Write a file that predicts `topics` for every exported query of `dataset`, and return its path."""
    query_ids = bench.export(dataset, **export_options)["id"]
    return write_jsonl(directory / "predictions.jsonl", [{"id": query_id, "topics": topics} for query_id in query_ids])


@pytest.fixture(scope="module")
def queries():
    return bench.export("demo").to_dict("records")


@pytest.fixture
def predictions(queries):
    return [{"id": query["id"], "topics": query["target"], "reply": "yes"} for query in queries]


@pytest.fixture(scope="module")
def ranked_predictions(queries):
    """Five topics per query: those of its target, then those of its path, then other topics as padding."""
    padding_topics = sorted({topic for query in queries for topic in query["path"]})
    return [
        {"id": query["id"], "topics": list(dict.fromkeys(query["target"] + query["path"] + padding_topics))[:5]}
        for query in queries
    ]


@pytest.fixture
def numeric_dataset(tmp_path):
    """A dataset in which each split has the dialogue id 0, and both topic names are numbers."""
    for split in ("train", "valid", "test"):
        turns = [
            {"speaker": "a", "text": f"{split} text about {topic}", "topics": [topic], "target": [7]}
            for topic in (8, 7, 8)
        ]
        write_jsonl(tmp_path / f"{split}.jsonl", [{"id": 0, "turns": turns}])
    return tmp_path


@pytest.mark.parametrize(
    "dataset", ["demo", pytest.param("tgredial-mini", marks=[pytest.mark.real_data, pytest.mark.slow])]
)
def test_score_reproduces_metrics_of_builtin_models(dataset, tmp_path):
    baseline_directory, output_directory = tmp_path / "baseline", tmp_path / "out"
    options = {"profile": "quick", "offline": True}
    run_in_process("copy", dataset, tasks="topic,reply", out=baseline_directory, **options)
    original_mtimes = get_record_mtimes(baseline_directory)
    topic_predictions, reply_predictions = (
        read_jsonl(next(baseline_directory.glob(f"runs/**/{model_name}/**/predictions.jsonl")))
        for model_name in ("copy", "nearest-reply")
    )
    topics_by_id = {prediction["id"]: prediction["topics"] for prediction in topic_predictions}
    replies_by_id = {prediction["id"]: prediction["reply"] for prediction in reply_predictions}
    query_ids = bench.export(dataset, **options)["id"].tolist()
    assert list(replies_by_id) == [query_id for query_id in query_ids if query_id in replies_by_id]

    path = write_jsonl(
        tmp_path / "predictions.jsonl",
        [
            {"id": query_id, "topics": topics_by_id.get(query_id), "reply": replies_by_id.get(query_id)}
            for query_id in query_ids
        ],
    )
    results = bench.score(
        path, dataset, "Mine", output_directory, deterministic=True, baselines=baseline_directory, **options
    )
    means = results.scores.set_index(["model", "metric"])["mean"]
    for metric in ("hit@1", "hit@3", "hit@5"):
        assert means["mine", metric] == means["copy", metric]
    for metric in ("bleu-1", "bleu-2", "distinct-2"):
        assert means["mine", metric] == means["nearest-reply", metric]
    assert {"mine", "popular"} <= {*results.significance["a"], *results.significance["b"]}
    assert "unverified" in (output_directory / "leaderboard.md").read_text()
    assert get_record_mtimes(baseline_directory) == original_mtimes


def test_export_writes_test_queries_without_ground_truth(tmp_path):
    path = tmp_path / "queries.jsonl"
    result = CliRunner().invoke(app, ["export", "--dataset", "demo", "--track", "no-target", "--out", str(path)])
    assert result.exit_code == 0
    exported_queries = read_jsonl(path)
    assert not any(query["target"] or "labels" in query or "reference" in query for query in exported_queries)
    topic_names = set((tmp_path / "queries.topics.txt").read_text().split())
    assert {topic for query in exported_queries for topic in query["path"]} <= topic_names


def test_export_includes_labels_for_train_split():
    assert bench.export("demo", split="train")["labels"].map(len).sum() > 0


def test_score_averages_files_as_seeds_with_unknown_topics_as_misses(predictions, tmp_path, capsys):
    paths = [
        write_jsonl(tmp_path / "1.jsonl", predictions),
        write_jsonl(tmp_path / "2.jsonl", map_topics(predictions, lambda topics: ["zzz", *topics])),
    ]
    two_seed_scores = bench.score(paths, "demo", "mine", tmp_path).scores.set_index("metric")
    assert f"{len(predictions)} times: 1 topic: zzz" in capsys.readouterr().err
    one_seed_scores = bench.score(paths[:1], "demo", "mine", tmp_path).scores.set_index("metric")
    assert two_seed_scores.loc["hit@1", "seeds"] == 2
    assert one_seed_scores.loc["hit@1", "seeds"] == 1
    assert two_seed_scores.loc["hit@1", "mean"] == pytest.approx(one_seed_scores.loc["hit@1", "mean"] / 2, abs=1e-5)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda lines: lines[5:], r"is missing 'topics' for \d ids: \S+:\d"),
        (lambda lines: [*lines, lines[0]], r"repeats 1 id: \S+ \(line \d+\)"),
        (lambda lines: [*lines, {"id": 7, "reply": ""}], "1 unknown id: 7"),
        (lambda lines: [{"id": line["id"]} for line in lines], "neither"),
        (lambda lines: [lines[0] | {"topics": {"a": 1}}], "line 1: field 'topics'"),
    ],
)
def test_score_stores_nothing_if_one_file_is_invalid(predictions, tmp_path, transform, message):
    paths = [
        write_jsonl(tmp_path / "valid.jsonl", predictions),
        write_jsonl(tmp_path / "invalid.jsonl", transform(predictions)),
    ]
    with pytest.raises(BenchError, match=message):
        bench.score(paths, "demo", "mine", tmp_path)
    assert not get_record_mtimes(tmp_path)


@pytest.mark.parametrize(("system_name", "message"), [(" ", "printable"), ("Copy", "built-in")])
def test_score_rejects_invalid_system_name(predictions, tmp_path, system_name, message):
    with pytest.raises(BenchError, match=message):
        bench.score(write_jsonl(tmp_path / "predictions.jsonl", predictions), "demo", system_name, tmp_path)


def test_score_rejects_duplicate_files(predictions, tmp_path):
    with pytest.raises(BenchError, match="not two seeds"):
        bench.score([write_jsonl(tmp_path / "predictions.jsonl", predictions)] * 2, "demo", "mine", tmp_path)


def test_score_ignores_topic_spelling_and_query_fields(queries, ranked_predictions, tmp_path):
    def vary_spelling(topics):
        first_topic, second_topic, *other_topics = topics
        full_width_topic = "".join(chr(ord(character) + FULL_WIDTH_OFFSET) for character in second_topic)
        padded_topics = [f"{topic.title()}\u00a0" for topic in other_topics]
        return [first_topic.upper(), f" {first_topic}", full_width_topic, *padded_topics]

    expected = score_file(write_jsonl(tmp_path / "canonical.jsonl", ranked_predictions), tmp_path / "a")
    assert 0 < expected["hit@1"] < expected["hit@3"] < expected["hit@5"]
    # pandas writes NaN for the topics of a query that belongs only to the reply task.
    lines = [
        query | prediction | ({} if "topic" in query["tasks"] else {"topics": math.nan})
        for query, prediction in zip(queries, map_topics(ranked_predictions, vary_spelling), strict=True)
    ]
    assert score_file(write_jsonl(tmp_path / "varied.jsonl", lines), tmp_path / "b") == expected


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda lines: map_topics(lines, lambda topics: [12, 3, 30]), "numbers in 'topics', such as 12"),
        (lambda lines: map_topics(lines, lambda topics: [0.75, 1e-9]), "numbers in 'topics'"),
        (lambda lines: map_topics(lines, ", ".join), "several topics in one string"),
        (lambda lines: map_topics(lines, lambda topics: ["|".join(topics)]), "several topics in one string"),
        (lambda lines: map_topics(lines, str), "several topics in one string"),
        (lambda lines: map_topics(lines, " ".join), "nothing from the topic list.*JSON list"),
        (lambda lines: map_topics(lines, lambda topics: []), "no topic in any line"),
        (lambda lines: map_topics(lines, lambda topics: [*topics, math.nan]), "NaN or Infinity in 'topics'"),
        (lambda lines: [line | {"reply": math.nan} for line in lines], "NaN or Infinity in 'reply'"),
        (
            lambda lines: [line | {"reply": "yes" if index else math.inf} for index, line in enumerate(lines)],
            "'reply' for 1 id",
        ),
    ],
)
def test_score_rejects_malformed_values_instead_of_counting_misses(ranked_predictions, tmp_path, transform, message):
    with pytest.raises(BenchError, match=message):
        score_file(write_jsonl(tmp_path / "predictions.jsonl", transform(ranked_predictions)), tmp_path)
    assert not get_record_mtimes(tmp_path)


def test_score_warns_about_misspelled_key(ranked_predictions, tmp_path, capsys):
    lines = [prediction | {"Replies": "yes"} for prediction in ranked_predictions]
    score_file(write_jsonl(tmp_path / "predictions.jsonl", lines), tmp_path)
    assert "'Replies' is not read" in capsys.readouterr().err


@pytest.mark.parametrize(("length", "expected_cutoffs"), [(1, {"1"}), (4, {"1", "3"})])
def test_score_omits_cutoffs_above_ranking_length(ranked_predictions, tmp_path, capsys, length, expected_cutoffs):
    full_path = write_jsonl(tmp_path / "full.jsonl", ranked_predictions)
    full_means = bench.score(full_path, "demo", "full", tmp_path, deterministic=True).scores.set_index("metric")["mean"]
    lines = [ranked_predictions[0], *map_topics(ranked_predictions[1:], lambda topics: topics[:length] * 5)]
    actual = score_file(write_jsonl(tmp_path / "truncated.jsonl", lines), tmp_path, deterministic=True)
    assert {metric[-1] for metric in actual if "hit@" in metric} == expected_cutoffs
    assert "mrr" not in actual
    assert actual == {metric: full_means[metric] for metric in actual}
    assert f"have {length} topic(s)" in capsys.readouterr().err


def test_score_rejects_queries_of_other_track_or_split(numeric_dataset, tmp_path):
    output_directory = tmp_path / "out"
    for dataset, topics in ("demo", ["honey"]), (numeric_dataset, [7, 8]):
        for export_track, score_track in permutations(["target", "no-target"]):
            path = write_constant_predictions(tmp_path, dataset, topics, track=export_track)
            with pytest.raises(BenchError, match=f"queries of the {export_track} track.*--track {export_track}"):
                score_file(path, output_directory, dataset, track=score_track)
        path = write_constant_predictions(tmp_path, dataset, topics, split="valid")
        with pytest.raises(BenchError, match=r"line 1: .* of the valid split"):
            score_file(path, output_directory, dataset)
    assert not get_record_mtimes(output_directory)


def test_score_rejects_id_with_ambiguous_split(numeric_dataset, tmp_path):
    path = write_jsonl(tmp_path / "predictions.jsonl", [{"id": "0:1", "topics": [7]}])
    with pytest.raises(BenchError, match=r"does not say which split.*no-target/test/0:1"):
        score_file(path, tmp_path / "out", numeric_dataset)
    assert not get_record_mtimes(tmp_path / "out")


def test_score_accepts_complete_ranking_of_numeric_topics(numeric_dataset, tmp_path):
    path = write_constant_predictions(tmp_path, numeric_dataset, [7, 8], track="target")
    means = score_file(path, tmp_path / "out", numeric_dataset, track="target")
    assert means["hit@1"] == 0.5
    assert means["hit@5"] == 1  # A ranking of all topics suffices for every cutoff.


def test_stored_predictions_are_scored_only_on_their_track(tmp_path):
    path = write_constant_predictions(tmp_path, "demo", ["honey"], track="no-target")
    expected = score_file(path, tmp_path / "a", track="no-target")
    stored_path = next(tmp_path.glob("a/runs/**/predictions.jsonl"))
    assert score_file(stored_path, tmp_path / "b", track="no-target") == expected
    with pytest.raises(BenchError, match="queries of the no-target track"):
        score_file(stored_path, tmp_path / "b")


@pytest.mark.parametrize("track", ["target", "no-target"])
def test_persona_labels_accept_exported_ids_of_either_track(queries, tmp_path, track):
    labels = [{"id": query_id, "personas": [0]} for query_id in bench.export("demo", track=track)["id"]]
    actual = list(read_predictions(write_jsonl(tmp_path / "labels.jsonl", labels)))
    assert actual == [query["id"] for query in queries]


def test_score_accepts_any_printable_system_name(predictions, tmp_path):
    system_names = ["GPT-4o (5-shot)", "GPT 4o, 5 shot", "../上"]
    path = write_jsonl(tmp_path / "predictions.jsonl", predictions)
    for system_name in system_names:
        results = bench.score(path, "demo", system_name, tmp_path / "out")
    assert {result.record.card.title for result in results.sections[0].group.results} == set(system_names)
    assert {entry.name for entry in tmp_path.iterdir()} == {"predictions.jsonl", "out"}
