"""Parsing of a language model's free-text response into topic names or a reply."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from pydantic_core import from_json

from .prompts import PromptTemplates

_JSON_START = re.compile(r"\[\s*[\"{]|\{\s*\"")
_ITEM_NUMBER = r"(?:[(（]?\d{1,2}(?:[.．](?!\d)|[)）、:：]|\s[-–]\s)|\d\ufe0f?\u20e3|🔟|[①-⑳]|[一二三四五六七八九十]、)"
_LIST_ITEM = re.compile(rf"(\s*)(?:#+\s*)?(?:(?:\*\*)?{_ITEM_NUMBER}|[-*+–]\s|[•·])(.*)")
_INLINE_ITEM_START = re.compile(rf"(?<=[,，;；:：。、 ])(?={_ITEM_NUMBER})")
_FIRST_ITEM_START = re.compile(r"(?<![A-Za-z0-9.])(?=[(（]?1(?:[.．](?!\d)|[)）、:：]|\s[-–]\s|\ufe0f?\u20e3)|①|一、)")
_INTRODUCED_BULLET = re.compile(r"(?<=[:：]) *(?=[-*+•] )")
_TABLE_SEPARATOR = re.compile(r"\|[\s|:-]+")
_NAME_SEPARATOR = re.compile("[,，、;；]")
_COMMENT_START = re.compile(r"[:：(（]|\s[-–—]\s|—")
_COLON = re.compile("[:：]")
_LABEL_PREFIX = re.compile(r"\A\W*(?:topics?|keywords?|话题|关键词)[\s\d*]*[:：]", re.IGNORECASE)
_STRIP_CHARACTERS = " \t*_`#\"'“”‘’「」『』《》【】[]{}.。!！?？,，、;；…"
_QUOTED_TEXT = re.compile(r'"([^"]*)"|“([^“”]*)”|「([^「」]*)」')

NamePredicate = Callable[[str], bool]


def extract_reply(response: str, templates: PromptTemplates) -> str:
    """Return the first turn of `response` as one line, without the speaker prefix or enclosing quotation marks."""
    speaker_prefix, partner_prefix = (
        template.format("").strip() for template in (templates.speaker_turn, templates.partner_turn)
    )
    reply = " ".join(response.removeprefix(speaker_prefix).partition(f"\n{partner_prefix}")[0].split()) or response
    return match[match.lastindex or 0] if (match := _QUOTED_TEXT.fullmatch(reply)) else reply


def parse_topic_names(response: str, is_listed: NamePredicate) -> list[str]:
    """Return the topic names in `response`, in order. An item that satisfies `is_listed` is never split."""
    items = (
        _parse_json_items(response)
        or _parse_list_items(response)
        or _parse_table_items(response)
        or _parse_plain_items(response, is_listed)
    )
    names = (name for item in items for name in _split_names(item, is_listed))
    return [name for name in names if any(map(str.isalnum, name))]


def _parse_json_items(response: str) -> list[str]:
    """Return the topic strings of the first JSON array or object in `response`, or [] if it is absent or invalid."""
    if match := _JSON_START.search(response):
        with suppress(ValueError):  # Partial parsing accepts trailing text, and JSON that the token limit truncated.
            return list(_iter_topic_strings(from_json(response[match.start() :], allow_partial="trailing-strings")))
    return []


def _iter_topic_strings(value: object) -> Iterator[str]:
    """Yield the strings in the JSON `value`. In an object, prefer topic-like keys, then lists, then all values."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _iter_topic_strings(item)
    elif isinstance(value, dict):
        topic_values = [item for key, item in value.items() if re.search("topic|name|keyword|话题", key.lower())]
        list_values = [item for item in value.values() if isinstance(item, list)]
        # If no value contains a string, the values are scores and the keys are the topics.
        yield from list(_iter_topic_strings(topic_values or list_values or list(value.values()))) or (
            () if topic_values or list_values else value
        )


def _parse_list_items(response: str) -> list[str]:
    """Return the items of the outermost list in `response`, preferring numbered items. Other lines are commentary."""
    lines = _separate_first_item(response.splitlines())
    if sum(bool(_LIST_ITEM.match(line)) for line in lines) < 2:
        lines = [segment for line in lines for segment in _split_inline_list(line)]
    matches = [match for line in lines if (match := _LIST_ITEM.match(line))]
    numbered_matches = [match for match in matches if re.search(_ITEM_NUMBER, match[0][: match.start(2)])]
    min_indent = min((len(match[1]) for match in numbered_matches or matches), default=0)
    return [match[2] for match in numbered_matches or matches if len(match[1]) <= min_indent + 1]


def _separate_first_item(lines: list[str]) -> list[str]:
    """Return `lines` with the first list item on a line of its own, if an introduction precedes it on its line."""
    item_index = next((index for index, line in enumerate(lines) if _LIST_ITEM.match(line)), None)
    if item_index is None or _FIRST_ITEM_START.search(
        _LIST_ITEM.sub(lambda match: match[0][: match.start(2)], lines[item_index])
    ):
        return lines
    for index in reversed(range(item_index)):
        if match := _FIRST_ITEM_START.search(lines[index]) or _INTRODUCED_BULLET.search(lines[index]):
            return [lines[index][match.end() :], *lines[index + 1 :]]
    return lines


def _split_inline_list(line: str) -> list[str]:
    """Return `line` split before each item number, or `[line]` if it contains fewer than two list items."""
    segments = _INLINE_ITEM_START.split(line)
    return segments if sum(bool(_LIST_ITEM.match(segment)) for segment in segments) > 1 else [line]


def _parse_table_items(response: str) -> list[str]:
    """Return the first cell that contains a letter from each body row of the Markdown table in `response`."""
    rows = [line.strip() for line in response.splitlines() if line.lstrip().startswith("|")]
    body_rows = rows[2:] if len(rows) > 1 and _TABLE_SEPARATOR.fullmatch(rows[1]) else []
    return [next((cell for cell in row.split("|") if any(map(str.isalpha, cell))), "") for row in body_rows]


def _parse_plain_items(response: str, is_listed: NamePredicate) -> list[str]:
    """Return the lines of `response`, except code fences.

    Text before a colon is dropped as an introduction, unless that text or the whole line satisfies `is_listed`.
    """
    items: list[str] = []
    for line in response.splitlines():
        prefix, *remainder = _COLON.split(line, maxsplit=1)
        has_introduction = remainder and not any(is_listed(text.strip(_STRIP_CHARACTERS)) for text in (line, prefix))
        items += [] if line.startswith("```") else remainder if has_introduction else [line]
    return items


def _split_names(item: str, is_listed: NamePredicate) -> list[str]:
    """Return the comma-separated names in `item`, without its label prefix and trailing comment.

    If the whole item satisfies `is_listed`, return it as a single name.
    """
    item = _LABEL_PREFIX.sub("", item)
    for stripped_item in (item.strip(), item.strip(_STRIP_CHARACTERS)):
        if is_listed(stripped_item):
            return [stripped_item]
    names_text = _COMMENT_START.split(item.strip(_STRIP_CHARACTERS))[0]
    return [name.strip(_STRIP_CHARACTERS).removeprefix("and ") for name in _NAME_SEPARATOR.split(names_text)]
