"""Measure the time and memory of reading generated tables of increasing size.

Run it as `python -m benchmarks.tables`. docs/your-data.md gives the method.
"""

import csv
import os
import random
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import typer
from tabulate import tabulate

from bench.data.dataset import DataFolder
from bench.data.load import prepare
from bench.data.user.dataset import UserDataset

HEADER = ["dialogue", "speaker", "text", "topics", "user", "personas"]


def generate_rows(turn_count: int) -> Iterator[list[str]]:
    """Yield `turn_count` rows in dialogues of ten turns. Each turn has fifteen words and two of 25,000 topics."""
    rng = random.Random(0)
    for index in range(turn_count):
        dialogue_id, speaker = index // 10, "ab"[index % 2]
        topic_a, topic_b = (f"t{rng.randrange(25_000)}" for _ in range(2))
        text = f"well, what would you say about {topic_a} and {topic_b} now that we are at {index}"
        yield [
            f"d{dialogue_id}",
            speaker,
            text,
            f"{topic_a}|{topic_b}",
            f"u{dialogue_id % 999}",
            f"i am {speaker}{dialogue_id}",
        ]


def write_table(path: Path, turn_count: int) -> None:
    """Write `turn_count` rows to `path` as CSV, Parquet or xlsx, according to its suffix."""
    if path.suffix == ".csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([HEADER, *generate_rows(turn_count)])
    elif path.suffix == ".parquet":
        import pandas as pd

        pd.DataFrame(generate_rows(turn_count), columns=HEADER).to_parquet(path)
    else:
        from openpyxl import Workbook

        workbook = Workbook(write_only=True)
        sheet = workbook.create_sheet()
        for row in [HEADER, *generate_rows(turn_count)]:
            sheet.append(row)
        workbook.save(path)


def measure_loading(path: Path) -> tuple[float, float, str]:
    """Load the table at `path`, and return the CPU seconds, the peak memory in MB and the corpus fingerprint."""
    start_time = time.process_time()
    fingerprint = prepare(UserDataset(path), DataFolder(path.parent)).fingerprint
    return time.process_time() - start_time, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, fingerprint


def main(
    sizes: Annotated[str, typer.Option(help="Numbers of turns, separated by commas.")] = "100000,1000000",
    formats: Annotated[str, typer.Option(help="Separated by commas.")] = "csv,parquet,xlsx",
) -> None:
    """Print the CPU seconds and the peak memory (on Linux) of reading each table, in a separate process."""
    results = []
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        os.environ["BENCH_CACHE"] = directory
        for suffix in formats.split(","):
            for turn_count in map(int, sizes.split(",")):
                pool.submit(write_table, path := Path(directory, f"{turn_count}.{suffix}"), turn_count).result()
                results.append((suffix, turn_count, *pool.submit(measure_loading, path).result()))
    print(tabulate(results, ["Format", "Turns", "CPU seconds", "MB", "Fingerprint"], "github", ",.1f", ","))


if __name__ == "__main__":
    typer.run(main)
