"""Compute all results from the runs of an output directory, and render the text of each table file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd
from rich.console import Console
from rich.text import Text

from bench.metrics.storage import load_metric_scores
from bench.report.analysis.significance import (
    AblationGroup,
    PairwiseTests,
    build_ablation_groups,
    run_significance_tests,
)
from bench.report.results.groups import ResultGroup, VariantResult
from bench.report.results.loader import find_reply_group, load_result_groups
from bench.report.tables import renderers
from bench.report.tables.ablations import (
    build_ablation_table,
    build_persona_table,
    build_slice_table,
)
from bench.report.tables.api_usage import build_usage_table
from bench.report.tables.captions import build_caption, exclude_provenance, format_provenance
from bench.report.tables.costs import build_cost_table
from bench.report.tables.data_scaling import build_scaling_table
from bench.report.tables.leaderboard import ADDED_TABLE_NAME, LEGEND, build_leaderboards
from bench.report.tables.published import build_published_table, build_reproduction_table
from bench.report.tables.ratings import (
    RATING_LIST,
    RATINGS_PATH,
    RatingSummary,
    build_ratings_table,
    read_json_list,
    summarize_ratings,
)
from bench.report.tables.reliance import RelianceTests, build_reliance_table, measure_reliance
from bench.report.tables.table import Table, format_fixed

LATEX_DIRECTORY = "latex"
REPORT_FILENAME = "report.html"
SIGNIFICANCE_FILENAME = "significance.csv"
SCORE_COLUMNS = ["dataset", "track", "model", "variant", "metric", "mean", "low", "high", "seeds"]
TEST_COLUMNS = ["dataset", "track", "metric", "a", "b", "difference", "t", "df", "p", "p_holm", "p_seeds"]
RELIANCE_COLUMNS = ["dataset", "track", "model", "variant", "input", "metric", "difference", "p"]


@dataclass(frozen=True, eq=False)
class Section:
    """A result group with its significance tests and tables."""

    group: ResultGroup
    tests: PairwiseTests
    ratings: RatingSummary | None
    leaderboards: list[Table]
    ablation_tables: dict[AblationGroup, Table]
    personas: Table | None
    published: Table | None
    reliance: RelianceTests
    reliance_table: Table | None
    scaling_table: Table | None
    usage: Table | None

    @property
    def main_tables(self) -> list[Table]:
        """The leaderboards and the API usage table."""
        return [*self.leaderboards, *filter(None, [self.usage])]

    @property
    def summary_tables(self) -> list[Table]:
        """The tables that a terminal or a notebook shows: the first leaderboard, added metrics and API usage."""
        added_tables = [table for table in self.leaderboards[1:] if table.name == ADDED_TABLE_NAME]
        return [*self.leaderboards[:1], *added_tables, *filter(None, [self.usage])]

    def get_table_title(self, table: Table) -> str:
        return self.group.title if table in self.leaderboards[:1] else table.title

    @property
    def notes(self) -> list[str]:
        """The caption notes that are common to all leaderboards."""
        return [*build_caption(self.group, self.group.entries), LEGEND] if self.leaderboards else []

    @cached_property
    def slices(self) -> Table | None:
        """The table of the headline metric by label slice, if available."""
        return build_slice_table(self.group)

    @cached_property
    def costs(self) -> Table | None:
        return build_cost_table(self.group)

    @cached_property
    def reproduction(self) -> Table | None:
        return build_reproduction_table(self.group)

    def render_latex(self, table: Table) -> str:
        """Return `table`, which belongs to this section, as a LaTeX float."""
        shared_notes = self.notes if table in self.main_tables else []
        notes = [f"{self.group.title}. {table.title}.", table.introduction, *shared_notes, *table.notes]
        return renderers.render_latex_table(table, notes)

    @property
    def analysis_tables(self) -> list[Table]:
        """The reliance, data scaling, ablation and persona tables."""
        return [*filter(None, [self.reliance_table, self.scaling_table, *self.ablation_tables.values(), self.personas])]


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """The results of an output directory, as returned by `bench.run`, `bench.score` and `bench.write_report`.

    Attributes:
        sections: The significance tests and tables of each result group.
    """

    sections: list[Section]

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The contents of `scores.csv`: mean, 95% interval and seed count for each variant and metric."""
        return pd.DataFrame(
            [row for section in self.sections for row in _iter_score_rows(section)], columns=SCORE_COLUMNS
        )

    @cached_property
    def significance(self) -> pd.DataFrame:
        """The contents of `significance.csv`: one row for each pairwise test."""
        return pd.DataFrame(
            [row for section in self.sections for row in _iter_test_rows(section)], columns=TEST_COLUMNS
        )

    @cached_property
    def reliance(self) -> pd.DataFrame:
        """The contents of `reliance.csv`: the change in each metric when one model input is permuted."""
        rows = [row for section in self.sections for row in _iter_reliance_rows(section)]
        return pd.DataFrame(rows, columns=RELIANCE_COLUMNS)

    @property
    def tables(self) -> list[Table]:
        """The tables of the HTML report, apart from `supplementary_tables`."""
        optional_tables = (
            table
            for section in self.sections
            for table in (*section.main_tables, *section.analysis_tables, section.published, section.slices)
        )
        return [table for table in optional_tables if table]

    @property
    def supplementary_tables(self) -> list[Table]:
        """The cost and reproduction tables, which only the HTML report has, and only in the current layout."""
        return [table for section in self.sections for table in (section.costs, section.reproduction) if table]

    def __repr__(self) -> str:
        tables = ((section, table) for section in self.sections for table in section.summary_tables)
        titled_tables = (replace(table, title=section.get_table_title(table), notes=[]) for section, table in tables)
        return "\n\n".join(map(renderers.render_markdown_table, titled_tables)) or "No results."

    def _repr_html_(self) -> str:
        return renderers.render_notebook_tables(
            [
                (section.get_table_title(table), table, exclude_provenance([*section.notes, *table.notes]))
                for section in self.sections
                for table in section.summary_tables
            ]
        )

    def print(self) -> None:
        """Print the main leaderboard and the API usage table of each result group to the terminal."""
        console, printed_notes = Console(), {""}
        for section in sorted(self.sections, key=lambda section: not section.group.is_reduced):  # The last is in view.
            for table in section.summary_tables:
                fitted_table = renderers.drop_optional_columns(table, console)
                console.print(Text(f"\n{section.get_table_title(table)}", style="bold"))
                for chunk in renderers.render_terminal_tables(fitted_table, console):
                    console.print(chunk, "")
                omitted_columns = ", ".join(name for name in table.header if name not in fitted_table.header)
                notes = [
                    table.abbreviation_legend,
                    table.introduction,
                    *exclude_provenance([*section.notes, *table.notes]),
                ]
                notes = [note for note in notes if note not in printed_notes] + [
                    f"Not shown: {omitted_columns}."
                ] * bool(omitted_columns)
                printed_notes.update(notes)
                console.print(Text(" ".join(notes), style="dim"))
        if any(section.leaderboards for section in self.sections):
            console.print(Text("\nleaderboard.md has every column, and the provenance of each row.", style="dim"))

    def render_files(self, full_captions: bool = False, order_official_first: bool = True) -> dict[str, str]:
        """Return the text of each table file, by path relative to the output directory.

        If `full_captions` is true, each Markdown table repeats its provenance notes, as in release 0.1.0.
        Earlier layouts also order the Markdown sections by dataset name alone.
        """
        latex_files = {
            get_latex_path(section.group, table): section.render_latex(table)
            for section in self.sections
            for table in (*section.main_tables, *section.analysis_tables)
        }
        sections = sorted(self.sections, key=lambda section: order_official_first and section.group.is_reduced)
        leaderboard_blocks = _render_markdown_blocks(
            [(section.group, section.main_tables, section.notes) for section in sections], full_captions
        )
        ablation_blocks = _render_markdown_blocks(
            [(section.group, section.analysis_tables, []) for section in sections], full_captions
        )
        return {
            "scores.csv": renderers.render_csv(self.scores),
            SIGNIFICANCE_FILENAME: renderers.render_csv(self.significance),
            "reliance.csv": renderers.render_csv(self.reliance),
            "leaderboard.md": renderers.render_markdown_page("Leaderboard", leaderboard_blocks),
            "ablations.md": renderers.render_markdown_page(
                "Ablations and other studies", ablation_blocks or ["None have been run."]
            ),
            **latex_files,
        }


