"""Word tokenization for scoring. Each language has one tokenizer, which is the same for every model."""

import logging
import re
from functools import cache, lru_cache
from typing import Any

from bench.data.corpus import Language

PLACEHOLDER = re.compile(r"(<[a-z]+>)")
"""Matches a placeholder such as `<movie>`, which is a single token."""
_ENGLISH_WORD = re.compile(r"<[a-z]+>|\w+(?:'\w+)*|[^\w\s]")


@lru_cache(maxsize=2**17)
def tokenize_words(text: str, language: Language) -> tuple[str, ...]:
    """Return the word and punctuation tokens of `text`. English is lowercased, and Chinese is segmented by jieba."""
    if language == "en":
        return tuple(_ENGLISH_WORD.findall(text.lower()))
    tokens: list[str] = []
    for index, chunk in enumerate(PLACEHOLDER.split(text)):
        tokens += [chunk] if index % 2 else [word for word in get_segmenter().cut(chunk) if word.strip()]
    return tuple(tokens)


def contains_topic(text: str, topic: str, language: Language) -> bool:
    """Return whether `text` contains `topic`: as a substring in Chinese, in any inflection in English."""
    if language == "zh":
        return topic.lower() in text.lower()
    text_words, topic_words = tokenize_words(text, language), tokenize_words(topic, language)
    starts = range(len(text_words) - len(topic_words) + 1)
    return any(all(word in get_lemmas(text_words[start + i]) for i, word in enumerate(topic_words)) for start in starts)


@lru_cache(maxsize=2**17)
def get_lemmas(word: str) -> frozenset[str]:
    """Return the English `word` and every lemma of which it can be an inflection."""
    from lemminflect import getAllLemmas

    return frozenset([word, *(lemma for tag_lemmas in getAllLemmas(word).values() for lemma in tag_lemmas)])


@cache
def get_segmenter() -> Any:
    """Return a private jieba tokenizer, so that words added to jieba's global tokenizer cannot affect a score."""
    import jieba

    jieba.setLogLevel(logging.WARNING)
    return jieba.Tokenizer()
