"""Tests of `bench.score_personas`."""

import json

import pytest

import bench
from bench import BenchError
from tests.helpers import run_in_process


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("personas")
    run_in_process("petd", "demo", changes={"petd.max_steps": 5}, seeds=1, out=directory)
    return directory


def test_persona_selections_are_scored_against_user_labels(output_directory, tmp_path):
    predictions_path = next(output_directory.glob("runs/**/petd/**/predictions.jsonl"))
    prediction = json.loads(predictions_path.read_text().splitlines()[0])
    labels_path = tmp_path / "labels.jsonl"
    labels_path.write_text(json.dumps({"id": prediction["id"], "personas": [prediction["personas"][0], 99]}))
    scores = bench.score_personas(output_directory, labels_path)
    assert scores[["precision", "recall"]].values.tolist() == [[1 / len(prediction["personas"]), 0.5]]


def test_score_personas_rejects_unknown_id(output_directory, tmp_path):
    labels_path = tmp_path / "labels.jsonl"
    labels_path.write_text(json.dumps({"id": "unknown-id", "personas": []}))
    with pytest.raises(BenchError, match="1 id: unknown-id"):
        bench.score_personas(output_directory, labels_path)
