"""Generates the tables of the README and the manual from the reference runs."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache

from tabulate import tabulate

from bench.registry import Registry
from bench.report.builder import compute_results
from bench.report.tables.renderers import render_markdown_table
from bench.runs.storage.run_store import RECORD_FILE
from bench.tasks import TOPIC
from benchmarks.reference_plan import REFERENCE_DIRECTORY, list_official_experiments, list_planned_runs
from tests.helpers import REPOSITORY_ROOT

GENERATED_BLOCK_PATTERN = re.compile(r"(?<=<!-- generated -->\n\n).*?(?=\n\n<!-- end -->)", re.DOTALL)


@cache
def compute_reference_results():
    return compute_results(REFERENCE_DIRECTORY, [])


def list_official_sections():
    """Return the reference's topic sections on official splits."""
    sections = compute_reference_results().sections
    return [section for section in sections if section.group.task is TOPIC and not section.group.is_reduced]


def render_results_tables():
    """Return the first leaderboard of each official dataset's headline track, without its additions and notes."""
    tables = []
    for section in list_official_sections():
        if section.group.track == section.group.data.headline_track:
            table = section.leaderboards[0]
            header = table.header[: table.header.index("mrr") + 1]
            blocks = [[row[: len(header)] for row in block] for block in table.blocks]
            tables.append(replace(table, title=section.group.title, header=header, blocks=blocks, notes=[]))
    return "\n\n".join(map(render_markdown_table, tables))


def render_reproduction_tables():
    sections = (section for section in list_official_sections() if section.reproduction)
    return "\n\n".join(
        render_markdown_table(replace(section.reproduction, title=section.group.title)) for section in sections
    )


def render_missing_runs_table():
    """Return a Markdown table of the planned runs that are not stored. A run counts for the first line that has it."""
    registry, missing_counts, started_lines, counted_paths = Registry(), defaultdict(Counter), set(), set()
    for experiment in list_official_experiments(registry):
        for components in list_planned_runs(registry, experiment):
            if (path := experiment.output_directory.joinpath("runs", *components, RECORD_FILE)) not in counted_paths:
                counted_paths.add(path)
                if path.exists():
                    started_lines.add(experiment.line)
                else:
                    missing_counts[experiment.line][components[3]] += 1
    rows = []
    for line, counts in missing_counts.items():
        model_counts = ", ".join(f"`{model}` {count}" for model, count in counts.items())
        rows.append([line, counts.total(), model_counts if line in started_lines else "the whole line"])
    return tabulate(rows, ["Line", "Missing runs", "Which"], "github") if rows else "None is missing."


RENDERERS_BY_PATH = {
    REPOSITORY_ROOT / "README.md": render_results_tables,
    REPOSITORY_ROOT / "docs" / "findings.md": render_reproduction_tables,
    REPOSITORY_ROOT / "docs" / "reference.md": render_missing_runs_table,
}


def update_generated_blocks():
    """Replace the generated block of each file in `RENDERERS_BY_PATH`."""
    for path, render_block in RENDERERS_BY_PATH.items():
        text = GENERATED_BLOCK_PATTERN.sub(render_block().replace("\\", r"\\"), path.read_text(encoding="utf-8"))
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    update_generated_blocks()
