"""Verify that the table files in a directory match its runs.

A file in the current layout must match exactly. The layouts of other releases have different caption wording and text
columns, so for those only the numbers and their marks must match.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations, product, zip_longest
from pathlib import Path

import numpy as np

from bench.generated_files import GeneratedFiles
from bench.report.analysis.significance import is_unranked
from bench.report.builder import LATEX_DIRECTORY, REPORT_FILENAME, SIGNIFICANCE_FILENAME, Results
from bench.report.results.groups import sort_by_metric
from bench.report.results.loader import find_reply_group
from bench.report.tables.leaderboard import build_leaderboards
from bench.report.tables.renderers import LATEX_HEADER, LAYOUT_MARKER, render_html_table
from bench.scoring.significance import apply_holm_correction

CELL_PARSERS: dict[str, Callable[[str], list[str]]] = {
    ".md": lambda line: re.findall(r"\|((?:\\.|[^|\\])*)(?=\|)", line) if line.startswith("|") else [],
    ".tex": lambda line: line.removesuffix(r" \\").split(" & ") if line.endswith(r" \\") else [],
    ".html": lambda line: re.findall(r"<t[dh]\b(.*?)</t[dh]>", line),
}
"""By file suffix, a function that returns the cells of a line, or an empty list if the line is not a table row."""
NUMERIC_CELL_PATTERN = re.compile(r"\d|(^|>)(–|--)$")
NUMBER_PATTERN = re.compile(r"(?<![\w@=.,+-])[-+]?\d+(?:[,.]\d+)*(?!\w)")
HTML_TABLE_PATTERN = re.compile('<table class="figures">.*?</table>', re.DOTALL)
GENERATED_NAME_PATTERN = re.compile(r".+_(no-)?target_[\w=,+-]+\.tex")
LAYOUT_MARKER_PATTERN = re.compile(r"^(?:%|<!--) (topicbench layout \d+).*$", re.MULTILINE)

NumberedLine = tuple[int, str]


def iter_table_mismatches(directory: Path, results: Results) -> Iterator[str]:
    """Yield a message for each table file in `directory` that is missing, stale or inconsistent with `results`."""
    is_other_layout = has_other_layout(directory)
    is_first_layout = is_other_layout and not LAYOUT_MARKER_PATTERN.search(_read_text(directory / "leaderboard.md"))
    if is_first_layout:
        results = _apply_legacy_correction(results)
    files = results.render_files(full_captions=is_first_layout, order_official_first=not is_other_layout)
    for relative_path, text in files.items():
        path = directory / relative_path
        if not path.exists():
            # significance.csv grows quadratically with the number of results, so a repository may omit it.
            # Another layout may omit a file that would contain only its header.
            if relative_path != SIGNIFICANCE_FILENAME and not (is_other_layout and len(text.splitlines()) == 1):
                yield f"{path} is missing."
        elif path.suffix in CELL_PARSERS and not _has_current_layout(_read_text(path)):
            yield from _iter_number_mismatches(path, text)
        else:
            yield from _iter_first_difference(
                path, *([*enumerate(content.splitlines(), 1)] for content in (_read_text(path), text))
            )
    yield from (f"{path} has no corresponding runs." for path in find_stale_tables(directory, files))
    if is_report_stale(directory, results):
        yield f"The tables in {directory / REPORT_FILENAME} are not those that the run records give."


def has_other_layout(directory: Path) -> bool:
    """Return whether the tables in `directory` have another release's layout.

    CSV files cannot contain a layout marker, so the marker of `leaderboard.md` applies to the whole directory.
    """
    return (directory / "leaderboard.md").exists() and not _has_current_layout(_read_text(directory / "leaderboard.md"))


def find_stale_tables(output_directory: Path, current_files: dict[str, str]) -> list[Path]:
    """Return the generated LaTeX files that are not in `current_files`. A user's files and copies are excluded."""
    generated_files, stale_paths = GeneratedFiles(output_directory), []
    for path in sorted(output_directory.glob(f"{LATEX_DIRECTORY}/*.tex")):
        if (name := f"{LATEX_DIRECTORY}/{path.name}") not in current_files and (
            GENERATED_NAME_PATTERN.fullmatch(path.name) and path.read_bytes().startswith(LATEX_HEADER.encode())
            if generated_files.has_unlisted_tables
            else generated_files.is_unmodified(name)
        ):
            stale_paths.append(path)
    return stale_paths


