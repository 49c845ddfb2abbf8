"""Groups the rows of a table, one per turn, into dialogues."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import date, time, timedelta
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from bench.data.corpus import Dialogue, Turn
from bench.data.readers.field_mapping import FieldMapper, ParseDiagnostics, format_names, normalize_key
from bench.data.readers.field_paths import TABLE_FIELD_NAMES
from bench.data.readers.jsonl import Text, Texts, format_validation_error
from bench.data.readers.schema import (
    CHAT_KEYS,
    DIALOGUE_ALIASES,
    DIALOGUE_FIELDS,
    MAX_TOPICS,
    MAX_TURNS,
    TOO_MANY_TOPICS,
    TOO_MANY_TURNS,
    TURN_ALIASES,
    TurnValues,
    clean_strings,
)
from bench.data.readers.turn_lists import get_alternating_speakers
from bench.data.readers.turn_order import ORDER_ALIASES, TurnOrderResolver
from bench.errors import BenchError

TABLE_COLUMNS = FieldMapper(
    "topics target rejected personas",
    dialogue=f"{DIALOGUE_ALIASES['id']} dialog conversation session id",
    turn=ORDER_ALIASES,
    split="",
    user=DIALOGUE_ALIASES["user"],
    personas=DIALOGUE_ALIASES["personas"],
    **TURN_ALIASES,
)
REQUIRED_COLUMNS = ("dialogue", "text")
_UNNAMED_SPEAKER = "?"
"""The speaker of a row without that column, until the rows are sorted."""
_DIALOGUE_COLUMN_HINT = "Put each row's dialogue id in a column named 'dialogue'."
_SPLIT_FILES_HINT = "To keep your own splits, save each as a file in one directory."
_LIST_COLUMNS = ("topics", "target", "rejected", "personas")
_NULL_MARKERS = {"NA", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "nan", "None", "-", "\\N"}
_FORMULA_ERROR_PATTERN = re.compile(r"#(NAME\?|REF!|VALUE!|DIV/0!|NUM!|NULL!|SPILL!|ERROR!)")
_INTEGRAL_FLOAT_PATTERN = re.compile(r"^(\d+)\.0$")
_STRING_LITERAL_PATTERN = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")
_LIST_LITERAL_PATTERN = re.compile(rf"\[\s*(?:(?:{_STRING_LITERAL_PATTERN.pattern}|\d+\b)[\s,]*)*\]")
_OTHER_SEPARATOR_PATTERN = re.compile("[,;，；、\n]")


class _TableRow(TurnValues):
    dialogue: Text | None = None
    order_key: str | None = None
    extra_fields: Any = None
    """The cells of the unread columns, and of the column `order_key`."""
    split: Any = None
    user: Text | None = None
    personas: Texts = Field(default_factory=list)


@dataclass(slots=True)
class _PartialDialogue:
    """The rows of one dialogue that have been read so far. `file`, `location` and `split` are its first row's."""

    file: Path
    location: str
    split: Any
    turns: list[Turn] = field(default_factory=list)
    order_key: str | None = None
    extra_fields: list[dict[str, object]] = field(default_factory=list)
    personas: dict[str, dict[str, None]] = field(default_factory=dict)
    user: str | None = None


def is_turn_record(record: object, diagnostics: ParseDiagnostics) -> bool:
    """Return whether `record` is a single turn, so that a file that starts with it is a turn table."""
    if not isinstance(record, dict):
        return False
    nested_keys = [key for key, value in record.items() if isinstance(value, list | dict)]
    fields = TABLE_COLUMNS.find_fields(record.keys() - nested_keys) | diagnostics.field_paths.paths.keys()
    has_turns = "turns" in DIALOGUE_FIELDS.find_fields(nested_keys)
    return not has_turns and "text" in fields and not fields.isdisjoint({"speaker", "dialogue"})


