"""Measures each model's first optimizer steps, which floating-point rounding cannot change by more than `TOLERANCE`.

Rounding differs between processors, and longer training amplifies it until it is as large as seed noise.
"""

import json
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
from scipy.special import log_softmax

from bench.inference.batch_inference import predict_batch
from bench.model import REPLY_TOPIC_COUNT
from bench.nn.trainer import Trainer
from bench.registry import Registry
from bench.testing import ModelFixture

BASELINE_PATH = Path(__file__).parent / "baselines" / "first_steps.json"
TOLERANCE = 5e-4
"""Relative, and absolute for values near zero. SSE, AVX2 and AVX-512 kernels differ by at most 4e-5."""


def list_trained_models():
    """Return the built-in models that the shared trainer trains."""
    registry = Registry()
    return [name for name in registry.entries if "max_steps" in registry.load_model_class(name).Settings.model_fields]


def measure_first_steps(model_class):
    """Return the loss of every training step, by stage, and summaries of the resulting model's outputs."""
    fixture, measurements, train_step = ModelFixture(model_class), defaultdict(list), Trainer._train_step

    def record_step(trainer, *arguments):
        loss = train_step(trainer, *arguments)
        measurements[f"{trainer.stage.name} losses"].append(loss.item())
        return loss

    with patch.object(Trainer, "_train_step", record_step):
        model = fixture.train_model("reply" if "reply" in model_class.tasks else "topic", precision="float32")
    # Rounding can change the split of a boosted tree, and the order of a language model's ranking.
    if "topic" in model_class.tasks and model_class.group in ("main", "other"):
        queries = fixture.build_queries()[:4]
        scores = predict_batch(model.context.topic_fit or model, queries, len(fixture.corpus.topics)).scores
        # Normalized, because Adam amplifies the rounding error in the zero gradient of a shift common to all scores.
        measurements["top log-probabilities"] = log_softmax(scores, axis=1).max(1).tolist()
    if "reply" in model_class.tasks:
        examples = fixture.build_examples("reply")[:4]
        queries, replies = [example.query for example in examples], [example.reply for example in examples]
        reply_topics = [list(range(REPLY_TOPIC_COUNT * model_class.predicts_topics))] * len(queries)
        outputs = model.reply_losses(queries, reply_topics, replies)
        if outputs is None:
            outputs = model.score_replies(queries, reply_topics, [[reply] for reply in replies])
        if outputs is not None:
            measurements["reply outputs"] = np.ravel(outputs).tolist()
    return {name: [float(f"{value:.7g}") for value in values] for name, values in measurements.items()}


def load_baseline():
    return json.loads(BASELINE_PATH.read_bytes())


def write_baseline():
    registry = Registry()
    lines = [
        f' "{name}": {json.dumps(measure_first_steps(registry.load_model_class(name)))}'
        for name in list_trained_models()
    ]
    BASELINE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
