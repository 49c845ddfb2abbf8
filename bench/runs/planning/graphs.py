"""Resolves `--graph`, and determines which models read the graph."""

import ast
from collections.abc import Sequence
from pathlib import Path

from bench.data.graph_reader import EdgeListReader, GraphReader
from bench.errors import BenchError, make_unknown_name_error
from bench.imports.module_finder import is_builtin_module, read_modules
from bench.registry import RegistryEntry, scan_builtin_entries


def resolve_graphs(graph_names: Sequence[str | Path]) -> tuple[GraphReader, ...]:
    """Return a reader for each built-in name or edge list path in `graph_names`. No file is downloaded or read."""
    return tuple(map(resolve_graph, graph_names))


def resolve_graph(name: str | Path) -> GraphReader:
    """Return the reader of the built-in graph `name`, or of the edge list at that path."""
    if isinstance(name, str) and (entry := scan_builtin_entries("graphs").get(name.lower())):
        return entry.load_class()()
    if (path := Path(name).expanduser()).is_file():
        return EdgeListReader(path.resolve())
    if len(path.parts) > 1 or path.suffix:
        raise BenchError(f"--graph {path} is not a file. Specify a CSV or TSV edge list, or a graph name.")
    raise make_unknown_name_error("--graph", str(name), scan_builtin_entries("graphs"))


def list_graph_names(language: str) -> list[str]:
    """Return the names of the built-in graphs that have edges in `language`."""
    return [name for name, entry in scan_builtin_entries("graphs").items() if language in entry.load_class().languages]


def reads_graph(entry: RegistryEntry) -> bool:
    """Return whether the model `entry` receives `TrainingData.graph`.

    A plugin need not declare it: one whose source code accesses an attribute named `graph` receives it too.
    """
    model_class = entry.load_class()
    if "graph" in (*model_class.needs, *model_class.optional_inputs):
        return True
    if not entry.is_plugin:
        return False
    modules = entry.importer.modules if entry.importer else read_modules({entry.module: None})
    return any(_accesses_graph(source.text) for name, source in modules.items() if not is_builtin_module(name))


def _accesses_graph(source_code: bytes) -> bool:
    """Return whether `source_code` contains `x.graph`, or the string `"graph"`, as in a call of `getattr`."""
    try:
        nodes = ast.walk(ast.parse(source_code))
    except (SyntaxError, ValueError):  # A module that does not compile cannot be imported either.
        return False
    return any(
        (isinstance(node, ast.Attribute) and node.attr == "graph")
        or (isinstance(node, ast.Constant) and node.value == "graph")
        for node in nodes
    )
