"""Reply inference: generate a reply from the predicted topics, then compute the reference's loss and rank."""

import random
from collections.abc import Sequence

from bench.data.examples import Example, Query
from bench.inference.batch_inference import (
    QUERY_BATCH_SIZE,
    generate_reply_batch,
    iter_query_batches,
    validate_output_array,
)
from bench.inference.topics import rank_batch_topics
from bench.model import REPLY_TOPIC_COUNT, Model
from bench.scoring.model_output import ModelOutput
from bench.scoring.ranking import compute_label_ranks

CANDIDATE_COUNT = 20


def generate_replies(
    model: Model, examples: Sequence[Example], topics: tuple[str, ...], batch_size: int = QUERY_BATCH_SIZE
) -> list[ModelOutput]:
    """Return one output per example, in order, with the reply and, if `model` predicts topics, the topic ranking."""
    outputs: dict[int, ModelOutput] = {}
    reply_pool = sorted({example.reply or "" for example in examples})
    for indices in iter_query_batches(examples, batch_size):
        model.context.progress("answering", len(outputs) / len(examples))
        batch = [examples[index] for index in indices]
        batch_outputs = (
            rank_batch_topics(model, batch, topics) if model.predicts_topics else [ModelOutput() for _ in batch]
        )
        _add_replies(model, batch, batch_outputs, reply_pool)
        outputs.update(zip(indices, batch_outputs, strict=True))
    return [outputs[index] for index in range(len(examples))]


def _add_replies(model: Model, examples: list[Example], outputs: list[ModelOutput], reply_pool: list[str]) -> None:
    """Set `reply` on each of `outputs`, and also `loss` and `reference_rank` if `model` supports them."""
    queries = [example.query for example in examples]
    reply_topics = [output.topics[:REPLY_TOPIC_COUNT] for output in outputs]
    references = [example.reply or "" for example in examples]
    # Generate the replies before the model receives any reference.
    for output, reply in zip(outputs, generate_reply_batch(model, queries, reply_topics), strict=True):
        output.reply = reply
    if (losses := model.reply_losses(queries, reply_topics, references)) is not None:
        for output, loss in zip(outputs, validate_output_array(model, "reply_losses", losses, queries), strict=True):
            output.loss = round(float(loss), 4)
    candidates = [
        _sample_candidates(query, reference, reply_pool) for query, reference in zip(queries, references, strict=True)
    ]
    if (scores := model.score_replies(queries, reply_topics, candidates)) is not None:
        scores = validate_output_array(model, "score_replies", scores, queries, len(candidates[0]))
        reference_indices = [[row.index(reference)] for row, reference in zip(candidates, references, strict=True)]
        for output, rank in zip(outputs, compute_label_ranks(scores, reference_indices), strict=True):
            output.reference_rank = int(rank)


def _sample_candidates(query: Query, reference: str, reply_pool: list[str]) -> list[str]:
    """Return up to `CANDIDATE_COUNT` replies from `reply_pool`, with `reference` at a random index.

    The RNG is seeded with `query.id`, so all models get the same candidates.
    """
    rng = random.Random(query.id)
    candidates = rng.sample(reply_pool, min(CANDIDATE_COUNT, len(reply_pool)))
    if reference not in candidates:
        candidates[rng.randrange(len(candidates))] = reference
    return candidates
