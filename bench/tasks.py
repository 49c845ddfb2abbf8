"""Task definitions: each specifies an example filter, an inference function and a scoring function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from bench.data.corpus import Corpus, Dialogue
from bench.data.examples import Example, build_scored_examples, has_labels, has_reply
from bench.data.sampling import get_sample_indices
from bench.errors import make_unknown_name_error
from bench.inference.input_permutation import add_permuted_ranks
from bench.inference.replies import generate_replies
from bench.inference.topics import predict_topics
from bench.scoring.model_output import ModelOutput
from bench.scoring.replies import score_replies
from bench.scoring.self_play import EpisodeOutput, score_self_play
from bench.scoring.topics import score_topics
from bench.self_play.initial_states import build_initial_states
from bench.self_play.rollout import MAX_EXCHANGES, run_self_play

Scores = tuple[pd.DataFrame, dict[str, float]]
"""The per-dialogue metric sums, and the corpus-level metrics that are not sums."""


@dataclass(frozen=True)
class Task:
    name: str
    title: str
    example_filter: Callable[[Example], bool]
    """The predicate that selects the examples that the task scores."""
    run_inference: Callable[..., list[Any]]
    """Returns an output per example, from a model, the examples, and the topic list or a `SelfPlayEnvironment`."""
    compute_scores: Callable[[Corpus, Sequence[Dialogue], Sequence[Example], Sequence[ModelOutput]], Scores]
    scorer_version: int
    """Incremented when a change to inference or scoring alters metric values. Tables flag an older version."""
    headline_metric: str
    """The metric that orders a leaderboard."""
    tuning_metrics: tuple[str, ...]
    """`bench tune` optimizes the first of these metrics that is available for the model."""
    prediction_key: str
    """The JSON key of the task's output in a line of a predictions file."""
    run_probe: Callable[..., None] | None = None
    """Runs additional inference on the test split, after the outputs are final."""
    parent_task: "Task | None" = None
    """The task whose trained model, for the same seed, a run starts from."""
    build_initial_states: Callable[[Corpus, str, str, int], list[Example]] | None = None
    """Builds the examples of an interactive task, which uses the parent task's model without further training."""
    output_class: type[ModelOutput] = ModelOutput
    max_calls_per_example: int = 1
    """The maximum number of model calls per example. A reply counts twice: for its topics, and for its text."""

    @property
    def is_interactive(self) -> bool:
        """Whether the task simulates dialogues instead of scoring recorded turns."""
        return self.build_initial_states is not None

    @property
    def training_task(self) -> "Task":
        """The task that the run's model was trained for."""
        return self.parent_task if self.is_interactive and self.parent_task else self

    def is_supported_by(self, task_names: Sequence[str]) -> bool:
        """Return whether a model whose `tasks` attribute is `task_names` can run this task."""
        return not {self, self.training_task}.isdisjoint(map(get_task, task_names))

    def build_examples(
        self, corpus: Corpus, split: str, track: str, history: int, sample_size: int | None = None
    ) -> list[Example]:
        """Return the task's examples in `split`: from all dialogues, or from the fixed sample of `sample_size`."""
        arguments = corpus, split, track, history
        dialogue_indices = get_sample_indices(len(corpus.split(split)), sample_size)
        examples = (
            self.build_initial_states(*arguments)
            if self.build_initial_states
            else build_scored_examples(*arguments, self.example_filter)
        )
        return [example for example in examples if example.dialogue in dialogue_indices]


TOPIC = Task(
    name="topic",
    title="next topic",
    example_filter=has_labels,
    run_inference=predict_topics,
    compute_scores=score_topics,
    scorer_version=2,
    headline_metric="hit@1",
    tuning_metrics=("mrr",),
    prediction_key="topics",
    run_probe=add_permuted_ranks,
)
REPLY = Task(
    name="reply",
    title="replies",
    example_filter=has_reply,
    run_inference=generate_replies,
    compute_scores=score_replies,
    scorer_version=2,
    headline_metric="bleu-2",
    tuning_metrics=("ppl", "bleu-2"),
    prediction_key="reply",
    parent_task=TOPIC,
    max_calls_per_example=2,
)
SELF_PLAY = Task(
    name="self-play",
    title="self-play",
    example_filter=has_reply,
    run_inference=run_self_play,
    compute_scores=score_self_play,
    scorer_version=1,
    headline_metric="smooth_success",
    tuning_metrics=("smooth_success",),
    prediction_key="turns",
    parent_task=REPLY,
    build_initial_states=build_initial_states,
    output_class=EpisodeOutput,
    max_calls_per_example=2 * MAX_EXCHANGES,
)
TASKS = {task.name: task for task in (TOPIC, REPLY, SELF_PLAY)}
TURN_TASKS = [task for task in TASKS.values() if not task.is_interactive]
"""The non-interactive tasks, whose queries can be exported to an external system."""


def get_task(name: str) -> Task:
    if name not in TASKS:
        raise make_unknown_name_error("task", name, TASKS)
    return TASKS[name]
