"""Shared helpers for the commonsense graph and for topic transition counts."""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
from scipy import sparse

from bench.data.corpus import Graph
from bench.data.examples import TrainingData
from bench.errors import BenchError


def get_commonsense_graph(data: TrainingData, model_name: str) -> Graph:
    """Return `data.graph`. If it is None, raise a `BenchError` that names `model_name`."""
    if data.graph is None:
        raise BenchError(
            f"{model_name} requires a commonsense graph, but `data.graph` is None. "
            "Add 'graph' to its `needs`, or pass --graph."
        )
    return data.graph


def build_adjacency(heads: np.ndarray, tails: np.ndarray, node_count: int) -> sparse.csr_array:
    """Return the symmetric 0/1 adjacency matrix, [node_count, node_count], of the edges from `heads` to `tails`."""
    coordinates = np.concatenate([heads, tails]), np.concatenate([tails, heads])
    return sparse.csr_array(
        (np.ones(len(coordinates[0]), dtype=np.float32), coordinates), shape=(node_count, node_count)
    ).sign()


def count_transitions(transitions: Iterable[tuple[Sequence[int], Sequence[int]]], topic_count: int) -> sparse.csr_array:
    """Return the transition counts, [topic_count, topic_count].

    Each of `transitions` is `(previous_topics, next_topics)`. Entry [a, b] is the number of transitions that have
    a in `previous_topics` and b in `next_topics`.
    """
    pairs = (
        pair for previous_topics, next_topics in transitions for pair in product(set(previous_topics), set(next_topics))
    )
    sources, destinations = np.fromiter(pairs, dtype=np.dtype((np.int64, 2))).T
    return sparse.csr_array((np.ones(len(sources)), (sources, destinations)), shape=(topic_count, topic_count))
