"""The specification of one run that is sent to a worker, with its source hashes and cache key."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Literal, Self

from bench.data.corpus import Corpus, Graph
from bench.data.examples import build_scored_examples
from bench.data.tagging.tagger import Tagger
from bench.fingerprint import compute_digest
from bench.fingerprint.reachability import QualifiedName, hash_reachable_code
from bench.imports.module_finder import Modules, read_modules
from bench.imports.snapshot_importer import SnapshotImporter
from bench.nn.cpu.aten_overrides import override_cpu_kernels
from bench.registry import RegistryEntry
from bench.runs import training
from bench.runs.planning.run_data import load_shared_data, load_shared_graph
from bench.runs.storage.record import RunRecord, SourceHashes
from bench.runs.storage.run_store import get_run_directory
from bench.tasks import TASKS, Task, get_task

Stage = Literal["fit", "answers", "scores"]
"""The training, inference and scoring stages, in execution order. The values are the fields of `SourceHashes`."""


@dataclass(frozen=True, eq=False)
class Job:
    """All that a worker needs to execute one run."""

    record: RunRecord
    """The fields that are known before the run. If `stage` is a later stage, also the results of the earlier ones."""
    entry: RegistryEntry
    importer: SnapshotImporter
    """Imports the model's source code as it was when the run was planned."""
    output_directory: Path
    device: str
    stage: Stage = "fit"
    """The first stage to execute."""
    keeps_checkpoint: bool = True
    tensorboard: bool = False
    partner: RegistryEntry | None = None
    earlier_curves: tuple[list[float], ...] = ()
    """In a tuning trial that may be pruned, the validation curves of the completed trials."""

    @cached_property
    def label(self) -> str:
        """The description of the run in progress output."""
        record = self.record
        variant_suffix = "" if record.variant.kind == "default" else f" ({record.variant.name})"
        return f"{record.model}{variant_suffix}, {record.dataset}, {record.track}, {record.task}, seed {record.seed}"

    @property
    def task(self) -> Task:
        return get_task(self.record.task)

    @property
    def corpus(self) -> Corpus:
        return load_shared_data(self.output_directory, self.record.data.fingerprint)[0]

    @property
    def tagger(self) -> Tagger:
        return load_shared_data(self.output_directory, self.record.data.fingerprint)[1]

    @property
    def graph(self) -> Graph | None:
        return load_shared_graph(self.output_directory, self.record.graph.fingerprint) if self.record.graph else None

    @property
    def run_directory(self) -> Path:
        return get_run_directory(self.output_directory, self.record)

    @property
    def work_directory(self) -> Path:
        """The directory for intermediate files. It is named by key and seed, so only an identical run resumes there."""
        return self.output_directory / ".work" / f"{self.record.key}-{self.record.seed}"

    @property
    def plugin_directory(self) -> Path | None:
        """The directory of the plugin's module, or None for a built-in model."""
        return self.importer.modules[self.entry.module].path.parent if self.entry.is_plugin else None

    @property
    def parent_records(self) -> list[RunRecord]:
        """The records of the runs whose trained model this run can start from, in order of preference.

        They have this run's seed, and then seed 1, which is the only seed of a deterministic parent run.
        """
        if self.task.parent_task is None:
            return []
        parent = assign_run_key(self.record.model_copy(update={"task": self.task.parent_task.name, "partner": None}))
        return [parent.model_copy(update={"seed": seed}) for seed in dict.fromkeys([self.record.seed, 1])]

    def replace_record_fields(self, **fields: object) -> Self:
        """Return a copy of this job in whose record `fields` are replaced."""
        return replace(self, record=self.record.model_copy(update=fields))


def snapshot_model_source(entry: RegistryEntry) -> tuple[SnapshotImporter, dict[str, SourceHashes]]:
    """Return an importer for the source code of the model `entry`, and each task's source hashes by task name."""
    modules = _read_harness_modules() | (
        entry.importer.modules if entry.importer else read_modules({entry.module: None})
    )
    roots = [
        (entry.module, entry.attribute),
        *_get_qualified_names(*entry.load_class().__mro__, training.train_model, training.build_run_training_data),
    ]
    training_hashes = hash_reachable_code(modules, roots)
    task_hashes = {
        name: hash_evaluation_code(task).model_copy(update={"fit": training_hashes}) for name, task in TASKS.items()
    }
    return SnapshotImporter(modules, entry.file and entry.file.parent), task_hashes


@cache
def hash_evaluation_code(task: Task) -> SourceHashes:
    """Return the source hashes of the inference and scoring stages of `task`, which do not depend on the model."""
    modules = read_modules(dict.fromkeys([Task.__module__, training.__name__]))
    inference_roots = _get_qualified_names(
        build_scored_examples,
        task.example_filter,
        task.run_inference,
        task.run_probe,
        task.build_initial_states,
        override_cpu_kernels,
    )
    return SourceHashes(
        answers=hash_reachable_code(modules, inference_roots),
        scores=hash_reachable_code(modules, _get_qualified_names(task.compute_scores)),
    )


@cache
def _read_harness_modules() -> Modules:
    """Return the source code of `bench.runs.training` and of the modules that it imports transitively."""
    return read_modules({training.__name__: None})


def _get_qualified_names(*callables: Callable | None) -> list[QualifiedName]:
    """Return `(module name, top-level name)` for each of `callables` that is not None."""
    return [(function.__module__, function.__qualname__.partition(".")[0]) for function in callables if function]


def assign_run_key(record: RunRecord, *extra_values: object) -> RunRecord:
    """Return a copy of `record` whose `key` hashes its source, settings, data and path, and `extra_values`.

    The seed is excluded.
    """
    key_fields = record.model_dump(mode="json", include={"source", "profile", "variant"}) | {
        "settings": record.hyperparameters
    }
    data_fields = record.data.fingerprint, record.data.synthetic, record.graph_fingerprint
    return record.model_copy(
        update={"key": compute_digest([key_fields, record.path_components[:-1], *data_fields, *extra_values])}
    )
