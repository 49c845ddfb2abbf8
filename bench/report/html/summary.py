"""Summarize the results in sentences. Each sentence claims only what its significance test supports."""

import math
from collections.abc import Iterator, Sequence

from bench.report.analysis.significance import find_test, is_unranked
from bench.report.builder import Section
from bench.report.results.groups import VariantResult, sort_by_metric
from bench.report.tables.footnotes import append_footnote_marks
from bench.report.tables.table import Table, format_metric_value, format_p_value
from bench.scoring.significance import Comparison

NOT_TESTED = "not tested (a row has one seed, is stale, or is in another block)"


def build_summary(section: Section) -> list[str]:
    """Return summary sentences on the task's headline metric. The first one names the best ranked result."""
    group, metric = section.group, section.group.task.headline_metric
    results = sort_by_metric(group.entries, metric)
    ranked = [result for result in results if not is_unranked(result)]
    base_results, copy_head_results = (
        [result for result in ranked if result.has_copy_head == has_copy_head] for has_copy_head in (False, True)
    )
    sentences = []
    if first_block := base_results or copy_head_results:
        prefix = f"{_format_label_with_score(section, first_block[0])} ranks first on {metric}"
        single_result_text = (
            f"{_format_label_with_score(section, first_block[0])} is the only ranked row with a {metric}"
        )
        sentences.append(
            f"{prefix}, {_format_lead_clause(section, first_block, metric)}."
            if first_block[1:]
            else f"{single_result_text}."
        )
    if base_results and copy_head_results:
        sentences.append(_describe_copy_head_ranking(section, base_results, copy_head_results))
    if trivial_result := next((result for result in base_results if _is_trivial(result)), None):
        sentences += _describe_trivial_comparison(
            section, trivial_result, [result for result in base_results if not _is_trivial(result)], copy_head_results
        )
    for result in results:
        if is_unranked(result) and not result.has_copy_head:
            sentences.append(_describe_unranked_result(section, result, base_results, copy_head_results))
    if best_result := next((result for result in first_block if not _is_trivial(result)), None):
        sentences += _describe_reliance(section, best_result)
    return sentences + ([section.scaling_table.introduction] if section.scaling_table else [])


def iter_missing_star_notes(section: Section, table: Table) -> Iterator[str]:
    """Yield notes on why a column's best result has no star: its lead is not significant, or was not tested."""
    for block in section.group.blocks:
        metrics_by_reason: dict[str, list[str]] = {}
        for metric in (name for name in table.header if name in section.group.metrics):
            results = sort_by_metric((result for result in block if not is_unranked(result)), metric)
            if inconclusive_test := _find_inconclusive_test(section, results, metric):
                reason = (
                    "could not be tested, since a row has one seed or is stale"
                    if math.isnan(inconclusive_test[1].p)
                    else "is not significant"
                )
                metrics_by_reason.setdefault(reason, []).append(metric)
        for reason, metrics in metrics_by_reason.items():
            block_clause = " with the copy head" * block[0].has_copy_head
            yield f"No star on {', '.join(metrics)}{block_clause}: the best row's lead {reason}."


def _find_inconclusive_test(
    section: Section, results: Sequence[VariantResult], metric: str
) -> tuple[VariantResult, Comparison] | None:
    """Return the best of `results[1:]` that `results[0]` does not significantly outperform and its test, or None."""
    tests = ((other_result, find_test(section.tests, metric, results[0], other_result)) for other_result in results[1:])
    return next(((other_result, test) for other_result, test in tests if not test.significant), None)


def _format_lead_clause(section: Section, results: Sequence[VariantResult], metric: str) -> str:
    """Return a clause on whether `results[0]` is significantly better than the other `results` on `metric`."""
    if not (inconclusive_test := _find_inconclusive_test(section, results, metric)):
        return "significantly above every other ranked row"
    other_result, test = inconclusive_test
    if other_result.get_signed_score(metric) == results[0].get_signed_score(metric):
        return f"tied with {append_footnote_marks(section.group, other_result)}"
    return f"but its lead over {_format_label_with_score(section, other_result)} is {_format_inconclusive_test(test)}"


def _describe_copy_head_ranking(
    section: Section, base_results: Sequence[VariantResult], copy_head_results: Sequence[VariantResult]
) -> str:
    """Return text on whether the best of `base_results` also ranks first among `copy_head_results`."""
    metric, best_base, best_copy_head = section.group.task.headline_metric, base_results[0], copy_head_results[0]
    if _is_trivial(best_base):
        return (
            f"With the copy head, the highest is {_format_label_with_score(section, best_copy_head)}, "
            f"{_format_comparison(section, best_copy_head, best_base)}."
        )
    if not copy_head_results[1:]:
        return (
            f"Only {_format_label_with_score(section, best_copy_head)} ran with the copy head, "
            f"so the order with it is not known."
        )
    if not any(_is_same_method(best_base, result) for result in copy_head_results):
        prefix = f"{append_footnote_marks(section.group, best_base)} did not run with the copy head. There"
    else:
        prefix = (
            f"The first rank {'is the same' if _is_same_method(best_base, best_copy_head) else 'changes'} "
            f"with the copy head:"
        )
    return (
        f"{prefix} {_format_label_with_score(section, best_copy_head)} is highest, "
        f"{_format_lead_clause(section, copy_head_results, metric)}."
    )


