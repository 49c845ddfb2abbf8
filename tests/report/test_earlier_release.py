"""`release-0.1.0.tar.xz` is an output directory that release 0.1.0 wrote from synthetic runs and ratings."""

import pandas as pd
import pytest

from bench.report.regression.check import check
from bench.report.writer import write_report
from tests.report.factories import extract_release, read_files, read_table_row


@pytest.fixture
def released_directory(tmp_path):
    return extract_release("0.1.0", tmp_path / "released")


@pytest.fixture(scope="module")
def rewritten_directory(tmp_path_factory):
    """The released output directory, after the current code has written its tables and report."""
    directory = extract_release("0.1.0", tmp_path_factory.mktemp("rewritten"))
    write_report(directory)
    return directory


def test_rewritten_report_preserves_scores(released_directory, rewritten_directory):
    assert (rewritten_directory / "scores.csv").read_bytes() == (released_directory / "scores.csv").read_bytes()
    assert pd.read_csv(rewritten_directory / "scores.csv").query("metric == 'fluency'")["mean"].tolist() == [2, 1]


def test_rewritten_report_changes_only_holm_correction_of_unranked_model(released_directory, rewritten_directory):
    # Unlike in release 0.1.0, the tests of the unranked model `free` are corrected as a separate family.
    actual = pd.read_csv(rewritten_directory / "significance.csv")
    expected = pd.read_csv(released_directory / "significance.csv")
    is_unranked = (actual.a == "free") | (actual.b == "free")
    assert (actual.p_holm[is_unranked] != expected.p_holm[is_unranked]).any()
    pd.testing.assert_frame_equal(actual.assign(p_holm=actual.p_holm.mask(is_unranked, expected.p_holm)), expected)


def test_rewritten_leaderboard_preserves_rows(released_directory, rewritten_directory):
    for label in ("NET", "MINE", "FREE", "TALKER †"):
        assert read_table_row(rewritten_directory, label)[:-1] == read_table_row(released_directory, label)


def test_rewritten_leaderboard_reports_missing_metadata(rewritten_directory):
    for expected in ("not declared for MINE", "recorded neither aids nor whether training converged: every row"):
        assert expected in (rewritten_directory / "leaderboard.md").read_text()


def test_released_directory_remains_valid_baseline(released_directory, rewritten_directory):
    expected_files = read_files(released_directory)
    result = check(rewritten_directory, released_directory)
    assert result.code == 0
    assert result.messages[1:] == [
        f"The tables in {released_directory} have another release's layout, so only their figures were verified."
    ]
    assert read_files(released_directory) == expected_files


@pytest.mark.parametrize(
    ("filename", "original", "replacement"),
    [
        ("scores.csv", ",0.", ",9."),
        ("significance.csv", ",0.", ",9."),
        ("leaderboard.md", "**0.", "**9."),
        ("leaderboard.md", "**\\*", "**"),
        ("leaderboard.md", "| MINE ", "| NET "),
        ("leaderboard.md", "MINE 0.750", "MINE 0.800"),
        ("leaderboard.md", "n = 40", "n = 400"),
        ("leaderboard.md", "\n| MINE ", "\n"),
        ("ablations.md", "-0.", "+0."),
        ("latex/toy_target_topic_all.tex", "textbf{0.", "textbf{9."),
        ("latex/toy_target_topic_all.tex", "hit@1 +0.", "hit@1 -0."),
        ("report.html", "<b>0.", "<b>9."),
        ("report.html", "<small>0.", "<small>9."),
    ],
)
def test_check_detects_edited_value_in_released_table(released_directory, filename, original, replacement):
    path = released_directory / filename
    text = path.read_text()
    assert original in text
    path.write_text(text.replace(original, replacement, 1))
    result = check(released_directory, released_directory)
    assert result.code == 1
    assert str(path) in result.messages[0]


def test_check_detects_missing_released_table(released_directory):
    path = released_directory / "ablations.md"
    path.unlink()
    assert check(released_directory, released_directory).messages[0].startswith(f"{path} is missing")
