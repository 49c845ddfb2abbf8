"""Build the unranked tables: ablations, sweeps, slices and persona selection."""

import numpy as np

from bench.report.analysis.significance import AblationGroup, PairwiseTests
from bench.report.analysis.slices import compute_slice_metrics
from bench.report.results.groups import ResultGroup, VariantResult, sort_by_metric
from bench.report.tables.captions import build_caption
from bench.report.tables.footnotes import append_footnote_marks, format_footnotes
from bench.report.tables.table import (
    Cell,
    Table,
    build_estimate_cell,
    build_metric_cell,
    build_seed_count_cell,
    format_metric_value,
)

PERSONA_COLUMNS = ["persona_precision", "persona_recall", "persona_f1"]


def get_ablation_metrics(group: ResultGroup, ablation_group: AblationGroup) -> list[str]:
    """Return the main metrics of the task that any result of `ablation_group` has."""
    return [
        metric
        for metric in (*group.display_config.main_metrics, *group.added_metrics)
        if any(metric in result.samples for result in ablation_group.results)
    ]


def build_ablation_table(group: ResultGroup, ablation_group: AblationGroup, tests: PairwiseTests) -> Table:
    """Return the table of each variant's metric values and their differences from the full model."""
    metrics = get_ablation_metrics(group, ablation_group)
    rows = []
    for result in ablation_group.results:
        metric_cells = [
            cell
            for name in metrics
            for cell in (build_metric_cell(result, name), _build_difference_cell(ablation_group, result, name, tests))
        ]
        rows.append(
            [Cell(format_variant_label(group, ablation_group, result)), build_seed_count_cell(result), *metric_cells]
        )
    header = [ablation_group.setting or "Variant", "Seeds", *(text for metric in metrics for text in (metric, "Δ"))]
    record = ablation_group.results[0].record
    model_title = record.card.title + (f" [{', '.join(record.card.marks)}]" if record.card.marks else "")
    name, title = f"{record.model}_ablations", f"Ablations of {model_title}"
    if ablation_group.setting:
        name, title = (
            f"{record.model}_sweep_{ablation_group.setting}",
            f"Sweep of {ablation_group.setting} for {model_title}",
        )
    return Table(
        name,
        title,
        header,
        [rows],
        [*_format_ablation_notes(ablation_group), *build_caption(group, ablation_group.results)],
    )


def format_variant_label(group: ResultGroup, ablation_group: AblationGroup, result: VariantResult) -> str:
    """Return the setting value of `result` in a sweep, or its variant name in an ablation, with footnote marks."""
    if ablation_group.setting:
        return append_footnote_marks(
            group,
            result,
            f"{ablation_group.get_setting_value(result)}{' (default)' if result is ablation_group.full_model else ''}",
        )
    return append_footnote_marks(
        group, result, "full model" if result is ablation_group.full_model else result.record.variant.name
    )


def build_slice_table(group: ResultGroup) -> Table | None:
    """Return the table of the headline metric by slice, for the entries that have per-label ranks, or None.

    Only the headline track has this table, because the ranks are slow to load.
    """
    results = [result for result in group.entries if all(run.record.answers_sha256 for run in result.runs)]
    if not results or group.track != group.data.headline_track:
        return None
    slices_by_result = {
        result: slice_metrics
        for result, slice_metrics in compute_slice_metrics(group, results).items()
        if not slice_metrics.missing_reason
    }
    if not slices_by_result:
        return None
    metric, label_counts = group.task.headline_metric, next(iter(slices_by_result.values())).label_counts

    def build_row(result: VariantResult) -> list[Cell]:
        samples = [slices_by_result[result].samples[label_slice][metric] for label_slice in label_counts]
        metric_cells = [
            build_estimate_cell(metric, sample.mean, *np.clip(sample.compute_interval(), 0, 1).tolist())
            for sample in samples
        ]
        return [Cell(append_footnote_marks(group, result)), *metric_cells]

    blocks = [
        [build_row(result) for result in sort_by_metric(block, metric) if result in slices_by_result]
        for block in group.blocks
    ]
    header = ["Model", *(f"{label_slice.title} ({count:,})" for label_slice, count in label_counts.items())]
    notes = [
        "In brackets: the number of labels. Nothing is tested here; the compare command tests two models on each slice."
    ]
    title = f"{metric} on slices of the labels"
    return Table("slices", title, header, [*filter(None, blocks)], [*notes, *format_footnotes(group, slices_by_result)])


def build_persona_table(group: ResultGroup) -> Table | None:
    """Return the table of persona selection metrics, or None if no result has them."""
    results = [
        result
        for result in sort_by_metric(group.results, "persona_f1")
        if result.record.variant.kind not in ("sweep", "share")
    ]
    if not results:
        return None
    rows = [
        [
            Cell(append_footnote_marks(group, result)),
            build_seed_count_cell(result),
            *(build_metric_cell(result, metric) for metric in PERSONA_COLUMNS),
        ]
        for result in results
    ]
    notes = [
        "Selected personas against the ground-truth personas of the turn.",
        *build_caption(group, results, tested_within=None),
    ]
    return Table("personas", "Persona selection", ["Model", "Seeds", "precision", "recall", "F1"], [rows], notes)


def _build_difference_cell(
    ablation_group: AblationGroup, result: VariantResult, metric: str, tests: PairwiseTests
) -> Cell:
    """Return a cell with `metric` of `result` minus that of the full model. It is empty if they were not compared."""
    if ablation_group.full_model is None or (metric, result, ablation_group.full_model) not in tests:
        return Cell("")
    difference = result.get_metric_value(metric) - ablation_group.full_model.get_metric_value(metric)
    return Cell(
        format_metric_value(metric, difference, "+"),
        difference,
        star=tests[metric, result, ablation_group.full_model].significant,
    )


def _format_ablation_notes(ablation_group: AblationGroup) -> list[str]:
    if ablation_group.full_model is None:
        return ["The full model has not been run, so no difference is shown."]
    notes = ["Δ: the variant minus the full model. *: the difference is significant."]
    for result in ablation_group.variants:
        variant_name = result.record.variant.name
        if confounds := ablation_group.find_confounds(result):
            notes.append(f"{variant_name} is not compared, since it also differs in {', '.join(confounds)}.")
    if other_source_names := [
        result.record.variant.name
        for result in ablation_group.variants
        if result.record.source != ablation_group.full_model.record.source
    ]:
        notes.append(f"The source code differs from that of the full model: {', '.join(other_source_names)}.")
    return notes
