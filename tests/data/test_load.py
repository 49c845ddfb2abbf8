import errno
import pickle
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from bench.data.cache import load_cached_value
from bench.data.dataset import DataFolder
from bench.data.load import prepare
from bench.data.statistics import compute_target_label_fraction
from bench.data.text.tokenization import contains_topic
from bench.data.user.dataset import UserDataset
from bench.datasets.demo import Demo
from bench.registry import load_builtin_datasets
from tests.data.dialogue_factories import make_dialogues
from tests.data.file_factories import format_jsonl

UNTAGGED_DIALOGUES = [
    {"turns": [{"speaker": "a", "text": text} for text in (str(i), "oh", "no", "a garden")]} for i in range(5)
]


class CachedComputation:
    """Reads `input_path` through the disk cache. `compute_value.call_count` is the number of cache misses."""

    def __init__(self, input_path, source_path):
        self.input_path, self.source_path = input_path, source_path
        self.compute_value = Mock(side_effect=input_path.read_text)

    def load_value(self):
        return load_cached_value("test", [self.input_path], self.source_path, self.compute_value)


@pytest.fixture
def computation(write_file):
    return CachedComputation(write_file("input.txt", "one"), write_file("reader.py", "VERSION = 1"))


def test_cache_is_invalidated_by_input_or_source_change(computation, tmp_path):
    assert [computation.load_value(), computation.load_value()] == ["one", "one"]
    assert computation.compute_value.call_count == 1
    computation.input_path.write_text("other")
    assert computation.load_value() == "other"
    computation.source_path.write_text("VERSION = 2")
    assert [computation.load_value(), computation.load_value()] == ["other", "other"]
    assert computation.compute_value.call_count == 3
    assert len(list((tmp_path / "cache/data").iterdir())) == 1


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda _: b"",
        lambda content: content[:-5],
        lambda content: content[:50] + bytes([content[50] ^ 1]) + content[51:],
    ],
    ids=["empty", "truncated", "bit flip"],
)
def test_corrupt_cache_entry_is_recomputed(computation, tmp_path, corrupt_content):
    computation.load_value()
    [entry_path] = (tmp_path / "cache/data").iterdir()
    entry_path.write_bytes(corrupt_content(entry_path.read_bytes()))
    assert [computation.load_value(), computation.load_value()] == ["one", "one"]
    assert computation.compute_value.call_count == 2


def test_load_succeeds_with_unwritable_cache(computation, write_file, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE", str(write_file("regular file", "not a directory")))
    assert computation.load_value() == "one"


def test_load_succeeds_with_full_disk(computation, monkeypatch, tmp_path):
    def raise_disk_full(path, _):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    assert computation.load_value() == "one"
    assert not list((tmp_path / "cache/data").iterdir())


def test_subprocess_loads_cached_corpus_without_importing_taggers(write_file, offline_directory):
    path = write_file("dialogues.jsonl", format_jsonl(UNTAGGED_DIALOGUES))
    expected_fingerprint = prepare(UserDataset(path), offline_directory).fingerprint
    script = """if True:
        import sys
        from bench.data.load import prepare
        from bench.data.user.dataset import UserDataset
        corpus = prepare(UserDataset(sys.argv[1]), None)
        print("fingerprints" in vars(corpus), corpus.fingerprint, *{"textblob", "lemminflect"} & set(sys.modules))
    """
    repository_root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", script, path], cwd=repository_root, text=True)
    assert output.split() == ["True", expected_fingerprint]


def test_cache_stores_notices_separately_for_each_speaker(write_file, offline_directory, monkeypatch):
    path = write_file("dialogues.jsonl", format_jsonl(make_dialogues("bee", "tea", "wax", mood="glad")))

    def load_notices_by_fingerprint():
        corpora = [prepare(UserDataset(path, speaker), offline_directory) for speaker in (None, "a", "b")]
        return {corpus.fingerprint: corpus.notices for corpus in corpora}

    expected = load_notices_by_fingerprint()
    assert len(expected) == 3
    assert all("'mood'" in notices[-1] for notices in expected.values())
    with monkeypatch.context() as patch:
        patch.setattr(UserDataset, "read", None)
        assert load_notices_by_fingerprint() == expected
    write_file("dialogues_graph.csv", "bee,wax")
    first_notices = {notices[0] for notices in load_notices_by_fingerprint().values()}
    assert first_notices == {"These files are not read: 'dialogues_graph.csv'."}


def test_datasets_are_picklable(tmp_path):
    for dataset in [*load_builtin_datasets(), UserDataset(tmp_path)]:
        assert pickle.loads(pickle.dumps(dataset)).name == dataset.name


@pytest.fixture(scope="module")
def demo_corpus(tmp_path_factory):
    return prepare(Demo(), DataFolder(tmp_path_factory.mktemp("data"), offline=True))


def test_demo_fingerprints_are_stable(demo_corpus):
    assert (demo_corpus.fingerprint, demo_corpus.graph.fingerprint) == ("0f266b64c56fdfa0", "146f5024b4fafae2")


def test_demo_labels_occur_in_text_and_map_to_one_persona(demo_corpus):
    personas_by_label = {}
    for dialogue in demo_corpus.train:
        for turn in dialogue.turns:
            for label in turn.labels:
                assert contains_topic(turn.text, label, "en")
                relevant_personas = (dialogue.personas["guide"][index] for index in turn.relevant_personas)
                personas_by_label.setdefault(label, set()).update(relevant_personas)
    assert {len(personas) for personas in personas_by_label.values()} == {1}


def test_demo_contains_every_turn_type(demo_corpus):
    turns = [turn for dialogue in demo_corpus.test for turn in dialogue.turns]
    assert {len(turn.labels) for turn in turns if turn.is_reply} == {0, 1, 2}
    assert any(turn.rejected for turn in turns)
    assert 0.2 < compute_target_label_fraction(demo_corpus) < 0.6


def test_demo_graph_contains_non_topic_nodes(demo_corpus):
    assert len(demo_corpus.graph.nodes) > len(demo_corpus.topics)
