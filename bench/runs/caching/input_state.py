"""The names and states of the inputs that a run reads besides its dataset. A changed state makes the run stale.

A name is a path or `{plugin}/path`, with a trailing slash for a directory listing, or has one of the prefixes below.
"""

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from bench.fingerprint import compute_digest
from bench.runs.storage.run_store import compute_checksum

PLUGIN_PREFIX = "{plugin}"
HUB_PREFIX = "hub:"
"""A pretrained model, whose state is its revision."""
ENVIRONMENT_PREFIX = "env:"
"""An environment variable, whose state is a digest of its value."""
EXISTENCE_PREFIX = "exists:"
"""A path of which only the existence is an input."""
UNTRACKED_PREFIX = "untracked:"
"""A subprocess or a network connection. What it read is unknown, so it always counts as changed."""


def find_changed_inputs(
    inputs: Mapping[str, str], plugin_directory: Path | None, trust_untracked: bool = False
) -> list[str]:
    """Return the names in `inputs` whose current state differs from the stored state.

    A pretrained model that is not in this machine's cache has no known revision, and is treated as unchanged. With
    `trust_untracked`, so are the inputs with `UNTRACKED_PREFIX`.
    """
    return [
        name
        for name, stored_state in inputs.items()
        if (
            not trust_untracked
            if name.startswith(UNTRACKED_PREFIX)
            else get_input_state(name, plugin_directory) not in (stored_state, None)
        )
    ]


def expand_input_path(name: str, plugin_directory: Path | None) -> Path:
    """Return the path in the input `name`, with a leading `{plugin}` replaced by `plugin_directory`."""
    name = name.removeprefix(EXISTENCE_PREFIX)
    return Path(str(plugin_directory) + name.removeprefix(PLUGIN_PREFIX) if name.startswith(PLUGIN_PREFIX) else name)


def get_input_state(name: str, plugin_directory: Path | None) -> str | None:
    """Return the current state of the input `name`, or None for a pretrained model that is not cached.

    A path's state is a file's checksum, a digest of a directory's contents or listing without hidden files, or
    `missing`.
    """
    if name.startswith(HUB_PREFIX):
        from huggingface_hub.constants import HF_HUB_CACHE

        ref_path = Path(HF_HUB_CACHE, "--".join(["models", *name.removeprefix(HUB_PREFIX).split("/")]), "refs", "main")
        return ref_path.read_text(encoding="utf-8").strip() if os.path.isfile(ref_path) else None  # noqa: PTH113
    if name.startswith(ENVIRONMENT_PREFIX):
        return compute_digest([os.environ.get(name.removeprefix(ENVIRONMENT_PREFIX))])
    path = expand_input_path(name, plugin_directory)
    if name.startswith(EXISTENCE_PREFIX):
        return "present" if os.path.exists(path) else "missing"  # noqa: PTH110
    if path.is_file():
        return _get_file_checksum(path)
    if not path.is_dir():
        return "missing"
    entries = path.iterdir() if name.endswith("/") else filter(Path.is_file, path.rglob("*"))
    files = {file.relative_to(path).as_posix(): file for file in entries}
    visible_files = {key: file for key, file in files.items() if not re.search(r"(^|/)(\.|__pycache__)", key)}
    return compute_digest(
        {key: "" if name.endswith("/") else _get_file_checksum(file) for key, file in visible_files.items()}
    )


def _get_file_checksum(path: Path) -> str:
    """Return the checksum of `path`, which is recomputed only if the file's size or timestamps have changed."""
    file_stat = path.stat()
    return _compute_cached_checksum(path.resolve(), file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns)


@lru_cache(maxsize=2**16)
def _compute_cached_checksum(path: Path, *cache_key: int) -> str:
    """Return the first 16 hex digits of the SHA-256 of `path`. `cache_key` serves only to invalidate the cache."""
    return compute_checksum(path)[:16]
