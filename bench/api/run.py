"""`bench run`: train and score the runs that an output directory lacks, then write its tables."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bench.api.experiment_config import add_config_support, record_step
from bench.api.report import add_metrics_and_report
from bench.arguments import (
    Fields,
    Names,
    parse_choices,
    parse_fields,
    parse_names,
    parse_train_fractions,
    require_positive_options,
)
from bench.console import console
from bench.data.dataset import DataFolder
from bench.data.examples import TRACKS
from bench.data.frames import DatasetSources
from bench.errors import BenchError
from bench.metrics.request import MetricRequest, Metrics
from bench.metrics.selection import split_metric_settings
from bench.registry import Registry, load_builtin_datasets
from bench.report.results.example_store import write_example_store
from bench.report.results.loader import load_baseline_paths
from bench.report.writer import Results, write_tables
from bench.runs.caching.pending_jobs import Schedule
from bench.runs.caching.unplanned_runs import mark_stale_runs
from bench.runs.execution.cost_estimate import print_request_counts
from bench.runs.execution.devices import get_default_profile, resolve_device
from bench.runs.execution.runner import execute_jobs, profile_jobs, select_long_jobs
from bench.runs.execution.scheduler import JobOutcome
from bench.runs.execution.trials import continue_from_trials
from bench.runs.execution.worker_pool import start_workers
from bench.runs.planning.graphs import resolve_graphs
from bench.runs.planning.inherited_tuning import TuningSources
from bench.runs.planning.model_classes import Models, resolve_model_classes
from bench.runs.planning.partner_config import resolve_partner
from bench.runs.planning.planner import Planner, limit_ablations_to_smallest_dataset, select_datasets, select_models
from bench.runs.planning.run_data import share_with_workers
from bench.runs.planning.variants import TuningResult, TuningResultFile, VariantRequest, group_overrides_by_model
from bench.runs.storage.output_directory import (
    lock_output_directory,
    remove_failure_logs,
    validate_baselines,
    validate_comparability,
)
from bench.runs.storage.run_store import list_run_directories, try_load_record
from bench.runs.tracking.tensorboard import import_summary_writer, write_curve
from bench.settings import get_profile
from bench.tasks import TASKS


class RunsFailedError(BenchError):
    """At least one run failed. The successful runs are stored, and the attribute `results` contains their tables."""

    def __init__(self, failures: Sequence[JobOutcome], results: Results) -> None:
        lines = [f"  {failure.job.label}: {failure.error}" for failure in failures]
        super().__init__("\n".join([f"{len(failures)} of the runs failed. Repeat the command to retry them.", *lines]))
        self.results = results


@add_config_support
def run(
    models: Models = None,
    datasets: DatasetSources = None,
    *,
    config: str | Path | None = None,
    graph: Names = None,
    tracks: Names = None,
    tasks: Names = "topic",
    metrics: Metrics = None,
    profile: str | None = None,
    seeds: int | None = None,
    first_seed: int = 1,
    ablations: bool = False,
    sweeps: bool = False,
    copy_head: bool = False,
    train_share: str | float | Sequence[float] | None = None,
    test_dialogues: int | None = None,
    partner: str | None = None,
    everything: bool = False,
    changes: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    tuned: str | Path | None = None,
    plugins: Names = None,
    baselines: Names = None,
    speaker: str | None = None,
    fields: Fields = None,
    rerun: bool = False,
    keep_stored: bool = False,
    keep_checkpoints: bool = False,
    dry_run: bool = False,
    device: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    out: str | Path | None = None,
    data_dir: str | Path | None = None,
    offline: bool = False,
    cases: bool = True,
    tensorboard: bool = False,
) -> Results:
    """Train and score the requested runs that are missing or stale in `out`, then write the tables and the report.

    The arguments are the options of `python -m bench run`. An argument that takes several names accepts a sequence or
    a comma-separated string.

    Args:
        models: Model names or `Model` classes, which may come from a notebook cell. Defaults to the plugins' models, or
            else the groups `main` and `ours`. The trivial baselines are always added.
        datasets: Dataset names, paths, DataFrames or Hugging Face datasets. A mapping gives frames their split names or
            their dataset names. Defaults to the profile's datasets.
        config: A TOML file of these options, which explicit arguments override. Each `[[run]]` table is one call, and
            the result of the last is returned.
        graph: Commonsense graph names or edge list paths, one per language. Defaults to the dataset's graph.
        tracks: `target`, `no-target` or both. Defaults to each dataset's headline track.
        tasks: Any of `topic`, `reply` and `self-play`.
        metrics: Additional metrics, as names or `Metric` classes. They are computed for the baselines' rows too.
        profile: `quick`, `cpu` or `paper`. Defaults to `paper` with a GPU, and `quick` without.
        seeds: The number of seeds. Defaults to the profile's number for the dataset and task.
        first_seed: The first of the consecutive seeds.
        ablations: Whether to add the ablations that each model declares.
        sweeps: Whether to add the sweeps that each model declares.
        copy_head: Whether to add the `copy-head` variant of each model that supports it.
        train_share: Fractions of the training dialogues, in (0, 1]. Each adds a variant that trains on that fraction.
        test_dialogues: The size of a fixed sample of the test dialogues. Defaults to all dialogues.
        partner: The API-served language model that simulates the user in self-play. Defaults to a retrieval model.
        everything: `--all`: whether to add both tracks, the sweeps, the copy head and, without `models`, the group
            `other`.
        changes: `--set`: setting overrides by `MODEL.KEY`, such as `{"sgta.width": 64}`. The resulting variant
            replaces the model's default. A metric's settings have the same form.
        sweep: Values by `MODEL.KEY`. Each value is run as a variant.
        tuned: The `tuned.json` that `tune` wrote. Its settings become the defaults.
        plugins: Python files that define additional models, datasets or metrics.
        baselines: Other output directories whose runs are included. Defaults to those recorded in `out`.
        speaker: In a user dataset, the only speaker whose turns are scored.
        fields: `--field`: in a user dataset, the path of each field, as a mapping or as `NAME=PATH` strings.
        rerun: Whether to retrain runs that are already stored.
        keep_stored: Whether to reuse stored runs even if topicbench's source code has changed.
        keep_checkpoints: Whether to retain the checkpoint of every run.
        dry_run: Whether to only print the plan with its estimated time and disk space.
        device: `cpu`, `cuda` (all GPUs) or `cuda:N`. Defaults to `cuda` if it is available.
        jobs: The number of concurrent runs. Defaults to the core count, up to 8 per device, as memory allows.
        scheduler: The address of a Dask scheduler that executes the runs.
        out: The output directory. Defaults to `results/<profile>`.
        data_dir: The data directory. Defaults to `BENCH_DATA`, or else the user's data directory.
        offline: Whether to forbid dataset downloads.
        cases: Whether the report includes example turns, which contain dataset text.
        tensorboard: Whether to write learning curves for TensorBoard.

    Returns:
        The results of all runs in `out`, with the frames `scores`, `significance` and `reliance`. They are empty for a
        dry run.

    Raises:
        BenchError: If an argument is invalid or a run fails. After a failed run, its attribute `results` contains the
            results of the other runs.
    """
    options = dict(locals())
    if tensorboard:
        import_summary_writer()
    if rerun and keep_stored:
        raise BenchError("--rerun replaces the stored runs, and --keep-stored keeps them. Pass only one of the two.")
    require_positive_options(seeds=seeds, first_seed=first_seed, jobs=jobs, test_dialogues=test_dialogues)
    requested_tasks = [TASKS[name] for name in parse_choices("task", tasks, list(TASKS))]
    selected_tasks = [
        task
        for task in TASKS.values()
        if any(task in (requested, requested.training_task) for requested in requested_tasks)
    ]
    selected_tracks = parse_choices("track", tracks, TRACKS) or (TRACKS if everything else ())
    device = resolve_device(device, remote=scheduler is not None)
    selected_profile = get_profile(profile or get_default_profile(device))
    profile = selected_profile.name
    output_directory = Path(out or Path("results", profile)).expanduser().resolve()
    requested_baselines = [Path(baseline) for baseline in parse_names(baselines)]
    validate_baselines(effective_baselines := requested_baselines or load_baseline_paths(output_directory))

    requested_models, class_plugins = resolve_model_classes(models, output_directory)
    registry = Registry(plugins := [*parse_names(plugins), *class_plugins])
    data_directory, (metric_changes, changes) = DataFolder.find(data_dir, offline), split_metric_settings(changes)
    metric_request = MetricRequest(
        metrics, [output_directory, *effective_baselines], registry, metric_changes, data_directory
    )
    model_names = select_models(registry, requested_models, everything)
    model_classes = {
        name: registry.load_model_class(name) for name in [*model_names, *registry.list_models_in_groups("trivial")]
    }
    for name in map(str.lower, requested_models):
        if not any(task.is_supported_by(supported_tasks := model_classes[name].tasks) for task in selected_tasks):
            suggested_tasks = ",".join([*(task.name for task in requested_tasks), supported_tasks[0]])
            raise BenchError(f"{name} supports only the {supported_tasks[0]} task. Add --tasks {suggested_tasks}.")
    partner_config, changes = resolve_partner(registry, partner, changes or {}, profile, selected_tasks)
    tuned_by_model = TuningResultFile.from_file(Path(tuned), profile).models if tuned else {}
    overrides_by_model, sweeps_by_model = (
        group_overrides_by_model(changes, {name: model_classes[name] for name in model_names}),
        group_overrides_by_model(sweep or {}, model_classes),
    )
    variant_options = ablations, sweeps or everything, copy_head or everything, parse_train_fractions(train_share)
    variants_by_model = {
        name: VariantRequest(
            model_class,
            profile,
            tuned_by_model.get(name, TuningResult()),
            overrides_by_model[name],
            sweeps_by_model[name],
            *variant_options,
        )
        for name, model_class in model_classes.items()
    }
    for variants in variants_by_model.values():
        variants.validate_settings()  # Validate the settings before any data is downloaded.
    requested_graphs = resolve_graphs(parse_names(graph))

    run_datasets = select_datasets(
        registry,
        requested_datasets := parse_names(datasets),
        data_directory,
        selected_profile,
        speaker,
        parse_fields(fields),
    )
    run_datasets = [replace(data, requested_graphs=requested_graphs) for data in run_datasets]
    planner = Planner(
        registry,
        variants_by_model,
        selected_profile,
        output_directory,
        device,
        seeds,
        first_seed,
        keep_checkpoints,
        tensorboard,
        test_dialogues,
        partner_config,
        TuningSources(tuned_by_model, output_directory, effective_baselines, model_names),
    )
    if not (planned_jobs := planner.plan_jobs(run_datasets, selected_tracks, selected_tasks)):
        raise BenchError("Every requested run was skipped. Change --models, --datasets, --tracks or --tasks.")
    if selected_profile.preview_sizes and not requested_datasets:
        planned_jobs = limit_ablations_to_smallest_dataset(planned_jobs, run_datasets)
    corpora, failures = {data.dataset.name: data.corpus for data in run_datasets}, list[JobOutcome]()
    with lock_output_directory(output_directory), ExitStack() as stack:
        validate_comparability(output_directory, effective_baselines, [job.record for job in planned_jobs])
        schedule = Schedule.from_plan(planned_jobs, keep_stored, rerun)
        schedule.print_summary()
        print_request_counts(schedule.jobs, corpora)
        if worker_jobs := select_long_jobs(schedule.jobs) if dry_run else schedule.jobs:
            remove_failure_logs(output_directory)
            stack.enter_context(share_with_workers(run_datasets, planner.graphs.values(), output_directory))
            workers = stack.enter_context(start_workers(device, jobs, scheduler))
            estimates, failures = profile_jobs(workers, schedule.jobs, corpora, force=dry_run)
        if dry_run:
            results = Results([])
        else:
            schedule.prepare_output_directory()
            if tuned and not rerun:
                continue_from_trials(schedule.jobs, Path(tuned).parent)
            mark_stale_runs(planner, planned_jobs, keep_stored)
            options |= {"models": requested_models, "plugins": plugins, "datasets": requested_datasets or list(corpora)}
            options["metrics"] = [name for name in parse_names(metrics) if isinstance(name, str)]
            record_step(output_directory, options | {"profile": profile}, run)
            if worker_jobs:
                runnable_jobs = [job for job in schedule.jobs if job not in {failure.job for failure in failures}]
                failures += execute_jobs(
                    workers, runnable_jobs, estimates, partial(write_tables, output_directory, requested_baselines)
                )
            stack.close()
            for record in filter(None, (try_load_record(job.run_directory) for job in planned_jobs if tensorboard)):
                write_curve(output_directory, record)
            for dataset, track in {(job.record.dataset, job.record.track) for job in planned_jobs if cases}:
                write_example_store(output_directory, dataset, track, corpora[dataset])
            metric_request.corpus_finder.corpora += corpora.values()
            results = (
                add_metrics_and_report(metric_request, output_directory, requested_baselines, cases)
                if list_run_directories(output_directory)
                else Results([])
            )
    if failures:
        raise RunsFailedError(failures, results)
    if not dry_run:
        console.print(f"The tables and report.html are in {output_directory}")
    if selected_profile.preview_sizes and not dry_run:
        full_datasets = ",".join(dataset.name for dataset in load_builtin_datasets() if "paper" in dataset.seeds)
        console.print(
            f"This was a preview. For results on the full data, add: --profile cpu --datasets {full_datasets}"
        )
    return results
