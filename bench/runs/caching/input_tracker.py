"""Tracks the files, environment variables and pretrained models that a run reads besides its dataset."""

import json
import os
import re
import sys
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any, Literal, get_origin

from bench.files import get_cache_directory, write_text
from bench.fingerprint import compute_digest
from bench.imports.module_finder import Modules, is_builtin_module, is_user_file
from bench.runs.caching.access_hooks import classify_caller, install_hooks, iter_named_files
from bench.runs.caching.input_state import (
    ENVIRONMENT_PREFIX,
    EXISTENCE_PREFIX,
    HUB_PREFIX,
    PLUGIN_PREFIX,
    UNTRACKED_PREFIX,
    expand_input_path,
    get_input_state,
)
from bench.settings import Settings

_HUB_DIRECTORY_PATTERN = re.compile(r"[/\\]models--([^/\\]+)[/\\]")
_SYSTEM_DIRECTORIES = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share")
_LIBRARY_CACHE_PATTERN = re.compile(
    r"jieba\.cache|torchinductor_|[/\\]\.?(triton|matplotlib|nv)[/\\]|\.(egg|dist)-info"
)


_PROCESS_EVENTS = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.fork", "os.forkpty"}
_FILE_EVENTS = {"open", "os.rename", "os.listdir", "os.scandir", "sqlite3.connect"}
_HUB_CLIENTS = {"bench", "huggingface_hub", "transformers", "sentence_transformers", "tokenizers", "peft"}
"""The packages whose connections fetch pretrained models, which are tracked by revision."""


