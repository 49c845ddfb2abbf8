"""Executes the trials of `bench tune`, and lets the first seed of a tuned model continue from its best trial."""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench.data.corpus import Corpus
from bench.errors import require_extra
from bench.files import write_text
from bench.metadata import EpochMetrics
from bench.nn.cpu.aten_overrides import override_cpu_kernels
from bench.runs.execution.stages import (
    JOURNAL_FILE,
    build_context,
    create_input_tracker,
    get_job_examples,
    train_job_model,
)
from bench.runs.planning.job import Job
from bench.runs.tracking.resource_usage import USAGE_FILE, measure_resources
from bench.scoring.model_output import ModelOutput

WARMUP_EPOCHS = 2
"""The first epoch after which a trial can be pruned."""
_CURVE_FILE = "curve.json"


@dataclass(frozen=True)
class TrialResult:
    """The outcome of one trial."""

    curve: list[float]
    """The validation score after each epoch of the tuned stage."""
    inputs: dict[str, str]
    outputs: list[ModelOutput] = field(default_factory=list)
    """The outputs on the validation split. Empty if the trial was pruned."""
    score: float | None = None
    """The task's tuning metric (higher is better), or None if the trial was pruned."""


class _TrialPruned(Exception):
    """Raised from the epoch callback to end training."""


def run_trial(job: Job, corpus: Corpus) -> TrialResult:
    """Train the model of `job`, and return its validation curve and outputs. `job.earlier_curves` enables pruning."""
    tracker, context = create_input_tracker(job), build_context(job, job.work_directory)
    curve_path = job.work_directory / _CURVE_FILE
    curve: list[float] = json.loads(curve_path.read_bytes()) if curve_path.exists() else []

    def log_epoch(epoch: EpochMetrics, log: Callable[[EpochMetrics], None] = context.log) -> None:
        log(epoch)
        if epoch.stage == job.task.name:
            curve[epoch.epoch - 1 :] = [epoch.score]
            write_text(curve_path, json.dumps(curve))
            if should_prune(curve, job.earlier_curves):
                raise _TrialPruned

    with job.importer:
        try:
            with measure_resources(job.device, job.work_directory / USAGE_FILE):
                model = train_job_model(job, corpus, replace(context, log=log_epoch), tracker)
        except _TrialPruned:
            return TrialResult(curve, tracker.collect_inputs(()))
        with override_cpu_kernels():
            outputs = job.task.run_inference(model, get_job_examples(job, corpus, "valid"), corpus.topics)
    return TrialResult(curve, tracker.collect_inputs(model.weights), outputs)


def should_prune(curve: Sequence[float], earlier_curves: Sequence[Sequence[float]]) -> bool:
    """Return whether the best score in `curve` is below the median of `earlier_curves` at its last epoch."""
    if not earlier_curves:
        return False
    with require_extra("tune"):
        import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    pruner = optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=WARMUP_EPOCHS)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    for scores in filter(None, earlier_curves):
        study.add_trial(optuna.create_trial(value=max(scores), intermediate_values=dict(enumerate(scores, 1))))
    trial = study.ask()
    for epoch, score in enumerate(curve, 1):
        trial.report(score, epoch)
    return bool(trial.should_prune())


def get_trial_directory(tuning_directory: Path, job: Job) -> Path:
    """Return the directory in `tuning_directory` for the training state of a trial that is identical to `job`."""
    return tuning_directory / ".work" / f"trial-{job.work_directory.name}-{job.device.partition(':')[0]}"


def copy_training_state(source: Path, destination: Path) -> None:
    """Copy the trainer's checkpoints, the resource usage and the input journal from the directory `source`.

    These are loaded without executing code, so `source` need not be trusted.
    """
    for pattern in (JOURNAL_FILE, USAGE_FILE, "**/*.pt"):
        for path in source.glob(pattern):
            (destination_path := destination / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, destination_path)


def continue_from_trials(jobs: Sequence[Job], tuning_directory: Path) -> None:
    """Give each of `jobs` that has not started the training state of an identical trial in `tuning_directory`."""
    for job in jobs:
        if job.stage == "fit" and not job.work_directory.exists():
            copy_training_state(get_trial_directory(tuning_directory, job), job.work_directory)
