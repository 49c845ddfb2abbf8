"""Builds a `Graph` from a list of commonsense edges, and looks up the topics that it links."""

from collections.abc import Iterable, Sequence

import numpy as np

from bench.data.corpus import Graph

Edge = tuple[str, str, str, float]
"""`(head, relation, tail, weight)`."""


def build_graph(name: str, topics: Sequence[str], edges: Iterable[Edge]) -> Graph:
    """Build a graph from the edges that are incident to a topic.

    Self-loops are dropped, and a duplicated edge gets its maximum weight. The result does not depend on the order of
    `edges`.

    Args:
        name: The display name of the graph.
        topics: The corpus's topic list.
        edges: `(head, relation, tail, weight)` tuples.

    Returns:
        A graph whose nodes are `topics`, in order, followed by their neighbours in sorted order.
    """
    topic_set = set(topics)
    edge_weights: dict[tuple[str, str, str], float] = {}
    for head, relation, tail, weight in edges:
        if head != tail and (head in topic_set or tail in topic_set):
            key = head, relation, tail
            edge_weights[key] = max(weight, edge_weights.get(key, weight))
    keys = sorted(edge_weights)
    nodes = (*topics, *sorted({node for head, _, tail in keys for node in (head, tail)} - topic_set))
    relations = tuple(sorted({relation for _, relation, _ in keys}))
    node_ids = {node: index for index, node in enumerate(nodes)}
    relation_ids = {relation: index for index, relation in enumerate(relations)}
    return Graph(
        name,
        nodes,
        relations,
        heads=np.array([node_ids[head] for head, _, _ in keys], dtype=np.int64),
        tails=np.array([node_ids[tail] for _, _, tail in keys], dtype=np.int64),
        types=np.array([relation_ids[relation] for _, relation, _ in keys], dtype=np.int64),
        weights=np.array([edge_weights[key] for key in keys], dtype=np.float32),
    )


def get_linked_topic_pairs(graph: Graph, topic_count: int) -> set[tuple[str, str]]:
    """Return the pairs of topics that an edge links, in both orders. The topics are the first `topic_count` nodes."""
    topic_edge_mask = (graph.heads < topic_count) & (graph.tails < topic_count)
    edges = zip(graph.heads[topic_edge_mask].tolist(), graph.tails[topic_edge_mask].tolist(), strict=True)
    pairs = {(graph.nodes[head], graph.nodes[tail]) for head, tail in edges}
    return pairs | {(tail, head) for head, tail in pairs}
