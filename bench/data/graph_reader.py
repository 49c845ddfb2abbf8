"""The interface of a commonsense graph's reader. A graph is a model's input, and not part of a dataset's identity."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from bench.data.cache import load_cached_value
from bench.data.corpus import Corpus, Graph, Language
from bench.data.dataset import DataFolder
from bench.data.download import Source, ensure_downloaded
from bench.data.readers.edge_list import DELIMITERS, read_edge_list
from bench.data.readers.text_file import get_format_suffix
from bench.errors import BenchError


class GraphReader(ABC):
    """Reads one graph. The registry finds each subclass in `datasets/graphs/` that declares a `name`."""

    name: str
    languages: Sequence[Language] = ("en", "zh")
    source: Source
    is_large: bool = False
    """Whether the download is so large that `bench data` starts it only if `--graph` names this graph."""

    def fetch_file(self, directory: DataFolder) -> Path:
        """Return the path of the file that `read` opens, downloading it if it is missing."""
        return ensure_downloaded([self.source], directory)[0]

    @abstractmethod
    def read(self, directory: DataFolder, topics: Sequence[str], language: Language) -> Graph:
        """Return the edges in `language` that are incident to one of `topics`."""

    def load_graph(self, directory: DataFolder, corpus: Corpus) -> Graph:
        """Return the graph for the topics of `corpus`, from the cache if the file and the reader are unchanged."""

        def read_graph() -> Graph:
            graph = self.read(directory, corpus.topics, corpus.language)
            _ = graph.fingerprint  # Computed now, so that it is cached with the graph.
            return graph

        reader_path = Path(inspect.getfile(type(self)))
        return load_cached_value(
            self.name, [self.fetch_file(directory)], reader_path, read_graph, corpus.fingerprints["topics"]
        )


class EdgeListReader(GraphReader):
    """Reads a user's CSV or TSV file with one edge on each line."""

    def __init__(self, path: Path) -> None:
        if get_format_suffix(path) not in DELIMITERS:
            raise BenchError(f"--graph {path} must end in .csv (comma-separated) or .tsv (tab-separated). Rename it.")
        self.path, self.name = path, path.name

    def fetch_file(self, directory: DataFolder) -> Path:
        return self.path

    def read(self, directory: DataFolder, topics: Sequence[str], language: Language) -> Graph:
        return read_edge_list(self.path, topics)
