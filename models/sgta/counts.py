"""SGTA's features that depend only on co-occurrence counts. They are computed once, when queries are encoded."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from bench.nn.batching import Ragged

from .._sparse import count_path_cooccurrences, remove_diagonal

CHUNK_SIZE = 16
"""Maximum number of sequences per count lookup. Only the counts of the topics in one chunk are densified."""


class Cooccurrence:
    """The number of training paths that contain each topic, and each pair of different topics (the paper's G_b)."""

    def __init__(self, paths: Sequence[Sequence[int]], topic_count: int, neighbour_count: int) -> None:
        joint_counts = count_path_cooccurrences(paths, topic_count)
        self.path_count, self.neighbour_count = len(paths), neighbour_count
        self.marginal_counts = joint_counts.diagonal()
        self.pair_counts = remove_diagonal(joint_counts)

    def compute_tables(self, ids: np.ndarray, power: float, excluded_path: Sequence[int] | None = None) -> np.ndarray:
        """Return log(1 + c_ij), k_co and α̂ / max(α̂), `[sequences, length, length, 3]`, for the left-padded `ids`.

        `power` is β in Eq. 8. `excluded_path`, the path of the sequences' training dialogue, is subtracted from the
        counts. Otherwise every pair of topics in a training sequence would have a non-zero count.
        """
        unique_ids, index = np.unique(ids.clip(min=0), return_inverse=True)
        index, mask = index.reshape(ids.shape), ids >= 0
        pair_mask = mask[:, :, None] & mask[:, None, :]
        same_topic = pair_mask & (ids[:, :, None] == ids[:, None, :])

        def gather_position_pairs(table: np.ndarray) -> np.ndarray:
            """Return `table` (indexed like `unique_ids`) at each position pair, `[sequences, length, length]`."""
            return table[index[:, :, None], index[:, None, :]] * pair_mask

        count_rows, topic_ids = self._densify_rows(unique_ids)
        own_columns = np.searchsorted(topic_ids, unique_ids)
        marginal_counts, path_count = self.marginal_counts[unique_ids], self.path_count
        if excluded_path is not None:
            is_excluded = np.isin(topic_ids, excluded_path, kind="table")
            count_rows[np.ix_(is_excluded[own_columns], is_excluded)] -= 1
            count_rows[np.arange(len(unique_ids)), own_columns] = 0
            marginal_counts, path_count = marginal_counts - is_excluded[own_columns], path_count - 1
        top_neighbours = _keep_top_k(count_rows, self.neighbour_count)
        pair_counts = gather_position_pairs(count_rows[:, own_columns])
        counts = pair_counts + same_topic * marginal_counts[index][:, :, None]
        two_hop = gather_position_pairs(count_rows @ top_neighbours.T)
        one_hop = gather_position_pairs(top_neighbours[:, own_columns].T)
        kernel = _compute_count_kernel(counts, path_count, power)
        return np.stack([np.log1p(counts), kernel, _compute_ratios(pair_counts, same_topic, two_hop, one_hop)], -1)

    def _densify_rows(self, row_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pair counts of `row_ids`, `[rows, columns]`, and the ascending topic ids of the columns.

        The columns are `row_ids` and the topics that co-occur with them. scipy's indexing is slow for so few rows.
        """
        matrix = self.pair_counts
        spans = list(map(slice, matrix.indptr[row_ids], matrix.indptr[row_ids + 1]))
        is_column = np.zeros(matrix.shape[1], dtype=bool)
        is_column[np.concatenate([row_ids, *(matrix.indices[span] for span in spans)])] = True
        topic_ids, column_by_topic = np.flatnonzero(is_column), is_column.cumsum() - 1
        rows = np.zeros((len(row_ids), len(topic_ids)))
        for row, span in zip(rows, spans, strict=True):
            row[column_by_topic[matrix.indices[span]]] = matrix.data[span]
        return rows, topic_ids


def _keep_top_k(counts: np.ndarray, k: int) -> np.ndarray:
    """Return the integer `counts` with all but the `k` largest of each row zeroed. The lower column wins a tie."""
    if not 0 < k < counts.shape[1]:
        return counts * (k > 0)
    keys = counts * counts.shape[1] - np.arange(counts.shape[1])
    return counts * (keys >= np.partition(keys, -k)[:, -k, None])


def _compute_count_kernel(counts: np.ndarray, path_count: int, power: float) -> np.ndarray:
    """Return Eq. 8 without ω_i ω_j, clipped below at zero, `[sequences, length, length]`."""
    log_joint = np.log(counts.clip(min=1) / max(path_count, 1))
    log_marginal = log_joint.diagonal(axis1=1, axis2=2)
    return (power * log_joint - log_marginal[:, :, None] - log_marginal[:, None, :]).clip(min=0) * (counts > 0)


def _compute_ratios(
    pair_counts: np.ndarray, same_topic: np.ndarray, two_hop: np.ndarray, one_hop: np.ndarray
) -> np.ndarray:
    """Return Eq. 11 divided by its row's maximum, `[sequences, length, length]`.

    Entry [q, i] treats q as the last position. `two_hop` is Σ_l g(i, k_l) g(k_l, q) over the neighbours k_l other than
    q's topic. `one_hop` is g(i, q) if q's topic is one of the k_l, and zero otherwise.
    """
    preceding_counts = same_topic.any(-1).cumsum(1)[:, :, None] - 1
    # Eq. 12: the substitute for g_ii, averaged over the positions up to q.
    self_counts = pair_counts.cumsum(1) / preceding_counts.clip(min=1)
    counts_with_last = np.tril(pair_counts + same_topic * self_counts)
    sequence_sums = counts_with_last @ pair_counts + self_counts * (counts_with_last @ same_topic)
    neighbour_sums = two_hop + one_hop * self_counts.diagonal(axis1=1, axis2=2)[:, :, None]
    sums = np.tril(sequence_sums + neighbour_sums)
    return sums / sums.max(-1, keepdims=True).clip(min=1e-12)


class PairTables:
    """A column with the result of `Cooccurrence.compute_tables` for each sequence, stored without padding.

    The tables dominate the memory use of a large run, so they are stored in float16.
    """

    padding_side = "left"

    def __init__(
        self,
        sequences: Ragged,
        counts: Cooccurrence,
        power: float,
        excluded_paths: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Compute the tables. For training `sequences`, `excluded_paths` has the full path of each one's dialogue."""
        self.lengths = sequences.lengths
        self.offsets = np.cumsum(self.lengths**2) - self.lengths**2
        # The last entry stays zero, because padding has the index -1.
        self.values = np.zeros(((self.lengths**2).sum() + 1, 3), dtype=np.float16)
        for rows, path in _iter_chunks(excluded_paths or [None] * len(self)):
            indices = self._compute_flat_indices(rows)
            self.values[indices[indices >= 0]] = counts.compute_tables(sequences[rows], power, path)[indices >= 0]

    def compute_mean_ratio(self) -> float:
        """Return the mean of α̂ / max(α̂) over all pairs of a position and an earlier position."""
        total = sum(np.tril(self[rows]["_ratios"], -1).sum() for rows, _ in _iter_chunks([None] * len(self)))
        return float(total / max((self.lengths * (self.lengths - 1) // 2).sum(), 1))

    def clear_counts(self, ratio: float) -> None:
        """Set every pair's log count and kernel value to zero, and its ratio to `ratio`."""
        self.values[:-1] = 0, 0, ratio

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the three tables of `rows` by column suffix, each `[rows, length, length]` and left-padded."""
        tables = self.values.take(self._compute_flat_indices(rows), axis=0).astype(np.float32)
        return {"_log_counts": tables[..., 0], "_kernel": tables[..., 1], "_ratios": tables[..., 2]}

    def _compute_flat_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return each position pair's index into `values`, `[rows, length, length]`, with -1 for padding."""
        lengths = self.lengths[rows, None, None]
        key_positions = np.arange(-lengths.max(), 0) + lengths
        query_positions = key_positions.swapaxes(1, 2)
        return np.where(
            (query_positions >= 0) & (key_positions >= 0),
            self.offsets[rows, None, None] + query_positions * lengths + key_positions,
            -1,
        )


def _iter_chunks(excluded_paths: Sequence[Sequence[int] | None]) -> Iterator[tuple[np.ndarray, Sequence[int] | None]]:
    """Yield `(rows, path)` for up to `CHUNK_SIZE` consecutive rows whose entry in `excluded_paths` is `path`."""
    for path, group in groupby(range(len(excluded_paths)), excluded_paths.__getitem__):
        rows = np.fromiter(group, dtype=np.int64)
        yield from ((rows[start : start + CHUNK_SIZE], path) for start in range(0, len(rows), CHUNK_SIZE))
