"""Parsing of an external system's predictions file. A malformed file is rejected instead of receiving low scores."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from statistics import median_low
from typing import Any

from pydantic import ConfigDict, model_validator

from bench.console import console
from bench.data.corpus import Language
from bench.data.examples import Example, build_topic_id_map
from bench.data.exported_ids import hash_dialogue_text, parse_exported_id
from bench.data.text.model_text import extract_answer
from bench.data.text.script_conversion import ScriptConverter
from bench.data.text.text_normalization import normalize_text
from bench.errors import BenchError
from bench.runs.planning.run_data import RunData
from bench.runs.storage.predictions import (
    PredictionRecord,
    format_count_with_examples,
    read_lines_by_query,
)
from bench.runs.storage.run_store import PREDICTIONS_FILE, try_load_record
from bench.scoring.model_output import STORED_TOPIC_COUNT, ModelOutput
from bench.tasks import REPLY, TOPIC, TURN_TASKS, Task

_POSITIONAL_ID_PATTERN = re.compile(r"(dialogue|test)-\d+:\d+")
_ITEM_NUMBER_PATTERN = re.compile(r"^\d{1,2}[.)、](?!\d)\s*")
_NUMBER_PATTERN = re.compile(r"-?[\d.]+(e[-+]?\d+)?")
_SEPARATOR_PATTERN = re.compile(r"""[,;|，；、\t\n\[\]'"]""")


class _SubmittedLine(PredictionRecord):
    """A line of a predictions file. Additional keys, such as those of the exported query, are allowed."""

    model_config = ConfigDict(extra="allow")

    non_finite_keys: list[str] = []
    """The prediction keys whose values contain NaN or infinity. pandas writes a missing value as NaN."""

    @model_validator(mode="before")
    @classmethod
    def _replace_non_finite_values(cls, line: Any) -> Any:
        """Return `line` with each non-finite prediction set to None, and its key listed in `non_finite_keys`."""
        if not isinstance(line, dict):
            return line
        keys = [task.prediction_key for task in TURN_TASKS if _has_non_finite_value(line.get(task.prediction_key))]
        return line | dict.fromkeys(keys) | {"non_finite_keys": keys}


def _has_non_finite_value(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, float) and not math.isfinite(item) for item in items)


@dataclass(frozen=True)
class Submission:
    """The validated content of one predictions file."""

    outputs: dict[str, list[ModelOutput]]
    """An output per example, by name of each task that the file covers."""
    ranking_depth: float = math.inf
    """The median length of the non-empty topic rankings, or infinity if that is at least the number of topics."""


def get_id_prefix(data: RunData, track: str, split: str) -> str:
    """Return the prefix of exported query ids, which prevents scoring a prediction on another `track` or `split`.

    It is empty for the test split of the default track, unless another split uses the same dialogue ids.
    """
    non_test_ids = {dialogue.id for dialogue in data.full_corpus.train + data.full_corpus.valid}
    is_unprefixed = (track, split) == (data.resolve_track(None), "test") and non_test_ids.isdisjoint(
        dialogue.id for dialogue in data.full_corpus.test
    )
    return "" if is_unprefixed else f"{track}/{split}/"


