"""MGCG, as simplified by the authors of TG-ReDial for use as a baseline."""

from collections.abc import Sequence
from itertools import chain

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import nn

from bench.data.examples import Query, TrainingData
from bench.metadata import ModelMetadata, PublishedResult
from bench.model import Topics
from bench.nn.batching import Batch, Columns, DeduplicatedColumn, Ragged
from bench.nn.decoding import DecoderState
from bench.nn.generator import Generator
from bench.nn.trainer import Stage
from bench.nn.vocabulary import SubwordVocabulary
from bench.settings import Range

from .._latent_topic_selection import LatentTopicSettings
from .network import ProfileColumn, TargetSuffix, TopicNetwork
from .reply import ReplyNetwork

PER_LABEL_PROTOCOL = "The full training split, with one example for each label."


class MGCGSettings(LatentTopicSettings):
    width: PositiveInt = 300
    context_tokens: PositiveInt = 128
    weight_decay: NonNegativeFloat = 0.01
    dropout: float = Field(0.0, ge=0, lt=1)


class MGCG(Generator):
    """Three LSTMs read the conversation, the topic path and the profile, each followed by the target."""

    name = "mgcg"
    title = "MGCG"
    group = "other"
    citation = (
        "Liu et al. Towards Conversational Recommendation over Multi-Type Dialogs. ACL 2020. "
        "As simplified by Zhou et al., Towards Topic-Guided Conversational Recommender System, COLING 2020."
    )
    published = (
        PublishedResult(
            family="tgredial",
            track="target",
            source="Zhou et al. 2020, Table 3",
            protocol=PER_LABEL_PROTOCOL,
            figures={"hit@1": 0.6098, "hit@3": 0.8128, "hit@5": 0.8294},
        ),
        PublishedResult(
            family="tgredial",
            track="target",
            source="SGTA, Tables 1 and 2",
            protocol=f"{PER_LABEL_PROTOCOL} No code was released. "
            "Metrics follow TG-CRS, whose BLEU-2 counts bigrams alone. Perplexity's unit is not stated.",
            figures={"hit@1": 0.5861, "hit@3": 0.7528, "hit@5": 0.8094}
            | {"ppl": 12.386, "bleu-1": 0.256, "bleu-2-only": 0.061, "distinct-1": 0.012, "distinct-2": 0.041},
        ),
        PublishedResult(
            family="tgredial",
            track="no-target",
            source="SGTA, Table 1",
            protocol=f"{PER_LABEL_PROTOCOL} No code was released.",
            figures={"hit@1": 0.3157, "hit@3": 0.4386, "hit@5": 0.4483},
        ),
    )
    takes_copy_head = True

    Settings = MGCGSettings
    profiles = {
        "cpu": {
            "width": 128,
            "context_tokens": 32,
            "learning_rate": 5e-3,
            "dropout": 0.2,
            "reply_learning_rate": 4e-3,
        },
        "quick": {
            "width": 64,
            "context_tokens": 16,
            "learning_rate": 2e-2,
            "max_steps": 50,
            "reply_learning_rate": 1e-2,
        },
        "suite": {"width": 24, "subwords": 300},
        "memorising": {"width": 48, "candidates": 1, "reply_learning_rate": 1e-2},
    }
    search = {"learning_rate": Range(1e-4, 2e-2, log=True), "dropout": Range(0.0, 0.5)}
    by_length = ("conversation", "path")

    network: TopicNetwork
    vocabulary: SubwordVocabulary

    @classmethod
    def build_metadata(cls, task: str = "topic") -> ModelMetadata:
        """Return the metadata, tagged `reconstructed` only if `task` is `reply`: the topic model has released code."""
        return super().build_metadata(task).model_copy(update={"marks": ["reconstructed"] if task == "reply" else []})

    def build(self, data: TrainingData) -> nn.Module:
        """Train the subword vocabulary and return the topic network, initialised from pretrained word vectors."""
        self.vocabulary = SubwordVocabulary(data, self.settings.subwords)
        word_vectors = self.load_pretrained_encoder(data).embed_words(self.vocabulary.token_texts, self.settings.width)
        return TopicNetwork(word_vectors, len(data.topics), self.settings.dropout)

    def encode(self, queries: Sequence[Query]) -> Columns:
        """Return the `conversation`, `path` and `profile` token columns. Each input ends with the target, if any."""
        vocabulary = self.vocabulary
        conversations, paths, profiles = [], [], []
        for query, utterances in zip(queries, vocabulary.encode_utterances(queries), strict=True):
            target = [token for topic in query.target for token in vocabulary.topic_token_ids[topic]]
            suffix = (*target, vocabulary.separator) if target else ()
            path = [
                token for topic in query.path for token in (*vocabulary.topic_token_ids[topic], vocabulary.separator)
            ]
            conversations.append(self._build_input(list(chain.from_iterable(utterances)), suffix))
            paths.append(self._build_input(path[:-1], suffix))
            profiles.append([(sentence, suffix) for sentence in query.personas])
        return {
            "conversation": Ragged(conversations),
            "path": Ragged(paths),
            "profile": DeduplicatedColumn(
                profiles, lambda pairs: ProfileColumn(pairs, self._tokenize_sentences), ("", ())
            ),
        }

    def _build_input(self, tokens: list[int], suffix: TargetSuffix = ()) -> list[int]:
        """Return the start token, `tokens`, a separator and `suffix`.

        `tokens` is truncated from the left for a total of `context_tokens`. Special tokens and `suffix` are never cut.
        """
        max_length = self.settings.context_tokens - 2 - len(suffix)
        return [self.vocabulary.start, *tokens[max(len(tokens) - max_length, 0) :], self.vocabulary.separator, *suffix]

    def _tokenize_sentences(self, texts: list[str]) -> list[list[int]]:
        """Return the token ids of each of `texts`, between a start token and a separator."""
        return [self._build_input(tokens) for tokens in self.vocabulary.encode_texts(texts)]

    def build_optimizer(self, stage: Stage, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, weight_decay=self.settings.weight_decay, fused=True)

    def build_replier(self, data: TrainingData) -> nn.Module:
        """Return the reply network, initialised from the topic network's token embeddings."""
        return ReplyNetwork(self.vocabulary, self.network.embedding.weight.detach().cpu(), self.settings.dropout)

    def encode_reply(self, queries: Sequence[Query], topics: Topics) -> Columns:
        """Return the `context` tokens of `queries`, and the top-ranked `topics` as `candidates`."""
        context = Ragged(self.vocabulary.encode_contexts(queries, self.settings.context_tokens))
        return {
            "context": context,
            "candidates": Ragged(ranked_topics[: self.settings.candidates] for ranked_topics in topics),
        }

    def start(self, batch: Batch) -> DecoderState:
        """Encode `batch` and return the initial decoder state."""
        return self.replier(batch)
