"""Orders the turns of a dialogue by the field `turn`, and rejects a file whose other fields imply another order."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import pairwise

ORDER_ALIASES = " ".join(
    f"{noun}_{suffix}" for noun in ("turn", "utterance") for suffix in ("id", "index", "idx", "number", "no")
)
_ORDER_WORDS = re.compile(
    r"(?<![a-z])(?:turn|round|step|order|seq|sequence|position|pos|line|time|timestamp|ts|date|datetime|created|sent)"
    r"(?![a-z])|(?:message|msg|utt|utterance|sentence)[\W_]*(?:id|idx|index|no|num|number)|序|轮|时间"
)
_DURATION_WORDS = re.compile("response|duration|latency|reaction|elapsed|count")
_DIGITS = re.compile(r"(\d{1,30})")
_LOCALE_DEPENDENT_TIME = re.compile(r"/|\d\s?[ap]m\b|^\d\d?[.-]\d\d?[.-]\d{4}", re.IGNORECASE)
_MIN_DIALOGUES_WITH_COUNTER = 3
_FILE_ORDER_HINT = "To use the order of the file, add --field turn="

SortKey = tuple[float, ...]


class TurnOrderResolver:
    """Sorts the turns of each dialogue of one file, and then checks the fields that were not read."""

    def __init__(self) -> None:
        self._first_conflicts: dict[str, str] = {}
        """For each unread field, the location of the first dialogue in which its values are not ascending."""
        self._counter_dialogue_counts: dict[str, float] = {}
        """For each unread field, the dialogues in which it has consecutive integers; -inf after one with others."""

    def get_sorted_indices(
        self, order_key: str | None, extra_fields: Sequence[Mapping[str, object]], location: str
    ) -> list[int]:
        """Return the indices of one dialogue's turns in order. Raise `ValueError` if `order_key` cannot order them.

        `extra_fields` has the unread fields of each turn, and the field `order_key` if that is not None.
        """
        indices = list(range(len(extra_fields)))
        values = [fields.get(order_key or "") for fields in extra_fields]
        if len(indices) < 2:
            return indices
        if order_key and not all(map(_is_blank, values)):
            sort_keys = _parse_sort_keys(values)
            if sort_keys and not any(_LOCALE_DEPENDENT_TIME.search(str(value)) for value in values):
                if sort_keys != sorted(sort_keys) and len(set(sort_keys)) < len(sort_keys):
                    raise ValueError(
                        f"this dialogue's turn numbers repeat and are out of order in '{order_key}'. Use a unique id "
                        "for each dialogue, and a unique number for each of its turns."
                    )
                return sorted(indices, key=sort_keys.__getitem__)
            is_opaque_id = order_key.lower().endswith("id") and not any(
                _is_blank(value) or _parse_number(value) is not None or len(str(value)) < 12 for value in values
            )
            if not is_opaque_id:
                raise ValueError(
                    f"the values of '{order_key}' in this dialogue, {[str(value) for value in values[:12]]}, do not "
                    f"order its turns. Give every turn a finite number or an ISO 8601 time. {_FILE_ORDER_HINT}"
                )
        for key in extra_fields[0].keys() - {order_key}:
            self._inspect_field(key, [fields.get(key) for fields in extra_fields], location)
        return indices

    def find_conflict(self) -> str | None:
        """Return an error message if an unread field appears to order the turns differently from the file."""
        for key, location in sorted(self._first_conflicts.items()):
            if _is_order_name(key) or self._counter_dialogue_counts[key] >= _MIN_DIALOGUES_WITH_COUNTER:
                return (
                    f"{location}: '{key}' puts this dialogue's turns in another order than the file does. To order "
                    f"them by it, add --field 'turn={key}'. {_FILE_ORDER_HINT}"
                )
        return None

    def _inspect_field(self, key: str, values: Sequence[object], location: str) -> None:
        """Record whether the `values` of the unread field `key` in one dialogue are a counter, and ascending."""
        if self._counter_dialogue_counts.setdefault(key, 0) < 0 and not _is_order_name(key):
            return
        sort_keys = _parse_sort_keys([value for value in values if not _is_blank(value)])
        if sort_keys is None:
            self._counter_dialogue_counts[key] = -math.inf
        elif len(sort_keys) > 1:
            ascending = sorted(sort_keys)
            is_counter = _parse_time(values[0]) is not None or all(
                following[-1] - previous[-1] == 1 for previous, following in pairwise(ascending)
            )
            self._counter_dialogue_counts[key] += 1 if is_counter else -math.inf
            if sort_keys != ascending:
                self._first_conflicts.setdefault(key, location)


def _is_order_name(key: str) -> bool:
    words = re.sub("(?<=[a-z])(?=[A-Z])", "_", key).lower()
    return bool(_ORDER_WORDS.search(words)) and not _DURATION_WORDS.search(words)


def _is_blank(value: object) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _parse_sort_keys(values: Sequence[object]) -> list[SortKey] | None:
    """Return a sort key for each of `values`, or None unless all are numbers, times, or one template such as `t7`."""
    if any(_is_blank(value) or isinstance(value, list | dict | bool) for value in values):
        return None
    for parse_value in _parse_number, _parse_time:
        if values and parse_value(values[0]) is not None and None not in (numbers := list(map(parse_value, values))):
            return [(number or 0,) for number in numbers]
    parts = [_DIGITS.split(str(value).strip()) for value in values]
    if len({tuple(part[::2]) for part in parts}) > 1 or any(len(part) == 1 for part in parts):
        return None
    return [tuple(map(int, part[1::2])) for part in parts]


def _parse_number(value: object) -> float | None:
    """Return `value` as a finite number, or None. An integer keeps all its digits."""
    for number_type in int, float:
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := number_type(str(value))):
                return number
    return None


def _parse_time(value: object) -> float | None:
    """Return the POSIX timestamp of an ISO 8601 `value` with separators, or None."""
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).timestamp() if "-" in (text := str(value).strip()) else None
    return None