def read_submission(path: Path, data: RunData, track: str, examples: Sequence[Example]) -> Submission:
    """Read the predictions file at `path`, and validate it against the test `examples` of `track`."""
    lines = read_lines_by_query(path, _SubmittedLine)
    valid_ids = {example.query.id for example in examples}
    if unknown_ids := [line.id for query_id, line in lines.items() if query_id not in valid_ids]:
        raise BenchError(
            f"{path} has {format_count_with_examples(unknown_ids, 'unknown id')}. Pass the same --dataset, "
            "--profile and --test-dialogues as to export, with the dialogues unchanged and in the same order."
        )
    _require_track(path, lines, data, track)
    _require_same_dialogues(path, lines, data, examples)
    outputs, ranking_depth = {}, math.inf
    convert_script = ScriptConverter(
        (turn.text for dialogue in data.corpus.train for turn in dialogue.turns), data.corpus.language
    )
    if task_examples := _select_task_examples(path, lines, TOPIC, examples):
        id_by_topic = build_topic_id_map(data.corpus.topics)
        rankings = _parse_rankings(path, lines, id_by_topic, data.corpus.language, convert_script)
        outputs[TOPIC.name] = [
            _build_topic_output(rankings[example.query.id], example, id_by_topic) for example in task_examples
        ]
        median_length = median_low(len(ranking) for ranking in rankings.values() if ranking)
        ranking_depth = median_length if median_length < len(id_by_topic) else math.inf
    if task_examples := _select_task_examples(path, lines, REPLY, examples):
        # What looks like markup is part of the text if the dataset has the same utterance.
        utterances = {turn.text for dialogue in data.corpus.train + data.corpus.test for turn in dialogue.turns}
        replies = (lines[example.query.id].reply or "" for example in task_examples)
        outputs[REPLY.name] = [
            ModelOutput(reply=reply if reply in utterances else convert_script(extract_answer(reply)))
            for reply in replies
        ]
    if not outputs:
        raise BenchError(f"{path} has neither 'topics' nor 'reply' on any line.")
    return Submission(outputs, ranking_depth)


def _require_same_dialogues(
    path: Path, lines: Mapping[str, _SubmittedLine], data: RunData, examples: Sequence[Example]
) -> None:
    """Raise `BenchError` if the id or the `turns` of a line show that it was exported from another dialogue."""
    hashes = [hash_dialogue_text(dialogue) for dialogue in data.corpus.test]
    unverified_count = 0
    for example in (example for example in examples if example.query.id in lines):
        line = lines[example.query.id]
        if content_hash := parse_exported_id(line.id).content_hash:
            is_same = content_hash == hashes[example.dialogue]
        else:
            match (line.model_extra or {}).get("turns"):
                case [*_, {"text": str(text)}] if example.query.history:
                    is_same = text.split() == example.query.history[-1].text.split()
                case _:
                    is_same = True
                    unverified_count += bool(_POSITIONAL_ID_PATTERN.fullmatch(example.query.id))
        if not is_same:
            raise BenchError(
                f"{path} has the id {line.id}, but that dialogue of {data.dataset.name} had other text when it was "
                "exported. Restore the dialogues and their order, or export and predict again."
            )
    if unverified_count and data.origin:
        console.print(
            f"{path}: {unverified_count:,} ids name a dialogue only by its position, so the scores are wrong if "
            f"{data.dataset.name} was reordered. The ids that export now writes are verified."
        )


def _require_track(path: Path, lines: Mapping[str, _SubmittedLine], data: RunData, track: str) -> None:
    """Raise `BenchError` unless the id of every line belongs to `track`.

    The predictions file of a stored run has unprefixed ids on every track, so its track is read from the run record.
    """
    record = try_load_record(path.parent) if path.name == PREDICTIONS_FILE else None
    default_track: str | None = record.track if record else data.resolve_track(None)
    if not record and get_id_prefix(data, data.resolve_track(None), "test"):
        default_track = None
    for line in lines.values():
        line_track = parse_exported_id(line.id)[0] or default_track
        if line_track is None:
            raise BenchError(
                f"{path} has the id {line.id}, which does not say which split of {data.dataset.name} it is from. "
                f"Use the ids that export writes, such as {get_id_prefix(data, track, 'test')}{line.id}."
            )
        if line_track != track:
            raise BenchError(
                f"{path} has predictions for queries of the {line_track} track, such as {line.id}, and cannot be "
                f"scored on the {track} track. Pass --track {line_track}, or use the queries that export writes with "
                f"--track {track}."
            )


