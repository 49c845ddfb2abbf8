"""Trivial baselines for the reply and self-play tasks. None uses a neural network."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from scipy import sparse

from bench.data.examples import Example, Query, TrainingData
from bench.data.text.context_index import ContextIndex
from bench.data.text.tokenization import tokenize_words
from bench.errors import BenchError
from bench.model import Model, Topics
from bench.self_play.dialogue_state import mentions_topic

from ._sparse import build_count_matrix
from .topic_baselines import Copy


class ConstantReply(Model):
    """Always gives the one training reply that has the best BLEU-1 on validation."""

    name = "constant-reply"
    group = "trivial"
    deterministic = True
    tasks = ("reply",)
    predicts_topics = False

    def train(self, data: TrainingData) -> None:
        """Select the training reply with the highest BLEU-1 summed over the validation references."""
        replies = list(dict.fromkeys(example.reply or "" for example in _get_reply_examples(data)))
        references = [tokenize_words(example.reply or "", data.language) for example in data.valid.reply_examples]
        self.reply = replies[
            compute_total_bleu([tokenize_words(reply, data.language) for reply in replies], references).argmax()
        ]

    def generate(self, queries: Sequence[Query], topics: Topics) -> list[str]:
        return [self.reply] * len(queries)


class NearestReply(Copy):
    """Of the training replies on the topic that `copy` predicts, gives the one with the nearest context."""

    name = "nearest-reply"
    group = "trivial"
    tasks = ("reply",)
    in_self_play = "blind"

    def train(self, data: TrainingData) -> None:
        """Index the training replies by context and by topic."""
        super().train(data)
        examples = _get_reply_examples(data)
        self.replies = [example.reply or "" for example in examples]
        self.context_index = ContextIndex([_get_history_texts(example.query) for example in examples], data.language)
        indices_by_topic = defaultdict(list)
        for index, example in enumerate(examples):
            # A turn without labels, such as a recommendation, is indexed under the topic that `copy` would predict.
            for topic in example.labels or (*example.query.path, *example.query.target)[-1:]:
                indices_by_topic[topic].append(index)
        self.indices_by_topic = {topic: np.array(indices) for topic, indices in indices_by_topic.items()}

    def generate(self, queries: Sequence[Query], topics: Topics) -> list[str]:
        """Return, for each query, the training reply with the most similar context.

        The search is limited to the first of the query's `topics` that has a training reply, if there is one.
        """
        all_indices, replies = np.arange(len(self.replies)), []
        for ranking, similarities in zip(
            topics, self.context_index.iter_similarities([*map(_get_history_texts, queries)]), strict=True
        ):
            indices = next(
                (self.indices_by_topic[topic] for topic in ranking if topic in self.indices_by_topic), all_indices
            )
            replies.append(self.replies[indices[similarities[indices].argmax()]])
        return replies


class DirectTargetBaseline(Model):
    """In self-play, says at once a random training reply that mentions the target."""

    name = "blurt"
    group = "trivial"
    deterministic = True
    tasks = ("self-play",)
    predicts_topics = False
    in_self_play = "told"

    def train(self, data: TrainingData) -> None:
        """Store the topic names, the language and the distinct training replies of `data`."""
        self.topics, self.language = data.topics, data.language
        self.replies = list(dict.fromkeys(example.reply or "" for example in _get_reply_examples(data)))

    def generate(self, queries: Sequence[Query], topics: Topics) -> list[str]:
        """Return a reply that mentions the target for each of `queries`. `topics` is ignored."""
        return [self._sample_target_reply(query) for query in queries]

    def _sample_target_reply(self, query: Query) -> str:
        """Return a random training reply that mentions the last topic of `query.target`, or else that topic's name."""
        target_name = self.topics[query.target[-1]]
        shuffled_replies = random.Random(query.id).sample(self.replies, len(self.replies))
        return next(
            (reply for reply in shuffled_replies if mentions_topic(reply, target_name, self.language)), target_name
        )


def _get_history_texts(query: Query) -> list[str]:
    return [utterance.text for utterance in query.history]


def compute_total_bleu(replies: Sequence[Sequence[str]], references: Sequence[Sequence[str]]) -> np.ndarray:
    """Return the BLEU-1 of each of `replies` summed over all `references`, [replies], without a loop over pairs.

    If each repetition of a word is a separate feature, the clipped overlap is a dot product. The brevity penalty
    depends on the lengths only, so references of equal length can be summed first.
    """
    reply_features, reference_features = (
        [*map(_enumerate_occurrences, replies)],
        [*map(_enumerate_occurrences, references)],
    )
    feature_ids = _assign_ids(reference_features)
    reference_lengths, length_indices = np.unique(
        np.array([*map(len, references)], dtype=np.int64), return_inverse=True
    )
    counts_by_length = _count_features(reference_features, feature_ids).T @ build_count_matrix(
        length_indices[:, None], len(reference_lengths)
    )
    overlaps = (_count_features(reply_features, feature_ids) @ counts_by_length).tocoo()
    reply_lengths = np.array([*map(len, replies)])[overlaps.row]
    brevity_penalties = np.exp(np.minimum(0, 1 - reference_lengths[overlaps.col] / reply_lengths))
    return np.bincount(overlaps.row, brevity_penalties * overlaps.data / reply_lengths, minlength=len(replies))


def _get_reply_examples(data: TrainingData) -> list[Example]:
    """Return `data.train.reply_examples`, or raise `BenchError` if it is empty."""
    if not data.train.reply_examples:
        raise BenchError(
            "The training split has no reply examples (`data.train.reply_examples` is empty). "
            "Provide dialogues of at least two turns."
        )
    return data.train.reply_examples


def _enumerate_occurrences(tokens: Sequence[str]) -> list[tuple[str, int]]:
    """Return `(token, i)` for the i-th occurrence of each token in `tokens`, counted from 0."""
    return [(token, occurrence) for token, count in Counter(tokens).items() for occurrence in range(count)]


def _assign_ids(rows: Iterable[Iterable[Hashable]]) -> dict[Hashable, int]:
    """Return a mapping from each distinct feature in `rows` to a consecutive id, in order of first occurrence."""
    return {feature: index for index, feature in enumerate(dict.fromkeys(feature for row in rows for feature in row))}


def _count_features(rows: Iterable[Iterable[Hashable]], feature_ids: dict[Hashable, int]) -> sparse.csr_array:
    """Return the feature counts of `rows`, [rows, features]. Features that are not in `feature_ids` are ignored."""
    return build_count_matrix(
        ([feature_ids[feature] for feature in row if feature in feature_ids] for row in rows), len(feature_ids)
    )
