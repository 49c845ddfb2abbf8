"""TOML experiment files. Top-level keys are shared options of `run`, and each `[[run]]` table is one step (call)."""

import os
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_type_hints

import tomlkit
from pydantic import TypeAdapter, ValidationError

from bench.api.call_validation import get_type_adapter
from bench.arguments import parse_names
from bench.errors import BenchError, make_unknown_name_error
from bench.generated_files import GeneratedFiles
from bench.registry import scan_builtin_entries
from bench.runs.storage.output_directory import REPEAT_FILE_NAME

_CLI_NAME_BY_PARAMETER = {
    "everything": "all",
    "changes": "set",
    "plugins": "plugin",
    "baselines": "baseline",
    "fields": "field",
}
"""The CLI option names that differ from their Python parameter names."""
_PATH_OPTIONS = ("tuned", "out", "data_dir")
_PATH_LIST_OPTIONS = ("plugins", "baselines")
_NAME_OR_PATH_OPTIONS = {"datasets": "datasets", "graph": "graphs"}
"""The options that take paths or built-in names, each with the registry's category for those names."""
_SETTING_OPTIONS = ("changes", "sweep")
"""The options whose values are mappings with `MODEL.KEY` keys."""
_ENVIRONMENT_OPTIONS = {"config", "device", "jobs", "scheduler", "out", "data_dir", "offline", "tensorboard"}
_TRANSIENT_OPTIONS = {"rerun", "keep_stored", "dry_run"}
_HEADER = (
    f"# To repeat this directory's runs: python -m bench run --config {REPEAT_FILE_NAME} --out ANOTHER_DIRECTORY\n\n"
)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Options = dict[str, Any]


