"""The same dialogues in other orders, layouts and compressions have the same fingerprint, or are refused."""

import bz2
import gzip
import json
import lzma
import random

import pandas as pd
import pytest

from bench.data.user.dataset import UserDataset
from bench.errors import BenchError
from tests.data.markup import MARKUP_TEMPLATES

TOPICS = ["rain", "film", "boat", "chess"]
DIALOGUES = [
    {
        "id": f"d{index}",
        "turns": [
            {
                "speaker": ("first", "second")[turn % 2],
                "text": f"line {index} {turn}",
                "topics": [TOPICS[(index + turn) % 4]],
            }
            for turn in range(12)
        ],
    }
    for index in range(12)
]


def format_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def build_shuffled_table(column, format_index):
    rows = [
        {"dialogue": dialogue["id"], column: format_index(index), **turn, "topics": turn["topics"][0]}
        for dialogue in DIALOGUES
        for index, turn in random.Random(0).sample(list(enumerate(dialogue["turns"])), 12)
    ]
    return pd.DataFrame(rows).to_csv(index=False)


def map_turns(convert_turn, key="turns"):
    return [{"id": dialogue["id"], key: list(map(convert_turn, dialogue["turns"]))} for dialogue in DIALOGUES]


@pytest.fixture
def read_corpus(tmp_path):
    def read(name, content, scored_speaker=None, **fields):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return UserDataset(tmp_path / name, scored_speaker, fields).read(None)

    return read


@pytest.fixture
def expected(read_corpus):
    return read_corpus("clean.jsonl", format_lines(DIALOGUES)).fingerprint


@pytest.mark.parametrize(
    ("column", "format_index"),
    [("turn", str), ("turn_id", "t{}".format), ("utterance_index", str), ("turn", "2026-01-01 10:{:02}".format)],
)
def test_order_column_sorts_turns(read_corpus, expected, column, format_index):
    assert read_corpus("a.csv", build_shuffled_table(column, format_index)).fingerprint == expected


@pytest.mark.parametrize("value", ["", "inf", "nan", "first"])
def test_invalid_turn_number_is_rejected(read_corpus, value):
    with pytest.raises(BenchError, match="line 2: the values of 'turn'"):
        read_corpus("a.csv", build_shuffled_table("turn", lambda index: index or value))


@pytest.mark.parametrize(
    ("column", "format_index"),
    [("timestamp", lambda index: 7 * index), ("n", str), ("when", "2026-01-01T10:{:02}:00Z".format)],
)
def test_error_names_unread_order_column_and_field_option_uses_it(read_corpus, expected, column, format_index):
    content = build_shuffled_table(column, format_index)
    with pytest.raises(BenchError, match=f"--field 'turn={column}'"):
        read_corpus("a.csv", content)
    assert read_corpus("a.csv", content, turn=column).fingerprint == expected
    assert read_corpus("a.csv", content, turn="").fingerprint != expected


@pytest.mark.parametrize("column", ["rating", "response_time"])
def test_other_numeric_column_is_not_an_order(read_corpus, column):
    assert read_corpus("a.csv", build_shuffled_table(column, lambda index: index % 5)).train


def test_turn_numbers_sort_json_turns(read_corpus, expected):
    records = [
        dialogue | {"turns": [turn | {"turn_id": index} for index, turn in enumerate(dialogue["turns"])][::-1]}
        for dialogue in DIALOGUES
    ]
    assert read_corpus("a.jsonl", format_lines(records)).fingerprint == expected


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_file_is_read_and_truncation_is_reported(read_corpus, expected, suffix, module):
    content = module.compress(build_shuffled_table("turn", str).encode())
    assert read_corpus(f"a.csv.{suffix}", content).fingerprint == expected
    with pytest.raises(BenchError, match="Cannot read"):
        read_corpus(f"a.csv.{suffix}", content[:-20])


def test_split_in_other_format_is_never_skipped(tmp_path):
    (tmp_path / "train.jsonl").write_text(format_lines(DIALOGUES[:9]))
    (tmp_path / "test.jsonl.gz").write_bytes(gzip.compress(format_lines(DIALOGUES[9:]).encode()))
    assert [dialogue.id for dialogue in UserDataset(tmp_path).read(None).test] == ["d9", "d10", "d11"]
    (tmp_path / "test.jsonl.gz").rename(tmp_path / "test.jsonl.zst")
    with pytest.raises(BenchError, match=r"test\.jsonl\.zst is in no format"):
        UserDataset(tmp_path).read(None)


