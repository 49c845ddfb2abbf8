"""`bench compare`: per-slice significance tests between two model variants."""

import shutil
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from bench.arguments import Fields, Names, parse_choices, parse_names
from bench.data.dataset import DataFolder
from bench.data.frames import DatasetSource
from bench.errors import BenchError
from bench.metrics.request import MetricRequest
from bench.registry import Registry
from bench.report.analysis.disagreements import COLUMNS, find_disagreements
from bench.report.analysis.slices import can_slice_metric
from bench.report.paper import comparison as comparison_renderers
from bench.report.results.added_metrics import add_metric_columns, list_runs
from bench.report.results.groups import ResultGroup, VariantResult, select_groups_on_common_dialogues
from bench.report.results.selection import list_directories, load_stored_groups, resolve_result_name, resolve_tracks
from bench.report.tables.renderers import render_notebook_tables
from bench.report.tables.slice_tests import SliceComparison, compare_slices
from bench.runs.planning.run_data import RunData, open_dataset
from bench.runs.storage.model_outputs import has_valid_outputs
from bench.scoring.interface import Metric
from bench.scoring.metrics import COST_METRICS, METRICS
from bench.tasks import TOPIC


@dataclass(frozen=True, eq=False)
class _DatasetComparison:
    """The comparison of two model variants on one dataset."""

    group: ResultGroup
    difference: SliceComparison
    examples: pd.DataFrame
    examples_summary: str


@dataclass(frozen=True, eq=False, repr=False)
class ComparisonResult:
    """The result of `compare`."""

    comparisons: list[_DatasetComparison]
    """One comparison per dataset."""

    @property
    def slices(self) -> pd.DataFrame:
        """A row per dataset and slice, with both scores, their difference, its 95% interval and the p-values."""
        return self._concatenate_frames([comparison.difference.slices for comparison in self.comparisons])

    @property
    def examples(self) -> pd.DataFrame:
        """A row per example turn that only one of the two variants predicts correctly."""
        return self._concatenate_frames([comparison.examples for comparison in self.comparisons])

    def __str__(self) -> str:
        return "\n\n".join(
            paragraph for comparison in self.comparisons for paragraph in _iter_paragraphs(comparison) if paragraph
        )

    __repr__ = __str__

    def _repr_html_(self) -> str:
        tables = (comparison_renderers.build_comparison_table(item.difference) for item in self.comparisons)
        return render_notebook_tables([(table.title, table, table.notes) for table in tables])

    def to_latex(self) -> str:
        """Return a LaTeX table for each dataset."""
        return "\n".join(comparison_renderers.render_latex(item.difference) for item in self.comparisons)

    def print(self) -> None:
        """Print each dataset's slice table, summary and examples to standard output."""
        print(self)

    def _concatenate_frames(self, frames: list[pd.DataFrame]) -> pd.DataFrame:
        """Concatenate one frame per comparison, adding the columns `dataset`, `track` and, if applicable, `sample`."""
        keys = [(comparison.group.dataset, comparison.group.track) for comparison in self.comparisons]
        if any(comparison.group.test_dialogues for comparison in self.comparisons):
            sample_sizes = (comparison.group.test_dialogues for comparison in self.comparisons)
            frames = [frame.assign(sample=size) for frame, size in zip(frames, sample_sizes, strict=True)]
        return pd.concat(frames, keys=keys, names=["dataset", "track"]).reset_index([0, 1]).reset_index(drop=True)


