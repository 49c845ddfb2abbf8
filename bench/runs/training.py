"""The training stage: trains a model from a seed. All code reachable from here is hashed into `SourceHashes.fit`."""

import math
import random
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bench.data.corpus import Corpus
from bench.data.examples import TrainingData, build_training_data
from bench.model import Model, RunContext
from bench.nn.cpu.aten_overrides import override_cpu_kernels


def train_model(model_class: type[Model], settings: Any, context: RunContext, data: TrainingData) -> Model:
    """Seed the random generators with `context.seed`, and return an instance of `model_class` trained on `data`.

    A reply run without `context.topic_fit` first trains the topic model that the topic run of its seed would produce.
    """
    if context.task != "topic" and "topic" in model_class.tasks and context.topic_fit is None:
        seed = 1 if model_class.deterministic and "topic" not in model_class.seeded_tasks else context.seed
        workdir = context.workdir and context.workdir / "topic"
        if workdir:
            workdir.mkdir(exist_ok=True)
        topic_model = train_model(
            model_class, settings, replace(context, task="topic", seed=seed, workdir=workdir), data
        )
        context = replace(context, topic_fit=topic_model)
    random.seed(context.seed)
    np.random.seed(context.seed)
    torch.manual_seed(context.seed)
    with override_cpu_kernels():
        model = model_class(settings, context)
        model.train(data)
    return model


def build_run_training_data(
    corpus: Corpus, track: str, history: int, synthetic: bool, train_fraction: float
) -> TrainingData:
    """Return the training data of `corpus`, with the train split subsampled to `train_fraction`."""
    return build_training_data(subsample_train_split(corpus, train_fraction), track, history, synthetic)


def subsample_train_split(corpus: Corpus, train_fraction: float) -> Corpus:
    """Return a copy of `corpus` with `train_fraction` of its training dialogues, rounded up.

    The sample of a smaller fraction is a subset of that of a larger one, and is the same for every model and seed.
    """
    permutation = random.Random(0).sample(range(len(corpus.train)), len(corpus.train))
    selected_indices = sorted(permutation[: math.ceil(round(train_fraction * len(permutation), 6))])
    return replace(corpus, train=tuple(corpus.train[index] for index in selected_indices))
