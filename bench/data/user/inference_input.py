"""Converts a new conversation to a dialogue whose next turn can be predicted."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from bench.data.corpus import Dialogue, Language, Turn
from bench.data.readers.field_mapping import FieldMapper, ParseDiagnostics
from bench.data.readers.jsonl import Text, format_validation_error
from bench.data.readers.schema import DIALOGUE_ALIASES, DialogueRow, TurnValues, clean_strings
from bench.data.tagging.tagger import Tagger
from bench.data.text.mention_index import MentionIndex
from bench.data.text.name_normalization import NameNormalizer, normalize_names
from bench.data.user.exported_query import ExportedQuery, is_exported_query
from bench.data.user.speakers import is_speaker_role
from bench.errors import BenchError

_JSON_ADAPTER: TypeAdapter[Any] = TypeAdapter(Any)
_get_mention_index = lru_cache(maxsize=4)(MentionIndex)


class _Conversation(DialogueRow):
    field_mapper = FieldMapper("personas target speaker", speaker="", **DIALOGUE_ALIASES)

    speaker: Text | None = None


def to_dialogue(
    conversation: Mapping[str, Any] | str, topics: tuple[str, ...], language: Language, tagger: Tagger | None
) -> Dialogue:
    """Return `conversation` as a dialogue that ends with an empty turn, which is the turn to predict.

    `conversation` is an exported query, or a dialogue in the JSON format that may also set the next turn's `speaker`
    and `target`. A turn without a `topics` field is tagged by `tagger` or, if that is None, with the `topics` that its
    text mentions.
    """
    normalize_name, diagnostics = NameNormalizer(topics), ParseDiagnostics()
    row = _parse_conversation(conversation, diagnostics)
    if isinstance(row, ExportedQuery):
        dialogue, target = row.to_dialogue(), tuple(map(normalize_name, row.target))
    else:
        dialogue, target = (
            normalize_names(row.to_dialogue(), normalize_name),
            clean_strings(map(normalize_name, clean_strings(row.target))),
        )
    for topic in target:
        if topic not in topics:
            suggestions = ", ".join(get_close_matches(topic, topics, cutoff=0))
            raise BenchError(f"The target '{topic}' is not one of the model's topics. The nearest are: {suggestions}.")
    input_turns: Sequence[TurnValues] = row.turns
    has_topics_flags = [turn.topics is not None for turn in input_turns]
    earlier_turn_count = len(dialogue.turns) - len(has_topics_flags)
    turns = list(dialogue.turns[:earlier_turn_count])
    for has_topics, turn in zip(has_topics_flags, dialogue.turns[earlier_turn_count:], strict=True):
        if diagnostics.is_chat and not is_speaker_role(turn.speaker):
            continue
        if has_topics:
            turns.append(turn)
        elif tagger:
            turns.append(replace(turn, topics=tagger.tag_turn(turn.text, turn.speaker, turns)))
        else:
            turns.append(replace(turn, topics=_get_mention_index(topics, language).find_topics(turn.text)))
    speaker = row.speaker or _infer_next_speaker(replace(dialogue, turns=tuple(turns)))
    query_turn = Turn(speaker, "", is_reply=True, target=target)
    return replace(dialogue, id=dialogue.id or "conversation", turns=(*turns, query_turn))


def _parse_conversation(conversation: Any, diagnostics: ParseDiagnostics) -> _Conversation | ExportedQuery:
    """Return the validated `conversation`: a JSON string, or any object with `keys`, such as a DataFrame's row."""
    try:
        record = _JSON_ADAPTER.validate_json(conversation) if isinstance(conversation, str) else conversation
        record = dict(record) if hasattr(record, "keys") else record
        if isinstance(record, dict) and is_exported_query(record):
            return ExportedQuery.model_validate(record)
        return _Conversation.model_validate(record, context=diagnostics)
    except ValidationError as error:
        raise BenchError(f"The conversation cannot be read: {format_validation_error(error)}") from None


def _infer_next_speaker(dialogue: Dialogue) -> str:
    """Return the most recent speaker other than the last turn's, or else another with personas, or else "bot"."""
    recent_speakers = [turn.speaker for turn in reversed(dialogue.turns)]
    return next(
        (speaker for speaker in (*recent_speakers, *dialogue.personas) if speaker not in recent_speakers[:1]), "bot"
    )
