"""Ranks labels on the network's device, in the order that `bench.scoring.ranking` defines."""

import torch
from torch import Tensor

from bench.model import Prediction


def sum_reciprocal_ranks(prediction: Prediction, labels: Tensor, tie_break_order: Tensor) -> Tensor:
    """Return the scalar sum of 1 / rank over `labels` [batch, max_labels], which is padded with -1.

    `prediction` holds tensors, and `tie_break_order` is [topics].
    """
    scores = prediction.scores.detach()
    label_ids = labels.clamp(min=0)
    label_scores = scores.gather(1, label_ids).unsqueeze(-1)
    wins_tie = tie_break_order < tie_break_order[label_ids].unsqueeze(-1)
    precedes = (scores.unsqueeze(1) > label_scores) | ((scores.unsqueeze(1) == label_scores) & wins_tie)
    if prediction.allowed is not None or prediction.sequence is not None:
        tiers = _compute_tiers(prediction)
        label_tiers = tiers.gather(1, label_ids).unsqueeze(-1)
        precedes = (tiers.unsqueeze(1) > label_tiers) | ((tiers.unsqueeze(1) == label_tiers) & precedes)
    return ((labels >= 0) / (1 + precedes.sum(-1)).double()).sum()


def _compute_tiers(prediction: Prediction) -> Tensor:
    """Return each topic's tier, [batch, topics]. A higher tier ranks first, whatever the scores.

    Topics outside `allowed` have tier 0, the others 1, and the topics of `sequence` descending tiers above those.
    """
    batch_size, topic_count = prediction.scores.shape
    # An extra column 0 receives the padding of `sequence`.
    tiers = torch.ones(batch_size, 1 + topic_count, dtype=torch.int32, device=prediction.scores.device)
    if prediction.allowed is not None:
        tiers[:, 1:] = prediction.allowed.bool()
    if (sequence := prediction.sequence) is not None:
        sequence_tiers = torch.arange(sequence.shape[1] + 1, 1, -1, dtype=torch.int32, device=tiers.device)
        tiers.scatter_reduce_(1, sequence + 1, sequence_tiers.expand_as(sequence), "amax")
    return tiers[:, 1:]
