"""Persona-Chat (Zhang et al. 2018), with Tang et al.'s keywords as topics and PETD's targets."""

import io
import logging
import tarfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from bench.data.corpus import SPLITS, Corpus, Dialogue, Graph, Turn
from bench.data.dataset import DataFolder, Dataset
from bench.data.download import Source, access_verified_file, build_github_url, ensure_downloaded
from bench.data.graphs import get_linked_topic_pairs
from bench.data.keywords import KeywordExtractor, LemmaCounts
from bench.data.readers.parlai import read_parlai
from bench.data.readers.text_file import iter_numbered_lines
from bench.errors import BenchError

from .graphs.cn15k import CN15k
from .graphs.conceptnet_subset import ConceptNetSubset

ARCHIVE = Source(
    "personachat/personachat.tgz",
    "https://dl.fbaipublicfiles.com/parlai/personachat/personachat.tgz",
    sha256="507cf8641d333240654798870ea584d854ab5261071c5e3521c20d8fa41d5622",
)
TEXTS = {
    split: Source(f"personachat/{split}_both_original.txt", f"the file of that name from {ARCHIVE.url}")
    for split in SPLITS
}
KEYWORDS = Source(
    "personachat/candi_keyword.txt",
    build_github_url(
        "squareRoot3/Target-Guided-Conversation",
        "4bbfaece1da3db20f83b01cf0b5f1b4692a1f3c8",
        "preprocess/convai2/candi_keyword.txt",
    ),
    sha256="8d2d22156fc2cf56d70e489586de03134a08add95f00f364dafd07c224e700ba",
)
OFFICIAL_DIALOGUES = {"train": 8939, "valid": 1000, "test": 968}
KEYWORD_THRESHOLD = 0.15
FIRST_SCORED_INDEX = 2
logger = logging.getLogger(__name__)

Dialogues = tuple[Dialogue, ...]


class PersonaChat(Dataset):
    """English small talk between two personas: the official splits."""

    name = "personachat"
    title = "Persona-Chat"
    family = "personachat"
    default_graph = "conceptnet"
    licence = "CC BY 4.0; ConceptNet: CC BY-SA 4.0"
    citation = "Zhang et al. 2018. Personalizing Dialogue Agents: I have a dog, do you have pets too? ACL."
    seeds = {"paper": 5}
    full_train = OFFICIAL_DIALOGUES["train"]

    def fetch_files(self, data_directory: DataFolder) -> list[Path]:
        return ensure_downloaded(
            [KEYWORDS, *(_select_source(data_directory, split) for split in SPLITS), ConceptNetSubset.source],
            data_directory,
        )

    def read(self, folder: DataFolder) -> Corpus:
        topics, splits = _read_topics(folder), _read_splits(folder, SPLITS)
        # The targets are always derived from this graph, so that --graph cannot change the data.
        return _annotate_corpus(topics, ConceptNetSubset().read(folder, topics, "en"), splits)

    def keyword_rule(self, corpus: Corpus) -> KeywordExtractor:
        return _build_extractor(corpus.topics, corpus.train)


class PersonaChatMini(PersonaChat):
    """Most of Persona-Chat's official test split, trained on its validation split."""

    name = "personachat-mini"
    title = "Persona-Chat mini"
    default_graph = "cn15k"
    seeds = {"quick": 2, "cpu": 3}

    def fetch_files(self, data_directory: DataFolder) -> list[Path]:
        return ensure_downloaded(
            [KEYWORDS, *(_select_source(data_directory, split) for split in SPLITS[1:]), CN15k.source], data_directory
        )

    def read(self, folder: DataFolder) -> Corpus:
        topics, (train, official_test) = _read_topics(folder), _read_splits(folder, SPLITS[1:])
        # Validation is taken from the official test split, so that its personas are also unseen in training.
        test = tuple(dialogue for index, dialogue in enumerate(official_test) if index % 8)
        return _annotate_corpus(topics, CN15k().read(folder, topics, "en"), [train, official_test[::8], test])


def _select_source(data_directory: DataFolder, split: str) -> Source:
    """Return the extracted text file of `split` if it exists, or else the archive."""
    return TEXTS[split] if TEXTS[split].resolve_path(data_directory).exists() else ARCHIVE


def _read_topics(data_directory: DataFolder) -> tuple[str, ...]:
    with access_verified_file(KEYWORDS, data_directory) as path:
        return tuple(dict.fromkeys(path.read_text(encoding="utf-8").split()))


