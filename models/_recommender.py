"""The graph-based recommender shared by KBRD and KGSF. It is trained first, and then conditions the reply.

Topics are used as the entities, and the next topic as the recommended item.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import FastRGCNConv

from bench.data.corpus import Graph
from bench.data.examples import Query, Split, TrainingData
from bench.model import Topics
from bench.nn.batching import Batch, Columns, Ragged
from bench.nn.functions import compute_masked_softmax, lookup
from bench.nn.precision import disable_autocast
from bench.nn.trainer import Stage
from bench.nn.transformer import Memory
from bench.settings import Range

from .transformer import PlainTransformer, TransformerSettings


class RecommenderSettings(TransformerSettings):
    """`learning_rate`, `batch_size`, `epochs` and `max_steps` apply to the recommender's training stages."""

    graph_width: PositiveInt = 128
    bases: PositiveInt = 8
    """Number of basis matrices in the relational graph convolution."""


def build_edge_index(graph: Graph, node_ids: np.ndarray, with_types: bool) -> Tensor:
    """Return the distinct edges of `graph` in both directions, with each node replaced by its entry in `node_ids`.

    The result is [2, edges] (heads, tails), or [3, edges] with the relation types if `with_types` is true.
    An edge is dropped if either of its nodes has a negative id.
    """
    heads, tails = node_ids[graph.heads], node_ids[graph.tails]
    edges = np.block([[heads, tails], [tails, heads], [graph.types, graph.types]])[: 3 if with_types else 2]
    return torch.from_numpy(np.unique(edges[:, (edges >= 0).all(0)], axis=1)).contiguous()


class NodeEncoder(nn.Module):
    """Computes an embedding for each graph node, and pools the mentioned nodes with self-attention."""

    frozen_embeddings: Tensor | None

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.Linear(width, width, bias=False), nn.Tanh(), nn.Linear(width, 1, bias=False))
        self.register_buffer("frozen_embeddings", None, persistent=False)

    def compute_node_embeddings(self) -> Tensor:
        """Run the graph convolution and return the node embeddings, [nodes, width]."""
        raise NotImplementedError

    def forward(self) -> Tensor:
        """Return the node embeddings, [nodes, width]. After `freeze_embeddings`, return the cached tensor."""
        if self.frozen_embeddings is not None:
            return self.frozen_embeddings
        # Autocast is disabled because bfloat16 cannot represent a node degree above 256 exactly.
        with disable_autocast(next(self.parameters()).device):
            return self.compute_node_embeddings()

    def freeze_embeddings(self) -> None:
        """Disable gradients and cache the node embeddings, so that `forward` skips the graph convolution."""
        self.frozen_embeddings = self.requires_grad_(False)()

    def pool_nodes(self, node_embeddings: Tensor, node_ids: Tensor) -> tuple[Memory, Tensor]:
        """Return the embeddings of `node_ids`, [batch, length, width], and their weighted mean, [batch, width].

        The mean is zero for a row of `node_ids` that contains only padding.
        """
        vectors = lookup(node_embeddings, node_ids)
        weights = compute_masked_softmax(self.attention(vectors).squeeze(-1), node_ids >= 0)
        return Memory(vectors, node_ids >= 0), (weights.unsqueeze(-1) * vectors).sum(1)


class EntityEncoder(NodeEncoder):
    """One relational graph convolution without input features, over the edges between topics."""

    edges: Tensor

    def __init__(self, settings: RecommenderSettings, graph: Graph, topic_count: int) -> None:
        super().__init__(settings.graph_width)
        node_ids = np.arange(len(graph.nodes))
        edges = build_edge_index(graph, np.where(node_ids < topic_count, node_ids, -1), with_types=True)
        self.register_buffer("edges", edges, persistent=False)
        self.layer = FastRGCNConv(topic_count, settings.graph_width, max(len(graph.relations), 1), settings.bases)
        self.item_bias = nn.Parameter(torch.zeros(topic_count))

    def compute_node_embeddings(self) -> Tensor:
        """Return the entity embeddings, [topics, graph_width]."""
        return self.layer(None, self.edges[:2], self.edges[2])

    def score_items(self, node_embeddings: Tensor, user_vector: Tensor) -> Tensor:
        """Return the item logits, [batch, topics], for `user_vector`, [batch, graph_width]."""
        return functional.linear(user_vector, node_embeddings, self.item_bias)


class RecommenderTransformer(PlainTransformer):
    """Base class of KBRD and KGSF: the Transformer baseline with a recommender."""

    needs = ("graph",)
    marks = ("adapted",)

    Settings: ClassVar[type[RecommenderSettings]] = RecommenderSettings
    profiles = {
        "cpu": {"graph_width": 32, "batch_size": 128, "learning_rate": 1e-2},
        "quick": {"graph_width": 16, "max_steps": 20},
    }
    search = {**PlainTransformer.search, "learning_rate": Range(1e-4, 3e-2, log=True)}

    def encode_reply(self, queries: Sequence[Query], topics: Topics) -> Columns:
        """Return the input columns of the Transformer and of the recommender."""
        return {**super().encode_reply(queries, topics), **self.encode(queries)}

    def encode(self, queries: Sequence[Query]) -> Columns:
        """Return the recommender's input column `entities`: the distinct topics of each query's path."""
        return {"entities": Ragged(sorted(set(query.path)) for query in queries)}

    def fit_recommender(
        self,
        stage_name: str,
        module: nn.Module,
        loss_function: Callable[[Batch], Tensor],
        epochs: int,
        data: TrainingData,
    ) -> None:
        """Train `module` on the topic examples, with early stopping on the validation value of `loss_function`."""

        def encode_split(split: Split) -> Columns:
            """Return the input and label columns of `split.topic_examples`."""
            return self.encode_examples(split.topic_examples, data)

        def compute_validation_score() -> float:
            """Return the negated mean loss per validation example."""
            total_loss = sum(
                loss_function(batch).item() * len(batch["labels"]) for batch in self.iter_batches(valid_columns)
            )
            return -total_loss / max(len(data.valid.topic_examples), 1)

        settings, valid_columns = self.settings, encode_split(data.valid)
        hyperparameters = settings.learning_rate, settings.batch_size, epochs, settings.max_steps
        self.train_stage(
            Stage(
                stage_name, module, encode_split(data.train), loss_function, compute_validation_score, *hyperparameters
            )
        )
