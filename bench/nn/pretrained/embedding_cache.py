"""A disk cache for the outputs of a frozen network, shared by all seeds, models and processes."""

import hashlib
import os
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from bench.files import atomic_write, get_cache_directory
from bench.fingerprint import compute_source_fingerprint
from bench.nn.cpu.aten_overrides import is_openblas_faster

MIN_CACHED_ELEMENTS = 2**16
"""An array with fewer elements is not cached, since it is cheap to recompute."""
CAPACITY_BYTES = 20 * 10**9
"""The maximum total size of the cache. Above it, the least recently used files are evicted."""
CHECKSUM_BYTES = 4

ChunkFactory = Callable[[], Iterable[np.ndarray]]


def load_or_compute_array(
    key: object, source_path: Path, shape: tuple[int, int], dtype: type, compute_chunks: ChunkFactory
) -> np.ndarray:
    """Return the concatenated row chunks of `compute_chunks()`, with `shape` and `dtype`, from the cache if possible.

    `source_path` is the file that defines `compute_chunks`, and `key` must contain all other inputs of the result.
    The whole array is one cache entry, since the rounding error of a row depends on the other rows in its batch.
    A cached array is memory-mapped, so it may be larger than memory. After a cache error, the array is recomputed.
    """
    if shape[0] * shape[1] >= MIN_CACHED_ELEMENTS:
        kernel_config = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability(), is_openblas_faster()
        environment = version("torch"), version("transformers"), *kernel_config
        digest = hashlib.sha256(
            ascii((key, compute_source_fingerprint(source_path), environment)).encode()
        ).hexdigest()[:32]
        path = get_cache_directory() / "arrays" / digest
        with suppress(OSError, ValueError):
            return _read_entry(path).view(dtype).reshape(shape)
        with suppress(OSError):
            _write_entry(path, (chunk.astype(dtype) for chunk in compute_chunks()))
            array: np.ndarray = _read_entry(path).view(dtype).reshape(shape)
            _evict_entries(path.parent)
            return array
    return np.concatenate([np.zeros((0, shape[1]), dtype), *(chunk.astype(dtype) for chunk in compute_chunks())])


def _read_entry(path: Path) -> np.ndarray:
    """Verify the checksum of `path`, update its modification time, and return its payload as memory-mapped bytes."""
    content = np.asarray(np.memmap(path, mode="r"))
    if zlib.crc32(content[:-CHECKSUM_BYTES].data).to_bytes(CHECKSUM_BYTES) != content[-CHECKSUM_BYTES:].tobytes():
        raise OSError(f"{path} is corrupt: its CRC-32 checksum does not match")
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)
    return content[:-CHECKSUM_BYTES]


def _write_entry(path: Path, chunks: Iterable[np.ndarray]) -> None:
    """Write the bytes of `chunks` to `path` atomically, followed by their CRC-32 checksum."""
    checksum = 0
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        for content in map(np.ndarray.tobytes, chunks):
            file.write(content)
            checksum = zlib.crc32(content, checksum)
        file.write(checksum.to_bytes(CHECKSUM_BYTES))


def _evict_entries(directory: Path) -> None:
    """Delete the files of `directory` that exceed `CAPACITY_BYTES`, retaining the most recently used ones."""
    with suppress(OSError):  # Another process may delete the same files concurrently.
        file_stats = {path: path.stat() for path in directory.iterdir()}
        total_size = 0
        for path in sorted(file_stats, key=lambda path: -file_stats[path].st_mtime_ns):
            if total_size and total_size + file_stats[path].st_size > CAPACITY_BYTES:
                path.unlink()
            else:
                total_size += file_stats[path].st_size