def _read_splits(data_directory: DataFolder, splits: Sequence[str]) -> list[Dialogues]:
    """Return the unannotated dialogues of each of `splits`, from its text file or from the archive."""
    dialogues_by_split = {}
    pending_members = {TEXTS[split].path: split for split in splits if _select_source(data_directory, split) == ARCHIVE}
    if pending_members:
        # Stream the archive in one pass without extracting it: the directory may be read-only, and gzip cannot seek.
        with access_verified_file(ARCHIVE, data_directory) as path, tarfile.open(path, "r|gz") as archive:
            for member in archive:
                if (split := pending_members.pop(member.name.removeprefix("./"), None)) and (
                    file := archive.extractfile(member)
                ):
                    dialogues_by_split[split] = _parse_split(file.read(), split, path)
            if pending_members:
                raise ValueError(f"it lacks {', '.join(pending_members)}")
    for split in splits:
        if split not in dialogues_by_split:
            with access_verified_file(TEXTS[split], data_directory) as path:
                dialogues_by_split[split] = _parse_split(path.read_bytes(), split, path)
    return [dialogues_by_split[split] for split in splits]


def _parse_split(content: bytes, split: str, path: Path) -> Dialogues:
    """Return the dialogues in `content`, which is in ParlAI format.

    The file is verified by its dialogue count, because copies exist with and without candidate replies.
    """
    try:
        entries = read_parlai(iter_numbered_lines(io.BytesIO(content), TEXTS[split].path), TEXTS[split].path)
        dialogues = tuple(replace(dialogue, id=f"{split}-{index}") for index, (_, dialogue) in enumerate(entries))
    except BenchError as error:
        raise ValueError(str(error).rstrip(".")) from None
    if len(dialogues) != OFFICIAL_DIALOGUES[split]:
        mismatch = f"{len(dialogues):,} dialogues, where the official {split} split has {OFFICIAL_DIALOGUES[split]:,}"
        if not dialogues or not content.endswith(b"\n"):
            raise ValueError(f"it is truncated after {mismatch}")
        logger.warning("%s is used as it is, but has %s.", path, mismatch)
    return dialogues


def _build_extractor(topics: tuple[str, ...], train: Dialogues) -> KeywordExtractor:
    """Return a keyword extractor whose candidates are `topics`, with document frequencies from `train`."""
    counts = LemmaCounts((turn.text for dialogue in train for turn in dialogue.turns), "en")
    return counts.build_extractor(topics, KEYWORD_THRESHOLD)


def _annotate_corpus(topics: tuple[str, ...], graph: Graph, splits: Sequence[Dialogues]) -> Corpus:
    """Return the corpus of `splits`, with keywords as topics and labels, and with targets derived from `graph`."""
    extractor, linked_pairs = _build_extractor(topics, splits[0]), get_linked_topic_pairs(graph, len(topics))

    def annotate_dialogue(dialogue: Dialogue) -> Dialogue:
        turn_keywords = [extractor(turn.text) for turn in dialogue.turns]
        keyword_path = [keywords for keywords in turn_keywords if keywords]
        turns, path_index = [], 0
        for turn_index, (turn, keywords) in enumerate(zip(dialogue.turns, turn_keywords, strict=True)):
            if keywords and path_index and turn_index >= FIRST_SCORED_INDEX:
                target = (_select_target(keyword_path[path_index - 1 :], linked_pairs),)
                turns.append(Turn(turn.speaker, turn.text, keywords, labels=keywords, is_reply=True, target=target))
            else:
                turns.append(Turn(turn.speaker, turn.text, keywords))
            path_index += bool(keywords)
        return replace(dialogue, turns=tuple(turns))

    train, valid, test = (tuple(map(annotate_dialogue, dialogues)) for dialogues in splits)
    return Corpus("en", topics, train, valid, test)


def _select_target(keyword_path: Sequence[tuple[str, ...]], linked_pairs: set[tuple[str, str]]) -> str:
    """Return the first top keyword in `keyword_path[1:]` that is not connected to the previous turn, or else the last.

    A keyword is connected if it equals a keyword of the previous turn, or forms one of `linked_pairs` with one.
    """
    for previous_keywords, (top_keyword, *_) in pairwise(keyword_path):
        if not any(keyword == top_keyword or (keyword, top_keyword) in linked_pairs for keyword in previous_keywords):
            break
    return top_keyword
