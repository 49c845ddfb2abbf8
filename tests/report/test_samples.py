"""Tests of reports that include runs on a fixed sample of the test dialogues."""

import io
import json

import pandas as pd
import pytest
from openpyxl import load_workbook

import bench
from bench.api.personas import score_personas
from bench.api.rating_sheets import read_sheets, write_sheets
from bench.data.sampling import get_sample_indices
from bench.report.analysis.disagreements import find_disagreements
from bench.report.regression.check import check
from bench.report.results.example_store import write_example_store
from bench.report.results.loader import load_result_groups
from bench.report.writer import write_report, write_tables
from bench.runs.storage.run_store import PREDICTIONS_FILE, load_runs, save_run
from tests.report.factories import (
    extract_release,
    make_ablation,
    make_corpus,
    make_dataset_metadata,
    save_runs,
    write_predictions,
)
from tests.report.output_factories import make_slice_corpus, save_runs_with_outputs

SAMPLED_QUERY_IDS = {f"d{index}:1" for index in get_sample_indices(12, 4)}


def list_groups(results):
    """Return the sample size and the result names of each group in `results`."""
    groups = (section.group for section in results.sections)
    return [(group.test_dialogues, [result.name for result in group.results]) for group in groups]


def compute_expected_hit_rate(runs, sample_size):
    """Return the mean hit@1 of `runs` on the sample of `sample_size`, wrapped in `pytest.approx`."""
    frames = [run.scores.iloc[sorted(get_sample_indices(len(run.scores), sample_size))] for run in runs]
    return pytest.approx(sum(frame["hit@1"].sum() / frame.labels.sum() for frame in frames) / len(frames), abs=1e-6)


def get_hit_rate(results, model, variant):
    return results.scores.query("model == @model and variant == @variant and metric == 'hit@1'")["mean"].item()


def test_sampled_runs_add_groups_without_changing_full_split_tables(tmp_path):
    net_runs = save_runs(tmp_path, "net", 0.5, permuted={"text": 0.5})
    save_runs(tmp_path, "net", 0.4, variant=make_ablation("less"))
    save_runs(tmp_path, "weak", 0.2)
    old_files = write_tables(tmp_path).render_files()
    save_runs(tmp_path, "big", 0.6, test_dialogues=40)
    save_runs(tmp_path, "small", 0.6, test_dialogues=20)
    results = write_tables(tmp_path)
    new_files = results.render_files()
    assert all(new_files[name].startswith(text) for name, text in old_files.items() if not name.endswith(".md"))
    assert list_groups(results)[1:] == [(40, ["big", "net", "weak"]), (20, ["big", "net", "small", "weak"])]
    assert get_hit_rate(results, "net", "default@sample=20") == compute_expected_hit_rate(net_runs, 20)
    assert set(results.scores.query("model == 'small'").variant) == {"default@sample=20"}
    assert set(results.reliance.variant) == {"default", "default@sample=40", "default@sample=20"}
    tests = results.significance
    assert (tests.a.str.partition("@")[2] == tests.b.str.partition("@")[2]).all()
    for expected in ("sample of 20 dialogues", "20 of the 80 test dialogues", "n = 20 test"):
        assert expected in new_files["latex/toy_target_topic-sample-20_all.tex"]


def test_seed_is_included_only_in_groups_that_its_sample_covers(tmp_path):
    full_runs = save_runs(tmp_path, "net", 0.5, [0, 1])
    sampled_runs = save_runs(tmp_path, "net", 0.5, [2], test_dialogues=20)
    results = write_tables(tmp_path)
    assert get_hit_rate(results, "net", "default") == compute_expected_hit_rate(full_runs, None)
    assert get_hit_rate(results, "net", "default@sample=20") == compute_expected_hit_rate(full_runs + sampled_runs, 20)


