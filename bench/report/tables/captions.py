"""Build the caption notes that describe a table's data, models and significance test."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from bench.report.results.groups import ResultGroup, VariantResult
from bench.report.tables.enhancements import parse_weights_entry
from bench.report.tables.footnotes import format_footnotes
from bench.report.tables.self_play_captions import format_self_play_notes
from bench.report.tables.table import ProvenanceNote, SignificanceNote, Table, format_fixed
from bench.scoring.metrics import MetricSpec
from bench.tasks import REPLY, SELF_PLAY

T = TypeVar("T")
DERIVED_VARIANT_TYPES = ("copy-head", "share")


def build_caption(
    group: ResultGroup, results: Sequence[VariantResult], tested_within: str | None = "a column"
) -> list[str]:
    """Return the caption notes for a table of `results`.

    `tested_within` describes the family of Holm's correction, or is None for a table without tests.
    """
    dataset_metadata = group.data
    notes: list[str] = [
        ProvenanceNote(
            f"{dataset_metadata.dialogues['train']:,} training dialogues; "
            f"data fingerprint {dataset_metadata.fingerprint}."
        )
    ]
    if dataset_metadata.synthetic:
        notes.append("The data is synthetic, and says nothing about real dialogue.")
    if dataset_metadata.preview:
        notes.append("A preview on a capped part of the data, not a result to report.")
    notes += format_sample_notes(group)
    if group.task is REPLY and any(result.is_subsampled for result in results):
        notes.append("Distinct-n is not a sum over dialogues, so it is omitted for a row with a larger sample.")
    if group.task is SELF_PLAY:
        notes += format_self_play_notes(group)
    provenance_texts = [
        f"Profile: {_format_grouped_values(group, results, lambda result: result.record.profile)}.",
        f"Starting weights: {_format_grouped_values(group, results, _format_weights)}.",
        f"Tuning trials: {_format_grouped_values(group, results, _format_tuning_trials)}.",
    ]
    if any(run.record.hardware.get("device", "cpu") != "cpu" for result in results for run in result.runs):
        provenance_texts.append(f"Trained on: {_format_grouped_values(group, results, _format_devices)}.")
    if any(result.from_baseline for result in results):
        run_sources = _format_grouped_values(
            group, results, lambda result: "a baseline" if result.from_baseline else "this directory"
        )
        provenance_texts.append(f"Runs from: {run_sources}.")
    test_notes = _format_test_notes(group, results, tested_within) if tested_within else []
    return [
        *notes,
        *map(ProvenanceNote, [*provenance_texts, *_format_source_notes(group, results)]),
        *test_notes,
        *format_derivation_notes(group, results, group.labels),
        *format_footnotes(group, results),
    ]


def format_sample_notes(group: ResultGroup) -> list[str]:
    """Return the note on the test sample of `group`, or an empty list if it covers the full split."""
    if not group.test_dialogues:
        return []
    sample_text = f"{group.test_dialogues:,} of the {group.data.dialogues['test']:,} test dialogues"
    return [f"Every row is scored on the same fixed sample, {sample_text}, even if its own is larger."]


def format_metric_notes(specs: Iterable[MetricSpec]) -> list[str]:
    """Return the notes of the added metrics in `specs`, and name those for which a lower value is better."""
    notes = [
        note
        for spec in specs
        if spec.version
        for note in (spec.note, "" if spec.higher_is_better else f"Lower {spec.name} is better.")
    ]
    return list(dict.fromkeys(filter(None, notes)))


def format_derivation_notes(
    group: ResultGroup, results: Sequence[VariantResult], labels: Mapping[VariantResult, str]
) -> list[str]:
    """Return a sentence for each of `results` that subclasses another row's model, on what differs from that row."""
    default_results = {result.name: result for result in group.results}
    notes = []
    for result in results:
        record = result.record
        if record.variant.kind in ("default", "set") and (parent := default_results.get(record.parent_model)):
            settings, parent_settings = record.hyperparameters, parent.record.hyperparameters
            differences = record.overrides + [
                f"{key} ({value}, not {parent_settings[key]})"
                for key, value in settings.items()
                if parent_settings.get(key, value) != value
            ]
            notes.append(
                f"{labels[result]} derives from {group.labels[parent]}, and "
                + (f"differs in: {', '.join(differences)}." if differences else "has the same code and settings.")
            )
    return notes


def exclude_provenance(notes: Sequence[str]) -> list[str]:
    """Return the `notes` that are not instances of `ProvenanceNote`."""
    return [note for note in notes if not isinstance(note, ProvenanceNote)]


def format_provenance(tables: Sequence[Table], shared_notes: Sequence[str] = ()) -> list[str]:
    """Return paragraphs that contain each provenance note of `shared_notes` and `tables` once.

    A note that applies to only some of `tables` is prefixed with their titles.
    """
    titles_by_note: dict[str, list[str]] = defaultdict(list)
    for table in tables:
        for note in dict.fromkeys([*shared_notes, *table.notes]):
            if isinstance(note, ProvenanceNote):
                titles_by_note[note].append(table.title)
    notes_by_prefix = defaultdict(list)
    for note, titles in titles_by_note.items():
        notes_by_prefix["; ".join(titles) + ": " if len(titles) < len(tables) else ""].append(note)
    return [titles + " ".join(notes) for titles, notes in sorted(notes_by_prefix.items())]


