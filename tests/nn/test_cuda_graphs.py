"""Training and decoding with CUDA graphs give the results of eager execution, or fall back to it with a reason."""

import random
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

from bench.model import REPLY_TOPIC_COUNT, RunContext
from bench.nn.batching import Ragged
from bench.nn.decoding import StandardDecoderState
from bench.nn.functions import lookup, masked_mean
from bench.nn.search import GreedySearch, _build_step_function
from bench.nn.trainer import Stage, Trainer, TrainingSettings
from bench.nn.transformer import Memory, TokenEmbedding, Transformer
from bench.registry import Registry
from bench.testing import ModelFixture
from tests.nn.simulated_cuda import simulate_cuda


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """A GPU, or the CPU with simulated CUDA graphs."""
    if request.param == "cpu":
        simulate_cuda(monkeypatch)
    return request.param


class Regression(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.table, self.output = nn.Parameter(torch.randn(20, 8)), nn.Linear(8, 1)
        self.fault, self.call_count = fault, 0

    def forward(self, batch):
        vectors = lookup(self.table, batch["ids"])
        pooled = vectors.mean(1) if self.fault == "padding" else masked_mean(vectors, batch["ids"] >= 0)
        loss = (self.output(pooled) - 1).square().mean()
        is_capturing = torch.cuda.is_current_stream_capturing()
        if self.fault == "item" or (self.fault == "capture" and is_capturing):
            loss.item()
        elif self.fault == "counter":
            self.call_count += 1
        elif self.fault == "shape" and not self.training and (batch["ids"][:, -1] < 0).all():
            raise ValueError("the last column is empty")
        elif self.fault == "random":
            random.random()
        return loss * 2 if self.fault == "replay" and is_capturing else loss


def train_regression(device, fault=""):
    """Return the curve and the final weights of three epochs with a decaying learning rate."""
    torch.manual_seed(0)
    rng, network, scores = np.random.default_rng(0), Regression(fault).to(device), iter(range(3))
    columns = {"ids": Ragged(rng.integers(20, size=rng.integers(1, 12)) for _ in range(42))}
    stage = Stage("topic", network, columns, network, lambda: next(scores), 0.05, batch_size=4, epochs=3)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    settings, context = TrainingSettings(precision="float32", clip=1.0), RunContext(device=device)
    curve = Trainer(stage, settings, context, optimizer, lambda step, epoch: 1 / step).run_stage()
    return curve, network.state_dict()


def test_replayed_training_equals_eager_training(device, monkeypatch):
    curve, actual = train_regression(device)
    monkeypatch.setenv("BENCH_CUDA_GRAPHS", "0")
    assert [(epoch.replayed_steps, epoch.eager_reason) for epoch in curve] == [(10, "")] * 3
    torch.testing.assert_close(actual, train_regression(device)[1], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("item", "waits for the device"),
        ("counter", "changes Python state"),
        ("random", "changes Python state"),
        ("padding", "padding changes the loss"),
        ("shape", "fails on a padded batch"),
        ("replay", "differ in their loss"),
        ("capture", "capture failed"),
    ],
)
def test_uncapturable_step_trains_eagerly(fault, reason, device, monkeypatch):
    curve, actual = train_regression(device, fault)
    assert reason in curve[-1].eager_reason
    assert torch.rand(1, device=device) < 1  # The random generator is not left in capture mode.
    monkeypatch.setenv("BENCH_CUDA_GRAPHS", "0")
    torch.testing.assert_close(actual, train_regression(device, fault)[1], rtol=1e-4, atol=1e-5)


@torch.no_grad()
def test_replayed_decoding_equals_eager_decoding(device):
    torch.manual_seed(0)
    embedding, decoder = TokenEmbedding(30, 8, 0.0), Transformer(8, 1, 2, 0.0, memory_count=1, causal=True)
    memories = [Memory(9 * torch.randn(5, 3, 8, device=device), torch.ones(5, 3, dtype=torch.bool, device=device))]
    vocabulary, start_tokens = SimpleNamespace(end=1, suppressed_token_ids=[0]), torch.zeros(5, device=device).long()
    searches = []
    for is_replayed in (False, True):
        state = StandardDecoderState(embedding.to(device), decoder.to(device), memories)
        searches.append(search := GreedySearch(state, start_tokens, vocabulary, 9, 2))
        search.run_step()
        with patch.object(torch.Tensor, "is_cpu", False):
            run_step = _build_step_function(search, state.make_static(8)) if is_replayed else search.run_step
        assert run_step.__name__ == ("replay" if is_replayed else "run_step")
        for _ in range(8):
            run_step()
    assert searches[0].tokens.tolist() == searches[1].tokens.tolist()


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("name", Registry().list_models_in_groups("main", "other"))
def test_builtin_model_uses_graphs(name, device, monkeypatch, caplog):
    model_class = Registry().load_model_class(name)
    fixture = ModelFixture(model_class, device)
    if device == "cpu":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
        monkeypatch.setattr("torch.backends.mkldnn.enabled", False)  # The simulation cannot replay oneDNN's LSTM.
    limits = {key: 5 for key in ("max_steps", "reply_max_steps") if key in model_class.Settings.model_fields}
    model = fixture.train_model("reply" if "reply" in model_class.tasks else "topic", **limits)
    epochs = [*model.curve, *(model.context.topic_fit.curve if model.context.topic_fit else [])]
    assert {epoch.eager_reason for epoch in epochs} == {""}
    assert all(epoch.replayed_steps for epoch in epochs)
    if "reply" in model_class.tasks:
        queries = fixture.build_queries("reply")
        reply_topics = [list(range(REPLY_TOPIC_COUNT * model.predicts_topics))] * len(queries)
        if device == "cpu":
            monkeypatch.setattr(torch.Tensor, "is_cuda", True)
        actual = model.generate(queries, reply_topics)
        monkeypatch.setenv("BENCH_CUDA_GRAPHS", "0")
        assert actual == model.generate(queries, reply_topics)
        assert "CUDA graphs" not in caplog.text
