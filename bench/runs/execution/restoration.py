"""Rebuilds a stored topic model from the current classes, so that a reply run can continue from it.

A pickle is compatible only with the source code that wrote it. If `--keep-stored` accepted a change to that code,
the model is constructed again without training, and receives the stored tensors.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.data.examples import TrainingData
from bench.inference.batch_inference import predict_batch
from bench.metadata import EpochMetrics
from bench.model import Model, RunContext
from bench.runs.training import train_model

VERIFICATION_QUERY_COUNT = 64


def restore_topic_model(
    stored: Model, model_class: type[Model], settings: Any, context: RunContext, data: TrainingData
) -> Model | None:
    """Return an instance of `model_class` with the weights of `stored`, or None if its predictions would differ."""
    topic_context = replace(context, task="topic", seed=stored.context.seed, workdir=None, skip_training=True)
    model = train_model(model_class, settings, topic_context, data)
    if not _copy_tensors(stored, model, nn.Module.parameters):
        return None
    _copy_tensors(stored, model, nn.Module.buffers)  # Other buffers are derived from the data, as is verified below.
    model.curve = [EpochMetrics(**epoch.model_dump()) for epoch in stored.curve]
    model.converged = stored.converged
    queries = [example.query for example in data.valid.topic_examples[:VERIFICATION_QUERY_COUNT]]
    expected, actual = (predict_batch(candidate, queries, len(data.topics)).scores for candidate in (stored, model))
    return model if np.allclose(actual, expected, rtol=1e-3, atol=1e-3) else None


def _copy_tensors(source: Model, destination: Model, get_tensors: Callable[[nn.Module], Iterator[Tensor]]) -> bool:
    """Copy the tensors that `get_tensors` selects if their shapes match, and return whether they did."""
    sources, destinations = (
        [tensor for module in _iter_modules(model) for tensor in get_tensors(module)] for model in (source, destination)
    )
    if is_compatible := [tensor.shape for tensor in sources] == [tensor.shape for tensor in destinations]:
        with torch.no_grad():
            for source_tensor, destination_tensor in zip(sources, destinations, strict=True):
                destination_tensor.copy_(source_tensor)
    return is_compatible


def _iter_modules(model: Any) -> Iterator[nn.Module]:
    """Yield the modules of `model` and of its selector, in creation order, which survives renames."""
    for name, value in vars(model).items():
        if isinstance(value, nn.Module):
            yield value
        elif name == "selector":
            yield from _iter_modules(value)
