"""Builds a dataset from a user's dialogues: a directory of splits, or one file that is split by dialogue."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path

from bench.data.corpus import SPLITS, Corpus, Dialogue, Turn
from bench.data.dataset import DataFolder, Dataset
from bench.data.keywords import KEYWORDS_PER_TURN, KeywordExtractor, keyword_extractor
from bench.data.readers.dispatch import read_dialogues
from bench.data.readers.edge_list import read_edge_list
from bench.data.readers.field_mapping import ParseDiagnostics
from bench.data.readers.field_paths import FieldPaths
from bench.data.readers.schema import apply_default_target
from bench.data.splits import DialoguesBySplit, fill_missing_splits, remove_overlaps
from bench.data.text.language_detection import detect_language
from bench.data.text.name_normalization import build_spelling_map, normalize_names
from bench.data.user.file_discovery import FileLayout, find_file_layout, get_stem
from bench.data.user.speakers import remove_model_markup, remove_system_messages, select_scored_speakers
from bench.errors import BenchError

EXTRACTED_TOPICS_NOTICE = (
    f"No turn has `topics`, so topics were extracted: up to {KEYWORDS_PER_TURN} keywords of each turn."
)


class UserDataset(Dataset):
    """Dialogues in any supported format, with an optional graph. `speaker` restricts scoring to one speaker's turns."""

    licence = "as its owner sets it"

    def __init__(self, path: Path, speaker: str | None = None, fields: Mapping[str, str] | None = None) -> None:
        """`fields` has the paths of `--field`, by field name."""
        self.path = Path(path).expanduser().resolve()
        self.speaker, self.fields = speaker, dict(fields or {})
        self.title = self.path.name if self.path.is_dir() else get_stem(self.path)
        # 40 characters of up to 4 bytes each stay well below the file name limit of 255 bytes.
        self.name = re.sub(r"[^\w-]+", "-", self.title)[:40].strip("-") or "dialogues"

    def fetch_files(self, data_directory: DataFolder) -> list[Path]:
        """Return the files of the splits, and the graph file if there is one."""
        layout = find_file_layout(self.path)
        return [*chain(*layout.splits.values()), *filter(None, [layout.graph])]

    def get_cache_options(self) -> tuple[str | None, ...]:
        """Return the other inputs of the corpus: `speaker`, `fields`, `path` and the notices about unread files."""
        return self.speaker, repr(sorted(self.fields.items())), str(self.path), *find_file_layout(self.path).notices

    def read(self, folder: DataFolder) -> Corpus:
        """Return the validated corpus at `self.path`. If no turn has topics, extracted keywords are used as topics."""
        layout = find_file_layout(self.path)
        diagnostics = ParseDiagnostics(list(layout.notices), field_paths=FieldPaths(self.fields))
        splits = _merge_spellings(self._read_splits(layout, diagnostics), diagnostics)
        splits = _propagate_targets(splits, diagnostics)
        speakers = select_scored_speakers(self.speaker, [*chain(*splits.values())], self.path, diagnostics)
        texts = [turn.text for turn in _iter_turns(splits["train"])]
        is_annotated = any(turn.topics for turn in _iter_turns(*splits.values()))
        language = detect_language(texts, self.path, not is_annotated, diagnostics)
        extractor = None if is_annotated else keyword_extractor(texts, language)
        if extractor:
            diagnostics.add_notice(EXTRACTED_TOPICS_NOTICE)
        train, valid, test = (
            tuple(_label_turns(dialogue, extractor, speakers) for dialogue in splits.pop(split)) for split in SPLITS
        )
        topics = tuple(sorted({topic for turn in _iter_turns(train) for topic in turn.topics + turn.target}))
        corpus = Corpus(language, topics, train, valid, test)
        _validate_corpus(corpus, layout, is_annotated, diagnostics)
        graph = read_edge_list(layout.graph, topics, diagnostics) if layout.graph else None
        return replace(corpus, graph=graph, notices=diagnostics.get_all_notices())

    def keyword_rule(self, corpus: Corpus) -> KeywordExtractor | None:
        """Return the keyword extractor that produced the topics of `corpus`, or None if they were annotated."""
        texts = (turn.text for turn in _iter_turns(corpus.train))
        return keyword_extractor(texts, corpus.language) if EXTRACTED_TOPICS_NOTICE in corpus.notices else None

    def _read_splits(self, layout: FileLayout, diagnostics: ParseDiagnostics) -> DialoguesBySplit:
        """Return the dialogues of all three splits. A split that `layout` lacks is drawn from the training split."""
        topics: set[str] = set()
        splits = {
            split: read_dialogues(files, split if self.path.is_dir() else "dialogue", topics, diagnostics)
            for split, files in layout.splits.items()
        }
        diagnostics.field_paths.require_matches(self.path)
        if diagnostics.is_chat:
            splits = {
                split: remove_system_messages(dialogues, layout.splits[split][0], diagnostics)
                for split, dialogues in splits.items()
            }
        splits = {
            split: [remove_model_markup(dialogue, diagnostics.is_chat) for dialogue in dialogues]
            for split, dialogues in splits.items()
        }
        if len(splits) > 1:
            splits = remove_overlaps(splits, self.path, diagnostics)
        return fill_missing_splits(splits, layout.splits["train"][0], diagnostics)


