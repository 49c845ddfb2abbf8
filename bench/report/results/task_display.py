"""Configure which tables, metrics and learning curves the report shows for each task."""

from collections.abc import Callable
from dataclasses import dataclass

from bench.data.corpus import Turn
from bench.errors import make_unknown_name_error
from bench.scoring.metrics import CUTOFFS
from bench.tasks import REPLY, SELF_PLAY, TOPIC, Task


@dataclass(frozen=True)
class TaskDisplayConfig:
    leaderboards: list[tuple[str, str, list[str]]]
    """The name, title and metrics of each leaderboard."""
    main_metrics: list[str]
    """The metrics of the ablation tables and the pairwise comparison matrices."""
    is_scored: Callable[[Turn], bool]
    """Predicate for whether the task scores a turn of a test dialogue."""
    curve_stage: str | None
    """The training stage whose learning curve is plotted, or None for the last stage."""


OVERLAP_METRICS = ["bleu-1", "bleu-2", "bleu-2-only", "rare_f1"]
DIVERSITY_METRICS = ["distinct-1", "distinct-2", "distinct_replies"]
SELF_PLAY_METRICS = ["smooth_success", "success", "turns", "coherence"]
DISPLAY_CONFIGS = {
    TOPIC: TaskDisplayConfig(
        leaderboards=[
            ("all", "All labels", [*(f"hit@{k}" for k in CUTOFFS), "mrr"]),
            ("hard", "Labels outside the target", [f"hard_hit@{k}" for k in CUTOFFS]),
            ("turn", "By turn, where any of its labels counts", [f"turn_hit@{k}" for k in CUTOFFS]),
        ],
        main_metrics=[f"hit@{k}" for k in CUTOFFS],
        is_scored=lambda turn: bool(turn.labels),
        curve_stage="topic",
    ),
    REPLY: TaskDisplayConfig(
        leaderboards=[
            ("all", "All replies", [*OVERLAP_METRICS, *DIVERSITY_METRICS, "ppl", "topic_rate"]),
            ("retrieval", "Retrieval among candidates", [*(f"recall@{k}" for k in CUTOFFS), "reply_mrr"]),
        ],
        main_metrics=["bleu-2", "ppl", "topic_rate"],
        is_scored=lambda turn: turn.is_reply,
        curve_stage=None,
    ),
    SELF_PLAY: TaskDisplayConfig(
        leaderboards=[
            ("all", "All targets", SELF_PLAY_METRICS),
            ("near", "Near targets", [f"near_{name}" for name in SELF_PLAY_METRICS]),
            ("far", "Far targets", [f"far_{name}" for name in SELF_PLAY_METRICS]),
        ],
        main_metrics=["smooth_success", "success", "coherence"],
        is_scored=lambda turn: turn.is_reply,
        curve_stage=None,
    ),
}


def get_display_config(task: Task) -> TaskDisplayConfig:
    if task not in DISPLAY_CONFIGS:
        raise make_unknown_name_error("task to report", task.name, [valid_task.name for valid_task in DISPLAY_CONFIGS])
    return DISPLAY_CONFIGS[task]
