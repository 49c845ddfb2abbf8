"""Writes learning curves for TensorBoard."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.errors import require_extra
from bench.metadata import EpochMetrics
from bench.runs.storage.record import RunRecord

LOG_DIRECTORY = "tensorboard"


def import_summary_writer() -> Any:
    """Return the `SummaryWriter` class. Raise `BenchError` if the `tensorboard` extra is not installed."""
    with require_extra("tensorboard"):
        import tensorboard  # noqa: F401
        from torch.utils.tensorboard import SummaryWriter
    return SummaryWriter


def add_epochs(output_directory: Path, record: RunRecord, epochs: Sequence[EpochMetrics]) -> None:
    """Append the loss and validation score of `epochs` to the event log of the run `record`, such as in training."""
    with import_summary_writer()(output_directory.joinpath(LOG_DIRECTORY, *record.path_components)) as writer:
        for epoch in epochs:
            writer.add_scalar(f"{epoch.stage}/loss", epoch.loss, epoch.epoch)
            writer.add_scalar(f"{epoch.stage}/validation", epoch.score, epoch.epoch)


def write_curve(output_directory: Path, record: RunRecord) -> None:
    """Write `record.curve`, replacing the events that were logged in training by this run or by a run it replaced."""
    shutil.rmtree(output_directory.joinpath(LOG_DIRECTORY, *record.path_components), ignore_errors=True)
    if record.curve:
        add_epochs(output_directory, record, record.curve)
