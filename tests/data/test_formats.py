import io
import json
from contextlib import suppress

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.data.corpus import SPLITS
from bench.errors import BenchError
from tests.data.dialogue_factories import (
    build_turn_table,
    convert_to_records,
    encode_csv,
    encode_parquet,
    encode_xlsx,
    get_all_dialogues,
    make_dialogues,
    parse_corpus,
    read_corpus,
)
from tests.data.file_factories import format_jsonl

NAME_LISTS = st.lists(st.sampled_from(["bee", "茶", "7", "Paris, Texas", 'the "wax"']), max_size=2)
TEXTS = st.text("the ,;|\t\n\"'\\é茶0[]", max_size=12) | st.sampled_from(["NA", "null", "007", "1e3", "TRUE"])
TURNS = st.fixed_dictionaries(
    {
        "speaker": st.sampled_from("ab"),
        "text": TEXTS,
        "topics": NAME_LISTS,
        "target": NAME_LISTS,
        "rejected": NAME_LISTS,
    }
)
EXTRA_FIELDS = st.tuples(st.lists(TURNS, max_size=3), st.sampled_from([None, "ana", "7"]), NAME_LISTS)


@settings(max_examples=20)
@given(st.lists(EXTRA_FIELDS, min_size=3, max_size=5))
def test_fingerprint_is_independent_of_file_format(extra_fields):
    dialogues = make_dialogues("bee", "tea", count=len(extra_fields))
    for dialogue, (turns, user, personas) in zip(dialogues, extra_fields, strict=True):
        dialogue.update(turns=dialogue["turns"] + turns, user=user, personas={"b": personas})
    rows = build_turn_table(dialogues)
    chat_log = format_jsonl(dialogues).replace('"turns"', '"messages"').replace('"speaker"', '"role"')
    files = {
        "lines.jsonl": format_jsonl(dialogues).encode(),
        "lines.json": format_jsonl(dialogues).encode(),
        "array.json": json.dumps(dialogues, indent=1).encode("utf-8-sig"),
        "chat.jsonl": chat_log.replace('"text"', '"content"').encode(),
        "nested.parquet": encode_parquet(dialogues),
        "rows.parquet": encode_parquet(convert_to_records(rows)),
        "rows.json": json.dumps(convert_to_records(rows)).encode(),
        "rows.csv": encode_csv(rows),
        "rows.tsv": encode_csv(rows, delimiter="\t"),
        "rows.xlsx": encode_xlsx(rows),
    }
    fingerprints = {file_name: parse_corpus(content, file_name).fingerprint for file_name, content in files.items()}
    assert fingerprints == dict.fromkeys(files, fingerprints["lines.jsonl"])


DIALOGUES = make_dialogues("bee", "tea", "wax", count=4, user="ana", personas={"b": ["i sing, badly", "it's true"]})
HEADER, *BODY = TABLE = build_turn_table(DIALOGUES)
EXPECTED_FINGERPRINT = parse_corpus(format_jsonl(DIALOGUES).encode()).fingerprint


def map_column(column_name, transform):
    """Return `TABLE` with each cell of `column_name` replaced by `transform(row_index, cell)`."""
    column = HEADER.index(column_name)
    return [HEADER, *([*row[:column], transform(i, row[column]), *row[column + 1 :]] for i, row in enumerate(BODY))]


