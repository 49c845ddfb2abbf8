"""Stores the outputs of the inference stage, so that a new metric or slice can be computed without the model.

The outputs file contains no dataset text, and can therefore be committed: a reply that equals an utterance of the
dataset is stored as its index. The label attributes that define the slices are stored once per dataset, and contain no
text either.
"""

import bz2
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench.data.corpus import Corpus
from bench.data.examples import Example
from bench.files import write_bytes
from bench.model import REPLY_TOPIC_COUNT
from bench.runs.storage.predictions import write_predictions
from bench.runs.storage.record import RunRecord
from bench.runs.storage.run_store import (
    OUTPUTS_FILE,
    PREDICTIONS_FILE,
    Run,
    compute_checksum,
    get_run_directory,
    matches_checksum,
    save_run,
)
from bench.scoring.interface import pad_ranks
from bench.scoring.model_output import ModelOutput
from bench.scoring.slices import build_label_attributes
from bench.tasks import REPLY, TOPIC, get_task

_CONVERTED_FIELDS = ("topics", "ranks", "spoilt", "reply")


def save_outputs(
    output_directory: Path,
    record: RunRecord,
    corpus: Corpus,
    examples: Sequence[Example],
    outputs: Sequence[ModelOutput],
) -> RunRecord:
    """Write `outputs` to the run's outputs and predictions files. Return a copy of `record` with their checksums."""
    columns: dict[str, Any] = {
        "dialogue": [example.dialogue for example in examples],
        "turn": [example.turn for example in examples],
        "topics": [output.topics[:REPLY_TOPIC_COUNT] for output in outputs],
        "ranks": [_encode_ranks(output.ranks) for output in outputs],
        "spoilt": {name: [_encode_ranks(output.spoilt[name]) for output in outputs] for name in outputs[0].spoilt},
        **{name: [getattr(output, name) for output in outputs] for name in _list_unconverted_fields(record)},
    }
    if stores_replies := record.task == REPLY.name:
        index_by_text = {text: index for index, text in enumerate(_list_utterances(corpus))}
        columns["reply"] = [index_by_text.get(output.reply or "", output.reply) for output in outputs]
    run_directory = get_run_directory(output_directory, record)
    write_bytes(run_directory / OUTPUTS_FILE, _compress_columns(columns))
    _save_label_attributes(run_directory, record, corpus)
    write_predictions(run_directory / PREDICTIONS_FILE, examples, outputs, corpus.topics)
    checksums = {
        "answers_sha256": compute_checksum(run_directory / OUTPUTS_FILE),
        "predictions_sha256": compute_checksum(run_directory / PREDICTIONS_FILE),
    }
    return record.model_copy(
        update=checksums | {"identity": checksums["predictions_sha256"][:16], "stores_replies": stores_replies}
    )


def has_valid_outputs(run_directory: Path, record: RunRecord) -> bool:
    """Return whether the outputs in `run_directory` match the checksums in `record`, so that they can be rescored."""
    replies_valid = (
        record.task != REPLY.name
        or record.stores_replies
        or matches_checksum(run_directory / PREDICTIONS_FILE, record.predictions_sha256)
    )
    return replies_valid and matches_checksum(run_directory / OUTPUTS_FILE, record.answers_sha256)


def load_outputs(run_directory: Path, record: RunRecord, corpus: Corpus) -> list[ModelOutput]:
    """Return the outputs in `run_directory`, in the order of the task's test examples in `corpus`."""
    columns = _read_columns(run_directory / OUTPUTS_FILE)
    outputs = [
        get_task(record.task).output_class(
            topics=columns["topics"][row],
            ranks=_decode_ranks(ranks),
            spoilt={name: _decode_ranks(rows[row]) for name, rows in columns["spoilt"].items()},
            **{name: columns[name][row] for name in _list_unconverted_fields(record)},
        )
        for row, ranks in enumerate(columns["ranks"])
    ]
    if record.stores_replies:
        utterances = _list_utterances(corpus)
        for output, reply in zip(outputs, columns["reply"], strict=True):
            output.reply = utterances[reply] if isinstance(reply, int) else reply
    elif record.task == REPLY.name and matches_checksum(run_directory / PREDICTIONS_FILE, record.predictions_sha256):
        for output, line in zip(outputs, (run_directory / PREDICTIONS_FILE).read_bytes().splitlines(), strict=True):
            output.reply = json.loads(line).get("reply")
    return outputs


