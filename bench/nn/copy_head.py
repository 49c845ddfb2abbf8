"""The copy head: a learned bonus for topics that occur in the query, identical for every model that supports it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.data.examples import Query
from bench.nn.batching import Batch, Ragged

ROLE_COUNT = 4
"""A topic's roles, in order: in the target, in the latest turn that has topics, earlier on the path, and rejected."""


class CopyHead(nn.Module):
    """Adds a bonus to the score of each topic that has a role. It depends on the role and on the context summary.

    The parameters are initialized to zero, and the head is disabled unless the setting `copy_head` is true.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(ROLE_COUNT, width)), nn.Parameter(torch.zeros(ROLE_COUNT))
        self.enabled = False

    def forward(self, scores: Tensor, summary: Tensor, batch: Batch) -> Tensor:
        """Return `scores` plus the role bonuses, with the shape of `scores`.

        `scores` is [batch, topics] and `summary` is [batch, width]. Both may have a `steps` dimension after `batch`.
        """
        if not self.enabled:
            return scores
        roles = batch["roles"]
        if scores.dim() == 3:
            roles = roles.unsqueeze(1).expand(-1, scores.shape[1], -1)
        role_codes = roles.clamp(min=0)
        bonuses = functional.linear(summary, self.weight, self.bias).gather(-1, role_codes % ROLE_COUNT) * (roles >= 0)
        return scores.float().scatter_add(-1, role_codes // ROLE_COUNT, bonuses.float())


def encode_topic_roles(queries: Sequence[Query]) -> Ragged:
    """Return a column with the code `ROLE_COUNT * topic + role` for each role that a topic has in a query.

    A topic with two roles has two codes, and so gets both bonuses.
    """

    def encode_query_roles(query: Query) -> list[int]:
        latest_topics = next(filter(None, reversed(query.turn_topics)), ())
        topics_by_role = query.target, latest_topics, set(query.path).difference(latest_topics), query.rejected
        return sorted({ROLE_COUNT * topic + role for role, topics in enumerate(topics_by_role) for topic in topics})

    return Ragged(map(encode_query_roles, queries))


def get_role_topic_ids(batch: Batch) -> Tensor:
    """Return the topic id of each role code, [batch, codes], padded with -1, for models that mask candidates.

    `batch` has the column `roles` only if the setting `copy_head` is true.
    """
    return batch["roles"] // ROLE_COUNT
