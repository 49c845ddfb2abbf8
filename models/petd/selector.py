"""The persona selector and its contrastive auxiliary task (section 3.4)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from bench.nn.batching import Batch
from bench.nn.functions import MASKED_LOGIT, build_mlp, compute_masked_average, compute_masked_softmax, encode_multi_hot

from .layers import apply_straight_through, build_square_linear, compute_scores
from .settings import PETDSettings


class Selection(NamedTuple):
    """The partition of each example's personas into a positive and a negative set."""

    selected: Tensor
    """The mask of the positive set, `[batch, personas]`."""
    rejected: Tensor
    """The mask of the negative set, `[batch, personas]`. Padding is in neither set."""
    positive: Tensor
    """Eq. 10's vector for the positive set, `[batch, width]`, or zero if the set is empty."""
    negative: Tensor
    """The corresponding vector for the negative set."""


def aggregate_personas(personas: Tensor, scores: Tensor, membership: Tensor, mask: Tensor) -> Tensor:
    """Return Eq. 10's weighted mean of the `personas` in a set, `[batch, width]`, or zero for an empty set.

    `membership` is a factor of the weights, because a softmax restricted to the set has no gradient that moves a
    persona across the threshold. `mask` is false at padding.
    """
    weights = compute_masked_softmax(scores, mask) * membership
    weight_sum = weights.sum(-1, keepdim=True)
    return ((weights / (weight_sum + (weight_sum == 0))).unsqueeze(-1) * personas).sum(1)


class PersonaSelector(nn.Module):
    """Splits the personas into those that are relevant to the next turn and the remainder."""

    def __init__(self, settings: PETDSettings, summary_width: int) -> None:
        super().__init__()
        width = settings.width
        self.is_contrastive = settings.auxiliary == "contrastive"
        self.relevance = (
            build_mlp(summary_width, width, width, settings.dropout) if settings.selection == "learned" else None
        )
        self.correspondence = build_square_linear(settings)

    def forward(self, batch: Batch, summary: Tensor, personas: Tensor) -> Selection:
        """Return the partition of `personas`, `[batch, personas, width]`, given `summary`, `[batch, summary_width]`."""
        mask = batch["personas_index"] >= 0
        if self.relevance is None:
            scores = torch.zeros_like(mask, dtype=torch.float32)
            selected = encode_multi_hot(batch["preselected_personas"], mask.shape[1])
        else:
            logits = compute_scores(self.relevance(summary).unsqueeze(1), personas).squeeze(1)  # Eq. 9
            logits = logits.masked_fill(~mask, MASKED_LOGIT)
            # Eq. 10 is invariant to a common shift of the logits, so no loss determines Eq. 6's threshold. The scores
            # are normalised so that zero corresponds to the uniform softmax probability.
            scores = (logits.log_softmax(-1) + mask.sum(-1, keepdim=True).clamp(min=1).log()) * mask
            # The top-scoring persona is always selected, even in a tie. Otherwise Eq. 10 would be 0 / 0.
            selected = ((scores > 0) | encode_multi_hot(logits.argmax(-1, keepdim=True), mask.shape[1])) & mask
        membership = apply_straight_through(selected, scores)
        positive, negative = (
            aggregate_personas(personas, scores, membership, mask),
            aggregate_personas(personas, -scores, 1 - membership, mask),
        )
        return Selection(selected, mask & ~selected, positive, negative)

    def compute_loss(self, selection: Selection, topic_embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return the scalar auxiliary loss -log g+ - log(1 - g-). The second term requires `is_contrastive`.

        It has the same optimum as Eq. 12, -log(g+ - g-), which is undefined where g+ <= g-.
        """
        losses = -self.compute_log_likelihood(selection.positive, topic_embeddings, labels)
        if self.is_contrastive:
            negative_likelihood = (
                self.compute_log_likelihood(selection.negative, topic_embeddings, labels).exp().clamp(max=1 - 1e-6)
            )
            losses = losses - torch.log1p(-negative_likelihood) * selection.rejected.any(-1, keepdim=True)
        return compute_masked_average(losses, (labels >= 0) & selection.selected.any(-1, keepdim=True))

    def compute_log_likelihood(self, set_vectors: Tensor, topic_embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return the logarithm of Eq. 11, `[batch, labels]`: the likelihood of `labels` given only a persona set.

        `set_vectors`, `[batch, width]`, has the aggregated vector of each example's set.
        """
        return (
            compute_scores(self.correspondence(set_vectors), topic_embeddings)
            .log_softmax(-1)
            .gather(-1, labels.clamp(min=0))
        )
