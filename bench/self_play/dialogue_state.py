"""The state of a conversation in progress."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from bench.data.corpus import Dialogue, Language, Turn
from bench.data.examples import Query, make_split
from bench.data.tagging.tagger import Tagger
from bench.data.text.text_normalization import normalize_text
from bench.data.text.tokenization import contains_topic


@dataclass(frozen=True, eq=False)
class DialogueState:
    """An immutable snapshot of a conversation between the model and a user."""

    dialogue: Dialogue
    speaker: str
    """The model's speaker name."""
    topic_to_id: Mapping[str, int]
    """The index of each topic in the topic list."""
    reply_topics: tuple[int, ...] = ()
    """The top-ranked conditioning topic of each of the model's replies."""

    @property
    def partner_speaker(self) -> str:
        """The most recent speaker other than the model, or `user` if there is none."""
        return next((turn.speaker for turn in reversed(self.dialogue.turns) if turn.speaker != self.speaker), "user")

    def build_query(self, history_length: int, target: Sequence[str] = (), speaker: str | None = None) -> Query:
        """Return the query for the next turn, with `history_length` utterances. `speaker` defaults to the model."""
        next_turn = Turn(speaker or self.speaker, "", is_reply=True, target=tuple(target))
        dialogue = replace(self.dialogue, turns=(*self.dialogue.turns, next_turn))
        return make_split([dialogue], self.topic_to_id, "target", history_length).examples[-1].query

    def append_turn(self, speaker: str, text: str, tagger: Tagger, reply_topics: Sequence[int] = ()) -> Self:
        """Return a new state with one more turn, whose topics `tagger` assigns as it did for the training turns.

        The first of `reply_topics`, if any, is recorded as the turn's conditioning topic.
        """
        turns = self.dialogue.turns
        dialogue = replace(self.dialogue, turns=(*turns, Turn(speaker, text, tagger.tag_turn(text, speaker, turns))))
        return replace(self, dialogue=dialogue, reply_topics=(*self.reply_topics, *reply_topics[:1]))


def mentions_topic(text: str, topic: str, language: Language) -> bool:
    """Return whether `text` mentions `topic`, after normalizing both."""
    return contains_topic(normalize_text(text, language), normalize_text(topic, language), language)
