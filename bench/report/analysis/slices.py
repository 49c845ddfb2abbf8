"""Compute the metrics of stored results on each slice of the test labels, without a model or the dataset."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bench.report.results.groups import ResultGroup, VariantResult
from bench.runs.storage.model_outputs import load_label_attributes, load_ranks
from bench.scoring.metrics import CUTOFFS
from bench.scoring.rank_metrics import HitRate, ReciprocalRank, parse_rank_metric
from bench.scoring.significance import Sample
from bench.scoring.slices import ALL, IN_TARGET, OUTSIDE_TARGET, SLICES, Slice
from bench.tasks import TOPIC

SLICED_METRICS = (*(f"hit@{k}" for k in CUTOFFS), "mrr")
RANKS_NOT_STORED_REASON = (
    "release 0.1.0 stored each dialogue's sums, and not each label's rank; run the model again to get them"
)
RANKS_MISSING_REASON = "a run's answers.json.bz2 is missing or damaged; repeat the command that made the run"
LABEL_FEATURES_MISSING_REASON = (
    "the dataset's labels-*.json.bz2 under runs/ is missing or damaged; scoring any topic run on this data writes it"
)

SliceSums = dict[Slice, tuple[np.ndarray, dict[str, np.ndarray]]]
"""For each slice, the label counts of shape [dialogues], and each metric's sums of shape [seeds, dialogues]."""


@dataclass(frozen=True, eq=False)
class SliceMetrics:
    samples: dict[Slice, dict[str, Sample]]
    """Samples by slice, in the order of `SLICES`, and by metric.

    Slices other than `ALL` with no label or every label are omitted.
    """
    label_counts: dict[Slice, int]
    """The number of labels in each slice."""
    missing_reason: str = ""
    """A clause that explains why only the slices by target are available. Empty if all slices are."""


def can_slice_metric(name: str) -> bool:
    """Return whether the metric `name` is a mean over labels, which has a value on each slice of them."""
    return isinstance(parse_rank_metric(name), HitRate | ReciprocalRank)


def compute_slice_metrics(
    group: ResultGroup, results: Sequence[VariantResult] | None = None, metrics: Sequence[str] = SLICED_METRICS
) -> dict[VariantResult, SliceMetrics]:
    """Return the slice metrics of `results`, by default the leaderboard entries. Empty unless the task is `TOPIC`.

    A slice has the same labels for every result, so any two of its samples can be tested against each other. Slices are
    defined by the full training split, also for results that were trained on a fraction of it.
    """
    if group.task is not TOPIC:
        return {}
    # All results have the same data, so the label features may be loaded from any of their directories.
    runs_by_directory = {result.runs[0].directory.parents[4]: result.runs[0] for result in group.results}
    label_features = next(
        (
            loaded_features
            for run in runs_by_directory.values()
            if (loaded_features := load_label_attributes(run)) is not None
        ),
        None,
    )
    if label_features is not None:
        label_features = label_features[label_features.dialogue.isin(group.results[0].runs[0].scores.index)]
    return {
        result: _compute_result_slices(result, label_features, metrics)
        for result in (group.entries if results is None else results)
    }


def _compute_result_slices(
    result: VariantResult, label_features: pd.DataFrame | None, metrics: Sequence[str]
) -> SliceMetrics:
    """Return the slice metrics of `result`, from per-label ranks if available and otherwise from per-dialogue sums."""
    ranks = [seed_ranks for seed_ranks in map(load_ranks, result.runs) if seed_ranks is not None]
    if len(ranks) < len(result.runs):
        missing_reason = (
            RANKS_MISSING_REASON if all(run.record.answers_sha256 for run in result.runs) else RANKS_NOT_STORED_REASON
        )
        sums = _sum_slices_from_scores(result)
    elif label_features is None or any(len(seed_ranks) != len(label_features) for seed_ranks in ranks):
        missing_reason, sums = LABEL_FEATURES_MISSING_REASON, _sum_slices_from_scores(result)
    else:
        missing_reason, sums = (
            "",
            _sum_slices_from_ranks(np.array(ranks), label_features, result.record.data.dialogues["test"], metrics),
        )
    label_counts = {label_slice: int(weights.sum()) for label_slice, (weights, _) in sums.items()}
    label_counts = {
        label_slice: count
        for label_slice, count in label_counts.items()
        if label_slice is ALL or 0 < count < label_counts[ALL]
    }
    samples = {ALL: {metric: result.samples[metric] for metric in metrics if metric in result.samples}}
    for label_slice in (label_slice for label_slice in label_counts if label_slice is not ALL):
        weights, metric_sums = sums[label_slice]
        # Exclude dialogues that have no label in the slice, so that they do not count as observations.
        mask = weights > 0
        weights = np.tile(weights[mask], (len(result.runs), 1))
        samples[label_slice] = {
            metric: Sample.from_sums(metric_sums[metric][:, mask], weights, result.record.card.deterministic)
            for metric in samples[ALL]
            if metric in metric_sums
        }
    return SliceMetrics(samples, label_counts, missing_reason)


def _sum_slices_from_ranks(
    ranks: np.ndarray, label_features: pd.DataFrame, dialogue_count: int, metrics: Sequence[str]
) -> SliceSums:
    """Return the sums of every slice, from `ranks` of shape [seeds, labels]."""
    label_scores = {
        name: metric.score_ranks(ranks.reshape(-1, 1)).reshape(ranks.shape)
        for name in metrics
        if (metric := parse_rank_metric(name))
    }
    dialogue_indices = label_features.dialogue.to_numpy()
    sums = {}
    for label_slice in SLICES:
        mask = label_slice.compute_mask(label_features).to_numpy()
        metric_sums = {
            metric: np.array(
                [np.bincount(dialogue_indices, seed_scores * mask, dialogue_count) for seed_scores in scores]
            )
            for metric, scores in label_scores.items()
        }
        sums[label_slice] = np.bincount(dialogue_indices, mask, dialogue_count), metric_sums
    return sums


def _sum_slices_from_scores(result: VariantResult) -> SliceSums:
    """Return the sums of the slices by target, from the per-dialogue scores of `result`."""

    def stack_column(name: str) -> np.ndarray:
        """Return the score column `name` of every seed, with shape [seeds, dialogues]."""
        return np.array([run.scores[name] for run in result.runs], dtype=float)

    label_counts, hard_label_counts = stack_column("labels")[0], stack_column("hard_labels")[0]
    hard_sums = {name: stack_column(f"hard_{name}") for name in SLICED_METRICS if f"hard_{name}" in result.samples}
    return {
        ALL: (label_counts, {}),
        IN_TARGET: (
            label_counts - hard_label_counts,
            {name: stack_column(name) - hits for name, hits in hard_sums.items()},
        ),
        OUTSIDE_TARGET: (hard_label_counts, hard_sums),
    }
