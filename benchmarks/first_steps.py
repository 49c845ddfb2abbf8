"""Train every model for two steps of each stage on a full training split, then validate, predict and save.

Run it as `python -m benchmarks.first_steps`. It checks that a profile works, and measures its time and memory.
See docs/speed.md.
"""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import typer
from torch.optim.optimizer import register_optimizer_step_post_hook

from bench.arguments import parse_names
from bench.data.dataset import DataFolder
from bench.data.examples import Query, TrainingData, build_scored_examples, build_training_data
from bench.metadata import EpochMetrics
from bench.model import RunContext, Topics
from bench.nn.cpu.aten_overrides import override_cpu_kernels
from bench.nn.reply_model import ReplyModel
from bench.registry import Registry
from bench.runs.execution.worker_pool import create_worker_process
from bench.runs.planning.graphs import reads_graph, resolve_graphs
from bench.runs.planning.run_data import RunData
from bench.runs.storage.checkpoint import save_checkpoint
from bench.runs.tracking.resource_usage import measure_resources, synchronize_device
from bench.runs.training import train_model
from bench.tasks import TURN_TASKS

STEP_COUNT = 2
SETTING_LIMITS = dict.fromkeys(("max_steps", "reply_max_steps", "graph_steps", "trees"), STEP_COUNT) | {
    "pool": 1000,
    "turns": 10_000,
}
"""Overrides that shorten training. Each applies to the models that have the setting."""


@dataclass
class TrainingTimer:
    """Times the optimizer steps, the validation and the prediction of reply topics. The remaining time is set-up."""

    device: str
    measured_seconds: float = 0.0
    lap_start: float = 0.0
    step_seconds: float = 0.0
    messages: list[str] = field(default_factory=list)

    def read_clock(self) -> float:
        """Return the CPU time in seconds or, on a GPU, the wall time after synchronizing."""
        synchronize_device(self.device)
        return time.process_time() if self.device == "cpu" else time.perf_counter()

    def record_lap(self) -> float:
        """Return the seconds since `lap_start`, add them to `measured_seconds`, and start a new lap."""
        previous_start, self.lap_start = self.lap_start, self.read_clock()
        self.measured_seconds += self.lap_start - previous_start
        return self.lap_start - previous_start

    def begin_step(self, *_: Any) -> None:
        self.lap_start = self.read_clock()

    def end_step(self, *_: Any) -> None:
        self.step_seconds = self.record_lap()

    def end_epoch(self, epoch: EpochMetrics) -> None:
        """Record the time of the validation and of the last step. The first step also initializes the optimizer."""
        remaining_seconds, step_seconds, self.step_seconds = self.record_lap(), self.step_seconds, 0.0
        self.messages.append(
            f"{epoch.stage} "
            + (f"step {step_seconds:.2f} s, validation " * bool(step_seconds))
            + f"{remaining_seconds:.2f} s"
        )

    @contextmanager
    def instrument_training(self, max_queries: int) -> Iterator[None]:
        """Time each optimizer step, and predict reply topics for at most `max_queries` queries per call."""
        original_method: Callable[..., Topics] = ReplyModel.predict_reply_topics

        def predict_sample_topics(model: ReplyModel, queries: Sequence[Query], data: TrainingData) -> Topics:
            """Return the topics of the first `max_queries` queries, repeated cyclically to the length of `queries`."""
            self.lap_start = self.read_clock()
            sample_topics = original_method(model, queries[:max_queries], data)
            if model.predicts_topics and len(queries) > max_queries:
                self.messages.append(f"topics for replies {1000 * self.record_lap() / max_queries:.1f} ms each")
            return list(islice(cycle(sample_topics), len(queries)))

        with (
            patch.object(ReplyModel, "predict_reply_topics", predict_sample_topics),
            register_optimizer_step_post_hook(self.end_step),
        ):
            yield


def measure_model(
    model_name: str, data: RunData, profile: str, device: str, sample_size: int, overrides: dict[str, str]
) -> None:
    """Print the model's resource usage, one line per task. Each of `overrides` applies if it has that setting."""
    registry, track = Registry(), data.resolve_track(None)
    model_class, graph = (
        registry.load_model_class(model_name),
        data.graph if reads_graph(registry.get_entry(model_name)) else None,
    )
    corpus = replace(
        data.corpus, valid=data.corpus.valid[:sample_size], test=data.corpus.test[:sample_size], graph=graph
    )
    model_overrides = {
        key: value for key, value in (SETTING_LIMITS | overrides).items() if key in model_class.Settings.model_fields
    }
    settings = model_class.build_settings(profile, model_overrides)
    train_data, topic_model = build_training_data(corpus, track, settings.history, data.dataset.synthetic), None
    for task in (task for task in TURN_TASKS if task.name in model_class.tasks):
        timer, examples = (
            TrainingTimer(device),
            build_scored_examples(corpus, "test", track, settings.history, task.example_filter),
        )
        context = RunContext(
            task.name, 1, device, progress=timer.begin_step, topic_fit=topic_model, log=timer.end_epoch
        )
        with measure_resources(device) as usage, tempfile.TemporaryDirectory() as directory:
            training_start = timer.read_clock()
            with timer.instrument_training(max(len(examples), len(train_data.valid.examples))):
                model = train_model(model_class, settings, context, train_data)
            training_end = timer.read_clock()
            with override_cpu_kernels():
                task.run_inference(model, examples, corpus.topics)
            seconds_per_query = (timer.read_clock() - training_end) / len(examples)
            save_checkpoint(path := Path(directory, "checkpoint"), model, corpus.topics, {})
            checkpoint_bytes = path.stat().st_size
        (topic_model := model).to(device)
        measurements = [
            f"set-up {training_end - training_start - timer.measured_seconds:.1f} s",
            *timer.messages,
            f"answer {1000 * seconds_per_query:.1f} ms each",
        ]
        measurements += [f"memory {usage.memory_mb / 1024:.1f} GB", f"checkpoint {checkpoint_bytes / 1e6:.0f} MB"]
        measurements += [f"{usage.gpu_memory_mb / 1024:.1f} GB on the GPU"] * (device != "cpu")
        print(f"{model_name}, {task.name}: {'; '.join(measurements)}", flush=True)


def main(
    models: Annotated[str, typer.Option(help="Separated by commas. [default: all but the LLMs]")] = "",
    dataset: str = "tgredial",
    graph: Annotated[str | None, typer.Option(help="As for `bench run`.")] = None,
    profile: str = "paper",
    device: str = "cpu",
    sample: Annotated[int, typer.Option(min=1, help="The dialogues to validate on, and to answer.")] = 2,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="For every model that has it.")
    ] = None,
    offline: Annotated[bool, typer.Option(help="Download no dataset.")] = False,
) -> None:
    """Print the times, the peak memory and the checkpoint size for each model and task."""
    data = RunData.from_name(dataset, DataFolder.find(offline=offline))
    data, has_failed = replace(data, requested_graphs=resolve_graphs(parse_names(graph))), False
    overrides = dict(assignment.split("=", 1) for assignment in assignments or ())
    for model_name in parse_names(models) or Registry().list_models_in_groups("main", "other", "ours", "trivial"):
        try:
            with create_worker_process(device) as process:
                process.submit(measure_model, model_name, data, profile, device, sample, overrides).result()
        except Exception as error:
            print(f"{model_name} FAILED: {type(error).__name__}: {error}", flush=True)
            has_failed = True
    raise typer.Exit(int(has_failed))


if __name__ == "__main__":
    typer.run(main)
