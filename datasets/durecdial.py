"""DuRecDial 2.0 (Liu et al. 2021), in English and in Chinese, from the copy that RTCP's authors released."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bench.data.corpus import SPLITS, Corpus, Dialogue, Language, Turn
from bench.data.dataset import DataFolder, Dataset
from bench.data.download import Source, access_verified_file, build_github_url, ensure_downloaded
from bench.data.graphs import Edge, build_graph

_RTCP_URL = build_github_url("huyquangdao/RTCP", "8ac92060fab0d779f66c17b5822146ef02e84c79", "data/DuRecDial/data")


def _make_source(name: str, sha256: str = "", git_blob: str = "") -> Source:
    return Source(f"durecdial/{name}", f"{_RTCP_URL}/{name}", sha256, git_blob)


FILES = {
    "en": {
        "train": _make_source("en_train.txt", git_blob="de94b91fea74727d3ec8c038250e6a9b350ee1ec"),
        "valid": _make_source("en_dev.txt", sha256="d908f824210fbb477979dc7052c040473aebe3fb1d9004bc18290b3e6ab2e373"),
        "test": _make_source("en_test.txt", git_blob="4b853c20836405e958070374b3aedfb02a59870c"),
    },
    "zh": {
        "train": _make_source("zh_train.txt", git_blob="453bf9aaf2fed65a34c547234266f5470e279b48"),
        "valid": _make_source("zh_dev.txt", sha256="b6a6a6094ec60d11f25635759d927145323b660d077d25f3f881d54e7f0cd306"),
        "test": _make_source("zh_test.txt", git_blob="c0f01cd1e7d6c9c82ca2aaf869aeb5c4f6e23af1"),
    },
}
MINI_SPLIT_REMAINDERS = (range(4, 10), range(1), range(1, 4))
"""For each split of a mini dataset, the indices of its dialogues in the development file, modulo 10."""
GREETING_GOALS = ("Greetings", "寒暄")
RECOMMENDATION_SUFFIXES = ("recommendation", "推荐")
NAME_KEYS = {"en": "Name", "zh": "姓名"}
_GOAL_MARKERS = re.compile(r"^(\s*\[\d+\])+")
_SPACE_OUTSIDE_LATIN = re.compile("(?<![A-Za-z]) | (?![A-Za-z])")

ParsedDialogue = tuple[Dialogue, list[Edge]]
"""A dialogue, and the knowledge triples of its turns."""


class DuRecDial(Dataset):
    """English recommendation of films, music and food along a plan of goals: the official splits."""

    name = "durecdial"
    title = "DuRecDial 2.0 (English)"
    family = "durecdial"
    licence = "CC BY-NC-SA 4.0 (no commercial use)"
    citation = "Liu et al. 2021. DuRecDial 2.0: A Bilingual Parallel Corpus for Conversational Recommendation. EMNLP."
    language: Language = "en"

    def fetch_files(self, data_directory: DataFolder) -> list[Path]:
        return ensure_downloaded(list(FILES[self.language].values()), data_directory)

    def read(self, folder: DataFolder) -> Corpus:
        return _build_corpus(self.language, [_read_split(folder, self.language, split) for split in SPLITS])


class DuRecDialMini(DuRecDial):
    """DuRecDial's English development split, divided into three."""

    name = "durecdial-mini"
    title = "DuRecDial 2.0 mini (English)"

    def fetch_files(self, data_directory: DataFolder) -> list[Path]:
        return ensure_downloaded([FILES[self.language]["valid"]], data_directory)

    def read(self, folder: DataFolder) -> Corpus:
        official_valid = _read_split(folder, self.language, "valid")
        splits = [
            [parsed_dialogue for index, parsed_dialogue in enumerate(official_valid) if index % 10 in remainders]
            for remainders in MINI_SPLIT_REMAINDERS
        ]
        return _build_corpus(self.language, splits)


class ChineseDuRecDial(DuRecDial):
    """The Chinese side of DuRecDial: the official splits."""

    name = "durecdial-zh"
    title = "DuRecDial 2.0 (Chinese)"
    family = "durecdial-zh"
    language = "zh"


