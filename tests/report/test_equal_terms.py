"""Tests of how tables disclose each result's enhancements, training status and provenance."""

import re
from dataclasses import replace

import pandas as pd
import pytest
from rich.console import Console

from bench.errors import BenchError
from bench.metadata import PublishedResult
from bench.report.regression.check import check
from bench.report.results.task_display import DISPLAY_CONFIGS, get_display_config
from bench.report.tables.renderers import drop_optional_columns
from bench.report.writer import write_tables
from bench.runs.storage.record import Variant
from bench.scoring.metrics import METRICS
from bench.tasks import REPLY, TASKS
from tests.report.factories import (
    TRIVIAL_METADATA,
    make_ablation,
    make_copy_head_variant,
    make_train_subset_fields,
    normalize_whitespace,
    read_table_row,
    save_runs,
)


@pytest.fixture(scope="module")
def copy_head_results(tmp_path_factory):
    """The results before and after two copy-head variants are added."""
    directory = tmp_path_factory.mktemp("copy_head")
    save_runs(directory, "good", 0.6)
    save_runs(directory, "fair", 0.3)
    save_runs(directory, "unranked", 0.5, metadata={"group": "ours"})
    save_runs(directory, "copy", 0.2, [0], metadata=TRIVIAL_METADATA)
    before = write_tables(directory)
    save_runs(directory, "good", 0.65, variant=make_copy_head_variant())
    save_runs(directory, "fair", 0.84, variant=Variant(name="copy_head=True", kind="set", changes={"copy_head": True}))
    return before, write_tables(directory)


def test_copy_head_variants_are_ranked_in_separate_block(copy_head_results):
    before, after = copy_head_results
    for old_table, new_table in zip(before.sections[0].leaderboards, after.sections[0].leaderboards, strict=True):
        assert new_table.blocks[:2] == old_table.blocks
        assert new_table.notes == old_table.notes
        assert old_table.introduction == ""
        assert "a block of their own" in new_table.introduction
    first_row, second_row = after.sections[0].leaderboards[0].blocks[2]
    assert (first_row[0].text, first_row[2].best, first_row[2].star) == ("FAIR (copy_head=True)", True, True)
    assert (second_row[0].text, second_row[2].runner_up) == ("GOOD (copy-head)", True)


def test_copy_head_variants_are_tested_in_separate_family(copy_head_results):
    before, after = copy_head_results
    has_copy_head = after.significance["a"].str.contains("/")
    pd.testing.assert_frame_equal(after.significance[~has_copy_head].reset_index(drop=True), before.significance)
    added_tests = after.significance[has_copy_head].query("metric == 'hit@1'").set_index(["a", "b"])
    fair, good = "fair/copy_head=True", "good/copy-head"
    assert set(added_tests.index) == {(fair, good), (fair, "fair"), (good, "good"), (fair, "copy"), (good, "copy")}
    assert added_tests.loc[(fair, good), "p_holm"] == added_tests.loc[(fair, good), "p"]
    assert added_tests.loc[(fair, "fair"), "difference"] == pytest.approx(0.54, abs=0.03)


@pytest.mark.parametrize(("track", "bonus_text"), [("target", "target bonus, "), ("no-target", "")])
def test_leaderboard_lists_enhancements(tmp_path, track, bonus_text):
    fields_and_cell_by_model = {
        "plain": ({}, ""),
        "enhanced": ({"metadata": {"aids": ["target bonus"]}, "columns": {"mask_coverage": 0.5}}, f"{bonus_text}mask"),
        "truncated": ({"weights": ["/home/me/bert (first 4/12 layers)"]}, "pretrained"),
        "reduced": ({"weights": ["org/bert (embeddings only, narrowed to 128)"]}, "embeddings only"),
        "mixed": ({"weights": ["org/bert", "GPT-2 (untrained)"]}, "pretrained, untrained GPT-2"),
        "plugin": ({"weights": None}, "weights not declared"),
    }
    for model, (fields, _) in fields_and_cell_by_model.items():
        save_runs(tmp_path, model, 0.5, [0], track=track, **fields)
    notes = " ".join(write_tables(tmp_path).sections[0].notes)
    for model, (_, expected_cell) in fields_and_cell_by_model.items():
        assert read_table_row(tmp_path, model.upper())[-1] == expected_cell
    assert " bert (first 4/12 layers) for TRUNCATED" in notes
    assert "narrowed to 128) for REDUCED" in notes
    assert "not declared for PLUGIN" in notes


