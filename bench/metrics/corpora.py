"""Finds the corpus that a stored run used."""

import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from bench.arguments import parse_fields, parse_names
from bench.data.corpus import Corpus
from bench.data.dataset import DataFolder
from bench.errors import BenchError
from bench.registry import Registry
from bench.runs.planning.run_data import RunData
from bench.runs.storage.output_directory import REPEAT_FILE_NAME
from bench.runs.storage.record import RunRecord


@dataclass
class CorpusFinder:
    """Loads a registered dataset by name, and a user's dataset from the path in a directory's `repeat.toml`."""

    registry: Registry
    data_directory: DataFolder
    directories: Sequence[Path]
    corpora: list[Corpus] = field(default_factory=list)
    """The corpora that have been loaded."""

    def load_corpus(self, record: RunRecord) -> Corpus:
        """Return the corpus with the fingerprint of `record`, or raise `BenchError`."""
        for corpus in self._iter_candidates(record):
            if corpus.fingerprint == record.data.fingerprint:
                self.corpora += [corpus] * (corpus not in self.corpora)
                return corpus
        raise BenchError(
            f"The dialogues that {record.model} used on {record.dataset} are required, but have moved or changed. "
            "Restore them, pass their reader's --plugin, or add --metrics to the `run` or `score` command."
        )

    def _iter_candidates(self, record: RunRecord) -> Iterator[Corpus]:
        yield from self.corpora
        profile = "quick" if record.data.preview else None
        if not record.data.origin and record.dataset in self.registry.datasets:
            yield RunData.from_name(record.dataset, self.data_directory, profile, self.registry.datasets).corpus
        for directory in self.directories if record.data.origin else ():
            with suppress(OSError, ValueError):
                for step in tomllib.loads((directory / REPEAT_FILE_NAME).read_text(encoding="utf-8")).get("run", []):
                    options = step.get("speaker"), parse_fields(step.get("field"))
                    for path in filter(Path.exists, (directory / name for name in parse_names(step.get("datasets")))):
                        data = RunData.from_name(path, self.data_directory, profile, None, *options)
                        if data.dataset.name == record.dataset:
                            yield data.corpus
