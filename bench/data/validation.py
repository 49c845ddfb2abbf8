"""Validates a reader's corpus, so that a bug in a reader raises an error instead of producing a wrong score."""

import reprlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar, get_args

import numpy as np

from bench.data.corpus import SPLITS, Corpus, Dialogue, Graph, Language, Turn
from bench.data.readers.field_mapping import format_names
from bench.errors import BenchError

Item = TypeVar("Item")
_TURN_SCALAR_TYPES = {"speaker": str, "text": str, "is_reply": bool, "is_request": bool}
_TURN_ITEM_TYPES: dict[str, type] = {
    "topics": str,
    "rejected": str,
    "labels": str,
    "target": str,
    "relevant_personas": int,
}


class _InvalidCorpusError(Exception):
    """A validation failure. The message gives the cause and its location in the corpus."""


def validate_corpus(corpus: object, dataset_name: str) -> Corpus:
    """Return `corpus` with its lists converted to tuples, or raise `BenchError` if it is invalid."""
    try:
        return _validate_corpus_fields(corpus)
    except _InvalidCorpusError as error:
        raise BenchError(f"The reader of {dataset_name} returned an invalid corpus: {error}") from None


def _validate_corpus_fields(raw_corpus: object) -> Corpus:
    """Return `raw_corpus` with its lists converted to tuples, or raise `_InvalidCorpusError`."""
    corpus = _require_type(raw_corpus, Corpus, "what `read` returns")
    if corpus.language not in get_args(Language):
        raise _InvalidCorpusError(
            f"its language is {corpus.language!r}. Only English ('en') and Chinese ('zh') are supported."
        )
    topics = _require_sequence(corpus.topics, str, "topics")
    if invalid_topics := [topic for topic, count in Counter(topics).items() if count > 1 or not topic.strip()]:
        raise _InvalidCorpusError(
            f"topics has blanks or repeats: {format_names(invalid_topics)}. List each topic once."
        )
    train, valid, test = (_validate_split(corpus.split(split), split, set(topics)) for split in SPLITS)
    if corpus.graph is not None:
        _validate_graph(_require_type(corpus.graph, Graph, "graph"), topics)
    return Corpus(
        corpus.language, topics, train, valid, test, corpus.graph, _require_sequence(corpus.notices, str, "notices")
    )


def _validate_split(raw_dialogues: object, split: str, topics: set[str]) -> tuple[Dialogue, ...]:
    """Return the validated dialogues of `split`, which must have unique ids and at least one label."""
    dialogues = tuple(
        _validate_dialogue(dialogue, f"{split}[{index}]")
        for index, dialogue in enumerate(_require_sequence(raw_dialogues, Dialogue, split))
    )
    if not dialogues:
        raise _InvalidCorpusError(f"the {split} split has no dialogues.")
    if duplicate_ids := [id_ for id_, count in Counter(dialogue.id for dialogue in dialogues).items() if count > 1]:
        raise _InvalidCorpusError(
            f"the {split} split repeats the ids {format_names(duplicate_ids)}. Give each dialogue a unique `id`."
        )
    labels = {label for dialogue in dialogues for turn in dialogue.turns for label in turn.labels}
    if not labels:
        raise _InvalidCorpusError(f"no turn of the {split} split has `labels`. Set `labels` on each turn to score.")
    if split != "test" and not labels & topics:
        raise _InvalidCorpusError(
            f"topics has none of the {split} split's labels, such as '{min(labels)}'. "
            "Use identical strings in `topics` and `labels`."
        )
    return dialogues


