"""Schemas for a user's JSON dialogues: the native format, chat logs, and Hugging Face's columnar layout."""

import sys
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, ValidationInfo, model_validator

from bench.data.corpus import Dialogue, Turn
from bench.data.readers.field_mapping import FieldMapper, ParseDiagnostics, format_names, normalize_key
from bench.data.readers.jsonl import Text, Texts
from bench.data.text.name_normalization import normalize_unicode
from bench.data.user.speakers import is_speaker_role

MAX_TURNS = 2_000
MAX_TOPICS = 50_000
TOO_MANY_TURNS = f"the dialogue has more than the limit of {MAX_TURNS:,} turns. Split it into shorter dialogues."
TOO_MANY_TOPICS = f"field 'topics': more than the limit of {MAX_TOPICS:,} topics. Remove rare topics."
TURN_ALIASES = {
    "speaker": "speakers speaker_id speaker_name role from author sender",
    "text": "content utterance utterances message value",
    "topics": "topic",
    "target": "targets",
    "rejected": "rejected_topics",
}
DIALOGUE_ALIASES = {
    "turns": "messages conversations conversation dialogue dialog utterances",
    "id": "dialogue_id dialog_id conversation_id conv_id chat_id session_id",
    "user": "user_id",
    "personas": "persona",
    "target": "targets",
}
TURN_FIELDS = FieldMapper("topics target rejected", **TURN_ALIASES)
DIALOGUE_FIELDS = FieldMapper("personas target", **DIALOGUE_ALIASES)
CHAT_KEYS = ("messages", "role", "from")
"""The keys that identify a chat log."""


class _AliasedModel(BaseModel):
    """A model whose input keys may be aliases of its fields. Its validation context is a `ParseDiagnostics`."""

    @model_validator(mode="before")
    @classmethod
    def _preprocess_input(cls, raw_value: Any, info: ValidationInfo) -> Any:
        """Return a dict with its aliases resolved, and any other `raw_value` unchanged."""
        return (
            cls._normalize_record(raw_value, info.context or ParseDiagnostics())
            if isinstance(raw_value, dict)
            else raw_value
        )

    @classmethod
    @abstractmethod
    def _normalize_record(cls, record: dict[str, Any], diagnostics: ParseDiagnostics) -> dict[str, Any]:
        """Return `record` keyed by the canonical field names."""


class TurnValues(BaseModel):
    speaker: Text
    text: Text
    topics: Texts | None = None
    target: Texts = Field(default_factory=list)
    rejected: Texts = Field(default_factory=list)

    def to_turn(self) -> Turn:
        topics, rejected, target = (
            clean_strings(self.topics or ()),
            clean_strings(self.rejected),
            clean_strings(self.target),
        )
        return Turn(sys.intern(self.speaker.strip()), normalize_unicode(self.text), topics, rejected, target=target)


class TurnRow(TurnValues, _AliasedModel):
    @classmethod
    def _normalize_record(cls, record: dict[str, Any], diagnostics: ParseDiagnostics) -> dict[str, Any]:
        """Return `record` keyed by the canonical field names. A system or tool message gets an empty text."""
        row = TURN_FIELDS.rename_keys(record, diagnostics)
        if (
            "speaker" not in record
            and normalize_key(TURN_FIELDS.match_keys(tuple(record))[0].get("speaker", "")) in CHAT_KEYS
        ):
            diagnostics.is_chat = True
            return row | (
                _get_message_overrides(row.get("text"), record)
                if is_speaker_role(str(row["speaker"]))
                else {"text": ""}
            )
        return row


def _get_message_overrides(content: object, message: dict[str, Any]) -> dict[str, str]:
    """Return the fields to override in a chat `message`.

    A `content` that is a list of blocks is joined into one text. A tool call without text gets the speaker "tool".
    """
    uses_tool = bool(message.get("tool_calls") or message.get("function_call"))
    overrides = {}
    if isinstance(content, list) and all(isinstance(block, dict) for block in content):
        uses_tool |= any(str(block.get("type")).startswith("tool") for block in content)
        overrides["text"] = content = "\n".join(
            block["text"] for block in content if isinstance(block.get("text"), str)
        )
    return {"speaker": "tool", "text": ""} if uses_tool and not content else overrides


class DialogueRow(_AliasedModel):
    field_mapper: ClassVar[FieldMapper] = DIALOGUE_FIELDS

    turns: Annotated[list[TurnRow], Field(max_length=MAX_TURNS)]
    id: Text | None = None
    user: Text | None = None
    personas: dict[str, Texts] | None = None
    target: Texts = Field(default_factory=list)

    @classmethod
    def _normalize_record(cls, record: dict[str, Any], diagnostics: ParseDiagnostics) -> dict[str, Any]:
        """Return `record` keyed by the canonical field names. Reject missing `turns` and malformed `personas`."""
        row = cls.field_mapper.rename_keys(record, diagnostics)
        if "turns" not in row:
            raise ValueError(
                f"field 'turns' is missing. Add 'turns' or 'messages'. Found: {format_names(record) or 'none'}."
            )
        if not isinstance(row.get("personas"), dict | None):
            raise ValueError("""field 'personas': map each speaker to its sentences, as in {"bot": ["i sail"]}.""")
        diagnostics.is_chat |= normalize_key(cls.field_mapper.match_keys(tuple(record))[0]["turns"]) in CHAT_KEYS
        return row

    def to_dialogue(self) -> Dialogue:
        """Return the dialogue, with no turn marked as scored yet, and an empty id if the row has none."""
        personas = {speaker.strip(): clean_strings(texts) for speaker, texts in (self.personas or {}).items()}
        turns = tuple(turn.to_turn() for turn in self.turns)
        return apply_default_target(
            Dialogue(self.id or "", turns, self.user or None, personas), clean_strings(self.target)
        )


def apply_default_target(dialogue: Dialogue, target: tuple[str, ...]) -> Dialogue:
    """Return `dialogue` with `target` set on each turn that has no target."""
    if not target:
        return dialogue
    return replace(dialogue, turns=tuple(replace(turn, target=turn.target or target) for turn in dialogue.turns))


def clean_strings(strings: Iterable[str]) -> tuple[str, ...]:
    """Return `strings` stripped and Unicode-normalized, without empty strings or duplicates.

    They are interned because a large corpus repeats them a million times.
    """
    return tuple(dict.fromkeys(sys.intern(normalize_unicode(string)) for string in map(str.strip, strings) if string))
