"""CKC's commonsense graph: matching node names in text, and a gated graph layer over each batch's subgraph."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import GatedGraphConv

from bench.data.corpus import Graph, Language
from bench.data.text.tokenization import tokenize_words
from bench.nn.batching import PAD, Batch, Ragged
from bench.nn.recurrent import Float32GRUCell

from .._graphs import build_adjacency

MAX_PHRASE_WORDS = 5


class PhraseFinder:
    """Matches names against the n-grams of a text, from left to right, preferring the longest match."""

    def __init__(self, names: Sequence[str], indices: Iterable[int], language: Language) -> None:
        """Only the entries of `names` at `indices` are matched."""
        self.index_by_name = {names[index].lower(): index for index in indices}
        self.language, self.separator = language, " " if language == "en" else ""

    def __call__(self, text: str) -> list[int]:
        """Return the indices of the names that occur in `text`, in order of occurrence. Case is ignored."""
        tokens, matches, start = [word.lower() for word in tokenize_words(text, self.language)], [], 0
        while start < len(tokens):
            for end in range(min(start + MAX_PHRASE_WORDS, len(tokens)), start, -1):
                if (phrase := self.separator.join(tokens[start:end])) in self.index_by_name:
                    matches.append(self.index_by_name[phrase])
                    break
            start = end
        return matches


class ConceptGraph:
    """An undirected, untyped graph of the edges whose weight is at least `min_edge_weight`."""

    def __init__(self, graph: Graph, min_edge_weight: float, node_tokens: Ragged, language: Language) -> None:
        """`node_tokens` holds the token ids of each node's name."""
        edge_mask = graph.weights >= min_edge_weight
        self.adjacency = build_adjacency(graph.heads[edge_mask], graph.tails[edge_mask], len(graph.nodes))
        self.tokens = node_tokens
        self.concept_finder = PhraseFinder(
            graph.nodes, np.flatnonzero(np.diff(self.adjacency.indptr)).tolist(), language
        )


class NeighbourhoodColumn:
    """A column of named node lists, together with the subgraph that `GraphLayer` needs for them.

    For a column named `x`, a batch has each list as `x_<name>`. The lists index the batch's centres, which are the
    distinct nodes in the lists. One graph layer needs only the centres and their direct neighbours.
    """

    padding_side = "right"

    def __init__(self, graph: ConceptGraph, **node_lists: Iterable[Sequence[int]]) -> None:
        self.graph = graph
        self.node_lists = {f"_{name}": Ragged(rows) for name, rows in node_lists.items()}

    def __len__(self) -> int:
        return len(next(iter(self.node_lists.values())))

    def __getitem__(self, row_indices: np.ndarray) -> dict[str, np.ndarray]:
        """Return the arrays of the examples at `row_indices`, keyed by suffix.

        - `_<name>`: each list as padded indices into the centres, [batch, length].
        - `_tokens`: each token's id and node (index in the subgraph), [2, tokens].
        - `_lengths`: each node's token count, [nodes].
        - `_centres`: each centre's index in the subgraph, [centres].
        - `_edges`: each edge's neighbour (index in the subgraph) and centre (index in the centres), [2, edges].
        """
        node_lists = {name: column[row_indices] for name, column in self.node_lists.items()}
        # Node 0 is always a centre, so that the lookup table is not empty in a batch without nodes.
        centres = np.unique(np.concatenate([[0], *(nodes[nodes >= 0] for nodes in node_lists.values())]))
        edges = self.graph.adjacency[centres].tocoo()
        in_subgraph = np.zeros(edges.shape[1], dtype=bool)
        in_subgraph[centres] = in_subgraph[edges.col] = True
        # The tokens are concatenated without padding, because high-degree nodes add a large fraction of the graph.
        subgraph_indices, node_tokens = in_subgraph.cumsum() - 1, self.graph.tokens
        lengths = node_tokens.lengths[in_subgraph]
        offsets = lengths.cumsum() - lengths
        positions = np.arange(lengths.sum()) + np.repeat(node_tokens.starts[in_subgraph] - offsets, lengths)
        return {
            name: np.where(nodes >= 0, np.searchsorted(centres, nodes), PAD) for name, nodes in node_lists.items()
        } | {
            "_tokens": np.stack([node_tokens.values[positions], np.repeat(np.arange(len(lengths)), lengths)]),
            "_lengths": lengths,
            "_centres": subgraph_indices[centres],
            "_edges": np.stack([subgraph_indices[edges.col], edges.row]),
        }


def sum_along_edges(vectors: Tensor, edges: Tensor, destination_count: int) -> Tensor:
    """Return the sum of the source `vectors` for each destination, [destination_count, width].

    `edges` is [2, edges]: a row of sources and a row of destinations, sorted by destination, then padded with -1.
    """
    if edges.is_cpu:
        sources, destinations = edges[:, edges[0] >= 0].contiguous()
        offsets = torch.searchsorted(destinations, torch.arange(destination_count, device=edges.device))
        return functional.embedding_bag(sources, vectors, offsets, mode="sum")
    return sum_by_scattering(vectors, edges, destination_count)


def sum_by_scattering(vectors: Tensor, edges: Tensor, destination_count: int) -> Tensor:
    """Return the result of `sum_along_edges`, with all edges in parallel. On a GPU a hub's bag would be serial."""
    # Padding adds zeros. They are spread over all rows, so that their atomic additions do not contend.
    is_edge, spread_indices = edges[0] >= 0, torch.arange(edges.shape[1], device=edges.device)
    sources = torch.where(is_edge, edges[0], spread_indices % len(vectors))
    destinations = torch.where(is_edge, edges[1], spread_indices % destination_count)
    messages = vectors.index_select(0, sources) * is_edge.unsqueeze(1)
    return vectors.new_zeros(destination_count, vectors.shape[1]).index_add(0, destinations, messages)


class GraphLayer(nn.Module):
    """Computes g_v = GRUCell(Σ_u W x_u, x_v), where x_v is the mean of node v's word embeddings."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gated_convolution = GatedGraphConv(width, num_layers=1)
        self.gated_convolution.rnn = Float32GRUCell(width, width)

    def forward(self, word_embeddings: Tensor, batch: Batch, column_name: str) -> tuple[Tensor, Tensor]:
        """Return x and g, each [centres, width], for the centres of the `NeighbourhoodColumn` named `column_name`.

        `GatedGraphConv.forward` is bypassed, because it would also update the neighbours and allocate a vector for
        every edge. W is linear, so it is applied after the sum.
        """
        lengths = batch[f"{column_name}_lengths"].clamp(min=1).unsqueeze(1)
        node_vectors = sum_along_edges(word_embeddings, batch[f"{column_name}_tokens"], len(lengths)) / lengths
        centre_vectors = node_vectors.index_select(0, batch[f"{column_name}_centres"].clamp(min=0))
        neighbour_sums = sum_along_edges(node_vectors, batch[f"{column_name}_edges"], len(centre_vectors))
        return centre_vectors, self.gated_convolution.rnn(
            neighbour_sums @ self.gated_convolution.weight[0], centre_vectors
        )


def merge_concept_summary(summary: Tensor, concept_summary: Tensor, concept_indices: Tensor) -> Tensor:
    """Return the element-wise maximum of `summary` and `concept_summary`, [batch, width].

    A row in which `concept_indices` contains only padding keeps `summary` unchanged.
    """
    return torch.where((concept_indices >= 0).any(1, keepdim=True), torch.maximum(summary, concept_summary), summary)
