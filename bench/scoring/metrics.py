"""The metric definitions. Most metrics are a ratio of two sums over dialogues, which the significance tests need."""

import math
from dataclasses import dataclass

import pandas as pd

CUTOFFS = (1, 3, 5)
DISTANCE_PREFIXES = ("", "near_", "far_")
"""The prefixes of the self-play metrics: for all targets, near targets and far targets."""


@dataclass(frozen=True)
class MetricSpec:
    """How to compute it from a run's scores, and how to compare its values."""

    name: str
    task: str
    weight: str | None
    """The denominator's column, or None for a corpus-level metric, which is stored in the run record's `totals`."""
    ranked: bool = True
    """Whether the metric compares models. False for a statistic of the data or a mask, or under another protocol."""
    exponential: bool = False
    """Whether the ratio is a mean loss. Tests use the ratio, tables display its exponential, and lower is better."""
    is_success_length: bool = False
    """Whether the metric is a mean length of the successful conversations, where lower is better. These conversations
    differ between variants, so the metric is neither marked as best nor tested."""
    higher_is_better: bool = True
    bounds: tuple[float, float] = (0, 1)
    """The range of the ratio, to which confidence intervals are clipped."""
    version: str = ""
    """For a metric that `--metrics` added, a digest of its code and settings. Empty for a default metric."""
    note: str = ""
    """A sentence for the caption of each table that has the metric."""

    @property
    def column(self) -> str:
        """The numerator's column in the per-dialogue scores."""
        return f"sum/{self.name}" if self.version else self.name

    @property
    def has_relative_tolerance(self) -> bool:
        """Whether `check` measures a change as a fraction of the value instead of as a difference."""
        return self.exponential or self.is_success_length

    def compute_ratio(self, scores: pd.DataFrame, totals: dict[str, float]) -> float | None:
        """Return one run's metric value before `to_display_value`, or None if the run does not have the metric."""
        if self.weight is None:
            return totals.get(self.name)
        if self.column not in scores or not scores[self.weight].sum():
            return None
        return float(scores[self.column].sum() / scores[self.weight].sum())

    def to_display_value(self, ratio: float) -> float:
        """Return the exponential of `ratio` if the metric is `exponential`, and otherwise `ratio`."""
        return math.exp(min(ratio, 700)) if self.exponential else ratio


METRICS = {
    metric.name: metric
    for metric in [
        *(MetricSpec(f"hit@{k}", "topic", "labels") for k in CUTOFFS),
        MetricSpec("mrr", "topic", "labels"),
        *(MetricSpec(f"turn_hit@{k}", "topic", "turns") for k in CUTOFFS),
        *(MetricSpec(f"hard_hit@{k}", "topic", "hard_labels") for k in CUTOFFS),
        *(MetricSpec(f"slot_hit@{k}", "topic", "labels", ranked=False) for k in CUTOFFS),
        MetricSpec("ceiling@1", "topic", "labels", ranked=False),
        MetricSpec("mask_coverage", "topic", "labels", ranked=False),
        MetricSpec("mask_size", "topic", "turns", ranked=False, bounds=(0, math.inf)),
        MetricSpec("persona_precision", "topic", "personas_picked", ranked=False),
        MetricSpec("persona_recall", "topic", "personas_relevant", ranked=False),
        MetricSpec("persona_f1", "topic", "personas_either", ranked=False),
        *(MetricSpec(name, "reply", "replies") for name in ("bleu-1", "bleu-2", "bleu-2-only")),
        MetricSpec("rare_f1", "reply", "rare_replies"),
        *(MetricSpec(name, "reply", None) for name in ("distinct-1", "distinct-2", "distinct_replies")),
        MetricSpec("ppl", "reply", "words", exponential=True, higher_is_better=False, bounds=(0, math.inf)),
        MetricSpec("topic_rate", "reply", "topic_replies"),
        *(MetricSpec(f"recall@{k}", "reply", "replies") for k in CUTOFFS),
        MetricSpec("reply_mrr", "reply", "replies"),
        *(MetricSpec(f"{prefix}smooth_success", "self-play", f"{prefix}conversations") for prefix in DISTANCE_PREFIXES),
        *(MetricSpec(f"{prefix}success", "self-play", f"{prefix}conversations") for prefix in DISTANCE_PREFIXES),
        *(
            MetricSpec(
                f"{prefix}turns",
                "self-play",
                f"{prefix}success",
                is_success_length=True,
                bounds=(1, math.inf),
                higher_is_better=False,
            )
            for prefix in DISTANCE_PREFIXES
        ),
        *(
            MetricSpec(f"{prefix}coherence", "self-play", f"{prefix}conversations", bounds=(-1, 1))
            for prefix in DISTANCE_PREFIXES
        ),
    ]
}
"""The default metrics, which every run is scored on."""
COST_METRICS = ("parameters", "train_seconds", "queries_per_second")
"""The costs that tables can show beside the metrics. They are neither ranked nor tested."""
