"""Trains models briefly and compares their scores with the committed baseline. The classes can run in parallel."""

import shutil

import pytest
import torch

import bench
from bench.models.topic_baselines import Copy
from tests.helpers import run_in_process
from tests.regression.plan import BASELINE_DIRECTORY, BASELINE_SEED_COUNT, REAL_DATASET, train_models

UPDATE_HINT = "If the change is intended, run ./run_all.sh accept"
DEMO_MODELS = ["dkrn", "sgta", "copy", "persona-copy", "popular"]


def compare_with_baseline(output_directory, dataset="demo", models=DEMO_MODELS):
    """Return the result of `bench.check` against the baseline of `dataset`, with a tolerance for seed noise.

    Another processor's rounding can change the scores of a briefly trained model as much as another seed does.
    """
    return bench.check(output_directory, BASELINE_DIRECTORY / dataset, models, fail_on_rise=True)


class TestRealDataset:
    @pytest.mark.real_data
    @pytest.mark.parametrize(
        ("models", "tasks"),
        [(["dkrn", "sgta", "petd"], "topic"), pytest.param(None, "topic,reply", marks=pytest.mark.slow)],
        ids=["three", "all"],
    )
    def test_scores_match_baseline(self, tmp_path, models, tasks):
        train_models(REAL_DATASET, tmp_path, models, tasks=tasks)
        result = compare_with_baseline(tmp_path, REAL_DATASET, models)
        assert result.code == 0, [*result.messages, UPDATE_HINT]


class TestDemoDataset:
    @pytest.fixture(scope="class")
    @classmethod
    def trained_directory(cls, tmp_path_factory):
        train_models("demo", directory := tmp_path_factory.mktemp("regression"), DEMO_MODELS, tasks="topic")
        return directory

    @pytest.fixture
    def output_directory(self, trained_directory, tmp_path):
        return shutil.copytree(trained_directory, tmp_path / "output", ignore=shutil.ignore_patterns("checkpoint.zip"))

    def test_scores_match_baseline(self, trained_directory):
        result = compare_with_baseline(trained_directory)
        assert result.code == 0, [*result.messages, UPDATE_HINT]

    @pytest.mark.slow
    def test_scores_of_all_models_match_baseline(self, tmp_path):
        """In the default tests, `test_first_steps` covers the replies, and the models that are not in `DEMO_MODELS`."""
        train_models("demo", tmp_path)
        result = compare_with_baseline(tmp_path, models=None)
        assert result.code == 0, [*result.messages, UPDATE_HINT]

    @pytest.mark.slow
    def test_scores_of_new_seed_match_baseline(self, tmp_path):
        models = ["sgta", "petd", "dkrn"]
        train_models("demo", tmp_path, models, tasks="topic", first_seed=BASELINE_SEED_COUNT + 1)
        result = compare_with_baseline(tmp_path, models=models)
        assert result.code == 0, result.messages

    @pytest.mark.skipif(torch.cuda.is_available(), reason="only a forked run inherits the patched class")
    def test_check_detects_model_regression(self, tmp_path, monkeypatch):
        monkeypatch.setattr(Copy, "predict", lambda model, queries, predict=Copy.predict: -predict(model, queries))
        run_in_process("copy", "demo", profile="quick", out=tmp_path / "output", cases=False)
        result = compare_with_baseline(tmp_path / "output", models=["copy", "popular"])
        metric_messages = [message for message in result.messages if message.startswith("demo/")]
        assert result.code == 1
        assert metric_messages
        assert all("/copy/" in message for message in metric_messages)

    def test_check_detects_edited_table_cell(self, output_directory):
        table_path = output_directory / "leaderboard.md"
        table_path.write_text(table_path.read_text(encoding="utf-8").replace("**0.", "**1.", 1), encoding="utf-8")
        result = compare_with_baseline(output_directory)
        assert result.code == 1
        assert "leaderboard.md, line" in result.messages[0]

    def test_check_detects_missing_result(self, output_directory):
        shutil.rmtree(output_directory / "runs/demo/target/topic/sgta")
        bench.write_report(output_directory)
        result = compare_with_baseline(output_directory)
        assert result.code == 1
        assert "topic/sgta/" in result.messages[0]
        assert "missing" in result.messages[0]