def compare(
    out: str | Path,
    a: str,
    b: str,
    *,
    dataset: DatasetSource | None = None,
    track: str | None = None,
    metric: str | type[Metric] = TOPIC.headline_metric,
    examples: int = 0,
    baselines: Names = None,
    speaker: str | None = None,
    fields: Fields = None,
    changes: Mapping[str, Any] | None = None,
    plugins: Names = None,
    data_dir: str | Path | None = None,
    offline: bool = False,
) -> ComparisonResult:
    """Test `a` against `b` on the test split and on each slice of its labels, on every dataset that has runs of both.

    Args:
        out: The output directory that contains the runs.
        a: The first model variant, as `MODEL` or `MODEL/VARIANT`.
        b: The second model variant.
        dataset: A dataset name, `DATASET/TRACK`, or the path of a user dataset. Defaults to all that have both.
        track: `target` or `no-target`. Defaults to the headline track, if it has both variants.
        metric: A metric name or a `Metric` class, of any task. `hit@K` and `mrr` are also tested on each slice.
        examples: The number of turns to list that only `a` predicts correctly, and likewise for `b`. The dialogues are
            loaded only if it is positive.
        baselines: Other output directories whose runs are included. Defaults to those recorded in `out`.
        speaker: In a user dataset, the only speaker whose turns are scored.
        fields: `--field`: in a user dataset, the path of each field, as a mapping or as `NAME=PATH` strings.
        changes: `--set`: the settings of the metrics, such as `{"llm-judge.model": "NAME"}`.
        plugins: Python files that define additional metrics or datasets.
        data_dir: The data directory. Defaults to `BENCH_DATA`, or else the user's data directory.
        offline: Whether to forbid dataset downloads.

    Returns:
        The comparison, with the frames `slices` and `examples`, and the methods `print` and `to_latex`.
    """
    registry, data_directory = Registry(parse_names(plugins)), DataFolder.find(data_dir, offline)
    request = MetricRequest([metric], list_directories(out, baselines), registry, changes, data_directory)
    metric, *other_metrics = request.names or [""]
    if other_metrics or metric in ("", *COST_METRICS):
        raise BenchError(f"--metric must be a single metric that can be tested, not {', '.join(request.names)}.")
    if examples and not can_slice_metric(metric):
        raise BenchError(f"--examples requires hit@K or mrr, not {metric}. `bench.load_outputs` has every turn.")
    if examples < 0:
        raise BenchError(f"--examples must be at least 0, not {examples}.")
    groups = load_stored_groups(out, baselines)
    if (a := resolve_result_name(a, groups)) == (b := resolve_result_name(b, groups)):
        raise BenchError(f"Both rows are {a}. Pass two different models or variants.")

    def resolve_data(name: str | Path, profile: str | None = None) -> RunData:
        return open_dataset(name, profile, speaker, fields, registry, data_directory)

    registered_datasets = {group.dataset for group in groups if not group.data.origin}
    location = str(dataset or "")
    dataset_path = (
        Path(location) if location and location not in registered_datasets and Path(location).exists() else None
    )
    requested_dataset = resolve_data(dataset_path).dataset.name if dataset_path else location
    if dataset_path and metric not in METRICS:
        request.corpus_finder.corpora += (resolve_data(dataset_path, profile).corpus for profile in (None, "quick"))
    runs = [
        run
        for run in list_runs(groups, [a, b])
        if requested_dataset.lower().partition("/")[0] in ("", run.record.dataset.lower())
    ]
    groups = add_metric_columns(groups, request.evaluate_runs(runs, [metric]))
    comparisons = []
    for group, result_a, result_b in _find_result_pairs(groups, a, b, metric, requested_dataset, track):
        example_frame, summary = pd.DataFrame(columns=COLUMNS), ""
        names_without_outputs = [
            result.name
            for result in (result_a, result_b)
            if not all(has_valid_outputs(run.directory, run.record) for run in result.runs)
        ]
        if examples and names_without_outputs:
            summary = (
                "There are no examples, since per-turn outputs are not stored for "
                f"{' and '.join(names_without_outputs)}."
            )
        elif examples:
            if group.data.origin and not dataset_path:
                raise BenchError(f"--examples requires the dialogues of {group.dataset}. Give their path as --dataset.")
            data = resolve_data(dataset_path or group.dataset, "quick" if group.data.preview else None)
            if data.corpus.fingerprint != group.data.fingerprint:
                raise BenchError(
                    f"{group.dataset} is not the data that these runs used: its fingerprint differs. "
                    "Pass the same files and --speaker, or omit --examples."
                )
            cutoff = int(metric.partition("@")[2] or 1)
            example_frame, summary = find_disagreements(data.corpus, result_a, result_b, cutoff, examples)
        comparisons.append(
            _DatasetComparison(group, compare_slices(group, result_a, result_b, metric), example_frame, summary)
        )
    return ComparisonResult(comparisons)


def _find_result_pairs(
    groups: list[ResultGroup], name_a: str, name_b: str, metric: str, dataset: str, track: str | None
) -> list[tuple[ResultGroup, VariantResult, VariantResult]]:
    """Return `(group, result_a, result_b)` for the first group of each dataset in which both results have `metric`.

    `dataset` and `track` filter the groups, unless they are empty.
    """
    if dataset:
        ((dataset_name, dataset_track),) = resolve_tracks(groups, [dataset])
        groups, track = (
            [group for group in groups if group.dataset == dataset_name],
            dataset_track if "/" in dataset else track,
        )
    if track:
        (track,) = parse_choices("track", [track], sorted({group.track for group in groups}))
    pair_by_dataset: dict[str, tuple[ResultGroup, VariantResult, VariantResult]] = {}
    for group in select_groups_on_common_dialogues(groups, [name_a, name_b]):
        results = {result.name: result for result in group.results if metric in result.samples}
        if name_a in results and name_b in results and track in (None, group.track):
            pair_by_dataset.setdefault(group.dataset, (group, results[name_a], results[name_b]))
    if not pair_by_dataset:
        raise BenchError(
            f"{name_a} and {name_b} have no {metric} on the same dataset and track. Run both on one dataset and track, "
            "or pass a --baseline."
        )
    return list(pair_by_dataset.values())


def _iter_paragraphs(comparison: _DatasetComparison) -> Iterator[str]:
    """Yield the title, slice table, summaries and examples of `comparison` as terminal text. Some may be empty."""
    terminal_width = shutil.get_terminal_size().columns
    yield comparison.difference.title
    yield comparison_renderers.render_text(comparison.difference)
    for text in (comparison.difference.summary, " ".join(comparison.difference.notes), comparison.examples_summary):
        yield textwrap.fill(text, terminal_width)
    for example in comparison.examples.to_dict("records"):
        topics_by_heading = {
            "target": example["target"],
            "labels": example["labels"],
            f"A, correct in {example['a_seeds_right']}": example["a_topics"],
            f"B, correct in {example['b_seeds_right']}": example["b_topics"],
        }
        lines = [
            *example["context"],
            *(f"> {heading}: {', '.join(topics)}" for heading, topics in topics_by_heading.items() if topics),
        ]
        yield "\n  ".join(
            " ".join(text.split()) for text in [f"Only {example['right']} is correct on {example['id']}", *lines]
        )
