"""UPCR (Ren et al. 2022): a user's long- and short-term preferences as latent sequences of topics."""

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from bench.data.examples import Example, Query, TrainingData
from bench.metadata import PublishedResult
from bench.model import Topics
from bench.nn.batching import PAD, Batch, Columns, DeduplicatedColumn, Ragged
from bench.nn.decoding import DecoderState, compute_token_losses
from bench.nn.generator import Generator
from bench.nn.trainer import Stage
from bench.nn.vocabulary import SubwordVocabulary
from bench.settings import Range

from .neighbours import count_successors, select_neighbours
from .network import UPCRNetwork
from .reply import UPCRDecoderState, UPCRReplyNetwork
from .settings import UPCRSettings

_METRICS = ("hit@1", "hit@3", "hit@5", "ppl", "bleu-1", "bleu-2", "distinct-1", "distinct-2")


class UPCR(Generator):
    """Infers long- and short-term preferences as topic sequences, then generates or copies the next topic."""

    name = "upcr"
    title = "UPCR"
    group = "main"
    citation = "Ren et al. Variational Reasoning about User Preferences for Conversational Recommendation. SIGIR 2022."
    published = [
        PublishedResult(
            family="tgredial",
            track="target",
            source="PETD, Table 2",
            protocol="Not stated. UPCR's code ranks afresh for each label, is given the true acts, copies from a graph "
            "that holds the test transitions, and replies to the true topics.",
            figures=dict(zip(_METRICS, (0.808, 0.883, 0.907, 41.234, 0.316, 0.200, 0.022, 0.132), strict=True)),
        ),
        PublishedResult(
            family="personachat",
            track="target",
            source="PETD, Table 2",
            protocol="Not stated. PETD's own split, topics and target, which were not released.",
            figures=dict(zip(_METRICS, (0.685, 0.855, 0.865, 26.735, 0.311, 0.216, 0.016, 0.192), strict=True)),
        ),
    ]
    takes_copy_head = True

    Settings = UPCRSettings
    profiles = {
        "cpu": {
            "width": 64,
            "reply_width": 128,
            "heads": 2,
            "text_layers": 1,
            "topic_layers": 1,
            "reply_layers": 1,
            "context_tokens": 40,
            "neighbours": 20,
            "batch_size": 32,
            "reply_batch_size": 32,
            "learning_rate": 6e-3,
            "reply_learning_rate": 4e-3,
            "warmup": 50,
            "patience": 3,
        },
        "quick": {
            "width": 32,
            "reply_width": 64,
            "long_term": 4,
            "short_term": 2,
            "context_tokens": 24,
            "neighbours": 10,
            "learning_rate": 1.5e-2,
            "reply_learning_rate": 1.5e-2,
            "warmup": 10,
            "max_steps": 48,
        },
        "suite": {"width": 16, "reply_width": 32, "long_term": 3, "short_term": 2, "turn_topics": 2},
        "memorising": {"reply_learning_rate": 5e-2},
    }
    search = {"learning_rate": Range(1e-4, 2e-2, log=True), "kl_weight": Range(0.05, 2.0, log=True)}

    network: UPCRNetwork
    replier: UPCRReplyNetwork
    vocabulary: SubwordVocabulary

    def build(self, data: TrainingData) -> nn.Module:
        """Build the vocabulary, the successor counts and the user ids from `data`, and return the topic network."""
        self.vocabulary = SubwordVocabulary(data, self.settings.subwords)
        self.topic_by_token = {token: topic for topic, token in enumerate(self.vocabulary.topic_token.tolist())}
        self.successor_counts = count_successors(data.train.dialogues, len(data.topics))
        user_keys = dict.fromkeys(filter(None, (_get_user_key(example.query) for example in data.train.topic_examples)))
        self.users = {user_key: user_id for user_id, user_key in enumerate(user_keys, 1)}
        return UPCRNetwork(self.settings, len(data.topics), len(self.vocabulary), len(self.users) + 1)

    def encode(self, queries: Sequence[Query]) -> Columns:
        return self._encode_inputs(queries, [None] * len(queries))

    def encode_examples(self, examples: Sequence[Example], data: TrainingData) -> Columns:
        """Return the input columns and the training-only columns.

        `labels` and `dialogue` (the dialogue's last topics) are inputs of the posteriors. `slots` has the policy's
        targets: the labels followed by the stop id.
        """
        settings, train = self.settings, data.train
        count_dialogue_successors = lru_cache(1)(
            lambda dialogue_index: count_successors([train.dialogues[dialogue_index]], len(data.topics))
        )
        queries = [example.query for example in examples]
        return {
            **self._encode_inputs(queries, (count_dialogue_successors(example.dialogue) for example in examples)),
            **self.encode_copy_head_inputs(queries),
            "labels": Ragged(example.labels[: settings.turn_topics] for example in examples),
            "slots": Ragged((*example.labels, self.network.stop_id)[: settings.turn_topics] for example in examples),
            "dialogue": Ragged(train.paths[example.dialogue][-settings.dialogue_topics :] for example in examples),
        }

    def loss(self, batch: Batch) -> Tensor:
        """Return the scalar sum of the network's weighted loss terms."""
        return torch.stack(list(self.network.compute_losses(batch).values())).sum()

    def build_optimizer(self, stage: Stage, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        weight_decay = self.settings.weight_decay
        return torch.optim.Adam(parameters, betas=(0.9, 0.98), eps=1e-9, weight_decay=weight_decay, fused=True)

    def get_learning_rate_factor(self, stage: Stage, step: int, epoch: int) -> float:
        """Return the learning rate multiplier at `step`: linear warm-up, then inverse square root decay."""
        return min(step / self.settings.warmup, math.sqrt(self.settings.warmup / step))

    def build_replier(self, data: TrainingData) -> nn.Module:
        return UPCRReplyNetwork(self.settings, len(self.vocabulary))

    def encode_reply(self, queries: Sequence[Query], topics: Topics) -> Columns:
        """Return token columns for the `context`, the `path` and `reply_topic`, the first of each query's `topics`."""
        vocabulary = self.vocabulary
        return {
            "context": Ragged(vocabulary.encode_contexts(queries, self.settings.context_tokens)),
            "path": Ragged(self._tokenize_topics(self._build_path(query)) for query in queries),
            # The start token replaces the dialogue act of the original implementation.
            "reply_topic": Ragged([vocabulary.start, *self._tokenize_topics(ranking[:1])] for ranking in topics),
        }

    def start(self, batch: Batch) -> DecoderState:
        """Encode `batch` and return the initial decoder state."""
        return UPCRDecoderState(self.replier, batch)

    def compute_reply_loss(self, batch: Batch) -> Tensor:
        """Return the scalar token loss, averaged within each reply and then over replies."""
        reply = batch["reply"]
        return (compute_token_losses(self.start(batch), reply).sum(1) / (reply[:, 1:] >= 0).sum(1)).mean()

    def _encode_inputs(self, queries: Sequence[Query], excluded_counts: Iterable[csr_array | None]) -> Columns:
        """Return the input columns. `excluded_counts` has each query's dialogue counts to subtract, or None."""
        settings = self.settings
        contexts = self.vocabulary.encode_contexts(queries, settings.context_tokens)
        user_ids = ([self.users.get(_get_user_key(query), 0)] for query in queries)
        return {
            "context": Ragged(contexts),
            "context_topics": Ragged([self.topic_by_token.get(token, PAD) for token in row] for row in contexts),
            "path": Ragged(map(self._build_path, queries)),
            "neighbours": Ragged(
                select_neighbours(query, self.successor_counts, settings.neighbours, counts)
                for query, counts in zip(queries, excluded_counts, strict=True)
            ),
            "user": DeduplicatedColumn(user_ids, np.vstack, placeholder=0),
        }

    def _build_path(self, query: Query) -> tuple[int, ...]:
        """Return the last `path_topics` ids of `query.path` followed by `query.target`, with no target marker."""
        return (*query.path, *query.target)[-self.settings.path_topics :]

    def _tokenize_topics(self, topics: Iterable[int]) -> list[int]:
        """Return the concatenated token ids of `topics`."""
        return [token for topic in topics for token in self.vocabulary.topic_token_ids[topic]]


def _get_user_key(query: Query) -> Hashable:
    """Return `query.user` or, if there is no user id, the sorted personas, so that each persona set is one user."""
    return query.user or tuple(sorted(query.personas))
