"""DailyDialog (Li et al. 2017), from ConvLab-3's copy, with keywords as topics."""

import json
import re
import zipfile
from itertools import pairwise
from pathlib import Path

from bench.data.corpus import Corpus, Dialogue, Turn
from bench.data.dataset import DataFolder, Dataset
from bench.data.download import Source, access_verified_file, build_github_url, ensure_downloaded
from bench.data.keywords import KeywordExtractor, keyword_extractor

ARCHIVE = Source(
    "dailydialog/data.zip",
    build_github_url(
        "ConvLab/ConvLab-3", "2a168fc9843e54a468ddec71e001b7559c36aff4", "data/unified_datasets/dailydialog/data.zip"
    ),
    sha256="b1f38f3bf5431f9384107011a943f1a3446027721292e3a248a894b7766fa9d3",
)
MIN_EXCHANGE_LETTERS = 40
"""The minimum length of an exchange that indicates a duplicate. Shorter ones, such as greetings, recur anyway."""

Texts = list[str]
"""A dialogue's utterances."""


class DailyDialog(Dataset):
    """English everyday talk without personas: the official splits, less their overlap."""

    name = "dailydialog"
    title = "DailyDialog"
    family = "dailydialog"
    default_graph = "cn15k"
    licence = "CC BY-NC-SA 4.0 (no commercial use); ConceptNet: CC BY-SA 4.0"
    citation = "Li et al. 2017. DailyDialog: A Manually Labelled Multi-turn Dialogue Dataset. IJCNLP."

    def fetch_files(self, data_directory: DataFolder) -> list[Path]:
        return ensure_downloaded([ARCHIVE], data_directory)

    def read(self, folder: DataFolder) -> Corpus:
        official_train, *held_out = read_splits(folder)
        filtered_train = remove_overlap(official_train, held_out)
        extractor = keyword_extractor((text for texts in filtered_train.values() for text in texts), "en")
        train, valid, test = (
            tuple(_build_dialogue(dialogue_id, texts, extractor) for dialogue_id, texts in split_texts.items())
            for split_texts in (filtered_train, *held_out)
        )
        topics = tuple(sorted({topic for dialogue in train for turn in dialogue.turns for topic in turn.topics}))
        return Corpus("en", topics, train, valid, test)

    def keyword_rule(self, corpus: Corpus) -> KeywordExtractor:
        return keyword_extractor((turn.text for dialogue in corpus.train for turn in dialogue.turns), "en")


def read_splits(data_directory: DataFolder) -> list[dict[str, Texts]]:
    """Return the official training, validation and test splits, each as a mapping from dialogue id to utterances."""
    splits: dict[str, dict[str, Texts]] = {"train": {}, "valid": {}, "test": {}}
    with access_verified_file(ARCHIVE, data_directory) as path, zipfile.ZipFile(path) as archive:
        for record in json.loads(archive.read("data/dialogues.json")):
            split = record["data_split"].replace("validation", "valid")
            splits[split][f"{split}-{len(splits[split])}"] = [turn["utterance"] for turn in record["turns"]]
    return list(splits.values())


def remove_overlap(train: dict[str, Texts], held_out: list[dict[str, Texts]]) -> dict[str, Texts]:
    """Return the dialogues of `train` that have no exchange in common with any split of `held_out`."""
    held_out_exchanges = {
        exchange for split in held_out for texts in split.values() for exchange in extract_exchanges(texts)
    }
    return {
        dialogue_id: texts
        for dialogue_id, texts in train.items()
        if held_out_exchanges.isdisjoint(extract_exchanges(texts))
    }


def extract_exchanges(texts: Texts) -> set[tuple[str, str]]:
    """Return the pairs of consecutive utterances that have at least `MIN_EXCHANGE_LETTERS` letters.

    Each utterance is reduced to its lowercased letters, because duplicates differ in whitespace and punctuation.
    """
    normalized_texts = [re.sub("[^a-z]", "", text.lower()) for text in texts]
    return {pair for pair in pairwise(normalized_texts) if sum(map(len, pair)) >= MIN_EXCHANGE_LETTERS}


def _build_dialogue(dialogue_id: str, texts: Texts, extractor: KeywordExtractor) -> Dialogue:
    """Return a dialogue whose topics are the keywords of `texts`. Every turn except the first is scored."""
    turns = []
    for turn_index, text in enumerate(texts):
        topics, is_scored = extractor(text), turn_index > 0
        speaker = "second" if turn_index % 2 else "first"
        turns.append(Turn(speaker, text, topics, labels=topics if is_scored else (), is_reply=is_scored))
    return Dialogue(dialogue_id, tuple(turns))
