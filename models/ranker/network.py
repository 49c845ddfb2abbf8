"""The neural network that scores candidate topics."""

import numpy as np
import torch
from torch import Tensor, nn

from bench.nn.batching import Batch

BOTTLENECK_WIDTH = 32
EMBEDDING_DROPOUT = 0.3


class CandidateScorer(nn.Module):
    """Adds a residual to each candidate's base score from its features, its embedding and the pooled candidates."""

    embeddings: Tensor

    def __init__(self, feature_count: int, embeddings: np.ndarray, width: int, dropout: float) -> None:
        super().__init__()
        self.register_buffer("embeddings", 3 * torch.from_numpy(embeddings).float(), persistent=False)
        self.dropout = nn.Dropout(dropout)
        self.feature_projection = nn.Linear(feature_count, width)
        self.embedding_projection = nn.Sequential(
            nn.Linear(embeddings.shape[1], BOTTLENECK_WIDTH),
            nn.Dropout(EMBEDDING_DROPOUT),
            nn.Linear(BOTTLENECK_WIDTH, width),
        )
        self.state_projection, self.pooled_projection = nn.Linear(width, width // 2), nn.Linear(width, width // 2)
        self.output = nn.Sequential(nn.SiLU(), nn.Linear(width // 2, 1))

    def forward(self, batch: Batch) -> Tensor:
        """Return the candidates' scores, `[batch, candidates]`.

        `batch` contains `features`, `[batch, candidates, features]`, and `base` and `topics`, `[batch, candidates]`.
        """
        features, base_scores = batch["features"], batch["base"]
        # All candidates of a query use the same dropout mask, so that their scores remain comparable.
        features = features * self.dropout(torch.ones_like(features[:, :1]))
        states = nn.functional.silu(
            self.feature_projection(features) + self.embedding_projection(self.embeddings[batch["topics"]])
        )
        pooled = base_scores.softmax(-1).unsqueeze(1) @ states
        return base_scores + self.output(self.state_projection(states) + self.pooled_projection(pooled)).squeeze(-1)
