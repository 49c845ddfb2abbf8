"""Resolve user-supplied names to stored result groups and results."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from bench.arguments import Names, parse_names
from bench.errors import BenchError, make_unknown_name_error
from bench.report.results.groups import ResultGroup
from bench.report.results.loader import load_baseline_paths, load_result_groups


def load_stored_groups(output_directory: str | Path, baselines: Names) -> list[ResultGroup]:
    """Load the result groups of `output_directory` with `baselines`, or with its saved baselines if none is passed.

    No file is written, so `baselines` is not saved.
    """
    return load_result_groups(Path(output_directory), list_directories(output_directory, baselines)[1:])


def list_directories(output_directory: str | Path, baselines: Names) -> list[Path]:
    """Return `output_directory`, followed by `baselines`, or by its saved baselines if none is passed."""
    directory = Path(output_directory)
    return [directory, *([*map(Path, parse_names(baselines))] or load_baseline_paths(directory))]


def resolve_tracks(groups: Sequence[ResultGroup], requested_names: Sequence[str]) -> list[tuple[str, str]]:
    """Return (dataset, track) for each `dataset` or `dataset/track` in `requested_names`, or for all if it is empty.

    A dataset name resolves to its headline track, or to the other track if only that one has runs.
    """
    tracks_by_name: dict[str, tuple[str, str]] = {}
    for group in groups:
        tracks_by_name.setdefault(group.dataset, (group.dataset, group.track))
        tracks_by_name[f"{group.dataset}/{group.track}"] = group.dataset, group.track
    selected_tracks = [
        tracks_by_name[_resolve_name("dataset", name, tracks_by_name)]
        for name in requested_names or [group.dataset for group in groups]
    ]
    return list(dict.fromkeys(selected_tracks))


def resolve_result_name(raw_name: str, groups: Sequence[ResultGroup]) -> str:
    """Return the `VariantResult.name` that matches `raw_name`, which is `model` or `model/variant`."""
    return _resolve_name("row", raw_name.removesuffix("/default"), _list_result_names(groups))


def resolve_result_names(raw_names: Names, groups: Sequence[ResultGroup]) -> list[str]:
    """Return the distinct result names that match `raw_names`.

    A variant name may contain commas, so the longest sequence of comma-separated tokens that names a result is used.
    """
    tokens, valid_names, resolved_names = (
        [*map(str, parse_names(raw_names))],
        {name.lower() for name in _list_result_names(groups)},
        [],
    )
    while tokens:
        max_token_count = len(tokens) if isinstance(raw_names, str) else 1
        token_count = next(
            (count for count in range(max_token_count, 1, -1) if ",".join(tokens[:count]).lower() in valid_names), 1
        )
        resolved_names.append(resolve_result_name(",".join(tokens[:token_count]), groups))
        del tokens[:token_count]
    return list(dict.fromkeys(resolved_names))


def parse_display_names(
    raw_names: Mapping[str, str] | Sequence[str] | None, groups: Sequence[ResultGroup]
) -> dict[str, str]:
    """Return display names by result name.

    `raw_names` is a mapping, or `ROW=TEXT` strings in which both sides may contain an equals sign.
    """
    if isinstance(raw_names, Mapping):
        return {resolve_result_name(name, groups): text for name, text in raw_names.items()}
    names_by_length, display_names = sorted(_list_result_names(groups), key=len, reverse=True), {}
    for entry in [raw_names] if isinstance(raw_names, str) else raw_names or ():
        raw_name = next((name for name in names_by_length if entry.lower().startswith(f"{name.lower()}=")), None)
        raw_name = raw_name or entry.partition("=")[0]
        if not (text := entry[len(raw_name) + 1 :].strip()):
            raise BenchError(f"'{entry}' gives no display name. Write ROW=TEXT.")
        display_names[resolve_result_name(raw_name, groups)] = text
    return display_names


def _list_result_names(groups: Sequence[ResultGroup]) -> list[str]:
    return sorted({result.name for group in groups for result in group.results})


def _resolve_name(category: str, raw_name: str, valid_names: Iterable[str]) -> str:
    """Return the item of `valid_names` that matches `raw_name`. Letter case matters only if several items match."""
    matches = [name for name in valid_names if name.lower() == raw_name.lower()]
    if not matches:
        raise make_unknown_name_error(category, raw_name, valid_names)
    return raw_name if raw_name in matches else matches[0]
