"""Converts the model classes that `bench.run` and `bench.tune` receive to model names and plugin files."""

import inspect
import sys
from collections.abc import Sequence
from pathlib import Path

from bench.arguments import parse_names
from bench.errors import BenchError
from bench.generated_files import GeneratedFiles
from bench.imports.interactive_source import extract_class_source, require_same_attributes
from bench.imports.module_finder import is_builtin_module
from bench.model import Model
from bench.registry import SELECTOR_NAME, Registry, validate_name

Models = str | type[Model] | Sequence[str | type[Model]] | None
"""Model names and `Model` classes: a single one, a sequence, or a comma-separated string."""
PLUGIN_DIRECTORY = "plugins"


def resolve_model_classes(models: Models, output_directory: Path) -> tuple[list[str], list[Path]]:
    """Return the name of each of `models`, and a plugin file for each class that is not built in.

    A class of a notebook, a script or a package gets a generated file in `output_directory`.
    """
    names, plugins = [], []
    for model in parse_names(models):
        if not inspect.isclass(model):
            names.append(model)
            continue
        if "name" not in vars(model):
            raise BenchError(f'The class {model.__name__} has no name of its own. Add `name = "..."` to its body.')
        names.append(name := validate_name(vars(model)["name"], model.__name__))
        if not is_builtin_module(model.__module__):
            plugins.append(path := _get_plugin_file(model, name, output_directory))
            require_same_attributes(model, Registry([path]).load_model_class(name))
    return names, plugins


def _get_plugin_file(model_class: type, name: str, output_directory: Path) -> Path:
    module, class_name = sys.modules.get(model_class.__module__), model_class.__qualname__
    if model_class.__module__ == "__main__":
        source = extract_class_source(model_class)
    elif not (file := getattr(module, "__file__", None)) or "." in class_name:
        raise BenchError(f"The class {class_name} cannot be imported. Define it at the top level of a cell or a file.")
    elif not getattr(module, "__package__", ""):
        return Path(file)
    else:
        source = f"from {model_class.__module__} import {class_name}\n"
    relative_path = f"{PLUGIN_DIRECTORY}/{name}.py"
    GeneratedFiles(output_directory).write_files({relative_path: f"{source}\n\n{SELECTOR_NAME} = {class_name!r}\n"})
    return output_directory / relative_path
