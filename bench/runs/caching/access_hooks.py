"""Observes what a plugin's code accesses in ways that raise no audit event, and attributes accesses to callers."""

import ast
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, wraps
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType
from typing import Any

from bench.imports.module_finder import Modules, is_builtin_module, is_user_file

_FORMAT_FIELD = re.compile(r"\{[^{}]*\}|%[-\d.]*[sdf]")
_FILE_PATTERN = re.compile(r"[\w*./ -]*\.[A-Za-z]\w{1,11}")
_ANY_TEXT_FILE_PATTERN = re.compile(r"(.*/)?\*\.(py|txt|md|log|json|jsonl|csv|tsv|toml|ya?ml|html|tex|png|pdf)")


def install_hooks(observe: Callable[[str, Any], None]) -> None:
    """Call `observe(event, argument)` for the rest of this process, with the events below.

    `look up`: a path is checked. `convert`: a path is converted, as pyarrow does before its compiled code opens it.
    `environment`: a variable is read. `process`: `multiprocessing`, or a library that builds on it, starts a process.
    """

    def wrap_function(owner: object, name: str, event: str, argument_index: int = 0) -> None:
        function = getattr(owner, name)

        @wraps(function)
        def call_and_observe(*arguments: Any, **options: Any) -> Any:
            if len(arguments) > argument_index:
                observe(event, arguments[argument_index])
            return function(*arguments, **options)

        setattr(owner, name, call_and_observe)
        for capability in os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids:
            capability.update([call_and_observe] * (function in capability))

    wrap_function(os, "stat", "look up")
    wrap_function(os, "access", "look up")
    wrap_function(os, "fspath", "convert")
    wrap_function(os.path, "expanduser", "convert")
    wrap_function(type(os.environ), "__getitem__", "environment", argument_index=1)
    wrap_function(BaseProcess, "start", "process")


def classify_caller(plugin_paths: set[Path]) -> str | None:
    """Return how the current call is related to the plugin's code in `plugin_paths`.

    It is `plugin` if only the standard library lies between, the name of the package that the plugin called if a
    library does, and None if the plugin is not on the stack or is importing a library.
    """
    frame: FrameType | None = sys._getframe(1)
    caller = "plugin"
    while frame:
        module = frame.f_globals.get("__name__") or ""
        if _resolve_user_file(frame.f_code.co_filename) in plugin_paths:
            return caller
        if module.startswith(("importlib", "_frozen_importlib")):
            return None
        if not (module.partition(".")[0] in sys.stdlib_module_names or module.startswith(__package__)):
            caller = module.partition(".")[0]
        frame = frame.f_back
    return None


def iter_named_files(modules: Modules) -> Iterator[str]:
    """Yield the files, in the working directory or beside the module, that a plugin's string literals can name.

    A formatted field matches any text, because compiled code may open the computed name.
    """
    for source in (source for name, source in modules.items() if not is_builtin_module(name)):
        for text in filter(None, map(_get_string_template, ast.walk(ast.parse(source.text)))):
            yield from filter(os.path.isfile, (text, os.path.join(source.path.parent, text)))  # noqa: PTH118
            pattern = re.sub(r"\*+", "*", re.sub(r"^\.(?=\w+$)", "*.", _FORMAT_FIELD.sub("*", text)))
            pattern = pattern.removeprefix("*/").lstrip("/")
            if (
                len(pattern) < 200
                and _FILE_PATTERN.fullmatch(pattern)
                and not _ANY_TEXT_FILE_PATTERN.fullmatch(pattern)
            ):
                for directory in Path(), source.path.parent:
                    yield from (str(path) for path in directory.glob(pattern) if path.is_file())


def _get_string_template(node: ast.AST) -> str | None:
    """Return a string literal's value, or an f-string's with `{}` for each field. Return None for any other `node`."""
    if isinstance(node, ast.JoinedStr):
        return "".join(str(part.value) if isinstance(part, ast.Constant) else "{}" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


@lru_cache(maxsize=4096)
def _resolve_user_file(file: str) -> Path | None:
    return Path(file).resolve() if is_user_file(file) else None
