"""Hashes the source code that a result depends on."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from bench.fingerprint.reachability import hash_reachable_code
from bench.imports.module_finder import PACKAGE_DIRECTORY, get_module_name, is_builtin_module, read_modules

__all__ = ["PACKAGE_DIRECTORY", "compute_digest", "compute_source_fingerprint"]


def compute_source_fingerprint(*files: Path) -> str:
    """Return a hash of `files` and the code that they use, except installed libraries, docstrings and messages."""
    roots = {get_module_name(file): file.resolve() for file in files}
    return compute_digest(
        hash_reachable_code(
            read_modules(roots), [(module, None if is_builtin_module(module) else "") for module in roots]
        )
    )


def compute_digest(content: Mapping[str, object] | list[object]) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `content`, serialized as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
