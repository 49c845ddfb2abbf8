"""The trivial topic baseline for data with personas. See docs/models/trivial.md."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np

from bench.data.examples import Query, TrainingData
from bench.data.text.tokenization import contains_topic, get_lemmas, tokenize_words

from .topic_baselines import Popular


class PersonaCopy(Popular):
    """The last turn's topics; then the unused topics that the personas mention; then popular."""

    name = "persona-copy"
    group = "trivial"
    needs = ("personas",)

    def train(self, data: TrainingData) -> None:
        """Count the training labels, and index the topics by first word (English) or first character (Chinese)."""
        super().train(data)
        self.topics, self.language = data.topics, data.language
        self.topics_by_prefix = defaultdict(list)
        for topic, topic_name in enumerate(data.topics):
            for prefix in tokenize_words(topic_name, "en")[:1] if self.language == "en" else topic_name.lower()[:1]:
                self.topics_by_prefix[prefix].append(topic)

    def predict(self, queries: Sequence[Query]) -> np.ndarray:
        """Return the label counts, [queries, topics], raised for unused persona topics and the last turn's topics."""
        scores, offset, find_topics = (
            super().predict(queries),
            self.counts.max() + 1,
            cache(self._find_mentioned_topics),
        )
        for row, query in zip(scores, queries, strict=True):
            unused_topics = {topic for sentence in query.personas for topic in find_topics(sentence)}.difference(
                query.path
            )
            row[list(unused_topics)] += offset
            last_turn_topics = query.turn_topics[-1] if query.turn_topics else ()
            for recency, topic in enumerate(last_turn_topics):
                row[topic] = 2 * offset + recency
        return scores

    def _find_mentioned_topics(self, sentence: str) -> list[int]:
        """Return the ids of the topics that `sentence` mentions.

        Only topics whose first word (in Chinese, first character) occurs in `sentence` are tested.
        """
        is_english = self.language == "en"
        prefixes = (
            {lemma for word in tokenize_words(sentence, "en") for lemma in get_lemmas(word)}
            if is_english
            else set(sentence.lower())
        )
        candidates = (topic for prefix in prefixes for topic in self.topics_by_prefix.get(prefix, ()))
        return [topic for topic in candidates if contains_topic(sentence, self.topics[topic], self.language)]
