"""Converts the turns of a dialogue record to one object per turn, in order, each with a speaker."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from bench.data.readers.field_mapping import FieldMapper, ParseDiagnostics, format_names, normalize_key
from bench.data.readers.field_paths import DIALOGUE_FIELD_NAMES, TURN_FIELD_NAMES
from bench.data.readers.parlai import FIRST_SPEAKER, SECOND_SPEAKER
from bench.data.readers.schema import CHAT_KEYS, DIALOGUE_FIELDS, MAX_TURNS, TURN_FIELDS
from bench.data.readers.turn_order import ORDER_ALIASES, TurnOrderResolver

_ORDER_FIELD = FieldMapper(turn=ORDER_ALIASES)
_SPEAKER_WORDS = re.compile("user|agent|speak|who|role|person(?!a)|party|character|system|bot", re.IGNORECASE)
_TRANSCRIPT_LINE = re.compile(r"^[ *]*([^\s:：*][^:：*\n]{0,29})\**[:：]\** *", re.MULTILINE)


def normalize_turns(record: Any, resolver: TurnOrderResolver, location: str, diagnostics: ParseDiagnostics) -> Any:
    """Return `record` with `--field` applied and its turns normalized. A malformed record is left to the schema."""
    field_paths = diagnostics.field_paths
    record = field_paths.map_record(record, DIALOGUE_FIELD_NAMES)
    turns_key = DIALOGUE_FIELDS.match_keys(tuple(record))[0].get("turns") if isinstance(record, dict) else None
    if turns_key is None or not record[turns_key]:
        return record
    record = _transpose_turn_columns(record, turns_key, diagnostics)
    turns = record[turns_key]
    if not isinstance(turns, list) or not 0 < len(turns) <= MAX_TURNS:
        return record
    if field_paths.paths:
        turns = [
            field_paths.map_record(turn, TURN_FIELD_NAMES, field_paths.paths.get("turns", turns_key)) for turn in turns
        ]
        diagnostics.is_chat |= any(
            normalize_key(field_paths.paths.get(name, "")) in CHAT_KEYS for name in ("turns", "speaker")
        )
    if isinstance(turns[0], list):
        raise ValueError("each turn is a list. Give the index of its text from 0, as in --field text=0.")
    if not all(isinstance(turn, dict) for turn in turns):
        return record | {turns_key: turns}
    matches = [TURN_FIELDS.match_keys(tuple(turn)) for turn in turns]
    extra_fields = [{key: turn[key] for key in keys} for turn, (_, keys) in zip(turns, matches, strict=True)]
    if any(extra_fields) and not field_paths.is_disabled("turn"):
        order_key = _ORDER_FIELD.match_keys(tuple({key: None for fields in extra_fields for key in fields}))[0].get(
            "turn"
        )
        indices = resolver.get_sorted_indices(order_key, extra_fields, location)
        turns = [{key: value for key, value in turns[index].items() if key != order_key} for index in indices]
    if not any("speaker" in key_by_field for key_by_field, _ in matches):
        speakers = get_alternating_speakers(extra_fields, diagnostics)
        turns = [turn | {"speaker": speaker} for turn, speaker in zip(turns, speakers, strict=True)]
    return record | {turns_key: turns}


def get_alternating_speakers(extra_fields: Sequence[Mapping[str, object]], diagnostics: ParseDiagnostics) -> list[str]:
    """Return a speaker for each turn, given its unread fields. Raise `ValueError` if one of them may be the speaker."""
    for key in extra_fields[0] if not diagnostics.field_paths.is_disabled("speaker") else ():
        values = [fields.get(key) for fields in extra_fields]
        is_name = all(isinstance(value, str) and any(map(str.isalpha, value)) for value in values)
        if all(isinstance(value, str | int) for value in values) and (
            _SPEAKER_WORDS.search(key) or (is_name and 1 < len(set(values)) < max(len(values), 3))
        ):
            raise ValueError(
                f"field 'speaker' is missing, and '{key}' may contain it. Add --field 'speaker={key}' or, to let two "
                "speakers alternate, --field speaker="
            )
    diagnostics.add_notice(f"The turns name no speaker, so '{FIRST_SPEAKER}' and '{SECOND_SPEAKER}' speak in turn.")
    return [(FIRST_SPEAKER, SECOND_SPEAKER)[index % 2] for index in range(len(extra_fields))]


def _transpose_turn_columns(record: dict[str, Any], turns_key: str, diagnostics: ParseDiagnostics) -> dict[str, Any]:
    """Return `record` with a list of turns, if it has a list per turn field, or a transcript that `--field` names."""
    turns = record[turns_key]
    if isinstance(turns, str) and "turns" in diagnostics.field_paths.paths:
        preamble, *parts = _TRANSCRIPT_LINE.split(turns)
        if not parts:
            raise ValueError(
                f"the text of 'turns' has no line such as 'Speaker: text'. Found: {format_names([preamble])}."
            )
        turns = {"speaker": parts[::2], "text": [text.strip() for text in parts[1::2]]}
    if isinstance(turns, list) and all(isinstance(turn, str) for turn in turns):
        record = diagnostics.field_paths.map_record(record, TURN_FIELD_NAMES)
        turn_columns = {key: record[key] for key in record if key != turns_key and _is_turn_column(key, record[key])}
        record = {key: value for key, value in record.items() if key not in turn_columns}
        turns = turn_columns | {"text": turns}
    if not isinstance(turns, dict) or not all(isinstance(column, list) for column in turns.values()):
        return record
    if len(set(map(len, turns.values()))) > 1:
        raise ValueError(f"the lists {format_names(turns)} differ in length. Each must have one item per turn.")
    rows = [dict(zip(turns, cells, strict=True)) for cells in zip(*turns.values(), strict=True)]
    return record | {turns_key: rows}


def _is_turn_column(key: str, value: object) -> bool:
    """Return whether `value` is a list with one item per turn. A flat list of targets applies to the whole dialogue."""
    if not isinstance(value, list) or not (fields := TURN_FIELDS.find_fields([key]) - {"text"}):
        return False
    return "target" not in fields or any(isinstance(item, list) for item in value)
