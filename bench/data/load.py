"""Reads, validates and caches a dataset's corpus."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from bench.data.cache import load_cached_value
from bench.data.corpus import SPLITS, Corpus
from bench.data.dataset import DataFolder, Dataset
from bench.data.readers.field_mapping import ParseDiagnostics
from bench.data.splits import remove_overlaps
from bench.data.validation import validate_corpus
from bench.errors import BenchError

_GENERATED_CORPORA: dict[tuple[type, str], Corpus] = {}
"""The corpora of the built-in datasets that read no file, each generated once in a process."""


def prepare(dataset: Dataset, folder: DataFolder) -> Corpus:
    """Load and validate the corpus of a dataset, downloading missing files first.

    Args:
        dataset: The dataset's reader.
        folder: The data directory.

    Returns:
        The validated corpus. For a built-in reader, it is cached together with its fingerprints.
    """
    if not is_built_in(dataset):
        return _read_plugin(dataset, folder)

    def read_corpus() -> Corpus:
        corpus = validate_corpus(dataset.read(folder), dataset.name)
        _ = corpus.fingerprints, corpus.features  # Computed now, so that they are cached with the corpus.
        return corpus

    input_paths = dataset.fetch_files(folder)
    if not input_paths:
        key = type(dataset), repr(vars(dataset))
        return _GENERATED_CORPORA.get(key) or _GENERATED_CORPORA.setdefault(key, read_corpus())
    return load_cached_value(
        dataset.name, input_paths, Path(inspect.getfile(type(dataset))), read_corpus, dataset.get_cache_options()
    )


def is_built_in(dataset: Dataset) -> bool:
    return type(dataset).__module__.startswith("bench.")


@contextmanager
def wrap_plugin_errors(dataset: Dataset) -> Iterator[None]:
    """Convert an exception in the plugin reader `dataset` to a `BenchError` with the reader's file and line."""
    try:
        yield
    except BenchError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[2:]
        plugin_frames = [frame for frame in frames if frame.filename == frames[0].filename]
        location = f"{plugin_frames[-1].filename}, line {plugin_frames[-1].lineno}: " if plugin_frames else ""
        raise BenchError(f"{location}the reader of {dataset.name} failed: {type(error).__name__}: {error}") from error


def _read_plugin(dataset: Dataset, data_directory: DataFolder) -> Corpus:
    """Return the validated corpus of a plugin reader, without overlaps between splits.

    It is never cached, because the reader's dependencies are unknown and a stale entry could not be detected.
    """
    with wrap_plugin_errors(dataset):
        dataset.fetch_files(data_directory)
        raw_corpus = dataset.read(data_directory)
    corpus = validate_corpus(raw_corpus, dataset.name)
    diagnostics = ParseDiagnostics(list(corpus.notices))
    splits = remove_overlaps({split: corpus.split(split) for split in SPLITS}, dataset.name, diagnostics)
    return replace(
        corpus, train=tuple(splits["train"]), valid=tuple(splits["valid"]), notices=diagnostics.get_all_notices()
    )
