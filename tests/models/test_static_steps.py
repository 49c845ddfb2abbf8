"""What a CUDA graph requires of each model's training and decoding steps. None of these tests needs a GPU."""

from copy import deepcopy
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch

from bench.model import REPLY_TOPIC_COUNT
from bench.nn.batching import count_rows, get_padding_sides, make_batch, select_arrays, shuffle_batches, to_batch
from bench.nn.constant_noise import ConstantNoise
from bench.nn.generator import Generator
from bench.nn.model import NeuralModel
from bench.nn.padding import MAX_BUCKETS, ShapeBuckets, get_shapes, pad_arrays
from bench.nn.search import GreedySearch
from bench.registry import Registry
from bench.testing import ModelFixture

REGISTRY = Registry()
MODEL_NAMES = [name for name in REGISTRY.entries if issubclass(REGISTRY.load_model_class(name), NeuralModel)]
CAPTURED_MODEL_NAMES = [name for name in MODEL_NAMES if REGISTRY.entries[name].group != "optional"]
"""The local language models run transformers' `forward`, which may wait for the device."""
GENERATOR_NAMES = [name for name in CAPTURED_MODEL_NAMES if issubclass(REGISTRY.load_model_class(name), Generator)]


@cache
def get_trained_model(name):
    """Return the fixture, the model after one step of each stage, and a copy of `(stage, owner)` for each stage."""
    model_class, stages, train_stage = REGISTRY.load_model_class(name), [], NeuralModel.train_stage

    def record_stage(model, stage):
        stages.append(deepcopy((stage, model)))  # A later stage may freeze this one's weights.
        train_stage(model, stage)

    fixture = ModelFixture(model_class)
    overrides = {"max_steps": 1, "reply_max_steps": 1, "dropout": 0.0, "copy_head": model_class.takes_copy_head}
    overrides = {key: value for key, value in overrides.items() if key in model_class.Settings.model_fields}
    with patch.object(NeuralModel, "train_stage", record_stage):
        model = fixture.train_model("reply" if "reply" in model_class.tasks else "topic", **overrides)
    return fixture, model, stages


def compute_loss_and_gradients(stage, arrays):
    stage.module.train().zero_grad()
    with ConstantNoise(), patch("torch.nn.functional.dropout", lambda tensor, *_, **__: tensor):
        (loss := stage.loss(to_batch(arrays, "cpu"))).backward()
    stage.module.eval()
    gradients = {name: tensor.grad for name, tensor in stage.module.named_parameters() if tensor.grad is not None}
    return gradients | {"loss": loss.detach()}


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_padding_changes_neither_loss_nor_gradients(name):
    for stage, _ in deepcopy(get_trained_model(name)[2]):
        batches = [(np.array([0, 4]) + offset) % count_rows(stage.columns) for offset in range(40)]
        selections = [select_arrays(stage.columns, rows) for rows in batches]
        arrays = min(selections, key=lambda selection: sum(array.size for array in selection.values()))
        sides = get_padding_sides(stage.columns, batches[0])
        shapes = ShapeBuckets(list(map(get_shapes, selections)), sides).buckets[-1]
        assert shapes != get_shapes(arrays) or not sides
        expected = compute_loss_and_gradients(stage, arrays)
        actual = compute_loss_and_gradients(stage, pad_arrays(arrays, shapes, sides))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_epoch_has_few_shapes(name):
    for stage, _ in get_trained_model(name)[2]:
        epochs = [shuffle_batches(stage.columns, 4, stage.by_length, np.random.default_rng(seed)) for seed in (0, 1)]
        shapes = [
            [get_shapes(select_arrays(stage.columns, rows)) for rows in epoch if len(rows) == 4] for epoch in epochs
        ]
        buckets = ShapeBuckets(shapes[0], get_padding_sides(stage.columns, epochs[0][0]))
        assert None not in [buckets.find_bucket(batch_shapes) for epoch in shapes for batch_shapes in epoch]
        assert len(buckets.buckets) < MAX_BUCKETS


@pytest.mark.parametrize("name", GENERATOR_NAMES)
@torch.no_grad()
def test_static_cache_gives_same_tokens_and_logits(name):
    fixture, model, _ = get_trained_model(name)
    queries = fixture.build_queries("reply")[:6]
    reply_topics = [range(REPLY_TOPIC_COUNT * model.predicts_topics)] * len(queries)
    batch, outputs = next(model.iter_batches(model.encode_reply(queries, reply_topics))), []
    for is_static in (False, True):
        search = GreedySearch(model.start(batch), torch.full((6,), model.vocabulary.start), model.vocabulary, 8, 2)
        search.run_step()
        if is_static:
            tensors = [search.tokens, search.length, search.is_finished, *search.decoder_state.make_static(7)]
            assert len(tensors) > 3
            # A step can be undone by restoring these tensors, as the warm-up before a capture requires.
            saved_tensors = [tensor.clone() for tensor in tensors]
            search.run_step()
            for tensor, saved_tensor in zip(tensors, saved_tensors, strict=True):
                tensor.copy_(saved_tensor)
        outputs.append(([search.run_step() for _ in range(7)], search.tokens))
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CAPTURED_MODEL_NAMES)
def test_step_runs_on_meta_device(name):
    """A meta tensor has no values, so a step that reads one on the host fails."""
    for stage, owner in deepcopy(get_trained_model(name)[2]):
        owner.to("meta")
        stage.module.to("meta").train().zero_grad()
        stage.loss(make_batch(stage.columns, np.arange(2), "meta")).backward()
        assert any(parameter.grad is not None for parameter in stage.module.parameters())
