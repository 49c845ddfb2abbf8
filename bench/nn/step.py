"""One optimizer step, executed eagerly."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from bench.nn.batching import Batch, Columns, make_batch
from bench.nn.precision import make_autocast_context


@dataclass(eq=False)
class EagerStep:
    """Runs the forward pass, the backward pass, gradient clipping and the optimizer, one operator at a time."""

    module: nn.Module
    columns: Columns
    compute_loss: Callable[[Batch], Tensor]
    optimizer: torch.optim.Optimizer
    device: str
    precision: str
    max_grad_norm: float
    """0 disables gradient clipping."""
    micro_batch_size: int
    """0 disables gradient accumulation."""
    replay_count: int = 0
    """The number of steps in the current epoch that were replays of a CUDA graph."""
    eager_reason: str = ""
    """On a GPU, why steps do not run as CUDA graphs. It is empty if they do."""

    def start_epoch(self, batches: Sequence[np.ndarray]) -> None:
        """Prepare for an epoch whose batches have these row indices."""

    def run(self, rows: np.ndarray, learning_rate: float) -> Tensor:
        """Take one step on the examples at the indices `rows`, and return their detached scalar loss."""
        self._set_learning_rate(learning_rate)
        size = self.micro_batch_size or len(rows)
        chunks = (rows[start : start + size] for start in range(0, len(rows), size))
        return self.update_weights(
            (make_batch(self.columns, chunk, self.device), len(chunk) / len(rows)) for chunk in chunks
        )

    def update_weights(self, weighted_batches: Iterable[tuple[Batch, float]]) -> Tensor:
        """Accumulate the gradient of each batch's loss times its weight, step, and return the weighted total loss."""
        self.optimizer.zero_grad()
        total_loss = torch.zeros((), device=self.device)
        for batch, weight in weighted_batches:
            with make_autocast_context(self.device, self.precision):
                loss = self.compute_loss(batch) * weight
            loss.backward()
            total_loss += loss.detach()
        if self.max_grad_norm:
            nn.utils.clip_grad_norm_(self.module.parameters(), self.max_grad_norm)
        self.optimizer.step()
        return total_loss

    def _set_learning_rate(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
