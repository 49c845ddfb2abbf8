"""The neighbours that the policy can copy: the successors of the latest topics in the training dialogues."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from bench.data.examples import Query, Utterance

from .._graphs import count_transitions


def count_successors(dialogues: Iterable[Sequence[Utterance]], topic_count: int) -> csr_array:
    """Return a `[topic_count, topic_count]` matrix whose entry [a, b] counts the transitions from topic a to topic b.

    A transition links consecutive turns of `dialogues`, skipping turns that have no topics.
    """
    transitions = (pair for dialogue in dialogues for pair in pairwise(turn.topics for turn in dialogue if turn.topics))
    return count_transitions(transitions, topic_count).sorted_indices()


def select_neighbours(
    query: Query, successor_counts: csr_array, limit: int, excluded_counts: csr_array | None = None
) -> list[int]:
    """Return the most frequent successors of the latest non-rejected topics, with `limit` divided equally among them.

    `excluded_counts`, the counts of a training query's dialogue, is subtracted. Otherwise the query's label would
    always be among the successors.
    """
    turns = ([topic for topic in topics if topic not in query.rejected] for topics in reversed(query.turn_topics))
    latest_topics: list[int] = next(filter(None, turns), [])
    neighbour_ids = []
    for topic in latest_topics:
        successors, counts = _get_sparse_row(successor_counts, topic)
        if excluded_counts is not None:
            dialogue_successors, dialogue_counts = _get_sparse_row(excluded_counts, topic)
            counts[np.searchsorted(successors, dialogue_successors)] -= dialogue_counts
        top_indices = np.argsort(-counts, kind="stable")[: limit // len(latest_topics)]
        neighbour_ids += successors[top_indices[counts[top_indices] > 0]].tolist()
    return neighbour_ids


def _get_sparse_row(counts: csr_array, topic: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the column indices and a copy of the values in row `topic` of `counts`, each `[stored entries]`."""
    row_slice = slice(*counts.indptr[topic : topic + 2])
    return counts.indices[row_slice], counts.data[row_slice].copy()
