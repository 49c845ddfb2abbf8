"""The host memory that runs may use, and the errors that indicate that host or GPU memory is exhausted."""

import re
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

_OUT_OF_MEMORY_PATTERN = re.compile(
    "DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|_STATUS_ALLOC_FAILED|error: out of memory"
    "|NVML_SUCCESS == r INTERNAL ASSERT FAILED"  # On a MIG instance, torch fails while it composes its own message.
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation. torch's CPU allocator, cuBLAS and MIG raise RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))
    )


def get_available_memory_mb(root: Path = Path("/")) -> float:
    """Return the free host memory in MB, within the cgroup limits that Slurm or Docker set and psutil ignores."""
    used_bytes = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used_bytes for limit in _iter_limits(root))]) / 2**20


def _iter_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits in bytes of this process's cgroup and its ancestors, in cgroup v1 and v2."""
    membership_path = root / "proc/self/cgroup"
    for line in membership_path.read_text(encoding="utf-8").splitlines() if membership_path.exists() else ():
        _, controllers, group_name = line.split(":", 2)
        group = Path(group_name.lstrip("/"))
        for directory in (group, *group.parents):
            path = root / "sys/fs/cgroup" / controllers / directory
            path /= "memory.limit_in_bytes" if controllers else "memory.max"
            if path.exists() and (limit := path.read_text(encoding="utf-8").strip()).isdecimal():
                yield int(limit)
