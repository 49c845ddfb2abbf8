"""Shared components of the predictors that mask topics."""

from collections.abc import Sequence

from torch import Tensor, nn

from bench.data.examples import Query
from bench.model import Prediction
from bench.nn.batching import Batch, Columns, Ragged
from bench.nn.copy_head import encode_topic_roles, get_role_topic_ids
from bench.nn.functions import encode_multi_hot

from ._target import TargetBonus


def get_never_masked_topics(queries: Sequence[Query], copy_head: bool) -> list[Sequence[int]]:
    """Return, for each query, the topics that can receive a bonus, which a mask would cancel.

    These are the target's topics or, if `copy_head` is true, all topics that have a copy head role.
    """
    if not copy_head:
        return [query.target for query in queries]
    padded_rows = get_role_topic_ids({"roles": encode_topic_roles(queries).to_padded_tensor()}).tolist()
    return [sorted(set(row) - {-1}) for row in padded_rows]


def build_mask_columns(queries: Sequence[Query], copy_head: bool) -> Columns:
    """Return the columns `target` and `never_masked`, each with a list of topic ids per query."""
    return {
        "target": Ragged(query.target for query in queries),
        "never_masked": Ragged(get_never_masked_topics(queries, copy_head)),
    }


class RoutingLayer(nn.Module):
    """Masks the unreachable topics and adds the target bonus. If no topic is reachable, none is masked."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.bonus = TargetBonus(width)

    def forward(self, scores: Tensor, is_reachable: Tensor, summary: Tensor, batch: Batch) -> Prediction:
        """Return a prediction with `scores` plus the target bonus, and the mask of allowed topics.

        `scores` and `is_reachable` are [batch, topics], and `summary` is [batch, width]. `batch` must contain the
        columns from `build_mask_columns`.
        """
        topic_count = scores.shape[1]
        allowed = (
            is_reachable | ~is_reachable.any(1, keepdim=True) | encode_multi_hot(batch["never_masked"], topic_count)
        )
        return Prediction(
            scores + self.bonus(summary, encode_multi_hot(batch["target"], topic_count)), allowed, summary=summary
        )
