"""`--field NAME=PATH`: copies the value at a path of each record to the field that the readers expect."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bench.errors import BenchError, make_unknown_name_error

DIALOGUE_FIELD_NAMES = ("turns", "id", "user", "personas", "target")
TURN_FIELD_NAMES = ("speaker", "text", "topics", "target", "rejected", "turn")
TABLE_FIELD_NAMES = (*TURN_FIELD_NAMES, "dialogue", "id", "user", "personas")
FIELD_NAMES = tuple(dict.fromkeys(("dialogues", *DIALOGUE_FIELD_NAMES, *TABLE_FIELD_NAMES)))
_MISSING = object()


@dataclass
class FieldPaths:
    """The paths of `--field`, by field name. An empty path states that the file has no such field."""

    paths: Mapping[str, str] = field(default_factory=dict)
    matched_names: set[str] = field(default_factory=set)
    """The names whose path has been found in a record."""

    def __post_init__(self) -> None:
        for name in self.paths:
            if name not in FIELD_NAMES:
                raise make_unknown_name_error("field", name, FIELD_NAMES)

    def is_disabled(self, name: str) -> bool:
        return self.paths.get(name) == ""

    def map_record(self, record: Any, names: tuple[str, ...], parent_key: str = "") -> Any:
        """Return `record` with each of `names` set to the value at its path, and without the keys of those values.

        A path may start with `parent_key`. The items of a list are addressed by their indices.
        """
        if not self.paths or not isinstance(record, dict | list):
            return record
        source = record if isinstance(record, dict) else {str(index): item for index, item in enumerate(record)}
        values, source_keys = {}, set()
        for name in names:
            path = self.paths.get(name, "").replace("[]", "").removeprefix(f"{parent_key}.")
            if path and (value := _get_value(source, path)) is not _MISSING:
                values[name] = value
                source_keys.add(path if path in source else path.partition(".")[0])
        self.matched_names.update(values)
        return {key: value for key, value in source.items() if key not in source_keys} | values if values else record

    def require_matches(self, source_name: object) -> None:
        """Raise `BenchError` if a non-empty path has been found in no record."""
        for name, path in self.paths.items():
            if path and name not in self.matched_names:
                raise BenchError(f"{source_name}: no record has '{path}', which --field {name} names. Check the path.")


def _get_value(value: Any, path: str) -> Any:
    """Return the value at the dot-separated `path`, or `_MISSING`. A key is applied to every item of a list."""
    if isinstance(value, dict) and path in value:
        return value[path]
    key, _, remaining_path = path.partition(".")
    if isinstance(value, list) and not key.isdecimal():
        results = [result for item in value if (result := _get_value(item, path)) is not _MISSING]
        return [item for result in results for item in (result if isinstance(result, list) else [result])]
    try:
        child = value[int(key) if isinstance(value, list) else key]
    except (LookupError, TypeError):
        return _MISSING
    return _get_value(child, remaining_path) if remaining_path else child
