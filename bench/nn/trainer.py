"""The shared training loop, with early stopping, restoration of the best epoch's weights, and resumable checkpoints."""

import math
import time
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from bench.errors import BenchError
from bench.files import atomic_write
from bench.metadata import EpochMetrics
from bench.model import RunContext
from bench.nn.batching import Batch, Columns, count_rows, shuffle_batches
from bench.nn.cuda.graphed_step import GraphedStep
from bench.nn.early_stopping import count_epochs_since_best, has_converged
from bench.nn.precision import Precision, resolve_precision
from bench.nn.step import EagerStep
from bench.settings import Settings

CHECKPOINT_INTERVAL_SECONDS = 600
"""The interval between checkpoints within an epoch."""
CHECKPOINT_PARAMETERS_PER_SECOND = 1_000_000
"""An epoch ends with a checkpoint if the last one is older than the parameter count divided by this.

A checkpoint takes 16 bytes per parameter, so at 400 MB/s saving takes at most 4% of the training time.
"""


class TrainingSettings(Settings):
    """Hyperparameters of the shared training loop."""

    learning_rate: PositiveFloat = 1e-3
    batch_size: PositiveInt = 64
    patience: PositiveInt = 3
    """Early stopping ends a stage after this many epochs without an improvement of the validation score."""
    min_gain: NonNegativeFloat = 0.0
    """On a large split, a stage also ends once two epochs average a relative gain below this. 0 disables."""
    epochs: NonNegativeInt = 0
    """The maximum number of epochs of the topic stage, or 0 for no limit."""
    max_steps: NonNegativeInt = 0
    """The maximum number of optimizer steps of the topic stage, or 0 for no limit."""
    micro_batch: NonNegativeInt = 0
    """The micro-batch size for gradient accumulation, which saves memory. 0 disables accumulation."""
    predict_batch_size: PositiveInt = 128
    weight_decay: NonNegativeFloat = 0.0
    clip: NonNegativeFloat = 0.0
    """The maximum gradient norm, or 0 to disable gradient clipping."""
    dropout: float = Field(0.1, ge=0, lt=1)
    precision: Precision = "auto"
    """The precision of matrix products in training. `auto` selects bfloat16 where it is supported and faster."""


@dataclass(frozen=True)
class Stage:
    """The specification of one network's training: its data, loss, validation function and limits."""

    name: str
    module: nn.Module
    """The network. Only the parameters with `requires_grad` are trained."""
    columns: Columns
    loss: Callable[[Batch], Tensor]
    validate: Callable[[], float]
    """Returns the validation score; higher is better. It is called in evaluation mode, with gradients disabled."""
    learning_rate: float
    batch_size: int
    epochs: int
    max_steps: int = 0
    by_length: Sequence[str] = ()
    has_fixed_length: bool = False
    """Whether the method prescribes the stage's length, so that reaching the limit counts as convergence."""


