"""A Transformer stack that serves as an encoder or a decoder, with a key-value cache."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.nn.functions import build_mlp, encode_positions, lookup
from bench.nn.key_value_cache import KeyValueCache, StaticCache, append_to_cache


class Memory(NamedTuple):
    """The input of cross-attention: `states` [batch, length, width] and `mask` [batch, length], false at padding."""

    states: Tensor
    mask: Tensor


def concatenate_memories(*memories: Memory) -> Memory:
    """Concatenate `memories` along the length dimension."""
    return Memory(
        torch.cat([memory.states for memory in memories], 1), torch.cat([memory.mask for memory in memories], 1)
    )


def vectors_to_memory(vectors: Tensor) -> Memory:
    """Return a memory of length 1 from `vectors` [batch, width]."""
    return Memory(vectors.unsqueeze(1), vectors.new_ones(len(vectors), 1, dtype=torch.bool))


class TokenEmbedding(nn.Module):
    """Scaled token embeddings with sinusoidal position encodings. The output layer is tied to the embedding table."""

    def __init__(self, vocabulary_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(vocabulary_size, width) / math.sqrt(width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, ids: Tensor, offset: int | Tensor = 0) -> Tensor:
        """Return the embeddings of `ids` [batch, length], [batch, length, width], with positions from `offset`."""
        return self.add_position_encoding(lookup(self.weight, ids), offset)

    def add_position_encoding(self, vectors: Tensor, offset: int | Tensor = 0) -> Tensor:
        """Return `vectors` [..., length, width] after scaling, position encoding from `offset`, and dropout."""
        length, width = vectors.shape[-2:]
        positions = torch.arange(length, device=vectors.device) + offset
        return self.dropout(vectors * math.sqrt(width) + encode_positions(positions, width))

    def compute_logits(self, states: Tensor) -> Tensor:
        """Return the logits of the tied output layer, [..., vocabulary], for `states` [..., width]."""
        return functional.linear(states, self.weight)


class MultiHeadAttention(nn.Module):
    """Multi-head attention whose key and value projection is a separate call, so that its result can be cached."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)

    def project_keys_and_values(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and values of `states` [batch, length, width], each [batch, heads, length, head_width]."""
        keys, values = self.key_value(states).chunk(2, -1)
        return self._split_heads(keys), self._split_heads(values)

    def forward(self, states: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """Attend from `states` to `keys` and `values`, and return the output, [batch, queries, width].

        `mask` is [batch or 1, queries or 1, keys]. If a query has no unmasked key, its weighted sum of values is zero.
        """
        queries = self._split_heads(self.query(states))
        # On a GPU, testing whether every query has an unmasked key would force a synchronization.
        if mask is None or (mask.is_cpu and mask.any(-1).all()):
            head_outputs = functional.scaled_dot_product_attention(
                queries, keys, values, None if mask is None else mask.unsqueeze(1)
            )
        else:
            has_key = mask.any(-1, keepdim=True).unsqueeze(1)
            head_outputs = (
                functional.scaled_dot_product_attention(queries, keys, values, mask.unsqueeze(1) | ~has_key) * has_key
            )
        return self.output(head_outputs.transpose(1, 2).flatten(2))

    def _split_heads(self, states: Tensor) -> Tensor:
        """Return `states` [batch, length, width] as [batch, heads, length, head_width]."""
        return states.unflatten(-1, (self.head_count, -1)).transpose(1, 2)


class TransformerLayer(nn.Module):
    """One Transformer layer: self-attention, one cross-attention per memory, and a feed-forward sublayer."""

    def __init__(
        self, width: int, head_count: int, hidden: int, dropout: float, memory_count: int, norm_first: bool
    ) -> None:
        super().__init__()
        self.norm_first = norm_first
        self.attention = MultiHeadAttention(width, head_count)
        self.cross_attentions = nn.ModuleList(MultiHeadAttention(width, head_count) for _ in range(memory_count))
        self.feed_forward = build_mlp(width, hidden, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(memory_count + 2))
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor, mask: Tensor | None, memories: Sequence[Memory], cache: KeyValueCache) -> Tensor:
        """Return the layer's output, [batch, length, width], and update `cache`. `mask` is the self-attention mask."""
        inputs = self._apply_pre_norm(0, states)
        keys, values = append_to_cache(cache, self.attention, *self.attention.project_keys_and_values(inputs))
        states = self._add_residual(0, states, self.attention(inputs, keys, values, mask))
        for index, (attention, memory) in enumerate(zip(self.cross_attentions, memories, strict=True), 1):
            if attention not in cache:
                cache[attention] = attention.project_keys_and_values(memory.states)  # type: ignore[operator]
            output = attention(self._apply_pre_norm(index, states), *cache[attention], memory.mask.unsqueeze(1))
            states = self._add_residual(index, states, output)
        return self._add_residual(-1, states, self.feed_forward(self._apply_pre_norm(-1, states)))

    def _apply_pre_norm(self, sublayer_index: int, states: Tensor) -> Tensor:
        """Return the sublayer's input, [batch, length, width]: `states`, normalized if `norm_first` is true."""
        return self.norms[sublayer_index](states) if self.norm_first else states

    def _add_residual(self, sublayer_index: int, states: Tensor, sublayer_output: Tensor) -> Tensor:
        """Return `states + dropout(sublayer_output)`, [batch, length, width], normalized if `norm_first` is false."""
        states = states + self.dropout(sublayer_output)
        return states if self.norm_first else self.norms[sublayer_index](states)


class Transformer(nn.Module):
    """A stack of layers with self-attention, cross-attention to each of `memory_count` memories, and feed-forward.

    Dropout is applied to each sublayer's output, as in Vaswani et al. (2017), and not to the attention weights.
    `hidden` is the width of the feed-forward sublayer, by default `4 * width`.
    """

    def __init__(
        self,
        width: int,
        layer_count: int,
        head_count: int,
        dropout: float,
        *,
        hidden: int | None = None,
        memory_count: int = 0,
        causal: bool = False,
        norm_first: bool = True,
    ) -> None:
        super().__init__()
        self.causal = causal
        self.layers = nn.ModuleList(
            TransformerLayer(width, head_count, hidden or 4 * width, dropout, memory_count, norm_first)
            for _ in range(layer_count)
        )
        self.norm = nn.LayerNorm(width) if norm_first else nn.Identity()

    def forward(
        self,
        states: Tensor,
        mask: Tensor | None = None,
        memories: Sequence[Memory] = (),
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        """Return the output for `states`, [batch, length, width], and update `cache` if it is given.

        `mask` is [batch, length] and false at padding. A causal stack needs no mask, since its inputs are right-padded.
        """
        cache = {} if cache is None else cache
        attention_mask = None if mask is None else mask.unsqueeze(1)
        if isinstance(cache, StaticCache):
            attention_mask = cache.build_mask()
        elif self.causal and (length := states.shape[1]) > 1:
            cached_length = next(iter(cache.values()))[0].shape[2] if cache else 0
            causal_mask = states.new_ones(1, length, cached_length + length, dtype=torch.bool).tril(cached_length)
            attention_mask = causal_mask if attention_mask is None else causal_mask & attention_mask
        for layer in self.layers:
            states = layer(states, attention_mask, memories, cache)
        return self.norm(states)
