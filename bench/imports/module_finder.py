"""Locates and reads transitively imported modules: built-in and user modules, but not installed libraries."""

import re
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import PathDistribution
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from bench.imports.definitions import Import, parse_module

PACKAGE_DIRECTORY = Path(__file__).resolve().parent.parent
BUILTIN_DIRECTORIES = {
    **{name: Path(sys.modules[name].__path__[0]).resolve() for name in ("bench.models", "bench.datasets")},
    "bench": PACKAGE_DIRECTORY,
}
LIBRARY_DIRECTORIES = [
    Path(directory).resolve()
    for directory in (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
]
# Libraries installed elsewhere on `sys.path`, as by `pip install --target` or a cluster's environment modules.
# They are listed individually because the same directory may contain user files.
EXTRA_LIBRARY_PATHS = {
    directory / file.parts[0]
    for directory in {Path(entry).resolve() for entry in sys.path}.difference(LIBRARY_DIRECTORIES)
    for record_file in directory.glob("*.dist-info/RECORD")
    for file in PathDistribution(record_file.parent).files or ()
    if file.parts[0] != ".."
}


class Source(NamedTuple):
    path: Path
    text: bytes


Modules = dict[str, Source]
"""The source of each module, by its qualified name."""


def is_builtin_module(module: str) -> bool:
    """Return whether `module` is in the `bench` package."""
    return module.partition(".")[0] == "bench"


@cache
def is_user_file(file: str) -> bool:
    """Return whether `file` belongs to neither the `bench` package nor an installed library."""
    path = Path(file).resolve()
    return {path, *path.parents}.isdisjoint([*LIBRARY_DIRECTORIES, *EXTRA_LIBRARY_PATHS, *BUILTIN_DIRECTORIES.values()])


def get_module_name(file: Path) -> str:
    """Return the module name of `file`. A file that is not built-in gets a prefix, so that it shadows no library."""
    for package, directory in BUILTIN_DIRECTORIES.items():
        if file.resolve().is_relative_to(directory):
            components = file.resolve().relative_to(directory).with_suffix("").parts
            return ".".join([package, *components]).removesuffix(".__init__")
    return "bench_plugin_" + re.sub(r"\W", "_", file.stem)


def read_modules(roots: Mapping[str, Path | None]) -> Modules:
    """Return the source of `roots` and of every module that they import transitively, except libraries.

    `roots` maps each module name to its file, or to None if it is importable by name.
    """
    invalidate_caches()
    root_directories = [str(file.parent) for file in roots.values() if file]
    installed_packages = {module.partition(".")[0] for module, file in roots.items() if file is None}
    modules: Modules = {}
    pending, visited = list(roots), set(roots)
    while pending:
        module = pending.pop()
        file = roots.get(module) or _locate_module(module, root_directories, installed_packages)
        dependencies = [module.rpartition(".")[0]]
        if file:
            modules[module] = source = Source(file, file.read_bytes())
            imports = (
                import_ for definition in parse_module(source.text).definitions for import_ in definition.imports
            )
            dependencies += [name for import_ in imports for name in resolve_import(module, source, import_)]
        pending += (new_modules := set(filter(None, dependencies)) - visited)
        visited |= new_modules
    return dict(sorted(modules.items()))


def resolve_import(importer: str, source: Source, import_: Import) -> Iterator[str]:
    """Yield the absolute name of the module in `import_`, then `module.name` in case the name is a submodule.

    `importer` and `source` are the name and the source of the importing module.
    """
    package = importer.split(".")[: None if source.path.name == "__init__.py" else -1]
    base_package = package[: len(package) + 1 - import_.level] if import_.level else []
    yield (module := ".".join(filter(None, [*base_package, import_.module])))
    if import_.name:
        yield f"{module}.{import_.name}"


def _locate_module(module: str, root_directories: list[str], installed_packages: set[str]) -> Path | None:
    """Return the source file of `module`, or None if it has none or is a library outside `installed_packages`."""
    if is_builtin_module(module):
        package = next(name for name in BUILTIN_DIRECTORIES if f"{module}.".startswith(f"{name}."))
        base_paths = [BUILTIN_DIRECTORIES[package].joinpath(*module.removeprefix(package).split("."))]
    else:
        top_level_name, *submodule_names = module.split(".")
        spec = _find_user_spec(top_level_name, root_directories, top_level_name in installed_packages)
        search_paths = (spec.submodule_search_locations or [str(spec.origin).removesuffix(".py")]) if spec else []
        base_paths = [Path(search_path).resolve().joinpath(*submodule_names) for search_path in search_paths]
    candidates = (file for path in base_paths for file in (path / "__init__.py", path.with_name(f"{path.name}.py")))
    return next(filter(Path.is_file, candidates), None)


def _find_user_spec(name: str, root_directories: list[str], is_installed: bool) -> ModuleSpec | None:
    """Return the spec of the top-level module `name`, or None if it is a library and `is_installed` is false.

    Libraries take precedence, then `root_directories`, then the rest of `sys.path`.
    """
    if is_installed:
        return find_spec(name)
    if name in ("", "__main__", *sys.stdlib_module_names) or _is_library(name):
        return None
    specs = [PathFinder.find_spec(name, root_directories)]
    with suppress(ValueError):
        specs.append(find_spec(name))
    # A namespace package (a directory without __init__.py) is used only if no regular module has the name.
    return min(filter(None, specs), key=lambda spec: spec.origin is None, default=None)


@cache
def _is_library(name: str) -> bool:
    """Return whether the top-level module `name` is an installed library."""
    if any(path.name.partition(".")[0] == name for path in EXTRA_LIBRARY_PATHS):
        return True
    return PathFinder.find_spec(name, [entry for entry in sys.path if entry and not is_user_file(entry)]) is not None
