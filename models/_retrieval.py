"""The base class of models that reply by retrieval, and their shared text encoders."""

import random
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from bench.data.examples import Example, Query, TrainingData
from bench.model import Topics
from bench.nn.batching import Batch, Columns, DeduplicatedColumn, Ragged
from bench.nn.functions import lookup
from bench.nn.recurrent import Recurrent
from bench.nn.reply_model import ReplyModel, ReplySettings
from bench.nn.vocabulary import SubwordVocabulary

KEYWORD_COUNT = 3
"""Number of top-ranked predicted topics that a retriever is conditioned on."""
WORD_EMBEDDING_STD = 0.4
"""Standard deviation of GloVe's components, for which these methods' learning rates were chosen."""


class RetrievalSettings(ReplySettings):
    width: PositiveInt = 200
    """Width of the word and topic embeddings."""
    hidden: PositiveInt = 200
    """Hidden size of one direction of a GRU."""
    utterance_tokens: PositiveInt = 30
    """Maximum number of tokens per utterance or candidate reply."""
    candidates: int = Field(20, ge=2)
    """Number of candidates per training example: the reference reply and its in-batch negatives."""
    pool: PositiveInt = 200_000
    """Maximum number of distinct training replies in the retrieval pool. The most frequent are selected."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout probability on the word embeddings of text."""


class DualEncoder(nn.Module):
    """Scores a reply as the dot product of a context vector and a reply vector, so the pool is encoded only once."""

    pool_vectors: Tensor
    """The reply vectors of the retrieval pool, [pool, dimension]."""

    @abstractmethod
    def embed_contexts(self, batch: Batch) -> Tensor:
        """Return the context vectors, [batch, dimension], for a `batch` of `encode_reply` columns."""

    @abstractmethod
    def embed_replies(self, batch: Batch) -> Tensor:
        """Return the reply vectors, [batch, dimension], for a `batch` of `encode_candidates` columns."""

    @abstractmethod
    def compute_loss(self, scores: Tensor) -> Tensor:
        """Return the scalar loss for `scores`, [batch, candidates], whose column 0 is the reference reply."""


