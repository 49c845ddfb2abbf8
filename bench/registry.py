"""Discovery of model, dataset and graph classes.

Built-in classes are listed by parsing their source, which is faster than importing it. Only a requested class's module
is imported.
"""

import ast
import inspect
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from bench.errors import BenchError, make_unknown_name_error
from bench.fingerprint import compute_digest
from bench.imports.module_finder import BUILTIN_DIRECTORIES, get_module_name, is_builtin_module, read_modules
from bench.imports.snapshot_importer import SnapshotImporter

if TYPE_CHECKING:
    from bench.data.dataset import Dataset
    from bench.model import Model

ENTRY_POINT_GROUP = "topicbench.models"
MAX_TITLE_LENGTH = 100
SELECTOR_NAME = "__plugin_class__"
"""In a generated plugin, the global that names the only class to register."""
_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")
_SOURCE_FILES = {
    "models": ("bench.models", "**/*.py"),
    "datasets": ("bench.datasets", "*.py"),
    "graphs": ("bench.datasets", "graphs/*.py"),
}


@dataclass(frozen=True)
class RegistryEntry:
    """The location of a registered class. It is picklable, so that a worker process can load the class itself."""

    name: str
    group: str
    summary: str
    module: str
    attribute: str
    file: Path | None = None
    """The path of a plugin file, which is not importable by module name."""
    importer: SnapshotImporter | None = field(default=None, compare=False)
    """The importer for the source snapshot of `file` and of the modules that it imports."""

    @property
    def is_plugin(self) -> bool:
        return not is_builtin_module(self.module)

    def isolate_imports(self) -> AbstractContextManager[None]:
        """Return a context manager in which the plugin's modules are importable. It is a no-op without a `file`."""
        return self.importer or nullcontext()

    def load_class(self) -> Any:
        with self.isolate_imports():
            return getattr(import_module(self.module), self.attribute)


class Registry:
    """The built-in models and datasets, those of installed packages, and those in the plugin files."""

    def __init__(self, plugins: Sequence[str | Path] = ()) -> None:
        self.entries, self.datasets = dict(scan_builtin_entries("models")), dict(scan_builtin_entries("datasets"))
        self.plugin_model_names: list[str] = []
        """The names of the models that plugin files define."""
        self.metrics: dict[str, RegistryEntry] = {}
        """The metrics that plugin files and installed packages define, by name."""
        for entry_point in entry_points(group=ENTRY_POINT_GROUP):
            self._register_module(_import_entry_point(entry_point.module))
        for file in dict.fromkeys(Path(plugin).expanduser().resolve() for plugin in plugins):
            model_names, other_names = self._register_module(*_import_plugin(file))
            if not (model_names or other_names):
                raise BenchError(
                    f"--plugin {file} has no model. Define a subclass of bench.Model, bench.Dataset or bench.Metric "
                    "with a `name`."
                )
            self.plugin_model_names += model_names

    def get_entry(self, name: str) -> RegistryEntry:
        """Return the entry of the model `name`, which is matched case-insensitively."""
        if name.lower() not in self.entries:
            raise make_unknown_name_error("model", name, self.entries)
        return self.entries[name.lower()]

    def load_model_class(self, name: str) -> "type[Model]":
        return self.get_entry(name).load_class()

    def list_models_in_groups(self, *groups: str) -> list[str]:
        """Return the names of the models whose group is in `groups`."""
        return [name for name, entry in self.entries.items() if entry.group in groups]

    def _register_module(
        self, module: ModuleType, importer: SnapshotImporter | None = None
    ) -> tuple[list[str], list[str]]:
        """Register the classes in `module`, and return the names of its models, and those of its other classes."""
        from bench.data.dataset import Dataset
        from bench.model import Model
        from bench.scoring.interface import Metric

        models, datasets, metrics = (list(_iter_entries(module, base, importer)) for base in (Model, Dataset, Metric))
        for new_entries, registered_entries in (
            (models, self.entries),
            (datasets, self.datasets),
            (metrics, self.metrics),
        ):
            for entry in new_entries:
                if registered_entries.setdefault(entry.name, entry) != entry:
                    raise BenchError(
                        f"{entry.file or entry.module}: the name '{entry.name}' is already registered. Change `name`."
                    )
        return [entry.name for entry in models], [entry.name for entry in datasets + metrics]


def load_builtin_datasets() -> "list[Dataset]":
    """Return an instance of each built-in dataset."""
    return [entry.load_class()() for entry in scan_builtin_entries("datasets").values()]


def load_synthetic_dataset() -> "Dataset":
    return next(dataset for dataset in load_builtin_datasets() if dataset.synthetic)


