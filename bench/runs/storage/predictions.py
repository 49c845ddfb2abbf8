"""Reads and writes `predictions.jsonl`, whose format `bench score` also accepts for external predictions."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, NonNegativeInt

from bench.data.examples import Example
from bench.data.exported_ids import parse_exported_id
from bench.data.readers.jsonl import Text, Texts, read_jsonl
from bench.errors import BenchError
from bench.files import write_text
from bench.scoring.model_output import ModelOutput


class PredictionRecord(BaseModel):
    """The fields that all schemas of a prediction have: the query id, the ranked topics and the reply."""

    id: Text
    topics: Texts | None = None
    reply: Text | None = None


class PredictionLine(PredictionRecord):
    """One line of a run's `predictions.jsonl`."""

    personas: list[NonNegativeInt] | None = None


PredictionT = TypeVar("PredictionT", bound=PredictionRecord)


def write_predictions(
    path: Path, examples: Sequence[Example], outputs: Sequence[ModelOutput], topics: Sequence[str]
) -> None:
    """Write one JSON line per example to `path`, with topic ids converted to their names in `topics`."""
    lines = []
    for example, output in zip(examples, outputs, strict=True):
        topic_names = [topics[topic_id] for topic_id in output.topics] or None
        line = {"id": example.query.id, "topics": topic_names, "reply": output.reply, "personas": output.personas}
        line |= getattr(output, "transcript", {})
        lines.append(json.dumps({key: value for key, value in line.items() if value is not None}, ensure_ascii=False))
    write_text(path, "\n".join(lines) + "\n")


def read_predictions(path: Path) -> dict[str, PredictionLine]:
    """Return the predictions in the file at `path`, by query id."""
    return read_lines_by_query(path, PredictionLine)


def read_lines_by_query(path: Path, schema: type[PredictionT]) -> dict[str, PredictionT]:
    """Return the lines of `path`, parsed with `schema`, by query id without its prefix.

    Raise `BenchError` for a duplicate id, or for a query that is not in the test split.
    """
    lines: dict[str, PredictionT] = {}
    duplicates = []
    for line_number, line in read_jsonl(path, schema):
        _, split, query_id, _ = parse_exported_id(line.id)
        if split != "test":
            raise BenchError(
                f"{path}, line {line_number}: {line.id} is a query of the {split} split, and only the test split is "
                "scored. Use the queries that export writes with --split test."
            )
        if lines.setdefault(query_id, line) is not line:
            duplicates.append(f"{line.id} (line {line_number})")
    if duplicates:
        raise BenchError(
            f"{path} repeats {format_count_with_examples(duplicates, 'id')}. Keep one line for each query."
        )
    return lines


def format_count_with_examples(items: Sequence[str], noun: str) -> str:
    """Return the count of `items` with `noun` and up to three examples, such as `4 ids: a, b, c, ...`."""
    examples = ", ".join(item[:60] for item in items[:3]) + (", ..." if len(items) > 3 else "")
    return f"{len(items):,} {noun}{'' if len(items) == 1 else 's'}: {examples}"
