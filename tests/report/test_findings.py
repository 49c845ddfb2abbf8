"""Tests of the summary at the top of the HTML report."""

import re

import pytest

from bench.report.builder import compute_results
from bench.report.html.summary import NOT_TESTED, build_summary, iter_missing_star_notes
from tests.report.factories import TRIVIAL_METADATA, make_copy_head_variant, save_runs


def compute_first_section(output_directory):
    return compute_results(output_directory, []).sections[0]


def get_summary_paragraphs(section):
    """Return the summary of `section` without its parenthesized metric values and p-values."""
    return [re.sub(r" \((p . )?\d\.\d+\)", "", paragraph) for paragraph in build_summary(section)]


@pytest.mark.parametrize(
    ("accuracy", "seeds", "expected_suffix", "expected_note"),
    [
        (0.8, range(4), "significantly above every other ranked row", None),
        (0.8, [0], f"but its lead over B is {NOT_TESTED}", "could not be tested, since a row has one seed or is stale"),
        (0.42, [0, 1], "but its lead over B is not significant", "is not significant"),
    ],
)
def test_summary_states_significance_of_best_model(tmp_path, accuracy, seeds, expected_suffix, expected_note):
    save_runs(tmp_path, "a", accuracy, seeds)
    save_runs(tmp_path, "b", 0.4)
    section = compute_first_section(tmp_path)
    assert get_summary_paragraphs(section) == [f"A ranks first on hit@1, {expected_suffix}."]
    notes = [note for note in iter_missing_star_notes(section, section.leaderboards[0]) if "hit@1" in note]
    assert len(notes) == (1 if expected_note else 0)
    assert all(expected_note in note for note in notes)


def test_summary_claims_no_significance_if_any_model_is_untested(tmp_path):
    save_runs(tmp_path, "a", 0.8)
    save_runs(tmp_path, "b", 0.4)
    save_runs(tmp_path, "c", 0.1, [0])
    actual = get_summary_paragraphs(compute_first_section(tmp_path))
    assert actual == [f"A ranks first on hit@1, but its lead over C is {NOT_TESTED}."]


@pytest.mark.parametrize(
    ("copy_head_accuracies", "expected_prefix"),
    [
        (
            {"a": 0.8, "b": 0.5},
            "The first rank is the same with the copy head: A (copy-head) is highest, significantly",
        ),
        ({"a": 0.5, "b": 0.8}, "The first rank changes with the copy head: B (copy-head) is highest"),
        ({"b": 0.8, "c": 0.5}, "A did not run with the copy head."),
        ({"a": 0.8}, "Only A (copy-head) ran with the copy head"),
    ],
)
def test_summary_reports_best_model_with_copy_head(tmp_path, copy_head_accuracies, expected_prefix):
    save_runs(tmp_path, "a", 0.6)
    save_runs(tmp_path, "b", 0.3)
    for model, accuracy in copy_head_accuracies.items():
        save_runs(tmp_path, model, accuracy, variant=make_copy_head_variant())
    assert get_summary_paragraphs(compute_first_section(tmp_path))[1].startswith(expected_prefix)


def test_summary_reports_trivial_baseline_unranked_model_and_reliance(tmp_path):
    save_runs(tmp_path, "a", 0.6, range(4), permuted={"personas": 1, "path": 0.5})
    save_runs(tmp_path, "b", 0.2)
    save_runs(tmp_path, "b", 0.5, [0], variant=make_copy_head_variant())
    save_runs(tmp_path, "rule", 0.4, [0], metadata=TRIVIAL_METADATA)
    save_runs(tmp_path, "unranked", 0.84, range(4), metadata={"group": "ours"})
    assert get_summary_paragraphs(compute_first_section(tmp_path))[2:] == [
        "The best trivial baseline is RULE. Among the ranked models, 1 of 2 scores higher, 1 significantly. "
        "With the copy head, 1 of 1 scores higher, 1 not tested for lack of seeds.",
        "UNRANKED was developed freely, so is not ranked. "
        f"It is significantly above A. It is above B (copy-head), but that is {NOT_TESTED}.",
        "With one input permuted, A shows a significant drop for the path; no significant drop for the personas.",
    ]
