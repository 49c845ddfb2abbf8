"""Vectorization of queries as sparse bags of topics, n-grams and hashed keys. No feature here depends on a label."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy import sparse

from bench.data.examples import Query

from .._sparse import build_count_matrix
from .text import TextAnalyzer

HASH_BUCKET_COUNT = 2**18
"""The number of columns into which user ids and topic pairs are hashed."""
RECENCY_DECAY = 0.75
SIZE_FEATURE_TURNS = 4
"""The number of most recent turns whose topic counts are features."""

Bags = dict[str, sparse.csr_array]


@dataclass(frozen=True)
class QueryMatrices:
    """The vectorized form of a sequence of queries."""

    topic_bags: Bags
    """Matrices of shape `[queries, topics]`, by name."""
    context_bags: Bags
    """Matrices of shape `[queries, n-grams]` or `[queries, HASH_BUCKET_COUNT]`, by name."""
    scalar_features: dict[str, np.ndarray]
    """Arrays of shape `[queries]`, by name."""
    sentence_topics: sparse.csr_array
    """The topics that the persona sentences of all queries mention, of shape `[sentences, topics]`."""
    sentence_query_indices: np.ndarray
    """The query index of each persona sentence, of shape `[sentences]`."""


def vectorize_queries(queries: Sequence[Query], analyzer: TextAnalyzer) -> QueryMatrices:
    """Return the sparse matrices and the scalar features of `queries`, which must not be empty."""
    topic_count = analyzer.topic_count
    topic_lists, topic_weights = (
        [_collect_topic_lists(query, analyzer) for query in queries],
        [_compute_topic_weights(query) for query in queries],
    )
    topic_bags = {name: build_count_matrix((row[name] for row in topic_lists), topic_count) for name in topic_lists[0]}
    topic_bags |= {
        name: _build_weight_matrix([row[name] for row in topic_weights], topic_count) for name in topic_weights[0]
    }
    context_bags = {
        f"ngrams{offset}": build_count_matrix(
            (analyzer(_get_utterance_text(query, offset)).ngrams for query in queries), analyzer.vocabulary_size
        )
        for offset in (1, 2)
    }
    context_bags["last_sentence_ngrams"] = build_count_matrix(
        (analyzer(_get_utterance_text(query, 1)).last_sentence_ngrams for query in queries), analyzer.vocabulary_size
    )
    keys = [_compute_hashed_keys(query, row) for query, row in zip(queries, topic_lists, strict=True)]
    context_bags |= {name: build_count_matrix((row[name] for row in keys), HASH_BUCKET_COUNT) for name in keys[0]}
    scalar_features = [_compute_scalar_features(query, analyzer) for query in queries]
    return QueryMatrices(
        topic_bags,
        context_bags,
        {name: np.array([row[name] for row in scalar_features], dtype=np.float32) for name in scalar_features[0]},
        build_count_matrix((analyzer(text).topics for query in queries for text in query.personas), topic_count),
        np.repeat(np.arange(len(queries)), [len(query.personas) for query in queries]),
    )


def _collect_topic_lists(query: Query, analyzer: TextAnalyzer) -> dict[str, Sequence[int]]:
    """Return the topic ids of each component of `query`, by bag name.

    A numeric suffix is an offset from the end of the dialogue. `latest` and `previous` are the last two turns that
    have a non-rejected topic. `unused` holds the persona topics that the speaker has not yet mentioned or introduced.
    """
    turns = query.turn_topics
    accepted_turns = [topics for turn in turns if (topics := [topic for topic in turn if topic not in query.rejected])]
    latest_topics, previous_topics = _get_turn_topics(accepted_turns, 1), _get_turn_topics(accepted_turns, 2)
    speaker_utterances, partner_utterances = (
        [utterance for utterance in query.history if (utterance.speaker == query.speaker) == is_speaker]
        for is_speaker in (True, False)
    )
    speaker_mentions = [topic for utterance in speaker_utterances for topic in analyzer(utterance.text).topics]
    persona_topics = [topic for text in query.personas for topic in analyzer(text).topics]
    # `query.turn_topics` does not record speakers, so they are assumed to alternate.
    speaker_path = list(chain.from_iterable(turns[-2::-2]))
    return {
        **{f"turn{offset}": _get_turn_topics(turns, offset) for offset in (1, 2, 3)},
        "latest": latest_topics,
        "previous": previous_topics,
        "path": query.path,
        "speaker_path": speaker_path,
        "multi_topic_turns": [topic for turn in turns if len(turn) > 1 for topic in turn],
        "rejected": query.rejected,
        "target": query.target,
        "target_last": query.target[-1:],
        "mentions1": analyzer(_get_utterance_text(query, 1)).topics,
        "mentions2": analyzer(_get_utterance_text(query, 2)).topics,
        "last_sentence": analyzer(_get_utterance_text(query, 1)).last_sentence_topics,
        "speaker_mentions": speaker_mentions,
        "partner_mentions": [topic for utterance in partner_utterances for topic in analyzer(utterance.text).topics],
        "persona": persona_topics,
        "unused": sorted(set(persona_topics).difference(speaker_mentions, speaker_path)),
    }


def _compute_topic_weights(query: Query) -> dict[str, dict[int, float]]:
    """Return each path topic's recency weight, first turn number and 1-based position in its last turn, by bag name."""
    turns = list(enumerate(query.turn_topics))
    return {
        "recency": {topic: RECENCY_DECAY ** (len(turns) - 1 - index) for index, turn in turns for topic in turn},
        "first_turn": {topic: index + 1 for index, turn in reversed(turns) for topic in turn},
        "position_in_turn": {topic: position for _, turn in turns for position, topic in enumerate(turn, 1)},
    }


