"""Tests of `bench.table`."""

import io
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

import bench
from bench.report.builder import compute_results
from bench.report.paper.table import Column
from bench.report.results.groups import VariantResult
from bench.report.results.loader import load_result_groups
from bench.runs.storage.record import Variant
from bench.scoring.significance import Sample, apply_holm_correction
from tests.report.factories import (
    TRIVIAL_METADATA,
    UNSAFE_NAMES,
    make_copy_head_variant,
    make_dataset_metadata,
    read_files,
    save_runs,
)

SET_VARIANT = Variant(name="width=4,depth=2", kind="set", changes={"width": 4})
P_HOLM_COLUMN = "Toy, target track: hit@1 p_holm"


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("paper")
    save_runs(directory, "mine", 0.6, metadata={"marks": ["unverified"]}, scorer=2)
    save_runs(directory, "net", 0.4, converged=False, scorer=2)
    save_runs(directory, "old", 0.2)
    save_runs(directory, "net", 0.8, variant=make_copy_head_variant(), scorer=2)
    save_runs(directory, "net", 0.3, variant=SET_VARIANT, scorer=2)
    save_runs(directory, "copy", 0.7, [0], metadata=TRIVIAL_METADATA, scorer=2)
    save_runs(directory, "popular", 0.1, [0], metadata=TRIVIAL_METADATA, scorer=2)
    save_runs(directory, "net", 0.1, [0], track="no-target")
    save_runs(directory, "mine", 0.5, task="reply")
    save_runs(directory, "net", 0.2, task="reply")
    synthetic_dataset = make_dataset_metadata(70, title="=Other", synthetic=True)
    save_runs(directory, "net", 0.5, [0], dataset="other", data=synthetic_dataset)
    return directory


@pytest.fixture(scope="module")
def result_groups(output_directory):
    return load_result_groups(output_directory)


def render_markdown_rows(output_directory, *arguments, **options):
    """Return the cells of each row of the Markdown output of `bench.table`, by row label."""
    lines = bench.table(output_directory, *arguments, format="markdown", **options).splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| ")]
    return {label: cells for label, *cells in rows}


def render_csv_frame(output_directory, *arguments, **options):
    """Return the CSV output of `bench.table` as a frame that is indexed by result name."""
    return pd.read_csv(io.StringIO(bench.table(output_directory, *arguments, format="csv", **options)), index_col="row")


def test_table_has_column_per_dataset_and_track(output_directory, result_groups):
    rows = render_markdown_rows(output_directory, "old,NET", "toy,toy/no-target,other", "hit@1")
    assert list(rows) == ["Model", "OLD §", "NET ‡"]
    assert rows["Model"] == [
        "Toy, target track: Hit@1",
        "Toy, no-target track: Hit@1",
        "=Other \\[synthetic\\], target track: Hit@1",
    ]
    assert rows["OLD §"][1:] == ["–", "–"]
    expected = next(result for result in result_groups[1].results if result.name == "net").get_metric_value("hit@1")
    assert rows["NET ‡"][0] == f"**{expected:.3f}**\\*"


def test_table_defaults_to_headline_track_of_each_dataset(output_directory):
    assert render_csv_frame(output_directory, "net", metrics="hit@1").columns[-2:].tolist() == [
        "'=Other [synthetic], target track: hit@1",
        "Toy, target track: hit@1",
    ]


def test_table_does_not_modify_output_directory(tmp_path):
    save_runs(tmp_path, "net", 0.5, [0])
    expected = read_files(tmp_path)
    for table_format in ("latex", "markdown", "csv"):
        bench.table(tmp_path, format=table_format)
    assert read_files(tmp_path) == expected


def test_holm_correction_covers_only_focus_model_comparisons(output_directory):
    tests = compute_results(output_directory, []).significance
    tests = tests.query("metric == 'hit@1' and a == 'mine'").set_index("b").loc[["net", "old"]]
    actual = render_csv_frame(output_directory, "net,old", "toy", "hit@1", mine="mine")[P_HOLM_COLUMN][["net", "old"]]
    assert actual.tolist() == pytest.approx(apply_holm_correction(tests.p.to_numpy()), rel=0.01)
    assert (actual < tests.p_holm).all()