def read_turn_table(
    records: Iterable[tuple[Path, str, Any]], resolver: TurnOrderResolver, diagnostics: ParseDiagnostics
) -> Iterator[tuple[Path, str, Dialogue]]:
    """Yield `(file, location, dialogue)` for each dialogue in `records`, with the location of its first row.

    A row without a dialogue id belongs to the dialogue of the previous row.
    """
    partial_dialogues: dict[str, _PartialDialogue] = {}
    parser = _RowParser(diagnostics)
    topics: set[str] = set()
    dialogue_id = ""
    for file, location, record in records:
        try:
            row = parser.parse_row(record, (file, location))
            if not row.dialogue:
                diagnostics.add_notice("A row that names no dialogue continues the one above it.")
            previous_id, dialogue_id = dialogue_id, row.dialogue or dialogue_id
            if not dialogue_id:
                raise ValueError(f"the row names no dialogue. {_DIALOGUE_COLUMN_HINT}")
            if dialogue_id not in partial_dialogues:
                partial_dialogues[dialogue_id] = _PartialDialogue(file, location, row.split)
            elif dialogue_id != previous_id and row.extra_fields.get(row.order_key) in (None, ""):
                diagnostics.add_notice("Rows of one dialogue that stand apart are joined, in the order of the file.")
            topics.update(_append_turn(partial_dialogues[dialogue_id], row).topics)
            if len(topics) > MAX_TOPICS:
                raise ValueError(TOO_MANY_TOPICS)
        except ValueError as error:
            cause = format_validation_error(error) if isinstance(error, ValidationError) else error
            raise BenchError(f"{file}, {location}: {cause}") from None
    parser.check_separators()
    if len(partial_dialogues) > 1 and all(len(dialogue.turns) == 1 for dialogue in partial_dialogues.values()):
        raise BenchError(f"{file}: no two rows name the same dialogue. {_DIALOGUE_COLUMN_HINT}")
    for dialogue_id, dialogue in partial_dialogues.items():
        personas = {speaker: tuple(texts) for speaker, texts in dialogue.personas.items()}
        turns = _sort_turns(dialogue, resolver, diagnostics)
        yield dialogue.file, dialogue.location, Dialogue(dialogue_id, turns, dialogue.user, personas)


def _append_turn(dialogue: _PartialDialogue, row: _TableRow) -> Turn:
    """Add the turn, user and personas of `row` to `dialogue`, and return the turn."""
    turn, user = row.to_turn(), row.user
    if not turn.speaker:
        raise ValueError("the row names no speaker. Set 'speaker', or remove the row if it is a note or a total.")
    if len(dialogue.turns) == MAX_TURNS:
        raise ValueError(TOO_MANY_TURNS)
    if user and dialogue.user not in (None, user):
        raise ValueError(
            f"the user is '{user}', but '{dialogue.user}' earlier in the dialogue. Use one value of 'user' per "
            "dialogue, or rename the column."
        )
    if row.split and dialogue.split and row.split != dialogue.split:
        raise ValueError(f"a dialogue with this id is in the split '{dialogue.split}' too. {_SPLIT_FILES_HINT}")
    dialogue.user = user or dialogue.user
    dialogue.turns.append(turn)
    dialogue.order_key = dialogue.order_key or row.order_key
    dialogue.extra_fields.append(row.extra_fields)
    if row.personas:
        if turn.speaker == _UNNAMED_SPEAKER:
            raise ValueError("the row has personas, but no speaker for them. Add the column 'speaker'.")
        dialogue.personas.setdefault(turn.speaker, {}).update(dict.fromkeys(clean_strings(row.personas)))
    return turn


def _sort_turns(
    dialogue: _PartialDialogue, resolver: TurnOrderResolver, diagnostics: ParseDiagnostics
) -> tuple[Turn, ...]:
    """Return the turns of `dialogue` in order, with alternating speakers if the table has none."""
    turns, location = dialogue.turns, f"{dialogue.file}, {dialogue.location}"
    try:
        if not diagnostics.field_paths.is_disabled("turn"):
            turns = [turns[i] for i in resolver.get_sorted_indices(dialogue.order_key, dialogue.extra_fields, location)]
        if all(turn.speaker == _UNNAMED_SPEAKER for turn in turns):
            speakers = get_alternating_speakers(dialogue.extra_fields, diagnostics)
            turns = [replace(turn, speaker=speaker) for turn, speaker in zip(turns, speakers, strict=True)]
    except ValueError as error:
        raise BenchError(f"{location}: {error}") from None
    return tuple(turns)


