"""The interface that every per-turn metric implements, and the turns that it receives."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from bench.data.corpus import Corpus, Dialogue, Language
from bench.data.examples import Example, Query
from bench.errors import BenchError
from bench.model import REPLY_TOPIC_COUNT
from bench.scoring.model_output import ModelOutput


class Ranking(tuple[str, ...]):
    """The names of the stored top topics. Reading past them is an error, since the result would be wrong."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        stop = (index.stop or 0) if isinstance(index, slice) else index + 1
        if stop > REPLY_TOPIC_COUNT:
            raise BenchError(
                f"turn.ranking has the {REPLY_TOPIC_COUNT} stored topics, not {stop}. "
                "For a greater depth, use turn.ranks, the rank of each label among all topics."
            )
        return super().__getitem__(index)


@dataclass(frozen=True, slots=True)
class TurnOutput:
    """One test turn, with its ground truth and one run's output."""

    query: Query
    """The model's input."""
    labels: tuple[str, ...]
    """The names of the true topics."""
    ranking: tuple[str, ...]
    """The names of the five top-ranked topics. Empty for a model that predicts no topics."""
    ranks: tuple[float, ...]
    """The 1-based rank of each of `labels` among all topics, or infinity if it was not ranked."""
    reference: str
    """The true reply."""
    reply: str | None
    """The generated reply, or None in a topic run."""
    language: Language
    """The language of the text: `"en"` or `"zh"`."""
    dialogue: int
    """The index of the dialogue in the test split."""


class Metric(ABC):
    """The base class of metrics. A run's value is the weighted mean of `score_turns` over its test turns.

    A subclass defines `name`, `task` and `score_turns`. It is instantiated without arguments.
    """

    name: str
    """The identifier in `--metrics`, and the heading of the column."""
    task: str = "topic"
    """`topic` or `reply`."""
    higher_is_better: bool = True
    bounds: tuple[float, float] = (-math.inf, math.inf)
    """The range of the values, to which confidence intervals are clipped."""

    @abstractmethod
    def score_turns(self, turns: Sequence[TurnOutput]) -> Sequence[float | None]:
        """Score the turns of one run.

        Args:
            turns: The run's test turns, in dialogue and turn order.

        Returns:
            One number per turn. None or NaN leaves the turn out.
        """

    def weigh_turns(self, turns: Sequence[TurnOutput]) -> Sequence[float]:
        """Weigh the turns of one run.

        Args:
            turns: The run's test turns, in dialogue and turn order.

        Returns:
            The weight of each turn in the mean. The default is 1.
        """
        return [1] * len(turns)

    def prepare(self, corpus: Corpus, run_turns: Iterable[Sequence[TurnOutput]]) -> None:  # noqa: B027
        """Prepare to score the runs on one dataset. The default does nothing.

        Args:
            corpus: The dataset, with its topic names and its three splits.
            run_turns: The turns of each run that is about to be scored. They are loaded as they are iterated.
        """


class RankMetric(Metric):
    """A topic metric that depends only on the labels' ranks, so that it can be computed without the dataset."""

    bounds = (0, 1)

    @abstractmethod
    def score_ranks(self, ranks: np.ndarray) -> np.ndarray:
        """Return each turn's score, `[turns]`, from `ranks` of shape `[turns, max_labels]`, padded with NaN."""

    def weigh_ranks(self, ranks: np.ndarray) -> np.ndarray:
        """Return each turn's weight, `[turns]`, from `ranks` of shape `[turns, max_labels]`, padded with NaN."""
        return np.ones(len(ranks))

    def score_turns(self, turns: Sequence[TurnOutput]) -> list[float]:
        return list(self.score_ranks(pad_ranks([turn.ranks for turn in turns])))

    def weigh_turns(self, turns: Sequence[TurnOutput]) -> list[float]:
        return list(self.weigh_ranks(pad_ranks([turn.ranks for turn in turns])))


def pad_ranks(turn_ranks: Sequence[Sequence[float | None]]) -> np.ndarray:
    """Return `turn_ranks` as an array of shape `[turns, max_labels]`, padded with NaN. None or 0 becomes infinity."""
    lengths = np.fromiter(map(len, turn_ranks), int, len(turn_ranks))
    flat_ranks = np.array(list(chain.from_iterable(turn_ranks)), dtype=float)
    ranks = np.full((len(lengths), max(lengths.max(initial=0), 1)), np.nan)
    ranks[np.arange(ranks.shape[1]) < lengths[:, None]] = np.where(flat_ranks > 0, flat_ranks, np.inf)
    return ranks


def build_turn_outputs(
    corpus: Corpus, dialogues: Sequence[Dialogue], examples: Sequence[Example], outputs: Sequence[ModelOutput]
) -> list[TurnOutput]:
    """Return one `TurnOutput` for each of `examples`, which come from `dialogues`, and their `outputs`."""
    turn_outputs = []
    for example, output in zip(examples, outputs, strict=True):
        turn = dialogues[example.dialogue].turns[example.turn]
        names = [corpus.topics[topic_id] for topic_id in output.topics[:REPLY_TOPIC_COUNT]]
        # An external ranking is stored without its unknown topics. An empty name restores each label's position.
        for rank, label in sorted(zip(output.ranks, turn.labels, strict=False)):
            if label in names and (index := names.index(label)) + 1 < rank < math.inf:
                names[index:index] = [""] * (min(int(rank) - 1, REPLY_TOPIC_COUNT) - index)
        turn_outputs.append(
            TurnOutput(
                example.query,
                turn.labels,
                Ranking(names[:REPLY_TOPIC_COUNT]),
                tuple(output.ranks),
                turn.text,
                output.reply,
                corpus.language,
                example.dialogue,
            )
        )
    return turn_outputs


def apply_weights(scores: Any, weights: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return each turn's weighted score and its weight, both `[turns]`. They are 0 where the score is None or NaN."""
    score_array, weight_array = np.array(scores, dtype=float), np.array(weights, dtype=float)
    is_scored = ~np.isnan(score_array)
    return np.where(is_scored, score_array * weight_array, 0), np.where(is_scored, weight_array, 0)