def is_report_stale(directory: Path, results: Results) -> bool:
    """Return whether `report.html` exists and its tables differ from `results`.

    Plots are not compared, since they depend on the matplotlib version.
    """
    if not (directory / REPORT_FILENAME).exists():
        return False
    page = _read_text(directory / REPORT_FILENAME)
    expected_tables = results.tables + results.supplementary_tables * _has_current_layout(page)
    table_lists = [HTML_TABLE_PATTERN.findall(page), [render_html_table(table) for table in expected_tables]]
    if not _has_current_layout(page):
        table_lists = [
            ["\n".join(row for _, row in _parse_table_rows(table, ".html")) for table in tables]
            for tables in table_lists
        ]
    return sorted(table_lists[0]) != sorted(table_lists[1])


def _apply_legacy_correction(results: Results) -> Results:
    """Return `results` with the Holm's correction of release 0.1.0.

    That release corrected the tests of an unranked result for every pair in its block.
    """
    groups = [section.group for section in results.sections]
    sections = []
    for section in results.sections:
        group, tests = section.group, dict(section.tests)
        for block, metric in product(group.blocks, group.metrics):
            keys = [
                (metric, result_a, result_b) for result_a, result_b in combinations(sort_by_metric(block, metric), 2)
            ]
            for key, p_holm in zip(
                keys, apply_holm_correction(np.array([tests[key].p for key in keys])).tolist(), strict=True
            ):
                if any(map(is_unranked, key[1:])):
                    tests[key] = replace(tests[key], p_holm=p_holm)
        tables = build_leaderboards(group, tests, find_reply_group(group, groups))
        sections.append(replace(section, tests=tests, leaderboards=tables + section.leaderboards[len(tables) :]))
    return replace(results, sections=sections)


def _has_current_layout(text: str) -> bool:
    return LAYOUT_MARKER in LAYOUT_MARKER_PATTERN.findall(text)


def _iter_first_difference(
    path: Path, actual_lines: list[NumberedLine], expected_lines: list[NumberedLine]
) -> Iterator[str]:
    """Yield a message for the first line at which `actual_lines` and `expected_lines` differ, if any."""
    fill_line = (actual_lines[-1][0] + 1 if actual_lines else 1, "nothing")
    for (line_number, actual), (_, expected) in zip_longest(actual_lines, expected_lines, fillvalue=fill_line):
        if actual != expected:
            yield f"{path}, line {line_number}, has `{actual}`, but the run records give `{expected}`."
            return


def _iter_number_mismatches(path: Path, expected_text: str) -> Iterator[str]:
    """Yield messages for the first table row and first caption number in `path` that differ from `expected_text`."""
    actual_text = _read_text(path)
    yield from _iter_first_difference(
        path, _parse_table_rows(actual_text, path.suffix), _parse_table_rows(expected_text, path.suffix)
    )
    remaining_counts = Counter(number for _, number in _parse_caption_numbers(expected_text, path.suffix))
    for line_number, number in _parse_caption_numbers(actual_text, path.suffix):
        remaining_counts[number] -= 1
        if remaining_counts[number] < 0:
            yield f"{path}, line {line_number}, has `{number}` in a caption, which the run records do not give."
            return


def _parse_table_rows(text: str, suffix: str) -> list[NumberedLine]:
    """Return the line number and the joined name and numeric cells of each table row in `text`."""
    rows = []
    for line_number, line in enumerate(text.splitlines(), 1):
        name, *cells = [cell.strip() for cell in CELL_PARSERS[suffix](line)] or [""]
        if numeric_cells := [*filter(NUMERIC_CELL_PATTERN.search, cells)]:
            rows.append((line_number, " | ".join([name, *numeric_cells])))
    return rows


def _parse_caption_numbers(text: str, suffix: str) -> list[NumberedLine]:
    """Return (line number, number) for each number in `text` outside the table rows and the layout marker."""
    lines = enumerate(LAYOUT_MARKER_PATTERN.sub("", text).splitlines(), 1)
    return [
        (line_number, number)
        for line_number, line in lines
        if not CELL_PARSERS[suffix](line)
        for number in NUMBER_PATTERN.findall(line)
    ]


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")
