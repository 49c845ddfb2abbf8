"""Topic co-occurrence counts for the `co-occurrence` ablation."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy import sparse

from bench.nn.batching import DeduplicatedColumn

from .._sparse import build_count_matrix, count_path_cooccurrences, remove_diagonal

NO_DIALOGUE = -1


class CooccurrenceCounts:
    """The number of training dialogues that contain each pair of different topics."""

    def __init__(self, paths: Sequence[Sequence[int]], topic_count: int) -> None:
        self.pair_counts = remove_diagonal(count_path_cooccurrences(paths, topic_count))
        self.dialogue_topics = build_count_matrix([*paths, ()], topic_count).sign()
        """Indicator matrix, `[dialogues + 1, topics]`. The last row, for `NO_DIALOGUE`, is zero."""

    def build_column(self, paths: Iterable[Sequence[int]], dialogue_indices: Sequence[int]) -> DeduplicatedColumn:
        """Return a column with the co-occurrence counts of each topic in `paths`.

        Each path's dialogue in `dialogue_indices` is excluded, because it contains the training example's label.
        """
        entries = (
            [(topic, dialogue_index) for topic in path]
            for path, dialogue_index in zip(paths, dialogue_indices, strict=True)
        )
        return DeduplicatedColumn(
            entries,
            lambda unique_entries: _CountRows(self.pair_counts, self.dialogue_topics, np.array(unique_entries)),
            (0, NO_DIALOGUE),
        )


class _CountRows:
    """Co-occurrence counts for (topic, excluded dialogue) entries, densified one batch at a time."""

    padding_side = "right"

    def __init__(self, pair_counts: sparse.csr_array, dialogue_topics: sparse.csr_array, entries: np.ndarray) -> None:
        self.pair_counts, self.dialogue_topics, self.entries = pair_counts, dialogue_topics, entries

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Return the counts of the entries at `rows`, minus those of their dialogues, `[rows, topics]`."""
        topics, dialogue_indices = self.entries[rows].T
        excluded_counts = self.dialogue_topics[dialogue_indices].toarray()
        excluded_counts *= np.take_along_axis(excluded_counts, topics[:, None], 1)
        return (self.pair_counts[topics].toarray() - excluded_counts).clip(min=0).astype(np.float32)