def test_sampled_trivial_result_does_not_shadow_full_baseline_result(tmp_path):
    output_directory, baseline = tmp_path / "out", tmp_path / "baseline"
    save_runs(baseline, "copy", 0.3, metadata={"group": "trivial"})
    save_runs(baseline, "net", 0.3)
    save_runs(output_directory, "copy", 0.3, test_dialogues=20, metadata={"group": "trivial"})
    save_runs(output_directory, "sampled", 0.5, test_dialogues=20)
    assert list_groups(write_tables(output_directory, [baseline])) == [(20, ["copy", "net", "sampled"])]
    save_runs(output_directory, "mine", 0.5)
    assert list_groups(write_tables(output_directory))[0] == (None, ["copy", "mine", "net"])
    assert "sample" not in bench.table(output_directory, "mine,copy")
    save_runs(output_directory, "net", 0.8, test_dialogues=20)
    assert "sample of 20" in bench.table(output_directory, "mine,net")


def test_format_1_baseline_is_restricted_to_sample(tmp_path):
    baseline = extract_release("0.1.0", tmp_path / "baseline")
    runs = [run for run in load_runs(baseline) if run.record.path_components[2:5] == ("topic", "net", "default")]
    save_runs(tmp_path / "out", "sampled", 0.5, test_dialogues=10, data=runs[0].record.data)
    results = write_tables(tmp_path / "out", [baseline])
    assert get_hit_rate(results, "net", "default@sample=10") == compute_expected_hit_rate(runs, 10)


@pytest.fixture(scope="module")
def reply_run_and_results(tmp_path_factory):
    """The run of a reply-only model on the full split, and the results of a directory that also has sampled runs."""
    directory = tmp_path_factory.mktemp("replies")
    (run,) = save_runs(directory, "generator", 0.5, [0], task="reply", metadata={"topic_in_reply": True})
    save_runs(directory, "sampled", 0.5, task="reply", test_dialogues=20)
    save_runs(directory, "sampled", 0.5, test_dialogues=10)
    return run, write_tables(directory)


def test_subsampled_result_omits_distinct_n(reply_run_and_results):
    _, results = reply_run_and_results
    scores = results.scores.query("metric == 'distinct-2'")
    assert [*scores.model + "/" + scores.variant] == ["generator/default", "sampled/default@sample=20"]


def test_reply_only_model_in_topic_leaderboard_is_restricted_to_sample(reply_run_and_results):
    run, results = reply_run_and_results
    row = results.sections[0].leaderboards[0].blocks[-1][0]
    sums = run.scores.iloc[sorted(get_sample_indices(80, 10))].sum()
    assert row[0].text == "GENERATOR †"
    assert row[2].value == pytest.approx(sums.topic_rate / sums.topic_replies)


def test_table_uses_dialogues_common_to_selected_results(tmp_path, caplog):
    net_runs = save_runs(tmp_path, "net", 0.5)
    save_runs(tmp_path, "weak", 0.2)
    save_runs(tmp_path, "sampled", 0.6, test_dialogues=20)
    for models, focus_model, sample_size in (("net,weak", None, None), ("net,weak", "sampled", 20), (None, None, 20)):
        caplog.clear()
        csv_text = bench.table(tmp_path, models, metrics="hit@1", mine=focus_model, format="csv")
        hit_rates = pd.read_csv(io.StringIO(csv_text), index_col="row").iloc[:, 4]
        assert hit_rates["net"] == compute_expected_hit_rate(net_runs, sample_size)
        assert ("sample of 20" in hit_rates.name) == bool(sample_size)
        assert ("20 of 80 test" in caplog.text) == bool(sample_size)
    assert "n = 20 test dialogues" in bench.table(tmp_path)


