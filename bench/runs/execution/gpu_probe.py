"""Tests a GPU in a short-lived process, so that the command's own process holds no CUDA context."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache

import loky
import torch

from bench.errors import BenchError, format_pip_command

ALLOCATOR_ENVIRONMENT = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
"""If batch shapes vary, torch cannot otherwise reuse its freed blocks, and its reserved memory keeps growing."""
ALLOCATOR_VARIABLES = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}


@dataclass(frozen=True)
class Gpu:
    """The properties of a GPU on which torch has computed."""

    memory_mb: float
    is_exclusive: bool
    """Whether its compute mode allows only one process."""
    environment: dict[str, str]
    """The allocator's environment variables with which it worked."""


@cache
def probe_gpu(device: str) -> Gpu:
    """Return the properties of the GPU `device`. Raise `BenchError` if torch cannot compute on it.

    `ALLOCATOR_ENVIRONMENT` is used unless the user has configured the allocator, or it fails, as on vGPU and some WSL2
    drivers.
    """
    environment = {} if ALLOCATOR_VARIABLES & os.environ.keys() else ALLOCATOR_ENVIRONMENT
    try:
        memory_mb, uuid = _verify_gpu_in_subprocess(device, environment)
    except BenchError:
        if not environment:
            raise
        memory_mb, uuid = _verify_gpu_in_subprocess(device, environment := {})
    modes = run_nvidia_smi("--query-gpu=uuid,compute_mode", "--format=csv,noheader").splitlines()
    return Gpu(memory_mb, any(uuid in line and "Exclusive" in line for line in modes), environment)


def verify_gpu(device: str) -> tuple[float, str]:
    """Compute on `device` in this process, and return its memory in MB and its UUID. Raise `BenchError` on failure."""
    try:
        (torch.ones(2, device=device) * 2).sum().item()
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0]
        is_busy = "busy" in cause or "out of memory" in cause
        remedy = "Another process is using it. Select a free GPU with --device." if is_busy else format_cuda_hint()
        raise BenchError(f"torch cannot compute on {device}: {cause}. {remedy}") from None
    properties = torch.cuda.get_device_properties(device)
    return properties.total_memory / 2**20, str(properties.uuid)


def run_nvidia_smi(*arguments: str) -> str:
    """Return the output of `nvidia-smi` with `arguments`, or an empty string if it is not installed."""
    executable = shutil.which("nvidia-smi")
    return subprocess.run([executable, *arguments], capture_output=True, text=True).stdout if executable else ""


def format_cuda_hint() -> str:
    """Return the advice for a driver or a GPU that the installed build of torch does not support."""
    version = torch.__version__.partition("+")[0]
    command = format_pip_command(
        "--force-reinstall", f"torch=={version}", "--index-url", "https://download.pytorch.org/whl/cu126"
    )
    return f"Its default build needs driver 580 and a Turing GPU or later. For an older driver or GPU, run: {command}"


def _verify_gpu_in_subprocess(device: str, environment: dict[str, str]) -> tuple[float, str]:
    """Return the result of `verify_gpu` in a new process that has the additional variables in `environment`."""
    with loky.ProcessPoolExecutor(max_workers=1, env=environment) as process:
        try:
            return process.submit(verify_gpu, device).result()
        except loky.BrokenProcessPool:
            raise BenchError(f"torch crashed while computing on {device}. {format_cuda_hint()}") from None
