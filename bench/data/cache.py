"""A disk cache for values computed from files. An entry is invalidated when the files or the source code change."""

import gzip
import hashlib
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from bench.files import atomic_write, get_cache_directory
from bench.fingerprint import compute_source_fingerprint

Value = TypeVar("Value")


def load_cached_value(
    name: str, input_paths: Sequence[Path], source_path: Path, compute_value: Callable[[], Value], options: object = ()
) -> Value:
    """Return the result of `compute_value` for `input_paths` and `options`, from the cache if its entry is current.

    `source_path` is the module that defines `compute_value`. Errors in reading or writing the entry are ignored.
    """
    # The file name excludes `version_hash`, so a new version replaces the old one and the cache does not grow.
    cache_path = (
        get_cache_directory() / "data" / f"{name}-{_hash_value([*map(str, input_paths), options]).hex()[:12]}.cache"
    )
    file_versions = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, input_paths)]
    version_hash = _hash_value([file_versions, compute_source_fingerprint(source_path)])
    with suppress(Exception), cache_path.open("rb") as cache_file:
        if cache_file.read(len(version_hash)) == version_hash:
            return pickle.loads(gzip.decompress(cache_file.read()))  # gzip's checksum detects corruption.
    value = compute_value()
    with suppress(OSError), atomic_write(cache_path) as temporary_path:
        temporary_path.write_bytes(version_hash + gzip.compress(pickle.dumps(value), compresslevel=1))
    return value


def _hash_value(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()
