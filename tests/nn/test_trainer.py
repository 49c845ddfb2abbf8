from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

from bench import BenchError
from bench.metadata import EpochMetrics
from bench.model import RunContext
from bench.nn.trainer import Stage, Trainer, TrainingSettings

COLUMNS = {"x": np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)}


class TrainingResult(NamedTuple):
    final_weight: torch.Tensor
    curve: list[EpochMetrics]
    epoch_weights: list[torch.Tensor]


def train_linear_model(
    validation_scores, workdir=None, max_steps=0, learning_rate=0.01, progress=RunContext.progress, **overrides
):
    """Train for at most 6 epochs of 4 steps. Exhausting `validation_scores` interrupts training with StopIteration."""
    torch.manual_seed(0)
    settings, score_iterator, epoch_weights = TrainingSettings(patience=2, **overrides), iter(validation_scores), []
    module = nn.Sequential(nn.Dropout(settings.dropout), nn.Linear(4, 1))

    def compute_loss(batch):
        return module(batch["x"]).square().mean()

    def validate_epoch():
        assert not module.training
        assert not torch.is_grad_enabled()
        epoch_weights.append(module[1].weight.clone())
        return next(score_iterator)

    stage = Stage(
        "topic",
        module,
        COLUMNS,
        compute_loss,
        validate_epoch,
        learning_rate,
        batch_size=16,
        epochs=6,
        max_steps=max_steps,
    )
    optimizer = torch.optim.Adam(module.parameters(), fused=True)
    context = RunContext(workdir=workdir, progress=progress)
    curve = Trainer(stage, settings, context, optimizer, lambda step, epoch: 1 / step).run_stage()
    return TrainingResult(module[1].weight, curve, epoch_weights)


def test_early_stopping_restores_best_epoch():
    result = train_linear_model([1, 3, 2, 3, 9])
    assert [epoch.score for epoch in result.curve] == [1, 3, 2, 3]
    assert torch.equal(result.final_weight, result.epoch_weights[1])
    assert not torch.equal(result.final_weight, result.epoch_weights[3])


def test_training_stops_at_epoch_limit():
    assert len(train_linear_model(range(99)).curve) == 6


def test_training_stops_at_step_limit():
    assert [epoch.steps for epoch in train_linear_model(range(99), max_steps=9).curve] == [4, 8, 9]


def test_gradient_accumulation_matches_full_batch():
    actual = train_linear_model(range(6), dropout=0, micro_batch=5).final_weight
    torch.testing.assert_close(actual, train_linear_model(range(6), dropout=0).final_weight)


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_resumed_stage_matches_uninterrupted_stage(tmp_path, is_corrupt):
    expected = train_linear_model(range(6))
    with pytest.raises(StopIteration):
        train_linear_model(range(3), tmp_path)
    if is_corrupt:
        checkpoint_path = tmp_path / "topic.pt"
        content = bytearray(checkpoint_path.read_bytes())
        content[content.rindex(expected.epoch_weights[2].numpy().tobytes())] ^= 0xFF
        checkpoint_path.write_bytes(content)
    actual = train_linear_model(range(0 if is_corrupt else 3, 6), tmp_path)
    assert len(actual.epoch_weights) == (6 if is_corrupt else 3)
    assert torch.equal(actual.final_weight, expected.final_weight)
    # A finished stage is not retrained, so it consumes no validation score.
    assert torch.equal(train_linear_model([], tmp_path).final_weight, expected.final_weight)


def test_training_resumes_within_epoch(tmp_path, monkeypatch):
    def interrupt_seventh_step(activity, fraction):
        progress_fractions.append(fraction)
        assert len(progress_fractions) != 7

    progress_fractions, expected = [], train_linear_model(range(6))
    monkeypatch.setattr("bench.nn.trainer.CHECKPOINT_INTERVAL_SECONDS", 0)
    with pytest.raises(AssertionError):
        train_linear_model(range(6), tmp_path, progress=interrupt_seventh_step)
    actual = train_linear_model(range(1, 6), tmp_path, progress=interrupt_seventh_step)
    assert progress_fractions[6:8] == [0.5, 0.5]
    assert len(progress_fractions) == 6 * 4 + 1
    assert torch.equal(actual.final_weight, expected.final_weight)
    assert [epoch.loss for epoch in actual.curve] == [epoch.loss for epoch in expected.curve]


def test_diverging_loss_raises_error():
    with pytest.raises(BenchError, match="Lower its learning rate"):
        train_linear_model(range(6), learning_rate=1e30)


def test_bfloat16_training_is_reproducible_and_differs_from_float32():
    float32_weight, bfloat16_weight, repeated_weight = (
        train_linear_model(range(9), precision=precision).final_weight
        for precision in ("float32", "bfloat16", "bfloat16")
    )
    assert torch.equal(bfloat16_weight, repeated_weight)
    assert not torch.equal(bfloat16_weight, float32_weight)
