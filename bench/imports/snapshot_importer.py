"""Imports modules from a snapshot of their source, isolated from other modules with the same names."""

import sys
from collections.abc import Sequence
from contextlib import ContextDecorator
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType, TracebackType

from bench.errors import BenchError
from bench.imports.module_finder import Modules, Source, is_builtin_module, is_user_file


class SnapshotImporter(MetaPathFinder, ContextDecorator):
    """A reentrant context manager inside which `modules` are imported from their stored source.

    Outside it, the user's modules are absent from `sys.modules`. So two plugins can each have a `utils`, an edit does
    not affect a running command, and a checkpoint is loaded by the code that saved it. Built-in modules are shared
    with the rest of the process unless `with_harness` is true.
    """

    def __init__(self, modules: Modules, fallback_directory: Path | None = None, with_harness: bool = False) -> None:
        """`fallback_directory` is searched last, for modules that a plugin imports dynamically."""
        self.temporary_directory: TemporaryDirectory | None = None
        """The directory that contains the source files, if any. It is removed with this object."""
        self.modules, self.fallback_directory, self.with_harness = modules, fallback_directory, with_harness
        self._top_level_names = {
            name.partition(".")[0] for name in modules if with_harness or not is_builtin_module(name)
        }
        self._loaded_modules: dict[str, ModuleType] = {}
        self._extra_sys_path = [str(fallback_directory)] if fallback_directory else []
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            conflicting_names = [
                name
                for name in sys.modules
                if name.partition(".")[0] in self._top_level_names or name in self._loaded_modules
            ]
            self._shadowed_modules = {name: sys.modules.pop(name) for name in conflicting_names}
            self._shared_module_names, self._original_sys_path = set(sys.modules), list(sys.path)
            sys.modules.update(self._loaded_modules)
            sys.meta_path.insert(0, self)
            sys.path += self._extra_sys_path

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._loaded_modules = {name: sys.modules.pop(name) for name in self._list_isolated_names()}
            self._extra_sys_path = [entry for entry in sys.path if entry not in self._original_sys_path]
            sys.modules.update(self._shadowed_modules)
            sys.meta_path.remove(self)
            sys.path[:] = self._original_sys_path
        if not isinstance(error, BenchError) and any(base.__name__ == "BenchError" for base in type(error).__mro__):
            raise BenchError(str(error)) from None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return SnapshotImporter, (self.modules, self.fallback_directory, self.with_harness)

    def collect_modules(self) -> Modules:
        """Return `self.modules` and any other user modules that were imported. Call it inside the `with` block."""
        files = {name: _get_module_file(name) for name in self._list_isolated_names() if name not in self.modules}
        source_files = {name: Path(file) for name, file in files.items() if file.endswith(".py")}
        return self.modules | {name: Source(file, file.read_bytes()) for name, file in source_files.items()}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Return a spec for the stored module `name` or a namespace package that contains one, or else None."""
        if source := self.modules.get(name):
            return spec_from_file_location(name, source.path, loader=_SnapshotLoader(source))
        for stored_name, source in self.modules.items():
            if stored_name.startswith(f"{name}."):  # `name` is a namespace package: a directory without __init__.py.
                depth = stored_name.count(".") - name.count(".") - (source.path.name != "__init__.py")
                spec = ModuleSpec(name, None, is_package=True)
                spec.submodule_search_locations = [str(source.path.parents[depth])]
                return spec
        return None

    def _list_isolated_names(self) -> list[str]:
        """Return the names in `sys.modules` that belong to the snapshot, or to user modules imported inside it."""

        def is_isolated(name: str) -> bool:
            if (top_level_name := name.partition(".")[0]) in self._top_level_names:
                return True
            # A library-generated module has a missing or temporary `__file__`, so also test its top-level package's.
            files = filter(None, map(_get_module_file, {name, top_level_name} & sys.modules.keys()))
            return (
                top_level_name not in self._shared_module_names
                and Path(_get_module_file(name)).is_file()
                and all(map(is_user_file, files))
            )

        return list(filter(is_isolated, sys.modules.keys() - self._shared_module_names))


class _SnapshotLoader(SourceLoader):
    def __init__(self, source: Source) -> None:
        self.source = source

    def get_filename(self, fullname: str) -> str:
        return str(self.source.path)

    def get_data(self, path: str) -> bytes:
        """Return the stored source if `path` is the module's file, and otherwise the content of `path` on disk."""
        return self.source.text if path == str(self.source.path) else Path(path).read_bytes()


def _get_module_file(module: str) -> str:
    """Return the `__file__` of `module`, or "". Use `__dict__`, since attribute access loads a lazy module."""
    return str(getattr(sys.modules[module], "__dict__", {}).get("__file__") or "")
