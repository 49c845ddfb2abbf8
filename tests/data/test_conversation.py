import json
from dataclasses import replace

import pandas as pd
import pytest

import bench
from bench.data.corpus import Dialogue, Turn
from bench.data.examples import build_topic_id_map, make_split
from bench.data.load import prepare
from bench.data.tagging.tagger import get_dataset_tagger
from bench.data.user.inference_input import to_dialogue
from bench.datasets.demo import Demo
from bench.errors import BenchError

TOPICS = ("bee", "garden", "honey bee", "tea")
CONVERSATION = {
    "turns": [
        {"speaker": "me", "text": "tea", "topics": []},
        {"speaker": "bot", "text": "hello", "topics": ["tea", "moon"]},
        {"speaker": "me", "text": "My gardens draw bees"},
    ],
    "personas": {"bot": "i sing"},
    "user": 7,
    "target": "honey bee",
}
EXPORTED_QUERY = {
    "id": "target/valid/a:b:3",
    "speaker": "bot ",
    "turns": [{"speaker": " me", "text": "cafe\u0301", "topics": ["tea", "tea"]}],
    "path": ["bee", "garden", "tea", "tea"],
    "turn_topics": [["bee", "garden"], [], ["tea", "tea"]],
    "rejected": ["bee", "bee"],
    "personas": ["i sing ", "i sing "],
    "user": None,
    "target": ["bee", "bee"],
}


def build_query(conversation, topics=TOPICS, language="en", track="target", history=7):
    dialogue = to_dialogue(conversation, topics, language, tagger=None)
    return make_split([dialogue], build_topic_id_map(topics), track, history).examples[-1].query


def test_conversation_converts_to_query_for_next_turn():
    query = build_query(CONVERSATION, history=2)
    assert (query.speaker, query.personas, query.user, query.target) == ("bot", ("i sing",), "7", (2,))
    assert query.turn_topics == ((), (3,), (1, 0))
    assert len(query.history) == 2


def test_speaker_field_overrides_next_speaker():
    query = build_query(CONVERSATION | {"speaker": "me"})
    assert (query.speaker, query.personas) == ("me", ())


def test_no_target_track_omits_target():
    assert build_query(CONVERSATION, track="no-target").target == ()


def test_chat_log_converts_with_normalized_topic_names():
    messages = [
        {"role": "system", "content": "Talk about gardens."},
        {"role": "assistant", "content": "hello", "Topic": "TEA"},
        {"role": "user", "content": "hi"},
    ]
    query = build_query({"messages": messages, "target": "Honey  Bee"})
    assert (query.speaker, query.turn_topics, query.target) == ("assistant", ((3,), ()), (2,))


def test_chinese_turn_is_tagged_with_mentioned_topics():
    conversation = {"turns": [{"speaker": "我", "text": "花园里有蜜蜂"}]}
    assert build_query(conversation, ("蜜蜂", "茶", "花园"), "zh").path == (2, 0)


@pytest.mark.parametrize(
    ("conversation", "message"),
    [
        ({"turns": ["hi"]}, r"field 'turns\[0\]'"),
        ({"turns": [], "target": "gardn"}, "nearest are: garden"),
        ("hello", "not valid JSON"),
        ({"turns": [], "path": [], "personas": []}, "field 'speaker' is missing"),
    ],
)
def test_invalid_conversation_is_rejected(conversation, message):
    with pytest.raises(BenchError, match=message):
        build_query(conversation)


def test_tagger_applies_only_to_turns_without_topics(offline_directory):
    corpus = prepare(Demo(), offline_directory)
    untagged_turn = {"speaker": "user", "text": "enough about tea , tell me about music ."}
    conversation = {"turns": [{"speaker": "guide", "text": "a cat", "topics": ["tea"]}, untagged_turn]}
    dataset_tagger = get_dataset_tagger(Demo(), corpus, offline_directory)
    for tagger, expected_topics in (dataset_tagger, ("music",)), (None, ("tea", "music")):
        turns = to_dialogue(conversation, corpus.topics, "en", tagger).turns
        assert [turn.topics for turn in turns] == [("tea",), expected_topics, ()]


@pytest.mark.parametrize("track", ["target", "no-target"])
def test_exported_queries_round_trip(offline_directory, tmp_path, track):
    corpus, export_path = prepare(Demo(), offline_directory), tmp_path / "queries.jsonl"
    frame = bench.export("demo", export_path, track=track, data_dir=offline_directory.path)
    examples = make_split(corpus.test, build_topic_id_map(corpus.topics), track, 7).examples
    assert any(len(example.query.turn_topics) > 8 for example in examples)
    for example, line, (_, row) in zip(examples, export_path.read_text().splitlines(), frame.iterrows(), strict=True):
        expected = example.query
        turn_topics = [[corpus.topics[topic_id] for topic_id in topic_ids] for topic_ids in expected.turn_topics]
        assert build_query(json.loads(line) | {"turn_topics": turn_topics}, corpus.topics, track=track) == expected
        for exported_query in line, row.drop("turn_topics", errors="ignore"):
            actual = build_query(exported_query, corpus.topics, track=track)
            assert (actual.path, len(actual.turn_topics)) == (expected.path, len(expected.turn_topics))
            assert replace(actual, turn_topics=expected.turn_topics) == expected


def test_exported_query_is_not_normalized():
    turns = [Turn("a", "", ("bee", "garden"), ("bee",)), Turn("b", "", (), ("bee",))]
    turns += [Turn(" me", "cafe\u0301", ("tea", "tea")), Turn("bot ", "", is_reply=True, target=("bee", "bee"))]
    dialogue = Dialogue("a:b", tuple(turns), None, {"bot ": ("i sing ", "i sing ")})
    [example] = make_split([dialogue], build_topic_id_map(TOPICS), "target", 1).examples
    assert build_query(pd.Series(EXPORTED_QUERY | {"user": float("nan")}), history=1) == example.query


def test_exported_query_accepts_appended_turn():
    appended_turn = {"speaker": "bot ", "text": "a garden"}
    query = build_query(EXPORTED_QUERY | {"turns": [*EXPORTED_QUERY["turns"], appended_turn]})
    assert query.turn_topics == ((0, 1), (), (3, 3), (1,))


def test_exported_query_with_inconsistent_path_is_rejected():
    with pytest.raises(BenchError, match="`path` is not the topics of its turns"):
        build_query(EXPORTED_QUERY | {"path": ["bee"]})
