"""Run the counting models and one epoch of two networks on generated data of increasing size.

Run it as `python -m benchmarks.scale`. docs/speed.md gives the method.
"""

import json
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from tabulate import tabulate

import bench
from bench.runs.storage.run_store import load_runs

TOPIC_COUNT = 25_000
TURNS_PER_DIALOGUE = 3


def write_dialogues(path: Path, dialogue_count: int) -> None:
    """Write `dialogue_count` dialogues to `path` as JSON Lines.

    With probability 0.5, a topic is a function of the previous one. Otherwise it is uniform, so that all topics occur.
    """
    rng = np.random.default_rng(0)
    topics = rng.integers(TOPIC_COUNT, size=(dialogue_count, TURNS_PER_DIALOGUE))
    for turn_index in range(1, TURNS_PER_DIALOGUE):
        is_dependent = rng.random(dialogue_count) < 0.5
        topics[is_dependent, turn_index] = (topics[is_dependent, turn_index - 1] * 7 + 1) % TOPIC_COUNT
    with path.open("w", encoding="utf-8") as file:
        for row in topics.tolist():
            turns = [
                {"speaker": "ab"[index % 2], "text": f"on t{topic}", "topics": f"t{topic}"}
                for index, topic in enumerate(row)
            ]
            print(json.dumps({"turns": turns}), file=file)


def main(
    sizes: Annotated[str, typer.Option(help="Numbers of dialogues, separated by commas.")] = "25000,100000",
) -> None:
    """Print the CPU seconds and the peak memory of each run, scoring included."""
    rows = []
    for dialogue_count in map(int, sizes.split(",")):
        with tempfile.TemporaryDirectory() as directory:
            write_dialogues(path := Path(directory, "generated.jsonl"), dialogue_count)
            start_time = time.process_time()
            bench.describe(path)
            rows.append((dialogue_count, "preparing", time.process_time() - start_time, None))
            options = {"changes": {"*.epochs": 1}, "profile": "cpu", "seeds": 1, "device": "cpu", "jobs": 1}
            bench.run("pmi,dkrn,sgta", path, out=directory, **options)
            records = (run.record for run in load_runs(Path(directory)))
            rows += [
                (dialogue_count, record.model, record.cost.cpu_seconds, record.cost.memory_mb) for record in records
            ]
    print(tabulate(rows, ["Dialogues", "Step", "CPU seconds", "MB"], "github", floatfmt=",.0f", intfmt=","))


if __name__ == "__main__":
    typer.run(main)