class Retriever(ReplyModel):
    """Base class of models that select their reply from a pool of training replies."""

    Settings: ClassVar[type[RetrievalSettings]] = RetrievalSettings
    profiles = {
        "cpu": {"width": 64, "hidden": 64, "utterance_tokens": 24, "reply_batch_size": 32},
        "quick": {"width": 32, "hidden": 32, "utterance_tokens": 16},
        "suite": {"width": 16, "hidden": 8, "utterance_tokens": 12},
    }

    replier: DualEncoder
    vocabulary: SubwordVocabulary

    @abstractmethod
    def encode_candidates(self, texts: Sequence[str]) -> Columns:
        """Return the input columns of `DualEncoder.embed_replies` for the candidate replies `texts`."""

    def build_embeddings(self, data: TrainingData, words: Sequence[str]) -> nn.Parameter:
        """Return trainable embeddings of `words`, [words, width]: pretrained vectors scaled to `WORD_EMBEDDING_STD`."""
        width = self.settings.width
        return nn.Parameter(
            self.load_pretrained_encoder(data).embed_words(words, width) * WORD_EMBEDDING_STD * width**0.5
        )

    def tokenize_texts(self, texts: Sequence[str]) -> Ragged:
        """Return the token ids of each of `texts`, truncated to `settings.utterance_tokens`."""
        return Ragged(token_ids[: self.settings.utterance_tokens] for token_ids in self.vocabulary.encode_texts(texts))

    def encode_utterances(self, queries: Sequence[Query], utterance_count: int) -> DeduplicatedColumn:
        """Return a deduplicated column with the token ids of each query's last `utterance_count` utterances."""
        return DeduplicatedColumn(
            ([utterance.text for utterance in query.history[-utterance_count:]] for query in queries),
            self.tokenize_texts,
            "",
        )

    def select_training_topics(self, labels: Sequence[int], predicted: Sequence[int]) -> Sequence[int]:
        """Return `predicted`: these retrievers are trained on the predicted topics, not on `labels`."""
        return predicted

    def encode_references(self, examples: Sequence[Example], data: TrainingData) -> Columns:
        """Return the candidate columns of the reference replies of `examples`."""
        return self.encode_candidates([example.reply or "" for example in examples])

    def encode_validation_examples(self, examples: Sequence[Example], data: TrainingData) -> Columns:
        """Return the validation columns of `examples`, shuffled with a fixed seed."""
        # Validation batches are sequential, so without shuffling a reply's negatives would come from the same dialogue.
        return super().encode_validation_examples(random.Random(0).sample(examples, len(examples)), data)

    def compute_reply_loss(self, batch: Batch) -> Tensor:
        """Return the dual encoder's scalar loss on `batch`, with in-batch negatives."""
        return self.replier.compute_loss(self._score_with_negatives(batch))

    def validate_replies(self, columns: Columns) -> float:
        """Return the mean reciprocal rank of the reference replies. A tied negative ranks above the reference."""
        score_batches = map(self._score_with_negatives, self.iter_batches(columns))
        ranks = [rank for scores in score_batches for rank in (scores >= scores[:, :1]).sum(1).tolist()]
        return sum(1 / max(rank, 1) for rank in ranks) / max(len(ranks), 1)

    def train_replier(self, data: TrainingData) -> None:
        """Train the dual encoder, then select and encode the retrieval pool."""
        super().train_replier(data)
        reply_counts = Counter(example.reply or "" for example in data.train.reply_examples)
        self.pool_texts = sorted((text for text, _ in reply_counts.most_common(self.settings.pool)), key=len)
        self.replier.register_buffer("pool_vectors", self._compute_reply_vectors(self.pool_texts), persistent=False)
        self._candidate_cache: dict[str, np.ndarray] = {}

    def generate(self, queries: Sequence[Query], topics: Topics) -> list[str]:
        """Return the highest-scoring reply of the pool for each of `queries`."""
        best_indices = (self._compute_context_vectors(queries, topics) @ self.replier.pool_vectors.T).argmax(1)
        return [self.pool_texts[index] for index in best_indices.tolist()]

    def score_replies(
        self, queries: Sequence[Query], topics: Topics, candidates: Sequence[Sequence[str]]
    ) -> np.ndarray:
        """Return the score of each query's `candidates`, [queries, candidates]."""
        # Reply vectors are cached: a text is a candidate for about 20 queries, and its vector depends on the text only.
        if uncached_texts := sorted({text for row in candidates for text in row if text not in self._candidate_cache}):
            uncached_texts.sort(key=len)
            self._candidate_cache.update(
                zip(uncached_texts, self._compute_reply_vectors(uncached_texts).cpu().numpy(), strict=True)
            )
        reply_vectors = np.array([[self._candidate_cache[text] for text in row] for row in candidates])
        return np.einsum("qd,qcd->qc", self._compute_context_vectors(queries, topics).cpu().numpy(), reply_vectors)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, with an empty candidate cache."""
        return super().__getstate__() | {"_candidate_cache": {}}

    def _score_with_negatives(self, batch: Batch) -> Tensor:
        """Return the scores of each example's reference reply (column 0) and negatives, [batch, candidates].

        The negatives are the next replies in `batch`, cyclically. A batch is a random sample, so they are random
        negatives that need no additional encoding.
        """
        scores = (self.replier.embed_contexts(batch) @ self.replier.embed_replies(batch).T).float()
        row_indices = torch.arange(len(scores), device=scores.device)
        return scores.gather(1, (row_indices.unsqueeze(1) + row_indices[: self.settings.candidates]) % len(scores))

    @torch.no_grad()
    def _compute_context_vectors(self, queries: Sequence[Query], topics: Topics) -> Tensor:
        """Return the context vectors of `queries` conditioned on `topics`, [queries, dimension]."""
        return torch.cat(
            [self.replier.embed_contexts(batch) for batch in self.iter_batches(self.encode_reply(queries, topics))]
        )

    @torch.no_grad()
    def _compute_reply_vectors(self, texts: Sequence[str]) -> Tensor:
        """Return the reply vectors of `texts`, [texts, dimension]."""
        return torch.cat(
            [self.replier.embed_replies(batch) for batch in self.iter_batches(self.encode_candidates(texts))]
        )


class HierarchicalEncoder(nn.Module):
    """A GRU over each utterance's tokens, followed by a GRU over the utterance vectors."""

    def __init__(self, settings: RetrievalSettings, bidirectional: bool) -> None:
        """`bidirectional` applies to the token-level GRU only."""
        super().__init__()
        width = settings.hidden * (1 + bidirectional)
        self.dropout = nn.Dropout(settings.dropout)
        self.token_gru = Recurrent(settings.width, settings.hidden, bidirectional=bidirectional)
        self.utterance_gru = Recurrent(width, width)

    def forward(self, word_embeddings: Tensor, batch: Batch) -> Tensor:
        """Return the history vectors, [batch, hidden], or [batch, 2 * hidden] if the encoder is bidirectional.

        `batch` must contain the column `utterances`, as `Retriever.encode_utterances` returns it.
        """
        tokens, utterance_indices = batch["utterances"], batch["utterances_index"]
        utterance_vectors = self.token_gru(self.dropout(lookup(word_embeddings, tokens)), tokens >= 0)[1]
        return self.utterance_gru(lookup(utterance_vectors, utterance_indices), utterance_indices >= 0)[1]
