"""Commands lose none of a user's files, and match predictions to the dialogues that they were made for."""

import json
import re
from pathlib import Path

import pytest

import bench
from bench import BenchError
from bench.data.user.dataset import UserDataset
from tests.data.markup import MARKUP_TEMPLATES
from tests.helpers import run_in_process
from tests.report.factories import extract_release

TOPICS = ["rain", "film", "boat", "chess", "bread", "wind"]


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture(autouse=True)
def dialogues(tmp_path, monkeypatch):
    """The dialogues of `log.jsonl` in the working directory, which have no ids."""
    monkeypatch.chdir(tmp_path)
    records = [
        {
            "turns": [
                {"speaker": "ab"[turn % 2], "text": f"see {index} {topic}", "topics": [topic]}
                for turn, topic in enumerate(TOPICS * 4)
            ]
        }
        for index in range(20)
    ]
    write_lines("log.jsonl", records)
    return records


def build_true_predictions():
    turns = [turn for dialogue in UserDataset(Path("log.jsonl")).read(None).test for turn in dialogue.turns[1:]]
    return [
        {"id": query_id, "topics": [*turn.labels, *TOPICS], "reply": turn.text}
        for query_id, turn in zip(bench.export("log.jsonl")["id"], turns, strict=True)
    ]


def score_lines(lines):
    write_lines("predictions.jsonl", lines)
    return bench.score("predictions.jsonl", "log.jsonl", "mine", "out").scores.set_index("metric")["mean"]


def test_markup_does_not_change_scores():
    lines = build_true_predictions()
    assert len(lines) >= len(MARKUP_TEMPLATES)
    for line, template in zip(lines, MARKUP_TEMPLATES, strict=False):
        line["reply"], line["topics"][0] = (
            template.replace("ANSWER", text) for text in (line["reply"], line["topics"][0])
        )
    assert score_lines(lines)[["hit@1", "bleu-2"]].tolist() == [1, 1]


def test_predictions_for_reordered_dialogues_are_rejected(dialogues):
    lines = build_true_predictions()
    write_lines("log.jsonl", dialogues[::-1])
    with pytest.raises(BenchError, match="had other text"):
        score_lines(lines)


def test_ids_of_release_0_2_0_still_score():
    lines = [line | {"id": re.sub(r"~\w+", "", line["id"])} for line in build_true_predictions()]
    assert score_lines(lines)["hit@1"] == 1


def test_scored_replies_can_be_rated():
    score_lines(build_true_predictions())
    assert [path.exists() for path in bench.write_sheets("out", raters=1)] == [True]


def test_export_replaces_only_unmodified_export():
    expected = Path("log.jsonl").read_bytes()
    with pytest.raises(BenchError, match="not an unmodified export"):
        bench.export("log.jsonl", "log.jsonl")
    assert Path("log.jsonl").read_bytes() == expected
    bench.export("log.jsonl", "queries.jsonl")
    bench.export("log.jsonl", "queries.jsonl", split="valid")
    Path("queries.jsonl").write_text(Path("queries.jsonl").read_text().replace('"id"', '"reply": "mine", "id"'))
    with pytest.raises(BenchError, match="not an unmodified export"):
        bench.export("log.jsonl", "queries.jsonl")


def test_commands_keep_copied_edited_and_foreign_files():
    Path("out/failures").mkdir(parents=True)
    for name in "out/failures/notes.log", "out/scores.csv":
        Path(name).write_text("mine")
    run_in_process("copy", "log.jsonl", out="out")
    table_path = next(Path("out/latex").iterdir())
    for path in table_path.with_name("table1.tex"), table_path, Path("out/leaderboard.md"), Path("out/repeat.toml"):
        path.write_text(table_path.read_text() + "mine")
    run_in_process("copy", "log.jsonl", out="out")
    preserved_names = {path.name for path in Path("out").rglob("*.*") if path.read_bytes().endswith(b"mine")}
    assert preserved_names == {
        *("notes.log", "scores.edited.csv", "table1.tex", "leaderboard.edited.md", "repeat.edited.toml"),
        f"{table_path.stem}.edited.tex",
    }
    assert bench.check("out", "out").code == 0


def test_report_keeps_edits_in_directory_of_release_0_2_0(tmp_path):
    directory = extract_release("0.2.0", tmp_path / "released")
    text = next((directory / "latex").iterdir()).read_text() + "mine"
    for name in "latex/table1.tex", "leaderboard.md":
        (directory / name).write_text(text)
    bench.write_report(directory)
    assert (directory / "latex/table1.tex").read_text() == text
    assert (directory / "superseded/tables/leaderboard.md").read_text() == text
