"""Converts topic scores to one ranking for each turn."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import numpy as np

from bench.model import Prediction


@lru_cache(maxsize=4)
def get_tie_break_order(topics: tuple[str, ...]) -> np.ndarray:
    """Return each topic's rank among topics with equal scores, of shape `[topics]`.

    The order is derived from a hash of the topic's name, because topic ids correlate with frequency.
    """
    digests = [hashlib.sha256(topic.encode(errors="surrogatepass")).hexdigest() for topic in topics]
    return np.argsort(np.argsort(digests, kind="stable"))


def resolve_allowed_mask(allowed: np.ndarray) -> np.ndarray:
    """Return `allowed` as a boolean mask of shape `[batch, topics]`, in which an all-false row becomes all true."""
    allowed = np.asarray(allowed, dtype=bool)
    return allowed | ~allowed.any(axis=1, keepdims=True)


def compute_ranking_scores(prediction: Prediction) -> np.ndarray:
    """Return scores of shape `[batch, topics]` whose descending order is the ranking of `prediction`.

    The topics of `prediction.sequence` rank first, then those in `prediction.allowed`, then all others.
    """
    if prediction.allowed is None and prediction.sequence is None:
        return np.asarray(prediction.scores)
    # Adding a large constant would round close scores into ties. Mapping them to (-1, 1) in float64 does not.
    scores = np.array(prediction.scores, dtype=np.float64)
    scores.clip(-1e15, 1e15, out=scores)
    scores /= 1 + np.abs(scores)
    if prediction.allowed is not None:
        scores += np.int8(2) * resolve_allowed_mask(prediction.allowed)
    if prediction.sequence is not None:
        sequence = np.asarray(prediction.sequence)
        rows, steps = np.nonzero(sequence >= 0)
        np.maximum.at(scores, (rows, sequence[rows, steps]), 4 + sequence.shape[1] - steps)
    return scores


def compute_label_ranks(
    scores: np.ndarray, labels: Sequence[Sequence[int]], tie_break_order: np.ndarray | None = None
) -> np.ndarray:
    """Return the 1-based rank of each label, flattened in row order, of shape `[labels]`.

    `scores` has shape `[batch, topics]`. A label outside the topic list has an infinite rank. `tie_break_order` is a
    result of `get_tie_break_order`. If it is None, the lower column index ranks first.
    """
    tie_break_order = np.arange(scores.shape[1]) if tie_break_order is None else tie_break_order
    rows = np.repeat(np.arange(len(labels)), [len(row) for row in labels])
    flat_labels = np.fromiter(chain.from_iterable(labels), dtype=np.int64)
    row_scores, label_scores = scores[rows], scores[rows, flat_labels, None]
    higher_counts, tie_mask = _count_true_per_row(row_scores > label_scores), row_scores == label_scores
    tied_indices = np.flatnonzero(_count_true_per_row(tie_mask) > 1)
    higher_counts[tied_indices] += _count_true_per_row(
        tie_mask[tied_indices] & (tie_break_order < tie_break_order[flat_labels[tied_indices], None])
    )
    return np.where(flat_labels >= 0, 1 + higher_counts, np.inf)


def select_top_topics(scores: np.ndarray, count: int, tie_break_order: np.ndarray | None = None) -> np.ndarray:
    """Return the ids of the top `count` topics in rank order, of shape `[batch, count]`, without a full sort.

    `scores` and `tie_break_order` are as in `compute_label_ranks`. `count` is capped at the number of topics.
    """
    tie_break_order = np.arange(scores.shape[1]) if tie_break_order is None else tie_break_order
    count = min(count, scores.shape[1])
    thresholds = np.partition(scores, -count, axis=1)[:, -count]
    top_mask = scores >= thresholds[:, None]
    for row in np.flatnonzero((excess := _count_true_per_row(top_mask) - count) > 0):
        tied_ids = np.flatnonzero(scores[row] == thresholds[row])
        top_mask[row, tied_ids[np.argpartition(tie_break_order[tied_ids], -excess[row])[-excess[row] :]]] = False
    top_ids = np.flatnonzero(top_mask).reshape(-1, count) % scores.shape[1]
    return np.take_along_axis(
        top_ids, np.lexsort((tie_break_order[top_ids], -np.take_along_axis(scores, top_ids, 1))), 1
    )


def _count_true_per_row(mask: np.ndarray) -> np.ndarray:
    """Return the number of true values in each row of `mask`, of shape `[rows]`.

    `np.count_nonzero` with `axis` is slower, because it converts every element to an integer.
    """
    return np.fromiter(map(np.count_nonzero, mask), dtype=np.int64, count=len(mask))
