"""Writes a seeded random graph of ConceptNet's size over a dataset's topics, as an edge list for `--graph`.

Run it as `python -m benchmarks.large_graph DATASET FILE.tsv`. It measures cost without the ConceptNet dump.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import typer

from bench.data.dataset import DataFolder
from bench.runs.planning.run_data import RunData

EDGE_COUNT, NODE_COUNT, MAX_DEGREE, RELATION_COUNT = 1_000_000, 400_000, 10_000, 34
TOPIC_EDGE_FRACTION = 0.1
"""The fraction of the edges that join two topics."""
WEIGHT_PROBABILITIES = {0.5: 0.15, 1.0: 0.7, 2.0: 0.15}


def generate_edges(topics: Sequence[str], separator: str) -> pd.DataFrame:
    """Return the columns head, relation, tail and weight. Earlier `topics` have the higher degrees.

    The name of each non-topic node is two topics joined with `separator`.
    """
    rng, topic_count = np.random.default_rng(0), len(topics)
    pairs = (divmod(index, topic_count) for index in rng.permutation(topic_count**2)[:NODE_COUNT].tolist())
    names = dict.fromkeys([*topics, *(topics[first] + separator + topics[second] for first, second in pairs)])
    nodes, ranks = np.array(list(names)[:NODE_COUNT]), np.arange(topic_count)
    # Degrees follow a Zipf-Mandelbrot law, with the offset whose total is nearest to EDGE_COUNT.
    offsets = np.geomspace(0.1, topic_count, 1000)[:, None]
    degrees = MAX_DEGREE * offsets / (offsets + ranks)
    heads = rng.permutation(np.repeat(ranks, degrees[abs(degrees.sum(1) - EDGE_COUNT).argmin()].round().astype(int)))
    tails = (topic_count * (len(nodes) / topic_count) ** rng.random(len(heads))).astype(int)
    tails[: len(nodes) - topic_count] = np.arange(topic_count, len(nodes))
    topic_edge_count = round(TOPIC_EDGE_FRACTION * len(heads))
    tails[-topic_edge_count:] = rng.integers(topic_count, size=topic_edge_count)
    heads, tails = rng.permuted(np.stack([heads, tails]), axis=0)
    relation_weights = 1 / (np.arange(RELATION_COUNT) + 0.2)
    relations = rng.choice(RELATION_COUNT, len(heads), p=relation_weights / relation_weights.sum())
    weights = rng.choice(list(WEIGHT_PROBABILITIES), len(heads), p=list(WEIGHT_PROBABILITIES.values()))
    relation_names = [f"relation{index}" for index in relations]
    return pd.DataFrame({"head": nodes[heads], "relation": relation_names, "tail": nodes[tails], "weight": weights})


def write_graph(dataset: str, output_path: Path, offline: bool = False) -> None:
    """Write the graph as TSV. The most frequent training topics are its hubs, so nearly every batch contains some."""
    corpus = RunData.from_name(dataset, DataFolder.find(offline=offline)).corpus
    counts = Counter(topic for dialogue in corpus.train for turn in dialogue.turns for topic in turn.topics)
    edges = generate_edges(sorted(corpus.topics, key=lambda topic: -counts[topic]), " " * (corpus.language == "en"))
    edges.to_csv(output_path, sep="\t", index=False)


if __name__ == "__main__":
    typer.run(write_graph)