def _format_test_notes(group: ResultGroup, results: Sequence[VariantResult], family: str) -> list[str]:
    """Return the notes that describe the significance test, with Holm's correction within `family`."""
    self_play_clause = ", each with a near and a far conversation," * (group.task is SELF_PLAY)
    description = (
        f"Test: two-sided paired t-test over n = {len(results[0].runs[0].scores):,} test dialogues{self_play_clause} "
        f"and each row's seeds (Cochran and Cox), with Holm's correction within {family}, at 5%."
    )
    notes: list[str] = [SignificanceNote(description)]
    if any(len(result.runs) < 2 and not result.record.card.deterministic for result in results):
        notes.append("A trained model with one seed is not tested, and its interval excludes seed variance.")
    return notes


def format_upper_bound_notes(group: ResultGroup, results: Sequence[VariantResult]) -> list[str]:
    """Return notes on the upper bounds of the topic metrics: for any model, and for models that rank within a mask."""
    notes = [
        f"Ceiling of hit@1, with one ranking for each turn: {format_fixed(result.get_metric_value('ceiling@1'), 3)}."
        for result in results
        if "ceiling@1" in result.samples
    ][:1]
    mask_descriptions = [
        f"{label} {coverage}"
        for label, coverage in _get_labeled_values(group, results, _format_mask_coverage)
        if coverage
    ]
    return notes + (
        [ProvenanceNote(f"Fraction of labels inside a model's mask: {'; '.join(mask_descriptions)}.")]
        if mask_descriptions
        else []
    )


def _format_mask_coverage(result: VariantResult) -> str:
    """Return the mask coverage and mean mask size of `result`, or an empty string if it has no mask."""
    if "mask_coverage" not in result.samples:
        return ""
    size_text = (
        f" ({format_fixed(result.get_metric_value('mask_size'), 0)} topics on average)"
        if "mask_size" in result.samples
        else ""
    )
    return format_fixed(result.get_metric_value("mask_coverage"), 3) + size_text


def _format_source_notes(group: ResultGroup, results: Sequence[VariantResult]) -> list[str]:
    """Return notes that list the `results` that were not produced by the current source code."""
    notes = []
    if changed_files := sorted({name for result in results for run in result.runs for name in run.record.kept}):
        retained_labels = _format_matching_labels(
            group, results, lambda result: any(run.record.kept for run in result.runs)
        )
        file_list = ", ".join(changed_files[:3]) + " and more" * (len(changed_files) > 3)
        notes.append(f"Reused with --keep-stored after a change to the source code ({file_list}): {retained_labels}.")
    # Records of release 0.1.0 list no source files.
    if legacy_labels := _format_matching_labels(
        group, results, lambda result: not (result.record.code.fit or result.is_external)
    ):
        notes.append(
            f"Created by release 0.1.0, which recorded neither aids nor whether training converged: {legacy_labels}."
        )
    return notes


def _format_tuning_trials(result: VariantResult) -> str:
    return "not known" if result.is_external else str(result.record.tuning_trials or "none")


def _format_devices(result: VariantResult) -> str:
    if result.is_external:
        return "not known"
    names = {run.record.hardware.get("device", "cpu") for run in result.runs}
    return " and ".join(sorted("CPU" if name == "cpu" else name for name in names))


def _format_weights(result: VariantResult) -> str:
    if result.is_external:
        return "not known"
    if result.record.weights is None:
        return "not declared"
    names = [f"{name} ({note})" if note else name for name, note in map(parse_weights_entry, result.record.weights)]
    return " and ".join(names) or "none pretrained"


def _format_matching_labels(
    group: ResultGroup, results: Sequence[VariantResult], predicate: Callable[[VariantResult], bool]
) -> str:
    """Return the labels of the `results` that satisfy `predicate`, or "every row" if all do."""
    if all(map(predicate, results)):
        return "every row"
    return ", ".join(label for label, matches in _get_labeled_values(group, results, predicate) if matches)


def _format_grouped_values(
    group: ResultGroup, results: Sequence[VariantResult], format_value: Callable[[VariantResult], str]
) -> str:
    """Group `results` by `format_value`, and return text such as `3 for A, B; none for the rest`."""
    labels_by_value = defaultdict(list)
    for label, value in _get_labeled_values(group, results, format_value):
        labels_by_value[value].append(label)
    *other_values, most_common_value = sorted(labels_by_value, key=lambda value: (len(labels_by_value[value]), value))
    exceptions = [f"{value} for {', '.join(labels_by_value[value])}" for value in other_values]
    return "; ".join([*exceptions, f"{most_common_value} for the rest"]) if other_values else most_common_value


def _get_labeled_values(
    group: ResultGroup, results: Sequence[VariantResult], get_value: Callable[[VariantResult], T]
) -> list[tuple[str, T]]:
    """Return (label, `get_value(result)`) for each of `results`.

    A model's copy-head and training-fraction variants are omitted if its default variant is present and all its results
    have the same value.
    """
    values_by_model = defaultdict(set)
    for result in results:
        values_by_model[result.record.model].add(get_value(result))
    default_models = {result.record.model for result in results if result.record.variant.kind == "default"}
    uniform_models = {model for model in default_models if len(values_by_model[model]) == 1}
    listed_results = [
        result
        for result in results
        if result.record.model not in uniform_models or result.record.variant.kind not in DERIVED_VARIANT_TYPES
    ]
    return [(group.labels[result], get_value(result)) for result in listed_results]
