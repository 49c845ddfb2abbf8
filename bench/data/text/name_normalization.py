"""Unifies names that differ only in letter case, Unicode form or whitespace."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from bench.data.corpus import Dialogue

_TYPOGRAPHY_TABLE = str.maketrans("‘’“”", "''\"\"", "\u00ad\u200b\u2060\ufeff")


def normalize_unicode(text: str) -> str:
    """Return `text` in Unicode NFC, the form with precomposed accents that most programs write."""
    return unicodedata.normalize("NFC", text)


def fold_text(text: str) -> str:
    """Return `text` case-folded, with its Unicode form, quotation marks and whitespace normalized."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold()).translate(
            _TYPOGRAPHY_TABLE
        )
    return " ".join(text.lower().split())


def get_name_key(name: str) -> str:
    """Return the key that all spellings of `name` share: its folded text without trailing punctuation."""
    return fold_text(name).rstrip(".,:;。 ") or name


def build_spelling_map(preferred_names: Iterable[str], other_names: Iterable[str]) -> dict[str, str]:
    """Return a mapping from each non-canonical spelling to the canonical spelling of the same name.

    The canonical spelling is the most frequent in `preferred_names`. Frequency in `other_names` breaks ties.
    """
    preferred_counts, other_counts = Counter(preferred_names), Counter(other_names)
    canonical_by_key: dict[str, str] = {}
    names = sorted(
        preferred_counts | other_counts, key=lambda name: (-preferred_counts[name], -other_counts[name], name)
    )
    return {
        name: canonical
        for name in names
        if (canonical := canonical_by_key.setdefault(get_name_key(name), name)) != name
    }


class NameNormalizer:
    """Maps a name to its spelling in a list of canonical names. A name that matches none is returned unchanged."""

    def __init__(self, names: Iterable[str]) -> None:
        self._canonical_names = dict.fromkeys(names)
        self._canonical_by_key = {get_name_key(name): name for name in reversed(self._canonical_names)}

    def __call__(self, name: str) -> str:
        return name if name in self._canonical_names else self._canonical_by_key.get(get_name_key(name), name)


def normalize_names(
    dialogue: Dialogue, normalize_topic: Callable[[str], str], normalize_speaker: Callable[[str], str] = str
) -> Dialogue:
    """Return `dialogue` with `normalize_speaker` applied to its speakers and `normalize_topic` to its topics.

    The turns' `topics`, `target` and `rejected` are normalized and deduplicated. Their `labels` are unchanged.
    """

    def normalize_topics(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(normalize_topic, names)))

    turns = tuple(
        replace(
            turn,
            speaker=normalize_speaker(turn.speaker),
            topics=normalize_topics(turn.topics),
            target=normalize_topics(turn.target),
            rejected=normalize_topics(turn.rejected),
        )
        for turn in dialogue.turns
    )
    personas: dict[str, tuple[str, ...]] = {}
    for speaker, texts in dialogue.personas.items():
        personas[normalize_speaker(speaker)] = tuple(
            dict.fromkeys(personas.get(normalize_speaker(speaker), ()) + texts)
        )
    return replace(dialogue, turns=turns, personas=personas)
