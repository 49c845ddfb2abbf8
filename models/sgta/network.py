"""The topic predictor: self-attention whose logits are sampled from a skew-normal distribution."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.nn.batching import Batch
from bench.nn.copy_head import CopyHead
from bench.nn.functions import MASKED_LOGIT, build_mlp, compute_cross_entropy, compute_masked_softmax, lookup
from bench.nn.precision import disable_autocast

from . import skew_normal
from .settings import SGTASettings

TARGET_POSITIONS = 2
"""Number of leading position embeddings reserved for the target: one for its last topic, one for all earlier ones."""


class Alignment(nn.Module):
    """The scaled dot product (x W_Q)(x W_K)ᵀ / √d. Eqs. 6, 7 and 13 each use a separate instance."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return the float32 scores of `queries` against `keys`, `[batch, queries, keys]`."""
        # W_K is applied to the queries, which is cheaper because the last block has one query and many keys.
        return (self.query(queries) @ self.key.weight @ keys.mT).float() / math.sqrt(keys.shape[-1])


class Correlation(nn.Module):
    """The correlation matrix ψ, from the hybrid kernel of Eqs. 8 to 10. The factor ω_i ω_j of both kernels cancels."""

    def __init__(self, settings: SGTASettings) -> None:
        super().__init__()
        self.settings = settings
        self.strength = nn.Parameter(torch.zeros(()))
        self.gate = nn.Linear(settings.width, 1)

    def compute_kernel(self, states: Tensor, batch: Batch) -> Tensor:
        """Return the count kernel plus the gated Gaussian and cosine kernels of `states`, `[batch, length, length]`."""
        unit_states = functional.normalize(states, dim=-1)
        cosines = unit_states @ unit_states.mT
        topic_kernel = (-self.settings.gaussian_rate * (2 - 2 * cosines)).exp() + cosines
        weight = functional.softplus(self.strength) * self.gate(states[:, -1:]).sigmoid()
        return batch["pair_kernel"] + weight * topic_kernel

    def forward(self, states: Tensor, batch: Batch) -> Tensor:
        """Return ψ, `[batch, length, length]`, for `states` of shape `[batch, length, width]`."""
        return skew_normal.to_correlation_matrix(self.compute_kernel(states, batch), batch["sequence"] >= 0)


class SkewNormalLogits(nn.Module):
    """Z in Eq. 5: a sample in training, and the mean in evaluation. The queries are the last positions."""

    def __init__(self, settings: SGTASettings) -> None:
        super().__init__()
        self.settings = settings
        self.location, self.scale, self.shape = (Alignment(settings.width) for _ in range(3))
        self.correlation = Correlation(settings)

    def compute_parameters(self, queries: Tensor, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return location ξ (Eq. 6), scale ω (Eq. 7) and shape α (Eqs. 11 and 13), each `[batch, queries, length]`."""
        settings, query_count = self.settings, queries.shape[1]
        scale = functional.softplus(self.scale(queries, states)) + 1e-4
        location = shape = torch.zeros_like(scale)
        if settings.location:
            location = functional.leaky_relu(self.location(queries, states))
        if settings.shape:
            positions = torch.arange(states.shape[1], device=states.device)
            distances = (positions[-query_count:, None] - positions).abs() if settings.positions else 1
            ratios = batch["pair_ratios"].tril()[:, -query_count:]
            shape = functional.leaky_relu(self.shape(queries, states) * distances) * ratios
        return location, scale, shape

    def forward(self, queries: Tensor, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the logits, `[batch, queries, length]`, and ψ, `[batch, length, length]`.

        The ranking loss trains ψ even if `settings.covariance` is false and the distribution ignores it.
        """
        parameters = self.compute_parameters(queries, states, batch)
        compute_logits = skew_normal.draw_sample if self.training else skew_normal.compute_mean
        with disable_autocast(states.device):
            correlation = self.correlation(states.float(), batch)
            return compute_logits(*parameters, correlation if self.settings.covariance else None), correlation


class DotProductLogits(Alignment):
    """The standard attention logits of Eq. 2."""

    def forward(self, queries: Tensor, states: Tensor, batch: Batch) -> tuple[Tensor, None]:  # type: ignore[override]
        """Return the logits, `[batch, queries, length]`, and None for ψ."""
        return super().forward(queries, states), None


class AttentionBlock(nn.Module):
    """Single-head attention and a feed-forward layer, with residual connections and normalisation as in SASRec."""

    def __init__(self, settings: SGTASettings) -> None:
        super().__init__()
        width = settings.width
        self.logits = SkewNormalLogits(settings) if settings.skew_normal else DotProductLogits(width)
        self.value = nn.Linear(width, width, bias=False)
        self.feed_forward = build_mlp(width, width, width, settings.dropout)
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, states: Tensor, batch: Batch, query_count: int) -> tuple[Tensor, Tensor | None]:
        """Return the new states of the last `query_count` positions, `[batch, query_count, width]`, and ψ or None."""
        inputs, length = self.attention_norm(states), states.shape[1]
        logits, correlation = self.logits(inputs[:, -query_count:], inputs, batch)
        causal_mask = (batch["sequence"] >= 0).unsqueeze(1).expand(-1, query_count, -1).tril(length - query_count)
        states = states[:, -query_count:] + self.dropout(
            self.value(compute_masked_softmax(logits, causal_mask) @ inputs)
        )
        return states + self.dropout(self.feed_forward(self.feed_forward_norm(states))), correlation


