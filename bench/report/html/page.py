"""Render `report.html` as a single self-contained file."""

import math
from itertools import product
from pathlib import Path

from markupsafe import Markup

from bench.errors import BenchError
from bench.report.analysis.significance import AblationGroup, find_test, is_unranked
from bench.report.builder import Results, Section
from bench.report.html import charts, plots
from bench.report.html.cost_charts import build_cost_charts
from bench.report.html.example_browser import build_example_browsers
from bench.report.html.glossary import SELF_PLAY_TERMS, TERMS
from bench.report.html.plots import Plot
from bench.report.html.summary import build_summary, iter_missing_star_notes
from bench.report.html.transcripts import sample_transcripts
from bench.report.results.groups import ResultGroup, VariantResult, sort_by_metric
from bench.report.tables.ablations import get_ablation_metrics
from bench.report.tables.captions import exclude_provenance, format_provenance
from bench.report.tables.data_scaling import sort_scaling_series
from bench.report.tables.footnotes import append_footnote_marks, format_footnotes
from bench.report.tables.renderers import LAYOUT_MARKER, get_template_environment, render_html_table
from bench.report.tables.table import Table
from bench.scoring.significance import SIGNIFICANCE_LEVEL
from bench.tasks import SELF_PLAY, TOPIC

ComparisonMatrix = dict[VariantResult, list[tuple[str, str]]]
"""For each result, the (outcome, corrected p-value) against every result."""


def render_page(output_directory: Path, results: Results, plot_topic: str | None, include_examples: bool) -> str:
    """Return the HTML of the report. It contains dataset text only if `include_examples` is true."""
    groups = [section.group for section in results.sections]
    browsers = build_example_browsers(output_directory, groups, plot_topic) if include_examples else []
    if plot_topic and not browsers:
        raise BenchError(
            f"--figure-topic '{plot_topic}' needs the dataset's text, which this report does not have. "
            "Omit --figure-topic, or run and report with --cases."
        )
    sections = sorted(results.sections, key=lambda section: _get_sort_key(section.group))
    primary_sections = [section for section in sections if not section.group.is_reduced] or sections
    scaling_models = sorted(
        {result.record.model for group in groups for result in group.results if result.is_train_subset}
    )
    template = get_template_environment().get_template("report.html")
    return template.render(
        layout_marker=LAYOUT_MARKER,
        sections=sections,
        main_sections=_select_main_sections(primary_sections),
        folded_sections=sections[len(primary_sections) :],
        browsers=browsers,
        terms=TERMS
        | (SELF_PLAY_TERMS if any(group.task is SELF_PLAY for group in groups) else {})
        | _get_trivial_baseline_terms(groups),
        lower_is_better=sorted(
            {name for group in groups for name, spec in group.specs.items() if not spec.higher_is_better}
        ),
        render_html_table=lambda table: Markup(render_html_table(table)),
        build_scaling_plot=lambda group: Plot(
            plots.plot_data_scaling(group, sort_scaling_series(group), scaling_models), "Means over seeds."
        ),
        charts=charts,
        build_cost_charts=build_cost_charts,
        build_summary=build_summary,
        iter_missing_star_notes=iter_missing_star_notes,
        append_footnote_marks=append_footnote_marks,
        format_footnotes=format_footnotes,
        exclude_provenance=exclude_provenance,
        format_provenance=format_provenance,
        get_block_titles=_get_block_titles,
        build_comparison_matrices=_build_comparison_matrices,
        build_ablation_plot=_build_ablation_plot,
        build_self_play_plot=_build_self_play_plot,
        sample_transcripts=lambda group: sample_transcripts(group) if include_examples else [],
    )


def _get_sort_key(group: ResultGroup) -> tuple[bool, str, bool, bool]:
    """Return a key that sorts groups by dataset, with official splits, the headline track and the topic task first."""
    return group.is_reduced, group.dataset, group.track != group.data.headline_track, group.task is not TOPIC


