"""`bench tune`: the same number of Optuna trials for every model, scored on the validation split."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
from pydantic import TypeAdapter, ValidationError

from bench.arguments import Fields, Names, parse_fields, parse_names, require_positive_options
from bench.console import console
from bench.data.dataset import DataFolder
from bench.data.frames import DatasetSource
from bench.errors import BenchError, make_unknown_name_error
from bench.files import write_text
from bench.fingerprint import compute_digest
from bench.generated_files import GeneratedFiles
from bench.registry import Registry
from bench.runs.caching.input_state import find_changed_inputs
from bench.runs.execution.devices import get_default_profile, resolve_device
from bench.runs.execution.scheduler import run_jobs
from bench.runs.execution.trials import TrialResult, get_trial_directory
from bench.runs.execution.worker_pool import start_workers
from bench.runs.planning.graphs import resolve_graphs
from bench.runs.planning.job import Job, assign_run_key
from bench.runs.planning.model_classes import Models, resolve_model_classes
from bench.runs.planning.planner import Planner, select_datasets, select_models
from bench.runs.planning.run_data import share_with_workers
from bench.runs.planning.variants import TuningResult, TuningResultFile, VariantRequest
from bench.runs.storage.output_directory import lock_output_directory
from bench.settings import get_profile
from bench.tasks import get_task
from bench.tuning.sampler import SearchSpace, Trial, propose_settings

TUNED_FILE_NAME = "tuned.json"
_TRIAL_LIST_ADAPTER = TypeAdapter(list[Trial])


@dataclass
class Search:
    """The hyperparameter search of one model. Each trial is saved when it finishes."""

    job: Job
    space: SearchSpace
    prune: bool = False

    def __post_init__(self) -> None:
        """Load the stored trials. Discard them if none succeeded or if any of their inputs has changed."""
        try:
            self.trials = _TRIAL_LIST_ADAPTER.validate_json(self.trials_path.read_bytes())
        except (FileNotFoundError, ValidationError):
            self.trials = []
        if not self.get_successful_trials() or any(
            find_changed_inputs(trial.inputs, self.job.plugin_directory) for trial in self.trials
        ):
            self.trials = []

    @property
    def trials_path(self) -> Path:
        """The JSON file of the trials. Its name hashes all that determines their results."""
        record = self.job.record
        digest = compute_digest(
            [record.key, record.scorer, self.job.task.tuning_metrics, repr(sorted(self.space.items())), self.prune]
        )
        return self.job.output_directory / "trials" / f"{record.model}-{digest}.json"

    def get_successful_trials(self, max_trials: int | None = None) -> list[Trial]:
        """Return the trials that have a score, among the first `max_trials` (default: all)."""
        return [trial for trial in self.trials[:max_trials] if trial.score is not None]

    def build_next_job(self) -> Job:
        """Return the job of the next trial. The first trial uses the default settings."""
        return self._build_job(propose_settings(self.space, self.trials) if self.trials else {})

    def _build_job(self, overrides: Mapping[str, object]) -> Job:
        record = self.job.record
        return replace(
            self.job,
            record=assign_run_key(record.model_copy(update={"settings": record.settings | dict(overrides)})),
            earlier_curves=tuple(trial.curve for trial in self.get_successful_trials() if self.prune),
        )

    def record_trial(self, job: Job, result: TrialResult | None) -> None:
        """Append and save the trial of `job`, and delete the training state of all trials but the best.

        `result` is None if the job failed.
        """
        result = result or TrialResult([], {})
        settings = {key: job.record.settings[key] for key in self.space}
        self.trials.append(Trial(settings=settings, score=result.score, curve=result.curve, inputs=result.inputs))
        if result.curve and result.score is None:
            console.print(f"{job.label}: pruned after epoch {len(result.curve)}, with {settings}")
        ranked_trials = sorted(self.get_successful_trials(), key=lambda trial: -(trial.score or 0))
        for trial in ranked_trials[1:]:
            if trial.settings != ranked_trials[0].settings:
                directory = get_trial_directory(job.output_directory, self._build_job(trial.settings))
                shutil.rmtree(directory, ignore_errors=True)
        write_text(self.trials_path, _TRIAL_LIST_ADAPTER.dump_json(self.trials, indent=1).decode())


def tune(
    models: Models = None,
    dataset: DatasetSource | None = None,
    *,
    graph: Names = None,
    track: str | None = None,
    trials: int = 20,
    only: Names = None,
    prune: bool = False,
    profile: str | None = None,
    plugins: Names = None,
    speaker: str | None = None,
    fields: Fields = None,
    device: str | None = None,
    jobs: int | None = None,
    out: str | Path | None = None,
    data_dir: str | Path | None = None,
    offline: bool = False,
) -> pd.DataFrame:
    """Search each model's settings on the validation split, and write the best to `tuned.json` for `run(tuned=...)`.

    Args:
        models: Model names or `Model` classes. Defaults to the plugins' models, or else those that `run` defaults to.
        dataset: A dataset name, path or frame. Defaults to the profile's first dataset.
        graph: Commonsense graph names or edge list paths, one per language. Defaults to the dataset's graph.
        track: `target` or `no-target`. Defaults to the dataset's headline track.
        trials: The number of trials per model. The first trial uses the default settings.
        only: The names of the settings to search. Defaults to all keys of each model's `search`.
        prune: Whether to stop a trial whose best validation score is below the median of the completed trials at the
            same epoch, from the second epoch on.
        profile: `quick`, `cpu` or `paper`. Defaults to `paper` with a GPU, and `quick` without.
        plugins: Python files that define additional models or datasets.
        speaker: In a user dataset, the only speaker whose turns are scored.
        fields: `--field`: in a user dataset, the path of each field, as a mapping or as `NAME=PATH` strings.
        device: `cpu`, `cuda` (all GPUs) or `cuda:N`. Defaults to `cuda` if it is available.
        jobs: The number of concurrent runs. Defaults to the core count, up to 8 per device, as memory allows.
        out: The output directory. Defaults to `results/<profile>-tuning`.
        data_dir: The data directory. Defaults to `BENCH_DATA`, or else the user's data directory.
        offline: Whether to forbid dataset downloads.

    Returns:
        A row per tuned model, with the columns `model`, `trials`, `default` and `best` (validation scores), and
        `settings` (those of the best trial).

    Raises:
        BenchError: If an argument is invalid, or if every trial of a model failed.
    """
    require_positive_options(trials=trials, jobs=jobs)
    device = resolve_device(device)
    selected_profile = get_profile(profile or get_default_profile(device))
    output_directory = Path(out or Path("results", f"{selected_profile.name}-tuning")).expanduser().resolve()
    requested_models, class_plugins = resolve_model_classes(models, output_directory)
    registry = Registry([*parse_names(plugins), *class_plugins])
    variants_by_model = {
        name: VariantRequest(registry.load_model_class(name), selected_profile.name)
        for name in select_models(registry, requested_models, False)
    }
    for key in set(parse_names(only)) - (
        searchable_keys := {key for variants in variants_by_model.values() for key in variants.model_class.search}
    ):
        raise make_unknown_name_error("searched setting", key, searchable_keys)
    requested_graphs = resolve_graphs(parse_names(graph))
    data = select_datasets(
        registry,
        parse_names([dataset] if dataset else []),
        DataFolder.find(data_dir, offline),
        selected_profile,
        speaker,
        parse_fields(fields),
    )[0]
    data = replace(data, requested_graphs=requested_graphs)
    planner, searches = (
        Planner(registry, variants_by_model, selected_profile, output_directory, device, seed_count=1),
        {},
    )
    for name in filter(lambda name: planner.can_run(name, data), variants_by_model):
        model_class = variants_by_model[name].model_class
        if space := {key: domain for key, domain in model_class.search.items() if not only or key in parse_names(only)}:
            job = next(planner.iter_jobs(name, data, data.resolve_track(track), get_task(model_class.tasks[0])))
            searches[name] = Search(job, space, prune)
        else:
            console.print(f"Skipped {name}: it declares nothing to search.")
    with (
        lock_output_directory(output_directory),
        share_with_workers([data], planner.graphs.values(), output_directory),
        start_workers(device, jobs) as workers,
    ):
        while pending_searches := [search for search in searches.values() if len(search.trials) < trials]:
            console.print(f"Trial {min(len(search.trials) for search in pending_searches) + 1} of {trials}")
            for outcome in run_jobs(
                workers, "evaluate_trial", [search.build_next_job() for search in pending_searches]
            ):
                searches[outcome.job.record.model].record_trial(outcome.job, outcome.result)
        return _write_best_settings(searches, trials, selected_profile.name, output_directory / TUNED_FILE_NAME)


def _write_best_settings(searches: Mapping[str, Search], max_trials: int, profile: str, path: Path) -> pd.DataFrame:
    """Write each search's best settings to `path`, and return the summary frame of `tune`.

    The existing entries of other models in `path` are preserved.
    """
    tuned_file, rows = (
        TuningResultFile.from_file(path, profile) if path.exists() else TuningResultFile(profile=profile),
        [],
    )
    for name, search in searches.items():
        if successful_trials := search.get_successful_trials(max_trials):
            best_trial = max(successful_trials, key=lambda trial: trial.score or 0)
            tuned_file.models[name] = TuningResult(trials=max_trials, settings=best_trial.settings)
            rows.append((name, max_trials, search.trials[0].score, best_trial.score, best_trial.settings))
    GeneratedFiles(path.parent).write_files({path.name: tuned_file.model_dump_json(indent=1) + "\n"})
    console.print(f"To use these settings, give run: --profile {profile} --tuned {path}")
    if failed_models := [name for name, search in searches.items() if not search.get_successful_trials(max_trials)]:
        raise BenchError(f"Every trial failed for {', '.join(failed_models)}.")
    return pd.DataFrame(rows, columns=["model", "trials", "default", "best", "settings"])
