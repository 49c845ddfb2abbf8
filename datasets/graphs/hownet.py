"""HowNet, as a graph of the Chinese topics that share a sememe."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

from bench.data.corpus import Graph, Language
from bench.data.dataset import DataFolder
from bench.data.download import Source, access_verified_file, build_github_url
from bench.data.graph_reader import GraphReader
from bench.data.graphs import build_graph


class HowNet(GraphReader):
    """Chinese: an edge for each pair of topics that share a sememe."""

    name = "hownet"
    languages = ("zh",)
    source = Source(
        "graphs/hownet.txt",
        build_github_url(
            "thunlp/Character-enhanced-Sememe-Prediction", "7d48b45d29eb3595e5944d6fe7fb078838965d6e", "hownet.txt"
        ),
        sha256="3457a84260490784e502a2bbac134870015f74cd0fe2c57f0e758d14c7e17ba1",
    )

    def read(self, directory: DataFolder, topics: Sequence[str], language: Language) -> Graph:
        topic_set = set(topics)
        topics_by_sememe = defaultdict(set)
        with access_verified_file(self.source, directory) as path:
            lines = path.read_text(encoding="utf-8").splitlines()
            for word, sememes in zip(map(str.strip, lines[::2]), lines[1::2], strict=True):
                if word in topic_set:
                    for sememe in sememes.split():
                        topics_by_sememe[sememe].add(word)
        pairs = (pair for group in topics_by_sememe.values() for pair in combinations(sorted(group), 2))
        return build_graph("HowNet", topics, ((head, "sharedsememe", tail, 1.0) for head, tail in pairs))
