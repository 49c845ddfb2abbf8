import io
import json
import zipfile
from dataclasses import replace

import pytest

from bench.data.corpus import SPLITS
from bench.data.load import prepare
from bench.data.user.dataset import UserDataset
from bench.datasets import dailydialog
from bench.datasets.dailydialog import ARCHIVE, DailyDialog, extract_exchanges, read_splits, remove_overlap
from bench.datasets.graphs.cn15k import SCORE_OF_WEIGHT_1, CN15k
from tests.data.file_factories import format_jsonl, get_named_edges

OVERLAPPING_EXCHANGE = ["Shall we take the boat out on the river?", "Only if the wind drops, I'm afraid."]
DIALOGUES_BY_SPLIT = {
    "train": [
        ["Good morning.", "Is that your boat?", "The boat by the garden, yes."],
        ["Listen.", "shall we take the boat out on the river", "Only if the wind drops , I ’ m afraid !", "A volcano!"],
        ["Look at the garden.", "A garden needs a river."],
        [OVERLAPPING_EXCHANGE[0], "No, a volcano is near."],
        ["My neighbour keeps seven hives of bees.", "Does the honey sell?"],
    ],
    "validation": [["My neighbour keeps seven hives of bees.", "Does the honey sell?", "In the garden."]],
    "test": [OVERLAPPING_EXCHANGE, ["Good morning.", "Is that your boat?", "Yes."]],
}


def encode_zip_archive(member_name, text):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(member_name, text)
    return buffer.getvalue()


@pytest.fixture
def corpus(mirror_server, online_directory, monkeypatch):
    monkeypatch.setattr(dailydialog, "ARCHIVE", replace(ARCHIVE, sha256=""))
    records = [
        {"data_split": split, "turns": [{"speaker": "user", "utterance": text} for text in texts]}
        for split, dialogues in DIALOGUES_BY_SPLIT.items()
        for texts in dialogues
    ]
    mirror_server.files = {ARCHIVE.path: encode_zip_archive("data/dialogues.json", json.dumps(records))}
    return prepare(DailyDialog(), online_directory)


def test_train_split_excludes_dialogues_with_long_held_out_exchange(corpus):
    dialogue_ids = [[dialogue.id for dialogue in corpus.split(split)] for split in SPLITS]
    assert dialogue_ids == [["train-0", "train-2", "train-3"], ["valid-0"], ["test-0", "test-1"]]
    assert corpus.topics == ("boat", "garden", "river")  # One of the two occurrences of "volcano" is removed.
    assert not corpus.features


def test_cn15k_scores_convert_to_conceptnet_weights(write_file, offline_directory, monkeypatch):
    monkeypatch.setattr(CN15k, "source", replace(CN15k.source, sha256=""))
    content = encode_zip_archive("few-shot/path_graph", f"boat\tatlocation\tlake\t{SCORE_OF_WEIGHT_1}")
    write_file(CN15k.source.path, content)
    assert get_named_edges(CN15k().read(offline_directory, ["boat"], "en")) == {("boat", "atlocation", "lake", 1)}


def test_labels_match_user_dataset_with_same_text(corpus, write_file, offline_directory):
    for split in SPLITS:
        records = [
            {"turns": [{"speaker": turn.speaker, "text": turn.text} for turn in dialogue.turns]}
            for dialogue in corpus.split(split)
        ]
        path = write_file(f"user/{split}.jsonl", format_jsonl(records))
    user_corpus = prepare(UserDataset(path.parent), offline_directory)
    assert corpus.topics == user_corpus.topics
    expected = [dialogue.turns for dialogue in user_corpus.train + user_corpus.test]
    assert [dialogue.turns for dialogue in corpus.train + corpus.test] == expected


@pytest.mark.real_data
def test_official_splits_have_expected_counts_and_overlap(data_directory):
    train, valid, test = read_splits(data_directory)
    assert list(map(len, (train, valid, test))) == [11118, 1000, 1000]
    train_exchanges = set().union(*map(extract_exchanges, train.values()))
    assert sum(not train_exchanges.isdisjoint(extract_exchanges(texts)) for texts in test.values()) == 275
    assert len(remove_overlap(train, [valid, test])) == 10526
