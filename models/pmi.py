"""PMI: topic transitions counted on the training split. See docs/models/pmi.md."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from bench.data.examples import Query, TrainingData
from bench.metadata import PublishedResult
from bench.model import Prediction
from bench.nn.batching import Batch, Columns

from ._keyword_guided import TANG_CITATION, KeywordGuidedRetriever, compute_closeness_mask, has_targets
from ._sparse import CurrentTopicSumColumn, count_label_transitions

SMOOTHING = 0.5
"""Pseudocount that is added to each transition count."""


class PMIScorer(nn.Module):
    """Computes s_j = Σ_i log P(i | j) as the log-probability of an unseen pair plus a sparse gain for seen pairs."""

    unseen_log_probabilities: Tensor
    topic_embeddings: Tensor | None

    def __init__(self, transition_totals: np.ndarray, topic_embeddings: Tensor | None) -> None:
        """`transition_totals` counts the transitions into each topic. `topic_embeddings` enables the closeness rule."""
        super().__init__()
        log_probabilities = np.log(
            SMOOTHING / (1 + transition_totals.astype(np.float64) + SMOOTHING * len(transition_totals))
        )
        self.register_buffer("unseen_log_probabilities", torch.from_numpy(log_probabilities), persistent=False)
        self.register_buffer("topic_embeddings", topic_embeddings, persistent=False)

    def forward(self, batch: Batch) -> Prediction:
        """Return the topic scores, [batch, topics], with the closeness mask unless `topic_embeddings` is None."""
        scores = batch["log_gains"] + (batch["current"] >= 0).sum(1, keepdim=True) * self.unseen_log_probabilities
        return Prediction(
            scores, None if self.topic_embeddings is None else compute_closeness_mask(self.topic_embeddings, batch)
        )


class PMI(KeywordGuidedRetriever):
    """Ranks topics by their pointwise mutual information with the current ones, and retrieves a reply."""

    name = "pmi"
    title = "PMI"
    group = "other"
    citation = TANG_CITATION
    deterministic = True
    seeded_tasks = ("reply",)
    search = {}
    published = [
        PublishedResult(
            family="tgredial",
            track="target",
            source="Zhou et al. 2020, Table 3",
            protocol="By label. Listed with the target, but far below copying it, so compare with no-target runs.",
            figures={"hit@1": 0.0349, "hit@3": 0.0927, "hit@5": 0.1290},
        )
    ]

    def build(self, data: TrainingData) -> nn.Module:
        """Count the topic transitions in `data`, and return the scorer."""
        counts = count_label_transitions(data)
        self.log_gains = (counts / SMOOTHING).log1p()
        return PMIScorer(
            counts.sum(0), self.build_embeddings(data, data.topics).detach() if has_targets(data) else None
        )

    def encode(self, queries: Sequence[Query]) -> Columns:
        """Return the base columns and `log_gains`: the gains over an unseen pair, summed over the current topics."""
        return {**super().encode(queries), "log_gains": CurrentTopicSumColumn(queries, self.log_gains)}

    def train_network(self, data: TrainingData) -> None:
        """Do nothing: `build` has computed the counts, and the scorer has no trainable parameters."""
