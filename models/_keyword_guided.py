"""Tang et al.'s keyword-guided retriever, learning rate schedule and closeness rule, shared by PMI, Kernel and DKRN."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from bench.data.examples import Query, TrainingData
from bench.model import Topics
from bench.nn.batching import Batch, Columns, Ragged
from bench.nn.functions import encode_multi_hot, lookup, masked_mean
from bench.nn.recurrent import Recurrent
from bench.nn.trainer import Stage
from bench.nn.vocabulary import SubwordVocabulary

from ._retrieval import KEYWORD_COUNT, DualEncoder, HierarchicalEncoder, RetrievalSettings, Retriever
from ._routing import build_mask_columns

TANG_CITATION = "Tang, Zhao, Xiong, Liang, Xing and Hu. Target-Guided Open-Domain Conversation. ACL 2019."


class KeywordGuidedSettings(RetrievalSettings):
    reply_batch_size: PositiveInt = 64


class KeywordGuidedDualEncoder(DualEncoder):
    """Scores a reply as v · [r1 ⊙ h; r2 ⊙ k] + b, computed as (v ⊙ [h; k]) · [r1; r2].

    h encodes the history, k the keywords, and r1 and r2 the reply. The bias b affects the loss, but no ranking.
    """

    topic_tokens: Tensor

    def __init__(self, settings: KeywordGuidedSettings, word_embeddings: nn.Parameter, topic_tokens: Tensor) -> None:
        """`topic_tokens` holds the padded token ids of each topic, [topics, length]."""
        super().__init__()
        width, hidden = settings.width, settings.hidden
        self.word_embeddings = word_embeddings
        self.register_buffer("topic_tokens", topic_tokens, persistent=False)
        self.dropout = nn.Dropout(settings.dropout)
        self.history_encoder = HierarchicalEncoder(settings, bidirectional=True)
        self.keyword_projection = nn.Linear(width, 2 * hidden)
        self.reply_encoders = nn.ModuleList(Recurrent(width, hidden, bidirectional=True) for _ in range(2))
        # A product of three small random factors has vanishing gradients, so v is initialized to a constant.
        # b is initialized to the log-odds that a candidate is the reference reply.
        self.weight = nn.Parameter(torch.full((4 * hidden,), 4 / hidden**0.5))
        self.bias = nn.Parameter(torch.tensor(-math.log(settings.candidates - 1)))

    def embed_contexts(self, batch: Batch) -> Tensor:
        """Return v ⊙ [h; k] for each query, [batch, 4 * hidden]."""
        reply_topics = batch["reply_topics"]
        tokens = self.topic_tokens[reply_topics].masked_fill((reply_topics < 0).unsqueeze(-1), -1)
        keyword_vectors = self.keyword_projection(masked_mean(lookup(self.word_embeddings, tokens), tokens >= 0).sum(1))
        return self.weight * torch.cat([self.history_encoder(self.word_embeddings, batch), keyword_vectors], -1)

    def embed_replies(self, batch: Batch) -> Tensor:
        """Return [r1; r2] for each candidate reply, [batch, 4 * hidden]."""
        tokens = batch["candidate"]
        embeddings = self.dropout(lookup(self.word_embeddings, tokens))
        return torch.cat([encoder(embeddings, tokens >= 0)[1] for encoder in self.reply_encoders], -1)

    def compute_loss(self, scores: Tensor) -> Tensor:
        """Return the mean binary cross-entropy of `scores`, [batch, candidates], whose column 0 is the positive."""
        is_positive = torch.arange(scores.shape[1], device=scores.device) == 0
        return functional.binary_cross_entropy_with_logits(scores + self.bias, is_positive.float().expand_as(scores))


class KeywordGuidedRetriever(Retriever):
    """Base class of PMI, Kernel and DKRN. A subclass supplies the topic predictor."""

    Settings: ClassVar[type[KeywordGuidedSettings]] = KeywordGuidedSettings
    profiles = {"cpu": {"reply_learning_rate": 3e-3}}

    def get_learning_rate_factor(self, stage: Stage, step: int, epoch: int) -> float:
        """Return the learning rate factor: inverse-time decay up to step 16,000 in the topic stage, otherwise 1."""
        return 1 / (1 + 0.8 * min(step, 16_000) / 1600) if stage.name == "topic" else 1.0

    def encode(self, queries: Sequence[Query]) -> Columns:
        """Return the columns `current`, `target` and `never_masked` for `queries`."""
        current_topics = Ragged(query.current for query in queries)
        return {"current": current_topics, **build_mask_columns(queries, self.settings.copy_head)}

    def build_replier(self, data: TrainingData) -> DualEncoder:
        """Learn `self.vocabulary` from `data`, and return the untrained dual encoder."""
        self.vocabulary = SubwordVocabulary(data, self.settings.subwords)
        word_embeddings = self.build_embeddings(data, self.vocabulary.token_texts)
        return KeywordGuidedDualEncoder(
            self.settings, word_embeddings, self.tokenize_texts(data.topics).to_padded_tensor()
        )

    def encode_reply(self, queries: Sequence[Query], topics: Topics) -> Columns:
        """Return the columns of each query's first `KEYWORD_COUNT` `topics` and of its last utterances."""
        return {
            "reply_topics": Ragged(ranking[:KEYWORD_COUNT] for ranking in topics),
            "utterances": self.encode_utterances(queries, self.settings.history),
        }

    def encode_candidates(self, texts: Sequence[str]) -> Columns:
        """Return the column `candidate`, which holds the token ids of `texts`."""
        return {"candidate": self.tokenize_texts(texts)}


def has_targets(data: TrainingData) -> bool:
    """Return whether any training example in `data` has a target."""
    return any(example.query.target for example in data.train.examples)


def compute_closeness_mask(topic_embeddings: Tensor, batch: Batch) -> Tensor:
    """Return the mask of the topics that the closeness rule allows, [batch, topics].

    A topic is allowed if it is in `never_masked`, or if its cosine similarity to the target exceeds that of every
    current topic (0 if there is none). A query without a target allows all topics.
    """
    current_topics, target = batch["current"], batch["target"]
    unit_vectors = functional.normalize(topic_embeddings, dim=-1)
    similarity = (lookup(unit_vectors, target) @ unit_vectors.T).masked_fill((target < 0).unsqueeze(-1), -1).amax(1)
    threshold = (
        similarity.gather(1, current_topics.clamp(min=0)).masked_fill(current_topics < 0, -1).amax(1, keepdim=True)
    )
    is_closer = similarity > threshold * (current_topics >= 0).any(1, keepdim=True)
    return (
        is_closer | encode_multi_hot(batch["never_masked"], len(topic_embeddings)) | (target < 0).all(1, keepdim=True)
    )
