"""Build the ranked tables of a result group."""

from collections.abc import Sequence
from dataclasses import replace

from bench.report.analysis.significance import PairwiseTests, find_test, is_unranked
from bench.report.results.groups import ResultGroup, VariantResult, sort_by_metric
from bench.report.tables import enhancements
from bench.report.tables.captions import format_metric_notes, format_upper_bound_notes
from bench.report.tables.footnotes import append_footnote_marks, format_footnotes
from bench.report.tables.table import (
    MISSING,
    Cell,
    DetailNote,
    Table,
    build_metric_cell,
    build_seed_count_cell,
    format_metric_value,
    format_p_value,
)

ADDED_TABLE_NAME = "added"
PUBLISHED_GROUPS = ("main", "other", "optional")
LEGEND = "Bold: best. Underlined: runner-up. *: the best is significantly better than every other ranked row."
COPY_HEAD_NOTE = (
    "Rows with the copy head, a shared bonus for the topics of the target and the path, form a block of their own. "
    "Each block is ranked and tested by itself."
)
METRIC_NOTES = {
    "ppl": "Lower ppl is better; it is tested as a mean loss.",
    "rare_f1": "rare_f1 is word F1 without the most frequent words.",
    "distinct-1": "Distinct-n has seed noise only.",
    "distinct_replies": "distinct_replies is the fraction of replies that differ, and has seed noise only.",
}


def build_leaderboards(group: ResultGroup, tests: PairwiseTests, reply_group: ResultGroup | None) -> list[Table]:
    """Return each leaderboard of the task for which `group` has at least one metric.

    `reply_group` is the reply task's group on the same data, which has the only topic metric of some models.
    """
    tables = []
    for name, title, configured_metrics in [
        *group.display_config.leaderboards,
        (ADDED_TABLE_NAME, "Added metrics", group.added_metrics),
    ]:
        metrics = [metric for metric in configured_metrics if any(metric in result.samples for result in group.entries)]
        if metrics:
            tables.append(
                _build_leaderboard(group, tests, name, title, metrics, reply_group if "hit@1" in metrics else None)
            )
    return tables


def _build_leaderboard(
    group: ResultGroup, tests: PairwiseTests, name: str, title: str, metrics: list[str], reply_group: ResultGroup | None
) -> Table:
    sort_metric = group.task.headline_metric if group.task.headline_metric in metrics else metrics[0]
    sorted_blocks = [
        sort_by_metric(block, sort_metric) + [result for result in block if sort_metric not in result.samples]
        for block in group.blocks
    ]
    blocks = [[result for result in block if result.samples.keys() & metrics] for block in sorted_blocks]
    results = [result for block in blocks for result in block]
    reply_results = (
        [result for result in reply_group.entries if result.record.card.topic_in_reply] if reply_group else []
    )
    has_mixed_profiles, enhancement_column = (
        len({result.record.profile for result in results}) > 1,
        enhancements.build_enhancement_column(group, [*results, *reply_results]),
    )

    def build_row(result: VariantResult, ranked: Sequence[VariantResult]) -> list[Cell]:
        metric_cells = [build_ranked_cell(result, metric, ranked, tests) for metric in metrics]
        label_cells = [Cell(append_footnote_marks(group, result)), *[Cell(result.record.profile)] * has_mixed_profiles]
        return [
            *label_cells,
            build_seed_count_cell(result),
            *metric_cells,
            *([enhancement_column.cells[result]] if enhancement_column.cells else []),
        ]

    notes = format_upper_bound_notes(group, results) if "hit@1" in metrics else []
    notes += [DetailNote(note) for metric, note in METRIC_NOTES.items() if metric in metrics]
    notes += format_metric_notes(group.specs[metric] for metric in metrics)
    if "topic_rate" in metrics and (
        reply_topic_labels := [group.labels[result] for result in results if result.record.card.topic_in_reply]
    ):
        notes.append(f"For {', '.join(reply_topic_labels)}, topic_rate replaces hit@1, and is a different measure.")
    row_blocks = []
    for block in blocks:
        ranked, unranked = (
            [result for result in block if not is_unranked(result)],
            [result for result in block if is_unranked(result)],
        )
        row_blocks += [[build_row(result, ranked) for result in subset] for subset in (ranked, unranked) if subset]
        notes += [note for result in unranked for note in _format_unranked_notes(group, tests, result, ranked, metrics)]
    header = [
        "Model",
        *["Profile"] * has_mixed_profiles,
        "Seeds",
        *metrics,
        *[enhancements.ENHANCEMENT_HEADING] * bool(enhancement_column.cells),
    ]
    introduction = COPY_HEAD_NOTE * any(result.has_copy_head for result in results)
    table = Table(
        name,
        title,
        header,
        row_blocks,
        [*notes, *map(DetailNote, enhancement_column.notes)],
        introduction,
        enhancement_column.abbreviation_legend,
    )
    return (
        _append_reply_topic_block(table, reply_group, sort_by_metric(reply_results, "topic_rate"), enhancement_column)
        if reply_group
        else table
    )


