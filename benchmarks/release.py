"""Compare each model's training steps and inference with those of release 0.2.0, at equal settings.

Run it as `python -m benchmarks.release`, in a clone. docs/speed.md gives the method.
"""

import json
import os
import pickle
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer

from bench.arguments import parse_names
from bench.data.corpus import Corpus
from bench.data.dataset import DataFolder
from bench.errors import BenchError
from bench.files import get_cache_directory
from bench.registry import Registry
from bench.runs.execution.worker_pool import get_worker_environment
from bench.runs.planning.graphs import resolve_graphs
from bench.runs.planning.run_data import RunData
from benchmarks import trial

RELEASE_COMMIT = "69fe08a"
REPOSITORY_ROOT = Path(__file__).parents[1]
MEASUREMENTS = ("topic step", "reply step", "topic query", "reply query")


def extract_release() -> Path:
    """Return a directory in the cache with the source of `RELEASE_COMMIT`, extracting it from git if necessary."""
    directory = get_cache_directory() / f"release-{RELEASE_COMMIT}"
    if not directory.is_dir():
        command = ["git", "archive", RELEASE_COMMIT, "bench", "models", "datasets"]
        process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, check=False)
        if process.returncode:
            raise BenchError(f"git cannot find the commit {RELEASE_COMMIT}. Run this in a clone with the full history.")
        with tarfile.open(fileobj=BytesIO(process.stdout)) as archive:
            archive.extractall(directory, filter="data")
    return directory


def run_trial_process(source_directory: Path, request: dict[str, Any]) -> dict[str, Any]:
    """Return the result of `trial.run_trial` on the code in `source_directory`, or nothing if it fails."""
    search_path = os.pathsep.join(filter(None, [str(source_directory), os.environ.get("PYTHONPATH")]))
    environment = os.environ | get_worker_environment(request["device"]) | {"PYTHONPATH": search_path}
    command = [sys.executable, "-P", trial.__file__, json.dumps(request)]
    process = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    print(f"{request['model']}, {source_directory.name}: {process.stdout.strip() or 'FAILED'}", file=sys.stderr)
    return {} if process.returncode else json.loads(process.stdout)


def compare_with_release(model_names: Sequence[str], corpus: Corpus, job_count: int, **request: Any) -> pd.DataFrame:
    """Return the results of `trial.run_trial`, with a row for each model and the columns (version, measurement)."""
    sources = {"release": extract_release(), "current": REPOSITORY_ROOT}
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(job_count) as executor:
        (corpus_path := Path(directory, "corpus.pkl")).write_bytes(pickle.dumps(corpus))
        futures = {
            (name, version): executor.submit(
                run_trial_process, source, request | {"model": name, "corpus_path": str(corpus_path)}
            )
            for name in model_names
            for version, source in sources.items()
        }
        rows = {version: {name: futures[name, version].result() for name in model_names} for version in sources}
    return pd.concat({version: pd.DataFrame(results).T for version, results in rows.items()}, axis=1)


def compute_speedups(results: pd.DataFrame) -> pd.DataFrame:
    """Return the release's time divided by the current time, with a column for each of `MEASUREMENTS`."""
    release, current = (results[key].reindex(columns=MEASUREMENTS).astype(float) for key in ("release", "current"))
    return release / current


def compute_geometric_mean(values: pd.DataFrame | pd.Series) -> float:
    """Return the geometric mean of all `values` that are not missing."""
    return float(np.exp(np.nanmean(np.log(values.to_numpy(float)))))


def print_comparison(results: pd.DataFrame) -> None:
    """Print the current milliseconds of each measurement with its speed-up, and every reason for an eager step."""
    speedups = compute_speedups(results)
    milliseconds = 1000 * results["current"].reindex(columns=MEASUREMENTS).astype(float)
    table = milliseconds.map("{:.3g} ms".format) + speedups.map(" ({:.2f}x)".format)
    table = table.where(speedups.notna(), "")
    table.loc["geometric mean"] = [f"{compute_geometric_mean(speedups[name]):.2f}x" for name in MEASUREMENTS]
    print(table.to_markdown())
    for (name, task), reason in results["current"].filter(like="eager reason").stack().dropna().items():
        if reason:
            print(f"{name}, {task}: {reason}")


def main(
    models: Annotated[str, typer.Option(help="Separated by commas. [default: the nine main models]")] = "",
    dataset: str = "tgredial",
    graph: Annotated[str, typer.Option(help="As for `bench run`.")] = "hownet,conceptnet-subset",
    profile: str = "cpu",
    converge: Annotated[bool, typer.Option(help="Time whole topic runs instead of steps.")] = False,
    offline: Annotated[bool, typer.Option(help="Download no dataset.")] = False,
) -> None:
    """Print CPU milliseconds on one thread for a training step and for a query, and the speed-ups over the release."""
    try:
        data = RunData.from_name(dataset, DataFolder.find(offline=offline))
        if data.dataset.default_graph:  # Otherwise the dataset has a graph of its own.
            data = replace(data, requested_graphs=resolve_graphs(parse_names(graph)))
        results = compare_with_release(
            parse_names(models) or Registry().list_models_in_groups("main"),
            replace(data.corpus if converge else data.corpus.truncate_splits(600, 80, 1), graph=data.graph),
            job_count=1,
            track=data.resolve_track(None),
            is_synthetic=data.dataset.synthetic,
            profile=profile,
            device="cpu",
            overrides={},
            warmup_steps=5,
            timed_steps=25,
            query_count=128,
            converge=converge,
        )
    except BenchError as error:
        sys.exit(str(error))
    if converge:
        print(results.drop(columns="curve", level=1).to_markdown())
    else:
        print_comparison(results)


if __name__ == "__main__":
    typer.run(main)
