"""Load an output directory and its baselines into result groups, and reject runs that are not comparable."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, combinations
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from bench.data.sampling import contains_sample
from bench.errors import BenchError
from bench.files import write_text
from bench.metrics.storage import load_metric_scores
from bench.report.results.added_metrics import add_metric_columns
from bench.report.results.groups import ResultGroup, VariantResult, find_differing_keys, get_sample_sizes
from bench.runs.storage.record import DatasetMetadata
from bench.runs.storage.run_store import Run, list_run_directories, load_run, load_runs
from bench.tasks import REPLY, TASKS, get_task

BASELINES_FILENAME = "baselines.json"


def load_result_groups(output_directory: Path, baselines: Sequence[Path] = ()) -> list[ResultGroup]:
    """Return the result groups of `output_directory`, extended with the results that only `baselines` have.

    If several directories have a result, the first takes precedence. Each test sample size has a separate group, which
    follows the group of the full split.
    """
    runs = load_runs(output_directory)
    if not runs:
        raise BenchError(f"{output_directory} contains no runs. Pass a directory that `bench run --out` wrote.")
    results_by_directory = [_group_runs_by_variant(runs, from_baseline=False)]
    for baseline in baselines:
        results_by_directory.append(_load_baseline_results(baseline, [*chain(*results_by_directory)]))
    groups = []
    for group_path in sorted({result.path_components[:3] for result in results_by_directory[0]}):
        candidates = [
            [result for result in results if result.path_components[:3] == group_path]
            for results in results_by_directory
        ]
        for sample_size in get_sample_sizes(chain(*candidates)):
            results = _merge_results(candidates, sample_size)
            if any(run.record.test_dialogues == sample_size for result in results for run in result.runs):
                require_same_data(sorted(results, key=lambda result: result.from_baseline))
                groups.append(
                    ResultGroup(group_path[0], group_path[1], get_task(results[0].record.task), tuple(results))
                )
    tasks = list(TASKS.values())
    return sorted(
        add_metric_columns(groups, load_metric_scores([output_directory, *baselines])),
        key=lambda group: (
            group.dataset,
            group.track != group.data.headline_track,
            group.track,
            tasks.index(group.task),
        ),
    )


def find_reply_group(group: ResultGroup, groups: Sequence[ResultGroup]) -> ResultGroup | None:
    """Return the reply task's group with the same data, track and test dialogues as `group`, or None."""
    reply_groups = (
        candidate for candidate in groups if candidate.path_components == (group.dataset, group.track, REPLY.name)
    )
    covering_groups = [
        candidate for candidate in reply_groups if contains_sample(candidate.test_dialogues, group.test_dialogues)
    ]
    if not covering_groups or (smallest_group := covering_groups[-1]).data.fingerprint != group.data.fingerprint:
        return None
    if smallest_group.test_dialogues == group.test_dialogues:
        return smallest_group
    return replace(
        smallest_group,
        results=tuple(
            filter(None, (result.restrict_to_sample(group.test_dialogues) for result in smallest_group.results))
        ),
    )


def require_same_data(results: Sequence[VariantResult]) -> None:
    """Raise `BenchError` unless all runs of `results` have the same data fingerprint and scored dialogues."""
    first_run, *other_runs = (run for result in results for run in result.runs)
    for run in other_runs:
        first_metadata, other_metadata = first_run.record.data, run.record.data
        if first_metadata.fingerprint != other_metadata.fingerprint or not first_run.scores.index.equals(
            run.scores.index
        ):
            differences = [
                _describe_data_difference(name, first_metadata, other_metadata)
                for name in find_differing_keys(first_metadata.parts, other_metadata.parts)
            ]
            raise BenchError(
                f"{first_run.directory} and {run.directory} were made on different data, so they cannot be compared. "
                f"They differ in: {', '.join(differences) or 'the scored dialogues'}. "
                "Repeat one of them on the other's data and profile, or use separate output directories."
            )


def load_baseline_paths(output_directory: Path) -> list[Path]:
    """Return the absolute paths of the baselines in `baselines.json`, or an empty list if the file is missing."""
    path = output_directory / BASELINES_FILENAME
    if not path.exists():
        return []
    try:
        relative_paths = TypeAdapter(list[str]).validate_json(path.read_bytes())
    except ValidationError:
        raise BenchError(f"{path} is not a JSON list of directories. Delete it, and pass --baseline again.") from None
    return [(output_directory / relative_path).resolve() for relative_path in relative_paths]