class InputTracker:
    """Collects a run's inputs, and writes each to `journal_path` immediately, so that a resumed run has them too."""

    def __init__(self, plugin_directory: Path | None, output_directory: Path, journal_path: Path) -> None:
        self.plugin_directory = plugin_directory
        self.output_directory = output_directory
        self.journal_path = journal_path
        self.states: dict[str, str] = json.loads(journal_path.read_bytes()) if journal_path.exists() else {}
        self._initial_directory, self._written_paths = Path.cwd(), set[Path]()
        self._thread_state = threading.local()
        self._source_paths: set[Path] = set()

    def track_settings(self, settings: Settings) -> None:
        """Record the existing files and directories that string values in `settings` refer to."""
        literal_keys = {
            key for key, field in type(settings).model_fields.items() if get_origin(field.annotation) is Literal
        }
        for text in _iter_strings(settings.model_dump(mode="json", exclude=literal_keys)):
            path = os.path.expanduser(text)  # noqa: PTH111
            if os.path.exists(path) and not self.output_directory.is_relative_to(Path(path).resolve()):  # noqa: PTH110
                self._add_input(self._get_input_name(path))

    def start_tracking(self, modules: Modules, worker_variables: Collection[str]) -> None:
        """Record every user file that this process reads from now on, except for the source files of `modules`.

        `worker_variables` are the environment variables that the harness sets. The hooks cannot be removed, so call
        this only in a run's subprocess.
        """
        from huggingface_hub.constants import HF_HOME

        self._source_paths = {source.path for source in modules.values()}
        self._ignored_directories = [
            Path(directory).resolve()
            for directory in (*_SYSTEM_DIRECTORIES, HF_HOME, get_cache_directory(), self.output_directory / ".work")
        ]
        self._plugin_paths = {source.path.resolve() for name, source in modules.items() if not is_builtin_module(name)}
        self._environment, self._worker_variables = dict(os.environ), worker_variables
        for path in iter_named_files(modules):
            if not Path(path).resolve().is_relative_to(self.output_directory / "runs"):
                self._record_read(path)
        sys.addaudithook(self._handle_audit_event)
        install_hooks(self._handle_event)

    def collect_inputs(self, weights: Iterable[str]) -> dict[str, str]:
        """Add the pretrained models in `weights`, and return the state of each input by name.

        Files that no longer exist and files that the run wrote are excluded.
        """
        for name in (entry.partition(" ")[0] for entry in weights):
            self._add_input(name if os.path.exists(name) else HUB_PREFIX + name)  # noqa: PTH110
        return {name: state for name, state in sorted(self.states.items()) if self._is_input(name, state)}

    def _is_input(self, name: str, state: str) -> bool:
        """Return False for a path that the run has created or deleted, which compiled code does without an event."""
        if name.startswith(EXISTENCE_PREFIX):
            return self._resolve_path(name).exists() == (state != "missing")
        return name.startswith((HUB_PREFIX, ENVIRONMENT_PREFIX, UNTRACKED_PREFIX)) or self._resolve_path(name).exists()

    def _handle_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _PROCESS_EVENTS or event == "socket.connect":
            self._handle_event(event, None)
        elif event == "os.rename" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC)):
            self._handle_event("write", arguments[event == "os.rename"])
        elif event in ("os.listdir", "os.scandir"):
            if not sys._getframe(1).f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib")):
                self._handle_event("list", arguments[0])
        elif event in _FILE_EVENTS:
            self._handle_event("read", arguments[0])

    def _handle_event(self, event: str, argument: Any) -> None:
        """Record the access that `event` reports, unless this method caused it."""
        if getattr(self._thread_state, "in_hook", False):
            return
        self._thread_state.in_hook = True
        try:
            with suppress(OSError, ValueError):
                if event in ("convert", "look up", "read", "write", "list"):
                    if isinstance(argument, str | bytes | os.PathLike):
                        self._record_path_event(event, argument)
                elif caller := classify_caller(self._plugin_paths):
                    self._record_plugin_event(event, argument, caller)
        finally:
            self._thread_state.in_hook = False

    def _record_path_event(self, event: str, argument: Any) -> None:
        """Record the file that `argument` names or, if the plugin only looks for it, whether it exists."""
        caller = classify_caller(self._plugin_paths)
        if event in ("convert", "look up") and not caller:
            return
        path = os.fsdecode(argument)
        if event == "write":
            self._record_write(Path(path).resolve())
        elif event == "list" and os.path.isdir(path):  # noqa: PTH112
            self._record_read(path, is_listing=True)
        elif os.path.isfile(path):  # noqa: PTH113
            if event == "read" or not path.endswith((".py", ".pyc")):
                self._record_read(path)
        elif event != "convert" and caller not in (None, *_HUB_CLIENTS) and self._is_tracked(path):
            self._add_input(EXISTENCE_PREFIX + self._get_input_name(path))

    def _record_plugin_event(self, event: str, argument: Any, caller: str) -> None:
        """Record an environment variable, a process or a connection. `caller` is the result of `classify_caller`."""
        if event == "environment":
            if caller == "plugin" and argument not in self._worker_variables:
                state = compute_digest([self._environment.get(argument)])
                self._save_states({f"{ENVIRONMENT_PREFIX}{argument}": state} | self.states)
        elif event == "socket.connect":
            if caller not in _HUB_CLIENTS:
                self._save_states(self.states | {f"{UNTRACKED_PREFIX}network": "used"})
        elif caller == "plugin" or event == "process":  # Libraries run programs such as `ldconfig` for their own use.
            self._save_states(self.states | {f"{UNTRACKED_PREFIX}subprocess": "used"})

    def _is_tracked(self, raw_path: str) -> bool:
        """Return whether `raw_path` is a user's path, outside the caches and the source files."""
        path = Path(raw_path).resolve()
        return (
            is_user_file(raw_path)
            and not _LIBRARY_CACHE_PATTERN.search(raw_path)
            and path not in self._source_paths
            and not any(map(path.is_relative_to, self._ignored_directories))
        )

    def _record_write(self, path: Path) -> None:
        """Mark `path` as an output of the run, and remove the inputs that are or contain it."""
        if path not in self._written_paths and not any(map(path.is_relative_to, self._ignored_directories)):
            self._written_paths.add(path)
            self._save_states(
                {name: state for name, state in self.states.items() if not self._contains_any(name, [path])}
            )

    def _record_read(self, raw_path: str, is_listing: bool = False) -> None:
        """Add `raw_path` as an input if it belongs to a pretrained model, or is a user file that is not ignored."""
        if raw_path.endswith(".pyc"):
            raw_path = source_from_cache(raw_path)
        if hub_match := _HUB_DIRECTORY_PATTERN.search(raw_path):
            self._add_input(HUB_PREFIX + hub_match[1].replace("--", "/"))
        elif os.path.exists(raw_path) and self._is_tracked(raw_path):  # noqa: PTH110
            path = Path(raw_path).resolve()
            if (
                is_listing
                and not self.output_directory.is_relative_to(path)
                and path != Path(tempfile.gettempdir()).resolve()
            ):
                self._add_input(self._get_input_name(raw_path) + "/")
            elif path.is_file():
                # transformers opens config.json in Python, but the weight files in Rust, which raises no audit event.
                weight_files = path.parent.glob("*.safetensors") if path.name == "config.json" else ()
                for file in (raw_path, *map(str, weight_files)):
                    self._add_input(self._get_input_name(file))

    def _get_input_name(self, raw_path: str) -> str:
        """Return `raw_path` relative to the initial working directory, relative to `{plugin}`, or as absolute path."""
        path = Path(raw_path)
        if not path.is_absolute() and Path.cwd() == self._initial_directory:
            return path.as_posix()
        path = path.absolute()
        is_plugin_file = self.plugin_directory and path.is_relative_to(self.plugin_directory)
        return (
            Path(PLUGIN_PREFIX, path.relative_to(str(self.plugin_directory))).as_posix()
            if is_plugin_file
            else path.as_posix()
        )

    def _add_input(self, name: str) -> None:
        """Record the current state of the input `name`, unless it is already recorded or the run wrote to it."""
        if (
            name not in self.states
            and not self._contains_any(name, self._written_paths)
            and (state := get_input_state(name, self.plugin_directory))
        ):
            self._save_states(self.states | {name: state})

    def _save_states(self, states: dict[str, str]) -> None:
        """Replace `self.states` with `states`, and rewrite the journal if they differ."""
        has_changed, self.states = states != self.states, states
        if has_changed:
            write_text(self.journal_path, json.dumps(states))

    def _contains_any(self, name: str, files: Collection[Path]) -> bool:
        """Return whether the input `name` is one of `files`, or a directory that contains one."""
        return bool(files) and any(file.is_relative_to(self._resolve_path(name)) for file in files)

    def _resolve_path(self, name: str) -> Path:
        """Return the absolute path of the input `name`."""
        return (self._initial_directory / expand_input_path(name, self.plugin_directory)).resolve()


def _iter_strings(value: object) -> Iterator[str]:
    """Yield the non-empty strings in `value`, recursing into lists and dict values."""
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)
