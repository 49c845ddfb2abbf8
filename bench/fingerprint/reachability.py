"""Finds the code that can affect a result: the definitions reachable from some roots, except model metadata."""

import hashlib
from collections.abc import Callable, Iterable, Iterator

from bench.imports.definitions import Definition, parse_module
from bench.imports.module_finder import Modules, is_builtin_module, resolve_import

USER_MODULE_PREFIX = "plugin:"
"""The prefix of a user module's key in the result of `hash_reachable_code`."""
_EXCLUDED_PREFIXES = ("bench.console.", "bench.errors.", "bench.fingerprint.", "bench.imports.", "bench.files.")

QualifiedName = tuple[str, str | None]
"""A module and a name in it. The name None selects all its definitions, and "" only the effects of importing it."""


def hash_reachable_code(modules: Modules, roots: Iterable[QualifiedName]) -> dict[str, str]:
    """Return a hash for each of `modules` that has code reachable from `roots`, keyed by `_get_module_label`.

    In a built-in module, only the reachable definitions are hashed. User code may have arbitrary side effects, so all
    of it is hashed, except definitions that only metadata, metrics and messages use.
    """
    definitions = {module: parse_module(source.text).definitions for module, source in modules.items()}
    model_classes = _find_model_classes(definitions)
    accessed_attributes = {
        name
        for module in modules
        if not is_builtin_module(module)
        for name in parse_module(modules[module].text).self_attributes
    }

    def is_metadata(module: str, definition: Definition) -> bool:
        """Return whether `definition` is a metadata attribute of a model, unless it is a user's and is accessed."""
        return (module, definition.owner_class) in model_classes and (
            is_builtin_module(module) or not definition.defined_names & accessed_attributes
        )

    def find_definitions(module: str, name: str | None) -> list[Definition]:
        """Return the definitions of `name` in `module`, with a class's metadata attributes. None selects all."""
        candidates = definitions.get(module, [])
        return [
            definition
            for definition in candidates
            if name is None
            or (name == definition.owner_class if definition.owner_class else name in definition.defined_names)
        ]

    metadata_definitions = [
        (module, definition)
        for module in modules
        for definition in definitions[module]
        if is_metadata(module, definition)
    ]
    metadata_dependencies = [
        name
        for module, definition in metadata_definitions
        if not is_builtin_module(module)
        for name in _iter_dependencies(modules, module, definition)
    ]
    metadata_dependencies += [
        (module, name)
        for module in modules
        if not is_builtin_module(module)
        for definition in definitions[module]
        if "Metric" in definition.bases
        for name in definition.defined_names
    ]
    # What metadata, metrics or messages use is hashed only if other code reaches it too.
    optional_definitions = {
        definition
        for _, definition in _traverse_dependencies(
            modules, metadata_dependencies, lambda module, name: find_definitions(module, name) if name else []
        )
    }
    for module, source in modules.items():
        optional_definitions.update(
            definition
            for name in parse_module(source.text).message_names
            for definition in find_definitions(module, name)
            if definition.is_string
        )

    def find_hashed_definitions(module: str, name: str | None) -> list[Definition]:
        """Return the definitions to hash when `name` in `module` is reached, including those that always count."""
        if f"{module}.".startswith(_EXCLUDED_PREFIXES) or module == "bench":
            return []
        required_definitions = [
            definition
            for definition in definitions.get(module, [])
            if not definition.defined_names or not (is_builtin_module(module) or definition in optional_definitions)
        ]
        return [
            definition
            for definition in (*find_definitions(module, name), *required_definitions)
            if not is_metadata(module, definition)
        ]

    reachable = _traverse_dependencies(modules, roots, find_hashed_definitions)
    digests = {
        module: "".join(definition.digest for definition in definitions[module] if (module, definition) in reachable)
        for module in modules
    }
    return {
        _get_module_label(modules, module): hashlib.sha256(digest.encode()).hexdigest()[:12]
        for module, digest in digests.items()
        if digest
    }


def _traverse_dependencies(
    modules: Modules, roots: Iterable[QualifiedName], find_definitions: Callable[[str, str | None], list[Definition]]
) -> set[tuple[str, Definition]]:
    """Return each `(module, definition)` reachable from `roots`. `find_definitions` resolves a module and a name."""
    defined_names = {
        module: {name for definition in parse_module(source.text).definitions for name in definition.defined_names}
        for module, source in modules.items()
    }
    pending, visited, reachable = list(roots), set[QualifiedName](), set[tuple[str, Definition]]()
    while pending:
        module, name = pending.pop()
        qualified_name = module, name if name is None or name in defined_names.get(module, ()) else ""
        if module in modules and qualified_name not in visited:
            visited.add(qualified_name)
            for definition in find_definitions(*qualified_name):
                if (module, definition) not in reachable:
                    reachable.add((module, definition))
                    pending += _iter_dependencies(modules, module, definition)
    return reachable


def _iter_dependencies(modules: Modules, module: str, definition: Definition) -> Iterator[QualifiedName]:
    """Yield the names that `definition` uses in `module`, and those that it imports."""
    yield from ((module, name) for name in definition.used_names)
    for import_ in definition.imports:
        imported_module, *submodules = resolve_import(module, modules[module], import_)
        yield imported_module, import_.name
        yield from ((submodule, None) for submodule in submodules)
        while "." in imported_module and not is_builtin_module(
            imported_module
        ):  # An import also executes each parent package.
            yield (imported_module := imported_module.rpartition(".")[0]), None if import_.name is None else ""


def _find_model_classes(definitions: dict[str, list[Definition]]) -> set[tuple[str, str]]:
    """Return `(module, class_name)` for `Model` and its subclasses, which are matched by unqualified base name."""
    bases_by_class = {
        (module, name): set(definition.bases)
        for module in definitions
        for definition in definitions[module]
        if definition.bases
        for name in definition.defined_names
    }
    model_classes = {("bench.model", "Model")}
    while (
        new_classes := {
            qualified_name
            for qualified_name, bases in bases_by_class.items()
            if bases & {name for _, name in model_classes}
        }
        - model_classes
    ):
        model_classes |= new_classes
    # If another class, such as a network, is also named `Model`, a user's class may derive from that one instead.
    is_ambiguous = any(name == "Model" for _, name in bases_by_class.keys() - model_classes)
    return {(module, name) for module, name in model_classes if is_builtin_module(module) or not is_ambiguous}


def _get_module_label(modules: Modules, module: str) -> str:
    """Return the repository-relative path of a built-in `module`, or `USER_MODULE_PREFIX` and a user module's name."""
    if not is_builtin_module(module):
        return USER_MODULE_PREFIX + module.removeprefix("bench_plugin_")
    components = module.removeprefix("bench.").split(".")
    prefix = [] if components[0] in ("models", "datasets") else ["bench"]
    return "/".join([*prefix, *components]) + ("/__init__.py" if modules[module].path.name == "__init__.py" else ".py")
