"""The training and inference stages, which execute a model's code. They run in the run's subprocess."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.console import console
from bench.data.corpus import Corpus
from bench.data.examples import Example, TrainingData
from bench.imports.module_finder import is_builtin_module
from bench.metadata import EpochMetrics
from bench.model import Model, RunContext
from bench.nn.cpu.aten_overrides import override_cpu_kernels
from bench.runs.caching.input_state import find_changed_inputs
from bench.runs.caching.input_tracker import InputTracker
from bench.runs.execution.gpu_probe import ALLOCATOR_ENVIRONMENT
from bench.runs.execution.restoration import restore_topic_model
from bench.runs.execution.worker_pool import get_worker_environment
from bench.runs.planning.job import Job
from bench.runs.storage.checkpoint import (
    UnpicklableError,
    is_valid_archive,
    load_checkpoint,
    load_with_current_code,
    save_checkpoint,
)
from bench.runs.storage.record import ResourceUsage, RunRecord
from bench.runs.storage.run_store import CHECKPOINT_FILE, get_run_directory, save_record, try_load_record
from bench.runs.tracking import provenance
from bench.runs.tracking.resource_usage import USAGE_FILE, count_parameters, measure_resources
from bench.runs.tracking.tensorboard import add_epochs
from bench.runs.training import build_run_training_data, train_model
from bench.scoring.model_output import ModelOutput
from bench.self_play.coherence import COHERENCE_ENCODER, CoherenceScorer
from bench.self_play.rollout import SelfPlayEnvironment
from bench.self_play.steering import get_guidance_mode
from bench.self_play.user_simulator import PromptedUserSimulator
from bench.settings import MEMORY_SETTINGS

JOURNAL_FILE = "inputs.json"
# Values of `RunRecord.no_checkpoint`.
NOT_SAVED_REASON = "only a default row's first seed keeps one. Run it again with --rerun --keep-checkpoints."
SELF_PLAY_REASON = "self-play uses the reply run's model. Load that one."


def train_and_infer(job: Job, corpus: Corpus) -> tuple[RunRecord, list[ModelOutput]]:
    """Train or load the model of `job`, and return the updated record and the model's outputs on the test split.

    A new checkpoint is saved in the work directory before inference, so an interrupted inference needs no retraining.
    """
    tracker, examples = create_input_tracker(job), get_job_examples(job, corpus, "test")
    with job.importer, measure_resources(job.device, job.work_directory / USAGE_FILE) as usage:
        if job.stage == "answers":
            record, outputs = _run_inference(
                job, job.record, load_checkpoint(job.run_directory, job.device).model, corpus, examples
            )
        else:
            record, model = (
                _load_interrupted_model(job)
                or _load_self_play_model(job)
                or _train_new_model(job, corpus, tracker, usage.train_seconds)
            )
            record, outputs = _run_inference(job, record, model, corpus, examples)
            must_verify_determinism = job.entry.is_plugin and record.card.deterministic and not job.task.is_interactive
            if must_verify_determinism and not _is_deterministic(job, corpus, examples, outputs):
                metadata = record.card.model_copy(update={"deterministic": False})
                record = record.model_copy(update={"card": metadata, "repeats": False})
    usage_fields = usage.model_dump(include={"cpu_seconds", "memory_mb", "gpu_memory_mb", "attempts"})
    scorer_weights = [COHERENCE_ENCODER] * (job.task.is_interactive and not record.data.synthetic)
    updates = {"cost": record.cost.model_copy(update=usage_fields)} if job.stage == "fit" else {}
    return (
        record.model_copy(update=updates | {"inputs": record.inputs | tracker.collect_inputs(scorer_weights)}),
        outputs,
    )


def get_job_examples(job: Job, corpus: Corpus, split: str) -> list[Example]:
    """Return the examples of `job.task` in `split`. `job.record.test_dialogues` limits only the test split."""
    sample_size = job.record.test_dialogues if split == "test" else None
    return job.task.build_examples(corpus, split, job.record.track, job.record.settings["history"], sample_size)


def create_input_tracker(job: Job) -> InputTracker:
    """Return an input tracker for `job`. It tracks file accesses only if the model is a plugin."""
    tracker = InputTracker(job.plugin_directory, job.output_directory, job.work_directory / JOURNAL_FILE)
    if job.entry.is_plugin:
        tracker.start_tracking(job.importer.modules, get_worker_environment() | ALLOCATOR_ENVIRONMENT)
    return tracker


def train_job_model(job: Job, corpus: Corpus, context: RunContext, tracker: InputTracker | None = None) -> Model:
    """Return the model of `job`, trained on `corpus`. `tracker` records the paths that the settings refer to."""
    model_class, settings, data = _prepare_training(job, corpus)
    if tracker:
        tracker.track_settings(settings)
    return train_model(model_class, settings, context, data)


def _prepare_training(job: Job, corpus: Corpus) -> tuple[type[Model], Any, TrainingData]:
    """Return the model class, the settings and the training data of `job`."""
    record, model_class = job.record, replace(job.entry, importer=job.importer).load_class()
    settings = model_class.Settings.parse_values(record.settings, record.model)
    corpus = replace(corpus, graph=job.graph)
    data = build_run_training_data(corpus, record.track, settings.history, record.data.synthetic, record.variant.share)
    return model_class, settings, data


def _load_interrupted_model(job: Job) -> tuple[RunRecord, Model] | None:
    """Return the record and the trained model that an interrupted attempt left in `job.work_directory`, or None."""
    if (record := try_load_record(job.work_directory)) and is_valid_archive(job.work_directory / CHECKPOINT_FILE):
        planned_fields = {
            name: getattr(job.record, name)
            for name in ("card", "data", "graph", "code", "settings", "scorer", "tuning_trials", "test_dialogues")
        }
        return record.model_copy(update=planned_fields), load_with_current_code(job.work_directory, job.device)
    return None


def _load_self_play_model(job: Job) -> tuple[RunRecord, Model] | None:
    """Return the record of the self-play job `job`, and the model of its parent run.

    Return None for other tasks, or if the parent has no checkpoint. The same seed then trains the same model again.
    """
    if not (job.task.is_interactive and (parent := _find_parent_record(job))):
        return None
    model = load_checkpoint(get_run_directory(job.output_directory, parent), job.device).model
    inherited_fields = {
        name: getattr(parent, name) for name in ("weights", "converged", "repeats", "inputs", "kept", "hardware")
    }
    metadata = job.record.card.model_copy(update={"deterministic": parent.card.deterministic})
    usage = ResourceUsage(**parent.cost.model_dump(include={"train_seconds", "parameters", "trainable_parameters"}))
    updates = {
        "card": metadata,
        "cost": usage,
        "libraries": provenance.get_library_versions(),
        "no_checkpoint": SELF_PLAY_REASON,
    }
    return job.record.model_copy(update=inherited_fields | updates), model


def _train_new_model(
    job: Job, corpus: Corpus, tracker: InputTracker, earlier_seconds: float
) -> tuple[RunRecord, Model]:
    """Train the model of `job`, reusing the parent run's topic model if possible, and return the record and the model.

    `earlier_seconds` is the time of interrupted attempts.
    The record is saved in `job.work_directory`, with a checkpoint if `job.keeps_checkpoint` is true.
    """
    parent = _find_parent_record(job.replace_record_fields(task=job.task.training_task.name))
    topic_model = _load_topic_model(job, parent, corpus) if parent else None
    parent = parent if topic_model else None
    start_time = time.perf_counter()
    model = train_job_model(
        job, corpus, replace(build_context(job, job.work_directory), topic_fit=topic_model), tracker
    )
    train_seconds = earlier_seconds + time.perf_counter() - start_time + (parent.cost.train_seconds if parent else 0)
    trainable_count, parameter_count = count_parameters(model)
    components = [component for component in (model, model.context.topic_fit) if component]
    weights = _get_declared_weights(job, components)
    updates: dict[str, object] = {
        "curve": model.curve,
        "weights": weights,
        "converged": all(component.converged for component in components),
        "inputs": (parent.inputs if parent else {}) | tracker.collect_inputs(weights or ()),
        "kept": parent.kept if parent else [],
        "cost": ResourceUsage(
            train_seconds=round(train_seconds, 2), parameters=parameter_count, trainable_parameters=trainable_count
        ),
        "libraries": provenance.get_library_versions(),
        "hardware": provenance.describe_hardware(job.device) | {"precision": getattr(model, "precision", "float32")},
    }
    try:
        if job.keeps_checkpoint:
            save_checkpoint(
                job.work_directory / CHECKPOINT_FILE, model, corpus.topics, job.importer.collect_modules(), job.tagger
            )
        else:
            updates["no_checkpoint"] = SELF_PLAY_REASON if job.task.is_interactive else NOT_SAVED_REASON
    except UnpicklableError as error:
        console.print(f"{job.label} has no checkpoint, because it cannot be pickled: {error}")
        updates["no_checkpoint"] = (
            f"it could not be pickled ({error}). "
            "Remove unpicklable attributes, such as lambdas or open files, and run again."
        )
    model.to(job.device)
    save_record(job.work_directory, record := job.record.model_copy(update=updates))
    return record, model


def _load_topic_model(job: Job, parent: RunRecord, corpus: Corpus) -> Model | None:
    """Return the model of the topic run `parent` as an instance of the current classes, or None if none matches it."""
    run_directory = get_run_directory(job.output_directory, parent)
    if not parent.kept:
        return load_with_current_code(run_directory, job.device)
    model_class, settings, data = _prepare_training(job, corpus)
    stored_model = load_checkpoint(run_directory, job.device).model
    model = restore_topic_model(stored_model, model_class, settings, RunContext(device=job.device), data)
    if model is None:
        console.print(f"{job.label}: the current code cannot reproduce the stored topic model, so it trains its own.")
    return model


def _find_parent_record(job: Job) -> RunRecord | None:
    """Return the record of the valid parent run of `job` that has a checkpoint, or None.

    Only `job.output_directory` is searched, because loading a baseline's checkpoint could execute arbitrary code.
    """
    for expected in job.parent_records:
        stored = try_load_record(run_directory := get_run_directory(job.output_directory, expected))
        if stored and stored.key == expected.key and (stored.seed == job.record.seed or stored.card.deterministic):
            if not find_changed_inputs(stored.inputs, job.plugin_directory, trust_untracked=True) and is_valid_archive(
                run_directory / CHECKPOINT_FILE
            ):
                return stored
            break
    return None


def _get_declared_weights(job: Job, components: Sequence[Model]) -> list[str] | None:
    """Return the sorted pretrained model names in the `weights` of `components`, or None if a plugin declares none."""
    namespaces = [*components, *(cls for cls in type(components[0]).__mro__ if not is_builtin_module(cls.__module__))]
    if job.entry.is_plugin and not any("weights" in vars(namespace) for namespace in namespaces):
        return None
    name_lists = [
        [component.weights] if isinstance(component.weights, str) else component.weights for component in components
    ]
    if not all(
        isinstance(names, list | tuple) and all(isinstance(name, str) for name in names) for names in name_lists
    ):
        return None  # The plugin uses the attribute `weights` for another purpose.
    return sorted({name for names in name_lists for name in names})


def _run_inference(
    job: Job, record: RunRecord, model: Model, corpus: Corpus, examples: list[Example]
) -> tuple[RunRecord, list[ModelOutput]]:
    """Return a copy of `record` with the inference time and usage counts, and the outputs of `model` on `examples`."""
    model.context = replace(
        model.context, workdir=job.work_directory, progress=_create_progress_callback(job.work_directory)
    )
    _apply_memory_settings(model, job.record.settings)
    partner = _build_partner(job, corpus)
    with override_cpu_kernels():
        start_time = time.perf_counter()
        outputs = job.task.run_inference(
            model, examples, _build_environment(job, corpus, partner) if job.task.is_interactive else corpus.topics
        )
        usage = record.cost.model_copy(update={"predict_seconds": round(time.perf_counter() - start_time, 2)})
        if job.task.run_probe and not model.costly:
            job.task.run_probe(model, examples, corpus.topics, outputs)
    usage_counts = _sum_usage_counts(model) | {
        f"partner_{name}": count for name, count in _sum_usage_counts(partner).items()
    }
    self_play_fields = (
        {"guidance": get_guidance_mode(model, record.track), "tagger": job.tagger.agreement}
        if job.task.is_interactive
        else {}
    )
    return record.model_copy(update={"cost": usage, "counts": usage_counts, **self_play_fields}), outputs


def _build_environment(job: Job, corpus: Corpus, partner: Model | None) -> SelfPlayEnvironment:
    """Return the self-play environment of `job`, in which `partner` simulates the user unless it is None."""
    coherence_scorer = CoherenceScorer(corpus.language, job.record.data.synthetic, job.device)
    return SelfPlayEnvironment(
        corpus, job.record.track, job.tagger, coherence_scorer, PromptedUserSimulator(partner) if partner else None
    )


def _build_partner(job: Job, corpus: Corpus) -> Model | None:
    """Return the self-play partner of `job`, or None. It always uses seed 1 and the no-target track."""
    if not (job.partner and job.record.partner):
        return None
    model_class = job.partner.load_class()
    settings = model_class.Settings.parse_values(job.record.partner.settings, "partner")
    data = build_run_training_data(corpus, "no-target", settings.history, job.record.data.synthetic, 1)
    return train_model(model_class, settings, RunContext(job.task.training_task.name, 1, job.device), data)


def _sum_usage_counts(model: Model | None) -> dict[str, int]:
    """Return the sum of the `usage_counts` of `model` and of its topic model. It is empty if `model` is None."""
    total_counts: Counter[str] = Counter()
    for component in (model, model and model.context.topic_fit):
        if component:
            total_counts.update(component.usage_counts())
    return dict(total_counts)


def _apply_memory_settings(model: Any, settings: dict[str, Any]) -> None:
    """Copy the `MEMORY_SETTINGS` in `settings` to `model`, its topic model and its selector.

    A model from a checkpoint has the values that were in effect when it was saved.
    """
    model.settings = model.settings.model_copy(update={key: settings[key] for key in MEMORY_SETTINGS & settings.keys()})
    for component in (model.context.topic_fit, getattr(model, "selector", None)):
        if hasattr(component, "context"):
            _apply_memory_settings(component, settings)


def _is_deterministic(job: Job, corpus: Corpus, examples: list[Example], outputs: list[ModelOutput]) -> bool:
    """Return whether a model trained with the next seed reproduces the topics and replies in `outputs`.

    Significance tests assume no seed variance for a deterministic model, so a plugin's declaration is verified.
    """
    (second_directory := job.work_directory / "again").mkdir(exist_ok=True)
    model = train_job_model(job, corpus, replace(build_context(job, second_directory), seed=job.record.seed + 1))
    with override_cpu_kernels():
        second_outputs = job.task.run_inference(model, examples, corpus.topics)
    expected = [(output.topics, output.reply) for output in outputs]
    if is_equal := expected == [(output.topics, output.reply) for output in second_outputs]:
        return is_equal
    console.print(
        f"{job.record.model} is declared deterministic, but a second seed gave different outputs. It counts as a "
        "trained model with one seed, which is not tested. Remove `deterministic = True`, and it runs every seed."
    )
    return False


def build_context(job: Job, work_directory: Path) -> RunContext:
    """Return the training context of `job`, with callbacks for progress and for epoch metrics."""

    def log_epoch(epoch: EpochMetrics) -> None:
        if job.tensorboard:
            add_epochs(job.output_directory, job.record, [epoch])
        if not (console.is_terminal or job.record.data.preview):
            metrics = f"loss {epoch.loss:.4g}, validation {epoch.score:.4g}"
            console.print(f"{job.label}: {epoch.stage} epoch {epoch.epoch}, {metrics}, {epoch.seconds:.0f} s so far")

    return RunContext(
        job.task.training_task.name,
        job.record.seed,
        job.device,
        work_directory,
        _create_progress_callback(work_directory),
        log=log_epoch,
    )


def _create_progress_callback(work_directory: Path) -> Callable[[str, float], None]:
    """Return a callback that writes the progress to a file in `work_directory`, at most every 0.5 seconds.

    The main process can read a file from a local worker and from a cluster worker in the same way.
    """
    last_write_time = 0.0

    def report_progress(activity: str, fraction: float) -> None:
        nonlocal last_write_time
        if time.monotonic() - last_write_time > 0.5:
            last_write_time = time.monotonic()
            with suppress(OSError):
                (work_directory / "progress").write_text(f"{fraction:.3f} {activity}", encoding="utf-8")

    return report_progress