@dataclass
class Trainer:
    """Trains one `Stage`, and resumes from its checkpoint in `context.workdir` if there is one."""

    stage: Stage
    settings: TrainingSettings
    context: RunContext
    optimizer: torch.optim.Optimizer
    get_learning_rate_factor: Callable[[int, int], float]
    """Returns the multiplier of the learning rate for a step (1-based) and an epoch (0-based)."""
    curve: list[EpochMetrics] = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    epoch_progress: tuple[int, float, float] = (0, 0.0, 0.0)
    """The current epoch's step count, loss sum and elapsed seconds, as of the last checkpoint."""

    def run_stage(self) -> list[EpochMetrics]:
        """Train until early stopping or a limit, restore the best epoch's weights, and return each epoch's metrics."""
        if not count_rows(self.stage.columns):
            raise BenchError(f"The training split has no example for the {self.stage.name} stage.")
        self._load_checkpoint()
        self._last_save_time = time.perf_counter()
        parameter_count = sum(tensor.numel() for tensor in self._get_trainable_state().values())
        min_save_interval = min(parameter_count // CHECKPOINT_PARAMETERS_PER_SECOND, CHECKPOINT_INTERVAL_SECONDS)
        while not self._is_finished():
            self.curve.append(self._train_epoch())
            self.epoch_progress = 0, 0.0, 0.0
            self.context.log(self.curve[-1])
            if count_epochs_since_best([epoch.score for epoch in self.curve]) == 0:
                self.best_weights = {
                    name: tensor.to("cpu", copy=True) for name, tensor in self._get_trainable_state().items()
                }
            if self._is_finished() or time.perf_counter() - self._last_save_time >= min_save_interval:
                self._save_checkpoint()
        self.stage.module.load_state_dict(self.best_weights, strict=False)
        self.stage.module.eval()
        self.optimizer.zero_grad()
        return self.curve

    @property
    def converged(self) -> bool:
        """Whether the stage has a fixed length or ended by early stopping, not by a limit. Valid after `run_stage`."""
        return self.stage.has_fixed_length or self._has_converged()

    @cached_property
    def precision(self) -> str:
        """The resolved training precision: `float32` or `bfloat16`."""
        return resolve_precision(self.settings.precision, self.context.device, self.stage.module)

    @cached_property
    def step(self) -> EagerStep:
        """Executes the optimizer steps: as CUDA graphs on a GPU, and otherwise eagerly."""
        stage, settings, device = self.stage, self.settings, self.context.device
        return (GraphedStep if device.startswith("cuda") else EagerStep)(
            stage.module,
            stage.columns,
            stage.loss,
            self.optimizer,
            device,
            self.precision,
            settings.clip,
            settings.micro_batch,
        )

    def _has_converged(self) -> bool:
        scores, settings = [epoch.score for epoch in self.curve], self.settings
        return has_converged(scores, count_rows(self.stage.columns), settings.patience, settings.min_gain)

    def _is_finished(self) -> bool:
        """Return whether the stage has converged, or has reached `stage.epochs` or `stage.max_steps`."""
        return bool(self.curve) and (
            0 < self.stage.epochs <= len(self.curve)
            or self._has_converged()
            or 0 < self.stage.max_steps <= self.curve[-1].steps
        )

    def _train_epoch(self) -> EpochMetrics:
        """Train one epoch, continuing from `epoch_progress`, then validate and return the epoch's metrics."""
        stage, epoch_index, (completed_steps, loss, elapsed_seconds) = self.stage, len(self.curve), self.epoch_progress
        start_time = time.perf_counter() - elapsed_seconds
        previous_epoch = (
            self.curve[-1]
            if self.curve
            else EpochMetrics(stage="", epoch=0, steps=0, examples=0, loss=0, score=0, seconds=0)
        )
        rng = np.random.default_rng([self.context.seed, epoch_index])
        batches = shuffle_batches(stage.columns, stage.batch_size, stage.by_length, rng)
        batches = batches[: stage.max_steps - previous_epoch.steps if stage.max_steps else None]
        stage.module.train()
        self.step.start_epoch(batches)
        loss_sum = torch.tensor(loss, device=self.context.device)
        for position, rows in enumerate(batches[completed_steps:], completed_steps):
            self.context.progress(f"{stage.name}, epoch {epoch_index + 1}", position / len(batches))
            factor = self.get_learning_rate_factor(previous_epoch.steps + position + 1, epoch_index)
            loss_sum += self._train_step(rows, stage.learning_rate * factor)
            if time.perf_counter() - self._last_save_time > CHECKPOINT_INTERVAL_SECONDS:
                self.epoch_progress = position + 1, loss_sum.item(), time.perf_counter() - start_time
                self._save_checkpoint()
        loss = loss_sum.item() / len(batches)
        if not math.isfinite(loss):
            raise BenchError(
                f"The {stage.name} loss became {loss} in epoch {epoch_index + 1}. Lower its learning rate."
            )
        stage.module.eval()
        with torch.no_grad():
            score = stage.validate()
        return EpochMetrics(
            stage=stage.name,
            epoch=epoch_index + 1,
            steps=previous_epoch.steps + len(batches),
            examples=previous_epoch.examples + sum(map(len, batches)),
            loss=round(loss, 5),
            score=round(score, 6),
            seconds=round(previous_epoch.seconds + time.perf_counter() - start_time, 2),
            replayed_steps=self.step.replay_count,
            eager_reason=self.step.eager_reason,
        )

    def _train_step(self, rows: np.ndarray, learning_rate: float) -> Tensor:
        """Take one optimizer step on the examples at the indices `rows`, and return their detached scalar loss."""
        return self.step.run(rows, learning_rate)

    def _get_trainable_state(self) -> dict[str, Tensor]:
        """Return the state dict without frozen parameters, since a frozen LoRA base model is too large to copy."""
        state = self.stage.module.state_dict(keep_vars=True)
        return {
            name: tensor.detach()
            for name, tensor in state.items()
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
        }

    @property
    def _checkpoint_path(self) -> Path | None:
        return self.context.workdir / f"{self.stage.name}.pt" if self.context.workdir else None

    def _save_checkpoint(self) -> None:
        """Write the training state atomically. For a finished stage, omit the current weights and the optimizer."""
        self._last_save_time = time.perf_counter()
        if self._checkpoint_path is None:
            return
        state: dict[str, Any] = {
            "curve": [epoch.model_dump() for epoch in self.curve],
            "best": self.best_weights,
            "epoch_progress": self.epoch_progress,
            "rng_state": torch.get_rng_state(),
        }
        if self.context.device.startswith("cuda"):
            state["cuda_rng_state"] = torch.cuda.get_rng_state(self.context.device)
        if not self._is_finished():
            state |= {"weights": self._get_trainable_state(), "optimizer": self.optimizer.state_dict()["state"]}
        with atomic_write(self._checkpoint_path) as temporary_path, temporary_path.open("wb") as file:
            torch.save(state, file)

    def _load_checkpoint(self) -> None:
        """Restore the training state. If the checkpoint is missing or corrupt, the stage starts from the beginning."""
        if self._checkpoint_path is None or not _is_valid_checkpoint(self._checkpoint_path):
            return
        state = torch.load(self._checkpoint_path, map_location="cpu", weights_only=True)
        self.curve, self.best_weights = [EpochMetrics(**epoch) for epoch in state["curve"]], state["best"]
        self.epoch_progress = state["epoch_progress"]
        torch.set_rng_state(state["rng_state"])
        if "cuda_rng_state" in state and self.context.device.startswith("cuda"):
            torch.cuda.set_rng_state(state["cuda_rng_state"], self.context.device)
        if not self._is_finished():
            self.stage.module.load_state_dict(state["weights"], strict=False)
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]})


def _is_valid_checkpoint(path: Path) -> bool:
    """Return whether `path` is a zip archive with correct checksums, which torch writes but does not verify."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False
