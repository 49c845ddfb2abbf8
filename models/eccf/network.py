"""The context encoder, the relation-aware graph encoder, and the scoring of candidate topic nodes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bench.model import Prediction
from bench.nn.batching import Batch
from bench.nn.copy_head import CopyHead
from bench.nn.functions import MASKED_LOGIT, build_mlp, encode_multi_hot, lookup
from bench.nn.recurrent import Recurrent
from bench.nn.transformer import Memory

from .._target import TargetBonus
from .graph import EnhancedGraph
from .settings import ECCFSettings


class RelationAttention(nn.Module):
    """A Transformer layer in which a node attends to its neighbours. An edge's type embedding is added to the key."""

    def __init__(self, width: int, head_count: int, type_count: int, dropout: float) -> None:
        super().__init__()
        self.head_count = head_count
        self.qkv_projection = nn.Linear(width, 3 * width, bias=False)
        self.type_embeddings = nn.Parameter(torch.randn(type_count, width))
        self.feed_forward = build_mlp(width, 4 * width, width)
        self.attention_norm, self.output_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor, edge_categories: Tensor, type_weights: Tensor) -> Tensor:
        """Return the updated node `states`, [batch, nodes, width].

        `edge_categories` is [batch, destinations, sources], with -1 where there is no edge. `type_weights`,
        [categories, types], holds each category's weights over the edge types.
        """
        projections = self.qkv_projection(states).unflatten(-1, (3, self.head_count, -1))
        queries, keys, values = projections.permute(2, 0, 3, 1, 4)
        queries = queries / math.sqrt(queries.shape[-1])
        relations = (type_weights @ self.type_embeddings).unflatten(-1, (self.head_count, -1)).permute(1, 2, 0)
        categories = edge_categories.unsqueeze(1).expand(-1, self.head_count, -1, -1)
        logits = (queries @ keys.mT).float() + (queries @ relations).float().gather(-1, categories.clamp(min=0))
        attention_output = logits.masked_fill(categories < 0, MASKED_LOGIT).softmax(-1) @ values
        states = self.attention_norm(states + self.dropout(attention_output.transpose(1, 2).flatten(2)))
        return self.output_norm(states + self.dropout(self.feed_forward(states)))


class EncoderOutput(NamedTuple):
    text: Memory
    """The GRU's state at each context token, [batch, length, width]."""
    final_state: Tensor
    """The GRU's final state, [batch, width]."""
    nodes: Memory
    """The states of the context node and then of the subgraph's nodes, [batch, 1 + nodes, node_width]."""


