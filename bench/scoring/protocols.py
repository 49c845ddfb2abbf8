"""Alternative scoring protocols from the literature, to measure how much a metric value depends on the protocol."""

from collections.abc import Sequence

from bench.data.corpus import Turn


def compute_hit_rates(
    turns: Sequence[Turn], rankings: Sequence[Sequence[str]], k: int, with_target: bool
) -> dict[str, float]:
    """Return Hit@`k` of `rankings` under three protocols: per label, per turn, and with a ranking for each label."""
    pairs = list(zip(turns, rankings, strict=True))
    hits = [sum(label in ranking[:k] for label in turn.labels) for turn, ranking in pairs]
    label_count = sum(len(turn.labels) for turn in turns)
    return {
        "ours": sum(hits) / label_count,
        "by turn": sum(map(bool, hits)) / len(turns),
        "by slot": sum(count_slot_hits(turn, ranking, k, with_target) for turn, ranking in pairs) / label_count,
    }


def count_slot_hits(turn: Turn, ranking: Sequence[str], k: int, with_target: bool) -> int:
    """Return the number of labels of `turn` that are in the top `k` of a separate ranking for each label slot.

    The ranking for slot i omits the first i topics. This protocol provides the true dialogue act, so a request ranks
    the target first if `with_target`.
    """
    slot_ranking = list(dict.fromkeys([*(turn.target if with_target and turn.is_request else ()), *ranking]))
    return sum(label in slot_ranking[slot : slot + k] for slot, label in enumerate(turn.labels))


def rebuild_ranking(turn: Turn, top_topics: Sequence[str], ranks: Sequence[float], depth: int) -> list[str]:
    """Return the first `depth` topics from `top_topics` and the labels' `ranks`. Unknown ones are placeholders."""
    label_by_rank = dict(zip(ranks, turn.labels, strict=True))
    other_topics = (topic for topic in top_topics if topic not in turn.labels)
    return [label_by_rank.get(rank) or next(other_topics, f"\0{rank}") for rank in range(1, depth + 1)]
