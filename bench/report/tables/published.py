"""Build the tables that set measured values beside published ones."""

from collections.abc import Iterator

from bench.metadata import PublishedResult
from bench.report.results.groups import ResultGroup, VariantResult, sort_by_metric
from bench.report.tables.costs import build_cost_cell
from bench.report.tables.footnotes import append_footnote_marks, format_footnotes
from bench.report.tables.table import MISSING, Cell, Table, build_metric_cell, format_metric_value
from bench.scoring.metrics import CUTOFFS

REPRODUCTION_MARGIN = 0.03
"""The largest difference in any Hit@k at which a published result counts as reproduced."""
HIT_METRICS = [f"hit@{cutoff}" for cutoff in CUTOFFS]
SLOT_NOTE = "By slot: each label of a turn gets its own ranking, and the true dialogue act is given."


def build_published_table(group: ResultGroup) -> Table | None:
    """Return the table of each model's measured values above its published values, or None if none are published."""
    if not (published_by_result := _find_published_results(group)):
        return None
    published_metrics = {
        metric for entries in published_by_result.values() for entry in entries for metric in entry.figures
    }
    metrics = [metric for metric in group.metrics if metric in published_metrics]
    full_size_cell = Cell(f"{group.data.full_train:,} dialogues" if group.data.full_train else "the full dataset")
    blocks = []
    for result, entries in published_by_result.items():
        block = list(_iter_measured_rows(group, result, entries, metrics))
        for entry in entries:
            metric_cells = [_build_published_cell(metric, entry.figures.get(metric)) for metric in metrics]
            block.append(
                [Cell(group.labels[result]), Cell(entry.source), *metric_cells, full_size_cell, Cell(entry.protocol)]
            )
        blocks.append(block)
    notes = ["Published figures come from other protocols and training data. They are not measurements made here."]
    introduction = "A gap may come from the training data, the model's size or the protocol: see the last two columns."
    if (ceiling := _get_ceiling(group)) < 1:
        introduction += f" Here no hit@1 can exceed {format_metric_value('hit@1', ceiling)}: {explain_ceiling(group)}."
    return Table(
        "published",
        "Published figures, for reference",
        ["Model", "Source", *metrics, "Trained on", "How that source scored it"],
        blocks,
        [*notes, *format_footnotes(group, published_by_result)],
        introduction,
    )


def build_reproduction_table(group: ResultGroup) -> Table | None:
    """Return each published Hit@k beside ours under the same protocol, or None unless `group` has the official data."""
    if not group.data.full_train or group.is_reduced:
        return None
    rows, results = [], []
    for result, entries in _find_published_results(group).items():
        for entry in (entry for entry in entries if set(HIT_METRICS) <= entry.figures.keys()):
            prefix = "slot_" * _is_scored_by_slot(group, entry)
            if not all(prefix + metric in result.samples for metric in HIT_METRICS):
                continue
            gap = max((result.get_metric_value(prefix + name) - entry.figures[name] for name in HIT_METRICS), key=abs)
            verdict = "yes" if abs(gap) <= REPRODUCTION_MARGIN else "no, higher" if gap > 0 else "no, lower"
            value_cells = [
                cell
                for name in HIT_METRICS
                for cell in (_build_published_cell(name, entry.figures[name]), build_metric_cell(result, prefix + name))
            ]
            labels = append_footnote_marks(group, result), entry.source, "by slot" if prefix else "by label"
            rows.append([*map(Cell, labels), *value_cells, Cell(verdict)])
            results.append(result)
    if not rows:
        return None
    header = [
        "Model",
        "Source",
        "Protocol",
        *(f"{side} {name}" for name in HIT_METRICS for side in ("published", "our")),
    ]
    notes = [
        f"Reproduced: all three of our figures are within {REPRODUCTION_MARGIN} of the published ones.",
        f"Our rows have the {' and '.join(sorted({result.record.profile for result in results}))} profile.",
        *[f"{SLOT_NOTE} It applies where the published hit@1 exceeds the ceiling of one ranking per turn."]
        * any(row[2].text == "by slot" for row in rows),
        *format_footnotes(group, results),
    ]
    return Table("reproduction", "Published against reproduced figures", [*header, "Reproduced"], [rows], notes)


def explain_ceiling(group: ResultGroup) -> str:
    """Return the reasons why Hit@1 cannot reach 1 on the test dialogues of `group`."""
    totals = next(result for result in group.results if "ceiling@1" in result.samples).runs[0].scores.sum()
    reasons = [
        "a turn with several labels has only one ranking" * bool(totals["labels"] > totals["turns"]),
        "some turns have no label that is in the topic list" * bool(totals["turns"] > totals["ceiling@1"]),
    ]
    return ", and ".join(filter(None, reasons))


def _find_published_results(group: ResultGroup) -> dict[VariantResult, list[PublishedResult]]:
    """Return the published results on the dataset and track of `group`, for each default row that has any."""
    published_by_result = {
        result: [
            entry
            for entry in result.record.card.published
            if (entry.family, entry.track) == (group.data.family, group.track) and set(entry.figures) & {*group.metrics}
        ]
        for result in group.entries
        if result.record.variant.kind == "default"
    }
    return {result: entries for result, entries in published_by_result.items() if entries}


def _iter_measured_rows(
    group: ResultGroup, result: VariantResult, entries: list[PublishedResult], metrics: list[str]
) -> Iterator[list[Cell]]:
    """Yield the row of `result` under our protocol, and by slot if any of its published `entries` is scored so."""
    size = build_cost_cell(result, "parameters", "")
    model_text = f"{result.record.profile} profile" + f", {size.text} parameters" * bool(size.value)
    protocols = {"": f"this benchmark's, {model_text}"}
    if "slot_hit@1" in result.samples and any(_is_scored_by_slot(group, entry) for entry in entries):
        protocols["slot_"] = f"The same predictions. {SLOT_NOTE}"
    for prefix, protocol in protocols.items():
        yield [
            Cell(append_footnote_marks(group, result)),
            Cell("measured here" + ", by slot" * bool(prefix)),
            *(build_metric_cell(result, prefix + metric) for metric in metrics),
            Cell(f"{group.data.dialogues['train']:,} dialogues"),
            Cell(protocol),
        ]


def _get_ceiling(group: ResultGroup) -> float:
    return next((result.get_metric_value("ceiling@1") for result in sort_by_metric(group.results, "ceiling@1")), 1)


def _is_scored_by_slot(group: ResultGroup, entry: PublishedResult) -> bool:
    return entry.figures.get("hit@1", 0) > _get_ceiling(group)


def _build_published_cell(metric: str, value: float | None) -> Cell:
    return Cell(MISSING) if value is None else Cell(format_metric_value(metric, value), value)
