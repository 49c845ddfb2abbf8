"""A model's output for one query, reduced to the fields that scoring needs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from bench.data.examples import Example

STORED_TOPIC_COUNT = 20
"""The number of top-ranked topics that are stored."""


@dataclass(slots=True)
class ModelOutput:
    """A model's output for one query. The field names are keys in `answers.json.bz2`."""

    topics: Sequence[int] = ()
    """The ids of the top-ranked topics, in rank order."""
    ranks: Sequence[float] = ()
    """The 1-based rank of each label."""
    labels_allowed: int | None = None
    """The number of labels that the model's topic mask allows, or None if it has no mask."""
    mask_size: int | None = None
    """The number of topics that the mask allows."""
    personas: Sequence[int] | None = None
    """The indices of the personas that the model selected."""
    reply: str | None = None
    loss: float | None = None
    """The total negative log-likelihood of the reference reply."""
    reference_rank: int | None = None
    """The 1-based rank of the reference among the candidate replies, for a retrieval model."""
    spoilt: dict[str, list[float]] = field(default_factory=dict)
    """For each permuted input, the rank of each label. A rank greater than `STORED_TOPIC_COUNT` is infinite."""


def sum_by_dialogue(
    rows: Iterable[Mapping[str, float]] | pd.DataFrame, examples: Sequence[Example], dialogue_count: int
) -> pd.DataFrame:
    """Return the per-dialogue sums of `rows`, which has one row for each of `examples`.

    The result has `dialogue_count` rows. A dialogue without a scored turn has zeros.
    """
    sums = pd.DataFrame(rows).groupby(pd.Series([example.dialogue for example in examples])).sum()
    return sums.reindex(range(dialogue_count), fill_value=0)
