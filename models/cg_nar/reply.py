"""The Insertion Transformer (Stern et al. 2019). A canvas is a partial reply, from the start token to the end token."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from bench.nn.batching import PAD, Batch, Ragged
from bench.nn.transformer import Memory, TokenEmbedding
from bench.nn.vocabulary import SubwordVocabulary

from .planner import build_transformer
from .settings import CGNARSettings


def compute_soft_labels(gap_indices: np.ndarray, temperature: float) -> np.ndarray:
    """Return the weight of each missing token, [tokens]. A gap's weights sum to 1 and peak at its middle token.

    `gap_indices` holds each missing token's gap, in ascending order.
    """
    offsets = np.arange(len(gap_indices)) - np.searchsorted(gap_indices, gap_indices)
    span_lengths = np.bincount(gap_indices)[gap_indices]
    # Distances are measured from the token nearest to the middle, which preserves the ratios and prevents underflow.
    weights = np.exp(-np.floor(np.abs(offsets - (span_lengths - 1) / 2)) / temperature)
    return weights / np.bincount(gap_indices, weights)[gap_indices]


class CanvasColumn:
    """A column that samples new canvases for each batch, and lists their gaps and each gap's labels.

    Sampling on the host excludes padding from the output layer, which dominates the cost of a training step.
    """

    padding_side = "right"

    def __init__(
        self,
        replies: Sequence[list[int]],
        concept_tokens: Sequence[list[list[int]]],
        settings: CGNARSettings,
        none_id: int,
    ) -> None:
        """Store `replies`, which are token ids including the start and end tokens.

        `concept_tokens` holds the token ids of each reply's topics. `none_id` is the label of an empty gap.
        """
        self.replies, self.settings, self.none_id = Ragged(replies), settings, none_id
        self.fixed_mask = Ragged(map(_build_fixed_mask, replies, concept_tokens))
        self.lengths = self.replies.lengths

    def __len__(self) -> int:
        return len(self.replies)

    def __getitem__(self, row_indices: np.ndarray) -> dict[str, np.ndarray]:
        """Sample `settings.canvases` canvases for each reply at `row_indices`, and return arrays keyed by suffix.

        - No suffix: the padded canvases, [canvases, length].
        - `_gaps`: each gap's canvas and its position in that canvas, [gaps, 2].
        - `_label_gaps`, `_labels`, `_weights`: each label's index into `_gaps`, token id and weight, [labels].
        - `_lengths`: the length of each canvas's reply without the start token, [canvases].
        """
        row_indices = np.repeat(row_indices, self.settings.canvases)
        replies = self.replies[row_indices]
        is_removable = self.fixed_mask[row_indices] == 0
        # Sample with torch, because a checkpoint restores the state of torch's random generator.
        random_values = torch.rand(len(row_indices), replies.shape[1] + 1, device="cpu").numpy()
        ranks = np.where(is_removable, random_values[:, 1:], 2).argsort(1).argsort(1)
        is_missing = is_removable & (ranks >= np.floor(random_values[:, :1] * (is_removable.sum(1, keepdims=True) + 1)))
        is_retained = (replies >= 0) & ~is_missing
        canvases = np.full((len(row_indices), is_retained.sum(1).max()), PAD)
        canvases[np.arange(canvases.shape[1]) < is_retained.sum(1, keepdims=True)] = replies[is_retained]
        is_gap = canvases[:, 1:] >= 0
        # Gap indices are consecutive across the batch. A canvas of n tokens has n - 1 gaps.
        gap_indices = (is_retained.cumsum().reshape(is_retained.shape) - 1 - np.arange(len(row_indices))[:, None])[
            is_missing
        ]
        empty_gaps = np.setdiff1d(np.arange(is_gap.sum()), gap_indices)
        return {
            "": canvases,
            "_gaps": np.argwhere(is_gap),
            "_label_gaps": np.concatenate([gap_indices, empty_gaps]),
            "_labels": np.pad(replies[is_missing], (0, len(empty_gaps)), constant_values=self.none_id),
            "_weights": np.r_[
                compute_soft_labels(gap_indices, self.settings.temperature), np.ones(len(empty_gaps))
            ].astype(np.float32),
            "_lengths": self.lengths[row_indices] - 1,
        }


def _build_fixed_mask(reply: list[int], concept_tokens: list[list[int]]) -> list[bool]:
    """Return whether each token of `reply` is in every canvas: the start, the end, and each concept's first mention."""
    is_fixed = [True, *[False] * (len(reply) - 2), True]
    for tokens in concept_tokens:
        for start in range(len(reply)):
            if reply[start : start + len(tokens)] == tokens:
                is_fixed[start : start + len(tokens)] = [True] * len(tokens)
                break
    return is_fixed