def test_star_requires_significant_improvement_over_every_row(output_directory):
    options = {"datasets": "toy", "metrics": "hit@1,ppl", "mine": "mine", "names": {"mine": "Ours"}}
    focus_label = "Ours \\[unverified\\]"
    rows = render_markdown_rows(output_directory, "net", **options)
    assert [cell[-1] for cell in rows[focus_label] + rows["NET ‡"]] == ["*", "*", "▽", "▽"]
    assert rows[focus_label][0].endswith("**\\*")
    rows = render_markdown_rows(output_directory, "net,copy", **options)
    assert rows["COPY"][0].endswith("**△")
    assert rows[focus_label][0].endswith("</ins>")


@pytest.mark.parametrize("table_format", ["latex", "markdown", "csv"])
def test_table_warns_if_better_trivial_baseline_is_omitted(output_directory, table_format, caplog):
    text = bench.table(output_directory, "net", "toy", mine="mine", format=table_format)
    assert "trivial baseline COPY" in caplog.text
    assert "POPULAR" not in caplog.text + text
    assert ("trivial baseline COPY" in text) == (table_format != "csv")
    caplog.clear()
    text = bench.table(output_directory, "net,copy", "toy", mine="mine", format=table_format)
    assert "Not shown" not in caplog.text + text


def test_display_names_preserve_footnote_marks_and_copy_head_block(output_directory):
    names = ["net=A", "old=B", "net/copy-head=C", f"net/{SET_VARIANT.name}=D (k=3), wide"]
    arguments = output_directory, f"net/copy-head,net,net/{SET_VARIANT.name},old", "toy", "hit@1"
    rows = render_markdown_rows(*arguments, names=names)
    assert list(rows) == ["Model", "A ‡", "D (k=3), wide", "B §", "*With the copy head*", "C"]
    assert rows["A ‡"][0].startswith("**")
    latex = bench.table(*arguments, names=names)
    for expected in (
        r"A $\ddagger$ &",
        r"B $\S$ &",
        "With the copy head",
        r"$\ddagger$: in at least",
        r"$\S$: an older",
    ):
        assert expected in latex
    frame = render_csv_frame(*arguments, names=names)
    assert (frame.marks["net"], frame.marks["old"], frame.copy_head.sum()) == ("‡", "§", 1)


def test_display_names_are_escaped(tmp_path):
    save_runs(tmp_path, "net", 0.4, [0], converged=False)
    save_runs(tmp_path, "other", 0.2, [0])
    for name in UNSAFE_NAMES:
        options = {"mine": "net", "names": {"net": name}, "caption": name}
        markdown = bench.table(tmp_path, "other", "toy", format="markdown", **options)
        rendered_html = MarkdownIt().enable("table").render(markdown)
        assert MarkdownIt().utils.escapeHtml(name) + " ‡</td>" in rendered_html
        assert "<script>" not in rendered_html
        assert render_csv_frame(tmp_path, "other", "toy", **options)["name"]["net"] == "'" * name.startswith("=") + name


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and Poppler")
def test_latex_compiles_in_two_columns_without_overflow(output_directory, tmp_path):
    names = dict(zip(["mine", "net", "old", "copy", "popular", "net/copy-head"], UNSAFE_NAMES, strict=True))
    caption = "50% & more\n\\end{table}"
    narrow_table = bench.table(output_directory, datasets="toy", mine="mine", names=names, caption=caption)
    wide_table = bench.table(output_directory, mine="mine", label="tab:wide")
    assert r"\begin{table}" in narrow_table
    assert r"\begin{table*}" in wide_table
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}Text."
    (tmp_path / "all.tex").write_text(f"{preamble}\n{narrow_table}{wide_table}\\end{{document}}\n")
    process = subprocess.run(["pdflatex", "-halt-on-error", "all.tex"], cwd=tmp_path, check=True, capture_output=True)
    assert b"Overfull" not in process.stdout
    subprocess.run(["pdftotext", "-raw", "all.pdf"], cwd=tmp_path, check=True)
    for expected in ("<script>alert(1)</script>", "b & 50% ‡", "x|y §", "[bold]*$\\frac$*[/x]", "With the copy head"):
        assert expected in (tmp_path / "all.txt").read_text()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"models": "nett"}, "Did you mean 'net'"),
        ({"mine": "net/copyhead"}, "Did you mean 'net/copy-head'"),
        ({"datasets": "toi"}, "Did you mean 'toy'"),
        ({"metrics": "hit@two"}, "Unknown metric"),
        ({"metrics": "hit@1,recall@1"}, "No run on these datasets has recall@1"),
        ({"metrics": "ppl", "datasets": "toy,other"}, "other/target has no run with ppl"),
        ({"datasets": "other", "mine": "mine"}, "mine: no metric value"),
        ({"names": ["net"]}, "Write ROW=TEXT"),
        ({"label": "a}b"}, "LaTeX label"),
        ({"format": "word"}, "Unknown format"),
    ],
)
def test_table_rejects_invalid_argument(output_directory, options, expected_message):
    with pytest.raises(bench.BenchError, match=expected_message):
        bench.table(output_directory, **options)


