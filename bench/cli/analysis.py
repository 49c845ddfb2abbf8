"""The read-only commands that analyse stored runs."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import bench
from bench.arguments import parse_choices
from bench.cli.options import (
    Baselines,
    DataDir,
    Fields,
    Metrics,
    MetricSettings,
    Models,
    Offline,
    Plugins,
    Speaker,
    Track,
    parse_metric_options,
)

OutputDirectory = Annotated[Path, Argument(help="An output directory.")]
RowName = Annotated[str, Argument(help="MODEL or MODEL/VARIANT.")]


def print_table(
    out: OutputDirectory,
    models: Annotated[
        str | None, Option(help="MODEL or MODEL/VARIANT, in order. [default: all]", metavar="A,B")
    ] = None,
    datasets: Annotated[str | None, Option(help="DATASET or DATASET/TRACK. [default: all]", metavar="A,B")] = None,
    metrics: Annotated[
        str | None, Option(help="Metrics and costs. [default: hit@1,hit@3,hit@5]", metavar="A,B")
    ] = None,
    mine: Annotated[str | None, Option(help="Test this row against each other one.", metavar="MODEL")] = None,
    format: Annotated[str, Option(help="latex, markdown or csv.")] = "latex",
    spread: Annotated[
        str | None, Option(help="sd adds the standard deviation over seeds, ci the 95% interval.")
    ] = None,
    names: Annotated[list[str] | None, Option("--name", help="A row's display name.", metavar="ROW=TEXT")] = None,
    caption: Annotated[str | None, Option(help="The caption's first sentence, as plain text.")] = None,
    label: Annotated[str, Option(help="The LaTeX label.")] = "tab:results",
    baselines: Baselines = None,
    changes: MetricSettings = None,
    plugins: Plugins = None,
    data_dir: DataDir = None,
    offline: Offline = False,
) -> None:
    """Print a table for a paper, with datasets side by side."""
    print(bench.table(**parse_metric_options(locals())), end="")


def compare_variants(
    out: OutputDirectory,
    a: RowName,
    b: RowName,
    dataset: Annotated[str | None, Option(help="A name or a path. [default: each that has both rows]")] = None,
    track: Track = None,
    metric: Annotated[str, Option(help="Any metric. hit@K and mrr are also tested on each slice.")] = "hit@1",
    format: Annotated[str, Option(help="text or latex.")] = "text",
    examples: Annotated[int, Option(help="Show this many turns that only A gets right, and as many for B.")] = 0,
    baselines: Baselines = None,
    speaker: Speaker = None,
    fields: Fields = None,
    changes: MetricSettings = None,
    plugins: Plugins = None,
    data_dir: DataDir = None,
    offline: Offline = False,
) -> None:
    """Test two rows against each other, overall and on slices of the labels."""
    options = parse_metric_options(locals())
    (format,) = parse_choices("format", [options.pop("format")], ["text", "latex"])
    comparison = bench.compare(**options)
    print(comparison.to_latex().rstrip() if format == "latex" else comparison)


def check_regressions(
    out: OutputDirectory,
    baseline: Annotated[Path, Option(help="The baseline's output directory.")],
    models: Models = None,
    max_drop: Annotated[
        float | None, Option(help="A fixed tolerance. [default: 10% of a rate, at most 0.03, or the noise]")
    ] = None,
    fail_on_rise: Annotated[bool, Option("--fail-on-rise", help="Also fail on a gain, which may be a leak.")] = False,
    same_seeds: Annotated[
        str | None, Option(help="Tasks that repeat the baseline's seeds, so have no seed variance.", metavar="TASKS")
    ] = None,
    metrics: Metrics = None,
    changes: MetricSettings = None,
    plugins: Plugins = None,
    data_dir: DataDir = None,
    offline: Offline = False,
) -> None:
    """Check results for regressions against a baseline. Exit status 0: passed; 1: regressed; 2: not comparable."""
    check_result = bench.check(**parse_metric_options(dict(locals(), models=models or None)))
    print("\n".join(check_result.messages))
    raise typer.Exit(check_result.code)
