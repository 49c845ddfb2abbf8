"""Two trivial topic baselines that run on any dataset. They are the lower bound for a trained model."""

from collections.abc import Sequence

import numpy as np

from bench.data.examples import Query, TrainingData
from bench.model import Model


class Popular(Model):
    """Ranks topics by how often they are a training label."""

    name = "popular"
    group = "trivial"
    deterministic = True

    def train(self, data: TrainingData) -> None:
        """Store each topic's training label count."""
        self.counts = data.label_counts.astype(np.float32)

    def predict(self, queries: Sequence[Query]) -> np.ndarray:
        """Return the training label counts as the scores of every query, [queries, topics]."""
        return np.tile(self.counts, (len(queries), 1))


class Copy(Popular):
    """The target's topics, last first; then the path, newest first; then popular."""

    name = "copy"
    group = "trivial"

    def predict(self, queries: Sequence[Query]) -> np.ndarray:
        """Return the label counts, [queries, topics], with the path's and the target's topics scored above them."""
        scores, offset = super().predict(queries), self.counts.max() + 1
        for row, query in zip(scores, queries, strict=True):
            for recency, topic in enumerate((*query.path, *query.target)):
                row[topic] = offset + recency
        return scores
