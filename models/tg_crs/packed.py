"""Runs BERT's layers without computing unused states. The results equal those of BERT's `forward`.

The tokens of all rows are concatenated, so only attention operates on padded rows. The last layer updates only [CLS].
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bench.nn.batching import PAD, Ragged
from bench.nn.pretrained.encoder import get_position_offset

TOKEN_COUNT_MULTIPLE = 128
"""A batch's token count is padded up to a multiple of this, because each new shape needs its own kernel and memory."""


def supports_packing(bert: Any) -> bool:
    """Return whether `bert` is an encoder with BERT's layer structure and absolute position embeddings."""
    config = bert.config
    return (
        config.model_type in ("bert", "roberta", "xlm-roberta", "camembert")
        and getattr(config, "position_embedding_type", "absolute") == "absolute"
        and not config.is_decoder
    )


class PackedColumn:
    """A column of token ids, optionally with one precomputed state per token of the concatenated rows.

    For the column `x`, a batch has the padded ids `x` and `x_coordinates`, the row and position of each packed token.
    With `states`, it also has `x_states`, with one state per packed token.
    """

    padding_side = "right"

    def __init__(self, rows: list[list[int]], states: np.ndarray | None = None) -> None:
        self.ids, self.states = Ragged(rows), states
        self.lengths = self.ids.lengths

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the ids `[rows, length]`, coordinates `[tokens, 2]` and any states `[tokens, width]` by key suffix."""
        ids = self.ids[rows]
        coordinates = np.argwhere(ids >= 0)
        pad_widths = (0, -len(coordinates) % TOKEN_COUNT_MULTIPLE), (0, 0)
        arrays = {"": ids, "_coordinates": np.pad(coordinates, pad_widths, constant_values=PAD)}
        if self.states is not None:
            state_indices = self.ids.starts[rows[coordinates[:, 0]]] + coordinates[:, 1]
            arrays["_states"] = self.states[np.pad(state_indices, pad_widths[0])]
        return arrays


class PackedBatch:
    """A batch of a `PackedColumn`. Packed states are `[tokens, width]`, with one row per row of `coordinates`."""

    def __init__(self, ids: Tensor, coordinates: Tensor) -> None:
        self.ids, self.mask = ids, ids >= 0
        self.mask[:, 0] = True  # A row of padding needs one key, or its attention weights would be NaN.
        row_indices, self.positions = coordinates.clamp(min=0).unbind(1)
        self.source_indices = row_indices * ids.shape[1] + self.positions
        """Each packed token's index in the flattened `ids`. Padding tokens read index 0."""
        self.destination_indices = self.source_indices.masked_fill(coordinates[:, 0] < 0, ids.numel())
        """The same indices, except that padding tokens write one extra row, which is discarded."""

    def embed_tokens(self, bert: Any) -> Tensor:
        """Return the output of `bert.embeddings` for the packed tokens, `[tokens, width]`."""
        tokens = self.ids.take(self.source_indices).unsqueeze(0)
        positions = self.positions.unsqueeze(0) + get_position_offset(bert)
        return bert.embeddings(input_ids=tokens, token_type_ids=torch.zeros_like(tokens), position_ids=positions)[0]

    def run_layers(self, layers: Any, states: Tensor) -> Tensor:
        """Apply `layers` to the packed `states` and return the result, `[tokens, width]`."""
        for layer in layers:
            attention = layer.attention.self
            # One product, and one scatter, for all three projections.
            projections = attention.query, attention.key, attention.value
            weight, bias = (torch.cat([getattr(linear, name) for linear in projections]) for name in ("weight", "bias"))
            projected_states = self._unpack_states(functional.linear(states, weight, bias))
            head_shape = 3, attention.num_attention_heads, -1
            queries, keys, values = projected_states.unflatten(-1, head_shape).permute(2, 0, 3, 1, 4)
            dropout = attention.dropout.p if layer.training else 0.0
            attention_output = functional.scaled_dot_product_attention(
                queries, keys, values, self.mask[:, None, None], dropout
            )
            attention_output = (
                attention_output.transpose(1, 2).reshape(-1, states.shape[1]).index_select(0, self.source_indices)
            )
            states = _apply_output_sublayers(layer, attention_output, states)
        return states

    def compute_cls_states(self, layer: Any, states: Tensor) -> Tensor:
        """Return each row's [CLS] state after applying `layer` to the packed `states`, `[rows, width]`.

        With one query per row, no per-token keys or values are needed: the key matrix is applied to the query, and the
        value matrix to the weighted mean of the states. The key bias cancels in the softmax.
        """
        attention, states = layer.attention.self, self._unpack_states(states)
        head_shape = attention.num_attention_heads, attention.attention_head_size
        queries = attention.query(states[:, 0]).unflatten(-1, head_shape) / head_shape[1] ** 0.5
        projected_queries = torch.einsum("rhd,hdw->rhw", queries, attention.key.weight.unflatten(0, head_shape))
        scores = (projected_queries @ states.mT).masked_fill(~self.mask.unsqueeze(1), -torch.inf)
        weights = attention.dropout(scores.softmax(-1))
        attention_output = torch.einsum(
            "rhw,hdw->rhd", weights @ states, attention.value.weight.unflatten(0, head_shape)
        )
        attention_output = attention_output + weights.sum(-1, keepdim=True) * attention.value.bias.view(head_shape)
        return _apply_output_sublayers(layer, attention_output.flatten(1), states[:, 0])

    def _unpack_states(self, states: Tensor) -> Tensor:
        """Scatter the packed `states` into a zero tensor and return it, `[rows, length, width]`."""
        padded_states = states.new_zeros(self.ids.numel() + 1, states.shape[1])
        return padded_states.index_copy_(0, self.destination_indices, states)[:-1].unflatten(0, self.ids.shape)


def _apply_output_sublayers(layer: Any, attention_output: Tensor, states: Tensor) -> Tensor:
    """Apply the attention output projection and feed-forward block of `layer`, and return `[tokens, width]`.

    `states` is the layer's input, for the residual connection.
    """
    states = layer.attention.output(attention_output, states)
    return layer.output(layer.intermediate(states), states)
