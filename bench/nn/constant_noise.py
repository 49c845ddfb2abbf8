"""Replaces random draws by constants, so that losses on batches of different shapes can be compared."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_CONTINUOUS_SAMPLERS = {torch.rand, torch.rand_like, torch.randn, torch.randn_like}
_INTEGER_SAMPLERS = {torch.randint, torch.randint_like}


class ConstantNoise(TorchFunctionMode):
    """A context in which uniform and normal samples are 0.5, and random integers are 0."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in _CONTINUOUS_SAMPLERS:
            return result.fill_(0.5)
        return result.zero_() if function in _INTEGER_SAMPLERS else result