TABLE_VARIANTS = {
    "column aliases": [["Conversation ID", " SPEAKER", "Utterance", "Topic(s)", *HEADER[4:]], *BODY],
    "title rows": [["Study 2, coded by the lab"], [], *TABLE],
    "empty rows": [row for table_row in TABLE for row in (table_row, [], [""] * 8)],
    "index column": [["", *HEADER], *([i, *row] for i, row in enumerate(BODY))],
    "repeated header": [*TABLE[:7], *TABLE[:1], *TABLE[7:]],
    "id on first row only": map_column("dialogue", lambda i, cell: "" if i % 3 else cell),
    "interleaved dialogues": [HEADER, *BODY[0::3], *BODY[1::3], *BODY[2::3]],
    "turn numbers": [[*HEADER, "Turn"], *([*BODY[i], i % 3 + 9] for start in (2, 0, 1) for i in range(start, 12, 3))],
    "padded cells": [[f" {cell} " for cell in row] for row in TABLE],
    "R missing values": map_column("target", lambda i, cell: "NA"),
    "pandas lists": map_column("personas", lambda i, cell: str(cell.split("|")) if cell else "[]"),
    "NumPy arrays": map_column("personas", lambda i, cell: "['i sing, badly'\n \"it's true\"]" if cell else ""),
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variant_preserves_fingerprint(variant):
    assert parse_corpus(encode_csv(TABLE_VARIANTS[variant]), "dialogues.csv").fingerprint == EXPECTED_FINGERPRINT
    assert parse_corpus(encode_xlsx(TABLE_VARIANTS[variant]), "dialogues.XLSX").fingerprint == EXPECTED_FINGERPRINT


@pytest.mark.parametrize("separator", ",;\t|")
def test_csv_separator_is_detected_from_header(separator):
    content = f"\ufeffsep={separator}\r\n".encode() + encode_csv(TABLE, delimiter=separator)
    assert parse_corpus(content, "dialogues.csv").fingerprint == EXPECTED_FINGERPRINT


@pytest.mark.parametrize(
    ("original", "replacement"), [(",7,", ",7.0,"), ("é", "e\u0301")], ids=["pandas float id", "macOS NFD accent"]
)
def test_equivalent_cell_value_preserves_fingerprint(original, replacement):
    content = encode_csv(build_turn_table(make_dialogues("bee", "café", user="7")))
    actual = parse_corpus(content.replace(original.encode(), replacement.encode()), "dialogues.csv")
    assert actual.fingerprint == parse_corpus(content, "dialogues.csv").fingerprint


def test_merged_cell_applies_to_each_merged_row():
    def merge_topic_cells(workbook):
        for first_row in range(2, 14, 3):
            workbook.active.merge_cells(f"D{first_row + 1}:D{first_row + 2}")

    corpus = parse_corpus(encode_xlsx(TABLE, merge_topic_cells), "dialogues.xlsx")
    assert [turn.topics for turn in corpus.test[0].turns] == [("bee",), ("tea",), ("tea",)]


def test_sheet_without_dialogues_is_skipped_with_notice():
    def add_notes_sheet(workbook):
        workbook.create_sheet("About", 0).append(["How the topics were coded"])

    corpus = parse_corpus(encode_xlsx(TABLE, add_notes_sheet), "dialogues.xlsx")
    assert corpus.fingerprint == EXPECTED_FINGERPRINT
    assert corpus.notices == ("Of dialogues.xlsx, only the sheet 'Sheet' is read.",)


CSV_PREFIX = "dialogue,speaker,text,topics\n1,a,hi,bee\n"
INVALID_FILES = [
    ("csv", "dialogue,who,text\n1,a,hi\n", "'who' may contain it.*--field 'speaker=who'"),
    ("csv", "dialogue speaker text\n", "Separate them with commas"),
    ("csv", "\n", "has no dialogues"),
    ("csv", CSV_PREFIX + "1,b,well, no,tea\n", "line 3: 5 cells.*quotation marks"),
    ("csv", CSV_PREFIX + "1,b,well, no,\n", "line 3: 5 cells"),
    ("csv", CSV_PREFIX + '1,b,"a\n\nb",tea\n1,a,"oh,tea\n', "line 6: .*quotation mark"),
    (
        "tsv",
        (CSV_PREFIX + '1,b,"oh,tea\n1,a,no",tea\n').replace(",", "\t"),
        "line 3: a quotation mark joins several rows",
    ),
    ("csv", CSV_PREFIX + "Total,,,1\n", "line 3: the row names no speaker"),
    ("csv", CSV_PREFIX + "1,b,#NAME?,tea\n", "line 3: .*formula"),
    ("csv", CSV_PREFIX + "1,b,oh,tea\n1,a,no,bee; tea\n", r"line 4: 'bee; tea' looks like several topics.*'bee\|tea'"),
    ("csv", CSV_PREFIX + "2,b,oh,tea\n", "no two rows name the same dialogue"),
    ("csv", CSV_PREFIX.replace("topics", "topics,topics"), "line 1: two columns are named 'topics'"),
    ("csv", CSV_PREFIX.replace("topics", "topics,Topics"), "all stand for the field 'topics'"),
    ("csv", CSV_PREFIX.replace("topics", "Topic 1,Topic 2"), "'Topic 1' is nearly the field 'topics'"),
    ("csv", CSV_PREFIX.replace("topics", "user") + "1,b,oh,tea\n", "line 3: the user is 'tea', but 'bee'"),
    ("csv", CSV_PREFIX.replace("topics", "split") + "1,b,oh,test\n", "line 3: .*is in the split 'bee' too"),
    ("csv", "dialogue,speaker,text,turn\n" + "1,a,hi,1\n1,b,oh,2\n" * 2, "turn numbers repeat"),
    ("csv", CSV_PREFIX + "1,b,oh,tea\n" * 2000 + '"', "line 2002: .*limit of 2,000 turns"),
    ("csv", CSV_PREFIX.encode("utf-16"), "line 1: this is not UTF-8"),
    ("json", '[\n{"turns": []},\n]', "not valid JSON .*line 3"),
    ("json", b'[\n"caf\xe9"]', "line 2: this is not UTF-8"),
    ("json", '[{"turns": []}, {"turns": [{"speaker": "a"}]}]', r"item 2: field 'turns\[0\].text' is missing"),
    ("json", '{"data": []}', "--field 'dialogues=data'"),
    ("jsonl", '{"dialog": ["hi", "oh"], "topics": ["bee"]}', "line 1: the lists .* differ in length"),
    ("xlsx", CSV_PREFIX, "cannot be read as a workbook"),
    (
        "xlsx",
        encode_xlsx(TABLE, lambda workbook: workbook.copy_worksheet(workbook.active)),
        "several sheets: 'Sheet', 'Sheet Copy'",
    ),
    ("xlsx", encode_xlsx([["Study 2"], [], *map_column("speaker", lambda i, cell: None)]), "row 4: .*no speaker"),
    ("parquet", CSV_PREFIX, "cannot be read as Parquet"),
    ("zip", b"PK\x03\x04", "no format that can be read.*csv"),
]


@pytest.mark.parametrize(("suffix", "content", "message"), INVALID_FILES, ids=[case[2][:30] for case in INVALID_FILES])
def test_invalid_file_is_rejected_with_cause(suffix, content, message):
    with pytest.raises(BenchError, match=f"dialogues.{suffix}.*{message}"):
        parse_corpus(content.encode() if isinstance(content, str) else content, f"dialogues.{suffix}")


VALID_FILES = {
    "dialogues.jsonl": format_jsonl(DIALOGUES).encode(),
    "dialogues.json": json.dumps(DIALOGUES).encode(),
    "dialogues.txt": "".join(f"1 oh {i}\tbees\n2 no\tyes\n" for i in range(4)).encode(),
    "dialogues.csv": encode_csv(TABLE),
    "dialogues.xlsx": encode_xlsx(TABLE),
    "dialogues.parquet": encode_parquet(DIALOGUES),
}


@pytest.mark.parametrize("file_name", VALID_FILES)
@given(offset=st.integers(0, 9000), length=st.integers(0, 9), replacement=st.binary(max_size=4))
def test_corrupt_file_parses_or_raises_bench_error(file_name, offset, length, replacement):
    content = VALID_FILES[file_name]
    offset %= len(content)
    with suppress(BenchError):
        assert parse_corpus(content[:offset] + replacement + content[offset + length :], file_name).topics


def make_chat_messages(index):
    return [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": [{"type": "text", "text": f"look {index}"}, {"type": "image_url"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "search"}]},
        {"role": "tool", "content": {"count": 3}},
        {"role": "assistant", "content": "a bee", "topics": ["bee"]},
        {"role": "user", "content": "thanks", "topics": ["tea"]},
    ]


def summarize_turns(corpus):
    """Return `(speaker, first word, is_reply)` for each turn of the first test dialogue."""
    return [(turn.speaker, turn.text.split()[0], turn.is_reply) for turn in corpus.test[0].turns]


@pytest.fixture
def chat_log_path(write_file):
    return write_file("chat.jsonl", format_jsonl({"messages": make_chat_messages(index)} for index in range(4)))


def test_chat_log_scores_assistant_turns_by_default(chat_log_path):
    expected = [("user", "look", False), ("assistant", "a", True), ("user", "thanks", False)]
    assert summarize_turns(read_corpus(chat_log_path)) == expected


@pytest.mark.parametrize(("speaker", "expected"), [("user", [False, False, True]), ("all", [False, True, True])])
def test_chat_log_scores_selected_speaker(chat_log_path, speaker, expected):
    assert [turn.is_reply for turn in read_corpus(chat_log_path, speaker).test[0].turns] == expected


def test_sharegpt_and_csv_chat_logs_score_assistant_turns():
    templates = [("system", "Be kind."), ("human", "hi {}"), ("gpt", "oh"), ("human", "no")]
    rows = [[i, role, text.format(i), "bee"] for i in range(4) for role, text in templates]
    messages = [{"from": role, "value": text, "topics": topic} for _, role, text, topic in rows]
    sharegpt_content = format_jsonl({"conversations": messages[i : i + 4]} for i in range(0, 16, 4)).encode()
    csv_content = encode_csv([["session_id", "role", "content", "topics"], *rows])
    expected = [("human", "hi", False), ("gpt", "oh", True), ("human", "no", False)]
    assert summarize_turns(parse_corpus(sharegpt_content)) == expected
    assert summarize_turns(parse_corpus(csv_content, "log.csv")) == expected


def test_speaker_named_system_is_scored():
    content = format_jsonl(DIALOGUES).replace('"b"', '"system"')
    assert summarize_turns(parse_corpus(content.encode()))[1] == ("system", "on", True)


def test_chat_log_with_system_role_as_speaker_is_rejected():
    content = format_jsonl(DIALOGUES).replace('"b"', '"system"').replace('"speaker"', '"role"')
    with pytest.raises(BenchError, match="If the system is a speaker, call it 'assistant'"):
        parse_corpus(content.encode())


def get_turn_columns(dialogue):
    """Return the turns of `dialogue` as a dict of lists, which is the layout of Hugging Face datasets."""
    return {field: [turn[field] for turn in dialogue["turns"]] for field in ("speaker", "text", "topics")}


def test_columnar_turns_preserve_fingerprint():
    content = encode_parquet([dialogue | {"turns": get_turn_columns(dialogue)} for dialogue in DIALOGUES])
    assert parse_corpus(content, "dialogues.parquet").fingerprint == EXPECTED_FINGERPRINT


def test_parallel_lists_without_speakers_get_alternating_speakers():
    records = [
        {"dialog": columns["text"], "topics": columns["topics"], "act": [1, 2, 1]}
        for columns in map(get_turn_columns, DIALOGUES)
    ]
    turns = parse_corpus(encode_parquet(records), "dialogues.parquet").test[0].turns
    expected = [("first", ("bee",)), ("second", ("tea",)), ("first", ("wax",))]
    assert [(turn.speaker, turn.topics) for turn in turns] == expected


def encode_arrow(records):
    buffer, table = io.BytesIO(), pyarrow.Table.from_pylist(records)
    with pyarrow.ipc.new_stream(buffer, table.schema) as stream:
        stream.write_table(table)
    return buffer.getvalue()


ENCODERS = {
    "jsonl": format_jsonl,
    "json": json.dumps,
    "csv": lambda dialogues: encode_csv(build_turn_table(dialogues)),
    "xlsx": lambda dialogues: encode_xlsx(build_turn_table(dialogues)),
    "parquet": encode_parquet,
    "arrow": encode_arrow,
}


def write_split_directory(write_file, relative_paths):
    """Write three unique dialogues to each of the space-separated `relative_paths`. Return their `set` directory."""
    for index, relative_path in enumerate(relative_paths.split()):
        encode_dialogues = ENCODERS[relative_path.rpartition(".")[2].lower()]
        path = write_file(relative_path, encode_dialogues(make_dialogues("bee", "tea", first_id=3 * index, count=3)))
    return next(parent for parent in path.parents if parent.name == "set")


@pytest.mark.parametrize(
    "relative_paths",
    [
        "set/train.jsonl set/dev.jsonl set/test.jsonl",
        "set/Train.CSV set/validation.xlsx set/TEST.json set/~$test.xlsx set/._train.csv set/dataset_info.json",
        "set/study_train.csv set/study_val.csv set/study_test.csv",
        "set/data/train-00000-of-00001.parquet set/data/validation-00000-of-00001-3f9a.parquet set/data/test.parquet",
        "set/train/data-00000-of-00001.arrow set/validation/0000.parquet set/test/dialogues.csv set/train/state.json",
        "set/train.jsonl set/valid.jsonl set/test.jsonl set/train.csv set/dev.jsonl",
    ],
)
def test_split_files_are_discovered_in_directory(write_file, relative_paths):
    corpus = read_corpus(write_split_directory(write_file, relative_paths))
    assert [dialogue.id for dialogue in get_all_dialogues(corpus)] == [f"d{index}" for index in range(9)]
    assert [len(corpus.split(split)) for split in SPLITS] == [3, 3, 3]


def test_missing_valid_split_is_sampled_from_concatenated_train_shards(write_file):
    relative_paths = "set/train-00000-of-00002.parquet set/train-00001-of-00002.parquet set/test.parquet"
    corpus = read_corpus(write_split_directory(write_file, relative_paths))
    assert [dialogue.id for dialogue in corpus.test] == ["d6", "d7", "d8"]
    assert (len(corpus.train), len(corpus.valid)) == (5, 1)
    assert corpus.notices[0].startswith("There is no valid split")


@pytest.mark.parametrize(
    ("relative_paths", "message"),
    [
        ("set/train.jsonl set/vaild.jsonl set/test.jsonl", "has no valid split, though it has 'vaild.jsonl'"),
        ("set/dialogues.csv", "has no train split.*give the path of that file"),
        ("set/train.csv set/train.xlsx", "several files for the train split"),
        ("set/train-00001-of-00002.parquet", "1 of the 2 files"),
    ],
)
def test_ambiguous_or_incomplete_directory_is_rejected(write_file, relative_paths, message):
    directory = write_split_directory(write_file, relative_paths)
    with pytest.raises(BenchError, match=message):
        read_corpus(directory)
