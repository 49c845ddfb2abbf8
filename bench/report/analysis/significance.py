"""Select the pairs of results to test, and group the tests into families for Holm's correction."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from bench.report.results.groups import ResultGroup, VariantResult, find_differing_keys, sort_by_metric
from bench.scoring.significance import Comparison, compare_samples

PairwiseTests = dict[tuple[str, VariantResult, VariantResult], Comparison]
"""Comparisons by (metric, result, result). The better of two peers is first; otherwise the variant is first."""


@dataclass(frozen=True, eq=False)
class AblationGroup:
    """The ablations of one model, or its sweep of one setting."""

    setting: str | None
    """The name of the swept setting, or None for ablations."""
    full_model: VariantResult | None
    variants: list[VariantResult]

    @property
    def results(self) -> list[VariantResult]:
        """The full model followed by the variants, or, in a numeric sweep, all results sorted by setting value."""
        results = [self.full_model, *self.variants] if self.full_model else self.variants
        if self.setting and all(isinstance(self.get_setting_value(result), int | float) for result in results):
            return sorted(results, key=self.get_setting_value)
        return results

    def get_setting_value(self, result: VariantResult) -> Any:
        """Return the value of `setting` in `result`."""
        return (result.record.settings | result.record.variant.changes).get(self.setting or "")

    def find_confounds(self, result: VariantResult) -> list[str]:
        """Return the hyperparameters in which `result` differs from the full model, other than its declared changes."""
        if self.full_model is None:
            return []
        return [
            name
            for name in find_differing_keys(result.hyperparameters, self.full_model.hyperparameters)
            if name not in result.record.variant.changes
        ]


def build_ablation_groups(group: ResultGroup) -> list[AblationGroup]:
    """Return one `AblationGroup` for each model's ablations and for each of its sweeps in `group`."""
    full_models = {result.record.model: result for result in group.results if result.record.variant.kind == "default"}
    variants_by_key = defaultdict(list)
    for result in group.results:
        if result.is_ablation_or_sweep:
            variant = result.record.variant
            variants_by_key[result.record.model, next(iter(variant.changes)) if variant.kind == "sweep" else ""].append(
                result
            )
    return [
        AblationGroup(setting or None, full_models.get(model), results)
        for (model, setting), results in sorted(variants_by_key.items())
    ]


def build_scaling_series(group: ResultGroup) -> list[dict[float, VariantResult]]:
    """Return results by descending training fraction, for each model or `--set` variant with runs on less data."""
    results_by_variant: dict[tuple[str, str], list[VariantResult]] = defaultdict(list)
    for result in sorted(group.results, key=lambda result: -result.record.variant.share):
        if result.record.variant.kind in ("default", "set", "share") and group.task.headline_metric in result.samples:
            results_by_variant[result.record.model, repr(sorted(result.record.variant.changes.items()))].append(result)
    # Exclude results whose hyperparameters differ, since that would confound the effect of the data size.
    return [
        {
            result.record.variant.share: result
            for result in results
            if result.hyperparameters == results[0].hyperparameters
        }
        for results in results_by_variant.values()
        if any(result.is_train_subset for result in results)
    ]


def is_unranked(result: VariantResult) -> bool:
    """Return whether the model of `result` was developed freely, which excludes it from the ranking."""
    return result.record.card.group == "ours"


def run_significance_tests(group: ResultGroup) -> PairwiseTests:
    """Run all test families of `group` on each of its metrics."""
    tests: PairwiseTests = {}
    for metric in group.metrics:
        metric_tests: PairwiseTests = {}
        for family in _iter_test_families(group, metric):
            metric_tests |= run_test_family(metric, family)
        ordered_keys = [
            (metric, result_a, result_b)
            for block in group.blocks
            for result_a, result_b in combinations(sort_by_metric(block, metric), 2)
        ]
        tests |= {key: metric_tests[key] for key in ordered_keys} | metric_tests
    return tests


def run_test_family(metric: str, pairs: Sequence[tuple[VariantResult, VariantResult]]) -> PairwiseTests:
    """Test each of `pairs` on `metric`, as one family for Holm's correction."""
    comparisons = compare_samples(
        [(result_a.samples[metric], result_b.samples[metric]) for result_a, result_b in pairs]
    )
    return {
        (metric, result_a, result_b): comparison
        for (result_a, result_b), comparison in zip(pairs, comparisons, strict=True)
    }


def find_test(tests: PairwiseTests, metric: str, result_a: VariantResult, result_b: VariantResult) -> Comparison:
    """Return the test of `result_a` and `result_b` on `metric`, in whichever order `tests` stores the pair."""
    return tests.get((metric, result_a, result_b)) or tests[metric, result_b, result_a]


def _iter_test_families(group: ResultGroup, metric: str) -> Iterator[list[tuple[VariantResult, VariantResult]]]:
    """Yield each list of result pairs that forms one family for Holm's correction on `metric`."""
    for block in group.blocks:
        pairs = list(combinations(sort_by_metric(block, metric), 2))
        # Each unranked result has a separate family, so it does not affect the significance of the ranked results.
        # A pair of two unranked results takes its test from the better result's family, which is yielded last.
        for unranked_result in filter(is_unranked, reversed(sort_by_metric(block, metric))):
            yield [pair for pair in pairs if unranked_result in pair]
        yield [pair for pair in pairs if not any(map(is_unranked, pair))]
    entries = sort_by_metric(group.entries, metric)
    cross_block_pairs = [
        (result, other_result)
        for result in entries
        if result.has_copy_head
        for other_result in entries
        if not other_result.has_copy_head
    ]
    yield [
        (result, other_result)
        for result, other_result in cross_block_pairs
        if _get_method_key(result) == _get_method_key(other_result)
    ]
    yield [
        (result, other_result)
        for result, other_result in cross_block_pairs
        if other_result.record.card.group == "trivial"
    ]
    for ablation_group in build_ablation_groups(group):
        if ablation_group.full_model and metric in ablation_group.full_model.samples:
            yield [
                (result, ablation_group.full_model)
                for result in ablation_group.variants
                if metric in result.samples and not ablation_group.find_confounds(result)
            ]
    series = build_scaling_series(group) if metric == group.task.headline_metric else []
    for fraction in sorted({fraction for results in series for fraction in results} - {1}):
        yield list(
            combinations(sort_by_metric((results[fraction] for results in series if fraction in results), metric), 2)
        )


def _get_method_key(result: VariantResult) -> tuple[str, dict[str, Any]]:
    """Return the model name and the changed settings of `result`, excluding `copy_head`."""
    return result.record.model, {
        key: value for key, value in result.record.variant.changes.items() if key != "copy_head"
    }