def make_directory_name(title: str) -> str:
    """Return a valid directory name for `title`, which may be any printable text.

    Two titles map to the same name only if they differ in letter case alone.
    """
    if not 0 < len(title) <= MAX_TITLE_LENGTH or not title.isprintable():
        raise BenchError(f"--name must have 1 to {MAX_TITLE_LENGTH} printable characters, not {title!r}.")
    if _NAME_PATTERN.fullmatch(title.lower()):
        return title.lower()
    return "-".join([*re.findall("[a-z0-9]+", title.lower()[:48]), compute_digest([title.lower()])[:6]])


def validate_name(name: str, location: object) -> str:
    """Return a model or dataset `name` in lowercase, after checking that it is valid as a directory name."""
    if not isinstance(name, str) or not _NAME_PATTERN.fullmatch(name.lower()):
        raise BenchError(f"{location}: the name '{name}' is invalid. Use up to 64 letters, digits, '.', '_' and '-'.")
    return name.lower()


@cache
def scan_builtin_entries(category: str) -> dict[str, RegistryEntry]:
    """Return the built-in entries of `category` (`models`, `datasets` or `graphs`), by name.

    A class has an entry if its body assigns a string literal to `name`.
    """
    entries, (package, pattern) = {}, _SOURCE_FILES[category]
    for file in sorted(BUILTIN_DIRECTORIES[package].glob(pattern)):
        for node in ast.parse(file.read_bytes(), file).body:
            if isinstance(node, ast.ClassDef) and "name" in (attributes := _parse_string_attributes(node)):
                name, summary = attributes["name"], (ast.get_docstring(node) or "").partition("\n")[0]
                entries[name] = RegistryEntry(
                    name, attributes.get("group", "user"), summary, get_module_name(file), node.name
                )
    return entries


def _parse_string_attributes(node: ast.ClassDef) -> dict[str, str]:
    """Return the class attributes of `node` that are assigned a string literal, by name."""
    attributes = {}
    for statement in node.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str(literal))):
                attributes[name] = literal
    return attributes


def _iter_entries(module: ModuleType, base: type, importer: SnapshotImporter | None) -> Iterator[RegistryEntry]:
    """Yield an entry for each subclass of `base` in `module` that defines `name` and is not built in."""
    file = Path(str(module.__file__)) if importer else None
    for attribute, value in vars(module).items():
        is_named = inspect.isclass(value) and issubclass(value, base) and "name" in vars(value)
        if (
            is_named
            and not is_builtin_module(value.__module__)
            and attribute == vars(module).get(SELECTOR_NAME, attribute)
        ):
            if value.__module__.startswith("models.") and vars(value)["name"] in scan_builtin_entries("models"):
                raise BenchError(
                    f"{file or module.__name__} imports {attribute} from {value.__module__}, which is a second copy "
                    f"of a built-in class. Import it from bench.{value.__module__}."
                )
            raw_name = vars(value)["name"]  # A metric's name may contain "@", and is validated when it is selected.
            name = (
                str(raw_name).lower() if base.__name__ == "Metric" else validate_name(raw_name, file or module.__name__)
            )
            summary = (value.__doc__ or "").strip().partition("\n")[0]
            yield RegistryEntry(
                name, vars(value).get("group", "user"), summary, module.__name__, attribute, file, importer
            )


def _import_entry_point(name: str) -> ModuleType:
    try:
        return import_module(name)
    except (Exception, SystemExit) as error:
        raise BenchError(f"The installed plugin {name} failed to import: {error!r}. Fix or uninstall it.") from None


def _import_plugin(file: Path) -> tuple[ModuleType, SnapshotImporter]:
    """Execute the plugin `file`, bypassing the module cache, and return `(module, importer)`.

    It may import the modules in its directory, which are isolated from other plugins.
    """
    if not file.is_file():
        raise BenchError(f"--plugin {file} is not a file.")
    name = "bench_plugin_" + re.sub(r"\W", "_", file.stem)
    importer = SnapshotImporter(read_modules({name: file}), file.parent)
    try:
        with importer:
            return import_module(name), importer
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(file)]
        line_number = line_numbers[-1] if line_numbers else getattr(error, "lineno", 1)
        hint = ""
        if isinstance(error, ImportError) and (
            match := re.search(rb"(?:from|import) (models\b[\w.]*)", file.read_bytes())
        ):
            hint = f". The built-in models are imported as bench.{match[1].decode()}."
        raise BenchError(f"{file}, line {line_number}: {type(error).__name__}: {error}{hint}") from None