def _validate_dialogue(dialogue: Dialogue, location: str) -> Dialogue:
    """Return `dialogue` with its lists converted to tuples. `location` is its path in error messages."""
    _require_type(dialogue.id, str, f"{location}.id")
    if dialogue.user is not None:
        _require_type(dialogue.user, str, f"{location}.user")
    if not isinstance(dialogue.personas, Mapping):
        raise _make_mismatch_error(f"{location}.personas", "a dict from a speaker to sentences", dialogue.personas)
    personas = {
        _require_type(speaker, str, f"a key of {location}.personas"): _require_sequence(
            texts, str, f"{location}.personas[{speaker!r}]"
        )
        for speaker, texts in dialogue.personas.items()
    }
    turns = []
    for turn_index, turn in enumerate(_require_sequence(dialogue.turns, Turn, f"{location}.turns")):
        try:
            turns.append(_validate_turn(turn, personas))
        except _InvalidCorpusError as error:
            raise _InvalidCorpusError(f"{location}.turns[{turn_index}].{error}") from None
    return Dialogue(dialogue.id, tuple(turns), dialogue.user, personas)


def _validate_turn(turn: Turn, personas: Mapping[str, tuple[str, ...]]) -> Turn:
    """Return `turn` with its lists converted to tuples. Its `relevant_personas` must be indices into `personas`."""
    for field_name, expected_type in _TURN_SCALAR_TYPES.items():
        _require_type(getattr(turn, field_name), expected_type, field_name)
    for field_name, expected_type in _TURN_ITEM_TYPES.items():
        value = getattr(turn, field_name)
        if type(value) is not tuple or value:
            items: Any = _require_sequence(value, expected_type, field_name)
            turn = turn if items is value else replace(turn, **{field_name: items})
    if any(not 0 <= index < len(personas.get(turn.speaker, ())) for index in turn.relevant_personas):
        raise _make_mismatch_error("relevant_personas", "positions in the speaker's personas", turn.relevant_personas)
    return turn


def _validate_graph(graph: Graph, topics: tuple[str, ...]) -> None:
    remedy = "Create it with bench.data.graphs.build_graph(name, topics, edges)."
    if tuple(graph.nodes[: len(topics)]) != topics:
        raise _InvalidCorpusError(f"the graph's first nodes must be the topics, in order. {remedy}")
    columns = graph.heads, graph.tails, graph.types, graph.weights
    if not all(isinstance(column, np.ndarray) and column.shape == (len(columns[0]),) for column in columns):
        raise _InvalidCorpusError(f"the graph's heads, tails, types and weights must be arrays of one length. {remedy}")
    upper_bounds = len(graph.nodes), len(graph.nodes), len(graph.relations)
    for column, upper_bound in zip(columns, upper_bounds, strict=False):
        if column.dtype.kind != "i" or ((column < 0) | (column >= upper_bound)).any():
            raise _InvalidCorpusError(f"the graph's heads, tails or types contain an invalid index. {remedy}")
    if graph.weights.dtype.kind not in "if" or not np.isfinite(graph.weights).all():
        raise _InvalidCorpusError("an edge of the graph has a weight that is not a number.")


def _require_type(value: object, expected_type: type[Item], location: str) -> Item:
    """Return `value`, or raise `_InvalidCorpusError` if it is not an instance of `expected_type`."""
    if not isinstance(value, expected_type):
        raise _make_mismatch_error(location, f"of type {expected_type.__name__}", value)
    return value


def _require_sequence(values: object, item_type: type[Item], location: str) -> tuple[Item, ...]:
    """Return `values`, which must be a tuple or a list of `item_type`, as a tuple.

    A set is rejected, because its iteration order differs between processes.
    """
    if not isinstance(values, tuple | list):
        raise _make_mismatch_error(location, f"a tuple or a list of {item_type.__name__}", values)
    for value in values:
        if not isinstance(value, item_type):
            raise _make_mismatch_error(f"{location}[{values.index(value)}]", f"of type {item_type.__name__}", value)
    return tuple(values)


def _make_mismatch_error(location: str, expected: str, value: object) -> _InvalidCorpusError:
    return _InvalidCorpusError(f"{location} should be {expected}; found {reprlib.repr(value)}.")