def build_ranked_cell(
    result: VariantResult, metric: str, ranked: Sequence[VariantResult], tests: PairwiseTests
) -> Cell:
    """Return the cell of `result` for `metric`, marked as best, runner-up or significantly best among `ranked`."""
    cell = build_metric_cell(result, metric)
    sorted_results = [ranked_result for ranked_result in sort_by_metric(ranked, metric) if not ranked_result.is_stale]
    if result not in sorted_results or len(sorted_results) < 2 or result.specs[metric].is_success_length:
        return cell
    rank = len(
        {
            other_result.get_signed_score(metric)
            for other_result in sorted_results
            if other_result.get_signed_score(metric) > result.get_signed_score(metric)
        }
    )
    is_significant = result is sorted_results[0] and all(
        tests[metric, result, other_result].significant for other_result in sorted_results[1:]
    )
    return replace(cell, best=rank == 0, runner_up=rank == 1, star=is_significant)


def _format_unranked_notes(
    group: ResultGroup, tests: PairwiseTests, result: VariantResult, ranked: Sequence[VariantResult], metrics: list[str]
) -> list[str]:
    """Return the notes that compare the unranked `result` with the best published model on each of `metrics`."""
    published = [other_result for other_result in ranked if other_result.record.card.group in PUBLISHED_GROUPS]
    comparisons = []
    for metric in metrics:
        if (
            metric in result.samples
            and metric in group.metrics
            and (sorted_published := sort_by_metric(published, metric))
        ):
            p_value_text = format_p_value(find_test(tests, metric, result, sorted_published[0]).p_holm)
            difference_text = format_metric_value(
                metric, result.get_metric_value(metric) - sorted_published[0].get_metric_value(metric), "+"
            )
            comparisons.append(f"{metric} {difference_text} ({group.labels[sorted_published[0]]}, {p_value_text})")
    note = f"{group.labels[result]} was developed freely, and is not ranked."
    return [note, *[DetailNote(f"Against the best published model: {'; '.join(comparisons)}.")] * bool(comparisons)]


def _append_reply_topic_block(
    table: Table,
    reply_group: ResultGroup,
    results: Sequence[VariantResult],
    enhancement_column: enhancements.EnhancementColumn,
) -> Table:
    """Return `table` with an unranked block for `results`, whose `topic_rate` is shown in the `hit@1` column."""
    block = []
    for result in results:
        cells = {
            "Model": Cell(append_footnote_marks(reply_group, result, f"{reply_group.labels[result]} †")),
            "Profile": Cell(result.record.profile),
            "Seeds": build_seed_count_cell(result),
            "hit@1": build_metric_cell(result, "topic_rate"),
            enhancements.ENHANCEMENT_HEADING: enhancement_column.cells.get(result, Cell("")),
        }
        block.append([cells.get(column, Cell(MISSING)) for column in table.header])
    note = "†: a different measure, not ranked: the fraction of turns whose reply mentions a true topic."
    notes = [*table.notes, note, *format_footnotes(reply_group, results)]
    return replace(table, blocks=[*table.blocks, block], notes=notes) if block else table
