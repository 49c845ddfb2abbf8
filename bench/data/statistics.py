"""Corpus statistics for `bench data` and the audit."""

import math
from collections.abc import Iterator
from itertools import combinations, pairwise, product
from typing import TYPE_CHECKING

from bench.data.corpus import SPLITS, Corpus, Dialogue, Graph, Turn
from bench.data.dataset import Dataset
from bench.data.graphs import get_linked_topic_pairs
from bench.data.overlap import get_duplicate_key
from bench.data.readers.field_mapping import format_names
from bench.data.tagging.tagger import Tagger

if TYPE_CHECKING:
    import pandas as pd


def describe_corpus(dataset: Dataset, corpus: Corpus, graph: Graph | None) -> dict[str, str]:
    """Return formatted metadata and statistics by label, without split sizes. Fractions refer to the test split."""
    summary = {
        "Dataset": dataset.title,
        "Licence": dataset.licence,
        "Citation": dataset.citation,
        "Fingerprint": corpus.fingerprint,
        "Language": corpus.language,
        "Scored speakers": format_names(sorted({turn.speaker for turn in _get_scored_test_turns(corpus)})),
        "Topics": f"{len(corpus.topics):,}",
        "Personas": "yes" if "personas" in corpus.features else "none",
        "Target": "none",
        "Graph": "none",
        "Highest possible Hit@1": f"{compute_hit_upper_bound(corpus):.3f}",
        "Test labels outside the topic list": f"{compute_unknown_label_fraction(corpus):.1%}",
        "Dialogues in two splits": "none",
    }
    if "target" in corpus.features:
        label_fraction, turn_fraction = compute_target_label_fraction(corpus), compute_target_turn_fraction(corpus)
        summary["Target"] = f"is a label on {turn_fraction:.1%} of test turns ({label_fraction:.1%} of the labels)"
    if graph:
        graph_size = f"{len(graph.nodes):,} nodes, {len(graph.heads):,} edges"
        coverage = compute_graph_coverage(corpus, graph)
        summary["Graph"] = f"{graph.name}: {graph_size}; covers {coverage:.1%} of test transitions"
    if duplicates := find_duplicate_dialogues(corpus):
        examples = "; ".join(
            f"{split} '{dialogue_id}' = {later_split} '{later_id}'"
            for split, dialogue_id, later_split, later_id in duplicates[:3]
        )
        summary["Dialogues in two splits"] = f"{len(duplicates):,}, such as {examples}"
    summary |= {f"Notice {number}": notice for number, notice in enumerate(corpus.notices, 1)}
    return {name: value for name, value in summary.items() if value}


def format_agreement(tagger: Tagger) -> str:
    """Return a sentence on the agreement of `tagger` with the annotations of the validation split."""
    return (
        "gives {turns:.1%} of validation turns exactly their topics (F1 {f1:.3f}); "
        "finds {found:.2f} topics in a turn, where the data has {annotated:.2f}"
    ).format_map(tagger.agreement)


def compute_split_sizes(corpus: Corpus) -> "pd.DataFrame":
    """Return a table with one row for each split, with its counts of dialogues, turns and labels."""
    import pandas as pd

    rows = []
    for split in SPLITS:
        turns = [turn for dialogue in corpus.split(split) for turn in dialogue.turns]
        sizes = {
            "split": split,
            "dialogues": len(corpus.split(split)),
            "utterances": len(turns),
            "topic turns": sum(bool(turn.labels) for turn in turns),
            "labels": sum(len(turn.labels) for turn in turns),
            "labels outside the target": sum(label not in turn.target for turn in turns for label in turn.labels),
            "reply turns": sum(turn.is_reply for turn in turns),
        }
        rows.append(sizes)
    return pd.DataFrame(rows)


def compute_hit_upper_bound(corpus: Corpus, k: int = 1) -> float:
    """Return the upper bound of Hit@`k` over the test labels, given one ranking for each turn."""
    topic_set = set(corpus.topics)
    return _compute_ratio(
        [
            (min(k, len(topic_set.intersection(turn.labels))), len(turn.labels))
            for turn in _get_scored_test_turns(corpus)
        ]
    )


def compute_unknown_label_fraction(corpus: Corpus) -> float:
    """Return the fraction of test labels that are outside the topic list."""
    topic_set = set(corpus.topics)
    return _compute_ratio(
        [(label not in topic_set, 1) for turn in _get_scored_test_turns(corpus) for label in turn.labels]
    )


def compute_target_label_fraction(corpus: Corpus) -> float:
    """Return the fraction of test labels that are in their turn's target."""
    return _compute_ratio(
        [(label in turn.target, 1) for turn in _get_scored_test_turns(corpus) for label in turn.labels]
    )


def compute_target_turn_fraction(corpus: Corpus) -> float:
    """Return the fraction of scored test turns that have a label in their target."""
    return _compute_ratio(
        [(any(label in turn.target for label in turn.labels), 1) for turn in _get_scored_test_turns(corpus)]
    )


def compute_graph_coverage(corpus: Corpus, graph: Graph | None) -> float:
    """Return the fraction of test transitions that `graph` links in either direction, or NaN if `graph` is None.

    A transition is a pair of a topic of one turn and a different topic of the next turn that has topics.
    """
    if graph is None:
        return math.nan
    linked_pairs = get_linked_topic_pairs(graph, len(corpus.topics))
    return _compute_ratio(
        [(pair in linked_pairs, 1) for dialogue in corpus.test for pair in _iter_transitions(dialogue)]
    )


def find_duplicate_dialogues(corpus: Corpus) -> list[tuple[str, str, str, str]]:
    """Return `(earlier split, id, later split, id)` for each dialogue that has a duplicate in an earlier split."""
    keyed_ids = {
        split: [(get_duplicate_key(dialogue), dialogue.id) for dialogue in corpus.split(split)] for split in SPLITS
    }
    duplicates = []
    for earlier_split, later_split in combinations(SPLITS, 2):
        first_id_by_key = dict(reversed(keyed_ids[earlier_split]))
        duplicates += [
            (earlier_split, first_id_by_key[key], later_split, dialogue_id)
            for key, dialogue_id in keyed_ids[later_split]
            if key and key in first_id_by_key
        ]
    return duplicates


def _iter_transitions(dialogue: Dialogue) -> Iterator[tuple[str, str]]:
    """Yield the pairs of different topics of consecutive turns, skipping turns that have no topics."""
    for previous_topics, next_topics in pairwise(turn.topics for turn in dialogue.turns if turn.topics):
        yield from ((start, end) for start, end in product(previous_topics, next_topics) if start != end)


def _get_scored_test_turns(corpus: Corpus) -> list[Turn]:
    return [turn for dialogue in corpus.test for turn in dialogue.turns if turn.labels]


def _compute_ratio(counts: list[tuple[int, int]]) -> float:
    """Return the ratio of the sums of the `(count, total)` pairs in `counts`, or NaN if `counts` is empty."""
    return sum(count for count, _ in counts) / sum(total for _, total in counts) if counts else math.nan
