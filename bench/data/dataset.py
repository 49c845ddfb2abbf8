"""The base class of dataset readers, in `datasets/` or in a plugin, and the data directory that they read."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from platformdirs import user_data_path

from bench.data.corpus import Corpus

if TYPE_CHECKING:
    from bench.data.keywords import KeywordExtractor


@dataclass(frozen=True)
class DataFolder:
    """The directory that contains the raw dataset files, and the policy for downloading missing ones."""

    path: Path
    """The path of the data directory."""
    offline: bool = False
    """Whether downloads are disabled."""

    @classmethod
    def find(cls, path: str | Path | None = None, offline: bool = False) -> Self:
        """Resolve the data directory.

        Args:
            path: The directory. Defaults to `BENCH_DATA`, or else to `topicbench` in the platform's user data
                directory.
            offline: Whether to disable downloads of missing files.

        Returns:
            The data directory, with an absolute `path`.
        """
        directory = path or os.environ.get("BENCH_DATA") or user_data_path("topicbench")
        return cls(Path(directory).expanduser().resolve(), offline)


class Dataset(ABC):
    """The base class of dataset readers.

    A subclass sets `name` and implements `read`. `bench list` shows the first line of its docstring.
    """

    name: str
    """The name that `--datasets` accepts."""
    title: str
    """The display name in tables. Defaults to `name`."""
    family: str = ""
    """The identifier that a full dataset and its mini variant share. Published results and sweeps refer to it."""
    full_train: int | None = None
    """The number of training dialogues in the family's official split."""
    headline_track: str = "no-target"
    """The track of the main results: `"target"` or `"no-target"`."""
    default_graph: str | None = None
    """The built-in graph that models read unless `--graph` names another. If None, they read `Corpus.graph`."""
    licence: str = ""
    """The licence of the data, which `bench data` prints."""
    citation: str = ""
    """The citation of the dataset, which `bench data` prints."""
    synthetic: bool = False
    """Whether the data is generated without files. It is the fallback if no dataset is requested or available."""
    seeds: Mapping[str, int] = {}
    """The profiles in which the dataset is a default, each with its number of seeds for the topic task."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" in vars(cls) and "title" not in vars(cls):
            cls.title = cls.name

    def fetch_files(self, data_directory: DataFolder) -> list[Path]:
        """Return the path of every file that `read` opens, downloading missing files into `data_directory`.

        The cached corpus of a built-in reader is invalidated when one of these files changes.
        """
        return []

    def get_cache_options(self) -> tuple[str | None, ...]:
        """Return the values that the corpus depends on besides the files and the code. They enter the cache key."""
        return ()

    def keyword_rule(self, corpus: Corpus) -> "KeywordExtractor | None":
        """Return the keyword extractor that assigned the topics of the turns, if the topics are keywords.

        Args:
            corpus: The corpus that `read` returned.

        Returns:
            The result of `bench.data.keywords.keyword_extractor`, or None to train a tagger on the training split.
        """
        return None

    @abstractmethod
    def read(self, folder: DataFolder) -> Corpus:
        """Parse the dataset's files.

        Args:
            folder: The data directory. The files are under `folder.path`.

        Returns:
            The topic list and the dialogues of the three splits.
        """