class ECCFNetwork(nn.Module):
    """Encodes the context and its subgraph, and scores the topics."""

    type_weights: Tensor
    edge_keys: Tensor
    edge_categories: Tensor
    label_counts: Tensor

    def __init__(
        self,
        settings: ECCFSettings,
        word_vectors: Tensor,
        node_vectors: Tensor,
        graph: EnhancedGraph,
        label_counts: Tensor,
    ) -> None:
        """`word_vectors` and `node_vectors` are the initial embeddings. Each row has unit norm."""
        super().__init__()
        width, node_width = settings.width, settings.node_width
        self.word_embeddings, self.node_embeddings = nn.Parameter(word_vectors), nn.Parameter(node_vectors)
        for name in ("type_weights", "edge_keys", "edge_categories"):
            self.register_buffer(name, torch.from_numpy(getattr(graph, name)), persistent=False)
        self.register_buffer("label_counts", label_counts, persistent=False)
        self.text_encoder = Recurrent(settings.word_width, width, settings.layers)
        self.context_projection = nn.Linear(width, node_width)
        self.layers = nn.ModuleList(
            RelationAttention(node_width, settings.heads, graph.type_weights.shape[1], settings.dropout)
            for _ in range(settings.graph_layers)
        )
        self.query_projection = nn.Linear(width + node_width, node_width)
        self.target_bonus = TargetBonus(width + node_width)
        self.copy_head = CopyHead(width + node_width)
        self.dropout = nn.Dropout(settings.dropout)

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Return the scaled embeddings of `tokens` after dropout, [batch, length, word_width]."""
        return self.dropout(_scale_to_unit_variance(lookup(self.word_embeddings, tokens)))

    def embed_nodes(self, node_ids: Tensor) -> Tensor:
        """Return the scaled embeddings of `node_ids`, [batch, nodes, node_width]."""
        return _scale_to_unit_variance(lookup(self.node_embeddings, node_ids))

    def encode_context(self, batch: Batch) -> EncoderOutput:
        """Return the GRU states of the `context` column of `batch`, and the graph states of its `nodes` column."""
        token_mask, node_ids = batch["context"] >= 0, batch["nodes"]
        text_states, final_state = self.text_encoder(self.embed_tokens(batch["context"]), token_mask)
        inputs = torch.cat([self.context_projection(final_state).unsqueeze(1), self.embed_nodes(node_ids)], 1)
        states, edge_categories = self.dropout(inputs), self.find_edge_categories(node_ids)
        for layer in self.layers:
            states = layer(states, edge_categories, self.type_weights)
        node_mask = nn.functional.pad(node_ids >= 0, (1, 0), value=True)
        return EncoderOutput(Memory(text_states, token_mask), final_state, Memory(states, node_mask))

    def find_edge_categories(self, node_ids: Tensor) -> Tensor:
        """Return the category of each edge among the context node and `node_ids`, or -1 where there is none.

        The result is [batch, 1 + nodes, 1 + nodes], indexed by destination and source. The context node is first, and
        has edges of category 0 to and from every node.
        """
        keys = node_ids.unsqueeze(1) * len(self.node_embeddings) + node_ids.unsqueeze(2)
        indices = torch.searchsorted(self.edge_keys, keys).clamp(max=len(self.edge_keys) - 1)
        categories = self.edge_categories[indices].masked_fill(self.edge_keys[indices] != keys, -1)
        is_padding = nn.functional.pad(node_ids < 0, (1, 0)).unsqueeze(1)
        return nn.functional.pad(categories, (1, 0, 1, 0)).masked_fill(is_padding, -1)

    def score_topics(self, encoded: EncoderOutput, batch: Batch) -> Prediction:
        """Return the topic scores and the candidate mask, each [batch, topics].

        A candidate, which is a topic within one hop, is scored from its node state in `encoded`.
        Any other topic is scored by its training label count.
        """
        node_ids, context_state, node_states = batch["nodes"], encoded.nodes.states[:, 0], encoded.nodes.states[:, 1:]
        is_one_hop = torch.arange(node_ids.shape[1], device=node_ids.device) < batch["one_hop_counts"].unsqueeze(1)
        candidates = node_ids.masked_fill(~is_one_hop | (node_ids >= len(self.label_counts)), -1)
        summary = torch.cat([encoded.final_state, context_state], -1)
        scores = (node_states * self.query_projection(summary).unsqueeze(1)).sum(-1) / math.sqrt(node_states.shape[-1])
        scores = scores + self.target_bonus(summary, is_in_topics(candidates, batch["target"]))
        # An extra column 0 receives the scores of padding and of non-candidate nodes, and is then dropped.
        padded_counts = nn.functional.pad(self.label_counts, (1, 0)).expand(len(scores), -1)
        topic_scores = padded_counts.scatter(1, candidates + 1, scores.float())[:, 1:]
        return Prediction(
            self.copy_head(topic_scores, summary, batch), allowed=encode_multi_hot(candidates, len(self.label_counts))
        )

    def forward(self, batch: Batch) -> Prediction:
        """Encode `batch` and return the topic scores and the candidate mask, each [batch, topics]."""
        return self.score_topics(self.encode_context(batch), batch)


def is_in_topics(node_ids: Tensor, topic_ids: Tensor) -> Tensor:
    """Return whether each of `node_ids`, [batch, nodes], is in the same row of `topic_ids`. Padding gives false."""
    return (node_ids.unsqueeze(-1) == topic_ids.unsqueeze(1)).any(-1) & (node_ids >= 0)


def _scale_to_unit_variance(vectors: Tensor) -> Tensor:
    """Return `vectors`, [..., width], times sqrt(width), which gives a unit vector's components unit variance."""
    return vectors * math.sqrt(vectors.shape[-1])
