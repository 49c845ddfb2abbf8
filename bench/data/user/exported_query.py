"""Reconstructs the dialogue of a query from a line that `bench export` wrote."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, takewhile
from typing import Any

from pydantic import BaseModel, field_validator

from bench.data.corpus import Dialogue, Turn
from bench.data.exported_ids import parse_exported_id
from bench.data.readers.jsonl import Text, Texts
from bench.data.readers.schema import MAX_TURNS, TurnValues
from bench.errors import BenchError

_TURN_INDEX_PATTERN = re.compile(r":(\d{1,9})$")


def is_exported_query(record: Mapping[str, Any]) -> bool:
    """Return whether `record` is an exported query. In a JSON dialogue, `personas` is a dict by speaker, or absent."""
    return "path" in record and not isinstance(record.get("personas"), dict | None)


class ExportedQuery(BaseModel):
    """A line of `bench export`.

    Values are not normalized, since a model receives a dataset's text with its duplicates and whitespace unchanged.
    """

    id: Text = ""
    speaker: Text
    turns: list[TurnValues]
    path: Texts
    turn_topics: list[Texts] | None = None
    rejected: Texts = []
    personas: Texts
    user: Text | None = None
    target: Texts = []

    @field_validator("user", mode="before")
    @classmethod
    def _convert_nan_to_none(cls, user: object) -> object:
        return user if user == user else None  # pandas writes a missing value as NaN.

    def to_dialogue(self) -> Dialogue:
        """Return the dialogue. Turns before the exported ones are restored with topics, but no speaker or text."""
        dialogue_id, *index_match = _TURN_INDEX_PATTERN.split(parse_exported_id(self.id).query_id)
        turns = [
            Turn("", "", tuple(topics))
            for topics in self._infer_earlier_topics(int(index_match[0]) if index_match else 0)
        ]
        turns += [Turn(turn.speaker, turn.text, tuple(turn.topics or ())) for turn in self.turns]
        turns[:1] = [replace(first_turn, rejected=tuple(self.rejected)) for first_turn in turns[:1]]
        return Dialogue(dialogue_id, tuple(turns), self.user, {self.speaker: tuple(self.personas)})

    def _infer_earlier_topics(self, turn_index: int) -> list[list[str]]:
        """Return the topics of each turn before the exported ones. `turn_index` is the queried turn's index.

        The user may have appended turns without `topics` since the export.
        """
        exported_topics = [turn.topics or [] for turn in takewhile(lambda turn: turn.topics is not None, self.turns)]
        earlier_path = self.path[: len(self.path) - sum(map(len, exported_topics))]
        if self.turn_topics is not None:
            earlier_topics = self.turn_topics[: len(self.turn_topics) - len(exported_topics)]
        else:
            turn_count = max(min(turn_index, MAX_TURNS) - len(exported_topics), bool(earlier_path))
            earlier_topics = [
                earlier_path[len(earlier_path) * index // turn_count : len(earlier_path) * (index + 1) // turn_count]
                for index in range(turn_count)
            ]
        if list(chain(*earlier_topics, *exported_topics)) != self.path:
            raise BenchError(
                "The exported query's `path` is not the topics of its turns. Pass the exported line unchanged, and "
                "omit `topics` from any turn that you add."
            )
        return earlier_topics
