import shutil

import pytest

import bench
from bench.report.regression.check import check
from bench.report.writer import write_tables
from tests.report.factories import make_ablation, make_dataset_metadata, save_runs

PASSED, REGRESSED, NOT_COMPARABLE = 0, 1, 2
DATASET = make_dataset_metadata(750)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    directory = tmp_path_factory.mktemp("baseline")
    save_runs(directory, "net", 0.6, data=DATASET)
    save_runs(directory, "net", 0.4, [0], variant=make_ablation("less"), data=DATASET)
    save_runs(directory, "net", 0.5, [0], task="reply", data=DATASET)
    save_runs(directory, "other", 0.3, [0], data=DATASET)
    write_tables(directory)
    return directory


@pytest.fixture
def output_directory(baseline, tmp_path):
    return shutil.copytree(baseline, tmp_path / "out")


def run_check(output_directory, baseline, **options):
    """Write the tables of `output_directory`, and return the exit code and the joined messages of `check`."""
    write_tables(output_directory)
    result = check(output_directory, baseline, **options)
    return result.code, "\n".join(result.messages)


@pytest.mark.parametrize("seeds", [[0, 1, 2], [1], [7], [3, 4]], ids=str)
def test_check_passes_with_different_or_fewer_seeds(baseline, output_directory, seeds):
    shutil.rmtree(output_directory / "runs/toy/target/topic/net/default")
    save_runs(output_directory, "net", 0.6, seeds, data=DATASET)
    code, message = run_check(output_directory, baseline)
    assert code == PASSED
    assert message.startswith("Passed: 39 figures of 4 rows are ")


def test_check_reports_metric_that_drops_beyond_tolerance(baseline, output_directory):
    save_runs(output_directory, "net", 0.54, data=DATASET)
    save_runs(output_directory, "other", 0.6, [0], data=DATASET)
    code, message = run_check(output_directory, baseline)
    assert code == REGRESSED
    assert "toy/target/topic/net/default, hit@1: 0.5" in message
    assert "other" not in message
    assert check(output_directory, baseline, max_drop=0.1).code == PASSED


def test_check_rejects_nan_max_drop(baseline, output_directory):
    assert check(output_directory, baseline, max_drop=float("nan")).code == NOT_COMPARABLE


@pytest.mark.parametrize(("loss", "expected_code"), [(3.0, PASSED), (4.1, PASSED), (4.2, REGRESSED)])
def test_perplexity_tolerance_is_relative(baseline, output_directory, loss, expected_code):
    save_runs(output_directory, "net", 0.5, [0], task="reply", data=DATASET, columns={"ppl": 10 * loss})
    assert run_check(output_directory, baseline)[0] == expected_code


def test_check_fails_if_result_exists_only_in_baseline(baseline, output_directory):
    shutil.rmtree(output_directory / "runs/toy/target/topic/other")
    write_tables(output_directory, [baseline])
    expected_message = f"toy/target/topic/other/default: the row is missing from {output_directory}."
    assert run_check(output_directory, baseline) == (REGRESSED, expected_message)


def test_models_option_restricts_check_to_rerun_results(baseline, tmp_path):
    save_runs(tmp_path, "net", 0.6, [0], data=DATASET)
    assert run_check(tmp_path, baseline, models=["NET"])[0] == PASSED
    assert check(tmp_path, baseline).code == REGRESSED
    assert check(tmp_path, baseline, ["net", "other"]).code == REGRESSED
    assert check(tmp_path, baseline, []).code == NOT_COMPARABLE
    assert check(tmp_path, baseline, ["nett"]).messages == ["Unknown baseline model 'nett'. Did you mean 'net'?"]


@pytest.mark.parametrize(
    "filename", ["scores.csv", "significance.csv", "leaderboard.md", "ablations.md", "latex/toy_target_topic_all.tex"]
)
def test_check_detects_edited_table_in_either_directory(baseline, output_directory, filename):
    path = output_directory / filename
    path.write_text(path.read_text().replace("0.", "9.", 1))
    for result in (check(output_directory, baseline), check(baseline, output_directory)):
        assert result.code == REGRESSED
        assert result.messages[0].startswith(f"{path}, line ")


def test_check_allows_missing_significance_file(baseline, output_directory):
    (output_directory / "significance.csv").unlink()
    assert check(output_directory, baseline).code == PASSED
    assert check(baseline, output_directory).code == PASSED


def test_check_requires_scores_file(baseline, output_directory):
    (output_directory / "scores.csv").unlink()
    result = check(output_directory, baseline)
    assert result.code == REGRESSED
    assert result.messages[0].startswith(f"{output_directory / 'scores.csv'} is missing")


