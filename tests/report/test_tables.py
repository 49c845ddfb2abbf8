import csv
import html
import math
import re
import shutil
import subprocess

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from bench.errors import BenchError
from bench.generated_files import MANIFEST_FILENAME, GeneratedFiles
from bench.report.writer import write_tables
from bench.runs.storage.record import GraphMetadata, Variant
from bench.runs.storage.run_store import load_runs
from bench.scoring.metrics import METRICS
from tests.report.factories import (
    TRIVIAL_METADATA,
    UNSAFE_NAMES,
    make_ablation,
    make_dataset_metadata,
    make_sweep_variant,
    read_files,
    read_table_row,
    save_runs,
)

COMPONENT_HASHES = make_dataset_metadata().parts


def compute_mean_ratio(runs, metric):
    return sum(METRICS[metric].compute_ratio(run.scores, {}) for run in runs) / len(runs)


@pytest.fixture(scope="module")
def topic_report(tmp_path_factory):
    """An output directory with three topic models, and its results."""
    directory = tmp_path_factory.mktemp("topic")
    save_runs(directory, "good", 0.7, range(5))
    mask_columns = {"mask_coverage": 0.75, "mask_size": 40}
    save_runs(directory, "fair", 0.4, range(5), columns=mask_columns, weights=["org/encoder"])
    save_runs(directory, "copy", 0.2, [0], metadata=TRIVIAL_METADATA | {"marks": ["rough"]})
    return directory, write_tables(directory)


def test_leaderboard_shows_means_seed_counts_and_rank_marks(topic_report):
    directory, _ = topic_report
    expected = compute_mean_ratio([run for run in load_runs(directory) if run.record.model == "good"], "hit@1")
    assert read_table_row(directory, "GOOD")[1:3] == ["5", f"**{expected:.3f}**\\*"]
    assert read_table_row(directory, "FAIR")[2].startswith("<ins>")
    assert read_table_row(directory, "COPY \\[rough\\]")[1] == "–"


def test_leaderboard_caption_describes_runs(topic_report):
    directory, _ = topic_report
    leaderboard = (directory / "leaderboard.md").read_text()
    for expected in ("n = 80 test", "Profile: cpu", "org/encoder for FAIR", "turn: 0.800", "FAIR 0.750 (40 topics"):
        assert expected in leaderboard


def test_csv_files_match_result_frames(topic_report):
    directory, results = topic_report
    for frame, filename, expected_header in (
        (results.scores, "scores.csv", "dataset,track,model,variant,metric,mean,low,high,seeds"),
        (results.significance, "significance.csv", "dataset,track,metric,a,b,difference,t,df,p,p_holm,p_seeds"),
    ):
        assert ",".join(frame.columns) == expected_header
        pd.testing.assert_frame_equal(pd.read_csv(directory / filename), frame, check_dtype=False)


def test_intervals_contain_means(topic_report):
    _, results = topic_report
    assert results.scores.eval("low <= mean <= high").all()


def test_significance_includes_every_model_pair(topic_report):
    _, results = topic_report
    assert len(results.significance.query("metric == 'hit@1'")) == 3


@pytest.mark.parametrize(("accuracy", "seeds"), [(0.7, [0]), (0.405, [0, 1, 2])], ids=["one seed", "small difference"])
def test_star_requires_significant_difference(tmp_path, accuracy, seeds):
    save_runs(tmp_path, "first", accuracy, seeds)
    save_runs(tmp_path, "second", 0.4)
    write_tables(tmp_path)
    assert not any(cell.endswith("\\*") for label in ("FIRST", "SECOND") for cell in read_table_row(tmp_path, label))


def test_unranked_model_does_not_affect_ranked_models(tmp_path):
    save_runs(tmp_path, "good", 0.6)
    save_runs(tmp_path, "fair", 0.3)
    expected_tests = write_tables(tmp_path).significance
    expected_row = read_table_row(tmp_path, "GOOD")
    save_runs(tmp_path, "unranked", 0.8, metadata={"group": "ours"})
    actual_tests = write_tables(tmp_path).significance
    pd.testing.assert_frame_equal(actual_tests.query("a != 'unranked'").reset_index(drop=True), expected_tests)
    assert read_table_row(tmp_path, "GOOD") == expected_row
    assert "*" not in "".join(read_table_row(tmp_path, "UNRANKED"))
    assert re.search(r"best published model: hit@1 \+0\.\d+ \(GOOD, p", (tmp_path / "leaderboard.md").read_text())


