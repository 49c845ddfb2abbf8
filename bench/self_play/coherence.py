"""The frozen sentence encoder that scores coherence and measures the similarity between a topic and the target."""

import zlib
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bench.data.corpus import Dialogue, Language
from bench.data.text.text_normalization import normalize_text
from bench.data.text.tokenization import tokenize_words

COHERENCE_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
WIDTH, MAX_TOKENS, BATCH_SIZE = 384, 128, 64


class CoherenceScorer:
    """Scores the coherence of two texts as the cosine similarity of their sentence embeddings.

    A pretrained encoder is uninformative on synthetic text, which is instead embedded as a sum of fixed random word
    vectors. torch is imported lazily, since the report imports the tasks and must start without it.
    """

    def __init__(self, language: Language, synthetic: bool, device: str) -> None:
        from bench.nn.pretrained.hub import PretrainedRevision

        self.language, self.device = language, device
        self.revision = None if synthetic else PretrainedRevision.resolve_revision(COHERENCE_ENCODER)

    def embed_texts(self, texts: Sequence[str], use_cache: bool = False) -> np.ndarray:
        """Return unit-norm embeddings, [texts, WIDTH], with a zero vector for an empty text.

        If `use_cache` is true, the embeddings are cached on disk and shared between runs.
        """
        from bench.nn.pretrained.embedding_cache import load_or_compute_array

        texts = [normalize_text(text, self.language).strip() for text in texts]
        unique_texts = sorted(set(texts), key=lambda text: (len(text), text))
        if use_cache and self.revision:
            key, shape = (self.revision, self.device, unique_texts), (len(unique_texts), WIDTH)
            vectors = load_or_compute_array(
                key, Path(__file__), shape, np.float32, lambda: self._iter_embeddings(unique_texts)
            )
        else:
            vectors = np.concatenate([np.zeros((0, WIDTH), np.float32), *self._iter_embeddings(unique_texts)])
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-9)
        row_by_text = {text: row for row, text in enumerate(unique_texts)}
        return vectors[[row_by_text[text] for text in texts]] * np.array([bool(text) for text in texts], bool)[:, None]

    def score_pairs(self, pairs: Sequence[tuple[str, str]], use_cache: bool = False) -> np.ndarray:
        """Return the cosine similarity of the two texts of each pair, [pairs]."""
        vectors = self.embed_texts([text for pair in pairs for text in pair], use_cache)
        return (vectors[::2] * vectors[1::2]).sum(1)

    def compute_median_coherence(self, dialogues: Sequence[Dialogue]) -> float:
        """Return the median coherence between each reference reply in `dialogues` and its previous turn."""
        pairs = [
            (previous_turn.text, turn.text)
            for dialogue in dialogues
            for previous_turn, turn in zip(dialogue.turns, dialogue.turns[1:], strict=False)
            if turn.is_reply
        ]
        return float(np.median(self.score_pairs(pairs, use_cache=True)))

    def _iter_embeddings(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        """Yield the unnormalized embeddings of each batch of `texts`, [batch, WIDTH]."""
        from bench.nn.functions import masked_mean

        for start in range(0, len(texts), BATCH_SIZE):
            batch = list(texts[start : start + BATCH_SIZE])
            if self.revision is None:
                vectors = [
                    sum(map(_get_random_vector, tokenize_words(text, self.language)), np.zeros(WIDTH)) for text in batch
                ]
                yield np.array(vectors, np.float32)
                continue
            tokenizer, network = self._tokenizer_and_network
            inputs = tokenizer(batch, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
            states = network(**inputs.to(self.device)).last_hidden_state
            yield masked_mean(states, inputs["attention_mask"].bool()).cpu().numpy()

    @cached_property
    def _tokenizer_and_network(self) -> tuple[Any, Any]:
        from transformers import AutoModel, AutoTokenizer

        assert self.revision
        network = self.revision.load_component(AutoModel, dtype="float32").requires_grad_(False)
        return self.revision.load_component(AutoTokenizer), network.to(self.device).eval()


@cache
def _get_random_vector(word: str) -> np.ndarray:
    """Return a standard normal vector, [WIDTH], seeded with the CRC-32 of `word`."""
    return np.random.default_rng(zlib.crc32(word.encode(errors="replace"))).standard_normal(WIDTH)
