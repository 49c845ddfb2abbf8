"""The topic transition graph, and the auto-encoder that learns its node embeddings."""

from collections.abc import Sequence
from itertools import pairwise

import networkx as nx
import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import VGAE, GCNConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_undirected

from bench.data.examples import Utterance
from bench.nn.batching import Batch

from .._graphs import count_transitions

MIN_TRANSITION_COUNT = 2


def build_transition_graph(dialogues: Sequence[Sequence[Utterance]], topic_count: int) -> nx.DiGraph:
    """Return the directed graph of topic transitions between consecutive utterances of `dialogues`.

    It has an edge a → b, with a ≠ b, if b follows a at least `MIN_TRANSITION_COUNT` times and their pointwise mutual
    information is positive. Sink nodes are removed repeatedly, so every node has an outgoing edge.
    """
    transitions = (
        (previous.topics, following.topics) for dialogue in dialogues for previous, following in pairwise(dialogue)
    )
    counts = count_transitions(transitions, topic_count).tocoo()
    has_positive_pmi = counts.data * counts.sum() > counts.sum(1)[counts.row] * counts.sum(0)[counts.col]
    edge_mask = has_positive_pmi & (counts.data >= MIN_TRANSITION_COUNT) & (counts.row != counts.col)
    graph = nx.DiGraph(zip(counts.row[edge_mask].tolist(), counts.col[edge_mask].tolist(), strict=True))
    while sink_nodes := [node for node, degree in graph.out_degree if not degree]:
        graph.remove_nodes_from(sink_nodes)
    return graph


class GCNEncoder(nn.Module):
    """The two-layer encoder of Kipf and Welling (2016), over a fixed graph."""

    features: Tensor
    edges: Tensor
    edge_weights: Tensor

    def __init__(self, features: Tensor, edges: Tensor, hidden: int, width: int) -> None:
        super().__init__()
        edges, edge_weights = gcn_norm(to_undirected(edges), num_nodes=len(features))
        self.register_buffer("features", features, persistent=False)
        self.register_buffer("edges", edges, persistent=False)
        self.register_buffer("edge_weights", edge_weights, persistent=False)
        self.hidden_layer = GCNConv(features.shape[1], hidden, normalize=False)
        self.output_layer = GCNConv(hidden, 2 * width, normalize=False)

    def forward(self) -> tuple[Tensor, ...]:
        """Return the nodes' means and log standard deviations, each [nodes, width]."""
        hidden = self.hidden_layer(self.features, self.edges, self.edge_weights).relu()
        return self.output_layer(hidden, self.edges, self.edge_weights).float().chunk(2, -1)


class GraphAutoEncoder(VGAE):
    """A variational graph auto-encoder. Its training examples are the edges."""

    edges: Tensor
    negative_edges: Tensor

    def __init__(self, features: Tensor, edges: np.ndarray, hidden: int, width: int) -> None:
        """`features` is [nodes, feature_width], and `edges` is [edges, 2]."""
        edge_index = torch.from_numpy(edges).T
        super().__init__(GCNEncoder(features, edge_index, hidden, width))
        self.register_buffer("edges", edge_index, persistent=False)
        self.register_buffer("negative_edges", torch.randint_like(edge_index, len(features)), persistent=False)

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the reconstruction loss on the edges of `batch` and on random negative edges, plus the KL term."""
        latents, edges = self.encode(), batch["edge"].T
        return self.recon_loss(latents, edges, torch.randint_like(edges, len(latents))) + self.kl_loss() / len(latents)

    def compute_validation_score(self) -> float:
        """Return the negated reconstruction loss on all edges and the fixed random sample `negative_edges`."""
        return -self.recon_loss(self.encode(), self.edges, self.negative_edges).item()
