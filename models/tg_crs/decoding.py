"""Decoding with GPT-2's layers. transformers' own `forward` waits for the device, which a CUDA graph cannot do."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench.nn.decoding import DecoderState
from bench.nn.key_value_cache import KeyValueCache, StaticCache, append_to_cache
from bench.nn.output_layer import OutputLayer


class GPT2DecoderState(DecoderState):
    """Continues prompts. The prompt's last token replaces the reply's start token."""

    def __init__(self, model: Any, prompts: Tensor) -> None:
        """`model` is a `GPT2LMHeadModel`. `prompts` is [batch, length], left-padded with -1, with no empty row."""
        self.model, self.prompts = model, prompts
        self.key_mask = prompts[:, :0] >= 0
        self.token_counts = prompts.new_zeros(len(prompts), 1)
        self.cache: KeyValueCache = {}

    def consume_tokens(self, tokens: Tensor) -> Tensor:
        """Consume `tokens` [batch, length], after the prompts on the first call, and return [batch, length, width]."""
        transformer = self.model.transformer
        ids = tokens if self.cache else torch.cat([self.prompts, tokens[:, 1:]], 1)
        # Positions are clamped to the model's maximum, so that a very long reference still has a likelihood.
        positions = (self.token_counts + (ids >= 0).cumsum(1) - 1).clamp(0, self.model.config.n_positions - 1)
        self.token_counts += (ids >= 0).sum(1, keepdim=True)
        states = transformer.drop(transformer.wte(ids.clamp(min=0)) + transformer.wpe(positions))
        mask = self._extend_mask(ids).unsqueeze(1)
        for block in transformer.h:
            states = states + self._compute_attention(block.attn, block.ln_1(states), mask)
            states = states + self._compute_feed_forward(block.mlp, block.ln_2(states))
        if isinstance(self.cache, StaticCache):
            self.cache.position += 1
        return transformer.ln_f(states[:, -tokens.shape[1] :])

    def compute_logits(self, states: Tensor) -> Tensor:
        """Return the next-token logits for `states`, `[batch, length, vocabulary]`."""
        return self.model.lm_head(states)

    def compute_losses(self, states: Tensor, targets: Tensor) -> Tensor:
        """Return the negative log-likelihood of each of `targets`, `[batch, length]`."""
        return OutputLayer(states, self.model.lm_head.weight).compute_losses(targets)

    def select_rows(self, rows: Tensor) -> bool:
        """Restrict the decoder state to the batch indices `rows` and return True."""
        self.key_mask, self.token_counts = self.key_mask[rows], self.token_counts[rows]
        self.cache = {attention: (keys[rows], values[rows]) for attention, (keys, values) in self.cache.items()}
        return True

    def make_static(self, step_count: int) -> list[Tensor]:
        self.cache = StaticCache(self.cache, list(self.cache), step_count)
        self.key_mask = functional.pad(self.key_mask, (0, step_count), value=True)
        return [self.cache.position, self.token_counts]

    def _extend_mask(self, ids: Tensor) -> Tensor:
        """Add `ids` [batch, length] to the keys, and return the causal attention mask, [batch, length, keys].

        A padding position attends to itself, so that no row of the mask is empty.
        """
        if isinstance(self.cache, StaticCache):
            return self.key_mask.unsqueeze(1) & self.cache.build_mask()
        self.key_mask = torch.cat([self.key_mask, ids >= 0], 1)
        key_indices = torch.arange(self.key_mask.shape[1], device=ids.device)
        query_indices = key_indices[-ids.shape[1] :].unsqueeze(1)
        return (self.key_mask.unsqueeze(1) & (key_indices < query_indices)) | (key_indices == query_indices)

    def _compute_attention(self, attention: Any, states: Tensor, mask: Tensor) -> Tensor:
        """Return the output of the attention sublayer for `states`, [batch, length, width], and update the cache."""
        queries, keys, values = (
            attention.c_attn(states).unflatten(-1, (3, -1, attention.head_dim)).permute(2, 0, 3, 1, 4)
        )
        if not attention.scale_attn_weights:
            queries = queries * attention.head_dim**0.5
        if attention.scale_attn_by_inverse_layer_idx:
            queries = queries / (attention.layer_idx + 1)
        dropout = attention.attn_dropout.p if attention.training else 0.0
        outputs = functional.scaled_dot_product_attention(
            queries, *append_to_cache(self.cache, attention, keys, values), mask, dropout
        )
        return attention.resid_dropout(attention.c_proj(outputs.transpose(1, 2).flatten(2)))

    def _compute_feed_forward(self, mlp: Any, states: Tensor) -> Tensor:
        """Return the output of the feed-forward sublayer for `states`, [batch, length, width]."""
        hidden = mlp.c_fc(states)
        # transformers computes `gelu_new` with eight operators. It is torch's tanh approximation.
        is_gelu = self.model.config.activation_function == "gelu_new"
        return mlp.dropout(mlp.c_proj(functional.gelu(hidden, approximate="tanh") if is_gelu else mlp.act(hidden)))
