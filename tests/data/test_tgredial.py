import json
import pickle
from dataclasses import replace

import pytest

from bench.data.corpus import SPLITS
from bench.data.download import Source
from bench.data.load import prepare
from bench.data.statistics import (
    compute_graph_coverage,
    compute_hit_upper_bound,
    compute_split_sizes,
    compute_target_label_fraction,
)
from bench.data.tagging.tagger import get_dataset_tagger
from bench.data.validation import validate_corpus
from bench.datasets import tgredial
from bench.datasets.graphs.hownet import HowNet
from bench.datasets.tgredial import TGReDial, TGReDialMini
from bench.errors import BenchError, DataUnavailableError

# Each item is (text, dialogue acts in the UPCR format, dialogue acts in the authors' format).
TURNS = [
    ("早上好", [], None),
    ("我在养花", ["谈论", "花"], ["谈论", "花"]),
    ("花会引来蜜蜂", ["谈论", "蜜蜂"], ["谈论", "蜜蜂"]),
    ("不谈蜜蜂，谈《雨》", ["拒绝", "蜜蜂", "谈论", "雨"], ["拒绝", "蜜蜂", "谈论", "雨"]),
    ("要看音乐片吗", ["请求推荐", "音乐"], ["谈论", "音乐", "请求推荐", "音乐"]),
    ("要有海的", ["允许推荐", "海", "允许推荐", "音乐"], ["允许推荐", ["海", "音乐"]]),
    ("试试<movie>", ["推荐电影", "<movie>"], ["推荐电影", "某片"]),
    ("看过了", [], ["反馈", None]),
    (
        "那就<movie>",
        ["请求推荐", "海", "请求推荐", "雨", "推荐电影", "<movie>"],
        ["请求推荐", ["海", "雨"], "推荐电影", "某片"],
    ),
]
UPCR_RECORD = ["7", *([list(text), ["未来"], acts, [i]] for i, (text, acts, _) in enumerate(TURNS, 1)), [], []]
AUTHORS_RECORD = {
    "user_id": 7,
    "messages": [
        {"local_id": i, "role": ("Seeker", "Recommender")[i % 2], "content": text.replace("<movie>", "《某片》")}
        for i, (text, _, _) in enumerate(TURNS, 1)
    ],
    "goal_path": {i: ["Role", *acts] for i, (_, _, acts) in enumerate(TURNS, 1) if acts},
}


@pytest.fixture
def corpus(mirror_server, online_directory, monkeypatch):
    """The `TGReDial` corpus, downloaded from a mirror that serves small files in the authors' and UPCR formats."""
    for name in ("TOPICS", "PROFILES"):
        monkeypatch.setattr(tgredial, name, replace(getattr(tgredial, name), sha256=""))
    for sources, records in [
        (tgredial.UPCR_DIALOGUES, [UPCR_RECORD] * 2),
        (tgredial.AUTHORS_DIALOGUES, [AUTHORS_RECORD, {"messages": []}, AUTHORS_RECORD]),
    ]:
        for split, source in sources.items():
            monkeypatch.setitem(sources, split, Source(source.path, source.url))
            mirror_server.files[source.path] = pickle.dumps(records)
    mirror_server.files |= {
        tgredial.TOPICS.path: json.dumps({"雨": 2, "花": 1, "蜜蜂": 3, "音乐": 4, "海": 5}).encode(),
        tgredial.PROFILES.path: json.dumps({"7": [["我", "爱", "海"], ["我", "爱", "花"]]}).encode(),
    }
    return prepare(TGReDial(), online_directory)


def test_reader_extracts_labels_targets_and_topic_path(corpus):
    dialogue = corpus.test[1]
    assert corpus.topics == ("花", "雨", "蜜蜂", "音乐", "海")
    assert (dialogue.id, dialogue.user, dialogue.personas) == ("test-1", "7", {"recommender": ("我爱海", "我爱花")})
    assert [(turn.labels, turn.target, turn.is_request) for turn in dialogue.turns if turn.is_reply] == [
        (("蜜蜂",), ("音乐",), False),
        (("音乐",), ("音乐",), True),
        ((), ("音乐",), False),
        (("海", "雨"), ("海", "雨"), True),
    ]
    assert " ".join(topic for turn in dialogue.turns for topic in turn.topics) == "花 蜜蜂 雨 音乐 海 音乐 海 雨"
    assert dialogue.turns[3].rejected == ("蜜蜂",)


def test_download_fetches_authors_release_and_no_graph(corpus, mirror_server):
    expected_sources = [*tgredial.AUTHORS_DIALOGUES.values(), tgredial.PROFILES, tgredial.TOPICS]
    assert mirror_server.requested_paths == [source.path for source in expected_sources]