class InsertionTransformer(nn.Module):
    """Predicts, for each gap between two tokens of a canvas, a token to insert or `none_id`."""

    def __init__(self, settings: CGNARSettings, vocabulary: SubwordVocabulary) -> None:
        super().__init__()
        self.none_id = len(vocabulary)
        self.suppressed_ids = [*vocabulary.suppressed_token_ids, vocabulary.end]
        self.none_penalty = 0.0
        """Subtracted in decoding from the logit of `none_id`, which leaves a gap empty."""
        self.max_rounds, self.max_length = settings.rounds, settings.reply_tokens + 2
        self.embedding = TokenEmbedding(self.none_id + 1, settings.width, settings.dropout)
        self.decoder = build_transformer(settings, settings.decoder_layers, memory_count=1)
        self.gap_projection = nn.Linear(2 * settings.width, settings.width)
        self.bias = nn.Parameter(torch.zeros(self.none_id + 1))

    def forward(self, canvases: Tensor, gap_indices: Tensor, memory: Memory) -> Tensor:
        """Return the logits of each gap, [gaps, vocabulary + 1].

        `canvases` is [batch, length]. `gap_indices` indexes the flattened [batch, length - 1] array of padded gaps.
        """
        states = self.decoder(self.embedding(canvases), canvases >= 0, [memory])
        gap_states = torch.cat([states[:, :-1], states[:, 1:]], -1).flatten(0, 1).index_select(0, gap_indices)
        return nn.functional.linear(self.gap_projection(gap_states), self.embedding.weight, self.bias).float()

    def compute_loss(self, batch: Batch, memory: Memory) -> Tensor:
        """Return KL(soft label ‖ prediction), summed over the gaps of `batch` and divided by the reply token count."""
        canvases_per_reply = len(batch["reply"]) // len(memory.mask)
        memory = Memory(*(tensor.repeat_interleave(canvases_per_reply, 0) for tensor in memory))
        canvas_indices, positions = batch["reply_gaps"].clamp(min=0).unbind(1)
        gap_indices = canvas_indices * (batch["reply"].shape[1] - 1) + positions
        log_probs = self(batch["reply"], gap_indices, memory).log_softmax(-1)
        # A padding label has weight 0.
        label_indices = (batch["reply_label_gaps"] * log_probs.shape[1] + batch["reply_labels"]).clamp(min=0)
        log_probs = log_probs.flatten().gather(0, label_indices)
        weights = batch["reply_weights"]
        return (weights.xlogy(weights) - weights * log_probs).sum() / batch["reply_lengths"].sum()

    def insert_tokens(self, canvases: Tensor, memory: Memory) -> Tensor:
        """Run one insertion round on `canvases`, [batch, length], and return the new canvases, [batch, new_length].

        If several gaps predict the same token, or a canvas would exceed `max_length`, the most probable insertions
        take priority.
        """
        gap_indices = (canvases[:, 1:] >= 0).flatten().nonzero().squeeze(1)
        logits = self(canvases, gap_indices, memory).index_fill_(
            1, canvases.new_tensor(self.suppressed_ids), -torch.inf
        )
        logits.scatter_(1, _find_repeating_tokens(canvases).flatten(0, 1)[gap_indices], -torch.inf)
        logits[:, self.none_id] -= self.none_penalty
        log_probs, best_tokens = logits.log_softmax(-1).max(-1)
        tokens = _scatter_to_gaps(best_tokens.masked_fill(best_tokens == self.none_id, PAD), gap_indices, canvases, PAD)
        log_probs = _scatter_to_gaps(log_probs, gap_indices, canvases, 0).masked_fill(tokens < 0, -torch.inf)
        ranks = log_probs.argsort(dim=1, descending=True, stable=True).argsort(1)
        has_priority = ranks.unsqueeze(1) < ranks.unsqueeze(2)
        tokens = tokens.masked_fill((has_priority & (tokens.unsqueeze(1) == tokens.unsqueeze(2))).any(2), PAD)
        max_insertions = self.max_length - (canvases >= 0).sum(1, keepdim=True)
        tokens = tokens.masked_fill((has_priority & (tokens >= 0).unsqueeze(1)).sum(2) >= max_insertions, PAD)
        merged = torch.stack([canvases, nn.functional.pad(tokens, (0, 1), value=PAD)], -1).flatten(1)
        return merged.gather(1, (merged < 0).byte().argsort(dim=1, stable=True))[:, : (merged >= 0).sum(1).max()]

    def complete_canvases(self, canvases: Tensor, memory: Memory) -> list[list[int]]:
        """Run up to `max_rounds` insertion rounds, and return each reply's token ids without the start and end tokens.

        A canvas is removed from the batch after a round that inserts nothing into it.
        """
        replies: dict[int, list[int]] = {}
        active_rows = torch.arange(len(canvases), device=canvases.device)
        for _ in range(self.max_rounds):
            new_canvases = self.insert_tokens(canvases, Memory(memory.states[active_rows], memory.mask[active_rows]))
            replies.update(zip(active_rows.tolist(), new_canvases.tolist(), strict=True))
            has_changed = (new_canvases >= 0).sum(1) > (canvases >= 0).sum(1)
            canvases, active_rows = new_canvases[has_changed], active_rows[has_changed]
            if not len(active_rows):
                break
        return [[token for token in reply if token >= 0][1:-1] for reply in replies.values()]


def _find_repeating_tokens(canvases: Tensor) -> Tensor:
    """Return, for each gap, the tokens that would duplicate an adjacent token or repeat a bigram of the canvas.

    The result is [batch, length - 1, 2 * (length - 1)], padded with the start token (id 0).
    """
    left_tokens, right_tokens = canvases[:, :-1], canvases[:, 1:]
    successors = right_tokens.unsqueeze(1) * (left_tokens.unsqueeze(1) == left_tokens.unsqueeze(2))
    predecessors = left_tokens.unsqueeze(1) * (right_tokens.unsqueeze(1) == right_tokens.unsqueeze(2))
    return torch.cat([successors, predecessors], 2).clamp(min=0)


def _scatter_to_gaps(values: Tensor, gap_indices: Tensor, canvases: Tensor, fill_value: int) -> Tensor:
    """Return a [batch, length - 1] tensor with `values` at the flat `gap_indices` and `fill_value` elsewhere."""
    batch_size, length = canvases.shape
    return (
        values.new_full((batch_size * (length - 1),), fill_value)
        .index_copy(0, gap_indices, values)
        .view(batch_size, -1)
    )
