"""Check an output directory for regressions against a baseline, and verify the tables of both against their runs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from bench.arguments import Names, parse_choices, parse_names
from bench.data.dataset import DataFolder
from bench.errors import BenchError, make_unknown_name_error
from bench.metrics.request import MetricRequest, Metrics
from bench.registry import Registry
from bench.report.builder import compute_results
from bench.report.regression.table_consistency import has_other_layout, iter_table_mismatches
from bench.report.regression.tolerance import (
    ABSOLUTE_TOLERANCE,
    PERPLEXITY_FACTOR,
    RELATIVE_TOLERANCE,
    MetricDelta,
    compute_metric_delta,
    get_seeds,
)
from bench.report.results.added_metrics import add_result_columns
from bench.report.results.groups import VariantResult, format_name_suffix, get_sample_sizes
from bench.report.results.loader import load_baseline_paths, require_same_data
from bench.runs.storage.predictions import format_count_with_examples
from bench.scoring.metrics import METRICS, MetricSpec
from bench.tasks import TASKS

PASSED, REGRESSED, NOT_COMPARABLE = 0, 1, 2

ResultsByPath = dict[tuple[str, ...], VariantResult]


@dataclass(frozen=True)
class CheckResult:
    """The result of `bench.check`.

    Attributes:
        code: The exit code: 0 if the check passed, 1 for a regression or a table that does not match its runs, and 2 if
            the directories cannot be compared.
        messages: The problems or a summary, followed by any remarks.
    """

    code: int
    messages: list[str]


def check(
    out: str | Path,
    baseline: str | Path,
    models: Names = None,
    max_drop: float | None = None,
    *,
    fail_on_rise: bool = False,
    same_seeds: Names = None,
    metrics: Metrics = None,
    changes: Mapping[str, Any] | None = None,
    plugins: Names = None,
    data_dir: str | Path | None = None,
    offline: bool = False,
) -> CheckResult:
    """Check the results in `out` for regressions against `baseline`, and the tables of both against their runs.

    Args:
        out: Output directory to check.
        baseline: Output directory with the expected results.
        models: Models to check, on the datasets, tracks and tasks that `out` has. Defaults to every result in
            `baseline`.
        max_drop: Fixed tolerance that replaces the default, noise-dependent tolerance.
        fail_on_rise: Whether an improvement beyond the tolerance also fails the check.
        same_seeds: Tasks on which each result is compared with the baseline's runs of the same seeds, with no tolerance
            for seed noise.
        metrics: Additional metrics to compute for both directories and to check. Those that are stored in `baseline`,
            and those of `plugins`, are always checked.
        changes: `--set`: the settings of the metrics, such as `{"llm-judge.model": "NAME"}`.
        plugins: Python files that define additional metrics or datasets.
        data_dir: The data directory. Defaults to `BENCH_DATA`, or else the user's data directory.
        offline: Whether to forbid dataset downloads.

    Returns:
        A result with the exit `code` (0: passed, 1: failed, 2: not comparable) and the `messages` that explain it.
    """
    if max_drop is not None and not 0 <= max_drop < math.inf:
        return CheckResult(NOT_COMPARABLE, [f"--max-drop is {max_drop}. Use a finite tolerance >= 0, such as 0.03."])
    problems: list[str] = []
    try:
        same_seed_tasks = parse_choices("task", same_seeds, list(TASKS))
        current_results = _load_verified_results(Path(out), problems)
        baseline_results = (
            current_results if Path(baseline) == Path(out) else _load_verified_results(Path(baseline), problems)
        )
        registry, data_directory = Registry(parse_names(plugins)), DataFolder.find(data_dir, offline)
        request = MetricRequest(metrics, [Path(baseline), Path(out)], registry, changes, data_directory)
        current_results, baseline_results = _add_metrics(request, current_results, baseline_results)
        expected_results = (
            baseline_results
            if models is None
            else _select_expected_results(current_results, baseline_results, parse_names(models))
        )
        result_pairs = [
            (current_results[path], result) for path, result in expected_results.items() if path in current_results
        ]
        for new_result, old_result in result_pairs:
            _require_comparable_results(new_result, old_result)
        result_pairs = [
            (
                new_result,
                _select_matching_seeds(new_result, old_result)
                if new_result.record.task in same_seed_tasks
                else old_result,
            )
            for new_result, old_result in result_pairs
        ]
        result_pairs = [
            pair
            for new_result, old_result in result_pairs
            for pair in _iter_common_sample_pairs(new_result, old_result)
        ]
    except BenchError as error:
        return CheckResult(NOT_COMPARABLE, [str(error), *problems])
    problems += [
        f"{'/'.join(path)}: the row is missing from {out}." for path in expected_results if path not in current_results
    ]
    comparisons = [
        (new_result, old_result, metric)
        for new_result, old_result in result_pairs
        for metric in old_result.samples
        if _is_checked_metric(new_result, old_result.specs[metric])
    ]

    @cache
    def get_peer_results(path: tuple[str, ...], sample_size: int | None) -> list[VariantResult]:
        """Return the baseline results of the group at `path`, restricted to the test sample of `sample_size`."""
        return [
            *filter(
                None,
                (
                    result.restrict_to_sample(sample_size)
                    for result in baseline_results.values()
                    if result.path_components[:3] == path
                ),
            )
        ]

    improvements: list[str] = []
    for new_result, old_result, metric in comparisons:
        location = f"{'/'.join(old_result.path_components)}{format_name_suffix(old_result.test_dialogues)}, {metric}"
        if metric not in new_result.samples:
            hint = (
                ""
                if metric in METRICS
                else " It is not stored, or has other code or settings. Pass its --plugin or --set."
            )
            problems.append(f"{location}: the figure is missing.{hint}")
            continue
        peer_results = get_peer_results(old_result.path_components[:3], old_result.test_dialogues)
        if (
            delta := compute_metric_delta(
                new_result, old_result, metric, peer_results, max_drop, new_result.record.task in same_seed_tasks
            )
        ).exceeds_tolerance:
            (problems if delta.is_worse else improvements).append(
                f"{location}: {_format_delta(delta, new_result.get_metric_value(metric), old_result.specs[metric])}"
            )
    if not {path[:3] for path in current_results} & {path[:3] for path in expected_results} or not (
        comparisons or problems
    ):
        return CheckResult(NOT_COMPARABLE, [f"{out} and {baseline} have nothing to compare.", *problems])
    remarks = _build_remarks([Path(out), Path(baseline)], result_pairs)
    if improvements and fail_on_rise:
        problems += [*improvements, "A gain may be a leak. If it is intended, make these runs the baseline."]
    elif improvements:
        remarks.append(f"{len(improvements)} figure(s) improved by more than the tolerance. --fail-on-rise names them.")
    if problems:
        return CheckResult(REGRESSED, [*dict.fromkeys(problems), *remarks])
    result_count, has_turns = (
        len({new_result.path_components for new_result, _ in result_pairs}),
        any(old_result.specs[name].is_success_length for _, old_result, name in comparisons),
    )
    summary = (
        f"Passed: {len(comparisons)} figures of {result_count} rows are within tolerance "
        f"({_format_tolerance(max_drop, has_turns)})."
    )
    return CheckResult(PASSED, [summary, *remarks])


def _load_verified_results(directory: Path, problems: list[str]) -> ResultsByPath:
    """Return the results stored in `directory`, and append its table mismatches to `problems`.

    Results from the directory's baselines are excluded, so that they cannot mask a missing result.
    """
    results = compute_results(directory, load_baseline_paths(directory))
    problems += [
        f"{problem} `bench report` writes the tables again." for problem in iter_table_mismatches(directory, results)
    ]
    return {
        result.path_components: result.unrestricted_result
        for section in results.sections
        for result in section.group.results
        if not result.from_baseline
    }


def _add_metrics(request: MetricRequest, current: ResultsByPath, baseline: ResultsByPath) -> list[ResultsByPath]:
    """Return both mappings with the metrics of `request`. A stored metric has the baseline's version in both."""
    request.include_builtin_metrics(name for result in baseline.values() for name in result.specs)
    group_paths = {path[:3] for path in current} & {path[:3] for path in baseline}
    results = (result for mapping in (current, baseline) for path, result in mapping.items() if path[:3] in group_paths)
    scores = request.evaluate_runs([run for result in results for run in result.runs])
    return [
        {path: add_result_columns(result, scores) for path, result in mapping.items()}
        for mapping in (current, baseline)
    ]


