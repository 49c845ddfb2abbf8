"""Selects the device, and assigns concurrent runs to devices according to their memory requirements."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import loky
import torch

from bench.console import console
from bench.errors import BenchError
from bench.runs.execution.gpu_probe import format_cuda_hint, probe_gpu, run_nvidia_smi
from bench.runs.execution.memory import get_available_memory_mb

MAX_RUNS_PER_GPU = 8
"""The default number of concurrent runs per GPU. A single small run leaves a GPU mostly idle."""


def resolve_device(device: str | None, remote: bool = False) -> str:
    """Validate and return `device`. If it is None, return `cuda` if that is available, and otherwise `cpu`.

    If `remote` is true, the device belongs to a cluster and cannot be tested locally, so only its name is validated.
    """
    if device is None and not torch.cuda.is_available():
        if _has_gpu():
            console.print(
                f"nvidia-smi shows a GPU that torch cannot use, so this runs on the CPU. {format_cuda_hint()}"
            )
        return "cpu"
    device_type, _, index = (device := device or "cuda").partition(":")
    if device != "cpu" and (device_type != "cuda" or (index and not index.isdecimal())):
        raise BenchError(f"Unknown device '{device}'. Use cpu, cuda or cuda:N.")
    if device_type == "cuda" and not remote and int(index or 0) >= torch.cuda.device_count():
        remedy = format_cuda_hint() if _has_gpu() and not torch.cuda.is_available() else "Or select an existing GPU."
        raise BenchError(f"torch finds no device {device} on this machine. Use --device cpu. {remedy}")
    return device


def get_default_profile(device: str) -> str:
    """Return the name of the profile to use on `device` if `--profile` is not set."""
    return "quick" if device == "cpu" else "paper"


@dataclass(frozen=True)
class MemoryRequirement:
    """The peak memory of one run."""

    host_memory_mb: float
    gpu_memory_mb: float


@dataclass(frozen=True)
class Machine:
    """The memory that is available to runs on the local machine."""

    host_memory_mb: float
    gpus: Mapping[str, float]
    """The total memory in MB of each GPU that runs may use, by device name. Empty on the CPU."""
    exclusive_gpus: frozenset[str] = frozenset()
    """The GPUs whose compute mode allows only one process."""

    @classmethod
    def from_device(cls, device: str) -> Self:
        """Return the local machine with the GPUs that `device` selects. `cuda` selects all visible GPUs."""
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if device == "cuda" else [device]
        names = [name for name in devices if name != "cpu"]
        with ThreadPoolExecutor() as threads:
            gpus = dict(zip(names, threads.map(probe_gpu, names), strict=True))
        return cls(
            get_available_memory_mb(),
            {name: gpu.memory_mb for name, gpu in gpus.items()},
            frozenset(name for name, gpu in gpus.items() if gpu.is_exclusive),
        )

    @property
    def default_worker_count(self) -> int:
        """The default of `--jobs`: the CPU count divided by `OMP_NUM_THREADS`, up to `MAX_RUNS_PER_GPU` per device."""
        thread_count = int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or 1)
        return min(max(loky.cpu_count() // max(thread_count, 1), 1), MAX_RUNS_PER_GPU * max(len(self.gpus), 1))

    def get_default_requirement(self, is_large: bool) -> MemoryRequirement:
        """Return the requirement to assume for a run that was not profiled: an entire device if `is_large` is true."""
        gpu_memory_mb = min(self.gpus.values(), default=0)
        return (
            MemoryRequirement(0 if self.gpus else self.host_memory_mb, gpu_memory_mb)
            if is_large
            else MemoryRequirement(0, gpu_memory_mb / MAX_RUNS_PER_GPU)
        )

    def select_device(
        self, requirement: MemoryRequirement, allocations: list[tuple[str, MemoryRequirement]]
    ) -> str | None:
        """Return the device with the most free memory that satisfies `requirement`, or None if the run must wait.

        `allocations` has the device and the requirement of each running job. An idle GPU accepts any GPU memory
        requirement, and an idle machine accepts any host memory requirement.
        """
        if (
            allocations
            and sum(allocated.host_memory_mb for _, allocated in allocations) + requirement.host_memory_mb
            > self.host_memory_mb
        ):
            return None
        used_mb = {
            gpu: sum(allocated.gpu_memory_mb for device, allocated in allocations if device == gpu) for gpu in self.gpus
        }
        candidates = [
            gpu
            for gpu, total_mb in self.gpus.items()
            if all(device != gpu for device, _ in allocations)
            or (gpu not in self.exclusive_gpus and used_mb[gpu] + requirement.gpu_memory_mb <= total_mb)
        ]
        return max(candidates, key=lambda gpu: self.gpus[gpu] - used_mb[gpu], default=None) if self.gpus else "cpu"


def _has_gpu() -> bool:
    """Return whether `nvidia-smi` lists a GPU."""
    return "GPU" in run_nvidia_smi("-L")
