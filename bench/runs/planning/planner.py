"""Expands a request into a list of jobs. All errors in the request are detected here, before any job starts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bench.console import console
from bench.data.corpus import Graph
from bench.data.dataset import DataFolder
from bench.errors import BenchError, DataUnavailableError
from bench.fingerprint import compute_digest
from bench.imports.module_finder import is_builtin_module
from bench.imports.snapshot_importer import SnapshotImporter
from bench.registry import Registry, load_builtin_datasets, load_synthetic_dataset
from bench.runs.planning.graphs import reads_graph
from bench.runs.planning.inherited_tuning import TuningSources, describe_derivation
from bench.runs.planning.job import Job, assign_run_key, snapshot_model_source
from bench.runs.planning.run_data import RunData
from bench.runs.planning.variants import VariantRequest
from bench.runs.storage.record import GraphMetadata, Partner, RunRecord, SourceHashes
from bench.runs.tracking import provenance
from bench.runs.training import subsample_train_split
from bench.settings import Profile
from bench.tasks import Task


def select_models(registry: Registry, requested_names: Sequence[str], include_all: bool) -> list[str]:
    """Return the names of the models to run. The caller adds the trivial baselines.

    These are `requested_names`, plus all plugin models unless one of them is requested. If that is empty, they are the
    groups `main` and `ours`. With `include_all` and no `requested_names`, those groups and `other` are always added.
    """
    model_names = [registry.get_entry(name).name for name in requested_names]
    if not set(model_names) & set(registry.plugin_model_names):
        model_names += registry.plugin_model_names
    if not model_names or (include_all and not requested_names):
        model_names += registry.list_models_in_groups("main", "ours", *(["other"] if include_all else []))
    return list(dict.fromkeys(model_names))


def select_datasets(
    registry: Registry,
    dataset_names: Sequence[str | Path],
    data_directory: DataFolder,
    profile: Profile,
    speaker: str | None = None,
    fields: Mapping[str, str] | None = None,
) -> list[RunData]:
    """Resolve `dataset_names`, with no fallback for a dataset that is unavailable.

    If `dataset_names` is empty, return the available default datasets of `profile`, or the synthetic dataset if there
    are none. In a large profile, an unavailable default dataset is an error.
    """
    if dataset_names:
        datasets = [
            RunData.from_name(name, data_directory, profile.name, registry.datasets, speaker, fields)
            for name in dict.fromkeys(dataset_names)
        ]
        if len({data.dataset.name for data in datasets}) < len(datasets):
            raise BenchError(
                f"Two values of --datasets have the same name ({', '.join(data.dataset.name for data in datasets)}). "
                "Rename one, or use a separate --out for each."
            )
        return datasets
    if speaker is not None or fields:
        option = "--field" if fields else f"--speaker {speaker}"
        raise BenchError(f"{option} applies only to your own dialogues. Give their path with --datasets.")
    datasets = []
    for dataset in load_builtin_datasets():
        if profile.name in dataset.seeds and not dataset.synthetic:
            try:
                dataset.fetch_files(data_directory)
                datasets.append(RunData(dataset, data_directory, profile.preview_sizes))
            except DataUnavailableError as error:
                if profile.is_large:
                    raise
                console.print(f"{dataset.name} is unavailable. {error}")
    if not datasets:
        datasets = [RunData(load_synthetic_dataset(), data_directory, profile.preview_sizes)]
        console.print(f"No real dataset is available, so this runs {datasets[0].dataset.name}, which is synthetic.")
    return datasets


def limit_ablations_to_smallest_dataset(jobs: list[Job], datasets: Sequence[RunData]) -> list[Job]:
    """Return `jobs` without the ablations on all but the one of `datasets` that has the fewest training turns."""
    name = min(datasets, key=lambda data: sum(len(dialogue.turns) for dialogue in data.corpus.train)).dataset.name
    selected_jobs = [job for job in jobs if job.record.variant.kind != "ablation" or job.record.dataset == name]
    if len(selected_jobs) < len(jobs):
        console.print(f"The preview runs ablations on {name} only. To run them on others, name those in --datasets.")
    return selected_jobs


@dataclass
class Planner:
    """Builds the jobs of one command from its options."""

    registry: Registry
    variants: Mapping[str, VariantRequest]
    """The requested variants, by model name."""
    profile: Profile
    output_directory: Path
    device: str
    seed_count: int | None = None
    """None selects the default of the dataset or the profile."""
    first_seed: int = 1
    keep_checkpoints: bool = False
    tensorboard: bool = False
    test_dialogues: int | None = None
    partner: Partner | None = None
    tuning_sources: TuningSources | None = None
    graphs: dict[str, Graph] = field(default_factory=dict, init=False)
    """The graphs that the jobs planned so far read, by fingerprint."""
    _source_cache: dict[str, tuple[SnapshotImporter, dict[str, SourceHashes], str]] = field(default_factory=dict)

    def plan_jobs(self, datasets: Sequence[RunData], tracks: Sequence[str], tasks: Sequence[Task]) -> list[Job]:
        """Return the jobs of all models on `datasets`, `tracks` and `tasks`, sorted by priority.

        Empty `tracks` selects each dataset's headline track.
        """
        jobs: list[Job] = []
        for data in datasets:
            for notice in data.corpus.notices:
                console.print(f"{data.dataset.name}: {notice}")
            model_names = [
                name
                for name, variants in self.variants.items()
                if any(task.is_supported_by(variants.model_class.tasks) for task in tasks) and self.can_run(name, data)
            ]
            for track in tracks or [data.metadata.headline_track]:
                if track not in ("no-target", *data.corpus.features):
                    console.print(f"Skipped the {track} track on {data.dataset.name}: the data has no target.")
                    continue
                for task in tasks:
                    if not task.build_examples(
                        data.corpus, "test", track, 1, sample_size := data.get_sample_size(self.test_dialogues)
                    ):
                        raise data.make_no_examples_error([task], "test", sample_size)
                    jobs += (job for name in model_names for job in self.iter_jobs(name, data, track, task))
        parent_paths = {parent.path_components for job in jobs for parent in job.parent_records[:1]}
        return [
            replace(job, keeps_checkpoint=self._should_keep_checkpoint(job, parent_paths))
            for job in sorted(jobs, key=_get_job_priority)
        ]

    def _should_keep_checkpoint(self, job: Job, parent_paths: set[tuple[str, ...]]) -> bool:
        """Return whether `job` saves a checkpoint, which can take a gigabyte.

        Without `keep_checkpoints`, only the runs that `bench.load` selects by default and those in `parent_paths` do.
        """
        if job.task.is_interactive:
            return False
        record = job.record
        is_loaded_by_default = record.variant.kind in ("default", "set") and (
            record.seed == self.first_seed or record.card.deterministic
        )
        return self.keep_checkpoints or is_loaded_by_default or record.path_components in parent_paths

    def iter_jobs(self, model_name: str, data: RunData, track: str, task: Task) -> Iterator[Job]:
        """Yield a job for each variant and seed of `model_name`, or none if the model does not support `task`."""
        variants, entry = self.variants[model_name], self.registry.get_entry(model_name)
        if not task.is_supported_by(variants.model_class.tasks):
            return
        if entry.is_plugin and not (variants.tuned.trials or variants.tuned.settings):
            variants = self._inherit_tuning(variants, data.dataset.name, track, task)
        importer, task_hashes, plugin_commit = self.get_model_source(model_name)
        metadata, partner = (
            variants.model_class.build_metadata(task.training_task.name),
            self.partner if task.is_interactive else None,
        )
        hashes, graph = task_hashes[task.name], self._load_graph(model_name, data)
        if graph:
            self.graphs[graph.fingerprint] = graph
        if partner:
            hashes = hashes.model_copy(
                update={"answers": hashes.answers | self.get_model_source(partner.model)[1][task.name].fit}
            )
        parent_model, overrides = describe_derivation(variants.model_class) if entry.is_plugin else ("", [])
        for variant in variants.list_variants(task.name, data.dataset.family):
            if self._find_missing_features(model_name, data, variant.changes):
                continue
            record = RunRecord(
                key="",
                dataset=data.dataset.name,
                track=track,
                task=task.name,
                model=model_name,
                variant=variant,
                variant_description=variants.model_class.ablation_descriptions.get(variant.name, ""),
                seed=1,
                profile=self.profile.name,
                card=metadata,
                data=data.metadata,
                graph=GraphMetadata(name=graph.name, fingerprint=graph.fingerprint) if graph else None,
                train_dialogues=len(subsample_train_split(data.corpus, variant.share).train)
                if variant.share < 1
                else None,
                test_dialogues=data.get_sample_size(self.test_dialogues),
                partner=partner,
                settings=variants.build_settings(variant.changes).model_dump(mode="json"),
                tuning_trials=variants.tuned.trials,
                parent_model=parent_model,
                overrides=overrides,
                source=compute_digest(task_hashes[task.name].fit),
                code=hashes,
                scorer=task.scorer_version,
                commit=provenance.get_package_commit(),
                plugin_commit=plugin_commit,
            )
            for seed in [1] if metadata.deterministic else self._get_seeds(data, task):
                yield Job(
                    assign_run_key(record.model_copy(update={"seed": seed})),
                    entry,
                    importer,
                    self.output_directory,
                    self.device,
                    tensorboard=self.tensorboard,
                    partner=self.registry.get_entry(partner.model) if partner else None,
                )

    def _inherit_tuning(self, variants: VariantRequest, dataset: str, track: str, task: Task) -> VariantRequest:
        """Return `variants` with the tuning of the model that its class derives from, if that has any."""
        sources, model_class = self.tuning_sources, variants.model_class
        if not (
            inherited_tuning := sources
            and sources.find_inherited_tuning(model_class, self.profile.name, dataset, track)
        ):
            return variants
        parent_name, tuning = inherited_tuning
        if tuning.settings:
            assignments = ", ".join(f"{key}={value}" for key, value in tuning.settings.items())
            console.print(f"{model_class.name} on {dataset}, {task.name}: inherits {assignments} from {parent_name}.")
        return replace(variants, tuned=tuning)

    def get_model_source(self, model_name: str) -> tuple[SnapshotImporter, dict[str, SourceHashes], str]:
        """Return the importer, the source hashes by task name and the plugin commit of `model_name`, with caching."""
        if model_name not in self._source_cache:
            importer, task_hashes = snapshot_model_source(entry := self.registry.get_entry(model_name))
            user_files = [
                importer.modules[module].path
                for module in (entry.module, *importer.modules)
                if not is_builtin_module(module)
            ]
            plugin_commit = provenance.get_plugin_commit(user_files) if user_files else ""
            self._source_cache[model_name] = importer, task_hashes, plugin_commit
        return self._source_cache[model_name]

    def _get_seeds(self, data: RunData, task: Task) -> range:
        """Return `seed_count` seeds from `first_seed`. The default count depends on the profile, `data` and `task`."""
        profile = self.profile
        default_count = (
            profile.child_task_seed_count
            if task.parent_task
            else data.dataset.seeds.get(profile.name, profile.seed_count)
        )
        return range(self.first_seed, self.first_seed + (self.seed_count or default_count))

    def _load_graph(self, model_name: str, data: RunData) -> Graph | None:
        """Return the graph that `model_name` reads on `data`, or None if it reads none."""
        try:
            return data.graph if reads_graph(self.registry.get_entry(model_name)) else None
        except DataUnavailableError as error:
            raise DataUnavailableError(f"{model_name} reads a commonsense graph. {error}") from None

    def can_run(self, model_name: str, data: RunData) -> bool:
        """Return whether `data` has the features that any variant of `model_name` requires. Print those it lacks."""
        request = self.variants[model_name]
        missing_by_variant = [
            self._find_missing_features(model_name, data, variant.changes)
            for variant in request.list_variants(request.model_class.tasks[0], data.dataset.family)
        ]
        if missing := max(missing_by_variant, key=len):
            hint = " --graph selects a graph." * ("graph" in missing)
            skipped = model_name if all(missing_by_variant) else f"some variants of {model_name}"
            console.print(
                f"Skipped {skipped} on {data.dataset.name}: the data has no {' and no '.join(missing)}.{hint}"
            )
        return not all(missing_by_variant)

    def _find_missing_features(self, model_name: str, data: RunData, overrides: Mapping[str, Any]) -> list[str]:
        """Return the features that `model_name` requires with the settings `overrides`, and that `data` lacks."""
        features = data.corpus.features | ({"graph"} if self._load_graph(model_name, data) else set())
        required_features = self.variants[model_name].get_required_features(overrides)
        return [feature for feature in required_features if feature not in features]


def _get_job_priority(job: Job) -> tuple[object, ...]:
    """Return the sort key of `job`, with which the most useful results come first.

    The order is: deterministic models; one seed of every model on every dataset; the other seeds; the tasks that have
    a parent task; and then ablations, sweeps and training fractions.
    """
    record = job.record
    is_study = record.variant.kind in ("ablation", "sweep", "share")
    is_secondary = record.track != record.data.headline_track or record.variant.kind == "copy-head"
    task_depth = (job.task.parent_task is not None) + job.task.is_interactive
    return (
        not record.card.deterministic,
        is_study,
        task_depth,
        is_secondary,
        record.seed,
        record.data.dialogues["train"],
    )
