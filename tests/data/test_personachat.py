import math
from dataclasses import replace

import pytest

from bench.data.keywords import LemmaCounts
from bench.data.load import prepare
from bench.data.statistics import compute_split_sizes, compute_target_turn_fraction
from bench.data.tagging.tagger import get_dataset_tagger
from bench.data.validation import validate_corpus
from bench.datasets import personachat
from bench.datasets.graphs.cn15k import CN15k
from bench.datasets.graphs.conceptnet_subset import ConceptNetSubset
from bench.datasets.personachat import ARCHIVE, KEYWORDS, TEXTS, PersonaChat, PersonaChatMini
from bench.errors import BenchError
from tests.data.file_factories import encode_tar_archive

DIALOGUE_TEXT = """1 partner's persona: i fix boats.
2 your persona: i keep bees.
3 hello\tmy garden
4 flowers\tbees\t\tnot this|bees
5 oh\tboats
6 the river\tthe rivers
"""
GRAPH_CONTENT = b"AtLocation\tflower\tgarden\nDesires\tbee/n\tflower\nAtLocation\tboat\triver\n"


@pytest.fixture
def personachat_server(mirror_server, monkeypatch):
    monkeypatch.setattr(personachat, "ARCHIVE", replace(ARCHIVE, sha256=""))
    monkeypatch.setattr(personachat, "KEYWORDS", replace(KEYWORDS, sha256=""))
    monkeypatch.setattr(ConceptNetSubset, "source", replace(ConceptNetSubset.source, sha256=""))
    mirror_server.files = {
        KEYWORDS.path: b"garden\nflower\nbee\nboat\nriver\n",
        ARCHIVE.path: encode_tar_archive({source.path: DIALOGUE_TEXT.encode() * 2 for source in TEXTS.values()}),
        ConceptNetSubset.source.path: GRAPH_CONTENT,
    }
    return mirror_server


def test_reader_extracts_keywords_targets_and_personas(personachat_server, online_directory):
    dialogue = prepare(PersonaChat(), online_directory).test[1]
    assert dialogue.personas == {"first": ("i fix boats.",), "second": ("i keep bees.",)}
    assert [(turn.speaker, *turn.topics, *turn.labels, *turn.target) for turn in dialogue.turns] == [
        ("first",),
        ("second", "garden"),
        ("first", "flower", "flower", "boat"),
        ("second", "bee", "bee", "boat"),
        ("first",),
        ("second", "boat", "boat", "boat"),
        ("first", "river", "river", "river"),
        ("second", "river", "river", "river"),
    ]
    assert [turn.is_reply for turn in dialogue.turns] == [bool(turn.labels) for turn in dialogue.turns]


def test_extracted_files_skip_archive_download(personachat_server, online_directory, write_file, caplog):
    for source in TEXTS.values():
        write_file(source.path, DIALOGUE_TEXT * 3)
    assert len(prepare(PersonaChat(), online_directory).train) == 3
    assert ARCHIVE.path not in personachat_server.requested_paths
    assert "3 dialogues, where the official train split has 8,939" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [(DIALOGUE_TEXT[:-4], "truncated"), (DIALOGUE_TEXT[:-14], "line 6")],
    ids=["inside utterance", "before tab"],
)
def test_truncated_split_is_rejected(personachat_server, online_directory, write_file, content, cause):
    write_file(TEXTS["test"].path, content)
    with pytest.raises(BenchError, match=rf"test_both_original\.txt is damaged.*{cause}.*personachat\.tgz"):
        prepare(PersonaChat(), online_directory)


def test_archive_with_missing_split_is_rejected(personachat_server, online_directory):
    personachat_server.files[ARCHIVE.path] = encode_tar_archive({TEXTS["train"].path: DIALOGUE_TEXT.encode()})
    with pytest.raises(BenchError, match="lacks personachat/valid"):
        prepare(PersonaChat(), online_directory)


def test_keyword_score_matches_weighted_tf_idf():
    counts = LemmaCounts(["a dog", "dogs", "the dog ate", *["oh"] * 37], "en")
    text, candidates = "hungry dogs ate .", {"dog", "eat", "hungry"}
    expected_scores = {
        "dog": 2 / 4 * math.log10(40 / 4),
        "eat": 1 / 4 * math.log10(40 / 2),
        "hungry": 0.5 / 4 * math.log10(40),
    }
    for rank, score in enumerate(expected_scores.values()):
        assert counts.build_extractor(candidates, score - 1e-9)(text) == tuple(expected_scores)[: rank + 1]
        assert counts.build_extractor(candidates, score + 1e-9)(text) == tuple(expected_scores)[:rank]
    assert counts.build_extractor({"eat"}, 0)(text) == ("eat",)


@pytest.mark.real_data
def test_mini_dataset_has_expected_statistics(data_directory):
    corpus = prepare(PersonaChatMini(), data_directory)
    sizes = compute_split_sizes(corpus).set_index("split")
    assert sizes["dialogues"].tolist() == [1000, 121, 847]
    assert sizes["utterances"].sum() == 2 * (7801 + 7512)
    assert sizes.loc["test", ["topic turns", "labels"]].tolist() == [9976, 20683]
    assert compute_target_turn_fraction(corpus) == pytest.approx(0.8, abs=0.01)
    assert len(corpus.topics) == 2678
    assert CN15k().load_graph(data_directory, corpus).weights.max() == 3
    assert get_dataset_tagger(PersonaChatMini(), corpus, data_directory).agreement["turns"] == 1


@pytest.mark.real_data
def test_official_splits_have_published_counts(data_directory):
    corpus = validate_corpus(
        PersonaChat().read(data_directory), PersonaChat.name
    )  # `prepare` would add a slow cache write.
    sizes = compute_split_sizes(corpus)
    assert sizes["dialogues"].tolist() == [8939, 1000, 968]
    assert sizes["utterances"].tolist() == [2 * 65_719, 2 * 7801, 2 * 7512]
    assert corpus.fingerprint == "aabb16d2c9c10769"
    graph = ConceptNetSubset().load_graph(data_directory, corpus)
    assert sum(node < len(corpus.topics) for node in {*graph.heads, *graph.tails}) == 2401