def test_compare_uses_dialogues_common_to_both_results(tmp_path):
    net_runs = save_runs_with_outputs(tmp_path, "net", {"tea": 1, "bees": 0.5, "moon": 0})
    save_runs_with_outputs(tmp_path, "sampled", {"tea": 0, "bees": 0.5, "moon": 1}, test_dialogues=25)
    comparison = bench.compare(tmp_path, "net", "sampled")
    slices = comparison.slices.set_index("slice")
    assert slices.a["All labels"] == compute_expected_hit_rate(net_runs, 25)
    assert slices.loc["On the path", ["labels", "dialogues", "a", "b", "sample"]].tolist() == [25, 25, 1, 0, 25]
    assert slices.a["In the target"] == pytest.approx(3 * slices.a["All labels"] - 1)
    assert "sample of 25 dialogues" in str(comparison)
    examples, summary = find_disagreements(make_slice_corpus(), *load_result_groups(tmp_path)[1].results, 1, 60)
    assert summary.startswith("Of 75 turns")
    expected_dialogue_ids = {f"d{index}" for index in get_sample_indices(60, 25)}
    assert {query_id.partition(":")[0] for query_id in examples.id} == expected_dialogue_ids


def test_check_restricts_baseline_to_sample(tmp_path):
    output_directory, baseline = tmp_path / "out", tmp_path / "baseline"
    fields = {"metadata": {"deterministic": True}, "task": "reply"}
    (run,) = save_runs(baseline, "net", 0.5, [0], **fields)
    is_sampled = run.scores.index.isin(get_sample_indices(80, 20))
    save_run(baseline, run.record, run.scores.assign(topic_rate=run.scores.topic_rate * is_sampled))
    write_tables(baseline)
    for accuracy, expected_code in ((0.3, 1), (0.5, 0)):
        save_runs(output_directory, "net", accuracy, [0], test_dialogues=20, **fields)
        write_tables(output_directory)
        result = check(output_directory, baseline, fail_on_rise=True)
        assert result.code == expected_code
        assert "the 20 sampled test dialogues" in result.messages[-1]
    assert check(baseline, output_directory, fail_on_rise=True).code == 0


@pytest.fixture
def predictions_directory(tmp_path):
    """An output directory with predictions of `net` for all 12 test dialogues, and of `sampled` for 4."""
    corpus = make_corpus()
    dataset_metadata = make_dataset_metadata(12, fingerprint=corpus.fingerprint)
    write_example_store(tmp_path, "toy", "target", corpus)
    for task in ("topic", "reply"):
        for model, sample_size in (("net", None), ("sampled", 4)):
            (run,) = save_runs(tmp_path, model, 0.5, [0], task=task, data=dataset_metadata, test_dialogues=sample_size)
            write_predictions(run, corpus, reply="好", personas=[0])
            if sample_size:
                path = run.directory / PREDICTIONS_FILE
                lines = path.read_text().splitlines(keepends=True)
                path.write_text("".join(line for line in lines if json.loads(line)["id"] in SAMPLED_QUERY_IDS))
    return tmp_path


def test_page_examples_are_restricted_to_sample(predictions_directory):
    write_report(predictions_directory)
    assert (predictions_directory / "report.html").read_text().count('<details class="case"') == 4


def test_rating_sheets_are_restricted_to_sample(predictions_directory):
    (sheet_path,) = write_sheets(predictions_directory, raters=1)
    workbook = load_workbook(sheet_path)
    assert workbook["Ratings"].max_row == 1 + 2 * 4
    for row in workbook["Ratings"].iter_rows(min_row=2, min_col=5):
        for cell in row:
            cell.value = 1
    workbook.save(sheet_path)
    assert set(read_sheets(predictions_directory, [sheet_path]).model) == {"net", "net@sample=4", "sampled@sample=4"}


def test_persona_scores_are_restricted_to_sample(predictions_directory):
    query_ids = [f"d{index}:1" for index in range(12)]
    labels = [{"id": query_id, "personas": [int(query_id not in SAMPLED_QUERY_IDS)]} for query_id in query_ids]
    labels_path = predictions_directory / "labels.jsonl"
    labels_path.write_text("\n".join(map(json.dumps, labels)))
    actual = score_personas(predictions_directory, labels_path).set_index("variant").recall
    assert actual.to_dict() == pytest.approx({"default": 1 / 3, "default@sample=4": 1})
