"""Build the caption of a paper table, and the provenance notes that follow the table."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from bench.report.paper.table import BETTER, UNTESTED, WORSE, Column, CostColumn, PaperTable
from bench.report.results.groups import ResultGroup, VariantResult, sort_by_metric
from bench.report.tables import self_play_captions
from bench.report.tables.captions import format_derivation_notes, format_metric_notes
from bench.report.tables.enhancements import ENHANCEMENT_HEADING, build_enhancement_column
from bench.report.tables.footnotes import FOOTNOTES
from bench.report.tables.table import format_metric_value
from bench.tasks import SELF_PLAY

METRIC_TITLES = {"rouge-l": "ROUGE-L", "chrf": "chrF", "bertscore": "BERTScore"}
SPREAD_NOTES = {
    "sd": "±: standard deviation over seeds.",
    "ci": "In brackets: 95% interval over test dialogues and seeds.",
}


def format_metric_title(metric: str) -> str:
    """Return the column heading of `metric`, such as `Rare F1` for `rare_f1`."""
    title = re.sub(r"\b(bleu|mrr|ppl|f1|ndcg)\b", lambda match: match[0].upper(), metric.replace("_", " "))
    return METRIC_TITLES.get(metric, title[0].upper() + title[1:])


def format_column_title(column: Column) -> str:
    return column.title if isinstance(column, CostColumn) else format_metric_title(column.metric)


def format_dataset_title(group: ResultGroup) -> str:
    return f"{group.dataset_title}, {group.conditions}"


def build_caption(paper_table: PaperTable, first_sentence: str | None) -> str:
    """Return the caption of `paper_table`. A non-empty `first_sentence` replaces the default one."""
    results = [result for group_results in paper_table.results_by_group.values() for result in group_results]
    seed_counts = sorted({len(result.runs) for result in results if not result.record.card.deterministic})
    profiles = _join_with_and(sorted({result.record.profile for result in results}))
    notes = [
        first_sentence
        or f"{_join_with_and(group.task.title for group in paper_table.results_by_group).capitalize()} "
        f"({profiles} profile)."
    ]
    notes += format_sample_notes(paper_table)
    if seed_counts and seed_counts != [1]:
        notes.append(
            f"Trained models: mean of {seed_counts[0]}{f' to {seed_counts[-1]}' * (len(seed_counts) > 1)} seeds."
        )
    if any(cell.best for row in paper_table.rows for cell in row.cells):
        notes.append(f"Bold: best{' of its block' * (len(paper_table.blocks) > 1)}; underlined: second.")
    notes += _format_test_notes(paper_table)
    if any(UNTESTED in row.significance_marks for row in paper_table.rows):
        notes.append(f"{UNTESTED}: not tested.")
    if 1 in seed_counts:
        labels = {row.name: row.label for row in paper_table.rows}
        untested_labels = (
            labels[result.name] for result in results if len(result.runs) == 1 and not result.record.card.deterministic
        )
        notes.append(f"A trained model with one seed is not tested: {_join_with_and(untested_labels)}.")
    notes += format_inequality_notes(paper_table)
    row_labels = {row.name: row.label for row in paper_table.rows}
    for group, group_results in paper_table.results_by_group.items():
        result_labels = {result: row_labels[result.name] for result in group_results}
        notes += [note for note in format_derivation_notes(group, group_results, result_labels) if note not in notes]
    notes += [SPREAD_NOTES[paper_table.spread]] if paper_table.spread else []
    if any(isinstance(column, CostColumn) and column.device for column in paper_table.columns):
        notes.append("Times are means over the seeds that ran on the named device.")
    if any(column.metric == "ppl" for column in paper_table.columns):
        notes.append("Lower PPL is better.")
    if any(spec.is_success_length for spec in paper_table.specs):
        notes.append("Turns are over a row's own successes: lower is better, but they are neither marked nor tested.")
    notes += format_metric_notes(paper_table.specs)
    if any(group.task is SELF_PLAY for group in paper_table.results_by_group):
        notes.append(self_play_captions.COHERENCE_SCORER_NOTE)
    if unranked_labels := [row.label for row in paper_table.rows if row.is_unranked]:
        notes.append(f"Developed freely, and not ranked: {_join_with_and(unranked_labels)}.")
    notes += [
        f"{mark}: {text}."
        for mark, (_, text) in FOOTNOTES.items()
        if any(mark in row.footnote_marks for row in paper_table.rows)
    ]
    return " ".join([*notes, *format_omitted_baseline_notes(paper_table)])


def format_inequality_notes(paper_table: PaperTable) -> list[str]:
    """Return a sentence on the profiles, and one on the tuning trials, if the rows of one group differ in them."""
    labels, notes = {row.name: row.label for row in paper_table.rows}, []
    getters: dict[str, Callable[[VariantResult], object]] = {
        "Profiles": lambda result: result.record.profile,
        "Tuning trials": lambda result: result.record.tuning_trials,
    }
    for subject, get_value in getters.items():
        for group, results in paper_table.results_by_group.items():
            labels_by_value = defaultdict(list)
            for result in results:
                metadata = result.record.card
                has_no_training = metadata.deterministic and metadata.group != "user"
                if not (metadata.group == "trivial" or has_no_training or result.is_external):
                    labels_by_value[get_value(result)].append(labels[result.name])
            if len(labels_by_value) > 1:
                listing = "; ".join(f"{value} for {_join_with_and(names)}" for value, names in labels_by_value.items())
                notes.append(f"{subject} differ on {group.dataset_title}: {listing}.")
    return list(dict.fromkeys(notes))


def format_sample_notes(paper_table: PaperTable) -> list[str]:
    """Return a sentence for each group of `paper_table` that is scored on a test sample."""
    return [
        f"{group.dataset_title}, {group.task.title}: scored on the fixed sample common to all rows, "
        f"{group.test_dialogues:,} of {group.data.dialogues['test']:,} test dialogues."
        for group in paper_table.results_by_group
        if group.test_dialogues
    ]


def format_omitted_baseline_notes(paper_table: PaperTable) -> list[str]:
    """Return a sentence for each trivial baseline that is not printed and outperforms the focus result in a column."""
    wins_by_label: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for column in paper_table.columns:
        group, metric, focus_result = column.group, column.metric, column.focus_result
        for result in sort_by_metric(group.entries, metric):  # It is empty for a cost.
            is_omitted = result.record.card.group == "trivial" and result.name not in column.results
            if (
                focus_result
                and is_omitted
                and metric in group.metrics
                and result.get_signed_score(metric) > focus_result.get_signed_score(metric)
            ):
                value_text = (
                    f"{format_metric_title(metric)} {format_metric_value(metric, result.get_metric_value(metric))}"
                )
                wins_by_label[group.labels[result]][format_dataset_title(group)].append(value_text)
    return [
        f"Not shown: the trivial baseline {label}, which beats {paper_table.focus_row.label} on "
        + _join_with_and(
            f"{dataset_title} ({', '.join(value_texts)})" for dataset_title, value_texts in wins_by_dataset.items()
        )
        + "."
        for label, wins_by_dataset in wins_by_label.items()
        if paper_table.focus_row
    ]


def format_provenance(paper_table: PaperTable) -> list[str]:
    """Return notes on the data, profiles, enhancements, convergence and self-play conditions of each group."""
    labels, notes = {row.name: row.label for row in paper_table.rows}, []
    for group, results in paper_table.results_by_group.items():
        dataset_metadata, enhancement_cells = group.data, build_enhancement_column(group, results).cells
        note = (
            f"{group.title}: {dataset_metadata.dialogues['train']:,} training dialogues, "
            f"data fingerprint {dataset_metadata.fingerprint}."
        )
        if len({result.record.profile for result in results}) > 1:
            note += f" Profile: {'; '.join(f'{labels[result.name]}: {result.record.profile}' for result in results)}."
        if enhancement_texts := [
            f"{labels[result.name]}: {cell.text}" for result, cell in enhancement_cells.items() if cell.text
        ]:
            note += f" {ENHANCEMENT_HEADING}: {'; '.join(enhancement_texts)}."
        if unrecorded_labels := [labels[result.name] for result in results if result.record.converged is None]:
            label_list = _join_with_and(unrecorded_labels) if len(unrecorded_labels) < len(results) else "any row"
            note += f" Whether training converged is not recorded for {label_list}."
        notes += [note, *(self_play_captions.format_condition_notes(group) if group.task is SELF_PLAY else [])]
    return notes


def _format_test_notes(paper_table: PaperTable) -> list[str]:
    """Return the note that explains the significance marks, or an empty list for fewer than two rows."""
    dialogue_counts = [f"{len(results[0].runs[0].scores):,}" for results in paper_table.results_by_group.values()]
    description = f"paired t-test over seeds and n = {_join_with_and(dialogue_counts)} test dialogues, Holm-corrected"
    if len(paper_table.rows) < 2:
        return []
    if paper_table.focus_row is None:
        return [f"*: significantly better than every other ranked row of its block ({description} in each column, 5%)."]
    return [
        f"{WORSE}/{BETTER}: significantly worse/better than {paper_table.focus_row.label}; *: it beats every other row "
        f"({description} for its comparisons in each column, 5%)."
    ]


def _join_with_and(items: Iterable[str]) -> str:
    """Join the distinct `items` as `a, b and c`."""
    *leading_items, last_item = dict.fromkeys(items)
    return f"{', '.join(leading_items)} and {last_item}" if leading_items else last_item
