"""Checkpoints: zip files with a pickled model, the topic list, the tagger, and the source code of the model's classes.

A model class needs no serialization code. Because the checkpoint embeds the source code, a later change to that code
cannot break the checkpoint or alter its predictions.
"""

import json
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bench.data.tagging.tagger import Tagger
from bench.errors import BenchError
from bench.files import atomic_write, write_bytes
from bench.imports.module_finder import Modules, Source, is_builtin_module, read_modules
from bench.imports.snapshot_importer import SnapshotImporter
from bench.model import Model, RunContext
from bench.runs.storage.run_store import CHECKPOINT_FILE
from bench.scoring.ranking import get_tie_break_order

FORMAT_1_FILE = "model.pkl.gz"
FORMAT_1_SOURCE = Path(__file__).with_name("format-1-source.zip")
"""A format 1 checkpoint contains only the pickle. This archive supplies the source code that wrote it."""
_MODEL_METHODS = ("predict", "generate", "reply_losses", "score_replies", "to")
_MANIFEST_FILE, _MODEL_FILE, _TAGGER_FILE = "checkpoint.json", "model.pkl", "tagger.json"


class UnpicklableError(BenchError):
    """The model has an attribute that cannot be pickled, such as a lambda or an open file."""


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The contents of a loaded checkpoint."""

    model: Model
    """Each of its `_MODEL_METHODS` runs with the checkpoint's source code importable. The caller's code does not."""
    topics: tuple[str, ...]
    tie_break_order: np.ndarray
    """The key that breaks ties between equal topic scores, of shape [topics]."""
    tagger: Tagger | None = None


def save_checkpoint(
    path: Path, model: Model, topics: tuple[str, ...], modules: Modules, tagger: Tagger | None = None
) -> None:
    """Move `model` to the CPU, and write it to `path` with `topics`, `tagger` and the source code of `modules`."""
    model.to("cpu")
    module_files = {
        name: source.path.name if is_builtin_module(name) else str(source.path) for name, source in modules.items()
    }
    manifest = {"topics": topics, "ties": get_tie_break_order(topics).tolist(), "modules": module_files}
    with atomic_write(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        with archive.open(_MODEL_FILE, "w", force_zip64=True) as file:
            try:
                pickle.dump(model, file, protocol=5)
            except (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError) as error:
                raise UnpicklableError(f"{type(error).__name__}: {error}") from None
        archive.writestr(_MANIFEST_FILE, json.dumps(manifest), zipfile.ZIP_DEFLATED)
        if tagger:
            archive.writestr(_TAGGER_FILE, tagger.model_dump_json(), zipfile.ZIP_DEFLATED)
        for name, source in modules.items():
            archive.writestr(f"source/{name}.py", source.text, zipfile.ZIP_DEFLATED)


def load_checkpoint(run_directory: Path, device: str) -> Checkpoint:
    """Load the checkpoint in `run_directory` onto `device`, using the source code that wrote it.

    Unpickling executes code, so load only trusted checkpoints.
    """
    if not (run_directory / CHECKPOINT_FILE).exists() and (run_directory / FORMAT_1_FILE).exists():
        return _load_format_1(run_directory / FORMAT_1_FILE, device)
    with _open_archive(run_directory / CHECKPOINT_FILE) as archive:
        manifest = json.loads(archive.read(_MANIFEST_FILE))
        modules = {
            name: Source(Path(file), archive.read(f"source/{name}.py")) for name, file in manifest["modules"].items()
        }
        tagger = Tagger.model_validate_json(archive.read(_TAGGER_FILE)) if _TAGGER_FILE in archive.namelist() else None
        importer = _build_importer(modules)
        with importer, archive.open(_MODEL_FILE) as file:
            (model := pickle.load(file)).to(device)
    return Checkpoint(_bind_source(model, importer), tuple(manifest["topics"]), np.array(manifest["ties"]), tagger)


def _bind_source(model: Model, importer: SnapshotImporter) -> Model:
    """Return `model`, with its `_MODEL_METHODS` and those of its topic model wrapped so that they enter `importer`."""
    for component in filter(None, (model, model.context.topic_fit)):
        vars(component).update({name: importer(getattr(component, name)) for name in _MODEL_METHODS})
    return model


def load_with_current_code(run_directory: Path, device: str) -> Model:
    """Return the model in `run_directory` as an instance of the current classes, so that training can continue from it.

    The checkpoint must have been written by the current source code.
    """
    with _open_archive(run_directory / CHECKPOINT_FILE) as archive, archive.open(_MODEL_FILE) as file:
        (model := pickle.load(file)).to(device)
    return model


def is_valid_archive(path: Path) -> bool:
    """Return whether `path` is a readable zip file in which all members pass their CRC check."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error):
        return False


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """Yield the zip file at `path`. Raise `BenchError` if it is missing or corrupt."""
    if not path.exists():
        raise BenchError(f"{path} does not exist. Train the model with your own output directory as --out.")
    if not is_valid_archive(path):
        raise BenchError(f"{path} is damaged. Delete the run directory and run again.")
    with zipfile.ZipFile(path) as archive:
        yield archive


def _build_importer(modules: Modules) -> SnapshotImporter:
    """Return an importer for the stored `modules`. If all built-in ones are unchanged, it isolates only the others."""
    user_modules = {name: source for name, source in modules.items() if not is_builtin_module(name)}
    plugin_directory = next(
        (source.path.parent for name, source in user_modules.items() if name.startswith("bench_plugin_")), None
    )
    current_modules = read_modules(dict.fromkeys(modules.keys() - user_modules.keys()))
    if all(
        name in current_modules and current_modules[name].text == modules[name].text
        for name in modules.keys() - user_modules.keys()
    ):
        return SnapshotImporter(user_modules, plugin_directory)
    # Some modules derive their cache keys from their source file, so that file must exist on disk.
    source_directory, builtin_modules = TemporaryDirectory(), {}
    for name in modules.keys() - user_modules.keys():
        base_path = Path(source_directory.name, *name.split("."))
        path = base_path / "__init__.py" if modules[name].path.name == "__init__.py" else base_path.with_suffix(".py")
        write_bytes(path, modules[name].text)
        builtin_modules[name] = Source(path, modules[name].text)
    importer = SnapshotImporter(user_modules | builtin_modules, plugin_directory, with_harness=True)
    importer.temporary_directory = source_directory
    return importer


def build_format_1_importer() -> SnapshotImporter:
    """Return an importer for the source code in `FORMAT_1_SOURCE`."""
    with zipfile.ZipFile(FORMAT_1_SOURCE) as archive:
        names = {file: file.removesuffix(".py").removesuffix("/__init__") for file in archive.namelist()}
        return _build_importer(
            {name.replace("/", "."): Source(Path(file), archive.read(file)) for file, name in names.items()}
        )


def _load_format_1(path: Path, device: str) -> Checkpoint:
    """Load the format 1 checkpoint at `path` onto `device`, using the loader in `FORMAT_1_SOURCE`."""
    with (importer := build_format_1_importer()):
        legacy_module: Any = import_module("bench.runs.checkpoint")
        model, topics = legacy_module.load_model(path, device)
    # In format 1, the context has no `topic_fit`, and ties are broken in favour of the lower topic id.
    model.context = RunContext(model.context.task, model.context.seed, device)
    return Checkpoint(_bind_source(model, importer), tuple(topics), np.arange(len(topics)))
