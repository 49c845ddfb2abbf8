"""Selects the parser for each dialogue file, and enforces the limits on turns and topics."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from pydantic import ValidationError

from bench.data.corpus import Dialogue
from bench.data.readers.field_mapping import ParseDiagnostics
from bench.data.readers.json_arrow import Records, read_arrow_records, read_first_character, read_json_records
from bench.data.readers.jsonl import format_validation_error
from bench.data.readers.parlai import read_parlai
from bench.data.readers.schema import (
    MAX_TOPICS,
    MAX_TURNS,
    TOO_MANY_TOPICS,
    TOO_MANY_TURNS,
    DialogueRow,
)
from bench.data.readers.spreadsheet import read_csv_records, read_xlsx_records
from bench.data.readers.text_file import get_format_suffix, read_lines
from bench.data.readers.turn_lists import normalize_turns
from bench.data.readers.turn_order import TurnOrderResolver
from bench.data.readers.turn_table import is_turn_record, read_turn_table
from bench.data.text.name_normalization import normalize_unicode
from bench.errors import BenchError

_SPREADSHEET_READERS = {".csv": read_csv_records, ".tsv": read_csv_records, ".xlsx": read_xlsx_records}
_OBJECT_READERS: dict[str, Callable[[Path, ParseDiagnostics], Records]] = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), read_json_records),
    **dict.fromkeys((".parquet", ".arrow"), read_arrow_records),
}
SUPPORTED_SUFFIXES = (*_OBJECT_READERS, *_SPREADSHEET_READERS, ".txt")
OTHER_LAYOUT_HINT = (
    "For another layout, map its fields with --field NAME=PATH, or write a reader plugin (docs/your-data.md)."
)


def read_dialogues(
    files: Sequence[Path], id_prefix: str, topics: set[str], diagnostics: ParseDiagnostics
) -> list[Dialogue]:
    """Return the dialogues in the `files` of one split, each with a unique id.

    A dialogue without an id gets `id_prefix` and its index. The topics are added to `topics` in place, so that
    `MAX_TOPICS` applies across splits.
    """
    dialogues: list[Dialogue] = []
    locations_by_id: dict[str, tuple[Path, str]] = {}
    for file, location, dialogue in _iter_dialogues(files, diagnostics):
        error_prefix = f"{file}, {location}"
        if not dialogue.id:
            dialogue = replace(dialogue, id=f"{id_prefix}-{len(dialogues)}")
        if dialogue.id in locations_by_id:
            first_file, first_location = locations_by_id[dialogue.id]
            first_location += "" if first_file == file else f" of {first_file.name}"
            raise BenchError(
                f"{error_prefix}: field 'id': '{dialogue.id}' is also the id of {first_location}. Make ids unique."
            )
        locations_by_id[dialogue.id] = file, location
        if len(dialogue.turns) > MAX_TURNS:
            raise BenchError(f"{error_prefix}: {TOO_MANY_TURNS}")
        for turn in dialogue.turns:
            topics.update(turn.topics, turn.target)
        if len(topics) > MAX_TOPICS:
            raise BenchError(f"{error_prefix}: {TOO_MANY_TOPICS}")
        dialogues.append(dialogue)
    if not dialogues:
        raise BenchError(f"{files[0]} has no dialogues.")
    return dialogues


def _iter_dialogues(files: Sequence[Path], diagnostics: ParseDiagnostics) -> Iterator[tuple[Path, str, Dialogue]]:
    """Yield `(file, location, dialogue)` for each dialogue in `files`.

    The shards of a turn table are read as one stream, since a dialogue's rows may span two shards.
    """
    try:
        if get_format_suffix(files[0]) == ".txt":
            for file in files:
                lines = ((line_number, normalize_unicode(line)) for line_number, line in read_lines(file))
                yield from ((file, f"line {number}", dialogue) for number, dialogue in read_parlai(lines, file))
        else:
            resolver = TurnOrderResolver()
            yield from _iter_record_dialogues(files, resolver, diagnostics)
            if conflict := resolver.find_conflict():
                raise BenchError(conflict)
    except BenchError as error:
        raise BenchError(f"{error}\n{OTHER_LAYOUT_HINT}") from None


def _iter_record_dialogues(
    files: Sequence[Path], resolver: TurnOrderResolver, diagnostics: ParseDiagnostics
) -> Iterator[tuple[Path, str, Dialogue]]:
    """Yield `(file, location, dialogue)` for `files` that have a record per turn or per dialogue."""
    records = ((file, location, record) for file in files for location, record in _read_records(file, diagnostics))
    if (first_record := next(records, None)) is None:
        return
    is_spreadsheet = get_format_suffix(files[0]) in _SPREADSHEET_READERS
    if "turns" not in diagnostics.field_paths.paths and (
        is_spreadsheet or is_turn_record(first_record[2], diagnostics)
    ):
        yield from read_turn_table(chain([first_record], records), resolver, diagnostics)
        return
    for file, location, record in chain([first_record], records):
        try:
            record = normalize_turns(record, resolver, f"{file}, {location}", diagnostics)
            row = DialogueRow.model_validate(record, context=diagnostics)
        except ValueError as error:
            cause = format_validation_error(error) if isinstance(error, ValidationError) else error
            raise BenchError(f"{file}, {location}: {cause}") from None
        yield file, location, row.to_dialogue()


def _read_records(file: Path, diagnostics: ParseDiagnostics) -> Records:
    """Return the records of `file`. With an unknown suffix, it is read as JSON if it starts with `{` or `[`."""
    suffix = get_format_suffix(file)
    if suffix in _SPREADSHEET_READERS:
        return _SPREADSHEET_READERS[suffix](file, diagnostics)
    if suffix not in _OBJECT_READERS and read_first_character(file) not in (b"{", b"["):
        raise BenchError(
            f"{file} is in no format that can be read. Convert or extract it to: {', '.join(SUPPORTED_SUFFIXES)}."
        )
    return _OBJECT_READERS.get(suffix, read_json_records)(file, diagnostics)
