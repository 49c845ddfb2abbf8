"""TG-ReDial (Zhou et al. 2020), from its authors' release or from the copy that was released with UPCR."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from bench.data.corpus import SPLITS, Corpus, Dialogue, Turn
from bench.data.dataset import DataFolder, Dataset
from bench.data.download import (
    Source,
    access_verified_file,
    build_github_url,
    ensure_downloaded,
    fetch_first_available,
    find_first_present,
)
from bench.data.readers.safe_pickle import load_restricted_pickle

_UPCR_URL = build_github_url("tianz2020/UPCR", "d7b970517784384f15da52706afd5a9337ad2db0", "TG-ReDial/dataset")
_UCCR_URL = build_github_url("lisk123/UCCR", "34c6b9e1ad58d1d659fe7beaa677a5ba57d2e359", "data/dataset/tgredial/pkuseg")
_AUTHORS_URL = build_github_url(
    "Linexox/Topic202507Codes", "39ed0898a80e28794044814b573f626c64bbbc32", "download_data/TG-ReDial-Data"
)
UPCR_DIALOGUES = {
    split: Source(f"tgredial/{split}_resp.pkl", f"{_UPCR_URL}/{split}_resp.pkl", sha256, git_blob)
    for split, sha256, git_blob in [
        ("train", "", "d46127dc13a0617d2f8ee16afbb523beecdcd1a7"),
        ("valid", "87aa816ac902c5dba619c06d77b4efb22a7e9c07fa47567045a2ed7311b29c91", ""),
        ("test", "e4ede1d1f32c570e4e908a23e5b36d7b9215abb6fb8112f011e15796bb2da8b2", ""),
    ]
}
PROFILES = Source(
    "tgredial/user2profile.json",
    f"{_UCCR_URL}/user2profile.json",
    sha256="35f24d91a9d994c0b4849f6bab9af29bbbea3519e46138f59f9dab5018bceaf7",
)
TOPICS = Source(
    "tgredial/topic2id.json",
    f"{_UCCR_URL}/topic2id.json",
    sha256="2b21e2b46a4fa2318dd0415f977d319c006b65223cbff903db4427466ee70677",
)
# The authors publish no checksums, so a user's own copy of their release may differ from the pinned one.
AUTHORS_DIALOGUES = {
    split: Source(f"tgredial/{split}_data.pkl", f"{_AUTHORS_URL}/{split}_data.pkl", sha256, unofficial=True)
    for split, sha256 in [
        ("train", "2bc1896eed1a79f7db13cb62ce101746fd3c1874fa91cfceb5a68a8c9168b913"),
        ("valid", "6a38be67087452041083e075382ba18c40f2caa2d0846d6002410e3ced3224b1"),
        ("test", "d598011acaed9ec2a31b3180d76c1cade7f22a03793be1364567ca53ca30a6b9"),
    ]
}
AUTHORS_PROFILES = [
    Source(f"tgredial/{name}.pkl", "the file of that name linked from https://github.com/RUCAIBox/TG-ReDial")
    for name in ("User2TopicSent", "user2TopicSent")
]

CHAT, REQUEST, ACCEPT, RECOMMEND = "谈论", "请求推荐", "允许推荐", "推荐电影"
REJECTIONS = ("拒绝", "拒绝推荐")
FIRST_SCORED_INDEX = 2
"""The index of the first turn after the greetings."""
_TITLE_PATTERN = re.compile("《[^》]*》")


@dataclass(frozen=True)
class Message:
    """A turn in a representation that is common to both releases."""

    is_recommender: bool
    text: str
    acts: list[tuple[str, list[str]]]
    """Each dialogue act with its arguments."""

    def get_topics(self, *act_types: str) -> tuple[str, ...]:
        """Return the distinct arguments of the acts of `act_types`. The authors' files list a topic under two acts."""
        return tuple(dict.fromkeys(topic for act, topics in self.acts if act in act_types for topic in topics))


