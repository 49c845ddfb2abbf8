import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import bench
from bench.data.corpus import Corpus, Dialogue, Turn
from bench.data.dataset import Dataset
from bench.data.graphs import build_graph
from bench.data.load import prepare
from bench.errors import BenchError

REPOSITORY_ROOT = Path(__file__).parents[2]
TURN = Turn("b", "tea", ("tea",), labels=("tea",), is_reply=True)
TRAIN, VALID, TEST = ((Dialogue("1", (Turn("a", text), TURN)),) for text in "xyz")
GRAPH = build_graph("g", ("tea",), [("tea", "in", "cup", 1.0)])
CORPUS = Corpus("en", ("tea",), TRAIN, VALID, TEST, GRAPH)


class StubDataset(Dataset):
    name = "stub"

    def __init__(self, make_corpus):
        self.make_corpus = make_corpus

    def read(self, directory):
        return self.make_corpus()


def replace_valid_dialogue(**overrides):
    return replace(CORPUS, valid=(replace(VALID[0], **overrides),))


def replace_valid_turn(**overrides):
    return replace_valid_dialogue(turns=(VALID[0].turns[0], replace(TURN, **overrides)))


def test_example_reader_loads_as_plugin(write_file, offline_directory):
    for index in range(10):
        write_file(f"scripts/{index}.txt", f"ana: the wind is up, {index} #wind\nbo: good for a boat #boat #sail\n")
    plugin_path = REPOSITORY_ROOT / "examples/reader.py"
    assert "scripts" in set(bench.list_datasets(plugin_path)["dataset"])
    sizes = bench.describe("scripts", plugins=plugin_path, data_dir=offline_directory.path)
    assert sizes["labels"].tolist() == [16, 2, 2]
    reader = runpy.run_path(plugin_path)["Scripts"]()
    corpus = prepare(reader, offline_directory)
    assert (reader.title, corpus.topics, len(corpus.train)) == ("scripts", ("boat", "sail", "wind"), 8)
    assert corpus.test[0].turns[1] == Turn("bo", "good for a boat", ("boat", "sail"), (), ("boat", "sail"), True)


def test_documentation_includes_example_reader():
    example_source = (REPOSITORY_ROOT / "examples/reader.py").read_text(encoding="utf-8")
    assert example_source in (REPOSITORY_ROOT / "docs/your-data.md").read_text(encoding="utf-8")


def test_plugin_corpus_is_not_cached(write_file, offline_directory):
    declared_path, undeclared_path = write_file("declared.txt", ""), write_file("undeclared.txt", "one")
    reader = StubDataset(lambda: replace_valid_turn(text=undeclared_path.read_text()))
    reader.fetch_files = lambda directory: [declared_path]
    assert prepare(reader, offline_directory).valid[0].turns[1].text == "one"
    undeclared_path.write_text("two")
    assert prepare(reader, offline_directory).valid[0].turns[1].text == "two"


def test_plugin_train_split_excludes_test_duplicates(offline_directory):
    raw_corpus = replace(CORPUS, train=[*TRAIN, replace(TEST[0], id="2")], notices=["Hi."])
    corpus = prepare(StubDataset(lambda: raw_corpus), offline_directory)
    assert corpus.fingerprint == CORPUS.fingerprint
    assert corpus.notices[0] == "Hi."
    assert corpus.notices[1].startswith("Dropped 1 of the 2")


def test_reader_exception_is_reported_with_file_and_line(offline_directory):
    with pytest.raises(BenchError, match=r"test_readers.py, line \d+: the reader of stub failed: KeyError: 'text'"):
        prepare(StubDataset(lambda: {}["text"]), offline_directory)


INVALID_CORPORA = {
    "what `read` returns should be of type Corpus; found None": None,
    "its language is 'fr'. Only English": replace(CORPUS, language="fr"),
    "topics should be a tuple or a list of str": replace(CORPUS, topics={"tea"}),
    "repeats: 'tea'": replace(CORPUS, topics=("tea", "tea")),
    "none of the train split's labels": replace(CORPUS, topics=("Tea",)),
    "the test split has no dialogues": replace(CORPUS, test=()),
    r"train\[0\] should be of type Dialogue": replace(CORPUS, train=[{"turns": []}]),
    "the train split repeats the ids '1'": replace(CORPUS, train=TRAIN * 2),
    r"valid\[0\].id should be of type str; found 1": replace_valid_dialogue(id=1),
    "personas should be a dict": replace_valid_dialogue(personas=["i sing"]),
    r"personas\['b'\] should be a tuple": replace_valid_dialogue(personas={"b": "i sing"}),
    r"valid\[0\].turns\[1\].labels should be a tuple or a list of str; found 'tea'": replace_valid_turn(labels="tea"),
    r"topics\[0\] should be of type str": replace_valid_turn(topics=[0]),
    "text should be of type str; found nan": replace_valid_turn(text=float("nan")),
    "no turn of the valid split has `labels`": replace_valid_turn(labels=()),
    "relevant_personas should be positions": replace_valid_turn(relevant_personas=(0,)),
    "first nodes must be the topics": replace(CORPUS, graph=replace(GRAPH, nodes=("cup", "tea"))),
    "arrays of one length": replace(CORPUS, graph=replace(GRAPH, heads=[0])),
    "contain an invalid index": replace(CORPUS, graph=replace(GRAPH, tails=np.array([2]))),
    "weight that is not a number": replace(CORPUS, graph=replace(GRAPH, weights=np.array([np.nan]))),
}


@pytest.mark.parametrize("message", INVALID_CORPORA)
def test_invalid_corpus_is_rejected(offline_directory, message):
    with pytest.raises(BenchError, match=f"The reader of stub .*{message}"):
        prepare(StubDataset(lambda: INVALID_CORPORA[message]), offline_directory)
