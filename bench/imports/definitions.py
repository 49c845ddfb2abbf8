"""Splits a module into definitions, each with a hash of its code and the names that it defines and uses."""

import ast
import hashlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import CodeType
from typing import NamedTuple

from bench.imports.ast_normalization import is_string_expression, strip_messages

METADATA_ATTRIBUTES = {
    *("title", "group", "citation", "marks", "published", "aids", "weights", "topic_in_reply", "build_metadata"),
    "ablation_descriptions",
    *("profiles", "ablations", "sweeps", "search", "get_profile_overrides", "build_settings"),
}
"""The attributes of a model class that only describe it or select its settings, whose values a run records."""


class Import(NamedTuple):
    level: int
    module: str
    name: str | None
    """None if the whole module is imported."""


@dataclass(frozen=True, eq=False)
class Definition:
    """A top-level statement of a module, or a metadata attribute of one of its classes."""

    digest: str
    defined_names: frozenset[str]
    used_names: frozenset[str]
    imports: tuple[Import, ...]
    is_string: bool = False
    """Whether the statement's value is a string expression."""
    bases: tuple[str, ...] = ()
    """For a class, the unqualified names of its base classes."""
    owner_class: str = ""
    """For a metadata attribute, the name of its class."""


class ParsedModule(NamedTuple):
    definitions: list[Definition]
    message_names: set[str]
    """The names that the stripped messages referenced."""
    self_attributes: set[str]
    """The attributes that are accessed on `self` or `cls`."""


@cache
def parse_module(source: bytes) -> ParsedModule:
    """Return the definitions in `source`. If it does not compile there are none, and importing it reports the error."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            message_names = strip_messages(tree)
            ast.fix_missing_locations(tree)
            self_attributes = {
                node.attr
                for node in ast.walk(tree)
                if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ("self", "cls")
            }
            return ParsedModule(
                [definition for statement in tree.body for definition in _iter_definitions(statement)],
                message_names,
                self_attributes,
            )
    except (SyntaxError, ValueError):
        return ParsedModule([], set(), set())


def _iter_definitions(statement: ast.stmt) -> Iterator[Definition]:
    """Yield the definitions in `statement`, modifying it. Each imported name and metadata attribute is separate."""
    match statement:
        case ast.Pass():
            pass
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            for alias in aliases:
                statement.names = [alias]
                yield _build_definition(statement, {(alias.asname or alias.name).partition(".")[0]} - {"*"})
        case ast.ClassDef(name=name):
            members = [member for child in statement.body for member in _split_tuple_assignment(child)]
            metadata_members = [
                member
                for member in members
                if _get_defined_names(member) and _get_defined_names(member) <= METADATA_ATTRIBUTES
            ]
            statement.body = [member for member in members if member not in metadata_members] or [
                ast.Pass(lineno=1, col_offset=0)
            ]
            bases = tuple(getattr(base, "id", getattr(base, "attr", "")) for base in statement.bases)
            yield _build_definition(statement, {name}, bases=bases)
            yield from (
                _build_definition(member, _get_defined_names(member), owner_class=name) for member in metadata_members
            )
        case _:
            yield _build_definition(statement, _get_defined_names(statement))


def _split_tuple_assignment(statement: ast.stmt) -> list[ast.stmt]:
    """Return one assignment per name for a tuple of constants (`name, title = "a", "A"`), or else `[statement]`."""
    match statement:
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)) if len(names) == len(values):
            if all(isinstance(value, ast.Constant) for value in values):
                pairs = zip(names, values, strict=True)
                return [ast.copy_location(ast.Assign([name], value), statement) for name, value in pairs]
    return [statement]


def _build_definition(
    statement: ast.stmt, defined_names: set[str], bases: tuple[str, ...] = (), owner_class: str = ""
) -> Definition:
    """Return a `Definition` with the hash, the used names and the imports of `statement`."""
    imports = []
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            imports += [Import(0, alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [
                Import(node.level, node.module or "", None if alias.name == "*" else alias.name) for alias in node.names
            ]
    digest = hashlib.sha256(repr(_canonicalize_node(statement)).encode()).hexdigest()
    code = compile(ast.Module([statement], []), "", "exec", dont_inherit=True)
    used_names = set() if isinstance(statement, ast.Import | ast.ImportFrom) else set(_iter_referenced_names(code))
    is_string = is_string_expression(getattr(statement, "value", None))
    return Definition(
        digest, frozenset(defined_names), frozenset(used_names), tuple(imports), is_string, bases, owner_class
    )


def _get_defined_names(statement: ast.stmt) -> set[str]:
    """Return the names that `statement` binds, if it is a function or an assignment to names only. Otherwise none."""
    match statement:
        case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
        case ast.Assign(targets=targets):
            elements = [element for target in targets for element in getattr(target, "elts", [target])]
            names = {getattr(element, "id", "") for element in elements}
            return set() if "" in names else names
    return set()


def _iter_referenced_names(code: CodeType) -> Iterator[str]:
    """Yield the globals and attributes that `code` and its nested code objects reference, but no local variables."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_referenced_names(constant)


def _canonicalize_node(node: object) -> object:
    """Return `node` as nested tuples and lists, without `pass` statements.

    Empty fields and empty f-string segments are omitted, since they differ between Python versions.
    """
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.JoinedStr):
        return "JoinedStr", [segment for segment in map(_canonicalize_node, node.values) if segment != "''"]
    if isinstance(node, ast.AST):
        fields = [(name, _canonicalize_node(value)) for name, value in ast.iter_fields(node)]
        return type(node).__name__, [(name, value) for name, value in fields if value is not None and value != []]
    if isinstance(node, list):
        return [_canonicalize_node(item) for item in node if not isinstance(item, ast.Pass)]
    return node