class ChineseDuRecDialMini(DuRecDialMini):
    """DuRecDial's Chinese development split, divided as the English one is."""

    name = "durecdial-zh-mini"
    title = "DuRecDial 2.0 mini (Chinese)"
    family = "durecdial-zh"
    language = "zh"


def _build_corpus(language: Language, splits: Sequence[Sequence[ParsedDialogue]]) -> Corpus:
    """Return the corpus of `splits`, with the topic list and the graph taken from the training split."""
    train, valid, test = (tuple(dialogue for dialogue, _ in split) for split in splits)
    topics = tuple(sorted({topic for dialogue in train for turn in dialogue.turns for topic in turn.topics}))
    # A turn's triple contains its topic, so the validation and test triples would leak the labels.
    graph = build_graph("Training triples", topics, (edge for _, edges in splits[0] for edge in edges))
    return Corpus(language, topics, train, valid, test, graph)


def _read_split(data_directory: DataFolder, language: Language, split: str) -> list[ParsedDialogue]:
    with access_verified_file(FILES[language][split], data_directory) as path, path.open(encoding="utf-8-sig") as lines:
        records = map(json.loads, filter(str.strip, lines))
        return [
            (_parse_dialogue(f"{split}-{index}", record, language), list(_iter_triples(record, language)))
            for index, record in enumerate(records)
        ]


def _parse_dialogue(dialogue_id: str, record: dict[str, Any], language: Language) -> Dialogue:
    """Return the dialogue in `record`.

    The `goal` field lists future topics, and a marker such as `[2]` signals a topic change, so both are discarded.
    """
    goals = record["goal_type_list"]
    topics = [
        _normalize_whitespace(topic or goal, language)
        for goal, topic in zip(goals, record["goal_topic_list"], strict=True)
    ]
    target = tuple(topic for goal, topic in zip(goals, topics, strict=True) if goal.endswith(RECOMMENDATION_SUFFIXES))[
        -1:
    ]
    speakers = ("bot", "user") if goals[0] in GREETING_GOALS else ("user", "bot")
    turns = []
    for turn_index, (utterance, topic) in enumerate(zip(record["conversation"], topics, strict=True)):
        speaker, text = speakers[turn_index % 2], _normalize_whitespace(_GOAL_MARKERS.sub("", utterance), language)
        if speaker == "bot" and turn_index:
            turns.append(Turn(speaker, text, (topic,), labels=(topic,), is_reply=True, target=target))
        else:
            turns.append(Turn(speaker, text, (topic,)))
    profile = dict(record["user_profile"])
    user = _normalize_whitespace(profile.pop(NAME_KEYS[language], ""), language) or None
    return Dialogue(dialogue_id, tuple(turns), user, {"bot": tuple(_iter_profile_sentences(profile, language))})


def _iter_profile_sentences(profile: dict[str, str | list[str]], language: Language) -> Iterator[str]:
    """Yield a `key: value` persona sentence for each non-empty field of `profile`."""
    colon, comma = (": ", ", ") if language == "en" else ("：", "、")
    for key, value in profile.items():
        if value:
            yield _normalize_whitespace(
                key + colon + (value if isinstance(value, str) else comma.join(value)), language
            )


def _iter_triples(record: dict[str, Any], language: Language) -> Iterator[Edge]:
    """Yield each knowledge triple of `record` that has a head and a tail, as an edge of weight 1."""
    for knowledge in filter(None, record["knowledge"]):
        for triple in [knowledge] if isinstance(knowledge[0], str) else knowledge:
            head, relation, tail = (_normalize_whitespace(element, language) for element in triple)
            if head and tail:
                yield head, relation, tail, 1.0


def _normalize_whitespace(text: str, language: Language) -> str:
    """Return `text` with whitespace collapsed. Pre-segmented Chinese keeps only spaces between Latin letters."""
    text = " ".join(text.split())
    return text if language == "en" else _SPACE_OUTSIDE_LATIN.sub("", text)