@pytest.fixture(scope="module")
def reply_report(tmp_path_factory):
    """An output directory with a model that has both tasks and a reply-only model, and its results."""
    directory = tmp_path_factory.mktemp("reply")
    save_runs(directory, "good", 0.5)
    save_runs(directory, "good", 0.6, task="reply", columns={"labels": 1, "hit@1": 0.99})
    save_runs(directory, "generator", 0.3, task="reply", metadata={"topic_in_reply": True})
    return directory, write_tables(directory)


def test_perplexity_is_aggregated_and_tested_on_loss_scale(reply_report):
    directory, results = reply_report
    runs = [run for run in load_runs(directory) if (run.record.model, run.record.task) == ("good", "reply")]
    actual = results.scores.set_index(["model", "metric"])["mean"]["good", "ppl"]
    assert actual == pytest.approx(math.exp(compute_mean_ratio(runs, "ppl")), rel=1e-5)
    assert read_table_row(directory, "GENERATOR")[9].startswith("<ins>")
    comparison = results.significance.set_index("metric").loc["ppl"]
    assert comparison["a"] == "good"
    assert comparison["difference"] == pytest.approx(-0.6, abs=0.02)


def test_topic_scores_ignore_topic_columns_of_reply_runs(reply_report):
    _, results = reply_report
    assert results.scores.set_index(["model", "metric"])["mean"]["good", "hit@1"] < 0.6


def test_topic_leaderboard_shows_topic_rate_of_reply_only_model(reply_report):
    directory, results = reply_report
    scores = results.scores.set_index(["model", "metric"])["mean"]
    assert ("generator", "hit@1") not in scores
    assert read_table_row(directory, "GENERATOR †")[2:4] == [f"{scores['generator', 'topic_rate']:.3f}", "–"]


@pytest.fixture(scope="module")
def ablation_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ablations")
    persona_columns = {"personas_picked": 2, "personas_relevant": 4, "personas_either": 6}
    persona_columns |= {"persona_precision": 1, "persona_recall": 1, "persona_f1": 2}
    save_runs(directory, "net", 0.6, range(5), columns=persona_columns)
    save_runs(directory, "net", 0.3, variant=make_ablation("no-graph"))
    save_runs(directory, "net", 0.6, variant=make_ablation("no-effect"), source="edited")
    save_runs(directory, "net", 0.2, variant=make_ablation("older"), settings={"history": 7, "width": 2})
    save_runs(directory, "net", 0.5, variant=Variant(name="width=4", kind="set", changes={"width": 4}))
    for value in (10, 1):
        save_runs(directory, "net", 0.5, [0], variant=make_sweep_variant("history", value))
    write_tables(directory)
    return directory


def test_ablations_are_tested_only_against_full_model(ablation_directory):
    assert re.fullmatch(r"-0\.[23]\d\d\\\*", read_table_row(ablation_directory, "no-graph", "ablations.md")[3])
    assert "*" not in read_table_row(ablation_directory, "no-effect", "ablations.md")[3]
    tests = pd.read_csv(ablation_directory / "significance.csv")
    assert set(tests.query("a == 'net/no-graph' or b == 'net/no-graph'")["b"]) == {"net"}


def test_ablation_table_reports_differing_settings_and_source(ablation_directory):
    assert read_table_row(ablation_directory, "older", "ablations.md")[3] == ""
    text = (ablation_directory / "ablations.md").read_text()
    assert "also differs in width" in text
    assert "differs from that of the full model: no-effect" in text


def test_persona_table_shows_precision_recall_and_f1(ablation_directory):
    assert read_table_row(ablation_directory, "NET", "ablations.md")[2:] == ["0.500", "0.250", "0.333"]


def test_sweep_values_are_sorted_numerically(ablation_directory):
    text = (ablation_directory / "ablations.md").read_text()
    assert re.findall(r"^\| (\d+(?: \(default\))?)", text, flags=re.MULTILINE) == ["1", "7 (default)", "10"]


