"""Autoregressive decoding. The same decoder state serves teacher forcing and token-by-token greedy search."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import final

import torch
from torch import Tensor

from bench.nn.functions import MASKED_LOGIT
from bench.nn.key_value_cache import KeyValueCache, StaticCache
from bench.nn.output_layer import OutputLayer
from bench.nn.transformer import Memory, TokenEmbedding, Transformer

CHUNK_LENGTH = 12
"""Tokens per chunk when computing perplexity on a CPU. Finished references are dropped between chunks."""
MAX_ACTIVE_FRACTION = 0.8
"""Finished rows are dropped only if at most this fraction of rows is active, since dropping copies the active rows."""


class DecoderState(ABC):
    """The incremental decoder state of one batch of replies. It retains the effect of all tokens consumed so far."""

    extra_loss: Tensor | float = 0.0
    """An auxiliary loss that training adds to the mean token loss."""

    @abstractmethod
    def consume_tokens(self, tokens: Tensor) -> Tensor:
        """Consume `tokens` [batch, length] and return the hidden state after each, [batch, length, width]."""

    @abstractmethod
    def compute_logits(self, states: Tensor) -> Tensor:
        """Return the unnormalized log-probabilities of the next token, [batch, length, vocabulary]."""

    def compute_losses(self, states: Tensor, targets: Tensor) -> Tensor:
        """Return the negative log-likelihood of `targets`, [batch, length]. It is undefined where `targets < 0`."""
        return (
            -self.compute_logits(states)
            .float()
            .log_softmax(-1)
            .gather(-1, targets.clamp(min=0).unsqueeze(-1))
            .squeeze(-1)
        )

    def select_rows(self, rows: Tensor) -> bool:
        """Restrict the batch to the indices `rows` and return True, or return False if that is not supported.

        It is called after `consume_tokens`. An override must index every per-row tensor of the decoder state.
        """
        return False

    def make_static(self, step_count: int) -> list[Tensor]:
        """Prepare for `step_count` more one-token steps that update all state in place, as a CUDA graph requires.

        Return the tensors that must be restored to repeat a step, or an empty list if this is not supported.
        It is called after `consume_tokens`.
        """
        return []


class TransformerDecoderState(DecoderState):
    """The state of a causal Transformer that attends to `memories`. The output layer is tied to `embedding`."""

    def __init__(self, embedding: TokenEmbedding, decoder: Transformer, memories: Sequence[Memory]) -> None:
        self.embedding, self.decoder, self.memories = embedding, decoder, memories
        self.cache: KeyValueCache = {}
        self.position: int | Tensor = 0

    def consume_tokens(self, tokens: Tensor) -> Tensor:
        """Consume `tokens` [batch, length] and return the decoder's outputs, [batch, length, width]."""
        states = self.decoder(self.embedding(tokens, self.position), memories=self.memories, cache=self.cache)
        self.position += tokens.shape[1]
        return states

    def make_static(self, step_count: int) -> list[Tensor]:
        # An override of `consume_tokens` may have state of its own.
        if type(self).consume_tokens is not TransformerDecoderState.consume_tokens:
            return []
        self_attentions = [layer.get_submodule("attention") for layer in self.decoder.layers]
        self.cache = StaticCache(self.cache, self_attentions, step_count)
        self.position = self.cache.position
        return [self.cache.position]

    def compute_logits(self, states: Tensor) -> Tensor:
        """Return the logits of the tied output layer, [batch, length, vocabulary]."""
        return self.embedding.compute_logits(states)

    def select_decoder_rows(self, rows: Tensor) -> None:
        """Restrict `memories` and `cache` to the indices `rows`. Subclasses call it from `select_rows`."""
        self.memories = [Memory(states[rows], mask[rows]) for states, mask in self.memories]
        self.cache = {attention: (keys[rows], values[rows]) for attention, (keys, values) in self.cache.items()}


@final
class StandardDecoderState(TransformerDecoderState):
    """A Transformer decoder state whose logits depend only on the hidden states."""

    def compute_losses(self, states: Tensor, targets: Tensor) -> Tensor:
        """Return the negative log-likelihood of `targets`, [batch, length], using the fused output layer."""
        return OutputLayer(states, self.embedding.weight).compute_losses(targets)

    def select_rows(self, rows: Tensor) -> bool:
        """Restrict the batch to the indices `rows` and return True."""
        self.select_decoder_rows(rows)
        return True


