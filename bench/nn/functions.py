"""Tensor functions that handle padding. None of them synchronizes with the GPU."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

MASKED_LOGIT = -1e9
"""The logit of a masked position. It is finite, so that a fully masked row does not produce NaN."""


def lookup(table: Tensor, ids: Tensor) -> Tensor:
    """Look up embeddings, with zero vectors for padding.

    Args:
        table: The embedding table, [size, width].
        ids: Row indices into `table`, of any shape, padded with -1.

    Returns:
        The embeddings, [*ids.shape, width].
    """
    return functional.embedding(ids.clamp(min=0), table) * (ids >= 0).unsqueeze(-1).to(table.dtype)


def masked_mean(states: Tensor, mask: Tensor) -> Tensor:
    """Average the vectors of a padded sequence.

    Args:
        states: The vectors, [..., length, width].
        mask: Booleans, [..., length], true at the positions to include.

    Returns:
        The mean over `length`, [..., width]. It is zero where `mask` has no true position.
    """
    return (states * mask.unsqueeze(-1).to(states.dtype)).sum(-2) / mask.sum(-1, keepdim=True).clamp(min=1)


def compute_masked_max(states: Tensor, mask: Tensor) -> Tensor:
    """Return the maximum of `states` [..., length, width] where `mask` is true, [..., width]; 0 for an empty row."""
    return states.masked_fill(~mask.unsqueeze(-1), MASKED_LOGIT).amax(-2) * mask.any(-1, keepdim=True)


def compute_masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Return the softmax of `scores` over the last dimension: exactly 0 where `mask` is false, even in a whole row."""
    return scores.masked_fill(~mask, MASKED_LOGIT).softmax(-1) * mask


def compute_masked_average(values: Tensor, mask: Tensor) -> Tensor:
    """Return the scalar mean of `values` where `mask` is true, or 0 if `mask` is false everywhere."""
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def encode_multi_hot(ids: Tensor, size: int) -> Tensor:
    """Return booleans of shape [..., size] that are true at `ids` [..., length]. Padding (-1) is ignored."""
    return ids.new_zeros((*ids.shape[:-1], size + 1), dtype=torch.bool).scatter_(-1, ids + 1, True)[..., 1:]


def compute_cross_entropy(scores: Tensor, labels: Tensor, allowed: Tensor | None = None) -> Tensor:
    """Return the scalar mean negative log-likelihood of all `labels` under the softmax of `scores` [..., topics].

    `labels` is [..., max_labels], padded with -1, so a row may have several labels or none. If the boolean mask
    `allowed` is given, the softmax covers only the allowed topics, and labels that are not allowed are skipped.
    """
    label_mask, labels = labels >= 0, labels.clamp(min=0)
    if allowed is not None:
        scores, label_mask = scores.masked_fill(~allowed, MASKED_LOGIT), label_mask & allowed.gather(-1, labels)
    return compute_masked_average(-scores.float().log_softmax(-1).gather(-1, labels), label_mask)


def gather_last_states(states: Tensor, mask: Tensor) -> Tensor:
    """Return the last unmasked vector of each right-padded row of `states`, [batch, width]; 0 for an empty row."""
    lengths = mask.sum(-1)
    rows = torch.arange(len(states), device=states.device)
    return states[rows, (lengths - 1).clamp(min=0)] * (lengths > 0).unsqueeze(-1)


def compute_argmax(scores: Tensor) -> Tensor:
    """Return the index of the first maximum along the last dimension. On a CPU, NumPy is five times as fast at this."""
    if scores.is_cpu and scores.dtype == torch.float32:
        return torch.from_numpy(scores.detach().numpy().argmax(-1))
    return scores.argmax(-1)


def encode_positions(positions: Tensor, width: int) -> Tensor:
    """Return the sinusoidal encoding of `positions`, [*positions.shape, width], with the sines before the cosines."""
    even_indices = torch.arange(0, width, 2, device=positions.device)
    angles = positions.unsqueeze(-1) * torch.exp(even_indices * (-math.log(10_000) / width))
    return torch.cat([angles.sin(), angles.cos()], -1)[..., :width]


def build_mlp(input_width: int, hidden_width: int, output_width: int, dropout: float = 0.0) -> nn.Sequential:
    """Return a multilayer perceptron with one hidden layer: linear, ReLU, dropout, linear."""
    return nn.Sequential(
        nn.Linear(input_width, hidden_width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden_width, output_width)
    )
