"""The enhanced graph, and the extraction of each query's subgraph."""

from array import array
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from bench.data.examples import Example, Query, TrainingData
from bench.nn.batching import Columns, Ragged

from .._graphs import build_adjacency, count_transitions, get_commonsense_graph
from .._sparse import select_top_k_per_row

ALIGNMENT_ITERATIONS = 5
MIN_TRANSITION_COUNT = 2
SELF, CONTEXT, FLOWS_TO, FLOWS_FROM, COMMONSENSE = range(5)
"""Edge types. Relation r of the commonsense graph has the type `COMMONSENSE + 2 * r`, and its inverse the next one."""


def estimate_alignment(examples: Sequence[Example], topic_count: int) -> sparse.csr_array:
    """Return IBM Model 1's table t(j | i) from current topic i to label j, [topic_count + 1, topic_count].

    The table is estimated from `examples` by expectation-maximization. The last row belongs to the null topic.
    """
    observations = [
        ({*example.query.current, topic_count}, label) for example in examples for label in set(example.labels)
    ]
    links = [(index, source, label) for index, (sources, label) in enumerate(observations) for source in sources]
    observation_indices, sources, destinations = np.array(links, dtype=np.int64).reshape(-1, 3).T
    pairs, pair_indices = np.unique(sources * topic_count + destinations, return_inverse=True)
    rows, columns = np.divmod(pairs, topic_count)
    probabilities = np.ones(len(pairs))
    for _ in range(ALIGNMENT_ITERATIONS):
        expected_counts = np.bincount(
            pair_indices,
            probabilities[pair_indices]
            / np.bincount(observation_indices, probabilities[pair_indices])[observation_indices],
        )
        probabilities = expected_counts / np.bincount(rows, expected_counts)[rows]
    return sparse.csr_array((probabilities, (rows, columns)), shape=(topic_count + 1, topic_count))


def build_flow_edges(examples: Sequence[Example], topic_count: int, flows_per_topic: int) -> np.ndarray:
    """Return the edges from each topic to its `flows_per_topic` best-aligned successors, [edges, 2].

    Only transitions that occur at least `MIN_TRANSITION_COUNT` times in `examples` are eligible.
    """
    counts = count_transitions(((example.query.current, example.labels) for example in examples), topic_count)
    top_entries = select_top_k_per_row(
        estimate_alignment(examples, topic_count)[:topic_count].multiply(counts >= MIN_TRANSITION_COUNT),
        flows_per_topic,
    )
    return np.column_stack([top_entries.row, top_entries.col]).astype(np.int64)


