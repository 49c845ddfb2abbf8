"""Converts Chinese text between simplified and traditional script, to match the script of a corpus."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache

from bench.data.corpus import Language


class ScriptConverter:
    """Maps a text to the script in which it is most probable under the character frequencies of training texts."""

    def __init__(self, train_texts: Iterable[str], language: Language) -> None:
        self._character_counts = Counter("".join(train_texts) if language == "zh" else "")

    def __call__(self, text: str) -> str:
        if text.isascii() or not self._character_counts:
            return text
        candidates = [text, *(convert(text) for convert in _load_converters())]
        return max(candidates, key=lambda candidate: sum(math.log1p(self._character_counts[c]) for c in candidate))


@cache
def _load_converters() -> list[Callable[[str], str]]:
    from opencc import OpenCC

    return [OpenCC(name).convert for name in ("t2s", "s2t")]
