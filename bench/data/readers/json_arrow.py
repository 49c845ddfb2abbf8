"""Reads JSON, Parquet and Arrow files as records, each with its location in the file."""

import codecs
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from bench.data.readers.field_mapping import ParseDiagnostics
from bench.data.readers.schema import DIALOGUE_FIELDS, TURN_FIELDS
from bench.data.readers.text_file import get_format_suffix, open_binary_file, read_lines
from bench.errors import BenchError

Records = Iterator[tuple[str, Any]]
"""Pairs of a location, such as "line 3", and the record at that location."""


def read_first_character(path: Path) -> bytes:
    """Return the first byte of `path` after any byte order mark and whitespace."""
    with open_binary_file(path) as stream:
        return stream.read(4096).removeprefix(codecs.BOM_UTF8).lstrip()[:1]


def read_json_records(path: Path, diagnostics: ParseDiagnostics) -> Records:
    """Return the records of a JSON array, a JSON object or JSON Lines. All are named *.json, so the content decides."""
    if read_first_character(path) == b"[":
        return _iter_json_array(path)
    if get_format_suffix(path) == ".json":
        with suppress(ValueError), open_binary_file(path) as stream:  # JSON Lines fail at their second line.
            if isinstance(document := from_json(stream.read().removeprefix(codecs.BOM_UTF8)), dict):
                return _iter_json_object(document, path, diagnostics)
    return _iter_json_lines(path)


def _iter_json_object(document: dict[str, Any], path: Path, diagnostics: ParseDiagnostics) -> Records:
    """Yield the dialogues at the path of `--field dialogues`, or those that `document` has by id, or `document`."""
    content = diagnostics.field_paths.map_record(document, ("dialogues",)).get("dialogues", document)
    if isinstance(content, list):
        yield from ((f"item {number}", item) for number, item in enumerate(content, 1))
    elif (
        isinstance(content, dict)
        and not (DIALOGUE_FIELDS.find_fields(content) | TURN_FIELDS.find_fields(content))
        and all(isinstance(value, dict | list) for value in content.values())
    ):
        if len(content) == 1:
            key_path = ".".join(filter(None, [diagnostics.field_paths.paths.get("dialogues"), *content]))
            raise BenchError(
                f"{path} has only the key '{key_path}'. If it has the dialogues, add --field 'dialogues={key_path}'."
            )
        for key, value in content.items():
            yield f"key '{key}'", {"id": key} | (value if isinstance(value, dict) else {"turns": value})
    else:
        yield "line 1", content


def _iter_json_lines(path: Path) -> Records:
    for line_number, line in read_lines(path):
        try:
            record = from_json(line)
        except ValueError as error:
            raise BenchError(
                f"{path}, line {line_number}: not valid JSON ({str(error).replace('line 1 column', 'column')}). "
                "Put one complete JSON object on each line, or make the whole file one array of dialogues."
            ) from None
        yield f"line {line_number}", record


def _iter_json_array(path: Path) -> Records:
    try:
        with open_binary_file(path) as stream:
            items = from_json(stream.read().decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise BenchError(f"{path}, line {line_number}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except ValueError as error:
        raise BenchError(
            f"{path}: not valid JSON ({error}). A file that starts with '[' must be one array of dialogues."
        ) from None
    items.reverse()  # Items are popped from the end, so that each can be freed once it is consumed.
    for item_number in range(1, len(items) + 1):
        yield f"item {item_number}", items.pop()


def read_arrow_records(path: Path, diagnostics: ParseDiagnostics) -> Records:
    """Yield the non-empty rows of a Parquet file, or of the Arrow stream that Hugging Face's `save_to_disk` writes."""
    import pyarrow
    from pyarrow import ipc, parquet

    is_stream = get_format_suffix(path) == ".arrow"
    with open_binary_file(path) as stream:
        try:
            batches = ipc.open_stream(stream) if is_stream else parquet.ParquetFile(stream).iter_batches(4096)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            for row_number, row in enumerate(rows, 1):
                if any(value not in (None, "") for value in row.values()):
                    yield f"row {row_number}", row
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            raise BenchError(
                f"{path} cannot be read as {'Arrow' if is_stream else 'Parquet'} ({str(error).strip()[:200]}). "
                "Export or download it again; a clone without Git LFS contains only a pointer file."
            ) from None
