"""The ids of exported queries: `[TRACK/SPLIT/]DIALOGUE[~HASH]:TURN`."""

import re
from typing import NamedTuple

from bench.data.corpus import SPLITS, Dialogue
from bench.data.examples import TRACKS
from bench.data.overlap import get_duplicate_key
from bench.fingerprint import compute_digest

_PREFIX_PATTERN = re.compile(f"({'|'.join(TRACKS)})/({'|'.join(SPLITS)})/")
_HASH_PATTERN = re.compile(r"~([0-9a-f]{8})(?=:\d+$)")


class ExportedId(NamedTuple):
    track: str | None
    """None if the id has no prefix."""
    split: str
    query_id: str
    content_hash: str | None
    """The result of `hash_dialogue_text` for the query's dialogue, or None if the id has none."""


def parse_exported_id(exported_id: str) -> ExportedId:
    prefix, content_hash = _PREFIX_PATTERN.match(exported_id), _HASH_PATTERN.search(exported_id)
    query_id = _HASH_PATTERN.sub("", exported_id[prefix.end() if prefix else 0 :])
    return ExportedId(prefix and prefix[1], prefix[2] if prefix else "test", query_id, content_hash and content_hash[1])


def hash_dialogue_text(dialogue: Dialogue) -> str:
    return compute_digest([get_duplicate_key(dialogue)])[:8]


def insert_content_hash(query_id: str, content_hash: str) -> str:
    """Return `query_id`, which is `DIALOGUE:TURN`, with `content_hash` after its dialogue id."""
    dialogue_id, _, turn_index = query_id.rpartition(":")
    return f"{dialogue_id}~{content_hash}:{turn_index}"
