"""Test the difference between two results on each slice of the labels."""

import math
from dataclasses import dataclass

import pandas as pd

from bench.report.analysis.slices import SliceMetrics, can_slice_metric, compute_slice_metrics
from bench.report.results.groups import ResultGroup, VariantResult
from bench.report.tables.captions import format_metric_notes, format_sample_notes
from bench.report.tables.footnotes import append_footnote_marks, format_footnotes
from bench.scoring.significance import SIGNIFICANCE_LEVEL, compare_samples
from bench.scoring.slices import ALL

MIN_SLICE_DIALOGUES = 20
"""Smaller slices are not tested, since a few dialogues that agree by chance would underestimate the variance."""
COLUMNS = ["slice", "labels", "dialogues", "a", "b", "difference", "low", "high", "p", "p_holm"]


@dataclass(frozen=True, eq=False)
class SliceComparison:
    title: str
    metric: str
    unit: str
    """What the column `labels` counts: `Labels`, or the scored examples of a metric without slices."""
    slices: pd.DataFrame
    """A frame with `COLUMNS`. `low` and `high` bound the 95% interval of `a` minus `b`."""
    summary: str
    notes: list[str]


def compare_slices(
    group: ResultGroup, result_a: VariantResult, result_b: VariantResult, metric: str
) -> SliceComparison:
    """Test `result_a` against `result_b` on `metric` in each slice, as one family for Holm's correction."""
    spec, is_sliced = result_a.specs[metric], can_slice_metric(metric)
    unit = {"topic": "turns", "reply": "replies", "self-play": "conversations"}[spec.task]
    if is_sliced:
        slices_a, slices_b = compute_slice_metrics(group, [result_a, result_b], [metric]).values()
    else:
        counts = {ALL: int(result_a.runs[0].scores[unit].sum())}
        slices_a, slices_b = (SliceMetrics({ALL: result.samples}, counts) for result in (result_a, result_b))
    pairs = {
        label_slice: (samples[metric], slices_b.samples[label_slice][metric])
        for label_slice, samples in slices_a.samples.items()
        if metric in samples and metric in slices_b.samples.get(label_slice, {})
    }
    tested_slices = [
        label_slice
        for label_slice in pairs
        if label_slice is ALL or len(pairs[label_slice][0].residuals) >= MIN_SLICE_DIALOGUES
    ]
    tests, rows = (
        dict(zip(tested_slices, compare_samples([pairs[label_slice] for label_slice in tested_slices]), strict=True)),
        [],
    )
    for label_slice, (sample_a, sample_b) in pairs.items():
        test = tests.get(label_slice)
        margin, p_values = (test.margin, [test.p, test.p_holm]) if test else (math.nan, [math.nan] * 2)
        value_a, value_b = spec.to_display_value(sample_a.mean), spec.to_display_value(sample_b.mean)
        bounds = [spec.to_display_value(sample_a.mean + sign * margin) - value_b for sign in (-1, 1)]
        rows.append(
            [
                label_slice.title if is_sliced else f"All {unit}",
                slices_a.label_counts[label_slice],
                len(sample_a.residuals),
                value_a,
                value_b,
                value_a - value_b,
                *bounds,
                *p_values,
            ]
        )
    frame = pd.DataFrame(rows, columns=COLUMNS)

    notes = ["Paired t-test over each slice's dialogues and the seeds, with Holm's correction over these lines."]
    notes = notes if is_sliced else ["Paired t-test over the test dialogues and the seeds."]
    notes += format_metric_notes([spec]) or [f"Lower {metric} is better."] * (not spec.higher_is_better)
    if len(tested_slices) < len(pairs):
        notes.append(f"A slice with fewer than {MIN_SLICE_DIALOGUES} dialogues is not tested.")
    if single_seed_names := [
        result.name for result in (result_a, result_b) if not result.samples[metric].seed_noise_is_known
    ]:
        notes.append(
            f"A trained model with one seed is not tested: {', '.join(single_seed_names)}. Run it with --seeds 3."
        )
    for reason in dict.fromkeys(filter(None, [slices_a.missing_reason, slices_b.missing_reason])):
        result_names = " and ".join(
            result.name
            for result, slice_metrics in ((result_a, slices_a), (result_b, slices_b))
            if slice_metrics.missing_reason == reason
        )
        notes.append(f"The other slices are missing for {result_names}: {reason}.")
    if (
        is_sliced
        and not (slices_a.missing_reason or slices_b.missing_reason)
        and (result_a.is_train_subset or result_b.is_train_subset)
    ):
        notes.append("Slices by topic and by user refer to the whole training split, not to a row's subset of it.")
    if result_a.has_copy_head != result_b.has_copy_head:
        notes.append(f"Only {(result_a if result_a.has_copy_head else result_b).name} has the copy head.")
    title = (
        f"{group.title}, {metric}\n"
        f"A = {append_footnote_marks(group, result_a)}, B = {append_footnote_marks(group, result_b)}"
    )
    return SliceComparison(
        title,
        metric,
        "Labels" if is_sliced else unit.capitalize(),
        frame,
        _summarize_comparison(frame, *((result_a, result_b) if spec.higher_is_better else (result_b, result_a))),
        [*format_sample_notes(group), *notes, *format_footnotes(group, [result_a, result_b])],
    )


def _summarize_comparison(frame: pd.DataFrame, result_a: VariantResult, result_b: VariantResult) -> str:
    """Return text that lists the slices in `frame` on which each result is significantly better.

    A positive difference favours `result_a`.
    """
    significant_rows = frame[frame.p_holm < SIGNIFICANCE_LEVEL]
    wins_by_name = {
        result_a.name: significant_rows[significant_rows.difference > 0],
        result_b.name: significant_rows[significant_rows.difference < 0],
    }
    sentences = [
        f"{name} is significantly ahead on: {', '.join(wins.slice).lower()}."
        for name, wins in wins_by_name.items()
        if len(wins)
    ]
    if not sentences:
        return "Nothing could be tested." if frame.p.isna().all() else "No difference is significant."
    return " ".join(["The order depends on the slice."] * (len(sentences) > 1) + sentences)
