"""`bench list` and `bench data`: listings of models and datasets, and dataset statistics."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from bench.arguments import Fields, Names, parse_names
from bench.data import statistics
from bench.data.dataset import DataFolder
from bench.data.frames import DatasetSource
from bench.data.tagging.tagger import get_dataset_tagger
from bench.registry import Registry, load_builtin_datasets
from bench.runs.planning.graphs import resolve_graphs
from bench.runs.planning.run_data import open_dataset


def list_models(plugins: Names = None) -> pd.DataFrame:
    """List the registered models.

    Args:
        plugins: Python files that define additional models or datasets.

    Returns:
        A row per model, with the columns `model`, `group` and `summary`.
    """
    entries = Registry(parse_names(plugins)).entries.values()
    return pd.DataFrame(
        [(entry.name, entry.group, entry.summary) for entry in entries], columns=["model", "group", "summary"]
    )


def list_datasets(plugins: Names = None) -> pd.DataFrame:
    """List the registered datasets.

    Args:
        plugins: Python files that define additional models or datasets.

    Returns:
        A row per dataset, with the columns `dataset` and `summary`.
    """
    entries = Registry(parse_names(plugins)).datasets.values()
    return pd.DataFrame([(entry.name, entry.summary) for entry in entries], columns=["dataset", "summary"])


def describe(
    dataset: DatasetSource,
    *,
    graph: Names = None,
    speaker: str | None = None,
    fields: Fields = None,
    plugins: Names = None,
    data_dir: str | Path | None = None,
    offline: bool = False,
) -> pd.DataFrame:
    """Download or validate a dataset, and compute its statistics.

    Args:
        dataset: A dataset name, or the path or frame of a user dataset.
        graph: Commonsense graph names or edge list paths, one per language. Defaults to the dataset's graph.
        speaker: In a user dataset, the only speaker whose turns are scored.
        fields: `--field`: in a user dataset, the path of each field, as a mapping or as `NAME=PATH` strings.
        plugins: Python files that define additional models or datasets.
        data_dir: The data directory. Defaults to `BENCH_DATA`, or else the user's data directory.
        offline: Whether to forbid dataset downloads.

    Returns:
        The sizes of each split. The frame's `attrs` contain the licence and the other dataset properties.
    """
    data = open_dataset(
        dataset, None, speaker, fields, Registry(parse_names(plugins)), DataFolder.find(data_dir, offline)
    )
    data = replace(data, requested_graphs=resolve_graphs(parse_names(graph)))
    sizes, loaded_graph = statistics.compute_split_sizes(data.corpus), data.load_optional_graph()
    sizes.attrs.update(statistics.describe_corpus(data.dataset, data.corpus, loaded_graph).items())
    if data.graph_reader and not loaded_graph:
        graph_name = data.graph_reader.name
        sizes.attrs["Graph"] = f"{graph_name}, which is not in the data directory; --graph {graph_name} downloads it"
    sizes.attrs["Tagger"] = statistics.format_agreement(
        get_dataset_tagger(data.dataset, data.full_corpus, data.data_directory)
    )
    return sizes


def list_mini_datasets() -> list[str]:
    """Return the names of the mini datasets: the non-synthetic defaults of a run without a GPU."""
    return [dataset.name for dataset in load_builtin_datasets() if "quick" in dataset.seeds and not dataset.synthetic]
