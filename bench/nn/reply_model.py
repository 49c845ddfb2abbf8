"""Base class for models that also produce replies with a network, by generation or by retrieval."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from bench.data.examples import Example, Query, TrainingData
from bench.model import REPLY_TOPIC_COUNT, Model, Prediction, Topics
from bench.nn.batching import Batch, Columns, Ragged
from bench.nn.model import NeuralModel, NeuralSettings
from bench.nn.trainer import Stage
from bench.scoring.ranking import compute_ranking_scores, get_tie_break_order, select_top_topics

RANKING_CHUNK_SIZE = 1024
"""Queries per `predict` call when predicting reply topics. It bounds the size of the [queries, topics] score array."""


class ReplySettings(NeuralSettings):
    """Settings of every `ReplyModel`. The `reply_*` fields configure the reply stage."""

    reply_learning_rate: PositiveFloat = 1e-3
    reply_batch_size: PositiveInt = 32
    reply_epochs: NonNegativeInt = 0
    reply_max_steps: NonNegativeInt = 0
    subwords: PositiveInt = 16_000
    """The maximum number of subword tokens learned from the training text."""


class ReplyModel(NeuralModel):
    """A topic selector, which the topic run trains and a reply run leaves frozen, and the reply network `replier`."""

    Settings: ClassVar[type[ReplySettings]] = ReplySettings
    profiles = {"cpu": {"subwords": 3000}, "quick": {"subwords": 2000, "reply_max_steps": 100}}
    tasks: ClassVar[Sequence[str]] = ("topic", "reply")

    Selector: ClassVar[type[NeuralModel] | None] = None
    """A model class that predicts the topics, using this model's settings. If None, `build` and `encode` are used."""
    joint: ClassVar[bool] = False
    """Whether a reply run trains a separate topic network jointly with `replier`; the reply loss then covers both.

    In joint training, `encode_reply` receives only the first label of a labelled turn. For an unlabelled turn it
    receives the topics that `context.topic_fit` predicts.
    """

    selector: NeuralModel
    """The trained instance of `Selector`, if that is not None."""
    replier: nn.Module
    """The reply network that `build_replier` returned."""

    @abstractmethod
    def build_replier(self, data: TrainingData) -> nn.Module:
        """Construct the reply network. It is called after `build`, in reply runs only.

        Args:
            data: The training and validation splits, the topic list and the graph.

        Returns:
            The module to store as `replier` and to train in the reply stage.
        """

    @abstractmethod
    def encode_reply(self, queries: Sequence[Query], topics: Topics) -> Columns:
        """Convert queries and their conditioning topics to the reply network's inputs.

        Args:
            queries: The queries to reply to.
            topics: For each query, the topic ids that the reply is conditioned on, best first.

        Returns:
            A mapping from column name to a column with one row per query.
        """

    @abstractmethod
    def encode_references(self, examples: Sequence[Example], data: TrainingData) -> Columns:
        """Return the columns that encode the reference replies of training or validation `examples`."""

    @abstractmethod
    def compute_reply_loss(self, batch: Batch) -> Tensor:
        """Return the scalar training loss of the reply stage on `batch`."""

    def validate_replies(self, columns: Columns) -> float:
        """Return the validation score of the reply stage: the negated mean of the batch losses."""
        losses = [self.compute_reply_loss(batch).item() for batch in self.iter_batches(columns)]
        return -sum(losses) / max(len(losses), 1)

    def select_training_topics(self, labels: Sequence[int], predicted_topics: Sequence[int]) -> Sequence[int]:
        """Return the conditioning topics of a training reply: the first of `labels`, then `predicted_topics`.

        A turn without a label, such as a recommendation, gets only predicted topics, as every turn does at test time.
        """
        return list(dict.fromkeys([*labels[:1], *predicted_topics]))[:REPLY_TOPIC_COUNT]

    def train(self, data: TrainingData) -> None:
        """Train the topic selector or reuse `context.topic_fit`. In a reply run, then build and train `replier`.

        Args:
            data: The training and validation splits, the topic list and the graph.
        """
        is_reply_task, topic_model = self.context.task == "reply", self.context.topic_fit
        if is_reply_task and self.joint:
            self.set_up_network(data)
        elif topic_model:
            vars(self).update(vars(topic_model) | vars(self), curve=list(topic_model.curve))
        elif self.predicts_topics:
            self.train_selector(data)
        if is_reply_task:
            self.replier = self.build_replier(data).to(self.context.device)
            if topic_model and _has_shared_parameters(topic_model, self.replier):
                (topic_model_copy := copy.deepcopy(topic_model)).to(self.context.device)
                self.context = replace(self.context, topic_fit=topic_model_copy)
            self.train_replier(data)

    def train_selector(self, data: TrainingData) -> None:
        """Train an instance of `Selector`, or this model's `network` if `Selector` is None."""
        if self.Selector is None:
            super().train(data)
            return
        self.selector = selector = self.Selector(self.settings, replace(self.context, task="topic"))
        selector.train(data)
        self.curve, self.converged = list(selector.curve), selector.converged
        self.weights = sorted({*self.weights, *selector.weights})

    def predict(self, queries: Sequence[Query]) -> Prediction:
        """Score every topic for each query, with `selector` if the class defines `Selector`.

        Args:
            queries: The queries to score.

        Returns:
            A `Prediction` of NumPy arrays, with scores of shape [queries, topics].
        """
        return super().predict(queries) if self.Selector is None else self.selector.predict(queries)

    def predict_reply_topics(self, queries: Sequence[Query], data: TrainingData) -> Topics:
        """Return the top-ranked topic ids of each query, which its reply would be conditioned on at test time."""
        if not self.predicts_topics:
            return [()] * len(queries)
        selector: Any = self.context.topic_fit or self
        chunks = (queries[start : start + RANKING_CHUNK_SIZE] for start in range(0, len(queries), RANKING_CHUNK_SIZE))
        chunk_scores = (compute_ranking_scores(selector.predict(chunk)) for chunk in chunks)
        return [
            row
            for scores in chunk_scores
            for row in select_top_topics(scores, REPLY_TOPIC_COUNT, get_tie_break_order(data.topics)).tolist()
        ]

    def train_replier(self, data: TrainingData) -> None:
        self.train_stage(self.build_reply_stage(data))

    def build_reply_stage(self, data: TrainingData) -> Stage:
        """Return the training stage of `replier`, which also trains `network` if `joint` is true."""
        settings = self.settings
        return Stage(
            name="reply",
            module=nn.ModuleList([self.network, self.replier]) if self.joint else self.replier,
            columns=self.encode_reply_examples(data.train.reply_examples, data),
            loss=self.compute_reply_loss,
            validate=partial(self.validate_replies, self.encode_validation_examples(data.valid.reply_examples, data)),
            learning_rate=settings.reply_learning_rate,
            batch_size=settings.reply_batch_size,
            epochs=settings.reply_epochs,
            max_steps=settings.reply_max_steps,
            by_length=(*self.by_length, "reply"),
        )

    def encode_reply_examples(self, examples: Sequence[Example], data: TrainingData) -> Columns:
        """Return the training columns of the reply stage: inputs, references and, if `joint`, the topic columns."""
        queries = [example.query for example in examples]
        rows_to_predict = [row for row, example in enumerate(examples) if not (self.joint and example.labels)]
        topics_by_row = dict(
            zip(
                rows_to_predict, self.predict_reply_topics([queries[row] for row in rows_to_predict], data), strict=True
            )
        )
        predicted_topics = [topics_by_row.get(row, ()) for row in range(len(examples))]
        labels = [example.labels if self.predicts_topics else () for example in examples]
        reply_topics = [self.select_training_topics(*pair) for pair in zip(labels, predicted_topics, strict=True)]
        return {
            **self.encode_reply(queries, reply_topics),
            **(self.encode_examples(examples, data) if self.joint else {}),
            **self.encode_references(examples, data),
        }

    def encode_validation_examples(self, examples: Sequence[Example], data: TrainingData) -> Columns:
        """Return the validation columns. They use predicted topics, so that early stopping matches test conditions."""
        queries = [example.query for example in examples]
        return {
            **self.encode_reply(queries, self.predict_reply_topics(queries, data)),
            **({"labels": Ragged(example.labels for example in examples)} if self.joint else {}),
            **self.encode_references(examples, data),
        }


def _has_shared_parameters(topic_model: Model, replier: nn.Module) -> bool:
    """Return whether training `replier` would modify parameters of the network of `topic_model`."""
    network = getattr(getattr(topic_model, "selector", topic_model), "network", None)
    return network is not None and not set(network.parameters()).isdisjoint(replier.parameters())
