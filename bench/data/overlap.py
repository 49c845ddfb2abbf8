"""Finds dialogues that share a passage: copies, prefixes, suffixes and other long runs of consecutive turns.

Speakers, letter case, whitespace and punctuation are ignored. The time is linear in the number of turns.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from bench.data.corpus import Dialogue
from bench.data.text.name_normalization import fold_text

MIN_PASSAGE_TURNS, MIN_PASSAGE_BYTES = 3, 70
"""The size of a passage. In UTF-8 without whitespace, 70 bytes are about 17 English words or 24 Chinese characters."""
MIN_EXCHANGE_BYTES, MIN_OPENING_BYTES = 200, 40
"""The size from which two turns are a passage: anywhere, and at the start of a dialogue."""
STOCK_CONTEXT_COUNT, CONTEXT_TURNS = 10, 8
"""A passage is a stock phrase if the 8 turns after it, or before it, take at least 10 different forms."""
_NON_WORD_CHARACTERS = re.compile(r"\W+")

TurnHashes = tuple[int, ...]
Span = tuple[int, int]


def get_duplicate_key(dialogue: Dialogue) -> str:
    """Return the case-folded text of `dialogue` without whitespace and punctuation. Copies have equal keys."""
    return "".join(_normalize_turns(dialogue))


def find_overlaps(dialogues: Sequence[Dialogue]) -> list[list[int]]:
    """Return the ascending indices of the `dialogues` that contain each shared passage, except stock phrases."""
    hashes_by_dialogue, spans_by_dialogue, indices_by_text = [], [], defaultdict(list)
    for index, dialogue in enumerate(dialogues):
        texts = _normalize_turns(dialogue)
        hashes_by_dialogue.append(tuple(map(hash, texts)))
        spans_by_dialogue.append(list(_iter_passage_spans([len(text.encode()) for text in texts])))
        if texts:
            indices_by_text[hash("".join(texts))].append(index)
    _add_short_dialogue_spans(hashes_by_dialogue, spans_by_dialogue)

    def iter_occurrences() -> Iterator[tuple[int, int, Span]]:
        for index, (hashes, spans) in enumerate(zip(hashes_by_dialogue, spans_by_dialogue, strict=True)):
            yield from ((hash(hashes[span[0] : span[1]]), index, span) for span in spans)

    counts, occurrences_by_passage = Counter(passage for passage, _, _ in iter_occurrences()), defaultdict(list)
    for passage, index, span in iter_occurrences():
        if counts[passage] > 1:
            occurrences_by_passage[passage].append((index, span))
    # In a small corpus, a phrase that a third of the dialogues share is stock too.
    stock_count = min(STOCK_CONTEXT_COUNT, max(3, len(indices_by_text) // 3))
    overlaps = [
        sorted({index for index, _ in occurrences})
        for occurrences in occurrences_by_passage.values()
        if len(occurrences) < stock_count or _count_contexts(occurrences, hashes_by_dialogue) < stock_count
    ]
    return [indices for indices in (*indices_by_text.values(), *overlaps) if len(indices) > 1]


def group_overlapping_dialogues(dialogues: Sequence[Dialogue]) -> list[list[int]]:
    """Return the indices of each connected component of overlapping `dialogues`, in order of their first index."""
    from scipy.cluster.hierarchy import DisjointSet

    components = DisjointSet(range(len(dialogues)))
    for first_index, second_index in {pair for indices in find_overlaps(dialogues) for pair in pairwise(indices)}:
        components.merge(first_index, second_index)
    return sorted(map(sorted, components.subsets()))


def _normalize_turns(dialogue: Dialogue) -> list[str]:
    """Return the case-folded word characters of each turn that has any."""
    return [text for turn in dialogue.turns if (text := _NON_WORD_CHARACTERS.sub("", fold_text(turn.text)))]


def _iter_passage_spans(byte_counts: Sequence[int]) -> Iterator[Span]:
    """Yield `(start, end)` for the shortest passage from each turn, and for a long opening exchange."""
    offsets, end = [0, *accumulate(byte_counts)], 0
    for start in range(len(byte_counts) - 1):
        if offsets[start + 2] - offsets[start] >= (MIN_EXCHANGE_BYTES if start else MIN_OPENING_BYTES):
            yield start, start + 2
        end = max(end, start + MIN_PASSAGE_TURNS)
        while end < len(offsets) and offsets[end] - offsets[start] < MIN_PASSAGE_BYTES:
            end += 1
        if end < len(offsets):
            yield start, end


def _add_short_dialogue_spans(hashes_by_dialogue: Sequence[TurnHashes], spans_by_dialogue: list[list[Span]]) -> None:
    """Add to `spans_by_dialogue` every occurrence of a whole dialogue that is shorter than a passage."""
    short_dialogues = {
        hashes
        for hashes, spans in zip(hashes_by_dialogue, spans_by_dialogue, strict=True)
        if len(hashes) > 1 and all(end - start < MIN_PASSAGE_TURNS for start, end in spans)
    }
    lengths_by_opening = defaultdict(set)
    for hashes in short_dialogues:
        lengths_by_opening[hashes[:2]].add(len(hashes))
    for hashes, spans in zip(hashes_by_dialogue, spans_by_dialogue, strict=True) if short_dialogues else ():
        spans += [
            (start, start + length)
            for start, exchange in enumerate(pairwise(hashes))
            for length in lengths_by_opening.get(exchange, ())
            if hashes[start : start + length] in short_dialogues
        ]


def _count_contexts(occurrences: Sequence[tuple[int, Span]], hashes_by_dialogue: Sequence[TurnHashes]) -> int:
    """Return the number of different continuations of a passage, or of different histories if that is greater.

    A truncated copy of another is not counted, so the records of one logged conversation count once.
    """
    continuations = {hashes_by_dialogue[index][end : end + CONTEXT_TURNS] for index, (_, end) in occurrences}
    histories = {
        hashes_by_dialogue[index][max(start - CONTEXT_TURNS, 0) : start][::-1] for index, (start, _) in occurrences
    }
    return 1 + max(
        sum(following[: len(context)] != context for context, following in pairwise(sorted(contexts)))
        for contexts in (continuations, histories)
    )
