"""The inputs that models receive. Queries are built only in this module, and only from preceding turns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from bench.data.corpus import Corpus, Dialogue, Graph, Language

TRACKS = ("target", "no-target")
UNKNOWN_TOPIC = -1
"""The id of a label outside the topic list. It counts in the denominator, and is always a miss."""


@dataclass(frozen=True, slots=True)
class Utterance:
    """A turn as models receive it, without labels."""

    speaker: str
    """The name of the speaker."""
    text: str
    """The text of the turn."""
    topics: tuple[int, ...] = ()
    """The ids of the turn's topics. Topics outside the topic list are omitted."""


@dataclass(frozen=True, slots=True)
class Query:
    """The dialogue context that precedes the turn to predict. Topics are indices into the topic list."""

    id: str
    """The dialogue's id and the turn's index, joined by a colon."""
    speaker: str
    """The speaker of the turn to predict."""
    history: tuple[Utterance, ...]
    """The most recent utterances, oldest first. The `history` setting limits their number."""
    turn_topics: tuple[tuple[int, ...], ...]
    """The topics of every earlier turn, oldest first. The last entries correspond to `history`."""
    rejected: tuple[int, ...] = ()
    """The topics that were rejected in earlier turns."""
    personas: tuple[str, ...] = ()
    """The persona sentences that the dialogue lists for `speaker`."""
    user: str | None = None
    """The id of the user, or None if the dataset has no user ids."""
    target: tuple[int, ...] = ()
    """The topics to steer the dialogue towards. Empty on the `no-target` track."""

    @property
    def path(self) -> tuple[int, ...]:
        """The topics of all earlier turns in order, including duplicates."""
        return tuple(chain.from_iterable(self.turn_topics))

    @property
    def current(self) -> tuple[int, ...]:
        """The topics of the last two turns."""
        return tuple(chain.from_iterable(self.turn_topics[-2:]))


@dataclass(frozen=True, slots=True)
class Example:
    """A query with its ground truth. Models receive examples of the training and validation splits only."""

    query: Query
    """The model's input."""
    labels: tuple[int, ...]
    """The ids of the topics to predict. Empty if the turn is not scored on the topic task."""
    reply: str | None
    """The reference reply, or None if the turn is not scored on the reply task."""
    dialogue: int
    """The index of the dialogue in its split."""
    turn: int
    """The index of the turn in its dialogue."""


def has_labels(example: Example) -> bool:
    return bool(example.labels)


def has_reply(example: Example) -> bool:
    return example.reply is not None