def test_leaderboard_includes_set_variants_but_not_ablations(ablation_directory):
    assert read_table_row(ablation_directory, "NET (width=4)")
    assert "no-graph" not in (ablation_directory / "leaderboard.md").read_text()


def test_table_files_do_not_depend_on_directory_path_or_deleted_runs(tmp_path):
    clean_directory, reused_directory = tmp_path / "clean", tmp_path / "别处 reused"
    dataset_metadata = make_dataset_metadata(synthetic=True, preview=True)
    save_runs(clean_directory, "net", 0.5, metadata={"title": "Net"}, data=dataset_metadata)
    shutil.copytree(clean_directory, reused_directory)
    (run,) = save_runs(reused_directory, "net", 0.4, [0], variant=make_ablation("less"), data=dataset_metadata)
    write_tables(reused_directory)
    assert (reused_directory / "latex/toy_target_topic_net_ablations.tex").exists()
    (reused_directory / "latex/user.tex").write_text("user content")
    GeneratedFiles(reused_directory).write_files({"report.html": "stale page"})
    shutil.rmtree(run.directory)
    write_tables(reused_directory)
    write_tables(clean_directory)
    for directory in reused_directory, clean_directory:
        (directory / MANIFEST_FILENAME).unlink()
    assert read_files(reused_directory) == read_files(clean_directory) | {"latex/user.tex": b"user content"}
    assert "Toy \\[synthetic, preview\\]" in (clean_directory / "leaderboard.md").read_text()


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"settings": {"history": 7, "width": 9}}, "differ in width"),
        ({"source": "edited"}, "differ in source"),
        ({"profile": "paper"}, "differ in profile"),
        ({"graph": GraphMetadata(name="toy", fingerprint="g2")}, "differ in graph"),
        (
            {
                "data": make_dataset_metadata(
                    70, fingerprint="f2", parts=COMPONENT_HASHES | {"test": "x", "topics": "x"}
                )
            },
            r"differ in: test \(80 dialogues against 70\), topics\.",
        ),
    ],
)
def test_write_tables_rejects_seeds_with_different_configuration(tmp_path, overrides, expected_message):
    fields = {"graph": GraphMetadata(name="toy", fingerprint="g1")}
    save_runs(tmp_path, "net", 0.5, [0], **fields)
    save_runs(tmp_path, "net", 0.5, [1], **fields | overrides)
    with pytest.raises(BenchError, match=expected_message):
        write_tables(tmp_path)


def test_write_tables_rejects_empty_directory(tmp_path):
    with pytest.raises(BenchError, match="contains no runs"):
        write_tables(tmp_path)


def test_write_tables_rejects_run_copied_to_another_seed(tmp_path):
    (run,) = save_runs(tmp_path, "net", 0.5, [0])
    shutil.copytree(run.directory, run.directory.with_name("seed-1"))
    with pytest.raises(BenchError, match="seed-1 contains the run"):
        write_tables(tmp_path)


@pytest.fixture
def project_directory(tmp_path):
    """The parent of the output directories `out` and `baseline`."""
    directory = tmp_path / "project"
    save_runs(directory / "baseline", "old", 0.5, [0], profile="paper")
    save_runs(directory / "baseline", "net", 0.2, [0])
    save_runs(directory / "baseline", "net", 0.1, [0], variant=make_ablation("less"))
    save_runs(directory / "baseline", "old", 0.5, [0], track="no-target")
    save_runs(directory / "out", "net", 0.7, [0])
    return directory


def test_baseline_adds_only_missing_results(project_directory):
    output_directory, baseline = project_directory / "out", project_directory / "baseline"
    expected_files = read_files(baseline)
    scores = write_tables(output_directory, [baseline]).scores.query("metric == 'hit@1'")
    expected_keys = [["target", "net", "default"], ["target", "old", "default"]]
    assert scores[["track", "model", "variant"]].values.tolist() == expected_keys
    assert scores["mean"].iloc[0] > 0.6
    assert read_table_row(output_directory, "OLD")[1] == "paper"
    assert read_table_row(output_directory, "NET")[1] == "cpu"
    assert read_files(baseline) == expected_files


