"""`bench.load_outputs`: the per-turn outputs of a model's runs, as a frame."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from bench.arguments import Names, parse_choices, parse_names
from bench.data.dataset import DataFolder
from bench.errors import BenchError
from bench.metrics.corpora import CorpusFinder
from bench.metrics.evaluation import create_turn_loader
from bench.registry import Registry
from bench.report.results.added_metrics import list_runs
from bench.report.results.selection import list_directories, load_stored_groups, resolve_result_name, resolve_tracks
from bench.runs.storage.model_outputs import has_valid_outputs
from bench.scoring.interface import TurnOutput
from bench.tasks import TOPIC, TURN_TASKS


def load_outputs(
    out: str | Path,
    model: str,
    *,
    dataset: str | None = None,
    task: str = "topic",
    baselines: Names = None,
    plugins: Names = None,
    data_dir: str | Path | None = None,
    offline: bool = False,
) -> pd.DataFrame:
    """Load the stored test outputs of every seed of a model.

    Args:
        out: The output directory that contains the runs.
        model: `MODEL` or `MODEL/VARIANT`.
        dataset: `DATASET` or `DATASET/TRACK`. Defaults to the headline track of every dataset.
        task: `topic` or `reply`.
        baselines: Other output directories whose runs are included. Defaults to those recorded in `out`.
        plugins: Python files that define additional datasets.
        data_dir: The data directory. Defaults to `BENCH_DATA`, or else the user's data directory.
        offline: Whether to forbid dataset downloads.

    Returns:
        A frame with the columns `dataset`, `track`, `seed`, `id` and `ranking` (the five best topics). For `topic`, it
        has a row per label, with `label` and `rank`. An unranked label has NaN, so `(frame["rank"] <= k).mean()` is
        Hit@k. For `reply`, it has a row per turn, with `labels`, `reference` and `reply`.
    """
    (task,) = parse_choices("task", [task], [turn_task.name for turn_task in TURN_TASKS])
    groups = load_stored_groups(out, baselines)
    name = resolve_result_name(model, groups)
    groups = [group for group in groups if group.task.name == task and name in (row.name for row in group.results)]
    if not groups:
        raise BenchError(f"{out} has no {task} run of {name}. Change `task`, or run it with --tasks {task}.")
    tracks = resolve_tracks(groups, [dataset] if dataset else [])
    registry, data_directory = Registry(parse_names(plugins)), DataFolder.find(data_dir, offline)
    finder, frames = CorpusFinder(registry, data_directory, list_directories(out, baselines)), []
    for run in list_runs(groups, [name]):
        if ((record := run.record).dataset, record.track) in tracks:
            if not has_valid_outputs(run.directory, record):
                raise BenchError(f"{run.directory} has no stored outputs. Run {name} again.")
            turns = create_turn_loader(finder.load_corpus(record))(run)
            run_columns = {"dataset": record.dataset, "track": record.track, "seed": record.seed}
            frames.append(pd.DataFrame(run_columns | row for turn in turns for row in _iter_rows(turn, task)))
    return pd.concat(frames, ignore_index=True)


def _iter_rows(turn: TurnOutput, task: str) -> Iterator[dict[str, Any]]:
    row = {"id": turn.query.id, "ranking": list(turn.ranking)}
    if task == TOPIC.name:
        for label, rank in zip(turn.labels, turn.ranks, strict=True):
            yield row | {"label": label, "rank": rank if rank < math.inf else math.nan}
    else:
        yield row | {"labels": list(turn.labels), "reference": turn.reference, "reply": turn.reply}