def _iter_common_sample_pairs(
    new_result: VariantResult, old_result: VariantResult
) -> Iterator[tuple[VariantResult, VariantResult]]:
    """Yield both results restricted to each test sample size that a seed of either used and that both cover."""
    for sample_size in get_sample_sizes([new_result, old_result]):
        if (new_restricted := new_result.restrict_to_sample(sample_size)) and (
            old_restricted := old_result.restrict_to_sample(sample_size)
        ):
            require_same_data([new_restricted, old_restricted])
            yield new_restricted, old_restricted


def _is_checked_metric(new_result: VariantResult, metric: MetricSpec) -> bool:
    """Return whether `metric` is a ranked metric that `new_result` has or is required to have.

    A subsampled result has no distinct-n, and a result without successes has no turns. Neither counts as missing.
    """
    may_be_undefined = metric.is_success_length or (metric.weight is None and new_result.is_subsampled)
    return metric.ranked and (metric.name in new_result.samples or not may_be_undefined)


def _build_remarks(
    directories: Sequence[Path], result_pairs: Sequence[tuple[VariantResult, VariantResult]]
) -> list[str]:
    """Return remarks on other table layouts, test samples and scorer versions that affect the comparison."""
    remarks = [
        f"The tables in {directory} have another release's layout, so only their figures were verified."
        for directory in dict.fromkeys(directories)
        if has_other_layout(directory)
    ]
    for sample_size in sorted(
        {new_result.test_dialogues for new_result, _ in result_pairs if new_result.test_dialogues}
    ):
        result_list = format_count_with_examples(
            [
                "/".join(new_result.path_components)
                for new_result, _ in result_pairs
                if new_result.test_dialogues == sample_size
            ],
            "row",
        )
        remarks.append(
            f"Compared on the {sample_size:,} sampled test dialogues common to both directories, in {result_list}"
        )
    if cross_scorer_pairs := [
        (new_result, old_result)
        for new_result, old_result in result_pairs
        if new_result.scorer_version != old_result.scorer_version
    ]:
        versions = " and ".join(
            sorted(
                {
                    f"{new_result.scorer_version} against the baseline's {old_result.scorer_version}"
                    for new_result, old_result in cross_scorer_pairs
                }
            )
        )
        result_list = format_count_with_examples(
            ["/".join(new_result.path_components) for new_result, _ in cross_scorer_pairs], "row"
        )
        remarks.append(f"Compared across scorers ({versions}), which can itself move figures, in {result_list}")
    return remarks


