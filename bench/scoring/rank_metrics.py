"""The topic metrics that follow from the labels' ranks. Each takes `ranks` of shape `[turns, max_labels]`."""

import numpy as np

from bench.scoring.interface import RankMetric


def count_labels(ranks: np.ndarray) -> np.ndarray:
    """Return the number of labels of each turn, `[turns]`."""
    return np.count_nonzero(~np.isnan(ranks), axis=1)


class ReciprocalRank(RankMetric):
    """The mean of 1 / rank over all labels."""

    name = "mrr"

    def score_ranks(self, ranks: np.ndarray) -> np.ndarray:
        return np.nansum(1 / ranks, axis=1) / count_labels(ranks).clip(min=1)

    def weigh_ranks(self, ranks: np.ndarray) -> np.ndarray:
        return count_labels(ranks)


class CutoffMetric(RankMetric):
    """A metric of the top `cutoff` topics, named `prefix@cutoff`."""

    prefix: str

    def __init__(self, cutoff: int) -> None:
        self.cutoff, self.name = cutoff, f"{self.prefix}@{cutoff}"


class TopicRecall(CutoffMetric):
    """The fraction of a turn's labels in the top K, averaged over turns."""

    prefix = "topic_recall"

    def score_ranks(self, ranks: np.ndarray) -> np.ndarray:
        return np.count_nonzero(ranks <= self.cutoff, axis=1) / count_labels(ranks).clip(min=1)


class HitRate(TopicRecall):
    """The fraction of all labels in the top K."""

    prefix = "hit"

    def weigh_ranks(self, ranks: np.ndarray) -> np.ndarray:
        return count_labels(ranks)


class TurnHitRate(CutoffMetric):
    """The fraction of turns that have any label in the top K."""

    prefix = "turn_hit"

    def score_ranks(self, ranks: np.ndarray) -> np.ndarray:
        return np.asarray((ranks <= self.cutoff).any(axis=1), dtype=float)


class NDCG(CutoffMetric):
    """The normalized discounted cumulative gain of the top K with binary relevance, averaged over turns."""

    prefix = "ndcg"

    def score_ranks(self, ranks: np.ndarray) -> np.ndarray:
        gains = np.where(ranks <= self.cutoff, 1 / np.log2(1 + ranks), 0).sum(axis=1)
        ideal_gains = np.cumsum(1 / np.log2(2 + np.arange(ranks.shape[1])))
        return gains / ideal_gains[count_labels(ranks).clip(1, min(self.cutoff, ranks.shape[1])) - 1]


CUTOFF_METRICS = {metric.prefix: metric for metric in (HitRate, TurnHitRate, NDCG, TopicRecall)}


def parse_rank_metric(name: str) -> RankMetric | None:
    """Return the metric `name`, such as `ndcg@10` or `mrr`, or None if it is not a rank metric."""
    prefix, _, cutoff = name.partition("@")
    if prefix in CUTOFF_METRICS and cutoff.isdecimal() and len(cutoff) < 10 and int(cutoff) > 0:
        return CUTOFF_METRICS[prefix](int(cutoff))
    return ReciprocalRank() if name == ReciprocalRank.name else None
