"""Reads JSON Lines and validates them against a schema. An error names the file, line, field and cause."""

import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, ValidationError

from bench.data.readers.text_file import read_lines
from bench.errors import BenchError

RowT = TypeVar("RowT", bound=BaseModel)


def _coerce_number_to_string(value: object) -> object:
    """Return an int or a float as a string, and any other `value` unchanged."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # pandas writes 7 as 7.0 in a column that has missing values.
    return str(value) if type(value) in (int, float) else value


def _coerce_to_list(value: object) -> object:
    """Return `[]` for None, `[value]` for a string or a number, and any other `value` unchanged."""
    return [] if value is None else [value] if type(value) in (str, int, float) else value


Text = Annotated[str, BeforeValidator(_coerce_number_to_string)]
"""A string field that also accepts a number."""
Texts = Annotated[list[Text], BeforeValidator(_coerce_to_list)]
"""A list of `Text` that also accepts a single item, or null for an empty list."""


def read_jsonl(path: Path, schema: type[RowT]) -> Iterator[tuple[int, RowT]]:
    """Yield `(line_number, row)` for each non-blank line of `path`, validated against `schema`."""
    for line_number, line in read_lines(path):
        try:
            row = schema.model_validate_json(line)
        except ValidationError as error:
            raise BenchError(f"{path}, line {line_number}: {format_validation_error(error)}") from None
        yield line_number, row


def format_validation_error(error: ValidationError) -> str:
    """Return a message with the field and the cause of the first failure in `error`."""
    details = error.errors()[0]
    field_path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in details["loc"]).lstrip(".")
    if details["type"] == "json_invalid":
        cause = details["ctx"]["error"].replace("line 1 column", "column")
        return f"not valid JSON ({cause}). Put one complete JSON object on each line."
    if details["type"] == "missing":
        return f"field '{field_path}' is missing."
    if details["type"] == "value_error" and isinstance(details["input"], dict):  # Raised by a model validator.
        return f"in '{field_path}', {details['ctx']['error']}" if field_path else str(details["ctx"]["error"])
    cause = details["msg"].removeprefix("Value error, ")
    if details["type"] in ("model_type", "dict_type"):
        cause = "Input should be an object"
    message = f"{cause[0].lower()}{cause[1:]}; found {reprlib.repr(details['input'])}."
    return f"field '{field_path}': {message}" if field_path else message
