"""The self-play metrics. Each eligible test dialogue has one episode with a near target and one with a far target."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import pandas as pd

from bench.data.corpus import Corpus, Dialogue
from bench.data.examples import Example
from bench.scoring.model_output import ModelOutput, sum_by_dialogue

DISTANCES = ("near", "far")


@dataclass(slots=True)
class EpisodeOutput(ModelOutput):
    """The output of one self-play episode. The field names, except `transcript`, are keys in `answers.json.bz2`."""

    is_far: bool = False
    """Whether the episode has the far target instead of the near target."""
    cues: Sequence[int] = ()
    """The id of the conditioning topic of each of the model's replies."""
    coherences: Sequence[float] = ()
    """The coherence of each of the model's replies with the preceding utterance."""
    arrival: float | None = None
    """The coherence of the utterance that mentioned the target, or None if the target was not reached."""
    bar: float = 0
    """The coherence threshold of a smooth success: the median coherence of the validation split's reference replies."""
    transcript: dict[str, Any] = field(default_factory=dict, metadata={"text": True})


def score_self_play(
    corpus: Corpus, dialogues: Sequence[Dialogue], examples: Sequence[Example], outputs: Sequence[Any]
) -> tuple[pd.DataFrame, dict[str, float]]:
    """Return the per-dialogue sums of the self-play metrics, and an empty dict of corpus-level metrics."""
    return sum_by_dialogue(map(_score_episode, outputs), examples, len(dialogues)), {}


def _score_episode(episode: EpisodeOutput) -> dict[str, float]:
    """Return the contribution of `episode` to each metric: overall, and for its target distance."""
    is_success = episode.arrival is not None
    sums = {
        "conversations": 1,
        "success": int(is_success),
        "smooth_success": int(episode.arrival is not None and episode.arrival >= episode.bar),
        "turns": is_success * len(episode.coherences),
        "coherence": fmean(episode.coherences),
    }
    episode_distance = DISTANCES[episode.is_far]
    return sums | {
        f"{distance}_{name}": value * (distance == episode_distance)
        for distance in DISTANCES
        for name, value in sums.items()
    }
