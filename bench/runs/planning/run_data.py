"""The data that a run uses: a full dataset, or the subset of it that a preview uses."""

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

from bench.arguments import Fields, parse_fields
from bench.data.corpus import SPLITS, Corpus, Graph
from bench.data.dataset import DataFolder, Dataset
from bench.data.examples import TRACKS, Example, build_scored_examples
from bench.data.frames import is_saved_frame
from bench.data.graph_reader import GraphReader
from bench.data.load import prepare
from bench.data.sampling import get_sample_indices
from bench.data.tagging.tagger import Tagger, get_dataset_tagger
from bench.errors import BenchError, DataUnavailableError, make_unknown_name_error
from bench.files import write_bytes
from bench.fingerprint import compute_digest
from bench.registry import Registry, RegistryEntry, scan_builtin_entries
from bench.runs.planning.graphs import list_graph_names, resolve_graph
from bench.runs.storage.record import DatasetMetadata
from bench.settings import get_profile
from bench.tasks import Task


@dataclass(frozen=True, eq=False)
class RunData:
    """A dataset with its corpus, tagger and graph, each loaded on first access."""

    dataset: Dataset
    data_directory: DataFolder
    preview_sizes: tuple[int, int, int] | None = None
    """The maximum numbers of training, validation and test dialogues in a preview. None for the full dataset."""
    entry: RegistryEntry | None = None
    origin: str = ""
    """See `DatasetMetadata.origin`."""
    requested_graphs: Sequence[GraphReader] = ()
    """The values of `--graph`. The first that covers the dataset's language replaces the dataset's default."""

    @classmethod
    def from_name(
        cls,
        name: str | Path,
        data_directory: DataFolder,
        profile: str | None = None,
        entries: dict[str, RegistryEntry] | None = None,
        speaker: str | None = None,
        fields: Mapping[str, str] | None = None,
    ) -> Self:
        """Resolve `name` as a key of `entries` (default: the built-in datasets), or as a path to user dialogues."""
        entries, preview_sizes = (
            entries or scan_builtin_entries("datasets"),
            get_profile(profile).preview_sizes if profile else None,
        )
        if isinstance(name, str) and (entry := entries.get(name.lower())):
            if speaker is not None:
                raise BenchError(
                    f"--speaker {speaker} applies only to your own dialogues, and the dataset {entry.name} defines "
                    "which turns are scored. Remove --speaker."
                )
            if fields:
                raise BenchError(f"--field applies only to your own dialogues, not to {entry.name}. Remove --field.")
            return cls(entry.load_class()(), data_directory, preview_sizes, entry)
        if (path := Path(name).expanduser()).exists():
            from bench.data.user.dataset import UserDataset

            origin = compute_digest([path.name if is_saved_frame(path) else str(path.resolve()), speaker])
            return cls(UserDataset(path.resolve(), speaker, fields), data_directory, preview_sizes, origin=origin)
        if len(path.parts) > 1 or path.suffix:
            raise BenchError(f"The dataset path {path} does not exist. Specify a file or a directory of dialogues.")
        raise make_unknown_name_error("dataset", str(name), entries)

    @cached_property
    def full_corpus(self) -> Corpus:
        """The corpus with all dialogues, even in a preview."""
        with self.entry.isolate_imports() if self.entry else nullcontext():
            return prepare(self.dataset, self.data_directory)

    @cached_property
    def corpus(self) -> Corpus:
        """The corpus that runs use: `full_corpus`, truncated to `preview_sizes` if that is set."""
        return self.full_corpus.truncate_splits(*self.preview_sizes) if self.preview_sizes else self.full_corpus

    @cached_property
    def tagger(self) -> Tagger:
        with self.entry.isolate_imports() if self.entry else nullcontext():
            return get_dataset_tagger(self.dataset, self.full_corpus, self.data_directory)

    @cached_property
    def graph_reader(self) -> GraphReader | None:
        """The reader of the graph that is passed to models, or None if they receive the corpus's graph."""
        if not self.requested_graphs:
            return resolve_graph(self.dataset.default_graph) if self.dataset.default_graph else None
        language = self.full_corpus.language
        if reader := next((reader for reader in self.requested_graphs if language in reader.languages), None):
            return reader
        requested_names = ",".join(reader.name for reader in self.requested_graphs)
        raise BenchError(
            f"--graph {requested_names} has no edges in the language of {self.dataset.name} ({language}). "
            f"Append one of these after a comma: {', '.join(list_graph_names(language))}."
        )

    @cached_property
    def graph(self) -> Graph | None:
        """The graph that is passed to models. The first access downloads it if necessary."""
        if not (reader := self.graph_reader):
            return self.full_corpus.graph
        try:
            graph = reader.load_graph(self.data_directory, self.full_corpus)
        except DataUnavailableError as error:
            alternatives = [name for name in list_graph_names(self.full_corpus.language) if name != reader.name]
            raise DataUnavailableError(
                f"The graph {reader.name} for {self.dataset.name} is unavailable. Select another with --graph "
                f"({', '.join(alternatives)} or an edge list), or provide it: {error}"
            ) from None
        if not len(graph.heads):
            raise BenchError(f"No edge of the graph {reader.name} has a topic of {self.dataset.name}. Change --graph.")
        return graph

    def load_optional_graph(self) -> Graph | None:
        """Return the graph for a description of the data, or None if the dataset's default graph is unavailable.

        A large graph is downloaded only if `--graph` names it.
        """
        if self.requested_graphs or not self.graph_reader:
            return self.graph
        directory = replace(self.data_directory, offline=self.data_directory.offline or self.graph_reader.is_large)
        with suppress(DataUnavailableError):
            return self.graph_reader.load_graph(directory, self.full_corpus)
        return None

    def get_sample_size(self, requested_size: int | None) -> int | None:
        """Return `requested_size`, or None if it is unset or covers the entire test split."""
        return requested_size if requested_size and requested_size < len(self.corpus.test) else None

    @cached_property
    def metadata(self) -> DatasetMetadata:
        """The description of the data that is stored in each run record."""
        dataset, corpus = self.dataset, self.corpus
        return DatasetMetadata(
            title=dataset.title,
            family=dataset.family,
            language=corpus.language,
            headline_track=dataset.headline_track if "target" in corpus.features else "no-target",
            synthetic=dataset.synthetic,
            preview=self.preview_sizes is not None,
            dialogues={name: len(corpus.split(name)) for name in SPLITS},
            full_train=dataset.full_train,
            fingerprint=corpus.fingerprint,
            parts=corpus.fingerprints,
            origin=self.origin,
        )

    def resolve_track(self, name: str | None) -> str:
        """Validate and return the track `name`, or return the headline track if `name` is None."""
        if name is not None and name not in TRACKS:
            raise make_unknown_name_error("track", name, TRACKS)
        if name == "target" and "target" not in self.corpus.features:
            raise BenchError(f"{self.dataset.name} has no targets. Use the no-target track.")
        return name or self.metadata.headline_track

    def get_examples(
        self, split: str, track: str, history: int, tasks: Sequence[Task], sample_size: int | None = None
    ) -> list[Example]:
        """Return the examples of `split` that any of `tasks` accepts, within a sample of `sample_size` dialogues."""
        sampled_indices = get_sample_indices(len(self.corpus.split(split)), sample_size)
        examples = build_scored_examples(
            self.corpus, split, track, history, lambda example: any(task.example_filter(example) for task in tasks)
        )
        if not (examples := [example for example in examples if example.dialogue in sampled_indices]):
            raise self.make_no_examples_error(tasks, split, sample_size)
        return examples

    def make_no_examples_error(self, tasks: Sequence[Task], split: str, sample_size: int | None) -> BenchError:
        """Return the error to raise if `split`, or its sample of `sample_size` dialogues, has no example of `tasks`."""
        task_names = " or ".join(task.name for task in tasks)
        if sample_size:
            return BenchError(
                f"The sample of {self.dataset.name} has no turn for the {task_names} task. "
                f"Increase --test-dialogues (currently {sample_size})."
            )
        hint = " It requires a reply after two turns, followed by a new topic." * any(
            task.is_interactive for task in tasks
        )
        return BenchError(f"The {split} split of {self.dataset.name} has no turn for the {task_names} task.{hint}")