@pytest.mark.parametrize(
    ("document", "fields"),
    [
        (map_turns(lambda turn: {"message": turn["text"], "topics": turn["topics"]}, "messages"), {}),
        ({dialogue["id"]: dialogue["turns"] for dialogue in DIALOGUES}, {}),
        ({dialogue["id"]: {"turns": dialogue["turns"]} for dialogue in DIALOGUES}, {}),
        ({"data": {"all": DIALOGUES}}, {"dialogues": "data.all"}),
        (map_turns(lambda turn: [turn["text"], turn["topics"], "0"]), {"text": "0", "topics": "1"}),
        (
            map_turns(
                lambda turn: {
                    "who": turn["speaker"],
                    "body": {"raw": turn["text"]},
                    "tags": [{"name": turn["topics"][0]}],
                },
                "log",
            ),
            {"turns": "log", "speaker": "who", "text": "log.body.raw", "topics": "tags.name"},
        ),
    ],
)
def test_json_layout_gives_same_dialogues(read_corpus, expected, document, fields):
    assert read_corpus("a.json", json.dumps(document, indent=1), **fields).fingerprint == expected


def test_table_without_speakers_alternates_and_maps_columns(read_corpus, expected):
    rows = [(dialogue["id"], turn["text"], turn["topics"][0]) for dialogue in DIALOGUES for turn in dialogue["turns"]]
    content = pd.DataFrame(rows, columns=["call", "said", "topics"]).to_csv(index=False)
    with pytest.raises(BenchError, match=r"--field NAME=PATH.*reader plugin"):
        read_corpus("a.csv", content)
    assert read_corpus("a.csv", content, dialogue="call", text="said").fingerprint == expected


def test_transcript_in_cell_is_split_into_turns(read_corpus):
    transcripts = [f"User 1: i see rain {index}\nUser 2: rain: yes\nit is a film {index}" for index in range(12)]
    corpus = read_corpus("a.csv", pd.DataFrame({"Best Chat": transcripts}).to_csv(), turns="Best Chat")
    assert [(turn.speaker, turn.text[:15]) for turn in corpus.test[0].turns][1] == ("User 2", "rain: yes\nit is")


def test_unmatched_field_path_is_rejected(read_corpus):
    with pytest.raises(BenchError, match="no record has 'tags'"):
        read_corpus("a.jsonl", format_lines(DIALOGUES), topics="tags")


def format_chat(template="ANSWER", roles=("user", "assistant")):
    def convert_turn(turn):
        is_assistant = turn["speaker"] == "second"
        content = template.replace("ANSWER", turn["text"]) if is_assistant else turn["text"]
        return {"role": roles[is_assistant], "content": content, "topics": turn["topics"]}

    return map_turns(convert_turn, "messages")


def test_markup_and_inline_tool_calls_do_not_change_chat_log(read_corpus):
    expected = read_corpus("a.jsonl", format_lines(format_chat())).fingerprint
    for template in MARKUP_TEMPLATES:
        records = format_chat(template)
        for record in records:
            record["messages"][1:1] = [
                {"role": "assistant", "content": "<tool_call>{}</tool_call>"},
                {"role": "user", "content": "<tool_response>{}</tool_response>"},
            ]
        assert read_corpus("a.jsonl", format_lines(records)).fingerprint == expected, template


def test_every_assistant_role_is_scored_or_rejected(read_corpus):
    records = format_chat(roles=("human", "gpt"))[:6]
    corpus = read_corpus("a.jsonl", format_lines(records + format_chat(roles=("human", "chatgpt"))[6:]))
    assert {turn.speaker for dialogue in corpus.train for turn in dialogue.turns if turn.is_reply} == {"gpt", "chatgpt"}
    with pytest.raises(BenchError, match="talks to 'hal'"):
        read_corpus("a.jsonl", format_lines(records + format_chat(roles=("human", "hal"))[6:]))


@pytest.mark.parametrize(("speaker", "expected_speakers"), [("all", {"All", "ana"}), ("All", {"All"})])
def test_speaker_named_all_does_not_shadow_option(read_corpus, speaker, expected_speakers):
    corpus = read_corpus("a.jsonl", format_lines(format_chat(roles=("ana", "All"))), speaker)
    assert {turn.speaker for turn in corpus.test[0].turns if turn.is_reply} == expected_speakers


def test_parlai_error_names_line_without_text(read_corpus):
    with pytest.raises(BenchError, match="line 2 lacks `text:`"):
        read_corpus("a.txt", "text:a\tlabels:b\nlabels:c\n")