def _select_expected_results(
    current_results: ResultsByPath, baseline_results: ResultsByPath, models: Sequence[str]
) -> ResultsByPath:
    """Return the `baseline_results` of `models` that `current_results` must contain.

    A partial rerun need not repeat every track, task and variant, but it must include each of `models`.
    """
    group_paths = {path[:3] for path in current_results}
    selected_results: ResultsByPath = {}
    for model in models:
        results = {
            path: result for path, result in baseline_results.items() if result.record.model.lower() == model.lower()
        }
        if not results:
            raise make_unknown_name_error(
                "baseline model", model, {result.record.model for result in baseline_results.values()}
            )
        expected_paths = [
            path for path in results if path in current_results or (path[:3] in group_paths and path[-1] == "default")
        ]
        selected_results |= {path: results[path] for path in expected_paths} or results
    return selected_results


def _require_comparable_results(new_result: VariantResult, old_result: VariantResult) -> None:
    """Raise `BenchError` unless `new_result` and `old_result` have the same data, profile and graph."""
    require_same_data([new_result, old_result])
    if new_result.record.profile != old_result.record.profile:
        raise BenchError(
            f"{'/'.join(new_result.path_components)} has the {new_result.record.profile} profile, "
            f"and the baseline has {old_result.record.profile}. "
            f"Run it with --profile {old_result.record.profile}."
        )
    graph, baseline_graph = new_result.record.graph, old_result.record.graph
    if graph and baseline_graph and graph.name and graph.fingerprint != baseline_graph.fingerprint:
        raise BenchError(
            f"{'/'.join(new_result.path_components)} read the graph {graph.name} ({graph.fingerprint}), "
            f"and the baseline read {baseline_graph.name or 'another'} ({baseline_graph.fingerprint}). "
            "Run it with the baseline's --graph."
        )


def _select_matching_seeds(new_result: VariantResult, old_result: VariantResult) -> VariantResult:
    """Return `old_result` with only the seeds of `new_result`, or unchanged if its model is deterministic."""
    if old_result.record.card.deterministic:
        return old_result
    if missing_seeds := sorted({*get_seeds(new_result)} - {*get_seeds(old_result)}):
        raise BenchError(
            f"{'/'.join(new_result.path_components)} has seed {missing_seeds[0]}, and the baseline does not. "
            "Run the baseline's seeds, or omit --same-seeds."
        )
    return VariantResult(tuple(run for run in old_result.runs if run.record.seed in get_seeds(new_result)))


def _format_delta(delta: MetricDelta, metric_value: float, metric: MetricSpec) -> str:
    format_spec = ".1%" if metric.has_relative_tolerance else ".4f"
    change_text = f"{delta.magnitude:{format_spec}} {'above' if metric_value > delta.reference else 'below'}"
    return (
        f"{metric_value:.4f} is {change_text} {delta.reference_label} {delta.reference:.4f}, "
        f"and the tolerance is {delta.tolerance:{format_spec}}."
    )


def _format_tolerance(max_drop: float | None, has_turns: bool) -> str:
    relative_metrics = "perplexity and turns" if has_turns else "perplexity"
    if max_drop is not None:
        return f"{max_drop:g} for a rate, {PERPLEXITY_FACTOR * max_drop:.1%} for {relative_metrics}"
    relative_tolerance = f"{PERPLEXITY_FACTOR * ABSOLUTE_TOLERANCE:.0%} for {relative_metrics}"
    return (
        f"{RELATIVE_TOLERANCE:.0%} of a rate and at most {ABSOLUTE_TOLERANCE:g}, "
        f"{relative_tolerance}, or the noise where that is more"
    )