def add_config_support(command: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate `command` so that it is called once per step of the file in its `config` argument, if there is one.

    Explicit arguments other than None override the file's options. The wrapper returns the result of the last step.
    """

    @wraps(command)
    def run_steps(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        arguments = signature(command).bind(*args, **kwargs).arguments
        explicit_options = {name: value for name, value in arguments.items() if value is not None}
        steps = (
            read_steps(Path(explicit_options["config"]), get_type_hints(command))
            if explicit_options.get("config")
            else [{}]
        )
        untyped_command: Callable[..., Result] = command
        return [untyped_command(**_merge_options(step, explicit_options)) for step in steps][-1]

    return run_steps


def read_steps(path: Path, type_hints: Mapping[str, Any]) -> list[Options]:
    """Return the keyword arguments of each step in the TOML file at `path`, validated against `type_hints`.

    Relative paths are resolved against the file's directory.
    """
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise BenchError(f"{path} is not TOML in UTF-8: {error}. Enclose strings in quotation marks.") from None
    except OSError as error:
        raise BenchError(f"The --config file {path} cannot be read: {error.strerror}.") from None
    steps = content.pop("run", [{}])
    steps = [steps] if isinstance(steps, dict) else steps
    if not (isinstance(steps, list) and steps and all(isinstance(step, dict) for step in steps)):
        raise BenchError(f"{path}: `run` must be one or more tables, each with the header [[run]].")
    return [
        _merge_options(_parse_options(path, content, type_hints), _parse_options(path, step, type_hints))
        for step in steps
    ]


def record_step(output_directory: Path, options: Options, command: Callable[..., object]) -> None:
    """Append `options` as the last step of `repeat.toml` in `output_directory`, removing an identical earlier step.

    Environment options, transient options and those that equal the defaults of `command` are omitted.
    """
    parameters, step = signature(command).parameters, {}
    for name, value in options.items():
        if name not in _ENVIRONMENT_OPTIONS | _TRANSIENT_OPTIONS and value not in (parameters[name].default, [], {}):
            step[_CLI_NAME_BY_PARAMETER.get(name, name).replace("_", "-")] = _serialize_option(
                name, value, output_directory
            )
    previous_steps = []
    with suppress(FileNotFoundError, ValueError):
        previous_steps = tomllib.loads((output_directory / REPEAT_FILE_NAME).read_text(encoding="utf-8")).get("run", [])
    steps = [*(previous for previous in previous_steps if previous != step), step]
    GeneratedFiles(output_directory).write_files({REPEAT_FILE_NAME: _HEADER + tomlkit.dumps({"run": steps})})


def _merge_options(defaults: Options, overrides: Options) -> Options:
    """Return `defaults` updated with `overrides`. The mappings in `_SETTING_OPTIONS` are merged key by key."""
    merged_settings = {
        name: {**defaults[name], **overrides[name]}
        for name in _SETTING_OPTIONS
        if defaults.get(name) and overrides.get(name)
    }
    return defaults | overrides | merged_settings


def _parse_options(path: Path, table: Options, type_hints: Mapping[str, Any]) -> Options:
    """Validate the TOML `table` from `path` against `type_hints`, and return its values by Python parameter name."""
    parameter_by_key = {
        _CLI_NAME_BY_PARAMETER.get(name, name).replace("_", "-"): name
        for name in type_hints
        if name not in ("return", "config")
    }
    options = {}
    for key, value in table.items():
        name = parameter_by_key.get(key.replace("_", "-"), key.replace("-", "_"))
        if name not in parameter_by_key.values():
            raise BenchError(f"{path}: {make_unknown_name_error('option', key, parameter_by_key)}")
        if name in _SETTING_OPTIONS and isinstance(value, dict):
            value = dict(_flatten_settings(value))
            if name == "changes" and (unqualified_keys := [setting for setting in value if "." not in setting]):
                raise BenchError(
                    f"{path}: '{unqualified_keys[0]}' under [set] names no model. Use MODEL.KEY for a setting, and "
                    "put options above the first [table]."
                )
        try:
            get_type_adapter(type_hints[name]).validate_python(value, strict=True)
        except ValidationError as error:
            raise BenchError(f"{path}: {key} cannot be {value!r}. {error.errors()[0]['msg']}.") from None
        options[name] = _resolve_paths(name, value, path.parent)
    return options


def _flatten_settings(table: Options) -> Iterator[tuple[str, Any]]:
    """Yield a `("MODEL.KEY", value)` pair for each setting in `table`.

    TOML parses `sgta.width = 8` as a nested table, and `"sgta.width" = 8` as a single key.
    """
    for key, value in table.items():
        if isinstance(value, dict) and "." not in key:
            yield from ((f"{key}.{setting}", setting_value) for setting, setting_value in value.items())
        else:
            yield key, value


def _resolve_paths(option: str, value: Any, base_directory: Path) -> Any:
    """Return the `value` of `option`, with any paths in it resolved against `base_directory`."""
    if option in _PATH_OPTIONS:
        return base_directory / Path(value).expanduser()
    if option in _PATH_LIST_OPTIONS:
        return [base_directory / Path(item).expanduser() for item in parse_names(value)]
    if option in _NAME_OR_PATH_OPTIONS:
        return [
            base_directory / item if _is_path(item, base_directory, option) else item for item in parse_names(value)
        ]
    return value


def _serialize_option(option: str, value: Any, output_directory: Path) -> Any:
    """Return the `value` of `option` as a TOML value, with any paths in it relative to `output_directory`."""

    def to_relative_path(path: str | Path) -> str:
        return Path(os.path.relpath(Path(path).expanduser().resolve(), output_directory)).as_posix()

    if option in _PATH_OPTIONS:
        return to_relative_path(value)
    if option in _PATH_LIST_OPTIONS:
        return list(map(to_relative_path, parse_names(value)))
    if option in _NAME_OR_PATH_OPTIONS:
        return [to_relative_path(item) if _is_path(item, Path(), option) else item for item in parse_names(value)]
    # A value that has no TOML type is converted to a string, as on the command line.
    return TypeAdapter(Any).dump_python(value, mode="json", exclude_none=True, fallback=str)


def _is_path(value: str | Path, base_directory: Path, option: str) -> bool:
    """Return whether `value` exists relative to `base_directory` and is not a built-in name for `option`."""
    is_builtin_name = isinstance(value, str) and value.lower() in scan_builtin_entries(_NAME_OR_PATH_OPTIONS[option])
    return not is_builtin_name and (base_directory / Path(value).expanduser()).exists()
