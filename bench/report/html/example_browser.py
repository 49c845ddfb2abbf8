"""Build the example browser, which shows single test turns with every model's prediction."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from bench.errors import make_unknown_name_error
from bench.report.html import plots
from bench.report.html.plots import Plot
from bench.report.results.example_store import (
    ExampleStore,
    ScoredTurn,
    load_example_store,
    load_predictions,
    select_groups_with_predictions,
)
from bench.report.results.groups import ResultGroup, VariantResult
from bench.tasks import REPLY

MAX_EXAMPLES = 40


@dataclass
class ExamplePrediction:
    label: str
    topics: list[str]
    """The ranking from the model's topic run, as in the tables."""
    personas: list[int]
    reply: str | None = None
    reply_topic: str | None = None
    """The first topic of the run that generated `reply`. In release 0.1.0, that run trained a separate topic model."""


@dataclass(frozen=True)
class ExampleBrowser:
    """The examples of one dataset and track."""

    title: str
    language: str
    track: str
    examples: list[tuple[ScoredTurn, list[ExamplePrediction]]]
    plot: Plot | None


def build_example_browsers(
    output_directory: Path, groups: list[ResultGroup], plot_topic: str | None
) -> list[ExampleBrowser]:
    """Return a browser for each dataset and track that has stored text. The first of each dataset has the plot."""
    browsers: list[ExampleBrowser] = []
    topics_by_dataset: dict[str, list[str]] = {}
    for dataset, track in dict.fromkeys((group.dataset, group.track) for group in groups):
        first_group, *other_groups = (group for group in groups if (group.dataset, group.track) == (dataset, track))
        if not (store := load_example_store(output_directory, first_group)):
            continue
        plot = None if dataset in topics_by_dataset else _build_co_occurrence_plot(store, plot_topic)
        topics_by_dataset[dataset] = store.topics
        matching_groups = [
            first_group,
            *(group for group in other_groups if group.data.fingerprint == first_group.data.fingerprint),
        ]
        matching_groups = select_groups_with_predictions(
            [group for group in matching_groups if not group.task.is_interactive]
        )
        sample_size = min(filter(None, (group.test_dialogues for group in matching_groups)), default=None)
        examples = _collect_predictions(
            matching_groups, store.sample_turns(MAX_EXAMPLES, 0, first_group.task, sample_size)
        )
        if examples or plot:
            browsers.append(
                ExampleBrowser(
                    f"{first_group.dataset_title}: cases, {track} track", store.language, track, examples, plot
                )
            )
    topics = {topic for dataset_topics in topics_by_dataset.values() for topic in dataset_topics}
    if plot_topic and topics and plot_topic not in topics:
        raise make_unknown_name_error("training topic", plot_topic, topics)
    return browsers


def _build_co_occurrence_plot(store: ExampleStore, requested_topic: str | None) -> Plot | None:
    """Return the plot for `requested_topic`, or for the most common topic if `store` lacks it; None without topics."""
    topic = requested_topic if requested_topic in store.topics else store.find_most_common_topic()
    if topic is None:
        return None
    caption = f"Topics that share a training dialogue with “{topic}”: overall, and under its most frequent personas."
    return Plot(plots.plot_co_occurrence(store.compute_co_occurrence(topic)), caption)


def _collect_predictions(
    groups: list[ResultGroup], scored_turns: list[ScoredTurn]
) -> list[tuple[ScoredTurn, list[ExamplePrediction]]]:
    """Return each of `scored_turns` that has predictions, with every model's prediction sorted by label."""
    results_by_name: dict[str, list[tuple[ResultGroup, VariantResult]]] = defaultdict(list)
    for group in groups:
        for result in group.entries:
            results_by_name[result.name].append((group, result))
    predictions: dict[str, list[ExamplePrediction]] = {turn.id: [] for turn in scored_turns}
    for task_results in results_by_name.values():
        for query_id, prediction in _merge_task_predictions(task_results, predictions).items():
            predictions[query_id].append(prediction)
    return [
        (turn, sorted(predictions[turn.id], key=lambda prediction: prediction.label))
        for turn in scored_turns
        if predictions[turn.id]
    ]


def _merge_task_predictions(
    task_results: list[tuple[ResultGroup, VariantResult]], query_ids: Collection[str]
) -> dict[str, ExamplePrediction]:
    """Return one model's topic and reply predictions by query id, from a seed common to its tasks if there is one."""
    common_seeds = set.intersection(*({run.record.seed for run in result.runs} for _, result in task_results))
    predictions: dict[str, ExamplePrediction] = {}
    for group, result in task_results:
        run = next((run for run in result.runs if run.record.seed in common_seeds), result.runs[0])
        for query_id, record in load_predictions(run, query_ids).items():
            prediction = predictions.setdefault(query_id, ExamplePrediction(group.labels[result], [], []))
            if group.task is REPLY:
                prediction.reply, prediction.reply_topic = record.reply, next(iter(record.topics or []), None)
            else:
                prediction.topics, prediction.personas = list(record.topics or []), record.personas or []
    return predictions