class _RowParser:
    """Parses cells into values, and records the topic cells that may use a separator other than `|`."""

    def __init__(self, diagnostics: ParseDiagnostics) -> None:
        self.diagnostics = diagnostics
        self.single_topic_cells: dict[str, tuple[Path, str]] = {}
        """The first location of each `topics` cell that was parsed as a single topic."""
        self.has_pipe_separator = False
        self.has_speaker_column: bool | None = None

    def parse_row(self, record: object, location: tuple[Path, str]) -> _TableRow:
        """Return `record` as a validated row, with null markers cleared and list cells split."""
        if not isinstance(record, dict):
            raise ValueError("the record must be an object with 'speaker' and 'text', like the first record.")
        field_paths = self.diagnostics.field_paths
        record = field_paths.map_record(record, TABLE_FIELD_NAMES)
        key_by_field, unread_keys = TABLE_COLUMNS.match_keys(tuple(record))
        row = {
            column: _normalize_cell(cell)
            for column, cell in TABLE_COLUMNS.rename_keys(record, self.diagnostics).items()
        }
        speaker_key = field_paths.paths.get("speaker") or key_by_field.get("speaker", "")
        self.diagnostics.is_chat |= normalize_key(speaker_key) in CHAT_KEYS
        if self.has_speaker_column is None:
            self.has_speaker_column = "speaker" in row
        if not self.has_speaker_column:
            row.setdefault("speaker", _UNNAMED_SPEAKER)
        for column in (*_LIST_COLUMNS, "dialogue", "user"):
            if isinstance(cell := row.get(column), str):
                if (cell := cell.strip()) in _NULL_MARKERS:
                    self.diagnostics.add_notice(f"In the column '{column}', '{cell}' is read as an empty cell.")
                    cell = ""
                row[column] = (
                    self._parse_list_cell(cell, column, location)
                    if column in _LIST_COLUMNS
                    else _INTEGRAL_FLOAT_PATTERN.sub(r"\1", cell)
                )
        if "split" in row:
            self.diagnostics.add_notice(f"The column 'split' does not decide the splits. {_SPLIT_FILES_HINT}")
        row["order_key"] = order_key = key_by_field.get("turn")
        row["extra_fields"] = {key: record[key] for key in (*unread_keys, *filter(None, [order_key]))}
        return _TableRow.model_validate(row)

    def _parse_list_cell(self, cell: str, column: str, location: tuple[Path, str]) -> list[str]:
        """Return the items of `cell`, which is a list literal or is separated by `|`."""
        if cell.startswith("[") and _LIST_LITERAL_PATTERN.fullmatch(cell):  # As pandas, NumPy and JSON write a list.
            return [_parse_literal(item) for item in re.findall(rf"{_STRING_LITERAL_PATTERN.pattern}|\d+", cell)]
        if column == "topics" and "|" in cell:
            self.has_pipe_separator = True
        elif column == "topics":
            self.single_topic_cells.setdefault(cell, location)
        return cell.split("|")

    def check_separators(self) -> None:
        """Raise `BenchError` if a `topics` cell appears to be a list with a separator other than `|`.

        A comma may be part of a topic's name. A cell is therefore rejected only if no cell uses `|` and each of its
        items also occurs in another cell.
        """
        items_by_cell = {cell: clean_strings(_OTHER_SEPARATOR_PATTERN.split(cell)) for cell in self.single_topic_cells}
        item_counts = Counter(item for items in items_by_cell.values() for item in items)
        for cell, items in items_by_cell.items():
            if not self.has_pipe_separator and len(items) > 1 and all(item_counts[item] > 1 for item in items):
                file, location = self.single_topic_cells[cell]
                raise BenchError(
                    f"{file}, {location}: {format_names([cell])} looks like several topics. Separate them with |, "
                    f"as in '{'|'.join(items[:3])}'. If it is one topic, put a | after it."
                )


def _normalize_cell(cell: object) -> object:
    """Return `cell` with booleans, dates and times as strings, and None as "". Reject a formula error.

    A spreadsheet application converts some typed text into formulas, booleans and dates.
    """
    if isinstance(cell, str) and _FORMULA_ERROR_PATTERN.fullmatch(cell):
        raise ValueError(
            f"a cell contains the failed formula {cell}. Fix the formula or, if it is text, enter it with a leading '."
        )
    if isinstance(cell, bool | date | time | timedelta):
        return str(cell)
    return "" if cell is None else cell


def _parse_literal(literal: str) -> str:
    """Return the value of a quoted string or an integer `literal`, as a string."""
    try:
        # The UTF-16 round trip combines the surrogate pairs of JSON's \u escapes.
        return str(ast.literal_eval(literal)).encode("utf-16", "surrogatepass").decode("utf-16")
    except (SyntaxError, UnicodeError):
        raise ValueError(
            f"the list item {literal[:40]} cannot be parsed. Write the items without quotes, separated by |."
        ) from None
