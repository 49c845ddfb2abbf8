"""Reads a user's graph from a CSV or TSV file with one edge per line."""

import csv
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from bench.data.corpus import Graph
from bench.data.graphs import Edge, build_graph
from bench.data.readers.field_mapping import FieldMapper, ParseDiagnostics, format_names
from bench.data.readers.text_file import get_format_suffix, read_lines
from bench.data.text.name_normalization import NameNormalizer, fold_text
from bench.errors import BenchError

DELIMITERS = {".tsv": "\t", ".csv": ","}
_EDGE_COLUMNS = FieldMapper(
    "weight relation",
    head="source from start subject src",
    tail="target to end object dst",
    relation="type relations rel predicate label relation_type",
    weight="weights score strength confidence",
)


def read_edge_list(path: Path, topics: Sequence[str], diagnostics: ParseDiagnostics | None = None) -> Graph:
    """Return the graph in `path` over `topics`. Raise `BenchError` if no edge is incident to a topic."""
    graph = build_graph(path.name, topics, _iter_edges(path, topics, diagnostics or ParseDiagnostics()))
    if not len(graph.heads):
        raise BenchError(
            f"{path}: no edge touches a topic of the training split. Use the topics' names for the nodes, such as "
            f"'{topics[0]}', or remove the file."
        )
    return graph


def _iter_edges(path: Path, topics: Sequence[str], diagnostics: ParseDiagnostics) -> Iterator[Edge]:
    """Yield `(head, relation, tail, weight)` for each edge in `path`, with node names normalized to `topics`."""
    rows, normalize_name = _iter_rows(path), NameNormalizer(topics)
    first_rows = list(islice(rows, 20))
    if not first_rows:
        return
    location = f"{path}, line {first_rows[0][0]}"
    try:
        columns = _parse_header([cells for _, cells in first_rows], {fold_text(topic) for topic in topics}, diagnostics)
    except ValueError as error:
        raise BenchError(f"{location}: {error}") from None
    first_data_rows = first_rows[1:] if columns else first_rows
    columns = columns or _infer_columns(first_rows[0][1], location)
    for line_number, cells in chain(first_data_rows, rows):
        location = f"{path}, line {line_number}"
        if len(cells) > len(columns):
            raise BenchError(f"{location}: {len(cells)} columns, where the first line has {len(columns)}.")
        edge = dict(zip(columns, cells, strict=False))
        for endpoint in ("head", "tail"):
            if not edge.get(endpoint):
                raise BenchError(f"{location}: the edge has no {endpoint}. The columns are: {', '.join(columns)}.")
        weight = _parse_float(edge.get("weight") or "1")
        if not 0 < weight < 1e30:
            raise BenchError(f"{location}: the weight '{edge['weight']}' is not a positive number, such as 1.5.")
        yield normalize_name(edge["head"]), edge.get("relation") or "relatedto", normalize_name(edge["tail"]), weight


def _parse_header(rows: list[list[str]], topics: set[str], diagnostics: ParseDiagnostics) -> list[str] | None:
    """Return the field name of each column ("" if it is ignored), or None if `rows[0]` is not a header.

    The head and tail columns may have any names that are not in `topics`.
    """
    first_row = rows[0]
    named_fields = _EDGE_COLUMNS.find_fields(first_row)
    unknown_indices = [index for index, cell in enumerate(first_row) if not _EDGE_COLUMNS.find_fields([cell])]
    numeric_indices = [
        index
        for index in unknown_indices
        if _is_numeric(row[index] for row in rows[1:] if index < len(row) and row[index])
    ]
    if not {"head", "tail"} <= named_fields:
        is_edge = any(
            fold_text(first_row[index]) in topics or _is_numeric([first_row[index]]) for index in unknown_indices
        )
        has_header_evidence = named_fields or len(first_row) - 1 in numeric_indices
        if is_edge or not has_header_evidence or len(first_row) < 3:
            return None
    key_by_field, ignored_keys = _EDGE_COLUMNS.match_keys(tuple(first_row))
    columns = [next((name for name, key in key_by_field.items() if key == cell), "") for cell in first_row]
    if {"head", "tail"} <= named_fields:
        diagnostics.ignored_keys.update(dict.fromkeys(filter(None, ignored_keys)))
        return columns
    unassigned_indices = [index for index in unknown_indices if first_row[index]]
    if "weight" not in columns and len(first_row) - 1 in numeric_indices:
        columns[unassigned_indices.pop()] = "weight"
    missing_fields = [name for name in ("head", "relation", "tail") if name not in columns]
    if len(unassigned_indices) < len(missing_fields) and "relation" in missing_fields:
        missing_fields.remove("relation")
    if len(unassigned_indices) != len(missing_fields):
        raise ValueError(
            f"the header {format_names(first_row)} is unclear. Name the columns head, relation, tail and weight."
        )
    for index, name in zip(unassigned_indices, missing_fields, strict=True):
        columns[index] = name
    diagnostics.add_notice(
        f"The graph's columns {format_names(filter(None, first_row))} are read as {', '.join(filter(None, columns))}."
    )
    return columns


def _is_numeric(cells: Iterable[str]) -> bool:
    """Return whether `cells` is non-empty and every cell parses as a number."""
    numbers = list(map(_parse_float, cells))
    return bool(numbers) and not any(map(math.isnan, numbers))


def _iter_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield `(line_number, cells)` for each non-empty row of `path`, stripped and without trailing empty cells."""
    for line_number, line in read_lines(path):
        try:
            [cells] = csv.reader(
                [line], delimiter=DELIMITERS[get_format_suffix(path)], skipinitialspace=True, strict=True
            )
        except csv.Error as error:
            raise BenchError(f"{path}, line {line_number}: {error}. Check its quotation marks.") from None
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line_number, cells


def _infer_columns(cells: list[str], location: str) -> list[str]:
    """Return the field name of each column of a file without a header, from the `cells` of its first row."""
    if len(cells) == 2:
        return ["head", "tail"]
    if len(cells) == 3 and not math.isnan(_parse_float(cells[2])):
        return ["head", "tail", "weight"]
    if len(cells) in (3, 4):
        return ["head", "relation", "tail", "weight"]
    raise BenchError(
        f"{location}: an edge is head, relation, tail, weight, of which the relation and the weight are optional. "
        f"Found {len(cells)} column(s). Separate them with commas in a .csv file, and with tabs in a .tsv file, and "
        "remove any title line."
    )


def _parse_float(cell: str) -> float:
    """Return `cell` as a float, or NaN if it is not a number."""
    try:
        return float(cell)
    except ValueError:
        return math.nan