class TopicNetwork(nn.Module):
    """The topic predictor. Sequences are left-padded, so the newest topic is last. The start token has the last id."""

    def __init__(self, topic_vectors: Tensor, settings: SGTASettings) -> None:
        super().__init__()
        self.settings, width = settings, settings.width
        # Stored as E / √d, so that the rows have unit norm.
        self.topic_embeddings = nn.Parameter(torch.cat([topic_vectors, torch.randn(1, width) / math.sqrt(width)]))
        self.position_embeddings = nn.Parameter(
            torch.randn(TARGET_POSITIONS + settings.path_topics, width) / math.sqrt(width)
        )
        self.input_projection = nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(settings.dropout)
        blocks = [AttentionBlock(settings) for _ in range(settings.blocks)]
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(width)
        self.copy_head = CopyHead(width)
        if settings.identity_start:
            for weight in (*self.input_projection.weight.data.chunk(2, 1), blocks[-1].value.weight):
                nn.init.eye_(weight)

    def encode_sequence(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """Return the final state F_n, `[batch, width]`, and the ψ of each block that has one."""
        positions = batch["positions"] if self.settings.positions else batch["positions"].clamp(max=TARGET_POSITIONS)
        # Eq. 1
        inputs = torch.cat(
            [lookup(self.topic_embeddings, batch["sequence"]), lookup(self.position_embeddings, positions)], -1
        )
        states, correlations = self.dropout(self.input_projection(inputs * math.sqrt(self.settings.width))).float(), []
        for block in self.blocks:
            states, correlation = block(states, batch, 1 if block is self.blocks[-1] else states.shape[1])
            if correlation is not None:
                correlations.append(correlation)
        return self.norm(states[:, -1]), correlations

    def score_topics(self, summary: Tensor, batch: Batch) -> Tensor:
        """Return the relevance scores of Eq. 16, `[batch, topics]`, where `summary` is F_n."""
        return self.copy_head(functional.linear(summary, self.topic_embeddings[:-1]), summary, batch)

    def forward(self, batch: Batch) -> Tensor:
        """Return the topic scores, `[batch, topics]`."""
        return self.score_topics(self.encode_sequence(batch)[0], batch)

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the scalar loss of Eq. 15: cross-entropy plus `rank_weight` times the blocks' mean ranking loss."""
        summary, correlations = self.encode_sequence(batch)
        loss = compute_cross_entropy(self.score_topics(summary, batch), batch["labels"])
        for correlation in correlations if self.settings.global_counts else ():
            ranking_loss = compute_rank_loss(correlation, batch["pair_log_counts"], batch["sequence"] >= 0)
            loss = loss + self.settings.rank_weight * ranking_loss / len(correlations)
        return loss


def compute_rank_loss(correlation: Tensor, log_counts: Tensor, mask: Tensor) -> Tensor:
    """Return the scalar ListNet loss that trains each row of ψ to rank the other positions as `log_counts` does.

    `correlation` and `log_counts` are `[batch, length, length]`. `mask`, `[batch, length]`, is false at padding.
    """
    off_diagonal = mask.unsqueeze(1) & ~torch.eye(mask.shape[1], dtype=torch.bool, device=mask.device)
    target_distribution = compute_masked_softmax(log_counts, off_diagonal)
    losses = -(target_distribution * correlation.masked_fill(~off_diagonal, MASKED_LOGIT).log_softmax(-1)).sum(-1)
    return ((losses * mask).sum(-1) / mask.sum(-1)).mean()