def _compute_hashed_keys(query: Query, topic_lists: dict[str, Sequence[int]]) -> dict[str, list[int]]:
    """Return the hash buckets of the (previous, latest) and (latest, target) topic pairs and of the user id."""

    def hash_values(*values: object) -> int:
        return zlib.crc32(ascii(values).encode()) % HASH_BUCKET_COUNT

    return {
        "second_order": [
            hash_values(previous, latest)
            for previous in topic_lists["previous"][:2]
            for latest in topic_lists["latest"][:2]
        ],
        "latest_and_target": [
            hash_values(latest, target) for latest in topic_lists["latest"][:2] for target in query.target
        ],
        "user": [] if query.user is None else [hash_values(query.user)],
    }


def _compute_scalar_features(query: Query, analyzer: TextAnalyzer) -> dict[str, float]:
    """Return the features of `query` that do not depend on a candidate topic, by name."""
    turns, last_text = query.turn_topics, _get_utterance_text(query, 1)
    return {
        "position": len(turns),
        **{f"size{offset}": len(_get_turn_topics(turns, offset)) for offset in range(1, SIZE_FEATURE_TURNS + 1)},
        "empty_turns": sum(not turn for turn in turns),
        "repeats": len(query.path) - len(set(query.path)),
        "last_repeats": len(set(_get_turn_topics(turns, 1)).intersection(chain.from_iterable(turns[:-1]))),
        "rejections": len(query.rejected),
        "recent_rejections": len(set(_get_turn_topics(turns, 2)).intersection(query.rejected)),
        "targets": len(query.target),
        "targets_reached": len(set(query.target).intersection(query.path)),
        "length1": len(analyzer(last_text).ngrams),
        "length2": len(analyzer(_get_utterance_text(query, 2)).ngrams),
        "question": any(question_mark in last_text for question_mark in "?？"),
    }


def _get_turn_topics(turns: Sequence[Sequence[int]], offset: int) -> Sequence[int]:
    """Return `turns[-offset]`, or an empty tuple if there are fewer than `offset` turns."""
    return turns[-offset] if offset <= len(turns) else ()


def _get_utterance_text(query: Query, offset: int) -> str:
    """Return the text of `query.history[-offset]`, or an empty string if the history is shorter than `offset`."""
    return query.history[-offset].text if offset <= len(query.history) else ""


def _build_weight_matrix(rows: Sequence[dict[int, float]], column_count: int) -> sparse.csr_array:
    """Return a matrix of shape `[len(rows), column_count]` from one `{column: weight}` dictionary per row."""

    def flatten_values(iterables: Iterable[Iterable[float]], dtype: type) -> np.ndarray:
        return np.fromiter(chain.from_iterable(iterables), dtype=dtype)

    csr_components = (
        flatten_values(map(dict.values, rows), np.float32),
        flatten_values(rows, np.int64),
        np.cumsum([0, *map(len, rows)]),
    )
    return sparse.csr_array(csr_components, shape=(len(rows), column_count))
