"""Extraction of n-grams and topic mentions from text."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from operator import contains
from typing import Any, NamedTuple

from bench.data.corpus import Language
from bench.data.text.tokenization import get_lemmas, tokenize_words

MIN_DOCUMENT_FREQUENCY = 3
"""The minimum number of distinct training texts that must contain an n-gram for it to enter the vocabulary."""


class TextAnalysis(NamedTuple):
    """The n-gram ids and the mentioned topics of a text and of its last sentence, to which a reply usually responds."""

    ngrams: list[int]
    topics: list[int]
    last_sentence_ngrams: list[int]
    last_sentence_topics: list[int]


class TextAnalyzer:
    """Maps a text to its `TextAnalysis`, with caching. Tokens are words in English and characters in Chinese."""

    def __init__(self, topics: Sequence[str], texts: Iterable[str], language: Language) -> None:
        self.language, self.topic_count = language, len(topics)
        self.topics_by_first_token = defaultdict(list)
        for topic, topic_tokens in enumerate(map(self.tokenize_text, topics)):
            if topic_tokens:
                self.topics_by_first_token[topic_tokens[0]].append((topic, topic_tokens[1:]))
        frequencies = Counter(
            ngram for text in dict.fromkeys(texts) for ngram in _extract_ngrams(self.tokenize_text(text))
        )
        self.ngram_ids = {
            ngram: index
            for index, ngram in enumerate(
                ngram for ngram, frequency in frequencies.items() if frequency >= MIN_DOCUMENT_FREQUENCY
            )
        }
        self.vocabulary_size = len(self.ngram_ids) + 1
        self._cache: dict[str, TextAnalysis] = {}

    def tokenize_text(self, text: str) -> tuple[str, ...]:
        return tokenize_words(text, "en") if self.language == "en" else tuple(text.lower())

    def __call__(self, text: str) -> TextAnalysis:
        if text not in self._cache:
            tokens = self.tokenize_text(text)
            mentions = self._find_mentions(tokens)
            start = max((index for index, token in enumerate(tokens[:-1], 1) if token in ".?!。？！"), default=0)
            last_sentence_topics = [topic for topic, index in mentions.items() if index >= start]
            self._cache[text] = TextAnalysis(
                self._encode_ngrams(tokens), list(mentions), self._encode_ngrams(tokens[start:]), last_sentence_topics
            )
        return self._cache[text]

    def _encode_ngrams(self, tokens: tuple[str, ...]) -> list[int]:
        """Return the ids of the in-vocabulary n-grams of `tokens`, followed by the id of the regression intercept."""
        return [
            *(self.ngram_ids[ngram] for ngram in _extract_ngrams(tokens) if ngram in self.ngram_ids),
            self.vocabulary_size - 1,
        ]

    def _find_mentions(self, tokens: tuple[str, ...]) -> dict[int, int]:
        """Return the start index in `tokens` of each topic's last mention, ordered by topic id.

        This is equivalent to `tokenization.contains_topic`, applied to the whole topic list in one pass.
        """
        start_by_topic = {}
        for index, token in enumerate(tokens):
            for lemma in self._get_lemmas(token):
                for topic, suffix in self.topics_by_first_token.get(lemma, ()):
                    next_tokens = tokens[index + 1 : index + 1 + len(suffix)]
                    if next_tokens == suffix or (
                        len(next_tokens) == len(suffix)
                        and all(map(contains, map(self._get_lemmas, next_tokens), suffix))
                    ):
                        start_by_topic[topic] = index
        return dict(sorted(start_by_topic.items()))

    def _get_lemmas(self, token: str) -> Collection[str]:
        """Return `token` and, in English, its lemmas."""
        return get_lemmas(token) if self.language == "en" else (token,)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": {}}


def _extract_ngrams(tokens: tuple[str, ...]) -> Iterable[str | tuple[str, str]]:
    """Return the distinct unigrams and bigrams of `tokens`. Bigrams mark the start and the end with empty strings."""
    return dict.fromkeys([*tokens, *pairwise(("", *tokens, ""))])