def test_unconverged_result_is_marked_in_every_table(tmp_path, capsys):
    published = PublishedResult(
        family="toy", track="target", source="A paper", protocol="by slot", figures={"hit@1": 0.9}
    )
    fields = {"metadata": {"published": [published]}, "permuted": {"path": 0.5}}
    fields["columns"] = {"personas_either": 6, "persona_f1": 2}
    save_runs(tmp_path, "net", 0.5, [0], converged=True, **fields)
    save_runs(tmp_path, "net", 0.5, [1], converged=False, **fields)
    save_runs(tmp_path, "net", 0.4, [0], variant=make_ablation("less"), converged=True)
    save_runs(tmp_path, "net", 0.4, [0], converged=True, **make_train_subset_fields(0.5))
    save_runs(tmp_path, "unknown", 0.4, [0])
    save_runs(tmp_path, "generator", 0.4, [0], task="reply", metadata={"topic_in_reply": True}, converged=False)
    results = write_tables(tmp_path)

    marked_cells = {
        table.name: [cell.text for block in table.blocks for row in block for cell in row if "‡" in cell.text]
        for table in reversed(results.tables)
    }
    assert re.fullmatch(r"‡ 0\.\d+", *marked_cells.pop("shares"))
    assert marked_cells == {name: ["NET ‡"] for name in ["hard", "turn", "reliance", "personas", "published"]} | {
        "all": ["NET ‡", "GENERATOR † ‡"],
        "net_ablations": ["full model ‡"],
    }
    assert "‡: in at least one seed" in results.sections[0].published.notes[-1]
    for filename, text in results.render_files().items():
        if not filename.endswith(".csv"):
            assert ("\\ddag{}: in" if filename.endswith(".tex") else "‡: in") in text
            assert filename.endswith(".md") or text.isascii()
    results.print()
    assert "NET ‡" in capsys.readouterr().out


def test_older_scorer_version_is_reported(tmp_path):
    baseline, output_directory = tmp_path / "baseline", tmp_path / "out"
    for model in ("net", "other"):
        save_runs(baseline, model, 0.5, [0], scorer=1)
    assert "§" not in write_tables(baseline).render_files()["leaderboard.md"]
    save_runs(output_directory, "net", 0.5, [0, 1], scorer=2)
    leaderboard = write_tables(output_directory, [baseline]).render_files()["leaderboard.md"]
    assert read_table_row(output_directory, "OTHER §")
    assert read_table_row(output_directory, "NET")
    assert "§: an older scorer made this row" in leaderboard
    result = check(output_directory, baseline, ["net"], max_drop=0.1)
    assert result.code == 0
    assert "across scorers (2 against the baseline's 1)" in result.messages[1]
    assert len(check(baseline, baseline).messages) == 1


def test_leaderboard_lists_accepted_source_changes(tmp_path):
    save_runs(tmp_path, "net", 0.5, [0])
    save_runs(tmp_path, "net", 0.5, [1], kept=["bench/nn/trainer.py"])
    save_runs(tmp_path, "other", 0.5, [0])
    leaderboard = write_tables(tmp_path).render_files()["leaderboard.md"]
    assert "after a change to the source code (bench/nn/trainer.py): NET." in leaderboard


def test_seeds_must_match_on_common_input_files(tmp_path):
    for seed, inputs in enumerate([{}, {"a.txt": "1", "b.txt": "1"}, {"b.txt": "1"}]):
        save_runs(tmp_path, "net", 0.5, [seed], inputs=inputs)
    write_tables(tmp_path)
    save_runs(tmp_path, "net", 0.5, [3], inputs={"a.txt": "2"})
    with pytest.raises(BenchError, match=r"seed-1 and seed-3 differ in a\.txt"):
        write_tables(tmp_path)


