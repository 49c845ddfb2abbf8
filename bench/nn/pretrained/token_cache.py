"""A cache of token ids. An utterance occurs in the history of several queries, and reliance repeats each query."""

from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer

MAX_CACHED_TEXTS = 100_000


class TokenCache:
    """Memoizes `tokenizer` by text. The entries are cleared above `MAX_CACHED_TEXTS`, and are not pickled."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.ids_by_text: dict[str, list[int]] = {}

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return a new list of token ids for each text, without the special tokens that the tokenizer would add."""
        if len(self.ids_by_text) > MAX_CACHED_TEXTS:
            self.ids_by_text = {}
        if uncached_texts := [text for text in dict.fromkeys(texts) if text not in self.ids_by_text]:
            encodings = self.tokenizer.encode_batch_fast(uncached_texts, add_special_tokens=False)
            self.ids_by_text.update(zip(uncached_texts, (encoding.ids for encoding in encodings), strict=True))
        return [self.ids_by_text[text].copy() for text in texts]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"ids_by_text": {}}
