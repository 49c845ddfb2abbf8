"""Batching of queries for a trained model, and validation of its outputs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bench.data.examples import Example, Query
from bench.errors import BenchError
from bench.model import Model, Prediction

QUERY_BATCH_SIZE = 256


def iter_query_batches(examples: Sequence[Example], batch_size: int = QUERY_BATCH_SIZE) -> Iterator[list[int]]:
    """Yield batches of indices into `examples`: the first query of every dialogue, then the second, and so on.

    A later query's history contains an earlier query's labels, so a batch never has two turns of one dialogue.
    """
    indices_by_round = defaultdict(list)
    query_counts: dict[int, int] = defaultdict(int)
    for index, example in enumerate(examples):
        indices_by_round[query_counts[example.dialogue]].append(index)
        query_counts[example.dialogue] += 1
    for indices in indices_by_round.values():
        yield from (indices[start : start + batch_size] for start in range(0, len(indices), batch_size))


def predict_batch(model: Model, queries: Sequence[Query], topic_count: int) -> Prediction:
    """Return the prediction for `queries`, with validated scores of shape [queries, topic_count].

    In a reply run, the prediction comes from `model.context.topic_fit`.
    """
    output: Any = (model.context.topic_fit or model).predict(queries)
    # A checkpoint's embedded source defines a separate `Prediction` class, so `isinstance` cannot identify it.
    output = output if hasattr(output, "scores") else Prediction(output)
    scores = validate_output_array(model, "predict", output.scores, queries, topic_count)
    return Prediction(scores, output.allowed, output.sequence, output.personas)


def generate_reply_batch(model: Model, queries: Sequence[Query], reply_topics: Sequence[Sequence[int]]) -> list[str]:
    """Return the replies of `model.generate`. Raise `BenchError` unless there is exactly one string per query."""
    replies = model.generate(queries, reply_topics)
    if not isinstance(replies, list | tuple) or [isinstance(reply, str) for reply in replies] != [True] * len(queries):
        raise BenchError(
            f"{model.name}: generate must return a list of {len(queries)} strings, one for each query, "
            f"in the call that starts with query {queries[0].id}."
        )
    return list(map(str, replies))


def validate_output_array(
    model: Model, method_name: str, values: Any, queries: Sequence[Query], *row_shape: int
) -> np.ndarray:
    """Return `values`, the output of `method_name`, as a float array of shape [queries, *row_shape].

    Raise `BenchError` if `values` is not numeric, has another shape, or contains NaN.
    """
    shape, location = (len(queries), *row_shape), f"in the call that starts with query {queries[0].id}"
    try:
        array = np.asarray(values)
        array = array if array.dtype.kind == "f" else array.astype(np.float64)
    except (ValueError, TypeError, RuntimeError) as error:
        raise BenchError(
            f"{model.name}: {method_name} must return numbers of shape {shape}, {location}: {error}"
        ) from None
    if array.shape != shape:
        raise BenchError(f"{model.name}: {method_name} returned shape {array.shape} instead of {shape}, {location}.")
    if np.isnan(array).any():
        raise BenchError(
            f"{model.name}: {method_name} returned NaN for query {queries[np.isnan(array).nonzero()[0][0]].id}."
        )
    return array
