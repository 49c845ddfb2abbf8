import copy
import json
import re
from dataclasses import replace

import pytest

from bench.api.catalog import list_mini_datasets
from bench.data.corpus import SPLITS
from bench.data.download import Source
from bench.data.examples import TRACKS, build_topic_id_map, build_training_data, make_split
from bench.data.load import prepare
from bench.data.statistics import compute_split_sizes
from bench.datasets.durecdial import FILES, ChineseDuRecDial, ChineseDuRecDialMini, DuRecDial, DuRecDialMini
from bench.errors import BenchError
from bench.inference.topics import predict_topics
from bench.model import RunContext
from bench.models.topic_baselines import Copy
from bench.registry import load_builtin_datasets
from bench.runs.training import train_model
from bench.scoring.metrics import METRICS
from bench.scoring.topics import score_topics
from tests.data.file_factories import format_jsonl, get_named_edges

ENGLISH_RECORD = {
    "goal": "[1] Greetings-->[2] Music recommendation(Low Tide、Paper\u00a0Kites)-->[3] Say goodbye",
    "user_profile": {"Name": "Mei Lan", "Residence": "Dali", "Accepted music": ["Fog", "Ferry"], "Reject": []},
    "conversation": [
        "[1] Hello.",
        "Hi.",
        "[2] Try Low Tide.",
        "Not that.",
        "Paper Kites [1], then?",
        "[3]Bye.",
        "Bye.",
    ],
    "goal_type_list": [*["Greetings"] * 2, *["Music recommendation"] * 3, *["Say goodbye"] * 2],
    "goal_topic_list": [*["Greetings"] * 2, *["Low Tide"] * 2, "Paper\u00a0Kites ", *["Say goodbye"] * 2],
    "knowledge": [[], [], ["Bo Yun", "Sings", "Low Tide"], [], ["Paper Kites", "Intro", ""], [], []],
}
CHINESE_RECORD = {
    "goal": "[1] 问 天气-->[2] 音乐 推荐 ( Low Tide )",
    "user_profile": {"姓名": "兰梅", "喜欢 的 音乐": ["雾", "渡船"]},
    "conversation": ["[1] [1] 今天 冷 吗 ？", "只有 1 2 度 。", "哦", "[2] 听 “ Low Tide ” 吧"],
    "goal_type_list": [*["问 天气"] * 3, "音乐 推荐"],
    "goal_topic_list": [*["问 天气"] * 3, " Low   Tide"],
    "knowledge": [[], [], [], [["云波", "演唱", "Low Tide"], ["Low Tide", "评论", "很 安静"]]],
}


@pytest.fixture
def load_corpus(mirror_server, online_directory, monkeypatch, tmp_path_factory):
    """A function that serves the given records as the files of a dataset, and loads it in a new data directory."""

    def download_corpus(dataset_class, train, valid=None, test=None):
        for split, records in zip(SPLITS, (train, valid or train, test or train), strict=True):
            source = FILES[dataset_class.language][split]
            monkeypatch.setitem(FILES[dataset_class.language], split, Source(source.path, source.url))
            mirror_server.files[source.path] = format_jsonl(records).encode()
        return prepare(dataset_class(), replace(online_directory, path=tmp_path_factory.mktemp("data")))

    return download_corpus


def summarize_turns(dialogue):
    return [(turn.speaker, turn.text, *turn.labels, *turn.target) for turn in dialogue.turns]


def test_bot_turns_after_first_are_labelled_with_last_recommendation_as_target(load_corpus):
    [dialogue] = load_corpus(DuRecDial, [ENGLISH_RECORD]).test
    assert summarize_turns(dialogue) == [
        ("bot", "Hello."),
        ("user", "Hi."),
        ("bot", "Try Low Tide.", "Low Tide", "Paper Kites"),
        ("user", "Not that."),
        ("bot", "Paper Kites [1], then?", "Paper Kites", "Paper Kites"),
        ("user", "Bye."),
        ("bot", "Bye.", "Say goodbye", "Paper Kites"),
    ]
    assert [turn.is_reply for turn in dialogue.turns] == [bool(turn.labels) for turn in dialogue.turns]


def test_user_profile_converts_to_user_and_bot_personas(load_corpus):
    [dialogue] = load_corpus(DuRecDial, [ENGLISH_RECORD]).test
    assert dialogue.user == "Mei Lan"
    assert dialogue.personas == {"bot": ("Residence: Dali", "Accepted music: Fog, Ferry")}


def test_knowledge_triples_convert_to_graph_edges(load_corpus):
    assert get_named_edges(load_corpus(DuRecDial, [ENGLISH_RECORD]).graph) == {("Bo Yun", "Sings", "Low Tide", 1)}


def test_chinese_reader_removes_spaces_between_words(load_corpus):
    corpus = load_corpus(ChineseDuRecDial, [CHINESE_RECORD])
    assert summarize_turns(corpus.test[0]) == [
        ("user", "今天冷吗？"),
        ("bot", "只有12度。", "问天气", "Low Tide"),
        ("user", "哦"),
        ("bot", "听“Low Tide”吧", "Low Tide", "Low Tide"),
    ]
    assert (corpus.language, corpus.test[0].personas) == ("zh", {"bot": ("喜欢的音乐：雾、渡船",)})
    assert get_named_edges(corpus.graph) == {("云波", "演唱", "Low Tide", 1), ("Low Tide", "评论", "很安静", 1)}