class CopyDecoderState(TransformerDecoderState):
    """CopyNet (Gu et al. 2016): one joint softmax over the vocabulary and the source positions that can be copied."""

    source_token_ids: Tensor
    """The token id at each source position, [batch, positions], padded with -1."""

    @abstractmethod
    def build_output_layer(self, states: Tensor) -> OutputLayer:
        """Return the output layer, with its inputs, that computes the logit of generating each token."""

    @abstractmethod
    def compute_copy_logits(self, states: Tensor) -> Tensor:
        """Return the logit of copying each source position, [batch, length, positions]."""

    def compute_logits(self, states: Tensor) -> Tensor:
        """Return the merged generation and copy logits, [batch, length, vocabulary]."""
        return merge_copy_logits(
            self.build_output_layer(states).compute_logits(), self.compute_copy_logits(states), self.source_token_ids
        )

    def compute_losses(self, states: Tensor, targets: Tensor) -> Tensor:
        """Return the negative log-likelihood of `targets`, [batch, length].

        The result agrees with `compute_logits`, but the copy logits are not scattered over the vocabulary.
        """
        target_logits, logsumexp = (
            term.unsqueeze(-1) for term in self.build_output_layer(states).compute_softmax_terms(targets)
        )
        copy_logits, source_ids, targets = (
            self.compute_copy_logits(states).float(),
            self.source_token_ids.unsqueeze(1),
            targets.clamp(min=0),
        )
        joint_logsumexp = torch.cat([logsumexp, copy_logits.masked_fill(source_ids < 0, MASKED_LOGIT)], -1).logsumexp(
            -1
        )
        target_copy_logits = copy_logits.masked_fill(source_ids != targets.unsqueeze(-1), MASKED_LOGIT)
        return joint_logsumexp - torch.cat([target_logits, target_copy_logits], -1).logsumexp(-1)


def merge_copy_logits(logits: Tensor, copy_logits: Tensor, source_ids: Tensor) -> Tensor:
    """Return `logits` [batch, length, vocabulary] with each token's copy logits added in log space.

    `copy_logits` is [batch, length, positions] and `source_ids` is [batch, positions], padded with -1.
    The result is for search only, not for backpropagation.
    """
    tokens, logits = source_ids.clamp(min=0).unsqueeze(1).expand_as(copy_logits), logits.float()
    copy_logits = copy_logits.float().masked_fill(source_ids.unsqueeze(1) < 0, MASKED_LOGIT)
    max_logit = copy_logits.amax(-1, keepdim=True)
    token_copy_logits = (
        torch.zeros_like(logits).scatter_add_(-1, tokens, (copy_logits - max_logit).exp()).gather(-1, tokens).log()
        + max_logit
    )
    return logits.scatter(-1, tokens, logits.gather(-1, tokens).logaddexp(token_copy_logits))


def compute_token_losses(decoder_state: DecoderState, reply: Tensor) -> Tensor:
    """Return the teacher-forced loss of each token after the first, [batch, length - 1], with 0 at padding.

    `reply` is [batch, length] and includes the start token and the end token.
    """
    targets = reply[:, 1:]
    return torch.where(
        targets >= 0, decoder_state.compute_losses(decoder_state.consume_tokens(reply[:, :-1].clamp(min=0)), targets), 0
    )


def compute_sequence_losses(decoder_state: DecoderState, reply: Tensor) -> Tensor:
    """Return the sum of the token losses of each row of `reply`, [batch]. It is for evaluation only.

    On a CPU, `reply` is processed in chunks of `CHUNK_LENGTH` tokens, so that finished rows can be dropped.
    """
    loss_sums, rows = reply.new_zeros(len(reply), dtype=torch.float32), torch.arange(len(reply), device=reply.device)
    chunk_length = CHUNK_LENGTH if reply.device.type == "cpu" else reply.shape[1]
    for start in range(0, reply.shape[1] - 1, chunk_length):
        if start:
            rows = rows[drop_finished_rows(decoder_state, reply[rows, start + 1] >= 0)]
        loss_sums[rows] += compute_token_losses(decoder_state, reply[rows, start : start + chunk_length + 1]).sum(1)
    return loss_sums


def drop_finished_rows(decoder_state: DecoderState, is_active: Tensor) -> Tensor | slice:
    """Drop the inactive rows from `decoder_state` if at most `MAX_ACTIVE_FRACTION` of the rows are active.

    Return the indices of the retained rows, or `slice(None)` if no row was dropped.
    """
    rows = is_active.nonzero().squeeze(1)
    return (
        rows if len(rows) <= MAX_ACTIVE_FRACTION * len(is_active) and decoder_state.select_rows(rows) else slice(None)
    )