def open_dataset(
    dataset: Any, profile: str | None, speaker: str | None, fields: Fields, registry: Registry, directory: DataFolder
) -> RunData:
    """Return the data for the options of a command. `dataset` is a name or a path: frames have been saved by then."""
    return RunData.from_name(dataset, directory, profile, registry.datasets, speaker, parse_fields(fields))


@contextmanager
def share_with_workers(datasets: Sequence[RunData], graphs: Iterable[Graph], output_directory: Path) -> Iterator[None]:
    """Pickle each corpus, tagger and graph into `output_directory`, and delete the files on exit.

    Workers load these files, so they run no dataset reader, and later edits to the data do not affect them.
    """
    contents: dict[Path, object] = {_get_shared_path(output_directory, graph.fingerprint): graph for graph in graphs}
    contents |= {
        _get_shared_path(output_directory, data.corpus.fingerprint): (data.corpus, data.tagger) for data in datasets
    }
    try:
        for path, content in contents.items():
            write_bytes(path, pickle.dumps(content))
        yield
    finally:
        for path in contents:
            path.unlink(missing_ok=True)
        # Each finished run has removed its work directory. A remaining one may be needed to resume another command.
        with suppress(OSError):
            (output_directory / ".work").rmdir()


@lru_cache(maxsize=4)
def load_shared_data(output_directory: Path, fingerprint: str) -> tuple[Corpus, Tagger]:
    """Return the corpus with `fingerprint` and its tagger, as written by `share_with_workers`."""
    return pickle.loads(_get_shared_path(output_directory, fingerprint).read_bytes())


@lru_cache(maxsize=4)
def load_shared_graph(output_directory: Path, fingerprint: str) -> Graph:
    """Return the graph with `fingerprint`, as written by `share_with_workers`."""
    return pickle.loads(_get_shared_path(output_directory, fingerprint).read_bytes())


def _get_shared_path(output_directory: Path, fingerprint: str) -> Path:
    return output_directory / ".work" / f"data-{fingerprint}.pkl"