@dataclass(frozen=True, eq=False)
class Split:
    """The dialogues and the examples of one split."""

    dialogues: Sequence[Sequence[Utterance]]
    """The complete dialogues, indexed by `Example.dialogue`."""
    examples: Sequence[Example]
    """One example for each scored turn, in dialogue and turn order."""

    @cached_property
    def topic_examples(self) -> list[Example]:
        """The examples that have labels."""
        return list(filter(has_labels, self.examples))

    @cached_property
    def reply_examples(self) -> list[Example]:
        """The examples that have a reference reply."""
        return list(filter(has_reply, self.examples))

    @cached_property
    def paths(self) -> list[tuple[int, ...]]:
        """The complete topic path of each dialogue."""
        return [tuple(topic for turn in dialogue for topic in turn.topics) for dialogue in self.dialogues]

    @cached_property
    def texts(self) -> list[str]:
        """The text of every utterance, followed by every distinct persona sentence."""
        personas = dict.fromkeys(text for example in self.examples for text in example.query.personas)
        return [*(turn.text for dialogue in self.dialogues for turn in dialogue), *personas]


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The input of `Model.train`."""

    language: Language
    """The language of the text: `"en"` or `"zh"`."""
    topics: tuple[str, ...]
    """The topic names, indexed by topic id."""
    graph: Graph | None
    """The commonsense graph, or None if there is none or the model does not use one."""
    train: Split
    """The split on which to estimate parameters and statistics."""
    valid: Split
    """The split for model selection."""
    synthetic: bool = False
    """Whether the text is synthetic. Pretrained models do not help on such text, so none is loaded."""

    @cached_property
    def label_counts(self) -> np.ndarray:
        """The number of times that each topic is a training label, of shape `[topics]`."""
        labels = np.fromiter((label for example in self.train.examples for label in example.labels), dtype=np.int64)
        return np.bincount(labels, minlength=len(self.topics))


def build_topic_id_map(topics: Iterable[str]) -> dict[str, int]:
    """Return a mapping from each topic to its index in `topics`."""
    return {topic: index for index, topic in enumerate(topics)}


def build_training_data(corpus: Corpus, track: str, history_length: int, synthetic: bool = False) -> TrainingData:
    """Return the training and validation splits of `corpus` for `track`, without labels outside the topic list."""
    topic_to_id = build_topic_id_map(corpus.topics)
    train = make_split(corpus.train, topic_to_id, track, history_length, keep_unknown=False)
    valid = make_split(corpus.valid, topic_to_id, track, history_length, keep_unknown=False)
    return TrainingData(corpus.language, corpus.topics, corpus.graph, train, valid, synthetic)


def build_scored_examples(
    corpus: Corpus, split: str, track: str, history_length: int, example_filter: Callable[[Example], bool]
) -> list[Example]:
    """Return the examples of `split` that `example_filter` accepts, including labels outside the topic list."""
    examples = make_split(corpus.split(split), build_topic_id_map(corpus.topics), track, history_length).examples
    return list(filter(example_filter, examples))


def make_split(
    dialogues: Sequence[Dialogue],
    topic_to_id: Mapping[str, int],
    track: str,
    history_length: int,
    keep_unknown: bool = True,
) -> Split:
    """Return a split with one example for each scored turn of `dialogues`, in dialogue and turn order.

    A label outside `topic_to_id` becomes `UNKNOWN_TOPIC` if `keep_unknown`, as scoring requires, and is otherwise
    dropped.
    """
    examples = []
    utterances = [_build_utterances(dialogue, topic_to_id) for dialogue in dialogues]
    for dialogue_index, dialogue in enumerate(dialogues):
        for turn_index, query in iter_queries(dialogue, utterances[dialogue_index], topic_to_id, track, history_length):
            turn = dialogue.turns[turn_index]
            labels = tuple(
                topic_to_id.get(label, UNKNOWN_TOPIC) for label in turn.labels if keep_unknown or label in topic_to_id
            )
            examples.append(Example(query, labels, turn.text if turn.is_reply else None, dialogue_index, turn_index))
    return Split(utterances, examples)


def iter_queries(
    dialogue: Dialogue,
    utterances: tuple[Utterance, ...],
    topic_to_id: Mapping[str, int],
    track: str,
    history_length: int,
) -> Iterator[tuple[int, Query]]:
    """Yield `(turn index, query)` for each scored turn of `dialogue`, with up to `history_length` utterances."""
    turn_topics = tuple(utterance.topics for utterance in utterances)
    rejected: tuple[int, ...] = ()
    for turn_index, turn in enumerate(dialogue.turns):
        if turn.labels or turn.is_reply:
            query = Query(
                id=f"{dialogue.id}:{turn_index}",
                speaker=turn.speaker,
                history=utterances[max(0, turn_index - history_length) : turn_index],
                turn_topics=turn_topics[:turn_index],
                rejected=rejected,
                personas=dialogue.personas.get(turn.speaker, ()),
                user=dialogue.user,
                target=_encode_topics(turn.target, topic_to_id) if track == "target" else (),
            )
            yield turn_index, query
        rejected += _encode_topics(turn.rejected, topic_to_id)


def _build_utterances(dialogue: Dialogue, topic_to_id: Mapping[str, int]) -> tuple[Utterance, ...]:
    return tuple(
        Utterance(turn.speaker, turn.text, _encode_topics(turn.topics, topic_to_id)) for turn in dialogue.turns
    )


def _encode_topics(topics: Iterable[str], topic_to_id: Mapping[str, int]) -> tuple[int, ...]:
    """Return the ids of `topics`, omitting topics that are not in `topic_to_id`."""
    return tuple(topic_to_id[topic] for topic in topics if topic in topic_to_id)
