"""Tests of the data scaling table, which compares runs on fractions of the training dialogues."""

import pytest

from bench.report.writer import write_tables
from bench.runs.storage.record import Variant
from tests.report.factories import make_train_subset_fields, read_table_row, save_runs

INTRODUCTION_PREFIX = "The order of the models with 600 dialogues"


def write_scaling_tables(output_directory, seeds=(0, 1, 2), **accuracies_by_model):
    """Save runs with each model's accuracies at 25%, 50% and 100% of the training set, and return the results."""
    for model, (quarter_accuracy, half_accuracy, full_accuracy) in accuracies_by_model.items():
        save_runs(output_directory, model, quarter_accuracy, seeds, **make_train_subset_fields(0.25))
        save_runs(output_directory, model, half_accuracy, seeds, **make_train_subset_fields(0.5))
        save_runs(output_directory, model, full_accuracy, seeds)
    return write_tables(output_directory)


def get_scaling_table(results):
    return results.sections[0].scaling_table


def test_train_subsets_appear_only_in_scaling_table(tmp_path):
    set_variant = Variant(name="width=9", kind="set", changes={"width": 9})
    save_runs(tmp_path, "net", 0.8, variant=set_variant)
    save_runs(tmp_path, "net", 0.7, **make_train_subset_fields(0.5, set_variant))
    save_runs(tmp_path, "net", 0.1, profile="quick", **make_train_subset_fields(0.1))
    save_runs(tmp_path, "plain", 0.1)
    table = get_scaling_table(write_scaling_tables(tmp_path, net=(0.3, 0.4, 0.6), weak=(0.1, 0.2, 0.3)))
    assert table.introduction == f"{INTRODUCTION_PREFIX} is the same with 150 and with 300."
    assert table.notes[0].endswith("differ in settings or profile: NET (train=0.1).")
    assert "train=" not in (tmp_path / "leaderboard.md").read_text()
    header = read_table_row(tmp_path, "Model", "ablations.md")
    assert header == ["Model", "Seeds", "150 (25%)", "300 (50%)", "600 (100%)"]
    cells = read_table_row(tmp_path, "NET", "ablations.md")[2:]
    assert [*map(float, cells)] == pytest.approx([0.3, 0.4, 0.6], abs=0.03)
    missing_cell, *cells = read_table_row(tmp_path, "NET (width=9)", "ablations.md")[2:]
    assert missing_cell == "–"
    assert [*map(float, cells)] == pytest.approx([0.7, 0.8], abs=0.03)
    assert "PLAIN" not in (tmp_path / "ablations.md").read_text()


def test_large_rank_reversal_is_significant(tmp_path):
    results = write_scaling_tables(tmp_path, net=(0.2, 0.6, 0.7), counts=(0.5, 0.5, 0.5), weak=(0.1, 0.1, 0.1))
    table = get_scaling_table(results)
    assert table.introduction == f"{INTRODUCTION_PREFIX} changes with fewer, and one reversal is significant."
    assert table.notes[0].startswith("With 150, the order is reversed in 1 of 3 pairs: COUNTS passes NET (p ")
    assert not table.notes[1].startswith("With")
    tests = results.significance.set_index(["a", "b"])
    assert tests.loc[("counts/train=0.25", "net/train=0.25"), "p_holm"] < 0.05


def test_small_rank_reversal_is_not_significant(tmp_path):
    table = get_scaling_table(write_scaling_tables(tmp_path, net=(0.485, 0.6, 0.7), counts=(0.5, 0.5, 0.5)))
    assert table.introduction == f"{INTRODUCTION_PREFIX} changes with fewer, but no reversal is significant."


def test_rank_reversal_is_untested_with_single_seed(tmp_path):
    table = get_scaling_table(write_scaling_tables(tmp_path, [0], net=(0.2, 0.6, 0.7), counts=(0.5, 0.5, 0.5)))
    expected = f"{INTRODUCTION_PREFIX} changes with fewer, but one seed is too few to test a reversal."
    assert table.introduction == expected
    assert "1 of 1 pairs (1 not tested): COUNTS passes NET (not tested)." in table.notes[0]


def test_scaling_table_reports_no_ranking_for_single_model(tmp_path):
    table = get_scaling_table(write_scaling_tables(tmp_path, [0], net=(0.2, 0.6, 0.7)))
    assert "no order to compare" in table.introduction
