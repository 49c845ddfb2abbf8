"""The vocabulary of models that encode or generate text without a pretrained tokenizer."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tokenizers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from bench.data.cache import load_cached_value
from bench.data.examples import Query, TrainingData
from bench.data.text.tokenization import PLACEHOLDER
from bench.fingerprint import compute_digest
from bench.nn.pretrained.token_cache import TokenCache

SPACE_MARKER = "▁"
MIN_CACHED_TEXTS = 20_000
"""From this many texts, the merges are cached for all models and seeds. On Chinese, learning them takes minutes."""
_PRE_TOKEN_PATTERN = rf"{SPACE_MARKER}?(\w+|[^\w{SPACE_MARKER}])"


class Vocabulary(Protocol):
    """The tokenizer interface that decoding requires."""

    start: int
    """The id of the start token."""
    end: int
    """The id of the end token."""
    suppressed_token_ids: Sequence[int]
    """The ids of the tokens that decoding never generates."""

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text, without start and end tokens."""

    def decode_tokens(self, ids: Sequence[int]) -> str:
        """Return the text of the token `ids`."""


class SubwordVocabulary:
    """Byte-pair encoding learned on the training split, with byte fallback, so that there is no unknown token.

    Every one-word topic is also a single token, so that a decoder can copy it.
    """

    start, end, separator = 0, 1, 2
    suppressed_token_ids: Sequence[int] = (start, separator)

    def __init__(self, data: TrainingData, max_size: int) -> None:
        """Learn at most `max_size` tokens, then add the topics, placeholders, 256 bytes and three special tokens."""
        is_english = data.language == "en"
        prepend_scheme = "first" if is_english else "never"
        texts = [PLACEHOLDER.sub(" ", text) for text in data.train.texts]
        pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Metaspace(SPACE_MARKER, prepend_scheme),
                pre_tokenizers.Split(Regex(_PRE_TOKEN_PATTERN), "isolated"),
            ]
        )
        train_bpe = partial(_train_bpe, texts, pre_tokenizer, max_size)
        if len(texts) < MIN_CACHED_TEXTS:
            bpe_model = train_bpe()
        else:
            options = compute_digest([texts]), data.language, max_size, tokenizers.__version__
            bpe_model = load_cached_value("subwords", [], Path(__file__), train_bpe, options)
        topic_tokens = [
            SPACE_MARKER + topic if is_english else topic for topic in data.topics if len(topic.split()) == 1
        ]
        placeholders = sorted({match for text in data.train.texts for match in PLACEHOLDER.findall(text)})
        # The special tokens contain a space, so no pre-tokenized text can match them.
        reserved_tokens = ["< start>", "< end>", "< separator>", *(f"<0x{byte:02X}>" for byte in range(256))]
        self.tokens = list(dict.fromkeys([*reserved_tokens, *bpe_model["vocab"], *topic_tokens, *placeholders]))
        token_ids = {token: index for index, token in enumerate(self.tokens)}
        merges = [tuple(pair) for pair in bpe_model["merges"]]
        self.tokenizer = Tokenizer(models.BPE(token_ids, merges, byte_fallback=True, ignore_merges=True))
        self.tokenizer.pre_tokenizer = pre_tokenizer
        self.tokenizer.decoder = decoders.Sequence([decoders.Replace(SPACE_MARKER, " "), decoders.ByteFallback()])
        # Chinese text has no spaces between words, so its topics are matched as substrings.
        self.tokenizer.add_tokens(placeholders if is_english else [*placeholders, *topic_tokens])
        self._cache = TokenCache(self.tokenizer)
        self.topic_token_ids = self.encode_texts(data.topics)
        """The token ids of each topic."""
        self.topic_token = np.array([ids[0] if len(ids) == 1 else -1 for ids in self.topic_token_ids])
        """The single token id of each topic, [topics], or -1 if the topic has several tokens."""

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def token_texts(self) -> list[str]:
        """The text of each token without its space marker, for looking up its word vector."""
        return [token.lstrip(SPACE_MARKER) for token in self.tokens]

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text, without start and end tokens."""
        return self._cache.encode_texts(texts)

    def decode_tokens(self, ids: Sequence[int]) -> str:
        """Return the text of the token `ids`, without leading and trailing whitespace."""
        return self.tokenizer.decode(list(ids)).strip()

    def encode_utterances(self, queries: Sequence[Query]) -> list[list[list[int]]]:
        """Return the token ids of each utterance in each query's history."""
        texts = list({utterance.text for query in queries for utterance in query.history})
        ids_by_text = dict(zip(texts, self.encode_texts(texts), strict=True))
        return [[ids_by_text[utterance.text] for utterance in query.history] for query in queries]

    def encode_contexts(self, queries: Sequence[Query], max_length: int) -> list[list[int]]:
        """Return the last `max_length` token ids of each query's history, with a separator after each utterance.

        An empty history is encoded as one separator.
        """
        histories = (
            [token for ids in row for token in (*ids, self.separator)] for row in self.encode_utterances(queries)
        )
        return [tokens[-max_length:] or [self.separator] for tokens in histories]


def _train_bpe(texts: Sequence[str], pre_tokenizer: Any, max_size: int) -> dict[str, Any]:
    """Return the JSON form of a BPE model of `texts`, which has the keys `vocab` and `merges`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=max_size, min_frequency=3, show_progress=False))
    return json.loads(tokenizer.to_str())["model"]