def get_latex_path(group: ResultGroup, table: Table) -> str:
    """Return the path of the LaTeX file of `table`, relative to the output directory."""
    return f"{LATEX_DIRECTORY}/{group.file_stem}_{table.name}.tex"


def _render_markdown_blocks(
    group_tables: Sequence[tuple[ResultGroup, list[Table], list[str]]], full_captions: bool
) -> list[str]:
    """Return the Markdown blocks of each (group, tables, shared notes) in `group_tables`, then of their provenance."""
    blocks, provenance_blocks = [], []
    for group, tables, shared_notes in (entry for entry in group_tables if entry[1]):
        title = renderers.escape_markdown(group.title)
        blocks += [
            f"## {title}",
            renderers.escape_markdown(" ".join(shared_notes if full_captions else exclude_provenance(shared_notes))),
        ]
        rendered_notes = set(shared_notes)
        for table in tables:
            notes = [note for note in exclude_provenance(table.notes) if note not in rendered_notes]
            rendered_notes.update(notes if shared_notes else [])
            blocks.append(renderers.render_markdown_table(table if full_captions else replace(table, notes=notes)))
        provenance_blocks += [f"### {title}", *map(renderers.escape_markdown, format_provenance(tables, shared_notes))]
    provenance_blocks = ["## Provenance", *provenance_blocks] if provenance_blocks and not full_captions else []
    return [*filter(None, blocks), *provenance_blocks]