def _select_task_examples(
    path: Path, lines: Mapping[str, _SubmittedLine], task: Task, examples: Sequence[Example]
) -> list[Example]:
    """Return the `examples` that `task` scores, after checking that `lines` has a prediction for each.

    The result is empty if no line has a prediction for `task`.
    """
    task_examples = list(filter(task.example_filter, examples))
    prediction_key, expected_ids = task.prediction_key, [example.query.id for example in task_examples]
    if non_finite_ids := [
        query_id for query_id in expected_ids if query_id in lines and prediction_key in lines[query_id].non_finite_keys
    ]:
        raise BenchError(
            f"{path} has NaN or Infinity in '{prediction_key}' for "
            f"{format_count_with_examples(non_finite_ids, 'id')}. Use strings, or omit "
            f"'{prediction_key}' from every line."
        )
    if all(getattr(line, prediction_key) is None for line in lines.values()):
        extra_keys = {key.lower(): key for line in lines.values() for key in line.model_extra or ()}
        if matches := get_close_matches(prediction_key, extra_keys, n=1, cutoff=0.65):
            console.print(
                f"{path}: the key '{extra_keys[matches[0]]}' is not read. "
                f"To have it scored, rename it to '{prediction_key}'."
            )
        return []
    if missing_ids := [
        query_id
        for query_id in expected_ids
        if query_id not in lines or getattr(lines[query_id], prediction_key) is None
    ]:
        raise BenchError(
            f"{path} is missing '{prediction_key}' for {format_count_with_examples(missing_ids, 'id')}. "
            "Add a prediction for every "
            f"{task.name} query, or pass the same --test-dialogues as to export."
        )
    return task_examples


def _parse_rankings(
    path: Path,
    lines: Mapping[str, _SubmittedLine],
    id_by_topic: Mapping[str, int],
    language: Language,
    convert_script: ScriptConverter,
) -> dict[str, list[str]]:
    """Return each line's distinct topics in their canonical spelling, by query id.

    Raise `BenchError` if the values are mostly numbers or delimited strings, or if none is in `id_by_topic`.
    """
    topic_by_normalized_name = {normalize_text(topic, language): topic for topic in reversed(list(id_by_topic))}

    @cache
    def canonicalize_name(name: str) -> str:
        if name in id_by_topic:
            return name
        plain_name = _ITEM_NUMBER_PATTERN.sub("", extract_answer(name)).strip("\"'“”「」《》 .。")
        spellings = (normalize_text(text, language) for text in (name, plain_name, convert_script(plain_name)))
        return next(filter(None, map(topic_by_normalized_name.get, spellings)), name)

    rankings = {
        query_id: list(dict.fromkeys(canonicalize_name(name) for name in line.topics or () if name.strip()))
        for query_id, line in lines.items()
    }
    total_count = sum(map(len, rankings.values()))
    unknown_counts = Counter(name for ranking in rankings.values() for name in ranking if name not in id_by_topic)
    numeric_names = [name for name in unknown_counts.elements() if _NUMBER_PATTERN.fullmatch(name)]
    delimited_names = [
        name
        for name in unknown_counts.elements()
        if sum(canonicalize_name(token) in id_by_topic for token in _SEPARATOR_PATTERN.split(name)) > 1
    ]
    unknown_summary = format_count_with_examples([name for name, _ in unknown_counts.most_common()], "topic")
    if not total_count:
        raise BenchError(f"{path} has no topic in any line's 'topics'. Omit the key to score only replies.")
    if len(numeric_names) > total_count / 2:
        raise BenchError(f"{path} has numbers in 'topics', such as {numeric_names[0]}. Use topic names, in rank order.")
    if len(delimited_names) > total_count / 2:
        raise BenchError(
            f"{path} has several topics in one string, such as {delimited_names[0][:60]!r}. Use a JSON list."
        )
    if unknown_counts.total() == total_count:
        raise BenchError(
            f"{path} has nothing from the topic list in 'topics', only {unknown_summary}. Use a JSON list of names "
            "from the .topics.txt file that export writes."
        )
    if unknown_counts:
        console.print(
            f"{path}: outside the topic list, and so misses, {unknown_counts.total():,} times: {unknown_summary}"
        )
    return rankings


def _build_topic_output(ranking: Sequence[str], example: Example, id_by_topic: Mapping[str, int]) -> ModelOutput:
    """Return the top topic ids of `ranking`, and the rank of each label of `example`.

    A name that is not in `id_by_topic` still occupies a rank. A label that is not in `ranking` has infinite rank.
    """
    ranks = {id_by_topic[name]: rank for rank, name in enumerate(ranking, 1) if name in id_by_topic}
    return ModelOutput(list(ranks)[:STORED_TOPIC_COUNT], [ranks.get(label, math.inf) for label in example.labels])