class EnhancedGraph:
    """The commonsense graph plus the training split's flow edges, limited to nodes that can occur in a subgraph."""

    def __init__(self, data: TrainingData, flows_per_topic: int, subgraph_size: int) -> None:
        graph, self.topic_count, self.subgraph_size = (
            get_commonsense_graph(data, "eccf"),
            len(data.topics),
            subgraph_size,
        )
        flow_edges = build_flow_edges(data.train.topic_examples, self.topic_count, flows_per_topic)
        adjacency = build_adjacency(
            np.append(graph.heads, flow_edges[:, 0]), np.append(graph.tails, flow_edges[:, 1]), len(graph.nodes)
        )
        label_counts = np.pad(data.label_counts, (0, len(graph.nodes) - self.topic_count))
        frequency_ranks = np.argsort(np.argsort(-label_counts, kind="stable"))
        nearest_nodes = [
            self._find_nearest_nodes(adjacency, topic, frequency_ranks) for topic in range(self.topic_count)
        ]
        # Every topic is its own nearest node, so all topics are retained and their ids do not change.
        retained_nodes = np.unique(np.concatenate([rows[:, 2] for rows in nearest_nodes]))
        self.nodes = [graph.nodes[node] for node in retained_nodes]
        self.nearest_nodes = [
            np.column_stack([rows[:, :2], np.searchsorted(retained_nodes, rows[:, 2])]) for rows in nearest_nodes
        ]
        """For each topic, its nearest nodes as rows of (distance, frequency rank, node id), [nodes, 3]."""

        relation_types = COMMONSENSE + 2 * graph.types
        edge_groups = [
            (graph.heads, graph.tails, relation_types),
            (graph.tails, graph.heads, relation_types + 1),
            (flow_edges[:, 0], flow_edges[:, 1], FLOWS_TO),
            (flow_edges[:, 1], flow_edges[:, 0], FLOWS_FROM),
            (retained_nodes, retained_nodes, SELF),
        ]
        edges = np.concatenate([np.stack(np.broadcast_arrays(*group)) for group in edge_groups], axis=1)
        edges = edges[:, np.isin(edges[:2], retained_nodes).all(0)]
        sources, destinations = np.searchsorted(retained_nodes, edges[:2])
        self._merge_parallel_edges(sources, destinations, edges[2], COMMONSENSE + 2 * len(graph.relations))

    def _find_nearest_nodes(self, adjacency: sparse.csr_array, topic: int, frequency_ranks: np.ndarray) -> np.ndarray:
        """Return the nodes within two hops of `topic` as sorted rows of (distance, frequency rank, node id).

        The result, [nodes, 3], has at most `subgraph_size` rows, so the second hop is skipped for a topic with at
        least that many neighbours.
        """
        nodes_by_hop = [np.array([topic]), np.setdiff1d(adjacency[[topic]].indices, topic)]
        if len(nodes_by_hop[1]) < self.subgraph_size:
            nodes_by_hop.append(np.setdiff1d(adjacency[nodes_by_hop[1]].indices, np.concatenate(nodes_by_hop)))
        nodes, distances = (
            np.concatenate(nodes_by_hop),
            np.repeat(np.arange(len(nodes_by_hop)), [*map(len, nodes_by_hop)]),
        )
        selected = np.argsort(distances * len(frequency_ranks) + frequency_ranks[nodes])[: self.subgraph_size]
        return np.column_stack([distances[selected], frequency_ranks[nodes[selected]], nodes[selected]])

    def _merge_parallel_edges(
        self, sources: np.ndarray, destinations: np.ndarray, types: np.ndarray, type_count: int
    ) -> None:
        """Merge the edges of each (source, destination) pair into one, and set the edges and `type_weights`.

        An edge's category identifies its set of `types`. Category 0 is reserved for the edges of the context node.
        """
        node_count = len(self.nodes)
        pairs, pair_indices = np.unique(sources * node_count + destinations, return_inverse=True)
        has_type = np.zeros((len(pairs), type_count), dtype=bool)
        has_type[pair_indices, types] = True
        _, first_indices, categories = np.unique(
            np.packbits(has_type, axis=1), axis=0, return_index=True, return_inverse=True
        )
        self.edge_keys, self.edge_categories = pairs, categories + 1
        """Each edge's `source * len(nodes) + destination`, in ascending order, and its category."""
        category_types = np.vstack([np.arange(type_count) == CONTEXT, has_type[first_indices]])
        self.type_weights = (category_types / category_types.sum(1, keepdims=True)).astype(np.float32)
        """For each edge category, the weights that average its types, [categories, types]."""

    def extract_subgraph(self, query: Query, extra_topics: Sequence[int] = ()) -> tuple[list[int], int]:
        """Return the node ids of the subgraph for `query`, and the number of leading nodes that are within one hop.

        The target comes first, then the other nodes by distance and by descending frequency. `extra_topics` count as
        within one hop, and do not count towards `subgraph_size`.
        """
        distances = dict.fromkeys(query.target, 0)
        if query.current:
            nearest_rows = np.concatenate([self.nearest_nodes[topic] for topic in set(query.current)])
            hop_counts, _, nodes = nearest_rows[
                np.argsort(nearest_rows[:, 0] << 32 | nearest_rows[:, 1], kind="stable")
            ].T
            for distance, node in zip(hop_counts.tolist(), nodes.tolist(), strict=True):
                if len(distances) >= self.subgraph_size:
                    break
                distances.setdefault(node, distance)
        distances |= dict.fromkeys(extra_topics, 0)
        one_hop_nodes = [node for node, distance in distances.items() if distance <= 1]
        return one_hop_nodes + [node for node, distance in distances.items() if distance > 1], len(one_hop_nodes)


def encode_subgraphs(graph: EnhancedGraph, queries: Sequence[Query], extra_topics: Sequence[Sequence[int]]) -> Columns:
    """Return the columns `nodes`, each query's subgraph, and `one_hop_counts`, its leading nodes within one hop.

    `extra_topics` lists, for each of `queries`, the topics to add to its subgraph.
    """
    subgraphs = [
        (array("i", nodes), one_hop_count)
        for nodes, one_hop_count in map(graph.extract_subgraph, queries, extra_topics)
    ]
    return {
        "nodes": Ragged(nodes for nodes, _ in subgraphs),
        "one_hop_counts": np.array([one_hop_count for _, one_hop_count in subgraphs], dtype=np.int64),
    }