def test_check_rejects_missing_directory(baseline, tmp_path):
    assert check(tmp_path / "absent", baseline).code == NOT_COMPARABLE
    assert check(baseline, tmp_path / "absent").code == NOT_COMPARABLE


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"dataset": "other"}, "nothing to"),
        ({"data": make_dataset_metadata(750, fingerprint="f2", parts=DATASET.parts | {"train": "other"})}, "in: train"),
        ({"profile": "quick"}, "profile"),
    ],
)
def test_check_rejects_incomparable_runs(baseline, tmp_path, fields, expected_message):
    save_runs(tmp_path, "net", 0.6, [0], **{"data": DATASET} | fields)
    code, message = run_check(tmp_path, baseline)
    assert code == NOT_COMPARABLE
    assert expected_message in message


def test_check_rejects_corrupt_run(baseline, output_directory):
    next(output_directory.rglob("dialogues.csv.gz")).write_bytes(b"truncated")
    result = check(output_directory, baseline)
    assert result.code == NOT_COMPARABLE
    assert "is damaged" in result.messages[0]


def test_report_and_check_accept_string_paths(tmp_path):
    output_directory, baseline = tmp_path / "out", tmp_path / "baseline"
    for directory in (output_directory, baseline):
        save_runs(directory, "net", 0.5, [0], metadata={"deterministic": True})
    write_tables(baseline)
    bench.write_report(str(output_directory), [str(baseline)])
    assert check(str(output_directory), str(baseline)).code == PASSED


def test_default_tolerance_scales_with_small_rate(tmp_path):
    output_directory, baseline = tmp_path / "out", tmp_path / "baseline"
    for directory, accuracy in ((baseline, 0.1), (output_directory, 0.076)):
        save_runs(directory, "net", accuracy, data=make_dataset_metadata(2000), columns={"hit@1": accuracy})
        write_tables(directory)
    expected_message = "hit@1: 0.0760 is 0.0240 below the baseline's 0.1000, and the tolerance is 0.0100."
    assert expected_message in "".join(check(output_directory, baseline).messages)
    assert check(output_directory, baseline, max_drop=0.03).code == PASSED


@pytest.mark.parametrize("max_drop", [None, 0.03])
def test_improvement_fails_only_with_fail_on_rise(baseline, output_directory, max_drop):
    assert check(output_directory, baseline, max_drop=max_drop, fail_on_rise=True).code == PASSED
    save_runs(output_directory, "other", 0.6, [0], data=DATASET)
    save_runs(output_directory, "net", 0.5, [0], task="reply", data=DATASET, columns={"ppl": 30})
    code, message = run_check(output_directory, baseline, max_drop=max_drop)
    assert code == PASSED
    assert "improved by more than the tolerance" in message
    result = check(output_directory, baseline, max_drop=max_drop, fail_on_rise=True)
    message = "\n".join(result.messages)
    assert result.code == REGRESSED
    assert "other/default, hit@1: 0.6" in message
    assert "net/default, ppl: 20.0855 is 6" in message


@pytest.fixture(scope="module")
def high_variance_baseline(tmp_path_factory):
    directory = tmp_path_factory.mktemp("high_variance")
    for seed, hit_rate in enumerate([0.47, 0.5, 0.53]):
        save_runs(directory, "net", 0.5, [seed], columns={"hit@1": hit_rate})
    write_tables(directory)
    return directory


@pytest.mark.parametrize(
    ("hit_rate", "max_drop", "expected_code"),
    [(0.42, None, PASSED), (0.3, None, REGRESSED), (0.45, 0.03, PASSED), (0.42, 0.03, REGRESSED)],
)
def test_seed_variance_increases_tolerance(high_variance_baseline, tmp_path, hit_rate, max_drop, expected_code):
    save_runs(tmp_path, "net", 0.5, [2], columns={"hit@1": hit_rate})
    assert run_check(tmp_path, high_variance_baseline, max_drop=max_drop)[0] == expected_code


@pytest.mark.parametrize(
    ("seed", "hit_rate", "task", "expected_code"),
    [
        (2, 0.52, "topic", PASSED),
        (2, 0.48, "topic", REGRESSED),
        (2, 0.48, "reply", PASSED),
        (7, 0.5, "topic", NOT_COMPARABLE),
    ],
)
def test_same_seeds_option_ignores_seed_variance(high_variance_baseline, tmp_path, seed, hit_rate, task, expected_code):
    save_runs(tmp_path, "net", 0.5, [seed], columns={"hit@1": hit_rate})
    assert run_check(tmp_path, high_variance_baseline, same_seeds=task)[0] == expected_code
