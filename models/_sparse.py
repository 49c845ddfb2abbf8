"""Sparse count matrices, and a column that converts their rows to dense arrays per batch."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
from scipy import sparse

from bench.data.examples import Query, TrainingData

from ._graphs import count_transitions


def build_count_matrix(rows: Iterable[Sequence[int]], column_count: int) -> sparse.csr_array:
    """Return a matrix, [rows, column_count], whose entry [i, j] counts the occurrences of id j in row i of `rows`."""
    rows = list(rows)
    column_indices = np.fromiter(chain.from_iterable(rows), dtype=np.int64)
    row_indices = np.repeat(np.arange(len(rows)), np.fromiter(map(len, rows), dtype=np.int64))
    return sparse.csr_array(
        (np.ones(len(column_indices), dtype=np.float32), (row_indices, column_indices)), shape=(len(rows), column_count)
    )


def count_label_transitions(data: TrainingData) -> sparse.csr_array:
    """Return a matrix, [topics, topics], whose entry [i, j] counts training examples with current topic i, label j."""
    transitions = ((example.query.current, example.labels) for example in data.train.topic_examples)
    return count_transitions(transitions, len(data.topics)).astype(np.float32)


def count_path_cooccurrences(paths: Sequence[Sequence[int]], topic_count: int) -> sparse.csr_array:
    """Return a matrix, [topic_count, topic_count], whose entry [a, b] counts the `paths` that contain both topics.

    The diagonal entry [a, a] counts the paths that contain topic a.
    """
    incidence = build_count_matrix(paths, topic_count).sign().astype(np.float64)
    return sparse.csr_array(incidence.T @ incidence)


def remove_diagonal(matrix: sparse.sparray) -> sparse.csr_array:
    """Return a copy of the square `matrix` with a zero diagonal."""
    return sparse.csr_array(matrix - sparse.diags_array(matrix.diagonal()))


def select_top_k_per_row(matrix: sparse.sparray, max_entries: int) -> sparse.coo_array:
    """Return a matrix of the same shape with only the `max_entries` largest stored entries of each row of `matrix`.

    The entries are sorted by row, then by descending value. Ties are broken by the lower column index.
    """
    entries = matrix.tocoo()
    order = np.lexsort((entries.col, -entries.data, entries.row))
    sorted_rows = entries.row[order]
    selected = order[np.arange(len(order)) - np.searchsorted(sorted_rows, sorted_rows) < max_entries]
    return sparse.coo_array(
        (entries.data[selected], (entries.row[selected], entries.col[selected])), shape=matrix.shape
    )


class CurrentTopicSumColumn:
    """A column that holds, for each query, the sum of the rows of a sparse `table` at the query's current topics.

    The matrix product is computed per batch, because the product for a whole split would be nearly dense.
    """

    def __init__(self, queries: Sequence[Query], table: sparse.csr_array) -> None:
        self.current_counts, self.table = (
            build_count_matrix((query.current for query in queries), table.shape[0]),
            table,
        )

    def __len__(self) -> int:
        return self.current_counts.shape[0]

    def __getitem__(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the dense sums for the queries at `row_indices`, [batch, table.shape[1]]."""
        return (self.current_counts[row_indices] @ self.table).toarray()
