"""Describe a result's additions to its method: declared enhancements, a mask, pretrained weights and a graph."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from bench.report.results.groups import ResultGroup, VariantResult
from bench.report.tables.table import Cell

ENHANCEMENT_HEADING = "Additions"
TARGET_BONUS, MASK, PRETRAINED, EMBEDDINGS = "target bonus", "mask", "pretrained", "embeddings only"
DESCRIPTIONS = {
    TARGET_BONUS: "a learned bonus for the target's topics",
    MASK: "it ranks a shortlist of topics above all others",
    PRETRAINED: "it uses a pretrained network",
    EMBEDDINGS: "pretrained embeddings, without pretrained layers",
}
ABBREVIATIONS = {TARGET_BONUS: "bonus", PRETRAINED: "pretr.", EMBEDDINGS: "embed."}
"""Abbreviated enhancement names for the terminal."""


@dataclass(frozen=True)
class EnhancementColumn:
    cells: dict[VariantResult, Cell]
    """The cell of each result. Empty if no result has an enhancement."""
    notes: list[str]
    abbreviation_legend: str
    """Explains the abbreviations in the cells' `short_text`."""


def build_enhancement_column(group: ResultGroup, results: Collection[VariantResult]) -> EnhancementColumn:
    enhancements_by_result = {result: _list_enhancements(group, result) for result in results}
    names = list(dict.fromkeys(name for enhancements in enhancements_by_result.values() for name in enhancements))
    if not names:
        return EnhancementColumn({}, [], "")
    cells = {}
    for result, enhancements in enhancements_by_result.items():
        has_undeclared_weights = result.record.weights is None
        short_text = " ".join(
            [*(ABBREVIATIONS.get(name, name) for name in enhancements), *["?"] * has_undeclared_weights]
        )
        cells[result] = Cell(
            ", ".join([*enhancements, *["weights not declared"] * has_undeclared_weights]), short_text=short_text
        )
    notes = [f"{name.capitalize()}: {description}." for name, description in DESCRIPTIONS.items() if name in names]
    legend_entries = [f"{abbreviation} = {name}" for name, abbreviation in ABBREVIATIONS.items() if name in names]
    legend_entries += ["? = weights not declared"] * any(result.record.weights is None for result in results)
    return EnhancementColumn(cells, notes, f"{', '.join(legend_entries)}." if legend_entries else "")


def _list_enhancements(group: ResultGroup, result: VariantResult) -> list[str]:
    """Return the names of the enhancements that apply to `result` on the track of `group`."""
    declared = [
        enhancement for enhancement in result.record.card.aids if enhancement != TARGET_BONUS or group.track == "target"
    ]
    weight_categories = sorted({_classify_weights(entry) for entry in result.record.weights or []})
    graph = result.record.graph
    graph_names = [f"{graph.name} graph"] if graph and graph.name else []
    return [*declared, *[MASK] * ("mask_coverage" in result.samples), *weight_categories, *graph_names]


def parse_weights_entry(entry: str) -> tuple[str, str]:
    """Split an `entry` of `RunRecord.weights`, which is `name` or `name (note)`, into (name, note)."""
    match = re.fullmatch(r"(.*?) \((.*)\)", entry)
    name, note = match.groups() if match else (entry, "")
    # Reduce a local model's absolute path to its last component, so that the table is machine-independent.
    return name.rstrip("/").rpartition("/")[2] if name.startswith("/") else name, note


def _classify_weights(entry: str) -> str:
    """Return the enhancement name for a weights `entry`: embeddings only, untrained or pretrained."""
    name, note = parse_weights_entry(entry)
    if re.search(r"embeddings only|only [\w ]*embeddings", note, re.IGNORECASE):
        return EMBEDDINGS
    if re.search(r"untrained|not (pre)?trained", note, re.IGNORECASE):
        return f"untrained {name.rpartition('/')[2]}"
    return PRETRAINED
