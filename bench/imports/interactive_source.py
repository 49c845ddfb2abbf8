"""Extracts a class that was defined in a notebook or a script, with all that it uses, as the source of a module.

Worker processes cannot import `__main__`. Source code, unlike a pickled class, can be hashed and kept in a checkpoint.
"""

import ast
import inspect
import pickle
import symtable
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from bench.errors import BenchError

_Definition = ast.ClassDef | ast.FunctionDef


def extract_class_source(cls: type) -> str:
    """Return a module that defines `cls` and the globals that it uses, at their current values."""
    namespace = vars(sys.modules["__main__"])
    if namespace.get(cls.__qualname__) is not cls:
        raise BenchError(
            f"The class {cls.__qualname__} is defined inside a function, or has been redefined. "
            "Define it at the top level of a cell or a file, and pass its latest definition."
        )
    extractor = _SourceExtractor(namespace)
    extractor.add_global(cls.__qualname__)
    return "\n".join(extractor.imports) + "\n\n\n" + "\n\n\n".join(extractor.statements) + "\n"


def require_same_attributes(live_class: type, extracted_class: type) -> None:
    """Raise `BenchError` if a literal attribute of `live_class` has another value in `extracted_class`."""
    for name, value in vars(live_class).items():
        if not name.startswith("_") and _is_literal(value) and getattr(extracted_class, name, None) != value:
            raise BenchError(
                f"{live_class.__name__}.{name} is {value!r}, but its class definition now gives another value. "
                "Set it in the class body, and run that cell again."
            )


class _SourceExtractor:
    """Collects the statements that define globals of `namespace`, each after those that it depends on."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace, self.visited_names = namespace, set[str]()
        self.imports, self.statements = list[str](), list[str]()
        self.nodes = [node for source in _list_sources(namespace) for node in _iter_global_nodes(source)]

    def add_global(self, name: str) -> None:
        if name in self.visited_names or name not in self.namespace or name.startswith("__"):
            return
        self.visited_names.add(name)
        value = self.namespace[name]
        module, qualified_name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        if isinstance(value, ModuleType):
            self.imports.append(f"import {value.__name__}" + f" as {name}" * (name != value.__name__))
            aliases = (alias for node in self.nodes if isinstance(node, ast.Import) for alias in node.names)
            self.imports += sorted({f"import {alias.name}" for alias in aliases if alias.name.startswith(f"{name}.")})
        elif module == "__main__" and qualified_name:
            self._add_definition(name, qualified_name)
        elif qualified_name and getattr(sys.modules.get(module or ""), qualified_name, None) is value:
            self.imports.append(f"from {module} import {qualified_name}" + f" as {name}" * (name != qualified_name))
        elif _is_literal(value):
            self.statements.append(
                f"{name} = {f'set({sorted(value, key=repr)})' if type(value) is set else repr(value)}"
            )
        else:
            self.statements.append(f"{name} = __import__('pickle').loads({_pickle_value(name, value)!r})")

    def _add_definition(self, name: str, defined_name: str) -> None:
        """Add the latest `class` or `def` statement for `defined_name`, and bind `name` to it."""
        nodes = [node for node in self.nodes if isinstance(node, _Definition) and node.name == defined_name]
        if not nodes:
            raise BenchError(
                f"The source of {name} is not available. Define it with `class` or `def`, in a notebook cell or a file."
            )
        if name != defined_name:
            self.add_global(defined_name)
            self.statements.append(f"{name} = {defined_name}")
            return
        source = ast.unparse(nodes[-1])
        for global_name in sorted(set(_iter_global_names(symtable.symtable(source, name, "exec")))):
            self.add_global(global_name)
        self.statements.append(source)


def _list_sources(namespace: dict[str, Any]) -> list[str]:
    """Return IPython's executed cells in order, or else the source of the script, or else nothing."""
    if isinstance(cells := namespace.get("_ih"), list):
        return cells
    with suppress(OSError, TypeError):
        return [inspect.getsource(sys.modules["__main__"])]
    return []


def _iter_global_nodes(source: str) -> Iterator[ast.AST]:
    """Yield the nodes of `source` that are not inside a class or a function, in order. Invalid source has none."""
    pending: list[ast.AST] = []
    with suppress(SyntaxError):
        pending.append(ast.parse(source))
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _Definition):
            pending += reversed(list(ast.iter_child_nodes(node)))


def _iter_global_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for child in table.get_children():
        yield from _iter_global_names(child)


def _is_literal(value: object) -> bool:
    """Return whether `repr(value)` is a Python literal that evaluates to `value`."""
    with suppress(ValueError, SyntaxError):
        is_plain = type(value) in (type(None), bool, int, float, str, bytes, tuple, list, set, dict)
        return is_plain and bool(ast.literal_eval(repr(value)) == value)
    return False


def _pickle_value(name: str, value: object) -> bytes:
    """Return the pickle of the global `name`. Raise `BenchError` if another process could not load it."""
    with suppress(pickle.PicklingError, AttributeError, TypeError):
        if b"__main__" not in (content := pickle.dumps(value)):
            return content
    raise BenchError(
        f"The class uses the global `{name}`, a {type(value).__name__} that cannot be sent to another process. "
        "Create it inside a method."
    )
