"""Sample self-play transcripts, with every model's conversation from the same initial state."""

import random
from dataclasses import dataclass

from pydantic import BaseModel

from bench.report.results.example_store import load_prediction_records
from bench.report.results.groups import ResultGroup, sort_by_metric
from bench.runs.storage.predictions import PredictionRecord
from bench.tasks import SELF_PLAY

MAX_TRANSCRIPT_GROUPS = 6


class Utterance(BaseModel):
    speaker: str
    text: str


class Conversation(PredictionRecord):
    """A self-play transcript in `predictions.jsonl`."""

    target: str
    speaker: str
    """The speaker whose turns the model generates."""
    opening: int
    """The number of leading `turns` that were copied from the test dialogue."""
    cues: list[str]
    """The conditioning topic of each of the model's replies."""
    turns: list[Utterance]

    @property
    def generated_turns(self) -> list[tuple[Utterance, str]]:
        """The turns after the opening, each with its conditioning topic, or an empty string if it has none."""
        topics_by_index = {2 * exchange: topic for exchange, topic in enumerate(self.cues)}
        return [(turn, topics_by_index.get(index, "")) for index, turn in enumerate(self.turns[self.opening :])]


@dataclass(frozen=True)
class TranscriptGroup:
    """The conversations of all models from one initial state."""

    representative: Conversation
    """Any one of the conversations. It supplies the opening and the target, which are common to all."""
    conversations_by_label: dict[str, Conversation]


def sample_transcripts(group: ResultGroup) -> list[TranscriptGroup]:
    """Return randomly sampled transcript groups from the first seed of each entry of `group`.

    The list is empty unless `group` is a self-play group in which an entry was run on exactly its test sample.
    """
    if group.task is not SELF_PLAY:
        return []
    results = sort_by_metric(group.entries, SELF_PLAY.headline_metric)
    transcripts_by_result = {
        result: transcripts
        for result in results
        if (transcripts := load_prediction_records(result.runs[0], Conversation))
    }
    if not any(result.record.test_dialogues == group.test_dialogues for result in transcripts_by_result):
        return []
    common_ids = sorted(set.intersection(*map(set, transcripts_by_result.values())))
    transcript_groups = []
    for query_id in random.Random(0).sample(common_ids, min(MAX_TRANSCRIPT_GROUPS, len(common_ids))):
        conversations_by_label = {
            group.labels[result]: transcripts[query_id] for result, transcripts in transcripts_by_result.items()
        }
        transcript_groups.append(TranscriptGroup(next(iter(conversations_by_label.values())), conversations_by_label))
    return transcript_groups
