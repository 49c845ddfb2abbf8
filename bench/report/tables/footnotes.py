"""Footnote marks that follow a result's label in every table of metric values, and their explanations."""

from collections.abc import Callable, Collection

from bench.report.results.groups import ResultGroup, VariantResult

FOOTNOTES: dict[str, tuple[Callable[[ResultGroup, VariantResult], bool], str]] = {
    "‡": (
        lambda group, result: result.reached_training_limit,
        "in at least one seed, a step or epoch limit ended training before convergence",
    ),
    "¶": (
        lambda group, result: result.is_stale,
        "the code, settings or inputs have changed since this row was made, so it is neither ranked nor tested",
    ),
    "§": (
        lambda group, result: result.scorer_version < group.scorer_version,
        "an older scorer made this row, so it may differ from the others for that reason alone",
    ),
}


def get_footnote_marks(group: ResultGroup, result: VariantResult) -> str:
    """Return the concatenated footnote marks that apply to `result`."""
    return "".join(mark for mark, (applies, _) in FOOTNOTES.items() if applies(group, result))


def append_footnote_marks(group: ResultGroup, result: VariantResult, label: str | None = None) -> str:
    """Return `label`, by default the label of `result` in `group`, followed by the footnote marks of `result`."""
    return " ".join(filter(None, [label or group.labels[result], get_footnote_marks(group, result)]))


def format_footnotes(group: ResultGroup, results: Collection[VariantResult]) -> list[str]:
    """Return the explanation of each footnote mark that applies to any of `results`."""
    return [
        f"{mark}: {text}."
        for mark, (applies, text) in FOOTNOTES.items()
        if any(applies(group, result) for result in results)
    ]
