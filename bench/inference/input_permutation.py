"""Reliance measurement: repeat the predictions with one input at a time replaced by that of another dialogue."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle

from bench.data.examples import Example, Query
from bench.inference.batch_inference import iter_query_batches, predict_batch
from bench.model import Model
from bench.scoring.model_output import STORED_TOPIC_COUNT, ModelOutput
from bench.scoring.ranking import compute_label_ranks, compute_ranking_scores, get_tie_break_order

MAX_SAMPLING_ATTEMPTS = 20
"""The maximum number of examples sampled from each pool to find another dialogue whose input differs."""


def _replace_text(query: Query, source_query: Query) -> Query:
    """Return `query` with the utterance texts of `source_query`, aligned at the latest turn and cycled if too few."""
    texts = cycle([utterance.text for utterance in reversed(source_query.history)] or [""])
    reversed_history = [replace(utterance, text=next(texts)) for utterance in reversed(query.history)]
    return replace(query, history=tuple(reversed(reversed_history)))


def _replace_path(query: Query, source_query: Query) -> Query:
    """Return `query` with the turn topics and rejected topics of `source_query`, aligned at the latest turn."""
    turn_count = len(query.turn_topics)
    turn_topics = ((),) * turn_count + source_query.turn_topics
    history_topics = turn_topics[len(turn_topics) - len(query.history) :]
    history = tuple(
        replace(utterance, topics=topics) for utterance, topics in zip(query.history, history_topics, strict=True)
    )
    return replace(
        query, history=history, turn_topics=turn_topics[len(turn_topics) - turn_count :], rejected=source_query.rejected
    )


INPUT_PERMUTERS: dict[str, Callable[[Query, Query], Query]] = {
    "personas": lambda query, source_query: replace(query, personas=source_query.personas),
    "text": _replace_text,
    "path": _replace_path,
    "target": lambda query, source_query: replace(query, target=source_query.target),
}


def add_permuted_ranks(
    model: Model, examples: Sequence[Example], topics: tuple[str, ...], outputs: list[ModelOutput]
) -> None:
    """Store in `outputs` the rank of each label under each permuted input.

    Call it after all other inference, since a permuted query can contain the labels of another query.
    """
    for input_name in INPUT_PERMUTERS:
        if (queries := permute_input(examples, input_name)) == [example.query for example in examples]:
            continue  # The dataset does not have this input.
        for indices in iter_query_batches(examples):
            model.context.progress(f"reliance on the {input_name}", indices[0] / len(examples))
            scores = compute_ranking_scores(predict_batch(model, [queries[index] for index in indices], len(topics)))
            batch_ranks = iter(
                compute_label_ranks(scores, [examples[index].labels for index in indices], get_tie_break_order(topics))
            )
            for index in indices:
                ranks = [float(next(batch_ranks)) for _ in examples[index].labels]
                outputs[index].spoilt[input_name] = [rank if rank <= STORED_TOPIC_COUNT else math.inf for rank in ranks]


def permute_input(examples: Sequence[Example], input_name: str) -> list[Query]:
    """Return each example's query with the input `input_name` taken from another dialogue, preferably at the same turn.

    The RNG is seeded with `input_name`, so all models get the same queries. A query for which no different value is
    sampled is returned unchanged.
    """
    rng, examples_by_turn = random.Random(input_name), defaultdict(list)
    for example in examples:
        examples_by_turn[example.turn].append(example)

    def iter_permuted_queries(example: Example) -> Iterator[Query]:
        for pool in (examples_by_turn[example.turn], examples):
            for source_example in (rng.choice(pool) for _ in range(MAX_SAMPLING_ATTEMPTS)):
                if source_example.dialogue != example.dialogue:
                    yield INPUT_PERMUTERS[input_name](example.query, source_example.query)

    if not any(getattr(example.query, input_name, True) for example in examples):
        return [example.query for example in examples]
    return [
        next((query for query in iter_permuted_queries(example) if query != example.query), example.query)
        for example in examples
    ]