def test_dialogue_without_recommendation_has_no_target(load_corpus):
    record = CHINESE_RECORD | {"goal_type_list": [*["问 天气"] * 3, "播放 音乐"]}
    assert "target" not in load_corpus(ChineseDuRecDial, [record]).features


@pytest.mark.parametrize(
    ("dataset_class", "record"), [(DuRecDial, ENGLISH_RECORD), (ChineseDuRecDial, CHINESE_RECORD)], ids=["en", "zh"]
)
def test_goal_and_knowledge_fields_do_not_leak_into_queries_or_graph(load_corpus, dataset_class, record):
    modified_record = copy.deepcopy(record)
    modified_record["goal"] = "another plan"
    modified_record["conversation"] = ["[9] " + re.sub(r"^(\[\d\] ?)+", "", text) for text in record["conversation"]]
    modified_record["knowledge"] = [["Low Tide", "Secret", "answer"]] * len(record["knowledge"])
    # The first goal type determines the first speaker, and the recommendation types determine the target. No other
    # value may depend on a goal type.
    modified_record["goal_type_list"][1:] = [f"other {goal_type}" for goal_type in record["goal_type_list"][1:]]
    expected = load_corpus(dataset_class, [record])
    actual = load_corpus(dataset_class, [record], [modified_record], [modified_record])
    assert actual.fingerprints == expected.fingerprints
    for track in TRACKS:
        examples = make_split(actual.test, build_topic_id_map(actual.topics), track, 7).examples
        queries = [example.query for example in examples]
        assert queries
        assert not re.search(r"\[9\]|other|Secret|recommendation|推荐", repr(queries))


def test_mini_dataset_splits_by_index_and_uses_training_topics(load_corpus, mirror_server):
    records = [CHINESE_RECORD | {"goal_topic_list": [f"话题{index}", *["天气"] * 3]} for index in range(12)]
    corpus = load_corpus(ChineseDuRecDialMini, records)
    indices = [[int(dialogue.id.removeprefix("valid-")) for dialogue in corpus.split(split)] for split in SPLITS]
    assert indices == [[4, 5, 6, 7, 8, 9], [0, 10], [1, 2, 3, 11]]
    assert corpus.topics == ("天气", *(f"话题{index}" for index in indices[0]))
    assert mirror_server.requested_paths == ["durecdial/zh_dev.txt"]


def test_format_error_names_file_and_missing_field(load_corpus):
    with pytest.raises(BenchError, match=r"en_test\.txt is damaged.*goal_type_list"):
        load_corpus(DuRecDial, [ENGLISH_RECORD], test=[{"conversation": ["Hello."]}])


def test_default_datasets_are_tgredial_and_personachat():
    families = {dataset.family for dataset in load_builtin_datasets() if dataset.seeds and not dataset.synthetic}
    assert families == {"tgredial", "personachat"}
    assert sorted(list_mini_datasets()) == ["personachat-mini", "tgredial-mini"]


@pytest.mark.real_data
@pytest.mark.parametrize("dataset_class", [DuRecDialMini, ChineseDuRecDialMini])
def test_mini_datasets_have_expected_counts_and_no_goal_markers(data_directory, dataset_class):
    corpus = prepare(dataset_class(), data_directory)
    sizes = compute_split_sizes(corpus)
    assert sizes["dialogues"].tolist() == [486, 82, 243]
    assert sizes["topic turns"].tolist() == sizes["reply turns"].tolist() == [3633, 617, 1851]
    turns_by_split = [[turn for dialogue in corpus.split(split) for turn in dialogue.turns] for split in SPLITS]
    text = json.dumps([turn.text for turns in turns_by_split for turn in turns], ensure_ascii=False)
    assert not re.search(r"\[\d+\]|[\u4e00-\u9fff] | [\u4e00-\u9fff]", text)
    if corpus.language == "en":
        assert len(corpus.topics) == 347
        unlisted_label_counts = [
            sum(label not in corpus.topics for turn in turns for label in turn.labels) for turns in turns_by_split
        ]
        assert unlisted_label_counts == [0, 66, 195]


@pytest.mark.real_data
@pytest.mark.parametrize("dataset_class", [DuRecDial, ChineseDuRecDial])
def test_official_splits_have_published_counts(data_directory, dataset_class):
    corpus = dataset_class().read(data_directory)
    assert [len(corpus.split(split)) for split in SPLITS] == [5678, 811, 1752]


@pytest.mark.real_data
def test_copy_baseline_hit_rate_matches_topic_repetition_rate(data_directory):
    corpus, settings = prepare(DuRecDialMini(), data_directory), Copy.build_settings("cpu", {})
    training_data = build_training_data(corpus, "no-target", settings.history)
    model = train_model(Copy, settings, RunContext("topic", 1, "cpu"), training_data)
    examples = make_split(corpus.test, build_topic_id_map(corpus.topics), "no-target", settings.history).examples
    scores, totals = score_topics(corpus, corpus.test, examples, predict_topics(model, examples, corpus.topics))
    assert METRICS["hit@1"].compute_ratio(scores, totals) == pytest.approx(1083 / 1851, abs=0.003)