def compute_results(output_directory: Path, baselines: Sequence[Path]) -> Results:
    """Load the runs of `output_directory` and `baselines`, and compute each group's tests and tables."""
    groups = load_result_groups(output_directory, baselines)
    ratings = read_json_list(output_directory / RATINGS_PATH, RATING_LIST)
    judge_scores = load_metric_scores([output_directory, *baselines]) if ratings else {}
    sections = []
    for group in (
        _select_reported_results(loaded_group)
        for loaded_group in groups
        if not all(result.from_baseline for result in loaded_group.results)
    ):
        tests, summary = run_significance_tests(group), summarize_ratings(group, ratings, judge_scores)
        tables = build_leaderboards(group, tests, find_reply_group(group, groups))
        tables += [build_ratings_table(group, summary)] if summary else []
        ablation_tables = {
            ablation_group: build_ablation_table(group, ablation_group, tests)
            for ablation_group in build_ablation_groups(group)
        }
        reliance = measure_reliance(group)
        sections.append(
            Section(
                group,
                tests,
                summary,
                tables,
                ablation_tables,
                personas=build_persona_table(group),
                published=build_published_table(group),
                reliance=reliance,
                reliance_table=build_reliance_table(group, reliance),
                scaling_table=build_scaling_table(group, tests),
                usage=build_usage_table(group),
            )
        )
    return Results(sections)


def _select_reported_results(group: ResultGroup) -> ResultGroup:
    """Return `group` without the non-leaderboard variants of models that were only evaluated on a larger sample."""
    sampled_models = {
        run.record.model
        for result in group.results
        for run in result.runs
        if run.record.test_dialogues == result.test_dialogues
    }
    return replace(
        group,
        results=tuple(
            result for result in group.results if result.is_leaderboard_entry or result.record.model in sampled_models
        ),
    )


def _iter_score_rows(section: Section) -> Iterator[list[object]]:
    """Yield the rows of `section` for `SCORE_COLUMNS`, including those of human ratings."""
    for result in section.group.results:
        metric_values = [
            (metric, result.get_metric_value(metric), *result.intervals[metric], len(sample.metric_values))
            for metric, sample in result.samples.items()
        ]
        if section.ratings:
            metric_values += [
                (metric, *estimate, 1) for metric, estimate in section.ratings.estimates.get(result, {}).items()
            ]
        for metric, *estimate, seed_count in metric_values:
            yield [
                *_get_key_columns(section.group, result),
                metric,
                *(_round_value(value, 6) for value in estimate),
                seed_count,
            ]


def _iter_test_rows(section: Section) -> Iterator[list[object]]:
    """Yield the rows of `section` for `TEST_COLUMNS`."""
    group, suffix = section.group, section.group.suffix
    for (metric, result_a, result_b), test in section.tests.items():
        statistics = _round_value(test.difference, 6), _round_value(test.t, 3), _round_value(test.df, 1)
        p_values = (float(f"{p_value:.3g}") for p_value in (test.p, test.p_holm, test.p_seeds))
        yield [
            group.dataset,
            group.track,
            metric,
            result_a.name + suffix,
            result_b.name + suffix,
            *statistics,
            *p_values,
        ]


def _iter_reliance_rows(section: Section) -> Iterator[list[object]]:
    """Yield the rows of `section` for `RELIANCE_COLUMNS`."""
    for (result, input_name, metric), test in section.reliance.items():
        yield [
            *_get_key_columns(section.group, result),
            input_name,
            metric,
            _round_value(test.difference, 6),
            float(f"{test.p:.3g}"),
        ]


def _get_key_columns(group: ResultGroup, result: VariantResult) -> list[str]:
    """Return the dataset, track, model and variant columns of `result`."""
    return [group.dataset, group.track, result.record.model, result.record.variant.name + group.suffix]


def _round_value(value: float, decimals: int) -> float:
    """Round `value` to `decimals` decimals and at most six significant digits, so that it is equal on every CPU."""
    return float(f"{float(format_fixed(value, decimals)):.6g}")