def _iter_turns(*splits: Iterable[Dialogue]) -> Iterator[Turn]:
    return (turn for dialogues in splits for dialogue in dialogues for turn in dialogue.turns)


def _merge_spellings(splits: DialoguesBySplit, diagnostics: ParseDiagnostics) -> DialoguesBySplit:
    """Return `splits` with one spelling per name: the most frequent in training for a topic, overall for a speaker."""
    train, held_out = splits["train"], splits["valid"] + splits["test"]
    topic_names = (
        (name for turn in _iter_turns(dialogues) for name in turn.topics + turn.target + turn.rejected)
        for dialogues in (train, held_out)
    )
    topic_replacements = build_spelling_map(*topic_names)
    persona_speakers = (speaker for dialogue in chain(train, held_out) for speaker in dialogue.personas)
    speaker_replacements = build_spelling_map((turn.speaker for turn in _iter_turns(train, held_out)), persona_speakers)
    for category, replacements in ("topic", topic_replacements), ("speaker", speaker_replacements):
        if replacements:
            variant, canonical_name = next(iter(replacements.items()))
            diagnostics.add_notice(
                f"Merged {len(replacements):,} spelling(s) of a {category} into another that differs only in letter "
                f"case, spacing, Unicode form or a final stop, such as '{variant}' into '{canonical_name}'."
            )
    if not topic_replacements and not speaker_replacements:
        return splits

    def apply_replacements(dialogue: Dialogue) -> Dialogue:
        return normalize_names(
            dialogue, lambda name: topic_replacements.get(name, name), lambda name: speaker_replacements.get(name, name)
        )

    return {split: list(map(apply_replacements, dialogues)) for split, dialogues in splits.items()}


def _propagate_targets(splits: DialoguesBySplit, diagnostics: ParseDiagnostics) -> DialoguesBySplit:
    """Return `splits` with each first turn's target copied to the later turns, if only first turns have targets.

    A first turn is never scored, so such a target must be meant for the whole dialogue.
    """
    target_indices = {
        index for dialogue in chain(*splits.values()) for index, turn in enumerate(dialogue.turns) if turn.target
    }
    if target_indices != {0}:
        return splits
    diagnostics.add_notice("Only first turns have a `target`, so it applies to each turn of their dialogues.")
    return {
        split: [
            apply_default_target(dialogue, dialogue.turns[0].target) if dialogue.turns else dialogue
            for dialogue in dialogues
        ]
        for split, dialogues in splits.items()
    }


def _label_turns(dialogue: Dialogue, extractor: KeywordExtractor | None, speakers: set[str]) -> Dialogue:
    """Return `dialogue` with `labels` and `is_reply` set on the turns of `speakers`, except the dialogue's first.

    A turn's labels are its topics, which come from `extractor` if there is one. It is a reply if it has text.
    """
    turns = []
    for position, turn in enumerate(dialogue.turns):
        topics = extractor(turn.text) if extractor else turn.topics
        labels, is_reply = (topics, bool(turn.text.strip())) if position and turn.speaker in speakers else ((), False)
        turns.append(Turn(turn.speaker, turn.text, topics, turn.rejected, labels, is_reply, turn.target))
    return replace(dialogue, turns=tuple(turns))


def _validate_corpus(corpus: Corpus, layout: FileLayout, is_annotated: bool, diagnostics: ParseDiagnostics) -> None:
    """Raise `BenchError` if a split has no labels, no validation label is a topic, or no persona key is a speaker."""
    train_topics, train_file = set(corpus.topics), layout.splits["train"][0]
    for split in SPLITS:
        file = layout.splits.get(split, [train_file])[0]
        labels = {label for turn in _iter_turns(corpus.split(split)) for label in turn.labels}
        if not labels:
            hint = (
                "Add `topics` to every split" if is_annotated else "Add `topics`, or more text for keyword extraction"
            )
            cause = f"{file}: in the {split} split, no turn after a dialogue's first has a topic to score. {hint}."
            raise BenchError(" ".join([cause, *diagnostics.get_all_notices()]))
        if split == "valid" and not labels & train_topics:
            raise BenchError(
                f"{file}: no topic of the valid split occurs in the train split, so model selection is impossible."
            )
    persona_speakers = {speaker for dialogue in corpus.train for speaker, texts in dialogue.personas.items() if texts}
    speakers = {turn.speaker for turn in _iter_turns(corpus.train)}
    if persona_speakers and not persona_speakers & speakers:
        raise BenchError(
            f"{train_file}: field 'personas': its keys, such as '{min(persona_speakers)}', name no speaker, such as "
            f"'{min(speakers)}'. Use the name of the persona's speaker as its key."
        )
    if persona_speakers and not persona_speakers & {
        turn.speaker for turn in _iter_turns(corpus.train) if turn.labels or turn.is_reply
    }:
        diagnostics.add_notice(
            "No model sees the personas: a turn is given its own speaker's, and no scored speaker has any."
        )
