"""Ranker: a topic predictor designed for this project. See docs/models/ranker.md."""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from bench.data.examples import Query, TrainingData
from bench.model import Prediction
from bench.nn.batching import Batch, Columns, count_rows
from bench.nn.functions import compute_masked_average
from bench.nn.model import NeuralModel, NeuralSettings
from bench.nn.pretrained.encoder import PretrainedEncoder
from bench.nn.trainer import Stage
from bench.settings import Range

from .candidates import CandidateBuilder, CandidateRows, build_label_mask, concatenate_rows
from .matrices import find_top_columns
from .network import CandidateScorer
from .trees import BoostedTrees, load_lightgbm

LEARNING_RATE_DECAY = 0.7


class RankerSettings(NeuralSettings):
    english_encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """Replaces `encoder` on English data, because a sentence encoder gives better embeddings of single words."""
    candidates: int = Field(100, ge=2)
    """The number of topics that are scored per query. The others rank below them, in the proposal mixture's order."""
    negatives: PositiveInt = 31
    """The number of negative candidates that accompany a label in training."""
    turns: PositiveInt = 200_000
    """The maximum number of turns on which the learners train. The count statistics always use all training turns."""
    folds: int = Field(10, ge=2)
    width: int = Field(128, ge=2)
    learning_rate: PositiveFloat = 3e-3
    weight_decay: NonNegativeFloat = 0.05
    patience: PositiveInt = 4
    """The number of epochs or boosting rounds without validation improvement that triggers early stopping."""
    trees: NonNegativeInt = 0
    """The maximum number of trees, or 0 for no limit."""
    leaves: int = Field(31, ge=2, le=131_072)
    tree_learning_rate: PositiveFloat = 0.06
    tree_weight: float = Field(0.2, ge=0, le=1)
    """The weight of the trees' score in the ensemble. The network's score has the remainder."""