class TGReDial(Dataset):
    """Chinese film recommendation along topic threads: the official splits."""

    name = "tgredial"
    title = "TG-ReDial"
    family = "tgredial"
    headline_track = "target"
    default_graph = "conceptnet"
    licence = "Apache-2.0; ConceptNet: CC BY-SA 4.0"
    citation = "Zhou et al. 2020. Towards Topic-Guided Conversational Recommender System. COLING."
    seeds = {"paper": 5}
    full_train = 8495

    def list_copies(self) -> list[list[Source]]:
        """Return the dialogue files of each copy, the preferred copy first. Files of two copies are never mixed."""
        return [[copy[split] for split in SPLITS] for copy in (AUTHORS_DIALOGUES, UPCR_DIALOGUES)]

    def fetch_files(self, data_directory: DataFolder) -> list[Path]:
        dialogue_paths = fetch_first_available(self.list_copies(), data_directory)
        return [
            *dialogue_paths,
            *fetch_first_available(_list_profile_copies(), data_directory),
            *ensure_downloaded([TOPICS], data_directory),
        ]

    def read(self, folder: DataFolder) -> Corpus:
        topics, (train, valid, test) = _read_splits(folder, find_first_present(self.list_copies(), folder))
        return Corpus("zh", topics, train, valid, test)


class TGReDialMini(TGReDial):
    """TG-ReDial's official test split, trained on its validation split."""

    name = "tgredial-mini"
    title = "TG-ReDial mini"
    default_graph = "hownet"
    licence = "Apache-2.0; the HowNet file's repository: MIT"
    seeds = {"quick": 2, "cpu": 5}

    def list_copies(self) -> list[list[Source]]:
        """Return the files of each copy. UPCR's is first, because the stored runs on this dataset were made from it."""
        return [[copy[split] for split in SPLITS[1:]] for copy in (UPCR_DIALOGUES, AUTHORS_DIALOGUES)]

    def read(self, folder: DataFolder) -> Corpus:
        topics, (official_valid, test) = _read_splits(folder, find_first_present(self.list_copies(), folder))
        train = tuple(dialogue for index, dialogue in enumerate(official_valid) if index % 8)
        return Corpus("zh", topics, train, official_valid[::8], test)


def _list_profile_copies() -> list[list[Source]]:
    return [[source] for source in (PROFILES, *AUTHORS_PROFILES)]


def _read_splits(
    data_directory: DataFolder, dialogue_sources: Sequence[Source]
) -> tuple[tuple[str, ...], list[tuple[Dialogue, ...]]]:
    """Return the topic list, and the dialogues of each source. The sources are those of the last splits, in order."""
    (profile_source,) = find_first_present(_list_profile_copies(), data_directory)
    with access_verified_file(TOPICS, data_directory) as path:
        topic_to_id = json.loads(path.read_bytes())
        topics = tuple(sorted(topic_to_id, key=topic_to_id.get))
    with access_verified_file(profile_source, data_directory) as path:
        raw_profiles = json.loads(path.read_bytes()) if profile_source == PROFILES else load_restricted_pickle(path)
        profiles = {str(user): _parse_profile(profile) for user, profile in raw_profiles.items()}
    splits = []
    for split, source in zip(SPLITS[-len(dialogue_sources) :], dialogue_sources, strict=True):
        parse_records = _parse_upcr_records if source == UPCR_DIALOGUES[split] else _parse_authors_records
        with access_verified_file(source, data_directory) as path:
            dialogues = tuple(
                Dialogue(f"{split}-{index}", _build_turns(messages), user, {"recommender": profiles.get(user, ())})
                for index, (user, messages) in enumerate(parse_records(load_restricted_pickle(path)))
            )
            if not any(turn.labels for dialogue in dialogues for turn in dialogue.turns):
                raise ValueError("it contains no dialogue with topics")
        splits.append(dialogues)
    return topics, splits