def save_baseline_paths(output_directory: Path, baselines: Sequence[Path]) -> None:
    """Write `baselines` to `baselines.json`, as paths relative to `output_directory`."""
    relative_paths = [
        Path(os.path.relpath(baseline.resolve(), output_directory.resolve())).as_posix() for baseline in baselines
    ]
    write_text(output_directory / BASELINES_FILENAME, json.dumps(relative_paths, ensure_ascii=False) + "\n")


def _describe_data_difference(component: str, first_metadata: DatasetMetadata, second_metadata: DatasetMetadata) -> str:
    """Return the name of the data `component`, followed by both dialogue counts if they differ."""
    sizes = first_metadata.dialogues.get(component), second_metadata.dialogues.get(component)
    return component if sizes[0] == sizes[1] else f"{component} ({sizes[0]} dialogues against {sizes[1]})"


def _load_baseline_results(baseline: Path, loaded_results: Sequence[VariantResult]) -> list[VariantResult]:
    """Load the results in `baseline` that belong to the groups of `loaded_results`.

    A result that `loaded_results` already has on the full test split is not read.
    """
    run_directories = list_run_directories(baseline)
    if not run_directories:
        raise BenchError(
            f"The baseline {baseline} contains no runs. Pass another --baseline, "
            f"or delete {BASELINES_FILENAME} in the output directory."
        )
    group_paths, complete_paths = (
        {result.path_components[:3] for result in loaded_results},
        {result.path_components for result in loaded_results if None in get_sample_sizes([result])},
    )
    required_directories = [
        run_directory
        for run_directory in run_directories
        if run_directory.parts[-6:-3] in group_paths and run_directory.parts[-6:-1] not in complete_paths
    ]
    return _group_runs_by_variant(map(load_run, required_directories), from_baseline=True)


def _merge_results(
    results_by_directory: Sequence[Sequence[VariantResult]], sample_size: int | None
) -> list[VariantResult]:
    """Return the results that cover the test sample of `sample_size`, each from the first directory that has it."""
    merged: dict[tuple[str, ...], VariantResult] = {}
    for results in results_by_directory:
        new_results = filter(
            None, (result.restrict_to_sample(sample_size) for result in results if result.path_components not in merged)
        )
        # Skip a baseline's non-leaderboard variants if an earlier directory supplies their full model.
        merged |= {
            result.path_components: result
            for result in new_results
            if result.is_leaderboard_entry or (*result.path_components[:4], "default") not in merged
        }
    return [merged[key] for key in sorted(merged)]


def _group_runs_by_variant(runs: Iterable[Run], from_baseline: bool) -> list[VariantResult]:
    """Return one `VariantResult` per variant in `runs`, after validating each run's path and configuration."""
    runs_by_variant = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.record.seed):
        if run.directory.parts[-6:] != run.record.path_components:
            raise BenchError(
                f"{run.directory} contains the run {'/'.join(run.record.path_components)}. Move it to that path, "
                "or delete it."
            )
        runs_by_variant[run.record.path_components[:-1]].append(run)
    for seed_runs in runs_by_variant.values():
        for first, second in combinations(seed_runs, 2):
            _require_same_configuration(first, second)
    return [VariantResult(tuple(seed_runs), from_baseline) for seed_runs in runs_by_variant.values()]


def _require_same_configuration(first: Run, second: Run) -> None:
    """Raise `BenchError` unless `first` and `second` have the same settings, profile, source, weights and inputs."""
    differences = find_differing_keys(first.record.hyperparameters, second.record.hyperparameters)
    differences += find_differing_keys(
        *(run.record.model_dump(include={"profile", "source", "weights"}) for run in (first, second))
    )
    if first.record.graph and second.record.graph and first.record.graph_fingerprint != second.record.graph_fingerprint:
        differences.append("graph")
    # Compare only the inputs that both runs read, since the set of input files may vary by seed.
    differences += [
        name for name, checksum in first.record.inputs.items() if second.record.inputs.get(name, checksum) != checksum
    ]
    if differences:
        raise BenchError(
            f"{first.directory} and {second.directory.name} differ in {', '.join(differences)}, so they are not seeds "
            "of one model. Repeat the command that created them, or delete the older run's directory."
        )
