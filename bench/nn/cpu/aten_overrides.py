"""The CPU configuration under which models run: no denormal numbers, and OpenBLAS's products on AMD processors.

torch multiplies with MKL, which does not use AVX-512 on them. The override replaces torch's ATen kernels, so it also
applies to transformers, torch-geometric and plugins.
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
import torch
from threadpoolctl import threadpool_info
from torch import Tensor

MIN_MULTIPLICATIONS = 4_000_000
"""The size (m * k * n) of the smallest product that amortizes a call to NumPy."""
TESTED_TORCH_VERSIONS = ("2.13.",)
"""Version prefixes. The override uses a private torch API, so any other version uses its default kernels."""
AVX_512_ARCHITECTURES = {"SkylakeX", "Cooperlake", "SapphireRapids"}


@cache
def is_openblas_faster() -> bool:
    """Return whether this is an AMD processor on which NumPy's OpenBLAS uses its AVX-512 kernels."""
    return (
        torch.__version__.startswith(TESTED_TORCH_VERSIONS)
        and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
        and any(
            "numpy" in library["filepath"] and library.get("architecture") in AVX_512_ARCHITECTURES
            for library in threadpool_info()
        )
    )


@contextmanager
def override_cpu_kernels() -> Iterator[None]:
    """Within the block, flush denormal numbers to zero, and multiply with OpenBLAS where that is faster.

    Adam's moments for a rarely used embedding decay to denormal numbers, on which arithmetic is many times slower.
    """
    with ExitStack() as stack:
        if torch.tensor(1e-40).item():  # Denormal numbers are not flushed yet.
            torch.set_flush_denormal(True)
            stack.callback(torch.set_flush_denormal, False)
        # NumPy has a separate thread pool, which would contend with torch's.
        if torch.get_num_threads() == 1 and is_openblas_faster():
            library = torch.library.Library("aten", "IMPL")
            stack.callback(library._destroy)
            with warnings.catch_warnings(action="ignore"):  # torch emits a warning for every overridden kernel.
                library.impl("mm", _compute_mm, "CPU")
                library.impl("addmm", _compute_addmm, "CPU")
        yield


def _compute_mm(left: Tensor, right: Tensor) -> Tensor:
    return _multiply(left, right) if _is_eligible(left, right) else torch.mm(left, right, out=left.new_empty(0))


def _compute_addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if _is_eligible(left, right) and beta == alpha == 1 and bias.shape == right.shape[1:]:
        return _multiply(left, right).add_(bias)
    return torch.addmm(bias, left, right, beta=beta, alpha=alpha, out=left.new_empty(0))


def _is_eligible(left: Tensor, right: Tensor) -> bool:
    """Return whether `left @ right` is a large float32 product. For mismatched shapes, torch raises its usual error."""
    return (
        left.numel() * right.shape[-1] >= MIN_MULTIPLICATIONS
        and left.dtype == right.dtype == torch.float32
        and left.shape[-1] == right.shape[-2] > 1
    )


@np.errstate(all="ignore")
def _multiply(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, [m, n]. An operand is copied only if neither its rows nor its columns are contiguous."""
    product = left.new_empty(len(left), right.shape[1])
    arrays = [
        (tensor if min(tensor.stride()) == 1 else tensor.contiguous()).detach().numpy() for tensor in (left, right)
    ]
    np.matmul(arrays[0], arrays[1], out=product.numpy())
    return product
