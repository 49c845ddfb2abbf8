"""Parsing and validation of the arguments that several commands share."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from bench.errors import BenchError, make_unknown_name_error

Names = str | Path | Sequence[str | Path] | None
"""A single name or path, a sequence of them, or a comma-separated string."""
Fields = Mapping[str, str] | Sequence[str] | str | None
"""Paths by field name, or one or more `NAME=PATH` strings."""


def parse_names(raw_value: Any) -> list[Any]:
    """Return `raw_value`, a single item or a sequence, as a list. A string is split at commas, unless it is a path."""
    if isinstance(raw_value, Path | type) or (
        isinstance(raw_value, str) and "," in raw_value and Path(raw_value).exists()
    ):
        return [raw_value]
    if isinstance(raw_value, str):
        return [name.strip() for name in raw_value.split(",") if name.strip()]
    return list(raw_value or ())


def parse_fields(raw_value: Fields) -> dict[str, str]:
    """Return the paths of `--field`, by field name."""
    if isinstance(raw_value, Mapping):
        return {name: str(path) for name, path in raw_value.items()}
    assignments = [raw_value] if isinstance(raw_value, str) else raw_value or ()
    for assignment in assignments:
        if "=" not in assignment:
            raise BenchError(f"--field {assignment} has no path. Write NAME=PATH, as in text=message.")
    return dict(assignment.split("=", 1) for assignment in assignments)


def parse_choices(category: str, raw_value: Names, valid_names: Sequence[str]) -> list[str]:
    """Return the distinct lowercase names in `raw_value`, in order, after checking each against `valid_names`.

    `category`, such as "task", labels an invalid name in the error message.
    """
    selected_names = [str(name).lower() for name in parse_names(raw_value)]
    for name in selected_names:
        if name not in valid_names:
            raise make_unknown_name_error(category, name, valid_names)
    return list(dict.fromkeys(selected_names))


def require_positive_options(**options: int | None) -> None:
    """Raise `BenchError` if a value in `options` is less than 1. None is accepted."""
    for name, value in options.items():
        if value is not None and value < 1:
            raise BenchError(f"--{name.replace('_', '-')} must be at least 1, not {value}.")


def parse_train_fractions(raw_value: str | float | Sequence[float] | None) -> list[float]:
    """Parse `--train-share` into sorted, distinct fractions in (0, 1], rounded to 6 significant digits."""
    values = [raw_value] if isinstance(raw_value, int | float) else parse_names(raw_value)
    with suppress(ValueError):
        if all(0 < float(value) <= 1 for value in values):
            return sorted({float(f"{float(value):g}") for value in values})
    raise BenchError(f"--train-share takes numbers above 0 and up to 1, such as 0.25,0.5, not {raw_value}.")