def load_rank_matrix(run: Run) -> tuple[np.ndarray, np.ndarray]:
    """Return each turn's dialogue index, `[turns]`, and its labels' ranks, `[turns, max_labels]`, padded with NaN."""
    document = bz2.decompress((run.directory / OUTPUTS_FILE).read_bytes()).decode()
    return np.array(_parse_column(document, "dialogue")), pad_ranks(_parse_column(document, "ranks"))


def load_ranks(run: Run) -> np.ndarray | None:
    """Return the rank of each label, in turn order, for the dialogues in `run.scores`.

    Return None if the outputs file is missing or is not the one that was scored.
    """
    if not matches_checksum(run.directory / OUTPUTS_FILE, run.record.answers_sha256):
        return None
    dialogues, ranks = load_rank_matrix(run)
    return np.asarray(ranks[np.isin(dialogues, run.scores.index)[:, None] & ~np.isnan(ranks)])


def load_label_attributes(run: Run) -> pd.DataFrame | None:
    """Return the label attributes of the dataset of `run`, or None if their file is missing or unreadable."""
    for fingerprint in run.record.data.fingerprint, run.record.data.fingerprint_with_graph:
        with suppress(OSError, ValueError):
            return pd.DataFrame(_read_columns(_get_label_attributes_path(run.directory, fingerprint)))
    return None


def score_and_save_run(
    output_directory: Path,
    record: RunRecord,
    corpus: Corpus,
    examples: Sequence[Example],
    outputs: Sequence[ModelOutput],
) -> Run:
    """Execute the scoring stage on `outputs`, then save and return the completed run."""
    scores, totals = get_task(record.task).compute_scores(corpus, corpus.test, examples, outputs)
    _save_label_attributes(get_run_directory(output_directory, record), record, corpus)
    return save_run(output_directory, record.model_copy(update={"totals": totals}), scores)


def _save_label_attributes(run_directory: Path, record: RunRecord, corpus: Corpus) -> None:
    """Write the label attributes for a topic run. `corpus` has all training dialogues, even if the run used fewer."""
    if record.task == TOPIC.name:
        write_bytes(
            _get_label_attributes_path(run_directory, record.data.fingerprint),
            _compress_columns(build_label_attributes(corpus).to_dict("list")),
        )


def _get_label_attributes_path(run_directory: Path, fingerprint: str) -> Path:
    """Return the path of the label attributes for `fingerprint`, in the dataset directory above `run_directory`."""
    return run_directory.parents[4] / f"labels-{fingerprint}.json.bz2"


def _list_unconverted_fields(record: RunRecord) -> list[str]:
    """Return the names of the output fields of `record.task` that are stored unchanged. Text fields are excluded."""
    output_fields = fields(get_task(record.task).output_class)
    return [
        field.name for field in output_fields if field.name not in _CONVERTED_FIELDS and not field.metadata.get("text")
    ]


def _list_utterances(corpus: Corpus) -> list[str]:
    return [turn.text for dialogue in corpus.train + corpus.valid + corpus.test for turn in dialogue.turns]


def _compress_columns(columns: dict) -> bytes:
    """Return `columns` as bzip2-compressed JSON."""
    return bz2.compress(json.dumps(columns, separators=(",", ":")).encode())


def _read_columns(path: Path) -> dict[str, Any]:
    """Return the columns in the bzip2-compressed JSON file at `path`."""
    return json.loads(bz2.decompress(path.read_bytes()))


def _parse_column(document: str, name: str) -> Any:
    """Return the column `name` of the JSON `document`. Skipping the others saves most of the parsing time."""
    return json.JSONDecoder().raw_decode(document, next(re.finditer(rf'"{name}":\s*', document)).end())[0]


def _encode_ranks(ranks: Sequence[float]) -> list[int | None]:
    """Return `ranks` as integers, with None for the infinite rank of an unranked label."""
    return [int(rank) if rank < math.inf else None for rank in ranks]


def _decode_ranks(encoded_ranks: Sequence[int | None]) -> list[float]:
    """Return `encoded_ranks` as floats, with infinity for None, and for the 0 that format 2 has instead."""
    return [float(rank or math.inf) for rank in encoded_ranks]