def _select_main_sections(sections: list[Section]) -> list[Section]:
    """Return each dataset's first section with a leaderboard: the topic task of its headline track, if that was run."""
    sections_by_dataset: dict[str, Section] = {}
    for section in sections:
        if sort_by_metric(section.group.entries, section.group.task.headline_metric):
            sections_by_dataset.setdefault(section.group.dataset, section)
    return list(sections_by_dataset.values())


def _get_trivial_baseline_terms(groups: list[ResultGroup]) -> dict[str, str]:
    """Return a glossary entry for each trivial baseline in `groups` that has a summary."""
    model_metadata = (result.record.card for group in groups for result in group.entries)
    return {
        f"{metadata.title} (trivial)": metadata.summary
        for metadata in model_metadata
        if metadata.group == "trivial" and metadata.summary
    }


def _get_block_titles(group: ResultGroup, table: Table) -> list[str]:
    """Return the title of each row block of the leaderboard `table`. It is empty for the default block."""
    results_by_label = {append_footnote_marks(group, result): result for result in group.entries}

    def get_block_title(result: VariantResult | None) -> str:
        if result is None:
            return "A different measure, not ranked"
        if is_unranked(result):
            return "Developed freely, not ranked"
        return "With the copy head, ranked among themselves" * result.has_copy_head

    return [get_block_title(results_by_label.get(block[0][0].text)) for block in table.blocks]


def _build_comparison_matrices(section: Section) -> dict[str, ComparisonMatrix]:
    """Return a matrix for each main metric and block, by title. Results without any test are omitted."""

    def get_outcome(metric: str, result: VariantResult, other_result: VariantResult) -> tuple[str, str]:
        """Return the CSS class and the formatted corrected p-value of `result` against `other_result`."""
        if result is other_result:
            return "same", ""
        test = find_test(section.tests, metric, result, other_result)
        if math.isnan(test.p):
            return "untested", ""
        is_better = result.get_signed_score(metric) > other_result.get_signed_score(metric)
        p_value_text = "<.001" if test.p_holm < 0.001 else f"{test.p_holm:.3f}".removeprefix("0")
        if test.significant:
            return "won" if is_better else "lost", p_value_text
        return ("ahead" if is_better else "behind") if test.p < SIGNIFICANCE_LEVEL else "level", p_value_text

    matrices = {}
    for block, metric in product(section.group.blocks, section.group.display_config.main_metrics):
        results = sort_by_metric(block, metric)
        if results := [
            result
            for result in results
            if any(get_outcome(metric, result, other_result)[1] for other_result in results)
        ]:
            matrix = {
                result: [get_outcome(metric, result, other_result) for other_result in results] for result in results
            }
            matrices[metric + ", with the copy head" * block[0].has_copy_head] = matrix
    return matrices


def _build_self_play_plot(group: ResultGroup) -> Plot | None:
    """Return the plot of success against coherence, or None unless `group` has self-play entries."""
    if group.task is not SELF_PLAY or not group.blocks:
        return None
    caption = "Success against coherence: the upper right is best. Lines are 95% intervals."
    caption += " Rows with the copy head are omitted." * (len(group.blocks) > 1)
    return Plot(plots.plot_self_play(group, sort_by_metric(group.blocks[0], "success")), caption)


def _build_ablation_plot(section: Section, ablation_group: AblationGroup) -> Plot | None:
    """Return the sweep or ablation plot of `ablation_group`, or None if it has nothing to plot."""
    rate_metrics = [
        metric
        for metric in get_ablation_metrics(section.group, ablation_group)
        if section.group.specs[metric].bounds[1] == 1
    ]
    if not rate_metrics:
        return None
    if ablation_group.setting:
        return Plot(plots.plot_sweep(section.group, ablation_group, rate_metrics), "Bands are 95% intervals.")
    tested_variants = [
        result
        for result in ablation_group.variants
        if (rate_metrics[0], result, ablation_group.full_model) in section.tests
    ]
    caption = "Lines are 95% intervals of the difference. A filled dot is significant after Holm's correction."
    return (
        Plot(
            plots.plot_ablations(section.group, ablation_group, tested_variants, section.tests, rate_metrics[0]),
            caption,
        )
        if tested_variants
        else None
    )
