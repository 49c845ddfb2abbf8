"""Factories, encoders and readers for small user datasets."""

import csv
import io
import tempfile
from pathlib import Path

import openpyxl
import pyarrow
from pyarrow import parquet

from bench.data.user.dataset import UserDataset

COLUMNS = ["dialogue", "speaker", "text", "topics", "target", "rejected", "user", "personas"]


def make_dialogue(*topics, **fields):
    """Return a dialogue record with one turn for each of `topics`, in which speakers "a" and "b" alternate."""
    turns = [{"speaker": "ab"[i % 2], "text": f"on {topic}", "topics": [topic]} for i, topic in enumerate(topics)]
    return {"turns": turns, **fields}


def make_dialogues(*topics, count=10, first_id=0, **fields):
    """Return `count` dialogue records on `topics`. Each first turn contains the id, so that none is a duplicate."""
    dialogues = [make_dialogue(*topics, id=f"d{index}", **fields) for index in range(first_id, first_id + count)]
    for dialogue in dialogues:
        dialogue["turns"][0]["text"] += f" {dialogue['id']}"
    return dialogues


def build_turn_table(dialogues):
    """Return a header row, followed by one row for each turn of `dialogues`."""
    rows = [COLUMNS.copy()]
    for dialogue in dialogues:
        for turn in dialogue["turns"]:
            list_cells = ["|".join(turn.get(column, ())) for column in ("topics", "target", "rejected")]
            personas = "|".join(dialogue.get("personas", {}).get(turn["speaker"], ()))
            user = dialogue.get("user") or ""
            rows.append([dialogue["id"], turn["speaker"], turn["text"], *list_cells, user, personas])
    return rows


def encode_csv(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue().encode()


def encode_xlsx(rows, edit_workbook=lambda workbook: None):
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        workbook.active.append(row)
    edit_workbook(workbook)
    workbook.save(buffer)
    return buffer.getvalue()


def encode_parquet(records):
    buffer = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), buffer)
    return buffer.getvalue()


def convert_to_records(rows):
    """Return each row after the header `rows[0]` as a dict from column name to cell."""
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


def get_all_dialogues(corpus):
    return corpus.train + corpus.valid + corpus.test


def read_corpus(path, speaker=None):
    return UserDataset(path, speaker).read(None)


def parse_corpus(content, file_name="dialogues.jsonl"):
    """Write the bytes `content` to a temporary file named `file_name`, and return its corpus."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, file_name)
        path.write_bytes(content)
        return read_corpus(path)
