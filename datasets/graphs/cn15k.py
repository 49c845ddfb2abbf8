"""CN15k (Chen et al. 2019), a subgraph of English ConceptNet."""

import zipfile
from collections.abc import Sequence

from bench.data.corpus import Graph, Language
from bench.data.dataset import DataFolder
from bench.data.download import Source, access_verified_file, build_github_url
from bench.data.graph_reader import GraphReader
from bench.data.graphs import build_graph

# CN15k's score is linear in the logarithm of ConceptNet's weight.
SCORE_OF_WEIGHT_1 = 0.709293243275961
SCORE_OF_WEIGHT_2 = 0.8927087856574166


class CN15k(GraphReader):
    """English: 15,000 concepts of ConceptNet, with weights."""

    name = "cn15k"
    languages = ("en",)
    source = Source(
        "graphs/cn15k.zip",
        build_github_url(
            "Chienking1997/OpenUKGE", "a3d5ff0045330c17b9b4e0b2219260cabfa9b07f", "few-shot-data/cn15k.zip"
        ),
        sha256="67bca13e2712efe73ecb1e60163cbe972a2af7eecb393071267ac0f99f1e593c",
    )

    def read(self, directory: DataFolder, topics: Sequence[str], language: Language) -> Graph:
        with access_verified_file(self.source, directory) as path, zipfile.ZipFile(path) as archive:
            lines = archive.read("few-shot/path_graph").decode().replace("_", " ").splitlines()
            rows = (line.split("\t") for line in lines)
            edges = ((head, relation, tail, _convert_to_weight(float(score))) for head, relation, tail, score in rows)
            return build_graph("CN15k", topics, edges)


def _convert_to_weight(score: float) -> float:
    """Return the ConceptNet weight that corresponds to a CN15k `score`."""
    return round(2 ** ((score - SCORE_OF_WEIGHT_1) / (SCORE_OF_WEIGHT_2 - SCORE_OF_WEIGHT_1)), 3)
