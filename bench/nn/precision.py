"""Training precision. Inference always uses float32, so that the batch composition cannot change a ranking."""

from typing import Literal

import torch
from torch import nn

Precision = Literal["auto", "float32", "bfloat16"]
MIN_BFLOAT16_WIDTH = 768
"""Minimum size of both matrix dimensions at which a bfloat16 CPU matmul amortizes its per-shape JIT compilation."""


def resolve_precision(setting: Precision, device: str, module: nn.Module) -> str:
    """Resolve `setting` to `float32` or `bfloat16`.

    `auto` selects bfloat16 on a GPU that supports it, and on a CPU that supports it if `module` has a weight matrix
    whose dimensions are both at least `MIN_BFLOAT16_WIDTH`.
    """
    if setting != "auto":
        return setting
    if device.startswith("cuda"):
        is_faster = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_wide = any(matrix.dim() == 2 and min(matrix.shape) >= MIN_BFLOAT16_WIDTH for matrix in module.parameters())
        is_faster = device == "cpu" and is_wide and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if is_faster else "float32"


def make_autocast_context(device: str, precision: str) -> torch.autocast:
    """Return an autocast context manager for `device`, which is enabled only if `precision` is `bfloat16`."""
    return torch.autocast("cuda" if device.startswith("cuda") else "cpu", torch.bfloat16, precision == "bfloat16")


def disable_autocast(device: torch.device) -> torch.autocast:
    """Return a context without autocast on `device`, which may also be the meta device."""
    return make_autocast_context(device.type, "float32")
