"""Fixtures that train a model for a few steps on a small subset of the synthetic dataset."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest

from bench.data.corpus import Corpus
from bench.data.dataset import DataFolder
from bench.data.examples import Example, Query, TrainingData, build_topic_id_map, build_training_data, make_split
from bench.data.load import prepare
from bench.inference.batch_inference import predict_batch
from bench.model import Model, RunContext
from bench.registry import load_synthetic_dataset
from bench.runs.storage.checkpoint import load_with_current_code, save_checkpoint
from bench.runs.storage.run_store import CHECKPOINT_FILE
from bench.runs.training import train_model
from bench.scoring.ranking import compute_ranking_scores
from bench.tasks import get_task

SHORT_TRAINING_SETTINGS = {
    "max_steps": 3,
    "reply_max_steps": 3,
    "batch_size": 16,
    "reply_batch_size": 16,
    "reply_tokens": 12,
}


@cache
def load_small_corpus() -> Corpus:
    """Return 24 training, 3 validation and 4 test dialogues of the synthetic dataset."""
    return prepare(load_synthetic_dataset(), DataFolder.find()).truncate_splits(24, 3, 4)


class ModelFixture:
    """Trains and queries one model class on the small synthetic corpus."""

    def __init__(
        self, model_class: type[Model], device: str = "cpu", overrides: Mapping[str, Any] | None = None
    ) -> None:
        """`overrides` are settings for every model that this fixture trains, such as a server's address."""
        self.model_class, self.device, self.setting_overrides = model_class, device, dict(overrides or {})
        self.corpus = load_small_corpus()
        self._models_by_task: dict[str, Any] = {}

    def build_settings(self, **overrides: Any) -> Any:
        """Return the settings of the `quick` profile, limited to a few steps, with `overrides` applied last."""
        limits = {
            name: value
            for name, value in SHORT_TRAINING_SETTINGS.items()
            if name in self.model_class.Settings.model_fields
        }
        return self.model_class.build_settings(
            "quick", limits | self.model_class.get_profile_overrides("suite") | self.setting_overrides | overrides
        )

    def build_training_data(self, track: str = "target", corpus: Corpus | None = None) -> TrainingData:
        """Return the training data of `corpus` (by default `self.corpus`) for `track`."""
        return build_training_data(corpus or self.corpus, track, self.build_settings().history, synthetic=True)

    def train_model(
        self, task: str = "topic", data: TrainingData | None = None, seed: int = 0, **overrides: Any
    ) -> Any:
        """Return a new model trained for `task` on `data` (by default the small corpus), with setting `overrides`."""
        return train_model(
            self.model_class,
            self.build_settings(**overrides),
            RunContext(task, seed, self.device),
            data or self.build_training_data(),
        )

    def save_and_reload_model(self, model: Model, directory: Path) -> Model:
        """Save a checkpoint of `model` in `directory`, and return the model that is loaded from it."""
        save_checkpoint(directory / CHECKPOINT_FILE, model, self.corpus.topics, {})
        model.to(self.device)
        return load_with_current_code(directory, self.device)

    def get_trained_model(self, task: str = "topic") -> Any:
        """Return the model for `task`, which is trained on first use and shared between tests."""
        if task not in self._models_by_task:
            self._models_by_task[task] = self.train_model(task)
        return self._models_by_task[task]

    def build_examples(self, task: str = "topic", track: str = "target") -> list[Example]:
        """Return the examples of the test split that `task` scores."""
        split = make_split(
            self.corpus.test, build_topic_id_map(self.corpus.topics), track, self.build_settings().history
        )
        return list(filter(get_task(task).example_filter, split.examples))

    def build_queries(self, task: str = "topic", track: str = "target") -> list[Query]:
        """Return the queries of the test split that `task` scores."""
        return [example.query for example in self.build_examples(task, track)]

    def compute_scores(self, model: Model, queries: Sequence[Query]) -> np.ndarray:
        """Return the ranking scores of `model` for `queries`, of shape `[queries, topics]`."""
        return compute_ranking_scores(predict_batch(model, queries, len(self.corpus.topics)))

    def build_edge_case_queries(self) -> list[Query]:
        """Return edge cases from real data: empty turns, no history, no personas, an unseen user, and long input."""
        query = self.build_queries()[-1]
        empty_history = tuple(replace(utterance, text="", topics=()) for utterance in query.history)
        long_history = tuple(replace(utterance, text="zyx 龘 🙂 " * 200) for utterance in query.history)
        return [
            replace(query, history=empty_history, turn_topics=((),) * len(query.turn_topics), rejected=(), target=()),
            replace(query, history=(), turn_topics=(), rejected=(), personas=(), user=None, target=()),
            replace(query, personas=()),
            replace(query, user="never seen", personas=("a sentence that nobody wrote",)),
            replace(query, history=long_history, turn_topics=query.turn_topics * 40),
        ]


class BaseChecks:
    """The pytest fixture and helper methods that the topic and reply tests share."""

    model: ClassVar[type[Model]]
    device: ClassVar[str] = "cpu"

    @pytest.fixture(scope="class")
    @classmethod
    def fixture(cls) -> ModelFixture:
        return ModelFixture(cls.model, cls.device)

    def require_task(self, task: str) -> None:
        """Skip the test unless the model supports `task`."""
        if task not in self.model.tasks:
            pytest.skip(f"{self.model.name} does not support the {task} task")

    def assert_scores_match(self, actual: Any, expected: Any, message: str) -> None:
        """Assert equality on a CPU, and equality within 1e-3 on a GPU, whose summation order is nondeterministic."""
        tolerance = 0 if self.device == "cpu" else 1e-3
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=message)

    def require_reproducible_training(self) -> None:
        """Skip the test unless `device` is the CPU."""
        if self.device != "cpu":
            pytest.skip("training is exactly reproducible only on a CPU")


@contextmanager
def assert_explicit_device() -> Iterator[None]:
    """Raise `AssertionError` if the block creates a tensor without `device=`.

    The default device is set to `meta`, so the check needs no GPU.
    """
    import torch
    from torch.overrides import TorchFunctionMode

    class MetaTensorGuard(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            # A zero-dimensional tensor can be combined with tensors on any device.
            if isinstance(result, torch.Tensor) and result.is_meta and result.dim():
                raise AssertionError(f"{func.__name__} created a tensor without `device=`, which would fail on a GPU")
            return result

    with torch.device("meta"), MetaTensorGuard():
        yield
