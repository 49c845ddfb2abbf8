"""Tests of device assignment, and of the diagnostics for an unusable GPU. All GPUs are simulated."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from bench import BenchError
from bench.runs.execution import devices, gpu_probe
from bench.runs.execution.devices import Machine, MemoryRequirement, resolve_device
from bench.runs.execution.memory import get_available_memory_mb, is_out_of_memory
from bench.runs.execution.worker_pool import get_worker_environment

TWO_GPU_MACHINE = Machine(100_000, {"cuda:0": 24_000, "cuda:1": 16_000})
CPU_MACHINE = Machine(10_000, {})


def assign_devices(machine, requirement):
    """Try to start 9 concurrent jobs with `requirement` on `machine`, and return the devices of those that start."""
    running_jobs = []
    for _ in range(9):
        if device := machine.select_device(requirement, running_jobs):
            running_jobs.append((device, requirement))
    return [device for device, _ in running_jobs]


def test_jobs_are_distributed_by_free_gpu_memory():
    expected = ["cuda:0", "cuda:0", "cuda:1", "cuda:0", "cuda:1"]
    assert assign_devices(TWO_GPU_MACHINE, MemoryRequirement(1000, 7000)) == expected


def test_host_memory_limits_concurrent_jobs():
    assert len(assign_devices(TWO_GPU_MACHINE, MemoryRequirement(30_000, 1000))) == 3
    assert assign_devices(CPU_MACHINE, MemoryRequirement(4000, 0)) == ["cpu", "cpu"]


def test_oversized_job_gets_exclusive_device():
    assert assign_devices(TWO_GPU_MACHINE, MemoryRequirement(0, 50_000)) == ["cuda:0", "cuda:1"]
    assert assign_devices(CPU_MACHINE, MemoryRequirement(1e6, 0)) == ["cpu"]


@pytest.mark.parametrize(("machine", "expected"), [(TWO_GPU_MACHINE, ["cuda:0", "cuda:1"]), (CPU_MACHINE, ["cpu"])])
def test_unprofiled_large_job_gets_exclusive_device(machine, expected):
    assert assign_devices(machine, machine.get_default_requirement(is_large=True)) == expected


def test_resolve_device_suggests_cuda_build_if_torch_cannot_detect_gpu(monkeypatch, capsys):
    monkeypatch.setattr(devices, "_has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert resolve_device(None) == "cpu"
    assert "cu126" in capsys.readouterr().err
    with pytest.raises(BenchError, match="cu126"):
        resolve_device("cuda")


def test_gpu_without_kernel_image_is_rejected(monkeypatch):
    def raise_cuda_error(*arguments, **options):
        raise RuntimeError("CUDA error: no kernel image is available\nmore")

    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    with pytest.raises(BenchError, match=r"no kernel image is available\. .* -m pip install .*cu126"):
        gpu_probe.verify_gpu("cuda")


@pytest.fixture
def simulated_gpus(monkeypatch):
    """Simulate two GPUs. `cuda:1` is in exclusive mode, and does not support expandable segments."""

    def verify_gpu(device, environment):
        if device == "cuda:1" and environment:
            raise BenchError("operation not supported")
        return 16_000, f"uuid-{device}"

    for variable in gpu_probe.ALLOCATOR_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    modes = "GPU-uuid-cuda:0, Default\nGPU-uuid-cuda:1, Exclusive_Process\n"
    monkeypatch.setattr(gpu_probe, "run_nvidia_smi", lambda *arguments: modes)
    monkeypatch.setattr(gpu_probe, "_verify_gpu_in_subprocess", verify_gpu)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    gpu_probe.probe_gpu.cache_clear()
    yield
    gpu_probe.probe_gpu.cache_clear()


def test_exclusive_gpu_gets_one_job(simulated_gpus):
    assigned_devices = assign_devices(Machine.from_device("cuda"), MemoryRequirement(0, 5000))
    assert sorted(assigned_devices) == ["cuda:0", "cuda:0", "cuda:0", "cuda:1"]


def test_worker_omits_expandable_segments_if_probe_fails_with_them(simulated_gpus):
    assert "PYTORCH_ALLOC_CONF" not in get_worker_environment("cuda:1")


@pytest.mark.gpu
def test_probe_creates_no_cuda_context_in_caller():
    code = "import torch; from bench.runs.execution.gpu_probe import probe_gpu; "
    code += "print(probe_gpu('cuda').memory_mb > 0, torch.cuda.is_initialized())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "False"]


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 2**31}),
        ("0::/", {"memory.max": 2**31}),
        ("5:cpu:/other\n4:memory:/docker/id", {"memory/memory.limit_in_bytes": 2**31}),
    ],
)
def test_available_memory_respects_cgroup_limit(membership, limits, tmp_path, monkeypatch):
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**40))
    monkeypatch.setattr("psutil.Process.memory_info", lambda process: SimpleNamespace(rss=2**30))
    assert get_available_memory_mb(tmp_path) == 2**20
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert get_available_memory_mb(tmp_path) == 1024


def test_cpu_allocator_failure_is_out_of_memory():
    with pytest.raises(RuntimeError) as error:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(error.value)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA error: out of memory", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_cuda_allocation_errors_are_out_of_memory(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected


@pytest.mark.parametrize(
    ("user_environment", "expected"),
    [
        ({}, "expandable_segments:True"),
        ({"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}, "backend:cudaMallocAsync"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, None),
    ],
)
def test_worker_enables_expandable_segments_unless_allocator_is_configured(
    simulated_gpus, monkeypatch, user_environment, expected
):
    for variable, value in user_environment.items():
        monkeypatch.setenv(variable, value)
    assert (os.environ | get_worker_environment("cuda:0")).get("PYTORCH_ALLOC_CONF") == expected