def _parse_profile(profile: Iterable[Iterable[str]]) -> tuple[str, ...]:
    """Return the sentences of `profile`, each of which is a string or a list of tokens.

    A set is sorted, because its iteration order differs between processes.
    """
    sentences = ["".join(sentence) for sentence in profile]
    return tuple(sorted(sentences) if isinstance(profile, set | frozenset) else sentences)


def _parse_upcr_records(records: list[Any]) -> Iterator[tuple[str, list[Message]]]:
    """Yield `(user id, messages)` for each record of UPCR's copy."""
    # A turn's state and a record's last two lists contain future topics, so they are never read.
    for user, *turns, _, _ in records:
        messages = [
            Message(turn_index % 2 == 0, "".join(tokens), _parse_acts(acts))
            for turn_index, (tokens, _, acts, _) in enumerate(turns)
        ]
        yield str(user), messages


def _parse_authors_records(records: list[Any]) -> Iterator[tuple[str, list[Message]]]:
    """Yield `(user id, messages)` for each non-empty record of the authors' release."""
    for record in records:
        messages = []
        for message in record["messages"]:
            acts = _parse_acts(record["goal_path"].get(message["local_id"], [])[1:])
            # As in UPCR's copy, film titles are masked only in a turn that recommends a film.
            text = _TITLE_PATTERN.sub("<movie>", message["content"]) if RECOMMEND in dict(acts) else message["content"]
            messages.append(Message(message["role"] == "Recommender", text, acts))
        if messages:
            yield str(record["user_id"]), messages


def _parse_acts(flat_acts: list[Any]) -> list[tuple[str, list[str]]]:
    """Return `(act, topics)` pairs for `flat_acts`, which has the form `[act, argument, act, ...]`.

    An act with two topics has a list as its argument in one release, and is repeated in the other.
    """
    acts = []
    for act, pairs in groupby(zip(flat_acts[::2], flat_acts[1::2], strict=False), key=lambda pair: pair[0]):
        topic_lists = [[argument] if isinstance(argument, str) else argument or [] for _, argument in pairs]
        acts.append((act, [topic for topics in topic_lists for topic in topics if topic]))
    return acts


def _build_turns(messages: list[Message]) -> tuple[Turn, ...]:
    """Return the turns for `messages`. A scored turn's labels are the topics of its last chat or request act."""
    turns = []
    for turn_index, (message, target) in enumerate(zip(messages, _compute_targets(messages), strict=True)):
        is_reply = message.is_recommender and turn_index > 0
        is_scored = message.is_recommender and turn_index >= FIRST_SCORED_INDEX
        topic_acts = [(act, topics) for act, topics in message.acts if act in (CHAT, REQUEST) and topics]
        act, labels = topic_acts[-1] if topic_acts and is_scored else ("", [])
        turn = Turn(
            speaker="recommender" if message.is_recommender else "seeker",
            text=message.text,
            topics=message.get_topics(CHAT, REQUEST, ACCEPT),
            rejected=message.get_topics(*REJECTIONS),
            labels=tuple(labels),
            is_reply=is_reply,
            target=target if is_reply else (),
            is_request=act == REQUEST,
        )
        turns.append(turn)
    return tuple(turns)


def _compute_targets(messages: list[Message]) -> list[tuple[str, ...]]:
    """Return the target of each of `messages`.

    Each recommendation ends a segment. The target of a segment's turns is the topics of its first request.
    """
    targets: list[tuple[str, ...]] = [() for _ in messages[:FIRST_SCORED_INDEX]]
    for end, message in enumerate(messages, 1):
        if end == len(messages) or RECOMMEND in dict(message.acts):
            requests = [segment_message.get_topics(REQUEST) for segment_message in messages[len(targets) : end]]
            targets += [next(filter(None, requests), ())] * len(requests)
    return targets
