"""Tabulate the requests to prompted models, and the fraction of responses that were not directly usable."""

from collections import Counter

from bench.report.results.groups import ResultGroup
from bench.report.tables.footnotes import append_footnote_marks
from bench.report.tables.table import MISSING, Cell, Table, format_fixed

PARTNER_PREFIX = "partner_"
TOTAL_COLUMNS = {"Requests": "requests", "Tokens in": "prompt_tokens", "Tokens out": "completion_tokens"}
FRACTION_COLUMNS = {
    "Empty": ("empty", "requests"),
    "Truncated": ("cut_off", "requests"),
    "Inexact": ("topics_inexact", "topics_named"),
    "Unmatched": ("topics_unmatched", "topics_named"),
}
NOTES = [
    "Sums over seeds. Empty and truncated responses are fractions of the requests, and are scored as they are.",
    "Of the topics that a model named, an inexact one was not on the list and was taken as the nearest topic; "
    "an unmatched one had nothing near it.",
]


def build_usage_table(group: ResultGroup) -> Table | None:
    """Return the table of API usage, or None if there were no requests.

    A run that was evaluated on more dialogues than `group` has is counted only in the group of its sample size.
    """
    labeled_counts: list[tuple[str, Counter[str]]] = []
    partner_counts: Counter[str] = Counter()
    for result in group.results:
        counts: Counter[str] = Counter()
        for run in result.runs:
            counts.update(run.record.counts if run.record.test_dialogues == group.test_dialogues else {})
        labeled_counts.append((append_footnote_marks(group, result), counts))
        partner_counts.update(
            {
                name.removeprefix(PARTNER_PREFIX): count
                for name, count in counts.items()
                if name.startswith(PARTNER_PREFIX)
            }
        )
    labeled_counts.append(("The partner, for all rows", partner_counts))
    rows = [[Cell(label), *_build_usage_cells(counts)] for label, counts in labeled_counts if counts["requests"]]
    if not rows:
        return None
    cached_count, request_count = (sum(counts[name] for _, counts in labeled_counts) for name in ("cached", "requests"))
    notes = NOTES + [f"Of the {request_count:,} requests, {cached_count:,} were served from the cache."] * bool(
        cached_count
    )
    return Table(
        "requests", "Requests and invalid responses", ["Model", *TOTAL_COLUMNS, *FRACTION_COLUMNS], [rows], notes
    )


def _build_usage_cells(counts: Counter[str]) -> list[Cell]:
    def build_fraction_cell(numerator_key: str, denominator_key: str) -> Cell:
        if not counts[denominator_key]:
            return Cell(MISSING)
        return Cell(
            f"{format_fixed(100 * counts[numerator_key] / counts[denominator_key], 1)}%",
            counts[numerator_key] / counts[denominator_key],
        )

    total_cells = [Cell(f"{counts[name]:,}", counts[name]) for name in TOTAL_COLUMNS.values()]
    return [*total_cells, *(build_fraction_cell(*keys) for keys in FRACTION_COLUMNS.values())]
