"""An output layer and its softmax. A cross-entropy loss needs only each token's target logit and logsumexp."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class OutputLayer(NamedTuple):
    """A linear output layer together with its input `features`, [batch, length, width]."""

    features: Tensor
    weight: Tensor
    bias: Tensor | None = None

    def compute_logits(self) -> Tensor:
        """Return all logits, [batch, length, vocabulary]."""
        return functional.linear(*self)

    def compute_softmax_terms(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return `(target_logits, logsumexp)`, each [batch, length]. Values where `targets < 0` are undefined."""
        if not targets.is_cpu:
            # On a GPU, locating the padding would force a synchronization.
            return _extract_softmax_terms(self.compute_logits().float(), targets.clamp(min=0))
        flat_targets = targets.flatten()
        indices = (flat_targets >= 0).nonzero().squeeze(1)
        unpadded_layer = self._replace(features=self.features.flatten(0, 1).index_select(0, indices))
        terms = torch.stack(_extract_softmax_terms(unpadded_layer.compute_logits().float(), flat_targets[indices]))
        target_logits, logsumexp = (
            terms.new_zeros(2, len(flat_targets)).index_copy(1, indices, terms).unflatten(1, targets.shape)
        )
        return target_logits, logsumexp

    def compute_losses(self, targets: Tensor) -> Tensor:
        """Return the negative log-likelihood of `targets`, [batch, length]. It is undefined where `targets < 0`."""
        target_logits, logsumexp = self.compute_softmax_terms(targets)
        return logsumexp - target_logits


def _extract_softmax_terms(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return `(target_logits, logsumexp)`, each with the shape of `targets`.

    The logsumexp is computed as a logit minus its log-probability, since `log_softmax` is fused and `logsumexp` is not.
    """
    target_logits = logits.gather(-1, targets.unsqueeze(-1)).squeeze(-1)
    return target_logits, target_logits - logits.log_softmax(-1).gather(-1, targets.unsqueeze(-1)).squeeze(-1)
