"""UPCR's topic network: two latent topic sequences, and the policy that is conditioned on them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from bench.model import Prediction
from bench.nn.batching import PAD, Batch
from bench.nn.copy_head import CopyHead
from bench.nn.functions import compute_masked_average, lookup
from bench.nn.transformer import Memory, TokenEmbedding, Transformer, concatenate_memories

from .settings import UPCRSettings
from .topic_decoder import EPSILON, DecoderSources, TopicDecoder, sample_gumbel_softmax


class SequenceEncoder(nn.Module):
    """A Transformer encoder over an embedding table that may be shared with other modules."""

    def __init__(self, settings: UPCRSettings, embedding: TokenEmbedding, layer_count: int) -> None:
        super().__init__()
        self.embedding = embedding
        self.encoder = Transformer(embedding.weight.shape[1], layer_count, settings.heads, settings.dropout)

    def forward(self, ids: Tensor) -> Memory:
        """Return the states of `ids`, `[batch, length, width]`, with their mask."""
        return Memory(self.encoder(self.embedding(ids), ids >= 0), ids >= 0)

    def encode_mixtures(self, mixtures: Tensor) -> Memory:
        """Return the states, `[batch, length, width]`, of the topic distributions `mixtures`.

        `mixtures` is `[batch, length, topics]`. Each distribution is embedded as the weighted mean of the embeddings.
        """
        vectors = mixtures @ self.embedding.weight[: mixtures.shape[-1]]
        mask = vectors.new_ones(vectors.shape[:2], dtype=torch.bool)
        return Memory(self.encoder(self.embedding.add_position_encoding(vectors)), mask)


class PreferenceNetwork(nn.Module):
    """The encoders and decoders of either the two priors or the two posteriors."""

    def __init__(
        self, settings: UPCRSettings, topic_embedding: TokenEmbedding, user_embedding: TokenEmbedding, topic_count: int
    ) -> None:
        super().__init__()
        self.topics = SequenceEncoder(settings, topic_embedding, settings.topic_layers)
        self.users = SequenceEncoder(settings, user_embedding, settings.topic_layers)
        decoder = _build_decoder(settings)
        self.long_term, self.short_term = (
            TopicDecoder(topic_embedding, decoder, topic_count),
            TopicDecoder(topic_embedding, decoder, topic_count),
        )


class UPCRNetwork(nn.Module):
    """The priors, the posteriors and the policy.

    The policy's output ids are the topics, then `stop_id`, then `unknown_id` for a copied token that is not a topic.
    """

    def __init__(self, settings: UPCRSettings, topic_count: int, vocabulary_size: int, user_count: int) -> None:
        super().__init__()
        self.settings, self.stop_id, self.unknown_id = settings, topic_count, topic_count + 1
        token_embedding, topic_embedding, user_embedding = (
            TokenEmbedding(size, settings.width, settings.dropout)
            for size in (vocabulary_size, topic_count + 1, user_count)
        )
        # Row 0 is for all unseen users. Training never updates it, so it is zero instead of random.
        nn.init.zeros_(user_embedding.weight[0])
        self.context = SequenceEncoder(settings, token_embedding, settings.text_layers)
        self.prior = PreferenceNetwork(settings, topic_embedding, user_embedding, topic_count)
        self.posterior = PreferenceNetwork(settings, topic_embedding, user_embedding, topic_count)
        self.policy = TopicDecoder(topic_embedding, _build_decoder(settings), topic_count + 2)
        self.copy_head = CopyHead(settings.width)

    def forward(self, batch: Batch) -> Prediction:
        """Return the first step's topic log-probabilities, `[batch, topics]`, and the greedily decoded sequence.

        The sequence is `[batch, turn_topics]`, with `PAD` from the first `stop_id` onwards.
        """
        context, path = self.context(batch["context"]), self.prior.topics(batch["path"])
        preferences = list(self.decode_preferences(batch, context, path).values())
        memory, ids = self.build_policy_sources(batch, context, path, [*map(self.prior.topics, preferences)])
        sources = DecoderSources(memory, torch.cat([*preferences, ids], 1), copy_head=self._bind_copy_head(batch))
        sequence, first_distribution = self.policy.decode_greedy(sources, self.settings.turn_topics, self.stop_id + 1)
        stop_mask = (sequence == self.stop_id).cumsum(1) > 0
        return Prediction(first_distribution[:, : self.stop_id].log(), sequence=sequence.masked_fill(stop_mask, PAD))

    def decode_preferences(self, batch: Batch, context: Memory, path: Memory) -> dict[str, Tensor]:
        """Return the topic ids that each enabled prior decodes greedily, `[batch, length]`, by preference name.

        The long-term preference is decoded once per distinct user.
        """
        topics_by_name = {}
        if length := self.settings.short_term:
            topics_by_name["short_term"], _ = self.prior.short_term.decode_greedy(
                _build_short_term_sources(batch, context, path), length, self.stop_id
            )
        if length := self.settings.long_term:
            topics, _ = self.prior.long_term.decode_greedy(
                DecoderSources(self.prior.users(batch["user"])), length, self.stop_id
            )
            topics_by_name["long_term"] = topics[batch["user_index"][:, 0]]
        return topics_by_name

    def build_policy_sources(
        self, batch: Batch, context: Memory, path: Memory, preferences: list[Memory]
    ) -> tuple[Memory, Tensor]:
        """Return the policy's memory and the output id of each position after `preferences`, `[batch, positions]`.

        The memory concatenates `preferences`, `path`, `context` and the encoded neighbours.
        """
        memory = concatenate_memories(*preferences, path, context, self.prior.topics(batch["neighbours"]))
        context_ids = batch["context_topics"].masked_fill(context.mask & (batch["context_topics"] < 0), self.unknown_id)
        return memory, torch.cat([batch["path"], context_ids, batch["neighbours"]], 1)

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted scalar loss terms `policy`, `divergence` and `regulariser`."""
        settings = self.settings
        context, path = self.context(batch["context"]), self.prior.topics(batch["path"])
        divergence = regulariser = context.states.new_zeros((), dtype=torch.float32)
        samples = []
        for prior, prior_rows, posterior, noise in self.sample_preferences(batch, context, path).values():
            log_prior, log_posterior = (prior + EPSILON).log(), (posterior + EPSILON).log()
            log_ratio = log_posterior.detach() - log_prior.index_select(0, prior_rows)
            divergence = divergence + (posterior.detach() * log_ratio).sum(-1).mean()
            penalties = self.compute_regulariser(prior, log_prior)[prior_rows] + self.compute_regulariser(
                posterior, log_posterior
            )
            regulariser = regulariser + penalties.mean()
            samples.append(sample_gumbel_softmax(posterior, noise))
        memory, ids = self.build_policy_sources(
            batch, context, path, [*map(self.prior.topics.encode_mixtures, samples)]
        )
        sources = DecoderSources(memory, ids, torch.cat(samples, 1) if samples else None, self._bind_copy_head(batch))
        targets = batch["slots"]
        distributions = self.policy(lookup(self.policy.embedding.weight, targets[:, :-1]), sources)
        likelihoods = distributions.gather(-1, targets.clamp(min=0).unsqueeze(-1)).squeeze(-1)
        policy_loss = compute_masked_average(-(likelihoods + EPSILON).log(), targets >= 0)
        return {"policy": policy_loss, "divergence": settings.kl_weight * divergence, "regulariser": regulariser}

    def sample_preferences(
        self, batch: Batch, context: Memory, path: Memory
    ) -> dict[str, tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Return `(prior, prior_rows, posterior, noise)` for each enabled preference, by name.

        The `posterior` distributions and their Gumbel `noise` are `[batch, length, topics]`. The `prior` distributions
        are `[rows, length, topics]`, and `prior_rows`, `[batch]`, has each example's row in them.
        """
        user_indices, posterior, samples_by_name = batch["user_index"][:, 0], self.posterior, {}
        if length := self.settings.short_term:
            prior, _ = self.prior.short_term.sample_sequence(_build_short_term_sources(batch, context, path), length)
            labels = batch["labels"]
            memory = concatenate_memories(posterior.topics(batch["path"]), context, posterior.topics(labels))
            # The posterior attends to the labels but cannot copy them.
            ids = torch.cat([batch["path"], batch["context_topics"], torch.full_like(labels, PAD)], 1)
            prior_rows = torch.arange(len(user_indices), device=user_indices.device)
            samples_by_name["short_term"] = (
                prior,
                prior_rows,
                *posterior.short_term.sample_sequence(DecoderSources(memory, ids), length),
            )
        if length := self.settings.long_term:
            prior, _ = self.prior.long_term.sample_sequence(DecoderSources(self.prior.users(batch["user"])), length)
            memory = concatenate_memories(
                posterior.users(batch["user"][user_indices]), posterior.topics(batch["dialogue"])
            )
            samples_by_name["long_term"] = (
                prior,
                user_indices,
                *posterior.long_term.sample_sequence(DecoderSources(memory), length),
            )
        return samples_by_name

    def compute_regulariser(self, distributions: Tensor, log_distributions: Tensor) -> Tensor:
        """Return the weighted total entropy minus the weighted mean KL divergence between different steps, `[rows]`.

        `distributions` and `log_distributions` are `[rows, length, topics]`.
        """
        length = distributions.shape[1]
        entropy = -(distributions * log_distributions).sum((1, 2))
        # The sum of KL(D_t | D_u) over all t and u factorises, so no pairwise tensor is needed.
        divergence_sum = -length * entropy - (distributions.sum(1) * log_distributions.sum(1)).sum(-1)
        diversity = divergence_sum / max(length * (length - 1), 1)
        return self.settings.entropy_weight * entropy - self.settings.diversity_weight * diversity

    def _bind_copy_head(self, batch: Batch) -> Callable[[Tensor, Tensor], Tensor] | None:
        """Return the copy head with its `batch` argument bound, or None if it is disabled."""
        return partial(self.copy_head, batch=batch) if self.copy_head.enabled else None


def _build_decoder(settings: UPCRSettings) -> Transformer:
    return Transformer(
        settings.width, settings.topic_layers, settings.heads, settings.dropout, memory_count=1, causal=True
    )


def _build_short_term_sources(batch: Batch, context: Memory, path: Memory) -> DecoderSources:
    """Return the sources of the short-term prior, which attends to and copies from `path` and `context`."""
    return DecoderSources(concatenate_memories(path, context), torch.cat([batch["path"], batch["context_topics"]], 1))