def test_every_task_has_display_config():
    assert set(DISPLAY_CONFIGS) == set(TASKS.values())


def test_get_display_config_rejects_unknown_task():
    with pytest.raises(BenchError, match="'summary'"):
        get_display_config(replace(REPLY, name="summary"))


def test_write_tables_rejects_unknown_task(tmp_path):
    save_runs(tmp_path, "net", 0.5, [0], task="summary")
    with pytest.raises(BenchError, match="Unknown task 'summary'"):
        write_tables(tmp_path)


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_leaderboards_include_every_ranked_metric(task):
    displayed_metrics = {metric for *_, metrics in get_display_config(task).leaderboards for metric in metrics}
    ranked_metrics = {metric.name for metric in METRICS.values() if metric.ranked and metric.task == task.name}
    assert ranked_metrics <= displayed_metrics


def test_terminal_leaderboards_fit_80_columns_without_truncating_values(tmp_path, capsys, monkeypatch):
    fields = {"metadata": {"title": "ECCF", "marks": ["reconstructed"], "aids": ["target bonus"]}, "converged": False}
    fields |= {"weights": ["org/bert (embeddings only)"], "columns": {"mask_coverage": 0.5}}
    save_runs(tmp_path, "eccf", 0.7, variant=make_copy_head_variant(), **fields)
    save_runs(tmp_path, "eccf", 0.7, task="reply", **fields)
    save_runs(tmp_path, "weak", 0.1, variant=make_copy_head_variant())
    save_runs(tmp_path, "weak", 0.1, task="reply")
    monkeypatch.setenv("COLUMNS", "80")
    results = write_tables(tmp_path)
    results.print()
    stdout = capsys.readouterr().out
    lines = stdout.splitlines()
    assert max(map(len, lines)) <= 80
    for section, required_columns in zip(
        results.sections, ({"hit@1", "mrr"}, {"bleu-2", "rare_f1", "ppl", "topic_rate"}), strict=True
    ):
        table = drop_optional_columns(section.leaderboards[0], Console())
        assert required_columns <= set(table.header)
        label, *cells = table.blocks[0][0]
        actual_rows = [re.split(" {2,}", line.strip())[1:] for line in lines if line.startswith(label.text[:16])]
        assert actual_rows == [[(cell.short_text or cell.text) + "*" * cell.star for cell in cells]]
    text = normalize_whitespace(stdout)
    assert text.count("bonus = target bonus, embed. = embeddings only.") == 1
    assert "Not shown: bleu-1, bleu-2-only" in text
    assert "fingerprint" not in text


def test_markdown_renders_provenance_once_after_tables(tmp_path):
    for model in ("net", "other"):
        save_runs(tmp_path, model, 0.5, [0], weights=[f"org/{model}"])
        save_runs(tmp_path, model, 0.4, [0], weights=[f"org/{model}"], variant=make_ablation("less"))
    files = write_tables(tmp_path).render_files()
    for filename in ("leaderboard.md", "ablations.md"):
        tables, provenance = files[filename].split("## Provenance")
        assert "fingerprint" not in tables
        assert provenance.count("fingerprint") == 1
        assert "|" not in provenance
    assert "Ablations of NET: Starting weights: org/net." in provenance
    assert "fingerprint" in files["latex/toy_target_topic_net_ablations.tex"]


def test_provenance_lists_devices_only_if_any_run_used_gpu(tmp_path):
    for model in ("net", "other", "third"):
        save_runs(tmp_path, model, 0.5, [0], hardware={"device": "cpu"})
    assert "Trained on" not in write_tables(tmp_path).render_files()["leaderboard.md"]
    save_runs(tmp_path, "net", 0.5, [1], hardware={"device": "A100"})
    leaderboard = write_tables(tmp_path).render_files()["leaderboard.md"]
    assert "Trained on: A100 and CPU for NET; CPU for the rest." in leaderboard
