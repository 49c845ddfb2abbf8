"""The data types that a dataset reader returns: dialogues, a topic list and a commonsense graph."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

Language = Literal["en", "zh"]
SPLITS = ("train", "valid", "test")


@dataclass(frozen=True, slots=True)
class Turn:
    """One utterance of a dialogue, with its annotations."""

    speaker: str
    """The name of the speaker."""
    text: str
    """The text of the utterance."""
    topics: tuple[str, ...] = ()
    """The topics that the turn appends to the topic path."""
    rejected: tuple[str, ...] = ()
    """The topics that the speaker rejects in this turn."""
    labels: tuple[str, ...] = ()
    """The topics to predict, most relevant first. Empty if the turn is not scored on the topic task."""
    is_reply: bool = False
    """Whether the turn is scored on the reply task."""
    target: tuple[str, ...] = ()
    """The topics to steer the dialogue towards. Models receive them only on the `target` track."""
    is_request: bool = False
    """Whether the turn's dialogue act requests a recommendation. Only the audit reads it."""
    relevant_personas: tuple[int, ...] = ()
    """The indices of the speaker's personas that are relevant to the turn, if annotated. Models never receive them."""


@dataclass(frozen=True, slots=True)
class Dialogue:
    """A sequence of turns, with the user and the personas that apply to it."""

    id: str
    """An identifier that is unique within the split."""
    turns: tuple[Turn, ...]
    """The turns, oldest first."""
    user: str | None = None
    """The id of the user, or None if the dataset has no user ids."""
    personas: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each speaker, the persona sentences that are included in the queries for that speaker's turns."""


@dataclass(frozen=True, eq=False)
class Graph:
    """Typed, weighted, directed edges, each of which is incident to a topic."""

    name: str
    """The display name of the graph."""
    nodes: tuple[str, ...]
    """The corpus's topics, in order, followed by their neighbours. A topic's id is therefore also its node id."""
    relations: tuple[str, ...]
    """The names of the edge types."""
    heads: np.ndarray
    """The node id of each edge's head, of shape `[edges]`."""
    tails: np.ndarray
    """The node id of each edge's tail, of shape `[edges]`."""
    types: np.ndarray
    """Each edge's index into `relations`, of shape `[edges]`."""
    weights: np.ndarray
    """Each edge's weight, of shape `[edges]`, on ConceptNet's scale, where the default weight is 1."""

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the nodes, the relations and the edges."""
        columns = self.heads, self.tails, self.types, self.weights.astype(float).round(3)
        return _hash_items([self.nodes, self.relations, *(column.tolist() for column in columns)])


@dataclass(frozen=True, eq=False)
class Corpus:
    """The parsed content of a dataset, as `Dataset.read` returns it."""

    language: Language
    """The language of the text: `"en"` or `"zh"`."""
    topics: tuple[str, ...]
    """The topic list. A topic's id is its index in this list."""
    train: tuple[Dialogue, ...]
    """The dialogues of the training split."""
    valid: tuple[Dialogue, ...]
    """The dialogues of the validation split."""
    test: tuple[Dialogue, ...]
    """The dialogues of the test split."""
    graph: Graph | None = None
    """The graph that the dataset provides. It is excluded from the fingerprint, and `--graph` overrides it."""
    notices: tuple[str, ...] = ()
    """Messages for the user about how the files were parsed. They are excluded from the fingerprint."""

    def split(self, name: str) -> tuple[Dialogue, ...]:
        """Return the dialogues of one split.

        Args:
            name: `"train"`, `"valid"` or `"test"`.

        Returns:
            The dialogues of that split, in order.
        """
        return getattr(self, name)

    def truncate_splits(self, train_size: int, valid_size: int, test_size: int) -> Self:
        """Return a copy with only the first `train_size`, `valid_size` and `test_size` dialogues of the splits."""
        return replace(self, train=self.train[:train_size], valid=self.valid[:valid_size], test=self.test[:test_size])

    @cached_property
    def features(self) -> frozenset[str]:
        """The optional features, of `personas` and `target`, that occur in the training split."""
        presence_by_feature = {
            "personas": any(any(dialogue.personas.values()) for dialogue in self.train),
            "target": any(turn.target for dialogue in self.train for turn in dialogue.turns),
        }
        return frozenset(name for name, is_present in presence_by_feature.items() if is_present)

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """A hash of each split and of the topic list, so that an error can name the component that differs."""
        split_hashes = {name: _hash_items(map(_serialize_dialogue, self.split(name))) for name in SPLITS}
        return split_hashes | {"topics": _hash_items([self.language, self.topics])}

    @property
    def fingerprint(self) -> str:
        """A hash of the splits, the language and the topic list."""
        return combine_hashes(self.fingerprints)


def combine_hashes(component_hashes: Mapping[str, str]) -> str:
    """Return the fingerprint of a corpus whose splits and topic list have `component_hashes`.

    The constant last entry keeps the fingerprint that formats 1 and 2 stored for a corpus without a graph.
    """
    return _hash_items([*component_hashes.items(), ("graph", NO_GRAPH_HASH)])


def _serialize_dialogue(dialogue: Dialogue) -> list[object]:
    """Return the JSON-serializable content of `dialogue` for hashing, with whitespace in its texts normalized."""
    personas = {speaker: [text.split() for text in texts] for speaker, texts in dialogue.personas.items() if texts}
    turns = [[turn.text.split(), *(getattr(turn, name) for name in _VERBATIM_FIELDS)] for turn in dialogue.turns]
    return [dialogue.id, dialogue.user, sorted(personas.items()), turns]


_VERBATIM_FIELDS = [name for name in Turn.__dataclass_fields__ if name != "text"]


def _hash_items(items: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(json.dumps(item).encode())
    return digest.hexdigest()[:16]


NO_GRAPH_HASH = _hash_items([])
