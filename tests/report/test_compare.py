import json
import shutil

import pytest

import bench
from bench.report.analysis.slices import RANKS_NOT_STORED_REASON
from tests.report.factories import make_copy_head_variant, normalize_whitespace, save_runs
from tests.report.output_factories import save_runs_with_outputs


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("compare")
    save_runs_with_outputs(directory, "a", {"tea": 0.9, "bees": 0.3, "moon": 0.3})
    save_runs_with_outputs(directory, "b", {"tea": 0.1, "bees": 0.7, "moon": 0.7})
    copy_head_fields = {"variant": make_copy_head_variant(), "settings": {"copy_head": True}}
    save_runs_with_outputs(directory, "b", {"tea": 1, "bees": 1, "moon": 1}, [1], **copy_head_fields)
    return directory


def test_compare_detects_reversal_between_slices(output_directory):
    comparison = bench.compare(output_directory, "A", "b")
    slices = comparison.slices.set_index("slice")
    assert slices.p["All labels"] > 0.05
    assert slices.low["Early turns"] < 0.8 < slices.high["Early turns"]
    assert slices.low["Late turns"] < -0.4 < slices.high["Late turns"]
    assert (slices.p_holm[["Early turns", "Late turns"]] < 0.05).all()
    assert slices.loc["Seen user", ["labels", "dialogues"]].tolist() == [60, 20]
    assert "The order depends on the slice. a is significantly ahead" in str(comparison)


def test_swapping_models_negates_differences(output_directory):
    expected = -bench.compare(output_directory, "a", "b").slices.difference
    actual = bench.compare(output_directory, "b", "a").slices.difference
    assert actual.tolist() == pytest.approx(expected.tolist())


def test_compare_skips_tests_for_single_seed(output_directory):
    comparison = bench.compare(output_directory, "a", "b/copy-head", metric="mrr")
    assert comparison.slices.p.isna().all()
    text = normalize_whitespace(str(comparison))
    for expected in ("Nothing could be tested", "one seed is not tested: b/copy-head", "Only b/copy-head has the copy"):
        assert expected in text


def test_compare_skips_test_for_small_slice(output_directory, monkeypatch):
    monkeypatch.setattr("bench.report.tables.slice_tests.MIN_SLICE_DIALOGUES", 21)
    slices = bench.compare(output_directory, "a", "b").slices
    assert slices["slice"][slices.p.isna()].tolist() == ["Seen user"]


def test_compare_reports_missing_ranks(tmp_path):
    save_runs(tmp_path / "out", "a", 0.6)
    save_runs(tmp_path / "baseline", "b", 0.3)
    comparison = bench.compare(tmp_path / "out", "a", "b", examples=2, baselines=tmp_path / "baseline")
    assert comparison.slices["slice"].tolist() == ["All labels", "In the target", "Outside the target"]
    assert RANKS_NOT_STORED_REASON in normalize_whitespace(str(comparison))
    assert "There are no examples" in str(comparison)


@pytest.mark.parametrize(
    ("second_model", "options", "expected_message"),
    [
        ("a/default", {}, "Both rows are a"),
        ("c", {}, "Unknown row"),
        ("b", {"track": "no-target"}, "Choose from|Did you mean"),
        ("b", {"dataset": "toi"}, "Did you mean 'toy'"),
        ("b", {"metric": "hits"}, "Unknown metric"),
        ("b", {"examples": -1}, "at least 0"),
    ],
)
def test_compare_rejects_invalid_argument(output_directory, second_model, options, expected_message):
    with pytest.raises(bench.BenchError, match=expected_message):
        bench.compare(output_directory, "a", second_model, **options)


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def make_dialogue_record(split, index):
    turns = [
        {"speaker": speaker, "text": f"{split} {index} {topic}", "topics": [topic]}
        for speaker, topic in zip("aba", "xyz", strict=True)
    ]
    return {"id": f"{split}{index}", "turns": turns}


@pytest.fixture(scope="module")
def user_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dialogues")
    for split in ("train", "valid", "test"):
        write_jsonl(directory / f"{split}.jsonl", [make_dialogue_record(split, index) for index in range(4)])
    return directory


@pytest.fixture(scope="module")
def external_runs_directory(user_dataset, tmp_path_factory):
    """An output directory with scored external predictions on `user_dataset`."""
    directory = tmp_path_factory.mktemp("external")
    query_ids = bench.export(user_dataset)["id"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("bench.api.external_predictions.add_metrics_and_report", lambda *arguments, **options: None)
        for model, ranking in (("early", "yzx"), ("late", "zyx")):
            predictions = [{"id": query_id, "topics": list(ranking)} for query_id in query_ids]
            path = write_jsonl(directory / model, predictions)
            bench.score(path, user_dataset, model, directory / "out", deterministic=True)
    return directory / "out"


def test_compare_lists_examples_from_user_dataset(external_runs_directory, user_dataset):
    comparison = bench.compare(external_runs_directory, "early", "late", dataset=user_dataset, examples=3)
    assert comparison.slices.set_index("slice").difference[["Early turns", "Late turns"]].tolist() == [1, -1]
    assert comparison.examples.right.tolist() == ["early"] * 3 + ["late"] * 3
    for example in comparison.examples.itertuples():
        assert example.labels == (example.a_topics if example.right == "early" else example.b_topics)[:1]
        assert example.context[0] == f"a: test {example.id[4]} x"
        assert example.context[0] in str(comparison)


def test_examples_require_user_dataset_path(external_runs_directory):
    with pytest.raises(bench.BenchError, match="Give their path"):
        bench.compare(external_runs_directory, "early", "late", examples=1)


def test_examples_reject_modified_user_dataset(external_runs_directory, user_dataset, tmp_path):
    modified_dataset = shutil.copytree(user_dataset, tmp_path / user_dataset.name)
    path = modified_dataset / "test.jsonl"
    path.write_text(path.read_text().replace("test 0 x", "edited"))
    with pytest.raises(bench.BenchError, match="not the data"):
        bench.compare(external_runs_directory, "early", "late", dataset=modified_dataset, examples=1)
