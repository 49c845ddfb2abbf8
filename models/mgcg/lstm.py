"""The final state of an LSTM over right-padded rows. On a CPU it computes no step for padding."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.nn.cpu.packed_rnn import PackedLSTMFunction
from bench.nn.functions import gather_last_states
from bench.nn.recurrent import force_float32

LSTMState = tuple[Tensor, Tensor]
"""An LSTM's hidden and cell states, each `[rows, width]`."""


def encode_rows(lstm: nn.LSTM, embedding: nn.Embedding, ids: Tensor) -> Tensor:
    """Return the hidden state after each row of `ids` [rows, length], as `[rows, width]`; zero for an empty row."""
    return _run_packed(lstm, embedding, ids)[0] if ids.is_cpu else run_padded(lstm, embedding, ids)


def encode_suffixed_rows(
    lstm: nn.LSTM, embedding: nn.Embedding, prefixes: Tensor, prefix_index: Tensor, suffixes: Tensor
) -> Tensor:
    """Return the hidden state after `prefixes[prefix_index]` followed by `suffixes`, `[len(suffixes), width]`.

    On a CPU each prefix is processed once. A GPU's fused kernel gives no cell state at the end of a padded row.
    """
    if not suffixes.is_cpu:
        return run_padded(lstm, embedding, concatenate_rows(prefixes[prefix_index], suffixes))
    hidden, cell = _run_packed(lstm, embedding, prefixes)
    return _run_packed(lstm, embedding, suffixes, (hidden[prefix_index], cell[prefix_index]))[0]


def concatenate_rows(first: Tensor, second: Tensor) -> Tensor:
    """Return the ids of each row of `first` followed by those of `second`, with all padding at the end."""
    ids = torch.cat([first, second], 1)
    return ids.gather(1, (ids < 0).byte().argsort(dim=1, stable=True))


def run_padded(lstm: nn.LSTM, embedding: nn.Embedding, ids: Tensor) -> Tensor:
    """Return the result of `encode_rows`, computed by `nn.LSTM` over the padding too."""
    with force_float32(ids.device):
        return gather_last_states(lstm(embedding(ids.clamp(min=0).T))[0].transpose(0, 1), ids >= 0)


def _run_packed(
    lstm: nn.LSTM, embedding: nn.Embedding, ids: Tensor, initial_state: LSTMState | None = None
) -> LSTMState:
    """Return the states after each row of `ids`. `initial_state` defaults to zeros."""
    order = (ids >= 0).sum(1).argsort(descending=True, stable=True)
    time_major_ids = ids[order].T
    batch_sizes = [size for size in (time_major_ids >= 0).sum(1).tolist() if size]
    unique_tokens, index = time_major_ids[time_major_ids >= 0].unique(return_inverse=True)
    ((input_weight, recurrent_weight, input_bias, recurrent_bias),) = lstm.all_weights
    projected_inputs = functional.linear(embedding(unique_tokens), input_weight, input_bias + recurrent_bias).float()
    hidden, cell = initial_state or (embedding.weight.new_zeros(len(ids), lstm.hidden_size),) * 2
    hidden, cell = PackedLSTMFunction.apply(
        projected_inputs, index, recurrent_weight, hidden[order], cell[order], batch_sizes
    )
    inverse_order = order.argsort()
    return hidden[inverse_order], cell[inverse_order]