def test_reader_falls_back_to_upcr_copy_when_authors_release_is_unavailable(
    corpus, offline_directory, write_file, caplog
):
    for source in [*tgredial.AUTHORS_DIALOGUES.values(), tgredial.PROFILES]:
        (offline_directory.path / source.path).unlink()
    for split in SPLITS:
        write_file(f"tgredial/{split}_resp.pkl", pickle.dumps([UPCR_RECORD] * 2, 3))
    write_file("tgredial/user2TopicSent.pkl", pickle.dumps({"7": {"我爱花", "我爱海"}}, 3))
    assert prepare(TGReDial(), offline_directory).fingerprints == corpus.fingerprints
    assert "train_resp.pkl" in caplog.text


def test_reader_does_not_mix_files_of_both_releases(corpus, offline_directory, write_file):
    (offline_directory.path / "tgredial/test_data.pkl").unlink()
    write_file("tgredial/test_resp.pkl", pickle.dumps([UPCR_RECORD]))
    with pytest.raises(DataUnavailableError, match=r"test_data\.pkl is not in the data directory"):
        prepare(TGReDial(), offline_directory)


def test_mini_downloads_upcr_copy_even_if_authors_release_is_present(corpus, online_directory):
    file_names = [path.name for path in TGReDialMini().fetch_files(online_directory)]
    assert file_names[:2] == ["valid_resp.pkl", "test_resp.pkl"]


@pytest.mark.parametrize("content", [[], 7, {"a": 1}, [[1, 2, 3, 4]], [UPCR_RECORD]])
def test_pickle_with_unexpected_structure_is_rejected(corpus, offline_directory, write_file, content):
    write_file("tgredial/valid_data.pkl", pickle.dumps(content))
    with pytest.raises(BenchError, match=r"valid_data\.pkl is damaged or is not the expected file"):
        prepare(TGReDial(), offline_directory)


@pytest.mark.real_data
def test_mini_dataset_has_published_statistics(data_directory):
    corpus = prepare(TGReDialMini(), data_directory)
    sizes = compute_split_sizes(corpus).set_index("split")
    assert sizes["dialogues"].tolist() == [662, 95, 748]
    assert (sizes.loc["train"] + sizes.loc["valid"]).tolist() == [757, 9764, 2501, 3104, 894, 4125]
    assert sizes.loc["test"].tolist() == [748, 9748, 2536, 3147, 912, 4126]
    graph = HowNet().load_graph(data_directory, corpus)
    assert (len(corpus.topics), len(graph.heads)) == (2571, 71381)
    fractions = (
        compute_hit_upper_bound(corpus),
        compute_target_label_fraction(corpus),
        compute_graph_coverage(corpus, graph),
    )
    assert fractions == pytest.approx((0.806, 0.710, 0.125), abs=0.001)
    assert get_dataset_tagger(TGReDialMini(), corpus, data_directory).agreement["turns"] > 0.75


@pytest.mark.real_data
def test_official_splits_have_published_counts(data_directory):
    corpus = validate_corpus(TGReDial().read(data_directory), TGReDial.name)  # `prepare` would add a slow cache write.
    sizes = compute_split_sizes(corpus).set_index("split")
    assert sizes.loc["train"].drop("labels outside the target").tolist() == [8495, 109_892, 28_622, 35_484, 46_452]
    assert sizes.loc["valid"].tolist() == [757, 9764, 2501, 3104, 894, 4125]
    assert sizes.loc["test"].tolist() == [748, 9748, 2536, 3147, 912, 4126]
    assert corpus.fingerprint == "d68e9420471532ca"


@pytest.mark.real_data
def test_both_copies_agree_on_held_out_annotations(data_directory):
    def read_annotations(sources):
        _, splits = tgredial._read_splits(data_directory, [sources["valid"], sources["test"]])
        return [replace(turn, text="") for split in splits for dialogue in split for turn in dialogue.turns]

    assert read_annotations(tgredial.AUTHORS_DIALOGUES) == read_annotations(tgredial.UPCR_DIALOGUES)


@pytest.mark.real_data
def test_authors_release_sample_yields_expected_labels(corpus, samples_directory, offline_directory, write_file):
    record = json.loads((samples_directory / "tgredial-original-record.json").read_bytes())
    record["goal_path"] = {int(turn_number): acts for turn_number, acts in record["goal_path"].items()}
    write_file("tgredial/test_data.pkl", pickle.dumps([record]))
    replies = [turn for turn in prepare(TGReDial(), offline_directory).test[0].turns if turn.is_reply]
    assert [len(turn.labels) for turn in replies] == [1, 1, 0, 1, 0, 1, 0]
    assert [turn.labels == turn.target for turn in replies if turn.labels] == [False, True, True, True]
    assert ["<movie>" in turn.text for turn in replies] == [not turn.labels for turn in replies]