def _describe_trivial_comparison(
    section: Section,
    trivial_result: VariantResult,
    base_results: Sequence[VariantResult],
    copy_head_results: Sequence[VariantResult],
) -> list[str]:
    """Return text on how many results of each block outperform `trivial_result`, or an empty list if both are empty."""
    metric = section.group.task.headline_metric

    def format_win_count(results: Sequence[VariantResult], block_name: str) -> str:
        better_results = [
            result for result in results if result.get_signed_score(metric) > trivial_result.get_signed_score(metric)
        ]
        tests = [find_test(section.tests, metric, result, trivial_result) for result in better_results]
        untested_count = sum(math.isnan(test.p) for test in tests)
        test_clauses = [f"{sum(test.significant for test in tests) or 'none'} significantly"] * (
            untested_count < len(tests)
        )
        test_clauses += [f"{untested_count} not tested for lack of seeds"] * bool(untested_count)
        verb = "score" if better_results[1:] else "scores"
        return (
            ", ".join([f"{block_name}, {len(better_results) or 'none'} of {len(results)} {verb} higher", *test_clauses])
            + "."
        )

    blocks = {"Among the ranked models": base_results, "With the copy head": copy_head_results}
    sentences = [format_win_count(results, block_name) for block_name, results in blocks.items() if results]
    return (
        [" ".join([f"The best trivial baseline is {_format_label_with_score(section, trivial_result)}.", *sentences])]
        if sentences
        else []
    )


def _describe_unranked_result(
    section: Section,
    result: VariantResult,
    base_results: Sequence[VariantResult],
    copy_head_results: Sequence[VariantResult],
) -> str:
    """Return text that compares the unranked `result` with the best result of each block."""
    comparisons = ". It is ".join(
        _format_comparison(section, result, block[0]) for block in (base_results, copy_head_results) if block
    )
    prefix = f"{_format_label_with_score(section, result)} was developed freely, so is not ranked."
    return f"{prefix} It is {comparisons}." if comparisons else prefix


def _describe_reliance(section: Section, result: VariantResult) -> list[str]:
    """Return a sentence on which permuted inputs significantly lower the score, or an empty list if none was tested."""
    metric = section.group.task.headline_metric
    tests = {
        input_name: test
        for (tested_result, input_name, test_metric), test in section.reliance.items()
        if tested_result is result and test_metric == metric
    }
    if all(math.isnan(test.p) for test in tests.values()):
        return []
    used_inputs = [input_name for input_name, test in tests.items() if test.significant and test.difference < 0]
    inputs_by_effect = {
        "a significant drop": used_inputs,
        "no significant drop": [input_name for input_name in tests if input_name not in used_inputs],
    }
    clauses = [
        f"{effect} for the {', '.join(input_names)}" for effect, input_names in inputs_by_effect.items() if input_names
    ]
    return [f"With one input permuted, {append_footnote_marks(section.group, result)} shows {'; '.join(clauses)}."]


def _format_comparison(section: Section, result: VariantResult, other_result: VariantResult) -> str:
    """Return a clause on whether `result` scores above or below `other_result`, and whether that is significant."""
    metric = section.group.task.headline_metric
    score_difference = result.get_signed_score(metric) - other_result.get_signed_score(metric)
    test = section.tests.get((metric, result, other_result)) or section.tests.get((metric, other_result, result))
    direction = "above" if score_difference > 0 else "below" if score_difference < 0 else "equal to"
    if test and test.significant:
        other_label = append_footnote_marks(section.group, other_result)
        return f"significantly {direction} {other_label} ({format_p_value(test.p_holm)})"
    return (
        f"{direction} {append_footnote_marks(section.group, other_result)}, "
        f"but that is {_format_inconclusive_test(test)}"
    )


def _format_inconclusive_test(test: Comparison | None) -> str:
    """Return `NOT_TESTED`, or "not significant" with the p-value, for a `test` that is not significant."""
    return NOT_TESTED if test is None or math.isnan(test.p) else f"not significant ({format_p_value(test.p_holm)})"


def _format_label_with_score(section: Section, result: VariantResult) -> str:
    metric = section.group.task.headline_metric
    label = append_footnote_marks(section.group, result)
    return f"{label} ({format_metric_value(metric, result.get_metric_value(metric))})"


def _is_trivial(result: VariantResult) -> bool:
    return result.record.card.group == "trivial"


def _is_same_method(base_result: VariantResult, copy_head_result: VariantResult) -> bool:
    """Return whether `base_result` and `copy_head_result` have the same model and changes, except `copy_head`."""
    changes = {key: value for key, value in copy_head_result.record.variant.changes.items() if key != "copy_head"}
    return (base_result.record.model, base_result.record.variant.changes) == (copy_head_result.record.model, changes)