class Ranker(NeuralModel):
    """Proposes topics from training counts, and ranks them with boosted trees and a small network."""

    name = "ranker"
    title = "Ranker"
    group = "ours"
    optional_inputs = ("graph",)
    Settings = RankerSettings
    profiles = {
        "cpu": {"candidates": 64, "leaves": 15, "tree_learning_rate": 0.08},
        "quick": {
            "turns": 1500,
            "english_encoder": "small",
            "candidates": 32,
            "negatives": 15,
            "width": 64,
            "tree_weight": 0.5,
            "folds": 4,
            "epochs": 4,
            "trees": 75,
            "tree_learning_rate": 0.2,
        },
        "suite": {"folds": 3, "trees": 10},
    }
    search = {
        "learning_rate": Range(1e-3, 1e-2, log=True),
        "tree_learning_rate": Range(0.03, 0.2, log=True),
        "leaves": Range(7, 63, log=True),
        "dropout": Range(0.0, 0.3),
    }

    def train(self, data: TrainingData) -> None:
        """Fit the candidate builder, then the network, then the trees, which are validated on the combined score."""
        load_lightgbm()  # Fail before the feature computation, which takes minutes on a large dataset.
        settings = self.settings
        encoder_name = settings.english_encoder if data.language == "en" else settings.encoder
        encoder = PretrainedEncoder(encoder_name, data, self.context.device)
        self.weights = encoder.weight_sources
        self.candidate_builder = CandidateBuilder(data, encoder.embed_sentences(data.topics), settings.candidates)
        train_rows, valid_rows = self._build_split_rows(data)
        embeddings = self.candidate_builder.topic_features.embeddings
        self.network = CandidateScorer(train_rows["features"].shape[-1], embeddings, settings.width, settings.dropout)
        self.network.to(self.context.device)
        self.train_stage(self._build_stage(train_rows, valid_rows, data))
        network_scores, self.trees = self._compute_network_scores(valid_rows), BoostedTrees()

        def compute_ensemble_mrr(tree_scores: np.ndarray) -> float:
            return compute_mrr(self._combine_scores(network_scores, tree_scores), valid_rows, data)

        self.curve += self.trees.fit_booster(train_rows, valid_rows, settings, self.context, compute_ensemble_mrr)
        self.converged &= self.trees.converged

    def predict(self, queries: Sequence[Query]) -> Prediction:
        """Return the scores and the candidate mask, each of shape `[queries, topics]`.

        A candidate has the ensemble's score. Other topics have the mixture's log-probability.
        """
        score_chunks, mask_chunks = [], []
        for rows, scores in self.candidate_builder.iter_row_chunks(queries):
            ensemble_scores = self._combine_scores(self._compute_network_scores(rows), self.trees(rows))
            np.put_along_axis(scores, rows["topics"], ensemble_scores, 1)
            score_chunks.append(scores)
            mask_chunks.append(np.zeros(scores.shape, dtype=bool))
            np.put_along_axis(mask_chunks[-1], rows["topics"], True, 1)
        return Prediction(np.concatenate(score_chunks), np.concatenate(mask_chunks))

    def encode(self, queries: Sequence[Query]) -> CandidateRows:
        """Return the candidate topics, base scores and scaled features of `queries`."""
        return concatenate_rows([rows for rows, _ in self.candidate_builder.iter_row_chunks(queries)])

    def build_topic_stage(self, data: TrainingData) -> Stage:
        return self._build_stage(*self._build_split_rows(data), data)

    def loss(self, batch: Batch) -> Tensor:
        """Return the mean negative log-probability of the labels under a softmax over the candidates, as a scalar."""
        return compute_masked_average(-self.network(batch).float().log_softmax(-1), batch["is_label"])

    def build_optimizer(self, stage: Stage, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, weight_decay=self.settings.weight_decay, fused=True)

    def get_learning_rate_factor(self, stage: Stage, step: int, epoch: int) -> float:
        """Return the learning rate factor: linear warm-up in the first epoch, then exponential decay per epoch."""
        return min(step * stage.batch_size / count_rows(stage.columns), LEARNING_RATE_DECAY**epoch)

    def _build_split_rows(self, data: TrainingData) -> tuple[CandidateRows, CandidateRows]:
        """Fit the candidate builder, and return the training rows and the validation rows, both with `is_label`."""
        train_rows = self.candidate_builder.fit_training_rows(data, self.settings, self.context)
        valid_rows = self.encode([example.query for example in data.valid.topic_examples])
        valid_rows["is_label"] = build_label_mask(valid_rows["topics"], data.valid.topic_examples, len(data.topics))
        return train_rows, valid_rows

    def _build_stage(self, train_rows: CandidateRows, valid_rows: CandidateRows, data: TrainingData) -> Stage:
        """Return the network's training stage, which is validated on the MRR of `valid_rows`."""
        return Stage(
            name="network",
            module=self.network,
            columns=train_rows,
            loss=self.loss,
            validate=lambda: compute_mrr(self._compute_network_scores(valid_rows), valid_rows, data),
            learning_rate=self.settings.learning_rate,
            batch_size=self.settings.batch_size,
            epochs=self.settings.epochs,
            max_steps=self.settings.max_steps,
        )

    def _combine_scores(self, network_scores: np.ndarray, tree_scores: np.ndarray) -> np.ndarray:
        return network_scores + self.settings.tree_weight * (tree_scores - network_scores)

    @torch.no_grad()
    def _compute_network_scores(self, rows: Columns) -> np.ndarray:
        """Return the network's scores for `rows`, of shape `[queries, candidates]`."""
        return torch.cat([self.network(batch) for batch in self.iter_batches(rows)]).cpu().numpy()


def compute_mrr(scores: np.ndarray, valid_rows: CandidateRows, data: TrainingData) -> float:
    """Return the mean reciprocal rank of the validation labels under `scores`, of shape `[queries, candidates]`.

    A label outside the candidates contributes zero, because the learners cannot change its rank.
    """
    ranks = 1 + np.take_along_axis(valid_rows["is_label"], find_top_columns(scores, scores.shape[1]), 1).nonzero()[1]
    return float((1 / ranks).sum() / sum(len(example.labels) for example in data.valid.topic_examples))
