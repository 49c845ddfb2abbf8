"""Matching of generated topic names to the topic list, by spelling only and never by topic frequency."""

from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches
from functools import cached_property
from itertools import islice, product
from typing import NamedTuple

from bench.data.corpus import Language
from bench.data.text.text_normalization import normalize_text
from bench.data.text.tokenization import get_lemmas
from bench.scoring.ranking import get_tie_break_order

MIN_SUBSTRING_FRACTION = 1 / 3
"""Minimum length of the shorter string relative to the longer one, when a name contains a topic or vice versa."""
MIN_SIMILARITY = 0.8
"""Minimum `difflib` ratio of a fuzzy match."""
MAX_LEMMA_FORMS = 16
"""Maximum number of lemma combinations that are generated for one text."""


class TopicMatch(NamedTuple):
    topic: int | None
    """The topic id, or None if no topic matches."""
    is_exact: bool = False
    """Whether the normalized spelling or a lemma is equal."""


class TopicMatcher:
    """Maps topic names to topic ids by exact spelling, then by lemma, then by substring, then by similarity."""

    def __init__(self, topics: tuple[str, ...], language: Language) -> None:
        self.language = language
        self._topic_by_spelling: dict[str, int] = {}
        """Inserted in tie-breaking order, which therefore decides between equally similar topics."""
        for topic in get_tie_break_order(topics).argsort().tolist():
            self._topic_by_spelling.setdefault(normalize_text(topics[topic], language), topic)
        self._cache: dict[str, TopicMatch] = {}

    def is_listed(self, name: str) -> bool:
        """Return whether `name` is in the topic list after normalization."""
        return normalize_text(name, self.language) in self._topic_by_spelling

    def match_names(self, names: Iterable[str]) -> list[TopicMatch]:
        """Return one match per distinct normalized name, in the order of `names`."""
        distinct_names = dict.fromkeys(normalize_text(name, self.language) for name in names)
        self._cache |= {name: self._match_name(name) for name in distinct_names if name not in self._cache}
        return [self._cache[name] for name in distinct_names]

    def _match_name(self, name: str) -> TopicMatch:
        """Return the best match for `name`, which must already be normalized."""
        if name in self._topic_by_spelling:
            return TopicMatch(self._topic_by_spelling[name], is_exact=True)
        forms = self._get_lemma_forms(name)
        if lemma_matches := [self._topic_by_lemma[form] for form in forms if form in self._topic_by_lemma]:
            return TopicMatch(lemma_matches[0], is_exact=True)
        candidates = self._find_substring_matches(forms) or get_close_matches(
            name, self._topic_by_spelling, 1, MIN_SIMILARITY
        )
        best_match = max(candidates, key=lambda spelling: SequenceMatcher(None, name, spelling).ratio(), default=None)
        return TopicMatch(None if best_match is None else self._topic_by_spelling[best_match])

    def _get_lemma_forms(self, text: str) -> list[str]:
        """Return `text`, followed in English by up to `MAX_LEMMA_FORMS` combinations of its words' lemmas."""
        if self.language != "en":
            return [text]
        word_lemmas = (sorted(get_lemmas(word), key=lambda lemma: (len(lemma), lemma)) for word in text.split())
        return [text, *map(" ".join, islice(product(*word_lemmas), MAX_LEMMA_FORMS))]

    @cached_property
    def _topic_by_lemma(self) -> dict[str, int]:
        """The topic id of each lemma form. An exact spelling takes precedence, and then the tie-breaking order."""
        topic_by_form = {
            form: topic
            for spelling, topic in reversed(self._topic_by_spelling.items())
            for form in self._get_lemma_forms(spelling)
        }
        return topic_by_form | self._topic_by_spelling

    def _find_substring_matches(self, forms: list[str]) -> list[str]:
        """Return the topic spellings that contain, or are contained in, one of `forms`; in English as whole words."""
        separator = " " * (self.language == "en")

        def contains_substring(text: str, substring: str) -> bool:
            return (
                substring in text
                and len(substring) >= MIN_SUBSTRING_FRACTION * len(text)
                and separator + substring + separator in separator + text + separator
            )

        distinct_forms = set(forms)
        return [
            spelling
            for spelling in self._topic_by_spelling
            if any(contains_substring(form, spelling) or contains_substring(spelling, form) for form in distinct_forms)
        ]
