"""The extract of English ConceptNet that was released with KGSF (Zhou et al. 2020)."""

from collections.abc import Sequence

from bench.data.corpus import Graph, Language
from bench.data.dataset import DataFolder
from bench.data.download import Source, access_verified_file, build_github_url
from bench.data.graph_reader import GraphReader
from bench.data.graphs import build_graph


class ConceptNetSubset(GraphReader):
    """English: KGSF's extract of ConceptNet, without weights."""

    name = "conceptnet-subset"
    languages = ("en",)
    source = Source(
        "graphs/conceptnet_edges2nd.txt",
        build_github_url("Lancelot39/KGSF", "a10c02cf31dd70d55e972c9ad046df16886f88e1", "conceptnet_edges2nd.txt"),
        sha256="24166a908ae9dbfa34b3c6ceb37cb26c461cdad7c478b87c19fba392276222b7",
    )

    def read(self, directory: DataFolder, topics: Sequence[str], language: Language) -> Graph:
        with access_verified_file(self.source, directory) as path:
            rows = (line.split("\t") for line in path.read_text(encoding="utf-8").splitlines())
            edges = ((_parse_node(head), relation.lower(), _parse_node(tail), 1.0) for relation, head, tail in rows)
            return build_graph("ConceptNet subset", topics, edges)


def _parse_node(label: str) -> str:
    """Return the phrase of a label such as `flower_bed/n`, without its word sense."""
    return label.partition("/")[0].replace("_", " ")