def test_baseline_is_saved_as_relative_path(project_directory, tmp_path):
    write_tables(project_directory / "out", [project_directory / "baseline"])
    expected_files = read_files(project_directory / "out")
    moved_directory = project_directory.rename(tmp_path / "moved")
    write_tables(moved_directory / "out")
    assert read_files(moved_directory / "out") == expected_files


def test_baseline_with_different_data_is_rejected_before_writing(project_directory, tmp_path):
    output_directory, invalid_baseline = project_directory / "out", tmp_path / "invalid"
    write_tables(output_directory, [project_directory / "baseline"])
    expected_files = read_files(output_directory)
    dataset_metadata = make_dataset_metadata(fingerprint="f2", parts=COMPONENT_HASHES | {"topics": "x"})
    save_runs(invalid_baseline, "old", 0.5, [0], data=dataset_metadata)
    with pytest.raises(BenchError, match="differ in: topics"):
        write_tables(output_directory, [invalid_baseline])
    assert read_files(output_directory) == expected_files


@pytest.fixture(scope="module")
def unsafe_name_report(tmp_path_factory):
    """An output directory whose model, variant and dataset names need escaping, and its results."""
    directory = tmp_path_factory.mktemp("unsafe_names")
    dataset_metadata = make_dataset_metadata(title="x|y <i>")
    for index, title in enumerate(UNSAFE_NAMES):
        save_runs(directory, f"={index}", 0.1 + index / 10, [0], metadata={"title": title}, data=dataset_metadata)
    save_runs(directory, "=0", 0.1, [0], variant=make_ablation("a_b & 50%"), data=dataset_metadata)
    return directory, write_tables(directory)


def test_markdown_escapes_names(unsafe_name_report):
    directory, _ = unsafe_name_report
    rendered_html = MarkdownIt().enable("table").render((directory / "leaderboard.md").read_text())
    for title in UNSAFE_NAMES:
        assert f">{html.escape(title)}</td>" in rendered_html
    assert "<i>" not in rendered_html


def test_terminal_prints_names_verbatim(unsafe_name_report, capsys):
    _, results = unsafe_name_report
    results.print()
    stdout = capsys.readouterr().out
    for title in UNSAFE_NAMES:
        assert title in stdout


@pytest.mark.parametrize("filename", ["scores.csv", "significance.csv"])
def test_csv_escapes_formulas(unsafe_name_report, filename):
    directory, _ = unsafe_name_report
    cells = {cell for row in csv.reader((directory / filename).read_text().splitlines()) for cell in row}
    assert "'=1" in cells
    assert not any(cell.startswith("=") for cell in cells)


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and Poppler")
def test_latex_compiles_with_escaped_names(unsafe_name_report, tmp_path):
    directory, _ = unsafe_name_report
    tables = "".join(path.read_text() for path in sorted(directory.glob("latex/*.tex")))
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "all.tex").write_text(f"{preamble}\n{tables}\\end{{document}}\n")
    subprocess.run(["pdflatex", "-halt-on-error", "all.tex"], cwd=tmp_path, check=True, capture_output=True)
    pdf_text = subprocess.check_output(["pdftotext", "all.pdf", "-"], cwd=tmp_path, text=True)
    for expected in ("<script>alert(1)</script>", "b & 50%", "x|y", "=1+1", "[bold]*$\\frac$*[/x]"):
        assert expected in pdf_text


@pytest.mark.filterwarnings("error")
def test_infinite_loss_is_clamped(tmp_path):
    save_runs(tmp_path, "good", 0.5, task="reply")
    save_runs(tmp_path, "diverged", 0.5, task="reply", columns={"ppl": math.inf})
    write_tables(tmp_path)
    assert "2.7e+43" in read_table_row(tmp_path, "DIVERGED")[9]
    assert read_table_row(tmp_path, "GOOD")[9].startswith("**")


@pytest.mark.filterwarnings("error")
def test_p_value_is_nan_for_single_dialogue(tmp_path):
    for model in ("first", "second"):
        save_runs(tmp_path, model, 0.5, [0], data=make_dataset_metadata(1), metadata={"deterministic": True})
    tests = write_tables(tmp_path).significance
    assert tests.query("metric == 'hit@1'")["p"].isna().tolist() == [True]
