"""Keyword extraction by TF-IDF and part of speech, as in Tang et al. (2019), with training-split frequencies."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from pydantic import BaseModel

from bench.data.corpus import Language
from bench.data.text.tokenization import tokenize_words

_ENGLISH_TAGS = {"NN": ("NOUN", 2.0), "VB": ("VERB", 1.0), "JJ": ("ADJ", 0.5)}
_CHINESE_TAGS = {"n": 2.0, "v": 1.0, "a": 0.5}
MAX_CANDIDATES = 5_000
KEYWORDS_PER_TURN = 3
# Words that are tagged as nouns, verbs or adjectives, but are never topics.
_STOP_WORDS = """
    be have do get go make take say think know want let thing lot kind bit other same such more most much many few own
    hi hello hey bye yes yeah yep no nope ok okay oh ah wow lol haha thanks thank please sure im ive dont
    something anything nothing everything someone anyone everyone
    觉得 知道 没有 应该 可能 还有 时候 东西 事情 感觉 谢谢 再见 不是 不要 不会 起来 看看 看过 是不是 有没有
"""


class KeywordExtractor(BaseModel):
    """Extracts the keywords of an utterance. Checkpoints store its fields.

    score = tag weight · (lemma count / token count) · log10(`utterances` / (`frequencies[lemma]` + 1)).
    """

    kind: Literal["extractor"] = "extractor"
    language: Language
    utterances: int
    """The number of training utterances."""
    frequencies: dict[str, int]
    """The candidate lemmas, each with the number of training utterances that contain it."""
    threshold: float
    """The score that a keyword must exceed."""
    limit: int | None
    """The maximum number of keywords for an utterance, or None for no limit."""

    def __call__(self, text: str) -> tuple[str, ...]:
        """Return up to `limit` keywords of `text` by descending score. Tied keywords are in order of occurrence."""
        tokens = _tag_tokens(text, self.language)
        counts = Counter(lemma for lemma, _ in tokens)
        scores: dict[str, float] = {}
        for lemma, weight in tokens:
            if weight and lemma in self.frequencies:
                idf = math.log10(self.utterances / (self.frequencies[lemma] + 1))
                score = weight * counts[lemma] / len(tokens) * idf
                if score > scores.get(lemma, self.threshold):
                    scores[lemma] = score
        return tuple(sorted(scores, key=lambda lemma: -scores[lemma]))[: self.limit]


class LemmaCounts:
    """The document frequencies of the lemmas in the training utterances."""

    def __init__(self, training_texts: Iterable[str], language: Language) -> None:
        self.language = language
        self.utterance_count = 0
        self.frequencies: Counter[str] = Counter()
        """The number of training utterances that contain each lemma."""
        self.content_words: set[str] = set()
        """The lemmas that were tagged as a noun, a verb or an adjective."""
        for text in training_texts:
            tokens = _tag_tokens(text, language)
            self.utterance_count += 1
            self.frequencies.update({lemma for lemma, _ in tokens})
            self.content_words.update(lemma for lemma, weight in tokens if weight)

    def build_extractor(
        self, candidates: Iterable[str], threshold: float, limit: int | None = None
    ) -> KeywordExtractor:
        """Return an extractor that selects up to `limit` of the `candidates` that score above `threshold`."""
        frequencies = {word: self.frequencies[word] for word in candidates}
        return KeywordExtractor(
            language=self.language,
            utterances=self.utterance_count,
            frequencies=frequencies,
            threshold=threshold,
            limit=limit,
        )


def keyword_extractor(training_texts: Iterable[str], language: Language) -> KeywordExtractor:
    """Build a keyword extractor for text that has no predefined keyword list.

    The candidates are the 5,000 most frequent content words that occur in more than one training utterance. The
    threshold is 0, because scores decrease with the utterance's length and increase with the corpus size.

    Args:
        training_texts: The text of each training utterance.
        language: `"en"` or `"zh"`.

    Returns:
        A callable that maps a text to at most three keywords, by descending score.
    """
    counts = LemmaCounts(training_texts, language)
    eligible_words = [
        word for word in counts.content_words.difference(_STOP_WORDS.split()) if word.isalpha() and len(word) > 1
    ]
    ranked_words = sorted((-counts.frequencies[word], word) for word in eligible_words if counts.frequencies[word] > 1)
    return counts.build_extractor(
        (word for _, word in ranked_words[:MAX_CANDIDATES]), threshold=0, limit=KEYWORDS_PER_TURN
    )


def _tag_tokens(text: str, language: Language) -> list[tuple[str, float]]:
    """Return `(lemma, tag weight)` for each token of `text`. Both taggers are context-independent lexicon lookups."""
    return list(map(_tag_english_word if language == "en" else _tag_chinese_word, tokenize_words(text, language)))


@lru_cache(maxsize=2**18)
def _tag_english_word(word: str) -> tuple[str, float]:
    """Return the lemma of `word` and the weight of its tag, which is 0 unless it is a noun, verb or adjective."""
    from lemminflect import getLemma
    from textblob.en import parser

    [(_, tag)] = parser.find_tags([word])
    if tag[:2] not in _ENGLISH_TAGS:
        return word, 0.0
    part_of_speech, weight = _ENGLISH_TAGS[tag[:2]]
    return next(iter(getLemma(word, part_of_speech, lemmatize_oov=False)), word), weight


def _tag_chinese_word(word: str) -> tuple[str, float]:
    """Return `word` and the weight of its tag, which is 0 unless it is a noun, verb or adjective."""
    from jieba import posseg

    return word, _CHINESE_TAGS.get(posseg.dt.word_tag_tab.get(word, "x")[0], 0.0)
