"""Finds topic mentions in a text, by the rule of `tokenization.contains_topic`, without scanning the topic list."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from bench.data.corpus import Language
from bench.data.text.tokenization import get_lemmas, tokenize_words


class Mention(NamedTuple):
    """An occurrence of `topic` at `[start:end]` of the text's `split_units`."""

    end: int
    start: int
    topic: str


def split_units(text: str, language: Language) -> Sequence[str]:
    """Return the lowercased matching units of `text`: its words in English, or its characters in Chinese."""
    return tokenize_words(text, language) if language == "en" else text.lower()


class MentionIndex:
    """A trie over the topics' units. Each node stores the topics that end at it under the key None."""

    def __init__(self, topics: Iterable[str], language: Language) -> None:
        self._language = language
        self._root: dict[str | None, Any] = {}
        for topic in topics:
            node = self._root
            for unit in split_units(topic, language):
                node = node.setdefault(unit, {})
            node.setdefault(None, []).append(topic)

    def find_mentions(self, text: str) -> list[Mention]:
        """Return every topic mention in `text`, sorted by end index."""
        matches: list[Mention] = []
        partial_matches: list[tuple[int, dict[str | None, Any]]] = []
        for end, unit in enumerate(split_units(text, self._language), 1):
            forms = get_lemmas(unit) if self._language == "en" else (unit,)
            partial_matches.append((end - 1, self._root))
            partial_matches = [(start, node[form]) for start, node in partial_matches for form in forms if form in node]
            matches += [Mention(end, start, topic) for start, node in partial_matches for topic in node.get(None, ())]
        return sorted(matches)

    def find_topics(self, text: str) -> tuple[str, ...]:
        """Return the distinct topics that `text` mentions, in the order of `find_mentions`."""
        return tuple(dict.fromkeys(mention.topic for mention in self.find_mentions(text)))
