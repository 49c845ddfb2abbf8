"""The Typer application, which wraps the functions that `bench` exports. A command's docstring is its help text."""

import gc
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import bench
from bench.cli.analysis import check_regressions, compare_variants, print_table
from bench.cli.options import (
    Baselines,
    Cases,
    DataDir,
    Dataset,
    Device,
    Fields,
    Graph,
    Jobs,
    Metrics,
    MetricSettings,
    Models,
    Offline,
    Plugins,
    Preview,
    Profile,
    Speaker,
    TestDialogues,
    Track,
    parse_assignments,
    parse_metric_options,
)
from bench.errors import BenchError

if TYPE_CHECKING:
    import pandas as pd

app = typer.Typer(
    help="Compare models of topic-grounded dialogue under one protocol.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command("run")
def run_experiment(
    context: typer.Context,
    config: Annotated[Path | None, Option(help="A TOML file of these options. The command line overrides it.")] = None,
    models: Models = None,
    datasets: Annotated[str | None, Option(help="Comma-separated names or paths. [default: the profile's]")] = None,
    graph: Graph = None,
    tracks: Annotated[str | None, Option(help="target, no-target or both. [default: the headline track]")] = None,
    tasks: Annotated[str, Option(help="Comma-separated tasks: topic, reply, self-play.")] = "topic",
    metrics: Metrics = None,
    profile: Profile = None,
    seeds: Annotated[int | None, Option(help="The number of seeds. [default: the profile's]")] = None,
    first_seed: Annotated[int, Option(help="The first of the consecutive seeds.")] = 1,
    ablations: Annotated[bool, Option("--ablations/--no-ablations", help="Add the models' ablations.")] = False,
    sweeps: Annotated[bool, Option("--sweeps/--no-sweeps", help="Add the sweeps that the models declare.")] = False,
    copy_head: Annotated[
        bool, Option("--copy-head/--no-copy-head", help="Add each model with the shared copy head.")
    ] = False,
    train_share: Annotated[
        str | None, Option(help="Fractions of the training data to add.", metavar="0.25,0.5")
    ] = None,
    test_dialogues: TestDialogues = None,
    partner: Annotated[str | None, Option(help="A served LLM as the self-play partner.", metavar="MODEL")] = None,
    everything: Annotated[
        bool, Option("--all/--no-all", help="Add the other baselines, both tracks, the sweeps and the copy head.")
    ] = False,
    changes: Annotated[list[str] | None, Option("--set", help="Override a setting.", metavar="MODEL.KEY=VALUE")] = None,
    sweep: Annotated[list[str] | None, Option(help="Run each value of a setting.", metavar="MODEL.KEY=A,B,C")] = None,
    tuned: Annotated[Path | None, Option(help="The tuned.json that `tune` wrote.")] = None,
    plugins: Plugins = None,
    baselines: Baselines = None,
    speaker: Speaker = None,
    fields: Fields = None,
    rerun: Annotated[bool, Option("--rerun", help="Retrain stored runs.")] = False,
    keep_stored: Annotated[bool, Option("--keep-stored", help="Reuse runs from other source versions.")] = False,
    keep_checkpoints: Annotated[bool, Option("--keep-checkpoints", help="Keep every run's checkpoint.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the plan, its time and its disk space, and stop.")
    ] = False,
    device: Device = None,
    jobs: Jobs = None,
    scheduler: Annotated[str | None, Option(help="Run on this Dask scheduler.", metavar="ADDRESS")] = None,
    out: Annotated[Path | None, Option(help="The output directory. [default: results/<profile>]")] = None,
    data_dir: DataDir = None,
    offline: Offline = False,
    cases: Cases = True,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Write learning curves for TensorBoard.")] = False,
) -> None:
    """Train and score the missing runs, then write the tables and the report."""
    options: dict[str, Any] = locals() | {
        "changes": parse_assignments(changes),
        "sweep": {key: values.split(",") for key, values in parse_assignments(sweep).items()},
    }
    sources = {name: context.get_parameter_source(name) for name in options}
    cli_options = {name: options[name] for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    try:
        bench.run(**cli_options).print()
    except BenchError as error:
        if results := getattr(error, "results", None):
            results.print()
        raise


@app.command("report")
def regenerate_report(
    out: Annotated[Path, Argument(help="An output directory.")],
    baselines: Baselines = None,
    figure_topic: Annotated[str | None, Option(help="The topic whose co-occurrences are plotted.")] = None,
    cases: Cases = True,
    metrics: Metrics = None,
    changes: MetricSettings = None,
    plugins: Plugins = None,
    data_dir: DataDir = None,
    offline: Offline = False,
) -> None:
    """Regenerate the tables and the report from stored runs."""
    bench.write_report(**parse_metric_options(locals())).print()


app.command("table")(print_table)
app.command("compare")(compare_variants)
app.command("check")(check_regressions)


@app.command("export")
def export_queries(
    dataset: Dataset,
    out: Annotated[Path, Option(help="The JSON Lines file to write.")],
    track: Track = None,
    split: Annotated[str, Option(help="train and valid include their labels and replies; test does not.")] = "test",
    test_dialogues: TestDialogues = None,
    profile: Preview = None,
    speaker: Speaker = None,
    fields: Fields = None,
    plugins: Plugins = None,
    data_dir: DataDir = None,
    offline: Offline = False,
) -> None:
    """Export a split's queries for an external system."""
    print(f"Wrote {len(bench.export(**locals())):,} queries to {out}")


@app.command("score")
def score_predictions(
    files: Annotated[list[Path], Argument(help="Prediction files, one per seed.")],
    dataset: Dataset,
    name: Annotated[str, Option(help="The row's name: any text.")],
    out: Annotated[Path, Option(help="An output directory.")],
    track: Track = None,
    deterministic: Annotated[bool, Option("--deterministic", help="The system has no seed.")] = False,
    metrics: Metrics = None,
    changes: MetricSettings = None,
    test_dialogues: TestDialogues = None,
    baselines: Baselines = None,
    profile: Preview = None,
    speaker: Speaker = None,
    fields: Fields = None,
    plugins: Plugins = None,
    data_dir: DataDir = None,
    offline: Offline = False,
) -> None:
    """Score external predictions, and add them to the tables as unverified."""
    bench.score(**parse_metric_options(locals())).print()


@app.command("chat")
def start_chat(
    out: Annotated[Path, Argument(help="An output directory, or one run's directory.")],
    model: Annotated[str | None, Argument(help="A model with a stored reply run.")] = None,
    target: Annotated[str | None, Option(help="The target topic of the conversation.")] = None,
    dataset: Annotated[str | None, Option(help="Which dataset's run, if the directory has several.")] = None,
    track: Annotated[str | None, Option(help="Which track's run, if the directory has both.")] = None,
    variant: Annotated[
        str | None, Option(help="The model variant. [default: the default variant, or the only one]")
    ] = None,
    seed: Annotated[int | None, Option(help="The run's seed. [default: the first]")] = None,
    personas: Annotated[list[str] | None, Option("--persona", help="A persona sentence for the model.")] = None,
    device: Device = None,
) -> None:
    """Chat with a trained model, and show its predicted topics."""
    from bench.cli.chat import run_chat_loop

    trained_model = bench.load(out, model, dataset=dataset, track=track, variant=variant, seed=seed, device=device)
    run_chat_loop(trained_model, target, personas or [])


@app.command("list")
def list_names(plugins: Plugins = None) -> None:
    """List the models, datasets and graphs."""
    from tabulate import tabulate

    from bench.registry import Registry, scan_builtin_entries

    registry = Registry(plugins or ())
    models = sorted((entry.group, entry.name, entry.summary) for entry in registry.entries.values())
    print(tabulate([(name, group, summary) for group, name, summary in models], ["model", "group", ""]), end="\n\n")
    print(tabulate([(entry.name, entry.summary) for entry in registry.datasets.values()], ["dataset", ""]), end="\n\n")
    print(tabulate([(entry.name, entry.summary) for entry in scan_builtin_entries("graphs").values()], ["graph", ""]))


@app.command("data")
def describe_datasets(
    datasets: Annotated[list[str] | None, Argument(help="Names or paths. [default: the minis]")] = None,
    graph: Graph = None,
    speaker: Speaker = None,
    fields: Fields = None,
    plugins: Plugins = None,
    data_dir: DataDir = None,
    offline: Offline = False,
) -> None:
    """Download, verify and describe datasets, or validate your own."""
    from bench.api.catalog import list_mini_datasets

    for dataset in datasets or list_mini_datasets():
        sizes = bench.describe(
            dataset, graph=graph, speaker=speaker, fields=fields, plugins=plugins, data_dir=data_dir, offline=offline
        )
        print(*(f"{name}: {value}" for name, value in sizes.attrs.items()), sep="\n")
        _print_frame(sizes)
        print()


@app.command("tune")
def tune_models(
    models: Models = None,
    dataset: Annotated[str | None, Option(help="A name or a path. [default: the profile's first]")] = None,
    graph: Graph = None,
    track: Track = None,
    trials: Annotated[int, Option(help="Trials per model. The first has its default settings.")] = 20,
    only: Annotated[str | None, Option(help="Search only these settings.", metavar="KEY,KEY")] = None,
    prune: Annotated[bool, Option("--prune", help="Stop a trial that falls below the earlier ones' median.")] = False,
    profile: Profile = None,
    plugins: Plugins = None,
    speaker: Speaker = None,
    fields: Fields = None,
    device: Device = None,
    jobs: Jobs = None,
    out: Annotated[Path | None, Option(help="The output directory. [default: results/<profile>-tuning]")] = None,
    data_dir: DataDir = None,
    offline: Offline = False,
) -> None:
    """Search every model's settings on validation, with the same number of trials."""
    _print_frame(bench.tune(**locals()))


@app.command("audit")
def audit_protocols(
    out: Annotated[Path | None, Argument(help="An output directory whose runs are to be rescored.")] = None,
    datasets: Annotated[str | None, Option(help="Names or paths. [default: the directory's, or the minis]")] = None,
    graph: Graph = None,
    data_dir: DataDir = None,
    offline: Offline = False,
) -> None:
    """Explain published figures: ceilings, target leaks, and our runs under other protocols."""
    dataset_statistics, protocol_scores = bench.audit(**locals())
    _print_frame(dataset_statistics)
    if len(protocol_scores):
        print("\nThe same predictions under three protocols. Only `ours` may enter a leaderboard.")
        _print_frame(protocol_scores)


@app.command("personas")
def score_personas(
    out: Annotated[Path, Argument(help="An output directory.")],
    labels: Annotated[Path, Option(help='JSON Lines: {"id": query id, "personas": [indices from 0]}.')],
    dataset: Annotated[
        str | None, Option(help="Which dataset the labels are for, if the directory has several.")
    ] = None,
) -> None:
    """Score stored persona selections against labels of your own."""
    _print_frame(bench.score_personas(**locals()))


@app.command("ratings")
def process_rating_sheets(
    out: Annotated[Path, Argument(help="An output directory with reply runs.")],
    sheets: Annotated[list[Path] | None, Argument(help="Completed sheets to import.")] = None,
    raters: Annotated[int, Option(help="The number of blank sheets to write.")] = 3,
    dialogues: Annotated[int, Option(help="The number of dialogues per sheet.")] = 100,
) -> None:
    """Write blind rating sheets, or import completed ones into the tables."""
    if sheets:
        _print_frame(bench.read_sheets(out, sheets))
    else:
        print("\n".join(map(str, bench.write_sheets(out, raters, dialogues))))


def _print_frame(frame: "pd.DataFrame") -> None:
    print(frame.to_markdown(index=False, tablefmt="simple", floatfmt=".3f", missingval=""))


def main() -> None:
    """Run the CLI. Print a `BenchError` or `OSError` without a traceback, and exit with 1 (2 for `check`)."""
    gc.set_threshold(50_000)  # Imports and corpora create millions of long-lived objects, and few cycles.
    logger = logging.getLogger("bench")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        app(prog_name="topicbench" if Path(sys.argv[0]).stem == "topicbench" else "python -m bench")
    except (BenchError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if sys.argv[1:2] == ["check"] else 1)
