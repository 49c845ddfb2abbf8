import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_1samp

from bench.report.regression.check import check
from bench.report.tables.reliance import compare_with_zero
from bench.report.writer import write_tables
from bench.runs.storage.run_store import load_run
from bench.scoring.significance import Sample
from tests.report.factories import make_ablation, read_table_row, save_runs


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reliance")
    save_runs(directory, "net", 0.6, range(4), permuted={"personas": 1, "path": 0.5})
    save_runs(directory, "net", 0.6, variant=make_ablation("less"), permuted={"path": 0.9})
    save_runs(directory, "single-seed", 0.6, [0], permuted={"path": 0.5})
    save_runs(directory, "rule", 0.4, [0], metadata={"deterministic": True}, permuted={"path": 0.5})
    save_runs(directory, "external", 0.4)
    return directory


@pytest.fixture(scope="module")
def results(output_directory):
    return write_tables(output_directory)


@pytest.fixture(scope="module")
def expected_difference(output_directory):
    """The mean change in hit@1 of `net` when its topic path is permuted."""
    runs = map(load_run, output_directory.glob("runs/toy/target/topic/net/default/seed-*"))
    return np.mean(
        [(run.scores["hit@1/path"] - run.scores["hit@1"]).sum() / run.scores["labels"].sum() for run in runs]
    )


def test_reliance_csv_matches_frame(output_directory, results):
    assert ",".join(results.reliance.columns) == "dataset,track,model,variant,input,metric,difference,p"
    pd.testing.assert_frame_equal(pd.read_csv(output_directory / "reliance.csv"), results.reliance)
    assert set(results.reliance["metric"]) == {"hit@1", "hit@3", "hit@5"}


def test_reliance_is_permuted_minus_original_score(results, expected_difference):
    actual = results.reliance.query("metric == 'hit@1'").set_index(["model", "variant", "input"])
    assert len(actual) == 5
    assert actual.loc[("net", "default", "path"), "difference"] == pytest.approx(expected_difference, abs=1e-6)
    assert actual.loc[("net", "default", "personas"), ["difference", "p"]].tolist() == [0, 1]
    assert np.isnan(actual.loc[("single-seed", "default", "path"), "p"])
    assert actual.loc[("rule", "default", "path"), "p"] < 0.001


@pytest.mark.usefixtures("results")
def test_reliance_table_marks_only_significant_differences(output_directory, expected_difference):
    assert read_table_row(output_directory, "NET", "ablations.md")[3:] == ["+0.000", f"{expected_difference:.3f}\\*"]
    missing_cell, untested_cell = read_table_row(output_directory, "SINGLE-SEED", "ablations.md")[3:]
    assert missing_cell == "–"
    assert untested_cell.startswith("-0.")
    assert "*" not in untested_cell
    assert (output_directory / "latex/toy_target_topic_reliance.tex").exists()


@pytest.mark.usefixtures("results")
def test_check_detects_edited_or_missing_reliance_csv(output_directory, tmp_path):
    directory = shutil.copytree(output_directory, tmp_path / "out")
    assert check(directory, directory).code == 0
    path = directory / "reliance.csv"
    path.write_text(path.read_text().replace("-0.", "-9.", 1))
    assert check(directory, directory).messages[0].startswith(f"{path}, line ")
    path.unlink()
    assert check(directory, directory).messages[0].startswith(f"{path} is missing")


def test_constant_difference_is_significant_despite_seed_variance(tmp_path):
    for seed, accuracy in enumerate([0.4, 0.6, 0.8]):
        save_runs(tmp_path, "net", accuracy, [seed], columns={"hit@1": accuracy, "hit@1/text": accuracy - 0.02})
    assert write_tables(tmp_path).reliance["p"].item() < 0.001


def test_deterministic_model_p_value_matches_one_sample_t_test():
    differences = np.random.default_rng(0).normal(0.1, 1, (1, 50))
    (comparison,) = compare_with_zero([Sample.from_sums(differences, np.ones((1, 50)), deterministic=True)])
    assert comparison.p == pytest.approx(ttest_1samp(differences[0], 0).pvalue)


def simulate_rejection_rate(seed_count, seed_noise, mean_effect, trial_count=1500, dialogue_count=100):
    """Return the fraction of trials with p < 0.05.

    Permuting an input changes the hit rate by `mean_effect`, plus zero-mean noise per dialogue and per seed.
    """
    rng = np.random.default_rng([seed_count, round(100 * seed_noise)])
    label_counts = rng.integers(1, 10, (trial_count, 1, dialogue_count)).repeat(seed_count, axis=1)
    dialogue_effects = rng.normal(0, 0.05, (trial_count, 1, dialogue_count))
    effects = mean_effect + dialogue_effects + rng.normal(0, seed_noise, (trial_count, seed_count, 1))
    flip_counts = rng.binomial(label_counts, 0.3)
    differences = 2 * rng.binomial(flip_counts, np.clip(0.5 + effects / 0.6, 0, 1)) - flip_counts
    comparisons = compare_with_zero(list(map(Sample.from_sums, differences, label_counts)))
    return np.mean([comparison.p < 0.05 for comparison in comparisons])


@pytest.mark.parametrize("seed_noise", [0, 0.03, 0.1])
@pytest.mark.parametrize("seed_count", [2, 3, 5])
def test_reliance_test_has_low_false_positive_rate(seed_count, seed_noise):
    assert simulate_rejection_rate(seed_count, seed_noise, mean_effect=0) <= 0.065


def test_reliance_test_has_high_power_for_large_effect():
    assert simulate_rejection_rate(seed_count=5, seed_noise=0.01, mean_effect=-0.08, trial_count=200) > 0.9
