import re

import openpyxl
import pytest

import bench
from bench import BenchError
from bench.metrics.judge import parse_ratings
from tests.models.mock_server import run_mock_server


def rate_reply(reply):
    return len(reply) % 3


def answer_prompt(prompt):
    rating = rate_reply(re.search("Reply to rate:\nB: (.*)", prompt)[1])
    return f"**Relevance**: {rating}\nfluency: 2\ninformativeness: {2 - rating}"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))
    with run_mock_server() as server:
        server.handle_prompt = answer_prompt
        server.changes = {f"llm-judge.{key}": value for key, value in (server.settings | {"dialogues": 50}).items()}
        yield server


def test_judge_is_blind_announces_requests_and_agrees_with_identical_human_ratings(server, output_directory, capsys):
    results = bench.write_report(output_directory, metrics="llm-judge", changes=server.changes)
    assert f"up to {len(server.prompts)} requests to mock-7b" in capsys.readouterr().err
    assert 50 < len(server.prompts) <= 100
    assert not any("-reply" in prompt for prompt in server.prompts)
    assert results.scores.query("metric == 'model-labelled-fluency'")["mean"].tolist() == [2, 2]

    server.request_bodies.clear()
    assert "Model-labelled: mock-7b" in bench.table(output_directory, metrics="llm-judge")
    (sheet_path,) = bench.write_sheets(output_directory, 1, 10)
    workbook = openpyxl.load_workbook(sheet_path)
    for *_, reply, relevance, fluency, informativeness in workbook.worksheets[0].iter_rows(min_row=2):
        relevance.value, fluency.value, informativeness.value = rate_reply(reply.value), 1, rate_reply(reply.value)
    workbook.save(sheet_path)
    bench.read_sheets(output_directory, [sheet_path])
    expected = "relevance 1.00 (n = 20), fluency not defined (n = 20), informativeness -1.00 (n = 20)"
    assert expected in (output_directory / "leaderboard.md").read_text()
    assert server.prompts == []


def test_judge_rejects_mostly_invalid_responses(server, demo_runs):
    server.set_responses("It is a fine reply.")
    with pytest.raises(BenchError, match="gave no valid rating"):
        bench.table(demo_runs, metrics="llm-judge", changes=server.changes)


def test_judge_requires_server_settings(demo_runs):
    with pytest.raises(BenchError, match=r"--set llm-judge\.base_url="):
        bench.table(demo_runs, metrics="llm-judge")


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ('{"relevance": 1, "fluency": "2", "informativeness": 0}', [1, 2, 0]),
        ("<think>relevance: 0</think>Relevance: 2/2\nFluency = 1\nInformativeness：0", [2, 1, 0]),
        ("relevance: 3\nfluency: 1\ninformativeness: 1", []),
        ("relevance: 1.5\nfluency: 1\ninformativeness: 1", []),
        ("relevance: 1\nfluency: 1", []),
        ("relevance: 1\nfluency: 1\ninformativeness: 1\nrelevance: 2", []),
    ],
)
def test_ratings_are_parsed_only_if_unambiguous(response, expected):
    assert list(parse_ratings(response).values()) == expected