def test_unranked_model_has_same_holm_correction_as_in_leaderboard(tmp_path):
    for index, model in enumerate("abcd"):
        save_runs(tmp_path, model, 0.3 + index / 20)
    save_runs(tmp_path, "unranked", 0.5, metadata={"group": "ours"})
    tests = compute_results(tmp_path, []).significance
    expected = tests.query("metric == 'hit@1' and a == 'unranked'").set_index("b").p_holm
    actual = render_csv_frame(tmp_path, metrics="hit@1", mine="unranked")[P_HOLM_COLUMN].dropna()
    assert len(actual) == 4
    assert actual.to_dict() == pytest.approx(expected.to_dict())


def simulate_mark_rates(group, seed_count, accuracy_gaps, trial_count):
    """Return the fraction of trials in which the focus model has a star, and in which a model with gap 0 has a mark.

    `accuracy_gaps` contains the focus model's true accuracy minus that of each other model.
    """
    rng, star_count, mark_count = np.random.default_rng(seed_count), 0, 0
    weights = np.tile(rng.integers(2, 9, 100), (seed_count, 1))
    for _ in range(trial_count):
        hit_probabilities, results = rng.normal(0.5, 0.1, 100), {}
        for index, gap in enumerate([0, *accuracy_gaps]):
            # All seeds of a model have the same per-dialogue noise, which is the worst case for false positives.
            hits = rng.binomial(weights[0], (hit_probabilities - gap).clip(0, 1))
            hits = hits + weights * rng.normal(0, 0.02, (seed_count, 1))
            results[str(index)] = result = VariantResult(group.results[0].runs)
            vars(result)["samples"] = {"hit@1": Sample.from_sums(hits, weights)}
        column = Column(group, "hit@1", results, results["0"])
        star_count += column.focus_beats_all
        mark_count += any(
            column.get_significance_mark(results[str(index)]) for index, gap in enumerate(accuracy_gaps, 1) if not gap
        )
    return star_count / trial_count, mark_count / trial_count


@pytest.mark.parametrize(("seed_count", "accuracy_gaps"), [(2, [0]), (3, [0] * 6), (5, [0, 0.3, 0.3, 0.3])], ids=str)
def test_significance_marks_have_low_false_positive_rate(result_groups, seed_count, accuracy_gaps):
    star_rate, mark_rate = simulate_mark_rates(result_groups[0], seed_count, accuracy_gaps, trial_count=200)
    assert star_rate <= 0.04
    assert mark_rate <= 0.065


def test_star_has_high_power_for_large_effect(result_groups):
    star_rate, _ = simulate_mark_rates(result_groups[0], seed_count=3, accuracy_gaps=[0.25] * 3, trial_count=20)
    assert star_rate > 0.8
