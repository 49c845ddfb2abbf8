"""Global topic expansion (section 3.3): the vector that Eq. 7 adds to each path entry."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.nn.batching import Batch
from bench.nn.functions import build_mlp, encode_multi_hot, lookup

from .layers import apply_straight_through, build_square_linear, compute_scores
from .settings import PETDSettings


class ExpansionInputs(NamedTuple):
    """The embeddings that `TopicExpansion` takes as input."""

    topics: Tensor
    """All topic embeddings, `[topics, width]`."""
    personas: Tensor
    """The embeddings of the batch's distinct personas, `[distinct personas, width]`."""
    turns: Tensor
    """Each path entry's utterance, user and entry states, concatenated as in Eq. 4, `[batch, length, 3 * width]`."""


def pool_nearest_topics(
    queries: Tensor, topic_embeddings: Tensor, top_k: int, excluded: Tensor | None = None
) -> Tensor:
    """Return the softmax-weighted mean embedding of each query's `top_k` highest-scoring topics, `[..., width]`.

    The top-k selection has no gradient. `excluded`, `[..., topics]`, masks at most one topic per query.
    """
    with torch.no_grad():
        scores = compute_scores(queries, topic_embeddings)
        if excluded is not None:
            scores.masked_fill_(excluded, -torch.inf)
        top_ids = scores.topk(min(top_k, len(topic_embeddings) - (excluded is not None)), sorted=False).indices
    top_embeddings = functional.embedding(top_ids, topic_embeddings)
    weights = (queries.unsqueeze(-2) * top_embeddings).sum(-1).div(topic_embeddings.shape[-1] ** 0.5).softmax(-1)
    return (weights.unsqueeze(-1) * top_embeddings).sum(-2)


def pool_similar_topics(batch: Batch, topic_embeddings: Tensor, top_k: int) -> Tensor:
    """Return the weighted mean of the `top_k` other topics nearest to each path entry, `[batch, length, width]`."""
    path = batch["path"]
    return pool_nearest_topics(
        lookup(topic_embeddings, path),
        topic_embeddings,
        top_k,
        encode_multi_hot(path.unsqueeze(-1), len(topic_embeddings)),
    )


def pool_cooccurring_topics(batch: Batch, topic_embeddings: Tensor, top_k: int) -> Tensor:
    """Return the count-weighted sum of each path entry's `top_k` most co-occurring topics, `[batch, length, width]`."""
    counts, top_ids = batch["cooccurrence"].topk(min(top_k, len(topic_embeddings)))
    return lookup(
        (counts.unsqueeze(-1) * functional.embedding(top_ids, topic_embeddings)).sum(-2), batch["cooccurrence_index"]
    )


class TopicExpansion(nn.Module):
    """Sums the global topics of the personas that are relevant to each path entry's turn."""

    def __init__(self, settings: PETDSettings) -> None:
        super().__init__()
        self.top_k, self.source = settings.persona_topics, settings.expansion
        self.correspondence = build_square_linear(settings)
        self.relevance = build_mlp(3 * settings.width, settings.width, settings.width, settings.dropout)

    def forward(self, batch: Batch, embeddings: ExpansionInputs) -> Tensor:
        """Return the vector to add to each path entry, `[batch, length, width]`."""
        index = batch["personas_index"]
        global_topics = pool_nearest_topics(
            self.correspondence(embeddings.personas), embeddings.topics, self.top_k
        )  # Eq. 3
        scores = compute_scores(self.relevance(embeddings.turns), lookup(embeddings.personas, index))  # Eq. 4
        # The global topic vector of padding is zero, so its score has no effect.
        expansion = scores.sigmoid() * apply_straight_through(scores > 0, scores) @ lookup(global_topics, index)
        if self.source == "personas":
            return expansion
        # An ablation changes the direction of the added vector and preserves its norm.
        ablated_expansion = (pool_similar_topics if self.source == "similarity" else pool_cooccurring_topics)(
            batch, embeddings.topics, self.top_k
        )
        return functional.normalize(ablated_expansion, dim=-1) * expansion.norm(dim=-1, keepdim=True)
