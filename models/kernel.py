"""Kernel: a learned function of the cosine similarity between topics. See docs/models/kernel.md."""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from bench.data.examples import Query, TrainingData
from bench.metadata import PublishedResult
from bench.model import Prediction
from bench.nn.batching import Batch, Columns, DeduplicatedColumn
from bench.nn.functions import lookup, masked_mean
from bench.nn.precision import disable_autocast
from bench.settings import Range

from ._keyword_guided import (
    TANG_CITATION,
    KeywordGuidedRetriever,
    KeywordGuidedSettings,
    compute_closeness_mask,
    has_targets,
)

KERNEL_COUNT = 10
SIGMA = 0.1
"""Width of each Gaussian kernel."""


class KernelSettings(KeywordGuidedSettings):
    patience: PositiveInt = 2


class KernelNetwork(nn.Module):
    """Scores a topic as w · Σ_i φ_i + b, where φ_i are the kernel features of its cosine with current topic i."""

    means: Tensor

    def __init__(self, topic_embeddings: nn.Parameter, use_closeness_rule: bool) -> None:
        super().__init__()
        self.topic_embeddings, self.use_closeness_rule = topic_embeddings, use_closeness_rule
        self.register_buffer("means", torch.arange(1, KERNEL_COUNT + 1) / KERNEL_COUNT, persistent=False)
        self.output = nn.Linear(KERNEL_COUNT, 1)

    def forward(self, batch: Batch) -> Prediction:
        """Return the topic scores, [batch, topics], the closeness mask if it applies, and a summary, [batch, width]."""
        # Autocast is disabled because the bfloat16 rounding error of a cosine is about SIGMA / 20.
        with disable_autocast(self.topic_embeddings.device):
            unit_vectors = functional.normalize(self.topic_embeddings, dim=-1)
            cosines = lookup(unit_vectors, batch["sources"]) @ unit_vectors.T
            # w · Σ_i φ_i = Σ_i w · φ_i, so each distinct current topic of the batch is scored once.
            scores_by_source = self.compute_weighted_kernels(cosines)
            scores = lookup(scores_by_source, batch["sources_index"]).sum(1) + self.output.bias
        # The closeness rule affects the ranking only: the training loss covers all topics.
        allowed = (
            compute_closeness_mask(self.topic_embeddings, batch)
            if self.use_closeness_rule and not self.training
            else None
        )
        # The method has no context vector, so the copy head's summary is the mean of the current topics' unit vectors.
        summary = masked_mean(lookup(unit_vectors, batch["current"]), batch["current"] >= 0)
        return Prediction(scores, allowed, summary=summary)

    def compute_weighted_kernels(self, cosines: Tensor) -> Tensor:
        """Return w · φ for each of `cosines`, [sources, topics].

        The derivative with respect to `cosines` is computed analytically, because autograd would need five more
        passes over all kernel values.
        """
        weight, detached_cosines = self.output.weight[0], cosines.detach()
        # Beyond 6 * SIGMA a kernel's value is below the rounding error, and underflow is slow on a CPU.
        kernel_values = (
            (detached_cosines / SIGMA - self.means.view(-1, 1, 1) / SIGMA).clamp_(-6, 6).square_().neg_().exp_()
        )
        weighted_sum = torch.tensordot(weight, kernel_values, 1)
        if not cosines.requires_grad:
            return weighted_sum
        derivative = (
            2
            / SIGMA**2
            * (
                torch.tensordot(weight.detach() * self.means, kernel_values, 1)
                - detached_cosines * weighted_sum.detach()
            )
        )
        return weighted_sum + derivative * (cosines - detached_cosines)


class Kernel(KeywordGuidedRetriever):
    """Ranks topics by Gaussian kernels over their cosines with the current ones, and retrieves a reply."""

    name = "kernel"
    title = "Kernel"
    group = "other"
    citation = TANG_CITATION
    takes_copy_head = True
    Settings = KernelSettings
    profiles = {"cpu": {"learning_rate": 2e-2}, "quick": {"max_steps": 40}}
    search = {"learning_rate": Range(1e-4, 1e-1, log=True)}
    published = [
        PublishedResult(
            family="tgredial",
            track="target",
            source="SGTA, Table 1",
            protocol="By label. Listed with the target, but far below copying it, so compare with no-target runs.",
            figures={"hit@1": 0.0418, "hit@3": 0.0957, "hit@5": 0.1125},
        )
    ]

    def build(self, data: TrainingData) -> nn.Module:
        """Return the untrained network. It applies the closeness rule if `data` has targets."""
        return KernelNetwork(self.build_embeddings(data, data.topics), has_targets(data))

    def encode(self, queries: Sequence[Query]) -> Columns:
        """Return the base columns and `sources`: the current topics, deduplicated within each batch."""
        return {
            **super().encode(queries),
            "sources": DeduplicatedColumn((query.current for query in queries), np.array, 0),
        }
