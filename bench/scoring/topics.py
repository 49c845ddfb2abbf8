"""Per-dialogue sums of the topic metrics. A column such as `hit@1/personas` has the hits with that input permuted."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bench.data.corpus import Corpus, Dialogue, Turn
from bench.data.examples import UNKNOWN_TOPIC, Example
from bench.model import REPLY_TOPIC_COUNT
from bench.scoring.interface import RankMetric, apply_weights, pad_ranks
from bench.scoring.metrics import CUTOFFS
from bench.scoring.model_output import ModelOutput, sum_by_dialogue
from bench.scoring.protocols import count_slot_hits, rebuild_ranking
from bench.scoring.rank_metrics import HitRate, ReciprocalRank, TurnHitRate, count_labels


def score_topics(
    corpus: Corpus, dialogues: Sequence[Dialogue], examples: Sequence[Example], outputs: Sequence[ModelOutput]
) -> tuple[pd.DataFrame, dict[str, float]]:
    """Return the per-dialogue sums of the topic metrics, and an empty dict of corpus-level metrics."""
    turns = [dialogues[example.dialogue].turns[example.turn] for example in examples]
    ranks = pad_ranks([output.ranks for output in outputs])
    # Hard labels are defined by `turn.target`, not by the query's target, so that they are the same on both tracks.
    hard_ranks = pad_ranks(
        [
            [rank for label, rank in zip(turn.labels, output.ranks, strict=True) if label not in turn.target]
            for turn, output in zip(turns, outputs, strict=True)
        ]
    )
    permuted_ranks = {name: pad_ranks([output.spoilt[name] for output in outputs]) for name in outputs[0].spoilt}
    columns: dict[str, object] = {"turns": 1, "labels": count_labels(ranks), "hard_labels": count_labels(hard_ranks)}
    columns["mrr"] = _compute_weighted_scores(ReciprocalRank(), ranks)
    for hit_rate, turn_hit_rate in ((HitRate(cutoff), TurnHitRate(cutoff)) for cutoff in CUTOFFS):
        columns[hit_rate.name] = _compute_weighted_scores(hit_rate, ranks)
        columns[turn_hit_rate.name] = _compute_weighted_scores(turn_hit_rate, ranks)
        columns[f"hard_{hit_rate.name}"] = _compute_weighted_scores(hit_rate, hard_ranks)
        for name, input_ranks in permuted_ranks.items():
            columns[f"{hit_rate.name}/{name}"] = _compute_weighted_scores(hit_rate, input_ranks)
    if any(turn.is_request for turn in turns):
        columns |= _count_hits_by_slot(corpus, turns, examples, outputs)
    statistics = pd.DataFrame(map(_compute_turn_statistics, turns, examples, outputs))
    return sum_by_dialogue(statistics.assign(**columns), examples, len(dialogues)), {}


def _compute_weighted_scores(metric: RankMetric, ranks: np.ndarray) -> np.ndarray:
    """Return each turn's contribution to the numerator of `metric`, `[turns]`."""
    return apply_weights(metric.score_ranks(ranks), metric.weigh_ranks(ranks))[0].round(12)


def _count_hits_by_slot(
    corpus: Corpus, turns: Sequence[Turn], examples: Sequence[Example], outputs: Sequence[ModelOutput]
) -> dict[str, list[int]]:
    """Return each turn's hits under the protocol that has a ranking per label, by metric name."""
    columns: dict[str, list[int]] = {f"slot_hit@{cutoff}": [] for cutoff in CUTOFFS}
    for turn, example, output in zip(turns, examples, outputs, strict=True):
        top_topics = [corpus.topics[topic_id] for topic_id in output.topics[:REPLY_TOPIC_COUNT]]
        ranking = rebuild_ranking(turn, top_topics, output.ranks, max(CUTOFFS) + len(turn.labels))
        for cutoff, hits in zip(CUTOFFS, columns.values(), strict=True):
            hits.append(count_slot_hits(turn, ranking, cutoff, with_target=bool(example.query.target)))
    return columns


def _compute_turn_statistics(turn: Turn, example: Example, output: ModelOutput) -> dict[str, float]:
    """Return one turn's contribution to the upper bound of Hit@1, and to the mask and persona statistics."""
    row: dict[str, float] = {"ceiling@1": int(any(label != UNKNOWN_TOPIC for label in example.labels))}
    if output.labels_allowed is not None and output.mask_size is not None:
        row |= {"mask_coverage": output.labels_allowed, "mask_size": output.mask_size}
    if output.personas is not None and turn.relevant_personas:
        row |= count_persona_matches(output.personas, turn.relevant_personas)
    return row


def count_persona_matches(selected_indices: Sequence[int], relevant_indices: Sequence[int]) -> dict[str, float]:
    """Return the numerators and denominators of persona precision, recall and F1 for one turn."""
    correct_count = len(set(selected_indices) & set(relevant_indices))
    return {
        "persona_precision": correct_count,
        "persona_recall": correct_count,
        "persona_f1": 2 * correct_count,
        "personas_picked": len(selected_indices),
        "personas_relevant": len(relevant_indices),
        "personas_either": len(selected_indices) + len(relevant_indices),
    }
