"""Next-topic inference."""

from collections.abc import Sequence

import numpy as np

from bench.data.examples import Example
from bench.inference.batch_inference import QUERY_BATCH_SIZE, iter_query_batches, predict_batch
from bench.model import Model
from bench.scoring.model_output import STORED_TOPIC_COUNT, ModelOutput
from bench.scoring.ranking import (
    compute_label_ranks,
    compute_ranking_scores,
    get_tie_break_order,
    resolve_allowed_mask,
    select_top_topics,
)


def predict_topics(
    model: Model, examples: Sequence[Example], topics: tuple[str, ...], batch_size: int = QUERY_BATCH_SIZE
) -> list[ModelOutput]:
    """Return one output per example, in order, with the top-ranked topics and the rank of each label."""
    outputs: dict[int, ModelOutput] = {}
    for indices in iter_query_batches(examples, batch_size):
        model.context.progress("answering", len(outputs) / len(examples))
        batch_outputs = rank_batch_topics(model, [examples[index] for index in indices], topics)
        outputs.update(zip(indices, batch_outputs, strict=True))
    return [outputs[index] for index in range(len(examples))]


def rank_batch_topics(model: Model, examples: Sequence[Example], topics: tuple[str, ...]) -> list[ModelOutput]:
    """Return one output per example, from a single `predict` call on all `examples`."""
    prediction = predict_batch(model, [example.query for example in examples], len(topics))
    scores, tie_breakers = compute_ranking_scores(prediction), get_tie_break_order(topics)
    ranks = iter(compute_label_ranks(scores, [example.labels for example in examples], tie_breakers).tolist())
    top_topic_ids = select_top_topics(scores, STORED_TOPIC_COUNT, tie_breakers).tolist()
    allowed_mask = None if prediction.allowed is None else resolve_allowed_mask(prediction.allowed)
    outputs = []
    for row, example in enumerate(examples):
        outputs.append(output := ModelOutput(top_topic_ids[row], [next(ranks) for _ in example.labels]))
        if allowed_mask is not None:
            output.labels_allowed = sum(bool(allowed_mask[row, label]) for label in example.labels if label >= 0)
            output.mask_size = int(allowed_mask[row].sum())
        if prediction.personas is not None:
            output.personas = np.flatnonzero(prediction.personas[row]).tolist()
    return outputs
