"""Latent selection among the predicted topics, with a prior and a posterior distribution (Lian et al. 2019)."""

import math

import torch
from pydantic import Field
from torch import Tensor, nn

from bench.model import REPLY_TOPIC_COUNT
from bench.nn.batching import Batch, Ragged
from bench.nn.functions import MASKED_LOGIT, compute_masked_average, lookup, masked_mean
from bench.nn.generator import GeneratorSettings
from bench.nn.vocabulary import SubwordVocabulary


class LatentTopicSettings(GeneratorSettings):
    candidates: int = Field(REPLY_TOPIC_COUNT, ge=1, le=REPLY_TOPIC_COUNT)
    """Number of top-ranked predicted topics that the generator selects from."""


class LatentTopicSelector(nn.Module):
    """Computes a distribution over the topics in the batch's `candidates` column.

    A topic's vector is the mean of its tokens' rows in the decoder's embedding table.
    """

    topic_tokens: Tensor

    def __init__(
        self,
        vocabulary: SubwordVocabulary,
        embedding_table: Tensor,
        query_width: int,
        reply_width: int,
        bow_from_mixture: bool,
    ) -> None:
        """Create the prior, posterior and bag-of-words layers for `embedding_table`, [vocabulary, width].

        If `bow_from_mixture` is true, one bag of words is predicted from the weighted sum of the candidates.
        Otherwise one is predicted from each candidate.
        """
        super().__init__()
        vocabulary_size, width = embedding_table.shape
        self.bow_from_mixture, self.scale = bow_from_mixture, math.sqrt(width)
        self.register_buffer("topic_tokens", Ragged(vocabulary.topic_token_ids).to_padded_tensor(), persistent=False)
        self.prior = nn.Linear(query_width, width, bias=False)
        self.posterior = nn.Linear(query_width + reply_width, width, bias=False)
        self.bag_of_words_layer = nn.Linear(width, vocabulary_size)

    def forward(
        self, embedding_table: Tensor, batch: Batch, query_vector: Tensor, reply_vector: Tensor | None
    ) -> tuple[Tensor, Tensor | float]:
        """Return the weighted sum of the candidates' vectors, [batch, width], and the KL plus bag-of-words loss.

        `query_vector` is [batch, query_width]. `reply_vector`, [batch, reply_width], encodes the reference reply, so
        it is passed in training only. If it is None, the weights come from the prior and the loss is 0.
        """
        mask, tokens = batch["candidates"] >= 0, self.topic_tokens[batch["candidates"]]
        topic_vectors = masked_mean(lookup(embedding_table, tokens), tokens >= 0) * mask.unsqueeze(-1)

        def compute_log_weights(attention_query: Tensor) -> Tensor:
            """Return each candidate's log-probability, [batch, candidates], for `attention_query`, [batch, width]."""
            return (
                (topic_vectors * attention_query.unsqueeze(1))
                .sum(-1)
                .float()
                .masked_fill(~mask, MASKED_LOGIT)
                .log_softmax(-1)
            )

        log_prior = compute_log_weights(self.prior(query_vector))
        log_weights = (
            log_prior
            if reply_vector is None
            else compute_log_weights(self.posterior(torch.cat([query_vector, reply_vector], -1)))
        )
        weights = log_weights.exp().unsqueeze(-1)
        mixture = (weights * topic_vectors).sum(1) * self.scale
        if reply_vector is None:
            return mixture, 0.0
        # The KL term trains the prior only. Without `detach`, the posterior would collapse and ignore `reply_vector`.
        divergence = nn.functional.kl_div(log_prior, log_weights.detach(), reduction="batchmean", log_target=True)
        reply_tokens = batch["reply"][:, 1:]
        if self.bow_from_mixture:
            losses = self._compute_token_losses(mixture.unsqueeze(1), reply_tokens)
        else:
            losses = weights * self._compute_token_losses(topic_vectors * self.scale, reply_tokens)
        return mixture, divergence + compute_masked_average(losses.sum(1), reply_tokens >= 0)

    def _compute_token_losses(self, vectors: Tensor, tokens: Tensor) -> Tensor:
        """Return -log p of each of `tokens` under the bag of words of each of `vectors`, [batch, vectors, tokens]."""
        return (
            -self.bag_of_words_layer(vectors)
            .float()
            .log_softmax(-1)
            .take_along_dim(tokens.clamp(min=0).unsqueeze(1), -1)
        )
