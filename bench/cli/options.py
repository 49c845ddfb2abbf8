"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from bench.errors import BenchError

Models = Annotated[str | None, Option(help="Comma-separated model names. See `list`.", metavar="A,B")]
Dataset = Annotated[str, Option(help="A name, or the path of your own dialogues.")]
Graph = Annotated[
    str | None,
    Option(
        help="A commonsense graph (see `list`) or an edge list's path; one for each language. [default: the dataset's]"
    ),
]
Track = Annotated[str | None, Option(help="target or no-target. [default: the dataset's headline track]")]
Profile = Annotated[str | None, Option(help="quick, cpu or paper. [default: paper with a GPU, else quick]")]
Preview = Annotated[str | None, Option(help="quick selects the data subset of the quick profile.")]
Plugins = Annotated[
    list[Path] | None, Option("--plugin", help="A Python file that defines models, datasets or metrics.")
]
Baselines = Annotated[list[Path] | None, Option("--baseline", help="Rank against this directory's stored runs too.")]
Speaker = Annotated[str | None, Option(help="In your own dialogues, score only this speaker's turns.")]
Fields = Annotated[
    list[str] | None, Option("--field", help="In your own dialogues, a field's path.", metavar="NAME=PATH")
]
TestDialogues = Annotated[int | None, Option(help="Evaluate on a fixed sample of N test dialogues.", metavar="N")]
Device = Annotated[str | None, Option(help="cpu, cuda (every GPU) or cuda:N. [default: cuda if there is one]")]
Jobs = Annotated[int | None, Option(help="Concurrent runs. [default: the cores, up to 8 a device, as memory allows]")]
DataDir = Annotated[Path | None, Option(help="The data directory. [default: BENCH_DATA]")]
Offline = Annotated[bool, Option("--offline", help="Download no dataset.")]
Cases = Annotated[bool, Option(help="Whether report.html shows cases, which contain dataset text.")]
Metrics = Annotated[
    str | None,
    Option(help="Additional metrics, such as ndcg@10, rouge-l, chrf, bertscore or llm-judge.", metavar="A,B"),
]
MetricSettings = Annotated[list[str] | None, Option("--set", help="A metric's setting.", metavar="METRIC.KEY=VALUE")]


def parse_assignments(assignments: list[str] | None) -> dict[str, str]:
    """Return the values of the `MODEL.KEY=VALUE` strings in `assignments`, by `MODEL.KEY`."""
    for assignment in assignments or ():
        if "=" not in assignment:
            raise BenchError(f"'{assignment}' has no value. Write MODEL.KEY=VALUE.")
    return dict(assignment.split("=", 1) for assignment in assignments or ())


def parse_metric_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return a command's `options` as keyword arguments, with its `--set` strings parsed."""
    return options | {"changes": parse_assignments(options["changes"])}
