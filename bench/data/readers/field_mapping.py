"""Maps the keys and column names in a user's files to the canonical field names."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from bench.data.readers.field_paths import FieldPaths


@dataclass
class ParseDiagnostics:
    """The notices and format information that are collected while files are parsed."""

    notices: list[str] = field(default_factory=list)
    ignored_keys: dict[str, None] = field(default_factory=dict)
    """The keys that were not read, as an ordered set."""
    is_chat: bool = False
    field_paths: FieldPaths = field(default_factory=FieldPaths)

    def add_notice(self, notice: str) -> None:
        """Append `notice` unless it is already recorded."""
        if notice not in self.notices:
            self.notices.append(notice)

    def get_all_notices(self) -> tuple[str, ...]:
        """Return `notices`, followed by a notice that lists `ignored_keys` if there are any."""
        key_notices = (
            [f"These fields are not read: {format_names(self.ignored_keys, 30)}."] if self.ignored_keys else []
        )
        return (*self.notices, *key_notices)


def format_names(names: Iterable[object], limit: int = 8) -> str:
    """Return the first `limit` of `names`, quoted and truncated to 40 characters, with a count of the remainder."""
    quoted_names = [repr(str(name)[:40]) for name in names]
    return ", ".join(quoted_names[:limit]) + (
        f" and {len(quoted_names) - limit:,} more" if len(quoted_names) > limit else ""
    )


@lru_cache(maxsize=1024)
def normalize_key(key: str) -> str:
    """Return `key` in lower case, without whitespace or punctuation."""
    return re.sub(r"[\W_]+", "", key).lower()


class FieldMapper:
    """Resolves input keys to canonical field names, through each field's aliases."""

    def __init__(self, spell_checked_fields: str = "", **aliases: str) -> None:
        """Register a field for each keyword of `aliases`, with its space-separated aliases in order of priority.

        A misspelling of one of the space-separated `spell_checked_fields` is an error, since the file would otherwise
        load without that field.
        """
        self._spellings_by_field = {
            name: [name, *map(normalize_key, field_aliases.split())] for name, field_aliases in aliases.items()
        }
        self._all_spellings = {spelling for spellings in self._spellings_by_field.values() for spelling in spellings}
        self._spell_checked_fields = spell_checked_fields.split()
        self.match_keys = lru_cache(maxsize=1024)(self._match_keys)

    def find_fields(self, keys: Iterable[str]) -> set[str]:
        """Return the canonical names of the fields that `keys` refer to."""
        normalized_keys = set(map(normalize_key, keys))
        return {name for name, spellings in self._spellings_by_field.items() if normalized_keys.intersection(spellings)}

    def rename_keys(self, record: Mapping[str, Any], diagnostics: ParseDiagnostics) -> dict[str, Any]:
        """Return `record` keyed by the canonical field names, and add its other keys to `diagnostics`.

        Raise `ValueError` if a key is ambiguous or misspelt.
        """
        key_by_field, ignored_keys = self.match_keys(tuple(record))
        if ignored_keys:
            diagnostics.ignored_keys.update(ignored_keys)
        # pandas writes a missing value as NaN, the only value that is unequal to itself.
        return {name: value if (value := record[key]) == value else None for name, key in key_by_field.items()}

    def _match_keys(self, keys: tuple[str, ...]) -> tuple[dict[str, str], dict[str, None]]:
        """Return the key of each field that is present in `keys`, and the unmatched keys."""
        key_by_field: dict[str, str] = {}
        for name, spellings in self._spellings_by_field.items():
            candidates = ([key for key in keys if normalize_key(key) == spelling] for spelling in spellings)
            if matching_keys := next(filter(None, candidates), None):
                if len(matching_keys) > 1:
                    raise ValueError(f"{format_names(matching_keys)} all stand for the field '{name}'. Keep one.")
                key_by_field[name] = matching_keys[0]
        ignored_keys = dict.fromkeys(key for key in keys if key not in key_by_field.values())
        for key in ignored_keys:
            for name in self._spell_checked_fields:
                if name not in key_by_field and self._is_misspelt(normalize_key(key), name):
                    raise ValueError(
                        f"'{key}' is nearly the field '{name}'. Rename it to '{name}' or, if it contains other data, "
                        "to a less similar name."
                    )
        return key_by_field, ignored_keys

    def _is_misspelt(self, key: str, field_name: str) -> bool:
        """Return whether the normalized `key` is unknown, but close to a spelling of `field_name`."""
        candidates = [
            spelling for spelling in self._spellings_by_field[field_name] if abs(len(spelling) - len(key)) <= 1
        ]
        return key not in self._all_spellings and bool(get_close_matches(key, candidates, cutoff=0.83))
