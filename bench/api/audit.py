"""`bench audit`: diagnostics for differences from published results. They are neither stored nor ranked."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd

from bench.api.catalog import list_mini_datasets
from bench.arguments import Names, parse_names
from bench.console import console
from bench.data import statistics
from bench.data.dataset import DataFolder
from bench.registry import scan_builtin_entries
from bench.report.results.groups import format_name_suffix
from bench.runs.planning.graphs import resolve_graphs
from bench.runs.planning.run_data import RunData
from bench.runs.storage.predictions import format_count_with_examples, read_predictions
from bench.runs.storage.run_store import PREDICTIONS_FILE, Run, load_runs
from bench.scoring.metrics import CUTOFFS
from bench.scoring.protocols import compute_hit_rates
from bench.settings import PROFILES
from bench.tasks import TOPIC

KEY_COLUMNS = ["dataset", "track", "model", "variant", "metric"]


def audit(
    out: str | Path | None = None,
    datasets: Names = None,
    *,
    graph: Names = None,
    data_dir: str | Path | None = None,
    offline: bool = False,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Compute test split statistics, and rescore the topic runs in `out` under three evaluation protocols.

    Args:
        out: The output directory whose runs are rescored. If None, only the statistics are computed.
        datasets: Dataset names or paths. Defaults to the built-in datasets in `out`, or else the mini datasets.
        graph: Commonsense graph names or edge list paths, one per language. Defaults to the dataset's graph.
        data_dir: The data directory. Defaults to `BENCH_DATA`, or else the user's data directory.
        offline: Whether to forbid dataset downloads.

    Returns:
        Two frames. The first has a row per dataset, with the upper bound of Hit@1, the overlap of labels and targets,
        and the graph's coverage of topic transitions. The second has each variant's Hit@k under the protocols `ours`,
        `by turn` and `by slot`, averaged over seeds. It covers only datasets with request acts.
    """
    runs = [run for run in load_runs(Path(out)) if run.record.task == TOPIC.name] if out else []
    runs = [run for run in runs if run.record.variant.kind in ("default", "set")]
    stored_datasets = sorted({run.record.dataset for run in runs} & set(scan_builtin_entries("datasets")))
    selected_datasets = [
        RunData.from_name(name, DataFolder.find(data_dir, offline))
        for name in parse_names(datasets) or stored_datasets or list_mini_datasets()
    ]
    selected_datasets = [
        replace(data, requested_graphs=resolve_graphs(parse_names(graph))) for data in selected_datasets
    ]
    dataset_statistics = pd.DataFrame(
        {
            "dataset": data.dataset.name,
            "ceiling of hit@1": statistics.compute_hit_upper_bound(data.corpus),
            "labels that are the target": statistics.compute_target_label_fraction(data.corpus),
            "turns whose target is a label": statistics.compute_target_turn_fraction(data.corpus),
            "transitions in the graph": statistics.compute_graph_coverage(data.corpus, data.load_optional_graph()),
        }
        for data in selected_datasets
    )
    scores = pd.DataFrame([row for data in selected_datasets for row in _rescore_runs(data, runs)])
    if out and scores.empty:
        console.print(f"{out} has no topic predictions on a dataset with request acts, so nothing is rescored.")
    return dataset_statistics, scores if scores.empty else scores.groupby(KEY_COLUMNS, as_index=False).mean()


def _rescore_runs(full_data: RunData, runs: list[Run]) -> Iterator[dict[str, object]]:
    """Yield a row of Hit@k under each protocol, per cutoff and per run on `full_data` or on its preview subset.

    Yield nothing if the test split has no request acts.
    """
    if not any(turn.is_request for dialogue in full_data.corpus.test for turn in dialogue.turns):
        return
    data_by_fingerprint = {
        data.corpus.fingerprint: data
        for data in (replace(full_data, preview_sizes=profile.preview_sizes) for profile in PROFILES.values())
    }
    runs = [run for run in runs if run.record.data.fingerprint in data_by_fingerprint]
    if skipped_runs := [f"{run.record.model} seed {run.record.seed}" for run in runs if not _has_predictions(run)]:
        console.print(
            f"Skipped on {full_data.dataset.name}, for lack of {PREDICTIONS_FILE}, "
            f"{format_count_with_examples(skipped_runs, 'run')}"
        )
    for run in filter(_has_predictions, runs):
        record, data = run.record, data_by_fingerprint[run.record.data.fingerprint]
        predictions, examples = (
            read_predictions(run.directory / PREDICTIONS_FILE),
            data.get_examples("test", record.track, 1, [TOPIC], record.test_dialogues),
        )
        turns = [data.corpus.test[example.dialogue].turns[example.turn] for example in examples]
        rankings = [predictions[example.query.id].topics or [] for example in examples]
        variant = record.variant.name + format_name_suffix(record.test_dialogues)
        for cutoff in CUTOFFS:
            row_key = record.dataset, record.track, record.model, variant, f"hit@{cutoff}"
            yield {
                **dict(zip(KEY_COLUMNS, row_key, strict=True)),
                **compute_hit_rates(turns, rankings, cutoff, record.track == "target"),
            }


def _has_predictions(run: Run) -> bool:
    return (run.directory / PREDICTIONS_FILE).exists()
